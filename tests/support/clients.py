"""Sends the same request with each HTTP client, and reads the response with each read method."""

import asyncio
from dataclasses import dataclass, field

import aiohttp
import httpx
import httpx2
import requests
import urllib3

_SSL_CONTEXT = httpx.create_ssl_context()  # Creation is slow, and loopback requests do not use it.


@dataclass
class ReceivedResponse:
    """The status, chunks, object types and error that the application observes."""

    status: int | None = None
    chunks: list = field(default_factory=list)
    types: tuple = ()
    error: tuple | None = None

    @property
    def body(self):
        return b"".join(self.chunks)

    def consume_chunks(self, chunks, limit):
        for chunk in chunks:
            self.chunks.append(chunk.encode() if isinstance(chunk, str) else chunk)
            if len(self.chunks) == limit:
                break

    async def consume_chunks_async(self, chunks, limit):
        async for chunk in chunks:
            self.consume_chunks([chunk], None)
            if len(self.chunks) == limit:
                break


def _build_httpx_fetch(module):
    readers = {
        "complete": lambda response: [response.read()],
        "chunks": lambda response: response.iter_bytes(),
        "lines": lambda response: response.iter_lines(),
        "raw": lambda response: response.iter_raw(),
    }

    def send_request(received, method, url, body, read_mode, limit):
        with (
            module.Client(verify=_SSL_CONTEXT) as client,
            client.stream(method, url, content=body) as response,
        ):
            received.status, received.types = response.status_code, (type(response), type(response.stream))
            received.consume_chunks(readers[read_mode](response), limit)
        assert response.elapsed.total_seconds() > 0

    return send_request


def _build_httpx_async_fetch(module):
    async def send_request(received, method, url, body, read_mode, limit):
        async with (
            module.AsyncClient(verify=_SSL_CONTEXT) as client,
            client.stream(method, url, content=body) as response,
        ):
            received.status, received.types = response.status_code, (type(response), type(response.stream))
            if read_mode == "complete":
                received.consume_chunks([await response.aread()], limit)
            else:
                readers = {
                    "chunks": response.aiter_bytes,
                    "lines": response.aiter_lines,
                    "raw": response.aiter_raw,
                }
                await received.consume_chunks_async(readers[read_mode](), limit)

    return send_request


def _read_in_blocks(response):
    # urllib3 1 may return empty bytes in the middle of a compressed body.
    while (data := response.read(37)) or not response.closed:
        yield data


def _fetch_with_urllib3(received, method, url, body, read_mode, limit):
    with urllib3.PoolManager(retries=False) as pool:
        response = pool.request(method, url, body=body, preload_content=False)
        received.status, received.types = response.status, (type(response),)
        readers = {
            "complete": lambda: [response.read()],
            "chunks": lambda: response.stream(decode_content=True),
            "lines": lambda: _read_in_blocks(response),
            "raw": lambda: response.stream(decode_content=False),
        }
        with response:
            received.consume_chunks(readers[read_mode](), limit)


def _fetch_with_requests(received, method, url, body, read_mode, limit):
    with requests.request(method, url, data=body, stream=read_mode != "complete") as response:
        received.status, received.types = response.status_code, (type(response), type(response.raw))
        readers = {
            "complete": lambda: [response.content],
            "chunks": lambda: response.iter_content(None),
            "lines": response.iter_lines,
            "raw": lambda: iter(lambda: response.raw.read(50), b""),
        }
        received.consume_chunks(readers[read_mode](), limit)


async def _fetch_with_aiohttp(received, method, url, body, read_mode, limit):
    async with (
        aiohttp.ClientSession(auto_decompress=read_mode != "raw", read_bufsize=2**20) as session,
        session.request(method, url, data=body) as response,
    ):
        received.status, received.types = response.status, (type(response), type(response.content))
        if read_mode == "complete":
            received.consume_chunks([await response.read()], limit)
        else:
            await received.consume_chunks_async(
                response.content if read_mode == "lines" else _read_http_chunks(response.content), limit
            )


async def _read_http_chunks(reader):
    """Yield the server's HTTP chunks. The results of aiohttp's other methods depend on packet timing."""
    chunk = b""
    async for data, is_chunk_end in reader.iter_chunks():
        chunk += data
        if is_chunk_end and chunk:
            yield chunk
            chunk = b""
    if chunk:
        yield chunk


CLIENTS = {
    "httpx": _build_httpx_fetch(httpx),
    "httpx2": _build_httpx_fetch(httpx2),
    "httpx-async": _build_httpx_async_fetch(httpx),
    "httpx2-async": _build_httpx_async_fetch(httpx2),
    "urllib3": _fetch_with_urllib3,
    "requests": _fetch_with_requests,
    "aiohttp": _fetch_with_aiohttp,
}
READ_MODES = ("complete", "chunks", "lines", "raw")


def fetch_response(client, url, body=b"", method="POST", read_mode="chunks", limit=None, run=asyncio.run):
    """Send a request with `client`, and close the response after `limit` chunks."""
    received_response = ReceivedResponse()
    try:
        if coroutine := CLIENTS[client](received_response, method, url, body, read_mode, limit):
            run(coroutine)
    except Exception as error:
        received_response.error = (type(error), str(error))
    return received_response


def split_chunks(data, rng, max_chunks=8):
    """Split `data` at random offsets."""
    offsets = sorted(rng.randrange(len(data) + 1) for _ in range(rng.randrange(max_chunks)))
    return [data[start:end] for start, end in zip([0, *offsets], [*offsets, len(data)], strict=True)]
