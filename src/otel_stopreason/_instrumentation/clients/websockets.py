"""Hooks the `websockets` library, which the openai SDK and the Agents SDK use.

A connection is observed only if its URL is that of a dialect with a WebSocket protocol. Sent messages are
read where the protocol writes their frames, which gives their true order, and received messages where the
application reads them.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, closing
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from otel_stopreason._instrumentation.interrupts import is_interrupt
from otel_stopreason._instrumentation.patching import Arguments, Keywords, Patcher, require_attributes
from otel_stopreason._instrumentation.recorder import Recorder
from otel_stopreason._protocol.dialects.base import DetectionRule
from otel_stopreason._protocol.response_parser import CLIENT_CLOSED, TRANSPORT_ERROR

if TYPE_CHECKING:
    from otel_stopreason._instrumentation.clients.websocket_session import WebSocketSession

_LAST_DATA_OPCODE = 2  # The opcodes of continuation, text and binary frames precede those of control frames.


def install(patcher: Patcher, recorder: Recorder) -> None:
    """Hook the handshake of the sync and asyncio clients when they are imported."""

    def patch(observer_type: type[_ConnectionObserver], module: ModuleType) -> None:
        def handshake(wrapped: Any, connection: Any, args: Arguments, kwargs: Keywords) -> Any:
            try:
                if session := _create_session(recorder, connection.protocol):
                    observer_type(connection, session)
            except Exception as error:
                recorder.errors.report_error("request", error)
            return wrapped(*args, **kwargs)

        require_attributes(module.ClientConnection, "recv_messages")
        require_attributes(module.ClientProtocol, "send_frame")
        patcher.wrap(module.ClientConnection, "handshake", handshake)

    patcher.on_import("websockets.sync.client", partial(patch, _ConnectionObserver))
    patcher.on_import("websockets.asyncio.client", partial(patch, _AsyncConnectionObserver))


def _create_session(recorder: Recorder, protocol: Any) -> "WebSocketSession | None":
    uri = getattr(protocol, "uri", None) or protocol.wsuri  # Renamed in version 15
    # Route the URL like the same request over HTTP, so that one option excludes or names both.
    route = recorder.router.route("POST", "https" if uri.secure else "http", uri.host, uri.port, uri.path)
    if not route or not route.dialect.websocket or route.detection_rule is DetectionRule.JOB:
        return None
    # Imported on demand, because few applications need it.
    from otel_stopreason._instrumentation.clients.websocket_session import WebSocketSession

    return WebSocketSession(recorder, route, route.dialect.websocket)


class _ConnectionObserver:
    """Replaces four methods on one connection's objects with its own methods of the same names."""

    def __init__(self, connection: Any, session: "WebSocketSession") -> None:
        protocol, assembler = connection.protocol, connection.recv_messages
        self._session = session
        self._sent_fragments: list[bytes] = []
        self._send_frame, self._close = protocol.send_frame, connection.close
        self._get, self._get_iter = assembler.get, assembler.get_iter
        protocol.send_frame, connection.close = self.send_frame, self.close
        assembler.get, assembler.get_iter = self.get, self.get_iter

    def send_frame(self, frame: Any) -> None:
        self._send_frame(frame)
        if frame.opcode <= _LAST_DATA_OPCODE:
            self._sent_fragments.append(bytes(frame.data))
            if frame.fin:
                fragments, self._sent_fragments = self._sent_fragments, []
                self._session.observe_sent(b"".join(fragments))

    def close(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._session.end(CLIENT_CLOSED)
        finally:
            result = self._close(*args, **kwargs)
        return result

    def get(self, *args: Any, **kwargs: Any) -> Any:
        try:
            message = self._get(*args, **kwargs)
        except Exception as error:
            self._handle_receive_error(error)
            raise
        self._session.observe_received(_encode_message(message))
        return message

    def get_iter(self, *args: Any, **kwargs: Any) -> Any:
        fragments = []
        try:
            with closing(self._get_iter(*args, **kwargs)) as message:
                for fragment in message:
                    fragments.append(_encode_message(fragment))
                    yield fragment
        except Exception as error:
            self._handle_receive_error(error)
            raise
        self._session.observe_received(b"".join(fragments))

    def _handle_receive_error(self, error: Exception) -> None:
        # The connection stays open after a timeout, a concurrent read's RuntimeError or a signal.
        if not isinstance(error, TimeoutError | RuntimeError) and not is_interrupt(error):
            self._session.end(TRANSPORT_ERROR)


class _AsyncConnectionObserver(_ConnectionObserver):
    async def close(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._session.end(CLIENT_CLOSED)
        finally:
            result = await self._close(*args, **kwargs)
        return result

    async def get(self, *args: Any, **kwargs: Any) -> Any:
        try:
            message = await self._get(*args, **kwargs)
        except Exception as error:
            self._handle_receive_error(error)
            raise
        self._session.observe_received(_encode_message(message))
        return message

    async def get_iter(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        fragments = []
        try:
            async with aclosing(self._get_iter(*args, **kwargs)) as message:
                async for fragment in message:
                    fragments.append(_encode_message(fragment))
                    yield fragment
        except Exception as error:
            self._handle_receive_error(error)
            raise
        self._session.observe_received(b"".join(fragments))


def _encode_message(message: str | bytes) -> bytes:
    return message.encode() if isinstance(message, str) else bytes(message)
