"""Determines the cause of a truncation."""

from collections.abc import Sequence

from otel_stopreason._generation import Cause, Outcome
from otel_stopreason._protocol.output_length import OutputLength
from otel_stopreason._protocol.output_tail import OutputTail
from otel_stopreason._protocol.token_accounting import ABOVE_CAP, AT_CAP, BELOW_CAP

_MAX_UNREPORTED_TOKENS = 64
"""Some models round the reasoning count down to a multiple of this value."""


def determine_cause(
    outcome: Outcome,
    *,
    cap: int | None,
    cap_known: bool,
    configured_cap: int | None,
    output_tokens: int | None,
    reasoning_tokens: int | None,
    choices: int = 1,
    estimated_output_tokens: int | None = None,
    provider: str | None = None,
    model: str | None = None,
) -> Cause | None:
    """Return the cause of a truncation from counts alone, or None if the counts are inconclusive."""
    output_length = OutputLength(
        cap, output_tokens, reasoning_tokens, provider, model, choices, None, estimated_output_tokens
    )
    return select_cause(outcome, output_length, cap_known, configured_cap)


def select_cause(
    outcome: Outcome,
    length: OutputLength,
    cap_known: bool,
    configured_cap: int | None,
    outputs: Sequence[OutputTail] = (),
) -> Cause | None:
    """Return the first cause that applies. `outputs` are the known outputs of the truncated choices."""
    if outcome is not Outcome.TRUNCATED:
        return Cause.CONTEXT_WINDOW if outcome is Outcome.CONTEXT_EXCEEDED else None
    if cap_known and configured_cap is not None and (length.cap is None or length.cap < configured_cap):
        return Cause.CAP_MISMATCH
    if outputs and all(output.ends_in_loop() for output in outputs):
        return Cause.REPETITION
    cap_comparison = length.compare_to_cap()
    if cap_comparison == ABOVE_CAP:
        return Cause.CAP_IGNORED
    if length.is_mostly_reasoning() or (
        outputs and all(_is_reasoning_dominant(output, length) for output in outputs)
    ):
        return Cause.REASONING_BUDGET
    if length.cap is None:
        return Cause.PROVIDER_DEFAULT if cap_known else None
    if cap_comparison == BELOW_CAP:
        return Cause.BELOW_CAP
    return Cause.REQUESTED_CAP if cap_comparison == AT_CAP else None


def _is_reasoning_dominant(output: OutputTail, length: OutputLength) -> bool:
    """Return whether `output` is mostly reasoning, and the token counts do not contradict that.

    A server may omit a truncated tool call, so that only a short reasoning block remains.
    """
    reasoning_tokens, output_tokens = length.reasoning_tokens, length.output_tokens or 0
    if reasoning_tokens:
        return output.has_reasoning and not output.has_output and reasoning_tokens * 2 > output_tokens
    # Some servers always report zero reasoning tokens, so reasoning text takes precedence over a zero.
    if reasoning_tokens == 0 and not output.get_reasoning_size() and output_tokens > _MAX_UNREPORTED_TOKENS:
        return False
    return output.is_mostly_reasoning()
