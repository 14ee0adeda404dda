"""Tests `text_or_raise` and `clamp`."""

import pickle
from collections import defaultdict

import pytest

from otel_stopreason import (
    Refused,
    StopReasonError,
    Truncated,
    UnexpectedStop,
    UnknownModel,
    clamp,
    text_or_raise,
)
from tests.support import payloads
from tests.support.payloads import TEXT
from tests.support.provider import stream_response
from tests.support.sdk_objects import CALLS, REQUEST_ARGUMENTS, create_client, get_response_forms


@pytest.mark.parametrize("name", CALLS)
def test_text_or_raise_accepts_every_sdk_and_form(name, provider):
    *_, build_body, normal_reason, truncation_reason = CALLS[name]
    for response in get_response_forms(name, provider, build_body(normal_reason, 64)):
        assert text_or_raise(response) == TEXT
        with pytest.raises(Truncated):
            text_or_raise(response, cap=64)
    for response in get_response_forms(name, provider, build_body(truncation_reason, 64)):
        with pytest.raises(Truncated) as error_info:
            text_or_raise(response)
        assert (error_info.value.partial_text, error_info.value.generation.output_tokens) == (TEXT, 64)


@pytest.mark.parametrize(
    ("reason", "error_class"),
    [
        ("model_context_window_exceeded", Truncated),
        ("refusal", Refused),
        ("content_filter", Refused),
        ("pause_turn", UnexpectedStop),
        ("schema_enforcement_failed", UnexpectedStop),
        ("error", UnexpectedStop),
        ("cancelled", UnexpectedStop),
        ("brand_new", UnexpectedStop),
        (None, UnexpectedStop),
    ],
)
def test_text_or_raise_raises_picklable_error_for_each_outcome(reason, error_class):
    with pytest.raises(error_class) as error_info:
        text_or_raise(payloads.build_anthropic_body(reason))
    # Task queues and process pools pickle exceptions.
    unpickled_error = pickle.loads(pickle.dumps(error_info.value))
    assert type(unpickled_error) is error_class
    assert (unpickled_error.generation, unpickled_error.partial_text) == (error_info.value.generation, TEXT)
    assert str(unpickled_error).startswith(unpickled_error.generation.outcome)
    assert TEXT not in repr(unpickled_error)


def test_text_or_raise_returns_on_stop_sequence_and_tool_call():
    assert text_or_raise(payloads.build_anthropic_body("stop_sequence")) == TEXT
    assert text_or_raise(payloads.build_chat_body("tool_calls", text=None, tool_calls=[{"id": "t"}])) == ""


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("openai chat", payloads.build_chat_body(text=None, refusal="No.")),
        (
            "openai responses",
            payloads.build_responses_body(
                items=[{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]
            ),
        ),
        ("gemini", {"promptFeedback": {"blockReason": "SAFETY"}}),
    ],
)
def test_text_or_raise_raises_refused_under_normal_reason(name, body, provider):
    for response in get_response_forms(name, provider, body):
        with pytest.raises(Refused) as error_info:
            text_or_raise(response)
        assert error_info.value.partial_text == ""


def test_text_or_raise_raises_if_any_choice_is_truncated():
    body = payloads.build_chat_body()
    body["choices"].append(payloads.build_chat_body("length", text="Second")["choices"][0] | {"index": 1})
    with pytest.raises(Truncated) as error_info:
        text_or_raise(body)
    assert error_info.value.partial_text == TEXT


def _build_part(text, block_type="text"):
    return {"type": block_type, "text": text}


def _build_step(block_type, text):
    return {"type": block_type, "content": [_build_part(text)]}


_THINKING_BLOCK = {"type": "thinking", "thinking": "Hm", "signature": "s"}
_CONVERSE_BLOCKS = [
    {"reasoningContent": {"reasoningText": {"text": "Hm"}}},
    {"text": "One "},
    {"citationsContent": {"content": [{"text": "two"}], "citations": [{"sourceContent": [{"text": "Hm"}]}]}},
]
_RESPONSES_ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [], "content": [_build_part("Hm", "reasoning_text")]},
    {"type": "message", "content": [_build_part("One ", "output_text"), _build_part("two", "output_text")]},
]
_GEMINI_PARTS = [{"text": "Hm", "thought": True}, {"text": "One "}, {"text": "two"}]
_INTERACTION_STEPS = [_build_step("model_output", "Hm"), _build_step("user_input", "Hm"), {"type": "thought"}]
_BODIES_WITH_REASONING = {
    "anthropic": payloads.build_anthropic_body(
        content=[_THINKING_BLOCK, _build_part("One "), _build_part("two")]
    ),
    "openai responses": payloads.build_responses_body(items=_RESPONSES_ITEMS),
    "openai chat": payloads.build_chat_body(text="One two", reasoning_content="Hm"),
    "mistralai": payloads.build_chat_body(
        text=[{"type": "thinking", "thinking": [_build_part("Hm")]}, _build_part("One two")]
    ),
    "gemini": payloads.build_gemini_body()
    | {"candidates": [{"content": {"parts": _GEMINI_PARTS}, "finishReason": "STOP"}]},
    "interactions": payloads.build_interactions_body()
    | {"steps": [*_INTERACTION_STEPS, _build_step("model_output", "One two")]},
    "converse": payloads.build_converse_body()
    | {"output": {"message": {"role": "assistant", "content": _CONVERSE_BLOCKS}}},
    "cohere": payloads.build_cohere_body()
    | {"message": {"role": "assistant", "content": [_THINKING_BLOCK, _build_part("One two")]}},
    "ollama chat": payloads.build_ollama_body(text="One two", thinking="Hm"),
}


@pytest.mark.parametrize("name", _BODIES_WITH_REASONING)
def test_text_or_raise_joins_text_parts_without_reasoning(name, provider):
    for response in get_response_forms(name, provider, _BODIES_WITH_REASONING[name]):
        assert text_or_raise(response) == "One two"


@pytest.mark.parametrize(
    "body",
    [
        {"results": [{"outputText": TEXT, "completionReason": "LENGTH"}]},
        {"generation": TEXT, "stop_reason": "length"},
        {"outputs": [{"text": TEXT, "stop_reason": "length"}]},
        {"choices": [{"text": TEXT, "stop_reason": "length"}]},
        {"generations": [{"text": TEXT, "finish_reason": "MAX_TOKENS"}]},
        {"completions": [{"data": {"text": TEXT}, "finishReason": {"reason": "length"}}]},
        {"type": "completion", "completion": TEXT, "stop_reason": "max_tokens"},
        {"generated_text": TEXT, "details": {"finish_reason": "length"}},
        {"content": TEXT, "stop_type": "limit", "tokens_predicted": 64},
    ],
    ids=["titan", "llama", "mistral", "deepseek", "command", "jurassic", "claude 2", "tgi", "llama.cpp"],
)
def test_text_or_raise_extracts_text_of_native_formats(body):
    with pytest.raises(Truncated) as error_info:
        text_or_raise(body)
    assert error_info.value.partial_text == TEXT


def test_text_or_raise_rejects_stream_chunk(provider):
    provider.set_responses(stream_response(payloads.build_chat_events()))
    chunks = list(
        create_client("openai", provider.url).chat.completions.create(stream=True, **REQUEST_ARGUMENTS)
    )
    with pytest.raises(ValueError, match="one chunk"):
        text_or_raise(chunks[-2])


def test_clamp_returns_smaller_value():
    assert [clamp("a", requested_cap, {"a": 512}) for requested_cap in (1, 512, 1024)] == [1, 512, 512]


@pytest.mark.parametrize(
    "limits",
    [{}, {"model": 512, "default": 512, "MODEL-2": 512}, defaultdict(lambda: 512), {"model-2": None}],
)
def test_clamp_unknown_model_raises(limits):
    with pytest.raises(UnknownModel, match="'model-2'"):
        clamp("model-2", 1024, limits)


@pytest.mark.parametrize(
    ("requested", "limit"), [("1024", "512"), (None, 512), (0, 512), (1024, -1), (True, 9)]
)
def test_clamp_rejects_invalid_token_counts(requested, limit):
    with pytest.raises(ValueError, match="positive integer"):
        clamp("a", requested, {"a": limit})


@pytest.mark.parametrize("name", CALLS)
def test_text_or_raise_raises_on_empty_output(name, provider):
    *_, build_body, normal_reason, _ = CALLS[name]
    for response in get_response_forms(name, provider, build_body(normal_reason, 300, text=" \n")):
        with pytest.raises(UnexpectedStop, match=r"^empty "):
            text_or_raise(response)


def test_guard_exceptions_derive_from_stop_reason_error():
    assert all(
        issubclass(error_class, StopReasonError)
        for error_class in (Truncated, Refused, UnexpectedStop, UnknownModel)
    )
    assert issubclass(UnknownModel, LookupError)
