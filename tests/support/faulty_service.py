"""An unchanged FastAPI service under `opentelemetry-instrument`, with six faulty routes and a healthy one.

The service calls a loopback gateway through the openai and anthropic SDKs, and has no configured cap.

    with run_faulty_service(tmp_path) as service:
        service.send_requests(40)      # Before: the clamp route sends a cap of 1024.
        service.change_model()
        service.send_requests(40)      # After: the cap is 512. The other defects are in both phases.
        ...                            # Read service.journal_path, or scrape service.metrics_port.
"""

import os
import sys
from contextlib import contextmanager
from itertools import count, islice

import httpx

from tests.integration.faulty_gateway import FaultyGateway
from tests.support.external import NO_EXPORTERS, ROOT, find_executable, find_free_port, run_server

SERVICE_NAME = "helpdesk"
OLD_MODEL, NEW_MODEL = "claude-sonnet-4-5", "claude-sonnet-5"

CLAMP_ROUTE = "/tickets/{item_id}/summary"
"""The cap decreases from 1024 to 512 with `NEW_MODEL`, which truncates about 30%."""
GATEWAY_LIMIT_ROUTE = "/chat/{item_id}"
"""Streams without usage, with a cap of 2048. The gateway truncates about 35% at 128 tokens."""
LOOP_ROUTE = "/poems/{item_id}"
"""About 40% of the responses are a loop of the real model, truncated at the cap of 200."""
EMPTY_ROUTE = "/questions/{item_id}"
"""About 40% of the responses have a normal stop reason and no output."""
REASONING_ROUTE = "/plans/{item_id}"
"""Reasoning exhausts the cap of 2048 in about 35% of the responses."""
RETRY_ROUTE = "/reports/{item_id}"
"""About 33% of the responses are truncated at a cap of 256. Each retry has a cap of 1024, and completes."""
HEALTHY_ROUTE = "/titles/{item_id}"

_PROMPT_VERBS = {
    CLAMP_ROUTE: "Summarize",
    GATEWAY_LIMIT_ROUTE: "Discuss",
    LOOP_ROUTE: "Compose",
    EMPTY_ROUTE: "Explain",
    REASONING_ROUTE: "Plan",
    RETRY_ROUTE: "Draft",
    HEALTHY_ROUTE: "Title",
}
ROUTES = tuple(_PROMPT_VERBS)
"""The route templates, which are also the endpoint names."""


class FaultyService:
    """Sends traffic to the running service, and reports the gateway's response counts."""

    def __init__(self, directory, gateway):
        self.journal_path, self.deployment_path = directory / "journal.jsonl", directory / "deployment.txt"
        self.port, self.metrics_port = find_free_port(), find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._gateway, self._item_ids = gateway, count()
        self.change_model(OLD_MODEL)

    def change_model(self, model=NEW_MODEL):
        """Set the model of `CLAMP_ROUTE`. `OLD_MODEL` removes the clamp."""
        self.deployment_path.write_text(model)

    def send_requests(self, request_count, routes=ROUTES):
        """Send `request_count` requests to each of `routes`, each with a new prompt."""
        with httpx.Client(base_url=self.url, timeout=120, verify=False) as client:
            for item_id in islice(self._item_ids, request_count):
                for route in routes:
                    client.post(route.format(item_id=item_id)).raise_for_status()

    def count_generations(self, route):
        """Return the number of responses that the gateway has sent for `route`, retries included."""
        return self._gateway.generation_counts[_PROMPT_VERBS[route]]

    def count_affected(self, route):
        """Return the number of truncated or empty responses for `route`."""
        return self._gateway.affected_counts[_PROMPT_VERBS[route]]


@contextmanager
def run_faulty_service(directory, **environment):
    """Yield a `FaultyService` that writes its files to `directory`. `environment` overrides its variables."""
    with FaultyGateway() as gateway:
        service = FaultyService(directory, gateway)
        environment_variables = {
            **os.environ,
            **NO_EXPORTERS,
            "OTEL_SERVICE_NAME": SERVICE_NAME,
            "OTEL_PYTHON_STOPREASON_JOURNAL": str(service.journal_path),
            "OTEL_PYTHON_STOPREASON_METRICS": "prometheus",
            "OTEL_PYTHON_STOPREASON_PROMETHEUS_PORT": str(service.metrics_port),
            "OPENAI_BASE_URL": f"{gateway.url}/v1",
            "OPENAI_API_KEY": "dummy",
            "ANTHROPIC_BASE_URL": gateway.url,
            "ANTHROPIC_API_KEY": "dummy",
            "DEPLOYMENT_FILE": str(service.deployment_path),
            "TMPDIR": str(directory),
            **environment,
        }
        command = [
            *(find_executable("opentelemetry-instrument"), sys.executable, "-m", "uvicorn"),
            *("tests.integration.faulty_app:app", "--host=127.0.0.1", f"--port={service.port}"),
            "--log-level=warning",
        ]
        with run_server(
            command, f"{service.url}/ready", cwd=ROOT, env=environment_variables, start_new_session=True
        ):
            yield service


def write_faulty_journal(directory, request_count=40):
    """Send `request_count` requests to each route in each phase, and return the stopped `FaultyService`."""
    with run_faulty_service(directory) as service:
        service.send_requests(request_count)
        service.change_model()
        service.send_requests(request_count)
    return service
