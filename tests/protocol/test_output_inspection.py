"""Tests what is derived from the output: empty outcomes, repetition, unterminated JSON and estimates."""

import json
import tracemalloc
from itertools import islice

import pytest

from otel_stopreason import classify, endpoint
from otel_stopreason._protocol.response_parser import ResponseParser
from otel_stopreason._protocol.state import Request
from tests.protocol.outputs import SENTENCE, WORDS, build_chat_stream
from tests.protocol.parsing import feed_chunks, route_path, split_by_size
from tests.support import payloads
from tests.support.exchanges import (
    CHAT,
    CONVERSE,
    DIALECTS,
    GEMINI,
    MESSAGES,
    RESPONSES,
    assert_fields,
    build_request,
    build_truncated_exchange,
    replay_exchange,
)

JSON_MODE = {"response_format": {"type": "json_object"}}
LONG_JSON = json.dumps([{"name": word, "note": 'a "}" \\'} for word in WORDS])
pytestmark = pytest.mark.usefixtures("telemetry")


def replay_generation(*arguments, **options):
    [generation] = replay_exchange(*arguments, **options)
    return generation


def build_arguments_delta(arguments, index=0):
    return {"tool_calls": [{"index": index, "function": {"arguments": arguments}}]}


@pytest.mark.parametrize(("text", "outcome"), [("", "empty"), (" \n", "empty"), ("0", "complete")])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_output_without_text_is_empty(dialect, text, outcome):
    path, stream_path, request, _, build_body, build_events = DIALECTS[dialect]
    body = build_body("completed", text=text)
    assert replay_generation(path, request | {"stream": False}, body).outcome == outcome
    assert (
        replay_generation(
            stream_path, request | {"stream": True}, build_events("completed", text=text, repeat=9)
        ).outcome
        == outcome
    )
    assert classify(body).outcome == outcome


@pytest.mark.parametrize(
    ("path", "settings", "response", "outcome"),
    [
        (CHAT, {}, payloads.build_chat_body(text=None, reasoning_content="Hm"), "empty"),
        (CHAT, {}, payloads.build_chat_body("tool_calls", text=None), "empty"),
        (CHAT, {}, payloads.build_chat_body(text=None, audio={"id": "a"}), "complete"),
        (CHAT, {}, payloads.build_chat_body(text=None, images=[{"type": "image_url"}]), "complete"),
        (CHAT, {"stop": ["\n"]}, payloads.build_chat_body(text=""), "complete"),
        (CHAT, {"prompt_logprobs": 0}, payloads.build_chat_body(text=""), "complete"),
        (CHAT, {}, [b"data: {invalid\n\n", *payloads.build_chat_events(text="")], "complete"),
        (CHAT, {"max_tokens": 64}, payloads.build_chat_body(output_tokens=64, text=""), "truncated"),
        (MESSAGES, {}, payloads.build_anthropic_events(block_type="thinking", repeat=9), "empty"),
        (MESSAGES, {}, payloads.build_anthropic_body("stop_sequence", content=[]), "stop_sequence"),
        (RESPONSES, {}, payloads.build_responses_body(items=[{"type": "reasoning"}]), "empty"),
        (RESPONSES, {}, payloads.build_responses_body(items=[{"type": "image_generation_call"}]), "complete"),
        (RESPONSES, {}, payloads.build_responses_events(items=[]), "complete"),
        (
            GEMINI,
            {},
            {"candidates": [{"content": {"parts": [{"inlineData": {}}]}, "finishReason": "STOP"}]},
            "complete",
        ),
    ],
)
def test_empty_outcome_depends_on_other_output_and_request(path, settings, response, outcome):
    assert replay_generation(path, build_request(**settings), response).outcome == outcome


@pytest.mark.parametrize("dialect", DIALECTS)
def test_truncated_loop_has_repetition_cause(dialect):
    path, request, chunks = build_truncated_exchange(dialect, stream=False, text=SENTENCE * 40)
    assert replay_generation(path, request, chunks).cause == classify(chunks[0]).cause == "repetition"
    # The last event of these dialects repeats the output.
    options = (
        {"text": SENTENCE * 40}
        if dialect in ("responses", "interactions")
        else {"text": SENTENCE, "repeat": 400}
    )
    assert replay_generation(*build_truncated_exchange(dialect, stream=True, **options)).cause == "repetition"
    assert (
        replay_generation(*build_truncated_exchange(dialect, stream=True, text="".join(WORDS))).cause
        == "requested_cap"
    )


@pytest.mark.parametrize("build_delta", [lambda text: {"reasoning_content": text}, build_arguments_delta])
def test_loop_in_reasoning_or_arguments_has_repetition_cause(build_delta):
    deltas = map(build_delta, split_by_size(SENTENCE * 200))
    assert (
        replay_generation(CHAT, build_request(900), build_chat_stream(deltas, "length", 900)).cause
        == "repetition"
    )


def test_loop_that_ended_before_truncation_is_not_cause():
    deltas = [{"content": text} for text in [SENTENCE] * 40 + WORDS[:60]]
    assert (
        replay_generation(CHAT, build_request(400), build_chat_stream(deltas, "length", 400)).cause
        == "requested_cap"
    )


def test_cap_mismatch_has_precedence_over_repetition():
    with endpoint("summary", cap=128):
        assert (
            replay_generation(*build_truncated_exchange("chat", False, text=SENTENCE * 40)).cause
            == "cap_mismatch"
        )


@pytest.mark.parametrize(("second_reason", "cause"), [("stop", "repetition"), ("length", "requested_cap")])
def test_repetition_requires_loop_in_every_truncated_choice(second_reason, cause):
    events = [
        payloads.build_chat_chunk({"content": text}, index=index)
        for word in WORDS[:40]
        for index, text in enumerate([SENTENCE, word])
    ]
    events += [
        payloads.build_chat_chunk({}, "length"),
        payloads.build_chat_chunk({}, second_reason, 1, usage={"completion_tokens": 128}),
    ]
    assert replay_generation(CHAT, build_request(64, n=2), events).cause == cause


@pytest.mark.parametrize("is_cumulative", [False, True])
@pytest.mark.parametrize(
    ("fragments", "cause"), [(WORDS[:60], "requested_cap"), ([" So", *[SENTENCE] * 40], "repetition")]
)
def test_cumulative_events_are_not_repetition(is_cumulative, fragments, cause):
    texts = (
        ["".join(fragments[: end_index + 1]) for end_index in range(len(fragments))]
        if is_cumulative
        else fragments
    )
    documents = [{"text": text, "meta_info": {"completion_tokens": 64}} for text in texts]
    documents[-1]["meta_info"]["finish_reason"] = {"type": "length"}
    request = {"sampling_params": {"max_new_tokens": 64}, "stream": True}
    assert replay_generation("/generate", request, list(map(payloads.encode_sse, documents))).cause == cause


@pytest.mark.parametrize(
    ("text", "settings", "output_tokens", "outcome"),
    [
        (LONG_JSON[:-1], JSON_MODE, 297, "truncated"),
        (LONG_JSON[:-1], JSON_MODE, 100, "malformed"),
        (LONG_JSON[:-1], {}, 100, "complete"),
        (LONG_JSON, JSON_MODE, 100, "complete"),
        (LONG_JSON, {}, 300, "complete"),
        ('```json\n{"a": "}"}\n```', {}, 300, "complete"),
        ('```json\n{"a": "}"', JSON_MODE, 100, "malformed"),
        ("[1] The first source says", {}, 300, "truncated"),
        ('{"a": 1} This means', {}, 300, "truncated"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_json_text_decides_between_complete_truncated_and_malformed(text, settings, output_tokens, outcome):
    stream = build_chat_stream(
        [{"content": fragment} for fragment in split_by_size(text)], "stop", output_tokens
    )
    for response in (stream, payloads.build_chat_body("stop", output_tokens, text=text)):
        generation = replay_generation(CHAT, build_request(300, **settings), response)
        assert_fields(generation, outcome=outcome, masked=outcome == "truncated")


def build_tool_call_exchanges(arguments):
    fragments = split_by_size(arguments, 3)
    anthropic_documents = payloads.build_anthropic_documents("tool_use")
    anthropic_documents[1:3] = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "input": {}}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"partial_json": fragment}}
            for fragment in fragments
        ),
    ]
    converse_events = payloads.build_converse_events("tool_use")
    converse_events[1:2] = [
        payloads.encode_aws_frame("contentBlockDelta", {"delta": {"toolUse": {"input": fragment}}})
        for fragment in fragments
    ]
    cohere_events = payloads.build_cohere_events("TOOL_CALL")
    cohere_events[1:2] = [
        payloads.encode_sse(
            {
                "type": "tool-call-delta",
                "delta": {"message": {"tool_calls": {"function": {"arguments": fragment}}}},
            }
        )
        for fragment in fragments
    ]
    interleaved_deltas = [
        build_arguments_delta(fragment, index) for fragment in fragments for index in (0, 1)
    ]
    output_item = {"type": "function_call", "call_id": "1", "arguments": arguments}
    return [
        (CHAT, payloads.build_chat_body("tool_calls", text=None, **build_arguments_delta(arguments))),
        (CHAT, build_chat_stream(interleaved_deltas, "tool_calls")),
        (RESPONSES, payloads.build_responses_events(items=[output_item])),
        (MESSAGES, list(map(payloads.encode_sse, anthropic_documents))),
        (f"{CONVERSE}-stream", converse_events),
        ("/v2/chat", cohere_events),
    ]


@pytest.mark.parametrize(
    ("arguments", "outcome"), [('{"city": "Os\\"lo}', "malformed"), ('{"city": "{"}', "tool_call")]
)
def test_unterminated_tool_arguments_below_cap_are_malformed(arguments, outcome):
    for path, response in build_tool_call_exchanges(arguments):
        assert replay_generation(path, build_request(1000), response).outcome == outcome, path


def test_unterminated_tool_arguments_with_estimate_at_cap_are_masked_truncation():
    deltas = map(build_arguments_delta, ['{"', "text", '":"', *WORDS[:61]])
    generation = replay_generation(CHAT, build_request(64), build_chat_stream(deltas, "tool_calls"))
    assert_fields(generation, outcome="truncated", masked=True, cause="requested_cap")


@pytest.mark.parametrize(
    ("cap", "cause"), [(200, "requested_cap"), (1024, None), (50, "cap_ignored"), (None, "provider_default")]
)
def test_stream_without_usage_has_estimate_and_only_supported_cause(cap, cause):
    generation = replay_generation(
        CHAT, build_request(cap), build_chat_stream([{"content": word} for word in WORDS[:200]], "length")
    )
    assert_fields(generation, cause=cause, output_tokens=None, estimated_output_tokens=200)


def test_stream_with_usage_has_no_estimate():
    assert (
        replay_generation(CHAT, build_request(), payloads.build_chat_events()).estimated_output_tokens is None
    )


@pytest.mark.parametrize(
    "text", ["word ", '{"a": "\N{GRINNING FACE}"}, ', "word " * 40 + "\N{GRINNING FACE}"]
)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_parser_retains_under_32_kb_during_long_stream(dialect, text):
    path, _, chunks = build_truncated_exchange(dialect, stream=True, text=text, repeat=4000)
    # Populates the caches before measuring.
    feed_chunks(ResponseParser(route_path(path).dialect, Request(stream=True)), chunks)
    tracemalloc.start()
    try:
        parser, peak_size = ResponseParser(route_path(path).dialect, Request(stream=True)), 0
        for chunk in islice(chunks, len(chunks) - 5):
            feed_chunks(parser, [chunk])
            peak_size = max(peak_size, tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert peak_size < 32_000
