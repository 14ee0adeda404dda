"""Aggregates the rows of one group. Memory grows with the number of distinct values, not of rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping
from datetime import datetime
from typing import TypeVar

from msgspec.structs import replace

from otel_stopreason._analysis.cap_history import Timeline
from otel_stopreason._analysis.occurrences import LimitCandidates, Occurrences
from otel_stopreason._analysis.truncation_key import (
    NO_CAP,
    NO_LOCATION,
    UNKNOWN_CAP,
    VARIOUS_CAPS,
    Location,
    TruncationKey,
    build_truncation_key,
)
from otel_stopreason._generation import NORMAL_OUTCOMES, TRUNCATED_OUTCOMES, Cause, Outcome
from otel_stopreason._protocol.token_accounting import find_quirks, get_cap_tolerance
from otel_stopreason._sources.row import MetricDeltaRow, Row

MAX_REASONS = 200
MAX_TIMELINES = 256
MAX_KEYS = 2000
"""The maximum key count of a table before rare values are merged. Total counts stay exact."""
RETAINED_VALUE_COUNT = 64
"""The number of frequent values of a field that are exempt from merging."""
RETAINED_TOTAL_COUNT = 64
"""A context window is the upper bound of input plus output, so only the largest totals are retained."""

_UNTRUNCATED_OUTCOMES = NORMAL_OUTCOMES | {Outcome.UNEXPECTED}
MEASURED_OUTCOMES = _UNTRUNCATED_OUTCOMES | TRUNCATED_OUTCOMES
"""The outcomes whose lengths are analyzed. The length of a refusal or an error says nothing about limits."""

K = TypeVar("K")
T = TypeVar("T")


class GroupAggregator:
    """The counts of one group. Cap precedence: `cap_override`, the row's configured cap, `default_cap`."""

    def __init__(self, cap_override: int | None = None, default_cap: int | None = None) -> None:
        self._cap_override, self._default_cap = cap_override, default_cap
        # An increment takes half as long in a defaultdict as in a Counter.
        self.stop_counts: dict[tuple[Outcome, tuple[str, ...] | None, bool | None], int] = defaultdict(int)
        """Generation counts by outcome, reasons and `masked`."""
        self.cap_counts: dict[tuple[int, int | None], int] = defaultdict(int)
        """Request counts by sent cap and configured cap."""
        self.timelines: dict[tuple[int, str | None], Timeline] = {}
        """Timelines by sent cap and prompt version. A retry is keyed by `UNKNOWN_CAP`."""

        self.length_counts: dict[int, int] = defaultdict(int)
        """The output lengths of the responses that the provider does not report as truncated."""
        self.estimate_counts: dict[int, int] = defaultdict(int)
        """The equivalent of `length_counts` for estimated lengths."""
        self.length_counts_by_total: dict[int, dict[int, int]] = {}
        """`length_counts` by input plus output, for totals of at least `min_total`."""
        self.min_total = 0
        self.length_candidates = LimitCandidates()
        self.estimate_candidates = LimitCandidates()
        self.total_candidates = LimitCandidates()

        self.truncations: dict[TruncationKey, Occurrences] = defaultdict(Occurrences)
        self.other_outcomes: dict[tuple[Outcome, Location], Occurrences] = defaultdict(Occurrences)
        """The generations that are neither normal nor truncated."""

        self.sent_cap_overruns: Counter[int] = Counter()
        """The responses that are longer than their sent cap and not truncated, by that cap."""
        self.configured_cap_overruns: Counter[int] = Counter()
        """The responses that are longer than their configured cap, where the sent cap is unknown."""
        self.overruns = Occurrences()
        self.max_overrun_tokens = 0

        self.is_from_metrics = False
        self.bucket_counts: dict[int | None, int] = defaultdict(int)
        """Cumulative counts by upper bound. Metrics have no exact lengths."""
        self._metric_recoveries: Counter[tuple[Cause | None, int]] = Counter()
        self._max_truncation_keys = self._max_cap_keys = MAX_KEYS

    def add_row(self, row: Row, is_recovered: bool = False) -> None:
        """Count `row`. `is_recovered` is true for a truncated row whose retry ended normally."""
        sent_cap = row.cap or (NO_CAP if row.cap_known else UNKNOWN_CAP)
        configured_cap = self._cap_override or row.configured_cap or self._default_cap
        if type(row) is MetricDeltaRow:
            self._add_metric_delta(row, sent_cap, configured_cap)
            return
        outcome, reasons, weight = row.outcome, row.reasons, row.weight
        stop_key, stop_counts = (outcome, reasons, row.masked), self.stop_counts
        if len(stop_counts) >= MAX_REASONS and stop_key not in stop_counts:
            stop_key = (outcome, ("other",), row.masked)
        stop_counts[stop_key] += weight

        if row.retry_of and configured_cap and sent_cap > configured_cap:
            configured_cap = None  # A retry raises the cap intentionally.
        self.cap_counts[sent_cap, configured_cap] += weight
        if len(self.cap_counts) > self._max_cap_keys:
            self._merge_rare_caps()
        self._add_time(row, UNKNOWN_CAP if row.retry_of else sent_cap)

        # With several choices, the token count is the sum over all choices, not a response length.
        output_tokens = None if reasons and len(reasons) > 1 else row.output_tokens
        if output_tokens is not None:
            cap = configured_cap if sent_cap == UNKNOWN_CAP else sent_cap
            if cap and output_tokens > cap:
                self._add_overrun(row, output_tokens, cap, sent_cap)
            if outcome in _UNTRUNCATED_OUTCOMES:
                self.length_counts[output_tokens] += weight
                self.length_candidates.add_row(output_tokens, row)
                if row.input_tokens is not None and row.input_tokens + output_tokens >= self.min_total:
                    self._add_total(row, row.input_tokens + output_tokens, output_tokens)
        elif row.estimated_output_tokens and outcome in _UNTRUNCATED_OUTCOMES:
            self.estimate_counts[row.estimated_output_tokens] += weight
            self.estimate_candidates.add_row(row.estimated_output_tokens, row)

        if outcome in TRUNCATED_OUTCOMES:
            self._add_truncation(
                row, build_truncation_key(row, sent_cap, configured_cap, output_tokens, is_recovered)
            )
        elif outcome not in NORMAL_OUTCOMES:
            self._add_other_outcome(row)

    def _add_time(self, row: Row, sent_cap: int) -> None:
        time, key = row.time, (sent_cap, row.prompt_version)
        if type(time) is datetime:
            (self.timelines.get(key) or self._create_timeline(key, time)).add_time(time, row.weight)

    def _create_timeline(self, key: tuple[int, str | None], time: datetime) -> Timeline:
        """Above `MAX_TIMELINES`, drop the prompt version from `key`. Above twice that, drop the cap too."""
        sent_cap, timelines = key[0], self.timelines
        if len(timelines) >= MAX_TIMELINES:
            keeps_cap = sent_cap <= 0 or len(timelines) < 2 * MAX_TIMELINES or (sent_cap, None) in timelines
            key = (sent_cap if keeps_cap else VARIOUS_CAPS, None)
        return timelines.get(key) or timelines.setdefault(key, Timeline(time))

    def _add_overrun(self, row: Row, output_tokens: int, cap: int, sent_cap: int) -> None:
        """Count a response longer than `cap`, unless its provider's accounting can explain the length."""
        if (
            output_tokens - (row.reasoning_tokens or 0) - cap <= get_cap_tolerance(cap)
            or find_quirks(row.provider, row.response_model or row.request_model).may_sum_model_calls
            or (
                row.outcome in TRUNCATED_OUTCOMES
                and (sent_cap != UNKNOWN_CAP or row.cause is Cause.CAP_IGNORED)
            )
        ):
            return
        overrun_counts = self.configured_cap_overruns if sent_cap == UNKNOWN_CAP else self.sent_cap_overruns
        overrun_counts[cap] += row.weight
        self.overruns.add_row(row)
        self.max_overrun_tokens = max(self.max_overrun_tokens, output_tokens)

    def _add_total(self, row: Row, total_tokens: int, output_tokens: int) -> None:
        by_total = self.length_counts_by_total
        length_counts = by_total.get(total_tokens) or by_total.setdefault(total_tokens, defaultdict(int))
        length_counts[output_tokens] += row.weight
        self.total_candidates.add_row(total_tokens, row)
        if len(by_total) > 2 * RETAINED_TOTAL_COUNT:
            retained_totals = sorted(by_total)[-RETAINED_TOTAL_COUNT:]
            self.min_total = retained_totals[0]
            self.length_counts_by_total = {total: by_total[total] for total in retained_totals}

    def _add_truncation(self, row: Row, key: TruncationKey) -> None:
        self.truncations[key].add_row(row)
        if len(self.truncations) > self._max_truncation_keys:
            self._merge_rare_truncations()

    def _add_other_outcome(self, row: Row) -> None:
        key = (row.outcome, Location(row.call_site, row.call_stack, row.libraries))
        if len(self.other_outcomes) >= MAX_KEYS and key not in self.other_outcomes:
            key = (row.outcome, NO_LOCATION)
        self.other_outcomes[key].add_row(row)

    def _add_metric_delta(self, row: MetricDeltaRow, sent_cap: int, configured_cap: int | None) -> None:
        self.is_from_metrics = True
        self._add_time(row, (row.cap or VARIOUS_CAPS) if row.kind == "sent_cap" else UNKNOWN_CAP)
        if row.kind == "outcome":
            self.stop_counts[row.outcome, row.reasons, False] += row.weight
            if row.outcome not in NORMAL_OUTCOMES and row.outcome not in TRUNCATED_OUTCOMES:
                self._add_other_outcome(row)
        elif row.kind == "truncation":
            self._add_truncation(
                row, build_truncation_key(row, sent_cap, configured_cap, row.output_tokens, False)
            )
        elif row.kind == "cap_mismatch":
            self.cap_counts[sent_cap, configured_cap] += row.weight
        elif row.kind == "length_bucket":
            self.bucket_counts[row.output_tokens] += row.weight
        elif row.kind == "recovery":
            self._metric_recoveries[row.cause, sent_cap] += row.weight
        elif row.kind == "wasted_tokens" and row.outcome is Outcome.EMPTY:
            self.other_outcomes[row.outcome, NO_LOCATION].output_tokens += row.weight

    def apply_metric_recoveries(self) -> None:
        """Mark as recovered the truncations that the recovery counter reports. Call it after the last row."""
        if not self._metric_recoveries:
            return
        for key, occurrences in list(self.truncations.items()):
            labels = (key.recorded_cause, key.sent_cap)
            if count := min(occurrences.count, self._metric_recoveries[labels]):
                self._metric_recoveries[labels] -= count
                self.truncations[replace(key, is_recovered=True)].merge_summary(
                    occurrences.split_summary(count)
                )

    def _merge_rare_truncations(self) -> None:
        counts = {key: occurrences.count for key, occurrences in self.truncations.items()}

        def find_frequent_values(get_value: Callable[[TruncationKey], T | None]) -> set[T]:
            return {value for value, _ in sum_counts_by(get_value, counts).most_common(RETAINED_VALUE_COUNT)}

        frequent_totals = find_frequent_values(lambda key: key.total_tokens)
        frequent_caps = find_frequent_values(lambda key: key.sent_cap)
        frequent_locations = find_frequent_values(lambda key: key.location)
        merged_truncations: dict[TruncationKey, Occurrences] = defaultdict(Occurrences)
        for key, occurrences in self.truncations.items():
            merged_key = replace(
                key,
                total_tokens=key.total_tokens if key.total_tokens in frequent_totals else None,
                sent_cap=key.sent_cap if key.sent_cap in frequent_caps or key.sent_cap <= 0 else VARIOUS_CAPS,
                location=key.location if key.location in frequent_locations else NO_LOCATION,
            )
            merged_truncations[merged_key].merge_summary(occurrences)
        self.truncations = merged_truncations
        self._max_truncation_keys = _compute_key_limit(len(merged_truncations))

    def _merge_rare_caps(self) -> None:
        frequent_cap_counts = dict(Counter(self.cap_counts).most_common(RETAINED_VALUE_COUNT))
        merged_cap_counts: dict[tuple[int, int | None], int] = defaultdict(int)
        for (sent_cap, configured_cap), count in self.cap_counts.items():
            is_rare = (
                sent_cap > 0
                and sent_cap != configured_cap
                and (sent_cap, configured_cap) not in frequent_cap_counts
            )
            merged_cap_counts[VARIOUS_CAPS if is_rare else sent_cap, configured_cap] += count
        self.cap_counts = merged_cap_counts
        self._max_cap_keys = _compute_key_limit(len(merged_cap_counts))

    def count_generations(self) -> int:
        """Return the number of generations in the group."""
        return sum(self.stop_counts.values())

    def count_with_outcomes(self, outcomes: Container[Outcome]) -> int:
        """Return the number of generations that have one of `outcomes`."""
        return sum(count for (outcome, _, _), count in self.stop_counts.items() if outcome in outcomes)

    def count_outcomes(self) -> Counter[Outcome]:
        """Return the number of generations by outcome."""
        return sum_counts_by(lambda stop_key: stop_key[0], self.stop_counts)

    def count_truncations(self) -> Counter[TruncationKey]:
        """Return the number of reported truncations by key."""
        return Counter(
            {key: occurrences.count for key, occurrences in self.truncations.items() if occurrences.count}
        )

    def count_sent_caps(self) -> Counter[int]:
        """Return the number of requests by sent cap, for the caps that are known numbers."""
        return sum_counts_by(lambda caps: caps[0] if caps[0] > 0 else None, self.cap_counts)


def _compute_key_limit(key_count: int) -> int:
    """Return the size at which a merged table is merged again. Doubling keeps the total cost linear."""
    return key_count + max(MAX_KEYS, key_count)


def sum_counts_by(get_value: Callable[[K], T | None], counts: Mapping[K, int]) -> Counter[T]:
    """Sum `counts` by `get_value(key)`, without the keys for which it returns None."""
    sums: dict[T, int] = defaultdict(int)
    for key, count in counts.items():
        if (value := get_value(key)) is not None:
            sums[value] += count
    return Counter(sums)
