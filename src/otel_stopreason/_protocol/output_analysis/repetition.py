"""Detects that a truncated output ends in a loop."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise

TAIL_LENGTH = 4096
"""The number of characters at the end of an output that `ends_in_loop` needs."""

_PROBE_LENGTH = 24
_MAX_PERIOD_CANDIDATES = 24
_LOOP_THRESHOLDS = ((2, 320), (3, 120), (8, 64))
"""Pairs of minimum repetition count and minimum total size in UTF-8 bytes. One pair must be met."""
_MIN_NONLETTER_LOOP_BYTES = 256
"""Horizontal rules, padding and arrays of zeros below this size are not classified as loops."""
_PROSE_WINDOW_LENGTH = 160
_STRUCTURED_WINDOW_LENGTH = 400
"""The window length for JSON, tables and code, which have long runs of boilerplate."""
_PHRASE_LENGTH = 4
_PHRASE_COUNTS = ((0.15, 2), (0.5, 3))
"""Pairs of a quantile of the window's phrases and the minimum number of occurrences at that quantile."""

# The number of a list item or heading that has words after it: "12. Text", "**Step 12:** Text".
_ITEM_NUMBER = re.compile(r"\n([ #*(\[]{0,8}(?:[^\W\d]{1,10} )?)\d{1,4}(?=[.):\]*]\W{0,8}[^\W\d])")
# Scripts from U+2E80 on are written without spaces, so each character counts as a word.
_WORD_PATTERN = re.compile(r"[^\W_\u2e80-\uffff]+|[^\W_]")
_STRUCTURED_TEXT_PATTERN = re.compile(r'[{}|=<>\t]|":|",\n|,\w|\n  ')
_REPEATED_NAME_PART = re.compile(r"(_[A-Za-z]{2,16})\1\1")
_LETTER_PATTERN = re.compile(r"[^\W\d_]")


def ends_in_loop(tail: str) -> bool:
    """Return whether `tail`, the end of one channel of an output, repeats itself up to its last character.

    List item numbers are ignored. All other numbers count as content, so table rows and JSON records that
    differ only in their numbers are not a loop.
    """
    # A truncation can split a multi-byte character or an item number.
    text = _ITEM_NUMBER.sub(lambda match: f"\n{match[1]}0", tail[-TAIL_LENGTH:].rstrip("\ufffd"))
    last_line_start = text.rfind("\n") + 1
    if len(text) - last_line_start < _PROBE_LENGTH and _has_periodic_suffix(text[:last_line_start]):
        return True
    return _has_periodic_suffix(text) or _ends_in_repeated_phrases(text) or _ends_in_growing_names(text)


def _has_periodic_suffix(text: str) -> bool:
    """Try each distance at which the last characters occur earlier as the period of a loop."""
    probe_text, search_end = text[-_PROBE_LENGTH:], len(text) - 1
    for _ in range(_MAX_PERIOD_CANDIDATES):
        if search_end < 0 or (index := text.rfind(probe_text, 0, search_end)) < 0:
            break
        period_length = len(text) - len(probe_text) - index
        suffix = text[-period_length - _measure_common_suffix(text, text[:-period_length]) :]
        suffix_bytes = len(suffix.encode(errors="replace"))
        if (_LETTER_PATTERN.search(suffix) or suffix_bytes >= _MIN_NONLETTER_LOOP_BYTES) and any(
            len(suffix) >= min_repetitions * period_length and suffix_bytes >= min_size
            for min_repetitions, min_size in _LOOP_THRESHOLDS
        ):
            return True
        search_end = index + len(probe_text) - 1
    return False


def _measure_common_suffix(first_text: str, second_text: str) -> int:
    """Return the length of the longest common suffix, by binary search."""
    lower_bound, upper_bound = 0, min(len(first_text), len(second_text))
    while lower_bound < upper_bound:
        midpoint = (lower_bound + upper_bound + 1) // 2
        lower_bound, upper_bound = (
            (midpoint, upper_bound)
            if first_text.endswith(second_text[-midpoint:])
            else (lower_bound, midpoint - 1)
        )
    return lower_bound


def _ends_in_repeated_phrases(text: str) -> bool:
    """Detect a loop with no fixed period: the text ends with no new word, in recurring phrases.

    Records, table rows and code also repeat phrases, but each one introduces a new name or number.
    """
    # A fast path for most outputs: a word that is new in the shortest window is new in every window.
    if _has_new_word(text, _PROSE_WINDOW_LENGTH):
        return False
    is_structured = _STRUCTURED_TEXT_PATTERN.search(text[-_PROSE_WINDOW_LENGTH:])
    min_length = _STRUCTURED_WINDOW_LENGTH if is_structured else _PROSE_WINDOW_LENGTH
    previous_index = text.rfind(text[-_PROBE_LENGTH:], 0, len(text) - 1)
    # The window covers at least one recurrence, so that it includes the varying field of a long record.
    window_length = max(min_length, len(text) - previous_index if previous_index >= 0 else 0)
    if _has_new_word(text, window_length):
        return False
    window_words = list(_iterate_complete_words(text[-window_length:]))
    if sum(map(str.isalpha, window_words)) < _PHRASE_LENGTH:
        return False
    words = _WORD_PATTERN.findall(text)[:-1]
    if not set(window_words) <= set(words[: -len(window_words)]):
        return False
    phrases = list(zip(*(words[offset:] for offset in range(_PHRASE_LENGTH)), strict=False))
    phrase_counts, window_phrases = Counter(phrases), phrases[-len(window_words) :]
    if any(phrase_counts[phrase] == 1 and any(map(str.isdigit, phrase)) for phrase in window_phrases):
        return False  # A new permutation of earlier numbers is not a loop.
    window_counts = sorted(phrase_counts[phrase] for phrase in window_phrases)
    return all(
        window_counts[int(quantile * len(window_counts))] >= min_count
        for quantile, min_count in _PHRASE_COUNTS
    )


def _has_new_word(text: str, window_length: int) -> bool:
    preceding_text = text[:-window_length]
    return not all(map(preceding_text.__contains__, _iterate_complete_words(text[-window_length:])))


def _iterate_complete_words(text: str) -> Iterator[str]:
    """Yield the words of `text` except the first and the last, which may be partial."""
    for match, _ in pairwise(islice(_WORD_PATTERN.finditer(text), 1, None)):
        yield match[0]


def _ends_in_growing_names(text: str) -> bool:
    """Detect keys or identifiers that grow on each line: `rate_min_min_min`, `rate_min_min_min_min`."""
    return len(_REPEATED_NAME_PART.findall(text[-_PROSE_WINDOW_LENGTH:])) >= 2
