"""Tests which exchanges are generations, and that other APIs' bodies are not buffered."""

import gzip
import json
import tracemalloc
from itertools import chain, repeat

import brotli
import pytest
import zstandard

from otel_stopreason import Outcome
from otel_stopreason._protocol.detection import expects_generation, is_generation
from otel_stopreason._protocol.request_parser import parse_request
from otel_stopreason._protocol.response_parser import CLIENT_CLOSED, EOF, TRANSPORT_ERROR
from otel_stopreason._protocol.routing import Router
from otel_stopreason._protocol.state import ResponseState
from tests.protocol.parsing import route_path
from tests.support import payloads
from tests.support.exchanges import (
    CHAT,
    DIALECTS,
    RESPONSES,
    assert_fields,
    build_truncated_exchange,
    replay_exchange,
)

UNKNOWN_HOST, PROVIDER_HOST = "llm.test", "api.openai.com"
MODEL_ONLY_REQUEST, PROMPT_REQUEST = {"model": "m"}, {"model": "m", "input": "Hi", "messages": []}
RECOGNIZED_STATE = {"recognized": True, "reasons": {0: "stop"}}
FAILED_STATE = {"implied": Outcome.FAILED}
COMPRESSORS = {
    "identity": bytes,
    "gzip": gzip.compress,
    "zstd": zstandard.compress,
    "br": lambda data: brotli.compress(data, quality=1),
}
LONG_TEXT = " ".join(str(number**3) for number in range(20_000))


@pytest.mark.parametrize(
    ("host", "path", "body", "state", "end_reason", "is_expected", "is_recorded"),
    [
        (UNKNOWN_HOST, CHAT, {}, {}, EOF, True, True),
        (UNKNOWN_HOST, CHAT, {}, RECOGNIZED_STATE | {"warm_up": True}, EOF, True, False),
        (UNKNOWN_HOST, RESPONSES, {}, RECOGNIZED_STATE, EOF, False, True),
        (UNKNOWN_HOST, RESPONSES, MODEL_ONLY_REQUEST, {}, EOF, False, False),
        (UNKNOWN_HOST, RESPONSES, MODEL_ONLY_REQUEST, FAILED_STATE, EOF, False, False),
        (UNKNOWN_HOST, RESPONSES, MODEL_ONLY_REQUEST, {}, TRANSPORT_ERROR, False, False),
        (UNKNOWN_HOST, RESPONSES, PROMPT_REQUEST, {"ended": True}, EOF, True, False),
        (UNKNOWN_HOST, RESPONSES, PROMPT_REQUEST, FAILED_STATE, EOF, True, True),
        (UNKNOWN_HOST, RESPONSES, PROMPT_REQUEST, {"pending": True}, EOF, True, True),
        (UNKNOWN_HOST, RESPONSES, PROMPT_REQUEST, {}, TRANSPORT_ERROR, True, True),
        (UNKNOWN_HOST, RESPONSES, PROMPT_REQUEST | {"stream": True}, {}, EOF, True, True),
        (PROVIDER_HOST, RESPONSES, MODEL_ONLY_REQUEST, {}, EOF, True, True),
        (UNKNOWN_HOST, "/api/chat", PROMPT_REQUEST, {}, CLIENT_CLOSED, False, False),
        (UNKNOWN_HOST, "/api/chat", PROMPT_REQUEST, FAILED_STATE, EOF, False, True),
        (UNKNOWN_HOST, "/api/chat", PROMPT_REQUEST, RECOGNIZED_STATE, EOF, False, True),
        ("bedrock-runtime.test", "/model/m/invoke", {"max_tokens": 9}, {}, EOF, False, False),
        ("bedrock-runtime.test", "/model/m/invoke", {"max_tokens": 9}, {}, CLIENT_CLOSED, False, True),
    ],
)
def test_detection_follows_table(host, path, body, state, end_reason, is_expected, is_recorded):
    route = route_path(path, host=host)
    request, _ = parse_request(route, json.dumps(body).encode())
    assert expects_generation(route, request) == is_expected
    assert is_generation(route, request, ResponseState(**state), end_reason) == is_recorded


@pytest.mark.parametrize(
    ("state", "is_recorded"), [({"recognized": True}, False), (RECOGNIZED_STATE, True), (FAILED_STATE, True)]
)
def test_exchange_with_unparsed_data_requires_reason_or_error(state, is_recorded):
    route = route_path(CHAT)
    request, _ = parse_request(route, None)
    assert is_generation(route, request, ResponseState(**state), EOF, has_unparsed_data=True) == is_recorded


@pytest.mark.parametrize(
    ("key", "scheme", "port", "name"),
    [
        ("llm.test:443", "https", None, "own"),
        ("llm.test:443", "https", 443, "own"),
        ("llm.test:80", "http", None, "own"),
        ("llm.test:443", "http", None, "llm.test"),
        ("llm.test", "https", 8443, "own"),
    ],
)
def test_providers_option_matches_default_port(key, scheme, port, name):
    assert Router({}, {key: "own"}, []).route("POST", scheme, "llm.test", port, CHAT).provider == name


def measure_peak_memory(*arguments, **options):
    replay_exchange(CHAT, {}, payloads.build_chat_body())  # Imports and caches are not measured.
    tracemalloc.start()
    try:
        assert replay_exchange(*arguments, **options) == []
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("path", ["/reports/generate", "/forms/7/responses", "/api/chat", "/model/7/invoke"])
@pytest.mark.parametrize(
    ("first_chunk", "chunk"),
    [
        (b'{"rows":[', b'{"a":1234},'),
        (b'{"image":"', b"AAAAAAAAAA"),
        (b"data: ", b"AAAAAAAAAA"),
        (b": a\n\n", b": 123456\n\n"),
    ],
)
def test_download_on_unconfirmed_route_is_not_buffered(telemetry, path, first_chunk, chunk):
    chunks = chain([first_chunk], repeat(chunk * 1000, 500))
    assert measure_peak_memory(path, {"model": "m", "prompt": "A cat", "input": "A cat"}, chunks) < 2**20
    assert telemetry.count_errors() == 0


@pytest.mark.parametrize("coding", ["gzip", "zstd", "br"])
def test_compressed_download_on_unconfirmed_route_is_not_decompressed(telemetry, coding):
    body = COMPRESSORS[coding](b'{"rows":"' + b"a" * 30_000_000)
    assert (
        measure_peak_memory("/reports/generate", {}, body, headers={"content-encoding": coding}) < 4 * 2**20
    )


@pytest.mark.parametrize("coding", ["identity", "gzip", "zstd"])
def test_upload_on_unconfirmed_route_is_not_decoded(telemetry, coding):
    body = COMPRESSORS[coding](b"year,total\n" + b"2026,1\n" * 4_000_000)
    assert measure_peak_memory("/reports/generate", body, {"saved": True}) < 4 * 2**20


@pytest.mark.parametrize("coding", COMPRESSORS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_large_generation_on_unknown_host_is_recorded(telemetry, dialect, stream, coding):
    path, request, chunks = build_truncated_exchange(dialect, stream, text=LONG_TEXT)
    prompt_field = route_path(path).dialect.prompt_fields[0]
    request = json.dumps({prompt_field: LONG_TEXT} | json.loads(request)).encode()
    request = request if coding == "br" else COMPRESSORS[coding](request)
    body = COMPRESSORS[coding](b"".join(chunks))
    [generation] = replay_exchange(path, request, body, headers={"content-encoding": coding})
    assert_fields(generation, outcome="truncated", cap=64, output_tokens=64)


@pytest.mark.parametrize(
    ("path", "request_body", "response"),
    [
        (
            "/generate",
            {"text": "Hi"},
            {"text": LONG_TEXT, "meta_info": {"finish_reason": {"type": "length"}}},
        ),
        ("/completion", {"prompt": "Hi"}, {"content": LONG_TEXT, "stop_type": "limit"}),
        ("/v1/chat", {"message": "Hi"}, {"text": LONG_TEXT, "finish_reason": "MAX_TOKENS"}),
        ("/model/m/invoke", {"prompt": "Hi"}, {"generation": LONG_TEXT, "stop_reason": "length"}),
    ],
    ids=["SGLang", "llama.cpp", "Cohere v1", "Llama"],
)
def test_large_generation_that_starts_with_text_is_recorded(telemetry, path, request_body, response):
    [generation] = replay_exchange(path, request_body, response)
    assert generation.outcome == "truncated"
