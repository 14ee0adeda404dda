"""Tests that `classify` matches the instrumentation's result for SDK objects, dicts and JSON."""

import copy
import json
import subprocess
import sys
from collections import Counter
from types import MappingProxyType

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_stopreason import Refused, Truncated, UnexpectedStop, classify, text_or_raise
from otel_stopreason._protocol.classify import (
    IncompleteResponseError,
    is_stream_event,
    parse_events,
    parse_response,
)
from tests.support import payloads
from tests.support.exchanges import assert_fields, replay_exchange
from tests.support.provider import json_response, stream_response
from tests.support.sdk_objects import (
    CALLS,
    REQUEST_ARGUMENTS,
    create_client,
    get_response_forms,
    get_sdk_response,
)
from tests.support.telemetry import instrument_in_memory

RESPONSE_FIELDS = (
    *("outcome", "cause", "masked", "reasons", "response_model", "response_id"),
    *("input_tokens", "output_tokens", "reasoning_tokens", "refusal_category"),
)


def _get_chat_text(response):
    return (response.model_dump(warnings=False)["choices"][0].get("message") or {}).get("content")


# The SDK call for each dialect of the corpus, and that SDK's text accessor.
SDK_CALLS_BY_DIALECT = {
    "openai_chat": ("openai chat", _get_chat_text),
    "openai_completions": ("openai legacy", lambda response: response.choices[0].text),
    "openai_responses": ("openai responses", lambda response: response.output_text),
    "anthropic": (
        "anthropic beta",
        lambda response: "".join(block.text for block in response.content if block.type == "text"),
    ),
    "gemini": ("gemini", lambda response: response.text),
    "bedrock_converse": ("converse", None),
    "cohere": ("cohere", None),
    "ollama": ("ollama chat", None),
}


def get_text_or_partial_text(response):
    try:
        return text_or_raise(response)
    except (Truncated, Refused, UnexpectedStop) as error:
        return error.partial_text


@pytest.mark.parametrize("name", CALLS)
def test_classify_gives_same_result_for_every_sdk_and_form(name, provider):
    *_, build_body, normal_reason, truncation_reason = CALLS[name]
    for response in get_response_forms(name, provider, build_body(normal_reason)):
        assert_fields(
            classify(response), outcome="complete", reasons=(normal_reason,), input_tokens=10, output_tokens=7
        )
        assert type(classify(response).reasons[0]) is str
    for response in get_response_forms(name, provider, build_body(truncation_reason, 64)):
        assert_fields(
            classify(response, 64), outcome="truncated", cause="requested_cap", masked=False, cap=64
        )
        assert classify(response, 1024).cause == "below_cap"
    for response in get_response_forms(name, provider, build_body(normal_reason, 64)):
        assert_fields(classify(response, 64), outcome="truncated", masked=True, reasons=(normal_reason,))
        assert classify(response).outcome == "complete"


@pytest.mark.parametrize("name", CALLS)
def test_classify_without_cap_reports_no_cause(name, provider):
    *_, build_body, _, truncation_reason = CALLS[name]
    assert_fields(
        classify(get_sdk_response(name, provider, build_body(truncation_reason, 64))),
        outcome="truncated",
        cap=None,
        cause=None,
    )


@pytest.mark.parametrize(("echoed_cap", "cause"), [(64, "requested_cap"), (None, "provider_default")])
def test_classify_uses_cap_echoed_in_response(echoed_cap, cause, provider):
    body = payloads.build_responses_body("incomplete", 64, "max_output_tokens", max_output_tokens=echoed_cap)
    assert_fields(classify(get_sdk_response("openai responses", provider, body)), cap=echoed_cap, cause=cause)


def select_complete_bodies(rows):
    skipped_notes = {"pending", "retrieve", "not_provider_body", "error_in_body"}
    return [
        row
        for row in rows
        if row["expect"] and not row["streamed"] and skipped_notes.isdisjoint(row["notes"])
    ]


def test_classify_recorded_bodies_matches_instrumentation(corpus, telemetry):
    rows = select_complete_bodies(corpus)
    assert len(rows) > 400
    for row in rows:
        [live_generation] = replay_exchange(row["path"], row["request_bytes"], row["response_bytes"])
        field_names = [name for name in RESPONSE_FIELDS if live_generation.cap or name != "cause"]
        saved_generation = classify(row["response_bytes"], live_generation.cap)
        assert [getattr(saved_generation, name) for name in field_names] == [
            getattr(live_generation, name) for name in field_names
        ], row["id"]
        if saved_generation.outcome == "complete" and row["dialect"] in (
            "bedrock_invoke",
            "cohere",
            "ollama",
        ):
            assert text_or_raise(row["response_bytes"]), row["id"]


def test_classify_recorded_sdk_objects_matches_json(corpus, provider):
    compared_counts = Counter()
    for row in select_complete_bodies(corpus):
        name, get_sdk_text = SDK_CALLS_BY_DIALECT.get(row["dialect"], (None, None))
        if name is None or row["path"].endswith("/generate"):
            continue
        name = "cohere v1" if row["path"].endswith("/v1/chat") else name
        response = get_sdk_response(name, provider, json.loads(row["response_bytes"]))
        assert classify(response) == classify(row["response_bytes"]), row["id"]
        expected_text = get_text_or_partial_text(row["response_bytes"])
        assert get_text_or_partial_text(response) == expected_text, row["id"]
        if get_sdk_text and isinstance(text := get_sdk_text(response) or "", str):
            assert get_text_or_partial_text(response) == text, row["id"]
        compared_counts[row["dialect"]] += 1
    assert compared_counts.keys() == SDK_CALLS_BY_DIALECT.keys()


def test_classify_recorded_non_generations_raises(corpus):
    rows = [row for row in corpus if not row["expect"] or ("pending" in row["notes"] and not row["streamed"])]
    assert len(rows) > 50
    for row in rows:
        with pytest.raises(ValueError, match=r"^(not|document) "):
            classify(row["response_bytes"])


def test_classify_accepts_response_accumulated_from_stream(provider):
    openai_client, anthropic_client = (
        create_client("openai", provider.url),
        create_client("anthropic", provider.url),
    )
    provider.set_responses(
        stream_response(payloads.build_chat_events()),
        stream_response(payloads.build_responses_events("incomplete", reason="max_output_tokens")),
        stream_response(payloads.build_anthropic_events("max_tokens")),
        stream_response(payloads.build_anthropic_events()[:3]),
    )
    with openai_client.chat.completions.stream(**REQUEST_ARGUMENTS) as stream:
        assert text_or_raise(stream.get_final_completion()) == payloads.TEXT
    with openai_client.responses.stream(model="asked", input="Hi") as stream:
        assert classify(list(stream)[-1].response).outcome == "truncated"
    for outcome in ("truncated", "unexpected"):
        with anthropic_client.messages.stream(max_tokens=64, **REQUEST_ARGUMENTS) as stream:
            assert classify(stream.get_final_message()).outcome == outcome


def test_text_or_raise_accepts_parsed_sdk_objects(provider):
    from pydantic import BaseModel

    class Result(BaseModel):
        n: int

    text = '{"n": 1}'
    provider.set_responses(
        json_response(payloads.build_chat_body(text=text)),
        json_response(payloads.build_gemini_body(text=text)),
    )
    openai_response = create_client("openai", provider.url).chat.completions.parse(
        response_format=Result, **REQUEST_ARGUMENTS
    )
    config = {"response_schema": Result, "response_mime_type": "application/json"}
    gemini_response = create_client("genai", provider.url).models.generate_content(
        model="m", contents="Hi", config=config
    )
    assert gemini_response.parsed == openai_response.choices[0].message.parsed == Result(n=1)
    assert text_or_raise(openai_response) == text_or_raise(gemini_response) == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_classify_accepts_bom_and_utf16(encoding):
    body = payloads.build_chat_body(text="Grüße")
    serialized_body = json.dumps(body, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    for response in (
        serialized_body,
        bytearray(serialized_body),
        memoryview(serialized_body),
        MappingProxyType(body),
    ):
        assert (classify(response), text_or_raise(response)) == (classify(body), "Grüße")


def test_classify_accepts_flat_log_record():
    row = {"stop_reason": "max_tokens", "usage": {"output_tokens": 512}}
    assert_fields(classify(row), outcome="truncated", output_tokens=512, input_tokens=None)
    assert classify({"finish_reason": "brand_new"}).outcome == "unexpected"


def test_classify_error_body_is_failed_only_in_sdk_object(provider):
    body = {"error": {"message": "upstream down"}}
    assert classify(get_sdk_response("openai chat", provider, body)).outcome == "failed"
    with pytest.raises(ValueError, match="error response"):
        classify(body)


def test_classify_rejects_stream_without_consuming_it(provider):
    provider.set_responses(
        stream_response(payloads.build_chat_events()), json_response(payloads.build_anthropic_body())
    )
    stream = create_client("openai", provider.url).chat.completions.create(stream=True, **REQUEST_ARGUMENTS)
    with pytest.raises(TypeError, match=r"watch\(\)"):
        classify(stream)
    assert len(list(stream)) == 4
    unread_response = create_client("boto3", provider.url).invoke_model(modelId="asked", body="{}")
    with pytest.raises(ValueError, match="unread"):
        classify(unread_response)
    assert classify(unread_response["body"].read()).outcome == "complete"


@pytest.mark.parametrize(
    "response", [b"", "SECRET", b"<html>SECRET", b"[]", b'{"a": "SECRET', {"choices": "SECRET"}]
)
def test_classify_error_message_omits_input(response):
    with pytest.raises(ValueError, match=r"^(not|document) ") as error_info:
        classify(response)
    assert "SECRET" not in str(error_info.value)


@pytest.mark.parametrize("cap", [0, -1, "64", 64.0, True])
def test_classify_rejects_invalid_cap(cap):
    with pytest.raises(ValueError, match="cap must be"):
        classify(payloads.build_chat_body(), cap)


def iterate_fields(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iterate_fields(value[key])


@settings(max_examples=600)
@given(
    st.sampled_from(list(CALLS)),
    st.sampled_from([None, 1, -1.5, "x", [], [1], {}, {"a": 1}, True]),
    st.data(),
)
def test_text_or_raise_on_corrupt_body_returns_text_or_documented_error(name, invalid_value, data):
    *_, build_body, normal_reason, _ = CALLS[name]
    body = build_body(normal_reason)
    parent, key = data.draw(st.sampled_from(list(iterate_fields(body))))
    parent[key] = invalid_value
    original_body = copy.deepcopy(body)
    try:
        assert type(get_text_or_partial_text(body)) is str
    except ValueError as error:
        assert payloads.TEXT not in str(error)
    assert body == original_body


def test_classify_import_loads_no_opentelemetry():
    program = "import sys; from otel_stopreason import classify, text_or_raise; print(*sys.modules)"
    import_output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert {"opentelemetry", "pydantic", "wrapt"}.isdisjoint(import_output.split())


def test_classify_accepts_any_integer_type_as_cap():
    class Integer:
        def __index__(self):
            return 64

    assert_fields(classify(payloads.build_chat_body("length", 64), Integer()), cap=64, cause="requested_cap")


def test_classify_is_independent_of_instrumentor_reasons():
    body = payloads.build_chat_body("budget_spent")
    with instrument_in_memory(reasons={"budget_spent": "truncated"}):
        assert classify(body).outcome == "unexpected"
    assert classify(body, reasons={"Budget_Spent": "truncated"}).outcome == "truncated"


@pytest.mark.parametrize(("value", "outcome"), [("budget_spent=truncated", "truncated"), ("=", "unexpected")])
def test_classify_reads_reasons_from_environment(monkeypatch, value, outcome):
    monkeypatch.setenv("OTEL_PYTHON_STOPREASON_REASONS", value)
    assert classify(payloads.build_chat_body("budget_spent")).outcome == outcome


def test_classify_pending_response_raises_incomplete_response_error():
    with pytest.raises(IncompleteResponseError):
        classify(payloads.build_responses_body("in_progress", None, items=[]))


@pytest.mark.parametrize(
    "event",
    [
        json.loads(payloads.build_chat_chunk({}, "stop")[len("data: ") :]),
        payloads.build_gemini_body("STOP", 300, ""),
        payloads.build_ollama_body("stop", 300, ""),
    ],
)
def test_classify_last_stream_event_is_not_empty(event):
    assert is_stream_event(event)
    assert classify(event).outcome == "complete"


@pytest.mark.parametrize(
    "record",
    [
        {"stop_reason": "end_turn", "usage": {"output_tokens": 9}},
        {"choices": [{"finish_reason": "stop"}]},
        {"candidates": [{"finishReason": "STOP"}]},
        {"stopReason": "end_turn"},
        {"object": "response", "status": "completed"},
    ],
)
def test_classify_record_without_content_is_not_empty(record):
    assert_fields(classify(record), outcome="complete", estimated_output_tokens=None)


def test_parse_response_uses_logged_request():
    request = {"max_tokens": 64, "response_format": {"type": "json_object"}}
    generation = parse_response(payloads.build_chat_body(text='{"a": 1'), None, request=request)[0]
    assert_fields(generation, outcome="malformed", cap=64)


def test_parse_events_returns_generation_of_saved_stream():
    events = payloads.build_anthropic_documents("max_tokens", 64, "It rains again. ", repeat=40)
    assert_fields(parse_events(events, 64), outcome="truncated", cause="repetition", input_tokens=10)
    with pytest.raises(ValueError, match="no stop reason"):
        parse_events(events[:5], 64)
