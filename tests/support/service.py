"""A web service that combines a setup from docs/prometheus.md with a route that calls an LLM."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.docs import get_code_block
from tests.support.external import BIN, NO_EXPORTERS, find_free_port, run_server
from tests.support.monitoring_servers import fetch_text

PAGE_PATH = "docs/prometheus.md"
_ROUTES_SOURCE = """
import os
from flask import Flask, request
from otel_stopreason import endpoint

app = globals().get("app") or Flask(__name__)
app.add_url_rule("/ready", "ready", lambda: "yes")

@app.get("/generate/<name>")
def generate_text(name):
    caps = {key: request.args.get(key, type=int) for key in ("cap", "configured")}
    with endpoint(name, caps["configured"], request.args.get("version")):
        call_llm(model="asked", max_tokens=caps["cap"] or 4096, messages=[{"role": "user", "content": "Hi"}])
    return str(os.getpid())
"""
_CLIENT_SOURCE = """
import httpx, os
client, url = httpx.Client(), os.environ["OPENAI_BASE_URL"] + "/chat/completions"
call_llm = lambda **body: client.post(url, json=body, timeout=60)
"""


class Service:
    """The ports of one service, and methods that start and call it."""

    def __init__(self):
        self.port, self.metrics_port = find_free_port(), find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def get_example(self, heading, language):
        """Return the code block under `heading` in `PAGE_PATH`, with this service's metrics port."""
        return get_code_block(PAGE_PATH, language, heading).code.replace("9464", str(self.metrics_port))

    def send_requests(self, request_count, path="sum"):
        """Return the pids of the workers that responded."""
        with ThreadPoolExecutor(8) as pool:
            return {int(pid) for pid in pool.map(fetch_text, [f"{self.url}/generate/{path}"] * request_count)}

    @contextmanager
    def run_server(self, directory, provider, script, setup_code="", **variables):
        """Run the shell `script`, whose last line starts the server, for the duration of the block."""
        (directory / "app.py").write_text(setup_code + _CLIENT_SOURCE + _ROUTES_SOURCE)
        (directory / "tmp").mkdir()
        *setup_lines, server_line = script.strip().splitlines()
        environment = {
            **os.environ,
            **NO_EXPORTERS,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            "TMPDIR": str(directory / "tmp"),
            "OPENAI_BASE_URL": f"{provider.url}/v1",
            "GUNICORN_CMD_ARGS": f"--bind 127.0.0.1:{self.port} --timeout 120",
            "UVICORN_PORT": str(self.port),
            **variables,
        }
        command = ["sh", "-c", "\n".join([*setup_lines, f"exec {server_line}"])]
        with run_server(command, f"{self.url}/ready", cwd=directory, env=environment, start_new_session=True):
            yield self
