"""Recording rules that sum the per-minute counts of each endpoint over the windows that alerts use.

A signal is a kind of generation whose ratio an alert compares with a threshold, such as `truncated`.
"""

from otel_stopreason._generation import Cause
from otel_stopreason._metrics import CAP_UTILIZATION, GENERATIONS, RECOVERIES, TRUNCATIONS
from otel_stopreason._monitoring.counter_rules import NEAR_CAP_BOUNDS
from otel_stopreason._monitoring.promql import (
    IS_DECLINED,
    IS_EMPTY,
    IS_INTERRUPTED,
    IS_MALFORMED,
    Rule,
    build_increase_sum,
    build_recording_rule,
)
from otel_stopreason._monitoring.recorded_series import (
    ENDPOINT_EVENTS,
    ENDPOINT_GENERATIONS,
    VERSION_EVENTS,
    VERSION_GENERATIONS,
)
from otel_stopreason._monitoring.settings import Settings

PAGE_WINDOWS = ("10m", "45m")
TICKET_WINDOWS = ("45m", "6h", "1d")
WINDOWS = tuple(dict.fromkeys(PAGE_WINDOWS + TICKET_WINDOWS))

IS_NOT_PROBE = 'cap!~"[0-5]"'
"""Excludes caps of 5 or less: health probes and classifiers, which are truncated intentionally."""
HAS_PROMPT_VERSION = 'prompt_version!~"|other"'

_RETRY_WINDOW = "2m"


def build_window_rules(window: str, settings: Settings) -> list[Rule]:
    """Return the rules that count generations, and each signal's events, over `window`."""
    labels = settings.endpoint_labels

    def build_generation_count(*matchers: str) -> str:
        return build_increase_sum(GENERATIONS, window, labels, *matchers)

    queries_by_signal = {
        "truncated": build_unrecovered_count(window, labels, IS_NOT_PROBE),
        "interrupted": build_generation_count(IS_INTERRUPTED),
        "empty": build_generation_count(IS_EMPTY),
        "malformed": build_generation_count(IS_MALFORMED),
    }
    if window in TICKET_WINDOWS:
        lower_bucket, upper_bucket = (
            build_increase_sum(CAP_UTILIZATION, window, labels, f'le="{upper_bound}"')
            for upper_bound in NEAR_CAP_BOUNDS
        )
        queries_by_signal |= {
            "declined": build_generation_count(IS_DECLINED),
            "reasoning": build_increase_sum(
                TRUNCATIONS, window, labels, f'cause="{Cause.REASONING_BUDGET}"', IS_NOT_PROBE
            ),
            "near_cap": f"{upper_bucket}\n- {lower_bucket}",
        }
    return [
        build_recording_rule(ENDPOINT_GENERATIONS, build_generation_count(), window=window),
        *[
            build_recording_rule(ENDPOINT_EVENTS, f"{query} > 0", signal=signal, window=window)
            for signal, query in queries_by_signal.items()
        ],
        *(_build_prompt_version_rules(window, settings) if window in TICKET_WINDOWS else ()),
    ]


def build_unrecovered_count(window: str, labels: tuple[str, ...], *matchers: str) -> str:
    """Return the number of truncations in `window` that the application did not recover, by `labels`.

    A recovery is counted when its retry ends, later than the truncation. So where there are recoveries,
    the truncations of the last `_RETRY_WINDOW` are not counted yet.
    """
    truncation_query, recovery_query, pending_query = (
        build_increase_sum(metric, duration, labels, *matchers)
        for metric, duration in ((TRUNCATIONS, window), (RECOVERIES, window), (TRUNCATIONS, _RETRY_WINDOW))
    )
    return f"""\
(
  {truncation_query}
  - {recovery_query}
  # Retries of these truncations may still be running.
  - ({pending_query} or 0 * {recovery_query})
  or {truncation_query}
)"""


def _build_prompt_version_rules(window: str, settings: Settings) -> list[Rule]:
    labels = (*settings.endpoint_labels, "prompt_version")
    generation_query = build_increase_sum(GENERATIONS, window, labels, HAS_PROMPT_VERSION)
    declined_query = build_increase_sum(GENERATIONS, window, labels, HAS_PROMPT_VERSION, IS_DECLINED)
    return [
        build_recording_rule(VERSION_GENERATIONS, generation_query, window=window),
        build_recording_rule(VERSION_EVENTS, f"{declined_query} > 0", signal="declined", window=window),
    ]
