"""Invalid records are skipped and reported without their content, and unknown files are described."""

import gc
import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otel_stopreason._sources import ReadStatus, read_sources
from otel_stopreason._sources.field_aliases import FIELD_ALIASES
from tests.sources.samples import EXPORTS, INSPECT_HEADER, INSPECT_SAMPLE, build_archive
from tests.support.journal_samples import build_journal_record, build_minimal_record

JOURNAL_LINE = json.dumps(build_journal_record("length", 512, 512), separators=(",", ":")).encode() + b"\n"
CANARY = "my secret prompt"


@pytest.fixture
def count_rows(tmp_path):
    """Return a function that gives the row count of some bytes, and the numbers of the skipped lines."""

    def save_and_count_rows(content):
        (path := tmp_path / "input").write_bytes(content)
        row_count = len(list(read_sources([str(path)], status := ReadStatus())))
        assert status.skipped_count == len(status.problems)
        assert "secret" not in str(status.problems)
        return row_count, [problem.line for problem in status.problems]

    return save_and_count_rows


@pytest.mark.parametrize(
    "invalid_line",
    [
        CANARY.encode(),
        b"42",
        b"\xff\x00\xfe",
        b"[" * 100_000,
        json.dumps({"prompt": CANARY}).encode(),
        json.dumps({"stop_reason": [CANARY], "usage": {"output_tokens": CANARY}}).encode(),
        json.dumps({"finish_reason": "stop", "output_tokens": CANARY}).encode(),
        json.dumps({"finish_reason": CANARY, "output_tokens": 3}).encode(),
        json.dumps({"name": "chat", "attributes": [CANARY]}).encode(),
        json.dumps({"resourceSpans": CANARY}).encode(),
        JOURNAL_LINE.replace(b'"output_tokens":512', b'"output_tokens":-1').strip(),
        JOURNAL_LINE[:50],
    ],
    ids=lambda line: repr(line[:30]),
)
@pytest.mark.parametrize("index", [0, 2])
def test_invalid_line_is_skipped_with_its_number(count_rows, invalid_line, index):
    content = JOURNAL_LINE * index + invalid_line + b"\n" + JOURNAL_LINE * (4 - index)
    assert count_rows(content) == (4, [index + 1])


def test_partial_journal_line_loses_no_other_line(count_rows):
    for length in range(1, len(JOURNAL_LINE) - 1, 5):
        partial_line = JOURNAL_LINE[:length]
        assert count_rows(JOURNAL_LINE + partial_line) == (1, [2])
        assert count_rows(JOURNAL_LINE + partial_line + JOURNAL_LINE * 2) == (3, [2])
        assert count_rows(partial_line + JOURNAL_LINE * 2) == (2, [1])
    assert count_rows(JOURNAL_LINE[:-1] + JOURNAL_LINE + b"\0" * 99 + JOURNAL_LINE) == (3, [])


def test_read_sources_with_several_batches_keeps_order_of_rows_and_problems(read_rows, read_status):
    lines = [
        f'{{"finish_reason": "stop", "output_tokens": {index}, "text": "{"a" * 200}"}}\n'
        for index in range(1, 1001)
    ]
    lines[499:502] = ['{"id": 1}\n', "{invalid\n", '{"id": 2}\n']
    gc_thresholds = gc.get_threshold()
    rows = read_rows("".join(lines))
    assert [row.output_tokens for row in rows] == [*range(1, 500), *range(503, 1001)]
    assert [problem.line for problem in read_status.problems] == [500, 501, 502]
    assert gc.get_threshold() == gc_thresholds


@pytest.mark.parametrize("indent", [None, 2])
def test_invalid_array_item_loses_no_other_item(count_rows, indent):
    text = json.dumps([build_minimal_record("stop", length) for length in range(100, 110)], indent=indent)
    assert count_rows(text.replace("104", "oops").encode()) == (9, [26 if indent else 1])
    assert count_rows(text[: text.index("109")].encode()) == (9, [56 if indent else 1])


def test_invalid_document_reports_line_of_syntax_error(read_rows, read_status):
    assert read_rows('{\n  "data": [\n    {"finish_reason": "stop",\n    }\n  ]\n}') == []
    description, problem = (problem.message for problem in read_status.problems)
    assert description == "looks like JSON, but has no valid JSON object"
    assert problem.startswith(("not valid JSON (line 3: ", "not valid JSON (line 4: "))


def test_truncated_gzip_file_gives_preceding_records(read_rows, read_status):
    text = "".join(json.dumps(build_minimal_record("stop", length)) + "\n" for length in range(1200))
    assert 1150 < len(read_rows(gzip.compress(text.encode())[:-40])) < 1200
    assert any("gzip" in problem.message for problem in read_status.problems)


def test_invalid_csv_records_are_skipped_with_their_numbers(count_rows):
    csv_text = f"stop_reason,output_tokens,model\nstop,1,m\nstop,x,m\n{CANARY},3,m\n"
    csv_text += 'stop,4,m,5\n"a"b,1,m\nstop,2\nlen'
    assert count_rows(csv_text.encode()) == (2, [3, 4, 5, 6, 8])


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (f"{CANARY}\n".encode() * 500, "has no JSON object, and no CSV header with a stop_reason"),
        (
            b"name,model,prompt_tokens\nx,m,3\n",
            "looks like CSV with columns for input_tokens, response_model",
        ),
        (
            b"stop_reason,output_tokens\n,5\n",
            "looks like a CSV export, but none of its model calls has a stop",
        ),
        (
            [{"level": "info", "text": CANARY, CANARY: 1}],
            "looks like JSON records with the keys level, text,",
        ),
        ([{"custom_id": "1", "body": {}}], "looks like batch requests"),
        ([{"traceID": "1", "spans": [{"tags": []}]}], "looks like Jaeger traces, but has no model call"),
        (
            [{"name": "chat", "attributes": {"gen_ai.request.model": "m"}}],
            "looks like spans, but none of its model calls has a stop reason",
        ),
        (build_archive({"header.json": INSPECT_HEADER}), "looks like an Inspect log, but has no model call"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_source_without_generations_is_described(read_rows, read_status, content, expected_message):
    assert read_rows(content) == []
    assert expected_message in read_status.problems[0].message
    assert "secret" not in str(read_status.problems)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "no generations found"),
        (b"[]", "no generations found"),
        (f"{CANARY}\n".encode() * 500, "has no JSON object"),
        (build_archive({"xl/workbook.xml": ""}), "save the sheet as CSV"),
        (b"PK\x03\x04....", "save the sheet as CSV"),
    ],
    ids=["empty", "empty array", "text", "workbook", "corrupt zip"],
)
def test_source_without_generations_exits_with_cause(diagnose, content, expected_message):
    message = diagnose.get_error_message(content, "--fail-above", "1%")
    assert expected_message in message
    assert len(message) < 3000


def test_missing_file_or_directory_exits_with_cause(diagnose, tmp_path):
    assert "No such file" in diagnose.get_error_message(JOURNAL_LINE, tmp_path / "absent")
    assert "cannot read" in diagnose.get_error_message(tmp_path)


VALID_RECORDS = [
    build_minimal_record("length", 5),
    build_journal_record("length", 5, 5) | {"v": True},
    INSPECT_HEADER | {"samples": [INSPECT_SAMPLE]},
    {"custom_id": "1", "body": {"max_tokens": 5}},
    {"type": "assistant", "uuid": "1", "message": {"id": "1", "stop_reason": "end_turn", "usage": {}}},
    {"traceID": "1", "spans": [{"spanID": "1", "tags": [{"key": "llm.finish_reason", "value": "stop"}]}]},
    {"name": "chat", "attributes": {"stopreason.outcome": "truncated", "gen_ai.response.finish_reasons": []}},
    *(export for export in EXPORTS.values() if isinstance(export, dict)),
]
KEY_STRATEGY = st.sampled_from(
    [names.split()[0] for names in FIELD_ALIASES.values()]
    + ["stop_reason", "choices", "response", "result", "body", "message", "request", "status_code", "error"]
    + ["data", "type", "attributes", "key", "value", "values"]
)
SCALAR_STRATEGY = st.sampled_from(
    [None, True, 1, -1, 512, 1e300, 10**30, "", "length", "truncated", "\ud800", "9" * 5000, "²", "[1]", "{}"]
)
JSON_VALUES = st.recursive(
    SCALAR_STRATEGY,
    lambda child: st.lists(child, max_size=2) | st.dictionaries(KEY_STRATEGY, child, max_size=4),
    max_leaves=6,
)


def mutate_value(data, value):
    """Return `value` with one nested value replaced, or with keys added to one nested object."""
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 3)):
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value = value.copy()
        value[key] = mutate_value(data, value[key])
        return value
    if isinstance(value, dict) and data.draw(st.booleans()):
        return value | data.draw(st.dictionaries(KEY_STRATEGY, JSON_VALUES, max_size=4))
    return data.draw(JSON_VALUES)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(VALID_RECORDS), st.data())
def test_mutated_record_loses_no_other_record(diagnose, record, data):
    line = json.dumps(mutate_value(data, record)).encode()
    assert diagnose.run_json(JOURNAL_LINE + line + b"\n" + JOURNAL_LINE)["total"] >= 2
