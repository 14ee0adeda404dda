"""The life cycle of one HTTP exchange, from its request to its record, for every client.

Error boundary: no public function here propagates an internal error to the application, and each re-raises
the exception of the application's signal handler.
"""

import sys
from functools import partial
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.instrumentation.utils import is_instrumentation_enabled

from otel_stopreason._errors import ParseError
from otel_stopreason._instrumentation.bootstrap.run_status import report_failed_call
from otel_stopreason._instrumentation.call_record import CallRecord
from otel_stopreason._instrumentation.gc_deferral import DropReference
from otel_stopreason._instrumentation.interrupts import is_interrupt, reraise_interrupt
from otel_stopreason._instrumentation.recorder import Recorder
from otel_stopreason._instrumentation.sending import get_active_send
from otel_stopreason._protocol.detection import expects_generation, is_confirmed
from otel_stopreason._protocol.dialects.base import DETECT_BY_PATH
from otel_stopreason._protocol.json_decoding import Json
from otel_stopreason._protocol.request_parser import parse_request
from otel_stopreason._protocol.response_parser import (
    CLIENT_CLOSED,
    EOF,
    TRANSPORT_ERROR,
    EndReason,
    ResponseParser,
)
from otel_stopreason._protocol.routing import Route
from otel_stopreason._protocol.state import Request

_OUTPUT_SETTINGS = ("cap", "cap_known", "fallback_caps", "choices", "expects_json", "may_stop_early")


def create_call(recorder: Recorder, route: Route, body: Json | None) -> "Call | None":
    """Return a call for a request, or None if it is not recorded. `body` is None if it cannot be read."""
    try:
        outer_send = get_active_send()
        if not recorder.is_active or (outer_send and not outer_send.defer_to_inner_call(route)):
            return None
        parent_context = otel_context.get_current()
        if parent_context and not is_instrumentation_enabled():
            return None
        recorder.deferred.flush()
        if not recorder.has_exit_hook:
            recorder.register_exit_hook()
        request, parse_error = parse_request(route, body)
        if parse_error and route.detection_rule is DETECT_BY_PATH:
            recorder.errors.report_error("request", parse_error)
        return None if request.warm_up else Call(recorder, route, request, body, parent_context)
    except Exception as error:
        recorder.errors.report_error("request", error)
        return None


class Call(CallRecord):
    """One exchange. Its methods are called in this order:

    1. `open()`, then `enter_context()` and `exit_context()` around the send, or `fail_send()` if it raises.
    2. `accept_response()`.
    3. For each chunk, `try_feed()`, and `feed()` if that returns False.
    4. `end()`, `fail()` or `discard()`. Only the first of these calls has an effect.
    """

    __slots__ = (
        "_drop_reference",
        "_has_inner_call",
        "_is_expected",
        "has_body_read_error",
        "parser",
        "try_feed",
    )

    def __init__(
        self,
        recorder: Recorder,
        route: Route,
        request: Request,
        body: Json | None,
        parent_context: otel_context.Context,
    ) -> None:
        is_request_confirmed = is_confirmed(route, request)
        self._is_expected = is_request_confirmed or expects_generation(route, request)
        self._has_inner_call = False
        self._drop_reference: DropReference | None = None
        self.has_body_read_error = False
        """Set by a client that reads the body inside its send, if that read fails after a 2xx status."""
        self.parser: ResponseParser | None = ResponseParser(route.dialect, request, is_request_confirmed)
        """The response parser, or None once the call has ended."""
        self.try_feed = self.parser.try_feed
        request.model = request.model or route.model
        CallRecord.__init__(self, recorder, route, request, body, parent_context)

    def open(self) -> None:
        """Register the call, and start its span unless the exchange may belong to another kind of API."""
        self._recorder.open_calls[self] = None
        if self._is_expected or self._origin.request.cap:
            self._span_context = self._start_span()
        if self._recorder.retries.truncations:
            self._link_to_truncation()

    def defer_to_inner_call(self, inner_route: Route) -> bool:
        """Return whether a request made during this send is recorded instead of this call.

        An application's own `/api/chat`, called in-process, sends its LLM request inside that send.
        """
        is_same_exchange = inner_route.dialect is self._route.dialect and inner_route.host == self._route.host
        if self._is_expected or (is_same_exchange and self.parser):
            self._has_inner_call = True
            return False
        self.discard()
        return True

    def update_request(self, route: Route, body: Json | None) -> None:
        """Read the cap from the sent body, which a transport or middleware may have rewritten."""
        if body and route.dialect is self._route.dialect and not self._has_inner_call:
            sent_request, parse_error = parse_request(route, body)
            if not parse_error:
                self.body, self._fingerprint = body, None
                for name in _OUTPUT_SETTINGS:
                    setattr(self._origin.request, name, getattr(sent_request, name))
                if self._recorder.retries.truncations:
                    self._link_to_truncation()

    def fail_send(self, error: BaseException) -> None:
        """End the call after its send raised `error`."""
        if isinstance(error, GeneratorExit):
            self.is_sending = False  # A coroutine that is collected unfinished runs in another context.
        else:
            self.exit_context()
        if self.has_body_read_error or is_interrupt(error):
            self.fail(error)
        else:
            self.discard(type(error).__qualname__)

    def accept_response(self, status: int, headers: Any) -> bool:
        """Return whether the response may be a generation. If not, the call has ended."""
        if not 200 <= status < 300:
            self.discard(str(status) if status >= 400 else None)
        elif self.parser and (parse_headers := self._route.dialect.parse_headers):
            parse_headers(self.parser.state, headers)
        return self.parser is not None

    def release_body_if_streamed(self, headers: Any) -> None:
        """Release the request body, unless the response is one JSON document or may be of another API."""
        is_streamed = self._origin.request.stream or "json" not in headers.get("content-type", "")
        if is_streamed and self._is_expected:
            self.release_body()

    def abandon_when_dropped(self, owner: object) -> None:
        """End the call as closed by the client if `owner` is freed first."""
        if self.parser:
            self._drop_reference = self._recorder.deferred.add_on_drop(owner, self.abandon)

    def set_content_encoding(self, content_encoding: str | None) -> None:
        """Declare that the chunks are still compressed with `content_encoding`."""
        try:
            if content_encoding and self.parser:
                self.parser.set_content_encoding(content_encoding)
        except Exception as error:
            self.abort_parsing(error)

    def feed(self, data: bytes, is_event: bool = False) -> None:
        """Parse a chunk of the body or, with `is_event`, a message that the transport has framed."""
        try:
            if (parser := self.parser) is None:
                return
            if is_event:
                parser.feed_event(data)
            elif not parser.feed(data):
                return
            if self._origin.request.background and not self._is_job_added:
                # The application may drop this stream and poll instead.
                self._is_job_added = self._recorder.jobs.add_job(
                    parser.state.response_id, self._origin, is_poll=False
                )
            if parser.state.ended:
                self.end(EOF)  # Before the application receives the chunk and ends an existing span.
        except BaseException as error:
            self.abort_parsing(error)

    def abort_parsing(self, error: BaseException) -> None:
        """End without a generation, because `error` has left the parser in an unknown state."""
        parser = self.parser
        self.discard()
        reraise_interrupt(error)
        if parser:
            self._report_response_error(parser, error)

    def _report_response_error(self, parser: ResponseParser, error: BaseException) -> None:
        """Report `error`, unless it is a `ParseError` for a response that may belong to another API."""
        if self._is_expected or parser.state.recognized or not isinstance(error, ParseError):
            self._recorder.errors.report_error("response", error)

    def fail(self, error: BaseException) -> None:
        """End the call after reading the body raised `error`."""
        if self.parser:
            self.end(CLIENT_CLOSED if is_interrupt(error) else TRANSPORT_ERROR)

    def end(self, end_reason: EndReason) -> None:
        """Record the generation, immediately or, in a finalizer, at the next flush."""
        if self.parser is None:
            return
        deferred_calls = self._recorder.deferred
        if deferred_calls.is_in_collector() or (end_reason is CLIENT_CLOSED and self._may_be_finalizing()):
            deferred_calls.add(partial(self._finish_call, end_reason, None))
        else:
            self._finish_call(end_reason, None, None)

    def _may_be_finalizing(self) -> bool:
        """Return whether a generator is being closed, and nothing in the application awaits the record.

        If the generator was dropped, the interpreter discards a signal handler's exception raised here.
        """
        return sys.exc_info()[0] is GeneratorExit and not (self._origin.watchers or self._span.is_existing)

    def abandon(self, end_time: int | None = None) -> None:
        """Record the generation as closed by the client at `end_time`, in nanoseconds since the epoch."""
        self._finish_call(CLIENT_CLOSED, None, end_time)

    def discard(self, error_type: str | None = None) -> None:
        """End the call without a generation. `error_type` is the value of the span's `error.type`."""
        if self._recorder.deferred.is_in_collector():
            self._recorder.deferred.add(partial(self._finish_call, None, error_type))
        else:
            self._finish_call(None, error_type, None)

    def _finish_call(
        self, end_reason: EndReason | None, error_type: str | None, end_time: int | None
    ) -> None:
        parser, generation = self.parser, None
        try:
            del self._recorder.open_calls[self]  # Atomic, so only one thread continues.
        except KeyError:
            self.parser = None
            return
        try:
            self.parser = self._drop_reference = None
            if parser and end_reason:
                parser.finish(end_reason)
                if parser.error:
                    self._report_response_error(parser, parser.error)
                generation = self._build_generation(parser, end_reason)
            elif error_type and self._is_expected:
                report_failed_call(self._route.provider, error_type)
            if parser and (self._retried_truncation or (generation and generation.generation_id)):
                self._track_retries(generation, parser)
        except Exception as error:
            assert parser
            reraise_interrupt(error)
            self._report_response_error(parser, error)
        finally:
            self.body = self._fingerprint = self._retried_truncation = None
            self._publish_generation(generation, error_type, end_time)
