"""Each cause of truncation produces the expected finding and count."""

import random

import pytest

from otel_stopreason._analysis import aggregation
from tests.analysis.samples import LENGTHS, count_longer_lengths
from tests.support.journal_samples import (
    assign_times,
    build_capped_records,
    build_clamp_incident,
    build_journal_record,
    build_minimal_record,
    count_findings,
    sample_lengths,
)


def build_flat_records(lengths, limit, cap):
    """Return records without text, as in an application's own log."""
    return [
        {
            "finish_reason": "length" if length > limit else "stop",
            "output_tokens": min(length, limit),
            "max_tokens": cap,
        }
        for length in lengths
    ]


def test_diagnose_clamp_incident_reports_mismatch_and_long_output(diagnose):
    group = diagnose.get_only_group(build_clamp_incident(), "--configured-cap", 1024)
    assert (group["total"], group["outcomes"]) == (1200, {"complete": 1151, "truncated": 49})
    assert group["walls"] == [{"tokens": 512, "count": 47}]
    assert [
        (item["kind"], item["count"], item["tokens"], item["wasted_tokens"]) for item in group["verdicts"]
    ] == [
        ("cap_mismatch", 47, 512, 47 * 512),
        ("long_answers", 2, 1024, 2 * 1024),
    ]
    assert group["advice"] is None
    assert sum(item["count"] for item in group["histogram"]) == 1200
    report = diagnose.run(build_clamp_incident(), "--configured-cap", 1024).unwrapped_output
    assert "4.1% truncated: 49 of 1,200" in report
    assert "47 responses were truncated at 512 tokens, not at the configured 1024" in report
    assert "2 responses were longer than the configured cap of 1024" in report


def test_diagnose_without_any_cap_reports_unexplained_truncation(diagnose):
    group = diagnose.get_only_group(build_clamp_incident())
    assert count_findings(group) == {"unexplained_cut": 49}
    assert "--configured-cap" in group["verdicts"][0]["next_step"]
    assert group["caps"] == [{"sent": "unknown", "configured": None, "count": 1200, "cut": 49}]


@pytest.mark.parametrize(
    ("cap", "configured_cap", "reason", "expected"),
    [
        (400, 1024, "length", ["cap_mismatch"]),
        (None, None, "length", ["provider_default"]),
        (None, 1024, "length", ["provider_default", "cap_mismatch"]),
        (8192, 8192, "length", ["hidden_limit"]),
        (8192, None, "stop", ["hidden_limit"]),
        (400, 400, "length", ["long_answers"]),
        (400, 400, "tool_calls", ["long_answers"]),
    ],
)
def test_diagnose_single_limit_reports_its_cause(diagnose, cap, configured_cap, reason, expected):
    group = diagnose.get_only_group(
        build_capped_records(LENGTHS, 400, cap, reason, configured_cap=configured_cap)
    )
    assert count_findings(group) == dict.fromkeys(expected, count_longer_lengths(400))
    assert group["walls"] == [{"tokens": 400, "count": count_longer_lengths(400)}]
    assert group["cut"] == count_longer_lengths(400)
    assert (group["advice"] is not None) == (expected == ["long_answers"])


def test_cap_mismatch_without_truncations_at_that_cap_has_count_zero(diagnose):
    records = build_capped_records(LENGTHS, 9000, 9000, configured_cap=16000)
    assert count_findings(diagnose.get_only_group(records)) == {"cap_mismatch": 0, "behaviour": 0}
    records = build_capped_records(LENGTHS, 400, 512, configured_cap=1024)
    assert count_findings(diagnose.get_only_group(records)) == {
        "hidden_limit": count_longer_lengths(400),
        "cap_mismatch": 0,
    }


@pytest.mark.parametrize(("cap_known", "expected"), [(False, {}), (True, {"cap_mismatch": 0})])
def test_cap_mismatch_for_absent_cap_requires_cap_known(diagnose, cap_known, expected):
    fields = {"cap_known": cap_known, "streamed": False}
    records = [build_journal_record("stop", length, configured_cap=1024) | fields for length in LENGTHS[:40]]
    assert count_findings(diagnose.get_only_group(records)) == expected | {"behaviour": 0}


@pytest.mark.parametrize("fields", [{}, {"cap": None, "streamed": False}])
def test_cap_mismatch_in_journal_without_cap_known_does_not_claim_absent_cap(diagnose, fields):
    records = [
        {"v": 1, "outcome": "complete", "output_tokens": token_count, **fields}
        for token_count in sample_lengths(100, exclusive_max=512)
    ]
    records += [{"v": 1, "outcome": "truncated", "output_tokens": 512, **fields}] * 10
    [finding] = diagnose.get_only_group(records, "--configured-cap", 1024)["verdicts"]
    assert finding["summary"].startswith("10 responses were truncated at 512 tokens, not at the configured")


def test_diagnose_mixed_causes_reports_each(diagnose):
    cap_options = {"cap": 4096, "configured_cap": 4096}
    records = [build_journal_record("stop", length, **cap_options) for length in LENGTHS]
    records += [build_journal_record("length", 512, 512, configured_cap=4096, reasoning_tokens=500)] * 5
    records += [
        build_journal_record("length", 2000, input_tokens=50 + index, **cap_options) for index in range(20)
    ]
    records += [
        build_journal_record("length", 8192 - token_count, input_tokens=token_count, **cap_options)
        for token_count in range(7000, 7700, 70)
    ]
    records += [build_journal_record("length", 4096, **cap_options)] * 3
    records += [build_journal_record("refusal", 3, 4096), build_journal_record("error", 30, 4096)]
    group = diagnose.get_only_group(records)
    assert count_findings(group) == {
        "hidden_limit": 20,
        "context_window": 10,
        "cap_mismatch": 5,
        "reasoning_budget": 5,
        "broken_stream": 1,
        "long_answers": 3,
        "other_stop": 1,
    }
    assert group["context_walls"] == [{"tokens": 8192, "count": 10}]


def test_cap_ignored_with_normal_stop_at_cap_counts_no_truncation(diagnose):
    group = diagnose.get_only_group([build_journal_record("stop", length, 200) for length in [*LENGTHS, 200]])
    assert count_findings(group) == {"cap_ignored": count_longer_lengths(208)}
    assert (group["cut"], group["walls"], group["advice"]) == (0, [], None)


def test_cap_ignored_with_truncation_far_above_cap_is_an_error(diagnose):
    [finding] = diagnose.get_only_group([build_journal_record("length", 4000, 200)] * 40)["verdicts"]
    assert (finding["kind"], finding["count"], finding["severity"]) == ("cap_ignored", 40, "error")


def test_cap_ignored_with_reasoning_or_several_choices_is_not_reported(diagnose):
    records = [
        build_journal_record("stop", 900, 200, reasoning_tokens=800),
        build_journal_record("stop", 550, 200) | {"reasons": ["stop"] * 3},
    ]
    assert count_findings(diagnose.get_only_group(records)) == {"too_little_data": 0}


def test_repetition_from_recorded_cause_has_no_cap_recommendation(diagnose):
    records = build_capped_records(LENGTHS, 400, 400)
    repetition_records = [build_journal_record("length", 400, 400) | {"cause": "repetition"}] * 20
    group = diagnose.get_only_group(records + repetition_records, "--target", "1%")
    assert count_findings(group) == {"repetition": 20, "long_answers": count_longer_lengths(400)}
    assert (group["verdicts"][0]["label"], group["advice"]) == ("repetition", None)


@pytest.mark.parametrize("cap", [8192, None])
def test_repetition_for_outliers_without_text_is_suspected(diagnose, cap):
    group = diagnose.get_only_group(build_flat_records([*LENGTHS, *[9000] * 15], 8192, cap), "--target", "1%")
    [finding] = group["verdicts"]
    assert (finding["kind"], finding["count"], group["advice"]) == ("repetition", 15, None)
    assert "suspected" in finding["summary"]


def test_repetition_for_outliers_with_inspected_text_is_not_suspected(diagnose):
    records = build_capped_records([*LENGTHS, *[9000] * 15], 8192, 8192)
    group = diagnose.get_only_group([record | {"generation_id": "a"} for record in records])
    assert (count_findings(group), group["advice"]) == ({"long_answers": 15}, None)


def test_repetition_for_heavy_tail_is_not_suspected(diagnose):
    rng = random.Random(4)
    lengths = [round(200 * rng.paretovariate(1.5)) for _ in range(3000)]
    assert list(count_findings(diagnose.get_only_group(build_flat_records(lengths, 8000, 8000)))) == [
        "long_answers"
    ]


def test_empty_output_replaces_no_truncation_finding(diagnose):
    empty_record = build_journal_record("stop", 7, 4096) | {
        "outcome": "empty",
        "call_site": "app.py:3 in answer",
    }
    group = diagnose.get_only_group(build_capped_records(LENGTHS, 4096, 4096) + [empty_record] * 12)
    [finding] = group["verdicts"]
    assert (finding["kind"], finding["count"], finding["wasted_tokens"], group["cut"]) == (
        "empty_output",
        12,
        84,
        0,
    )
    assert finding["sites"][0]["call_site"] == "app.py:3 in answer"


def test_diagnose_small_sample_reports_insufficient_data(diagnose):
    assert count_findings(diagnose.get_only_group(build_capped_records(LENGTHS[:12], 9000, 9000))) == {
        "too_little_data": 0
    }
    records = [build_journal_record("length", 64, 64, configured_cap=1024)]
    assert count_findings(diagnose.get_only_group(records)) == {"cap_mismatch": 1, "too_little_data": 0}


def test_no_truncation_finding_without_token_counts_does_not_rule_out_limit(diagnose):
    [finding] = diagnose.get_only_group([build_journal_record("stop", None, 512)] * 100)["verdicts"]
    assert "not ruled out" in finding["summary"]


def test_unknown_reasons_suppress_no_truncation_finding(diagnose):
    complete_records = [
        build_minimal_record("end_turn", length) for length in sample_lengths(400, exclusive_max=512)
    ]
    unknown_record = {"stop_reason": "2"}
    assert count_findings(diagnose.get_only_group([*complete_records, unknown_record])) == {
        "other_stop": 1,
        "behaviour": 0,
    }
    assert count_findings(diagnose.get_only_group(complete_records + [unknown_record] * 30)) == {
        "other_stop": 30
    }
    report = diagnose.run(complete_records + [build_minimal_record("2", 512)] * 30).unwrapped_output
    assert "30 responses were truncated at 512 tokens. No known stop reason marks them as truncated" in report
    assert "not at a limit" not in report


@pytest.mark.parametrize(("limit", "reason"), [(400, "length"), (400, "stop"), (413, "stop")])
def test_finding_lists_examples_and_period_of_affected_generations(diagnose, limit, reason):
    records = assign_times(build_capped_records(LENGTHS, limit, 8192, reason))
    records = [record | {"response_id": f"r{index}"} for index, record in enumerate(records)]
    affected_records = [record for record in records if record["output_tokens"] == limit]
    [finding] = diagnose.get_only_group(records)["verdicts"]
    assert finding["examples"] == [
        {"trace_id": None, "response_id": item["response_id"]} for item in affected_records[:3]
    ]
    timestamps = [finding[key].replace("Z", "+00:00") for key in ("first_time", "last_time")]
    assert timestamps == [affected_records[0]["time"], affected_records[-1]["time"]]


def test_groups_by_endpoint_and_model_are_sorted_by_truncated_count(diagnose):
    records = build_capped_records(LENGTHS, 900, 900, endpoint="a")
    records += build_capped_records(LENGTHS, 300, 300, endpoint="b")
    records += build_capped_records(LENGTHS, 400, 400, endpoint="b", model="n")
    assert [
        (group["endpoint"], group["model"], group["cut"]) for group in diagnose.run_json(records)["groups"]
    ] == [
        ("b", "m", count_longer_lengths(300)),
        ("b", "n", count_longer_lengths(400)),
        ("a", "m", count_longer_lengths(900)),
    ]
    assert diagnose.get_only_group(records, "--endpoint", "b", "--model", "n")["cut"] == count_longer_lengths(
        400
    )


def test_aggregator_above_max_keys_keeps_exact_counts(diagnose, monkeypatch):
    monkeypatch.setattr(aggregation, "MAX_KEYS", 200)
    rng = random.Random(3)
    records = [
        build_journal_record("length", 1000, rng.randint(2000, 9000), input_tokens=rng.randint(1, 9000))
        for _ in range(2000)
    ]
    records += [
        build_journal_record("length", 32768 - token_count, 9999, input_tokens=token_count)
        for token_count in range(30000, 30300)
    ]
    rng.shuffle(records)
    group = diagnose.get_only_group(records)
    assert count_findings(group) == {"hidden_limit": 2000, "context_window": 300}
    assert group["verdicts"][0]["wasted_tokens"] == 2000 * 1000
    assert sum(cap["count"] for cap in group["caps"]) == sum(cap["cut"] for cap in group["caps"]) == 2300
