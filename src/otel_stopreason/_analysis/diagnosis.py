"""Reads rows in one pass, and returns the diagnosis of every group."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

import msgspec

from otel_stopreason._analysis.aggregation import GroupAggregator
from otel_stopreason._analysis.cap_history import CapReduction, CapUsage, find_cap_reductions
from otel_stopreason._analysis.comparison import Comparison, SideSample, compare_sides
from otel_stopreason._analysis.group import Group, analyze_group
from otel_stopreason._analysis.phrasing import join_words
from otel_stopreason._analysis.recovery import RecoveryTracker
from otel_stopreason._analysis.split import Split
from otel_stopreason._analysis.truncation_key import NO_CAP, UNKNOWN_CAP
from otel_stopreason._config import Config, EndpointConfig
from otel_stopreason._errors import InputError, sanitize_text
from otel_stopreason._sources.read_status import Problem, ReadStatus
from otel_stopreason._sources.row import MetricDeltaRow, Row
from otel_stopreason._sources.timestamps import Period

MAX_GROUPS = 10_000
"""The maximum group count. The rows of further groups are pooled under `POOLED_KEY`."""
POOLED_KEY = ("other", "other")
MAX_BUFFERED_ROWS = 10_000
"""The number of truncated generations and retries within which a retry is linked."""
MAX_LISTED_SIDE_NAMES = 10
_DRAIN_BATCH_SIZE = 32

GroupKey = tuple[str | None, str | None]
"""An endpoint, and a model or the name of a side."""


class DiagnosisOptions(NamedTuple):
    """The options of `diagnose`, named as on the command line."""

    configured_cap: int | None = None
    target: float | None = None
    endpoint: str | None = None
    model: str | None = None
    period: Period | None = None
    split: Split | None = None
    config: Config = Config()
    service: str | None = None


class Diagnosis(msgspec.Struct, frozen=True):
    """The result of `diagnose`, serialized as the output of `--json`."""

    groups: list[Group]
    """The groups, in descending order of `truncated_count`."""
    comparisons: list[Comparison]
    generation_count: int = msgspec.field(name="total")
    truncated_count: int = msgspec.field(name="cut")
    first_time: datetime | None
    last_time: datetime | None
    sources: list[str]
    skipped_count: int = msgspec.field(name="skipped")
    """The number of unreadable lines."""
    problems: list[Problem]
    """The first problems among the skipped lines."""
    ignored: dict[str, int]
    """The number of valid records that are not counted, by description."""
    recovered_count: int = msgspec.field(name="recovered")
    pooled_count: int = msgspec.field(name="pooled")
    """The number of generations whose group first appeared after `MAX_GROUPS` others."""
    warnings: list[str]
    """One message for each source that returned partial data."""


def diagnose(rows: Iterable[Row], status: ReadStatus, options: DiagnosisOptions) -> Diagnosis:
    """Analyze `rows`. `status` holds the counts of the records that the sources skip."""
    aggregator_table = _AggregatorTable(options)
    _aggregate_rows(rows, aggregator_table, _RowFilter(status, options))
    cap_reductions = _find_reductions(aggregator_table.groups)
    groups = [
        analyze_group(
            endpoint,
            model,
            aggregator,
            cap_reductions[endpoint],
            threshold=aggregator_table.find_config(endpoint).threshold,
            target=options.target,
        )
        for (endpoint, model), aggregator in aggregator_table.groups.items()
        if aggregator.count_generations()
    ]
    groups.sort(
        key=lambda group: (
            -group.truncated_count,
            -group.generation_count,
            group.endpoint or "",
            group.model or "",
        )
    )
    timelines = [
        timeline
        for aggregator in aggregator_table.groups.values()
        for timeline in aggregator.timelines.values()
    ]
    return Diagnosis(
        groups=groups,
        comparisons=_build_comparisons(options.split, aggregator_table, cap_reductions)
        if options.split and groups
        else [],
        generation_count=sum(group.generation_count for group in groups),
        truncated_count=sum(group.truncated_count for group in groups),
        first_time=min((timeline.first_time for timeline in timelines), default=None),
        last_time=max((timeline.last_time for timeline in timelines), default=None),
        sources=status.sources,
        skipped_count=status.skipped_count,
        problems=status.problems,
        ignored=dict(status.ignored),
        recovered_count=sum(group.recovered_count for group in groups),
        pooled_count=aggregator_table.pooled_count,
        warnings=status.warnings,
    )


class _AggregatorTable:
    """The aggregators of the groups, and of the sides of a comparison. The aggregator count is bounded."""

    def __init__(self, options: DiagnosisOptions) -> None:
        self._options = options
        self.groups: dict[GroupKey, GroupAggregator] = {}
        self.sides: dict[GroupKey, GroupAggregator] = {}
        self.side_names: list[str] = []
        """The first values of the compared field."""
        self.pooled_count = 0

    def find_config(self, endpoint: str | None) -> EndpointConfig:
        return self._options.config.find_endpoint(endpoint, self._options.service)

    def find_aggregators(self, row: Row) -> tuple[GroupAggregator, ...]:
        """Return the aggregators that must count `row`, and create those that do not exist."""
        key = (row.endpoint, row.response_model or row.request_model)
        group = self.groups.get(key)
        if group is None:
            if len(self.groups) >= MAX_GROUPS:
                key = POOLED_KEY
                self.pooled_count += (
                    row.weight if not isinstance(row, MetricDeltaRow) or row.kind == "outcome" else 0
                )
            group = self._get_or_create_aggregator(self.groups, key)
        split = self._options.split
        if not split or not (name := split.get_side_name(row)):
            return (group,)
        if name not in self.side_names and (
            name in split.values or len(self.side_names) < MAX_LISTED_SIDE_NAMES
        ):
            self.side_names.append(name)
        if name not in (split.values or self.side_names):
            return (group,)
        return group, self._get_or_create_aggregator(self.sides, (key[0], name))

    def _get_or_create_aggregator(
        self, aggregators: dict[GroupKey, GroupAggregator], key: GroupKey
    ) -> GroupAggregator:
        if key not in aggregators:
            aggregators[key] = GroupAggregator(self._options.configured_cap, self.find_config(key[0]).cap)
        return aggregators[key]


class _RowFilter:
    """Applies `--endpoint`, `--model`, `--since` and `--until`, and counts the rows that it rejects."""

    def __init__(self, status: ReadStatus, options: DiagnosisOptions) -> None:
        self._status, self._options = status, options
        self._requires_time = bool(options.period or (options.split and options.split.periods))
        self.is_active = bool(options.endpoint or options.model or self._requires_time)
        self._has_timed_row = self._has_untimed_row = False

    def accept_row(self, row: Row) -> bool:
        options = self._options
        is_selected = options.endpoint in (None, row.endpoint)
        is_selected = is_selected and options.model in (None, row.request_model, row.response_model)
        if is_selected and self._requires_time:
            if not isinstance(row.time, datetime):
                self._has_untimed_row = True
                self._status.ignore_record("with no readable time", row)
                return False
            self._has_timed_row = True
            is_selected = options.period is None or options.period.contains_time(row.time)
        if not is_selected:
            self._status.ignore_record("outside the selection", row)
        return is_selected

    def check_times(self) -> None:
        """Raise `InputError` if the selection needs times and no row had one."""
        if self._has_untimed_row and not self._has_timed_row:
            raise InputError(
                "no selected row has an unambiguous time. Add a `time` field or column, year first "
                "(2027-01-05 14:30:00) or in seconds since the epoch: a date such as 01/02/2027 is ambiguous"
            )


def _aggregate_rows(rows: Iterable[Row], table: _AggregatorTable, row_filter: _RowFilter) -> None:
    tracker = RecoveryTracker[tuple[Row, tuple[GroupAggregator, ...]]]()

    def drain_tracker(retained_count: int) -> None:
        for (row, aggregators), is_recovered in tracker.drain_items(retained_count):
            for aggregator in aggregators:
                aggregator.add_row(row, is_recovered)

    for row in rows:
        is_selected = not row_filter.is_active or row_filter.accept_row(row)
        aggregators = table.find_aggregators(row) if is_selected else ()
        if row.generation_id or row.retry_of:  # A retry outside the selection still recovers a row inside it.
            tracker.add_item(row, (row, aggregators), row.time if isinstance(row.time, datetime) else None)
            if len(tracker) > MAX_BUFFERED_ROWS + _DRAIN_BATCH_SIZE:
                drain_tracker(MAX_BUFFERED_ROWS)
        else:
            for aggregator in aggregators:
                aggregator.add_row(row)
    drain_tracker(0)
    row_filter.check_times()
    for aggregator in (*table.groups.values(), *table.sides.values()):
        aggregator.apply_metric_recoveries()


def _find_reductions(groups: dict[GroupKey, GroupAggregator]) -> dict[str | None, list[CapReduction]]:
    """Return the cap reductions by endpoint. A reduction may span the groups of two models."""
    usages: dict[str | None, list[CapUsage]] = defaultdict(list)
    for (endpoint, model), aggregator in groups.items():
        usages[endpoint] += [
            CapUsage(sent_cap, model, prompt_version, timeline)
            for (sent_cap, prompt_version), timeline in aggregator.timelines.items()
            if sent_cap not in (UNKNOWN_CAP, NO_CAP) and (endpoint, model) != POOLED_KEY
        ]
    cap_reductions = {endpoint: find_cap_reductions(usages[endpoint]) for endpoint in usages}
    cap_reductions[None] = list(_filter_reductions_by_function(cap_reductions.get(None, []), groups))
    return cap_reductions


def _filter_reductions_by_function(
    reductions: list[CapReduction], groups: dict[GroupKey, GroupAggregator]
) -> Iterator[CapReduction]:
    """Yield the reductions without an endpoint, except those whose caps were sent by different functions.

    Normal generations have no call stack. If the truncations at either cap have none,
    the reduction is marked as suspected.
    """
    for reduction in reductions:
        old_functions, new_functions = (
            {
                key.location.get_function_names()
                for (endpoint, _), aggregator in groups.items()
                for key in aggregator.truncations
                if endpoint is None and key.sent_cap == cap and key.location.call_site
            }
            for cap in (reduction.old_cap, reduction.new_cap)
        )
        if not (old_functions and new_functions):
            yield msgspec.structs.replace(reduction, suspected=True)
        elif old_functions & new_functions:
            yield reduction


def _build_comparisons(
    split: Split, table: _AggregatorTable, reductions: dict[str | None, list[CapReduction]]
) -> list[Comparison]:
    aggregators_by_side = {
        key: aggregator for key, aggregator in table.sides.items() if aggregator.count_generations()
    }
    nonempty_names = {name for _, name in aggregators_by_side}
    side_names = split.values or [name for name in table.side_names if name in nonempty_names]
    found_text = f"Found: {join_words([sanitize_text(name) for name in table.side_names]) or 'none'}."
    if len(side_names) != 2:
        raise InputError(
            f"--compare {split.field} requires two values: specify {split.field}=A,B. {found_text}"
        )
    for name in side_names:
        if name not in nonempty_names:
            raise InputError(
                f"--compare: no generations with {split.field} {sanitize_text(name)}. {found_text}"
            )

    def compare_endpoints() -> Iterator[Comparison]:
        for endpoint in dict.fromkeys(endpoint for endpoint, _ in aggregators_by_side):
            if all((endpoint, name) in aggregators_by_side for name in side_names):
                first_sample, second_sample = (
                    SideSample(name, aggregators_by_side[endpoint, name]) for name in side_names
                )
                yield compare_sides(endpoint, split.field, first_sample, second_sample, reductions[endpoint])

    comparisons = list(compare_endpoints())
    if not comparisons:
        raise InputError(f"--compare: no endpoint has generations for both compared values of {split.field}")
    return comparisons
