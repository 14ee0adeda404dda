"""Tests the comparison of token counts with the cap, by each provider's rules."""

import pytest

from otel_stopreason import classify
from otel_stopreason._protocol.token_accounting import ABOVE_CAP, AT_CAP, BELOW_CAP, compare_to_cap
from tests.support import payloads
from tests.support.exchanges import CHAT, MESSAGES, assert_fields, build_request, replay_exchange


@pytest.mark.parametrize(
    ("host", "model", "reason", "output_tokens", "reasoning_tokens", "outcome", "cause"),
    [
        ("llm.test", "m", "length", 8192, None, "truncated", "cap_ignored"),
        ("llm.test", "m", "length", 8192, 8000, "truncated", "cap_ignored"),
        ("llm.test", "m", "length", 520, None, "truncated", "requested_cap"),
        ("llm.test", "m", "length", 2500, 2000, "truncated", "requested_cap"),
        ("llm.test", "m", "stop", 500, 380, "truncated", "reasoning_budget"),
        ("api.openai.com", "gpt-5-mini-2025-08-07", "length", 440, 64, "truncated", "requested_cap"),
        ("api.openai.com", "o4-mini", "length", 440, 0, "truncated", "requested_cap"),
        ("api.openai.com", "gpt-5", "length", 400, 64, "truncated", "below_cap"),
        ("api.openai.com", "gpt-4o", "length", 440, 0, "truncated", "below_cap"),
        ("api.x.ai", "grok-4", "stop", 500, 380, "complete", None),
        ("api.x.ai", "grok-4", "stop", 880, 380, "truncated", "requested_cap"),
        ("api.x.ai", "grok-4", "length", 500, 380, "truncated", "reasoning_budget"),
        ("api.x.ai", "grok-4", "length", 2200, 2000, "truncated", "below_cap"),
        ("dashscope-intl.aliyuncs.com", "qwen-plus", "stop", 500, 380, "complete", None),
    ],
)
def test_cause_follows_provider_accounting(
    telemetry, host, model, reason, output_tokens, reasoning_tokens, outcome, cause
):
    body = payloads.build_chat_body(reason, output_tokens, reasoning_tokens) | {"model": model}
    [generation] = replay_exchange(CHAT, build_request(500), body, host=host)
    assert_fields(generation, outcome=outcome, cause=cause)


def test_reasoning_in_total_only_is_reasoning_budget():
    usage = {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 510}
    generation = classify(payloads.build_chat_body("length") | {"usage": usage}, 500)
    assert_fields(generation, cause="reasoning_budget", output_tokens=500, reasoning_tokens=480)


@pytest.mark.parametrize(
    ("output_tokens", "cause"), [(1400, "requested_cap"), (4000, "cap_ignored"), (300, "below_cap")]
)
def test_cap_applies_to_each_choice(output_tokens, cause):
    body = payloads.build_chat_body("length", output_tokens)
    assert classify(body | {"choices": body["choices"] * 3}, 500).cause == cause


@pytest.mark.parametrize(
    ("block_type", "reason", "output_tokens", "cause"),
    [
        ("server_tool_use", "end_turn", 500, None),
        ("server_tool_use", "max_tokens", 1800, "requested_cap"),
        ("text", "end_turn", 500, "requested_cap"),
        ("text", "max_tokens", 1800, "cap_ignored"),
    ],
)
def test_anthropic_server_tool_usage_is_sum_of_model_calls(block_type, reason, output_tokens, cause):
    body = payloads.build_anthropic_body(reason, output_tokens, model="claude")
    body["content"].insert(0, {"type": block_type})
    assert classify(body, 500).cause == cause


@pytest.mark.parametrize(("model", "cap"), [("small-2027", 200), ("small-fast", 100), ("asked", 800)])
def test_anthropic_fallback_cap_replaces_request_cap(telemetry, model, cap):
    fallbacks = [{"model": "small", "max_tokens": 200}, {"model": "small-fast", "max_tokens": 100}]
    body = payloads.build_anthropic_body("max_tokens", cap, model=model)
    [generation] = replay_exchange(MESSAGES, build_request(800, fallbacks=fallbacks), body)
    assert_fields(generation, cap=cap, cause="requested_cap")


@pytest.mark.parametrize(
    ("output_tokens", "model", "expected_comparison"),
    [(400, "m", BELOW_CAP), (495, "m", AT_CAP), (900, "m", ABOVE_CAP), (900, "claude-opus", AT_CAP)],
)
def test_compare_to_cap_allows_sums_where_provider_has_them(output_tokens, model, expected_comparison):
    assert compare_to_cap(500, output_tokens, model=model) == expected_comparison
