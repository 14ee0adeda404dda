"""Compares the recorded per-minute counts with the generations that simulated processes sent."""

import random
from collections import Counter

import pytest

from tests.monitoring.generations import COMPLETE, TRUNCATED, UNEXPECTED
from tests.monitoring.rule_evaluation import SHIPPED_GROUPS, evaluate_rules, select_rules
from tests.monitoring.scenario import OtlpProcess, Process
from tests.support.monitoring_servers import VERSION_PARAMS

pytestmark = pytest.mark.slow
GENERATION_COUNTS = "stopreason:generations:increase1m"


@pytest.fixture(params=VERSION_PARAMS)
def count_recorded(request):
    def count_recorded(*processes, series=GENERATION_COUNTS, label="outcome"):
        """Return the total of `series` for each value of `label`, without zeros."""
        query = f"sum by ({label}) (sum_over_time({series}[ALL])) > 0"
        groups = select_rules(SHIPPED_GROUPS, series)
        [samples] = evaluate_rules(request.param, groups, processes, [query]).results
        return {labels.get(label): value for labels, value in samples}

    return count_recorded


def generate_traffic(process, scrape_count, rng, counts):
    """Add random traffic before each of `scrape_count` scrapes, and add it to `counts`."""
    for _ in range(scrape_count):
        traffic = [(COMPLETE, rng.randint(0, 10)), (TRUNCATED, int(rng.random() < 0.1))]
        counts.update({generation.outcome.value: count for generation, count in traffic})
        process.scrape(*traffic)


def skip_scrapes(process, scrape_count):
    for _ in range(scrape_count):
        process.scrape(is_successful=False)
    return process


@pytest.mark.parametrize("process_type", [Process, OtlpProcess])
def test_counts_of_45_second_pods_are_exact(count_recorded, process_type):
    rng, outcome_counts, pods = random.Random(1), Counter(), []
    for index in range(60):
        pod = skip_scrapes(
            process_type(scrape_seconds=15, job="app", instance=str(index)), 4 + index
        ).restart()
        generate_traffic(pod, 3, rng, outcome_counts)
        pods.append(skip_scrapes(pod, 80 - index))
    assert count_recorded(*pods) == outcome_counts


@pytest.mark.parametrize("process_type", [Process, OtlpProcess])
def test_counts_with_restarts_and_failed_scrapes_are_within_one_percent(count_recorded, process_type):
    rng, outcome_counts, pods = random.Random(2), Counter(), []
    for index in range(10):
        pod = skip_scrapes(process_type(scrape_seconds=15, job="app", instance=str(index)), 4).restart()
        while len(pod.scrapes) < 480:
            generate_traffic(pod, rng.randint(5, 60), rng, outcome_counts)
            if rng.random() < 0.7:
                skip_scrapes(pod, rng.randint(0, 3)).restart()
            else:
                skip_scrapes(pod, rng.randint(1, 20))
        pods.append(pod)
    for pod in pods:
        skip_scrapes(pod, 600 - len(pod.scrapes))
    assert count_recorded(*pods) == pytest.approx(dict(outcome_counts), rel=0.01)


def test_counts_after_restart_that_reaches_the_old_values_are_exact(count_recorded):
    process = Process().run_minutes(1).add(UNEXPECTED).run_minutes(5, (COMPLETE, 1))
    process.restart().add(UNEXPECTED).run_minutes(5, (COMPLETE, 10))
    process.run_minutes(8, (COMPLETE, 10), is_scraped=False).run_minutes(5, (COMPLETE, 10))
    process.run_minutes(2, is_scraped=False).restart().run_minutes(5, (COMPLETE, 1))
    assert count_recorded(process.add(UNEXPECTED).run_minutes(2)) == {"complete": 190, "unexpected": 3}


@pytest.mark.parametrize("pause_minutes", [0, 2])
def test_counts_after_otlp_restart_with_same_instance_exclude_the_old_process(count_recorded, pause_minutes):
    process = OtlpProcess().run_minutes(1).add(COMPLETE, 90_000).add(TRUNCATED, 200).add(UNEXPECTED)
    process.run_minutes(20, (COMPLETE, 5)).run_minutes(pause_minutes, is_scraped=False)
    process.restart().run_minutes(2, (COMPLETE, 5)).add(UNEXPECTED).run_minutes(8, (COMPLETE, 5))
    assert count_recorded(process.run_minutes(1)) == {"complete": 90_150, "truncated": 200, "unexpected": 2}


def test_counts_with_application_clock_ahead_are_exact(count_recorded):
    process = (
        Process().run_minutes(10).restart(start_time=3600).add(UNEXPECTED).run_minutes(70, (COMPLETE, 1))
    )
    assert count_recorded(process.run_minutes(1)) == {"unexpected": 1, "complete": 70}


@pytest.mark.parametrize("unscraped_minutes", [0, 30])
def test_counts_of_old_process_exclude_its_first_scrape(count_recorded, unscraped_minutes):
    process = Process(start_time=-86400).add(COMPLETE, 100).add(TRUNCATED, 500)
    process.run_minutes(unscraped_minutes, is_scraped=False).run_minutes(11, (COMPLETE, 5))
    assert count_recorded(process) == {"complete": 45}


def test_counts_after_gap_longer_than_lookback_are_not_repeated(count_recorded):
    process = Process().run_minutes(1).add(TRUNCATED, 2).run_minutes(5)
    assert count_recorded(process.run_minutes(20, is_scraped=False).run_minutes(5)) == {"truncated": 2}


@pytest.mark.parametrize(
    ("name", "label", "expected"),
    [
        ("truncations", "cause", {"requested_cap": 3}),
        ("recoveries", "cause", {"requested_cap": 2}),
        ("wasted_tokens", "outcome", {"truncated": 3000}),
        ("sent_caps", "cap", {"1000": 4}),
        ("sent_cap_tokens", "cap", {"1000": 4000}),
        ("errors", "stage", {"response": 1}),
    ],
)
def test_counts_of_each_counter_include_its_first_sample(count_recorded, name, label, expected):
    process = Process().run_minutes(15).add(COMPLETE).add(TRUNCATED, 3).add_recovery(TRUNCATED, 2)
    process.add_error("response").run_minutes(3)
    assert count_recorded(process, series=f"stopreason:{name}:increase1m", label=label) == expected
