"""Formats the text that the terminal and the HTML report have in common."""

from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from otel_stopreason._analysis.aggregation import MEASURED_OUTCOMES
from otel_stopreason._analysis.comparison import Comparison, RatioChange, Side
from otel_stopreason._analysis.diagnosis import MAX_GROUPS, Diagnosis
from otel_stopreason._analysis.findings import CallSite, Finding
from otel_stopreason._analysis.group import CapCount, Group, StopCount
from otel_stopreason._analysis.histogram import Bin
from otel_stopreason._analysis.phrasing import (
    format_count,
    format_count_clause,
    format_percent,
    join_first_words,
    join_words,
)
from otel_stopreason._generation import NORMAL_OUTCOMES, TRUNCATED_OUTCOMES, Outcome
from otel_stopreason._sources.timestamps import Period, format_timestamp

MAX_SHOWN_PROBLEMS = 10
MAX_SHOWN_LIMITS = 5
CAP_HEADERS = ("sent", "configured", "requests", "truncated")
COMPARISON_NOTE = "In parentheses: 95% intervals. A truncated response counts as at least that long."


def format_headline(diagnosis: Diagnosis) -> str:
    """Return the totals, such as `1,200 generations, 49 truncated (4.1%)`."""
    ratio = format_percent(diagnosis.truncated_count / diagnosis.generation_count)
    return (
        f"{format_count(diagnosis.generation_count, 'generation')}, {diagnosis.truncated_count:,} truncated "
        f"({ratio}){_format_recovered(diagnosis.recovered_count)}"
    )


def _format_recovered(recovered_count: int) -> str:
    return f", {recovered_count:,} of them recovered" if recovered_count else ""


def format_origin(diagnosis: Diagnosis) -> str:
    """Return the names of the sources, and the period that they cover."""
    source_names = join_first_words(diagnosis.sources, 2)
    return (
        f"{source_names}, {Period(diagnosis.first_time, diagnosis.last_time)}"
        if diagnosis.first_time
        else source_names
    )


def format_input_notes(diagnosis: Diagnosis) -> list[str]:
    """Return a line for each part of the input that is missing, unreadable, pooled or not counted."""
    notes = [f"Warning: {warning}" for warning in diagnosis.warnings]
    if diagnosis.pooled_count:
        notes.append(
            f"After {MAX_GROUPS:,} groups, {format_count_clause(diagnosis.pooled_count, 'generation')} "
            "pooled as `other`."
        )
    if diagnosis.skipped_count:
        notes.append(f"{format_count_clause(diagnosis.skipped_count, 'unreadable line')} skipped:")
    notes += [f"  {problem}" for problem in diagnosis.problems[:MAX_SHOWN_PROBLEMS]]
    if len(diagnosis.problems) > MAX_SHOWN_PROBLEMS:
        notes.append("  and more")
    return notes + [
        f"Not counted: {format_count(count, 'record')} {description}."
        for description, count in diagnosis.ignored.items()
    ]


def format_group_name(group: Group) -> str:
    """Return the endpoint and the model, omitting unknown values."""
    if group.endpoint and group.model:
        return f"{group.endpoint} ({group.model})"
    return group.endpoint or group.model or "no endpoint or model"


def format_group_totals(group: Group) -> str:
    """Return the truncation ratio of `group` with its interval."""
    ratio = group.truncated_ratio
    return (
        f"{format_percent(ratio.value)} truncated: {group.truncated_count:,} of {group.generation_count:,} "
        f"(95% interval {format_percent(ratio.low)} to {format_percent(ratio.high)})"
        f"{_format_recovered(group.recovered_count)}"
    )


def format_finding_details(finding: Finding) -> Iterator[tuple[str, str]]:
    """Yield the heading and the text of each line between the summary and the next step."""
    if finding.first_time and finding.last_time:
        is_instant = format_timestamp(finding.first_time) == format_timestamp(finding.last_time)
        period = Period(finding.first_time, finding.last_time)
        yield "Seen", format_timestamp(finding.first_time) if is_instant else str(period)
    for call_site in finding.call_sites:
        yield "Called from", _format_call_site(call_site)
    for heading, ids in (
        ("Trace ids", [example.trace_id for example in finding.examples]),
        ("Response ids", [example.response_id for example in finding.examples]),
    ):
        if any(ids):
            yield heading, ", ".join(dict.fromkeys(filter(None, ids)))


def _format_call_site(call_site: CallSite) -> str:
    frames_text = " < ".join(call_site.call_stack) or call_site.call_site or "a library's own task"
    library_suffix = f", through {' > '.join(call_site.libraries)}" if call_site.libraries else ""
    return f"{frames_text}{library_suffix} ({call_site.count:,})"


def format_stop_cells(stop: StopCount, group: Group) -> tuple[str, str, str, str]:
    """Return the outcome, the stop reason, the count and the ratio."""
    reason = (stop.reason or "none given") + (" (masked)" if stop.masked else "")
    return stop.outcome.value, reason, f"{stop.count:,}", format_percent(stop.count / group.generation_count)


def get_outcome_style(outcome: Outcome) -> str:
    """Return the name of the style for `outcome`: `error`, `warning`, or an empty string if it is normal."""
    return "error" if outcome in TRUNCATED_OUTCOMES else "" if outcome in NORMAL_OUTCOMES else "warning"


def merge_empty_bins(histogram: list[Bin]) -> list[Bin]:
    """Return `histogram` with each run of empty bins merged into one."""
    merged_bins = []
    for is_empty, consecutive_bins in groupby(histogram, lambda item: not item.count):
        bins = list(consecutive_bins)
        merged_bins += [Bin(bins[0].low, bins[-1].high)] if is_empty else bins
    return merged_bins


def format_bin_range(histogram_bin: Bin) -> str:
    """Return, for example, `100-199`, `512` or `4097+`."""
    lower_bound, upper_bound = histogram_bin.low, histogram_bin.high
    if upper_bound is None:
        return f"{lower_bound}+"
    return str(lower_bound) if lower_bound == upper_bound else f"{lower_bound}-{upper_bound}"


def format_limits(group: Group) -> str:
    """Return a sentence that lists the detected limits, or states why there are none."""
    limits = [
        f"{limit.tokens} {unit} ({format_count(limit.count)})"
        for unit, detected_limits in (
            ("output tokens", group.output_limits),
            ("input plus output", group.context_limits),
        )
        for limit in detected_limits[:MAX_SHOWN_LIMITS]
    ]
    if limits:
        return f"Wall{'s' if len(limits) > 1 else ''} at {join_words(limits)}."
    if group.histogram:
        return "No wall found."
    if MEASURED_OUTCOMES.isdisjoint(map(Outcome, group.outcomes)):
        return "No lengths: no response was complete or truncated."
    return (
        "No exact lengths: the complete and truncated responses have no output token count, or only a sum "
        "over several choices. Some streams have a count only if they request usage."
    )


def format_cap_cells(cap_count: CapCount) -> tuple[str, str, str, str]:
    """Return the text of each column in `CAP_HEADERS`."""
    request_count = "unknown" if cap_count.count is None else f"{cap_count.count:,}"
    configured_text = str(cap_count.configured or "not given")
    return str(cap_count.sent), configured_text, request_count, f"{cap_count.truncated_count:,}"


def is_cap_mismatch(cap_count: CapCount) -> bool:
    """Return whether the sent cap is known to differ from the configured cap."""
    return bool(cap_count.configured) and cap_count.sent not in ("unknown", cap_count.configured)


def format_comparison_name(comparison: Comparison) -> str:
    """Return the heading of `comparison`."""
    name = f"Compared by {comparison.field.replace('_', ' ')}"
    return f"{name}: {comparison.endpoint}" if comparison.endpoint else name


def format_comparison_rows(comparison: Comparison) -> list[tuple[str, str, str, str]]:
    """Return the rows of the table: a name, the value on each side, and the change."""
    first_side, second_side = comparison.first, comparison.second
    all_truncated, *outcome_changes = comparison.ratios
    outcome_changes = [
        change for change in outcome_changes if change != replace(all_truncated, name=Outcome.TRUNCATED.value)
    ]
    has_outcome_row = any(change.name == Outcome.TRUNCATED.value for change in outcome_changes)
    all_truncated = replace(all_truncated, name="truncated in all" if has_outcome_row else "truncated")
    cap_row = ("sent cap", str(first_side.cap or "-"), str(second_side.cap or "-"), "")
    return [
        ("generations", f"{first_side.generation_count:,}", f"{second_side.generation_count:,}", ""),
        *([cap_row] if first_side.cap or second_side.cap else []),
        *map(_format_change_cells, [all_truncated, *outcome_changes]),
        (
            "median tokens",
            _format_quantile(first_side, first_side.median_tokens),
            _format_quantile(second_side, second_side.median_tokens),
            "",
        ),
        (
            "90th percentile",
            _format_quantile(first_side, first_side.p90_tokens),
            _format_quantile(second_side, second_side.p90_tokens),
            "",
        ),
    ]


def _format_change_cells(change: RatioChange) -> tuple[str, str, str, str]:
    first_cell, second_cell = (
        f"{format_percent(ratio.value)} ({100 * ratio.low:.1f}-{100 * ratio.high:.1f})"
        for ratio in (change.first, change.second)
    )
    difference = change.difference
    change_text = (
        f"{100 * difference.value:+.1f} ({100 * difference.low:+.1f} to {100 * difference.high:+.1f})"
    )
    return change.name, first_cell, second_cell, change_text


def _format_quantile(side: Side, tokens: int | None) -> str:
    if tokens is not None:
        return str(tokens)
    return f"over {side.curve[-1][0]}" if side.curve else "unknown"
