"""Caches work done on a conversation's prefix, so that the next request processes only what is new."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import AnyStr, Generic, TypeVar

import cachetools

_MAX_LENGTH = 16_000_000  # of all prefixes together
_ENTRY_COST = 2_000
_MAX_BRANCHES = 16  # conversations may share an opening, and then diverge

Value = TypeVar("Value")


@dataclass(frozen=True)
class _Entry(Generic[AnyStr, Value]):
    prefix: AnyStr
    value: Value


class PrefixMemo(Generic[AnyStr, Value]):
    """A thread-safe LRU cache of values by prefix. A key identifies a tenant and a conversation's opening."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: cachetools.LRUCache[Hashable, tuple[_Entry[AnyStr, Value], ...]] = cachetools.LRUCache(
            _MAX_LENGTH, lambda entries: sum(len(entry.prefix) + _ENTRY_COST for entry in entries)
        )

    def find(self, key: Hashable, whole: AnyStr, start: int = 0) -> Value | None:
        """Returns the value of the longest cached prefix of `whole[start:]`."""
        with self._lock:
            entries = self._entries.get(key, ())
        fitting = (entry for entry in entries if whole.startswith(entry.prefix, start))
        longest = max(fitting, key=lambda entry: len(entry.prefix), default=None)
        return longest.value if longest else None

    def keep(self, key: Hashable, prefix: AnyStr, value: Value) -> None:
        """Stores the value, and evicts the shorter prefixes that this one extends."""
        with self._lock:
            entries: list[_Entry[AnyStr, Value]] = [_Entry(prefix, value)]
            entries += (entry for entry in self._entries.get(key, ()) if not prefix.startswith(entry.prefix))
            while len(entries) > _MAX_BRANCHES or self._entries.getsizeof(tuple(entries)) > _MAX_LENGTH:
                entries.pop()
            if entries:
                self._entries[key] = tuple(entries)
