"""Parses one response incrementally. Any division of the body into chunks gives the same state."""

import re
from collections.abc import Callable
from enum import Enum
from functools import partial

from otel_stopreason._errors import ParseError
from otel_stopreason._protocol.decompression import Decompressor, create_decompressor
from otel_stopreason._protocol.delta_template import DeltaTemplate
from otel_stopreason._protocol.dialects.base import Dialect
from otel_stopreason._protocol.framing.aws_event_stream import AwsEventStreamFramer
from otel_stopreason._protocol.framing.base import (
    END_MESSAGE,
    ERROR_MESSAGE,
    FATAL_ERROR_MESSAGE,
    MAX_MESSAGE_BYTES,
    Frame,
    Framer,
    append_bounded,
)
from otel_stopreason._protocol.framing.json_stream import JsonArrayFramer, JsonLinesFramer
from otel_stopreason._protocol.framing.sse import SseFramer
from otel_stopreason._protocol.json_decoding import OPENING_BRACE, Buffer, Json, parse_leniently
from otel_stopreason._protocol.state import Request, ResponseState

MAX_CHOICES = 4096
MAX_INVALID_EVENTS = 100
DETECTION_PREFIX_BYTES = 2**16
"""On an unconfirmed route, a body is ignored unless its prefix of this size shows its dialect."""

_SLICE_BYTES = 2**16
_LEADING_PADDING_BYTES = b" \t\r\n\xef\xbb\xbf"  # Keep-alive whitespace, and a byte order mark.
_TEXT_FIELD = re.compile(
    rb'"(?:text|content|response|completion|generation|generated_text|outputText)"\s*:\s*"'
)


class EndReason(Enum):
    """The reason that a response body ended."""

    EOF = "the body ended"
    TRANSPORT_ERROR = "the connection failed"
    CLIENT_CLOSED = "the application closed the response"


# Before Python 3.12, reading a member from its enum class takes a microsecond with cold caches.
EOF, TRANSPORT_ERROR, CLIENT_CLOSED = EndReason


def _reject_chunk(_chunk: bytes) -> bool:
    return False


class ResponseParser:
    """Call `feed` for each chunk that `try_feed` does not consume, then `finish`, and read `state`.

    With `is_confirmed=False`, the parser stops after `DETECTION_PREFIX_BYTES` unless they are in the dialect:
    it then sets `state.ended` and `has_unparsed_data`, and ignores all further chunks.
    """

    __slots__ = (
        "_body",
        "_decompressor",
        "_dialect",
        "_framer",
        "_invalid_event_count",
        "_prefix",
        "_request",
        "_template",
        "error",
        "has_unparsed_data",
        "state",
        "streamed",
        "try_feed",
    )

    def __init__(self, dialect: Dialect, request: Request, is_confirmed: bool = True) -> None:
        self._dialect, self._request = dialect, request
        self._framer: Framer | None = None
        self._decompressor: Decompressor | None = None
        self._body: bytes | bytearray = b""
        self._prefix = None if is_confirmed else bytearray()
        self._invalid_event_count = 0
        self._template = DeltaTemplate()
        self.try_feed = self._template.try_consume
        """The fast path: returns True if it consumed the chunk, which must then not be passed to `feed`."""
        self.state = ResponseState()
        self.streamed = bool(request.stream)
        self.error: ParseError | None = None
        self.has_unparsed_data = False
        """Part of the response could not be parsed, and may have contained the stop reason."""

    def set_content_encoding(self, content_encoding: str) -> None:
        """Declare that the chunks are compressed. Raises `ParseError`."""
        self._decompressor = create_decompressor(content_encoding)

    def feed(self, chunk: bytes) -> bool:
        """Parse `chunk`, and return whether `state` may have changed. Raises `ParseError` if fatal."""
        if self._decompressor is None:
            self._feed_decoded_chunk(chunk if type(chunk) is bytes else bytes(chunk))
        else:
            for decoded_chunk in self._decompressor.decompress(chunk):
                self._feed_decoded_chunk(decoded_chunk)
                if self.state.ended:
                    break
        return self.streamed or self.state.ended

    def _feed_decoded_chunk(self, chunk: bytes) -> None:
        if self.state.ended:
            return
        if self._framer is None and not self._body:
            if not (chunk := chunk.lstrip(_LEADING_PADDING_BYTES)):
                return
            if self.streamed or chunk[0] != OPENING_BRACE:
                self._start_framing(self._select_framer(chunk[0]))
        if framer := self._framer:
            self._feed_stream(framer, chunk)
        elif self._prefix is not None and not self._check_prefix(self._prefix, chunk):
            return
        elif not self._body and len(chunk) <= MAX_MESSAGE_BYTES:
            self._body = chunk
        else:
            if isinstance(self._body, bytes):
                self._body = bytearray(self._body)
            append_bounded(self._body, chunk)

    def _select_framer(self, first_byte: int) -> Framer | None:
        """Return None for a single document. Content-Type is not used, because gateways mislabel it."""
        if first_byte in b"{\xff\xfe":  # 0xFF and 0xFE start a UTF-16 byte order mark.
            return JsonLinesFramer() if self.streamed and self._dialect.streams_json_lines else None
        if first_byte in b"[" and self.streamed:
            return JsonArrayFramer()
        if first_byte < 8:
            return AwsEventStreamFramer()
        if first_byte in b"deir:":
            return SseFramer()
        raise ParseError("response body is neither JSON nor an event stream")

    def _start_framing(self, framer: Framer | None) -> None:
        self._framer, self.streamed = framer, framer is not None
        self.state.has_single_output = (
            self.streamed and self._request.cap_known and (self._request.choices or 1) == 1
        )

    def _check_prefix(self, prefix: bytearray, chunk: bytes) -> bool:
        """Add `chunk` to `prefix`. Stop parsing and return False if the prefix is not from a generation."""
        if not self.state.recognized:
            prefix += chunk[: DETECTION_PREFIX_BYTES - len(prefix)]
            if len(prefix) < DETECTION_PREFIX_BYTES:
                return True
            response_marker = self._dialect.response_marker
            # In some formats the output text precedes every field that identifies the dialect.
            starts_with_text = self._request.has_prompt and _TEXT_FIELD.search(prefix)
            if not (starts_with_text or (response_marker and re.search(response_marker, prefix))):
                self.state.ended = self.has_unparsed_data = True
                self._framer, self._body = None, b""
        self._prefix = None
        return not self.state.ended

    def _feed_stream(self, framer: Framer, chunk: bytes) -> None:
        template, state = self._template, self.state
        template.bypass = None
        try_consume = self.try_feed
        for start_offset in range(0, len(chunk), _SLICE_BYTES):
            data = chunk[start_offset : start_offset + _SLICE_BYTES]
            for frame in framer.split_frames(data):
                if not try_consume(frame):  # type: ignore[arg-type]
                    self._parse_frame(framer, frame)
                    if state.ended:
                        return
            if self._prefix is not None and not self._check_prefix(self._prefix, data):
                return
        if self._decompressor or self._prefix is not None:
            template.bypass = _reject_chunk
        elif framer.pending:
            template.bypass = framer.try_buffer

    def _parse_frame(self, framer: Framer, frame: Frame) -> None:
        template, state = self._template, self.state
        if template.last_frame:
            self._flush_template(framer)
        output = state.outputs.get(0) if state.recognized and len(state.outputs) == 1 else None
        delta_count = output.delta_count if output else 0
        messages = framer.extract_messages(frame)
        for message in messages:
            if not state.ended:
                self._parse_message(message)
        if output is None or output.delta_count != delta_count + 1 or len(messages) != 1:
            return
        if output.last_delta and not output.snapshot_prefix and isinstance(frame, bytes):
            template.update_from_frame(frame, output, partial(self._parse_isolated_frame, framer))

    def _flush_template(self, framer: Framer) -> None:
        frame, self._template.last_frame = self._template.last_frame, b""
        self._template.flush_text()
        # Where every event has cumulative usage, the last matched event has the latest counts.
        if self.state.output_tokens is not None and (
            latest_state := self._parse_isolated_frame(framer, frame)
        ):
            self.state.set_usage(
                latest_state.input_tokens, latest_state.output_tokens, latest_state.reasoning_tokens
            )

    def _parse_isolated_frame(self, framer: Framer, frame: bytes) -> ResponseState | None:
        state = ResponseState(has_single_output=True)
        state.get_output()
        try:
            for message in framer.extract_messages(frame):
                self._dialect.parse_event(state, message)
        except ParseError:
            return None
        return state

    def feed_event(self, message: bytes) -> None:
        """Parse one message of a transport that does its own framing. Raises `ParseError` if fatal."""
        self.streamed = True
        self._parse_message(message)

    def _parse_message(self, message: Buffer) -> None:
        state = self.state
        if message == END_MESSAGE:
            state.ended = True
        elif message is ERROR_MESSAGE:
            state.mark_failed()
        elif message is FATAL_ERROR_MESSAGE:  # botocore raises an exception without closing the response.
            state.mark_failed()
            state.ended = True
            if not state.stopped:
                # Token counts received before the error are partial.
                state.output_tokens = state.reasoning_tokens = None
        else:
            try:
                self._dialect.parse_event(state, message)
            except ParseError as error:
                self.error, self.has_unparsed_data = error.without_traceback(), True
                self._invalid_event_count += not self._try_lenient_parse(self._dialect.parse_event, message)
            self._check_limits()

    def _try_lenient_parse(self, parse: Callable[[ResponseState, Json], None], data: Buffer) -> bool:
        try:
            parse_leniently(partial(parse, self.state), data)
        except ParseError:
            return False
        return True

    def _check_limits(self) -> None:
        if self._invalid_event_count > MAX_INVALID_EVENTS:
            raise ParseError(f"invalid event count exceeds MAX_INVALID_EVENTS ({MAX_INVALID_EVENTS})")
        if len(self.state.reasons) + len(self.state.open_tool_calls or ()) > MAX_CHOICES:
            raise ParseError(f"choice and tool call count exceeds MAX_CHOICES ({MAX_CHOICES})")

    def finish(self, end_reason: EndReason) -> None:
        """Parse the remaining data and release the buffers. Raises `ParseError` if a limit is exceeded."""
        framer, body = self._framer, self._body
        self._framer = self._decompressor = self._prefix = None
        self._body = b""
        if framer:
            self._finish_stream(framer, end_reason)
        elif not (self.state.ended or self.streamed):
            self._finish_body(body, end_reason)
        if self.error:
            self.state.outputs.clear()  # Output may be missing, so its analysis could be wrong.
        if len(self.state.reasons) > 1:
            self._check_limits()

    def _finish_stream(self, framer: Framer, end_reason: EndReason) -> None:
        """Parse the buffered frame. If it is incomplete, that is an error only at `EOF`."""
        state, earlier_error, had_unparsed_data = self.state, self.error, self.has_unparsed_data
        self._template.bypass = _reject_chunk
        if self._template.last_frame:
            self._flush_template(framer)
        try:
            if not state.ended and (frame := framer.flush_buffer()):
                self._parse_frame(framer, frame)
        except ParseError as error:
            self.error = error.without_traceback()
        if self.error is not earlier_error:
            is_eof = end_reason is EOF
            self.has_unparsed_data = had_unparsed_data or (
                is_eof and not (state.recognized or self._request.stream)
            )
            self.error = self.error if is_eof else earlier_error

    def _finish_body(self, body: bytes | bytearray, end_reason: EndReason) -> None:
        try:
            self._dialect.parse_body(self.state, body)
            self.state.ended = True
        except ParseError as error:
            # The body may be JSON Lines although the request did not enable streaming.
            if b"}\n{" in body or b"}\r\n{" in body:
                framer = JsonLinesFramer()
                self._start_framing(framer)
                self._feed_stream(framer, bytes(body))
                self._finish_stream(framer, end_reason)
            elif self._try_lenient_parse(self._dialect.parse_body, body) or end_reason is EOF:
                self.error = error.without_traceback()
                self.has_unparsed_data = self.state.ended = True
