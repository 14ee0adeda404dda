"""The manual's introductory examples run, its API page matches the code, and its links resolve."""

import inspect
import os
import re
import subprocess
import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import otel_stopreason
from tests.support import payloads
from tests.support.docs import get_code_block, get_code_blocks
from tests.support.external import BIN, ROOT, find_free_port
from tests.support.monitoring_servers import run_program
from tests.support.provider import MockResponse, Provider, json_response

GETTING_STARTED = "docs/getting-started.md"
PAGE_PATHS = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
APP_SOURCE = """
import os, urllib.request
from openai import OpenAI

OpenAI().chat.completions.create(model="m", max_tokens=512, messages=[])
if port := os.environ.get("OTEL_PYTHON_STOPREASON_PROMETHEUS_PORT"):
    print(urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode())
"""


@pytest.fixture
def run_example(provider, tmp_path):
    """Return a function that runs commands next to an `app.py` whose output is truncated."""
    provider.set_responses(json_response(payloads.build_chat_body("length", 512)))
    (tmp_path / "app.py").write_text(APP_SOURCE)
    environment_variables = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "dummy"}
    environment_variables["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"

    def run_example(code, program=("sh", "-ec")):
        code = re.sub(r"(?m)^pip install .*", "", code)
        result = subprocess.run(
            [*program, code],
            cwd=tmp_path,
            env=os.environ | environment_variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result

    return run_example


def test_run_example_reports_truncation(run_example):
    result = run_example(get_code_block(GETTING_STARTED, "sh", "No telemetry stack").code)
    assert "1 truncated" in result.stderr
    assert "1 truncated" in result.stdout


def test_otlp_example_exports_span_and_metrics(run_example):
    with Provider() as collector:
        collector.set_responses(MockResponse(b"", "application/x-protobuf"))
        run_example(
            get_code_block(GETTING_STARTED, "sh", "OTLP").code.replace("http://localhost:4318", collector.url)
        )
        bodies_by_path = {path: body for _, path, body in collector.requests}
    [resource] = ExportTraceServiceRequest.FromString(bodies_by_path["/v1/traces"]).resource_spans
    spans = [span for scope in resource.scope_spans for span in scope.spans]
    outcomes = [
        attribute.value.string_value
        for span in spans
        for attribute in span.attributes
        if attribute.key == "stopreason.outcome"
    ]
    assert outcomes == ["truncated"]
    assert b"stopreason.truncations" in bodies_by_path["/v1/metrics"]


def test_prometheus_example_serves_metrics(run_example):
    result = run_example(
        get_code_block(GETTING_STARTED, "sh", "Prometheus").code.replace("9464", str(find_free_port()))
    )
    assert re.search(r'stopreason_generations_total\{.*outcome="truncated".*\} 1', result.stdout)


def test_prometheus_configuration_loads_exported_rules(run_example, tmp_path):
    heading = "Alerts and dashboards"
    run_example(get_code_block(GETTING_STARTED, "sh", heading).code)
    config_path = tmp_path / "prometheus.yml"
    config_path.write_text(get_code_block(GETTING_STARTED, "yaml", heading).code)
    assert "1 rule files found" in run_program("prometheus3", "promtool", "check", "config", config_path)


def test_python_example_prints_documented_output(run_example):
    result = run_example(get_code_block(GETTING_STARTED, "python", "In code").code, (sys.executable, "-c"))
    assert result.stdout == get_code_block(GETTING_STARTED, "text").code


def test_logging_example_writes_generation_to_stderr(run_example):
    source = get_code_block(GETTING_STARTED, "python", "Troubleshooting").code + APP_SOURCE
    result = run_example(source, (BIN / "otel-stopreason", "run", "--", sys.executable, "-c"))
    assert "otel_stopreason:generation outcome='truncated'" in result.stderr


def test_readme_example_reports_truncation(run_example):
    assert "1 truncated" in run_example(get_code_block("README.md", "sh", "Use it").code).stderr


def describe_parameters(function):
    return [
        (parameter.name, parameter.kind, parameter.default)
        for parameter in inspect.signature(function).parameters.values()
    ]


def test_api_page_signatures_match_the_code():
    documented_functions = {}
    for block in get_code_blocks("docs/api.md", "python"):
        documented_functions |= {name: value for name, value in block.run().items() if callable(value)}
    assert len(documented_functions) == 6
    for name, stub in documented_functions.items():
        actual_object = getattr(otel_stopreason, name)
        if inspect.isfunction(stub):
            assert describe_parameters(stub) == describe_parameters(actual_object)
        for method_name, method in inspect.getmembers(stub, inspect.isfunction):
            assert describe_parameters(method) == describe_parameters(getattr(actual_object, method_name))


def test_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in otel_stopreason.__all__ if not re.search(rf"\b{name}\b", page)] == []


def test_readme_links_to_every_page():
    readme_text = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme_text] == []


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for link_target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        linked_page = page.parent / link_target if link_target else page
        assert linked_page.exists(), link_target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked_page.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
