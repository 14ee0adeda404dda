"""The measurements of a generation, and their values for each export method."""

import _thread
import threading
import time

import pytest
from msgspec.structs import replace

from otel_stopreason import Cause, Generation, Outcome
from otel_stopreason._instrumentation.sinks.measurements import MeasurementBuilder
from otel_stopreason._instrumentation.sinks.otel_metrics import BACKGROUND_THRESHOLD
from otel_stopreason._instrumentation.sinks.queueing import MAX_QUEUE_SIZE
from otel_stopreason._metrics import (
    CAP_MISMATCHES,
    CAP_UTILIZATION,
    GENERATIONS,
    OUTPUT_TOKENS,
    RECOVERIES,
    SENT_CAP_TOKENS,
    SENT_CAPS,
    TRUNCATIONS,
    WASTED_TOKENS,
)

SOURCE_LABELS = ("e", "p", "m")
COMPLETE_GENERATION = Generation(
    Outcome.COMPLETE,
    reasons=("stop",),
    endpoint="e",
    provider="p",
    request_model="m",
    cap=512,
    cap_known=True,
)
TRUNCATED_GENERATION = replace(
    COMPLETE_GENERATION,
    outcome=Outcome.TRUNCATED,
    cause=Cause.BELOW_CAP,
    reasons=("length",),
    output_tokens=256,
)


def measure_metric(generation, metric, builder=None):
    measurements = (builder or MeasurementBuilder()).measure(generation)
    return [
        (labels[len(SOURCE_LABELS) :], value)
        for measured_metric, labels, value in measurements
        if measured_metric is metric
    ]


def test_several_choices_count_once_with_the_worst_reason():
    generation = replace(TRUNCATED_GENERATION, reasons=("stop", "length"), output_tokens=700)
    assert measure_metric(generation, GENERATIONS) == [(("", "truncated", "length"), 1)]


def test_worst_reason_follows_the_overrides():
    generation = replace(TRUNCATED_GENERATION, reasons=("done", "length"))
    builder = MeasurementBuilder({"done": Outcome.COMPLETE})
    assert measure_metric(generation, GENERATIONS, builder) == [(("", "truncated", "length"), 1)]


@pytest.mark.parametrize("choices", [{"reasons": ("stop", "length")}, {"unfinished_choices": (1,)}])
def test_tokens_of_several_choices_are_not_compared_with_the_cap(choices):
    generation = replace(TRUNCATED_GENERATION, output_tokens=700, **choices)
    assert measure_metric(generation, TRUNCATIONS) == [(("below_cap", "512", ""), 1)]
    assert measure_metric(generation, CAP_UTILIZATION) == []


@pytest.mark.parametrize(
    ("fields", "is_mismatch"),
    [
        ({"cap": 1024}, False),
        ({"cap": 512}, True),
        ({"cap": 2048}, True),
        ({"cap": None}, True),
        ({"cap": None, "cap_known": False}, False),
        ({"cap": 2048, "retry_of": "first"}, False),
        ({"cap": None, "retry_of": "first"}, False),
        ({"cap": 512, "retry_of": "first"}, True),
    ],
)
def test_cap_mismatch_requires_a_known_unintended_cap(fields, is_mismatch):
    generation = replace(COMPLETE_GENERATION, configured_cap=1024, **fields)
    assert len(measure_metric(generation, CAP_MISMATCHES)) == is_mismatch


def test_first_three_caps_get_a_zero_truncation_series():
    builder = MeasurementBuilder()
    caps = [None, 10, 10, 20, 30]
    assert [measure_metric(replace(COMPLETE_GENERATION, cap=cap), TRUNCATIONS, builder) for cap in caps] == [
        [(("provider_default", "", ""), 0)],
        [(("requested_cap", "10", ""), 0)],
        [],
        [(("requested_cap", "20", ""), 0)],
        [],
    ]


def test_estimated_tokens_reach_no_metric():
    generation = replace(TRUNCATED_GENERATION, output_tokens=None)
    estimated_generation = replace(generation, estimated_output_tokens=300)
    assert MeasurementBuilder().measure(estimated_generation) == MeasurementBuilder().measure(generation)


def test_recovery_sent_cap_and_wasted_token_counters(backend):
    backend.record(TRUNCATED_GENERATION, 2)
    backend.record(replace(COMPLETE_GENERATION, cap=1024, retry_of="first", output_tokens=700))
    backend.sinks[0].record_recovery(TRUNCATED_GENERATION)
    backend.record(replace(COMPLETE_GENERATION, outcome=Outcome.EMPTY, cap=None, output_tokens=9))
    values_by_metric = backend.collect()
    assert values_by_metric[RECOVERIES] == {(*SOURCE_LABELS, "below_cap", "512"): 1}
    assert values_by_metric[SENT_CAPS] == {(*SOURCE_LABELS, "", "512"): 2}
    assert values_by_metric[SENT_CAP_TOKENS] == {(*SOURCE_LABELS, "", "512"): 1024}
    assert values_by_metric[WASTED_TOKENS] == {
        (*SOURCE_LABELS, "truncated"): 512,
        (*SOURCE_LABELS, "empty"): 9,
    }
    assert values_by_metric[OUTPUT_TOKENS] == {SOURCE_LABELS: 4}


def test_concurrent_threads_lose_no_counts(backend):
    threads = [threading.Thread(target=backend.record, args=(TRUNCATED_GENERATION, 1000)) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        backend.collect()
        thread.join()
    values_by_metric = backend.collect()
    assert [*values_by_metric[GENERATIONS].values(), *values_by_metric[OUTPUT_TOKENS].values()] == [
        8000,
        8000,
    ]


@pytest.mark.parametrize("backend", ["otel"], indirect=True)
def test_calling_thread_measures_nothing_at_any_call_count(backend, monkeypatch):
    original_measure, thread_ids = MeasurementBuilder.measure, []
    monkeypatch.setattr(
        MeasurementBuilder,
        "measure",
        lambda *args: thread_ids.append(threading.get_ident()) or original_measure(*args),
    )
    for _ in range(10):
        backend.record(TRUNCATED_GENERATION, BACKGROUND_THRESHOLD + 1)
        while backend.sinks[0]._has_background_thread:
            time.sleep(0.01)
    assert len(thread_ids) > MAX_QUEUE_SIZE
    assert threading.get_ident() not in thread_ids


@pytest.mark.parametrize("backend", ["otel"], indirect=True)
def test_queue_is_bounded_when_no_thread_can_start(backend, monkeypatch):
    def fail_to_start(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_thread, "start_new_thread", fail_to_start)
    backend.record(TRUNCATED_GENERATION, 2000)
    assert len(backend.sinks[0]._queue) <= BACKGROUND_THRESHOLD
    assert list(backend.collect()[GENERATIONS].values()) == [2000]
