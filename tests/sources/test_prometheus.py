"""The Prometheus source, against a real server whose history has the labels of the real metrics sink."""

import base64
import socket
import time
from collections import Counter

import pytest

from otel_stopreason import Cause, Generation, Outcome
from otel_stopreason._errors import InputError
from otel_stopreason._sources import read_sources
from otel_stopreason._sources.timestamps import Period, parse_time_argument
from tests.monitoring.scenario import Process, format_selector
from tests.support.monitoring_servers import VERSION_PARAMS, run_program, run_prometheus
from tests.support.provider import MockResponse, json_response, record_get_headers

HISTORY_MINUTES = 240
START_TIME = int(time.time()) // 60 * 60 - (HISTORY_MINUTES + 1) * 60


def format_minute(minute):
    return str(START_TIME + 60 * minute)


def build_generation(endpoint, output_tokens, cap=None, cause=None, **fields):
    outcome, reason = (Outcome.TRUNCATED, "length") if cause else (Outcome.COMPLETE, "stop")
    fields |= {"endpoint": endpoint, "response_model": "m", "cap": cap, "output_tokens": output_tokens}
    return Generation(outcome, cause, reasons=(reason,), streamed=False, cap_known=True, **fields)


def build_processes():
    clamped_process = Process(START_TIME - 1, job="shop", instance="a", endpoint="http-port")
    clamped_process.run_minutes(120, (build_generation("summary", 200, 1024, configured_cap=1024), 10))
    clamped_process.restart(START_TIME + 120 * 60 - 1).run_minutes(
        120,
        (build_generation("summary", 200, 512, configured_cap=1024), 9),
        (build_generation("summary", 512, 512, Cause.CAP_MISMATCH, configured_cap=1024), 1),
    )
    # The same counts before and after a restart, so that no counter decreases.
    low_traffic_process = Process(START_TIME - 1, job="mail", instance="b")
    for minute in (0, 120):
        low_traffic_process.restart(START_TIME + minute * 60 - 1).run_minutes(50)
        truncated_generation = build_generation("draft", 1000, 8192, Cause.BELOW_CAP)
        low_traffic_process.add(truncated_generation).add_recovery(truncated_generation)
        low_traffic_process.add(build_generation("draft", 256, None, Cause.PROVIDER_DEFAULT)).run_minutes(70)
    long_running_process = Process(START_TIME - 10**7, job="chat", instance="c")
    chat_generation = build_generation("chat", 50, 900)
    long_running_process.add(chat_generation, 5000).run_minutes(1).run_minutes(100, (chat_generation, 1))
    return clamped_process, low_traffic_process, long_running_process


def generate_samples():
    for process in build_processes():
        for minute, scrape in enumerate(process.scrapes):
            for (metric_name, label_pairs), value in scrape.items():
                labels = {
                    f"exported_{label}" if label in process.target else label: value
                    for label, value in label_pairs
                    if value
                }
                selector = format_selector(metric_name, labels | process.target)
                yield minute, f"{selector} {value} {format_minute(minute)}\n"


@pytest.fixture(scope="module", params=VERSION_PARAMS)
def prometheus_url(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prometheus")
    history_path = directory / "history.txt"
    history_path.write_text("".join(line for _, line in sorted(generate_samples())) + "# EOF\n")
    run_program(
        request.param,
        "promtool",
        "tsdb",
        "create-blocks-from",
        "openmetrics",
        history_path,
        directory / "data",
    )
    with run_prometheus(request.param, directory, {}) as server:
        yield server.url


@pytest.mark.slow
def test_increases_are_exact_across_restarts(prometheus_url, read_status):
    rows = list(read_sources([prometheus_url], read_status))

    def sum_weights(kind, *fields):
        weights = Counter()
        for row in rows:
            if row.kind == kind:
                weights[tuple(getattr(row, field) for field in ("endpoint", *fields))] += row.weight
        return weights

    assert sum_weights("outcome", "outcome") == {
        ("summary", "complete"): 2280,
        ("summary", "truncated"): 120,
        ("draft", "truncated"): 4,
        ("chat", "complete"): 100,
    }
    assert sum_weights("truncation", "cause", "cap", "cap_known", "output_tokens") == {
        ("summary", "cap_mismatch", 512, True, 512): 120,
        ("draft", "below_cap", 8192, True, 1000): 2,
        ("draft", "provider_default", None, True, 256): 2,
    }
    assert sum_weights("cap_mismatch", "cap", "configured_cap") == {("summary", 512, 1024): 1200}
    assert sum_weights("recovery", "cause", "cap") == {("draft", "below_cap", 8192): 2}
    assert sum_weights("sent_cap", "cap") == {
        ("summary", 1024): 1200,
        ("summary", 512): 1200,
        ("draft", 8192): 2,
        ("chat", 900): 100,
    }
    assert sum_weights("wasted_tokens") == {("summary",): 120 * 512, ("draft",): 2 * 1256}
    assert read_status.warnings == []


@pytest.mark.slow
def test_diagnose_finds_limit_and_length_buckets(diagnose, prometheus_url):
    group = diagnose.get_only_group(prometheus_url, "--endpoint", "summary")
    assert group["walls"] == [{"tokens": 512, "count": 120}]
    assert "cap_mismatch" in [finding["kind"] for finding in group["verdicts"]]
    assert [(bucket["low"], bucket["high"], bucket["count"]) for bucket in group["histogram"]] == [
        (129, 256, 2280),
        (257, 512, 120),
    ]


@pytest.mark.slow
def test_period_and_matchers_select_samples(diagnose, prometheus_url):
    period_flags = ("--since", format_minute(100), "--until", format_minute(130))
    group = diagnose.get_only_group(f"{prometheus_url}/graph", "--match", 'job="shop"', *period_flags)
    assert (group["total"], group["cut"]) == (300, 10)
    report = diagnose.run_json(
        prometheus_url, "--endpoint", "summary", "--compare", f"time={format_minute(120)}"
    )
    [comparison] = report["comparisons"]
    assert (comparison["first"]["total"], comparison["second"]["total"]) == (1200, 1200)
    assert "no generations found" in diagnose.get_error_message(prometheus_url, "--match", 'job="none"')
    assert "check --match" in diagnose.get_error_message(prometheus_url, "--match", "job=")


def build_query_response(**fields):
    series = {"metric": {"__name__": "stopreason_generations_total"}, "values": [[time.time() - 9, "7"]]}
    return json_response({"data": {"result": [series]}, **fields})


@pytest.fixture
def request_headers(provider, monkeypatch):
    """The headers of each GET request that `provider` receives."""
    return record_get_headers(provider, monkeypatch)


@pytest.fixture
def count_generations(read_status):
    def read_last_minute(url, **options):
        rows = read_sources([url], read_status, Period(parse_time_argument("1m")), **options)
        return sum(row.weight for row in rows)

    return read_last_minute


def test_url_credentials_are_sent_and_not_reported(count_generations, read_status, provider, request_headers):
    provider.set_responses(build_query_response())
    assert count_generations(provider.url.replace("//", "//CANARY:CANARY%2F@") + "/CANARY?token=CANARY") == 7
    expected_header = "Basic " + base64.b64encode(b"CANARY:CANARY/").decode()
    assert {headers["authorization"] for headers in request_headers} == {expected_header}
    assert provider.requests[0][1].startswith("/CANARY/api/v1/query?token=CANARY&query=")
    assert read_status.sources == [provider.url]


def test_token_and_tenant_are_sent_but_not_after_redirect(count_generations, provider, request_headers):
    provider.set_responses(
        MockResponse(b"", status=302, headers={"location": "/other"}), build_query_response()
    )
    assert count_generations(provider.url, token="CANARY\n", tenant="team-a") == 7
    assert [(headers["authorization"], headers["x-scope-orgid"]) for headers in request_headers[:3]] == [
        ("Bearer CANARY", "team-a"),
        (None, None),
        ("Bearer CANARY", "team-a"),
    ]


@pytest.mark.parametrize(
    ("response", "token", "expected_message"),
    [
        (MockResponse(b"CANARY", status=401), "CANARY", "HTTP status 401: check the bearer token"),
        (MockResponse(b"<html>CANARY"), "CANARY", "did not return a Prometheus response"),
        (None, "CANARY\nCANARY", "the bearer token must be printable ASCII"),
    ],
)
def test_query_error_quotes_no_token_or_body(count_generations, provider, response, token, expected_message):
    provider.set_responses(response)
    with pytest.raises(InputError, match=expected_message) as error:
        count_generations(provider.url, token=token)
    assert "CANARY" not in str(error.value)


@pytest.mark.parametrize(
    ("url_template", "expected_message"),
    [
        ("http://user:CANARY@{}", "cannot connect to .*refused"),
        ("http://user:CANARY/x@{}", "the Prometheus URL is invalid"),
        ("user:CANARY@{}", "starts with http"),
        ("htp://{}?token=CANARY", "starts with http"),
        ("http://{}/CANARY x", "cannot connect"),
    ],
)
def test_url_error_quotes_no_credentials(count_generations, url_template, expected_message):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=expected_message) as error:
            count_generations(url_template.format("{}:{}".format(*bound_socket.getsockname())))
    assert "CANARY" not in str(error.value)


@pytest.mark.parametrize("fields", [{"warnings": ["store https://CANARY failed"]}, {"isPartial": True}])
def test_partial_data_gives_one_warning(count_generations, read_status, provider, fields):
    provider.set_responses(build_query_response(**fields))
    assert count_generations(provider.url) == 7
    assert read_status.warnings == [f"{provider.url} reported partial data, so counts may be too low."]


def test_partial_data_is_an_error_only_under_fail_above(diagnose, provider, request_headers, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_STOPREASON_PROMETHEUS_TOKEN", "CANARY")
    provider.set_responses(build_query_response(warnings=["store failed"]))
    arguments = (provider.url, "--since", "1m", "--tenant", "team-a")
    results = [diagnose.run(*arguments), diagnose.run(*arguments, "--fail-above", "50%")]
    assert [result.status for result in results] == [0, 2]
    outputs = [result.out + result.err for result in results]
    assert all("partial data" in output and "CANARY" not in output for output in outputs)
    assert request_headers[0]["authorization"] == "Bearer CANARY"
