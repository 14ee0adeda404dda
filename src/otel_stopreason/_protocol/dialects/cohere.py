"""Cohere's chat (v1 and v2) and generate."""

from typing import Any

from otel_stopreason._generation import Outcome
from otel_stopreason._protocol.dialects.base import (
    ContentPart,
    DetectionRule,
    Dialect,
    PathRule,
    Provider,
    append_content,
    get_object,
    is_json_format,
    join_text_parts,
)
from otel_stopreason._protocol.dialects.openai_chat import CHAT
from otel_stopreason._protocol.json_decoding import Json, Parser, PartialSchema
from otel_stopreason._protocol.state import Request, ResponseState, select_cap

_V1_EVENT_TYPES = ("stream-start", "text-generation", "stream-end")
_V2_EVENT_PREFIXES = ("message-", "content-", "tool-call-", "tool-plan-")


class _Request(PartialSchema):
    model: str | None = None
    max_tokens: int | None = None
    stream: bool | None = None
    response_format: Any = None
    stop_sequences: Any = None
    end_sequences: Any = None


class _Tokens(PartialSchema):
    input_tokens: float | None = None
    output_tokens: float | None = None
    reasoning_tokens: float | None = None


class _Usage(PartialSchema):
    tokens: _Tokens | None = None
    billed_units: _Tokens | None = None


class _Function(PartialSchema):
    arguments: Any = None


class _ToolCall(PartialSchema):
    function: _Function | None = None


class _Message(PartialSchema):
    content: list[ContentPart] | ContentPart | None = None
    tool_plan: Any = None
    tool_calls: list[_ToolCall] | _ToolCall | None = None


class _Response(PartialSchema):
    """The schema of a response body or a stream event, in API v1 or v2."""

    id: Any = None
    response_id: str | None = None
    type: str | None = None
    event_type: str | None = None
    index: int | None = None
    is_finished: bool | None = None
    finish_reason: str | None = None
    text: str | None = None
    message: _Message | str | None = None
    tool_calls: list[PartialSchema] | None = None
    search_queries: list[PartialSchema] | None = None
    usage: _Usage | None = None
    meta: _Usage | None = None
    error: Any = None
    choices: list[PartialSchema] | None = None
    generations: "list[_Response] | None" = None
    delta: "_Response | None" = None
    response: "_Response | None" = None


_decode_request = Parser(_Request, strict=False).parse
_decode_response = Parser(_Response).parse


def _parse_request(data: Json) -> Request:
    body = _decode_request(data)
    return Request(
        body.model,
        select_cap(body.max_tokens),
        body.stream,
        expects_json=is_json_format(body.response_format),
        may_stop_early=bool(body.stop_sequences or body.end_sequences) or body.max_tokens == 0,
    )


def _parse_response(state: ResponseState, data: Json) -> None:
    response = _decode_response(data)
    if response.choices is not None:  # Writer serves Chat Completions on /v1/chat.
        CHAT.parse_event(state, data)
        return
    _parse_fields(state, response, response.index)
    if (
        response.response
        and response.finish_reason
        and (response.response.text or response.response.generations)
    ):
        state.outputs.clear()  # The last v1 event repeats the output.
    if nested_response := response.delta or response.response:
        _parse_fields(state, nested_response, response.index)
    is_v1_event = response.is_finished is not None and (response.event_type or response.text is not None)
    if is_v1_event or response.type == "message-start":
        state.recognized = True
    state.ended = response.type == "message-end" or response.event_type == "stream-end"


def _parse_fields(state: ResponseState, response: _Response, block_index: int | None) -> None:
    state.set_identifiers(None, response.response_id or response.id)
    for index, choice in enumerate(response.generations or [response]):
        if choice.finish_reason:
            state.set_stop_reason(choice.finish_reason, index)
        if choice.text is not None:
            state.get_output(index).append_text(choice.text)
    if response.tool_calls:
        state.add_tool_call(state.get_output())
    if response.search_queries and not response.text:  # The output of a `search_queries_only` request.
        state.get_output().add_non_text_output()
    if response.error and not response.finish_reason:
        state.mark_failed()
    if isinstance(message := response.message, _Message):
        output = state.get_output()
        output.append_text(message.tool_plan, "reasoning")
        append_content(
            output, [message.content] if isinstance(message.content, ContentPart) else message.content
        )
        tool_calls = [message.tool_calls] if isinstance(message.tool_calls, _ToolCall) else message.tool_calls
        for index, tool_call in enumerate(tool_calls or (), block_index or 0):
            state.add_tool_call(output)
            output.append_arguments(tool_call.function and tool_call.function.arguments, index)
    if usage := response.usage or response.meta:
        for token_counts in filter(None, (usage.billed_units, usage.tokens)):
            state.set_usage(
                token_counts.input_tokens, token_counts.output_tokens, token_counts.reasoning_tokens
            )


def _extract_text(body: Any) -> str:
    choice = (body.get("generations") or [body])[0]
    return join_text_parts(choice.get("text") or (choice.get("message") or {}).get("content"))


def _matches_body(body: dict[str, Any]) -> bool:
    usage = get_object(body, "usage") or get_object(body, "meta")
    return "tokens" in usage or "billed_units" in usage or ("finish_reason" in body and "message" in body)


def _matches_event(document: dict[str, Any]) -> bool:
    return document.get("event_type") in _V1_EVENT_TYPES or str(document.get("type")).startswith(
        _V2_EVENT_PREFIXES
    )


COHERE = Dialect(
    name="cohere",
    paths=tuple(PathRule(path, DetectionRule.RESPONSE) for path in ("/v2/chat", "/v1/chat", "/v1/generate")),
    parse_request=_parse_request,
    parse_body=_parse_response,
    parse_event=_parse_response,
    extract_text=_extract_text,
    reasons={
        Outcome.COMPLETE: "complete",
        Outcome.TOOL_CALL: "tool_call",
        Outcome.CONTEXT_EXCEEDED: "error_limit",
        Outcome.FILTERED: "error_toxic",
        Outcome.FAILED: "timeout",
        Outcome.ABANDONED: "user_cancel",
    },
    providers=(Provider("cohere", ("cohere.com", "cohere.ai")),),
    prompt_fields=("messages", "message", "prompt"),
    context_fields=("tools", "documents", "preamble", "chat_history"),
    response_marker=rb'"(?:generation_id|finish_reason)"\s*:|"role"\s*:\s*"assistant"',
    streams_json_lines=True,
    matches_body=_matches_body,
    matches_event=_matches_event,
)
