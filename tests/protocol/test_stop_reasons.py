"""Tests the interpretation of stop reasons, and that provider strings carry no free text into a record."""

from collections import Counter
from enum import Enum

import pytest

from otel_stopreason import classify
from otel_stopreason._errors import InputError
from otel_stopreason._protocol.dialects import load_dialects
from otel_stopreason._protocol.stop_reasons import interpret_reason, parse_reason_overrides
from tests.support import payloads
from tests.support.exchanges import CHAT, DIALECTS, assert_fields, build_request, replay_exchange
from tests.support.telemetry import instrument_in_memory

FREE_TEXT = "the upstream rejected the key sk-CANARY for this prompt"


@pytest.mark.parametrize(
    ("reason", "recorded_reason", "outcome"),
    [
        ("MAX_TOKENS", "MAX_TOKENS", "truncated"),
        ("toolUse", "toolUse", "tool_call"),
        ("content-filter", "content-filter", "filtered"),
        ("content_filter: RECITATION", "content_filter: RECITATION", "filtered"),
        ("call_filter: MALFORMED_FUNCTION_CALL", "call_filter: MALFORMED_FUNCTION_CALL", "malformed"),
        ("brand_new", "brand_new", "unexpected"),
        (f"error: {FREE_TEXT}", "error", "failed"),
        ("error: salary", "error", "failed"),
        (f"{FREE_TEXT}: length", "length", "truncated"),
        (FREE_TEXT, "_OTHER", "unexpected"),
        ("sk-CANARY", "_OTHER", "unexpected"),
        ("sk-a1b2c3d4", "_OTHER", "unexpected"),
        ("ann@example.test", "_OTHER", "unexpected"),
        ("4111111111111111", "_OTHER", "unexpected"),
        ("私の給料", "_OTHER", "unexpected"),
    ],
)
def test_interpret_reason_returns_safe_text_and_outcome(reason, recorded_reason, outcome):
    assert interpret_reason(reason) == (recorded_reason, outcome)
    assert interpret_reason(recorded_reason) == (recorded_reason, outcome)


def test_dialects_agree_on_outcome_of_each_reason():
    reason_outcome_pairs = {
        (reason, outcome)
        for dialect in load_dialects().values()
        for outcome, reasons in dialect.reasons.items()
        for reason in reasons.split()
    }
    assert max(Counter(reason for reason, _ in reason_outcome_pairs).values()) == 1


@pytest.mark.parametrize("value", ["length", "=truncated", "a=cut", 7, {"": "truncated"}])
def test_parse_reason_overrides_rejects_invalid_value(value):
    with pytest.raises(InputError, match=r"^reasons must"):
        parse_reason_overrides(value)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_free_text_reason_is_not_recorded(telemetry, dialect):
    path, _, request, _, build_body, _ = DIALECTS[dialect]
    body = build_body(FREE_TEXT)
    for generation in (*replay_exchange(path, request | {"stream": False}, body), classify(body)):
        assert_fields(generation, outcome="unexpected", reasons=("_OTHER",))


@pytest.mark.parametrize(
    "text", [FREE_TEXT, "https://gateway.test/m?key=CANARY", "https://a:CANARY@gateway.test"]
)
def test_free_text_in_other_provider_fields_is_not_recorded(text):
    body = payloads.build_anthropic_body("refusal", id=text, model=text, stop_details={"category": text})
    assert_fields(classify(body), response_id=None, response_model=None, refusal_category=None)


@pytest.mark.parametrize("model", ["Meta Llama 3.1 8B", "C:\\models\\a.gguf", "claude@2025", "gs://models/a"])
def test_unusual_model_name_is_recorded(model):
    assert classify(payloads.build_anthropic_body(model=model)).response_model == model


def test_str_subclass_in_response_is_recorded_as_str():
    name = Enum("Name", {"A": "a"}, type=str).A
    generation = classify(payloads.build_anthropic_body("max_tokens", model=name, id=name))
    assert repr((generation.response_model, generation.response_id)) == "('a', 'a')"


@pytest.mark.parametrize(
    ("host", "options", "event_count", "outcome"),
    [
        ("a.snowflakecomputing.com", {}, 5, "complete"),
        ("a.snowflakecomputing.com", {}, 2, "interrupted"),
        ("llm.test", {}, 5, "interrupted"),
        ("llm.test", {"reasons": {"none": "complete"}}, 5, "complete"),
        ("llm.test", {"reasons": {"none": "complete"}}, 2, "interrupted"),
    ],
)
def test_missing_reason_is_complete_only_if_server_omits_reasons(host, options, event_count, outcome):
    with instrument_in_memory(**options):
        [generation] = replay_exchange(
            CHAT, build_request(), payloads.build_chat_events(None)[:event_count], host=host
        )
    assert_fields(generation, outcome=outcome, reasons=())
