"""The span, metrics, log record and journal line of one generation."""

import json
import logging
from datetime import datetime, timedelta, timezone

import pytest
from opentelemetry.context import get_current
from opentelemetry.instrumentation.utils import suppress_http_instrumentation, suppress_instrumentation
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import SpanKind, StatusCode

from otel_stopreason import Generation, Outcome, __version__, endpoint
from otel_stopreason._instrumentation.error_reporting import ErrorReporter
from otel_stopreason._instrumentation.sinks import span_attributes
from otel_stopreason._instrumentation.sinks.base import SCHEMA_URL
from otel_stopreason._instrumentation.sinks.span import SpanFactory
from tests.support import payloads
from tests.support.clients import fetch_response
from tests.support.exchanges import CHAT, build_request, replay_exchange
from tests.support.provider import MockResponse, json_response
from tests.support.telemetry import Telemetry, instrument_in_memory

OWNER_ATTRIBUTES = {"gen_ai.operation.name": "chat"}


def send_clamped_request():
    body = payloads.build_chat_body("length", 512, 100)
    with endpoint("summarize", cap=1024, prompt_version=3):
        return replay_exchange(CHAT, build_request(512), body, host="api.openai.com")[0]


def test_truncated_generation_span_has_all_attributes(telemetry):
    with telemetry.tracer.start_as_current_span("request") as parent_span:
        generation = send_clamped_request()
    [span] = telemetry.outcome_spans
    assert (span.name, span.kind, span.status.status_code) == (
        "chat asked",
        SpanKind.CLIENT,
        StatusCode.UNSET,
    )
    assert (span.parent, generation.trace_id) == (
        parent_span.get_span_context(),
        f"{span.context.trace_id:032x}",
    )
    attributes = dict(span.attributes)
    call_stack = attributes.pop("stopreason.call_stack")
    assert attributes.pop("stopreason.call_site") == call_stack[0]
    assert [frame.rpartition(" in ")[2] for frame in call_stack[:2]] == [
        "replay_exchange",
        "send_clamped_request",
    ]
    assert attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "asked",
        "gen_ai.request.max_tokens": 512,
        "gen_ai.response.model": "served",
        "gen_ai.response.id": "c1",
        "gen_ai.response.finish_reasons": ("length",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 512,
        "gen_ai.usage.reasoning.output_tokens": 100,
        "server.address": "api.openai.com",
        "server.port": 443,
        "stopreason.outcome": "truncated",
        "stopreason.cause": "cap_mismatch",
        "stopreason.masked": False,
        "stopreason.endpoint": "summarize",
        "stopreason.configured_cap": 1024,
        "stopreason.prompt_version": "3",
        "stopreason.libraries": ("httpx2",),
        "stopreason.generation_id": "c1",
    }


def test_interrupted_stream_span_omits_unknown_values(telemetry):
    replay_exchange(CHAT, build_request(stream=True), payloads.build_chat_events()[:2])
    [span] = telemetry.spans
    assert not [name for name in span.attributes if name.startswith("gen_ai.usage") or "reasons" in name]
    assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "interrupted")
    assert telemetry.collect_points("stopreason.output_tokens") == []


def test_stream_without_usage_has_an_estimate_and_no_output_tokens(telemetry):
    events = [payloads.build_chat_chunk({"content": "some words "})] * 50 + [
        payloads.build_chat_chunk({}, "stop")
    ]
    replay_exchange(CHAT, build_request(stream=True), events)
    [span] = telemetry.spans
    assert span.attributes["stopreason.estimated_output_tokens"] >= 50
    assert "gen_ai.usage.output_tokens" not in span.attributes
    assert telemetry.collect_points("stopreason.output_tokens") == []


def test_stream_with_unfinished_choices_keeps_reason_positions(telemetry):
    reasons = [None, "length", None, "stop"]
    events = [
        payloads.build_chat_chunk({"content": "a"}, reason, index) for index, reason in enumerate(reasons)
    ]
    replay_exchange(CHAT, build_request(stream=True, n=4), events, host="llm.test:8000")
    [span] = telemetry.spans
    assert {
        "gen_ai.response.finish_reasons": ("error", "length", "error", "stop"),
        "gen_ai.request.choice.count": 4,
        "gen_ai.request.stream": True,
        "server.port": 8000,
    }.items() <= span.attributes.items()


@pytest.mark.parametrize(
    ("cap", "cap_known", "expected"), [(9, True, None), (None, True, True), (None, False, False)]
)
def test_cap_known_attribute_is_set_only_without_a_cap(cap, cap_known, expected):
    attributes = span_attributes.build_attributes(Generation(Outcome.COMPLETE, cap=cap, cap_known=cap_known))
    assert attributes.get("stopreason.cap_known") is expected


def test_attribute_names_match_the_semantic_conventions():
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
    from opentelemetry.semconv.attributes import error_attributes, server_attributes
    from opentelemetry.semconv.schemas import Schemas

    if SCHEMA_URL not in [schema.value for schema in Schemas]:
        pytest.skip(f"opentelemetry-semantic-conventions predates {SCHEMA_URL}")
    modules = gen_ai_attributes, error_attributes, server_attributes
    standard_names = {
        value for module in modules for value in vars(module).values() if isinstance(value, str)
    }
    constants = [value for name, value in vars(span_attributes).items() if name.isupper() and name[0] != "_"]
    attribute_names = {
        *span_attributes.ATTRIBUTES.values(),
        *(value for value in constants if isinstance(value, str)),
    }
    checked_names = {name for name in attribute_names if not name.startswith("stopreason.")}
    assert len(checked_names) > 10
    assert checked_names <= standard_names


def test_meter_has_version_and_schema_url(telemetry):
    [scope_metrics] = telemetry.reader.get_metrics_data().resource_metrics[0].scope_metrics
    scope = scope_metrics.scope
    assert (scope.name, scope.version, scope.schema_url) == ("otel_stopreason", __version__, SCHEMA_URL)


def test_contract_existing_span_keeps_its_full_attribute_limit(telemetry):
    owner_attributes = OWNER_ATTRIBUTES | {f"owner.{index}": index for index in range(127)}
    with telemetry.tracer.start_as_current_span("owner", attributes=owner_attributes):
        send_clamped_request()
    [span] = telemetry.spans
    assert (span.dropped_attributes, span.attributes["stopreason.outcome"]) == (0, "truncated")


def test_existing_span_of_an_unsupported_sdk_gets_a_child(caplog):
    telemetry = Telemetry()
    span_factory = SpanFactory(telemetry.tracer, ErrorReporter())
    with telemetry.tracer.start_as_current_span("owner", attributes=OWNER_ATTRIBUTES) as owner_span:
        bounded_attributes, owner_span._attributes = owner_span._attributes, dict(OWNER_ATTRIBUTES)
        span_factory.create_handle(get_current(), None, None).end(Generation(Outcome.COMPLETE), None)
        owner_span._attributes = bounded_attributes
    assert [span.name for span in telemetry.outcome_spans] == ["stopreason"]
    assert "adding to existing spans is disabled" in caplog.text


def test_metrics_do_not_depend_on_sampling():
    with instrument_in_memory(ALWAYS_OFF) as telemetry:
        send_clamped_request()
        assert telemetry.spans == ()
        assert telemetry.sum_counter("stopreason.generations", endpoint="summarize", reason="length") == 1
        assert (
            telemetry.sum_counter("stopreason.truncations", cause="cap_mismatch", cap="512", stopped_at="")
            == 1
        )
        for name, value in {
            "output_tokens": 512,
            "reasoning_tokens": 100,
            "cap_utilization_ratio": 1,
        }.items():
            [point] = telemetry.collect_points(f"stopreason.{name}")
            assert (point.count, point.sum) == (1, value)


def test_only_general_suppression_disables_recording(telemetry):
    with suppress_instrumentation():
        assert replay_exchange(CHAT, build_request(), payloads.build_chat_body()) == []
    with suppress_http_instrumentation():
        send_clamped_request()
    assert telemetry.get_only_generation().cap == 512


def test_log_record_has_the_known_fields(telemetry, caplog):
    caplog.set_level(logging.DEBUG, "otel_stopreason")
    replay_exchange(CHAT, build_request(), payloads.build_chat_body())
    send_clamped_request()
    normal_record, truncated_record = caplog.records
    assert (normal_record.levelname, truncated_record.levelname) == ("DEBUG", "INFO")
    assert truncated_record.getMessage().startswith("generation outcome='truncated' cause='cap_mismatch'")
    assert (vars(truncated_record)["stopreason.cap"], vars(truncated_record)["stopreason.generation_id"]) == (
        512,
        "c1",
    )
    assert "stopreason.cap" not in vars(normal_record)


def test_journal_line_has_all_fields(tmp_path):
    with instrument_in_memory(journal=tmp_path / "journal"):
        generation = send_clamped_request()
    journal_record = json.loads((tmp_path / "journal").read_text())
    assert list(journal_record) == ["v", "time", *Generation.__struct_fields__]
    assert (journal_record["v"], journal_record["cause"], journal_record["refusal_category"]) == (
        1,
        "cap_mismatch",
        None,
    )
    assert (journal_record["reasons"], journal_record["trace_id"], journal_record["cap_known"]) == (
        ["length"],
        generation.trace_id,
        True,
    )
    timestamp = datetime.fromisoformat(journal_record["time"].replace("Z", "+00:00"))
    assert timedelta(0) <= datetime.now(timezone.utc) - timestamp < timedelta(minutes=5)


@pytest.mark.parametrize("status", [400, 429, 500])
def test_error_status_leaves_a_span_without_an_outcome(status, provider, telemetry):
    provider.set_responses(json_response(payloads.build_chat_body(), status=status))
    fetch_response("httpx", provider.url + CHAT, json.dumps(build_request()).encode())
    [span] = telemetry.spans
    assert (span.attributes["error.type"], telemetry.outcome_spans, telemetry.generations) == (
        str(status),
        [],
        [],
    )


@pytest.mark.parametrize("client", ["httpx", "httpx2-async", "requests", "aiohttp"])
@pytest.mark.parametrize(
    "body",
    [b"", b"not JSON", b"<html>Sign in</html>", b"[]", b'{"choices": 3}', '{"choices": ["é'.encode()[:-1]],
)
def test_unparsable_body_is_counted_as_an_error(client, body, provider, telemetry):
    provider.set_responses(MockResponse(body))
    assert fetch_response(client, provider.url + CHAT, json.dumps(build_request()).encode()).body == body
    assert (telemetry.count_errors(stage="response"), telemetry.generations) == (1, [])
