"""Builds the findings of one group, each with its severity, cost, call sites and examples."""

from collections.abc import Iterator
from datetime import datetime
from enum import Enum

import msgspec

from otel_stopreason._analysis.aggregation import MEASURED_OUTCOMES, GroupAggregator
from otel_stopreason._analysis.cap_history import CapReduction
from otel_stopreason._analysis.cause_attribution import Attribution
from otel_stopreason._analysis.evidence import Evidence
from otel_stopreason._analysis.finding_text import (
    DESCRIBERS,
    RAISE_CAP_ACTION,
    RUN_HINT,
    Description,
    select_cap_reduction,
)
from otel_stopreason._analysis.finding_type import DEFECT_TYPES, TITLES, FindingType
from otel_stopreason._analysis.occurrences import Example, Occurrences, merge_occurrences
from otel_stopreason._analysis.phrasing import format_count, format_count_clause, format_percent
from otel_stopreason._analysis.statistics import estimate_proportion
from otel_stopreason._analysis.truncation_key import NO_LOCATION, Location
from otel_stopreason._errors import sanitize_text
from otel_stopreason._generation import TRUNCATED_OUTCOMES, Outcome

MIN_SAMPLE_SIZE = 30
"""The minimum generation count at which zero truncations exclude a true ratio above 10%."""
MAX_UNKNOWN_REASON_RATIO = 0.01
"""The maximum ratio of unknown reasons for `NO_TRUNCATION`, since each may be a truncation."""
MAX_CALL_SITES = 10
MAX_FRAME_LENGTH = 250
MAX_LIST_LENGTH = 20
"""The largest number of frames or libraries that is shown for a call site."""

_TYPES_REPORTED_AT_ZERO_COUNT = frozenset({FindingType.CAP_LOWERED, FindingType.CAP_MISMATCH})
"""The finding types that are reported even with zero affected generations."""
_TYPES_WITH_USABLE_OUTPUT = frozenset(
    {FindingType.CAP_IGNORED, FindingType.BROKEN_STREAM, FindingType.OTHER_STOP}
)
"""The finding types whose output tokens do not count as wasted."""


class Severity(str, Enum):
    """The severity level of a finding. The members are in descending order."""

    ERROR = "error"
    """A defect that affected generations, or a ratio above the group's threshold."""
    WARNING = "warning"
    INFO = "info"
    """A truncation that was recovered or intended."""
    NONE = "none"
    """A statement about the group that reports no problem."""


class CallSite(msgspec.Struct, frozen=True):
    """The application code that made some of a finding's calls."""

    call_site: str | None
    libraries: tuple[str, ...]
    count: int
    call_stack: tuple[str, ...]
    wasted_tokens: int | None


class Finding(msgspec.Struct, frozen=True):
    """One conclusion about a group. `diagnose --json` serializes a finding as a verdict."""

    type: FindingType = msgspec.field(name="kind")
    title: str
    count: int
    """The number of affected generations."""
    tokens: int | None
    """The majority length of the affected generations, if any. Context lengths include the input."""
    summary: str
    next_step: str
    call_sites: list[CallSite] = msgspec.field(name="sites", default_factory=list)
    severity: Severity = Severity.NONE
    label: str = ""
    """The short form of `summary` in the table of findings."""
    action: str = ""
    """The short form of `next_step`."""
    estimated_tokens: int | None = None
    """The median estimated length, if most of the affected responses have no usage."""
    wasted_tokens: int | None = None
    """The output tokens of the affected truncated or empty generations. None if unknown."""
    wasted_tokens_estimated: bool = False
    first_time: datetime | None = None
    last_time: datetime | None = None
    examples: list[Example] = []
    cap_reduction: CapReduction | None = None

    def advises_higher_cap(self) -> bool:
        """Return whether the intended cap truncates more than the threshold, and is still being sent."""
        return self.type is FindingType.LONG_OUTPUT and self.action == RAISE_CAP_ACTION


def build_findings(aggregator: GroupAggregator, attribution: Attribution, threshold: float) -> list[Finding]:
    """Return a finding for each type that applies: defects first, then by the number of generations.

    `threshold` is the ratio of generations above which a finding that is not a defect is an error.
    """
    findings = []
    for finding_type, describe_finding in DESCRIBERS.items():
        evidence = Evidence(finding_type, aggregator, attribution)
        is_reportable = evidence.count or finding_type in _TYPES_REPORTED_AT_ZERO_COUNT
        if is_reportable and (description := describe_finding(evidence)):
            findings.append(_build_finding(evidence, description, threshold))
    findings.sort(key=lambda finding: (finding.type not in DEFECT_TYPES or not finding.count, -finding.count))
    return [*findings, *_build_group_statements(aggregator, attribution, findings)]


def _build_finding(evidence: Evidence, description: Description, threshold: float) -> Finding:
    finding_type = evidence.finding_type
    occurrences = merge_occurrences(evidence.by_location.values())
    wasted_tokens = _get_wasted_tokens(finding_type, occurrences)
    is_exact = occurrences.exact_count == occurrences.count and not evidence.aggregator.is_from_metrics
    locations = sorted(evidence.by_location.items(), key=lambda item: -item[1].count)
    call_sites = [_build_call_site(finding_type, *item) for item in locations if item[0] != NO_LOCATION]
    severity = _determine_severity(evidence, threshold)
    is_tolerated = finding_type is FindingType.LONG_OUTPUT and severity is Severity.WARNING
    return Finding(
        type=finding_type,
        title=description.title or TITLES[finding_type],
        count=evidence.count,
        tokens=evidence.get_majority_length(),
        summary=description.summary,
        next_step=description.next_step,
        call_sites=call_sites[:MAX_CALL_SITES],
        severity=severity,
        label=description.label,
        action="none: within the threshold" if is_tolerated else description.action,
        estimated_tokens=evidence.get_median_estimate(),
        wasted_tokens=wasted_tokens,
        wasted_tokens_estimated=wasted_tokens is not None and not is_exact,
        first_time=occurrences.first_time,
        last_time=occurrences.last_time,
        examples=[example.sanitize_ids() for example in occurrences.examples],
        cap_reduction=select_cap_reduction(evidence) if finding_type is FindingType.CAP_LOWERED else None,
    )


def _determine_severity(evidence: Evidence, threshold: float) -> Severity:
    finding_type = evidence.finding_type
    if finding_type is FindingType.RECOVERED or (evidence.is_probe() and threshold > 0):
        return Severity.INFO
    if finding_type is FindingType.CAP_IGNORED:
        is_error = bool(evidence.truncations)
    elif finding_type in DEFECT_TYPES:
        is_error = evidence.count > 0
    else:
        probe_count = evidence.count_probes() if threshold > 0 else 0
        is_error = (evidence.count - probe_count) / evidence.aggregator.count_generations() > threshold
    return Severity.ERROR if is_error else Severity.WARNING


def _get_wasted_tokens(finding_type: FindingType, occurrences: Occurrences) -> int | None:
    is_known = occurrences.output_tokens or occurrences.exact_count
    return occurrences.output_tokens if is_known and finding_type not in _TYPES_WITH_USABLE_OUTPUT else None


def _build_call_site(finding_type: FindingType, location: Location, occurrences: Occurrences) -> CallSite:
    def sanitize_names(names: tuple[str, ...] | None) -> tuple[str, ...]:
        return tuple(sanitize_text(name[-MAX_FRAME_LENGTH:]) for name in (names or ())[:MAX_LIST_LENGTH])

    return CallSite(
        location.call_site and sanitize_text(location.call_site[-MAX_FRAME_LENGTH:]),
        sanitize_names(location.libraries),
        occurrences.count,
        sanitize_names(location.call_stack),
        _get_wasted_tokens(finding_type, occurrences),
    )


def _build_group_statements(
    aggregator: GroupAggregator, attribution: Attribution, findings: list[Finding]
) -> Iterator[Finding]:
    """Yield the findings that describe the coverage and the limitations of the group's data."""
    outcome_counts = aggregator.count_outcomes()
    reported_count = aggregator.count_with_outcomes(TRUNCATED_OUTCOMES)
    if reported_count and not aggregator.truncations:
        finding_type = FindingType.UNEXPLAINED_TRUNCATION
        summary = (
            f"{format_count_clause(reported_count)} truncated, and this source does not record the limit."
        )
        yield Finding(
            finding_type,
            TITLES[finding_type],
            reported_count,
            None,
            summary,
            RUN_HINT,
            severity=Severity.ERROR,
            label="unknown limit",
            action="record the sent cap",
        )
    finished_count = outcome_counts.total() - outcome_counts[Outcome.ABANDONED]
    has_defect = any(finding.type in DEFECT_TYPES and finding.count for finding in findings)
    if finished_count < MIN_SAMPLE_SIZE:
        purpose_text = (
            "to estimate a ratio" if attribution.truncated_count or has_defect else "to rule out a limit"
        )
        yield _build_statement(
            FindingType.INSUFFICIENT_DATA,
            f"{format_count(finished_count, 'finished generation')} {'is' if finished_count == 1 else 'are'} "
            f"too few {purpose_text}.",
            f"Collect at least {MIN_SAMPLE_SIZE}. A few hundred will show a limit that truncates 5% of them.",
        )
    elif (
        not (attribution.truncated_count or has_defect)
        and outcome_counts[Outcome.UNEXPECTED] <= finished_count * MAX_UNKNOWN_REASON_RATIO
    ):
        measured_count = aggregator.count_with_outcomes(MEASURED_OUTCOMES)
        yield _build_statement(
            FindingType.NO_TRUNCATION,
            _describe_no_truncation(attribution, finished_count, measured_count),
            "To change the length, change the prompt or the model. --compare measures the difference.",
        )


def _build_statement(finding_type: FindingType, summary: str, next_step: str) -> Finding:
    return Finding(finding_type, TITLES[finding_type], 0, None, summary, next_step)


def _describe_no_truncation(attribution: Attribution, finished_count: int, measured_count: int) -> str:
    summary = (
        f"No limit truncated any of {format_count(finished_count)}, so the true ratio is under "
        f"{format_percent(estimate_proportion(0, finished_count).high)}."
    )
    min_length_count = max(MIN_SAMPLE_SIZE, finished_count / 10)
    if measured_count < min_length_count:
        return f"{summary} Too few ended normally to rule out a limit reported as a normal stop."
    if attribution.lengths.size < min_length_count:
        return f"{summary} Exact lengths are missing, so a limit reported as a normal stop is not ruled out."
    if attribution.unconfirmed_spikes:
        spike = max(attribution.unconfirmed_spikes, key=lambda spike: spike.count)
        return (
            f"{summary} However, {spike.count:,} stopped at {spike.tokens} tokens, with no cutoff above. "
            "That is probably a constant response, but may be a limit on part of the traffic or period."
        )
    return f"{summary} The lengths show no wall, so the model chose them."
