"""Decides which values of a label get their own series, so that one-off values cannot evict the others."""

import re
from collections.abc import Callable
from typing import NamedTuple

from otel_stopreason._instrumentation.sinks.store import SeriesKey


class LabelLimit(NamedTuple):
    """The limits on the number of values of one label."""

    soft_limit: int
    """While fewer values than this are active, a new value is accepted on its first occurrence."""
    hard_limit: int
    """At this value count, a new value evicts the least recently used value."""
    per_endpoint: bool = True


LABEL_LIMITS = {
    "endpoint": LabelLimit(200, 250, per_endpoint=False),
    "provider": LabelLimit(15, 25),
    "model": LabelLimit(30, 50),
    "prompt_version": LabelLimit(20, 40),
    "reason": LabelLimit(20, 50, per_endpoint=False),
    "cap": LabelLimit(10, 30),
    "configured_cap": LabelLimit(10, 30),
    "stopped_at": LabelLimit(5, 25),
}
MAX_VALUE_LENGTH = 200
ACTIVE_SECONDS = 3600
"""A value is active if it was used within this time."""

_MAX_CANDIDATES = 128
_RECOUNT_INTERVAL_SECONDS = 60
_UNSAFE_REASON_CHARACTER_PATTERN = re.compile(r"[^\w .:/-]")


def sanitize_label_value(name: str, value: str) -> str:
    """Return `value` truncated to `MAX_VALUE_LENGTH` and safe to export."""
    value = value[:MAX_VALUE_LENGTH]
    if name == "reason":  # The value is provider-controlled, and alert notifications render it as markup.
        return _UNSAFE_REASON_CHARACTER_PATTERN.sub("_", value)
    # A lone surrogate would make every later scrape or export fail.
    return value if value.isascii() else value.encode(errors="replace").decode()


class LabelValueLimiter:
    """Tracks the values of one label, for one endpoint if the limit is per endpoint."""

    def __init__(self, limit: LabelLimit, get_series_last_used: Callable[[SeriesKey], float]) -> None:
        self.series_by_value: dict[str, set[SeriesKey]] = {}
        """The existing series that have each value. Maintained by the caller."""
        self._limit, self._get_series_last_used = limit, get_series_last_used
        self._candidates: dict[int, tuple[int, float]] = {}
        """The occurrence count and first time of each rejected value, by its hash."""
        self._latest_new_value: tuple[str, float] | None = None
        self._active_count, self._next_recount_time = 0, 0.0

    def request_admission(self, value: str, now: float) -> list[str] | None:
        """Return the values to evict so that the new `value` can be accepted, or None to reject it."""
        occurrence_count, first_time = self._candidates.pop(hash(value), (0, now))
        required_count = self._get_required_occurrences(now)
        self._latest_new_value = value, now
        if occurrence_count + 1 < required_count:
            if len(self._candidates) >= _MAX_CANDIDATES:
                self._candidates.clear()
            self._candidates[hash(value)] = occurrence_count + 1, first_time
            return None
        evicted_values = []
        if (excess_count := len(self.series_by_value) + 1 - self._limit.hard_limit) > 0:
            evicted_values = sorted(self.series_by_value, key=self._get_last_used)[:excess_count]
            if self._get_last_used(evicted_values[-1]) >= first_time:
                return None  # The eviction candidate is in use concurrently with `value`.
        self._next_recount_time = 0
        return evicted_values

    def _get_required_occurrences(self, now: float) -> int:
        soft_limit, hard_limit, _ = self._limit
        if len(self.series_by_value) < soft_limit or self._latest_new_value is None:
            return 1
        # Successive values, such as prompt versions, are each used again before the next one appears.
        latest_value, latest_time = self._latest_new_value
        if self._get_last_used(latest_value) > latest_time:
            return 1
        if now >= self._next_recount_time:
            self._next_recount_time = now + _RECOUNT_INTERVAL_SECONDS
            last_used_times = map(self._get_last_used, self.series_by_value)
            self._active_count = sum(last_used > now - ACTIVE_SECONDS for last_used in last_used_times)
        # Each further value requires one more occurrence, so random values soon stop qualifying.
        return 2 + min(self._active_count, hard_limit) - soft_limit

    def _get_last_used(self, value: str) -> float:
        return max(map(self._get_series_last_used, self.series_by_value.get(value, ())), default=0)
