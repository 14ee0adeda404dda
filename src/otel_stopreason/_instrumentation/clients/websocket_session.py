"""Pairs the requests on one WebSocket with the events of their responses.

Requests have no id. Requests with the same `stream_id` get their responses in order. No public method here
lets an internal error reach the application.
"""

from collections import OrderedDict, deque
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from threading import RLock

from msgspec import UNSET
from msgspec.structs import replace

from otel_stopreason._errors import ParseError
from otel_stopreason._instrumentation.bounded_dict import insert_bounded
from otel_stopreason._instrumentation.call import Call, create_call
from otel_stopreason._instrumentation.recorder import Recorder
from otel_stopreason._protocol.dialects.base import (
    DetectionRule,
    MessageType,
    WebSocketMessage,
    WebSocketProtocol,
)
from otel_stopreason._protocol.response_parser import CLIENT_CLOSED, EOF, EndReason
from otel_stopreason._protocol.routing import Route

MAX_PENDING_REQUESTS = 10_000
MAX_RETAINED_RESPONSES = 256
"""The number of finished responses, and of steered ones, that a later event can refer to."""


@dataclass(slots=True)
class _PendingResponse:
    call: Call | None
    """None for a warm-up request, which still has a position in its queue."""
    request: WebSocketMessage | None
    earlier_command_count: int = 0
    response_id: str | None = None
    error_event: bytes | None = None
    """An error that is attributed to this response, unless the response then finishes."""

    def matches_event(self, event: WebSocketMessage) -> bool:
        """Return whether the settings that `event` repeats are those of this request."""
        assert self.request
        sent_cap = None if self.request.cap is UNSET else self.request.cap
        has_same_parent = event.previous_response_id in (None, self.request.previous_response_id)
        return has_same_parent and event.cap in (UNSET, sent_cap)

    def end(self, end_reason: EndReason) -> None:
        """End the call before the response's terminal event."""
        if self.call:
            if self.error_event and end_reason is not CLIENT_CLOSED:
                self.call.feed(self.error_event, is_event=True)
            self.call.end(end_reason)


@dataclass(slots=True)
class _StreamQueue:
    """The requests with one `stream_id`."""

    waiting_requests: deque[_PendingResponse] = field(default_factory=deque)
    running_response: _PendingResponse | None = None
    rejection_count: int = 0
    """The number of waiting requests that the server rejected without identifying them."""

    def reject_first_request(self, status: object = None) -> None:
        """Discard the first waiting request, like an HTTP request whose status is not 2xx."""
        call = self.waiting_requests.popleft().call
        self.rejection_count = max(self.rejection_count - 1, 0) if self.waiting_requests else 0
        if call:
            call.discard(str(status) if isinstance(status, int) else "_OTHER")


class WebSocketSession:
    """The state of one connection. If it is freed, its open calls are abandoned."""

    def __init__(self, recorder: Recorder, route: Route, protocol: WebSocketProtocol) -> None:
        self._recorder, self._protocol = recorder, protocol
        self._route = replace(route, detection_rule=DetectionRule.PATH, stream=True)
        self._lock = RLock()  # One thread may send while another receives.
        self._queues: dict[str | None, _StreamQueue] = {}
        self._finished_responses: OrderedDict[str | None, WebSocketMessage | None] = OrderedDict()
        self._steer_contexts: OrderedDict[str | None, Context] = OrderedDict()
        # A command is any non-request message. Its response is an acknowledgement or an error with no id.
        self._command_count = self._acknowledged_count = 0
        self._has_requests = self._has_ended = False

    def observe_sent(self, data: bytes) -> None:
        """Process a complete message from the client."""
        if self._has_ended or not self._recorder.is_active:
            return
        with self._lock:
            try:
                self._process_sent(data)
            except BaseException as error:
                self._abort_session("request", error)

    def observe_received(self, data: bytes) -> None:
        """Process a complete message from the server."""
        if self._acknowledged_count == self._command_count and not self._protocol.event_filter.search(data):
            return
        with self._lock:
            try:
                if self._has_requests and not self._has_ended and self._recorder.is_active:
                    self._process_received(data)
            except BaseException as error:
                self._abort_session("response", error)

    def end(self, end_reason: EndReason) -> None:
        """End every open call, because the connection was closed or has failed."""
        with self._lock:
            for queue in self._take_queues():
                if queue.running_response:
                    queue.running_response.end(end_reason)
                for index, pending_request in enumerate(queue.waiting_requests):
                    if end_reason is CLIENT_CLOSED and index >= queue.rejection_count:
                        pending_request.end(end_reason)
                    elif pending_request.call:
                        # Handled like an HTTP request with no response.
                        pending_request.call.discard("ConnectionClosed")

    def _take_queues(self) -> list[_StreamQueue]:
        self._has_ended = True
        queues, self._queues = self._queues, {}
        return list(queues.values())

    def _abort_session(self, stage: str, error: BaseException) -> None:
        """Stop recording the connection, because requests can no longer be paired reliably."""
        for queue in self._take_queues():
            for pending_request in (queue.running_response, *queue.waiting_requests):
                if pending_request and pending_request.call:
                    pending_request.call.discard()
        self._recorder.errors.report_error(stage, error)

    def _open_call(self, request: WebSocketMessage | None, data: bytes | None = None) -> Call | None:
        if call := create_call(self._recorder, self._route, request.request_body if request else None):
            call.body = data
            call.abandon_when_dropped(self)
            call.open()
            call.release_body()
        return call

    def _process_sent(self, data: bytes) -> None:
        message = self._protocol.parse_message(data)
        if message.type is not MessageType.REQUEST:
            self._command_count += 1
            if message.type is MessageType.STEER:
                parent_id = str(message.previous_response_id)
                insert_bounded(self._steer_contexts, parent_id, copy_context(), MAX_RETAINED_RESPONSES)
            return
        self._has_requests = True
        queue = self._queues.setdefault(message.stream_id or None, _StreamQueue())
        if len(self._queues) + len(queue.waiting_requests) > MAX_PENDING_REQUESTS:
            raise ParseError(f"pending WebSocket request count exceeds the limit of {MAX_PENDING_REQUESTS}")
        queue.waiting_requests.append(
            _PendingResponse(self._open_call(message, data), message, self._command_count)
        )

    def _process_received(self, data: bytes) -> None:
        event = self._protocol.parse_message(data)
        if event.type is MessageType.ACKNOWLEDGEMENT:
            self._acknowledged_count = min(self._acknowledged_count + 1, self._command_count)
            return
        stream_id = event.stream_id or None
        queue = self._queues.get(stream_id) or self._queues.setdefault(stream_id, _StreamQueue())
        if event.type is MessageType.ERROR:
            self._process_error(queue, event, data)
        else:
            self._process_event(queue, event, data)
        if not queue.running_response and not queue.waiting_requests:
            self._queues.pop(stream_id, None)

    def _process_event(self, queue: _StreamQueue, event: WebSocketMessage, data: bytes) -> None:
        if event.has_response:
            if event.type is MessageType.STARTED:
                self._start_response(queue, event)
            elif not queue.running_response or queue.running_response.response_id != event.response_id:
                if event.response_id and event.response_id in self._finished_responses:
                    return  # A terminal event may follow the error that ended the response.
                if not queue.running_response:
                    self._start_response(queue, event)
        if not (running_response := queue.running_response):
            return
        if running_response.call:
            running_response.call.feed(data, is_event=True)
        if event.type is MessageType.TERMINAL:
            self._finish_response(queue, running_response)
            if queue.rejection_count >= len(queue.waiting_requests):
                while queue.waiting_requests:
                    queue.reject_first_request()

    def _start_response(self, queue: _StreamQueue, event: WebSocketMessage) -> None:
        if running_response := queue.running_response:
            if running_response.error_event and queue.rejection_count:
                queue.rejection_count -= 1
            running_response.end(EOF)
            self._finish_response(queue, running_response)
        while (
            queue.rejection_count
            and queue.waiting_requests
            and not queue.waiting_requests[0].matches_event(event)
        ):
            queue.reject_first_request()
        parent_id = str(event.previous_response_id)
        steer_context = self._steer_contexts.get(parent_id)
        if queue.waiting_requests and (
            steer_context is None or queue.waiting_requests[0].matches_event(event)
        ):
            pending_request = queue.waiting_requests.popleft()
            self._acknowledged_count = max(self._acknowledged_count, pending_request.earlier_command_count)
        else:
            # The successor of a steered response has no request, and inherits that response's settings.
            self._steer_contexts.pop(parent_id, None)
            request = self._finished_responses.get(parent_id)
            context = copy_context() if steer_context is None else steer_context
            pending_request = _PendingResponse(context.run(self._open_call, request), request)
        pending_request.response_id, queue.running_response = event.response_id, pending_request

    def _finish_response(self, queue: _StreamQueue, pending: _PendingResponse) -> None:
        queue.running_response = None
        self._finished_responses.pop(pending.response_id, None)
        insert_bounded(self._finished_responses, pending.response_id, pending.request, MAX_RETAINED_RESPONSES)

    def _process_error(self, queue: _StreamQueue, event: WebSocketMessage, data: bytes) -> None:
        """Attribute an error to a command, a waiting request or the running response."""
        running_response = queue.running_response
        is_awaiting_response = queue.waiting_requests and not running_response
        command_count = (
            queue.waiting_requests[0].earlier_command_count if is_awaiting_response else self._command_count
        )
        if running_response:
            running_response.error_event = data
        if not event.is_in_stream and self._acknowledged_count < command_count:
            self._acknowledged_count += 1
        elif not running_response:
            if queue.waiting_requests:
                queue.reject_first_request(event.status)
        elif queue.waiting_requests and not event.is_in_stream:
            queue.rejection_count += 1
        else:
            running_response.end(EOF)
            self._finish_response(queue, running_response)
