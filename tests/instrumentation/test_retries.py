"""Tests of the links between a truncated generation and its retries and continuations."""

import asyncio
import gc
import json
import random
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import anthropic
import celery
import fastapi
import flask
import httpx
import httpx2
import openai
import pytest
import tenacity
import urllib3
from fastapi.testclient import TestClient
from websockets.sync.client import connect

from otel_stopreason import StopReasonInstrumentor, endpoint
from otel_stopreason._instrumentation import retries
from tests.support import payloads
from tests.support.exchanges import CHAT, DIALECTS, replay_exchange
from tests.support.provider import MockResponse, json_response, stream_response
from tests.support.websocket_server import (
    READ,
    build_create_event,
    build_response_events,
    run_scripted_server,
)

PROMPT, PARTIAL_TEXT = "Describe the three causes of the outage.", "The first cause was a"
CONTINUE_INSTRUCTION = "Continue exactly where you stopped. Repeat nothing."
URL = f"http://llm.test{CHAT}"


def build_messages(texts, build_content=str, model_role="assistant", content_key="content"):
    roles = ["user", model_role] * len(texts)
    return [
        {"role": role, content_key: build_content(text)} for role, text in zip(roles, texts, strict=False)
    ]


def build_parts(text):
    return [{"text": text}]


# Each builder takes the texts of alternating user and model turns, and the cap.
REQUEST_BUILDERS = {
    "chat": lambda texts, cap: {"messages": build_messages(texts), "max_tokens": cap},
    "responses": lambda texts, cap: {"input": build_messages(texts), "max_output_tokens": cap},
    "gemini": lambda texts, cap: {
        "contents": build_messages(texts, build_parts, "model", "parts"),
        "generationConfig": {"maxOutputTokens": cap},
    },
    "interactions": lambda texts, cap: {
        "input": build_messages(texts, model_role="model"),
        "generation_config": {"max_output_tokens": cap},
    },
    "converse": lambda texts, cap: {
        "messages": build_messages(texts, build_parts),
        "inferenceConfig": {"maxTokens": cap},
    },
    "ollama": lambda texts, cap: {"messages": build_messages(texts), "options": {"num_predict": cap}},
}
REQUEST_BUILDERS |= dict.fromkeys(["anthropic", "invoke", "cohere"], REQUEST_BUILDERS["chat"])


def run_generation(texts=(PROMPT,), cap=64, is_truncated=False, dialect="chat", is_stream=False, **extra):
    path, stream_path, _, truncated_reason, build_body, build_events = DIALECTS[dialect]
    request = {"model": "asked", "stream": is_stream, **REQUEST_BUILDERS[dialect](texts, cap), **extra}
    arguments = (truncated_reason, cap) if is_truncated else ()
    response = (build_events if is_stream else build_body)(*arguments, text=PARTIAL_TEXT)
    [generation] = replay_exchange(stream_path if is_stream else path, request, response)
    return generation


def count_recoveries(telemetry, **labels):
    assert telemetry.count_errors() == 0
    return telemetry.sum_counter("stopreason.recoveries", **labels)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("dialect", REQUEST_BUILDERS)
@pytest.mark.parametrize(
    ("texts", "cap", "is_linked"),
    [
        pytest.param([PROMPT], 128, True, id="higher cap"),
        pytest.param([PROMPT, PARTIAL_TEXT, CONTINUE_INSTRUCTION], 64, True, id="continuation"),
        pytest.param([PROMPT, PARTIAL_TEXT], 64, True, id="prefill"),
        pytest.param([PROMPT], 64, False, id="identical request"),
        pytest.param([PROMPT], 32, False, id="lower cap"),
        pytest.param([PROMPT + " "], 128, False, id="similar prompt"),
        pytest.param([PROMPT, PARTIAL_TEXT, "Who was on call?"], 128, False, id="next chat turn"),
        pytest.param(
            [PROMPT, "Other output", CONTINUE_INSTRUCTION], 64, False, id="continuation of other output"
        ),
    ],
)
def test_second_request_is_linked_only_if_retry_or_continuation(
    texts, cap, is_linked, dialect, is_stream, telemetry
):
    first_generation = run_generation(is_truncated=True, dialect=dialect, is_stream=is_stream)
    second_generation = run_generation(texts, cap, dialect=dialect, is_stream=is_stream)
    assert first_generation.generation_id
    assert second_generation.retry_of == (first_generation.generation_id if is_linked else None)
    assert count_recoveries(telemetry) == is_linked


@pytest.mark.parametrize(
    ("prompt", "cap"), [(PROMPT, 128), (PROMPT + PARTIAL_TEXT, 64)], ids=["retry", "continuation"]
)
@pytest.mark.parametrize(
    ("path", "build_request", "build_response"),
    [
        (
            "/v1/completions",
            lambda prompt, cap: {"prompt": prompt, "max_tokens": cap},
            lambda reason: {"choices": [{"text": PARTIAL_TEXT, "finish_reason": reason}]},
        ),
        (
            "/generate",
            lambda prompt, cap: {"inputs": prompt, "parameters": {"max_new_tokens": cap}},
            lambda reason: {"generated_text": PARTIAL_TEXT, "details": {"finish_reason": reason}},
        ),
        (
            "/api/v1/services/aigc/text-generation/generation",
            lambda prompt, cap: {"input": {"prompt": prompt}, "parameters": {"max_tokens": cap}},
            lambda reason: {"output": {"text": PARTIAL_TEXT, "finish_reason": reason}},
        ),
    ],
    ids=["completions", "native", "dashscope"],
)
def test_plain_text_prompt_is_linked(path, build_request, build_response, prompt, cap, telemetry):
    replay_exchange(path, {"model": "m", **build_request(PROMPT, 64)}, build_response("length"))
    replay_exchange(path, {"model": "m", **build_request(prompt, cap)}, build_response("stop"))
    assert count_recoveries(telemetry) == 1


def test_retry_through_library_tasks_belongs_to_awaiting_application_task(telemetry, provider):
    async def main():
        async with httpx.AsyncClient() as client:
            for cap in 64, 128:
                request = REQUEST_BUILDERS["chat"]([PROMPT], cap)
                await asyncio.create_task(client.post(provider.url + CHAT, json=request))

    provider.set_responses(
        *map(json_response, [payloads.build_chat_body("length", 64), payloads.build_chat_body()])
    )
    asyncio.run(main())
    assert count_recoveries(telemetry) == 1


def test_chain_of_retries_recovers_each_truncation_once(telemetry):
    with endpoint("report", cap=64):
        for cap in 64, 128:
            run_generation(cap=cap, is_truncated=True)
        assert count_recoveries(telemetry) == 0
        assert run_generation(cap=256).retry_of
        assert run_generation(cap=512).retry_of is None
    assert count_recoveries(telemetry, cap="64") == count_recoveries(telemetry, cap="128") == 1
    assert telemetry.sum_counter("stopreason.cap_mismatches") == 1  # Only the last call is a mismatch.


@pytest.mark.parametrize(("settings", "is_linked"), [({"frequency_penalty": 1}, True), ({}, False)])
def test_loop_is_retried_by_changing_other_settings(settings, is_linked, telemetry):
    request = {"model": "asked", **REQUEST_BUILDERS["chat"]([PROMPT], 512)}
    [first_generation] = replay_exchange(
        CHAT, request, payloads.build_chat_body("length", 512, text="over and " * 250)
    )
    replay_exchange(CHAT, request | settings, payloads.build_chat_body())
    assert (first_generation.cause, count_recoveries(telemetry)) == ("repetition", is_linked)


def test_retry_after_http_error_is_linked(telemetry, provider):
    rate_limited = MockResponse(b"{}", status=429, headers={"retry-after-ms": "1"})
    truncated_body, complete_body = payloads.build_chat_body("length", 64), payloads.build_chat_body()
    provider.set_responses(json_response(truncated_body), rate_limited, json_response(complete_body))
    with openai.OpenAI(base_url=provider.url, api_key="dummy") as client:
        for cap in 64, 128:
            client.chat.completions.create(model="m", messages=build_messages([PROMPT]), max_tokens=cap)
    assert (len(provider.requests), count_recoveries(telemetry)) == (3, 1)


def test_retry_that_is_filtered_recovers_nothing(telemetry):
    run_generation(is_truncated=True)
    request = {"model": "asked", **REQUEST_BUILDERS["chat"]([PROMPT], 128)}
    [retry_generation] = replay_exchange(CHAT, request, payloads.build_chat_body("content_filter"))
    assert retry_generation.retry_of
    assert count_recoveries(telemetry) == 0


def test_identical_request_clamped_by_transport_is_not_a_retry(telemetry, provider):
    class ClampingTransport(httpx.HTTPTransport):
        def handle_request(self, request):
            body = json.loads(request.content) | {"max_tokens": 64}
            return super().handle_request(httpx.Request("POST", request.url, json=body))

    provider.set_responses(
        *map(json_response, [payloads.build_chat_body("length", 64), payloads.build_chat_body()])
    )
    with httpx.Client(transport=ClampingTransport()) as client:
        for _ in range(2):
            client.post(provider.url + CHAT, json=REQUEST_BUILDERS["chat"]([PROMPT], 1024))
    assert [generation.retry_of for generation in telemetry.generations] == [None, None]


def test_aiohttp_continuation_with_mutated_messages_is_linked(telemetry, provider):
    async def main():
        request = REQUEST_BUILDERS["chat"]([PROMPT], 64)
        async with aiohttp.ClientSession() as session:
            for _ in range(2):
                response = await session.post(provider.url + CHAT, json=request)
                request["messages"][:] = build_messages([PROMPT, PARTIAL_TEXT, CONTINUE_INSTRUCTION])
                await response.read()

    truncated_body = payloads.build_chat_body("length", 64, text=PARTIAL_TEXT)
    provider.set_responses(json_response(truncated_body), json_response(payloads.build_chat_body()))
    asyncio.run(main())
    assert count_recoveries(telemetry) == 1


def test_websocket_continuation_by_response_id_is_linked(telemetry):
    first_events, second_events = (
        build_response_events("r1", 64, "max_output_tokens"),
        build_response_events("r2"),
    )
    continuation_request = build_create_event(64, input="Continue", previous_response_id="r1")
    with (
        run_scripted_server([READ, *first_events, READ, *second_events]) as (url, _),
        connect(url.replace("http", "ws") + "/responses") as connection,
    ):
        for request, events in (build_create_event(64), first_events), (continuation_request, second_events):
            connection.send(json.dumps(request))
            for _ in events:
                connection.recv()
    assert (telemetry.generations[1].retry_of, count_recoveries(telemetry)) == ("r1", 1)


def test_anthropic_auto_resume_is_linked(telemetry, provider):
    def build_truncated_response(token):
        stop_details = {"type": "max_tokens", "resumption": {"type": "available", "token": token}}
        return json_response(
            payloads.build_anthropic_body("max_tokens", 64, text=token, stop_details=stop_details)
        )

    provider.set_responses(
        *map(build_truncated_response, "ab"), json_response(payloads.build_anthropic_body())
    )
    middleware = [anthropic.BetaAutoResumeMiddleware(max_resumes=3)]
    with anthropic.Anthropic(base_url=provider.url, api_key="dummy", middleware=middleware) as client:
        message = client.beta.messages.create(model="m", max_tokens=64, messages=build_messages([PROMPT]))
    assert (message.stop_reason, count_recoveries(telemetry)) == ("end_turn", 2)


@pytest.mark.parametrize("boundary", ["request", "pool job", "trace", "endpoint", "delay"])
def test_same_prompt_with_higher_cap_in_another_unit_of_work_is_not_linked(boundary, telemetry, monkeypatch):
    def send(cap):
        return str(run_generation(cap=cap, is_truncated=cap == 64).retry_of)

    app = flask.Flask(__name__)
    app.get("/<int:cap>")(send)
    results = []
    with ThreadPoolExecutor(1) as pool:
        for cap in 64, 128:
            if boundary == "request":
                results.append(app.test_client().get(f"/{cap}").text)
            elif boundary == "pool job":
                results.append(pool.submit(send, cap).result())
            elif boundary == "trace":
                results.append(telemetry.tracer.start_as_current_span("message")(send)(cap))
            elif boundary == "endpoint":
                results.append(endpoint(str(cap))(send)(cap))
            else:
                results.append(send(cap))
                monkeypatch.setattr(retries, "monotonic", lambda: time.monotonic() + 6)
    assert (results, count_recoveries(telemetry)) == (["None", "None"], 0)


def advance_clock(monkeypatch, seconds):
    now = retries.monotonic() + seconds
    monkeypatch.setattr(retries, "monotonic", lambda: now)


def run_in_flask_request(function):
    app = flask.Flask(__name__)
    app.get("/")(lambda: function() or "")
    assert app.test_client().get("/").status_code == 200


def run_in_sync_fastapi_route(function):
    app = fastapi.FastAPI()
    app.get("/")(lambda: function())
    assert TestClient(app).get("/").status_code == 200


def run_in_celery_task(function):
    celery.Celery(set_as_current=False).task(function, name="job", shared=False).apply(throw=True)


@pytest.mark.parametrize("run", [run_in_flask_request, run_in_sync_fastapi_route, run_in_celery_task])
def test_tenacity_retry_in_request_is_linked_after_backoff_and_other_call(run, telemetry, monkeypatch):
    def simulate_backoff(_seconds):
        advance_clock(monkeypatch, 20)
        run_generation(["Another prompt"])

    def generate_with_retries():
        for attempt in tenacity.Retrying(sleep=simulate_backoff, stop=tenacity.stop_after_attempt(3)):
            with attempt:
                cap = 32 * attempt.retry_state.attempt_number
                assert run_generation(cap=cap, is_truncated=cap < 96).outcome == "complete"

    run(generate_with_retries)
    assert count_recoveries(telemetry) == 2


def test_batch_that_repeats_prompt_for_later_item_is_not_linked(telemetry):
    for prompt, cap in ("Translate: Save", 64), ("Translate: Open", 128), ("Translate: Save", 128):
        run_generation([prompt], cap, is_truncated=cap == 64)
    assert count_recoveries(telemetry) == 0


def test_two_endpoints_with_same_prompt_in_one_request_are_not_linked(telemetry):
    def generate_both():
        endpoint("preview")(run_generation)(cap=64, is_truncated=True)
        endpoint("report")(run_generation)(cap=1024)

    run_in_flask_request(generate_both)
    assert count_recoveries(telemetry) == 0


@pytest.mark.parametrize(
    ("delay_seconds", "is_linked"), [(0.1, True), (3, False)], ids=["automatic", "manual"]
)
def test_instruction_to_continue_outside_request_is_linked_only_if_immediate(
    delay_seconds, is_linked, telemetry, monkeypatch
):
    advance_clock(monkeypatch, 0)
    run_generation(is_truncated=True)
    advance_clock(monkeypatch, delay_seconds)
    run_generation([PROMPT, PARTIAL_TEXT, "go on"])
    assert count_recoveries(telemetry) == is_linked


def test_jobs_of_to_thread_are_not_linked_through_inherited_context(telemetry):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        for cap in 64, 128:
            await asyncio.create_task(asyncio.to_thread(run_generation, cap=cap, is_truncated=cap == 64))

    run_generation(["Warm up"])
    asyncio.run(main())
    assert count_recoveries(telemetry) == 0


def test_worker_started_by_finished_request_is_not_one_unit_of_work(telemetry):
    app, workers, may_start = fastapi.FastAPI(), [], asyncio.Event()

    async def handle_message(caps):
        for cap in caps:
            run_generation(cap=cap, is_truncated=cap < 100)

    async def run_worker():
        await may_start.wait()
        for caps in [64], [128], [32, 256]:
            await asyncio.create_task(handle_message(caps))

    @app.get("/")
    async def start_worker():
        workers.append(asyncio.create_task(run_worker()))

    async def main():
        await httpx2.AsyncClient(transport=httpx2.ASGITransport(app)).get("http://app.test/")
        may_start.set()
        await workers[0]

    asyncio.run(main())
    assert [generation.cap for generation in telemetry.generations if generation.retry_of] == [256]


@pytest.mark.parametrize("has_message_span", [True, False])
def test_existing_spans_are_linked_unless_their_parent_traces_differ(has_message_span, telemetry):
    start_span = telemetry.tracer.start_as_current_span
    send_request = start_span("chat", attributes={"gen_ai.operation.name": "chat"})(run_generation)
    for cap in 64, 128:
        (start_span("message")(send_request) if has_message_span else send_request)(
            cap=cap, is_truncated=cap == 64
        )
    assert count_recoveries(telemetry) == (not has_message_span)


def test_retry_is_linked_after_previous_attempt_timed_out(telemetry, monkeypatch):
    def raise_timeout(_request):
        advance_clock(monkeypatch, 600)
        raise httpx2.ReadTimeout("timed out")

    run_generation(is_truncated=True)
    with pytest.raises(httpx2.ReadTimeout):
        request = {"model": "asked", **REQUEST_BUILDERS["chat"]([PROMPT], 128)}
        httpx2.Client(transport=httpx2.MockTransport(raise_timeout)).post(URL, json=request)
    run_generation(cap=128)
    assert count_recoveries(telemetry) == 1


@pytest.mark.parametrize("client", ["urllib3", "aiohttp"])
def test_open_stream_releases_large_request_body_and_is_still_linked(client, telemetry, provider):
    prompt, url = PROMPT * 25_000, provider.url + CHAT

    def encode_request(cap):
        return json.dumps({"model": "m", "stream": True, **REQUEST_BUILDERS["chat"]([prompt], cap)})

    def assert_no_body_is_retained():
        provider.requests.clear()
        exclude_server = tracemalloc.Filter(False, "*/provider.py", all_frames=True)
        memory_traces = tracemalloc.take_snapshot().filter_traces([exclude_server]).traces
        assert max(trace.size for trace in memory_traces) < len(prompt)

    async def main():
        async with aiohttp.ClientSession() as session:
            for cap in 64, 128:
                if client == "urllib3":
                    response = urllib3.PoolManager().urlopen(
                        "POST", url, body=encode_request(cap), preload_content=False
                    )
                    assert_no_body_is_retained()
                    response.read()
                else:
                    response = await session.post(url, json=json.loads(encode_request(cap)))
                    await asyncio.sleep(0)
                    assert_no_body_is_retained()
                    await response.read()

    events = payloads.build_chat_events("length", 64), payloads.build_chat_events()
    provider.set_responses(*map(stream_response, events))
    tracemalloc.start(6)
    try:
        asyncio.run(main())
    finally:
        tracemalloc.stop()
    assert count_recoveries(telemetry) == 1


async def respond_by_cap(request):
    """Truncate at caps below 100, after yielding to the other tasks a varying number of times."""
    cap = json.loads(request.content)["max_tokens"]
    for _ in range(hash(request.content) % 7):
        await asyncio.sleep(0)
    body = payloads.build_chat_body(*(("length", cap) if cap < 100 else ()), text=PARTIAL_TEXT)
    return httpx2.Response(200, json=body | {"id": request.headers["attempt"]})


async def send_async(client, attempt_id, texts, cap):
    request = {"model": "m", **REQUEST_BUILDERS["chat"](texts, cap)}
    await client.post(URL, json=request, headers={"attempt": attempt_id})


@pytest.mark.parametrize("is_in_framework", [True, False])
def test_thousand_concurrent_requests_with_similar_prompts_have_no_false_recovery(
    is_in_framework, telemetry, monkeypatch
):
    """One request in ten retries. Other requests share its prompts, with higher caps or as continuations."""
    monkeypatch.setattr(retries, "monotonic", lambda: 1.0)  # No truncation expires.
    app, random_generator = fastapi.FastAPI(), random.Random(11)
    llm_client = httpx2.AsyncClient(transport=httpx2.MockTransport(respond_by_cap))
    app_client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://app.test")

    @app.get("/summaries/{index}")
    async def handle_request(index: int):
        prompt = f"Summarise ticket {random_generator.randrange(20)}."
        for _ in range(random_generator.randrange(30)):
            await asyncio.sleep(0)
        if index % 10 == 0:
            await send_async(llm_client, f"first-{index}", [prompt], 64)
            await send_async(llm_client, f"retry-{index}", [prompt], 128)
        else:
            texts = random_generator.choice(
                [[prompt], [prompt], [prompt, PARTIAL_TEXT, CONTINUE_INSTRUCTION]]
            )
            await send_async(
                llm_client, f"single-{index}", texts, random_generator.choice([64, 64, 128, 256])
            )

    async def main():
        send_request = (
            (lambda index: app_client.get(f"/summaries/{index}")) if is_in_framework else handle_request
        )
        await asyncio.gather(*map(send_request, range(1000)))

    asyncio.run(main())
    generations = telemetry.generations
    retry_links = {
        generation.response_id: generation.retry_of for generation in generations if generation.retry_of
    }
    assert sum(generation.outcome == "truncated" for generation in generations) > 500
    assert retry_links == {f"retry-{index}": f"first-{index}" for index in range(0, 1000, 10)}
    assert count_recoveries(telemetry) == 100


def test_concurrent_call_in_same_request_that_started_earlier_is_not_linked(telemetry):
    app = fastapi.FastAPI()
    llm_client = httpx2.AsyncClient(transport=httpx2.MockTransport(respond_by_cap))

    @app.get("/")
    async def handle_request():
        started_count = 0

        async def respond_when_both_started(request):
            nonlocal started_count
            started_count += 1
            while started_count < 2 or (request.headers["attempt"] == "128" and not telemetry.generations):
                await asyncio.sleep(0)
            return await respond_by_cap(request)

        llm_client._transport.handler = respond_when_both_started
        await asyncio.gather(*(send_async(llm_client, str(cap), [PROMPT], cap) for cap in (64, 128)))

    asyncio.run(httpx2.AsyncClient(transport=httpx2.ASGITransport(app)).get("http://app.test/"))
    assert [(generation.cap, generation.retry_of) for generation in telemetry.generations] == [
        (64, None),
        (128, None),
    ]


def test_tracker_memory_is_bounded_and_freed_after_deadline(telemetry, monkeypatch):
    monkeypatch.setattr(retries, "MAX_TRUNCATIONS", 20)
    retry_tracker = StopReasonInstrumentor()._recorder.retries
    for index in range(50):
        with endpoint(str(index)):
            run_generation(is_truncated=True)
    assert len(retry_tracker.truncations) == len(retry_tracker._by_unit) == 20
    assert PROMPT not in repr(retry_tracker.truncations)
    monkeypatch.setattr(retries, "monotonic", lambda: time.monotonic() + 6)
    run_generation()
    assert (len(retry_tracker.truncations), retry_tracker._by_unit) == (0, {})


def test_tracker_does_not_keep_finished_task_alive(telemetry):
    async def main():
        run_generation(is_truncated=True)
        return weakref.ref(asyncio.current_task())

    task_reference = asyncio.run(main())
    gc.collect()
    assert task_reference() is None


def test_request_is_not_hashed_without_truncation_in_its_unit(telemetry, monkeypatch):
    with endpoint("other"):
        run_generation(is_truncated=True)
    monkeypatch.setattr(
        retries,
        "digest_request",
        lambda *_: pytest.fail("the request body was hashed; expected no digest computation"),
    )
    assert run_generation().outcome == "complete"
