"""Consumes the output events of a stream without decoding them as JSON.

Most events differ from the previous one only in their text and in values such as sequence numbers and
padding. A template is derived from two such events and verified with the dialect's parser. A matching event
costs about a tenth of a parsed one. Any other event is parsed, so dialects need no filter of their own.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache

import msgspec

from otel_stopreason._errors import ParseError
from otel_stopreason._protocol.json_decoding import Parser
from otel_stopreason._protocol.output_tail import Channel, OutputTail
from otel_stopreason._protocol.state import ResponseState

_MAX_SAMPLE_BYTES = 2048
_MAX_BUFFER_BYTES = 2048
"""Each flush costs as much as 40 matched events. A larger buffer would exceed 32 KB of memory per stream."""
_MAX_KNOWN_SUFFIXES, _MAX_KNOWN_SUFFIX_BYTES = 18, 32
"""Suffixes that differ only in padding recur, and a set lookup is faster than a regex match."""
_MIN_USEFUL_MATCH_COUNT = 4
_PROBE_TEXT = "\u2400probe"
_STRING_CONTENT = re.compile(rb'([^"\\\n]*(?:\\.[^"\\\n]*)*)"')
_JSON_TOKEN_PATTERN = re.compile(
    rb'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|-?\d[\d.eE+-]*(?:, ?\d+)*|( *\} *)(\n+)\Z'
)
_DISCRIMINATOR_KEY = re.compile(rb'(?i:type|reason|index|status|action|role)"')
_parse_string = Parser(str).parse

_Matcher = Callable[[bytes], re.Match[bytes] | None]


def _build_pattern(sample: bytes) -> re.Pattern[bytes]:
    """Return a regex for `sample` in which numbers and strings may vary, except under discriminator keys."""
    pattern_parts, position, is_discriminator = [], 0, False
    for token in _JSON_TOKEN_PATTERN.finditer(sample):
        if token[2]:
            is_discriminator = bool(_DISCRIMINATOR_KEY.search(token[1]))
            continue
        if token[3]:  # Anthropic pads events with spaces, and Gemini ends lines with CRLF.
            value_pattern = rb" *\} *(?:%s|%s)" % (token[4], token[4].replace(b"\n", b"\r\n"))
        elif is_discriminator or token[0] == b'""':
            continue
        elif token[1]:
            value_pattern = rb'"[^"]*"'
        else:
            value_pattern = rb"[-\d.eE+, ]+" if b"," in token[0] else rb"[-\d.eE+]+"
        pattern_parts += [sample[position : token.start()], value_pattern]
        position = token.end()
    return _compile_parts(*pattern_parts, sample[position:])


@lru_cache(64)
def _compile_parts(*parts: bytes) -> re.Pattern[bytes]:
    """Compile alternating literals and regexes."""
    return re.compile(b"".join(part if index % 2 else re.escape(part) for index, part in enumerate(parts)))


def _locate_text(frame: bytes, text: str) -> tuple[bytes, bytes] | None:
    """Return the bytes before the content of the JSON string `text`, and those after its closing quote."""
    ascii_json = json.dumps(text).encode() if text.isascii() or b"\\u" in frame else None
    leading_bytes, matched_bytes, trailing_bytes = frame.partition(
        ascii_json or msgspec.json.encode(text.encode(errors="replace").decode())
    )
    return (leading_bytes + b'"', trailing_bytes) if matched_bytes else None


class DeltaTemplate:
    """Matches frames that only append text to one channel, and buffers that text until `flush_text`."""

    __slots__ = (
        "_buffer",
        "_buffered_count",
        "_known_suffixes",
        "_match_count",
        "_match_prefix",
        "_match_suffix",
        "_miss_count",
        "_prefix",
        "_sample_prefix",
        "_target",
        "bypass",
        "last_frame",
    )

    def __init__(self) -> None:
        self.bypass: Callable[[bytes], bool] | None = None
        """The delegate of `try_consume` while the next chunk does not start a frame."""
        self.last_frame = b""
        """The last frame that matched, until the next frame is parsed."""
        self._prefix = self._sample_prefix = b""
        self._match_prefix: _Matcher | None = None
        self._buffered_count = self._match_count = self._miss_count = 0

    def try_consume(self, chunk: bytes) -> bool:
        """Consume `chunk` if it needs no parsing, and return whether it was consumed. Never raises."""
        if type(chunk) is not bytes:
            return False
        if self.bypass is not None:
            return self.bypass(chunk)
        # `removeprefix` and `partition` take half the time of `startswith` and `find`.
        if (remainder := chunk.removeprefix(self._prefix)) is chunk:
            if self._match_prefix is None or (match := self._match_prefix(chunk)) is None:
                return False
            remainder = chunk[match.end() :]
        text, _, suffix = remainder.partition(b'"')
        if suffix not in self._known_suffixes:
            if not self._match_suffix(suffix):
                # The matched quote may be escaped.
                if not (text.endswith(b"\\") and (match := _STRING_CONTENT.match(remainder))):
                    return False
                text, suffix = match[1], remainder[match.end() :]
                if not self._match_suffix(suffix):
                    return False
            if len(suffix) <= _MAX_KNOWN_SUFFIX_BYTES and len(self._known_suffixes) < _MAX_KNOWN_SUFFIXES:
                self._known_suffixes.add(suffix)
        if not text:
            return False
        self.last_frame = chunk
        self._buffered_count += 1
        self._buffer += text
        if len(self._buffer) > _MAX_BUFFER_BYTES:
            self.flush_text()
        return True

    def flush_text(self) -> None:
        """Append the buffered text to the output. Requires that a frame has matched."""
        if not self._buffer:
            return
        try:
            text = _parse_string(b'"%s"' % self._buffer)
        except ParseError:
            text = self._buffer.decode(errors="replace")
        output, channel, tool_index = self._target
        output.append_text(text, channel, tool_index)
        output.delta_count += self._buffered_count - 1
        self._match_count += self._buffered_count
        self._buffered_count = 0
        self._buffer.clear()

    def update_from_frame(
        self, frame: bytes, output: OutputTail, parse: Callable[[bytes], ResponseState | None]
    ) -> None:
        """Use a parsed frame that appended `output.last_delta` as the sample for a new template.

        `parse` parses a frame into a new state. Attempts back off exponentially while templates do not match.
        """
        self._miss_count = 1 if self._match_count >= _MIN_USEFUL_MATCH_COUNT else self._miss_count + 1
        self._match_count = 0
        if self._miss_count.bit_count() > 1 or len(frame) > _MAX_SAMPLE_BYTES:
            return
        if (sample := _locate_text(frame, output.last_delta)) is None:
            return
        prefix, suffix = sample
        previous_prefix, self._sample_prefix = self._sample_prefix, prefix
        if self._miss_count == 1:
            return
        probe_state = parse(b'%s%s"%s' % (prefix, _PROBE_TEXT.encode(), suffix))
        if probe_state is None or probe_state.stopped or probe_state.ended or probe_state.failed:
            return
        probe_deltas = [(tail.last_delta, tail.delta_count) for tail in probe_state.outputs.values()]
        if probe_deltas != [(_PROBE_TEXT, 1)]:
            return
        self._buffer: bytearray = bytearray()
        self._target: tuple[OutputTail, Channel, int | None] = (output, output.channel, output.tool_index)
        self._match_prefix = None if prefix == previous_prefix else _build_pattern(prefix).match
        self._match_suffix: _Matcher = _build_pattern(suffix).fullmatch
        self._known_suffixes = {suffix}
        self._prefix = prefix
