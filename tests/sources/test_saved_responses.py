"""Saved response bodies, with and without their requests, and batch results."""

import gzip
import json
import re

import anthropic
import httpx
import openai
import pytest
from google.genai import types as genai

from otel_stopreason import classify, watch
from otel_stopreason._errors import InputError
from tests.support import payloads
from tests.support.external import get_shared_path
from tests.support.journal_samples import build_minimal_record
from tests.support.provider import json_response, stream_response
from tests.support.telemetry import instrument_in_memory

TRUNCATED_CHAT = payloads.build_chat_body("length", 64)
TRUNCATED_GEMINI = payloads.build_gemini_body("MAX_TOKENS", 64)
JSON_MODE = {"response_format": {"type": "json_object"}}


def build_chat_response(text, reason, output_tokens):
    body = {
        "object": "chat.completion",
        "model": "m",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}],
    }
    return body | (
        {"usage": {"prompt_tokens": 9, "completion_tokens": output_tokens}} if output_tokens else {}
    )


@pytest.mark.parametrize(
    "body",
    [
        TRUNCATED_CHAT,
        TRUNCATED_GEMINI,
        payloads.build_responses_body("incomplete", 64, "max_output_tokens"),
        payloads.build_anthropic_body("max_tokens", 64),
        payloads.build_interactions_body("incomplete", 64),
        payloads.build_converse_body("max_tokens", 64),
        payloads.build_cohere_body("MAX_TOKENS", 64),
        payloads.build_ollama_body("length", 64),
    ],
)
def test_response_of_each_dialect_is_read_with_and_without_envelope(read_rows, body):
    rows = read_rows([body, {"endpoint": "summary", "response": body}])
    assert [(row.outcome, row.output_tokens, row.endpoint) for row in rows] == [
        ("truncated", 64, None),
        ("truncated", 64, "summary"),
    ]
    assert all(row.output_inspected and row.generation_id is None for row in rows)


def test_recorded_responses_match_classify(read_rows):
    with gzip.open(get_shared_path("corpus/exchanges.jsonl.gz")) as corpus_file:
        exchanges = [item for item in map(json.loads, corpus_file) if item["expect"] and not item["streamed"]]
    bodies = [json.loads(item["response_body"]) for item in exchanges if item["expect"]["reasons"]]
    rows = read_rows(bodies)
    assert len(rows) > 300
    assert [(row.outcome, row.cause, row.response_model) for row in rows] == [
        (generation.outcome, generation.cause, generation.response_model)
        for generation in map(classify, bodies)
    ]


@pytest.mark.parametrize(
    ("settings", "response", "expected_outcome", "expected_cause"),
    [
        ({}, build_chat_response(" \n", "stop", 2), "empty", None),
        ({}, build_chat_response("I will check that. " * 200, "length", 900), "truncated", "repetition"),
        (JSON_MODE, build_chat_response('{"items": [1, 2', "stop", 9), "malformed", None),
        (JSON_MODE, build_chat_response('{"items": [1, 2]}', "stop", 900), "complete", None),
        ({}, build_chat_response("A response that has no usage object.", "stop", None), "complete", None),
    ],
)
def test_saved_response_with_text_matches_live_call(
    read_rows, provider, settings, response, expected_outcome, expected_cause
):
    request = {"model": "m", "max_tokens": 900, "messages": [{"role": "user", "content": "Hi"}], **settings}
    provider.set_responses(json_response(response))
    with instrument_in_memory(), httpx.Client() as client, watch() as generations:
        client.post(f"{provider.url}/v1/chat/completions", json=request)
    logged_call = {"request": request, "response": response}
    batch_result = {"custom_id": "1", "response": {"status_code": 200, "body": response}}
    rows = read_rows([logged_call, batch_result], [{"custom_id": "1", "body": request}])
    expected = (expected_outcome, expected_cause, 900, generations[0].estimated_output_tokens)
    assert [
        (item.outcome, item.cause, item.cap, item.estimated_output_tokens) for item in [*generations, *rows]
    ] == [expected] * 3
    assert ("usage" in response) == (rows[0].estimated_output_tokens is None)


@pytest.mark.parametrize(
    ("arguments", "response"),
    [
        ({"messages": [], "max_completion_tokens": 64}, TRUNCATED_CHAT),
        ({"contents": "", "config": {"max_output_tokens": 64}}, TRUNCATED_GEMINI),
        ({"contents": "", "generation_config": {"max_output_tokens": 64}}, TRUNCATED_GEMINI),
        ({"messages": [], "extra_body": {"max_tokens": 64}}, TRUNCATED_CHAT),
        ({"messages": [], "max_tokens": 900, "extra_body": {"max_tokens": 64}}, TRUNCATED_CHAT),
        ({"messages": [], "max_tokens": 900, "n_predict": 64}, TRUNCATED_CHAT),
        ({"messages": [], "optional_params": {"max_tokens": 64}}, TRUNCATED_CHAT),
        ({"messages": [], "max_tokens": 64, "max_completion_tokens": str(openai.omit)}, TRUNCATED_CHAT),
        ({"messages": [], "max_tokens": 64, "max_completion_tokens": str(openai.NOT_GIVEN)}, TRUNCATED_CHAT),
        ({"messages": [], "max_completion_tokens": 64}, build_minimal_record("max_tokens", 64)),
        ({"messages": [], "max_tokens": 64}, {"Finish Reason": "length", "tokens_out": 64}),
    ],
)
def test_logged_request_gives_cap(read_rows, arguments, response):
    [row] = read_rows({"request": arguments, "response": response})
    assert (row.cap, row.cap_known, row.cause) == (64, True, "requested_cap")


@pytest.mark.parametrize("response", [TRUNCATED_CHAT, {"Finish Reason": "length", "tokens_out": 64}])
@pytest.mark.parametrize(
    ("settings", "expected_cap_known"),
    [
        ({"config": str(genai.GenerateContentConfig(max_output_tokens=64))}, False),
        ({"custom": {"maxTokens": 64}}, False),
        ({"messages": None, "temperature": 1}, False),
        ({"config": str(genai.GenerateContentConfig(temperature=1))}, True),
        ({"max_tokens": str(openai.omit)}, True),
        ({"options": {"num_predict": -1}}, True),
    ],
)
def test_request_without_cap_is_trusted_only_if_complete(read_rows, response, settings, expected_cap_known):
    [row] = read_rows({"request": {"messages": ["max_tokens=5"], **settings}, "response": response})
    expected_cause = "provider_default" if expected_cap_known else None
    assert (row.cap, row.cap_known, row.cause) == (None, expected_cap_known, expected_cause)


@pytest.mark.parametrize(("reason", "expected_outcome"), [("length", "truncated"), ("stop", "complete")])
@pytest.mark.parametrize("dialect", ["chat", "anthropic", "gemini", "ollama"])
def test_saved_stream_is_one_generation(read_rows, read_status, dialect, reason, expected_outcome):
    events = re.findall(rb"\{.*\}", b"".join(getattr(payloads, f"build_{dialect}_events")(reason, 64)))
    [row] = read_rows(b"\n".join(events))
    assert (row.outcome, row.estimated_output_tokens, row.output_inspected) == (expected_outcome, None, False)
    assert (read_status.skipped_count, read_status.ignored.total()) == (0, len(events) - 1)


def test_anthropic_stream_helper_events_are_one_generation(read_rows, read_status, provider):
    provider.set_responses(stream_response(payloads.build_anthropic_events("max_tokens", 64)))
    with (
        anthropic.Anthropic(base_url=provider.url, api_key="dummy") as client,
        client.messages.stream(model="m", max_tokens=64, messages=[]) as stream,
    ):
        events = [event.model_dump(mode="json", warnings=False) for event in stream]
    for saved_events in (events, events[-1:]):
        assert [row.outcome for row in read_rows(saved_events * 3)] == ["truncated"] * 3
    assert read_status.skipped_count == 0


@pytest.mark.parametrize("replacement", [r": \1.0", r': "\1"'])
def test_counts_saved_as_floats_or_strings_are_converted(read_rows, replacement):
    text = json.dumps(TRUNCATED_CHAT)
    assert read_rows(re.sub(r": (\d+)", replacement, text)) == read_rows(text)


@pytest.mark.parametrize(
    "record",
    [
        build_minimal_record("max_tokens", 512, reasoning_tokens=500),
        {"stop_reason": "max_tokens", "usage": {"output_tokens": 512, "reasoning_tokens": 500}},
        {
            "finish_reason": "length",
            "usage": {"completion_tokens": 512, "completion_tokens_details": {"reasoning_tokens": 500}},
        },
    ],
)
def test_minimal_record_gives_counts_outside_its_dialect(read_rows, record):
    [row] = read_rows(record | {"input_tokens": 70})
    assert (row.input_tokens, row.output_tokens, row.cause) == (70, 512, "reasoning_budget")


@pytest.mark.parametrize(
    ("batch_request", "result"),
    [
        (
            {"custom_id": "1", "url": "/v1/chat/completions", "body": {"max_tokens": 64}},
            {"custom_id": "1", "response": {"status_code": 200, "body": TRUNCATED_CHAT}, "error": None},
        ),
        (
            {"custom_id": "1", "body": {"max_tokens": 64, "tools": [{"result": {}}]}},
            {"custom_id": "1", "response": {"status_code": 200, "body": TRUNCATED_CHAT}},
        ),
        (
            {"requests": [{"custom_id": "1", "params": {"max_tokens": 64}}]},
            {
                "custom_id": "1",
                "result": {"type": "succeeded", "message": payloads.build_anthropic_body("max_tokens", 64)},
            },
        ),
        (
            {"key": "1", "request": {"contents": [], "generation_config": {"max_output_tokens": 64}}},
            {"key": "1", "response": TRUNCATED_GEMINI},
        ),
    ],
    ids=["OpenAI", "Mistral", "Anthropic", "Gemini"],
)
def test_batch_result_gets_cap_from_request_file(read_rows, read_status, batch_request, result):
    [row] = read_rows(result, batch_request)
    assert (row.outcome, row.cap, read_status.problems) == ("truncated", 64, [])
    [row] = read_rows(result)
    assert (row.cap, row.cap_known) == (None, False)


def test_batch_requests_with_same_id_and_different_caps_give_no_cap(read_rows):
    requests = [{"custom_id": "1", "body": {"messages": [], "max_tokens": cap}} for cap in (64, 900, 64)]
    [row] = read_rows({"custom_id": "1", "response": TRUNCATED_CHAT}, requests)
    assert (row.cap, row.cap_known) == (None, False)


def test_failed_batch_results_are_ignored(read_rows, read_status):
    results = [
        {"custom_id": "1", "response": None, "error": {"code": "batch_expired"}},
        {"custom_id": "2", "response": {"status_code": 400, "body": {"error": {"code": "invalid"}}}},
        {"key": "3", "error": {"code": 3}},
        *({"custom_id": name, "result": {"type": name}} for name in ("errored", "canceled", "expired")),
    ]
    assert (read_rows(results), read_status.skipped_count) == ([], 0)
    assert read_status.ignored == {"of requests that failed or never ran": 6}


@pytest.mark.parametrize(
    "content",
    [
        "finish_reason\nbudget_spent\n",
        "reason,output_tokens\nbudget_spent,5\n",
        build_chat_response("Some text", "budget_spent", 5),
        {"name": "chat", "attributes": {"gen_ai.response.finish_reasons": ["budget_spent"]}},
    ],
)
def test_reasons_variable_maps_custom_reason(read_rows, monkeypatch, content):
    assert "truncated" not in [row.outcome for row in read_rows(content)]
    monkeypatch.setenv("OTEL_PYTHON_STOPREASON_REASONS", "budget_spent=truncated")
    assert [row.outcome for row in read_rows(content)] == ["truncated"]


def test_invalid_reasons_variable_raises_input_error(read_rows, monkeypatch):
    monkeypatch.setenv("OTEL_PYTHON_STOPREASON_REASONS", "budget_spent=short")
    with pytest.raises(InputError, match="OTEL_PYTHON_STOPREASON_REASONS"):
        read_rows(TRUNCATED_CHAT)
