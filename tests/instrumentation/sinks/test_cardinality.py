"""Active label values are not replaced, totals stay exact, and the number of series stays bounded."""

import gc
import random
import sys
import time
from collections import Counter

import pytest
from msgspec.structs import replace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import View

from otel_stopreason import Cause, Generation, Outcome
from otel_stopreason._instrumentation.sinks import sdk_internals
from otel_stopreason._instrumentation.sinks.cardinality import OTHER, REUSE_DELAY_SECONDS, SERIES_TIERS
from otel_stopreason._instrumentation.sinks.label_limits import LABEL_LIMITS
from otel_stopreason._metrics import (
    GENERATIONS,
    OUTPUT_TOKENS,
    SENT_CAP_TOKENS,
    SENT_CAPS,
    TRUNCATIONS,
)

COMPLETE_GENERATION = Generation(Outcome.COMPLETE, reasons=("stop",), request_model="m", endpoint="e")
TRUNCATED_GENERATION = replace(
    COMPLETE_GENERATION,
    outcome=Outcome.TRUNCATED,
    cause=Cause.BELOW_CAP,
    reasons=("length",),
    cap=512,
    output_tokens=256,
)
SDK_CARDINALITY_LIMIT = 2000
only_otel = pytest.mark.parametrize("backend", ["otel"], indirect=True)
only_prometheus = pytest.mark.parametrize("backend", ["prometheus"], indirect=True)


def sum_by_label(values, metric, label):
    sums_by_label = Counter()
    for labels, value in values[metric].items():
        sums_by_label[labels[metric.labels.index(label)]] += value
    return sums_by_label


class Scraper:
    """Counts the increase of each series as the recording rules do, with a limited lookback."""

    def __init__(self, backend):
        self._backend, self._previous_samples = backend, {}
        self.increases = {}
        self.max_series_count = 0

    def scrape(self):
        now, values_by_metric = time.time(), self._backend.collect()
        for metric, series in values_by_metric.items():
            self.max_series_count = max(self.max_series_count, len(series))
            increases = self.increases.setdefault(metric, Counter())
            for labels, value in series.items():
                previous_value, previous_time = self._previous_samples.get((metric.name, labels), (0, 0))
                is_continued = previous_time > now - REUSE_DELAY_SECONDS and value >= previous_value
                increases[labels] += value - previous_value if is_continued else value
                self._previous_samples[metric.name, labels] = value, now


@pytest.mark.parametrize("is_scraped", [False, True])
def test_successive_prompt_versions_are_not_replaced(backend, is_scraped):
    scraper = Scraper(backend)
    for prompt_version in range(150):
        backend.record(replace(TRUNCATED_GENERATION, prompt_version=f"v{prompt_version}"), 3)
        if is_scraped:
            scraper.scrape()
    scraper.scrape()
    counts = sum_by_label(scraper.increases, GENERATIONS, "prompt_version")
    assert (counts["v149"], counts.total()) == (3, 450)
    assert (OTHER in counts) is not is_scraped
    assert scraper.max_series_count <= LABEL_LIMITS["prompt_version"].hard_limit + 1


@pytest.mark.parametrize("is_scraped", [False, True])
def test_new_model_after_more_series_than_the_sdk_limit_is_not_replaced(backend, is_scraped):
    scraper = Scraper(backend)
    for week in range(20):
        for index in range(40):
            for generation in (
                COMPLETE_GENERATION,
                TRUNCATED_GENERATION,
                replace(COMPLETE_GENERATION, reasons=("end_turn",)),
            ):
                backend.record(replace(generation, endpoint=f"e{index}", prompt_version=f"v{week}"))
        if is_scraped:
            scraper.scrape()
    backend.record(replace(TRUNCATED_GENERATION, endpoint="e0", prompt_version="v19", request_model="new"), 5)
    scraper.scrape()
    for metric in (GENERATIONS, TRUNCATIONS, OUTPUT_TOKENS):
        assert sum_by_label(scraper.increases, metric, "model")["new"] == 5
    assert sum_by_label(scraper.increases, GENERATIONS, "outcome") == {"complete": 1600, "truncated": 805}
    assert sum_by_label(scraper.increases, GENERATIONS, "endpoint")["e7"] == 60
    assert scraper.max_series_count < 1300


def test_histograms_of_successive_models_expire(backend):
    scraper = Scraper(backend)
    for index in range(80):
        backend.record(replace(TRUNCATED_GENERATION, request_model=f"m{index}"), 2)
        scraper.scrape()
    assert sum_by_label(scraper.increases, OUTPUT_TOKENS, "model") == {f"m{index}": 2 for index in range(80)}
    assert len(backend.collect()[OUTPUT_TOKENS]) == LABEL_LIMITS["model"].hard_limit


def test_values_used_once_a_day_are_not_replaced(backend, advance_clock):
    scraper = Scraper(backend)
    for day in range(60):
        backend.record(replace(COMPLETE_GENERATION, prompt_version=f"v{day}"))
        backend.sinks[0]._process_queue()
        advance_clock(86_400)
    scraper.scrape()
    assert set(sum_by_label(scraper.increases, GENERATIONS, "prompt_version")) == {
        f"v{day}" for day in range(20, 60)
    }


def test_removed_series_returns_only_after_the_reuse_delay(backend, advance_clock):
    for prompt_version in range(45):
        backend.record(replace(COMPLETE_GENERATION, prompt_version=f"v{prompt_version}"), 2)
        backend.collect()
    backend.record(replace(COMPLETE_GENERATION, prompt_version="v0"), 2)
    counts = sum_by_label(backend.collect(), GENERATIONS, "prompt_version")
    assert (counts["v0"], counts[OTHER]) == (0, 2)
    advance_clock(REUSE_DELAY_SECONDS + 1)
    backend.record(replace(COMPLETE_GENERATION, prompt_version="v0"), 30)
    assert 0 < sum_by_label(backend.collect(), GENERATIONS, "prompt_version")["v0"] <= 30


@pytest.mark.parametrize(
    "seed", [0, *[pytest.param(seed, marks=pytest.mark.extended) for seed in range(1, 6)]]
)
def test_random_churn_is_counted_exactly(backend, advance_clock, seed):
    """Values appear, disappear and return, with scrapes and worker restarts at random times."""
    random_generator, scraper, expected = random.Random(seed), Scraper(backend), Counter()
    backend.start_worker()
    for step in range(700):
        value = str(random_generator.choice([step // 3, random_generator.randrange(70)]))
        field_name = random_generator.choice(["prompt_version", "request_model"])
        generation = replace(
            random_generator.choice([COMPLETE_GENERATION, TRUNCATED_GENERATION]), **{field_name: value}
        )
        count = random_generator.choice([1, 2, 2, 3, 25])
        backend.record(generation, count, random_generator.choice([-1, -2]))
        expected[generation.outcome] += count
        if random_generator.random() < 0.15:
            advance_clock(random_generator.choice([15, 60]))
            scraper.scrape()
        if random_generator.random() < 0.005:
            backend.start_worker()
    scraper.scrape()
    assert sum_by_label(scraper.increases, GENERATIONS, "outcome") == expected
    for metric in (TRUNCATIONS, OUTPUT_TOKENS, SENT_CAPS):
        assert scraper.increases[metric].total() == expected[Outcome.TRUNCATED]
    assert len(scraper.increases[GENERATIONS]) > scraper.max_series_count  # Some series were removed.


def test_all_label_combinations_stay_below_the_sdk_limit(backend):
    random_generator, scraper, expected = random.Random(1), Scraper(backend), Counter()
    for index in range(2400):
        outcome = random_generator.choice([*Outcome, *[Outcome.TRUNCATED] * 12])
        expected[outcome] += 1
        label_values = {
            field_name: str(random_generator.randrange(300))
            for field_name in ("endpoint", "provider", "request_model", "prompt_version")
        }
        counts = {field_name: random_generator.randrange(1, 40) for field_name in ("cap", "configured_cap")}
        cause = random_generator.choice([*Cause, None])
        backend.record(
            replace(
                TRUNCATED_GENERATION,
                outcome=outcome,
                cause=cause,
                output_tokens=None,
                **label_values,
                **counts,
            )
        )
        if index % 700 == 699:
            scraper.scrape()
    scraper.scrape()
    assert sum_by_label(scraper.increases, GENERATIONS, "outcome") == expected
    max_series_count = sum(tier.capacity for tier in SERIES_TIERS[:-1]) + len(Outcome)
    assert SERIES_TIERS[0].capacity < scraper.max_series_count <= max_series_count < SDK_CARDINALITY_LIMIT
    assert scraper.increases[SENT_CAPS].keys() == scraper.increases[SENT_CAP_TOKENS].keys()


@pytest.mark.parametrize("count", [6000, pytest.param(1_000_000, marks=pytest.mark.extended)])
def test_distinct_values_without_a_reader_use_constant_memory(backend, count):
    block_counts = []
    for index in range(count):
        backend.record(
            replace(TRUNCATED_GENERATION, request_model=f"m{index}", cap=300 + index, reasons=(f"r{index}",))
        )
        if index in (2000, count - 1):
            backend.sinks[0]._process_queue()
            gc.collect()
            block_counts.append(sys.getallocatedblocks())
    assert block_counts[1] - block_counts[0] < 2000
    assert sum_by_label(backend.collect(), GENERATIONS, "outcome") == {"truncated": count}


def test_per_request_caps_cause_little_churn(backend, advance_clock):
    random_generator, scraper = random.Random(1), Scraper(backend)
    for _ in range(20):
        for _ in range(200):
            backend.record(replace(TRUNCATED_GENERATION, cap=random_generator.randrange(1000, 3000)))
        advance_clock(15)
        scraper.scrape()
    assert len(sum_by_label(scraper.increases, SENT_CAPS, "cap")) < LABEL_LIMITS["cap"].hard_limit


def test_recurring_cap_is_accepted_after_unique_caps(backend):
    for index in range(1000):
        backend.record(replace(TRUNCATED_GENERATION, cap=10_000 + index))
    backend.record(TRUNCATED_GENERATION, 3)
    assert sum_by_label(backend.collect(), TRUNCATIONS, "cap")["512"] == 2


def test_values_in_concurrent_use_are_not_evicted(backend):
    hard_limit = LABEL_LIMITS["prompt_version"].hard_limit
    scraper = Scraper(backend)
    for _ in range(150):
        for prompt_version in range(hard_limit + 10):
            backend.record(replace(COMPLETE_GENERATION, prompt_version=f"v{prompt_version}"))
        scraper.scrape()
    assert len(sum_by_label(scraper.increases, GENERATIONS, "prompt_version")) == hard_limit + 1


def test_known_reason_is_accepted_after_many_unknown_reasons(backend):
    for index in range(1000):
        backend.record(replace(COMPLETE_GENERATION, outcome=Outcome.UNEXPECTED, reasons=(f"r{index}",)))
    backend.record(replace(TRUNCATED_GENERATION, reasons=("MAX_TOKENS",)))
    assert sum_by_label(backend.collect(), GENERATIONS, "reason")["MAX_TOKENS"] == 1


def test_label_values_are_sanitized(backend):
    backend.record(replace(TRUNCATED_GENERATION, endpoint="\ud800" + "x" * 999, reasons=("<!here>",)), 2)
    assert backend.collect()[GENERATIONS] == {("?" + "x" * 199, "", "m", "", "truncated", "__here_"): 2}


@only_prometheus
def test_restart_with_existing_directory_accepts_new_values(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    scraper = Scraper(backend)
    for prompt_version in range(50):
        backend.sinks[-1].close()
        backend.start_worker()
        backend.record(replace(COMPLETE_GENERATION, prompt_version=f"v{prompt_version}"), 2)
        scraper.scrape()
    counts = sum_by_label(scraper.increases, GENERATIONS, "prompt_version")
    assert counts == {f"v{prompt_version}": 2 for prompt_version in range(50)}
    assert scraper.max_series_count == LABEL_LIMITS["prompt_version"].hard_limit


@only_otel
def test_series_merged_by_a_view_keep_their_total(backend):
    telemetry = backend.telemetry
    telemetry.reader = InMemoryMetricReader()
    view = View(instrument_name=GENERATIONS.name, attribute_keys={"outcome"})
    telemetry.meter_provider = MeterProvider([telemetry.reader], views=[view], shutdown_on_exit=False)
    backend.sinks[-1].close()
    backend.start_worker()
    for prompt_version in range(60):
        backend.record(replace(COMPLETE_GENERATION, prompt_version=f"v{prompt_version}"), 2)
        assert telemetry.sum_counter(GENERATIONS.name) == 2 * (prompt_version + 1)


@only_otel
def test_unsupported_sdk_disables_expiry_with_one_warning(backend, monkeypatch, caplog):
    monkeypatch.setattr(sdk_internals, "_unwrap_instrument", lambda _: object())
    for prompt_version in range(60):
        backend.record(replace(COMPLETE_GENERATION, prompt_version=f"v{prompt_version}"), 2)
        values_by_metric = backend.collect()
    assert sum_by_label(values_by_metric, GENERATIONS, "outcome") == {"complete": 120}
    assert "expiry of label values is disabled" in caplog.text
    assert backend.reported_stages.pop() == "metrics"


@only_otel
def test_series_stay_until_a_slower_reader_has_collected_them(backend, advance_clock):
    telemetry, slow_reader = backend.telemetry, InMemoryMetricReader()
    telemetry.reader = InMemoryMetricReader()
    telemetry.meter_provider = MeterProvider([telemetry.reader, slow_reader], shutdown_on_exit=False)
    backend.sinks[-1].close()
    backend.start_worker()
    for prompt_version in range(60):
        backend.record(replace(COMPLETE_GENERATION, prompt_version=f"v{prompt_version}"), 2)
        backend.collect()
    telemetry.reader = slow_reader
    assert sum_by_label(backend.collect(), GENERATIONS, "outcome") == {"complete": 120}
    advance_clock(REUSE_DELAY_SECONDS + 1)
    backend.record(replace(COMPLETE_GENERATION, prompt_version="latest"))
    assert len(backend.collect()[GENERATIONS]) == LABEL_LIMITS["prompt_version"].hard_limit
