"""Compares two models, providers, prompt versions or periods on one endpoint."""

from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from otel_stopreason._analysis.aggregation import GroupAggregator, sum_counts_by
from otel_stopreason._analysis.cap_history import MIN_FIXED_CAP_RATIO, CapReduction
from otel_stopreason._analysis.cause_attribution import attribute_truncations
from otel_stopreason._analysis.finding_text import describe_cap_reduction
from otel_stopreason._analysis.finding_type import DEFECT_TYPES, FindingType
from otel_stopreason._analysis.findings import MIN_SAMPLE_SIZE, build_findings
from otel_stopreason._analysis.phrasing import format_percent, join_words
from otel_stopreason._analysis.statistics import (
    STANDARD_NORMAL,
    Z_95,
    Proportion,
    compute_log_rank_score,
    compute_restricted_mean,
    estimate_difference,
    estimate_proportion,
    estimate_survival_curve,
    find_quantile,
)
from otel_stopreason._errors import sanitize_text
from otel_stopreason._generation import Outcome

MAX_CURVE_POINTS = 100
TRUNCATED_NAME = "cut"
"""The serialized name of the ratio of all truncations, as opposed to that of one outcome."""
CONCLUSIVE_P_VALUE = 0.01
"""The p-value threshold for a conclusion. Values from the threshold to 0.05 are inconclusive."""
MIN_LENGTH_EFFECT = 0.05
"""The minimum relative difference in mean length that is not reported as negligible."""
_INCONCLUSIVE_MESSAGE = "This is inconclusive; collect more data."


class Side(msgspec.Struct, frozen=True):
    """The size and the length distribution of one side of a comparison."""

    name: str
    generation_count: int = msgspec.field(name="total")
    median_tokens: int | None
    """None if lengths are unknown, or if truncation hides this quantile."""
    p90_tokens: int | None
    curve: list[tuple[int, float]]
    """Lengths, each with the ratio of responses that need more tokens."""
    cap: int | None
    """The sent cap, if nearly all requests have the same one."""


class RatioChange(msgspec.Struct, frozen=True):
    """A ratio for each side of a comparison, and the difference `second - first`."""

    name: str
    """`TRUNCATED_NAME`, or an outcome."""
    first: Proportion
    second: Proportion
    difference: Proportion


class Comparison(msgspec.Struct, frozen=True):
    """The comparison of two sides on one endpoint."""

    endpoint: str | None
    field: str = msgspec.field(name="by")
    first: Side
    second: Side
    ratios: list[RatioChange] = msgspec.field(name="shares")
    length_p_value: float | None
    """The p-value of the log-rank test, in which a truncated length is censored."""
    length_ratio: float | None
    """The mean length of the second side over that of the first, up to the longest length that both show."""
    conclusions: list[str]


class SideSample:
    """The analyzed rows of one side."""

    def __init__(self, name: str, aggregator: GroupAggregator) -> None:
        self.name, self.aggregator = sanitize_text(name), aggregator
        self.size = aggregator.count_generations()
        self.attribution = attribute_truncations(aggregator)
        self.counts = Counter(
            {outcome.value: count for outcome, count in aggregator.count_outcomes().items()}
        )
        self.counts[TRUNCATED_NAME] = self.attribution.truncated_count
        self.curve = [] if aggregator.is_from_metrics else estimate_survival_curve(self.attribution.lengths)
        self.cap = _find_fixed_cap(aggregator)

    def estimate_ratio(self, name: str = TRUNCATED_NAME, z_score: float = Z_95) -> Proportion:
        """Return the ratio of generations that `counts[name]` represents."""
        return estimate_proportion(self.counts[name] / self.size, self.size, z_score)

    def build_side(self) -> Side:
        """Return the summary that is reported."""
        points = [(point.tokens, point.survival.value) for point in self.curve]
        sampled_points = [*points[:: len(points) // MAX_CURVE_POINTS + 1], *points[-1:]]
        curve = [(token_count, round(survival, 5)) for token_count, survival in sampled_points]
        return Side(
            self.name, self.size, find_quantile(points, 0.5), find_quantile(points, 0.1), curve, self.cap
        )


def _find_fixed_cap(aggregator: GroupAggregator) -> int | None:
    # Timelines exclude retries and include metric rows, but omit rows without a timestamp.
    timeline_counts = {key: timeline.count for key, timeline in aggregator.timelines.items()}
    counts = (
        sum_counts_by(lambda key: key[0] if key[0] > 0 else None, timeline_counts)
        or aggregator.count_sent_caps()
    )
    return next((cap for cap, count in counts.items() if count >= MIN_FIXED_CAP_RATIO * counts.total()), None)


def compare_sides(
    endpoint: str | None,
    field: str,
    first: SideSample,
    second: SideSample,
    reductions: Sequence[CapReduction],
) -> Comparison:
    """Compare two sides of `endpoint`. `reductions` are the changes of that endpoint's cap."""
    outcome_names = [outcome.value for outcome in Outcome]
    ratios = []
    for name in (
        TRUNCATED_NAME,
        *(name for name in outcome_names if first.counts[name] or second.counts[name]),
    ):
        first_ratio, second_ratio = first.estimate_ratio(name), second.estimate_ratio(name)
        ratios.append(
            RatioChange(name, first_ratio, second_ratio, estimate_difference(first_ratio, second_ratio))
        )
    p_value, length_ratio, length_conclusion = _compare_lengths(first, second)
    conclusions = [
        *_compare_caps(first, second, reductions),
        *_compare_truncations(first, second, field),
        length_conclusion,
    ]
    return Comparison(
        endpoint and sanitize_text(endpoint),
        field,
        first.build_side(),
        second.build_side(),
        ratios,
        p_value,
        length_ratio,
        conclusions,
    )


def _compare_caps(first: SideSample, second: SideSample, reductions: Sequence[CapReduction]) -> Iterator[str]:
    def has_sent_cap(side: SideSample, cap: int) -> bool:
        return any(sent_cap == cap for sent_cap, _ in side.aggregator.timelines)

    relevant_reductions = [
        reduction
        for reduction in reductions
        if any(
            has_sent_cap(old_side, reduction.old_cap) and has_sent_cap(new_side, reduction.new_cap)
            for old_side, new_side in ((first, second), (second, first))
        )
    ]
    if relevant_reductions:
        yield from map(describe_cap_reduction, relevant_reductions)
    elif first.cap and second.cap and first.cap != second.cap:
        direction = "falls" if second.cap < first.cap else "rises"
        yield (
            f"Between '{first.name}' and '{second.name}', the sent cap {direction} "
            f"from {first.cap} to {second.cap}."
        )


def _compare_truncations(first: SideSample, second: SideSample, field: str) -> Iterator[str]:
    better_side, worse_side = sorted((first, second), key=lambda side: side.estimate_ratio().value)
    ratio_difference = estimate_difference(better_side.estimate_ratio(), worse_side.estimate_ratio())
    effect_text = (
        f"{format_percent(worse_side.estimate_ratio().value)} against "
        f"{format_percent(better_side.estimate_ratio().value)}, "
        f"a difference of {100 * ratio_difference.value:.1f} points "
        f"(95% interval {100 * ratio_difference.low:.1f} to {100 * ratio_difference.high:.1f})"
    )
    if ratio_difference.low <= 0:
        yield f"The truncation ratios do not differ by more than chance: {effect_text}."
        return
    z_score = STANDARD_NORMAL.inv_cdf(1 - CONCLUSIVE_P_VALUE / 2)
    strict_difference = estimate_difference(
        better_side.estimate_ratio(z_score=z_score), worse_side.estimate_ratio(z_score=z_score)
    )
    if strict_difference.low <= 0:
        yield (
            f"Truncation may be more frequent for '{worse_side.name}': {effect_text}. {_INCONCLUSIVE_MESSAGE}"
        )
        return
    yield f"Truncation is more frequent for '{worse_side.name}': {effect_text}."
    findings = build_findings(worse_side.aggregator, worse_side.attribution, threshold=0)
    if labels := [finding.label for finding in findings if finding.type in DEFECT_TYPES and finding.count]:
        yield f"Findings for '{worse_side.name}': {join_words(labels)}."
    if field != "prompt_version" and (cap := _find_shared_cap(worse_side, better_side)):
        yield (
            f"The same cap of {cap} truncates far less often, if at all, for '{better_side.name}'. "
            "Models count the same text differently: `otel-stopreason tokens` gives the ratio and "
            "the equivalent cap."
        )


def _find_shared_cap(worse_side: SideSample, better_side: SideSample) -> int | None:
    """Return the cap that truncates `worse_side`, if it truncates `better_side` at most half as often."""
    long_outputs = worse_side.attribution.truncations[FindingType.LONG_OUTPUT]
    truncations = long_outputs + worse_side.attribution.truncations[FindingType.CAP_MISMATCH]
    caps = sum_counts_by(lambda key: key.sent_cap if key.sent_cap > 0 else None, truncations)
    caps = caps or sum_counts_by(lambda key: key.configured_cap, long_outputs)
    other_caps = {
        sent_cap if sent_cap >= 0 else configured_cap
        for sent_cap, configured_cap in better_side.aggregator.cap_counts
    }
    other_caps |= {key.sent_cap for key in better_side.aggregator.truncations}
    is_much_better = better_side.estimate_ratio().value <= worse_side.estimate_ratio().value / 2
    return next((cap for cap, _ in caps.most_common(1) if cap in other_caps and is_much_better), None)


def _compare_lengths(first: SideSample, second: SideSample) -> tuple[float | None, float | None, str]:
    """Return the log-rank p-value, the ratio of the mean lengths, and a conclusion."""
    sides = (first, second)
    if not all(side.curve and side.attribution.lengths.size >= MIN_SAMPLE_SIZE for side in sides):
        requirement = f"{MIN_SAMPLE_SIZE} complete or truncated responses with an exact length"
        return None, None, f"Lengths are not compared: each side needs {requirement}."
    log_rank_score = compute_log_rank_score(first.attribution.lengths, second.attribution.lengths)
    p_value = 2 * STANDARD_NORMAL.cdf(-abs(log_rank_score))
    # A curve that ends above zero is unknown beyond its last length.
    censored_ends = [side.curve[-1].tokens for side in sides if side.curve[-1].survival.value > 0]
    max_tokens = min(censored_ends, default=max(side.curve[-1].tokens for side in sides))
    first_mean, second_mean = (compute_restricted_mean(side.curve, max_tokens) for side in sides)
    mean_length_ratio = second_mean / first_mean if first_mean else None
    effect_text = (
        f"the mean length{f', counted up to {max_tokens} tokens,' if censored_ends else ''} is "
        f"{first_mean:.0f} for '{first.name}' and {second_mean:.0f} for '{second.name}' "
        f"({'' if mean_length_ratio is None else f'{mean_length_ratio - 1:+.0%}; '}"
        f"log-rank p {'< 0.001' if p_value < 0.001 else f'= {p_value:.3f}'})"
    )
    if p_value >= 0.05:
        conclusion = f"The lengths do not differ by more than chance: {effect_text}."
    elif p_value >= CONCLUSIVE_P_VALUE:
        conclusion = f"The lengths may differ: {effect_text}. {_INCONCLUSIVE_MESSAGE}"
    elif mean_length_ratio is not None and abs(mean_length_ratio - 1) < MIN_LENGTH_EFFECT:
        conclusion = f"The lengths differ negligibly on average: {effect_text}."
    else:
        conclusion = (
            f"The lengths differ: {effect_text}. The cause is the model or its token counting, not a limit."
        )
    return p_value, mean_length_ratio, conclusion
