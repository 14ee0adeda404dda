"""Holds the size and the last few kilobytes of one choice's output, for analysis when it ends.

The text is held in memory only, and is never recorded, logged or exported.
"""

from typing import Literal

import msgspec

from otel_stopreason._protocol.json_scanner import JsonScanner
from otel_stopreason._protocol.output_analysis.repetition import TAIL_LENGTH, ends_in_loop
from otel_stopreason._protocol.output_analysis.token_estimate import estimate_tokens

Channel = Literal["text", "reasoning", "arguments", "tool_input"]
"""`arguments` is JSON, and `tool_input` is the free-form input of a custom tool."""

_MAX_PENDING_LENGTH = 512
_MAX_SCANNERS = 32
_SNAPSHOT_PREFIX_LENGTH = 32


class OutputTail(msgspec.Struct, gc=False):
    """One choice's output. Appended text is measured and scanned in batches, or on demand."""

    has_output: bool = False
    """Whether the output has non-whitespace text or non-text content."""
    has_reasoning: bool = False
    has_non_text_output: bool = False
    """Whether the output has non-text content, such as a tool call, an image or audio."""
    delta_count: int = 0
    last_delta: str = ""
    channel: Channel = "text"
    """The channel of `last_delta`."""
    tool_index: int | None = None
    """The tool call that `last_delta` belongs to."""
    snapshot_prefix: str = ""
    """The beginning of the previous event, while events may repeat all earlier output."""
    _is_cumulative: bool | None = None
    """Whether each event repeats all earlier output. None while undetermined."""
    _pending: str = ""
    _tail: str = ""
    _channel_length: int = 0
    """The number of characters since the channel changed."""
    _byte_count: int = 0
    _reasoning_byte_count: int = 0
    _scanners: dict[int | None, JsonScanner] | None = None
    """JSON scanners keyed by tool index. The key None is for the text channel."""

    def append_text(self, text: object, channel: Channel = "text", tool_index: int | None = None) -> None:
        """Add a delta or an entire text. Ignores any value that is not a non-empty string."""
        if not text or not isinstance(text, str):
            return
        if channel != self.channel or tool_index != self.tool_index:
            self._process_pending_text()
            if channel != self.channel:
                self._channel_length = 0
            self.channel, self.tool_index = channel, tool_index
        elif len(self._pending) > _MAX_PENDING_LENGTH:
            self._process_pending_text()
        self._pending += text
        self.last_delta = text
        self.delta_count += 1
        if channel == "reasoning":
            self.has_reasoning = True
        elif not self.has_output:
            self.has_output = not text.isspace()

    def append_arguments(self, text: object, tool_index: int | None) -> None:
        """Add JSON arguments of the tool call at `tool_index`."""
        self.append_text(text, "arguments", tool_index or 0)

    def discard_if_repeated(self, text: str) -> None:
        """Discard the collected text if the next event repeats it. `text` is all of that event's output.

        Call before appending an event that may be either a delta or a snapshot of the output so far.
        """
        if not text or self._is_cumulative is False:
            return
        prefix = self.snapshot_prefix
        if self._is_cumulative:
            self.discard_text()
        elif prefix and not text.startswith(prefix):
            self._is_cumulative, self.snapshot_prefix = False, ""
            return
        elif len(prefix) == _SNAPSHOT_PREFIX_LENGTH:
            self._is_cumulative = True
            self.discard_text()
        elif prefix:
            if text != prefix:  # Identical short texts may be repeated deltas, not snapshots.
                self.discard_text()
        elif len(text.encode(errors="replace")) >= self.get_visible_size() > 0:
            self.discard_text()  # A complete message follows its deltas.
        self.snapshot_prefix = text[:_SNAPSHOT_PREFIX_LENGTH]

    def add_non_text_output(self) -> None:
        """Record non-text output, such as a tool call, an image or audio."""
        self.has_output = self.has_non_text_output = True

    def discard_text(self) -> None:
        """Discard the text collected previously, because the response repeats or replaces it."""
        self._pending = self._tail = self.last_delta = ""
        self._channel_length = self._byte_count = self._reasoning_byte_count = self.delta_count = 0
        self._scanners = None

    def _process_pending_text(self) -> None:
        text, self._pending = self._pending, ""
        if not text:
            return
        byte_count = len(text) if text.isascii() else len(text.encode(errors="replace"))
        self._byte_count += byte_count
        self._channel_length += len(text)
        self._tail = (self._tail + text[-TAIL_LENGTH:])[-TAIL_LENGTH:]
        if self.channel == "reasoning":
            self._reasoning_byte_count += byte_count
        if self.channel in ("reasoning", "tool_input"):
            return
        scanners = self._scanners = self._scanners or {}
        if self.tool_index not in scanners:
            if len(scanners) >= _MAX_SCANNERS:
                del scanners[next(index for index in scanners if index is not None)]
            scanners[self.tool_index] = JsonScanner()
        scanners[self.tool_index].scan_text(text)

    def _get_channel_tail(self) -> str:
        self._process_pending_text()
        return self._tail[-self._channel_length :] if self._channel_length else ""

    def get_text_tail(self) -> str:
        """Return the end of the visible text, or "" if the output ends in another channel."""
        return self._get_channel_tail() if self.channel == "text" else ""

    def get_visible_size(self) -> int:
        """Return the UTF-8 size of the text and the tool arguments."""
        self._process_pending_text()
        return self._byte_count - self._reasoning_byte_count

    def get_reasoning_size(self) -> int:
        """Return the UTF-8 size of the reasoning text."""
        self._process_pending_text()
        return self._reasoning_byte_count

    def ends_in_loop(self) -> bool:
        """Return whether the last channel ends in repeated text."""
        return ends_in_loop(self._get_channel_tail())

    def is_closed_json(self) -> bool:
        """Return whether the output is a JSON text that is closed, with no tool call."""
        self._process_pending_text()
        scanner = (self._scanners or {}).get(None)
        return scanner is not None and scanner.is_closed and not self.has_non_text_output

    def has_unterminated_json(self, *, include_text: bool) -> bool:
        """Return whether a tool call's arguments, or with `include_text` the text, is unterminated JSON."""
        self._process_pending_text()
        return any(
            scanner.is_unterminated and (include_text or index is not None)
            for index, scanner in (self._scanners or {}).items()
        )

    def is_mostly_reasoning(self) -> bool:
        """Return whether reasoning is all of the output, or clearly more than half of it by size."""
        if not (self.has_reasoning and self.has_output):
            return self.has_reasoning
        visible_size = self.get_visible_size()
        return not self.has_non_text_output and self._reasoning_byte_count > 2 * visible_size

    def estimate_tokens(self) -> int:
        """Return the estimated token count of all channels."""
        self._process_pending_text()
        return estimate_tokens(self._tail, self._byte_count, self.delta_count)
