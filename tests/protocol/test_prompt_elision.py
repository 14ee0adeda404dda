"""Tests that removing the prompt array from a large request never changes its settings."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_stopreason._protocol.dialects import load_dialects
from otel_stopreason._protocol.prompt_elision import MIN_BODY_BYTES, elide_prompt
from otel_stopreason._protocol.request_parser import parse_request
from tests.protocol.parsing import route_path
from tests.support.exchanges import CHAT

LONG_TEXT = "word " * MIN_BODY_BYTES
_texts = st.lists(
    st.sampled_from(["]", "[", "}", "{", '"', "\\", ",", ":", " ", "a", '],"a":', "]}", '"messages":[']),
    max_size=4,
).map("".join)
_keys = st.sampled_from(["messages", "max_tokens", "role", "content"]) | _texts
_values = st.recursive(
    st.none() | st.integers(0, 9) | _texts,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(_keys, children, max_size=3),
    max_leaves=6,
)
_members = st.dictionaries(_keys, _values, max_size=3)
_encoder_options = st.sampled_from(
    [{}, {"separators": (",", ":")}, {"indent": 1}, {"separators": (" , ", " : ")}]
)


@settings(max_examples=1000)
@given(_members, st.lists(_values, max_size=3), _members, _encoder_options)
def test_elide_prompt_changes_no_other_member(head, turns, tail, encoder_options):
    document = {"padding": "x" * 1000, **head, "messages": turns, **tail}
    body = elide_prompt(json.dumps(document, **encoder_options).encode(), ("messages",))
    assert json.loads(body) in (document, document | {"messages": []})


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "user", "content": LONG_TEXT},
        {"role": "user", "content": f"See [1], [2] and ['a']. {LONG_TEXT}"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": LONG_TEXT}}]},
        {"content": [{"type": "text", "text": LONG_TEXT}], "role": "user"},
    ],
)
@pytest.mark.parametrize("tail", [{}, {"max_tokens": 5, "stop": ["]"]}])
def test_elide_prompt_removes_usual_conversations(turn, tail):
    body = json.dumps({"model": "m", "messages": [turn, turn], **tail}).encode()
    assert json.loads(elide_prompt(body, ("messages",))) == {"model": "m", "messages": [], **tail}


def test_parse_request_reads_cap_between_two_large_arrays():
    turns = [{"role": "user", "content": LONG_TEXT}]
    document = {"max_tokens": 4096, "messages": turns, "max_completion_tokens": 100, "documents": turns}
    assert parse_request(route_path(CHAT), json.dumps(document).encode())[0].cap == 100


@pytest.mark.parametrize("dialect", load_dialects().values(), ids=lambda dialect: dialect.name)
def test_dialect_that_reads_prompt_declares_it(dialect):
    prompts = ["first", "second"], [{"role": "user", "content": "first"}], []
    is_prompt_read = False
    for name in dialect.prompt_fields:
        requests = [dialect.parse_request({"model": "m", name: prompt}) for prompt in prompts]
        is_prompt_read |= requests != [requests[0]] * len(prompts)
    assert is_prompt_read == dialect.reads_prompt
