"""Finds the records in JSON Lines, arrays and indented JSON, and resumes after invalid ones."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import IO, Any

import msgspec

from otel_stopreason._sources.read_status import ReadStatus
from otel_stopreason._sources.text_input import BLOCK_SIZE

MAX_RECORD_LENGTH = 128 << 20
"""The maximum number of characters in one line or value. A top-level array may have any size."""
MAX_DECODED_SIZE = 640 << 20
"""The maximum estimated memory in bytes for decoding one record."""
DECODE_ERRORS = (ValueError, msgspec.DecodeError, RecursionError)
"""The exceptions for invalid JSON. Before msgspec 0.19, `DecodeError` is not a `ValueError`."""

_INVALID_JSON_MESSAGE = "not valid JSON"
_MIN_CHECKED_LENGTH = 1 << 20
_BATCH_LENGTH = 1 << 16
_DECODED_BYTES = {"{": 200, "[": 80, ",": 64}
_JOURNAL_START_PATTERN = re.compile(r'(?=\{"v": ?\d)')
_TIMESTAMP_PREFIX_PATTERN = re.compile(r"^\d{4}-\d\d-\d\dT[\d:.]+Z\s")
"""The timestamp that CloudWatch's S3 export and `docker logs -t` write before each record."""
_PADDING_CHARACTERS = " \t\r\n\0\x1a\x1e\ufeff,"
_VALUE_SEPARATOR_PATTERN = re.compile(rf"[{_PADDING_CHARACTERS}\[\]]*")
_FIRST_KEY_PATTERN = re.compile(r'\{\s*"[^"]{0,100}"')
_RECORD_START_PATTERN = re.compile(
    r'^(?:(?P<complete_line>\{.*\}\s*$)|\[\s*[{\]]|\[[ \t]*\n\s*"|\{[ \t]*\n\s*"|\{.*[\[{][ \t]*\n)',
    re.MULTILINE,
)
"""Matches a line that is one entire object, or that starts an array or an object of several lines."""

_decode_json = msgspec.json.Decoder().decode
_decode_json_at = json.JSONDecoder(parse_constant=lambda _: None, strict=False).raw_decode


def read_json_records(
    head: str, text: IO[str], status: ReadStatus, decode_line: Callable[[bytes], Any] = _decode_json
) -> Iterator[tuple[int, Any]]:
    """Yield the line number and decoded value of each record. `head` is the first block of `text`.

    A top-level array usually yields its items, but may be yielded as one list. `decode_line` replaces
    the default decoder for JSON Lines. Invalid JSON is counted in `status`. Raises InputError for a
    record that exceeds a size limit.
    """
    head = head.lstrip(_PADDING_CHARACTERS).replace("\r", "\n")
    # The first match decides, so the search ends there instead of scanning all of `head`.
    first_match = _RECORD_START_PATTERN.search(head)
    if first_match and not first_match["complete_line"]:
        return _ValueScanner(text, status).read_values()
    return chain.from_iterable(_read_lines(text, status, decode_line))


def is_safe_to_decode(text: str) -> bool:
    """Return whether decoding the JSON in `text` would take at most `MAX_DECODED_SIZE` bytes."""
    if len(text) < _MIN_CHECKED_LENGTH:
        return True
    # The text exists twice, as input and as decoded strings, at up to 4 bytes per character.
    estimated_bytes = 2 * sys.getsizeof(text) + sum(
        text.count(token) * bytes_per_token for token, bytes_per_token in _DECODED_BYTES.items()
    )
    return estimated_bytes <= MAX_DECODED_SIZE


def _check_record_size(record_text: str, line_number: int, status: ReadStatus) -> None:
    """Raise InputError if `record_text` is too long, or has too many values to decode in memory."""
    if len(record_text) >= MAX_RECORD_LENGTH:
        violation_text = f"exceeds the size limit of {MAX_RECORD_LENGTH >> 20} MiB"
    elif not is_safe_to_decode(record_text):
        violation_text = f"would take over {MAX_DECODED_SIZE >> 20} MiB of memory"
    else:
        return
    raise status.build_error(line_number, f"one JSON record {violation_text}. Split it into JSON Lines")


def _read_lines(
    text: IO[str], status: ReadStatus, decode_line: Callable[[bytes], Any]
) -> Iterator[Iterable[tuple[int, Any]]]:
    """Yield the records in batches. An invalid line ends a batch, so that problems are in line order."""
    line_number = 1
    while block := text.read(_BATCH_LENGTH):
        # Splitting bytes takes less than half as long as `str.split` or a `readline` call per line.
        lines = io.BytesIO(block.encode()).readlines()
        if not block.endswith("\n"):
            lines[-1] += _read_line_end(text, line_number + len(lines) - 1, status)
        values: list[Any] = []
        for line in lines:
            try:
                values.append(decode_line(line))
            except DECODE_ERRORS:
                yield enumerate(values, line_number)
                line_number += len(values)
                yield zip(repeat(line_number), _recover_values(line.decode(), line_number, status))
                values, line_number = [], line_number + 1
        yield enumerate(values, line_number)
        line_number += len(values)


def _read_line_end(text: IO[str], line_number: int, status: ReadStatus) -> bytes:
    """Return the rest of the current line in UTF-8. Raises InputError if it exceeds a size limit."""
    line_end = text.readline(MAX_RECORD_LENGTH)
    _check_record_size(line_end, line_number, status)
    return line_end.encode()


def _recover_values(line: str, line_number: int, status: ReadStatus) -> list[Any]:
    """Return the objects and arrays that can be decoded from a line that is not one valid JSON value."""
    values, has_error = [], False
    # A killed writer leaves a partial line, and the next journal record is appended to it.
    for segment in _JOURNAL_START_PATTERN.split(_TIMESTAMP_PREFIX_PATTERN.sub("", line)):
        segment, position = segment.strip(_PADDING_CHARACTERS), 0
        try:
            while position < len(segment):
                value, position = _decode_json_at(segment, position)
                if not isinstance(value, dict | list):
                    raise ValueError
                values.append(value)
                position = _skip_padding(segment, position)
        except DECODE_ERRORS:
            has_error = True
    if has_error:
        error_detail = "" if line.endswith("\n") else ": the last line is incomplete"
        status.skip_record(line_number, _INVALID_JSON_MESSAGE + error_detail)
    return values


def _skip_padding(text: str, position: int) -> int:
    match = _VALUE_SEPARATOR_PATTERN.match(text, position)
    return match.end() if match else position


class _ValueScanner:
    """Decodes the items of top-level arrays one at a time, so that memory use does not grow with the file."""

    def __init__(self, text: IO[str], status: ReadStatus) -> None:
        self._text, self._status = text, status
        self._buffer, self._position, self._line_number = "", 0, 1
        self._record_prefix = "{"
        """The text that starts a record in this file. Scanning resumes at it after an error."""

    def read_values(self) -> Iterator[tuple[int, Any]]:
        while True:
            start_offset = _skip_padding(self._buffer, self._position)
            if start_offset == len(self._buffer):
                if not self._extend_buffer():
                    return
                continue
            try:
                value, end_offset = _decode_json_at(self._buffer, start_offset)
            except DECODE_ERRORS as error:
                if not (_is_incomplete(error, self._buffer) and self._extend_buffer()):
                    self._start_record(start_offset)
                    self._status.skip_record(self._line_number, self._describe_error(error))
                    self._skip_to_next_record()
                continue
            self._start_record(start_offset)
            yield self._line_number, value
            self._advance_position(end_offset)

    def _describe_error(self, error: Exception) -> str:
        if not isinstance(error, json.JSONDecodeError):
            return _INVALID_JSON_MESSAGE
        line_number = self._line_number + self._buffer.count("\n", self._position, error.pos)
        return f"{_INVALID_JSON_MESSAGE} (line {line_number}: {error.msg.removesuffix(' starting at')})"

    def _advance_position(self, position: int) -> None:
        self._line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _extend_buffer(self) -> bool:
        """Double the unread part of the buffer. Return False, with no change, at the end of the file."""
        unread_length = len(self._buffer) - self._position
        read_size = max(BLOCK_SIZE, min(unread_length, MAX_RECORD_LENGTH - unread_length))
        if not (block := self._text.read(read_size)):
            return False
        self._buffer, self._position = self._buffer[self._position :] + block, 0
        if len(self._buffer) >= _MIN_CHECKED_LENGTH:
            _check_record_size(self._buffer, self._line_number, self._status)
        return True

    def _start_record(self, start: int) -> None:
        """Advance to `start`, and take the prefix from the first record: its indentation or first key."""
        if self._record_prefix == "{" and self._buffer[start] == "{":
            if (newline_index := self._buffer.rfind("\n", self._position, start)) >= 0:
                self._record_prefix = self._buffer[newline_index : start + 1]
            elif first_key := _FIRST_KEY_PATTERN.match(self._buffer, start):
                self._record_prefix = first_key[0]
        self._advance_position(start)

    def _skip_to_next_record(self) -> None:
        self._advance_position(self._position + 1)
        while (index := self._buffer.find(self._record_prefix, self._position)) < 0:
            self._advance_position(max(self._position, len(self._buffer) - len(self._record_prefix)))
            if not self._extend_buffer():
                index = len(self._buffer)
                break
        self._advance_position(index)


def _is_incomplete(error: Exception, buffer: str) -> bool:
    """Return whether `error` may be caused only by the end of `buffer`."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    # The json module has no error codes, and reports an unterminated string at its opening quote.
    return len(buffer) - error.pos < 16 or error.msg.startswith("Unterminated string")
