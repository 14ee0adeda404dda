"""Seeded traffic with restarts and failed scrapes, on which promtool evaluates the truncation alerts."""

import math
import random
from typing import NamedTuple

from tests.monitoring.generations import COMPLETE, TRUNCATED
from tests.monitoring.rule_evaluation import SHIPPED_GROUPS, evaluate_rules, select_rules
from tests.monitoring.scenario import Process

MINUTES_PER_DAY = 1440
HEALTHY_RATIO, MARGINAL_RATIO, INCIDENT_RATIO = 0.002, 0.012, 0.04
RESTARTS_PER_DAY, GAPS_PER_DAY, MAX_GAP_MINUTES = 2, 2, 5
RECOVERY_MINUTES = 120


class AlertStatistics(NamedTuple):
    """The alert statistics of one service. Times are minutes, and infinite if the event did not occur."""

    early_page_count: int
    """The number of pages before the incident."""
    early_ticket_count: int
    page_delay: float
    alert_delay: float
    """Minutes from the start of the incident to the first page or ticket."""
    page_count: int
    """Pages from the start of the incident. More than one means that the page resolved and fired again."""
    resolve_delay: float
    """Minutes from the fix to the end of the last page; zero if none was firing."""
    delay_after_last_truncation: float
    """Minutes until the last page resolved, from the incident's latest truncation before that time."""


def build_service(rate, seed, phases):
    """Return a `Process` with `rate` requests a minute, and the minutes in which it had truncations.

    `phases` has pairs of duration and truncation ratio.
    """
    rng, process = random.Random(f"{rate} {seed}"), Process(job=f"{rate}/{seed}", instance="a")
    truncation_ratios = [ratio for duration, ratio in phases for _ in range(duration)]
    arrival_time, gap_minutes, truncation_minutes = rng.expovariate(rate), 0, []
    process.scrape()
    for minute, ratio in enumerate(truncation_ratios, 1):
        if rng.random() < RESTARTS_PER_DAY / MINUTES_PER_DAY:
            process.restart()
            gap_minutes = max(gap_minutes, rng.randint(0, 2))
        if rng.random() < GAPS_PER_DAY / MINUTES_PER_DAY:
            gap_minutes = rng.randint(1, MAX_GAP_MINUTES)
        request_count = 0
        while arrival_time < minute:
            request_count += 1
            arrival_time += rng.expovariate(rate)
        truncated_count = sum(rng.random() < ratio for _ in range(request_count))
        truncation_minutes += [minute] * bool(truncated_count)
        traffic = (COMPLETE, request_count - truncated_count), (TRUNCATED, truncated_count)
        process.scrape(*traffic, is_successful=not gap_minutes)
        gap_minutes = max(gap_minutes - 1, 0)
    return process, truncation_minutes


def simulate_services(rate, seeds, baseline, incident):
    """Return the `AlertStatistics` of each seed. `baseline` and `incident` are (minutes, ratio) pairs."""
    phases = [baseline, incident, (RECOVERY_MINUTES, HEALTHY_RATIO)]
    processes, truncation_minutes = zip(*[build_service(rate, seed, phases) for seed in seeds], strict=True)
    incident_start_minute, fix_minute = baseline[0], baseline[0] + incident[0]
    end_minute = fix_minute + RECOVERY_MINUTES
    # Each query covers one service and at most one day, because promtool allows 10,000 samples.
    day_windows = [
        (
            min(MINUTES_PER_DAY, incident_start_minute - offset),
            min(offset + MINUTES_PER_DAY, incident_start_minute),
        )
        for offset in range(0, incident_start_minute, MINUTES_PER_DAY)
    ]
    queries = {}
    for seed in seeds:
        alert_selector = f'ALERTS{{alertstate="firing", job="{rate}/{seed}"}}'
        onset_query = f"({alert_selector} unless {alert_selector} offset 1m)"
        for duration, minute in day_windows:
            queries[seed, "early_count", minute] = f"count_over_time({onset_query}[{duration}m:1m])", minute
        since_start = f"[{end_minute - incident_start_minute}m:1m]"
        queries[seed, "count", end_minute] = f"count_over_time({onset_query}{since_start})", end_minute
        queries[seed, "first", end_minute] = (
            f"min_over_time(timestamp({alert_selector}){since_start}) / 60",
            end_minute,
        )
        queries[seed, "last", end_minute] = (
            f"max_over_time(timestamp({alert_selector}){since_start}) / 60",
            end_minute,
        )
    groups = select_rules(
        SHIPPED_GROUPS, "StopReasonTruncationHigh", signal="truncated", keeps_annotations=False
    )
    results = evaluate_rules("prometheus3", groups, processes, list(queries.values())).results
    values = {}
    for (seed, name, _), samples in zip(queries, results, strict=True):
        for labels, value in samples:
            key = name, labels["severity"]
            values.setdefault(seed, {})[key] = values.get(seed, {}).get(key, 0) + value
    return [
        _build_statistics(values.get(seed, {}), minutes, incident_start_minute, fix_minute)
        for seed, minutes in zip(seeds, truncation_minutes, strict=True)
    ]


def _build_statistics(values, truncation_minutes, start_minute, fix_minute):
    page_delay, ticket_delay = (
        values.get(("first", severity), math.inf) - start_minute for severity in ("critical", "warning")
    )
    page_end = values.get(("last", "critical"), -1) + 1
    last_truncation_minute = max(
        (minute for minute in truncation_minutes if minute <= min(page_end, fix_minute)), default=0
    )
    return AlertStatistics(
        early_page_count=int(values.get(("early_count", "critical"), 0)),
        early_ticket_count=int(values.get(("early_count", "warning"), 0)),
        page_delay=page_delay,
        alert_delay=min(page_delay, ticket_delay),
        page_count=int(values.get(("count", "critical"), 0)),
        resolve_delay=max(page_end - fix_minute, 0),
        delay_after_last_truncation=page_end - last_truncation_minute,
    )
