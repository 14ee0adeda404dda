"""Stores series in the instruments of an OpenTelemetry meter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext

from otel_stopreason._instrumentation.sinks import sdk_internals
from otel_stopreason._instrumentation.sinks.store import METRICS_BY_LABEL_NAMES, Removals, SeriesKey
from otel_stopreason._metrics import TRUNCATIONS, Metric

# Not empty, because the SDK replaces an empty context with the current one.
_NO_EXEMPLAR_CONTEXT = Context({"stopreason": None})


class _Series(msgspec.Struct):
    attributes: dict[str, str]
    pending_sums: dict[str, float] = {}
    """By counter name, the increase since the last `flush_counters`."""
    exemplar_span: SpanContext | None = None
    last_used: float = 0
    is_in_sdk: bool = False


class OtelMetricStore:
    """A `MetricStore` that sums counters itself, so that the SDK gets one `add` per series and collection."""

    def __init__(
        self, instruments: Mapping[str, Any], report_unsupported: Callable[[Exception], None]
    ) -> None:
        self.collection_times: Sequence[float] = (0, 0)
        self.removal_times: dict[bytes, float] = {}
        self.can_remove = True
        self.unlock: Callable[[], object] = lambda: None
        self._instruments, self._report_unsupported = instruments, report_unsupported
        self._series: dict[SeriesKey, _Series] = {}

    def try_lock(self) -> bool:
        """Return True: no other process shares this store."""
        return True

    def load_changes(self) -> None:
        """Return None: no other process shares this store."""

    def add(self, metric: Metric, key: SeriesKey, value: float, now: float, span: SpanContext) -> None:
        """See `MetricStore.add`."""
        series = self._series.get(key) or self._create_series(key)
        series.last_used = now
        if metric.buckets:
            series.is_in_sdk = True
            self._instruments[metric.name].record(value, series.attributes, _NO_EXEMPLAR_CONTEXT)
            return
        series.pending_sums[metric.name] = series.pending_sums.get(metric.name, 0) + value
        if metric is TRUNCATIONS and value and (span.trace_flags.sampled or not series.exemplar_span):
            series.exemplar_span = span

    def _create_series(self, key: SeriesKey) -> _Series:
        return self._series.setdefault(key, _Series(dict(zip(*key, strict=True))))

    def flush_counters(self) -> None:
        """Pass the pending sums to the SDK."""
        for series in self._series.values():
            while series.pending_sums:
                context, span = _NO_EXEMPLAR_CONTEXT, series.exemplar_span
                if span:
                    context = trace.set_span_in_context(trace.NonRecordingSpan(span), context)
                series.is_in_sdk, series.exemplar_span = True, None
                name, value = series.pending_sums.popitem()
                self._instruments[name].add(value, series.attributes, context)

    def get_last_used(self, key: SeriesKey) -> float:
        """See `MetricStore.get_last_used`."""
        return self._series[key].last_used if key in self._series else 0

    def can_move(self, key: SeriesKey) -> bool:
        """Return False once the SDK holds a value of `key`."""
        return key in self._series and not self._series[key].is_in_sdk

    def remove(self, removals: Removals) -> None:
        """See `MetricStore.remove`. Clears `can_remove` and removes nothing if the SDK is unsupported."""
        removed_sdk_keys = {key for key in removals if key in self._series and self._series[key].is_in_sdk}
        try:
            for label_names in {key[0] for key in removed_sdk_keys}:
                keys = {key for key in self._series if key[0] == label_names}
                removed_attributes = [self._series[key].attributes for key in keys & removed_sdk_keys]
                remaining_attributes = [self._series[key].attributes for key in keys - removed_sdk_keys]
                for metric in METRICS_BY_LABEL_NAMES[label_names]:
                    sdk_internals.remove_attribute_sets(
                        self._instruments[metric.name], removed_attributes, remaining_attributes
                    )
        except AttributeError as error:
            self._report_unsupported(error)
            self.can_remove = False
            return
        for key, target_key in removals.items():
            if (series := self._series.pop(key, None)) and target_key:
                target_series = self._create_series(target_key)
                target_series.last_used = max(
                    target_series.last_used, series.last_used, self.collection_times[-1]
                )
                for name, value in series.pending_sums.items():
                    target_series.pending_sums[name] = target_series.pending_sums.get(name, 0) + value

    def add_collection_time(self, now: float) -> None:
        """See `MetricStore.add_collection_time`."""
        try:
            reader_count = sdk_internals.count_readers(self._instruments[TRUNCATIONS.name])
        except AttributeError:  # `remove` reports the unsupported SDK.
            reader_count = 1
        # The SDK does not identify the collecting reader, so other readers may not have collected yet.
        self.collection_times = self.collection_times[-1] if reader_count <= 1 else 0, now
