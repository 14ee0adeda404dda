"""Exports with pagination, duplicate records, placeholder values and removed text."""

import json

import pytest

from tests.sources.samples import (
    CHAT_BODY,
    INVOCATION_LOG,
    LITELLM_LOG,
    OBSERVATION,
    TIME,
    build_transcript_line,
    format_csv,
)
from tests.support import payloads

SAMPLE_SPAN = {
    "name": "openai.chat",
    "context": {"trace_id": "t", "span_id": "1"},
    "end_time": TIME,
    "attributes": {"gen_ai.response.finish_reasons": ["length"], "gen_ai.response.id": "r"},
}
TEXT_BLOCK = {"type": "text", "text": "Text " * 20}
THINKING_BLOCK = {"type": "thinking", "thinking": "Text"}


def build_chat_body(reason, output_tokens, **message):
    body = payloads.build_chat_body(reason, output_tokens)
    return body | {"choices": [{"index": 0, "finish_reason": reason, "message": message}]}


@pytest.mark.parametrize(
    "export",
    [
        [{"data": [CHAT_BODY], "next_cursor": "2"}, {"data": [], "next_cursor": None}],
        {"count": 1, "results": [CHAT_BODY]},
        {"data": {"logs": [{"response": CHAT_BODY}]}},
        {"traceId": "t", "spans": [SAMPLE_SPAN], "rootSpan": SAMPLE_SPAN},
        {"response": {"inlinedResponses": {"inlinedResponses": [{"response": CHAT_BODY}]}}},
        {"events": [{"message": json.dumps(INVOCATION_LOG)}], "nextToken": "2"},
        {"@timestamp": TIME, "@message": INVOCATION_LOG},
        format_csv({"@timestamp": TIME, "@message": INVOCATION_LOG}),
        f"{TIME} {json.dumps(INVOCATION_LOG)}\n",
        [INVOCATION_LOG, {"totalRecordCount": 1, "outputTokenCount": 64}],
        [INVOCATION_LOG, {"key": "1", "status": "Bad Request", "request": {}, "response": {}}],
        [OBSERVATION, {"htmlPath": "/traces/1", "observations": ["2"], "output": CHAT_BODY}],
        {"type": "progress", "sessionId": "s", "data": {"message": build_transcript_line("a", "length", 64)}},
    ],
)
def test_envelope_gives_one_generation_and_no_problem(read_rows, read_status, export):
    assert ([row.outcome for row in read_rows(export)], read_status.problems) == (["truncated"], [])


@pytest.mark.parametrize("record", [SAMPLE_SPAN, OBSERVATION])
def test_span_in_two_pages_is_counted_once(read_rows, read_status, record):
    assert len(read_rows({"data": [record]}, {"data": [record]})) == 1
    assert read_status.ignored == {"that repeat an earlier span": 1}


@pytest.mark.parametrize(("name", "expected_count"), [("ChatOpenAI.chat", 1), (SAMPLE_SPAN["name"], 2)])
def test_spans_with_one_response_id_are_merged_across_instrumentations(read_rows, name, expected_count):
    sibling_span = SAMPLE_SPAN | {"name": name, "context": {"trace_id": "t", "span_id": "2"}}
    assert len(read_rows([SAMPLE_SPAN, sibling_span])) == expected_count


def test_forked_pi_session_is_counted_once(read_rows):
    line = {"type": "message", "message": {"stopReason": "length", "responseId": "r"}}
    assert len(read_rows(line, line)) == 1


def test_litellm_cache_hit_is_ignored(read_rows, read_status):
    assert (
        len(read_rows([LITELLM_LOG | {"cache_hit": value} for value in (None, "False", "True", True)])) == 2
    )
    assert read_status.ignored == {"of responses that a cache returned": 2}


def test_litellm_request_body_next_to_headers_gives_cap(read_rows):
    [row] = read_rows(LITELLM_LOG | {"proxy_server_request": {"headers": {}, "body": {"max_tokens": 64}}})
    assert row.cap == 64


def test_record_of_unknown_type_is_counted_as_ignored(read_rows, read_status):
    trace = {"name": "summary", "observations": [OBSERVATION | {"type": "OTHER"}]}
    assert read_rows([{"type": "other"}, trace]) == []
    assert read_status.ignored == {"that are not model calls": 2}


@pytest.mark.parametrize("cap", ["Infinity", "inf", "auto"])
def test_request_with_non_numeric_cap_has_unknown_cap(read_rows, cap):
    observation = OBSERVATION | {"modelParameters": {"max_tokens": cap, "finishReason": "length"}}
    rows = read_rows([observation, {"request": {"max_tokens": cap, "messages": []}, "response": CHAT_BODY}])
    assert [(row.outcome, row.cap_known) for row in rows] == [("truncated", False)] * 2


@pytest.mark.parametrize(
    "record",
    [
        OBSERVATION | {"usageDetails": {"input": 0, "output": 0}},
        OBSERVATION | {"usage": {"unit": "CHARACTERS"}},
        {"max_tokens": 64, "response": CHAT_BODY | {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}},
    ],
)
def test_usage_of_zeros_or_characters_is_unknown(read_rows, record):
    [row] = read_rows(record)
    assert (row.outcome, row.cause, row.output_tokens) == ("truncated", None, None)


@pytest.mark.parametrize(
    ("output_tokens", "message", "expected_outcome"),
    [
        (200, {"content": None}, "complete"),
        (200, {"content": ""}, "complete"),
        (2, {"content": ""}, "empty"),
        (200, {"content": "\n" * 200}, "empty"),
        (200, {"content": "", "reasoning_content": "Text"}, "empty"),
    ],
)
def test_response_with_removed_text_is_not_empty(read_rows, output_tokens, message, expected_outcome):
    [row] = read_rows(build_chat_body("stop", output_tokens, **message))
    assert row.outcome == expected_outcome


@pytest.mark.parametrize(
    ("suffix", "expected_outcome"),
    [("... (litellm_truncated skipped 900 chars)", "tool_call"), ("", "malformed")],
)
def test_arguments_shortened_by_log_are_not_malformed(read_rows, suffix, expected_outcome):
    tool_call = {"type": "function", "function": {"name": "f", "arguments": '{"a": "b' + suffix}}
    [row] = read_rows(build_chat_body("tool_calls", 900, tool_calls=[tool_call]))
    assert row.outcome == expected_outcome


@pytest.mark.parametrize(
    "events",
    [
        [{"generation": "a", "stop_reason": None}, {"generation": "", "stop_reason": "length"}],
        [{"object": "chat.completion.chunk", "choices": [{"delta": {}, "finish_reason": "length"}]}],
    ],
)
def test_bedrock_stream_without_usage_takes_count_from_log(read_rows, events):
    [row] = read_rows(INVOCATION_LOG | {"output": {"outputBodyJson": events, "outputTokenCount": 64}})
    assert (row.outcome, row.cause, row.output_tokens) == ("truncated", "requested_cap", 64)


@pytest.mark.parametrize(
    ("lines", "expected_outcome"),
    [
        ([(None, TEXT_BLOCK), ("end_turn", {"type": "text", "text": ""})], "complete"),
        ([("end_turn", THINKING_BLOCK), (None, TEXT_BLOCK)], "complete"),
        ([("max_tokens", TEXT_BLOCK), ("max_tokens", THINKING_BLOCK)], "truncated"),
        ([(None, THINKING_BLOCK), ("end_turn", {"type": "text", "text": ""})], "empty"),
    ],
)
def test_transcript_outcome_depends_on_all_blocks(read_rows, lines, expected_outcome):
    [row] = read_rows([build_transcript_line("a", reason, 5, block) for reason, block in lines])
    assert (row.outcome, row.cause) == (expected_outcome, None)


def test_langfuse_csv_with_json_strings_gives_name_and_time(read_rows):
    [row] = read_rows(format_csv({name: json.dumps(value) for name, value in OBSERVATION.items()}))
    assert (row.endpoint, row.response_model, row.time.timestamp()) == ("summary", "m", 1799150400)


def test_csv_with_message_column_keeps_count_column(read_rows):
    assert [row.weight for row in read_rows("message,Finish Reason,count\nText,length,5\n")] == [5]


def test_response_under_output_key_keeps_token_counts(read_rows):
    assert [row.output_tokens for row in read_rows({"type": "llm_call", "output": CHAT_BODY})] == [64]


def test_data_frame_saved_by_column_reports_required_orient(read_rows, read_status):
    assert read_rows({"context.span_id": {"0": "1"}, "attributes.output.value": {"0": "Text"}}) == []
    assert "orient='records'" in read_status.problems[0].message
