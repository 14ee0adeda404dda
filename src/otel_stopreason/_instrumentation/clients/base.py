"""The parts of a client hook that all clients share."""

from collections.abc import Callable, Iterable, Iterator
from io import BytesIO, StringIO
from typing import Any

from otel_stopreason._instrumentation.call import Call, create_call
from otel_stopreason._instrumentation.patching import Arguments, Keywords, Wrapper
from otel_stopreason._instrumentation.recorder import Recorder
from otel_stopreason._instrumentation.sending import get_active_send
from otel_stopreason._protocol.json_decoding import Json
from otel_stopreason._protocol.response_parser import EOF
from otel_stopreason._protocol.routing import Route, Router

Url = tuple[str, str, int | None, str]
"""The scheme, host, port and path."""
RequestMatch = tuple[Route, Json | None] | None
"""The route and the body of a request that may be a generation."""
RequestMatcher = Callable[[Router, Any, Arguments, Keywords], RequestMatch]
"""Takes the router, the client object and the arguments of its send. May raise."""
ResponseHook = Callable[[Call, Any, Any, Keywords], None]
"""Takes the call, the response, the client object and the keywords of its send. May raise."""


def build_send_wrapper(
    recorder: Recorder, match_request: RequestMatcher, observe_response: ResponseHook, *, is_async: bool
) -> Wrapper:
    """Return the wrapper for a client's send method."""
    router = recorder.router

    def find_call(client: Any, args: Arguments, kwargs: Keywords) -> Call | None:
        try:
            request_match = match_request(router, client, args, kwargs)
        except Exception as error:
            recorder.errors.report_error("request", error)
            return None
        return create_call(recorder, *request_match) if request_match else None

    def finish_send(call: Call, response: Any, client: Any, kwargs: Keywords) -> None:
        call.exit_context()
        try:
            if call.accept_response(
                getattr(response, "status_code", None) or response.status, response.headers
            ):
                observe_response(call, response, client, kwargs)
        except Exception as error:
            call.abort_parsing(error)

    def send(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        if (call := find_call(client, args, kwargs)) is None:
            return wrapped(*args, **kwargs)
        response = None
        try:
            call.open()
            call.enter_context()
            response = wrapped(*args, **kwargs)
            finish_send(call, response, client, kwargs)
            return response
        except BaseException as error:
            call.fail_send(error)
            if response is not None:  # A signal handler raised, so the application cannot close it.
                response.close()
            raise

    async def send_async(wrapped: Any, client: Any, args: Arguments, kwargs: Keywords) -> Any:
        if (call := find_call(client, args, kwargs)) is None:
            return await wrapped(*args, **kwargs)
        response = None
        try:
            call.open()
            call.enter_context()
            response = await wrapped(*args, **kwargs)
            finish_send(call, response, client, kwargs)
            return response
        except BaseException as error:
            call.fail_send(error)
            if response is not None:
                await response.aclose() if hasattr(response, "aclose") else response.close()
            raise

    return send_async if is_async else send


class ResponseObserver:
    """An object that a response owns. If it is freed before the call ends, the call is abandoned."""

    __slots__ = ("__weakref__", "call")

    def __init__(self, call: Call) -> None:
        self.call = call
        call.abandon_when_dropped(self)

    def tee_chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield `chunks` unchanged, and pass each one and the end of the body to the call."""
        call = self.call
        try_feed = call.try_feed
        try:
            for chunk in chunks:
                if not try_feed(chunk):
                    call.feed(chunk)
                yield chunk
        except GeneratorExit:
            raise  # The application may iterate again.
        except BaseException as error:
            call.fail(error)
            raise
        call.end(EOF)


def update_sent_request(
    recorder: Recorder, request: Any, get_body: Callable[[Any], object], get_url: Callable[[Any], Url]
) -> None:
    """Pass the final request to the active call. Called after every layer that may rewrite it."""
    try:
        if (call := get_active_send()) is None or (body := get_body(request)) is call.body:
            return
        if route := recorder.router.route("POST", *get_url(request)):
            call.update_request(route, peek_body(body))
    except Exception as error:
        recorder.errors.report_error("request", error)


def peek_body(body: object) -> bytes | None:
    """Return the bytes of a request body, if they can be read without consuming it."""
    if isinstance(body, bytes):
        return body
    if isinstance(body, str):
        return body.encode(errors="replace")
    if isinstance(body, bytearray | memoryview):
        return bytes(body)
    if isinstance(body, BytesIO | StringIO) and not body.closed:
        return peek_body(body.getvalue())
    return None
