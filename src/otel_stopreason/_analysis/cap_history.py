"""Detects that an endpoint's sent cap was lowered, from the times at which each cap was sent.

A cap was lowered if it replaced a higher one. Caps that alternate, or that take many values, vary per
request by design.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

import msgspec

from otel_stopreason._analysis.limit_detection import SIGNIFICANCE_LEVEL
from otel_stopreason._analysis.statistics import compute_log_combinations
from otel_stopreason._errors import sanitize_text

MAX_TIME_SAMPLES = 128
MAX_FIXED_CAPS = 5
MIN_FIXED_CAP_RATIO = 0.9
"""Caps vary per request if the `MAX_FIXED_CAPS` most frequent ones cover less than this ratio of requests."""
MIN_REQUEST_COUNT = 3
MAX_OUTLIER_RATIO = 0.05
"""The ratio of requests that may contradict the order of two caps, such as a manual test of the new one."""


class Timeline:
    """The count and time range of some requests, with a systematic sample of their times."""

    __slots__ = ("_next_sample_count", "_stride", "count", "first_time", "last_time", "samples")

    def __init__(self, time: datetime) -> None:
        self.first_time = self.last_time = time
        self.count = 0
        self.samples: list[datetime] = []
        self._stride = self._next_sample_count = 1

    def add_time(self, time: datetime, weight: int) -> None:
        """Record `weight` requests at `time`."""
        if time > self.last_time:
            self.last_time = time
        elif time < self.first_time:
            self.first_time = time
        self.count += weight
        while self.count >= self._next_sample_count:
            self.samples.append(time)
            if len(self.samples) == MAX_TIME_SAMPLES:
                del self.samples[::2]
                self._stride *= 2
            self._next_sample_count += self._stride

    def get_weighted_samples(self) -> list[tuple[datetime, int]]:
        """Return each sampled time with the number of requests that it represents."""
        return [(sample_time, self._stride) for sample_time in self.samples]


class CapUsage(NamedTuple):
    """The requests of one endpoint that had the same cap, model and prompt version."""

    cap: int
    model: str | None
    prompt_version: str | None
    timeline: Timeline


class CapReduction(msgspec.Struct, frozen=True):
    """The replacement of `old_cap` by the lower `new_cap`."""

    old_cap: int
    new_cap: int
    time: datetime
    """The time at which `new_cap` was first sent."""
    restored_time: datetime | None
    """The time at which `new_cap` was last sent, if `old_cap` was sent again afterward."""
    model: str | None
    """The model that `new_cap` was first sent to, if `old_cap` was not sent to it before."""
    prompt_version: str | None
    """The prompt version first sent with `new_cap`, if it was not sent with `old_cap` before."""
    old_count: int
    """The approximate number of requests with `old_cap` before `time`."""
    new_count: int
    suspected: bool = False
    """Whether the two caps may belong to different jobs, because the generations have no endpoint."""


class _CapRequests:
    """Supports time-range queries over a list of `CapUsage` objects with the same cap."""

    def __init__(self, usages: list[CapUsage]) -> None:
        self.usages = usages
        self.count = sum(usage.timeline.count for usage in usages)
        self.samples = sorted(sample for usage in usages for sample in usage.timeline.get_weighted_samples())
        self.max_count_error = max((weight - 1 for _, weight in self.samples), default=0)

    @property
    def first_time(self) -> datetime:
        return min(usage.timeline.first_time for usage in self.usages)

    @property
    def last_time(self) -> datetime:
        return max(usage.timeline.last_time for usage in self.usages)

    def count_in_range(self, start: datetime | None, end: datetime | None) -> int:
        """Return the approximate number of requests strictly between two times. None means unbounded."""
        return sum(
            weight
            for sample_time, weight in self.samples
            if (not start or start < sample_time) and (not end or sample_time < end)
        )

    def find_time(self, rank: float) -> datetime:
        """Return the approximate time by which `rank` requests were sent."""
        for sample_time, weight in self.samples:
            if (rank := rank - weight) <= 0:
                return sample_time
        return self.samples[-1][0]

    def select_variants(self, other: "_CapRequests") -> "_CapRequests":
        """Return the requests whose model and prompt version also occur in `other`."""
        variants = {(usage.model, usage.prompt_version) for usage in other.usages}
        return _CapRequests(
            [usage for usage in self.usages if (usage.model, usage.prompt_version) in variants]
        )


def find_cap_reductions(usages: Iterable[CapUsage]) -> list[CapReduction]:
    """Return the reductions in the usages of one endpoint, in time order. Caps below 1 are sentinels."""
    usages_by_cap: dict[int, list[CapUsage]] = defaultdict(list)
    for usage in usages:
        usages_by_cap[usage.cap].append(usage)
    counts_by_cap = {cap: sum(usage.timeline.count for usage in usages_by_cap[cap]) for cap in usages_by_cap}
    sent_caps = (cap for cap in counts_by_cap if cap > 0)
    caps = sorted(sent_caps, key=counts_by_cap.__getitem__, reverse=True)[:MAX_FIXED_CAPS]
    covered_count = sum(counts_by_cap[cap] for cap in caps)
    if len(caps) < 2 or covered_count < MIN_FIXED_CAP_RATIO * sum(counts_by_cap.values()):
        return []
    requests_by_cap = {
        cap: _CapRequests(usages_by_cap[cap]) for cap in caps if counts_by_cap[cap] >= MIN_REQUEST_COUNT
    }
    reductions = (_find_reduction(cap, requests_by_cap) for cap in requests_by_cap)
    return sorted(filter(None, reductions), key=lambda reduction: reduction.time)


def find_raised_cap(timelines: Mapping[tuple[int, str | None], Timeline], old_cap: int) -> int | None:
    """Return the higher cap that replaced `old_cap` in `timelines`, whose keys are cap and prompt version."""
    usages_by_cap: dict[int, list[CapUsage]] = defaultdict(list)
    for (cap, prompt_version), timeline in timelines.items():
        usages_by_cap[cap].append(CapUsage(cap, None, prompt_version, timeline))
    if old_cap not in usages_by_cap:
        return None
    old_requests = _CapRequests(usages_by_cap[old_cap])
    last_time = old_requests.last_time
    successor_requests = [_CapRequests(usages_by_cap[cap]) for cap in usages_by_cap if cap > old_cap]
    new_requests = max(
        successor_requests, key=lambda requests: requests.count_in_range(last_time, None), default=None
    )
    if new_requests is None or new_requests.count_in_range(last_time, None) < MIN_REQUEST_COUNT:
        return None
    is_replaced = _is_replaced(
        old_requests,
        new_requests,
        new_requests.first_time,
        new_requests.last_time,
        SIGNIFICANCE_LEVEL / len(successor_requests),
    )
    return new_requests.usages[0].cap if is_replaced else None


def _find_reduction(new_cap: int, requests: dict[int, _CapRequests]) -> CapReduction | None:
    """Return the reduction to `new_cap`, if the cap that it replaced is higher."""
    new_requests = requests[new_cap]
    significance_level = SIGNIFICANCE_LEVEL / max(1, math.comb(len(requests), 2))  # Bonferroni correction.
    last_time = new_requests.last_time
    early_times = [
        sample_time
        for sample_time, _ in new_requests.samples[: 1 + int(len(new_requests.samples) * MAX_OUTLIER_RATIO)]
    ]
    for start_time in dict.fromkeys([new_requests.first_time, *early_times]):
        last_use_times = {
            cap: old_requests.find_time(old_requests.count_in_range(None, start_time))
            for cap, old_requests in requests.items()
            if cap != new_cap
            and _is_replaced(old_requests, new_requests, start_time, last_time, significance_level)
        }
        if not last_use_times:
            continue
        last_use_times = _exclude_parallel_caps(last_use_times, requests, new_requests, start_time)
        old_cap = max(last_use_times, key=last_use_times.__getitem__)
        old_requests = requests[old_cap]
        old_count = old_requests.count_in_range(None, start_time)
        old_median_time = old_requests.find_time(old_count / 2)
        has_alternated = any(
            last_use_time > old_median_time for cap, last_use_time in last_use_times.items() if cap != old_cap
        )
        if old_cap < new_cap or has_alternated:
            return None
        earlier_usages = [usage for usage in old_requests.usages if usage.timeline.first_time < start_time]
        first_usage = min(
            (usage for usage in new_requests.usages if usage.timeline.last_time >= start_time),
            key=lambda usage: usage.timeline.first_time,
        )
        is_restored = (
            old_requests.select_variants(new_requests).count_in_range(last_time, None) >= MIN_REQUEST_COUNT
        )
        return CapReduction(
            old_cap,
            new_cap,
            start_time,
            restored_time=last_time if is_restored else None,
            model=_get_new_name(first_usage.model, [usage.model for usage in earlier_usages]),
            prompt_version=_get_new_name(
                first_usage.prompt_version, [usage.prompt_version for usage in earlier_usages]
            ),
            old_count=old_count,
            new_count=new_requests.count,
        )
    return None


def _exclude_parallel_caps(
    last_use_times: dict[int, datetime],
    requests: dict[int, _CapRequests],
    new_requests: _CapRequests,
    start: datetime,
) -> dict[int, datetime]:
    """Return `last_use_times` without the caps that other variants send before and after `start`.

    They are removed only if a concurrently sent cap has ceased: `new_requests` replaced that cap.
    """
    median_time = new_requests.find_time(new_requests.count / 2)
    continuing_requests = [
        requests[cap] for cap in last_use_times if requests[cap].count_in_range(median_time, None)
    ]
    continuing_times = [
        old_requests.find_time(old_requests.count_in_range(None, start) / 2)
        for old_requests in continuing_requests
    ]
    ceased_caps = {
        cap: last_use_time
        for cap, last_use_time in last_use_times.items()
        if requests[cap] not in continuing_requests
        and all(last_use_time > continuing_time for continuing_time in continuing_times)
    }
    return ceased_caps if continuing_requests and ceased_caps else last_use_times


def _is_replaced(
    old_requests: _CapRequests,
    new_requests: _CapRequests,
    start: datetime,
    end: datetime,
    significance_level: float,
) -> bool:
    """Return whether `old_requests` preceded `start`, then ceased for the variants of `new_requests`.

    Other models and prompt versions may keep the old cap, as in a canary release.
    """
    # Both counts are adjusted by their sampling error, in the direction that weakens the evidence.
    earlier_count = old_requests.count_in_range(None, start) - old_requests.max_count_error
    outlier_count = (
        new_requests.count_in_range(None, start) + new_requests.max_count_error
        if start > new_requests.first_time
        else 0
    )
    if (
        earlier_count < MIN_REQUEST_COUNT
        or outlier_count / new_requests.count > earlier_count / old_requests.count / 5
    ):
        return False
    # The hypergeometric probability that a random order of both sets begins with these counts.
    log_probability = (
        compute_log_combinations(old_requests.count, earlier_count)
        + compute_log_combinations(new_requests.count, outlier_count)
        - compute_log_combinations(old_requests.count + new_requests.count, earlier_count + outlier_count)
    )
    if log_probability > math.log(significance_level):
        return False
    concurrent_requests = old_requests.select_variants(new_requests)
    return (
        concurrent_requests.count_in_range(start, end) <= earlier_count / 2
        and concurrent_requests.count_in_range(new_requests.find_time(new_requests.count / 2), end)
        <= new_requests.count / 100
    )


def _get_new_name(name: str | None, earlier_names: list[str | None]) -> str | None:
    return sanitize_text(name) if name and name not in earlier_names else None
