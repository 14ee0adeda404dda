"""Replays one exchange through the instrumentation, without a socket."""

import json

import httpx2

from otel_stopreason import watch
from tests.support import payloads

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GEMINI, INTERACTIONS = "/v1beta/models/asked:generateContent", "/v1beta/interactions"
GEMINI_STREAM = "/v1beta/models/asked:streamGenerateContent"
CONVERSE, INVOKE = "/model/asked/converse", "/model/asked/invoke"


def build_request(cap=None, **extra_fields):
    return {"model": "asked", **({} if cap is None else {"max_tokens": cap}), **extra_fields}


# name: (path, stream path, request with a cap of 64, truncation reason, body builder, events builder)
DIALECTS = {
    "chat": (CHAT, CHAT, build_request(64), "length", payloads.build_chat_body, payloads.build_chat_events),
    "responses": (
        RESPONSES,
        RESPONSES,
        build_request(max_output_tokens=64),
        "incomplete",
        payloads.build_responses_body,
        payloads.build_responses_events,
    ),
    "anthropic": (
        MESSAGES,
        MESSAGES,
        build_request(64),
        "max_tokens",
        payloads.build_anthropic_body,
        payloads.build_anthropic_events,
    ),
    "gemini": (
        GEMINI,
        GEMINI_STREAM,
        {"generationConfig": {"maxOutputTokens": 64}},
        "MAX_TOKENS",
        payloads.build_gemini_body,
        payloads.build_gemini_events,
    ),
    "interactions": (
        INTERACTIONS,
        INTERACTIONS,
        build_request(generation_config={"max_output_tokens": 64}),
        "incomplete",
        payloads.build_interactions_body,
        payloads.build_interactions_events,
    ),
    "converse": (
        CONVERSE,
        f"{CONVERSE}-stream",
        {"inferenceConfig": {"maxTokens": 64}},
        "max_tokens",
        payloads.build_converse_body,
        payloads.build_converse_events,
    ),
    "invoke": (
        INVOKE,
        f"{INVOKE}-with-response-stream",
        {"max_tokens": 64},
        "max_tokens",
        payloads.build_anthropic_body,
        payloads.build_invoke_events,
    ),
    "cohere": (
        "/v2/chat",
        "/v2/chat",
        build_request(64),
        "MAX_TOKENS",
        payloads.build_cohere_body,
        payloads.build_cohere_events,
    ),
    "ollama": (
        "/api/chat",
        "/api/chat",
        build_request(options={"num_predict": 64}),
        "length",
        payloads.build_ollama_body,
        payloads.build_ollama_events,
    ),
}


def build_truncated_exchange(dialect, stream, **options):
    """Return the path, request body and response chunks of a generation truncated at 64 tokens."""
    path, stream_path, request, reason, build_body, build_events = DIALECTS[dialect]
    request = json.dumps(request | {"stream": stream}).encode()
    if stream:
        return stream_path, request, build_events(reason, 64, **options)
    return path, request, [json.dumps(build_body(reason, 64, **options)).encode()]


def replay_exchange(
    path, request, response, *, method="POST", host="llm.test", headers=None, close_after_chunks=None
):
    """Return the generations of one call. `response` is a document, bytes, or an iterable of chunks.

    With `close_after_chunks`, the client closes the response after that many chunks.
    """
    if isinstance(response, dict):
        response = json.dumps(response).encode()
    chunks = [response] if isinstance(response, bytes) else response
    content = json.dumps(request).encode() if isinstance(request, dict) else request
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=iter(chunks), headers=headers))
    with (
        watch() as generations,
        httpx2.Client(transport=transport) as client,
        client.stream(method, f"https://{host}{path}", content=content) as stream,
    ):
        for chunk_count, _ in enumerate(stream.iter_raw(), 1):
            if chunk_count == close_after_chunks:
                break
    return generations


def assert_fields(generation, **expected):
    actual = {name: getattr(generation, name) for name in expected}
    assert actual == expected, f"expected {expected}, got {actual}"
