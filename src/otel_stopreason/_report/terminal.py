"""Renders a diagnosis with rich. Input values are `Text` objects, which rich never parses as markup."""

from collections.abc import Iterator, Sequence
from typing import Literal

from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from otel_stopreason._analysis.comparison import Comparison
from otel_stopreason._analysis.diagnosis import Diagnosis
from otel_stopreason._analysis.findings import Finding
from otel_stopreason._analysis.group import Group
from otel_stopreason._analysis.phrasing import format_percent
from otel_stopreason._report import formatting
from otel_stopreason._report.summary import HEADERS, SummaryRow, build_summary, rank_findings

MAX_WIDTH = 120
MAX_SHOWN_REASONS = 12

_COLOR_BY_STYLE = {"error": "red", "warning": "yellow", "info": "blue", "none": "green", "": ""}
"""The colors by severity, and by the result of `get_outcome_style`."""

Alignment = Literal["left", "right"]


def render_diagnosis(
    diagnosis: Diagnosis, console: Console, *, verbose: bool = False, details: bool = True
) -> None:
    """Print the table of findings, then the comparisons and the groups unless `details` is false.

    With `verbose`, the groups without findings are printed too.
    """
    options = console.options.update_width(min(console.width, MAX_WIDTH))
    for renderable in _render_report(diagnosis, options, verbose, details):
        console.print(renderable, width=options.max_width)


def _render_report(
    diagnosis: Diagnosis, options: ConsoleOptions, verbose: bool, details: bool
) -> Iterator[RenderableType]:
    summary = build_summary(diagnosis, verbose=verbose)
    yield Text(formatting.format_headline(diagnosis), "bold")
    yield Text(formatting.format_origin(diagnosis), "dim")
    yield Text()
    if summary.rows:
        yield _build_summary_table(summary.rows)
        if summary.notes:
            yield Text()
    yield from map(Text, summary.notes)
    yield from (Text(note, "yellow") for note in formatting.format_input_notes(diagnosis))
    if details:
        for comparison in summary.comparisons:
            yield from _render_comparison(comparison, options)
        for group in summary.detailed_groups:
            yield from _render_group(group, options)


def _build_table(alignments: Sequence[Alignment], headers: Sequence[str] = ()) -> Table:
    table = Table(box=None, show_header=bool(headers), header_style="dim", pad_edge=False)
    for index, alignment in enumerate(alignments):
        table.add_column(Text(headers[index] if headers else ""), justify=alignment, overflow="fold")
    return table


def _build_summary_table(rows: list[SummaryRow]) -> Table:
    table = _build_table(("left", "left", "right", "right", "left"), HEADERS)
    for row in rows:
        name, cause, *other_cells = row.format_cells()
        cause_text = Text(cause, _COLOR_BY_STYLE[row.finding.severity.value])
        table.add_row(Text(name, "bold"), cause_text, *map(Text, other_cells))
    return table


def _render_heading(name: str, options: ConsoleOptions) -> Iterator[RenderableType]:
    yield Text()
    title = Text(name, "bold cyan")
    yield Rule(title, align="left", style="dim") if title.cell_len < options.max_width - 4 else title


def _render_section(title: str, *parts: RenderableType, color: str = "") -> Iterator[RenderableType]:
    yield Text()
    yield Text(title, f"bold {color}")
    for renderable in parts:
        yield Padding(renderable, (0, 0, 0, 2), expand=False)


def _render_group(group: Group, options: ConsoleOptions) -> Iterator[RenderableType]:
    yield from _render_heading(formatting.format_group_name(group), options)
    yield Text(formatting.format_group_totals(group), "bold")
    for finding in rank_findings(group):
        yield from _render_finding(finding)
    if group.recommendation:
        yield from _render_section("Cap advice", Text(group.recommendation.summary))
    yield from _render_section("Stop reasons", _build_stop_table(group))
    histogram = [_build_histogram(group, options)] if group.histogram else []
    yield from _render_section("Output tokens", *histogram, Text(formatting.format_limits(group)))
    if group.cap_counts:
        yield from _render_section("Cap", _build_cap_table(group))


def _render_finding(finding: Finding) -> Iterator[RenderableType]:
    labelled_texts = [*formatting.format_finding_details(finding), ("Next", finding.next_step)]
    lines = [Text.assemble((f"{heading}: ", "bold"), text) for heading, text in labelled_texts]
    yield from _render_section(
        finding.title, Text(finding.summary), *lines, color=_COLOR_BY_STYLE[finding.severity.value]
    )


def _build_stop_table(group: Group) -> Table:
    table = _build_table(("left", "left", "right", "right"))
    for stop_count in group.stop_counts[:MAX_SHOWN_REASONS]:
        color = _COLOR_BY_STYLE[formatting.get_outcome_style(stop_count.outcome)]
        table.add_row(*map(Text, formatting.format_stop_cells(stop_count, group)), style=color)
    if other_count := sum(stop_count.count for stop_count in group.stop_counts[MAX_SHOWN_REASONS:]):
        ratio = format_percent(other_count / group.generation_count)
        table.add_row(*map(Text, ("others", "", f"{other_count:,}", ratio)))
    return table


def _build_histogram(group: Group, options: ConsoleOptions) -> Table:
    completed_mark, truncated_mark = "=#" if options.ascii_only else "▒█"
    max_bar_width = max(8, min(40, options.max_width - 46))
    marks_per_response = max_bar_width / max(histogram_bin.count for histogram_bin in group.histogram)

    def build_bar(mark: str, count: int) -> str:
        return mark * (count and max(1, round(count * marks_per_response)))

    table = _build_table(("right", "right", "left"))
    for histogram_bin in formatting.merge_empty_bins(group.histogram):
        truncated_count = histogram_bin.truncated_count or 0
        bar = Text.assemble(
            (build_bar(completed_mark, histogram_bin.count - truncated_count), "blue"),
            (build_bar(truncated_mark, truncated_count), "red"),
            (f" {truncated_count:,} truncated" if truncated_count else "", "red"),
            (" < wall" if histogram_bin.is_limit else "", "bold red"),
        )
        length_range = Text(
            formatting.format_bin_range(histogram_bin), "bold" if histogram_bin.is_limit else ""
        )
        table.add_row(length_range, Text(f"{histogram_bin.count:,}"), bar)
    return table


def _build_cap_table(group: Group) -> Table:
    table = _build_table(("right", "right", "right", "right"), formatting.CAP_HEADERS)
    for cap_count in group.cap_counts:
        color = "red" if formatting.is_cap_mismatch(cap_count) else None
        table.add_row(*map(Text, formatting.format_cap_cells(cap_count)), style=color)
    return table


def _render_comparison(comparison: Comparison, options: ConsoleOptions) -> Iterator[RenderableType]:
    yield from _render_heading(formatting.format_comparison_name(comparison), options)
    yield from map(Text, comparison.conclusions)
    yield Text()
    headers = ("", comparison.first.name, comparison.second.name, "change in points")
    table = _build_table(("left", "right", "right", "right"), headers)
    for cells in formatting.format_comparison_rows(comparison):
        table.add_row(*map(Text, cells))
    yield table
    yield Text(formatting.COMPARISON_NOTE, "dim")
