"""Frames server-sent events, including the deviations of real servers from the specification."""

import re
from collections.abc import Iterator, Sequence

from otel_stopreason._protocol.framing.base import (
    CARRIAGE_RETURN,
    ERROR_MESSAGE,
    LINE_FEED,
    MAX_MESSAGE_BYTES,
    DelimitedFramer,
    Frame,
)
from otel_stopreason._protocol.json_decoding import Buffer

_KEEP_ALIVE_EVENTS = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_COMPLETE_MESSAGE = re.compile(rb"\s*(?:\{.*\}|\[DONE\])\s*")
_SIMPLE_EVENT_START = re.compile(rb"(?:event: (?!error)[\w.-]+\n)?data: ?(?=\{|\[DONE\]\n)")


class SseFramer(DelimitedFramer):
    """Each event is one frame, with its line endings normalized to line feeds."""

    __slots__ = ("_ends_in_carriage_return",)

    separator = b"\n\n"

    def __init__(self) -> None:
        super().__init__()
        self._ends_in_carriage_return = False

    def try_buffer(self, chunk: bytes) -> bool:
        if LINE_FEED in chunk or CARRIAGE_RETURN in chunk or self._ends_in_carriage_return:
            return False
        if len(self.pending) + len(chunk) > MAX_MESSAGE_BYTES:
            return False
        self.pending += chunk
        return True

    def split_frames(self, chunk: bytes) -> Iterator[Frame]:
        if self._ends_in_carriage_return:
            self._ends_in_carriage_return = False
            chunk = chunk.removeprefix(b"\n")
        if CARRIAGE_RETURN in chunk:
            self._ends_in_carriage_return = chunk[-1] == CARRIAGE_RETURN
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return super().split_frames(chunk)

    def extract_messages(self, frame: Frame) -> Sequence[Buffer]:
        start_match = _SIMPLE_EVENT_START.match(frame)
        if start_match and frame.find(LINE_FEED, start_match.end()) == len(frame) - 2:
            return (memoryview(frame)[start_match.end() : -2],)
        messages: list[Buffer] = []
        data_lines, other_lines, is_keep_alive = [], [], False
        for line in bytes(frame).split(b"\n"):
            name, _, value = line.partition(b":")
            if name == b"data":
                data_lines.append(value)
            elif name == b"error" or (name == b"event" and value.strip() == b"error"):
                messages.append(ERROR_MESSAGE)
            elif name == b"event" and value.strip() in _KEEP_ALIVE_EVENTS:
                is_keep_alive = True
            elif name not in (b"", b"event", b"id", b"retry"):
                other_lines.append(line)  # Gemini sends an error as JSON without `data:`.
        if len(data_lines) > 1 and all(map(_COMPLETE_MESSAGE.fullmatch, data_lines)):
            messages += map(bytes.strip, data_lines)  # The server omits the blank line between events.
        elif data := b"\n".join(data_lines or other_lines).strip():
            messages += [data] if data.startswith(b"{") or not is_keep_alive else []
        return messages
