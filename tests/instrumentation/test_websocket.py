"""Responses over WebSocket, through the openai SDK and the websockets library directly."""

import asyncio
import gc
import json
from itertools import chain

import openai
import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from websockets.asyncio.client import connect as connect_async
from websockets.sync.client import connect

from otel_stopreason import endpoint, watch
from otel_stopreason._instrumentation.clients import websocket_session
from tests.support.external import skip_or_fail
from tests.support.payloads import build_responses_body
from tests.support.provider import json_response
from tests.support.telemetry import instrument_in_memory
from tests.support.websocket_server import (
    CLOSE,
    DROP,
    READ,
    build_create_event,
    build_response_events,
    run_scripted_server,
)

CAP_REASON = "max_output_tokens"
STEER_EVENT = {"type": "response.steer", "previous_response_id": "r1", "input": "Shorter"}
STEER_ACCEPTED_EVENT = {
    "type": "response.steer.accepted",
    "steer": {"id": "s1", "previous_response_id": "r1"},
}


class ClientMessage(dict):
    """In a conversation, a message from the client."""


def build_request(cap=None, **extra):
    return ClientMessage(build_create_event(cap, **extra))


def build_error(**extra):
    return {"type": "error", "error": {"type": "invalid_request_error", "message": "No"}, **extra}


def run_conversation_sync(url, conversation):
    with openai.OpenAI(base_url=url, api_key="dummy") as client, client.responses.connect() as connection:
        for index, step in enumerate(conversation):
            with endpoint(f"step {index}"):
                result = connection.send(dict(step)) if isinstance(step, ClientMessage) else connection.recv()
            yield result


async def run_conversation_async(url, conversation, results):
    client = openai.AsyncOpenAI(base_url=url, api_key="dummy")
    async with client, client.responses.connect() as connection:
        for index, step in enumerate(conversation):
            with endpoint(f"step {index}"):
                awaitable = (
                    connection.send(dict(step)) if isinstance(step, ClientMessage) else connection.recv()
                )
                results.append(await awaitable)


def run_conversation(style, conversation):
    """Return the client's results, its exception, and the messages that the server received."""
    results, failure = [], None
    script = [READ if isinstance(step, ClientMessage) else step for step in conversation]
    with run_scripted_server(script) as (url, received_messages):
        try:
            if style == "sync":
                results.extend(run_conversation_sync(url, conversation))
            else:
                asyncio.run(run_conversation_async(url, conversation, results))
        except Exception as error:
            failure = type(error), str(error)
    last_read_index = max((index for index, result in enumerate(results) if result), default=0)
    return results, failure, received_messages[: results[:last_read_index].count(None)]


FIRST_EVENTS, TRUNCATED_EVENTS, THIRD_EVENTS = (
    build_response_events("r1"),
    build_response_events("r2", 32, CAP_REASON),
    build_response_events("r3"),
)
STEERED_EVENTS = build_response_events("r1", 5, "steered")
SUCCESSOR_EVENTS = build_response_events(
    "r2", 64, CAP_REASON, previous_response_id="r1", max_output_tokens=64
)
RED_EVENTS, BLUE_EVENTS = (
    build_response_events("r1", 64, CAP_REASON, "red"),
    build_response_events("r2", stream_id="blue"),
)

# The conversation, then for each generation in order of completion: its outcome, cap and request index.
CASES = {
    "sequential": (
        [
            build_request(64),
            *FIRST_EVENTS,
            build_request(32),
            *TRUNCATED_EVENTS,
            build_request(),
            *THIRD_EVENTS,
        ],
        [("complete", 64, 0), ("truncated", 32, 6), ("complete", None, 12)],
    ),
    "queued": (
        [build_request(64), build_request(32), *FIRST_EVENTS, *TRUNCATED_EVENTS],
        [("complete", 64, 0), ("truncated", 32, 1)],
    ),
    "two streams": (
        [
            build_request(64, stream_id="red"),
            build_request(32, stream_id="blue"),
            *chain(*zip(BLUE_EVENTS, RED_EVENTS, strict=True)),
        ],
        [("complete", 32, 1), ("truncated", 64, 0)],
    ),
    "masked": ([build_request(16), *build_response_events(output_tokens=16)], [("truncated", 16, 0)]),
    "failed": ([build_request(64), *build_response_events(status="failed")], [("failed", 64, 0)]),
    "refused": (
        [
            build_request(64),
            FIRST_EVENTS[0],
            {"type": "response.refusal.done", "refusal": "No"},
            FIRST_EVENTS[-1],
        ],
        [("refused", 64, 0)],
    ),
    "only a terminal event": ([build_request(32), TRUNCATED_EVENTS[-1]], [("truncated", 32, 0)]),
    "nested request": (
        [
            ClientMessage(type="response.create", response={"model": "asked", "max_output_tokens": 32}),
            *TRUNCATED_EVENTS,
        ],
        [("truncated", 32, 0)],
    ),
    "warm-up": (
        [build_request(64, generate=False), build_request(32), *FIRST_EVENTS, *TRUNCATED_EVENTS],
        [("truncated", 32, 1)],
    ),
    "cache warm-up": ([build_request(64, prompt_cache_options={"prewarm": True}), *FIRST_EVENTS], []),
    "rejected": (
        [build_request(64), build_error(status=429), build_request(32), *TRUNCATED_EVENTS],
        [("truncated", 32, 2)],
    ),
    "error, then terminal event": (
        [
            build_request(64),
            build_request(32),
            FIRST_EVENTS[0],
            build_error(sequence_number=1),
            build_response_events(status="failed")[-1],
            *TRUNCATED_EVENTS,
        ],
        [("failed", 64, 0), ("truncated", 32, 1)],
    ),
    "error without sequence number": (
        [build_request(64), FIRST_EVENTS[0], build_error(status=500)],
        [("failed", 64, 0)],
    ),
    "error for the running response": (
        [build_request(64), build_request(32), FIRST_EVENTS[0], build_error(status=500), *TRUNCATED_EVENTS],
        [("failed", 64, 0), ("truncated", 32, 1)],
    ),
    "error for the queued request": (
        [
            build_request(64),
            build_request(99),
            FIRST_EVENTS[0],
            build_error(status=400),
            FIRST_EVENTS[-1],
            build_request(32),
            *TRUNCATED_EVENTS,
        ],
        [("complete", 64, 0), ("truncated", 32, 5)],
    ),
    "error for one of two queued": (
        [
            build_request(64),
            build_request(99),
            build_request(32),
            FIRST_EVENTS[0],
            build_error(),
            FIRST_EVENTS[-1],
            *build_response_events("r2", 32, CAP_REASON, max_output_tokens=32),
        ],
        [("complete", 64, 0), ("truncated", 32, 2)],
    ),
    "error for a steer": (
        [
            build_request(64),
            FIRST_EVENTS[0],
            ClientMessage(STEER_EVENT),
            build_error(status=400),
            FIRST_EVENTS[-1],
        ],
        [("complete", 64, 0)],
    ),
    "error for an earlier command": (
        [
            ClientMessage(type="content_part_buffer.delete", buffer_id="b"),
            build_request(64),
            build_error(status=400),
            *FIRST_EVENTS,
        ],
        [("complete", 64, 1)],
    ),
    "rejected after a command": (
        [
            *[ClientMessage(type="content_part_buffer.delete", buffer_id="b"), build_request(64)],
            *[
                {"type": "content_part_buffer.deleted"},
                build_error(status=400),
                build_request(32),
                *TRUNCATED_EVENTS,
            ],
        ],
        [("truncated", 32, 4)],
    ),
    "steered": (
        [
            build_request(64),
            STEERED_EVENTS[0],
            ClientMessage(STEER_EVENT),
            STEER_ACCEPTED_EVENT,
            STEERED_EVENTS[-1],
            *SUCCESSOR_EVENTS,
        ],
        [("paused", 64, 0), ("truncated", 64, 2)],
    ),
    "steered, with one queued": (
        [
            build_request(64),
            build_request(99),
            STEERED_EVENTS[0],
            ClientMessage(STEER_EVENT),
            STEER_ACCEPTED_EVENT,
            STEERED_EVENTS[-1],
            *SUCCESSOR_EVENTS,
            *THIRD_EVENTS,
        ],
        [("paused", 64, 0), ("truncated", 64, 3), ("complete", 99, 1)],
    ),
    "steered, and continued by the caller": (
        [
            *[
                build_request(99),
                FIRST_EVENTS[0],
                ClientMessage(STEER_EVENT),
                STEER_ACCEPTED_EVENT,
                FIRST_EVENTS[-1],
                {"type": "response.steer.pending"},
            ],
            *[build_request(64, previous_response_id="r1"), *SUCCESSOR_EVENTS],
        ],
        [("complete", 99, 0), ("truncated", 64, 6)],
    ),
    "dropped": (
        [build_request(64), *FIRST_EVENTS, build_request(32), *TRUNCATED_EVENTS[:4], DROP],
        [("complete", 64, 0), ("interrupted", 32, 6)],
    ),
    "closed by the server": (
        [build_request(64), build_request(32), *FIRST_EVENTS[:4], CLOSE],
        [("interrupted", 64, 0)],
    ),
    "closed before any response": ([build_request(64), CLOSE], []),
    "closed after the response": ([build_request(64), *FIRST_EVENTS, CLOSE], [("complete", 64, 0)]),
    "closed by the client": (
        [build_request(64), build_request(32), *FIRST_EVENTS[:4]],
        [("abandoned", 64, 0), ("abandoned", 32, 1)],
    ),
}


@pytest.mark.parametrize("style", ["sync", "async"])
@pytest.mark.parametrize("case", CASES)
def test_conversation_pairs_requests_with_responses(style, case):
    conversation, expected = CASES[case]
    baseline_result = run_conversation(style, conversation)
    assert (baseline_result[1] is not None) == (conversation[-1] in (CLOSE, DROP))
    with instrument_in_memory() as telemetry:
        assert run_conversation(style, conversation) == baseline_result
        actual = [
            (generation.outcome, generation.cap, int(generation.endpoint.removeprefix("step ")))
            for generation in telemetry.generations
        ]
        assert actual == expected
        assert all(
            generation.streamed and generation.request_model == "asked"
            for generation in telemetry.generations
        )
        assert (
            telemetry.sum_counter("stopreason.generations") == len(telemetry.outcome_spans) == len(expected)
        )
        assert telemetry.count_errors() == 0
        span_count = len(telemetry.spans)
    assert len(telemetry.spans) == span_count, (
        f"expected {span_count} ended spans, got {len(telemetry.spans)}"
    )


@pytest.mark.parametrize("style", ["sync", "async"])
def test_websocket_generation_has_all_fields(style):
    with instrument_in_memory(ALWAYS_OFF) as telemetry:
        run_conversation(style, [build_request(32), *TRUNCATED_EVENTS])
    [generation] = telemetry.generations
    assert (generation.reasons, generation.cause, generation.response_id) == (
        (CAP_REASON,),
        "requested_cap",
        "r2",
    )
    assert (generation.input_tokens, generation.output_tokens, generation.response_model) == (
        10,
        32,
        "served",
    )
    assert (generation.provider, generation.libraries) == ("127.0.0.1", ("openai", "websockets"))
    assert generation.call_site.endswith(f"in run_conversation_{style}")


def test_http_warm_up_is_not_recorded(telemetry, provider):
    provider.set_responses(json_response(build_responses_body()))
    with openai.OpenAI(base_url=provider.url, api_key="dummy") as client:
        for is_prewarm in True, False:
            client.responses.create(model="m", extra_body={"prompt_cache_options": {"prewarm": is_prewarm}})
    assert telemetry.get_only_generation().outcome == "complete"


def build_websocket_url(url, path="/responses"):
    return url.replace("http", "ws") + path


REQUEST = json.dumps(build_create_event(32))
TERMINAL_EVENT = json.dumps(TRUNCATED_EVENTS[-1])
FRAGMENTED_CONVERSATION = [READ, TRUNCATED_EVENTS[0], READ, [TERMINAL_EVENT[:50], TERMINAL_EVENT[50:]]]


def test_fragmented_messages_after_timeout_are_recorded(telemetry):
    with (
        run_scripted_server(FRAGMENTED_CONVERSATION) as (url, _),
        connect(build_websocket_url(url, "/responses?api-version=1")) as connection,
    ):
        connection.send([REQUEST[:9], REQUEST[9:]])
        connection.recv()
        with pytest.raises(TimeoutError):
            connection.recv(0.001)
        connection.ping().wait(30)
        connection.send("go on")
        assert "".join(connection.recv_streaming()) == TERMINAL_EVENT
    assert (telemetry.get_only_generation().outcome, telemetry.get_only_generation().cap) == ("truncated", 32)


def test_fragmented_messages_after_cancelled_read_are_recorded(telemetry):
    async def main(url):
        async with connect_async(build_websocket_url(url)) as connection:
            await connection.send([REQUEST[:9], REQUEST[9:]])
            await connection.recv()
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(connection.recv(), 0.001)
            await connection.send("go on")
            assert "".join([fragment async for fragment in connection.recv_streaming()]) == TERMINAL_EVENT

    with run_scripted_server(FRAGMENTED_CONVERSATION) as (url, _):
        asyncio.run(main(url))
    assert (telemetry.get_only_generation().outcome, telemetry.get_only_generation().cap) == ("truncated", 32)


def test_dropped_connection_records_abandoned(telemetry):
    async def main(url):
        connection = await connect_async(build_websocket_url(url))
        await connection.send(REQUEST)
        await connection.recv()
        connection.transport.abort()
        await connection.wait_closed()

    with run_scripted_server([READ, TRUNCATED_EVENTS[0]]) as (url, _), watch():
        asyncio.run(main(url))
        gc.collect()
    assert telemetry.get_only_generation().outcome == "abandoned"


def exchange_messages(script, path="/responses", messages=(REQUEST,)):
    with (
        run_scripted_server([*[READ] * len(messages), *script, CLOSE]) as (url, _),
        connect(build_websocket_url(url, path)) as connection,
    ):
        for message in messages:
            connection.send(message)
        return list(connection)


def test_non_llm_websockets_are_not_recorded():
    with instrument_in_memory(excluded_urls="/private/") as telemetry:
        assert (
            len(exchange_messages(TRUNCATED_EVENTS, "/realtime"))
            == len(exchange_messages(TRUNCATED_EVENTS, "/private/responses"))
            == len(TRUNCATED_EVENTS)
        )
        unrelated_messages = ['{"response": {"id": 1}}', b"\xff error", '{"type": "error"}']
        assert exchange_messages(unrelated_messages, messages=["hello", b"\xff", "[]"]) == unrelated_messages
        assert (telemetry.spans, telemetry.count_errors()) == ((), 0)


def test_invalid_terminal_event_counts_error_without_generation(telemetry):
    assert exchange_messages([TRUNCATED_EVENTS[0], TERMINAL_EVENT[:-9]])[-1] == TERMINAL_EVENT[:-9]
    assert (telemetry.generations, telemetry.count_errors(stage="response")) == ([], 1)


def test_pending_request_limit_stops_recording(telemetry, monkeypatch):
    monkeypatch.setattr(websocket_session, "MAX_PENDING_REQUESTS", 3)
    assert len(exchange_messages(TRUNCATED_EVENTS, messages=[REQUEST] * 5)) == len(TRUNCATED_EVENTS)
    assert (telemetry.generations, telemetry.count_errors(stage="request")) == ([], 1)


def test_connection_works_after_uninstrument():
    with run_scripted_server([READ, *TRUNCATED_EVENTS, READ, *THIRD_EVENTS, CLOSE]) as (url, _):
        with instrument_in_memory() as telemetry:
            connection = connect(build_websocket_url(url)).__enter__()
            connection.send(REQUEST)
        with connection:
            connection.send(REQUEST)
            assert len(list(connection)) == len(TRUNCATED_EVENTS + THIRD_EVENTS)
    assert telemetry.generations == []


def test_agents_sdk_responses_are_recorded(telemetry):
    try:
        import agents
    except ImportError:
        skip_or_fail("the package openai-agents")

    async def main(url):
        client = openai.AsyncOpenAI(base_url=url, api_key="dummy")
        model = agents.OpenAIResponsesWSModel("asked", client)
        agent = agents.Agent(name="a", model=model, model_settings=agents.ModelSettings(max_tokens=64))
        for name in "first", "second":
            with endpoint(name):
                await agents.Runner.run(agent, "Hello")
        await model.close()

    with run_scripted_server([READ, *FIRST_EVENTS, READ, *THIRD_EVENTS]) as (url, _):
        asyncio.run(main(url))
    actual = [
        (generation.outcome, generation.cap, generation.endpoint) for generation in telemetry.generations
    ]
    assert actual == [("complete", 64, "first"), ("complete", 64, "second")]
