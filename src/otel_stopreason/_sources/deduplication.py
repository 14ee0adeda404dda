"""Merges the records that describe one generation: nested spans, and the lines of one message."""

from collections import OrderedDict
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

import msgspec

from otel_stopreason._generation import Outcome
from otel_stopreason._sources.field_aliases import Fields
from otel_stopreason._sources.row import Row

WINDOW_SIZE = 10_000
"""Two records of one generation are merged if fewer than this many generations lie between them."""
_MAX_JOINED_MESSAGES = 64
_MAX_JOINED_BLOCKS = 32
_COPIED_FIELDS = ("input_tokens", "output_tokens", "reasoning_tokens", "endpoint", "response_model")
_NO_TIME = datetime.min.replace(tzinfo=timezone.utc)


class _PendingCall(msgspec.Struct, gc=False):
    row: Row | None
    """None once the call is merged into another, or released."""
    has_own_attributes: bool
    """Whether a span of the call has `stopreason.*` attributes."""
    span_name: object
    parent_id: object
    span_key: tuple[Any, ...] | None
    """The trace id, span id, response id and other values of a span. None once the span is indexed."""
    merged_into: "_PendingCall | None" = None


class SpanMerger:
    """Buffers span rows, because two instrumentations can each record a span for the same call.

    Spans are the same call if they are parent and child, or have the same trace id and response id.
    Two otel-stopreason spans are always two calls, and so are two children of one parent with one name.
    `on_duplicate` is called for a second copy of a span, as in overlapping pages of an export.
    """

    def __init__(self, on_duplicate: Callable[[], None]) -> None:
        self._on_duplicate = on_duplicate
        self._calls: list[_PendingCall] = []
        self._calls_by_link: dict[tuple[str, str | None, str], _PendingCall] = {}
        self._span_keys: set[object] = set()
        self._earlier_span_keys: set[object] = set()
        self._first_calls: dict[str | None, _PendingCall] = {}
        """The first call of each trace. It is indexed only if a second arrives, which saves 3 µs."""
        self._earlier_first_calls: dict[str | None, _PendingCall] = {}

    def add_span(self, row: Row, has_own_attributes: bool, fields: Fields) -> list[Row]:
        """Buffer `row`, merged with the other spans of its call. Return the rows evicted from the window."""
        trace_id = row.trace_id
        span_key = (
            trace_id,
            fields.get("span_id"),
            row.response_id,
            row.time,
            row.output_tokens,
            row.reasons,
        )
        call = _PendingCall(
            row, has_own_attributes, fields.get("span_name"), fields.get("parent_id"), span_key
        )
        first_call = self._first_calls.setdefault(trace_id, self._earlier_first_calls.get(trace_id, call))
        if first_call is not call:
            if first_call.span_key:
                self._index_call(first_call, first_call.span_key)
            if not self._index_call(call, span_key):
                self._on_duplicate()
                return []
        self._calls.append(call)
        return self.release_rows(WINDOW_SIZE) if len(self._calls) >= 2 * WINDOW_SIZE else []

    def _index_call(self, call: _PendingCall, span_key: tuple[Any, ...]) -> bool:
        """Merge `call` with the calls that it links to, and store its other links. False for a duplicate."""
        trace_id, span_id, response_id = span_key[:3]
        call.span_key, calls_by_link = None, self._calls_by_link
        if trace_id and type(span_id) is str:
            if span_key in self._span_keys or span_key in self._earlier_span_keys:
                return False
            self._span_keys.add(span_key)
        for identifier, role, other_role in (
            (span_id, "span", "parent"),
            (call.parent_id, "parent", "span"),
            (response_id, "response", "response"),
        ):
            if type(identifier) is not str:
                continue
            linked_call = calls_by_link.get((other_role, trace_id, identifier))
            if linked_call and _merge_calls(call, linked_call, role):
                if role != "response":
                    del calls_by_link[other_role, trace_id, identifier]
            else:
                calls_by_link[role, trace_id, identifier] = call
        return True

    def release_rows(self, retained_count: int = 0) -> list[Row]:
        """Remove all but the latest `retained_count` spans, and return their rows in order of time."""
        self._earlier_span_keys, self._span_keys = self._span_keys, set()
        self._earlier_first_calls, self._first_calls = self._first_calls, {}
        count = len(self._calls) - retained_count
        released_calls, self._calls = self._calls[:count], self._calls[count:]
        rows = [call.row for call in released_calls if call.row]
        for call in released_calls:
            call.row = call.merged_into = None
        self._calls_by_link = {
            link_key: call for link_key, call in self._calls_by_link.items() if call.row or call.merged_into
        }
        # Exports list spans in any order, and a retry must follow the generation that it repeats.
        return sorted(rows, key=lambda row: row.time or _NO_TIME)


def _merge_calls(call: _PendingCall, other: _PendingCall, role: str) -> bool:
    """Merge `other` into `call` if they are the same call, and return whether they are."""
    while other.merged_into:
        other = other.merged_into
    if not (call.row and other.row and other is not call and _can_merge(call, other, role)):
        return False
    if other.has_own_attributes or (role == "span" and not call.has_own_attributes):
        call.row = _copy_missing_fields(other.row, call.row)
    else:
        call.row = _copy_missing_fields(call.row, other.row)
    call.has_own_attributes = call.has_own_attributes or other.has_own_attributes
    other.row, other.merged_into = None, call
    return True


def _can_merge(call: _PendingCall, other: _PendingCall, role: str) -> bool:
    if call.has_own_attributes or other.has_own_attributes:
        return call.has_own_attributes != other.has_own_attributes
    if role != "response":
        return True
    # Some servers reuse response ids. Two instrumentations of one call name their spans differently.
    has_same_length = call.row and other.row and call.row.output_tokens == other.row.output_tokens
    return bool(has_same_length) and call.span_name != other.span_name


def _copy_missing_fields(row: Row, fallback: Row) -> Row:
    """Return `row`, the span nearer to the HTTP request, with its unknown fields taken from `fallback`."""
    for field in _COPIED_FIELDS:
        if getattr(row, field) is None:
            setattr(row, field, getattr(fallback, field))
    return row


class BlockJoiner:
    """Joins the content blocks of recent transcript lines, so that the parser gets the entire output."""

    def __init__(self) -> None:
        self._messages: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def join_message(self, message_id: str, message: dict[str, Any]) -> dict[str, Any]:
        """Return `message` with the blocks of the earlier lines that have `message_id`."""
        if type(blocks := message.get("content")) is not list:
            return message
        if earlier_message := self._messages.get(message_id):
            blocks = earlier_message["content"] + [
                block for block in blocks if block not in earlier_message["content"]
            ]
            latest_message = (
                message
                if message.get("stop_reason") or not earlier_message.get("stop_reason")
                else earlier_message
            )
            message = latest_message | {"content": blocks[-_MAX_JOINED_BLOCKS:]}
        elif len(self._messages) >= _MAX_JOINED_MESSAGES:
            self._messages.popitem(last=False)
        self._messages[message_id] = message
        return message


class MessageMerger:
    """Buffers transcript rows, because one message is written as a line per content block.

    The last stop reason of a message is kept. `on_missing_reason` is called for a message that has none.
    """

    def __init__(self, on_missing_reason: Callable[[], None]) -> None:
        self._on_missing_reason = on_missing_reason
        self._rows: OrderedDict[str, Row | None] = OrderedDict()

    def add_line(self, message_id: str, row: Row | None) -> list[Row]:
        """Buffer `row`, or None for a line with no stop reason. Return the rows evicted from the window."""
        previous_row = self._rows.setdefault(message_id, row)
        if row:
            if previous_row and row.outcome is Outcome.EMPTY:  # The output was in an earlier block.
                row.outcome = previous_row.outcome
            self._rows[message_id] = row
        return self.release_rows(WINDOW_SIZE)

    def release_rows(self, retained_count: int = 0) -> list[Row]:
        """Remove all but the latest `retained_count` messages, and return their rows."""
        rows = []
        while len(self._rows) > retained_count:
            if row := self._rows.popitem(last=False)[1]:
                rows.append(row)
            else:
                self._on_missing_reason()
        return rows
