"""`--fail-above`, and the thresholds and caps of the configuration file."""

import pytest

from otel_stopreason._analysis import diagnosis
from tests.support.journal_samples import (
    build_capped_records,
    build_clamp_incident,
    build_journal_record,
    build_minimal_record,
    count_findings,
    sample_lengths,
)

CONFIG_CONTENT = b"""
[endpoints."/titles/*"]
threshold = "20%"
[endpoints."/invoices"]
cap = 1024
must_finish = true
[services.shop.endpoints."/titles/*"]
threshold = "5%"
"""


def build_late_failure_table(healthy_group_count):
    healthy_lines = "".join(f"e{index},stop,20\n" for index in range(healthy_group_count)) * 10
    return f"endpoint,finish_reason,output_tokens\n{healthy_lines}checkout,length,512\n".encode()


@pytest.mark.parametrize(
    ("ratio", "expected_status"), [("0.04", 1), ("0,04", 1), ("4%", 1), ("0", 1), ("4.1%", 0), ("0.5", 0)]
)
def test_fail_above_compares_ratio_with_threshold(diagnose, ratio, expected_status):
    result = diagnose.run(build_clamp_incident(), "--fail-above", ratio)
    assert (result.status, "4.1% truncated" in result.err) == (expected_status, bool(expected_status))
    assert "4.1% truncated" in result.out


def test_fail_above_with_unreported_limit_fails(diagnose):
    records = [build_minimal_record("stop", min(length, 400)) for length in sample_lengths(500)]
    assert diagnose.run(records, "--fail-above", "2%").status == 1


def test_fail_above_with_small_failing_endpoint_names_it(diagnose):
    records = build_capped_records(sample_lengths(2000), 9000, 9000)
    records += [build_journal_record("length", 64, 64, endpoint="small")] * 5
    assert "small" in diagnose.run(records, "--fail-above", "2%").err


def test_fail_above_with_failing_endpoint_after_1000_groups_fails(diagnose):
    result = diagnose.run(build_late_failure_table(1100), "--fail-above", "10%")
    assert (result.status, result.err) == (1, "Over --fail-above 10%: 100.0% truncated in checkout\n")


def test_fail_above_with_pooled_groups_is_an_error(diagnose, monkeypatch):
    monkeypatch.setattr(diagnosis, "MAX_GROUPS", 5)
    report = diagnose.run_json(build_late_failure_table(8))
    assert (len(report["groups"]), report["total"], report["pooled"]) == (6, 81, 31)
    result = diagnose.run(build_late_failure_table(8), "--fail-above", "10%")
    assert result.status == 2
    assert "cannot check more than" in result.err


@pytest.mark.parametrize(
    ("endpoint", "arguments", "expected_status"),
    [
        ("/titles/7", ("--fail-above", "1%"), 0),
        ("/titles/7", ("--fail-above", "1%", "--service", "shop"), 1),
        ("/summary", ("--fail-above", "1%"), 1),
        ("/invoices", ("--fail-above", "50%"), 1),
        ("/invoices", (), 0),
    ],
)
def test_fail_above_uses_configured_threshold(diagnose, endpoint, arguments, expected_status):
    records = build_capped_records([50] * 9 + [2000], 1024, 1024, endpoint=endpoint)
    assert diagnose.run(records, "--config", CONFIG_CONTENT, *arguments).status == expected_status


def test_config_cap_applies_unless_row_or_flag_has_one(diagnose):
    def find_configured_cap(*arguments, **options):
        records = [build_journal_record("length", 512, 512, endpoint="/invoices", **options)] * 40
        group = diagnose.get_only_group(records, "--config", CONFIG_CONTENT, *arguments)
        return group["caps"][0]["configured"], count_findings(group)

    assert find_configured_cap() == (1024, {"cap_mismatch": 40})
    assert find_configured_cap(configured_cap=512) == (512, {"long_answers": 40})
    assert find_configured_cap("--configured-cap", 700, configured_cap=512) == (700, {"cap_mismatch": 40})


@pytest.mark.parametrize(("endpoint", "expected_severity"), [("/health", "info"), ("/invoices", "error")])
def test_probe_is_an_error_only_if_endpoint_must_finish(diagnose, endpoint, expected_severity):
    records = [build_journal_record("length", 1, 1, endpoint=endpoint, configured_cap=1)] * 40
    assert (
        diagnose.get_only_group(records, "--config", CONFIG_CONTENT)["verdicts"][0]["severity"]
        == expected_severity
    )
