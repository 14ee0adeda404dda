"""The PromQL condition that every alert on a ratio uses.

The square root of an event count has a standard deviation of about 0.5, for any count. Thus
`(sqrt(events) - margin) ^ 2 / generations` is a lower confidence bound of the ratio, `2 * margin` standard
deviations below it.
"""

from typing import NamedTuple

from otel_stopreason._monitoring.promql import build_selector
from otel_stopreason._monitoring.recorded_series import ENDPOINT_EVENTS, ENDPOINT_GENERATIONS
from otel_stopreason._monitoring.window_rules import PAGE_WINDOWS, TICKET_WINDOWS

DEFAULT_MARGIN = 1.25
JUMP_MARGIN = 0.5
"""A lower margin that detects sudden increases sooner, but pages on steady near-threshold ratios."""

_MIN_EXPECTED_EVENTS = 3
"""A window in which the limit allows fewer events than this cannot show that a breach has ended."""


class Policy(NamedTuple):
    """The windows, threshold factor and minimum event count of one severity."""

    severity: str
    windows: tuple[str, ...]
    """Any window can trigger the alert. The first window is the shortest and resolves the alert."""
    threshold_factor: int
    min_event_count: int
    keep_firing_for: str


PAGE = Policy("critical", PAGE_WINDOWS, threshold_factor=2, min_event_count=5, keep_firing_for="10m")
TICKET = Policy("warning", TICKET_WINDOWS, threshold_factor=1, min_event_count=3, keep_firing_for="1h")


def build_ratio_condition(
    signal: str,
    threshold: float | str,
    policy: Policy,
    margin: float | str = DEFAULT_MARGIN,
    series: tuple[str, str] = (ENDPOINT_EVENTS, ENDPOINT_GENERATIONS),
) -> str:
    """Return an expression whose value is the ratio of `signal`, if significantly above the limit.

    `threshold` and `margin` are numbers, or PromQL vectors with one sample for each endpoint. `series` has
    the names of the recorded numerator and denominator.
    """
    event_series, generation_series = series
    ratio_limit = _format_operand(_multiply_operand(policy.threshold_factor, threshold))
    is_signal, is_shortest_window = f'signal="{signal}"', f'window="{policy.windows[0]}"'
    window_events = build_selector(event_series, is_signal, f'window=~"{"|".join(policy.windows)}"')
    per_generation = f"/ ignoring (signal) {generation_series}"
    return f"""\
max without (signal, window) (
  {window_events} {per_generation}
  # The lower confidence bound of the ratio is above the limit.
  and (sqrt({window_events} >= {policy.min_event_count}) - {_format_operand(margin)}) ^ 2
  {per_generation}
  > {ratio_limit}
)
# The ratio is still above the limit, or the endpoint has too few generations to show that it is not.
and ignoring (signal, window) (
  ({build_selector(event_series, is_signal, is_shortest_window)} >= {policy.min_event_count})
  {per_generation}
  >= {ratio_limit}
  or max_over_time({build_selector(generation_series, is_shortest_window)}[{policy.windows[-1]}])
  * {ratio_limit} < {_MIN_EXPECTED_EVENTS}
)"""


def _multiply_operand(factor: int, operand: float | str) -> float | str:
    if factor == 1:
        return operand
    return f"({factor} * {operand})" if isinstance(operand, str) else factor * operand


def _format_operand(operand: float | str) -> str:
    """Return the right side of a binary operator, with the matching clause that a vector needs."""
    return f"ignoring (signal, window) group_left () {operand}" if isinstance(operand, str) else str(operand)
