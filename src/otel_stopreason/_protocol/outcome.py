"""Determines the outcome of a response, and builds its `Generation`."""

import os
import re
import string

import msgspec

from otel_stopreason._errors import MAX_NAME_LENGTH, sanitize_text
from otel_stopreason._generation import (
    DECLINED_OUTCOMES,
    NORMAL_OUTCOMES,
    TRUNCATED_OUTCOMES,
    Generation,
    Outcome,
)
from otel_stopreason._protocol.cause import select_cause
from otel_stopreason._protocol.output_length import OutputLength
from otel_stopreason._protocol.output_tail import OutputTail
from otel_stopreason._protocol.response_parser import CLIENT_CLOSED, EOF, TRANSPORT_ERROR, EndReason
from otel_stopreason._protocol.state import SEVERITY_BY_OUTCOME, Request, ResponseState
from otel_stopreason._protocol.stop_reasons import (
    MISSING_REASON,
    NO_OVERRIDES,
    ReasonOverrides,
    get_outcome,
    interpret_reason,
    is_identifier,
)
from otel_stopreason._protocol.token_accounting import AT_CAP, find_quirks

MAX_COUNT = 2.0**53

# See `response_parser.EOF` for the reason for these aliases.
_COMPLETE_OUTCOME, _TOOL_CALL_OUTCOME, _FAILED_OUTCOME = Outcome.COMPLETE, Outcome.TOOL_CALL, Outcome.FAILED
_RESPONSE_ID_CHARACTERS = f"{string.ascii_letters}{string.digits}_.:/=+-".encode()
_FREE_TEXT = re.compile(r"(?:\S+\s+){5}|://\S*[@?]|[\r\n]")


class CallMetadata(msgspec.Struct, gc=False):
    """The fields of a `Generation` that come from outside the request and the response."""

    provider: str | None = None
    endpoint: str | None = None
    configured_cap: int | None = None
    prompt_version: str | None = None
    trace_id: str | None = None
    retry_of: str | None = None


_NO_METADATA = CallMetadata()


def build_generation(
    state: ResponseState,
    request: Request,
    metadata: CallMetadata = _NO_METADATA,
    end_reason: EndReason = EOF,
    streamed: bool | None = False,
    overrides: ReasonOverrides = NO_OVERRIDES,
) -> Generation:
    """Return the record of a generation. `streamed` is None for a saved response."""
    request_model = sanitize_text(request.model) if request.model else None
    response_model = _sanitize_model(state.model) if state.model else None
    if state.echoed_request and not request.cap_known:
        request = state.echoed_request
    reasons, reported_outcome = _interpret_reasons(state, metadata.provider, overrides)
    # A stream that ended early has reported only partial token counts.
    is_final = bool(reasons) or state.ended or (state.blocked and end_reason is EOF)
    choice_count = len(state.reasons) or 1
    if streamed and len(reasons) == (request.choices or 1) == 1:
        choice_count = 1  # Some servers number each event as a new choice.
    output_length = OutputLength(
        _convert_to_count(_get_fallback_cap(state, request) if request.fallback_caps else request.cap),
        _convert_to_count(state.output_tokens) if is_final else None,
        _convert_to_count(state.reasoning_tokens) if is_final else None,
        metadata.provider,
        response_model or request_model,
        choice_count,
        state.has_multiple_model_calls if state.outputs else None,
    )
    if output_length.output_tokens is None and is_final:
        output_length.estimated_tokens = (
            sum(output.estimate_tokens() for output in state.outputs.values()) or None
        )

    outcome = reported_outcome
    if state.blocked:
        outcome = Outcome.FILTERED
    elif state.implied is not outcome:
        outcome = _select_worse_outcome(outcome, state.implied)
    if state.open_tool_calls:
        outcome = _select_worse_outcome(outcome, _TOOL_CALL_OUTCOME)
    for reason in state.upstream_reasons or ():
        if (upstream_outcome := get_outcome(reason, overrides)) is not Outcome.UNEXPECTED:
            outcome = _select_worse_outcome(outcome, upstream_outcome)
    is_unfinished = _has_unfinished_choice(state, request, len(reasons), end_reason, streamed)
    if (
        (outcome is _COMPLETE_OUTCOME or outcome is _TOOL_CALL_OUTCOME)
        and output_length.equals_cap()
        and not _is_closed_json(state)
    ):
        outcome = Outcome.TRUNCATED
    else:
        if is_unfinished and reasons:
            outcome = _classify_early_end(state, end_reason, streamed)
        elif is_unfinished and outcome in NORMAL_OUTCOMES:
            assumed_outcome = _assume_outcome(state, output_length, end_reason, overrides)
            outcome = _select_worse_outcome(
                outcome, assumed_outcome or _classify_early_end(state, end_reason, streamed)
            )
        if outcome is _COMPLETE_OUTCOME or outcome is _TOOL_CALL_OUTCOME:
            outcome = _inspect_output(state, request, output_length) or outcome

    input_tokens = _convert_to_count(state.input_tokens)
    if input_tokens is not None and state.cached_tokens:
        input_tokens += _convert_to_count(state.cached_tokens) or 0
    generation = Generation(
        outcome,
        reasons=tuple(reasons),
        provider=metadata.provider,
        request_model=request_model,
        response_model=response_model,
        cap=output_length.cap,
        configured_cap=metadata.configured_cap,
        input_tokens=input_tokens,
        output_tokens=output_length.output_tokens,
        reasoning_tokens=output_length.reasoning_tokens,
        streamed=streamed,
        endpoint=metadata.endpoint,
        prompt_version=metadata.prompt_version,
        response_id=_sanitize_response_id(state.response_id) if state.response_id else None,
        trace_id=metadata.trace_id,
        cap_known=request.cap_known,
        estimated_output_tokens=output_length.estimated_tokens,
        retry_of=metadata.retry_of,
    )
    if outcome in NORMAL_OUTCOMES:
        return generation
    is_truncated = outcome in TRUNCATED_OUTCOMES
    category = str.__str__(state.category or "") if outcome in DECLINED_OUTCOMES else ""
    random_id = os.urandom(8).hex() if is_truncated and streamed is not None else None
    outputs = _list_truncated_outputs(state, overrides)
    return msgspec.structs.replace(
        generation,
        cause=select_cause(outcome, output_length, request.cap_known, metadata.configured_cap, outputs),
        masked=is_truncated and reported_outcome in NORMAL_OUTCOMES,
        refusal_category=category if is_identifier(category) else None,
        generation_id=(generation.response_id or random_id) if is_truncated else None,
        unfinished_choices=_list_unfinished_choices(state) if reasons and choice_count > 1 else None,
    )


def _sanitize_model(model: str) -> str | None:
    """Return None if the response's `model` is a sentence or a URL with credentials instead of a name."""
    model = model[:MAX_NAME_LENGTH]  # Also converts a subclass to `str`.
    is_single_word = " " not in model and "/" not in model and model.isprintable()
    if is_single_word:
        return model
    return None if _FREE_TEXT.search(model) else sanitize_text(model)


def _sanitize_response_id(response_id: str) -> str | None:
    """Return `response_id` as an exact `str`, or None if it is not an identifier."""
    if len(response_id) > MAX_NAME_LENGTH or not response_id.isascii():
        return None
    return None if response_id.encode().strip(_RESPONSE_ID_CHARACTERS) else response_id[:]


def _interpret_reasons(
    state: ResponseState, provider: str | None, overrides: ReasonOverrides
) -> tuple[list[str], Outcome]:
    """Return the reasons to record, in choice order, and their most severe outcome."""
    reasons, worst_outcome = [], _COMPLETE_OUTCOME
    for choice_index in sorted(state.reasons) if len(state.reasons) > 1 else state.reasons:
        if reason := state.reasons[choice_index]:
            if type(reason) is not str:
                reason = str.__str__(reason)  # The value of an SDK's string enum.
            if reason.isdigit():
                reason = dict(find_quirks(provider, None).reason_codes).get(reason, reason)
            reason, outcome = interpret_reason(reason, overrides)
            reasons.append(reason)
            if outcome is not worst_outcome:
                worst_outcome = _select_worse_outcome(worst_outcome, outcome)
    return reasons, worst_outcome


def _select_worse_outcome(first_outcome: Outcome, second_outcome: Outcome) -> Outcome:
    is_first_worse = SEVERITY_BY_OUTCOME[first_outcome] > SEVERITY_BY_OUTCOME[second_outcome]
    return first_outcome if is_first_worse else second_outcome


def _get_fallback_cap(state: ResponseState, request: Request) -> int | None:
    """Return the cap of the model that responded. The response model may have a date suffix."""
    caps_by_model = {request.model or "": request.cap, **(request.fallback_caps or {})}
    model_names = [name for name in caps_by_model if (state.model or "").startswith(name)]
    return caps_by_model[max(model_names, key=len)] if model_names else request.cap


def _has_unfinished_choice(
    state: ResponseState, request: Request, finished_count: int, end_reason: EndReason, streamed: bool | None
) -> bool:
    """Return whether a choice has no stop reason. After an error, return whether no choice has one."""
    if not finished_count or state.implied is _FAILED_OUTCOME:
        return not finished_count
    if not streamed:
        return finished_count < len(state.reasons)
    expected_count = request.choices or 1
    if state.ended or end_reason is EOF:
        expected_count = min(expected_count, len(state.reasons))  # The server may ignore the requested count.
    return finished_count < expected_count


def _list_unfinished_choices(state: ResponseState) -> tuple[int, ...] | None:
    choice_indexes = sorted(state.reasons)
    return (
        tuple(
            position
            for position, choice_index in enumerate(choice_indexes)
            if not state.reasons[choice_index]
        )
        or None
    )


def _assume_outcome(
    state: ResponseState, length: OutputLength, end_reason: EndReason, overrides: ReasonOverrides
) -> Outcome | None:
    """Return the outcome of a complete response from a server that is known or configured to omit reasons."""
    if not (state.ended or (end_reason is EOF and state.output_tokens is not None)):
        return None
    omits_reason = find_quirks(length.provider, length.model).omits_stop_reason
    return overrides.get(MISSING_REASON, _COMPLETE_OUTCOME if omits_reason else None)


def _classify_early_end(state: ResponseState, end_reason: EndReason, streamed: bool | None) -> Outcome:
    if end_reason is CLIENT_CLOSED and not state.ended:
        return Outcome.ABANDONED
    has_transport_error = end_reason is TRANSPORT_ERROR and not state.ended
    return Outcome.INTERRUPTED if streamed or has_transport_error else Outcome.UNEXPECTED


def _is_closed_json(state: ResponseState) -> bool:
    return bool(state.outputs) and all(output.is_closed_json() for output in state.outputs.values())


def _inspect_output(state: ResponseState, request: Request, length: OutputLength) -> Outcome | None:
    """Return the outcome if the output contradicts a normal stop reason."""
    expects_json = request.expects_json and not request.may_stop_early
    has_output = False
    for output in state.outputs.values():
        has_output = has_output or output.has_output
        if (expects_json or output.has_non_text_output) and output.has_unterminated_json(
            include_text=expects_json
        ):
            return Outcome.TRUNCATED if length.compare_to_cap() == AT_CAP else Outcome.MALFORMED
    return Outcome.EMPTY if state.outputs and not (has_output or request.may_stop_early) else None


def _list_truncated_outputs(state: ResponseState, overrides: ReasonOverrides) -> list[OutputTail]:
    return [
        output
        for choice_index, output in state.outputs.items()
        if len(state.outputs) == 1
        or get_outcome(state.reasons.get(choice_index, ""), overrides) is Outcome.TRUNCATED
    ]


def _convert_to_count(value: float | None) -> int | None:
    """Return `value` as an int, or None if it is not a non-negative integer below `MAX_COUNT`."""
    if value is None or not 0.0 <= value < MAX_COUNT:
        return None
    return integer_value if (integer_value := int(value)) == value else None
