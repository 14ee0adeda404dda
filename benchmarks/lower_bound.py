"""The work that any instrumentation with this output must do, as a lower bound for the peer benchmark."""

import httpx2
import msgspec
from opentelemetry import context, metrics, trace

MEASUREMENTS = {"output_tokens": 60, "reasoning_tokens": 0, "cap_utilization": 0.9}
LABELS = {"endpoint": "", "provider": "openai", "model": "test-model"}
MAX_SCANNED_BYTES = 16_384
"""A larger body need not be scanned in full, so its cost is not part of the bound."""
_OPENING_BRACE = ord("{")


class _Document(msgspec.Struct):
    model: str


_scan_json = msgspec.json.Decoder(_Document).decode


class _ObservedStream(httpx2.SyncByteStream):
    def __init__(self, stream):
        self._stream = stream

    def __iter__(self):
        for chunk in self._stream:
            if chunk[0] == _OPENING_BRACE:
                _scan_json(chunk)
            yield chunk


class LowerBound:
    """One span with fixed attributes, the histograms, an iterator over the chunks, and one scan of each body.

    It interprets nothing, parses no stream event and walks no stack.
    """

    def __init__(self):
        self.attributes = {}
        self._histograms = [
            (metrics.get_meter("lower_bound").create_histogram(name).record, value)
            for name, value in MEASUREMENTS.items()
        ]

    def install_patches(self):
        original_send, tracer = httpx2.Client._send_single_request, trace.get_tracer("lower_bound")
        client_kind = trace.SpanKind.CLIENT

        def send_in_span(client, request):
            if len(request.content) <= MAX_SCANNED_BYTES:
                _scan_json(request.content)
            span = tracer.start_span("chat", kind=client_kind)
            context_token = context.attach(trace.set_span_in_context(span))
            response = original_send(client, request)
            context.detach(context_token)
            response.stream._stream = _ObservedStream(response.stream._stream)
            span.set_attributes(self.attributes)
            span.end()
            return response

        httpx2.Client._send_single_request = send_in_span

    def record_histograms(self, call_count):
        for record, value in self._histograms * call_count:
            record(value, LABELS)
