"""Fixtures that call a metrics sink directly, for each export method."""

import tempfile
import time

import pytest
from opentelemetry.trace import INVALID_SPAN_CONTEXT
from prometheus_client import CollectorRegistry

from otel_stopreason._instrumentation.error_reporting import ErrorReporter
from otel_stopreason._instrumentation.options import Options
from otel_stopreason._instrumentation.sinks.factory import create_metrics_sink
from otel_stopreason._metrics import METRICS
from tests.support.telemetry import Telemetry, list_metrics


class MetricsBackend:
    """One or more sinks that report to the same reader or files, as the workers of a service do."""

    def __init__(self, name):
        self.name, self.sinks, self.reported_stages = name, [], []
        self.telemetry, self.registries = Telemetry(), []
        self.start_worker()

    def start_worker(self):
        error_reporter = ErrorReporter()
        error_reporter.count_error = self.reported_stages.append
        self.registries.append(CollectorRegistry() if self.name == "prometheus" else None)
        options = Options(
            metrics=self.name,
            meter_provider=self.telemetry.meter_provider,
            prometheus_registry=self.registries[-1],
        )
        self.sinks.append(create_metrics_sink(options, error_reporter, lambda: None))

    def record(self, generation, count=1, worker=-1):
        for _ in range(count):
            self.sinks[worker].record(generation, INVALID_SPAN_CONTEXT)

    def collect(self):
        """Return, by metric, the value of each label tuple. The value of a histogram is its count."""
        values_by_metric = {metric: {} for metric in METRICS}
        if self.name == "prometheus":
            metrics_by_name = {metric.series + "_count" * bool(metric.buckets): metric for metric in METRICS}
            metric_families = self.registries[-1].collect()
            samples = [
                (sample.name, sample.labels, sample.value)
                for family in metric_families
                for sample in family.samples
            ]
        else:
            metrics_by_name = {metric.name: metric for metric in METRICS}
            samples = [
                (metric.name, point.attributes, point.count if hasattr(point, "count") else point.value)
                for metric in list_metrics(self.telemetry.reader.get_metrics_data())
                for point in metric.data.data_points
            ]
        for name, labels, value in samples:
            if metric := metrics_by_name.get(name):
                values_by_metric[metric][tuple(labels[label] for label in metric.labels)] = value
        return values_by_metric


@pytest.fixture
def temporary_root(tmp_path, monkeypatch):
    """Makes `tmp_path` the temporary directory of this process and its children."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


@pytest.fixture(params=["otel", "prometheus"])
def backend(request, temporary_root):
    metrics_backend = MetricsBackend(request.param)
    yield metrics_backend
    for sink in metrics_backend.sinks:
        sink.close()
    assert metrics_backend.reported_stages == []


@pytest.fixture
def advance_clock(monkeypatch):
    """Returns a function that adds seconds to `time.time()`."""
    real_time, clock_offsets = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real_time() + clock_offsets[-1])
    return lambda seconds: clock_offsets.append(clock_offsets[-1] + seconds)
