"""Turns a parsed exchange into a `Generation`, and delivers it to the span, the watchers and the sinks."""

from weakref import ref

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context

from otel_stopreason._generation import NORMAL_OUTCOMES, Generation
from otel_stopreason._instrumentation.call_metadata import CallOrigin
from otel_stopreason._instrumentation.interrupts import is_interrupt
from otel_stopreason._instrumentation.recorder import Recorder
from otel_stopreason._instrumentation.retries import RequestFingerprint, Truncation, compute_fingerprint
from otel_stopreason._instrumentation.scopes import current_route, get_watchers
from otel_stopreason._instrumentation.sending import SendContext
from otel_stopreason._instrumentation.work_unit import WorkUnit, get_request_key, get_worker_key
from otel_stopreason._protocol.detection import is_generation
from otel_stopreason._protocol.dialects.base import DETECT_BY_JOB
from otel_stopreason._protocol.json_decoding import Json
from otel_stopreason._protocol.outcome import build_generation
from otel_stopreason._protocol.response_parser import EndReason, ResponseParser
from otel_stopreason._protocol.routing import Route
from otel_stopreason._protocol.state import Request

MAX_RETAINED_BODY_BYTES = 8192


class CallRecord(SendContext):
    """The part of a `Call` that builds the record. A base class saves one allocation per call."""

    __slots__ = (
        "_fingerprint",
        "_is_job_added",
        "_origin",
        "_recorder",
        "_retried_truncation",
        "_route",
        "_route_scope",
        "_span",
        "_worker_key",
        "body",
    )

    def __init__(
        self,
        recorder: Recorder,
        route: Route,
        request: Request,
        body: Json | None,
        parent_context: Context,
    ) -> None:
        SendContext.__init__(self, parent_context)
        self._recorder, self._route = recorder, route
        self.body = body
        """The request body, retained for comparison with a retry if the generation is truncated."""
        self._fingerprint: RequestFingerprint | None = None
        self._is_job_added = False
        self._retried_truncation: Truncation | None = None
        metadata, call_site, task = recorder.metadata.collect_metadata(route.provider)
        self._worker_key = get_worker_key(task)
        route_scope = current_route.get()
        self._route_scope = ref(route_scope) if route_scope else None
        self._origin = CallOrigin(request, metadata, get_watchers(), call_site)
        for watcher in self._origin.watchers:
            watcher.flush_deferred = recorder.deferred.flush
        self._span = recorder.spans.create_handle(parent_context, route, request)

    def release_body(self) -> None:
        """Replace a large body with its fingerprint. Used for streams, whose client may free the body."""
        if self.body and (isinstance(self.body, dict) or len(self.body) > MAX_RETAINED_BODY_BYTES):
            self._get_fingerprint()
            self.body = None

    def _get_fingerprint(self) -> RequestFingerprint:
        if self._fingerprint is None:
            self._fingerprint = compute_fingerprint(self._route, self.body)
        return self._fingerprint

    def _start_span(self) -> Context | None:
        try:
            return self._span.start()
        except Exception as error:
            self._recorder.errors.report_error("span", error)
            return None

    def _link_to_truncation(self) -> None:
        """Set `retry_of` if the request retries or continues a recent truncated generation."""
        request, metadata = self._origin.request, self._origin.metadata
        self._retried_truncation = None
        try:
            work_unit = self._get_work_unit()
            self._retried_truncation = self._recorder.retries.find_truncation(
                work_unit, request, self._get_fingerprint
            )
        except Exception as error:
            self._recorder.errors.report_error("request", error)
        metadata.retry_of = (
            self._retried_truncation.generation.generation_id if self._retried_truncation else None
        )

    def _get_work_unit(self) -> WorkUnit:
        endpoint = self._origin.metadata.endpoint
        if request_key := get_request_key(self._route_scope):
            return WorkUnit(request_key, True, endpoint)
        parent_span = trace.get_current_span(self._parent_context)
        if self._span.is_existing and getattr(parent_span, "parent", None) is None:
            parent_span = trace.INVALID_SPAN  # The trace contains only this call.
        return WorkUnit(self._worker_key, False, endpoint, parent_span.get_span_context().trace_id)

    def _build_generation(self, parser: ResponseParser, end_reason: EndReason) -> Generation | None:
        """Return None if the exchange is not a generation, or is a background job not yet to be recorded."""
        state, call_origin = parser.state, self._origin
        if not is_generation(self._route, call_origin.request, state, end_reason, parser.has_unparsed_data):
            return None
        is_poll = self._route.detection_rule is DETECT_BY_JOB
        if is_poll or call_origin.request.background or (state.pending and not parser.streamed):
            job_origin = self._recorder.jobs.resolve_origin(
                state, call_origin, is_poll=is_poll, is_added=self._is_job_added, is_streamed=parser.streamed
            )
            if job_origin is None:
                return None
            call_origin = self._origin = job_origin
        if self._span_context is None:
            self._start_span()
        call_origin.metadata.trace_id = self._span.get_trace_id()
        generation = build_generation(
            state,
            call_origin.request,
            call_origin.metadata,
            end_reason,
            parser.streamed,
            self._recorder.options.reasons,
        )
        if generation.outcome in NORMAL_OUTCOMES or call_origin.call_site is None:
            return generation
        return self._recorder.metadata.call_sites.add_call_site(generation, call_origin.call_site)

    def _track_retries(self, generation: Generation | None, parser: ResponseParser) -> None:
        """Store `generation` if it is truncated, and update the truncation that this call retried."""
        retry_tracker, retried_truncation = self._recorder.retries, self._retried_truncation
        if generation and generation.generation_id:
            work_unit = self._get_work_unit()
            retry_tracker.add_truncation(
                generation, retried_truncation, work_unit, self._get_fingerprint(), parser.state
            )
        elif generation and generation.outcome in NORMAL_OUTCOMES:
            self._recorder.publish_recoveries(retry_tracker.claim_chain(retried_truncation))
        elif retried_truncation:
            retry_tracker.renew_truncation(retried_truncation)

    def _publish_generation(
        self, generation: Generation | None, error_type: str | None, end_time: int | None
    ) -> None:
        caller_context = otel_context.get_current()
        try:
            if generation:
                for watcher in self._origin.watchers:
                    watcher.generations.append(generation)
                self._span.end(generation, end_time)
            else:
                self._span.discard(error_type, end_time)
        except BaseException as error:
            if is_interrupt(error):
                self._span.discard(error_type, end_time)
            self._recorder.errors.report_error("span", error)
        finally:
            # An interrupted span processor can leave attached the context that suppresses instrumentation.
            if otel_context.get_current() is not caller_context:
                otel_context.attach(caller_context)
            if generation:
                self._recorder.publish_generation(generation, self._span.span_context)
