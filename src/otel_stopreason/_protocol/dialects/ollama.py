"""Ollama's native chat and generate."""

from typing import Any

from otel_stopreason._generation import Outcome
from otel_stopreason._protocol.dialects.base import (
    MAX_EMPTY_OUTPUT_TOKENS,
    DetectionRule,
    Dialect,
    PathRule,
    Provider,
    get_object,
)
from otel_stopreason._protocol.json_decoding import Json, Parser, PartialSchema
from otel_stopreason._protocol.state import Request, ResponseState, select_cap


class _Options(PartialSchema):
    num_predict: int | None = None
    stop: Any = None


class _Request(PartialSchema):
    model: str | None = None
    options: _Options | None = None
    stream: bool | None = None
    format: PartialSchema | str | None = None


class _Message(PartialSchema):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[PartialSchema] | None = None
    images: Any = None
    image: Any = None


class _Response(_Message):
    model: str | None = None
    message: _Message | None = None
    response: str | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: float | None = None
    eval_count: float | None = None
    error: Any = None


_decode_request = Parser(_Request, strict=False).parse
_decode_response = Parser(_Response).parse


def _parse_request(data: Json) -> Request:
    body = _decode_request(data)
    options = body.options or _Options()
    return Request(
        body.model,
        select_cap(options.num_predict),
        stream=body.stream is not False,
        expects_json=bool(body.format),
        may_stop_early=bool(options.stop),
    )


def _parse_event(state: ResponseState, data: Json) -> None:
    response = _decode_response(data)
    if response.error:
        state.mark_failed()
    has_content = response.message is not None or response.response is not None
    if response.done_reason is None and (response.done is None or not (response.model and has_content)):
        return  # Applications' own /api/chat routes also send `done` and `model`.
    state.set_identifiers(response.model)
    state.set_stop_reason(response.done_reason)
    state.ended = bool(response.done)
    state.warm_up = response.done_reason in ("load", "unload")
    state.set_usage(response.prompt_eval_count, response.eval_count)
    if has_content:
        output, message = state.get_output(), response.message or response
        output.append_text(message.thinking, "reasoning")
        output.append_text(message.content or response.response)
        if message.tool_calls:
            state.add_tool_call(output)
        if message.images or message.image:
            output.add_non_text_output()


def _parse_body(state: ResponseState, data: Json) -> None:
    _parse_event(state, data)
    if state.recognized and not (state.ended or state.stopped):
        state.imply_outcome(Outcome.INTERRUPTED)  # The server aborted the generation, and sent `done: false`.


def _extract_text(body: Any) -> str:
    return (body.get("message") or {}).get("content") or body.get("response") or ""


def _matches_body(body: dict[str, Any]) -> bool:
    return "done_reason" in body or "eval_count" in body


def _matches_event(document: dict[str, Any]) -> bool:
    """Return whether `document` is not `done`, or counts output tokens that it does not contain."""
    if document.get("done") is not True:
        return document.get("done") is False
    message, token_count = get_object(document, "message") or document, document.get("eval_count")
    has_output = any(message.get(key) for key in ("content", "response", "thinking", "tool_calls"))
    return not has_output and isinstance(token_count, int | float) and token_count > MAX_EMPTY_OUTPUT_TOKENS


OLLAMA = Dialect(
    name="ollama",
    paths=(PathRule("/api/chat", DetectionRule.RESPONSE), PathRule("/api/generate", DetectionRule.RESPONSE)),
    parse_request=_parse_request,
    parse_body=_parse_body,
    parse_event=_parse_event,
    extract_text=_extract_text,
    providers=(Provider("ollama", ("ollama.com",)),),
    default_provider="ollama",
    default_port=11434,
    prompt_fields=("messages", "prompt"),
    context_fields=("system", "tools", "images", "context", "suffix"),
    response_marker=rb'^\{"model":"[^"]*",(?:"remote_\w+":"[^"]*",)*"created_at":"[^"]*","(?:message|response)"',
    streams_json_lines=True,
    matches_body=_matches_body,
    matches_event=_matches_event,
)
