"""Counts KV cache cells, so that llama.cpp never runs out. A cell holds one token's keys and values."""

from trunkline_inference.core.backend import CacheFull


class CellLedger:
    """Tracks how many cells each slot has reserved (its claim). A cell that forks share counts once."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._claims: dict[int, int] = {}
        # For each pair of slots, in both orders: the length of their shared prefix.
        self._shared: dict[int, dict[int, int]] = {}

    def num_used(self) -> int:
        # Shared prefixes form a tree: a slot adds what lies past its longest match with a lower slot.
        return sum(
            claim - max((count for other, count in self._shared[slot].items() if other < slot), default=0)
            for slot, claim in self._claims.items()
        )

    def num_free(self) -> int:
        return self._capacity - self.num_used()

    def claim(self, slot: int) -> int:
        return self._claims[slot]

    def add(self, slot: int, length: int) -> None:
        """Adds a slot that shares no cells, or raises CacheFull."""
        self._require(length)
        self._claims[slot] = length
        self._shared[slot] = {}

    def add_fork(self, slot: int, source: int, length: int) -> None:
        shared = {other: min(count, length) for other, count in self._shared[source].items()}
        self._claims[slot] = length
        self._shared[slot] = shared | {source: length}
        for other, count in self._shared[slot].items():
            self._shared[other][slot] = count

    def grow(self, slot: int, length: int) -> None:
        if length > self._claims[slot]:
            self._require(length - self._claims[slot])
            self._claims[slot] = length

    def shrink(self, slot: int, length: int) -> None:
        self._claims[slot] = length
        for other, count in self._shared[slot].items():
            self._shared[slot][other] = self._shared[other][slot] = min(count, length)

    def remove(self, slot: int) -> None:
        del self._claims[slot]
        for other in self._shared.pop(slot):
            del self._shared[other][slot]

    def _require(self, num_cells: int) -> None:
        if sum(self._claims.values()) + num_cells <= self._capacity:
            return  # they would fit even if no cell were shared
        if num_cells > (num_free := self.num_free()):
            raise CacheFull(f"The cache has room for {num_free} more tokens, not {num_cells}.")
