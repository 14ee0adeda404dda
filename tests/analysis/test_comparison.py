"""`--compare` reports a lowered cap first, states effect sizes, and treats truncated lengths as censored."""

import pytest

from tests.support.journal_samples import (
    assign_times,
    build_capped_records,
    build_journal_record,
    sample_lengths,
)


def run_comparison(diagnose, records, split):
    """Return the only comparison, and its conclusions as one string."""
    [comparison] = diagnose.run_json(records, "--compare", split)["comparisons"]
    return comparison, " ".join(comparison["conclusions"])


def test_compare_with_clamp_on_one_side_finds_no_length_difference(diagnose):
    records = build_capped_records(sample_lengths(1500), 4096, 4096, model="old", configured_cap=4096)
    records += build_capped_records(sample_lengths(1500, seed=1), 256, 256, model="new", configured_cap=4096)
    comparison, text = run_comparison(diagnose, records, "model")
    truncated_ratio = comparison["shares"][0]
    assert (truncated_ratio["name"], truncated_ratio["first"]["value"]) == ("cut", 0)
    # The probability of a length above 256 is 0.311.
    assert 0 < truncated_ratio["difference"]["low"] < 0.311 < truncated_ratio["difference"]["high"]
    assert comparison["second"]["median_tokens"] == pytest.approx(200, rel=0.05)
    assert comparison["second"]["p90_tokens"] is None
    assert comparison["length_ratio"] == pytest.approx(1, abs=0.03)
    assert "from 4096 to 256" in comparison["conclusions"][0]
    assert "cap 256, configured 4096" in text
    assert "lengths do not differ" in text
    assert "otel-stopreason tokens" not in text


@pytest.mark.parametrize("split", ["model", "model=new,old", "time=2027-01-05T15:20"])
def test_compare_with_lowered_cap_reports_it_first(diagnose, split):
    lengths = sample_lengths(200, median=350)
    records = build_capped_records(lengths, 1024, 1024, model="old", endpoint="/summary")
    records += build_capped_records(lengths, 512, 512, model="new", endpoint="/summary")
    comparison, _ = run_comparison(diagnose, assign_times(records), split)
    assert (
        comparison["conclusions"][0]
        == "The cap was lowered from 1024 to 512 at 2027-01-05 15:20:00 UTC, for model new."
    )


def test_compare_with_unreported_limit_censors_it(diagnose):
    records = build_capped_records(sample_lengths(1500), 4096, 4096, prompt_version="1")
    records += build_capped_records(sample_lengths(1500, seed=1), 250, 4096, "stop", prompt_version="2")
    _, text = run_comparison(diagnose, records, "prompt_version=1,2")
    assert "hidden limit at 250" in text
    assert "lengths do not differ" in text


def test_compare_with_shared_cap_suggests_tokens_command(diagnose):
    records = build_capped_records(sample_lengths(800, 200), 700, 700, model="old")
    records += build_capped_records(sample_lengths(800, 380), 700, 700, model="new")
    _, text = run_comparison(diagnose, records, "model=old,new")
    assert "The same cap of 700" in text
    assert "otel-stopreason tokens" in text
    assert "The same cap of 700" in diagnose.run(records, "--compare", "model=old,new").unwrapped_output


@pytest.mark.parametrize("split", ["time=2027-01-05", "time=2027-01-04..2027-01-05,2027-01-05T01:00+01:00.."])
def test_compare_with_shorter_responses_states_effect_size(diagnose, split):
    records = build_capped_records(
        sample_lengths(500, 300), 9000, 9000, time="2027-01-04T23:59:59Z", model="old"
    )
    records += build_capped_records(
        sample_lengths(400, 200), 9000, 9000, time="2027-01-05T00:00:00Z", model="new"
    )
    comparison, text = run_comparison(diagnose, records, split)
    assert (comparison["first"]["total"], comparison["second"]["total"]) == (500, 400)
    expected_ratio = (sum(sample_lengths(400, 200)) / 400) / (sum(sample_lengths(500, 300)) / 500)
    assert comparison["length_ratio"] == pytest.approx(expected_ratio)
    assert "The lengths differ: " in text
    assert f"({expected_ratio - 1:+.0%}; log-rank p < 0.001)" in text
    assert diagnose.run_json(records, "--since", "2027-01-05")["total"] == 400
    assert diagnose.run_json(records, "--until", "2027-01-05")["total"] == 500


@pytest.mark.parametrize(
    ("size", "median", "expected"), [(150, 228, "inconclusive"), (12_000, 206, "negligibly")]
)
def test_compare_with_marginal_length_difference_draws_no_conclusion(diagnose, size, median, expected):
    records = build_capped_records(sample_lengths(size), 9000, 9000, model="old")
    records += build_capped_records(sample_lengths(size, median), 9000, 9000, model="new")
    comparison, text = run_comparison(diagnose, records, "model")
    assert comparison["length_p_value"] < 0.05
    assert expected in text


def test_compare_with_marginal_ratio_difference_is_inconclusive(diagnose):
    records = build_capped_records([50] * 98 + [900] * 2, 100, 100, model="old")
    records += build_capped_records([50] * 90 + [900] * 10, 100, 100, model="new")
    comparison, text = run_comparison(diagnose, records, "model")
    assert "10.0% against 2.0%, a difference of 8.0 points" in comparison["conclusions"][0]
    assert "inconclusive" in comparison["conclusions"][0]
    assert "otel-stopreason tokens" not in text


def test_compare_covers_each_endpoint_with_both_sides(diagnose):
    records = [build_journal_record("stop", 9, model=model, endpoint=name) for model in "ab" for name in "xy"]
    records.append(build_journal_record("stop", 9, model="a", endpoint="z"))
    comparisons = diagnose.run_json(records, "--compare", "model")["comparisons"]
    assert [comparison["endpoint"] for comparison in comparisons] == ["x", "y"]


def test_compare_with_missing_side_is_an_error(diagnose):
    records = [build_journal_record("stop", 9, model=model) for model in "abc"]
    assert "Found: a, b and c" in diagnose.get_error_message(records, "--compare", "model")
    assert "no generations with model d" in diagnose.get_error_message(records, "--compare", "model=a,d")
    csv_content = b"time,stop_reason\n01/02/2027 10:00,stop\n2027-13-45 10:00,stop\n"
    assert "year first" in diagnose.get_error_message(csv_content, "--compare", "time=2027-01-05")
