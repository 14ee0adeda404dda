"""Stores the series of all workers in one set of memory-mapped files.

All workers share the files because a series must disappear from all of them at once: a partial removal
lowers the sum, which Prometheus interprets as a counter reset. A control file holds the lock, a version
that changes whenever a series is added or removed, the collection times and the exemplars.
"""

import mmap
import os
import sys
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from opentelemetry.trace import SpanContext

from otel_stopreason._instrumentation.interrupts import reraise_interrupt
from otel_stopreason._instrumentation.sinks.prometheus import exemplars
from otel_stopreason._instrumentation.sinks.prometheus.file_locks import FileLock, is_same_file
from otel_stopreason._instrumentation.sinks.prometheus.sample_file import (
    METRICS_BY_FAMILY,
    SampleFile,
    SampleKey,
    SeriesLocation,
    encode_file,
    replace_file,
)
from otel_stopreason._instrumentation.sinks.store import METRICS_BY_LABEL_NAMES, Removals, SeriesKey
from otel_stopreason._metrics import METRICS, START_TIME, TRUNCATIONS, Metric

FILE_NAMES = {
    "counter": "counter_stopreason.db",
    "histogram": "histogram_stopreason.db",
    "gauge": "gauge_min_stopreason.db",
}
"""The file name for each metric type. `MultiProcessCollector` parses the type from the file name."""
CONTROL_FILE_NAME = "stopreason.control"

_REMOVALS_FILE_NAME = "stopreason.removals"
_PER_WORKER_FILE_PATTERN = "*_stopreason[0-9]*.db"
_VERSION_INDEX, _IS_REPLACED_INDEX, _PREVIOUS_COLLECTION_INDEX, _LATEST_COLLECTION_INDEX = range(4)
"""Indexes of the doubles at the start of the control file."""
_CONTROL_HEADER_SIZE = 32
_CONTROL_SIZE = _CONTROL_HEADER_SIZE + exemplars.TABLE_SIZE
_FILE_CHECK_SECONDS = 1.0


class Snapshot(NamedTuple):
    """A copy of the store's content, which can be read without the lock."""

    files: list[tuple[dict[SampleKey, SeriesLocation], "memoryview[float]"]]
    exemplar_table: memoryview


class MmapMetricStore:
    """A `MetricStore` shared between processes. Restores files that another program has deleted."""

    def __init__(
        self,
        prepare_directory: Callable[[], Path],
        has_external_reader: Callable[[], bool],
        report_error: Callable[[Exception], None],
    ) -> None:
        """`prepare_directory` returns the directory, and creates it again if it was deleted.

        `has_external_reader` returns whether the files may be scraped without `add_collection_time`.
        """
        self.removal_times: dict[bytes, float] = {}
        self.can_remove = sys.platform != "win32"  # Windows cannot replace a mapped file.
        self._prepare_directory, self._has_external_reader = prepare_directory, has_external_reader
        self._report_error = report_error
        self._files = {metric_kind: SampleFile() for metric_kind in FILE_NAMES}
        self._destinations = {metric.name: (self._files[metric.kind], metric.family) for metric in METRICS}
        self._control = memoryview(bytes(_CONTROL_SIZE))
        self._next_check_time, self._loaded_version = 0.0, -1.0
        self._open_control_file()

    def _open_control_file(self) -> None:
        self.directory = self._prepare_directory()
        self._lock, self._is_mapped = FileLock(self.directory / CONTROL_FILE_NAME), False
        self._control_status = os.fstat(self._lock.descriptor)
        self.unlock = self._lock.release

    def _map_control_file(self) -> None:
        descriptor = self._lock.descriptor
        if os.fstat(descriptor).st_size < _CONTROL_SIZE:
            with open(descriptor, "wb", closefd=False) as file:
                file.seek(0)
                file.write(self._control)  # Zeros, or the content of the deleted file.
                file.seek(0)
                file.write(bytes(16))  # Clears `_VERSION_INDEX` and `_IS_REPLACED_INDEX`.
                file.seek(0)  # Windows locks the byte at the file position.
        self._control = memoryview(mmap.mmap(descriptor, _CONTROL_SIZE))
        self._header = self._control[:_CONTROL_HEADER_SIZE].cast("d")
        self._is_mapped, self._loaded_version = True, -1
        self._clear_per_worker_files()

    def _clear_per_worker_files(self) -> None:
        """Empty the files of earlier releases, whose counts would be added again after each removal.

        The files are not deleted, because `MultiProcessCollector` fails if a file disappears during a scrape.
        """
        for path in self.directory.glob(_PER_WORKER_FILE_PATTERN):
            replace_file(path, encode_file(b""))

    def try_lock(self) -> bool:
        """See `MetricStore.try_lock`."""
        while self._lock.try_acquire():
            if not self._is_mapped:
                self._map_control_file()
            if time.monotonic() >= self._next_check_time:
                self._check_files()
            if not self._header[_IS_REPLACED_INDEX]:
                return True
            previous_lock = self._lock
            self._open_control_file()
            previous_lock.close()
        return False

    def request_file_check(self) -> None:
        """Make the next `try_lock` check for deleted files."""
        self._next_check_time = 0

    def _check_files(self) -> None:
        self._next_check_time = time.monotonic() + _FILE_CHECK_SECONDS
        if not is_same_file(self.directory / CONTROL_FILE_NAME, self._control_status):
            self._header[_IS_REPLACED_INDEX] = 1
        elif not all((self.directory / name).exists() for name in FILE_NAMES.values()):
            self._header[_VERSION_INDEX] += 1

    def reset_after_fork(self) -> None:
        """Discard the indexes, which another thread of the parent may have been updating."""
        self._loaded_version = -1
        for file in self._files.values():
            file.clear_index()

    def load_changes(self) -> set[SeriesKey] | None:
        """See `MetricStore.load_changes`."""
        if self._loaded_version == self._header[_VERSION_INDEX]:
            return None
        for metric_kind, file in self._files.items():
            file.load_entries(self.directory / FILE_NAMES[metric_kind])
        if (removals_path := self.directory / _REMOVALS_FILE_NAME).exists():
            self.removal_times = msgspec.msgpack.decode(removals_path.read_bytes())
        self._loaded_version = self._header[_VERSION_INDEX]
        gauge_file = self._files["gauge"]
        if not gauge_file.locations:
            start_index, [offset] = self._create_series(gauge_file, START_TIME, ())
            gauge_file.values[start_index + offset] = time.time()
        sample_keys = [*self._files["counter"].locations, *self._files["histogram"].locations]
        return {(METRICS_BY_FAMILY[family].labels, labels) for family, labels in sample_keys}

    def _create_series(self, file: SampleFile, metric: Metric, labels: tuple[str, ...]) -> SeriesLocation:
        if self._loaded_version != self._header[_VERSION_INDEX]:  # An earlier change failed.
            self.load_changes()
        # If the change fails, the versions differ, and so the files are loaded again.
        self._header[_VERSION_INDEX] += 1
        if (metric.family, labels) not in file.locations:
            file.append_series(metric, labels)
        self._loaded_version = self._header[_VERSION_INDEX]
        return file.locations[metric.family, labels]

    def add(self, metric: Metric, key: SeriesKey, value: float, now: float, span: SpanContext) -> None:
        """See `MetricStore.add`."""
        file, family = self._destinations[metric.name]
        start_index, offsets = file.locations.get((family, key[1])) or self._create_series(
            file, metric, key[1]
        )
        values, sum_index = file.values, start_index + offsets[-1]
        values[sum_index] += value
        values[sum_index + 1] = now
        if metric.buckets:
            values[start_index + offsets[bisect_left(metric.buckets, value)]] += 1
        elif metric is TRUNCATIONS and value and span.trace_flags.sampled:
            exemplars.write_exemplar(self._control[_CONTROL_HEADER_SIZE:], key, span, now)

    def get_last_used(self, key: SeriesKey) -> float:
        """See `MetricStore.get_last_used`."""
        last_used = 0.0
        for metric in METRICS_BY_LABEL_NAMES[key[0]]:
            file, family = self._destinations[metric.name]
            if location := file.locations.get((family, key[1])):
                last_used = max(last_used, file.values[location[0] + location[1][-1] + 1])
        return last_used

    def can_move(self, key: SeriesKey) -> bool:
        """Return False if a scrape that the store does not observe may have read `key`."""
        return not self._has_external_reader()

    def remove(self, removals: Removals) -> None:
        """See `MetricStore.remove`. Clears `can_remove` if a file cannot be replaced."""
        try:
            removals_by_file: defaultdict[SampleFile, dict[SampleKey, SampleKey | None]] = defaultdict(dict)
            for key, target_key in removals.items():
                for metric in METRICS_BY_LABEL_NAMES[key[0]]:
                    file, family = self._destinations[metric.name]
                    if (family, key[1]) in file.locations:
                        removals_by_file[file][family, key[1]] = target_key and (family, target_key[1])
                        if target_key:
                            self._create_series(file, metric, target_key[1])
            self._header[_VERSION_INDEX] += 1
            replace_file(self.directory / _REMOVALS_FILE_NAME, msgspec.msgpack.encode(self.removal_times))
            for file, file_removals in removals_by_file.items():
                file.remove_series(file_removals)
            self._loaded_version = self._header[_VERSION_INDEX]
        except OSError as error:
            reraise_interrupt(error)
            self.can_remove = False
            self._report_error(error)

    @property
    def collection_times(self) -> Sequence[float]:
        """See `MetricStore.collection_times`."""
        return self._header[_PREVIOUS_COLLECTION_INDEX], self._header[_LATEST_COLLECTION_INDEX]

    def add_collection_time(self, now: float) -> None:
        """See `MetricStore.add_collection_time`."""
        self._header[_PREVIOUS_COLLECTION_INDEX] = self._header[_LATEST_COLLECTION_INDEX]
        self._header[_LATEST_COLLECTION_INDEX] = now

    def take_snapshot(self) -> Snapshot:
        """Return a copy of all values and exemplars."""
        files = [
            (file.locations.copy(), memoryview(file.values.tobytes()).cast("d"))
            for file in self._files.values()
        ]
        return Snapshot(files, memoryview(self._control[_CONTROL_HEADER_SIZE:].tobytes()))

    def close(self) -> None:
        """Close the files."""
        for file in self._files.values():
            file.close()
        self._lock.close()
        self.unlock = self._lock.release
