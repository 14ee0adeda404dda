"""Hooks httpx and httpx2.

`_send_single_request` runs below redirects, authentication and event hooks, and above every transport,
including mock and custom ones. Unlike `send`, it exposes the status of a response whose body then fails.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from inspect import iscoroutinefunction, signature
from types import AsyncGeneratorType, ModuleType
from typing import Any

from otel_stopreason._instrumentation.call import Call
from otel_stopreason._instrumentation.clients.base import (
    RequestMatch,
    ResponseObserver,
    Url,
    build_send_wrapper,
    peek_body,
    update_sent_request,
)
from otel_stopreason._instrumentation.patching import (
    Arguments,
    Keywords,
    MissingAttributeError,
    Patcher,
    Wrapper,
    require_attributes,
)
from otel_stopreason._instrumentation.recorder import Recorder
from otel_stopreason._protocol.response_parser import CLIENT_CLOSED, EOF
from otel_stopreason._protocol.routing import Router


def install(patcher: Patcher, recorder: Recorder) -> None:
    """Hook the clients of httpx and the requests of httpcore, when they are imported."""

    def patch_clients(module: ModuleType) -> None:
        require_attributes(module.URL, "_uri_reference")
        require_attributes(module.ByteStream, "_stream")
        require_attributes(module._client.BoundSyncStream, "_stream")
        require_attributes(module._client.BoundAsyncStream, "_stream")
        for client_class, is_async in (module.Client, False), (module.AsyncClient, True):
            send_wrapper = build_send_wrapper(recorder, _match_request, _observe_response, is_async=is_async)
            patcher.wrap_without_proxy(
                client_class, "_send_single_request", partial(_wrap_send, recorder.router, send_wrapper)
            )

    # The transports are not hooked: a tool that unwraps them would remove this hook instead of its own.
    def patch_core(module: ModuleType) -> None:
        require_attributes(module.Request, "stream", "url")
        patcher.wrap_without_proxy(module.Request, "__init__", partial(_wrap_core_request, recorder))

    for module_suffix in ("", "2"):
        patcher.on_import(f"httpx{module_suffix}", patch_clients)
        patcher.on_import(f"httpcore{module_suffix}", patch_core)


def _wrap_core_request(recorder: Recorder, original: Callable[..., None]) -> Callable[..., None]:
    def initialize_request(request: Any, *args: Any, **kwargs: Any) -> None:
        original(request, *args, **kwargs)
        update_sent_request(recorder, request, _get_body, _get_core_url)

    return initialize_request


def _get_body(request: Any) -> object:
    return getattr(request.stream, "_stream", None)


def _get_core_url(request: Any) -> Url:
    url = request.url
    return url.scheme.decode(), url.host.decode(), url.port, url.target.partition(b"?")[0].decode("latin-1")


def _wrap_send(router: Router, send: Wrapper, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that calls `send` only for requests whose path may be that of a generation."""
    if (parameter_count := len(signature(original).parameters)) > 2:
        raise MissingAttributeError(
            f"_send_single_request must take 2 parameters (self, request), got {parameter_count}"
        )
    may_match = router.may_match

    def send_single_request(client: Any, request: Any) -> Any:
        try:
            is_candidate = may_match(request.method, request.url._uri_reference.path)
        except (AttributeError, TypeError):
            is_candidate = True  # `send` raises the same error, and reports it.
        return send(original, client, (client, request), {}) if is_candidate else original(client, request)

    async def await_single_request(client: Any, request: Any) -> Any:
        return await send_single_request(client, request)

    # `mock.patch` and other instrumentations choose their replacement by the kind of function.
    return await_single_request if iscoroutinefunction(original) else send_single_request


def _match_request(router: Router, _client: Any, args: Arguments, _kwargs: Keywords) -> RequestMatch:
    request = args[1]
    url = request.url._uri_reference  # The public properties decode on every access.
    route = router.route(request.method, url.scheme, url.host, url.port, url.path)
    # The stream holds the sent body: after a redirect or an event hook, `_content` may be stale.
    return (route, peek_body(_get_body(request)) or getattr(request, "_content", None)) if route else None


def _observe_response(call: Call, response: Any, _client: Any, _kwargs: Keywords) -> None:
    if hasattr(response, "_content"):  # The transport has read and decoded the body.
        call.feed(response.content)
        call.end(EOF)
        return
    if "content-encoding" in response.headers:
        call.set_content_encoding(response.headers["content-encoding"])
    # Insert the proxy inside httpx's own wrapper, so that `response.stream` keeps its type.
    response.stream._stream = _ObservedStream(call, response.stream._stream)


class _ObservedStream(ResponseObserver):
    """A proxy for a transport's sync or async byte stream."""

    __slots__ = ("_stream",)

    def __init__(self, call: Call, stream: Any) -> None:
        self._stream = stream
        ResponseObserver.__init__(self, call)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    def __iter__(self) -> Iterator[bytes]:
        return self.tee_chunks(self._stream)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        call = self.call
        try_feed, chunks = call.try_feed, aiter(self._stream)
        try:
            async for chunk in chunks:
                if not try_feed(chunk):
                    call.feed(chunk)
                yield chunk
        except GeneratorExit:
            if isinstance(chunks, AsyncGeneratorType):
                await chunks.aclose()  # httpx2 closes the generator that it iterates.
            raise
        except BaseException as error:
            call.fail(error)
            raise
        call.end(EOF)

    def close(self) -> None:
        try:
            self.call.end(CLIENT_CLOSED)
        finally:
            self._stream.close()

    async def aclose(self) -> None:
        try:
            self.call.end(CLIENT_CLOSED)
        finally:
            await self._stream.aclose()
