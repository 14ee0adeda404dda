"""Mock provider responses for each dialect: an output truncated at a cap of 64."""

import json

from tests.integration import call_styles
from tests.support import payloads
from tests.support.provider import HANG, json_response, stream_response

TRUNCATED_FIELDS = {
    "outcome": "truncated",
    "cause": "requested_cap",
    "masked": False,
    "cap": 64,
    "output_tokens": 64,
    "input_tokens": 10,
    "request_model": "asked",
}
"""The expected `Generation` fields for `build_truncated_response`."""

_SSE_CONTENT_TYPE, _AWS_CONTENT_TYPE, _NDJSON_CONTENT_TYPE = (
    "text/event-stream",
    "application/vnd.amazon.eventstream",
    "application/x-ndjson",
)


def _build_legacy_body(reason, output_tokens):
    choices = [{"index": 0, "text": payloads.TEXT, "finish_reason": reason}]
    body = payloads.build_chat_body(output_tokens=output_tokens)
    return body | {"object": "text_completion", "choices": choices}


def _build_legacy_events(reason, output_tokens):
    delta_event = payloads.encode_sse(_build_legacy_body(None, output_tokens) | {"usage": None})
    return [
        delta_event,
        delta_event,
        payloads.encode_sse(_build_legacy_body(reason, output_tokens)),
        payloads.DONE,
    ]


def _build_cohere_v1_body(reason, output_tokens):
    metadata = {"tokens": {"input_tokens": 10, "output_tokens": output_tokens}}
    return {"text": payloads.TEXT, "generation_id": "co1", "finish_reason": reason, "meta": metadata}


def _build_cohere_v1_events(reason, output_tokens):
    response = _build_cohere_v1_body(reason, output_tokens)
    events = [
        {"is_finished": False, "event_type": "stream-start", "generation_id": "co1"},
        {"is_finished": False, "event_type": "text-generation", "text": payloads.TEXT},
        {"is_finished": True, "event_type": "stream-end", "finish_reason": reason, "response": response},
    ]
    return [json.dumps(event).encode() + b"\n" for event in events]


# dialect: (body builder, event builder, content type of a stream, *arguments of both builders)
_BUILDERS_BY_DIALECT = {
    "chat": (payloads.build_chat_body, payloads.build_chat_events, _SSE_CONTENT_TYPE, "length", 64),
    "legacy": (_build_legacy_body, _build_legacy_events, _SSE_CONTENT_TYPE, "length", 64),
    "responses": (
        *(payloads.build_responses_body, payloads.build_responses_events, _SSE_CONTENT_TYPE),
        *("incomplete", 64, "max_output_tokens"),
    ),
    "messages": (
        payloads.build_anthropic_body,
        payloads.build_anthropic_events,
        _SSE_CONTENT_TYPE,
        "max_tokens",
        64,
    ),
    "gemini": (payloads.build_gemini_body, payloads.build_gemini_events, _SSE_CONTENT_TYPE, "MAX_TOKENS", 64),
    "interactions": (
        payloads.build_interactions_body,
        payloads.build_interactions_events,
        _SSE_CONTENT_TYPE,
        "incomplete",
        64,
    ),
    "converse": (
        payloads.build_converse_body,
        payloads.build_converse_events,
        _AWS_CONTENT_TYPE,
        "max_tokens",
        64,
    ),
    "invoke": (
        payloads.build_anthropic_body,
        payloads.build_invoke_events,
        _AWS_CONTENT_TYPE,
        "max_tokens",
        64,
    ),
    "cohere": (payloads.build_cohere_body, payloads.build_cohere_events, _SSE_CONTENT_TYPE, "MAX_TOKENS", 64),
    "cohere-v1": (_build_cohere_v1_body, _build_cohere_v1_events, _NDJSON_CONTENT_TYPE, "MAX_TOKENS", 64),
    "ollama": (payloads.build_ollama_body, payloads.build_ollama_events, _NDJSON_CONTENT_TYPE, "length", 64),
}


def build_truncated_response(dialect, stream):
    build_body, build_events, content_type, *arguments = _BUILDERS_BY_DIALECT[dialect.removeprefix("beta-")]
    if stream:
        return stream_response(build_events(*arguments), content_type)
    return json_response(build_body(*arguments))


def build_partial_stream(dialect, *trailing_chunks):
    """Return a stream in which `trailing_chunks` replace all chunks after the first text delta."""
    response = build_truncated_response(dialect, True)
    # InvokeModel encodes its text in base64, so the search also stops at the fourth chunk.
    last_index = next(
        index for index, chunk in enumerate(response.body) if payloads.TEXT.encode() in chunk or index == 3
    )
    return stream_response([*response.body[: last_index + 1], *trailing_chunks], response.content_type)


def build_response_for_style(dialect, style):
    if style in call_styles.ABANDONING_STYLES:
        return build_partial_stream(dialect, HANG)
    return build_truncated_response(dialect, style in call_styles.STREAM_STYLES)
