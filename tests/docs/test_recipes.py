"""Runs the code blocks of docs/recipes.md through the real SDKs."""

import json
import subprocess
import sys

import pytest

from otel_stopreason import Refused, Truncated, UnexpectedStop, UnknownModel
from tests.support.docs import get_code_block
from tests.support.payloads import TEXT, build_anthropic_body, build_chat_body, build_chat_events
from tests.support.provider import json_response, stream_response
from tests.support.sdk_objects import MESSAGES, REQUEST_ARGUMENTS, create_client

PAGE_PATH = "docs/recipes.md"
REPETITIVE_TEXT = "The parcel is on its way to you. " * 60
TOOL_USE = ({"type": "tool_use", "id": "t1", "name": "add", "input": {"a": 1}},)


def load_recipe(heading, name):
    return get_code_block(PAGE_PATH, "python", heading).run()[name]


def get_sent_values(provider, field):
    return [json.loads(body).get(field) for *_, body in provider.requests]


def count_recoveries(telemetry):
    return sum(data_point.value for data_point in telemetry.collect_points("stopreason.recoveries"))


def build_tool_call_response(reason, output_tokens, arguments='{"city": "Os'):
    call = {"id": "t", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return json_response(build_chat_body(reason, output_tokens, text=None, tool_calls=[call]))


@pytest.fixture
def openai(provider):
    return create_client("openai", provider.url)


@pytest.fixture
def anthropic(provider):
    return create_client("anthropic", provider.url)


def test_guards_example_returns_partial_text():
    assert load_recipe("The guards", "text") == "The three causes are [truncated]"


class TestContinuation:
    @pytest.fixture
    def generate_text(self, openai):
        recipe = load_recipe("Continue a truncated response", "generate_long_text")
        return lambda: recipe(openai, "m", "Count", cap=64)

    def test_recipe_joins_parts_and_is_recorded_as_recovered(self, generate_text, provider, telemetry):
        text_parts = ["One and two, ", "three and four, ", "five."]
        stop_conditions = [("length", 64), ("stop", 64), ("stop", 7)]
        provider.set_responses(
            *(
                json_response(build_chat_body(*stop_condition, text=text_part))
                for stop_condition, text_part in zip(stop_conditions, text_parts, strict=True)
            )
        )
        assert generate_text() == "".join(text_parts)
        last_messages = get_sent_values(provider, "messages")[-1]
        assert [
            message["content"] for message in last_messages if message["role"] == "assistant"
        ] == text_parts[:2]
        assert count_recoveries(telemetry) == 2

    @pytest.mark.parametrize(
        ("reason", "text", "call_count"),
        [("length", "a", 4), ("length", "", 1), ("model_length", "a", 1), ("length", REPETITIVE_TEXT, 1)],
        ids=["call limit", "no text", "context window", "loop"],
    )
    def test_recipe_without_progress_raises_with_partial_text(
        self, generate_text, provider, telemetry, reason, text, call_count
    ):
        provider.set_responses(json_response(build_chat_body(reason, 64, text=text)))
        with pytest.raises(Truncated) as exception_info:
            generate_text()
        assert (len(provider.requests), exception_info.value.partial_text) == (call_count, text * call_count)
        assert count_recoveries(telemetry) == 0


class TestToolCallRetry:
    @pytest.fixture
    def request_tool_calls(self, openai):
        recipe = load_recipe("Retry a truncated tool call with a higher cap", "request_tool_calls")
        return lambda model="my-model": recipe(openai, model, MESSAGES, [])

    def test_recipe_doubles_cap_and_is_recorded_as_recovered(self, request_tool_calls, provider, telemetry):
        provider.set_responses(
            build_tool_call_response("length", 512),
            build_tool_call_response("tool_calls", 1024),
            build_tool_call_response("tool_calls", 1100, '{"city": "Oslo"}'),
        )
        assert [json.loads(call.function.arguments) for call in request_tool_calls()] == [{"city": "Oslo"}]
        assert get_sent_values(provider, "max_completion_tokens") == [512, 1024, 2048]
        assert count_recoveries(telemetry) == 2

    @pytest.mark.parametrize(
        ("output_counts", "arguments", "expected_caps"),
        [
            ([512, 1024, 2048, 4096], '{"city": "Os', [512, 1024, 2048, 4096]),
            ([512, 600], '{"city": "Os', [512, 1024]),
            ([512], '{"city": "' + REPETITIVE_TEXT, [512]),
        ],
        ids=["model limit", "gateway limit", "loop"],
    )
    def test_recipe_with_final_cause_raises(
        self, request_tool_calls, provider, output_counts, arguments, expected_caps
    ):
        provider.set_responses(
            *[build_tool_call_response("length", token_count, arguments) for token_count in output_counts]
        )
        with pytest.raises(Truncated):
            request_tool_calls()
        assert get_sent_values(provider, "max_completion_tokens") == expected_caps

    def test_recipe_with_unknown_model_raises(self, request_tool_calls):
        with pytest.raises(UnknownModel):
            request_tool_calls("new-model")


class TestLoopRetry:
    @pytest.fixture
    def generate_text(self, openai):
        recipe = load_recipe("Retry a loop with other sampling parameters", "generate_without_loop")
        return lambda: recipe(openai, "m", MESSAGES, cap=512)

    def test_recipe_keeps_cap_and_is_recorded_as_recovered(self, generate_text, provider, telemetry):
        provider.set_responses(
            json_response(build_chat_body("length", 512, text=REPETITIVE_TEXT)),
            json_response(build_chat_body()),
        )
        assert generate_text() == TEXT
        assert get_sent_values(provider, "max_completion_tokens") == [512, 512]
        assert get_sent_values(provider, "frequency_penalty") == [None, 0.5]
        assert count_recoveries(telemetry) == 1

    @pytest.mark.parametrize(
        ("text", "call_count"), [(TEXT, 1), (REPETITIVE_TEXT, 2)], ids=["no loop", "second loop"]
    )
    def test_recipe_with_persistent_truncation_raises(self, generate_text, provider, text, call_count):
        provider.set_responses(json_response(build_chat_body("length", 512, text=text)))
        with pytest.raises(Truncated):
            generate_text()
        assert len(provider.requests) == call_count


def test_empty_response_recipe_adds_user_message_once(anthropic, provider, telemetry):
    recipe = load_recipe("Ask again after an empty response", "generate_nonempty_text")
    empty_response = json_response(build_anthropic_body(output_tokens=2, content=[]))
    provider.set_responses(empty_response, json_response(build_anthropic_body()), empty_response)
    assert recipe(anthropic, "m", MESSAGES) == TEXT
    assert [message["role"] for message in get_sent_values(provider, "messages")[1]] == ["user", "user"]
    with pytest.raises(UnexpectedStop, match="empty"):
        recipe(anthropic, "m", MESSAGES)
    assert (len(provider.requests), count_recoveries(telemetry)) == (4, 0)


@pytest.mark.parametrize(
    ("chunks", "expected_events"),
    [
        (build_chat_events(), [{"text": TEXT}]),
        (
            build_chat_events("length"),
            [{"text": TEXT}, {"notice": "This response reached its length limit."}],
        ),
        (build_chat_events()[:2], [{"text": TEXT}, {"notice": "This response was interrupted. Try again."}]),
        (build_chat_events(output_tokens=1, text=""), [{"notice": "The model returned no text. Try again."}]),
    ],
)
def test_streaming_recipe_yields_notice_for_outcome(chunks, expected_events, openai, provider, telemetry):
    provider.set_responses(stream_response(chunks))
    stream_events = load_recipe("Mark a truncated response in a streaming UI", "stream_events")
    assert list(stream_events(openai, "m", MESSAGES)) == expected_events


def test_fallback_recipe_retries_only_allowed_refusals(openai, anthropic, provider):
    def generate_text(primary_body):
        provider.set_responses(json_response(primary_body), json_response(build_chat_body(text="Fallback")))
        return load_recipe("Fall back on a refusal", "generate_with_fallback")(
            lambda _: anthropic.messages.create(max_tokens=64, **REQUEST_ARGUMENTS),
            lambda _: openai.chat.completions.create(**REQUEST_ARGUMENTS),
            "Hi",
        )

    assert generate_text(build_anthropic_body()) == TEXT
    assert generate_text(build_anthropic_body("refusal")) == "Fallback"
    with pytest.raises(Refused):
        generate_text(build_anthropic_body("refusal", stop_details={"type": "refusal", "category": "bio"}))


class TestAgentLoop:
    @pytest.fixture
    def run_agent(self, anthropic):
        self.tool_calls = []

        def run_tool(*call):
            self.tool_calls.append(call)
            return "2"

        recipe = load_recipe("Drive an agent loop by the outcome", "run_agent")
        return lambda: recipe(anthropic, "m", "Add", [], run_tool, cap=64, max_turns=3)

    def test_recipe_resumes_paused_turn_and_runs_tool(self, run_agent, provider):
        turns = (
            build_anthropic_body("pause_turn"),
            build_anthropic_body("tool_use", content=TOOL_USE),
            build_anthropic_body(text="2"),
        )
        provider.set_responses(*map(json_response, turns))
        assert (run_agent(), self.tool_calls) == ("2", [("add", {"a": 1})])
        _, messages_after_pause, messages_after_tool = get_sent_values(provider, "messages")
        assert messages_after_pause[-1] == {"role": "assistant", "content": [{"type": "text", "text": TEXT}]}
        assert messages_after_tool[-1]["content"] == [
            {"type": "tool_result", "tool_use_id": "t1", "content": "2"}
        ]

    @pytest.mark.parametrize(
        ("reason", "exception_class"),
        [
            ("max_tokens", Truncated),
            ("tool_use", Truncated),
            ("new", UnexpectedStop),
            ("pause_turn", RuntimeError),
        ],
    )
    def test_recipe_with_incomplete_turn_raises_and_runs_no_tool(
        self, run_agent, provider, reason, exception_class
    ):
        provider.set_responses(json_response(build_anthropic_body(reason, 64, content=TOOL_USE)))
        with pytest.raises(exception_class):
            run_agent()
        assert self.tool_calls == []


@pytest.mark.parametrize(
    ("reason", "expected_status", "message"),
    [("stop", 0, "1 passed"), ("length", 1, "truncated"), (None, 1, "no generation")],
)
def test_watch_recipe_fails_unless_generations_are_complete(
    reason, expected_status, message, provider, tmp_path
):
    provider.set_responses(json_response(build_chat_body(reason)))
    call = f"urllib3.PoolManager().request('POST', '{provider.url}/v1/chat/completions', body='{{}}')"
    (tmp_path / "my_app.py").write_text(f"import urllib3\ndef summarize(text): {call if reason else 'pass'}")
    (tmp_path / "test_app.py").write_text(
        get_code_block(PAGE_PATH, "python", "Assert on generations in a test").code
    )
    command = [sys.executable, "-m", "pytest", "-vv", "--tb=line", "--disable-plugin-autoload"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == expected_status
    assert message in result.stdout
