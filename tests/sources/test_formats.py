"""The logs of Langfuse, LiteLLM, Bedrock, Inspect and coding agents."""

import json
import sys
import zipfile

import pytest

from otel_stopreason._errors import InputError
from otel_stopreason._sources import find_responses
from tests.sources.samples import (
    ANTHROPIC_BODY,
    ANTHROPIC_REQUEST,
    CHAT_BODY,
    EXPORTS,
    INSPECT_HEADER,
    INSPECT_SAMPLE,
    OBSERVATION,
    OBSERVATION_WITHOUT_REASON,
    build_archive,
    build_transcript_line,
)


@pytest.mark.parametrize("export", EXPORTS)
def test_export_gives_truncation_cap_model_and_time(read_rows, read_status, export):
    [row] = read_rows(EXPORTS[export])
    assert (row.outcome, row.cause, row.cap, row.output_tokens) == ("truncated", "requested_cap", 64, 64)
    assert (row.time.timestamp(), read_status.problems) == (1799150400, [])
    assert row.response_model
    assert row.endpoint == ("summary" if export.startswith("Langfuse") else None)


def test_langfuse_usage_details_are_added(read_rows):
    [row] = read_rows(OBSERVATION)
    assert (row.input_tokens, row.output_tokens, row.reasoning_tokens, row.trace_id) == (9, 64, 4, "1")


def test_langfuse_attribute_in_otlp_form_is_an_integer(read_rows):
    attributes = {"ai.usage.reasoningTokens": '{"intValue":0}'}
    [row] = read_rows(OBSERVATION | {"metadata": {"attributes": attributes}})
    assert row.reasoning_tokens == 0


def test_langfuse_nested_generations_are_counted_once(read_rows):
    assert len(read_rows([OBSERVATION, OBSERVATION | {"id": "9", "parentObservationId": "2"}])) == 1


@pytest.mark.parametrize("output", [{"stop_reason": "speeding"}, [{"finish_reason": "deadline"}], "{"])
def test_model_output_that_resembles_a_response_gives_no_reason(read_rows, read_status, output):
    assert read_rows(OBSERVATION_WITHOUT_REASON | {"output": output}) == []
    assert read_status.ignored == {"of model calls whose span has no finish reason": 1}


def test_bedrock_batch_output_gives_cap_and_ignores_errors(read_rows, read_status):
    record = {"recordId": "1", "modelInput": ANTHROPIC_REQUEST}
    [row] = read_rows([record | {"modelOutput": ANTHROPIC_BODY}, record | {"error": {"errorCode": 400}}])
    assert (row.outcome, row.cap) == ("truncated", 64)
    assert read_status.ignored == {"of requests that failed or never ran": 1}


@pytest.mark.parametrize(
    "log",
    [
        json.dumps(INSPECT_HEADER | {"samples": [INSPECT_SAMPLE]}, indent=2),
        build_archive({"samples/1_epoch_1.json": INSPECT_SAMPLE, "header.json": INSPECT_HEADER}),
        build_archive({"_journal/start.json": INSPECT_HEADER, "samples/1_epoch_1.json": INSPECT_SAMPLE}),
    ],
    ids=["json", "eval", "running eval"],
)
def test_inspect_log_gives_one_row_per_model_call(read_rows, log):
    assert [(row.endpoint, row.outcome, row.cap, row.input_tokens) for row in read_rows(log)] == [
        ("summary", "truncated", 64, 9),
        ("summary", "complete", None, 9),
    ]


def test_inspect_sample_without_events_uses_output_and_plan_cap(read_rows):
    [row] = read_rows(INSPECT_HEADER | {"samples": [{"output": INSPECT_SAMPLE["output"]}]})
    assert (row.outcome, row.cap) == ("truncated", 64)


def test_inspect_archive_with_zstd_is_read_or_names_the_package(read_rows, monkeypatch):
    if sys.version_info >= (3, 14):
        module = zipfile
    else:
        from backports.zstd import zipfile as module
    archive_members = {"header.json": INSPECT_HEADER, "samples/1.json": INSPECT_SAMPLE}
    archive = build_archive(archive_members, module, module.ZIP_ZSTANDARD)
    assert len(read_rows(archive)) == 2
    if module is not zipfile:
        monkeypatch.setitem(sys.modules, "backports.zstd.zipfile", None)
        with pytest.raises(InputError, match=r"pip install backports\.zstd"):
            read_rows(archive)


def test_inspect_archive_with_corrupt_member_keeps_other_samples(read_rows, read_status):
    samples = {"samples/1.json": INSPECT_SAMPLE | {"id": "first"}, "samples/2.json": INSPECT_SAMPLE}
    archive = build_archive({"header.json": INSPECT_HEADER} | samples, compression=zipfile.ZIP_STORED)
    assert (len(read_rows(archive.replace(b"first", b"wrong"))), read_status.skipped_count) == (2, 1)


def test_transcript_lines_with_one_message_id_are_one_generation(read_rows, read_status):
    thinking_block = {"type": "thinking", "thinking": "Text"}
    lines = [
        {"type": "summary", "summary": "Text"},
        {"type": "user", "uuid": "u", "message": {"role": "user", "content": "Hi"}},
        build_transcript_line("a", None, 2),
        build_transcript_line("b", "end_turn", 30, thinking_block),
        build_transcript_line("a", "max_tokens", 64),
        build_transcript_line("b", "end_turn", 30),
        build_transcript_line("b", "end_turn", 30, thinking_block),
        build_transcript_line("c", None, 2),
        build_transcript_line("c", None, 2),
        build_transcript_line("d", "stop_sequence", 0, model="<synthetic>"),
        {"type": "result", "session_id": "s", "num_turns": 3, "stop_reason": "end_turn"},
    ]
    rows = read_rows(lines, lines[:5])  # A resumed session repeats earlier lines.
    assert [(row.outcome, row.output_tokens) for row in rows] == [("truncated", 64), ("complete", 30)]
    assert (read_status.skipped_count, read_status.ignored["of model calls that have no stop reason"]) == (
        0,
        1,
    )


@pytest.mark.parametrize(
    "record",
    [
        {"key": "1", "request": {}, "finish_reason": "length"},
        {"custom_id": "1", "body": CHAT_BODY},
        {"type": "assistant", "session_id": "s", "response": CHAT_BODY},
        {"name": "report", "observations": ["Text"], "response": CHAT_BODY},
        "call_type,startTime,finish_reason\nchat,,length\n",
    ],
)
def test_application_log_that_resembles_a_format_is_read(read_rows, record):
    assert [row.outcome for row in read_rows(record)] == ["truncated"]


def test_pi_session_gives_outcomes_and_cached_input(read_rows, read_status):
    usage = {"input": 5, "cacheRead": 3, "cacheWrite": 1, "output": 64}
    messages = [{"role": "user", "content": "Hi"}, {"role": "toolResult", "content": []}]
    messages += [{"stopReason": reason, "usage": usage} for reason in ("length", "toolUse", "aborted")]
    rows = read_rows(
        [{"type": "session"}, *({"type": "message", "message": message} for message in messages)]
    )
    assert [row.outcome for row in rows] == ["truncated", "tool_call", "abandoned"]
    assert (rows[0].input_tokens, rows[0].output_tokens, read_status.skipped_count) == (9, 64, 0)
    assert read_status.ignored == {"that are not model calls": 3}


@pytest.mark.parametrize(
    ("value", "expected_bodies"),
    [
        ({"request": ANTHROPIC_REQUEST, "response": ANTHROPIC_BODY}, [ANTHROPIC_BODY]),
        (EXPORTS["CloudWatch query"], [ANTHROPIC_BODY]),
        ({"custom_id": "1", "body": ANTHROPIC_REQUEST}, []),
        ({"modelInput": ANTHROPIC_REQUEST}, []),
        ({"title": "Text"}, None),
    ],
)
def test_find_responses_distinguishes_logs_from_other_json(value, expected_bodies):
    assert find_responses(value) == expected_bodies
