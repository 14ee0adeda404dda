"""Compares the length of one generation's output with its cap."""

import msgspec

from otel_stopreason._protocol.token_accounting import (
    ABOVE_CAP,
    AT_CAP,
    compare_estimate_to_cap,
    compare_to_cap,
    find_quirks,
    get_cap_tolerance,
    get_capped_tokens,
)

MIN_MASKED_CAP = 16
"""The minimum cap for masked truncation detection. Lower caps cause false positives."""


class OutputLength(msgspec.Struct, gc=False):
    """The length of an output, and the parameters for comparing it with the cap."""

    cap: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    provider: str | None
    model: str | None
    choice_count: int = 1
    is_sum: bool | None = None
    estimated_tokens: int | None = None

    def compare_to_cap(self) -> int | None:
        """Return `BELOW_CAP`, `AT_CAP`, `ABOVE_CAP`, or None if it is unknown."""
        if self.cap is None:
            return None
        cap_comparison = self._compare_length(self.cap)
        # The cap applies to each choice, and only the sum of their lengths is known.
        if self.choice_count > 1 and cap_comparison in (ABOVE_CAP, None):
            total_comparison = self._compare_length(self.cap * self.choice_count)
            return total_comparison if cap_comparison is None or total_comparison == ABOVE_CAP else AT_CAP
        return cap_comparison

    def _compare_length(self, cap: int) -> int | None:
        if self.output_tokens is None:
            return compare_estimate_to_cap(cap, self.estimated_tokens) if self.estimated_tokens else None
        return compare_to_cap(
            cap,
            self.output_tokens,
            self.reasoning_tokens,
            provider=self.provider,
            model=self.model,
            is_sum=self.is_sum,
        )

    def equals_cap(self) -> bool:
        """Return whether one model call produced exactly as many tokens as the cap allows."""
        cap, output_tokens, reasoning_tokens = self.cap, self.output_tokens, self.reasoning_tokens
        if cap is None or output_tokens is None or output_tokens < cap or cap < MIN_MASKED_CAP:
            return False
        capped_tokens = get_capped_tokens(
            cap, output_tokens, reasoning_tokens, find_quirks(self.provider, self.model)
        )
        return capped_tokens == cap and self.choice_count == 1 and not self.is_sum

    def is_mostly_reasoning(self) -> bool:
        """Return whether reasoning used more than half of the tokens that count toward the cap."""
        cap, output_tokens, reasoning_tokens = self.cap, self.output_tokens, self.reasoning_tokens
        if not (output_tokens and reasoning_tokens and reasoning_tokens * 2 > output_tokens):
            return False
        if cap is None or abs(output_tokens - cap) <= get_cap_tolerance(cap):
            return True
        quirks = find_quirks(self.provider, self.model)
        return get_capped_tokens(cap, output_tokens, reasoning_tokens, quirks) == output_tokens
