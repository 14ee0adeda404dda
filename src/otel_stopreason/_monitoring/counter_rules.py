"""Recording rules that turn each process's counters into exact per-minute counts for its service.

`increase()` misses the first sample of a series, and a first truncation is always a new series. It also
extrapolates. These rules subtract raw samples instead, so that a sum over any window is a count.
"""

from textwrap import indent

from otel_stopreason._metrics import (
    CAP_MISMATCHES,
    CAP_UTILIZATION,
    ERRORS,
    GENERATIONS,
    RECOVERIES,
    SENT_CAP_TOKENS,
    SENT_CAPS,
    START_TIME,
    TRUNCATIONS,
    WASTED_TOKENS,
    Metric,
)
from otel_stopreason._monitoring.promql import (
    Rule,
    build_recording_rule,
    build_selector,
    format_label_list,
    get_increase_series,
)
from otel_stopreason._monitoring.recorded_series import PROCESS_COUNT
from otel_stopreason._monitoring.settings import Settings

NEAR_CAP_BOUNDS = (0.8, 0.99)
"""Bucket bounds of `CAP_UTILIZATION`. A response truncated at the cap exceeds the second bound."""

# The counted minute ends 30 seconds ago, so that scrapes and exports in progress have been stored.
_END_OFFSET, _START_OFFSET = "offset 30s", "offset 90s"
_LOOKBACK_MINUTES = 10
_RESTART_CORRECTED_METRICS = (GENERATIONS, TRUNCATIONS, RECOVERIES, CAP_MISMATCHES, ERRORS)
_UNCORRECTED_METRICS = (WASTED_TOKENS, SENT_CAPS, SENT_CAP_TOKENS)
"""Metrics without restart correction, which triples the CPU cost. No alert needs their exact totals."""


def build_counter_rules(settings: Settings) -> list[Rule]:
    """Return the only rules that read raw series."""
    rules = [
        build_recording_rule(
            get_increase_series(metric), _sum_by_service(_build_increase(metric), metric.labels, settings)
        )
        for metric in (*_RESTART_CORRECTED_METRICS, *_UNCORRECTED_METRICS)
    ]
    rules += [
        build_recording_rule(
            get_increase_series(metric),
            _sum_by_service(_build_restart_correction(metric), metric.labels, settings),
            correction="restart",
        )
        for metric in _RESTART_CORRECTED_METRICS
    ]
    bounds_regex = "|".join(map(str, NEAR_CAP_BOUNDS))
    bucket_selector = build_selector(f"{CAP_UTILIZATION.series}_bucket", f'le=~"{bounds_regex}"')
    # Near-cap generations are frequent, so an estimate that reads each bucket series once is sufficient.
    bucket_increase = _sum_by_service(
        f"60 * rate({bucket_selector}[3m] {_END_OFFSET})", (*CAP_UTILIZATION.labels, "le"), settings
    )
    return [
        *rules,
        build_recording_rule(get_increase_series(CAP_UTILIZATION, "_bucket"), bucket_increase),
        build_recording_rule(PROCESS_COUNT, _sum_by_service(f"{START_TIME.series} > bool 0", (), settings)),
    ]


def _build_increase(metric: Metric) -> str:
    """Return the increase of each series of `metric` in one minute, up to a restart within that minute."""
    counter_series, start_time = metric.series, START_TIME.series
    maximum_query = f"max_over_time({counter_series}[1m] {_END_OFFSET})"
    return f"""\
{maximum_query} - {_build_previous_sample(counter_series)} >= 0
# A new or reset series counts in full, if its process was seen before or has just started.
or {maximum_query}
and {_build_process_matching(metric)} (
  {_build_previous_sample(start_time)}
  or last_over_time({start_time}[1m] {_END_OFFSET}) > time() - {_LOOKBACK_MINUTES * 60}
)"""


def _build_restart_correction(metric: Metric) -> str:
    """Return the count that `_build_increase` misses when a process restarts with the same labels."""
    counter_series, start_time = metric.series, START_TIME.series
    same_process = _build_process_matching(metric)
    recent_start_times = f"{start_time}[{_LOOKBACK_MINUTES + 1}m] {_END_OFFSET}"
    return f"""\
# The counter was reset within the minute: add its new value.
last_over_time({counter_series}[1m] {_END_OFFSET}) < max_over_time({counter_series}[1m] {_END_OFFSET})
# The new process has already reached the old one's value: add back what was subtracted.
or {_build_previous_sample(counter_series)}
<= {counter_series} {_END_OFFSET}
and timestamp({counter_series} {_END_OFFSET})
  > {same_process} group_left () (
  max_over_time({recent_start_times}) > min_over_time({recent_start_times})
  # A failed scrape is not a restart.
  unless ({start_time} {_END_OFFSET} == {_build_previous_sample(start_time)} \
unless {start_time} {_START_OFFSET})
)
unless timestamp({counter_series} {_START_OFFSET})
  > {same_process} group_left () {start_time} {_END_OFFSET}"""


def _build_previous_sample(selector: str) -> str:
    return f"last_over_time({selector}[{_LOOKBACK_MINUTES}m] {_START_OFFSET})"


def _build_process_matching(metric: Metric) -> str:
    """Return a clause that matches a series of `metric` with the start time of its process."""
    return f"ignoring {format_label_list([*metric.labels, 'endpoint', 'exported_endpoint'])}"


def _sum_by_service(expression: str, labels: tuple[str, ...], settings: Settings) -> str:
    """Sum `expression` over processes, keeping `labels`.

    A scrape renames a label to `exported_<name>` if the target has one with the same name: `job` behind a
    Collector, `endpoint` under a ServiceMonitor. The original names are restored.
    """
    kept_labels = [*settings.service_labels, *labels]
    label_aliases = {label: f"exported_{label}" for label in ("job", "endpoint") if label in kept_labels}
    grouping_labels = format_label_list([*kept_labels, *label_aliases.values()])
    replacements = "".join(
        f'\n  , "{label}", "$1", "{source_label}", "(.+)")' for label, source_label in label_aliases.items()
    )
    return (
        f"sum without {format_label_list(label_aliases.values())} ({'label_replace(' * len(label_aliases)}\n"
        f"  sum by {grouping_labels} (\n{indent(expression, '    ')}\n  ){replacements}\n)"
    )
