"""Findings from Prometheus counters, and the Prometheus options of `diagnose`."""

import time

import pytest

from otel_stopreason._cli.diagnose import TOKEN_VARIABLE
from otel_stopreason._metrics import GENERATIONS, RECOVERIES, SENT_CAPS, TRUNCATIONS, WASTED_TOKENS
from tests.support.journal_samples import count_findings
from tests.support.provider import json_response, record_get_headers


def build_series(metric, increases, **labels):
    """Return a counter that rises by each of `increases`, one minute apart and ending a minute ago."""
    start_time = int(time.time()) - 60 * len(increases)
    values = [[start_time + 60 * index, str(sum(increases[: index + 1]))] for index in range(len(increases))]
    return {"metric": {"__name__": metric.series, "endpoint": "/a", "model": "m", **labels}, "values": values}


def serve_series(provider, *series, **fields):
    """Make `provider` respond to every query with `series`, and return the arguments that read them."""
    provider.set_responses(json_response({"data": {"result": series}, **fields}))
    return provider.url, "--since", "20m"


def build_truncation_series(increases, **labels):
    return (
        build_series(GENERATIONS, [50] * len(increases), outcome="complete", reason="stop"),
        build_series(GENERATIONS, increases, outcome="truncated", reason="length"),
        build_series(TRUNCATIONS, increases, **labels),
    )


def test_metrics_with_lower_sent_cap_report_cap_lowered(diagnose, provider):
    source_arguments = serve_series(
        provider,
        *build_truncation_series([0, 0, 4, 5], cause="requested_cap", cap="512"),
        build_series(SENT_CAPS, [50, 50, 0, 0], cap="1024"),
        build_series(SENT_CAPS, [0, 0, 54, 55], cap="512"),
    )
    [finding] = diagnose.get_only_group(*source_arguments)["verdicts"]
    assert (finding["label"], finding["count"]) == ("cap lowered from 1024 to 512", 9)


def test_metrics_with_recoveries_exclude_them_from_gate(diagnose, provider):
    labels = {"cause": "requested_cap", "cap": "256"}
    source_arguments = serve_series(
        provider, *build_truncation_series([5, 5], **labels), build_series(RECOVERIES, [4, 5], **labels)
    )
    assert count_findings(diagnose.get_only_group(*source_arguments)) == {"recovered": 9, "long_answers": 1}
    assert [
        diagnose.run(*source_arguments, "--fail-above", threshold).status for threshold in ("1%", "0.5%")
    ] == [0, 1]


@pytest.mark.parametrize(
    ("cause", "expected"),
    [("repetition", "repetition"), ("cap_ignored", "cap_ignored"), ("", "unexplained_cut")],
)
def test_metrics_cause_label_determines_finding(diagnose, provider, cause, expected):
    source_arguments = serve_series(provider, *build_truncation_series([5, 5], cause=cause, cap="256"))
    assert count_findings(diagnose.get_only_group(*source_arguments)) == {expected: 10}


def test_metrics_with_empty_outcome_report_wasted_tokens(diagnose, provider):
    source_arguments = serve_series(
        provider,
        build_series(GENERATIONS, [20, 20], outcome="empty", reason="stop"),
        build_series(WASTED_TOKENS, [300, 100], outcome="empty"),
    )
    [finding] = diagnose.get_only_group(*source_arguments)["verdicts"]
    assert (finding["kind"], finding["count"], finding["wasted_tokens"]) == ("empty_output", 40, 400)


def test_partial_data_is_a_warning_and_an_error_under_fail_above(diagnose, provider):
    source_arguments = serve_series(
        provider, build_series(GENERATIONS, [40], outcome="complete"), warnings=["store failed"]
    )
    result = diagnose.run(*source_arguments)
    assert (result.status, "partial data" in result.out) == (0, True)
    result = diagnose.run(*source_arguments, "--fail-above", "1%")
    assert (result.status, "partial data" in result.err) == (2, True)


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_token_and_tenant_options_become_headers(diagnose, provider, monkeypatch, encoding):
    request_headers = record_get_headers(provider, monkeypatch)
    monkeypatch.setenv(TOKEN_VARIABLE, "from-variable")
    source_arguments = serve_series(provider, build_series(GENERATIONS, [40], outcome="complete"))
    token_arguments = ("--token-file", "from-file\r\n".encode(encoding)) if encoding else ()
    assert diagnose.run_json(*source_arguments, "--tenant", "team-a", *token_arguments)["total"] == 40
    sent_values = {(headers["authorization"], headers["x-scope-orgid"]) for headers in request_headers}
    assert sent_values == {("Bearer from-file" if encoding else "Bearer from-variable", "team-a")}


def test_metrics_without_samples_is_an_error_that_names_the_series(diagnose, provider):
    assert f"{GENERATIONS.series} did not increase" in diagnose.get_error_message(*serve_series(provider))


def test_token_file_error_does_not_quote_its_argument(diagnose, provider):
    message = diagnose.get_error_message(provider.url, "--token-file", "CANARY")
    assert "cannot read --token-file" in message
    assert "CANARY" not in message
