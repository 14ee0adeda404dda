"""Span exports: OTLP JSON, the console exporter, Jaeger, Tempo and Phoenix."""

import csv
import io
import json
from itertools import permutations

import httpx
import msgspec
import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from otel_stopreason import endpoint
from otel_stopreason._sources import deduplication
from tests.support import payloads
from tests.support.provider import json_response
from tests.support.telemetry import instrument_in_memory

OPENINFERENCE_ATTRIBUTES = {
    "openinference.span.kind": "LLM",
    "llm.token_count.completion": 64,
    "llm.invocation_parameters": '{"model": "m", "max_completion_tokens": 64}',
}
GEN_AI = {"gen_ai.usage.output_tokens": 64, "gen_ai.request.max_tokens": 64, "gen_ai.request.model": "m"}
LANGCHAIN_RESULT = {"generations": [[{"text": "Text", "generation_info": {"finish_reason": "length"}}]]}
ATTRIBUTES_BY_CONVENTION = {
    "GenAI conventions": GEN_AI | {"gen_ai.response.finish_reasons": ["length"]},
    "GenAI messages": GEN_AI
    | {"gen_ai.output.messages": '[{"role": "assistant", "finish_reason": "length"}]'},
    "OpenLLMetry": {
        "gen_ai.completion.0.finish_reason": "length",
        "gen_ai.usage.completion_tokens": 64,
        "gen_ai.request.max_tokens": 64.0,
        "gen_ai.request.model": "m",
    },
    "OpenInference": OPENINFERENCE_ATTRIBUTES | {"llm.finish_reason": "length"},
    "OpenInference, response": OPENINFERENCE_ATTRIBUTES
    | {"output.value": json.dumps(payloads.build_chat_body("length", 64))},
    "OpenInference, LangChain": OPENINFERENCE_ATTRIBUTES | {"output.value": json.dumps(LANGCHAIN_RESULT)},
    "OpenInference, model's JSON": OPENINFERENCE_ATTRIBUTES
    | {"llm.finish_reason": "length", "output.value": '{"status": "completed", "output": []}'},
}


def export_otlp(spans):
    return [MessageToDict(encode_spans([span])) for span in spans]


def export_tempo(spans):
    text = json.dumps(MessageToDict(encode_spans(spans)))
    return text.replace("resourceSpans", "batches").replace("scopeSpans", "instrumentationLibrarySpans")


def export_jaeger(spans):
    jaeger_spans = [
        {
            "traceID": f"{span.context.trace_id:x}",
            "spanID": f"{span.context.span_id:x}",
            "references": [{"refType": "CHILD_OF", "spanID": f"{span.parent.span_id:x}"}]
            if span.parent
            else [],
            "startTime": span.start_time // 1000,
            "tags": [
                {"key": name, "value": json.dumps(value) if isinstance(value, tuple) else value}
                for name, value in span.attributes.items()
            ],
        }
        for span in spans
    ]
    return {"data": [{"traceID": jaeger_spans[0]["traceID"], "spans": jaeger_spans}]}


def export_phoenix_records(spans):
    return [
        {
            "name": span.name,
            "context.trace_id": f"{span.context.trace_id:x}",
            "context.span_id": f"{span.context.span_id:x}",
            "parent_id": span.parent and f"{span.parent.span_id:x}",
            "end_time": span.end_time // 10**6,
            **{f"attributes.{name}": value for name, value in span.attributes.items()},
        }
        for span in spans
    ]


def export_phoenix_csv(spans):
    span_records = export_phoenix_records(spans)
    writer = csv.DictWriter(
        text := io.StringIO(), sorted({name for span_record in span_records for name in span_record})
    )
    writer.writeheader()
    writer.writerows(span_records)
    return text.getvalue()


EXPORTERS = {
    "OTLP lines": export_otlp,
    "OTLP document": lambda spans: json.dumps(MessageToDict(encode_spans(spans)), indent=2),
    "console": lambda spans: "\n".join(span.to_json() for span in spans),
    "Tempo": export_tempo,
    "Tempo v2": lambda spans: {"trace": MessageToDict(encode_spans(spans))},
    "Jaeger": export_jaeger,
    "Phoenix JSON": export_phoenix_records,
    "Phoenix CSV": export_phoenix_csv,
}


@pytest.mark.parametrize("convention", ATTRIBUTES_BY_CONVENTION)
def test_foreign_spans_in_every_export_give_cap_and_counts(read_rows, read_status, telemetry, convention):
    start_span = telemetry.tracer.start_as_current_span
    agent_attributes = ATTRIBUTES_BY_CONVENTION["GenAI conventions"] | {
        "gen_ai.operation.name": "invoke_agent"
    }
    with start_span("agent", attributes=agent_attributes):
        for _ in range(2):
            with (
                start_span("chat", attributes=ATTRIBUTES_BY_CONVENTION[convention]),
                start_span("POST", attributes={"http.route": "/x"}),
            ):
                pass
    for name, export in EXPORTERS.items():
        rows = read_rows(export(telemetry.spans))
        assert [(row.cause, row.cap, row.output_tokens, row.request_model) for row in rows] == [
            ("requested_cap", 64, 64, "m")
        ] * 2, name
        assert rows[0].time.timestamp() == pytest.approx(telemetry.spans[0].end_time / 1e9, abs=60), name
    assert (read_status.problems, read_status.ignored) == ([], {})


@pytest.mark.parametrize("foreign_span", ["none", "parent", "shared"])
def test_own_spans_give_same_rows_as_journal(read_rows, provider, tmp_path, foreign_span):
    journal = tmp_path / "journal"
    attributes = {"gen_ai.operation.name": "chat"} if foreign_span == "shared" else {}
    with (
        instrument_in_memory(journal=str(journal)) as telemetry,
        httpx.Client() as client,
        endpoint("summary", cap=1024),
    ):
        for reason, output_tokens, cap in [("stop", 30, None), ("length", 512, 512), ("stop", 700, 2048)]:
            provider.set_responses(json_response(body := payloads.build_chat_body(reason, output_tokens)))
            request = {
                "model": "m",
                "max_tokens": cap,
                "messages": [{"role": "user", "content": str(not cap)}],
            }
            with telemetry.tracer.start_as_current_span("outer", attributes=attributes) as span:
                client.post(f"{provider.url}/v1/chat/completions", json=request)
                if foreign_span != "none":
                    span.set_attribute("gen_ai.response.finish_reasons", [reason])
                    span.set_attribute("gen_ai.response.model", body["model"])

    def read_comparable_rows(content):
        return [msgspec.structs.replace(row, time=None, streamed=None) for row in read_rows(content)]

    expected_rows = read_comparable_rows(journal.read_bytes())
    assert [row.cause for row in expected_rows] == [None, "cap_mismatch", None]
    assert "test_spans.py" in expected_rows[1].call_site
    assert read_comparable_rows(export_otlp(telemetry.spans)) == expected_rows
    assert read_comparable_rows(export_otlp(reversed(telemetry.spans))) == expected_rows
    assert read_comparable_rows(EXPORTERS["console"](telemetry.spans)) == expected_rows


def test_nested_spans_in_any_order_give_innermost_reason_once(read_rows, telemetry):
    start_span = telemetry.tracer.start_as_current_span
    outer_attributes = {"gen_ai.response.finish_reasons": ["stop"], "gen_ai.usage.input_tokens": 9}
    with (
        start_span("framework", attributes=outer_attributes),
        start_span("gateway", attributes=outer_attributes),
        start_span("sdk", attributes=ATTRIBUTES_BY_CONVENTION["GenAI conventions"]),
    ):
        pass
    for spans in permutations(telemetry.spans):
        assert [(row.outcome, row.input_tokens) for row in read_rows(export_otlp(spans))] == [
            ("truncated", 9)
        ]


def test_two_children_of_one_span_are_two_generations(read_rows, telemetry):
    attributes = ATTRIBUTES_BY_CONVENTION["GenAI conventions"]
    with telemetry.tracer.start_as_current_span("framework", attributes=attributes):
        for _ in range(2):
            telemetry.tracer.start_span("sdk", attributes=attributes).end()
    for spans in permutations(telemetry.spans):
        assert len(read_rows(export_otlp(spans))) == 2


def test_spans_beyond_window_are_counted_once(read_rows, telemetry, monkeypatch):
    monkeypatch.setattr(deduplication, "WINDOW_SIZE", 3)
    attributes = ATTRIBUTES_BY_CONVENTION["GenAI conventions"]
    for _ in range(20):
        with telemetry.tracer.start_as_current_span("framework", attributes=attributes):
            telemetry.tracer.start_span("sdk", attributes=attributes).end()
    assert len(read_rows(export_otlp(telemetry.spans))) == 20


def test_repeated_span_in_next_window_is_counted_once(read_rows, read_status, telemetry, monkeypatch):
    monkeypatch.setattr(deduplication, "WINDOW_SIZE", 3)
    for _ in range(7):
        telemetry.tracer.start_span("chat", attributes=ATTRIBUTES_BY_CONVENTION["GenAI conventions"]).end()
    lines = export_otlp(telemetry.spans)
    assert (len(read_rows([*lines, lines[5]])), read_status.ignored.total()) == (7, 1)


@pytest.mark.parametrize(
    "any_value",
    [
        {"intValue": "64"},
        {"intValue": 64, "stringValue": None},
        {"doubleValue": 64.0},
        {"stringValue": " 64 "},
        {"int_value": "64"},
        64,
    ],
    ids=str,
)
def test_otlp_line_and_document_give_same_row(read_rows, any_value):
    attributes = {
        "gen_ai.completion.0.finish_reason": {"stringValue": "length"},
        "gen_ai.completion.1.finish_reason": {"stringValue": "stop"},
        "gen_ai.request.stream": {"boolValue": False},
        "gen_ai.request.model": {},
        "gen_ai.request.max_tokens": any_value,
    }
    span = {
        "end_time_unix_nano": "1798761600000000000",
        "attributes": [{"key": name, "value": value} for name, value in attributes.items()],
    }
    export = {"resourceSpans": [{"instrumentationLibrarySpans": [{"spans": [span]}]}]}
    line_row, document_row = read_rows(export, json.dumps(export, indent=2))
    assert line_row == document_row
    assert (line_row.cap, line_row.reasons, line_row.streamed) == (64, ("length", "stop"), False)
    assert line_row.time.year == 2027


def test_foreign_span_without_cap_has_unknown_cap(read_rows, read_status, telemetry):
    telemetry.tracer.start_span("chat", attributes={"gen_ai.response.finish_reasons": '["length"]'}).end()
    telemetry.tracer.start_span("chat", attributes={"gen_ai.request.model": "m"}).end()
    [row] = read_rows(export_otlp(telemetry.spans))
    assert (row.cap_known, row.cause, read_status.ignored.total()) == (False, None, 1)


@pytest.mark.parametrize(("attributes", "expected"), [({}, True), ({"stopreason.cap_known": False}, False)])
def test_own_span_cap_known_is_inferred_only_without_attribute(read_rows, attributes, expected):
    [row] = read_rows({"name": "chat", "attributes": {"stopreason.outcome": "complete", **attributes}})
    assert row.cap_known is expected


def test_nested_phoenix_attributes_are_read(read_rows):
    attributes = {
        "llm": {
            "model_name": "m",
            "token_count": {"completion": 64},
            "invocation_parameters": {"max_tokens": 64},
        },
        "output": {"value": json.dumps(LANGCHAIN_RESULT)},
    }
    spans = [
        {"name": "chat", "span_kind": span_kind, "attributes": attributes} for span_kind in ("LLM", "CHAIN")
    ]
    assert [(row.outcome, row.cap, row.output_tokens) for row in read_rows(spans)] == [("truncated", 64, 64)]
