"""Finds the limits that truncate responses whose provider reports a normal stop."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from otel_stopreason._analysis.aggregation import GroupAggregator, sum_counts_by
from otel_stopreason._analysis.limit_detection import (
    JITTER,
    MIN_LIMIT_TOKENS,
    DetectedLimit,
    LengthDistribution,
    find_spikes,
    get_jitter_range,
    has_continuous_lower_range,
    has_discrete_steps,
    has_sharp_cutoff,
    is_context_size,
    is_partial_limit,
    is_round_number,
)

MIN_DISPERSED_LENGTHS = 5
"""The number of distinct lengths that rules out a single cap as their cause."""
MAX_FIXED_FORMAT_RANGE = 16
"""The largest difference in tokens between outputs of one fixed format."""


class Spike(NamedTuple):
    """A spike among normal stops, with the output lengths of the responses in it."""

    limit: DetectedLimit
    length_counts: Mapping[int, int]
    is_limit: bool = True
    """False for a spike at a round length that lacks a cutoff above it."""


def find_context_spikes(aggregator: GroupAggregator) -> Iterator[Spike]:
    """Yield the limits on input plus output."""
    by_total = aggregator.length_counts_by_total
    total_distribution = LengthDistribution(
        {total_tokens: sum(counts.values()) for total_tokens, counts in by_total.items()},
        aggregator.min_total,
    )
    for spike in find_spikes(total_distribution):
        length_counts = Counter(by_total.get(spike.tokens, {}))
        if spike.count > length_counts.total():
            for total_tokens in get_jitter_range(spike.tokens):
                if total_tokens != spike.tokens:
                    length_counts.update(by_total.get(total_tokens, {}))
        [(most_common_length, mode_count)] = length_counts.most_common(1)
        has_varied_lengths = (
            len(length_counts) >= MIN_DISPERSED_LENGTHS
            and max(length_counts) - min(length_counts) > MAX_FIXED_FORMAT_RANGE
            and mode_count < spike.count / 2
        )
        # If most prompts are trimmed to one length, only the shorter prompts allow longer responses.
        longer_count = sum(
            count
            for token_count, count in aggregator.length_counts.items()
            if token_count > most_common_length + MAX_FIXED_FORMAT_RANGE
        )
        is_total_limited = most_common_length >= MIN_LIMIT_TOKENS and (
            longer_count >= 3 or (is_context_size(spike.tokens) and not is_round_number(most_common_length))
        )
        is_probable = has_varied_lengths or (
            is_total_limited and has_continuous_lower_range(total_distribution, spike.tokens)
        )
        if is_probable and has_sharp_cutoff(total_distribution, spike):
            yield Spike(spike, length_counts)


def find_output_spikes(aggregator: GroupAggregator, length_counts: Mapping[int, int]) -> Iterator[Spike]:
    """Yield the limits on output in `length_counts`, and the round spikes that may be limits."""
    length_distribution = LengthDistribution(length_counts)
    truncated_lengths = LengthDistribution(
        sum_counts_by(lambda key: key.output_tokens, aggregator.count_truncations())
    )
    for spike in find_spikes(length_distribution):
        token_count = spike.tokens
        range_start = token_count + JITTER + 1
        # A cap just above the spike also ends the distribution, so its cutoff must be excluded.
        has_cap_just_above = (
            truncated_lengths.count_in_range(range_start, 1.25 * token_count) > spike.count / 10
        )
        if has_cap_just_above or not (
            has_sharp_cutoff(length_distribution, spike)
            or is_partial_limit(
                length_distribution, spike, truncated_lengths.count_in_range(range_start, math.inf)
            )
        ):
            if is_round_number(token_count):
                yield Spike(spike, {}, is_limit=False)
            continue
        prompt_length_count = sum(
            token_count in counts for counts in aggregator.length_counts_by_total.values()
        )
        is_independent_of_prompt = (
            token_count >= 200
            and spike.count > length_distribution.size / 2
            and prompt_length_count >= MIN_DISPERSED_LENGTHS
        )
        is_probable = (
            any(token_count in caps for caps in aggregator.cap_counts)
            or is_round_number(token_count)
            or is_independent_of_prompt
            or has_continuous_lower_range(length_distribution, token_count)
        )
        if is_probable and not has_discrete_steps(length_distribution, token_count):
            spike_lengths = (
                get_jitter_range(token_count)
                if spike.count > length_distribution.counts.get(token_count, 0)
                else [token_count]
            )
            yield Spike(
                spike, {length: length_distribution.counts.get(length, 0) for length in spike_lengths}
            )
