"""Tests of requests that are rewritten below the hooks, and of failures that a client does not expose."""

import asyncio
import json
import threading
from contextlib import suppress

import aiohttp
import httpx
import httpx2
import pytest
import requests
import urllib3

from tests.support import payloads
from tests.support.exchanges import CHAT, CONVERSE, INVOKE, assert_fields, build_request, replay_exchange
from tests.support.provider import DROP, HANG, json_response, stream_response
from tests.support.telemetry import instrument_in_memory

for_each_httpx_module = pytest.mark.parametrize("module", [httpx, httpx2])
FIRST_CHUNKS = [payloads.build_chat_chunk({"content": "a"})]


def clamp_body(body):
    return json.dumps(json.loads(body) | {"max_tokens": 64}).encode()


def build_clamped_request(module, request):
    return module.Request("POST", request.url, content=clamp_body(request.content))


def assert_clamp_recorded(telemetry, provider):
    assert json.loads(provider.requests[-1][2])["max_tokens"] == 64
    assert_fields(
        telemetry.get_only_generation(), cap=64, outcome="truncated", masked=True, cause="requested_cap"
    )
    assert telemetry.count_errors() == 0


@for_each_httpx_module
def test_cap_changed_by_event_hook_is_recorded(telemetry, module):
    def rewrite_request(request):
        request.stream = module.ByteStream(clamp_body(request.content))

    transport = module.MockTransport(
        lambda _: module.Response(200, json=payloads.build_chat_body("length", 64))
    )
    module.Client(transport=transport, event_hooks={"request": [rewrite_request]}).post(
        f"http://llm.test{CHAT}", json=build_request(900)
    )
    assert_fields(telemetry.get_only_generation(), cap=64, cause="requested_cap")


@for_each_httpx_module
@pytest.mark.parametrize("is_async", [False, True])
def test_cap_changed_by_transport_is_recorded(telemetry, provider, module, is_async):
    class ClampingTransport(module.HTTPTransport):
        def handle_request(self, request):
            return super().handle_request(build_clamped_request(module, request))

    class AsyncClampingTransport(module.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            return await super().handle_async_request(build_clamped_request(module, request))

    async def send_request():
        async with module.AsyncClient(transport=AsyncClampingTransport()) as client:
            await client.post(f"{provider.url}{CHAT}?api-version=1", json=build_request(900))

    provider.set_responses(json_response(payloads.build_chat_body("stop", 64)))
    if is_async:
        asyncio.run(send_request())
    else:
        with module.Client(transport=ClampingTransport()) as client:
            client.post(provider.url + CHAT, json=build_request(900))
    assert_clamp_recorded(telemetry, provider)


def test_cap_ignores_other_requests_of_transport(telemetry, provider):
    class AuditingTransport(httpx.HTTPTransport):
        def handle_request(self, request):
            response = super().handle_request(request)
            super().handle_request(
                httpx.Request("POST", f"{provider.url}/audit", json=build_request(5))
            ).close()
            httpx.post(request.url, json=build_request(16))
            return response

    provider.set_responses(json_response(payloads.build_chat_body("length", 64)))
    with httpx.Client(transport=AuditingTransport()) as client:
        client.post(provider.url + CHAT, json=build_request(64))
    assert telemetry.get_only_generation().cap == 64


@pytest.mark.parametrize("option", ["middlewares", "json_serialize"])
def test_cap_changed_by_aiohttp_option_is_recorded(telemetry, provider, option):
    async def clamp_middleware(request, handler):
        await request.update_body(clamp_body(await request.body.as_bytes()))
        return await handler(request)

    async def send_request():
        option_values = {
            "middlewares": [clamp_middleware],
            "json_serialize": lambda sent: clamp_body(json.dumps(sent)).decode(),
        }
        async with aiohttp.ClientSession(**{option: option_values[option]}) as session:
            await (await session.post(provider.url + CHAT, json=build_request(900))).read()

    provider.set_responses(json_response(payloads.build_chat_body("stop", 64)))
    asyncio.run(send_request())
    assert_clamp_recorded(telemetry, provider)


def test_str_subclass_in_aiohttp_json_is_recorded_as_str(provider, tmp_path):
    class ModelName(str):
        pass

    async def send_request():
        async with aiohttp.ClientSession() as session:
            await (await session.post(provider.url + CHAT, json={"model": ModelName("m")})).read()

    provider.set_responses(json_response(payloads.build_chat_body()))
    with instrument_in_memory(journal=tmp_path / "journal") as telemetry:
        asyncio.run(send_request())
        assert (telemetry.count_errors(), type(telemetry.get_only_generation().request_model)) == (0, str)


@pytest.mark.parametrize(
    ("statuses", "outcomes"), [([200], ["interrupted"]), ([500], []), ([200, None], ["complete"])]
)
def test_urllib3_failed_preload_records_final_attempt(telemetry, provider, statuses, outcomes):
    provider.set_responses(
        *(
            stream_response([*FIRST_CHUNKS, DROP], status=status)
            if status
            else json_response(payloads.build_chat_body())
            for status in statuses
        )
    )
    retry_policy = urllib3.Retry(len(statuses) - 1, allowed_methods=None)
    with urllib3.PoolManager(retries=retry_policy) as pool, suppress(urllib3.exceptions.MaxRetryError):
        pool.request("POST", provider.url + CHAT, body=json.dumps(build_request(64)))
    assert [generation.outcome for generation in telemetry.generations] == outcomes


@pytest.mark.parametrize("method_name", ["close", "shutdown"])
def test_response_closed_from_another_thread_is_abandoned(telemetry, provider, method_name):
    provider.set_responses(stream_response([*FIRST_CHUNKS, HANG]))
    response = requests.post(provider.url + CHAT, json=build_request(64, stream=True), stream=True)
    if not (stop_reading := getattr(response.raw, method_name, None)):
        pytest.skip("the installed urllib3 lacks HTTPResponse.shutdown()")
    threads = [threading.Timer(0.2, stop_reading), threading.Timer(0.6, provider.unblock_event.set)]
    with suppress(Exception):
        for _ in response.iter_content(None):
            for thread in threads:
                thread.start()
    for thread in threads:
        thread.join()
    assert telemetry.get_only_generation().outcome == "abandoned"


@pytest.mark.parametrize(
    ("host", "path", "outcomes"),
    [
        ("bedrock-runtime.us-east-1.amazonaws.com", INVOKE, ["interrupted"]),
        ("api.cohere.com", "/v2/chat", ["interrupted"]),
        ("llm.test:11434", "/api/chat", ["interrupted"]),
        ("shop.test", "/api/chat", []),
    ],
)
def test_failed_body_is_interrupted_only_for_known_server(telemetry, host, path, outcomes):
    def yield_failing_body():
        yield b'{"id": "x",'
        raise httpx2.ReadTimeout("stalled")

    with pytest.raises(httpx2.ReadTimeout):
        replay_exchange(path, build_request(64, stream=False), yield_failing_body(), host=host)
    assert [generation.outcome for generation in telemetry.generations] == outcomes


def test_bedrock_exception_ends_call_without_close(telemetry, provider):
    error_frame = payloads.encode_aws_frame("modelStreamErrorException", {"message": "x"}, "exception")
    provider.set_responses(stream_response([*payloads.build_converse_events()[:2], error_frame, HANG]))
    with requests.post(f"{provider.url}{CONVERSE}-stream", json={}, stream=True) as response:
        chunks = response.iter_content(None)
        while next(chunks) != error_frame:
            pass
        assert_fields(telemetry.get_only_generation(), outcome="failed", output_tokens=None)
