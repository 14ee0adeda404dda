"""A cap that replaced a higher one is reported, and caps that vary by design are not."""

import random

import pytest

from tests.support.journal_samples import assign_times, build_capped_records, count_findings, sample_lengths

OUTPUT_LENGTHS = sample_lengths(200, median=350, exclusive_max=1024)
TRUNCATED_COUNT = sum(length >= 512 for length in OUTPUT_LENGTHS)


def build_phase(cap, endpoint="/summary", **options):
    return build_capped_records(OUTPUT_LENGTHS, cap, cap, endpoint=endpoint, **options)


def interleave_phases(*phases):
    return [record for records in zip(*phases, strict=True) for record in records]


def find_reductions(diagnose, records):
    groups = diagnose.run_json(records)["groups"]
    return [finding for group in groups for finding in group["verdicts"] if finding["kind"] == "cap_lowered"]


@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize(
    ("options", "expected_suffix"),
    [({}, "."), ({"model": "new"}, ", for model new."), ({"prompt_version": "7"}, ", for prompt version 7.")],
)
def test_cap_lowered_reports_caps_time_and_variant(diagnose, options, expected_suffix, step):
    records = assign_times(build_phase(1024) + build_phase(512, **options))[::step]
    [finding] = find_reductions(diagnose, records)
    assert finding["summary"].startswith(
        f"The cap was lowered from 1024 to 512 at 2027-01-05 15:20:00 UTC{expected_suffix}"
    )
    assert (finding["count"], finding["severity"]) == (TRUNCATED_COUNT, "error")
    assert "long_answers" not in count_findings(diagnose.run_json(records)["groups"][0])


def test_cap_lowered_for_canary_model_is_reported(diagnose):
    records = assign_times(
        build_phase(1024) + interleave_phases(build_phase(1024), build_phase(512, model="new"))
    )
    [finding] = find_reductions(diagnose, records)
    assert (finding["cap_reduction"]["model"], finding["cap_reduction"]["restored_time"]) == ("new", None)


def test_cap_lowered_then_restored_reports_both_times(diagnose):
    [finding] = find_reductions(
        diagnose, assign_times(build_phase(1024) + build_phase(512) + build_phase(1024))
    )
    assert "It was back at 1024 after 2027-01-05 18:39:00 UTC" in finding["summary"]


def test_cap_lowered_twice_reports_both_steps(diagnose):
    [finding] = find_reductions(
        diagnose, assign_times(build_phase(2048) + build_phase(1024) + build_phase(512))
    )
    assert "from 2048 to 1024" in finding["summary"]
    assert finding["label"] == "cap lowered from 1024 to 512"


def test_cap_lowered_after_one_early_request_with_new_cap_is_reported(diagnose):
    records = assign_times(build_phase(512)[:1] + build_phase(1024) + build_phase(512))
    assert [finding["label"] for finding in find_reductions(diagnose, records)] == [
        "cap lowered from 1024 to 512"
    ]


def test_cap_lowered_without_truncations_is_a_warning_only_with_endpoint(diagnose):
    [finding] = find_reductions(diagnose, assign_times(build_phase(4096) + build_phase(2048)))
    assert (finding["count"], finding["severity"]) == (0, "warning")
    assert not find_reductions(diagnose, assign_times(build_phase(4096, None) + build_phase(2048, None)))


def test_cap_lowered_with_more_prompt_versions_than_timelines_is_reported(diagnose):
    records = assign_times(build_phase(1024) * 3 + build_phase(512))
    records = [record | {"prompt_version": str(index)} for index, record in enumerate(records)]
    assert [finding["count"] for finding in find_reductions(diagnose, records)] == [TRUNCATED_COUNT]


@pytest.mark.parametrize(
    ("second_site", "expected_count"), [("a.py:12 in summarize", 1), ("a.py:30 in classify", 0)]
)
def test_cap_lowered_without_endpoint_requires_same_function(diagnose, second_site, expected_count):
    records = build_phase(600, None, call_site="a.py:9 in summarize") + build_phase(
        300, None, call_site=second_site
    )
    assert len(find_reductions(diagnose, assign_times(records))) == expected_count


def build_per_request_caps():
    rng = random.Random(0)
    caps = sorted((rng.randint(200, 3000) for _ in OUTPUT_LENGTHS), reverse=True)
    return [record for cap in caps for record in build_phase(cap)[:4]]


@pytest.mark.parametrize(
    "build_records",
    [
        pytest.param(lambda: build_phase(512) + build_phase(1024), id="raised"),
        pytest.param(lambda: interleave_phases(build_phase(1024), build_phase(512)), id="alternating"),
        pytest.param(lambda: (build_phase(1024)[:40] + build_phase(512)[:40]) * 4, id="alternating sessions"),
        pytest.param(
            lambda: interleave_phases(build_phase(1024), build_phase(512, model="small")), id="one per model"
        ),
        pytest.param(lambda: build_phase(1024) + build_phase(512, "/titles"), id="two endpoints"),
        pytest.param(lambda: build_phase(1024, retry_of="a") + build_phase(512), id="retries"),
        pytest.param(build_per_request_caps, id="decreasing per request"),
    ],
)
def test_cap_lowered_for_intended_variation_is_not_reported(diagnose, build_records):
    assert find_reductions(diagnose, assign_times(build_records())) == []


@pytest.mark.parametrize("parallel_cap", [64, 4096])
@pytest.mark.parametrize("new_model", ["m", "new"])
def test_cap_lowered_beside_model_with_constant_cap_names_replaced_cap(diagnose, parallel_cap, new_model):
    changed_records = build_phase(1024) + build_phase(512, model=new_model)
    records = assign_times(interleave_phases(changed_records, build_phase(parallel_cap, model="other") * 2))
    [finding] = find_reductions(diagnose, records)
    assert finding["label"] == "cap lowered from 1024 to 512"


def test_canary_with_higher_cap_is_not_compared_with_retired_model(diagnose):
    current_records = build_phase(256, model="current")
    canary_records = interleave_phases(current_records, build_phase(512, model="canary"))
    findings = find_reductions(diagnose, assign_times(build_phase(1024) + current_records + canary_records))
    assert [finding["cap_reduction"]["new_cap"] for finding in findings] == [256]


def test_cap_lowered_without_endpoint_or_call_stacks_is_suspected(diagnose):
    [finding] = find_reductions(diagnose, assign_times(build_phase(1024, None) + build_phase(512, None)))
    assert finding["cap_reduction"]["suspected"]
    assert "may belong to two jobs" in finding["summary"]


def test_long_output_with_raised_cap_gets_no_cap_advice(diagnose):
    [group] = diagnose.run_json(assign_times(build_phase(512) + build_phase(2048)))["groups"]
    assert (group["verdicts"][0]["action"], group["advice"]) == ("none: already raised to 2048", None)


def test_long_output_with_alternating_caps_advises_higher_cap(diagnose):
    group = diagnose.get_only_group(assign_times(interleave_phases(build_phase(512), build_phase(2048))))
    assert group["verdicts"][0]["action"] == "raise the cap"


def test_probes_mixed_with_rare_truncations_get_no_cap_advice(diagnose):
    records = interleave_phases(build_phase(1), build_phase(1024))
    records += build_capped_records([2000], 1024, 1024, endpoint="/summary")
    [group] = diagnose.run_json(assign_times(records))["groups"]
    assert (group["verdicts"][0]["severity"], group["advice"]) == ("warning", None)


def test_probe_of_reasoning_model_is_not_a_reasoning_budget(diagnose):
    [group] = diagnose.run_json(build_phase(5, reasoning_tokens=5))["groups"]
    assert [(finding["kind"], finding["severity"]) for finding in group["verdicts"]] == [
        ("long_answers", "info")
    ]
