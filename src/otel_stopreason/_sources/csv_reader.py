"""Converts the records of a CSV export to rows."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import IO

import msgspec

from otel_stopreason._sources.csv_records import Header, find_header, read_csv_records
from otel_stopreason._sources.field_aliases import compile_extractor, map_columns
from otel_stopreason._sources.field_parsing import AmbiguousNumberError, parse_count
from otel_stopreason._sources.format_matching import get_matcher
from otel_stopreason._sources.formats import FORMATS, LOG_EVENT
from otel_stopreason._sources.json_records import DECODE_ERRORS
from otel_stopreason._sources.read_status import InvalidRecordError, ReadStatus
from otel_stopreason._sources.records import RecordReader
from otel_stopreason._sources.row import Row

_REASON_FIELDS = frozenset({"reasons", "possible_reason", "outcome"})
_DECLARED_FORMAT_SCORE = 1000
_FOOTER_LABELS = frozenset(
    {"```", *map("".join, product(("", "sub", "sub-"), ("total", "totals"), ("", ":")))}
)
"""In the stop reason column: a spreadsheet's total row, or the end of a Markdown code block."""


def _has_declared_format(names: list[str]) -> bool:
    """Return whether `names` match a declared format, whose cells hold nested objects as JSON text."""
    formats = [reader.format for reader in get_matcher(FORMATS).find_candidates(tuple(names))]
    if any("span_id" in format_declaration.paths for format_declaration in formats):
        return True
    has_nested_response = any(
        len(format_declaration.paths) > 2 or format_declaration is LOG_EVENT for format_declaration in formats
    )
    return has_nested_response and _REASON_FIELDS.isdisjoint(field for field, _ in map_columns(names))


def _unquote_cell(cell: str) -> str:
    """Return the content of a cell that is a JSON string, which is how Langfuse exports text."""
    if cell.startswith('"'):
        with suppress(*DECODE_ERRORS):
            return msgspec.json.decode(cell, type=str)
    return cell


def _score_names(names: list[str]) -> int:
    if _has_declared_format(names):
        return _DECLARED_FORMAT_SCORE
    fields = {field for field, _ in map_columns(names)}
    return len(fields) if fields & _REASON_FIELDS else 0


def find_export_header(head: str) -> Header | None:
    """Return the line of `head` that has a stop reason column and the most other known columns."""
    return find_header(head, _score_names)


def describe_csv(head: str) -> str | None:
    """Describe a CSV file that has known columns but no stop reason. Return None for other files."""
    header = find_header(head, lambda names: len(map_columns(names)) if len(names) > 1 else 0)
    if header is None:
        return None
    fields = ", ".join(sorted({field for field, _ in map_columns(header.names)} - {"usage"})) or "usage"
    return f"looks like CSV with columns for {fields}, but has no stop_reason or finish_reason column"


def read_csv(header: Header, text: IO[str], status: ReadStatus, reader: RecordReader) -> Iterator[Row]:
    """Yield the rows of the CSV file `text`. Raises InputError for an ambiguous column or number."""
    if _has_declared_format(header.names):
        for line_number, cells in read_csv_records(header, text, status):
            record = dict(zip(header.names, map(_unquote_cell, cells), strict=True))
            yield from reader.read_record(record, line_number)
        return
    columns = map_columns(header.names)
    if duplicate_name := next((name for _, name in columns if header.names.count(name) > 1), None):
        raise status.build_error(
            header.line_number, f"two columns are named {duplicate_name!r}; CSV column names must be unique"
        )
    extract_fields = compile_extractor([(field, header.names.index(name)) for field, name in columns])
    normalized_names = [name.strip().lower() for name in header.names]
    count_index = normalized_names.index("count") if "count" in normalized_names else None
    decimal_mark = "," if header.delimiter == ";" else "."
    build_row = reader.builder.build_flat_row
    reader.format_name = "a CSV export"
    for line_number, cells in read_csv_records(header, text, status):
        try:
            fields = extract_fields(cells)
            is_footer = fields.get("reasons", "").lower() in _FOOTER_LABELS
            row = None if is_footer else build_row(fields, decimal_mark)
            if row and count_index is not None and (count := cells[count_index].strip()):
                # The count column of a GROUP BY export is the row weight.
                row.weight = parse_count(count, "count", decimal_mark) or 0
        except AmbiguousNumberError as error:
            raise status.build_error(line_number, error) from None
        except InvalidRecordError as error:
            status.skip_record(line_number, error)
            continue
        if row and row.weight:
            reader.has_generation = True
            yield row
        else:
            reader.has_model_call = True
            status.ignore_record("with no stop reason")
