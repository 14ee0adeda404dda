"""Runs small test suites in a subprocess, with the installed pytest plugin."""

import os
import re
import subprocess
import sys
from textwrap import dedent
from xml.etree import ElementTree

import pytest

from tests.support import payloads
from tests.support.cli import run_cli
from tests.support.docs import get_code_block
from tests.support.provider import json_response

APP_SOURCE = """
import httpx

URL = "http://llm.test/v1/chat/completions"

def build_body(reason, tokens=5, text="Hello"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
    return {"id": "c1", "choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": tokens}}

def build_request(prompt, cap=64):
    return {"model": "my-model", "max_tokens": cap, "messages": [{"role": "user", "content": prompt}]}

def create_transport(body):
    return httpx.MockTransport(lambda _: httpx.Response(200, json=body))

def generate(prompt, body, cap=64):
    httpx.Client(transport=create_transport(body)).post(URL, json=build_request(prompt, cap))

def summarize(prompt):
    httpx.Client(transport=create_transport(TRUNCATED)).post(URL, json=build_request(prompt))
    return "Hello"

COMPLETE, TRUNCATED = build_body("stop"), build_body("length", 64)
"""
# The name of each test starts with its expected result.
SUITE_SOURCE = """
import json, threading, unittest
import httpx, pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from otel_stopreason import Outcome, StopReasonInstrumentor
from app import *

summarize("during collection")

def test_passed_no_generation(): pass
def test_passed_complete(): generate("a", COMPLETE)
def test_passed_refused(): generate("b", build_body("content_filter"))
def test_failed_truncated(): summarize("c")
def test_failed_empty(): generate("d", build_body("stop", 1, ""))
def test_failed_malformed(): generate("e", build_body("malformed_function_call"))
def test_failed_context_exceeded(): generate("f", build_body("model_length"))

def test_failed_interrupted():
    event = b'data: {"choices": [{"index": 0, "delta": {"content": "He"}}]}\\n\\n'
    response = httpx.Response(200, content=iter([event]), headers={"content-type": "text/event-stream"})
    client = httpx.Client(transport=httpx.MockTransport(lambda _: response))
    client.post(URL, json=build_request("g") | {"stream": True})

def test_passed_recovered():
    for body, cap in (TRUNCATED, 64), (COMPLETE, 128):
        generate("h", body, cap)

def test_failed_unrelated_success():
    summarize("i")
    generate("j", COMPLETE, 128)

@pytest.mark.stopreason(allow="empty")
class TestMarkers:
    @pytest.mark.stopreason(allow=[Outcome.TRUNCATED])
    def test_passed_both_allowed(self):
        summarize("k")
        generate("l", build_body("stop", 1, ""))

    def test_failed_other_outcome(self): summarize("m")

@pytest.mark.stopreason(allow=["trunkated"])
def test_error_unknown_outcome(): pass

@pytest.mark.xfail(strict=True)
def test_skipped_xfail(): summarize("n")

def test_failed_own_exception(): json.loads(summarize("o"))

class TestUnittest(unittest.TestCase):
    def test_failed_unittest(self): summarize("p")

def test_failed_thread():
    thread = threading.Thread(target=summarize, args=["q"])
    thread.start()
    thread.join()

@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_failed_async(anyio_backend):
    await httpx.AsyncClient(transport=create_transport(TRUNCATED)).post(URL, json=build_request("r"))

@pytest.fixture
def truncating_setup(): summarize("s")

@pytest.fixture
def truncating_teardown():
    yield
    summarize("t")

def test_failed_setup(truncating_setup): pass
def test_error_teardown(truncating_teardown): pass

def test_passed_no_spans():
    exporter, tracer_provider = InMemorySpanExporter(), TracerProvider()
    tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(tracer_provider)
    generate("u", COMPLETE)
    assert not exporter.get_finished_spans()

def test_failed_self_instrumented(tmp_path):
    StopReasonInstrumentor().instrument(journal=tmp_path / "journal")
    summarize("v")
    StopReasonInstrumentor().uninstrument()
    assert len((tmp_path / "journal").read_text().splitlines()) == 1

def test_failed_after_uninstrument(): summarize("w")
"""
PLUGIN_FLAGS = ("--disable-plugin-autoload", "-p", "stopreason", "-p", "no:cacheprovider", "--strict-markers")


@pytest.fixture
def run_pytest(tmp_path):
    """Return a function that runs a suite, and returns stdout and the JUnit element of each test."""

    def run_pytest(suite, *flags):
        (tmp_path / "app.py").write_text(APP_SOURCE)
        (tmp_path / "test_app.py").write_text(dedent(suite))
        command = [sys.executable, "-m", "pytest", *PLUGIN_FLAGS, "--junitxml=junit.xml", *flags]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode in (0, 1), result.stdout + result.stderr
        test_cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
        return result.stdout, {test_case.get("name"): test_case for test_case in test_cases}

    return run_pytest


def get_result(test_case):
    return {"failure": "failed"}.get(test_case[0].tag, test_case[0].tag) if len(test_case) else "passed"


def assert_results_match_names(test_cases):
    results = {name: get_result(test_case) for name, test_case in test_cases.items()}
    assert results == {name: name.split("_")[1] for name in test_cases}


@pytest.mark.parametrize("flags", [[], ["-p", "xdist", "-n", "2"]], ids=["one process", "xdist"])
def test_plugin_with_flag_fails_tests_with_incomplete_generations(flags, run_pytest):
    output, test_cases = run_pytest(SUITE_SOURCE, "--stopreason", "-p", "anyio", *flags)
    assert len(test_cases) == SUITE_SOURCE.count("def test_")
    assert_results_match_names(test_cases)
    assert "stopreason: checked 24 generations" in output
    for name, test_case in test_cases.items():
        if name.startswith("test_failed") and name != "test_failed_own_exception":
            assert "LLM generations were" in test_case[0].text
    assert "'trunkated'" in test_cases["test_error_unknown_outcome"][0].text
    assert "JSONDecodeError" in test_cases["test_failed_own_exception"][0].text
    assert re.search(r"Captured stopreason call -+\n1 of 1 LLM generations were truncated", output)


def test_plugin_without_flag_imports_nothing_else(run_pytest):
    output, test_cases = run_pytest("""
        import sys, pytest
        from app import summarize

        @pytest.mark.stopreason(allow=["empty"])
        def test_passed_inactive():
            summarize("a")
            imported_modules = {name for name in sys.modules if name.startswith(("otel_", "opentelemetry"))}
            imported_modules.discard("otel_stopreason._version")
            assert imported_modules == {"otel_stopreason", "otel_stopreason._pytest_plugin"}
    """)
    assert get_result(test_cases["test_passed_inactive"]) == "passed"
    assert "stopreason:" not in output


def test_plugin_with_no_generation_prints_hint(run_pytest):
    output, _ = run_pytest("def test_nothing(): pass", "--stopreason")
    assert "stopreason: checked 0 generations (calls to a mocked SDK" in output


def test_plugin_with_replayed_responses_fails_tests(run_pytest, provider):
    provider.set_responses(json_response(payloads.build_chat_body("length", 64)))
    suite_source = f"""
        import aiohttp, asyncio, httpx, pytest, requests
        from app import *

        LIVE_URL = "{provider.url}/v1/chat/completions"

        @pytest.mark.vcr
        def test_failed_vcr_httpx(): httpx.post(LIVE_URL, json=build_request("a"))

        @pytest.mark.vcr
        def test_failed_vcr_async_httpx():
            asyncio.run(httpx.AsyncClient().post(LIVE_URL, json=build_request("b")))

        @pytest.mark.vcr
        def test_failed_vcr_requests(): requests.post(LIVE_URL, json=build_request("c"))

        @pytest.mark.vcr
        def test_failed_vcr_aiohttp():
            async def send_request():
                async with aiohttp.ClientSession() as session:
                    await (await session.post(LIVE_URL, json=build_request("e"))).json()

            asyncio.run(send_request())

        def test_failed_respx(respx_mock):
            respx_mock.post(LIVE_URL).respond(json=TRUNCATED)
            httpx.post(LIVE_URL, json=build_request("d"))
    """
    for record_mode in ("once", "none"):
        flags = ("--stopreason", "-p", "recording", "-p", "respx", "--record-mode", record_mode)
        output, test_cases = run_pytest(suite_source, *flags)
        assert ["cause=requested_cap" in test_case[0].text for test_case in test_cases.values()] == [True] * 5
        assert "stopreason: checked 5 generations" in output
        assert len(provider.requests) == 4


def test_documented_marker_passes_and_message_matches(run_pytest):
    suite_source = get_code_block("docs/ci.md", "python", "Allow an outcome").code
    _, test_cases = run_pytest(suite_source + "\ndef test_summary():\n    summarize('a')", "--stopreason")
    allowed_case, failing_case = test_cases.values()
    expected_message = get_code_block("docs/ci.md", "text", "Gate each test").code.strip()
    assert get_result(allowed_case) == "passed"
    assert re.sub(r"at \S*?(\w+\.py):\d+", r"at \1", failing_case[0].text) == re.sub(
        r":\d+", "", expected_message
    )


def test_plugin_under_run_emits_no_warning_and_both_record(tmp_path):
    (tmp_path / "app.py").write_text(APP_SOURCE)
    (tmp_path / "test_app.py").write_text("from app import *\ndef test_summary(): summarize('a')")
    command = [sys.executable, "-m", "pytest", *PLUGIN_FLAGS, "-W", "error", "--stopreason"]
    result = run_cli("run", "--", *command, cwd=tmp_path, env={"OTEL_PYTHON_STOPREASON_METRICS": "none"})
    assert "1 failed" in result.stdout
    assert "truncated" in result.stderr
