"""The conditions for a cap recommendation, and whether its range contains the true quantile."""

import math
from statistics import NormalDist

import pytest

from tests.analysis.populations import run_recommendation_trial
from tests.support.journal_samples import build_capped_records, build_journal_record, sample_lengths


@pytest.mark.parametrize(("cap", "is_extrapolated"), [(2000, False), (400, True)])
def test_recommendation_for_target_is_near_true_quantile(diagnose, cap, is_extrapolated):
    records = build_capped_records(sample_lengths(4000), cap, cap)
    recommendation = diagnose.get_only_group(records, "--target", "2%")["advice"]
    true_cap = 200 * math.exp(0.5 * NormalDist().inv_cdf(0.98))
    assert recommendation["low"] < true_cap < recommendation["high"]
    assert recommendation["cap"] == pytest.approx(true_cap, rel=0.08)
    assert recommendation["extrapolated"] == is_extrapolated == ("extrapolated" in recommendation["summary"])


def test_recommendation_without_target_requires_ratio_above_threshold(diagnose):
    assert diagnose.get_only_group(build_capped_records(sample_lengths(2000), 800, 800))["advice"] is None
    assert (
        diagnose.get_only_group(build_capped_records(sample_lengths(2000), 400, 400))["advice"]["cap"] > 400
    )


@pytest.mark.parametrize(
    ("lengths", "cap", "unmeasured_count"),
    [
        pytest.param(sample_lengths(50), 400, 0, id="few lengths"),
        pytest.param(sample_lengths(500), 100, 0, id="mostly truncated"),
        pytest.param(sample_lengths(500), 9000, 50, id="truncated without lengths"),
        pytest.param([0] * 200, 100, 0, id="zero tokens"),
        pytest.param([1] * 120 + [30] * 3, 20, 0, id="current cap"),
    ],
)
def test_recommendation_from_insufficient_evidence_is_absent(diagnose, lengths, cap, unmeasured_count):
    records = (
        build_capped_records(lengths, cap, cap)
        + [build_journal_record("length", None, cap)] * unmeasured_count
    )
    assert diagnose.get_only_group(records, "--target", "1%")["advice"] is None


def test_recommendation_range_usually_contains_true_cap():
    trials = [
        (recommendation, true_cap)
        for recommendation, true_cap in map(run_recommendation_trial, range(60))
        if recommendation
    ]
    assert all(
        recommendation.low <= recommendation.cap <= recommendation.high for recommendation, _ in trials
    )
    assert (
        sum(recommendation.low <= true_cap <= recommendation.high for recommendation, true_cap in trials)
        >= 0.85 * len(trials)
        > 40
    )
