"""Remembers the work on a conversation's start, so that its next turn does only what is new."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import AnyStr, Generic, TypeVar

import cachetools

_MAX_LENGTH = 16_000_000  # of all prefixes together
_ENTRY_COST = 2_000
_BRANCHES = 16  # agents may start alike, and then part

Value = TypeVar("Value")


@dataclass(frozen=True)
class _Entry(Generic[AnyStr, Value]):
    prefix: AnyStr
    value: Value


class PrefixMemo(Generic[AnyStr, Value]):
    """Safe to call from any thread. A key names the tenant and how the conversation opens."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: cachetools.LRUCache[Hashable, tuple[_Entry[AnyStr, Value], ...]] = cachetools.LRUCache(
            _MAX_LENGTH, lambda entries: sum(len(entry.prefix) + _ENTRY_COST for entry in entries)
        )

    def find(self, key: Hashable, whole: AnyStr) -> Value | None:
        """The value of the longest prefix of `whole` that has one."""
        with self._lock:
            entries = self._entries.get(key, ())
        fitting = (entry for entry in entries if whole.startswith(entry.prefix))
        longest = max(fitting, key=lambda entry: len(entry.prefix), default=None)
        return longest.value if longest else None

    def keep(self, key: Hashable, prefix: AnyStr, value: Value) -> None:
        """It takes the place of the prefixes that it extends."""
        with self._lock:
            entries: list[_Entry[AnyStr, Value]] = [_Entry(prefix, value)]
            entries += (entry for entry in self._entries.get(key, ()) if not prefix.startswith(entry.prefix))
            while len(entries) > _BRANCHES or self._entries.getsizeof(tuple(entries)) > _MAX_LENGTH:
                entries.pop()
            if entries:
                self._entries[key] = tuple(entries)
