"""Attributes each truncation in a group to one or more finding types."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from otel_stopreason._analysis.aggregation import GroupAggregator, sum_counts_by
from otel_stopreason._analysis.cap_history import CapReduction
from otel_stopreason._analysis.estimated_limits import (
    MAX_RATIO_BELOW_CAP,
    find_estimate_spike,
    find_truncations_below_cap,
)
from otel_stopreason._analysis.finding_type import FindingType
from otel_stopreason._analysis.limit_detection import (
    JITTER,
    DetectedLimit,
    LengthDistribution,
    find_truncation_limits,
    get_jitter_range,
    is_context_size,
    is_round_number,
)
from otel_stopreason._analysis.statistics import LengthSample
from otel_stopreason._analysis.truncation_key import MAX_PROBE_CAP, UNKNOWN_CAP, TruncationKey
from otel_stopreason._analysis.unreported_limits import (
    MIN_DISPERSED_LENGTHS,
    Spike,
    find_context_spikes,
    find_output_spikes,
)
from otel_stopreason._generation import TRUNCATED_OUTCOMES, Cause
from otel_stopreason._protocol.token_accounting import AT_CAP, compare_estimate_to_cap, get_cap_tolerance

MIN_OUTLIER_TOKENS = 256
MIN_OUTLIER_FACTOR = 4
"""The outlier threshold for truncated lengths, as a multiple of the p95 of completed lengths."""
MAX_OUTLIER_RATIO = 0.3
"""The maximum ratio of outliers in a group. A higher ratio indicates a second workload."""
MIN_OUTLIER_SAMPLE_SIZE = 20

_TYPES_THAT_MAY_BE_LOOPS = frozenset(
    {FindingType.LONG_OUTPUT, FindingType.PROVIDER_DEFAULT, FindingType.UNEXPLAINED_TRUNCATION}
)

TruncationCounts = Mapping[TruncationKey, int]


@dataclass
class Attribution:
    """The truncations of one group by finding type, and the limits that were detected."""

    lengths: LengthSample
    """A response at a detected limit is censored, even if the provider reported a normal stop."""
    cap_reductions: Sequence[CapReduction]
    """The reductions to a cap that this group sent."""
    truncations: dict[FindingType, Counter[TruncationKey]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    """The reported truncations. One key may appear under several types."""
    unreported: dict[FindingType, list[Spike]] = field(default_factory=lambda: defaultdict(list))
    """The limits at which the provider reported normal stops."""
    estimated_limits: dict[FindingType, DetectedLimit] = field(default_factory=dict)
    """The limits detected from estimated lengths. `truncated_count` excludes their responses."""
    output_limits: list[DetectedLimit] = field(default_factory=list)
    context_limits: list[DetectedLimit] = field(default_factory=list)
    """The context limits, in input plus output tokens."""
    unconfirmed_spikes: list[DetectedLimit] = field(default_factory=list)
    """The spikes at a round length that have no cutoff above them."""
    min_outlier_tokens: float = math.inf
    """The shortest truncated length that lies far above the completed lengths, if any does."""
    truncated_count: int = 0
    """The number of truncations, including recovered and unreported ones."""

    def add_unreported_spike(self, spike: Spike, finding_types: Iterable[FindingType]) -> None:
        """Count the responses in `spike` as truncated."""
        for finding_type in finding_types:
            self.unreported[finding_type].append(spike)
        self.truncated_count += spike.limit.count
        self.lengths.censored.update(+Counter(spike.length_counts))
        completed_lengths = self.lengths.completed
        completed_lengths -= Counter(spike.length_counts)  # In place, and without the lengths that reach 0.

    def apply_cap_reductions(self, finding_types: list[FindingType], sent_cap: int) -> list[FindingType]:
        """Return the types of a truncation at `sent_cap`, given that this cap may have been lowered."""
        if all(reduction.new_cap != sent_cap for reduction in self.cap_reductions):
            return finding_types
        return [
            FindingType.CAP_LOWERED,
            *(finding_type for finding_type in finding_types if finding_type is not FindingType.LONG_OUTPUT),
        ]


def attribute_truncations(
    aggregator: GroupAggregator, cap_reductions: Sequence[CapReduction] = ()
) -> Attribution:
    """Detect the limits of a group, and assign each of its truncations to the types that explain it."""
    attribution = Attribution(LengthSample(Counter(aggregator.length_counts), Counter()), cap_reductions)
    attribution.truncated_count = aggregator.count_with_outcomes(TRUNCATED_OUTCOMES)
    _attribute_normal_stops(aggregator, attribution)

    truncation_counts = aggregator.count_truncations()
    for key, count in list(truncation_counts.items()):
        if _is_coincidental_stop(key, count, aggregator):
            attribution.lengths.completed[key.sent_cap] += count
            attribution.truncated_count -= truncation_counts.pop(key)
    attribution.lengths.censored.update(sum_counts_by(lambda key: key.output_tokens, truncation_counts))

    context_keys, context_limits = _find_context_truncations(truncation_counts)
    output_counts = {key: count for key, count in truncation_counts.items() if key not in context_keys}
    output_limits = find_truncation_limits(sum_counts_by(lambda key: key.output_tokens, output_counts))
    attribution.output_limits = _merge_limits([*attribution.output_limits, *output_limits])
    attribution.context_limits = _merge_limits([*attribution.context_limits, *context_limits])

    dispersed_lengths = {key.output_tokens for key in output_counts if key.limit_cause is None}
    dispersed_lengths -= _get_lengths_near(output_limits)
    estimates_below_cap = find_truncations_below_cap(output_counts)
    attribution.min_outlier_tokens = _find_min_outlier_tokens(attribution.lengths)
    for key, count in truncation_counts.items():
        if key.is_recovered:
            finding_types = [FindingType.RECOVERED]
        elif key.recorded_cause is Cause.REPETITION:
            finding_types = [FindingType.REPETITION]
        elif key in context_keys:
            finding_types = [FindingType.CONTEXT_WINDOW]
        else:
            limit_cause = Cause.BELOW_CAP if key in estimates_below_cap else key.limit_cause
            is_dispersed = (
                len(dispersed_lengths) >= MIN_DISPERSED_LENGTHS and key.output_tokens in dispersed_lengths
            )
            finding_types = _select_finding_types(key, limit_cause, is_dispersed)
            if limit_cause is Cause.REQUESTED_CAP:
                finding_types = attribution.apply_cap_reductions(finding_types, key.sent_cap)
            is_outlier = not key.is_inspected and (key.output_tokens or 0) >= attribution.min_outlier_tokens
            if is_outlier and _TYPES_THAT_MAY_BE_LOOPS.issuperset(finding_types):
                finding_types = [FindingType.REPETITION]
        for finding_type in finding_types:
            attribution.truncations[finding_type][key] += count
    return attribution


def _is_coincidental_stop(key: TruncationKey, count: int, aggregator: GroupAggregator) -> bool:
    """Return whether a masked truncation is a normal stop at the length of a cap that the server ignores."""
    return (
        key.is_masked
        and key.output_tokens == key.sent_cap
        and aggregator.sent_cap_overruns[key.sent_cap] > 3 * count
    )


def _select_finding_types(
    key: TruncationKey, limit_cause: Cause | None, is_dispersed: bool
) -> list[FindingType]:
    is_probe = 0 < key.sent_cap <= MAX_PROBE_CAP  # Reasoning tokens alone exhaust a probe cap.
    reasoning_types = [FindingType.REASONING_BUDGET] if key.is_reasoning and not is_probe else []
    mismatch_types = [FindingType.CAP_MISMATCH] if key.is_below_configured_cap else []
    if limit_cause is Cause.PROVIDER_DEFAULT:
        return [*reasoning_types, FindingType.PROVIDER_DEFAULT, *mismatch_types]
    if limit_cause is Cause.BELOW_CAP:
        return [*reasoning_types, FindingType.HIDDEN_LIMIT]
    if limit_cause is Cause.CAP_IGNORED:
        return [*reasoning_types, FindingType.CAP_IGNORED]
    if mismatch_types or limit_cause is Cause.REQUESTED_CAP:
        return [*reasoning_types, *mismatch_types] or [FindingType.LONG_OUTPUT]
    if key.configured_cap and key.output_tokens is not None:  # The sent cap is unknown.
        if abs(key.output_tokens - key.configured_cap) <= get_cap_tolerance(key.configured_cap):
            return reasoning_types or [FindingType.LONG_OUTPUT]
        if not is_dispersed:
            return [*reasoning_types, FindingType.CAP_MISMATCH]
    return reasoning_types or [FindingType.UNEXPLAINED_TRUNCATION]


def _find_min_outlier_tokens(lengths: LengthSample) -> float:
    """Return the shortest truncated length that lies far above the completed lengths, or infinity."""
    completed_lengths = LengthDistribution(lengths.completed)
    censored_lengths = LengthDistribution(lengths.censored)
    if completed_lengths.size < MIN_OUTLIER_SAMPLE_SIZE:
        return math.inf
    min_tokens = max(MIN_OUTLIER_TOKENS, MIN_OUTLIER_FACTOR * completed_lengths.get_quantile(0.95))
    for token_count in censored_lengths.lengths:
        outlier_count = censored_lengths.count_in_range(token_count, math.inf)
        # In a heavy tail, more responses complete just below a limit than reach it.
        if (
            token_count >= min_tokens
            and outlier_count <= MAX_OUTLIER_RATIO * lengths.size
            and completed_lengths.count_in_range(token_count / 3, math.inf) <= outlier_count / 5
            and censored_lengths.count_in_range(token_count / 3, token_count - 1) <= outlier_count / 5
        ):
            return token_count
    return math.inf


def _find_context_truncations(counts: TruncationCounts) -> tuple[set[TruncationKey], list[DetectedLimit]]:
    """Return the truncations that cluster by total tokens rather than output tokens, and those totals."""
    reported_keys = {key for key in counts if key.limit_cause is Cause.CONTEXT_WINDOW}
    eligible_counts = {
        key: count
        for key, count in counts.items()
        if key.limit_cause is not Cause.REQUESTED_CAP or key.total_tokens
    }
    output_distribution = LengthDistribution(sum_counts_by(lambda key: key.output_tokens, eligible_counts))
    total_distribution = LengthDistribution(sum_counts_by(lambda key: key.total_tokens, eligible_counts))
    candidates = {}
    for key, count in eligible_counts.items():
        if key.total_tokens is not None and key.output_tokens is not None:
            near_total_count = total_distribution.count_in_radius(key.total_tokens)
            excess_count = near_total_count - output_distribution.count_in_radius(key.output_tokens)
            # If all prompts have the same length, the counts are equal and only the values differ.
            has_context_size = (
                is_context_size(key.total_tokens)
                and not is_round_number(key.output_tokens)
                and key.output_tokens != key.configured_cap
            )
            if key in reported_keys or excess_count > 0 or (excess_count == 0 and has_context_size):
                candidates[key] = count
    limits = find_truncation_limits(sum_counts_by(lambda key: key.total_tokens, candidates))
    limit_totals = _get_lengths_near(limits)
    # A sample too small for the test is also unlikely to reach a context size by chance.
    is_small_sample = len(eligible_counts) < MIN_DISPERSED_LENGTHS
    probable_keys = {
        key
        for key in candidates
        if key.total_tokens in limit_totals or (is_small_sample and is_context_size(key.total_tokens or 0))
    }
    # Truncations at a context limit can have an output length near another limit by coincidence.
    exact_keys = {
        key
        for key in eligible_counts
        if key.total_tokens in limit_totals
        and total_distribution.count_in_radius(key.total_tokens, 0)
        > output_distribution.count_in_radius(key.output_tokens or 0, 0)
    }
    return reported_keys | probable_keys | exact_keys, limits


def _attribute_normal_stops(aggregator: GroupAggregator, attribution: Attribution) -> None:
    for spike in find_context_spikes(aggregator):
        attribution.context_limits.append(spike.limit)
        attribution.add_unreported_spike(spike, [FindingType.CONTEXT_WINDOW])
    for spike in find_output_spikes(aggregator, attribution.lengths.completed):
        if not spike.is_limit:
            attribution.unconfirmed_spikes.append(spike.limit)
            continue
        attribution.output_limits.append(spike.limit)
        sent_cap, configured_cap = _get_most_frequent_caps(aggregator)
        if abs(spike.limit.tokens - (configured_cap if sent_cap == UNKNOWN_CAP else sent_cap)) > JITTER:
            attribution.add_unreported_spike(spike, [FindingType.HIDDEN_LIMIT])
        else:
            finding_type = (
                FindingType.CAP_MISMATCH if 0 < sent_cap < configured_cap else FindingType.LONG_OUTPUT
            )
            attribution.add_unreported_spike(
                spike, attribution.apply_cap_reductions([finding_type], sent_cap)
            )
    if limit := find_estimate_spike(aggregator.estimate_counts):
        sent_cap, _ = _get_most_frequent_caps(aggregator)
        if sent_cap <= 0 or limit.tokens <= MAX_RATIO_BELOW_CAP * sent_cap:
            attribution.estimated_limits[FindingType.HIDDEN_LIMIT] = limit
        elif compare_estimate_to_cap(sent_cap, limit.tokens) == AT_CAP:
            [finding_type] = attribution.apply_cap_reductions([FindingType.LONG_OUTPUT], sent_cap)
            attribution.estimated_limits[finding_type] = limit


def _get_most_frequent_caps(aggregator: GroupAggregator) -> tuple[int, int]:
    """Return the most frequent pair of sent cap and configured cap, with 0 if none is configured."""
    sent_cap, configured_cap = max(aggregator.cap_counts, key=aggregator.cap_counts.__getitem__)
    return sent_cap, configured_cap or 0


def _get_lengths_near(limits: Iterable[DetectedLimit]) -> set[int]:
    return {length for limit in limits for length in get_jitter_range(limit.tokens)}


def _merge_limits(limits: Iterable[DetectedLimit]) -> list[DetectedLimit]:
    counts: Counter[int] = Counter()
    for limit in limits:
        counts[limit.tokens] += limit.count
    return [DetectedLimit(token_count, count) for token_count, count in counts.most_common()]
