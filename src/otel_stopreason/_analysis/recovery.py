"""Follows `retry_of` links to find the truncated generations that a retry or continuation recovered."""

from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Generic, TypeVar

from otel_stopreason._generation import NORMAL_OUTCOMES, TRUNCATED_OUTCOMES, Generation

if TYPE_CHECKING:
    from otel_stopreason._sources.row import Row

T = TypeVar("T")


class _Node(Generic[T]):
    __slots__ = ("has_normal_end", "is_truncated", "item", "parent", "record", "time")

    def __init__(self, record: "Generation | Row", item: T, time: datetime | None) -> None:
        self.record, self.item, self.time = record, item, time
        self.is_truncated = record.outcome in TRUNCATED_OUTCOMES
        self.has_normal_end = record.outcome in NORMAL_OUTCOMES
        """Whether this generation, or one in its chain of retries, has a normal outcome."""
        self.parent: _Node[T] | None = None

    def link_parent(self, parent: "_Node[T]") -> None:
        self.parent = parent
        node: _Node[T] | None = parent
        while self.has_normal_end and node and not node.has_normal_end:
            node.has_normal_end, node = True, node.parent


class RecoveryTracker(Generic[T]):
    """Buffers generations, each with an item of the caller, until their retries have been added.

    A retry links to the latest earlier generation with its id. If the input is not in time order, it links
    to a generation that is added later but has an earlier time.
    """

    def __init__(self) -> None:
        self._buffer: deque[_Node[T]] = deque()
        self._truncated_nodes: dict[str | None, _Node[T]] = {}
        self._unlinked_retries: dict[str | None, _Node[T]] = {}

    def __len__(self) -> int:
        return len(self._buffer)

    def add_item(self, record: "Generation | Row", item: T, time: datetime | None = None) -> None:
        """Buffer `item`, and link `record` to the generation that it retries and to its own retry."""
        node = _Node(record, item, time)
        self._buffer.append(node)
        if record.retry_of:
            if parent := self._truncated_nodes.get(record.retry_of):
                node.link_parent(parent)
            elif time:
                self._unlinked_retries[record.retry_of] = node
        if record.generation_id and node.is_truncated:
            self._truncated_nodes[record.generation_id] = node
            retry = self._unlinked_retries.get(record.generation_id)
            if retry and retry is not node and time and retry.time and time <= retry.time:
                self._unlinked_retries.pop(record.generation_id).link_parent(node)

    def drain_items(self, retained_count: int = 0) -> Iterator[tuple[T, bool]]:
        """Remove all but the last `retained_count` items, and yield each with whether it was recovered."""
        while len(self._buffer) > retained_count:
            node = self._buffer.popleft()
            node.parent = None
            record = node.record
            if self._truncated_nodes.get(record.generation_id) is node:
                del self._truncated_nodes[record.generation_id]
            if self._unlinked_retries.get(record.retry_of) is node:
                del self._unlinked_retries[record.retry_of]
            yield node.item, node.is_truncated and node.has_normal_end


def remove_recovered(generations: Iterable[Generation]) -> list[Generation]:
    """Return `generations` in order, without the truncated ones whose chain of retries ended normally."""
    tracker = RecoveryTracker[Generation]()
    for generation in generations:
        tracker.add_item(generation, generation)
    return [generation for generation, is_recovered in tracker.drain_items() if not is_recovered]
