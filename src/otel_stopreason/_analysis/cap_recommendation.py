"""Recommends the cap that would truncate at most a target ratio of responses."""

import math
from collections.abc import Callable

import msgspec

from otel_stopreason._analysis.phrasing import format_percent
from otel_stopreason._analysis.statistics import (
    STANDARD_NORMAL,
    LengthSample,
    SurvivalPoint,
    estimate_survival_curve,
    find_quantile,
)
from otel_stopreason._validation import MAX_INTEGER

MIN_LENGTH_COUNT = 100
MAX_CENSORED_RATIO = 0.6
"""The maximum censored ratio at which completed responses determine the distribution's tail."""
MAX_EXTRAPOLATION_FACTOR = 4
"""The maximum recommended cap, as a multiple of the longest observed length."""

_MIN_ANCHOR_COUNT = 10
"""The minimum number of responses above the length from which the tail is extrapolated."""
_MAX_EXTRAPOLATION_STEPS = 20.0


class CapRecommendation(msgspec.Struct, frozen=True):
    """The cap that would truncate the ratio `target` of responses, with a range from `low` to `high`."""

    target: float
    cap: int
    low: int
    high: int
    extrapolated: bool
    """Whether `cap` exceeds the observed lengths."""
    high_extrapolated: bool
    summary: str


def recommend_cap(sample: LengthSample, target: float) -> CapRecommendation | None:
    """Return a recommendation, or None if `sample` does not support a useful one."""
    if sample.size < MIN_LENGTH_COUNT:
        return None
    survival_curve = estimate_survival_curve(sample)
    max_tokens, final_survival = survival_curve[-1].tokens, survival_curve[-1].survival.value
    if final_survival > MAX_CENSORED_RATIO:
        return None
    cap = find_quantile(((point.tokens, point.survival.value) for point in survival_curve), target)
    lower_bound = find_quantile(((point.tokens, point.survival.low) for point in survival_curve), target)
    upper_bound = find_quantile(((point.tokens, point.survival.high) for point in survival_curve), target)
    if sample.size * target < 1:  # The maximum of a small sample underestimates such a high quantile.
        cap = None
    is_extrapolated, is_high_extrapolated = cap is None, upper_bound is None
    if cap is None or lower_bound is None or upper_bound is None:
        uniform_quantile, log_normal_quantile, pareto_quantile = _extrapolate_quantiles(
            survival_curve, sample.size, target
        )
        cap = max(log_normal_quantile, max_tokens) if cap is None else cap
        lower_bound = min(cap, max(uniform_quantile, max_tokens) if lower_bound is None else lower_bound)
        upper_bound = max(pareto_quantile, cap, max_tokens) if upper_bound is None else upper_bound
    is_known_to_truncate = final_survival > target and cap <= max_tokens
    if cap < 1 or is_known_to_truncate or cap > MAX_EXTRAPOLATION_FACTOR * max_tokens:
        return None
    if is_extrapolated:
        summary = (
            f"A cap of about {cap} would truncate {format_percent(target)} of these responses "
            f"(plausibly {lower_bound} to {upper_bound}). No response was longer than {max_tokens} tokens, "
            "so this is extrapolated from the shape of the tail. Measure again after the change."
        )
    else:
        summary = (
            f"A cap of {cap} would truncate {format_percent(target)} of these responses "
            f"(95% interval {lower_bound} to {upper_bound}"
            f"{', the upper end extrapolated' if is_high_extrapolated else ''})."
        )
        if sample.censored and cap < min(sample.censored):
            summary = f"The current cap already meets the target. {summary}"
    return CapRecommendation(
        target, cap, lower_bound, upper_bound, is_extrapolated, is_high_extrapolated, summary
    )


def _extrapolate_quantiles(
    curve: list[SurvivalPoint], sample_size: int, target: float
) -> tuple[int, int, int]:
    """Return the quantile for `target` under a uniform, a log-normal and a Pareto tail.

    Each tail is fitted to two points of `curve`. The uniform tail uses the lower confidence bound of the
    second point, and the Pareto tail its upper bound.
    """
    points = [
        point
        for point in curve
        if point.survival.value * sample_size >= _MIN_ANCHOR_COUNT and point.tokens > 0
    ]
    if not points:
        return (curve[-1].tokens,) * 3
    second_point = points[-1]
    first_survival = min(0.9, max(0.5, second_point.survival.value + 0.35), 10 * second_point.survival.value)
    first_point = next(
        (point for point in reversed(points) if point.survival.value >= first_survival), points[0]
    )
    if first_point is second_point or first_point.survival.value == 1:
        return (curve[-1].tokens,) * 3

    def count_steps(transform: Callable[[float], float], second_survival: float) -> float:
        """Return the distance from `second_survival` to `target`, in units of `step_size`."""
        step_size = transform(second_survival) - transform(first_point.survival.value)
        steps = (transform(target) - transform(second_survival)) / step_size if step_size > 0 else math.inf
        return min(_MAX_EXTRAPOLATION_STEPS, steps)

    uniform_steps = count_steps(lambda survival: -survival, second_point.survival.low)
    log_normal_steps = count_steps(
        lambda survival: -STANDARD_NORMAL.inv_cdf(survival), second_point.survival.value
    )
    pareto_steps = count_steps(lambda survival: -math.log(survival), second_point.survival.high)

    def extrapolate_geometrically(step_count: float) -> int:
        log_step_size = math.log(second_point.tokens / first_point.tokens)
        log_tokens = math.log(second_point.tokens) + step_count * log_step_size
        return round(math.exp(min(log_tokens, math.log(MAX_INTEGER))))

    return (
        round(second_point.tokens + (second_point.tokens - first_point.tokens) * uniform_steps),
        extrapolate_geometrically(log_normal_steps),
        extrapolate_geometrically(pareto_steps),
    )
