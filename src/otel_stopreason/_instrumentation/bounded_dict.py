"""Bounds the size of an `OrderedDict`."""

from collections import OrderedDict
from typing import Any


def insert_bounded(entries: OrderedDict[Any, Any], key: object, value: object, max_size: int) -> None:
    """Insert `value` unless `key` is present, and evict the oldest entry if `max_size` is exceeded."""
    entries.setdefault(key, value)
    if len(entries) > max_size:
        entries.popitem(last=False)
