"""CPU time and recorded series of rule files, at 100 pods of 20 endpoints scraped every 15 seconds.

Each rule file has a separate Prometheus server. The CPU time of a server without rules is subtracted.
Run scripts/install-monitoring first, then: python -m benchmarks.rule_cost [RULE_FILE ...]
"""

import argparse
import re
import tempfile
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from msgspec.structs import replace

from otel_stopreason import Cause, Generation, Outcome
from tests.monitoring.scenario import Process, format_selector
from tests.support.external import ROOT
from tests.support.monitoring_servers import fetch_text, run_prometheus

POD_COUNT, ENDPOINT_COUNT, SCRAPE_SECONDS = 100, 20, 15
COMPLETE_GENERATION = Generation(
    Outcome.COMPLETE, reasons=("stop",), provider="openai", request_model="m", cap=1000, output_tokens=100
)
TRUNCATED_GENERATION = replace(
    COMPLETE_GENERATION,
    outcome=Outcome.TRUNCATED,
    cause=Cause.REQUESTED_CAP,
    reasons=("length",),
    output_tokens=1000,
)


class ExpositionHandler(BaseHTTPRequestHandler):
    """Serves the same exposition for every pod."""

    def do_GET(self):
        body = self.server.exposition
        self.send_response(200)
        self.send_header("content-type", "text/plain; version=0.0.4")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def generate_traffic(exporter, duration_seconds, process):
    """Update the exposition once per scrape interval. 0.5% of the generations are truncated."""
    traffic = [
        (replace(generation, endpoint=f"/route{index}"), count)
        for index in range(ENDPOINT_COUNT)
        for generation, count in (
            (COMPLETE_GENERATION, 189),
            (replace(COMPLETE_GENERATION, output_tokens=10), 10),
            (TRUNCATED_GENERATION, 1),
        )
    ]
    for _ in range(duration_seconds // SCRAPE_SECONDS):
        series_values = process.scrape(*traffic).scrapes.pop()
        lines = [
            f"{format_selector(name, dict(label_pairs))} {value}\n"
            for (name, label_pairs), value in series_values.items()
        ]
        exporter.exposition = "".join(lines).encode()
        time.sleep(SCRAPE_SECONDS)


def read_cpu_seconds(server):
    return float(re.search(r"^process_cpu_seconds_total (\S+)", fetch_text(f"{server.url}/metrics"), re.M)[1])


def count_series(server, name_regex):
    return int(sum(value for _, value in server.query(f'count({{__name__=~"{name_regex}"}})')))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rule_files", nargs="*", type=Path, default=[ROOT / "alerts/rules.yml"])
    parser.add_argument("--warm-up", type=int, default=12, help="minutes before the measurement")
    parser.add_argument("--minutes", type=int, default=6, help="minutes of measurement")
    arguments = parser.parse_args()
    with ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        exporter = exit_stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ExpositionHandler))
        exporter.exposition = b""
        threading.Thread(target=exporter.serve_forever, daemon=True).start()
        targets = [
            {"targets": [f"127.0.0.1:{exporter.server_port}"], "labels": {"instance": pod, "pod": pod}}
            for pod in map("pod{}".format, range(POD_COUNT))
        ]
        scrape_config = {
            "job_name": "app",
            "scrape_interval": f"{SCRAPE_SECONDS}s",
            "static_configs": targets,
        }
        servers = []
        for index, paths in enumerate([[], *[[str(path.resolve())] for path in arguments.rule_files]]):
            config = {"scrape_configs": [scrape_config], "rule_files": paths}
            servers.append(
                exit_stack.enter_context(run_prometheus("prometheus3", directory / str(index), config))
            )
        process = Process(time.time())
        generate_traffic(exporter, 60 * arguments.warm_up, process)
        start_seconds, start_time = [read_cpu_seconds(server) for server in servers], time.monotonic()
        generate_traffic(exporter, 60 * arguments.minutes, process)
        elapsed_minutes = (time.monotonic() - start_time) / 60
        baseline_cost, *costs = [
            (read_cpu_seconds(server) - initial_seconds) / elapsed_minutes
            for server, initial_seconds in zip(servers, start_seconds, strict=True)
        ]
        raw_count = count_series(servers[0], "stopreason_.+")
        print(f"No rules: {baseline_cost:.2f} CPU-seconds a minute, {raw_count} raw series")
        for path, server, cost in zip(arguments.rule_files, servers[1:], costs, strict=True):
            recorded_count = count_series(server, "stopreason:.+")
            print(
                f"{path}: {cost - baseline_cost:.2f} more CPU-seconds a minute, "
                f"{recorded_count} recorded series"
            )


if __name__ == "__main__":
    main()
