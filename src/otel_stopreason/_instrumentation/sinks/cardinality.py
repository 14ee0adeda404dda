"""Bounds the number of series, in the same way for every metrics export method.

A measurement passes two limits: one on the values of each label (`label_limits`), and one on the series of
each metric. A rejected value is counted as `other`. `outcome` and `cause` are never replaced.

At a limit, the least recently used series are removed. Prometheus counts every generation once because:

- A series that has never been collected moves its counts to an `other` series.
- Any other series is removed only after its final value was collected, and its counts do not move.
- The key of such a series is unavailable for `REUSE_DELAY_SECONDS`. If it returned sooner, from zero but
  past its previous value, a query could not detect the reset.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from opentelemetry.trace import SpanContext

from otel_stopreason._generation import Outcome
from otel_stopreason._instrumentation.sinks.label_limits import (
    LABEL_LIMITS,
    LabelValueLimiter,
    sanitize_label_value,
)
from otel_stopreason._instrumentation.sinks.measurements import Measurement
from otel_stopreason._instrumentation.sinks.store import MetricStore, SeriesKey, hash_series_key
from otel_stopreason._protocol.stop_reasons import ReasonOverrides, get_outcome


class SeriesTier(NamedTuple):
    """A level of detail, and the number of series that a metric may have at that level."""

    capacity: float
    kept_labels: frozenset[str]


OTHER = "other"
SERIES_TIERS = (
    SeriesTier(1100, frozenset(LABEL_LIMITS)),
    SeriesTier(300, frozenset({"endpoint", "reason", "cap", "configured_cap", "stopped_at"})),
    SeriesTier(550, frozenset({"endpoint"})),
    SeriesTier(float("inf"), frozenset()),  # At most one series per outcome or cause.
)
"""The total is below the OpenTelemetry SDK's limit of 2,000, above which the SDK drops every label."""
DELIVERY_SECONDS = 900
"""A value counts as collected after this time, even if the store has observed no collection."""
REUSE_DELAY_SECONDS = 900
MAX_RECENT_REMOVALS = 10_000
"""The limit on removals within `REUSE_DELAY_SECONDS`, which bounds the series churn in Prometheus."""

_EVICTION_RATIO = 0.1
"""The fraction of a full tier that is removed at once, which amortizes the sorting and the file rewrite."""
_Scope = tuple[str, str]
"""A label name, and the endpoint if the label's limit is per endpoint."""
_TierKey = tuple[tuple[str, ...], int]


class SeriesLimiter:
    """Writes measurements to a store, within the limits. Requires the store's lock."""

    def __init__(self, store: MetricStore, reason_overrides: ReasonOverrides) -> None:
        self.reason_overrides = reason_overrides
        self._store, self._now = store, 0.0
        self._creation_times: dict[SeriesKey, float] = {}
        """Contains every existing series. The time is zero if another process created it."""
        self._tiers: defaultdict[_TierKey, set[SeriesKey]] = defaultdict(set)
        self._value_limiters: dict[_Scope, LabelValueLimiter] = {}
        self._failed_evictions: dict[_TierKey, tuple[int, float]] = {}

    def advance_clock(self) -> float:
        """Return the Unix time, strictly increasing even if the system clock is coarse or is set back."""
        self._now = max(time.time(), self._now + 1e-6)
        return self._now

    def load_changes(self) -> None:
        """Update the indexes with the series that other processes have added or removed."""
        if (keys := self._store.load_changes()) is not None:
            self._unregister_series(self._creation_times.keys() - keys)
            for key in keys - self._creation_times.keys():
                self._register_series(key, 0)

    def record(self, measurements: Iterable[Measurement], span: SpanContext) -> None:
        """Write the measurements of one event."""
        now, add_measurement = self.advance_clock(), self._store.add
        # An event is one occurrence of a value, and all its measurements get the same decision.
        limited_keys: dict[SeriesKey, SeriesKey] = {}
        admission_decisions: dict[tuple[_Scope, str], bool] = {}
        for metric, labels, value in measurements:
            key = metric.labels, labels
            if key not in self._creation_times:
                if key not in limited_keys:
                    limited_keys[key] = self._allocate_series(self._limit_labels(key, admission_decisions))
                key = limited_keys[key]
            add_measurement(metric, key, value, now, span)

    def _limit_labels(self, key: SeriesKey, admission_decisions: dict[tuple[_Scope, str], bool]) -> SeriesKey:
        """Return `key` with sanitized values, and `other` for each value that its label's limit rejects."""
        labels: list[str] = []
        for name, raw_value in zip(*key, strict=True):
            value = sanitize_label_value(name, raw_value)
            if scope := self._get_scope(name, value, labels[0] if labels else ""):
                if (scope, value) not in admission_decisions:
                    admission_decisions[scope, value] = self._accept_value(scope, value)
                value = value if admission_decisions[scope, value] else OTHER
            labels.append(value)
        return key[0], tuple(labels)

    def _get_scope(self, name: str, value: str, endpoint: str) -> _Scope | None:
        """Return the scope of the limit that applies to `value`, or None if no limit applies."""
        if name not in LABEL_LIMITS or value in ("", OTHER):
            return None
        is_canonical_reason = name == "reason" and value in (value.lower(), value.upper())
        if is_canonical_reason and get_outcome(value, self.reason_overrides) is not Outcome.UNEXPECTED:
            return None
        return name, endpoint if LABEL_LIMITS[name].per_endpoint else ""

    def _accept_value(self, scope: _Scope, value: str) -> bool:
        limiter = self._value_limiters.get(scope)
        if limiter is None or value in limiter.series_by_value:
            return True
        evicted_values = limiter.request_admission(value, self._now)
        if evicted_values:
            keys = [key for old_value in evicted_values for key in limiter.series_by_value[old_value]]
            self._remove_series({key: _replace_labels(key, LABEL_LIMITS.keys() - {scope[0]}) for key in keys})
        return evicted_values is not None

    def _allocate_series(self, key: SeriesKey, *, may_evict: bool = True) -> SeriesKey:
        """Return the most detailed form of `key` that exists or can be created."""
        lower_tiers = iter(SERIES_TIERS[1:])
        while key not in self._creation_times:
            if not self._is_recently_removed(key) and self._reserve_capacity(_get_tier_key(key), may_evict):
                self._register_series(key, self._now)
            else:
                key = _replace_labels(key, next(lower_tiers).kept_labels)
        return key

    def _is_recently_removed(self, key: SeriesKey) -> bool:
        removal_times = self._store.removal_times
        return bool(removal_times) and (
            removal_times.get(hash_series_key(key), 0) > self._now - REUSE_DELAY_SECONDS
        )

    def _reserve_capacity(self, tier_key: _TierKey, may_evict: bool) -> bool:
        """Return whether the tier has capacity for a series, after evicting from it if it is full."""
        keys, index = self._tiers[tier_key], tier_key[1]
        capacity = SERIES_TIERS[index].capacity
        if len(keys) >= capacity and may_evict:
            # After a failure, try again in the next second or after the next collection.
            eviction_attempt_key = int(self._now), self._store.collection_times[-1]
            if self._failed_evictions.get(tier_key) != eviction_attempt_key:
                oldest_keys = sorted(keys, key=self._store.get_last_used)[: int(capacity * _EVICTION_RATIO)]
                kept_labels = SERIES_TIERS[index + 1].kept_labels
                self._remove_series({key: _replace_labels(key, kept_labels) for key in oldest_keys})
                if len(keys) >= capacity:
                    self._failed_evictions[tier_key] = eviction_attempt_key
        return len(keys) < capacity

    def _remove_series(self, fallback_keys: Mapping[SeriesKey, SeriesKey]) -> None:
        """Remove the series that can be removed without a miscount. See the module's docstring."""
        store, now = self._store, self._now
        if not store.can_remove:
            return
        delivery_time = max(store.collection_times[0], now - DELIVERY_SECONDS)
        removal_times = store.removal_times
        expiry_time = now - REUSE_DELAY_SECONDS
        while removal_times and removal_times[oldest_hash := next(iter(removal_times))] <= expiry_time:
            del removal_times[oldest_hash]
        removals: dict[SeriesKey, SeriesKey | None] = {}
        for key, fallback_key in fallback_keys.items():
            if store.get_last_used(key) < delivery_time:
                if len(removal_times) < MAX_RECENT_REMOVALS:
                    removals[key], removal_times[hash_series_key(key)] = None, now
            elif self._creation_times.get(key, 0) >= store.collection_times[-1] and store.can_move(key):
                removals[key] = self._allocate_series(fallback_key, may_evict=False)
        if removals:
            store.remove(removals)
            if store.can_remove:
                self._unregister_series(removals)

    def _register_series(self, key: SeriesKey, creation_time: float) -> None:
        self._tiers[_get_tier_key(key)].add(key)
        for scope, value in self._iterate_limited_values(key):
            if scope not in self._value_limiters:
                limit = LABEL_LIMITS[scope[0]]
                self._value_limiters[scope] = LabelValueLimiter(limit, self._store.get_last_used)
            self._value_limiters[scope].series_by_value.setdefault(value, set()).add(key)
        self._creation_times[key] = creation_time

    def _unregister_series(self, keys: Iterable[SeriesKey]) -> None:
        for key in keys:
            self._creation_times.pop(key, None)
            self._tiers[_get_tier_key(key)].discard(key)
            for scope, value in self._iterate_limited_values(key):
                limiter = self._value_limiters.get(scope)
                if limiter and value in limiter.series_by_value:
                    limiter.series_by_value[value].discard(key)
                    if not limiter.series_by_value[value]:
                        del limiter.series_by_value[value]
                    if not limiter.series_by_value:
                        del self._value_limiters[scope]

    def _iterate_limited_values(self, key: SeriesKey) -> Iterator[tuple[_Scope, str]]:
        for name, value in zip(*key, strict=True):
            if scope := self._get_scope(name, value, key[1][0]):
                yield scope, value


def _replace_labels(key: SeriesKey, kept_labels: Iterable[str]) -> SeriesKey:
    """Return `key` with `other` for each limited label that is not in `kept_labels`."""
    replaced_labels = LABEL_LIMITS.keys() - kept_labels
    return key[0], tuple(
        [OTHER if name in replaced_labels else value for name, value in zip(*key, strict=True)]
    )


def _get_tier_key(key: SeriesKey) -> _TierKey:
    """Return the label names, and the index of the least detailed tier that can represent `key`."""
    specific_labels = {
        name for name, value in zip(*key, strict=True) if value != OTHER and name in LABEL_LIMITS
    }
    return key[0], sum(specific_labels <= tier.kept_labels for tier in SERIES_TIERS) - 1
