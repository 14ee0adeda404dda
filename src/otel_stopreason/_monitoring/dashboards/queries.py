"""PromQL over the series that a dashboard's variables select."""

from collections.abc import Iterable
from typing import NamedTuple

from otel_stopreason._metrics import GENERATIONS, OUTPUT_TOKENS, SENT_CAP_TOKENS, SENT_CAPS, Metric
from otel_stopreason._monitoring.promql import build_increase_sum, build_selector, format_label_list

RANGE, STEP = "$__range", "$__interval"
"""Grafana's variables for the selected time range, and for the step of a graph."""

RECENT_WINDOW = "10m"
"""The window of the current-state panels, equal to the shortest recorded window."""

RAW_WINDOW = "5m"
"""The window of graphs of raw series, spanning several samples at any typical scrape or export interval."""


def build_variable_matchers(labels: Iterable[str], suffix: str = "") -> str:
    """Return matchers that compare each of `labels` with the variable named `<label><suffix>`."""
    return ", ".join(f'{label}=~"${label}{suffix}"' for label in labels)


def pin_to_range_end(query: str) -> str:
    """Return `query` with each `RANGE` window fixed, so that its result is the same at every step."""
    return query.replace(f"[{RANGE}]", f"[{RANGE}] @ end()")


def convert_value_to_label(query: str, label: str, by: Iterable[str]) -> str:
    """Return `query` with its rounded value in `label`. Unlike a value, a label can be empty in a row."""
    return f'count_values by {format_label_list(by)} ("{label}", round({query}))'


def fill_missing_rows(query: str, rows: str, by: Iterable[str]) -> str:
    """For each result of `rows`, return the result of `query` with the same `by` labels, or zero."""
    matching_clause = f"on {format_label_list(by)}"
    return f"({query}) and {matching_clause} {rows} or {matching_clause} 0 * {rows}"


class Scope(NamedTuple):
    """Each method returns PromQL that `matchers` restricts. `by` lists the labels of the result."""

    matchers: str

    def select_series(self, series: str, *matchers: str) -> str:
        """Return a selector of `series`."""
        return build_selector(series, self.matchers, *matchers)

    def sum_counts(self, metric: Metric, window: str, by: Iterable[str] = (), matcher: str = "") -> str:
        """Return the exact increase of `metric` in `window`, from the recorded per-minute counts."""
        return build_increase_sum(metric, window, by, self.matchers, matcher)

    def sum_counts_or_zero(
        self, metric: Metric, window: str, by: Iterable[str] = (), matcher: str = ""
    ) -> str:
        """Return `sum_counts`, with zero where only generations were recorded."""
        zero_query = f"0 * {self.sum_counts(GENERATIONS, window, by)}"
        return f"({self.sum_counts(metric, window, by, matcher)} or {zero_query})"

    def sum_raw_increase(self, series: str, window: str, by: Iterable[str] = ()) -> str:
        """Return the increase of a raw series. The token histograms have no recorded series."""
        return f"sum by {format_label_list(by)} (increase({self.select_series(series)}[{window}]))"

    def sum_buckets(self, metric: Metric) -> str:
        """Return the observations per minute in each cumulative bucket of the histogram `metric`."""
        bucket_selector = self.select_series(f"{metric.series}_bucket")
        return f"60 * sum by (le) (rate({bucket_selector}[$__rate_interval]))"

    def compute_ratio(self, matcher: str, window: str, by: Iterable[str] = ()) -> str:
        """Return the ratio of generations that `matcher` selects. It is absent without generations."""
        matching_count = self.sum_counts_or_zero(GENERATIONS, window, by, matcher)
        return f"{matching_count} / ({self.sum_counts(GENERATIONS, window, by)} > 0)"

    def compute_mean_cap(self, window: str, by: Iterable[str]) -> str:
        """Return the mean of the sent caps."""
        cap_sum, cap_count = (self.sum_counts(metric, window, by) for metric in (SENT_CAP_TOKENS, SENT_CAPS))
        return f"{cap_sum} / ({cap_count} > 0)"

    def compute_mean_tokens(self, window: str, by: Iterable[str] = ()) -> str:
        """Return the mean number of output tokens of the generations that report usage."""
        token_sum, generation_count = (
            self.sum_raw_increase(OUTPUT_TOKENS.series + suffix, window, by) for suffix in ("_sum", "_count")
        )
        return f"{token_sum} / ({generation_count} > 0)"
