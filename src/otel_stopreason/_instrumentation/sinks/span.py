"""Records a generation on a span: a new one, or the current generation span of another instrumentation."""

from functools import lru_cache
from time import time_ns
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import (
    INVALID_SPAN,
    INVALID_SPAN_CONTEXT,
    Span,
    SpanContext,
    SpanKind,
    StatusCode,
    Tracer,
)

from otel_stopreason._errors import MAX_NAME_LENGTH, StopReasonError
from otel_stopreason._generation import Generation, Outcome
from otel_stopreason._instrumentation.error_reporting import ErrorReporter
from otel_stopreason._instrumentation.sinks.span_attributes import (
    ATTRIBUTES,
    ERROR_TYPE,
    OPERATION_ATTRIBUTE,
    OUTCOME_ATTRIBUTE,
    SpanTemplate,
    build_attributes,
    build_template,
)
from otel_stopreason._protocol.routing import Route
from otel_stopreason._protocol.state import Request

_MAX_CACHED_TEMPLATES = 256
_CLIENT_KIND = SpanKind.CLIENT  # See `response_parser.EOF` for the reason for this alias.
_GENERATION_OPERATIONS = frozenset({"chat", "text_completion", "generate_content", "completion", "responses"})
"""Excludes the operations of agent and tool spans, which can contain several generations."""
_DEFAULT_ATTRIBUTE_LIMIT = 128
_ERROR_OUTCOMES = (Outcome.FAILED, Outcome.INTERRUPTED)


class SpanFactory:
    """Chooses the span of each call."""

    def __init__(self, tracer: Tracer, errors: ErrorReporter) -> None:
        self.tracer, self.errors = tracer, errors
        self.span_ids_in_use: set[int] = set()
        """The existing spans with a call in progress. A concurrent call under one gets its own span."""
        self._get_template = lru_cache(_MAX_CACHED_TEMPLATES)(build_template)

    def create_handle(self, parent: Context, route: Route, request: Request) -> "OwnSpan | ExistingSpan":
        """Return the current span of `parent` if it describes this generation, else a new, unstarted span."""
        if parent and self._is_available(current_span := trace.get_current_span(parent)):
            return ExistingSpan(self, current_span)
        model = request.model and request.model[:MAX_NAME_LENGTH]
        return OwnSpan(self.tracer, parent, self._get_template(route, model, request.stream, request.choices))

    def _is_available(self, span: Span) -> bool:
        """Return whether `span` describes a generation that no other call has recorded or is recording."""
        if not (span.is_recording() and (attributes := getattr(span, "attributes", None))):
            return False
        if (
            attributes.get(OPERATION_ATTRIBUTE) not in _GENERATION_OPERATIONS
            and attributes.get("openinference.span.kind") != "LLM"
        ):
            return False
        # After an error outcome, this call is the SDK's retry under the same span.
        if OUTCOME_ATTRIBUTE in attributes and attributes[OUTCOME_ATTRIBUTE] not in _ERROR_OUTCOMES:
            return False
        return span.get_span_context().span_id not in self.span_ids_in_use


def _format_trace_id(span_context: SpanContext) -> str | None:
    trace_id = span_context.trace_id
    return trace_id.to_bytes(16, "big").hex() if trace_id else None


class OwnSpan:
    """A new CLIENT span, which can start after the request, with the request's start time."""

    __slots__ = (
        "_is_ended",
        "_is_started",
        "_parent",
        "_start_time",
        "_template",
        "_tracer",
        "span",
        "span_context",
    )
    is_existing = False

    def __init__(self, tracer: Tracer, parent: Context, template: SpanTemplate) -> None:
        self._tracer, self._parent, self._template = tracer, parent, template
        self._start_time, self._is_started, self._is_ended = time_ns(), False, False
        self.span: Span = INVALID_SPAN
        self.span_context = INVALID_SPAN_CONTEXT

    def start(self) -> Context | None:
        """Start the span and return the context for the request. Later calls return None."""
        if self._is_started:
            return None
        self._is_started, template = True, self._template
        attributes = template.request_attributes.copy()  # A sampler may modify its argument.
        span = self.span = self._tracer.start_span(
            template.name, self._parent, _CLIENT_KIND, attributes, None, self._start_time
        )
        self.span_context = span.get_span_context()
        return trace.set_span_in_context(span, self._parent)

    def get_trace_id(self) -> str | None:
        """Return the trace id as 32 hexadecimal digits, or None if there is no trace."""
        if self.span is INVALID_SPAN:
            return _format_trace_id(trace.get_current_span(self._parent).get_span_context())
        return _format_trace_id(self.span_context)

    def end(self, generation: Generation, end_time: int | None) -> None:
        """Set the attributes of `generation` and end the span, starting it first if necessary."""
        if not self._is_started:
            self.start()
        span = self.span
        if span.is_recording():
            attributes = build_attributes(generation, self._template.remaining_field_names)
            if generation.outcome in _ERROR_OUTCOMES:
                attributes[ERROR_TYPE] = generation.outcome.value
                span.set_status(StatusCode.ERROR)
            span.set_attributes(attributes)
        self._is_ended = True
        span.end(end_time)

    def discard(self, error_type: str | None, end_time: int | None) -> None:
        """End the span without a generation, since it may have children. Does nothing after `end`."""
        if self._is_ended:
            return
        if error_type:
            self.span.set_attribute(ERROR_TYPE, error_type)
            self.span.set_status(StatusCode.ERROR)
        self._is_ended = True
        self.span.end(end_time)


class ExistingSpan:
    """Another instrumentation's span, which receives only missing attributes and is never ended."""

    __slots__ = ("_factory", "span", "span_context")
    is_existing = True

    def __init__(self, factory: SpanFactory, span: Span) -> None:
        self._factory, self.span, self.span_context = factory, span, span.get_span_context()
        factory.span_ids_in_use.add(self.span_context.span_id)

    def start(self) -> Context | None:
        """Return None: the span is already current."""
        return None

    def get_trace_id(self) -> str | None:
        """Return the trace id as 32 hexadecimal digits."""
        return _format_trace_id(self.span_context)

    def end(self, generation: Generation, end_time: int | None) -> None:
        """Add the attributes of `generation` to the span, or to a child if the span cannot take them."""
        self.discard(None, end_time)
        attributes = build_attributes(generation)
        existing_attributes = getattr(self.span, "attributes", None) or {}
        if self.span.is_recording() and OUTCOME_ATTRIBUTE not in existing_attributes:
            new_attributes = {
                name: value for name, value in attributes.items() if name not in existing_attributes
            }
            # logfire sets this attribute later, and only if it is absent.
            new_attributes.pop(ATTRIBUTES["response_model"], None)
            if self._reserve_attributes(len(new_attributes)):
                self.span.set_attributes(new_attributes)
                return
        # The child has no operation name and no usage, so back ends do not count the generation twice.
        attributes = {
            name: value for name, value in attributes.items() if not name.startswith("gen_ai.usage.")
        }
        parent_context = trace.set_span_in_context(self.span)
        child_span = self._factory.tracer.start_span(
            "stopreason", parent_context, attributes=attributes, start_time=end_time
        )
        child_span.end(end_time)

    def discard(self, error_type: str | None, end_time: int | None) -> None:
        """Make the span available to the next call."""
        self._factory.span_ids_in_use.discard(self.span_context.span_id)

    def _reserve_attributes(self, count: int) -> bool:
        """Return whether `count` attributes fit without evicting the owner's, raising the default limit.

        OpenInference adds two attributes per message after this call, and so can reach the limit.
        """
        bounded_attributes: Any = getattr(self.span, "_attributes", None)
        if not hasattr(bounded_attributes, "maxlen"):
            if not type(self.span).__module__.startswith("opentelemetry.sdk."):
                return True
            message = "adding to existing spans is disabled, because this OpenTelemetry SDK is not supported"
            self._factory.errors.report_error("span", StopReasonError(message))
            return False
        attribute_limit = bounded_attributes.maxlen
        if attribute_limit == _DEFAULT_ATTRIBUTE_LIMIT:
            bounded_attributes.maxlen += count
        # A lower limit is user-configured, and the span's owner may need every attribute slot.
        return attribute_limit is None or attribute_limit >= _DEFAULT_ATTRIBUTE_LIMIT
