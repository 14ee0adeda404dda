"""The three Prometheus export methods produce identical series."""

import sys
from contextlib import ExitStack
from subprocess import Popen

import pytest

from otel_stopreason._metrics import METRICS, START_TIME
from tests.support.monitoring_servers import build_scrape_config, run_prometheus, wait_until
from tests.support.otlp import parse_otlp_requests
from tests.support.provider import MockResponse
from tests.support.service import Service

OTLP_SETUP = """
import sys
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from otel_stopreason import StopReasonInstrumentor

reader = PeriodicExportingMetricReader(OTLPMetricExporter(sys.argv[1] + "/api/v1/otlp/v1/metrics"), 500)
provider = MeterProvider([reader], Resource({"service.name": "otlp"}), shutdown_on_exit=False)
StopReasonInstrumentor().instrument(meter_provider=provider)
"""
CALL_PROGRAM = """
import httpx, pathlib, sys, threading
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from otel_stopreason import endpoint, watch
from tests.support.payloads import build_chat_body

trace.set_tracer_provider(TracerProvider())
request = {"model": "m", "max_tokens": 512, "messages": [{"role": "user", "content": "Hi"}]}

def send_request(body):
    response = httpx.Response(200, json=body)
    client = httpx.Client(transport=httpx.MockTransport(lambda _: response))
    client.post("http://127.0.0.1/v1/chat/completions", json=request)

with endpoint('a "b" é', cap=4096, prompt_version="v1"), watch() as generations:
    send_request(build_chat_body("length", 512, 100))
    request["max_tokens"] = 1024
    send_request(build_chat_body("stop", 7))
send_request(build_chat_body("stop", 7))
send_request({"choices": 3})
pathlib.Path(sys.argv[2]).write_text(generations[0].trace_id)
threading.Event().wait()
"""


def normalize_labels(labels):
    own_labels = {
        name: label_value
        for name, label_value in labels.items()
        if name not in ("job", "instance") and not name.startswith("otel_scope_")
    }
    return frozenset((key, float(value) if key == "le" else value) for key, value in own_labels.items())


@pytest.mark.slow
def test_export_methods_give_equal_names_labels_values_and_exemplars(tmp_path, pytestconfig, provider):
    provider.set_responses(MockResponse(b""))
    client_service, exporter_service = Service(), Service()
    setup_code_by_job = {
        "client": client_service.get_example("A port of its own, in code", "python"),
        "exporter": exporter_service.get_example("OpenTelemetry's Prometheus exporter", "python"),
        "otlp": OTLP_SETUP,
    }
    config = {
        "scrape_configs": [
            build_scrape_config("client", client_service.metrics_port),
            build_scrape_config("exporter", exporter_service.metrics_port),
        ]
    }
    with run_prometheus("prometheus3", tmp_path, config) as server, ExitStack() as exit_stack:
        for job, setup_code in setup_code_by_job.items():
            command = [sys.executable, "-c", setup_code + CALL_PROGRAM, provider.url, tmp_path / job]
            exit_stack.callback(exit_stack.enter_context(Popen(command, cwd=pytestconfig.rootpath)).kill)

        def query_series(job):
            selector = f'{{__name__=~"stopreason_.+", job="{job}"}}'
            samples = parse_otlp_requests(provider)[0] if job == "otlp" else server.query(selector)
            return {
                normalize_labels(labels): labels["__name__"] == START_TIME.series or value
                for labels, value in samples
            }

        def assert_series_equal():
            assert server.sum_by_label("job", "stopreason_errors_total") == {"client": 1, "exporter": 1}
            assert query_series("client") == query_series("exporter") == query_series("otlp")
            assert all((tmp_path / job).stat().st_size for job in setup_code_by_job)
            return query_series("client")

        metric_names = {dict(labels)["__name__"] for labels in wait_until(assert_series_equal, 60)}
        assert metric_names == {
            metric.series + suffix
            for metric in (*METRICS, START_TIME)
            for suffix in (("_bucket", "_sum", "_count") if metric.buckets else ("",))
        }
        exemplars = server.fetch_data("query_exemplars", query='{__name__=~"stopreason_.+"}')
        trace_ids = {
            series["seriesLabels"]["job"]: series["exemplars"][0]["labels"]["trace_id"]
            for series in exemplars
        }
        assert trace_ids == {"client": (tmp_path / "client").read_text()}
        assert parse_otlp_requests(provider)[1] == {
            "stopreason_truncations_total": {(tmp_path / "otlp").read_text()}
        }
        assert {series["seriesLabels"]["__name__"] for series in exemplars} == {
            "stopreason_truncations_total"
        }
