"""Sends signals at random times into LLM calls, and counts the handler's exceptions that are lost.

Usage: `python -m tests.safety.signal_trials CLIENT TRIAL_COUNT`. Prints the counts as JSON.
"""

import asyncio
import json
import logging
import os
import random
import signal
import sys
import time
import warnings
from contextvars import Context
from functools import partial
from traceback import print_exc, walk_stack, walk_tb

import aiohttp
import httpx
import urllib3
from websockets.asyncio.client import connect as connect_async
from websockets.sync.client import connect

from tests.support.exchanges import CHAT, build_truncated_exchange, replay_exchange
from tests.support.provider import MockResponse, Provider
from tests.support.telemetry import instrument_in_memory
from tests.support.websocket_server import (
    READ,
    build_create_event,
    build_response_events,
    run_scripted_server,
)

_, JSON_REQUEST, [JSON_BODY] = build_truncated_exchange("chat", stream=False)
_, STREAM_REQUEST, STREAM_CHUNKS = build_truncated_exchange("chat", stream=True, repeat=10)
WEBSOCKET_EVENTS = build_response_events(output_tokens=64, reason="max_output_tokens")
SSL_CONTEXT = httpx.create_ssl_context()
UNRAISABLE_REPORTS = []
TRIAL_TIMEOUT_SECONDS = 0.25
"""Ends a call that blocks after the signal, because a library lost data or left a lock acquired."""


class SoftLimitError(Exception):
    pass


class CallTimeout(KeyboardInterrupt):
    """Raised by the second signal, after `TRIAL_TIMEOUT_SECONDS`."""


def call_httpx(url, body):
    with httpx.Client(verify=SSL_CONTEXT) as client, client.stream("POST", url, content=body) as response:
        list(response.iter_lines())


async def call_httpx_async(url, body):
    async with (
        httpx.AsyncClient(verify=SSL_CONTEXT) as client,
        client.stream("POST", url, content=body) as response,
    ):
        [line async for line in response.aiter_lines()]


def call_urllib3(url, body):
    with urllib3.PoolManager(retries=False) as pool:
        list(pool.request("POST", url, body=body, preload_content=False).stream())


async def call_aiohttp(url, body):
    async with aiohttp.ClientSession() as session, session.post(url, data=body) as response:
        [line async for line in response.content]


def call_websocket(url):
    with connect(url, close_timeout=0.01) as connection:
        connection.send(json.dumps(build_create_event(64)))
        for _ in WEBSOCKET_EVENTS:
            connection.recv()


async def call_websocket_async(url):
    async with connect_async(url, close_timeout=0.01) as connection:
        await connection.send(json.dumps(build_create_event(64)))
        for _ in WEBSOCKET_EVENTS:
            await connection.recv()


def run_async(function, *args):
    event_loop = asyncio.new_event_loop()
    try:
        event_loop.run_until_complete(function(*args))
    finally:
        event_loop.close()


def is_caused_by(error, cause):
    """Libraries may wrap the handler's exception in one of their own."""
    seen_ids = set()
    while error is not None and error is not cause and id(error) not in seen_ids:
        seen_ids.add(id(error))
        error = error.__cause__ or error.__context__
    return error is cause


def send_signal_into(call, delay):
    """Return the handler's exception if it was lost, and None if it reached the application."""
    raised_errors = []

    def raise_soft_limit(_signal_number, frame):
        if not raised_errors:
            raised_errors.append(SoftLimitError())
            raise raised_errors[0]
        if any(stack_frame.f_code is repeat_call.__code__ for stack_frame, _ in walk_stack(frame)):
            raise CallTimeout

    def repeat_call():
        signal.setitimer(signal.ITIMER_REAL, delay, TRIAL_TIMEOUT_SECONDS)
        while not raised_errors:
            call()

    signal.signal(signal.SIGALRM, raise_soft_limit)
    try:
        repeat_call()
    except BaseException as error:
        if not raised_errors or is_caused_by(error, raised_errors[0]):
            return None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return raised_errors[0]


def was_caught_by_package(error):
    """Exclude a library's cleanup code that ran when the collector closed a coroutine of the hook."""
    if any(unraisable_report.exc_value is error for unraisable_report in UNRAISABLE_REPORTS):
        return False
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return bool(frames) and frames[0].f_globals.get("__name__", "").startswith("otel_stopreason")


def run_trials(call, trial_count):
    start_time = time.perf_counter()
    for _ in range(3):
        call()
    duration, random_generator = min((time.perf_counter() - start_time) / 3, 0.01), random.Random(1)
    lost_errors = [
        send_signal_into(call, random_generator.uniform(1e-5, duration)) for _ in range(trial_count)
    ]
    return [error for error in lost_errors if error]


def count_baseline(call, trial_count):
    call()
    return {"lost_in_baseline": len(run_trials(call, trial_count))}


def count_instrumented(call, trial_count):
    with instrument_in_memory():
        call()
        context = Context()  # Excludes the `watch()` block, which production code lacks.
        lost_errors = context.run(run_trials, call, trial_count)
        generations = context.run(replay_exchange, *build_truncated_exchange("chat", stream=True))
        return {
            "lost": len(lost_errors),
            "swallowed_by_package": sum(map(was_caught_by_package, lost_errors)),
            "next_outcomes": [generation.outcome for generation in generations],
        }


def run_in_child(function, *args):
    """Isolate the trials: a signal can leave a lock of `logging` acquired, which would block the server."""
    read_descriptor, write_descriptor = os.pipe()
    if (process_id := os.fork()) == 0:
        try:
            os.write(write_descriptor, json.dumps(function(*args)).encode())
        except BaseException:
            print_exc()
        os._exit(0)
    os.close(write_descriptor)
    os.waitpid(process_id, 0)
    with open(read_descriptor) as pipe:
        return json.load(pipe)


def compare_with_baseline(call, trial_count):
    return run_in_child(count_baseline, call, trial_count) | run_in_child(
        count_instrumented, call, trial_count
    )


def main():
    client, trial_count = sys.argv[1], int(sys.argv[2])
    sys.unraisablehook = UNRAISABLE_REPORTS.append
    logging.basicConfig(handlers=[logging.NullHandler()])
    warnings.simplefilter("ignore")
    http_calls = {
        "httpx": {"sync": call_httpx, "async": partial(run_async, call_httpx_async)},
        "urllib3": {"sync": call_urllib3},
        "aiohttp": {"async": partial(run_async, call_aiohttp)},
    }
    results = {}
    if client == "websockets":
        with run_scripted_server([READ, *WEBSOCKET_EVENTS]) as (base_url, _):
            url = base_url.replace("http", "ws") + "/responses"
            for mode, call_function in (
                ("sync", call_websocket),
                ("async", partial(run_async, call_websocket_async)),
            ):
                results[f"{mode} stream"] = compare_with_baseline(partial(call_function, url), trial_count)
    else:
        exchanges = {"json": (JSON_REQUEST, JSON_BODY), "stream": (STREAM_REQUEST, STREAM_CHUNKS)}
        with Provider() as provider:
            for mode, call_function in http_calls[client].items():
                for name, (request_body, response_body) in exchanges.items():
                    provider.set_responses(MockResponse(response_body))
                    bound_call = partial(call_function, provider.url + CHAT, request_body)
                    results[f"{mode} {name}"] = compare_with_baseline(bound_call, trial_count)
    print(json.dumps(results), flush=True)
    os._exit(0)  # The WebSocket server's threads still wait for the interrupted clients.


if __name__ == "__main__":
    main()
