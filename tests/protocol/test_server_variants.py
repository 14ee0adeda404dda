"""Tests variants of server formats that can cause a wrong outcome, cause or count."""

import json
from itertools import accumulate

import pytest

from otel_stopreason import classify, text_or_raise
from tests.protocol.outputs import SENTENCE, WORDS, build_chat_stream
from tests.protocol.parsing import split_by_size
from tests.support import payloads
from tests.support.exchanges import (
    CHAT,
    INVOKE,
    MESSAGES,
    RESPONSES,
    assert_fields,
    build_request,
    replay_exchange,
)

DASHSCOPE_PATH = "/api/v1/services/aigc/text-generation/generation"
PROSE = "".join(WORDS[:100])
pytestmark = pytest.mark.usefixtures("telemetry")


def assert_generation(path, request, response, **expected):
    """Check a body, or a stream both as complete events and in chunks of 7 bytes."""
    is_stream = isinstance(response, list)
    for response_variant in [response, split_by_size(b"".join(response))] if is_stream else [response]:
        [generation] = replay_exchange(path, request, response_variant)
        assert_fields(generation, **expected)


def encode_dashscope_events(messages, reason, pending_reason="null"):
    choices = [{"message": message, "finish_reason": pending_reason} for message in messages]
    choices[-1]["finish_reason"] = reason
    documents = [{"output": {"choices": [choice]}, "usage": {"output_tokens": 100}} for choice in choices]
    return [
        b"id:1\nevent:result\n:HTTP_STATUS/200\ndata:%s\n\n" % json.dumps(item).encode() for item in documents
    ]


def encode_sglang_event(text, reason=None, token_count=100, **extra_fields):
    meta_info = {"completion_tokens": token_count, "finish_reason": reason}
    return payloads.encode_sse({"text": text, "meta_info": meta_info, **extra_fields})


def test_body_with_message_and_empty_delta_is_complete():
    body = payloads.build_chat_body()
    body["choices"][0]["delta"] = {"role": "assistant", "content": ""}
    assert_generation(CHAT, build_request(), body, outcome="complete")
    assert_generation(CHAT, build_request(), [payloads.encode_sse(body)], outcome="complete")
    assert text_or_raise(body) == payloads.TEXT


@pytest.mark.parametrize(("output_tokens", "outcome"), [(0, "empty"), (300, "complete")])
def test_message_without_content_field_is_empty_only_without_tokens(output_tokens, outcome):
    body = payloads.build_chat_body("stop", output_tokens)
    body["choices"][0]["message"] = {"role": "assistant"}
    assert classify(body).outcome == outcome


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"finish_reason": "tool_calls"}, "tool_call"),
        ({"finish_reason": "stop", "tool_calls": [{"name": "search"}]}, "complete"),
        ({"finish_reason": "stop"}, "empty"),
    ],
)
def test_flat_record_with_tool_call_is_not_empty(fields, outcome):
    assert classify({"content": "", **fields}).outcome == outcome


def test_cohere_search_queries_are_not_empty():
    body = {"text": "", "search_queries": [{"text": "tides"}], "finish_reason": "COMPLETE"}
    assert_generation("/v1/chat", {"message": "Hi"}, body, outcome="complete")


def test_complete_message_after_its_deltas_is_not_repetition():
    events = [payloads.build_chat_chunk({"content": word}) for word in WORDS[:100]]
    events.append(payloads.encode_sse(payloads.build_chat_body("length", 100, text=PROSE)))
    assert_generation(CHAT, build_request(100), events, cause="requested_cap")


@pytest.mark.parametrize("is_cumulative", [False, True])
@pytest.mark.parametrize(
    ("fragments", "cause"), [(WORDS[:100], "requested_cap"), ([" So", *[SENTENCE] * 40], "repetition")]
)
@pytest.mark.parametrize(
    "build_message",
    [
        lambda text: {"content": [{"text": text}]},
        lambda text: {"content": "", "tool_calls": [{"function": {"arguments": text}}]},
        lambda text: {"content": text},
    ],
)
def test_dashscope_stream_has_repetition_only_for_loop(build_message, fragments, cause, is_cumulative):
    events = encode_dashscope_events(
        map(build_message, accumulate(fragments) if is_cumulative else fragments), "length"
    )
    assert_generation(DASHSCOPE_PATH, build_request(parameters={"max_tokens": 100}), events, cause=cause)


def test_cumulative_tool_arguments_are_not_malformed():
    argument_snapshots = accumulate(split_by_size('{"city": "Oslo", "days": [1, 2]}', 3))
    messages = [{"tool_calls": [{"function": {"arguments": text}}]} for text in argument_snapshots]
    assert_generation(
        DASHSCOPE_PATH, build_request(), encode_dashscope_events(messages, "tool_calls"), outcome="tool_call"
    )


def test_dashscope_events_without_reason_have_output():
    events = encode_dashscope_events([{"content": "Hi"}, {"content": ""}], "stop", pending_reason=None)
    assert_generation(DASHSCOPE_PATH, build_request(), events, outcome="complete")


@pytest.mark.parametrize(
    "texts",
    [[WORDS[0], *accumulate(WORDS[:100])], [*accumulate(WORDS[:100]), PROSE[:-1]], [PROSE, PROSE]],
    ids=["repeated start", "trimmed end", "repeated end"],
)
def test_snapshots_that_do_not_grow_are_not_repetition(texts):
    events = [*map(encode_sglang_event, texts[:-1]), encode_sglang_event(texts[-1], {"type": "length"})]
    assert_generation(
        "/generate", {"sampling_params": {"max_new_tokens": 100}}, events, cause="requested_cap"
    )


def test_sglang_stream_keeps_choices_separate():
    events = [encode_sglang_event(text, index=index) for text in accumulate(WORDS[:99]) for index in (0, 1)]
    events += [
        encode_sglang_event(PROSE, {"type": "length"}, index=0),
        encode_sglang_event(PROSE, {"type": "stop", "matched": 2}, 99, index=1),
    ]
    request = {"sampling_params": {"max_new_tokens": 100, "n": 2}}
    assert_generation(
        "/generate", request, events, reasons=("length", "stop"), cause="requested_cap", output_tokens=199
    )


def test_sglang_matched_string_is_stop_sequence():
    events = [encode_sglang_event("Hi", {"type": "stop", "matched": "END"})]
    assert_generation("/generate", {"text": "Hi"}, events, outcome="stop_sequence")


def test_watsonx_stream_keeps_counts_after_event_without_tokens():
    rows = [
        ("", 0, 9, "not_finished"),
        *((word, token_count, 0, "not_finished") for token_count, word in enumerate(WORDS[:19], 1)),
    ]
    rows += [(".", 20, 0, "max_tokens"), ("", 0, 0, "not_finished")]
    field_names = ("generated_text", "generated_token_count", "input_token_count", "stop_reason")
    events = [
        payloads.encode_sse({"results": [dict(zip(field_names, row, strict=True))]}, "message")
        for row in rows
    ]
    request = {"model_id": "granite", "input": "Hi", "parameters": {"max_new_tokens": 20}}
    path = "/ml/v1/text/generation_stream"
    assert_generation(path, request, events, cause="requested_cap", input_tokens=9, output_tokens=20)


@pytest.mark.parametrize(
    ("path", "request_body", "response"),
    [
        ("/v1/completions", build_request(0, prompt="Hi", echo=True), payloads.build_chat_body("length", 0)),
        ("/completion", {"prompt": "Hi", "n_predict": 0}, {"content": "", "stop_type": "limit"}),
        (
            "/generate",
            {"sampling_params": {"max_new_tokens": 0}},
            [encode_sglang_event("", {"type": "length"}, 0)],
        ),
    ],
)
def test_request_that_only_processes_prompt_is_not_generation(path, request_body, response):
    assert replay_exchange(path, request_body, response) == []


@pytest.mark.parametrize(
    ("text", "is_truncated", "expected"),
    [(SENTENCE * 40, True, {"cause": "repetition"}), ("[[1, 2", False, {"outcome": "tool_call"})],
    ids=["loop", "open brackets"],
)
def test_custom_tool_input_is_checked_for_loops_and_not_as_json(text, is_truncated, expected):
    deltas = [
        {"tool_calls": [{"index": 0, "custom": {"input": fragment}}]} for fragment in split_by_size(text)
    ]
    assert_generation(
        CHAT, build_request(), build_chat_stream(deltas, "length" if is_truncated else "stop"), **expected
    )
    item = {"type": "custom_tool_call", "call_id": "1", "input": text}
    events = payloads.build_responses_events("incomplete" if is_truncated else "completed", items=[item])
    assert_generation(RESPONSES, build_request(), events, **expected)


@pytest.mark.parametrize(
    ("reasoning_tokens", "cause"), [(0, "requested_cap"), (64, "requested_cap"), (960, "reasoning_budget")]
)
def test_lone_reasoning_item_is_reasoning_budget_only_if_counts_agree(reasoning_tokens, cause):
    body = payloads.build_responses_body("incomplete", 1000, items=[{"type": "reasoning", "summary": []}])
    body["usage"]["output_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    assert_generation(RESPONSES, build_request(max_output_tokens=1000), body, cause=cause)


def test_large_generation_that_starts_with_tool_call_is_recorded():
    arguments = {"rows": "x" * 100_000}
    nova_body = {
        "output": {"message": {"content": [{"toolUse": {"input": arguments}}]}},
        "stopReason": "tool_use",
    }
    claude_body = {
        "content": [{"id": "toolu_1", "input": arguments, "type": "tool_use"}],
        "stop_reason": "tool_use",
    }
    for path, body in [
        (INVOKE, nova_body),
        (INVOKE, claude_body | {"type": "message"}),
        (MESSAGES, claude_body),
    ]:
        assert_generation(path, build_request(messages=[]), body, outcome="tool_call")


def test_single_image_field_is_not_empty():
    body = payloads.build_chat_body(text=None, image={"url": "data:image/png;base64,AA=="})
    assert_generation(CHAT, build_request(), body, outcome="complete")


def test_loop_in_tool_call_that_final_event_omits_is_repetition():
    delta_event = payloads.encode_sse({"type": "response.function_call_arguments.delta", "delta": SENTENCE})
    final_body = payloads.build_responses_body("incomplete", items=[{"type": "reasoning", "summary": []}])
    events = [
        *[delta_event] * 40,
        payloads.encode_sse({"type": "response.incomplete", "response": final_body}),
    ]
    assert_generation(RESPONSES, build_request(), events, cause="repetition")


def test_long_stream_with_new_choice_index_in_each_event_is_recorded():
    events = [payloads.build_chat_chunk({"content": "a"}, index=index) for index in range(5000)]
    [generation] = replay_exchange(
        CHAT, build_request(), [*events, payloads.build_chat_chunk({}, "stop", 5000)]
    )
    assert_fields(generation, outcome="complete", reasons=("stop",))
