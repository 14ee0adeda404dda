"""Tests which requests repeat or continue a truncated generation."""

import json

import pytest

from otel_stopreason._protocol.request_comparison import (
    digest_request,
    digest_response,
    is_continuation,
    is_retry,
)
from otel_stopreason._protocol.state import ResponseState
from tests.protocol.parsing import route_path
from tests.support.exchanges import CHAT, GEMINI, MESSAGES, RESPONSES

OUTPUT_TEXT = "The harbor was built in 1820, and for a century it was the largest on the "
CONTINUE_INSTRUCTION = "Continue exactly where you stopped. Repeat nothing."


def build_turn(role, text):
    return {"role": role, "content": text}


def build_chat(*turns, **settings):
    return {"model": "m", "messages": [build_turn("user", "Describe the harbor."), *turns], **settings}


def digest_body(path, body):
    return digest_request(route_path(path), json.dumps(body).encode())


def check_continuation(path, earlier_request, later_request, output=OUTPUT_TEXT):
    state = ResponseState(response_id="r1", resumption_token="t1")
    state.get_output().append_text(output)
    return is_continuation(
        digest_body(path, earlier_request), digest_body(path, later_request), digest_response(state)
    )


PARTIAL_TURN, CONTINUE_TURN = build_turn("assistant", OUTPUT_TEXT), build_turn("user", CONTINUE_INSTRUCTION)


@pytest.mark.parametrize(
    ("later_request", "expected"),
    [
        (build_chat(max_tokens=128, temperature=0, stream=True), True),
        (build_chat(model="other"), False),
        (build_chat(user="other"), False),
        (build_chat(tools=[{"name": "f"}]), False),
        (build_chat(messages=[build_turn("user", "Describe the harbor!")]), False),
        (build_chat(PARTIAL_TURN), False),
    ],
)
def test_is_retry_requires_same_model_input(later_request, expected):
    assert (
        is_retry(digest_body(CHAT, build_chat(max_tokens=64)), digest_body(CHAT, later_request)) == expected
    )


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        (CONTINUE_INSTRUCTION, True),
        ("Please continue.", True),
        ("go on", True),
        ("Your response was cut off by the token limit. Resume it.", True),
        ("Continue with chapter 2", False),
        ("Why was the canal cut off?", False),
        ("And the lighthouse?", False),
    ],
)
def test_is_continuation_requires_instruction_to_continue(instruction, expected):
    assert (
        check_continuation(CHAT, build_chat(), build_chat(PARTIAL_TURN, build_turn("user", instruction)))
        == expected
    )
    later_request = {"model": "m", "input": instruction, "previous_response_id": "r1"}
    assert check_continuation(RESPONSES, {"model": "m", "input": "Hi"}, later_request) == expected


@pytest.mark.parametrize(
    ("path", "earlier_request", "later_request", "expected"),
    [
        (CHAT, build_chat(), build_chat(build_turn("assistant", OUTPUT_TEXT.rstrip())), True),
        (
            CHAT,
            build_chat(build_turn("assistant", "So: ")),
            build_chat(build_turn("assistant", "So: " + OUTPUT_TEXT)),
            True,
        ),
        (
            CHAT,
            build_chat(build_turn("assistant", "First."), CONTINUE_TURN),
            build_chat(build_turn("assistant", "First."), CONTINUE_TURN, PARTIAL_TURN, CONTINUE_TURN),
            True,
        ),
        (CHAT, build_chat(), build_chat(build_turn("assistant", "Another output"), CONTINUE_TURN), False),
        (
            CHAT,
            build_chat(messages=[build_turn("user", "Other")]),
            build_chat(PARTIAL_TURN, CONTINUE_TURN),
            False,
        ),
        (MESSAGES, build_chat(), build_chat(resumption={"type": "enabled", "token": "t1"}), True),
        (MESSAGES, build_chat(), build_chat(resumption={"type": "enabled", "token": "t2"}), False),
        (
            GEMINI,
            {"contents": [{"parts": [{"text": "Hi"}]}]},
            {"contents": [{"parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": OUTPUT_TEXT}]}]},
            True,
        ),
        (
            RESPONSES,
            {"input": "Hi"},
            {"input": [build_turn("user", "Hi"), PARTIAL_TURN, CONTINUE_TURN]},
            True,
        ),
        (RESPONSES, {"input": "Hi"}, {"input": CONTINUE_INSTRUCTION, "previous_response_id": "r2"}, False),
        (
            "/v1/completions",
            {"prompt": "Describe the harbor: "},
            {"prompt": "Describe the harbor: " + OUTPUT_TEXT},
            True,
        ),
        (
            "/v1/completions",
            {"prompt": "Describe the harbor: "},
            {"prompt": "Translate this text: " + OUTPUT_TEXT},
            False,
        ),
        ("/v1/completions", {"prompt": "Describe it: "}, {"prompt": "Translate it: " + OUTPUT_TEXT}, False),
    ],
)
def test_is_continuation_requires_earlier_prompt_and_output(path, earlier_request, later_request, expected):
    assert check_continuation(path, earlier_request, later_request) == expected


@pytest.mark.parametrize("body", [None, b"{", b"[]", b'{"model": "m"}', {"messages": [object()]}])
def test_digest_request_without_valid_prompt_returns_none(body):
    assert digest_request(route_path(CHAT), body) is None


def test_digest_contains_no_text():
    assert "harbor" not in repr(digest_body(CHAT, build_chat(PARTIAL_TURN)))
