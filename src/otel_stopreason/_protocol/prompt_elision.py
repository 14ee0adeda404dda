"""Removes the prompt array from a large request body without parsing it. No setting is inside that array.

The array ends at the first `]` after which the rest of the body continues the top-level object. An earlier
`]` cannot qualify: after one in a nested array the rest has too many closing brackets, and after one in a
string it has an odd number of quotes. Searching for one byte is about 20 times faster than skipping JSON.
"""

import re

import msgspec

from otel_stopreason._protocol.json_decoding import PartialSchema, compile_key_pattern

MIN_BODY_BYTES = 16_384
_MAX_HEAD_BYTES = 4096
_MAX_TAIL_RATIO = 0.25
"""The bytes after the array are parsed twice, so a long tail would cancel the gain."""
_INITIAL_BRACKET_COUNT, _BYTES_PER_BRACKET = 16, 1500
"""The search stops if brackets are more frequent, as in source code, because parsing is then faster."""
# Another member or the end of the body follows, but not the end of a nested object, as in `,"role":"user"},`.
_NEXT_MEMBER_PATTERN = re.compile(
    rb'(?=\s*(?:,\s*"|\}\s*\Z))(?!(?:\s*,\s*"\w{1,32}"\s*:\s*"\w{0,64}"){0,4}\s*\}\s*[,\]}])'
)
_decode_object = msgspec.json.Decoder(PartialSchema).decode


def elide_prompt(body: bytes, prompt_fields: tuple[str, ...]) -> bytes:
    """Return `body` with an empty array under one of `prompt_fields`, or unchanged if that is not cheap."""
    start_match = compile_key_pattern(prompt_fields, rb"\s*\[").search(body, 0, _MAX_HEAD_BYTES)
    if start_match is None or not _is_object((head := body[: start_match.end()]) + b"]}"):
        return body
    bracket_count, index = 0, len(head) - 1
    while (index := body.find(b"]", index + 1)) >= 0:
        if _NEXT_MEMBER_PATTERN.match(body, index + 1):
            is_tail_short = len(body) - index <= len(body) * _MAX_TAIL_RATIO
            return head + body[index:] if is_tail_short and _is_object(b'{"":[' + body[index:]) else body
        bracket_count += 1
        if bracket_count > _INITIAL_BRACKET_COUNT + index // _BYTES_PER_BRACKET:
            break
    return body


def _is_object(data: bytes) -> bool:
    try:
        _decode_object(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return True
