"""Measures each sink, many threads, and extreme sizes. Run: python -m benchmarks.extremes"""

import argparse
import gzip
import inspect
import json
import logging
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import httpx2
from opentelemetry.trace import NoOpTracerProvider
from prometheus_client import CollectorRegistry

from benchmarks.dialects import build_exchange, open_mock_client
from benchmarks.timing import enable_instrumentation, measure_cost, print_header, print_row
from tests.support import payloads
from tests.support.exchanges import CHAT, build_request, build_truncated_exchange

NO_SINKS = {"tracer_provider": NoOpTracerProvider(), "metrics": "none"}


@contextmanager
def enable_log_sink():
    logger = logging.getLogger("otel_stopreason")
    with open(os.devnull, "w") as null_file, enable_instrumentation(**NO_SINKS):
        logger.handlers = [logging.StreamHandler(null_file)]
        logger.setLevel(logging.INFO)
        yield
        logger.handlers = []
        logger.setLevel(logging.NOTSET)


def print_sink_costs(directory):
    registry = CollectorRegistry()
    configurations = {
        "No sink": partial(enable_instrumentation, **NO_SINKS),
        "Span": partial(enable_instrumentation, metrics="none"),
        "OpenTelemetry metrics": partial(enable_instrumentation, **NO_SINKS | {"metrics": "otel"}),
        "prometheus-client": partial(
            enable_instrumentation, **NO_SINKS | {"metrics": "prometheus", "prometheus_registry": registry}
        ),
        "Journal": partial(enable_instrumentation, **NO_SINKS, journal=f"{directory}/journal"),
        "Log": enable_log_sink,
        "Span and OpenTelemetry metrics (the default)": enable_instrumentation,
    }
    print_header("Small call, with only this sink", "Bare µs", "Added µs")
    with open_mock_client(*build_exchange("chat", "Small")) as operation:
        for name, enable in configurations.items():
            print_row(name, measure_cost(operation, 100, enable=enable))
        with ThreadPoolExecutor(32) as pool:
            threaded_cost = measure_cost(
                lambda _: list(pool.map(lambda _: [operation(None) for _ in range(20)], range(32))), 1, 15
            )
        print_row("The default, from 32 threads", threaded_cost._make(value / 640 for value in threaded_cost))


def split_chunks(data, size):
    return [data[offset : offset + size] for offset in range(0, len(data), size)]


def print_size_costs():
    def build_large_request_exchange(content, reason):
        request = json.dumps(build_request(64, messages=[{"role": "user", "content": content}])).encode()
        return CHAT, request, [json.dumps(payloads.build_chat_body(reason)).encode()]

    def build_image_exchange(size, reason="stop"):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}
        return build_large_request_exchange([image], reason)

    def build_source_code_exchange(size):
        source_code = inspect.getsource(argparse)
        return build_large_request_exchange((source_code * (size // len(source_code) + 1))[:size], "stop")

    def build_large_event_exchange(size):
        path, request, events = build_truncated_exchange("chat", True, text="word " * (size // 5))
        return path, request, split_chunks(b"".join(events), 65536)

    def build_stream_exchange(event_count, size):
        path, request, chunks = build_truncated_exchange("chat", True, repeat=event_count)
        return path, request, split_chunks(b"".join(chunks), size)

    exchanges_by_name = {
        "2 MB request with an image": build_image_exchange(2 * 10**6),
        "20 MB request with an image": build_image_exchange(20 * 10**6),
        "2 MB request with an image, truncated": build_image_exchange(2 * 10**6, "length"),
        "200 KB request with source code": build_source_code_exchange(200_000),
        "2 MB request with source code": build_source_code_exchange(2 * 10**6),
        "One 1 MB event": build_large_event_exchange(10**6),
        "One 10 MB event": build_large_event_exchange(10**7),
        "50 events, one byte at a time": build_stream_exchange(50, 1),
        "500 events, one byte at a time": build_stream_exchange(500, 1),
        "500 events, split every 1,400 bytes": build_stream_exchange(500, 1400),
        "5,000 events, split every 1,400 bytes": build_stream_exchange(5000, 1400),
    }
    print_header("Exchange", "Bare µs", "Added µs")
    for name, exchange in exchanges_by_name.items():
        with open_mock_client(*exchange) as operation:
            print_row(name, measure_cost(operation, 1, 15))

    body = gzip.compress(
        json.dumps(payloads.build_chat_body("length", text=" ".join(map(str, range(800))))).encode()
    )
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, content=iter([body]), headers={"content-encoding": "gzip"})
    )
    client = httpx2.Client(transport=transport, base_url="http://llm.test")
    print_row("3 KB response, gzip", measure_cost(lambda _: client.post(CHAT, json=build_request(64)), 50))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_sink_costs(temporary_directory)
    print_size_costs()
