"""Column names and cell values of CSV exports."""

import csv
import io

import pytest
from google.genai import types as genai

from otel_stopreason import classify
from otel_stopreason._errors import InputError


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("input_tokens;cache_read_input_tokens;cache_creation_input_tokens", "50;4000;46"),
        ("usage", "Usage(cache_creation_input_tokens=46, cache_read_input_tokens=4000, input_tokens=50)"),
        ("prompt_tokens;cache_read_input_tokens", "4096;4000"),
        ("gen_ai.usage.input_tokens;gen_ai.usage.cache_read.input_tokens", "4096;4000"),
    ],
)
def test_cached_input_tokens_are_counted_once(read_rows, header, cells):
    [row] = read_rows(f"stop_reason;{header}\nmax_tokens;{cells}\n")
    assert row.input_tokens == 4096


@pytest.mark.parametrize(
    ("header", "cells", "expected_outcome"),
    [
        ("outcome,finish_reason", "refused,stop", "refused"),
        ("outcome,finish_reason", "complete,length", "truncated"),
        ("outcome,reasons", "failed,length", "failed"),
        ("stopreason.outcome,gen_ai.response.finish_reasons", "tool_call,stop", "tool_call"),
    ],
)
def test_outcome_column_overrides_reason_only_if_trusted(read_rows, header, cells, expected_outcome):
    assert [row.outcome for row in read_rows(f"{header}\n{cells}\n")] == [expected_outcome]


@pytest.mark.parametrize("format_reason", [str, repr])
@pytest.mark.parametrize("usage_format", ["columns", "repr", "json"])
def test_printed_gemini_objects_give_reason_and_counts(read_rows, format_reason, usage_format):
    usage = genai.GenerateContentResponseUsageMetadata(
        prompt_token_count=9, candidates_token_count=12, thoughts_token_count=500, total_token_count=521
    )
    record = {
        "columns": {
            f"usage_metadata.{name}": token_count
            for name, token_count in usage.model_dump(exclude_none=True).items()
        },
        "repr": {"usage_metadata": repr(usage)},
        "json": {"usage": usage.model_dump_json(by_alias=True)},
    }[usage_format] | {"finish_reason": format_reason(genai.FinishReason.MAX_TOKENS)}
    csv.writer(text := io.StringIO()).writerows([record, record.values()])
    [row] = read_rows(text.getvalue())
    assert (row.outcome, row.cause) == ("truncated", "reasoning_budget")
    assert (row.input_tokens, row.output_tokens, row.reasoning_tokens) == (9, 512, 500)


def test_count_column_sets_row_weight(read_rows):
    rows = read_rows("finish_reason,completion_tokens,count\nstop,90,951\nlength,512,49\nstop,7,0\n")
    assert [(row.output_tokens, row.weight) for row in rows] == [(90, 951), (512, 49)]


def test_total_row_is_not_a_generation(read_rows):
    assert len(read_rows("stop_reason,output_tokens\nstop,5\nTotal,5\n")) == 1


def test_zero_output_tokens_without_text_is_not_empty(read_rows):
    [row] = read_rows("stop_reason,output_tokens\nstop,0\n")
    assert (row.outcome, row.estimated_output_tokens, row.output_inspected) == ("complete", None, False)


def test_openrouter_activity_gives_model_counts_and_cancellations(read_rows):
    rows = read_rows(
        "generation_id,created_at,tokens_prompt,tokens_completion,tokens_reasoning,model_permaslug,"
        "provider_name,cancelled,streamed,finish_reason_raw,finish_reason_normalized\n"
        "gen-1,2027-01-05 10:00:02.100,80,300,200,acme/m,Acme,false,true,provider_code,length\n"
        "gen-2,2027-01-05 10:00:03.100,80,12,0,acme/m,Acme,true,true,,\n"
        "gen-3,2027-01-05 10:00:04.100,80,40,0,acme/m,Acme,false,true,STOP,\n"
    )
    assert [(row.outcome, row.output_tokens) for row in rows] == [
        ("truncated", 300),
        ("abandoned", 12),
        ("complete", 40),
    ]
    row = rows[0]
    assert (row.response_model, row.input_tokens, row.reasoning_tokens) == ("acme/m", 80, 200)
    assert (row.response_id, row.generation_id, row.output_inspected) == ("gen-1", None, False)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("stop_reason,output_tokens\nlength,1.000\n", "line 2: output_tokens is 1.000"),
        ("stop_reason,stop_reason\nlength,stop\n", "two columns are named 'stop_reason'"),
    ],
)
def test_ambiguous_table_raises_input_error(read_rows, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_rows(content)


@pytest.mark.parametrize("reason", ["stop", "tool_calls", "length", "model_length", "content_filter", "new"])
@pytest.mark.parametrize("model", ["gpt-5", "grok-4"])
def test_row_has_same_outcome_and_cause_as_response_at_every_length(read_rows, reason, model):
    counts = [
        (output_tokens, reasoning_tokens)
        for output_tokens in (1, 99, 100, 101, 160, 900)
        for reasoning_tokens in (0, 1, 60)
    ]
    lines = [
        f"{reason},{model},100,{output_tokens},{reasoning_tokens}\n"
        for output_tokens, reasoning_tokens in counts
    ]
    rows = read_rows("finish_reason,model,max_tokens,output_tokens,reasoning_tokens\n" + "".join(lines))
    for row, (output_tokens, reasoning_tokens) in zip(rows, counts, strict=True):
        usage = {"completion_tokens": output_tokens, "reasoning_tokens": reasoning_tokens}
        expected = classify({"model": model, "choices": [{"finish_reason": reason}], "usage": usage}, cap=100)
        assert (row.outcome, row.cause, row.masked) == (expected.outcome, expected.cause, expected.masked)


def test_column_name_with_python_syntax_is_read_as_name(read_rows):
    [row] = read_rows("finish_reason']) #,{max_tokens}\\\nlength,64\n")
    assert (row.outcome, row.cap) == ("truncated", 64)
