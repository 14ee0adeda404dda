"""Ranks findings by impact. The terminal and the HTML report both use this order."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from otel_stopreason._analysis.comparison import Comparison
from otel_stopreason._analysis.diagnosis import Diagnosis
from otel_stopreason._analysis.finding_type import FindingType
from otel_stopreason._analysis.findings import CallSite, Finding, Severity
from otel_stopreason._analysis.group import Group
from otel_stopreason._analysis.phrasing import format_percent, join_first_words
from otel_stopreason._report.formatting import format_group_name

MAX_ROWS = 20
MAX_DETAILED_GROUPS = 20
MAX_LISTED_GROUPS = 5
HEADERS = ("endpoint", "cause", "affected", "wasted tokens", "next step")

_SEVERITY_RANKS = {severity: rank for rank, severity in enumerate(Severity)}
_FRAME_DIRECTORY_PATTERN = re.compile(r"^.*[/\\]")


class SummaryRow(NamedTuple):
    """One row of the table: a finding, or the part of it that one call site caused."""

    group: Group
    finding: Finding
    name: str
    affected_count: int
    wasted_tokens: int | None

    def format_cells(self) -> tuple[str, str, str, str, str]:
        """Return the text of each column in `HEADERS`."""
        finding, recommendation = self.finding, self.group.recommendation
        # Without an endpoint, normal generations have no call site, so a call site has no ratio.
        has_ratio = self.affected_count and (self.group.endpoint or not finding.call_sites)
        ratio_text = (
            f" ({format_percent(self.affected_count / self.group.generation_count)})" if has_ratio else ""
        )
        action = finding.action
        if recommendation and finding.advises_higher_cap():
            action += f" to {'~' * recommendation.extrapolated}{recommendation.cap}"
        wasted_tokens_text = (
            "-"
            if self.wasted_tokens is None
            else f"{'~' * finding.wasted_tokens_estimated}{self.wasted_tokens:,}"
        )
        return self.name, finding.label, f"{self.affected_count:,}{ratio_text}", wasted_tokens_text, action


class Summary(NamedTuple):
    """The sections of a report, in display order."""

    rows: list[SummaryRow]
    notes: list[str]
    """The lines below the table, about omitted rows and about the groups without findings."""
    comparisons: list[Comparison]
    detailed_groups: list[Group]


def build_summary(diagnosis: Diagnosis, *, verbose: bool) -> Summary:
    """Rank the findings by severity, affected generations and wasted tokens. `verbose` keeps all rows."""
    model_counts = Counter(group.endpoint for group in diagnosis.groups if _has_problems(group))
    rows = [row for group in diagnosis.groups for row in _build_rows(group, model_counts[group.endpoint] > 1)]
    rows.sort(
        key=lambda row: (
            _SEVERITY_RANKS[row.finding.severity],
            -row.affected_count,
            -(row.wasted_tokens or 0),
        )
    )
    ranked_groups = list({id(row.group): row.group for row in rows}.values())
    other_groups = [group for group in diagnosis.groups if not _has_problems(group)]
    comparisons = sorted(
        diagnosis.comparisons,
        key=lambda item: (item.first.cap == item.second.cap, -abs(item.ratios[0].difference.value)),
    )
    if verbose:
        return Summary(rows, [] if rows else ["No findings."], comparisons, [*ranked_groups, *other_groups])
    # An endpoint that is in the table must not also be listed as having no finding.
    listed_groups = [group for group in other_groups if not (group.endpoint and model_counts[group.endpoint])]
    notes = list(_describe_other_groups(listed_groups, has_findings=bool(rows)))
    if len(rows) > MAX_ROWS:
        notes.insert(0, f"Showing {MAX_ROWS} of {len(rows):,} findings.")
    if other_groups or len(rows) > MAX_ROWS:
        notes.append("`otel-stopreason diagnose --verbose` shows every group in full.")
    return Summary(rows[:MAX_ROWS], notes, comparisons, ranked_groups[:MAX_DETAILED_GROUPS])


def rank_findings(group: Group) -> list[Finding]:
    """Return the findings of `group` in the order of the table."""
    return sorted(group.findings, key=lambda item: (_SEVERITY_RANKS[item.severity], -item.count))


def _has_problems(group: Group) -> bool:
    return any(finding.severity is not Severity.NONE for finding in group.findings)


def _build_rows(group: Group, include_model: bool) -> Iterator[SummaryRow]:
    name = group.endpoint if group.endpoint and not include_model else format_group_name(group)
    for finding in group.findings:
        if finding.severity is Severity.NONE:
            continue
        call_sites = [] if group.endpoint else finding.call_sites
        for call_site in call_sites:
            frame_name = _format_distinguishing_frame(call_site, group) or name
            yield SummaryRow(group, finding, frame_name, call_site.count, call_site.wasted_tokens)
        remaining_count = finding.count - sum(call_site.count for call_site in call_sites)
        if remaining_count or not call_sites:
            site_tokens = sum(call_site.wasted_tokens or 0 for call_site in call_sites)
            remaining_tokens = finding.wasted_tokens and finding.wasted_tokens - site_tokens
            yield SummaryRow(group, finding, name, remaining_count, remaining_tokens)


def _format_distinguishing_frame(call_site: CallSite, group: Group) -> str | None:
    """Return the innermost frame that distinguishes `call_site` from the others in `group`."""
    call_stacks = {other_site.call_stack for finding in group.findings for other_site in finding.call_sites}
    call_stacks.discard(call_site.call_stack)
    frame = call_site.call_site
    for depth, frame in enumerate(call_site.call_stack):
        call_stacks = {call_stack for call_stack in call_stacks if call_stack[depth : depth + 1] == (frame,)}
        if not call_stacks:
            break
    return frame and _FRAME_DIRECTORY_PATTERN.sub("", frame)


def _describe_other_groups(groups: list[Group], has_findings: bool) -> Iterator[str]:
    if not has_findings and len(groups) <= MAX_LISTED_GROUPS:
        yield "No findings."
        yield from (
            f"{format_group_name(group)}: {finding.summary}" for group in groups for finding in group.findings
        )
        return
    group_names: dict[bool, list[str]] = {False: [], True: []}
    for group in groups:
        has_insufficient_data = any(
            finding.type is FindingType.INSUFFICIENT_DATA for finding in group.findings
        )
        group_names[has_insufficient_data].append(format_group_name(group))
    for has_insufficient_data, prefix in ((False, "No finding"), (True, "No finding, but too little data")):
        if group_names[has_insufficient_data]:
            yield f"{prefix}: {join_first_words(group_names[has_insufficient_data], MAX_LISTED_GROUPS)}."
