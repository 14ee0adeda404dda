"""Limits are detected from exact and estimated lengths, and fixed-format outputs are not false positives."""

import random

import pytest

from tests.analysis.samples import LENGTHS, count_longer_lengths
from tests.support.journal_samples import (
    build_capped_records,
    build_journal_record,
    build_minimal_record,
    count_findings,
    sample_lengths,
)


def build_estimated_records(lengths, limit, cap, reason="length", relative_deviation=0.05):
    """Return journal lines of streams without usage. Each estimate has a normally distributed error."""
    rng = random.Random(0)
    return [
        record
        | {
            "cause": None,
            "output_tokens": None,
            "estimated_output_tokens": round(record["output_tokens"] * rng.gauss(1, relative_deviation)),
        }
        for record in build_capped_records(lengths, limit, cap, reason)
    ]


@pytest.mark.parametrize("reason", ["length", "stop", "model_context_window_exceeded"])
def test_context_limit_with_varied_prompts_is_detected(diagnose, reason):
    rng, records, affected_count = random.Random(2), [], 0
    for length in LENGTHS:
        max_length = rng.randint(100, 900)
        affected_count += length >= max_length
        stop_reason = reason if length >= max_length else "stop"
        records.append(
            build_journal_record(stop_reason, min(length, max_length), 8192, input_tokens=3000 - max_length)
        )
    group = diagnose.get_only_group(records)
    assert count_findings(group) == {"context_window": affected_count}
    assert (group["walls"], group["context_walls"]) == ([], [{"tokens": 3000, "count": affected_count}])


@pytest.mark.parametrize("reason", ["length", "stop"])
@pytest.mark.parametrize(
    ("limit", "input_tokens", "expected"), [(417, 1631, "context_window"), (400, 1648, "hidden_limit")]
)
def test_limit_with_constant_prompt_is_attributed_to_round_number(
    diagnose, reason, limit, input_tokens, expected
):
    group = diagnose.get_only_group(
        build_capped_records(LENGTHS, limit, 8192, reason, input_tokens=input_tokens)
    )
    assert list(count_findings(group)) == [expected]


def test_context_limit_with_cap_set_to_remainder_is_detected(diagnose):
    caps = [100 + index % 400 for index in range(len(LENGTHS))]
    records = [
        build_capped_records([length], cap, cap, input_tokens=4096 - cap)[0]
        for length, cap in zip(LENGTHS, caps, strict=True)
    ]
    group = diagnose.get_only_group(records)
    assert count_findings(group) == {"context_window": group["cut"]}
    assert group["context_walls"] == [{"tokens": 4096, "count": group["cut"]}]


def test_context_limit_near_output_limit_adds_no_third_finding(diagnose):
    records = [build_journal_record("length", 256, input_tokens=50 + index) for index in range(100)]
    records += [
        build_journal_record("length", output_tokens, 2048, input_tokens=8192 - output_tokens)
        for output_tokens in range(54, 900, 20)
    ]
    assert count_findings(diagnose.get_only_group(records)) == {"provider_default": 100, "context_window": 43}


@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([1, 2, 2, 2] * 200, id="labels"),
        pytest.param([23] * 500, id="one format"),
        pytest.param([12, 40, 40, 57, 57, 57] * 100, id="constant responses"),
        pytest.param([*LENGTHS, *[150] * 200], id="constant response among others"),
        pytest.param([347] * 100, id="one prompt"),
        pytest.param([10 + 9 * min(count, 10) for count in range(1, 20)] * 30, id="list of up to ten items"),
    ],
)
def test_fixed_format_outputs_are_not_limits(diagnose, lengths):
    group = diagnose.get_only_group(
        [build_journal_record("stop", length, 4096, input_tokens=90) for length in lengths]
    )
    assert (group["walls"], group["context_walls"], count_findings(group)) == ([], [], {"behaviour": 0})


def test_limit_with_symmetric_jitter_is_one_limit(diagnose):
    records = [
        build_journal_record("stop", min(length, 399 + index % 3), 8192)
        for index, length in enumerate(LENGTHS)
    ]
    [detected_limit] = diagnose.get_only_group(records)["walls"]
    assert abs(detected_limit["tokens"] - 400) <= 1
    assert detected_limit["count"] == count_longer_lengths(397)


def test_limit_with_downward_jitter_is_one_limit(diagnose):
    records = [
        build_journal_record("stop", min(length, 400 - index % 4), 8192)
        for index, length in enumerate(LENGTHS)
    ]
    [detected_limit] = diagnose.get_only_group(records)["walls"]
    assert abs(detected_limit["tokens"] - 400) <= 2
    assert count_longer_lengths(396) <= detected_limit["count"] <= count_longer_lengths(395)


@pytest.mark.parametrize("limit", [200, 512])
def test_limit_on_part_of_traffic_is_detected(diagnose, limit):
    records = build_capped_records(LENGTHS, limit, 8192, "stop")
    records += build_capped_records(sample_lengths(1000, seed=5), 8192, 8192)
    group = diagnose.get_only_group(records)
    affected_count = sum(record["output_tokens"] == limit for record in records)
    assert group["walls"] == [{"tokens": limit, "count": affected_count}]
    assert count_findings(group) == {"hidden_limit": affected_count}
    assert "only part of the traffic" in group["verdicts"][0]["summary"]


@pytest.mark.parametrize("length", [200, 512])
def test_constant_response_of_round_length_is_mentioned_without_limit(diagnose, length):
    group = diagnose.get_only_group(
        build_capped_records(sample_lengths(3000, median=400) + [length] * 900, 8192, 8192)
    )
    assert (group["walls"], count_findings(group)) == ([], {"behaviour": 0})
    assert f"stopped at {length} tokens, with no cutoff above" in group["verdicts"][0]["summary"]


def test_normal_stops_at_configured_cap_are_long_output(diagnose):
    records = [build_minimal_record("stop", min(length, 400)) for length in LENGTHS]
    assert count_findings(diagnose.get_only_group(records, "--configured-cap", 400)) == {
        "long_answers": count_longer_lengths(400)
    }


def test_limit_among_short_labels_is_detected(diagnose):
    lengths = [*[1, 2, 3] * 6, 119, 120, 184, 192, *[200] * 13]
    group = diagnose.get_only_group([build_journal_record("stop", length, 4096) for length in lengths])
    assert group["walls"] == [{"tokens": 200, "count": 13}]


def test_estimates_clustered_below_cap_are_labelled_hidden_limit(diagnose):
    group = diagnose.get_only_group(build_estimated_records(LENGTHS, 300, 2048))
    [finding] = group["verdicts"]
    assert (finding["kind"], finding["count"], finding["tokens"]) == (
        "hidden_limit",
        count_longer_lengths(300),
        None,
    )
    assert finding["estimated_tokens"] == pytest.approx(300, rel=0.02)
    assert finding["wasted_tokens_estimated"]
    assert "estimate" in finding["label"]
    assert "include_usage" in finding["next_step"]
    assert (group["histogram"], group["walls"]) == ([], [])


def test_estimates_near_cap_are_long_output(diagnose):
    assert count_findings(diagnose.get_only_group(build_estimated_records(LENGTHS, 300, 300))) == {
        "long_answers": count_longer_lengths(300)
    }


def test_estimates_dispersed_below_cap_have_no_cause(diagnose):
    truncated_record = build_journal_record("length", None, 2048) | {"cause": None}
    records = [
        truncated_record | {"estimated_output_tokens": token_count} for token_count in range(20, 1500, 25)
    ]
    [finding] = diagnose.get_only_group(records)["verdicts"]
    assert finding["kind"] == "unexplained_cut"
    assert "include_usage" in finding["next_step"]


def test_equal_estimates_of_normal_stops_are_suspected_limit(diagnose):
    group = diagnose.get_only_group(build_estimated_records(LENGTHS, 256, 2048, "stop", relative_deviation=0))
    [finding] = group["verdicts"]
    assert (finding["kind"], finding["count"], finding["estimated_tokens"]) == (
        "hidden_limit",
        count_longer_lengths(256),
        256,
    )
    assert group["cut"] == 0
    assert "suspected" in finding["summary"]
