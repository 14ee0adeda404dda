"""Mixed calls from threads and tasks: 50,000 by default, and a million in the extended tier."""

import asyncio
import gc
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from opentelemetry.sdk.trace.export import SpanExportResult

from otel_stopreason import StopReasonInstrumentor, endpoint
from tests.support import payloads
from tests.support.exchanges import CHAT, DIALECTS, build_truncated_exchange
from tests.support.subprocesses import run_python
from tests.support.telemetry import Telemetry

ROUND_COUNT, THREAD_COUNT, TASK_COUNT = 10, 4, 4
_, STREAM_REQUEST, EVENTS = build_truncated_exchange("chat", stream=True)
# The expected outcome, the path, the request and the response chunks.
EXCHANGES = [
    *[
        ("truncated", *build_truncated_exchange(dialect, stream))
        for dialect in DIALECTS
        for stream in (False, True)
    ],
    ("complete", CHAT, STREAM_REQUEST, payloads.build_chat_events()),
    ("filtered", CHAT, STREAM_REQUEST, payloads.build_chat_events("content_filter")),
    ("interrupted", CHAT, STREAM_REQUEST, EVENTS[:2]),
    ("abandoned", CHAT, STREAM_REQUEST, EVENTS),
    ("unexpected", CHAT, STREAM_REQUEST, payloads.build_chat_events("unknown_reason")),
    ("unparseable", CHAT, STREAM_REQUEST, [b"<html>"]),
    ("other", "/v1/embeddings", b"{}", [b"{}"]),
]
REQUESTS = [
    (kind, httpx2.Request("POST", f"http://llm.test{path}", content=body, extensions={"chunks": chunks}))
    for kind, path, body, chunks in EXCHANGES
]


class MockBody(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, request):
        self.chunks = request.extensions["chunks"]

    def __iter__(self):
        return iter(self.chunks)

    async def __aiter__(self):
        await asyncio.sleep(0)
        for chunk in self.chunks:
            yield chunk


TRANSPORT = httpx2.MockTransport(lambda request: httpx2.Response(200, stream=MockBody(request)))


@endpoint("thread")
def call_from_thread(repeat_count):
    with httpx2.Client(transport=TRANSPORT) as client:
        for exchange_kind, request in REQUESTS * repeat_count:
            response = client.send(request, stream=True)
            response.close() if exchange_kind == "abandoned" else response.read()


@endpoint("task")
async def call_from_task(repeat_count):
    async with httpx2.AsyncClient(transport=TRANSPORT) as client:
        for exchange_kind, request in REQUESTS * repeat_count:
            response = await client.send(request, stream=True)
            await (response.aclose() if exchange_kind == "abandoned" else response.aread())


async def run_round(repeat_count):
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        thread_futures = [
            asyncio.wrap_future(pool.submit(call_from_thread, repeat_count)) for _ in range(THREAD_COUNT)
        ]
        await asyncio.gather(*thread_futures, *[call_from_task(repeat_count) for _ in range(TASK_COUNT)])


def run_soak(call_count):
    telemetry, span_counts, block_counts = Telemetry(), Counter(), []

    def count_spans(spans):
        with telemetry.exporter._lock:
            span_counts.update(span.attributes.get("stopreason.outcome", "unparseable") for span in spans)
        return SpanExportResult.SUCCESS

    telemetry.exporter.export = count_spans
    StopReasonInstrumentor().instrument(
        tracer_provider=telemetry.tracer_provider, meter_provider=telemetry.meter_provider
    )
    for _ in range(ROUND_COUNT):
        asyncio.run(run_round(call_count // ROUND_COUNT // (THREAD_COUNT + TASK_COUNT) // len(EXCHANGES)))
        telemetry.count_errors()
        gc.collect()
        block_counts.append(sys.getallocatedblocks())
    metric_counts = Counter(
        {"task unparseable": telemetry.count_errors() / 2, "thread unparseable": telemetry.count_errors() / 2}
    )
    for point in telemetry.collect_points("stopreason.generations"):
        metric_counts["{endpoint} {outcome}".format(**point.attributes)] += point.value
    print(json.dumps([span_counts, metric_counts, block_counts]))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("call_count", [50_000, pytest.param(1_000_000, marks=pytest.mark.extended)])
def test_soak_counts_are_exact_and_memory_is_constant(call_count):
    output, _ = run_python(
        f"from tests.safety.test_soak import run_soak; run_soak({call_count})", timeout=1700
    )
    span_counts, metric_counts, block_counts = json.loads(output)
    expected = Counter(
        exchange_kind
        for exchange_kind, *_ in EXCHANGES * (call_count // len(EXCHANGES))
        if exchange_kind != "other"
    )
    assert span_counts == expected
    assert metric_counts == {
        f"{caller} {exchange_kind}": expected_count / 2
        for exchange_kind, expected_count in expected.items()
        for caller in ("task", "thread")
    }
    assert block_counts[-1] - block_counts[2] < 2000  # The bound is far below one object per call.
