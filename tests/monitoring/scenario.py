"""Simulated processes for rule tests. The real `MeasurementBuilder` sets the labels of their series."""

import json
from collections import Counter

from otel_stopreason._instrumentation.sinks.measurements import MeasurementBuilder
from otel_stopreason._metrics import ERRORS, START_TIME


class Process:
    """One scrape target. Traffic is added before the next scrape, and `run_minutes` advances its clock.

    `traffic` arguments are pairs of a generation and its count in each minute or scrape interval.
    """

    end_marker = "stale"

    def __init__(self, start_time=1, scrape_seconds=60, **target):
        self.target = target or {"job": "app", "instance": "a"}
        self.scrape_seconds, self.scrapes = scrape_seconds, []
        self.restart(start_time)

    def restart(self, start_time=None):
        """Reset the counters. By default the new process starts 10 seconds before the next scrape."""
        self._builder, self._values = MeasurementBuilder(), Counter()
        self._values[START_TIME.series, ()] = start_time or self.scrape_seconds * len(self.scrapes) - 10
        return self

    def add(self, generation, count=1):
        return self._add_measurements(self._builder.measure(generation) if count else (), count)

    def add_recovery(self, generation, count=1):
        return self._add_measurements(self._builder.measure_recovery(generation) if count else (), count)

    def add_error(self, stage, count=1):
        self._values[ERRORS.series, (("stage", stage),)] += count
        return self

    def scrape(self, *traffic, is_successful=True):
        for generation, count in traffic:
            self.add(generation, count)
        self.scrapes.append(dict(self._values) if is_successful else {})
        return self

    def run_minutes(self, minute_count, *traffic, is_scraped=True):
        for _ in range(minute_count):
            self.scrape(*traffic, is_successful=is_scraped)
            for _ in range(60 // self.scrape_seconds - 1):
                self.scrape(is_successful=is_scraped)
        return self

    def build_input_series(self):
        """Yield the `input_series` entries of a rule unit test."""
        for key in dict.fromkeys(key for scrape in self.scrapes for key in scrape):
            name, label_pairs = key
            # As in a real scrape, a target label takes precedence and the exposed one is renamed.
            labels = {
                f"exported_{label_name}" if label_name in self.target else label_name: label_value
                for label_name, label_value in label_pairs
                if label_value
            } | self.target
            values = [
                str(scrape[key]) if key in scrape else self.end_marker if key in previous_scrape else "_"
                for previous_scrape, scrape in zip([{}, *self.scrapes], self.scrapes, strict=False)
            ]
            yield {"series": format_selector(name, labels), "values": " ".join(values)}

    def _add_measurements(self, measurements, count):
        for metric, labels, value in measurements:
            label_pairs = tuple(zip(metric.labels, labels, strict=True))
            self._values[metric.series + ("_sum" if metric.buckets else ""), label_pairs] += value * count
            for upper_bound in (*metric.buckets, "+Inf") if metric.buckets else ():
                is_in_bucket = upper_bound == "+Inf" or value <= upper_bound
                self._values[f"{metric.series}_bucket", (*label_pairs, ("le", str(upper_bound)))] += (
                    is_in_bucket * count
                )
        return self


class OtlpProcess(Process):
    """Pushes by OTLP. No staleness marker ends a series, so queries see its last value for five minutes."""

    end_marker = "_"


def format_selector(name, labels):
    matchers = ",".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in labels.items())
    return f"{name}{{{matchers}}}"
