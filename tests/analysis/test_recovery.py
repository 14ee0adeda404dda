"""A truncation is recovered if its chain of retries ends normally."""

import pytest

from otel_stopreason import Generation, Outcome
from otel_stopreason._analysis import diagnosis
from otel_stopreason._analysis.recovery import remove_recovered
from tests.support.journal_samples import assign_times, build_journal_record, count_findings


def build_truncated_record(generation_id, retry_of=None, cap=256, **options):
    record = build_journal_record("length", cap, cap, retry_of=retry_of, **options)
    return record | {"generation_id": generation_id}


def build_retry(retry_of, reason="stop", **options):
    return build_journal_record(reason, 317, 1024, retry_of=retry_of, **options)


@pytest.mark.parametrize(
    ("records", "expected_count"),
    [
        pytest.param([build_truncated_record("a"), build_retry("a")], 1, id="retry"),
        pytest.param(
            [build_truncated_record("a"), build_truncated_record("b", "a"), build_retry("b")], 2, id="chain"
        ),
        pytest.param(
            [build_truncated_record("a"), build_truncated_record("b", "a"), build_retry("a")],
            1,
            id="two retries",
        ),
        pytest.param(
            [build_truncated_record("a"), build_truncated_record("b", "a")], 0, id="truncated retry"
        ),
        pytest.param(
            [build_truncated_record("a"), build_retry("a", "content_filter")], 0, id="filtered retry"
        ),
        pytest.param([build_truncated_record("a"), build_retry("b")], 0, id="other id"),
        pytest.param(
            [build_truncated_record("a"), build_truncated_record("a"), build_retry("a")], 1, id="repeated id"
        ),
        pytest.param(
            [build_truncated_record("a"), build_truncated_record("a", "a"), build_retry("a")],
            2,
            id="repeated id in chain",
        ),
        pytest.param([build_retry("a"), build_truncated_record("a")], 0, id="earlier retry"),
    ],
)
def test_diagnose_counts_recovered_truncations(diagnose, records, expected_count):
    report = diagnose.run_json(assign_times(records))
    assert report["recovered"] == expected_count
    assert report["cut"] == sum(record["outcome"] == "truncated" for record in records)


def test_recovery_in_newest_first_input_is_found(diagnose):
    records = assign_times([build_truncated_record("a"), build_truncated_record("b", "a"), build_retry("b")])
    assert diagnose.run_json(records[::-1])["recovered"] == 2


def test_recovery_by_retry_outside_selection_is_found(diagnose):
    group = diagnose.get_only_group(
        [build_truncated_record("a"), build_retry("a", model="large")], "--model", "m"
    )
    assert (group["total"], group["recovered"]) == (1, 1)


def test_recovery_beyond_buffer_keeps_exact_totals(diagnose, monkeypatch):
    monkeypatch.setattr(diagnosis, "MAX_BUFFERED_ROWS", 10)
    records = [build_truncated_record(str(index)) for index in range(100)] + [
        build_retry("0"),
        build_retry("99"),
    ]
    group = diagnose.get_only_group(records)
    assert (group["total"], group["cut"], group["recovered"]) == (102, 100, 1)


def test_recovered_truncations_pass_gate_and_higher_retry_cap_is_no_mismatch(diagnose):
    records = [build_truncated_record("a", configured_cap=256), build_retry("a", configured_cap=256)] * 20
    assert count_findings(diagnose.get_only_group(records)) == {"recovered": 20}
    assert diagnose.run(records, "--fail-above", "0").status == 0
    result = diagnose.run([*records, build_truncated_record("b", configured_cap=256)], "--fail-above", "2%")
    assert (result.status, result.err) == (1, "Over --fail-above 2%: 2.4% truncated and not recovered in m\n")


def test_remove_recovered_keeps_other_generations_in_order():
    recovered_generation = Generation(Outcome.TRUNCATED, generation_id="a")
    other_generations = [
        Generation(Outcome.TRUNCATED, generation_id="b"),
        Generation(Outcome.EMPTY),
        Generation(Outcome.COMPLETE, retry_of="a"),
    ]
    assert remove_recovered([recovered_generation, *other_generations]) == other_generations
