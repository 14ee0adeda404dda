"""Detects a length limit as a spike in the distribution of lengths, with a sharp cutoff above it.

In a smooth distribution, the lengths within a short range are about equally likely. The count at one length,
given the count in the range, is therefore binomial. A spike is a length that fails this binomial test after
a Bonferroni correction for the number of distinct lengths.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from statistics import median

import msgspec

from otel_stopreason._analysis.statistics import compute_binomial_tail

SIGNIFICANCE_LEVEL = 0.002
"""The false positive rate per group: half for the longest length, and half for all other lengths."""
MAX_DENSITY_RATIO = 2
"""The largest density ratio between one length and the adjacent range in a smooth distribution."""
MIN_LOG_LIKELIHOOD_RATIO = math.log(20)
"""The evidence that is required to choose between two hypotheses."""
MIN_TRUNCATED_SPIKE_COUNT, MIN_SPIKE_COUNT = 3, 5
MIN_LIMIT_TOKENS = 32
"""The minimum limit in tokens. A shorter spike of normal stops is a fixed-format output."""
JITTER = 2
"""The tolerance in tokens: servers differ in whether they count the first and the last token."""


class DetectedLimit(msgspec.Struct, frozen=True):
    """A length in tokens, and the number of responses that stopped at it. Reported as a wall."""

    tokens: int
    count: int


class LengthDistribution:
    """Counts by length, with range sums in logarithmic time. Counts below `min_length` are unknown."""

    def __init__(self, counts: Mapping[int, int], min_length: int = 0) -> None:
        self.counts = {token_count: count for token_count, count in counts.items() if count > 0}
        self.lengths = sorted(self.counts)
        self.min_length = min_length
        self._prefix_sums = [0, *accumulate(self.counts[token_count] for token_count in self.lengths)]
        self.size = self._prefix_sums[-1]

    def count_in_range(self, low: float, high: float) -> int:
        """Return the count from `low` to `high`, both inclusive."""
        return (
            self._prefix_sums[bisect_right(self.lengths, high)]
            - self._prefix_sums[bisect_left(self.lengths, low)]
        )

    def count_in_radius(self, tokens: int, radius: int = JITTER) -> int:
        """Return the count within `radius` of `tokens`."""
        return self.count_in_range(tokens - radius, tokens + radius)

    def get_quantile(self, ratio: float) -> int:
        """Return the shortest length that at least `ratio` of the responses do not exceed."""
        return self.lengths[bisect_left(self._prefix_sums, ratio * self.size, 1) - 1]

    def get_lower_neighbors(self, tokens: int) -> list[int]:
        """Return the eight nearest lengths below `tokens`, without very short ones such as labels."""
        start_index = bisect_right(self.lengths, min(8, tokens // 16))
        end_index = bisect_left(self.lengths, tokens)
        return self.lengths[max(start_index, end_index - 8) : end_index]

    def find_peaks(self, min_count: int) -> Iterator[int]:
        """Yield each local maximum that has at least `min_count` responses within `JITTER`."""
        counts = self.counts
        for token_count in self.lengths:
            count = counts[token_count]
            for distance in range(1, 2 * JITTER + 1):  # Ties resolve to the greatest length.
                if (
                    counts.get(token_count + distance, 0) >= count
                    or counts.get(token_count - distance, 0) > count
                ):
                    break
            else:
                if self.count_in_radius(token_count) >= min_count:
                    yield token_count

    def is_spike(self, tokens: int, count: int, width: int, adjacent_count: int, adjacent_width: int) -> bool:
        """Test `count` in `width` lengths against `adjacent_count` in `adjacent_width` lengths."""
        probability = MAX_DENSITY_RATIO * width / (MAX_DENSITY_RATIO * width + adjacent_width)
        test_count = 2 if tokens == self.lengths[-1] else 2 * len(self.lengths)
        # One response is excluded, because it caused this length to be tested.
        return (
            probability < 1
            and compute_binomial_tail(count - 1, count - 1 + adjacent_count, probability) * test_count
            < SIGNIFICANCE_LEVEL
        )

    def find_spike_center(self, peak: int) -> int:
        """Return the length nearest to `peak` that has the entire spike within `JITTER`."""
        window = range(peak - 2 * JITTER, peak + 2 * JITTER + 1)
        frequent_lengths = [
            token_count for token_count in window if 3 * self.counts.get(token_count, 0) > self.counts[peak]
        ]
        lower_bound, upper_bound = frequent_lengths[-1] - JITTER, frequent_lengths[0] + JITTER
        return min(max(peak, lower_bound), upper_bound) if lower_bound <= upper_bound else peak


def get_jitter_range(tokens: int) -> range:
    """Return the lengths within `JITTER` of `tokens`."""
    return range(tokens - JITTER, tokens + JITTER + 1)


@lru_cache(1024)
def is_round_number(tokens: int) -> bool:
    """Return whether `tokens` is a typical configured limit, allowing for an end-of-sequence token."""
    candidates = (tokens - 1, tokens, tokens + 1) if tokens > 250 else (tokens,)
    return tokens >= 100 and (
        tokens % 50 == 0 or any(candidate % 128 == 0 or candidate % 500 == 0 for candidate in candidates)
    )


def is_context_size(tokens: int) -> bool:
    """Return whether `tokens` is within one token of a typical context window size."""
    # A multiple of a divisor is within one token if `upper_bound % divisor` is 0, 1 or 2.
    upper_bound = tokens + 1
    return tokens > 250 and (
        upper_bound - (1 << upper_bound.bit_length() - 1) <= 2
        or upper_bound % 4096 <= 2
        or upper_bound % 8000 <= 2
    )


def find_truncation_limits(counts: Mapping[int, int]) -> list[DetectedLimit]:
    """Return the spikes among responses reported as truncated. Such a spike needs no cutoff above it."""
    distribution, limits = LengthDistribution(counts), []
    for token_count in distribution.find_peaks(MIN_TRUNCATED_SPIKE_COUNT):
        radius, near_count = max(32, token_count // 4), distribution.count_in_radius(token_count)
        adjacent_count = distribution.count_in_radius(token_count, radius + JITTER) - near_count
        exact_count = distribution.counts[token_count]
        if exact_count >= MIN_TRUNCATED_SPIKE_COUNT and distribution.is_spike(
            token_count, exact_count, 1, adjacent_count, 2 * radius
        ):
            limits.append(
                DetectedLimit(
                    token_count, _count_spike(distribution, token_count, adjacent_count / (2 * radius))
                )
            )
        elif distribution.is_spike(token_count, near_count, 2 * JITTER + 1, adjacent_count, 2 * radius):
            limits.append(DetectedLimit(token_count, near_count))
    return limits


def _count_spike(distribution: LengthDistribution, tokens: int, density: float) -> int:
    """Return the count at `tokens`, plus the count within `JITTER` if `density` does not explain it."""
    jitter_count = distribution.count_in_radius(tokens) - distribution.counts[tokens]
    is_significant = jitter_count >= 3 and jitter_count > 3 * MAX_DENSITY_RATIO * JITTER * density
    return distribution.counts[tokens] + (jitter_count if is_significant else 0)


def find_spikes(distribution: LengthDistribution) -> Iterator[DetectedLimit]:
    """Yield each length that is significantly more frequent than the lengths just below it."""
    for peak_length in distribution.find_peaks(MIN_SPIKE_COUNT):
        token_count = distribution.find_spike_center(peak_length)
        range_start = token_count - (JITTER if token_count >= 100 else 0)
        range_width = min(max(8, token_count // 8), range_start - distribution.min_length)
        if token_count < MIN_LIMIT_TOKENS or range_width <= 0:
            continue
        adjacent_count = distribution.count_in_range(range_start - range_width, range_start - 1)
        exact_count = distribution.counts.get(token_count, 0)
        max_neighbor_count = max(
            (distribution.counts[length] for length in distribution.get_lower_neighbors(range_start)),
            default=0,
        )
        if exact_count >= max(MIN_SPIKE_COUNT, 3 * max_neighbor_count) and distribution.is_spike(
            token_count, exact_count, 1, adjacent_count, range_width
        ):
            has_jitter = range_start < token_count
            count = (
                _count_spike(distribution, token_count, adjacent_count / range_width)
                if has_jitter
                else exact_count
            )
            yield DetectedLimit(token_count, count)
        elif any(map(is_round_number, get_jitter_range(token_count))) and has_continuous_lower_range(
            distribution, token_count
        ):
            near_count = distribution.count_in_radius(token_count)
            if near_count >= 6 * max_neighbor_count and distribution.is_spike(
                token_count, near_count, 2 * JITTER + 1, adjacent_count, range_width
            ):
                yield DetectedLimit(token_count, near_count)


def has_sharp_cutoff(distribution: LengthDistribution, spike: DetectedLimit) -> bool:
    """Return whether almost no response is longer than `spike`. A constant response has no such cutoff."""
    range_start, range_width = spike.tokens + JITTER + 1, max(8, spike.tokens // 8)
    longer_count = distribution.count_in_range(range_start, math.inf)
    if not longer_count:
        return True
    above_count = distribution.count_in_range(range_start, range_start + range_width)
    below_count = distribution.count_in_range(spike.tokens - JITTER - range_width, spike.tokens - JITTER - 1)
    if not above_count and longer_count <= spike.count / 10 and is_round_number(spike.tokens):
        return True
    # The density of a smooth tail falls by less than a factor of 6 between adjacent ranges.
    return (
        longer_count <= spike.count / 2
        and compute_binomial_tail(below_count, below_count + above_count, 6 / 7) < SIGNIFICANCE_LEVEL
    )


def is_partial_limit(
    distribution: LengthDistribution, spike: DetectedLimit, longer_truncated_count: int
) -> bool:
    """Return whether `spike` is a limit that applies to only part of the traffic or of the period.

    Such a limit moves longer responses into the spike, so the density above it falls by a known factor.
    A constant response leaves that density unchanged. `longer_truncated_count` is the number of responses
    that were truncated at a greater length.
    """
    token_count, range_width = spike.tokens, spike.tokens // 6
    if not is_round_number(token_count) or not has_continuous_lower_range(distribution, token_count):
        return False
    lower_bound, upper_bound = token_count - JITTER - range_width, token_count + JITTER + 1
    far_below_count, below_count, above_count, far_above_count = (
        distribution.count_in_range(range_start, range_start + range_width - 1)
        for range_start in (lower_bound - range_width, lower_bound, upper_bound, upper_bound + range_width)
    )
    # The prior of 10 shrinks the slope toward 1.
    slope = (below_count + far_above_count + 10) / (far_below_count + above_count + 10)
    longer_count = distribution.count_in_range(upper_bound, math.inf) + longer_truncated_count

    def compute_log_likelihood(odds: float) -> float:
        return above_count * math.log(odds) - (above_count + below_count) * math.log1p(odds)

    limited_slope = slope * longer_count / (longer_count + spike.count)
    log_ratio = compute_log_likelihood(limited_slope) - compute_log_likelihood(slope)
    # A constant response rarely has the length of a common limit, so the null hypothesis is a limit.
    is_common_limit = any(
        candidate % 500 == 0 or candidate % 512 == 0 for candidate in range(token_count - 1, token_count + 2)
    )
    return log_ratio > (-MIN_LOG_LIKELIHOOD_RATIO if is_common_limit else MIN_LOG_LIKELIHOOD_RATIO)


def has_continuous_lower_range(distribution: LengthDistribution, tokens: int) -> bool:
    """Return whether varied lengths occur just below `tokens`. Fixed-format outputs have few lengths."""
    neighbor_lengths = distribution.get_lower_neighbors(tokens - JITTER)
    return (
        len(neighbor_lengths) >= 4
        and neighbor_lengths[-4] >= 0.65 * tokens
        and not has_discrete_steps(distribution, tokens)
    )


def has_discrete_steps(distribution: LengthDistribution, tokens: int) -> bool:
    """Return whether the lengths below `tokens` are evenly spaced, as for lists of similar items."""
    neighbor_lengths = distribution.get_lower_neighbors(tokens - JITTER)
    if len(neighbor_lengths) < 4:
        return False
    is_sparse = tokens - JITTER - neighbor_lengths[0] >= 2 * len(neighbor_lengths)
    is_frequent = median(distribution.counts[length] for length in neighbor_lengths) >= 3
    return (is_sparse and is_frequent) or math.gcd(*(tokens - length for length in neighbor_lengths)) >= 3
