"""Splits texts into segments of one content type, and draws a fixed-size random sample of each type."""

import json
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

CONTENT_TYPES = ("prose", "code", "json", "non_latin")
PROSE_CONTENT, CODE_CONTENT, JSON_CONTENT, NON_LATIN_CONTENT = CONTENT_TYPES
MAX_SEGMENT_BYTES = 1500  # A token is at least one byte, so a segment fits a context window of 2,048 tokens.

_CODE_FENCE_PATTERN = re.compile(r"^[ \t]*(```+|~~~+(?!~))([^`\n]*)$", re.MULTILINE)
_NON_LATIN_LETTERS_PATTERN = re.compile(r"[^\W\d\x00-\u036f\u1e00-\u1eff]+")
_LETTERS_PATTERN = re.compile(r"[^\W\d_]+")
_CODE_LINE_PATTERN = re.compile(
    r"""[})\]] | </?\w.*>$ | [\w.\[\]]+\ ?[-+:]?=\ ?\S | [\w.]+\(.*\)$ | // | \#! | \#include | @\w
    | (def|class|if|elif|else|for|while|with|try|except|async)\b.*:$
    | (import|return|raise|from\ \S+\ import|SELECT|FROM|WHERE|JOIN|INSERT|UPDATE|CREATE|GROUP|ORDER)\b""",
    re.VERBOSE,
)
_SEGMENT_SEPARATORS = (b"\n\n", b"\n", b". ", "。".encode(), b" ", b",")

Segment = tuple[str, str]
"""A content type and a text of at most `MAX_SEGMENT_BYTES`."""


@dataclass
class Stratum:
    """The sampled texts of one content type, and the totals of all its segments."""

    texts: list[str] = field(default_factory=list)
    segment_count: int = 0
    character_count: int = 0


def sample_segments(segments: Iterable[Segment], sample_size: int) -> dict[str, Stratum]:
    """Return a reservoir sample per content type. The seed is fixed, so equal input gives an equal sample."""
    rng = random.Random(0)
    strata = {content_type: Stratum() for content_type in CONTENT_TYPES}
    for content_type, text in segments:
        stratum = strata[content_type]
        stratum.segment_count += 1
        stratum.character_count += len(text)
        if stratum.segment_count <= sample_size:
            stratum.texts.append(text)
        elif (index := rng.randrange(stratum.segment_count)) < sample_size:
            stratum.texts[index] = text
    return {content_type: stratum for content_type, stratum in strata.items() if stratum.segment_count}


def split_segments(text: str, is_source_code: bool = False) -> Iterator[Segment]:
    """Split `text` at Markdown code fences and by size, and classify each part."""
    for section, is_code in [(text, True)] if is_source_code else _split_at_fences(text):
        content_type = JSON_CONTENT if _is_json(section) else CODE_CONTENT if is_code else None
        for segment_text in _split_by_size(section):
            yield content_type or _detect_content_type(segment_text), segment_text


def _split_at_fences(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each section and whether it is fenced. A truncated response may lack the closing fence."""
    start_offset, opening_fence = 0, ""
    for fence_match in _CODE_FENCE_PATTERN.finditer(text) if "```" in text or "~~~" in text else ():
        if not opening_fence or (fence_match[1].startswith(opening_fence) and not fence_match[2].strip()):
            yield text[start_offset : fence_match.start()], bool(opening_fence)
            start_offset, opening_fence = fence_match.end(), "" if opening_fence else fence_match[1]
    yield text[start_offset:], bool(opening_fence)


def _is_json(text: str) -> bool:
    """Return whether `text` parses as a JSON container, or starts like one that was truncated."""
    if re.match(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:', text):
        return True
    try:
        return text.lstrip().startswith(("[", "{")) and json.loads(text) is not None
    except (ValueError, RecursionError):
        return False


def _detect_content_type(text: str) -> str:
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    if sum(line[-1] in ";{}([" or bool(_CODE_LINE_PATTERN.match(line)) for line in lines) > 0.3 * len(lines):
        return CODE_CONTENT
    if text.isascii():
        return PROSE_CONTENT
    non_latin_count = _count_matched_characters(_NON_LATIN_LETTERS_PATTERN, text)
    letter_count = _count_matched_characters(_LETTERS_PATTERN, text)
    return NON_LATIN_CONTENT if non_latin_count > 0.3 * letter_count else PROSE_CONTENT


def _count_matched_characters(pattern: re.Pattern[str], text: str) -> int:
    return sum(map(len, pattern.findall(text)))


def _split_by_size(text: str) -> Iterator[str]:
    encoded_text, start_offset = text.encode(errors="replace"), 0
    while start_offset < len(encoded_text):
        end_offset = start_offset + MAX_SEGMENT_BYTES
        if end_offset < len(encoded_text):
            for separator in _SEGMENT_SEPARATORS:
                index = encoded_text.rfind(separator, start_offset + MAX_SEGMENT_BYTES // 2, end_offset)
                if index >= 0:
                    end_offset = index + len(separator)
                    break
            while encoded_text[end_offset] & 0xC0 == 0x80:  # UTF-8 continuation byte
                end_offset -= 1
        # Chat templates strip whitespace and counting endpoints do not, so strip it for both.
        if segment_text := encoded_text[start_offset:end_offset].decode().strip():
            yield segment_text
        start_offset = end_offset
