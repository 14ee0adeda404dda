"""Hooks aiohttp, which async google-genai, LiteLLM and aiobotocore use.

Every read method takes its bytes from the stream reader's buffer. Replacing that deque with one that
reports each removed chunk preserves the reader's type, and adds no cost to other responses.
"""

from collections import deque
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from otel_stopreason._instrumentation.call import Call
from otel_stopreason._instrumentation.clients.base import (
    RequestMatch,
    Url,
    build_send_wrapper,
    peek_body,
    update_sent_request,
)
from otel_stopreason._instrumentation.interrupts import reraise_interrupt
from otel_stopreason._instrumentation.patching import (
    Arguments,
    Keywords,
    MissingAttributeError,
    Patcher,
    require_attributes,
)
from otel_stopreason._instrumentation.recorder import Recorder
from otel_stopreason._protocol.response_parser import CLIENT_CLOSED, EOF, TRANSPORT_ERROR
from otel_stopreason._protocol.routing import Router


def install(patcher: Patcher, recorder: Recorder) -> None:
    """Hook the session, the request and the stream reader of aiohttp, when it is imported."""
    send_wrapper = build_send_wrapper(recorder, _match_request, _observe_response, is_async=True)

    def wrap_cassette_request(wrapped: Any, _instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Hook the function with which VCR.py replaces `ClientSession._request`."""
        return wrapt.FunctionWrapper(wrapped(*args, **kwargs), send_wrapper)

    def send_request(wrapped: Any, request: Any, args: Arguments, kwargs: Keywords) -> Any:
        update_sent_request(recorder, request, _get_sent_body, _get_sent_url)
        return wrapped(*args, **kwargs)

    def patch(module: ModuleType) -> None:
        require_attributes(module.ClientSession, "_build_url")
        require_attributes(module.ClientResponse, "_body")
        require_attributes(module.StreamReader, "_buffer", "_buffer_offset", "_timer")
        require_attributes(module.helpers.TimerContext, "_cancelled")
        require_attributes(module.Payload, "_value")
        patcher.wrap(module.ClientSession, "_request", send_wrapper)
        patcher.wrap(module.StreamReader, "set_exception", partial(_set_exception, module))
        patcher.wrap(module.ClientRequest, "send", send_request)

    patcher.on_import("aiohttp", patch)
    patcher.on_import(
        "vcr.stubs.aiohttp_stubs", lambda module: patcher.wrap(module, "vcr_request", wrap_cassette_request)
    )


def _match_request(router: Router, session: Any, args: Arguments, kwargs: Keywords) -> RequestMatch:
    method, request_url = (*args, *(kwargs[name] for name in ("method", "str_or_url")[len(args) :]))
    try:
        url = session._build_url(request_url)
    except (ValueError, TypeError, AssertionError) as error:
        reraise_interrupt(error)
        return None  # aiohttp raises its own error for this URL.
    if not router.may_match(method := method.upper(), url.raw_path):
        return None
    route = router.route(method, url.scheme, url.raw_host or "", url.port, url.raw_path)
    if isinstance(document := kwargs.get("json"), dict):
        return (route, document) if route else None
    data = kwargs.get("data")
    return (route, peek_body(getattr(data, "_value", data))) if route else None  # A Payload wraps its value.


def _get_sent_body(request: Any) -> object:
    return getattr(request.body, "_value", request.body)


def _get_sent_url(request: Any) -> Url:
    url = request.url
    return url.scheme, url.raw_host or "", url.port, url.raw_path


def _observe_response(call: Call, response: Any, session: Any, kwargs: Keywords) -> None:
    is_decoded = kwargs.get("auto_decompress")
    if not (session.auto_decompress if is_decoded is None else is_decoded):
        call.set_content_encoding(response.headers.get("content-encoding"))
    reader = response.content
    # The body is empty, or a middleware has read it, or VCR.py has replayed it.
    if reader.at_eof() or response._body is not None:
        call.feed(response._body or b"")
        call.end(EOF)
    elif reader.exception():
        call.end(TRANSPORT_ERROR)
    elif type(reader._buffer) is not deque:
        raise MissingAttributeError(
            f"aiohttp StreamReader._buffer must be a deque, got {type(reader._buffer).__name__}"
        )
    else:
        call.release_body_if_streamed(response.headers)
        buffer = _ObservedBuffer(reader._buffer)
        buffer.call = call
        call.abandon_when_dropped(buffer)
        reader._buffer = buffer
        # aiohttp suppresses exceptions in this callback, so it must execute no Python code.
        reader.on_eof(partial(setattr, buffer, "__class__", _FinalBuffer))


def _set_exception(module: ModuleType, wrapped: Any, reader: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = wrapped(*args, **kwargs)
    if isinstance(buffer := getattr(reader, "_buffer", None), _ObservedBuffer):
        # Closing or releasing a response sets exactly this exception class. The total timeout
        # raises in the application without notifying the reader, which is then closed.
        is_closed = bool(args) and type(args[0]) is module.ClientConnectionError
        has_timed_out = getattr(reader._timer, "_cancelled", False)
        # When reading by line, the application may have stopped just before the end of this chunk.
        if buffer and reader._buffer_offset:
            buffer.call.feed(buffer[0])
        buffer.call.end(CLIENT_CLOSED if is_closed and not has_timed_out else TRANSPORT_ERROR)
    return result


class _ObservedBuffer(deque[bytes]):
    """Passes each chunk to the call when the application consumes it."""

    __slots__ = ("call",)
    call: Call

    def popleft(self) -> bytes:
        chunk = deque.popleft(self)
        if not self.call.try_feed(chunk):
            self.call.feed(chunk)
        return chunk


class _FinalBuffer(_ObservedBuffer):
    """The buffer after its last chunk has arrived. Ends the call when the buffer is empty."""

    __slots__ = ()

    def popleft(self) -> bytes:
        chunk = _ObservedBuffer.popleft(self)
        self._end_if_empty()
        return chunk

    def __bool__(self) -> bool:
        self._end_if_empty()
        return len(self) > 0

    def _end_if_empty(self) -> None:
        if len(self) == 0:
            self.call.end(EOF)
