"""Hooks urllib3, which requests and boto3 use."""

import sys
from collections.abc import Generator
from functools import partial
from traceback import walk_stack
from types import GeneratorType, ModuleType
from typing import Any
from urllib.parse import urlsplit
from weakref import ref

from otel_stopreason._instrumentation.call import Call
from otel_stopreason._instrumentation.clients.base import (
    RequestMatch,
    ResponseObserver,
    build_send_wrapper,
    peek_body,
)
from otel_stopreason._instrumentation.patching import Arguments, Keywords, Patcher, require_attributes
from otel_stopreason._instrumentation.recorder import Recorder
from otel_stopreason._instrumentation.sending import get_active_send
from otel_stopreason._protocol.response_parser import CLIENT_CLOSED, EOF
from otel_stopreason._protocol.routing import Router

_OBSERVER_ATTRIBUTE = "_stopreason_observer"


def install(patcher: Patcher, recorder: Recorder) -> None:
    """Hook the connection pool and the response of urllib3, when it is imported."""

    def patch(module: ModuleType) -> None:
        response_type = module.HTTPResponse
        require_attributes(response_type, "_body", "_decoder")
        if not module.__version__.startswith("1."):
            require_attributes(response_type, "_decoded_buffer")
        send_wrapper = build_send_wrapper(recorder, _match_request, _observe_response, is_async=False)
        patcher.wrap(module.HTTPConnectionPool, "urlopen", send_wrapper)
        # `stream` is not hooked: it calls these methods, and botocore bypasses it.
        patcher.wrap(response_type, "read", partial(_read_body, True))
        patcher.wrap(response_type, "read_chunked", _read_chunked)
        patcher.wrap(response_type, "close", _close_response)
        if "read1" in vars(response_type):
            patcher.wrap(response_type, "read1", partial(_read_body, False))
        if "shutdown" in vars(response_type):
            patcher.wrap(response_type, "shutdown", _close_response)

    patcher.on_import("urllib3", patch)


def _get_argument(args: Arguments, kwargs: Keywords, index: int, name: str) -> Any:
    return args[index] if len(args) > index else kwargs.get(name)


def _match_request(router: Router, pool: Any, args: Arguments, kwargs: Keywords) -> RequestMatch:
    method = _get_argument(args, kwargs, 0, "method").upper()
    path = _get_argument(args, kwargs, 1, "url").partition("?")[0]
    if not router.may_match(method, path):
        return None
    if path.startswith("/"):
        route = router.route(method, pool.scheme, pool.host, pool.port, path)
    else:  # A request through a proxy has an absolute URL.
        url = urlsplit(path)
        route = router.route(method, url.scheme, url.hostname or "", url.port, url.path)
    return (route, peek_body(_get_argument(args, kwargs, 2, "body"))) if route else None


def _observe_response(call: Call, response: Any, _pool: Any, kwargs: Keywords) -> None:
    if not hasattr(response, "decode_content"):
        _read_replayed_response(call, response)
    elif kwargs.get("preload_content", True):
        _ReadObserver(call).observe_read(response, response._body or b"", None, is_unlimited=True)
    else:
        call.release_body_if_streamed(response.headers)
        setattr(response, _OBSERVER_ATTRIBUTE, _ReadObserver(call))


def _read_replayed_response(call: Call, response: Any) -> None:
    """Read a response of VCR.py, which holds the complete body and does not call the hooked methods."""
    if (body := peek_body(getattr(response, "_content", None))) is None:
        call.discard()
    else:
        call.set_content_encoding(response.headers.get("content-encoding"))
        call.feed(body)
        call.end(EOF)


class _ReadObserver(ResponseObserver):
    """Passes the results of a response's read methods to its call."""

    __slots__ = ("_has_started", "chunk_generator")

    def __init__(self, call: Call) -> None:
        ResponseObserver.__init__(self, call)
        self._has_started = False
        self.chunk_generator: ref[Any] | None = None
        """The generator of `read_chunked`. A strong reference would form a cycle with the response."""

    def start_reading(self, response: Any, is_decoded: bool | None) -> None:
        if not self._has_started:
            self._has_started = True
            if not (response.decode_content if is_decoded is None else is_decoded):
                self.call.set_content_encoding(response.headers.get("content-encoding"))

    def observe_read(self, response: Any, data: bytes, is_decoded: bool | None, is_unlimited: bool) -> None:
        try:
            self.start_reading(response, is_decoded)
            if data and not self.call.try_feed(data):
                self.call.feed(data)
            if is_unlimited or _is_drained(response):
                self.call.end(EOF)
        except Exception as error:
            self.call.abort_parsing(error)


def _is_drained(response: Any) -> bool:
    """Return the condition on which `stream` stops, without a final empty read."""
    return (
        response.closed
        and not len(getattr(response, "_decoded_buffer", ()))
        and not getattr(response._decoder, "has_unconsumed_tail", False)
    )


def _read_body(can_read_all: bool, wrapped: Any, response: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap `read`, which reads the complete body if `amt` is None, or `read1`, which does not."""
    observer = getattr(response, _OBSERVER_ATTRIBUTE, None)
    try:
        data = wrapped(*args, **kwargs)
    except BaseException as error:
        if observer:
            observer.call.fail(error)
        elif call := get_active_send():  # `urlopen` is preloading the body, and may still retry.
            call.has_body_read_error = getattr(response, "status", None) in range(200, 300)
        raise
    if observer:
        is_unlimited = can_read_all and _get_argument(args, kwargs, 0, "amt") is None
        observer.observe_read(response, data, _get_argument(args, kwargs, 1, "decode_content"), is_unlimited)
    return data


def _read_chunked(wrapped: Any, response: Any, args: Arguments, kwargs: Keywords) -> Any:
    observer, chunks = getattr(response, _OBSERVER_ATTRIBUTE, None), wrapped(*args, **kwargs)
    if observer is None:
        return chunks
    if isinstance(chunks, GeneratorType):
        observer.chunk_generator = ref(chunks)
    # Unlike in `read`, `decode_content=None` means that the body is not decoded.
    return _tee_chunked(observer, response, chunks, bool(_get_argument(args, kwargs, 1, "decode_content")))


def _tee_chunked(
    observer: _ReadObserver, response: Any, chunks: Generator[bytes, None, None], is_decoded: bool
) -> Generator[bytes, None, None]:
    observer.start_reading(response, is_decoded)
    try:
        yield from observer.tee_chunks(chunks)
    except GeneratorExit:
        observer.call.end(CLIENT_CLOSED)  # Closing `chunks` closes the connection.
        raise
    finally:
        chunks.close()


def _close_response(wrapped: Any, response: Any, args: Arguments, kwargs: Keywords) -> Any:
    observer = getattr(response, _OBSERVER_ATTRIBUTE, None)
    try:
        # When the connection fails, `read_chunked` closes the response and then raises.
        if observer and not (observer.chunk_generator and _is_on_stack(observer.chunk_generator())):
            observer.call.end(CLIENT_CLOSED)
    finally:
        result = wrapped(*args, **kwargs)
    return result


def _is_on_stack(generator: Any) -> bool:
    """Return whether `generator` is running on this thread. Another thread may read during the close."""
    if not getattr(generator, "gi_running", False):
        return False
    return any(frame is generator.gi_frame for frame, _ in walk_stack(sys._getframe()))
