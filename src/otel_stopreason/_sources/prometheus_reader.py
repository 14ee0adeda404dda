"""Reads the `stopreason_*` metrics from Prometheus as rows.

Increases are summed from raw samples. `increase()` extrapolates, and it misses the first sample of a
series, which for a rare truncation is the only one.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime, timezone

from otel_stopreason._errors import InputError
from otel_stopreason._generation import Cause, Outcome
from otel_stopreason._metrics import (
    CAP_MISMATCHES,
    GENERATIONS,
    METRICS,
    OUTPUT_TOKENS,
    RECOVERIES,
    SENT_CAPS,
    START_TIME,
    TRUNCATIONS,
    WASTED_TOKENS,
)
from otel_stopreason._sources.prometheus_api import PrometheusClient, Series
from otel_stopreason._sources.read_status import ReadStatus
from otel_stopreason._sources.row import CAUSES, OUTCOMES, MetricDeltaRow, MetricKind
from otel_stopreason._sources.timestamps import DEFAULT_DURATION, Period

QUERY_RANGE_SECONDS = 3600
"""The range of one query, and the lookback before the period for the initial value of each counter."""
MAX_DAYS = 92
_KIND_BY_SERIES: dict[str, MetricKind] = {
    GENERATIONS.series: "outcome",
    TRUNCATIONS.series: "truncation",
    CAP_MISMATCHES.series: "cap_mismatch",
    f"{OUTPUT_TOKENS.series}_bucket": "length_bucket",
    RECOVERIES.series: "recovery",
    SENT_CAPS.series: "sent_cap",
    WASTED_TOKENS.series: "wasted_tokens",
}
_METRIC_LABEL_NAMES = {"__name__", "le", *(label for metric in METRICS for label in metric.labels)}
_EXPORTED_PREFIX = "exported_"

_LabelSet = frozenset[tuple[str, str]]


def read_prometheus(
    client: PrometheusClient, status: ReadStatus, period: Period, match: str
) -> Iterator[MetricDeltaRow]:
    """Yield a row for each increase in `period` of a series that has the label matchers `match`."""
    status.start_source(client.name)
    now = datetime.now(timezone.utc)
    end_time = min(period.end or now, now)
    start_timestamp, end_timestamp = (
        (period.start or end_time - DEFAULT_DURATION).timestamp(),
        end_time.timestamp(),
    )
    if end_timestamp - start_timestamp > MAX_DAYS * 86400:
        raise InputError(
            f"--since: the period of {(end_timestamp - start_timestamp) / 86400:.1f} days "
            f"exceeds the limit of {MAX_DAYS} days"
        )
    series_name_regex = "|".join([*_KIND_BY_SERIES, START_TIME.series])
    selector = f'{{__name__=~"{series_name_regex}",{match.strip().removeprefix("{").removesuffix("}")}}}'
    tracker = _CounterTracker(start_timestamp)
    range_start = start_timestamp - QUERY_RANGE_SECONDS
    while range_start < end_timestamp:
        range_end = min(range_start + QUERY_RANGE_SECONDS, end_timestamp)
        # Ranges overlap by one second, so that rounding drops no sample between them.
        series_list = client.query_samples(selector, range_end, range_end - range_start + 1)
        for labels, sample_time, increase in tracker.find_increases(series_list):
            if start_timestamp <= sample_time < end_timestamp and labels.get("__name__") in _KIND_BY_SERIES:
                yield _build_row(labels, sample_time, increase)
        range_start = range_end


class _CounterTracker:
    """Computes the increases of counters across consecutive queries and across process restarts."""

    def __init__(self, period_start: float) -> None:
        self._period_start = period_start
        self._last_samples: dict[_LabelSet, tuple[float, float]] = {}
        self._process_starts: dict[_LabelSet, list[tuple[float, float]]] = {}
        """For each scrape target: the time of the first sample of each process, and its start time."""

    def find_increases(self, series_list: list[Series]) -> Iterator[tuple[dict[str, str], float, int]]:
        """Yield the labels, time and amount of each increase in the result of one query."""
        for series in sorted(
            series_list, key=lambda series: series.labels.get("__name__") != START_TIME.series
        ):
            target_labels = frozenset(
                (name, value)
                for name, value in series.labels.items()
                if name.removeprefix(_EXPORTED_PREFIX) not in _METRIC_LABEL_NAMES
            )
            process_start_times = self._process_starts.setdefault(target_labels, [])
            if series.labels.get("__name__") != START_TIME.series:
                yield from self._find_series_increases(series, process_start_times)
                continue
            for sample_time, start_time in series.samples:
                if not process_start_times or (
                    sample_time > process_start_times[-1][0] and start_time != process_start_times[-1][1]
                ):
                    process_start_times.append((sample_time, start_time))

    def _find_series_increases(
        self, series: Series, process_starts: list[tuple[float, float]]
    ) -> Iterator[tuple[dict[str, str], float, int]]:
        label_set = frozenset(series.labels.items())
        last_time, last_value = self._last_samples.get(label_set, (0.0, 0.0))
        # Prometheus adds the prefix to a label if the target has one of that name, as in Kubernetes.
        labels = series.labels | {
            name.removeprefix(_EXPORTED_PREFIX): value
            for name, value in series.labels.items()
            if name.startswith(_EXPORTED_PREFIX)
        }
        for sample_time, value in series.samples:
            if sample_time <= last_time or not math.isfinite(value):
                continue
            if (
                process_starts
                and sample_time == process_starts[0][0]
                and process_starts[0][1] < self._period_start
            ):
                last_value = value  # The first scrape of an older process has counts of unknown age.
            elif value < last_value or (
                len(process_starts) > 1
                and _get_process_index(process_starts, last_time)
                < _get_process_index(process_starts, sample_time)
            ):
                last_value = 0
            if value - last_value >= 1:
                yield labels, sample_time, round(value - last_value)
            last_time, last_value = sample_time, value
        self._last_samples[label_set] = last_time, last_value


def _get_process_index(process_starts: list[tuple[float, float]], time: float) -> int:
    return max(1, bisect_right(process_starts, (time, math.inf)))


def _build_row(labels: dict[str, str], time: float, increase: int) -> MetricDeltaRow:
    series_kind, cap_label = _KIND_BY_SERIES[labels["__name__"]], labels.get("cap", "")
    row = MetricDeltaRow(
        1,
        OUTCOMES.get(labels.get("outcome", ""), Outcome.UNEXPECTED),
        datetime.fromtimestamp(time, timezone.utc),
        cause=CAUSES.get(labels.get("cause", "")),
        provider=labels.get("provider"),
        response_model=labels.get("model"),
        endpoint=labels.get("endpoint"),
        prompt_version=labels.get("prompt_version"),
        cap=_parse_integer_label(cap_label),
        configured_cap=_parse_integer_label(labels.get("configured_cap", "")),
        weight=increase,
        kind=series_kind,
    )
    # Without a `cap` label, only a mismatch or a provider default shows that no cap was sent.
    sent_no_cap = series_kind == "cap_mismatch" or row.cause in (Cause.CAP_MISMATCH, Cause.PROVIDER_DEFAULT)
    row.cap_known = bool(row.cap) or (not cap_label and sent_no_cap)
    if series_kind == "outcome":
        row.reasons = (labels.get("reason", ""),)
    elif series_kind == "length_bucket":
        row.output_tokens = _parse_integer_label(labels.get("le", ""))
    elif series_kind in ("truncation", "recovery"):
        row.outcome = Outcome.CONTEXT_EXCEEDED if row.cause is Cause.CONTEXT_WINDOW else Outcome.TRUNCATED
        if series_kind == "truncation":
            # `stopped_at` is empty at the cap, and for an unknown length, which has no cause.
            row.output_tokens = _parse_integer_label(
                labels.get("stopped_at") or (cap_label if row.cause else "")
            )
    return row


def _parse_integer_label(value: str) -> int | None:
    """Return the integer in a label value, or None for an empty value, `other` and `+Inf`."""
    digits = value.removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 16 else None
