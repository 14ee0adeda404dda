"""Reduces a truncated generation to the properties that decide its finding."""

import msgspec

from otel_stopreason._analysis.limit_detection import is_context_size, is_round_number
from otel_stopreason._generation import Cause, Outcome
from otel_stopreason._protocol.cause import determine_cause
from otel_stopreason._protocol.token_accounting import (
    ABOVE_CAP,
    AT_CAP,
    BELOW_CAP,
    compare_estimate_to_cap,
    compare_to_cap,
)
from otel_stopreason._sources.row import MetricDeltaRow, Row

UNKNOWN_CAP, NO_CAP, VARIOUS_CAPS = -1, 0, -2
"""The values of a sent cap that was not recorded, was not sent, or was merged with other rare caps."""

_CAUSES_BY_COMPARISON: dict[int | None, Cause] = {
    BELOW_CAP: Cause.BELOW_CAP,
    AT_CAP: Cause.REQUESTED_CAP,
    ABOVE_CAP: Cause.CAP_IGNORED,
}
_LIMIT_CAUSES = frozenset({Cause.CONTEXT_WINDOW, Cause.PROVIDER_DEFAULT, *_CAUSES_BY_COMPARISON.values()})

MAX_PROBE_CAP = 5
"""The maximum cap in tokens of a probe request, such as a health check or a classifier."""


class Location(msgspec.Struct, frozen=True, gc=False):
    """The application frames that made a call, innermost first, and the libraries that it passed through."""

    call_site: str | None = None
    call_stack: tuple[str, ...] | None = None
    libraries: tuple[str, ...] | None = None

    def get_function_names(self) -> tuple[str, ...]:
        """Return the function of each frame. Unlike line numbers, names are stable across releases."""
        return tuple(frame.rpartition(" in ")[2] for frame in self.call_stack or (self.call_site or "",))


NO_LOCATION = Location()


class TruncationKey(msgspec.Struct, frozen=True, gc=False):
    """Identifies truncations with the same evidence. Unlike `Cause`, the key keeps every applicable cause."""

    recorded_cause: Cause | None
    limit_cause: Cause | None
    """The limit that ended the output, regardless of why the output reached it. None if unknown."""
    is_below_configured_cap: bool
    is_reasoning: bool
    is_masked: bool
    is_inspected: bool
    is_recovered: bool
    sent_cap: int
    configured_cap: int | None
    output_tokens: int | None
    estimated_tokens: int | None
    total_tokens: int | None
    """Input plus output tokens. None if unknown, or if a round cap explains the truncation."""
    location: Location


def build_truncation_key(
    row: Row, sent_cap: int, configured_cap: int | None, output_tokens: int | None, is_recovered: bool
) -> TruncationKey:
    """Return the key of a truncated `row`. `output_tokens` is None unless it is the length of one choice."""
    limit_cause = _determine_limit_cause(row, sent_cap, output_tokens)
    cause = (
        _determine_cause(row, output_tokens, configured_cap=configured_cap) if configured_cap else row.cause
    )
    is_reasoning = row.cause is Cause.REASONING_BUDGET or (
        bool(row.reasoning_tokens)
        and _determine_cause(row, output_tokens, reasoning_tokens=row.reasoning_tokens)
        is Cause.REASONING_BUDGET
    )
    total_tokens = None
    if output_tokens is not None and row.input_tokens is not None:
        total_tokens = row.input_tokens + output_tokens
        # Some libraries send the remainder of the context window as the cap.
        if (
            limit_cause is Cause.REQUESTED_CAP
            and is_round_number(sent_cap)
            and not is_context_size(total_tokens)
        ):
            total_tokens = None
    return TruncationKey(
        row.cause,
        limit_cause,
        cause is Cause.CAP_MISMATCH,
        is_reasoning,
        bool(row.masked),
        row.output_inspected,
        is_recovered,
        sent_cap,
        configured_cap,
        output_tokens,
        row.estimated_output_tokens,
        total_tokens,
        Location(row.call_site, row.call_stack, row.libraries),
    )


def _determine_cause(
    row: Row,
    output_tokens: int | None,
    *,
    configured_cap: int | None = None,
    reasoning_tokens: int | None = None,
) -> Cause | None:
    """Apply the protocol's rules to part of the evidence, to find causes other than the recorded one."""
    return determine_cause(
        row.outcome,
        cap=row.cap or None,
        cap_known=bool(row.cap or row.cap_known),
        configured_cap=configured_cap,
        output_tokens=output_tokens,
        reasoning_tokens=reasoning_tokens,
        provider=row.provider,
        model=row.response_model or row.request_model,
    )


def _determine_limit_cause(row: Row, sent_cap: int, output_tokens: int | None) -> Cause | None:
    if row.outcome is Outcome.CONTEXT_EXCEEDED or row.cause is Cause.CONTEXT_WINDOW:
        return Cause.CONTEXT_WINDOW
    recorded_cause = row.cause if row.cause in _LIMIT_CAUSES else None
    # A cause that was determined from the response itself is based on more evidence than a row has.
    is_from_response = row.output_inspected or isinstance(row, MetricDeltaRow)
    if sent_cap == UNKNOWN_CAP or (recorded_cause and (output_tokens is None or is_from_response)):
        return recorded_cause
    if sent_cap == NO_CAP:
        return Cause.PROVIDER_DEFAULT
    comparison = None
    if output_tokens is not None:
        model = row.response_model or row.request_model
        comparison = compare_to_cap(
            sent_cap, output_tokens, row.reasoning_tokens, provider=row.provider, model=model
        )
    elif row.estimated_output_tokens:
        comparison = compare_estimate_to_cap(sent_cap, row.estimated_output_tokens)
    return _CAUSES_BY_COMPARISON.get(comparison)
