"""Finds and starts external programs and files. A missing one skips the test, or fails it in CI."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
BIN = Path(sys.executable).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "otel-stopreason-tests"
NO_EXPORTERS = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
"""The environment variables that disable the default exporters of `opentelemetry-instrument`."""
_INITIAL_ENVIRONMENT = dict(os.environ)
"""Copied before the SDK tests disable the model hub, because the server's first start downloads a model."""


def skip_or_fail(requirement):
    if os.environ.get("CI"):
        pytest.fail(f"{requirement} is missing, and CI must run every test")
    pytest.skip(f"{requirement} is missing", allow_module_level=True)


def get_shared_path(relative_path):
    path = SHARED / relative_path
    return path if path.exists() else skip_or_fail(f"../shared/{relative_path}")


def find_executable(name):
    search_path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    return shutil.which(name, path=search_path) or skip_or_fail(f"the program {name}")


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


@contextmanager
def run_server(command, ready_url, timeout=120, **options):
    """Run `command` for the duration of the block, which starts when `ready_url` returns status 200."""
    process = subprocess.Popen(command, **options)
    try:
        deadline = time.monotonic() + timeout
        while not _is_ready(ready_url):
            assert process.poll() is None, f"{command[0]} exited with status {process.returncode}"
            assert time.monotonic() < deadline, (
                f"{command[0]} was not ready at {ready_url} within {timeout} s"
            )
            time.sleep(0.1)
        yield process
    finally:
        process.terminate()
        process.wait(60)


def _is_ready(url):
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True


@contextmanager
def run_llm_server(*options):
    """Yield the base URL of llama.cpp serving the model `smollm2`."""
    script_path, port = get_shared_path("llm/serve.sh"), find_free_port()
    find_executable("micromamba")
    url = f"http://127.0.0.1:{port}"
    command = ["bash", script_path, str(port), "--", "--log-disable", *options]
    with run_server(command, f"{url}/health", 800, env=_INITIAL_ENVIRONMENT):
        yield url
