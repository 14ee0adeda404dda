"""Opens each source, detects its type from its content, and yields its rows."""

import gc
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import IO, Any

from otel_stopreason._errors import InputError
from otel_stopreason._protocol.stop_reasons import ReasonOverrides, load_reason_overrides, sanitize_reason
from otel_stopreason._sources.csv_reader import describe_csv, find_export_header, read_csv
from otel_stopreason._sources.envelopes import get_items
from otel_stopreason._sources.field_parsing import redact_name
from otel_stopreason._sources.format_matching import get_matcher
from otel_stopreason._sources.formats import BATCH_REQUEST
from otel_stopreason._sources.json_reader import read_json
from otel_stopreason._sources.json_records import read_json_records
from otel_stopreason._sources.read_status import ReadStatus
from otel_stopreason._sources.records import RecordReader
from otel_stopreason._sources.row import Row
from otel_stopreason._sources.text_input import ZIP_SIGNATURE, open_text
from otel_stopreason._sources.timestamps import Period

_BATCH_REQUEST_KEY_PATTERN = re.compile(r'"(?:body|params|request)"\s*:')
_JSON_LINE_PATTERN = re.compile(r"(?:^|[\r\n])[ \t]*[{\[]")
_MAX_SANITIZED_NAME_SETS = 4096
_ROW_BATCH_SIZE = 256
_GC_THRESHOLD = 200_000


def read_sources(
    sources: Sequence[str],
    status: ReadStatus,
    period: Period | None = None,
    match: str = "",
    *,
    token: str | None = None,
    tenant: str | None = None,
) -> Iterator[Row]:
    """Yield the rows of each file, Prometheus URL or `-` (standard input) in `sources`.

    `period`, the label matchers `match`, the bearer `token` and `tenant` apply only to Prometheus.
    Skipped records are counted in `status`. Raises InputError if a source cannot be read at all.
    """
    overrides = load_reason_overrides()
    reader = RecordReader(status, overrides)
    sources = list(dict.fromkeys(sources))
    # Batch requests are read first, because they have the caps that the results lack.
    request_files = list(filter(_has_batch_requests, sources)) if len(sources) > 1 else []
    for source in dict.fromkeys([*request_files, *sources]):
        if is_url(source):
            from otel_stopreason._sources.prometheus_api import PrometheusClient
            from otel_stopreason._sources.prometheus_reader import read_prometheus

            client = PrometheusClient(source, status, token, tenant)
            yield from _sanitize_rows(read_prometheus(client, status, period or Period(), match), overrides)
            continue
        with (
            nullcontext(sys.stdin.buffer) if source == "-" else _open_file(source) as file,
            _raise_gc_threshold(),
        ):
            status.start_source("standard input" if source == "-" else source)
            should_describe = source not in request_files or request_files == sources
            yield from _sanitize_rows(_read_rows(file, status, reader, should_describe), overrides)
    yield from _sanitize_rows(reader.flush_rows(), overrides)


def read_file(file: IO[bytes], status: ReadStatus) -> Iterator[Row]:
    """Yield the rows of `file`, from its current position. Call `status.start_source` first."""
    overrides = load_reason_overrides()
    reader = RecordReader(status, overrides)
    yield from _sanitize_rows(_read_rows(file, status, reader, should_describe=False), overrides)
    yield from _sanitize_rows(reader.flush_rows(), overrides)


def is_url(source: str) -> bool:
    """Return whether `source` is an HTTP or HTTPS URL."""
    return source.strip().lower().startswith(("http://", "https://"))


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """Collect garbage less often. Decoded JSON has no reference cycles, so traversing it frees nothing."""
    gc_thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*gc_thresholds)


def _open_file(path: str) -> IO[bytes]:
    try:
        return open(path, "rb")
    except OSError as error:
        if re.search(r":.*[@?]", path):  # Probably a mistyped URL, which may hold a password.
            raise InputError(
                "each source must be an existing file or a URL that starts with http:// or https://"
            ) from None
        raise InputError(f"cannot read {path!r}: {error.strerror}") from None


def _is_zip_archive(file: IO[bytes]) -> bool:
    if not file.seekable() or file.tell():
        return False
    signature = file.read(len(ZIP_SIGNATURE))
    file.seek(0)
    return signature == ZIP_SIGNATURE


def _read_rows(
    file: IO[bytes], status: ReadStatus, reader: RecordReader, should_describe: bool
) -> Iterator[Row]:
    """Yield the rows of one file. If `should_describe`, record why a non-empty file has no rows."""
    reader.start_source()
    file_prefix = ""
    try:
        archive = None
        if _is_zip_archive(file):
            from otel_stopreason._sources.inspect_archive import open_inspect_archive, read_inspect_archive

            archive = open_inspect_archive(file)
        if archive:
            for log in read_inspect_archive(archive, status):
                yield from reader.read_record(log, None)
        else:
            file_prefix, text = open_text(file, status)
            if header := find_export_header(file_prefix):
                yield from read_csv(header, text, status, reader)
            elif _JSON_LINE_PATTERN.search(file_prefix) or not describe_csv(file_prefix):
                yield from read_json(file_prefix, text, status, reader)
    except MemoryError:
        raise status.build_error(
            None, "a record does not fit in memory. Split the file into JSON Lines"
        ) from None
    if should_describe and not reader.has_generation and (archive or file_prefix.strip(" \r\n\t[]")):
        status.describe_source(
            reader.describe_source() or describe_csv(file_prefix) or _describe_text(file_prefix)
        )


def _describe_text(head: str) -> str:
    if head.lstrip().startswith(("{", "[")):
        return "looks like JSON, but has no valid JSON object"
    return "has no JSON object, and no CSV header with a stop_reason or finish_reason column"


def _has_batch_requests(source: str) -> bool:
    """Return whether `source` is a regular file whose first record is a batch request."""
    if not os.path.isfile(source):
        return False
    with _open_file(source) as file:
        if _is_zip_archive(file):
            return False
        status = ReadStatus()
        status.start_source(source)
        file_prefix, text = open_text(file, status)
        if not _BATCH_REQUEST_KEY_PATTERN.search(file_prefix):
            return False
        first_value: Any = next((value for _, value in read_json_records(file_prefix, text, status)), None)
    matcher = get_matcher((BATCH_REQUEST,))
    return any(type(item) is dict and matcher.find_format(item) for item in get_items(first_value)[:1])


def _prefetch_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Read `rows` in batches. Alternating with the analysis for each row would evict the CPU caches."""
    iterator = iter(rows)
    return chain.from_iterable(iter(lambda: list(islice(iterator, _ROW_BATCH_SIZE)), []))


def _sanitize_rows(rows: Iterable[Row], overrides: ReasonOverrides) -> Iterator[Row]:
    """Remove URL credentials and parameters from the names in each row, and free text from its reasons."""
    safe_name_sets: set[tuple[object, object]] = set()
    for row in _prefetch_rows(rows):
        names = (row.endpoint, row.provider, row.request_model, row.response_model, row.prompt_version)
        if (names, row.reasons) not in safe_name_sets:
            redacted_names = tuple(map(redact_name, names))
            reasons = row.reasons and tuple(
                reason and sanitize_reason(reason, overrides) for reason in row.reasons
            )
            if (redacted_names, reasons) != (names, row.reasons):
                row.endpoint, row.provider, row.request_model, row.response_model, row.prompt_version = (
                    redacted_names
                )
                row.reasons = reasons
            elif len(safe_name_sets) < _MAX_SANITIZED_NAME_SETS:
                safe_name_sets.add((names, reasons))
        yield row
