"""Converts decoded records to rows: journal lines, responses, and the objects of the declared formats."""

import re
from functools import lru_cache
from typing import Any

from otel_stopreason._generation import Outcome
from otel_stopreason._journal import FORMAT_VERSION
from otel_stopreason._protocol.classify import IncompleteResponseError, get_repeated_events, is_stream_event
from otel_stopreason._protocol.json_decoding import FieldTypeError
from otel_stopreason._protocol.stop_reasons import ReasonOverrides
from otel_stopreason._sources.deduplication import BlockJoiner, MessageMerger, SpanMerger
from otel_stopreason._sources.envelopes import extract_record_fields, find_page_items, get_items
from otel_stopreason._sources.field_aliases import Fields, extract_fields
from otel_stopreason._sources.field_parsing import parse_boolean
from otel_stopreason._sources.format_matching import FormatReader, find_format
from otel_stopreason._sources.formats import BATCH_REQUEST
from otel_stopreason._sources.json_paths import decode_embedded_json
from otel_stopreason._sources.logged_requests import BatchRequests
from otel_stopreason._sources.read_status import InvalidRecordError, ReadStatus
from otel_stopreason._sources.row import Row
from otel_stopreason._sources.row_builder import RowBuilder
from otel_stopreason._sources.span_attributes import extract_attribute_fields

_FAILED_REQUEST_MESSAGE = "of requests that failed or never ran"
_IN_PROGRESS_MESSAGE = "of generations still in progress"
_STREAM_EVENT_MESSAGE = "of stream chunks that add no stop reason"
_MISSING_STOP_REASON_MESSAGE = "of model calls that have no stop reason"
_SPAN_WITHOUT_REASON_MESSAGE = "of model calls whose span has no finish reason"
_CACHE_HIT_MESSAGE = "of responses that a cache returned"
_DUPLICATE_SPAN_MESSAGE = "that repeat an earlier span"
_OTHER_RECORD_TYPE_MESSAGE = "that are not model calls"
_OUTCOMES_WITHOUT_REASON = (Outcome.FILTERED, Outcome.FAILED)
_OTHER_SPAN_KIND_PATTERN = re.compile(
    r"agent|tool|workflow|embed|retriev|chain|rerank|guardrail|evaluat", re.IGNORECASE
)
_MODEL_CALL_FIELDS = frozenset({"reasons", "request_model", "response_model", "output_tokens"})
_PRINTABLE_KEY_PATTERN = re.compile(r"@?[A-Za-z_.]{1,30}")
_MAX_LISTED_KEYS = 8


@lru_cache(maxsize=256)
def _classify_span_kind(span_kind: str) -> bool | None:
    """Return whether spans of this kind are model calls, or None if that depends on their fields."""
    if span_kind.upper() == "LLM":
        return True
    return False if _OTHER_SPAN_KIND_PATTERN.search(span_kind) else None


def _is_model_call(span_fields: Fields) -> bool:
    is_model_call = _classify_span_kind(str(span_fields.get("span_kind", "")))
    return not _MODEL_CALL_FIELDS.isdisjoint(span_fields) if is_model_call is None else is_model_call


class RecordReader:
    """Reads the records of all sources. Batch requests, spans and messages can be spread over several."""

    def __init__(self, status: ReadStatus, overrides: ReasonOverrides) -> None:
        self.builder = RowBuilder(overrides)
        self._status = status
        self._batch_requests = BatchRequests()
        self._spans = SpanMerger(lambda: status.ignore_record(_DUPLICATE_SPAN_MESSAGE))
        self._blocks = BlockJoiner()
        self._messages = MessageMerger(lambda: status.ignore_record(_MISSING_STOP_REASON_MESSAGE))
        self._repeated_events = get_repeated_events()
        self._expected_repeats = dict.fromkeys(self._repeated_events.values(), 0)
        self._is_in_stream = False
        """Whether the previous record was a stream event without a stop reason."""
        self._rows: list[Row] = []
        self.start_source()

    def start_source(self) -> None:
        """Reset the per-source state that `describe_source` reports."""
        self.has_generation = False
        self.format_name: str | None = None
        self._first_record: dict[str, Any] | None = None
        self.has_model_call = False

    def describe_source(self) -> str | None:
        """Describe the current source's format and missing fields. None if it has no JSON object."""
        if self.format_name == BATCH_REQUEST.name:
            return "looks like batch requests, which have no stop reason: also give the file of results"
        if self.format_name:
            missing_fields_text = (
                "none of its model calls has a stop reason" if self.has_model_call else "has no model call"
            )
            return f"looks like {self.format_name}, but {missing_fields_text}"
        if self._first_record is None:
            return None
        keys = [key for key in self._first_record if _PRINTABLE_KEY_PATTERN.fullmatch(key)][:_MAX_LISTED_KEYS]
        return (
            f"looks like JSON records{' with the keys ' if keys else ''}{', '.join(keys)}, but none is a "
            "finished response or has a stop_reason or finish_reason"
        )

    def read_record(self, value: Any, line_number: int | None) -> list[Row]:
        """Return the rows that are complete after `value`. Spans and transcript lines are buffered."""
        rows = self._rows = []
        self._read_value(value, {}, line_number)
        if rows:
            self.has_generation = True
        return rows

    def flush_rows(self) -> list[Row]:
        """Return the rows of the buffered spans and transcript lines."""
        return self._spans.release_rows() + self._messages.release_rows()

    def _read_value(self, value: Any, shared_fields: Fields, line_number: int | None) -> None:
        for record in get_items(value):
            try:
                if type(record) is not dict:
                    raise InvalidRecordError(f"the record must be a JSON object, got {type(record).__name__}")
                if reader := find_format(record):
                    self.format_name = self.format_name or reader.format.name
                    self._read_declared(reader, record, shared_fields, line_number)
                else:
                    self._read_undeclared(record, line_number)
            except InvalidRecordError as error:
                self._status.skip_record(line_number, error)
            except RecursionError:
                self._status.skip_record(line_number, "nested too deeply")

    def _read_declared(
        self, reader: FormatReader, record: dict[str, Any], shared_fields: Fields, line_number: int | None
    ) -> None:
        declaration = reader.format
        if declaration.items:
            item_fields = shared_fields
            if declaration.shared_paths:
                item_fields = reader.extract_shared_fields(record, shared_fields)
            if self._read_items(reader, record, item_fields, line_number) or not declaration.paths:
                return
        if not declaration.paths:
            self._status.ignore_record(_OTHER_RECORD_TYPE_MESSAGE)
            return
        fields = reader.extract_fields(record)
        if shared_fields:
            fields |= shared_fields
        if declaration is BATCH_REQUEST:
            if type(request := decode_embedded_json(fields.get("request"))) is not dict:
                raise InvalidRecordError(
                    f"the batch request body must be a JSON object, got {type(request).__name__}"
                )
            self._batch_requests.add_request(fields.get("batch_id"), request)
        elif "span_id" in declaration.paths:
            self._read_span(fields)
        else:
            self._read_call(fields)

    def _read_items(
        self, reader: FormatReader, record: dict[str, Any], shared_fields: Fields, line_number: int | None
    ) -> bool:
        """Read the records in `record`. Return whether any has one of the declared item formats."""
        matcher, has_item = reader.item_matcher, False
        if not (items := reader.select_items(record)):
            reader.check_item_type(record)
        for item in items:
            if matcher is None:
                self._read_value(decode_embedded_json(item), shared_fields, line_number)
            elif type(item) is dict and (item_reader := matcher.find_format(item)):
                has_item = True
                try:
                    self._read_declared(item_reader, item, shared_fields, line_number)
                except InvalidRecordError as error:
                    self._status.skip_record(line_number, error)
        return has_item

    def _read_span(self, fields: Fields) -> None:
        if fields.get("usage_unit", "TOKENS") != "TOKENS":
            fields = {name: value for name, value in fields.items() if not name.endswith("_tokens")}
        if "attributes" in fields:
            fields |= extract_attribute_fields(fields["attributes"])
        if has_own_attributes := "own_outcome" in fields:
            if "cap_known" not in fields:  # Earlier versions wrote a span only after reading the request.
                fields.setdefault("streamed", False)
            row = self.builder.build_flat_row(fields)
        elif _is_model_call(fields):
            row = self.builder.build_row(fields, may_be_output=True)
        else:
            return
        self.has_model_call = True
        if row:
            self.has_generation = True
            self._rows += self._spans.add_span(row, has_own_attributes, fields)
        else:
            self._status.ignore_record(_SPAN_WITHOUT_REASON_MESSAGE)

    def _read_call(self, fields: Fields) -> None:
        """Read a logged call or a transcript line."""
        self.has_model_call = True
        if fields.get("error"):
            self._status.ignore_record(_FAILED_REQUEST_MESSAGE)
            return
        if "cache_hit" in fields and parse_boolean(fields["cache_hit"]):
            self._status.ignore_record(_CACHE_HIT_MESSAGE)
            return
        message_id = fields.get("message_id")
        if type(message_id) is str and type(message := fields.get("response")) is dict:
            fields["response"] = message = self._blocks.join_message(message_id, message)
            # Many lines precede the stop reason. Not parsing them halves the time for a real transcript.
            if message.get("stop_reason", "") is None:
                self._rows += self._messages.add_line(message_id, None)
                return
        try:
            row = self.builder.build_row(fields)
        except InvalidRecordError:
            raise
        except ValueError:
            row = None
        if type(message_id) is str:
            row = row if row and row.reasons else None
            self.has_generation |= row is not None
            self._rows += self._messages.add_line(message_id, row)
        elif row:
            self._rows.append(row)
        else:
            self._status.ignore_record(_MISSING_STOP_REASON_MESSAGE)

    def _read_undeclared(self, record: dict[str, Any], line_number: int | None) -> None:
        self._first_record = self._first_record or record
        if ("v" in record or "reasons" in record) and (row := self._read_journal_record(record, line_number)):
            self._rows.append(row)
            return
        if type(record_type := record.get("type")) is str and self._is_repeated_event(record_type):
            self._status.ignore_record(_STREAM_EVENT_MESSAGE)
            return
        fields = extract_record_fields(record)
        if "batch_id" in fields and (request := self._batch_requests.find_request(fields["batch_id"])):
            fields.setdefault("request", request)
        if self._is_in_stream:
            fields["is_last_event"], self._is_in_stream = True, False
        error = None
        try:
            row = self.builder.build_row(fields)
        except InvalidRecordError:
            raise
        except ValueError as parse_error:
            row, error = None, parse_error
        if row and (row.reasons or row.outcome in _OUTCOMES_WITHOUT_REASON):
            self._rows.append(row)
        elif isinstance(error, IncompleteResponseError):
            self._status.ignore_record(_IN_PROGRESS_MESSAGE)
        elif not row and fields.get("error"):
            self._status.ignore_record(_FAILED_REQUEST_MESSAGE)
        elif isinstance(error, FieldTypeError):
            raise InvalidRecordError(
                "a response field's JSON type does not match the provider's response schema"
            )
        elif is_stream_event(record) or is_stream_event(fields["response"]):
            self._is_in_stream = True
            self._status.ignore_record(_STREAM_EVENT_MESSAGE)
        elif row:
            self._rows.append(row)
        elif type(record_type) is str and "output_tokens" not in fields:
            self._status.ignore_record(_OTHER_RECORD_TYPE_MESSAGE)
        elif (items := find_page_items(record)) is not None:
            self._read_value(items, {}, line_number)
        else:
            raise InvalidRecordError("no stop reason: expected a field such as finish_reason or stop_reason")

    def _read_journal_record(self, record: dict[str, Any], line_number: int | None) -> Row | None:
        """Read a journal record not handled by the strict decoder, such as one in an array."""
        version = record.get("v")
        if type(version) is int and version > FORMAT_VERSION and ("outcome" in record or "time" in record):
            raise self._status.build_error(
                line_number,
                f"journal format {version} is newer than the supported format {FORMAT_VERSION}. "
                "Upgrade otel-stopreason",
            )
        fields = extract_fields(record)
        return self.builder.build_flat_row(fields) if "outcome" in fields else None

    def _is_repeated_event(self, event_type: str) -> bool:
        """Return whether an SDK copied the stop reason of an earlier stream event into this one."""
        if repeat_type := self._repeated_events.get(event_type):
            self._expected_repeats[repeat_type] += 1
        elif self._expected_repeats.get(event_type):
            self._expected_repeats[event_type] -= 1
            return True
        return False
