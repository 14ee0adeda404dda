"""Extracts the texts to count from plain files, JSON, JSON Lines and CSV."""

import io
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import PurePath
from typing import IO, Any

from otel_stopreason._cli.tokens.sampling import Segment, split_segments
from otel_stopreason._errors import InputError
from otel_stopreason._guards import Refused, Truncated, UnexpectedStop, text_or_raise
from otel_stopreason._sources import (
    ReadStatus,
    find_header,
    find_responses,
    get_items,
    open_text,
    read_csv_records,
    read_json_records,
)

MAX_DOCUMENT_LENGTH = 32 << 20
"""The maximum number of characters in a file that is neither CSV nor JSON Lines."""
DEFAULT_FIELDS = ("text", "answer", "output", "completion", "response", "content")
_SOURCE_SUFFIX_PATTERN = re.compile(
    r"\.(c|cc|cpp|css?|go|h|html|java|[jt]sx?|kt|php|py|r[bs]|sh|sql|swift|xml|ya?ml)"
)


class TextReader:
    """Reads the files of `tokens`. `field` is the value of `--field`; `status` lists skipped records."""

    def __init__(self, field: str | None) -> None:
        self._field = field.strip().lower() if field else None
        self.status = ReadStatus()

    def read_segments(self, paths: Sequence[str]) -> Iterator[Segment]:
        """Yield the segments of every text in `paths`, where `-` is standard input."""
        for path in dict.fromkeys(paths):
            self.status.start_source("standard input" if path == "-" else path)
            source_name = self.status.current_source
            suffix = PurePath(path.lower().removesuffix(".gz")).suffix
            is_source_code = bool(_SOURCE_SUFFIX_PATTERN.fullmatch(suffix))
            has_text, initial_skipped_count = False, self.status.skipped_count
            try:
                with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
                    for text in self._read_texts(file, suffix):
                        for segment in split_segments(text.replace("\r\n", "\n"), is_source_code):
                            has_text = True
                            yield segment
            except UnicodeError:
                raise InputError(f"{source_name} is not Unicode text: save it as UTF-8") from None
            except OSError as error:
                raise InputError(f"cannot read {source_name}: {error.strerror}") from None
            if not has_text and self.status.skipped_count > initial_skipped_count:
                raise InputError(
                    f"found no text in {source_name} (last error: {self.status.problems[-1].message})"
                )

    def _read_texts(self, file: IO[bytes], suffix: str) -> Iterable[str]:
        file_prefix, stream = open_text(file, self.status)
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(errors="strict")  # Replacement characters would change the token counts.
        if suffix in (".csv", ".tsv"):
            return self._read_column(file_prefix, stream)
        if suffix in (".jsonl", ".ndjson"):
            return self._read_records(file_prefix, stream)
        document = stream.read(MAX_DOCUMENT_LENGTH + 1)
        if len(document) > MAX_DOCUMENT_LENGTH:
            raise self.status.build_error(
                None,
                f"document length exceeds the limit of {MAX_DOCUMENT_LENGTH:,} characters; "
                "split the file or convert it to JSON Lines",
            )
        if "\0" in document:
            raise self.status.build_error(None, "expected a text file, got a binary file with NUL characters")
        document = document.strip("\ufeff\x1a")
        if self._is_record_collection(document, suffix):
            return self._read_records(document, io.StringIO(document))
        return [document]

    def _read_column(self, file_prefix: str, stream: IO[str]) -> Iterator[str]:
        candidate_fields = [self._field] if self._field else DEFAULT_FIELDS
        header = find_header(
            file_prefix, lambda names: any(name.strip().lower() in candidate_fields for name in names)
        )
        if header is None:
            raise self.status.build_error(
                None, f"no column is named {' or '.join(candidate_fields)}; use --field"
            )
        names = [name.strip().lower() for name in header.names]
        name = next(candidate for candidate in candidate_fields if candidate in names)
        if names.count(name) > 1:
            raise self.status.build_error(
                header.line_number,
                f"column {name!r} must occur once in the header, not {names.count(name)} times",
            )
        column_index = names.index(name)
        if len(names) == 1:  # The delimiter is unknown, and commas in the text may be unquoted.
            header = header._replace(delimiter="\x1f")
        for _, cells in read_csv_records(header, stream, self.status):
            yield cells[column_index].strip("\x1a")

    def _read_records(self, file_prefix: str, stream: IO[str]) -> Iterator[str]:
        for line_number, value in read_json_records(file_prefix, stream, self.status):
            for text in self._extract_texts(value):
                if text is None:
                    self.status.skip_record(
                        line_number,
                        f"record has no text field {self._field or ' or '.join(DEFAULT_FIELDS)}; use --field",
                    )
                else:
                    yield text

    def _is_record_collection(self, document: str, suffix: str) -> bool:
        """Return whether `document` holds records. Other JSON is counted as one structured response."""
        status = ReadStatus()
        status.start_source(self.status.current_source)
        records = list(read_json_records(document, io.StringIO(document), status))
        first_character = document.lstrip()[:1]
        starts_as_json = first_character in ("{", "[")
        # A call log is never counted as one text, because its prompts would be sent to the providers.
        call_record_count = sum(find_responses(value) is not None for _, value in records)
        if call_record_count > (0 if starts_as_json else (len(records) + status.skipped_count) / 2):
            return True
        if status.problems and not (records and records[0][0] < (status.problems[0].line or 0)):
            if suffix == ".json":
                raise self.status.build_error(
                    status.problems[0].line, "not valid JSON; use the .txt extension to read plain text"
                )
            return False
        if not starts_as_json or self._field:
            return starts_as_json
        is_single_object = first_character == "{" and len(records) == 1 and not status.problems
        return not is_single_object and any(any(self._extract_texts(value)) for _, value in records)

    def _extract_texts(self, value: Any) -> list[str | None]:
        """Return one item per record in `value`: its text, or None if it has none."""
        records = get_items(value)
        if not isinstance(value, list) and records != [value] and find_responses(value) is None:
            records = [value]
        return [self._extract_text(record) for record in records]

    def _extract_text(self, record: Any) -> str | None:
        if self._field:
            for key in self._field.split("."):
                record = _index_members(record).get(key)
        elif isinstance(record, dict):
            members = _index_members(record)
            text = next(
                (members[name] for name in DEFAULT_FIELDS if isinstance(members.get(name), str)), None
            )
            # A field that starts with `{` may be a response body that was logged as a string.
            may_be_response = text is None or text.startswith("{")
            response_text = _extract_response_text(record) if may_be_response else None
            record = text if response_text is None else response_text
        return record if isinstance(record, str) else None


def _index_members(value: Any) -> dict[str, Any]:
    """Return the members of an object by lowercase key, or the items of an array by index."""
    member_pairs = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return {str(key).strip().lower(): member for key, member in member_pairs}


def _extract_response_text(record: dict[str, Any]) -> str | None:
    try:
        return text_or_raise((find_responses(record) or [record])[0])
    except (Truncated, Refused, UnexpectedStop) as error:
        return error.partial_text
    except (ValueError, TypeError):
        return None
