"""OpenAI Responses, over HTTP and over a WebSocket."""

import re
from typing import Any

from msgspec import UNSET, UnsetType

from otel_stopreason._errors import ParseError
from otel_stopreason._generation import Outcome
from otel_stopreason._protocol.dialects.base import (
    DetectionRule,
    Dialect,
    MessageType,
    PathRule,
    WebSocketMessage,
    WebSocketProtocol,
    is_json_format,
    join_text_parts,
)
from otel_stopreason._protocol.json_decoding import Json, Parser, PartialSchema
from otel_stopreason._protocol.output_tail import OutputTail
from otel_stopreason._protocol.state import Request, ResponseState, is_populated, select_cap

# The items that the application must run or approve. The server runs all other tools.
_CLIENT_TOOL_CALLS = frozenset(
    {
        "function_call",
        "custom_tool_call",
        "computer_call",
        "local_shell_call",
        "shell_call",
        "apply_patch_call",
        "mcp_approval_request",
    }
)
_POLICY_ERROR_CODES = frozenset(
    {"bio_policy", "cyber_policy", "misalignment_policy_violation", "image_content_policy_violation"}
)
_TERMINAL_EVENTS = frozenset(
    {"response.completed", "response.incomplete", "response.failed", "response.cancelled"}
)
_REASONING_DELTAS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
_ACKNOWLEDGEMENT_TYPE_PREFIXES = (
    "response.steer.accepted",
    "response.steer.failed",
    "response.inject.",
    "content_part_",
)
_MESSAGE_TYPES = {
    "response.create": MessageType.REQUEST,
    "response.steer": MessageType.STEER,
    "response.created": MessageType.STARTED,
    "error": MessageType.ERROR,
    **dict.fromkeys(_TERMINAL_EVENTS, MessageType.TERMINAL),
}


class _CacheOptions(PartialSchema):
    prewarm: bool | None = None


class _Format(PartialSchema):
    type: Any = None


class _TextOptions(PartialSchema):
    format: _Format | None = None


class _Request(PartialSchema):
    model: str | None = None
    max_output_tokens: int | None = None
    stream: bool | None = None
    background: bool | None = None
    generate: bool | None = None
    prompt_cache_options: _CacheOptions | None = None
    previous_response_id: str | None = None
    text: _TextOptions | str | None = None


class _Part(PartialSchema):
    type: str | None = None
    text: str | None = None


class _Item(PartialSchema):
    type: str | None = None
    call_id: str | None = None
    execution: str | None = None
    content: list[_Part] | str | None = None
    summary: list[_Part | str] | str | None = None
    arguments: Any = None
    input: Any = None


class _Details(PartialSchema):
    reason: str | None = None
    reasoning_tokens: float | None = None


class _Usage(PartialSchema):
    input_tokens: float | None = None
    output_tokens: float | None = None
    output_tokens_details: _Details | None = None


class _Response(PartialSchema):
    id: Any = None
    object: Any = None
    model: str | None = None
    status: str | None = None
    incomplete_details: _Details | None = None
    error: Any = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    max_output_tokens: int | UnsetType | None = UNSET
    text: _TextOptions | str | None = None


class _Event(PartialSchema):
    type: str | None = None
    response: _Response | None = None
    item: _Item | None = None
    delta: Any = None
    output_index: int | None = None
    error: Any = None
    code: Any = None


class _WebSocketSettings(PartialSchema):
    """The settings that a request sends and its response repeats."""

    id: str | None = None
    model: Any = None
    max_output_tokens: Any = UNSET
    previous_response_id: Any = None
    generate: Any = None
    prompt_cache_options: Any = None
    text: Any = None


class _WebSocketMessage(_WebSocketSettings):
    type: str = ""
    stream_id: str | None = None
    response: _WebSocketSettings | None = None
    sequence_number: Any = None
    status: Any = None


_decode_request = Parser(_Request, strict=False).parse
_decode_response = Parser(_Response).parse
_decode_event = Parser(_Event).parse
_decode_websocket_message = Parser(_WebSocketMessage).parse


def _expects_json(options: _TextOptions | str | None) -> bool:
    return isinstance(options, _TextOptions) and is_json_format(options.format and options.format.type)


def _parse_request(data: Json) -> Request:
    body = _decode_request(data)
    return Request(
        body.model,
        select_cap(body.max_output_tokens),
        body.stream,
        background=body.background,
        warm_up=body.generate is False
        or bool(body.prompt_cache_options and body.prompt_cache_options.prewarm),
        expects_json=_expects_json(body.text),
        previous_response_id=body.previous_response_id,
    )


def _parse_body(state: ResponseState, data: Json) -> None:
    response = _decode_response(data)
    _parse_response(state, response)
    # Survey and ticket APIs also have `/responses` with a `status`, and may have a `model`.
    has_generation_fields = state.output_tokens is not None or (
        response.model and response.output is not None
    )
    state.recognized &= bool(
        response.object == "response" or has_generation_fields or response.incomplete_details
    )


def _parse_event(state: ResponseState, data: Json) -> None:
    event = _decode_event(data)
    event_type = event.type or ""
    if event_type in _TERMINAL_EVENTS:
        state.ended = True
        state.reasons.clear()
        state.set_stop_reason(event_type.removeprefix("response."))  # Some servers omit the status.
    if event.response:
        _parse_response(state, event.response)
    elif event_type == "response.output_text.delta":
        state.get_output().append_text(event.delta)
    elif event_type in _REASONING_DELTAS:
        state.get_output().append_text(event.delta, "reasoning")
    elif event_type == "response.function_call_arguments.delta":
        state.get_output().append_arguments(event.delta, event.output_index)
    elif event_type == "response.custom_tool_call_input.delta":
        state.get_output().append_text(event.delta, "tool_input")
    elif event.item and event_type == "response.output_item.done":
        _parse_items(state, [event.item])  # The terminal event may not repeat the output.
    elif event_type == "response.refusal.done":
        state.imply_outcome(Outcome.REFUSED)
    elif event_type == "error" or is_populated(event.error):
        _parse_error(state, event.error or {"code": event.code})
    elif event.delta and event_type.endswith(".delta"):
        state.get_output().add_non_text_output()


def _parse_error(state: ResponseState, error: object) -> None:
    state.mark_failed()
    error_code = str(error.get("code")) if isinstance(error, dict) else None
    if error_code in _POLICY_ERROR_CODES:
        state.blocked, state.category = True, error_code


def _parse_response(state: ResponseState, response: _Response) -> None:
    state.set_identifiers(response.model, response.id)
    if reason := (response.incomplete_details and response.incomplete_details.reason) or response.status:
        state.set_stop_reason(reason)
        state.pending = not state.stopped
    if response.max_output_tokens is not UNSET:
        cap = select_cap(response.max_output_tokens)
        state.echoed_request = Request(cap=cap, expects_json=_expects_json(response.text))
    if response.error and is_populated(response.error):
        _parse_error(state, response.error)
    if response.output is not None:
        _parse_items(state, response.output)
    if usage := response.usage:
        token_details = usage.output_tokens_details
        state.set_usage(
            usage.input_tokens, usage.output_tokens, token_details.reasoning_tokens if token_details else None
        )


def _parse_items(state: ResponseState, items: list[_Item]) -> None:
    """Replace the deltas with `items`, because a resumed stream or a WebSocket omits some deltas."""
    output = state.get_output()
    # The final items may omit a truncated tool call. Items without text do not replace deltas.
    if any(item.content or item.summary or item.arguments or item.input for item in items):
        output.discard_text()
    for index, item in enumerate(items):
        if item.type == "reasoning":
            output.has_reasoning = True
            parts = item.content or item.summary
            for part in parts if isinstance(parts, list) else [parts]:
                output.append_text(part.text if isinstance(part, _Part) else part, "reasoning")
        elif item.type in _CLIENT_TOOL_CALLS or item.execution == "client":
            output.add_non_text_output()
            output.append_arguments(item.arguments, index)
            output.append_text(item.input, "tool_input")
            if state.open_tool_calls is None:
                state.open_tool_calls = set()
            state.open_tool_calls.add(item.call_id)
        elif item.call_id and state.open_tool_calls and str(item.type).endswith("_output"):
            state.open_tool_calls.discard(item.call_id)  # The provider's hosted shell executed the tool call.
        elif item.content is not None:
            _parse_content(state, output, item.content)
        elif item.type != "mcp_list_tools":
            output.add_non_text_output()


def _parse_content(state: ResponseState, output: OutputTail, content: list[_Part] | str) -> None:
    for part in [_Part(text=content)] if isinstance(content, str) else content:
        if part.type == "refusal":
            state.imply_outcome(Outcome.REFUSED)
        elif part.text is None:
            output.add_non_text_output()
        else:
            output.append_text(part.text)


def _parse_websocket_message(data: bytes) -> WebSocketMessage:
    try:
        body = _decode_websocket_message(data)
    except ParseError:
        return WebSocketMessage()
    message_type = _MESSAGE_TYPES.get(body.type, MessageType.OTHER)
    if body.type.startswith(_ACKNOWLEDGEMENT_TYPE_PREFIXES):
        message_type = MessageType.ACKNOWLEDGEMENT
    settings = body.response or body  # Gateways also accept a request that is nested in `response`.
    message = WebSocketMessage(
        message_type,
        stream_id=body.stream_id or None,
        response_id=settings.id,
        previous_response_id=settings.previous_response_id,
        has_response=body.response is not None,
        cap=settings.max_output_tokens,
        is_in_stream=body.sequence_number is not None,
        status=body.status,
    )
    if message_type is MessageType.REQUEST:
        setting_pairs = ((name, getattr(settings, name)) for name in _WebSocketSettings.__struct_fields__)
        message.request_body = {name: None if value is UNSET else value for name, value in setting_pairs}
    return message


def _unwrap_request(message: dict[str, Any]) -> dict[str, Any]:
    nested_request = message.get("response")
    return nested_request if isinstance(nested_request, dict) else message


def _extract_text(body: Any) -> str:
    messages = [item for item in body.get("output") or () if item.get("type") == "message"]
    return "".join(join_text_parts(message.get("content")) for message in messages)


def _matches_body(body: dict[str, Any]) -> bool:
    return "status" in body and (
        "output" in body or "incomplete_details" in body or body.get("object") == "response"
    )


RESPONSES = Dialect(
    name="responses",
    paths=(PathRule("/responses", DetectionRule.MODEL),),
    parse_request=_parse_request,
    parse_body=_parse_body,
    parse_event=_parse_event,
    extract_text=_extract_text,
    reasons={
        Outcome.COMPLETE: "completed",
        Outcome.PAUSED: "steered",
        Outcome.TRUNCATED: "max_output_tokens max_messages reasoning_deadline_exceeded incomplete",
        Outcome.FAILED: "failed",
        Outcome.ABANDONED: "cancelled",
    },
    model_pattern=r"/deployments/([^/]+)/",
    prompt_fields=("input",),
    context_fields=("instructions", "tools", "prompt", "conversation"),
    user_fields=("user", "safety_identifier"),
    response_marker=rb'"object"\s*:\s*"response"|"id"\s*:\s*"resp_|"type"\s*:\s*"(?:response\.|output_text")',
    job_collection="responses",
    websocket=WebSocketProtocol(
        re.compile(rb'r(?:esponse(?:"\s*:|\.(?:output_item|refusal)\.done)|ror\b)'),
        _parse_websocket_message,
        _unwrap_request,
    ),
    matches_body=_matches_body,
    matches_event=lambda document: str(document.get("type")).startswith("response."),
)
