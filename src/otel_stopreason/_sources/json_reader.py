"""Converts a JSON source to rows. Journal and OTLP lines are decoded into typed structures."""

from collections.abc import Iterator
from typing import IO, Any

import msgspec

from otel_stopreason._sources.json_records import DECODE_ERRORS, read_json_records
from otel_stopreason._sources.otlp_schema import decode_otlp_line
from otel_stopreason._sources.read_status import ReadStatus
from otel_stopreason._sources.records import RecordReader
from otel_stopreason._sources.row import Row
from otel_stopreason._sources.timestamps import parse_timestamp

_decode_row = msgspec.json.Decoder(Row).decode
_decode_value = msgspec.json.Decoder().decode


def _decode_line(line: bytes) -> Any:
    try:
        if line[:4] == b'{"v"':
            return _decode_row(line)
        if line[:16] == b'{"resourceSpans"':
            return decode_otlp_line(line)
    except DECODE_ERRORS:
        pass
    return _decode_value(line)


def read_json(head: str, text: IO[str], status: ReadStatus, reader: RecordReader) -> Iterator[Row]:
    """Yield the rows of the JSON file `text`, whose first block is `head`."""
    for line_number, value in read_json_records(head, text, status, _decode_line):
        if type(value) is Row:
            if type(value.time) is float:
                value.time = parse_timestamp(value.time)
            reader.has_generation = True
            yield value
        else:
            yield from reader.read_record(value, line_number)
