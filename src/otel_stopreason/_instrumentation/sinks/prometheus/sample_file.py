"""Reads and writes the file format of prometheus-client's multiprocess mode.

A file starts with its used length as an int32 and four bytes of padding. Each entry is an int32 key length,
a JSON key padded to a multiple of eight bytes, a value and a timestamp. prometheus-client's own writer
supports neither several processes per file nor removal.
"""

import json
import mmap
import os
import struct
import sys
import time
from collections.abc import Mapping, Sequence
from io import FileIO
from pathlib import Path

import msgspec
from prometheus_client.utils import floatToGoString

from otel_stopreason._errors import ParseError
from otel_stopreason._instrumentation.sinks.measurements import Labels
from otel_stopreason._instrumentation.sinks.prometheus.file_locks import is_same_file, open_shared_file
from otel_stopreason._metrics import METRICS, START_TIME, Metric

METRICS_BY_FAMILY = {metric.family: metric for metric in (*METRICS, START_TIME)}

_INT32_STRUCT = struct.Struct("i")
_HEADER_SIZE = 8
_DOUBLE_SIZE = 8
SampleKey = tuple[str, Labels]
"""A metric family and label values."""
SeriesLocation = tuple[int, tuple[int, ...]]
"""The index of a series' first entry in `SampleFile.values`, and the offsets of its values from that index.

The values are the histogram buckets, if any, and then the sum. A timestamp follows each value.
"""
_Layout = tuple[SampleKey | None, tuple[int, ...]]


class SampleFile:
    """One memory-mapped file. The caller must hold the lock that protects it from other processes."""

    def __init__(self) -> None:
        self.locations: dict[SampleKey, SeriesLocation] = {}
        self.values = memoryview(b"").cast("d")
        """The used part of the file, as doubles."""
        self._file: FileIO | None = None
        self._parsed_size = _HEADER_SIZE
        self._layouts: dict[bytes, _Layout] = {}
        """A layout cache, by the key of a series' first entry. Speeds up parsing a rewritten file."""

    def load_entries(self, path: Path) -> None:
        """Read the changes made by other processes. If the file was deleted, restore its content."""
        self._path = path
        if self._file is None or not is_same_file(path, os.fstat(self._file.fileno())):
            if not path.exists():
                replace_file(path, self._map_file(self._file)[:] if self._file else encode_file(b""))
            previous_file, self._file = self._file, FileIO(path, "r+")
            self.clear_index()
            if previous_file:
                previous_file.close()
        content = self._map_file(self._file)
        self.values = memoryview(content).cast("d")
        known_layouts = self._layouts
        if not self.locations:
            self._layouts = {}
        while (offset := self._parsed_size) < len(content):
            key_offset = offset + _INT32_STRUCT.size
            key = content[key_offset : key_offset + _INT32_STRUCT.unpack_from(content, offset)[0]]
            sample_key, offsets = self._layouts[key] = known_layouts.get(key) or self._parse_layout(content)
            if sample_key:
                self.locations[sample_key] = offset // _DOUBLE_SIZE, offsets
            self._parsed_size += (offsets[-1] + 2) * _DOUBLE_SIZE

    @staticmethod
    def _map_file(file: FileIO) -> mmap.mmap:
        file.seek(0)
        return mmap.mmap(file.fileno(), int.from_bytes(file.read(_INT32_STRUCT.size), sys.byteorder))

    def close(self) -> None:
        """Close the file and release the mapping."""
        file, self._file, self.values = self._file, None, memoryview(b"").cast("d")
        self.clear_index()
        if file:
            file.close()

    def clear_index(self) -> None:
        """Make the next `load_entries` parse the entire file."""
        self._parsed_size, self.locations = _HEADER_SIZE, {}

    def _parse_layout(self, content: mmap.mmap) -> _Layout:
        """Parse the next series. Its key is None if its metric is not in `METRICS_BY_FAMILY`."""
        key, end_offset = self._parse_entry(content, self._parsed_size)
        family, _, labels, _ = msgspec.json.decode(key)
        metric, end_offsets = METRICS_BY_FAMILY.get(family), [end_offset]
        if metric and metric.buckets:
            for _ in range(len(metric.buckets) + 1):
                end_offsets.append(self._parse_entry(content, end_offsets[-1])[1])
        sample_key = (family, tuple([labels.get(name, "") for name in metric.labels])) if metric else None
        return sample_key, tuple(
            [(entry_end_offset - self._parsed_size) // _DOUBLE_SIZE - 2 for entry_end_offset in end_offsets]
        )

    def _parse_entry(self, content: mmap.mmap, offset: int) -> tuple[bytes, int]:
        """Return the key of the entry at `offset`, and the offset of the next entry."""
        [key_length] = _INT32_STRUCT.unpack_from(content, offset)
        key_offset = offset + _INT32_STRUCT.size
        end_offset = key_offset + key_length + _get_padding(key_length) + 2 * _DOUBLE_SIZE
        if key_length <= 0 or end_offset > len(content):
            raise ParseError(
                f"{self._path} is corrupt at byte {offset}: the entry must have a positive key length "
                f"and end within {len(content)} bytes, got key length {key_length}; delete the file"
            )
        return content[key_offset : key_offset + key_length], end_offset

    def append_series(self, metric: Metric, labels: Labels) -> None:
        """Add a series whose values are zero."""
        entries, used_size = encode_series(metric, labels), self.values.nbytes
        assert self._file
        # On a full disk a write raises OSError, whereas a store to a sparse mapping would raise SIGBUS.
        with open(self._file.fileno(), "wb", closefd=False) as file:
            file.seek(used_size)
            file.write(entries)
        self.values.cast("B")[: _INT32_STRUCT.size] = _INT32_STRUCT.pack(used_size + len(entries))
        self.load_entries(self._path)

    def remove_series(self, removals: Mapping[SampleKey, SampleKey | None]) -> None:
        """Remove each key of `removals`, and add its values to the series that it maps to, if any.

        The file is replaced atomically, so a process that is killed meanwhile loses no count.
        """
        values = memoryview(bytearray(self.values)).cast("d")
        for key, target_key in removals.items():
            if target_key:
                start_index, offsets = self.locations[key]
                target_start, target_offsets = self.locations[target_key]
                for offset, target_offset in zip(offsets, target_offsets, strict=True):
                    values[target_start + target_offset] += values[start_index + offset]
                values[target_start + target_offsets[-1] + 1] = time.time()
        entries = [
            values[start_index : start_index + offsets[-1] + 2]
            for key, (start_index, offsets) in self.locations.items()
            if key not in removals
        ]
        replace_file(self._path, encode_file(b"".join(entries)))
        self.load_entries(self._path)


def get_bucket_bounds(metric: Metric) -> Sequence[str]:
    """Return the `le` label of each bucket of the histogram `metric`."""
    return [floatToGoString(upper_bound) for upper_bound in (*metric.buckets, "inf")]  # type: ignore[no-untyped-call]


def encode_series(metric: Metric, labels: Labels) -> bytes:
    """Return the entries of a new series."""

    def encode_entry(suffix: str, **extra_labels: str) -> bytes:
        all_labels = dict(zip(metric.labels, labels, strict=True)) | extra_labels
        key = json.dumps([metric.family, metric.series + suffix, all_labels, metric.description]).encode()
        return _INT32_STRUCT.pack(len(key)) + key + b" " * _get_padding(len(key)) + bytes(2 * _DOUBLE_SIZE)

    if not metric.buckets:
        return encode_entry("")
    bucket_entries = [encode_entry("_bucket", le=upper_bound) for upper_bound in get_bucket_bounds(metric)]
    return b"".join([*bucket_entries, encode_entry("_sum")])


def replace_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, so that a reader without the lock sees a complete file."""
    temporary_path = path.with_suffix(".tmp")
    with open(open_shared_file(temporary_path, os.O_TRUNC), "wb") as file:
        file.write(content)
    temporary_path.replace(path)


def encode_file(entries: bytes) -> bytes:
    """Return the content of a file that holds `entries`."""
    return _INT32_STRUCT.pack(_HEADER_SIZE + len(entries)).ljust(_HEADER_SIZE, b"\0") + entries


def _get_padding(key_length: int) -> int:
    return _DOUBLE_SIZE - (key_length + _INT32_STRUCT.size) % _DOUBLE_SIZE
