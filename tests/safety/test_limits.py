"""Above a limit, parsing stops and an error is counted, while the application continues.

Each case runs with limits on memory and CPU time that a superlinear algorithm would exceed.
"""

import json
import multiprocessing
import sys
import tracemalloc
import zlib
from itertools import chain, repeat

import brotli
import pytest
import zstandard

from tests.support import payloads
from tests.support.exchanges import (
    CHAT,
    DIALECTS,
    GEMINI_STREAM,
    build_request,
    build_truncated_exchange,
    replay_exchange,
)
from tests.support.subprocesses import run_python
from tests.support.telemetry import instrument_in_memory

MEGABYTE = b"a" * 2**20
STREAM_REQUEST = build_request(64, stream=True)
FINAL_EVENTS = payloads.build_chat_events("length", 64)[2:]


def build_decompression_bomb(encoding):
    compressor = {
        "gzip": lambda: zlib.compressobj(1, wbits=31),
        "br": lambda: brotli.Compressor(quality=1),
        "zstd": lambda: zstandard.ZstdCompressor().compressobj(),
    }[encoding]()
    compress, flush = (
        (compressor.process, compressor.finish)
        if encoding == "br"
        else (compressor.compress, compressor.flush)
    )
    body = b"".join([compress(b'{"a":"'), *map(compress, repeat(MEGABYTE, 1024)), flush()])
    return CHAT, build_request(64), [body], {"content-encoding": encoding}


def split_into_chunks(data, size):
    return (data[offset : offset + size] for offset in range(0, len(data), size))


ABOVE_LIMIT = {
    "unterminated event": lambda: (CHAT, STREAM_REQUEST, chain([b"data: "], repeat(MEGABYTE, 2000))),
    "unterminated body": lambda: (CHAT, build_request(), chain([b'{"a":"'], repeat(MEGABYTE, 2000))),
    "unterminated array item": lambda: (GEMINI_STREAM, {}, chain([b'[{"a":"'], repeat(MEGABYTE, 2000))),
    "oversized frame": lambda: (
        "/model/m/converse-stream",
        {},
        chain([b"\x07" + bytes(11)], repeat(MEGABYTE, 2000)),
    ),
    "nested lists": lambda: (CHAT, build_request(), [b'{"a":' + b"[" * 10**6 + b"]" * 10**6 + b"}"]),
    "nested error": lambda: (CHAT, build_request(), [b'{"error":' * 10**6 + b"1" + b"}" * 10**6]),
    "many choices": lambda: (
        CHAT,
        build_request(n=2, stream=True),
        (payloads.build_chat_chunk({}, index=index) for index in range(10**4)),
    ),
    "many choices at once": lambda: (CHAT, build_request(), {"choices": [{"finish_reason": "stop"}] * 10**5}),
    "many invalid events": lambda: (CHAT, STREAM_REQUEST, repeat(b"data: {bad\n\n", 10**5)),
    "many encodings": lambda: (CHAT, build_request(), [b"a"], {"content-encoding": "gzip," * 1000}),
    "gzip bomb": lambda: build_decompression_bomb("gzip"),
    "brotli bomb": lambda: build_decompression_bomb("br"),
    "zstd bomb": lambda: build_decompression_bomb("zstd"),
}
WITHIN_LIMIT = {
    "10 MB event": lambda: (
        CHAT,
        STREAM_REQUEST,
        chain(split_into_chunks(payloads.build_chat_chunk({"content": "r" * 10**7}), 100), FINAL_EVENTS),
    ),
    "one-byte chunks": lambda: (
        CHAT,
        STREAM_REQUEST,
        split_into_chunks(b"".join(payloads.build_chat_events("length", 64, repeat=2000)), 1),
    ),
    "blank lines": lambda: (
        CHAT,
        STREAM_REQUEST,
        [payloads.build_chat_chunk({"content": "a"}), b"\n" * 10**7, *FINAL_EVENTS],
    ),
    "comments": lambda: (CHAT, STREAM_REQUEST, [b": r\n" * 10**6 + b"\n", *FINAL_EVENTS]),
    "many events in one chunk": lambda: (
        CHAT,
        STREAM_REQUEST,
        [b"".join(payloads.build_chat_events("length", 64, text="error", repeat=10**5))],
    ),
    "spaces after a key": lambda: (
        *(CHAT, STREAM_REQUEST),
        [
            payloads.build_chat_chunk({"content": "a"}),
            b'data: {"reason"%s: null}\n\n' % (b" " * 10**7),
            *FINAL_EVENTS,
        ],
    ),
    "escapes in an array": lambda: (
        *(GEMINI_STREAM, {}),
        split_into_chunks(
            json.dumps([payloads.build_gemini_body("MAX_TOKENS", 64, '"\\' * 10**6)]).encode(), 101
        ),
    ),
    "20 MB request": lambda: (
        CHAT,
        build_request(64, messages=[{"content": "A" * 2 * 10**7}]),
        payloads.build_chat_body("length"),
    ),
}


def run_case(name):
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (800 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
    path, request, response, *headers = (ABOVE_LIMIT | WITHIN_LIMIT)[name]()
    with instrument_in_memory() as telemetry:
        outcomes = [
            str(generation.outcome)
            for generation in replay_exchange(path, request, response, headers=dict(*headers))
        ]
        print(json.dumps([name, [outcomes, telemetry.count_errors()]]))


def run_all_cases():
    """Run each case in a forked process, to avoid repeating the imports. Print one JSON line per case."""
    for name in ABOVE_LIMIT | WITHIN_LIMIT:
        process = multiprocessing.get_context("fork").Process(target=run_case, args=(name,))
        process.start()
        process.join()


@pytest.fixture(scope="module")
def case_results():
    output, stderr = run_python(
        "from tests.safety.test_limits import run_all_cases; run_all_cases()", timeout=800
    )
    assert "MemoryError" not in stderr
    return dict(map(json.loads, output.splitlines()))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
@pytest.mark.parametrize("name", ABOVE_LIMIT | WITHIN_LIMIT)
def test_large_input_stays_within_memory_and_cpu_limits(name, case_results):
    assert case_results.get(name) == ([[], 1] if name in ABOVE_LIMIT else [["truncated"], 0])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_stream_extra_memory_is_constant_and_below_32_kb(dialect):
    path, request, chunks = build_truncated_exchange(dialect, stream=True, repeat=3)
    index = next(
        chunk_index
        for chunk_index, chunk in enumerate(chunks)
        if b"Hello there" in chunk or chunk == chunks[chunk_index + 1]
    )

    def measure_peak_memory(event_count):
        """Return the peak memory usage up to the last chunk, before a truncated output is analyzed."""
        peak_sizes = []

        def yield_chunks():
            yield from chunks[:index]
            for _ in range(event_count):
                yield bytes(bytearray(chunks[index]))  # Allocates a new object, as a socket read does.
            peak_sizes.append(tracemalloc.get_traced_memory()[1])
            yield from chunks[index:]

        tracemalloc.start()
        try:
            generations = replay_exchange(path, request, yield_chunks())
        finally:
            tracemalloc.stop()
        return peak_sizes[0], [generation.output_tokens for generation in generations]

    measure_peak_memory(10)
    baseline_peak_size, _ = measure_peak_memory(10)
    with instrument_in_memory():
        measure_peak_memory(1000)
        short_peak, _ = measure_peak_memory(1000)
        long_peak, output_tokens = measure_peak_memory(10_000)
    assert output_tokens == [64]
    assert long_peak - short_peak < 2048
    assert long_peak - baseline_peak_size < 32 * 1024
