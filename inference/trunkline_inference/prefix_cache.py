"""Which tokens each of the backend's slots holds, and which slot serves a prompt best."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from trunkline_inference.backend import Backend, CacheFull

_T = TypeVar("_T")

# An idle slot is taken over if at most this many of its tokens are lost; otherwise it is forked.
_EXPENDABLE_TOKENS = 16
# A fork takes almost no room in the backend, but its tokens take host memory, and time in every match.
_MAX_IDLE = 256
# Fewer tokens than this are computed again rather than copied from host memory, or waited for.
MIN_WORTHWHILE_TOKENS = 128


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
    """A slot outlives its request. When its room is needed it is parked in host memory, up to a cap.

    Tenants share nothing.
    """

    def __init__(self, backend: Backend, max_parked_bytes: int) -> None:
        self._backend = backend
        self._max_parked_bytes = max_parked_bytes
        self.busy: list[Entry] = []
        # In both, the least recently used comes first.
        self.idle: list[Entry] = []
        self.parked_bytes: dict[Entry, int] = {}

    def match(self, tenant: str, tokens: "array[int]") -> tuple[Entry | None, int]:
        """The entry that best serves these tokens, and how many it has of them.

        The last token never counts, since its logits are needed.
        """
        shared = {
            entry: common_length(entry.tokens, tokens, min(entry.length, len(tokens) - 1))
            for entry in (*self.idle, *self.busy, *self.parked_bytes)
            if entry.tenant == tenant
        }

        def worth(entry: Entry) -> tuple[int, int]:
            return shared[entry] - MIN_WORTHWHILE_TOKENS * (entry in self.parked_bytes), -entry.length

        best = max(shared, key=worth, default=None)
        return (best, shared[best]) if best and worth(best)[0] > 0 else (None, 0)

    def acquire(self, tenant: str, tokens: "array[int]", source: Entry | None, shared: int) -> Entry:
        """Given a `match`, a slot with what can be reused and room for the rest; or raises CacheFull."""
        if source in self.parked_bytes:
            assert source
            self._with_room(lambda: self._backend.unpark(source.slot), spare=source)
            del self.parked_bytes[source]
            self.idle.append(source)
        slot, length = self._branch(source, shared) if source else (self._with_room(self._backend.open), 0)
        entry = Entry(tenant, slot, tokens, length)
        if self._backend.idle_slots_cost_time and not self.busy:
            self._park_idle()
        self.busy.append(entry)
        try:
            self.reserve(entry, len(tokens))
        except CacheFull:
            self.release(entry)
            raise
        return entry

    def reserve(self, entry: Entry, length: int) -> None:
        """Makes room, at the cost of idle slots; or raises CacheFull."""
        self._with_room(lambda: self._backend.reserve(entry.slot, length))

    def release(self, entry: Entry) -> None:
        self.busy.remove(entry)
        entry.length = self._backend.truncate(entry.slot, entry.length)
        if entry.length:
            self.idle.append(entry)
        else:
            self._backend.free(entry.slot)
        if len(self.idle) > _MAX_IDLE:
            self._evict(self.idle[0], spare=None)

    def clear(self) -> None:
        for entries in (self.busy, self.idle, self.parked_bytes):
            for entry in entries:
                self._backend.free(entry.slot)
            entries.clear()

    def _branch(self, source: Entry, shared: int) -> tuple[int, int]:
        if source in self.busy or source.length - shared > _EXPENDABLE_TOKENS:
            try:
                return self._with_room(lambda: self._backend.fork(source.slot, shared), spare=source)
            except CacheFull:
                if source in self.busy:
                    raise
        self.idle.remove(source)
        return source.slot, self._backend.truncate(source.slot, shared)

    def _park_idle(self) -> None:
        """Those that fit without pushing others out."""
        for entry in [entry for entry in self.idle if entry.length > MIN_WORTHWHILE_TOKENS]:
            size = entry.length * self._backend.token_bytes
            if size + sum(self.parked_bytes.values()) <= self._max_parked_bytes:
                self._evict(entry, spare=None)

    def _with_room(self, attempt: Callable[[], _T], spare: Entry | None = None) -> _T:
        while True:
            try:
                return attempt()
            except CacheFull:
                victim = next((entry for entry in self.idle if entry is not spare), None)
                if victim is None:
                    raise
                self._evict(victim, spare)

    def _evict(self, victim: Entry, spare: Entry | None) -> None:
        self.idle.remove(victim)
        size = victim.length * self._backend.token_bytes
        spared = self.parked_bytes.get(spare, 0) if spare else 0
        if victim.length <= MIN_WORTHWHILE_TOKENS or size + spared > self._max_parked_bytes:
            self._backend.free(victim.slot)
            return
        self._drop_parked(self._max_parked_bytes - size, spare)
        self.parked_bytes[victim] = self._backend.park(victim.slot)
        self._drop_parked(self._max_parked_bytes, spare)

    def _drop_parked(self, max_bytes: int, spare: Entry | None) -> None:
        excess = sum(self.parked_bytes.values()) - max_bytes
        for entry in [entry for entry in self.parked_bytes if entry is not spare]:
            if excess <= 0:
                return
            excess -= self.parked_bytes.pop(entry)
            self._backend.free(entry.slot)
