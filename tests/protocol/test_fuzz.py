"""Property tests of the framers, the dialects and the delta template."""

import json
from contextlib import nullcontext
from unittest.mock import patch

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from otel_stopreason._errors import ParseError
from otel_stopreason._protocol.delta_template import DeltaTemplate
from otel_stopreason._protocol.dialects import load_dialects
from otel_stopreason._protocol.json_scanner import JsonScanner
from otel_stopreason._protocol.outcome import build_generation
from otel_stopreason._protocol.response_parser import EndReason
from otel_stopreason._protocol.state import Request
from tests.protocol.parsing import parse_chunks, route_path
from tests.safety.bodies import corrupt_body, documents, split_body, texts, valid_exchanges
from tests.support import payloads
from tests.support.exchanges import DIALECTS, build_truncated_exchange

CHAT_DIALECT = load_dialects()["chat"]


def parse_generation(dialect, request, chunks, end_reason=EndReason.EOF):
    """Return the generation, or None on `ParseError`, which is the only exception allowed."""
    try:
        parser = parse_chunks(dialect, request, chunks, end_reason)
    except ParseError as error:
        assert payloads.TEXT not in str(error)
        return None
    generation = build_generation(parser.state, request, end_reason=end_reason, streamed=parser.streamed)
    assert msgspec.json.decode(msgspec.json.encode(generation), type=type(generation)) == generation
    token_counts = (generation.input_tokens, generation.output_tokens, generation.reasoning_tokens)
    assert all(count is None or count >= 0 for count in token_counts)
    assert generation.reasons or generation.outcome not in ("complete", "tool_call", "empty")
    return msgspec.structs.replace(generation, generation_id=None)


@settings(max_examples=500)
@given(
    st.data(), valid_exchanges(), st.sampled_from(list(load_dialects().values())), st.sampled_from(EndReason)
)
def test_corrupt_body_gives_valid_generation_or_parse_error(data, exchange, other_dialect, end_reason):
    path, _, chunks = exchange
    body = b"".join(chunks)
    corrupted_body = data.draw(corrupt_body(body))
    corrupted_chunks, request = data.draw(split_body(corrupted_body)), Request(cap=64, stream=len(chunks) > 1)
    parse_generation(other_dialect, request, corrupted_chunks, end_reason)
    generation = parse_generation(route_path(path).dialect, request, corrupted_chunks, end_reason)
    if corrupted_body == body:
        assert generation.outcome == "truncated"


@settings(max_examples=150)
@given(st.lists(documents, min_size=1, max_size=4))
def test_arbitrary_documents_give_valid_generation(events):
    framings = (
        events[:1],
        [b"data: %s\n\n" % event for event in events],
        [event + b"\n" for event in events],
        [b"[%s]" % b",".join(events)],
        payloads.encode_invoke_frames(map(json.loads, events)),
    )
    for dialect in load_dialects().values():
        for chunks in framings:
            assert parse_generation(dialect, Request(stream=chunks is not framings[0]), chunks)
        for event in events:
            try:
                assert isinstance(dialect.parse_request(event), Request)
            except ParseError as error:
                assert str(error).startswith(("not ", "document "))


@settings(max_examples=300)
@given(st.data(), valid_exchanges(), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_generation_is_independent_of_chunk_boundaries(data, exchange, line_ending):
    path, _, chunks = exchange
    dialect, request = route_path(path).dialect, Request(cap=64, stream=len(chunks) > 1)
    expected = parse_generation(dialect, request, chunks)
    assert (expected.outcome, expected.output_tokens) == ("truncated", 64)
    body = b"".join(chunks)
    if body.startswith((b"data", b"event")):
        body = body.replace(b"\r\n", b"\n").replace(b"\n", line_ending)
    assert parse_generation(dialect, request, data.draw(split_body(body))) == expected
    assert parse_generation(dialect, request, [bytes([byte]) for byte in body]) == expected


_delta_builders = st.sampled_from(
    [
        lambda text: {"content": text},
        lambda text: {"content": text, "role": "assistant"},
        lambda text: {"content": None, "reasoning_content": text},
        lambda text: {"reasoning": text, "reasoning_details": [{"text": text}]},
        lambda text: {"content": text, "reasoning": text},
        lambda text: {"content": "a", "refusal": text},
        lambda text: {"tool_calls": [{"index": 0, "function": {"arguments": text}}]},
        lambda text: {"tool_calls": [{"index": 1, "function": {"arguments": text}}]},
    ]
)
_event_fields = st.tuples(
    texts | st.sampled_from(["", "c1", "served", "assistant", "{", "}"]),
    st.sampled_from([None] * 20 + ["length", ""]),
    st.sampled_from([{}] * 20 + [{"error": {"code": 1}}]),
)


def summarize_chat_stream(chunks, use_template):
    with nullcontext() if use_template else patch.object(DeltaTemplate, "update_from_frame"):
        state = parse_chunks(CHAT_DIALECT, Request(stream=True), chunks).state
    for output in state.outputs.values():
        output.get_visible_size()  # Processes the pending text.
        output.last_delta = ""
    return state


@settings(max_examples=300)
@given(
    st.lists(st.tuples(_delta_builders, st.lists(_event_fields, min_size=1, max_size=9)), max_size=4),
    st.sets(st.sampled_from(["obfuscation", "created", "usage"])),
    st.integers(1, 3),
)
def test_delta_template_gives_same_state_as_parsing_every_event(event_runs, varying_fields, events_per_chunk):
    events = []
    for build_delta, fields in event_runs:
        for text, reason, extra_fields in fields:
            count = len(events)
            values = {
                "obfuscation": "x" * (count % 3),
                "created": count,
                "usage": {"completion_tokens": count},
            }
            varying_values = {name: values[name] for name in sorted(varying_fields)}
            events.append(
                payloads.build_chat_chunk(build_delta(text), reason, **extra_fields, **varying_values)
            )
    chunks = [
        b"".join(events[start_index : start_index + events_per_chunk])
        for start_index in range(0, len(events), events_per_chunk)
    ]
    assert summarize_chat_stream(chunks, use_template=True) == summarize_chat_stream(
        chunks, use_template=False
    )


@pytest.mark.parametrize("text", ["word", 'a "quoted" \\ word', "日本語"])
@pytest.mark.parametrize("name", DIALECTS)
def test_parsed_event_count_is_independent_of_stream_length(name, text):
    def count_parsed_events(repeat):
        path, _, chunks = build_truncated_exchange(name, stream=True, repeat=repeat, text=text)
        dialect, results = route_path(path).dialect, []
        counting_dialect = replace(
            dialect, parse_event=lambda *args: results.append(dialect.parse_event(*args))
        )
        assert parse_generation(counting_dialect, Request(stream=True), chunks).output_tokens == 64
        return len(results)

    assert count_parsed_events(100) == count_parsed_events(10)


_json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(texts, children, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200)
@given(
    st.lists(_json_values, max_size=3) | st.dictionaries(texts, _json_values, max_size=3), st.integers(1, 5)
)
def test_json_scanner_reports_every_proper_prefix_as_unterminated(value, step):
    text, scanner = json.dumps(value, indent=step % 2 or None), JsonScanner()
    for start_index in range(0, len(text), step):
        scanner.scan_text(text[start_index : start_index + step])
        is_last = start_index + step >= len(text)
        assert (scanner.is_closed, scanner.is_unterminated) == (is_last, not is_last)
