"""Which tokens each of the backend's slots holds, and which slot serves a prompt best."""

from array import array
from dataclasses import dataclass

import numpy as np

from trunkline_inference.backend import Backend, CacheFull

# An idle slot is taken over if at most this many of its tokens are lost; otherwise it is forked.
_EXPENDABLE_TOKENS = 16


def common_length(first: "array[int]", second: "array[int]", limit: int) -> int:
    """How many leading tokens the two share, up to the limit."""
    length = min(len(first), len(second), limit)
    differs = np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    return int(differs.argmax()) if differs.any() else length


@dataclass(eq=False)
class Entry:
    """A slot, which holds `tokens[:length]`."""

    tenant: str
    slot: int
    tokens: "array[int]"
    length: int


class PrefixCache:
    """A slot outlives its request, until its room is needed. Tenants share nothing."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.busy: list[Entry] = []
        self.idle: list[Entry] = []  # the least recently used first

    def match(self, tenant: str, tokens: "array[int]") -> tuple[Entry | None, int]:
        """The entry that shares the most with these tokens, and how much.

        The last token never counts, since its logits are needed.
        """
        shared = {
            entry: common_length(entry.tokens, tokens, min(entry.length, len(tokens) - 1))
            for entry in (*self.idle, *self.busy)
            if entry.tenant == tenant
        }
        best = max(shared, key=lambda entry: (shared[entry], -entry.length), default=None)
        return (best, shared[best]) if best and shared[best] else (None, 0)

    def acquire(self, tenant: str, tokens: "array[int]") -> Entry:
        """A slot with as many of these tokens as can be reused, and room for all; or raises CacheFull."""
        slot, length = self._find_slot(tenant, tokens)
        entry = Entry(tenant, slot, tokens, length)
        self.busy.append(entry)
        try:
            self.reserve(entry, len(tokens))
        except CacheFull:
            self.release(entry)
            raise
        return entry

    def reserve(self, entry: Entry, length: int) -> None:
        """Makes room, at the cost of idle slots; or raises CacheFull."""
        while True:
            try:
                return self._backend.reserve(entry.slot, length)
            except CacheFull:
                if not self._evict():
                    raise

    def release(self, entry: Entry) -> None:
        self.busy.remove(entry)
        entry.length = self._backend.truncate(entry.slot, entry.length)
        if entry.length:
            self.idle.append(entry)
        else:
            self._backend.free(entry.slot)

    def _find_slot(self, tenant: str, tokens: "array[int]") -> tuple[int, int]:
        source, shared = self.match(tenant, tokens)
        may_take_over = source in self.idle
        while not (source and may_take_over and source.length - shared <= _EXPENDABLE_TOKENS):
            try:
                return self._backend.fork(source.slot, shared) if source else (self._backend.open(), 0)
            except CacheFull:
                if self._evict(spare=source):
                    continue
                if not may_take_over:
                    raise
                break
        assert source
        self.idle.remove(source)
        return source.slot, self._backend.truncate(source.slot, shared)

    def _evict(self, spare: Entry | None = None) -> bool:
        victim = next((entry for entry in self.idle if entry is not spare), None)
        if victim:
            self.idle.remove(victim)
            self._backend.free(victim.slot)
        return victim is not None
