"""The prefix cache: tracks the tokens in each KV cache slot, and finds the best slot for a prompt."""

import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from trunkline_inference.core.backend import Backend, Bytes, CacheFull, UnusableState, abilities_of
from trunkline_inference.core.sequence import Outlook, SequenceState
from trunkline_inference.kv_cache.disk_cache import DiskCache, DiskMatch, SavedFile
from trunkline_inference.kv_cache.prefix import (
    MIN_WORTHWHILE_TOKENS,
    CheckpointPositions,
    Prefix,
    checkpoints_to_keep,
)
from trunkline_inference.kv_cache.retention import Worth, worth_of

_T = TypeVar("_T")

# An idle slot is taken over if at most this many of its tokens are lost; otherwise it is forked.
EXPENDABLE_TOKENS = 16
# A fork takes almost no room in the backend, but its tokens take host memory, and time in every match.
_MAX_IDLE = 256
# The checkpoints per slot to assume for a backend that drops them by itself.
_ASSUMED_CHECKPOINTS = 8


@dataclass(eq=False)
class CacheEntry(Prefix):
    """A prefix that occupies one of the backend's slots, on the device or swapped out."""

    slot: int
    outlook: Outlook
    # In a forecast, the tokens from here on were prefilled while idle, and no request has used them yet.
    unused_from: int
    used_at: float = field(default_factory=time.time)
    origin: SavedFile | None = None  # the file that it was loaded from
    keeps_tail: bool = True  # see SequenceState

    @classmethod
    def of(
        cls, sequence: SequenceState, length: int, checkpoints: CheckpointPositions | None, slot: int
    ) -> "CacheEntry":
        return cls(
            sequence.tenant,
            sequence.tokens,
            length,
            checkpoints,
            slot,
            sequence.outlook,
            length,
            records=sequence.records,
            user_starts=sequence.checkpoint_positions,
            stable_length=sequence.stable_length,
            opening_length=sequence.opening_length,
            keeps_tail=sequence.keeps_tail,
        )

    @property
    def worth(self) -> Worth:
        return worth_of(self.outlook, self.used_at)

    def claim_unused(self, length: int) -> int:
        """Returns how many of the first `length` tokens come from idle prefill. Each is claimed once."""
        count = max(length - self.unused_from, 0) if self.outlook.is_forecast else 0
        self.unused_from += count
        return count


@dataclass(frozen=True)
class PrefixMatch:
    """The result of looking up a prompt in the prefix cache."""

    source: CacheEntry | None = None  # the best cached sequence to start from
    num_reusable_tokens: int = 0  # tokens of `source` that need no prefill
    num_common_tokens: int = 0  # longest prefix shared with any entry, reusable or not
    diverges: bool = False  # that entry continues with other tokens than the prompt


class PrefixCache:
    """Keeps each slot's KV cache after its request ends, for later prompts of the same tenant.

    When the device is full, slots are swapped to host memory, and from there go to disk: those of the least
    `Worth` first, and of those the least recently used. A forecast gets only room that no turn needs.
    """

    def __init__(self, backend: Backend, max_swapped_bytes: int, disk: DiskCache | None = None) -> None:
        abilities = abilities_of(backend)
        self._backend = backend
        self._storage = abilities.storage
        self._checkpoints = abilities.checkpoints
        self._max_checkpoints = (
            abilities.checkpoints.max_checkpoints if abilities.checkpoints else _ASSUMED_CHECKPOINTS
        )
        self._max_swapped_bytes = max_swapped_bytes
        self._disk = disk
        self.busy: list[CacheEntry] = []  # those of running sequences
        # Unused entries, on the device and swapped out. In both, the least recently used comes first.
        self.idle: list[CacheEntry] = []
        self.swapped_bytes: dict[CacheEntry, int] = {}
        self._serves_forecast = False  # whom the latest `acquire` was for, since a forecast runs alone

    def match(self, tenant: str, tokens: "array[int]") -> PrefixMatch:
        """Finds the entry that saves the most prefill.

        A swap must pay for itself, unless the prompt repeats or continues the entry's own. So a turn loses no
        token when a forecast has moved its KV cache to host memory.
        """
        entries = [entry for entry in (*self.idle, *self.busy, *self.swapped_bytes) if entry.tenant == tenant]
        if not entries:
            return PrefixMatch()
        common = {entry: entry.num_common_tokens(tokens) for entry in entries}

        def score(entry: CacheEntry) -> tuple[int, bool, int]:
            is_swapped = entry in self.swapped_bytes
            swap_in_cost = MIN_WORTHWHILE_TOKENS * (is_swapped and common[entry] < entry.stable_length)
            return entry.reusable_length(common[entry]) - swap_in_cost, not is_swapped, -entry.length

        best = max(entries, key=score)
        nearest = max(entries, key=lambda entry: (common[entry], -entry.length))
        diverges = common[nearest] < min(nearest.length - EXPENDABLE_TOKENS, len(tokens) - 1)
        if score(best)[0] <= 0:
            return PrefixMatch(None, 0, common[nearest], diverges)
        return PrefixMatch(best, best.reusable_length(common[best]), common[nearest], diverges)

    def acquire(self, sequence: SequenceState, match: PrefixMatch) -> CacheEntry:
        """Returns a slot with the matched prefix, and room reserved for the rest. Raises CacheFull."""
        source, self._serves_forecast = match.source, sequence.outlook.is_forecast
        if not self._serves_forecast:
            self._supersede(sequence.outlook, source)
        clears_device = self._backend.idle_slots_cost_time and not self.busy
        # A prefix that is swapped in behind others leaves a hole when they go, which slows every later pass.
        if clears_device:
            self._swap_out_idle(keep=source)
        try:
            slot, length = self._branch(source, match.num_reusable_tokens) if source else self._open()
        finally:
            self._drop_swapped(self._max_swapped_bytes)
        positions = source.checkpoints_within(length) if source else None if self._backend.rewinds else {}
        entry = CacheEntry.of(sequence, length, positions, slot)
        if clears_device:
            self._swap_out_idle()
        self.busy.append(entry)
        try:
            self.reserve(entry, len(entry.tokens))
        except CacheFull:
            self.release(entry)
            raise
        return entry

    def make_way_for_results(self) -> None:
        """Swaps out the entries that would slow an expected tool turn, so that it need not wait for that."""
        if self._backend.idle_slots_cost_time and any(map(_awaits_result, self.idle)):
            self._swap_out_idle()

    def adopt(self, sequence: SequenceState, saved: DiskMatch, parts: Sequence[Bytes]) -> None:
        """Adds a prefix from disk as a swapped-out entry. It may exceed the cap until the next `acquire`."""
        assert self._storage and self._disk
        try:
            slot = self._storage.load(parts)
        except UnusableState:
            self._disk.discard(saved.file)
            return
        entry = CacheEntry.of(sequence, saved.length, saved.file.header.checkpoints, slot)
        entry.checkpoints, entry.origin = entry.checkpoints_within(saved.length), saved.file
        self.swapped_bytes[entry] = sum(part.nbytes for part in parts)

    def reserve(self, entry: CacheEntry, length: int) -> None:
        """Reserves KV cache for `length` tokens, evicting idle slots if it must. Raises CacheFull."""
        self._with_eviction(lambda: self._backend.reserve(entry.slot, length))

    def truncate(self, entry: CacheEntry, length: int) -> None:
        entry.length = self._backend.truncate(entry.slot, length)
        entry.checkpoints = entry.checkpoints_within(entry.length)

    def plan_checkpoints(self, entry: CacheEntry, wanted: CheckpointPositions) -> CheckpointPositions:
        """Returns the wanted checkpoints that lie ahead and would not be dropped for later ones."""
        if entry.checkpoints is None:
            return {}
        ahead = {at: is_branch_point for at, is_branch_point in wanted.items() if at >= max(entry.length, 1)}
        kept = checkpoints_to_keep(entry.checkpoints | ahead, self._max_checkpoints)
        return {at: ahead[at] for at in ahead if at in kept}

    def checkpoint(self, entry: CacheEntry, is_branch_point: bool) -> None:
        """Takes a checkpoint at the entry's length, and drops the least useful if there are too many."""
        if (positions := entry.checkpoints) is None:
            return
        is_branch_point |= positions.get(entry.length, False)
        entry.checkpoints = checkpoints_to_keep(
            positions | {entry.length: is_branch_point}, self._max_checkpoints
        )
        if self._checkpoints:
            for length in positions.keys() - entry.checkpoints.keys():
                self._checkpoints.drop_checkpoint(entry.slot, length)
        self._backend.checkpoint(entry.slot)

    def release(self, entry: CacheEntry) -> None:
        """Marks an entry idle, so that it can be reused or evicted."""
        self.busy.remove(entry)
        self.truncate(entry, entry.length)
        entry.used_at = time.time()
        if entry.length:
            self.idle.append(entry)
        else:
            self._backend.free(entry.slot)
        if len(self.idle) > _MAX_IDLE:
            self._evict(min(self.idle, key=lambda each: each.worth), keep=None)

    def save(self) -> None:
        """Moves every entry that is not busy to disk. The latest go first, in case the process is killed."""
        if self._disk:
            for entry in sorted((*self.idle, *self.swapped_bytes), key=lambda entry: -entry.used_at):
                self._disk.flush()
                self._drop(entry)

    def clear(self) -> None:
        for entries in (self.busy, self.idle, self.swapped_bytes):
            for entry in entries:
                self._backend.free(entry.slot)
            entries.clear()

    def _supersede(self, outlook: Outlook, source: CacheEntry | None) -> None:
        """Marks the entries that a conversation leaves behind.

        A forked sub-agent has its parent's conversation id. So a turn that goes on from one turn's entry
        spares any other that awaits a result.
        """
        follows_turn = source is not None and not source.outlook.is_forecast
        for entry in (*self.idle, *self.swapped_bytes):
            is_waiting = entry.outlook.awaits_result and not entry.outlook.is_forecast
            is_spared = follows_turn and is_waiting and entry is not source
            if entry.outlook is not outlook and entry.outlook.continues(outlook) and not is_spared:
                entry.outlook.is_superseded = True

    def _open(self) -> tuple[int, int]:
        return self._with_eviction(self._backend.open), 0

    def _branch(self, source: CacheEntry, length: int) -> tuple[int, int]:
        """Forks or takes over the source. Returns a slot with up to `length` of its tokens, and how many.

        A side branch, such as a sub-agent that shares only the system prompt, never truncates a long
        conversation that could be kept on the device, in host memory or on disk.
        """
        kept_length = source.length if source.keeps_tail else min(source.length, source.stable_length)
        num_tail_tokens = kept_length - length
        is_side_branch = num_tail_tokens > max(length, MIN_WORTHWHILE_TOKENS)
        is_protected = self._is_protected(source)
        needs_copy = is_protected or num_tail_tokens > self._expendable_tokens(source)
        if source in self.swapped_bytes:
            try:
                if self._storage and needs_copy:
                    return self._copy_of_swapped(source, length)
                self._with_eviction(lambda: self._backend.swap_in(source.slot), keep=source)
            except UnusableState:
                self._discard(source)
                return self._open()
            except CacheFull:
                if is_side_branch:
                    return self._open()
                raise
            del self.swapped_bytes[source]
            self.idle.append(source)
        if source in self.busy or needs_copy:
            try:
                return self._with_eviction(lambda: self._backend.fork(source.slot, length), keep=source)
            except CacheFull:
                if source in self.busy or (is_protected and not self._may_evict(source, keep=None)):
                    raise
            if is_protected or (
                is_side_branch and (self._disk or self._size(source) <= self._max_swapped_bytes)
            ):
                self._swap_out(source)
                return self._branch(source, length) if self._storage else self._open()
        self.idle.remove(source)
        return source.slot, self._backend.truncate(source.slot, length)

    def _expendable_tokens(self, source: CacheEntry) -> int:
        """Where a fork's source is swapped out, keeping a stale entry's short tail would copy all of it."""
        is_dear = self._backend.idle_slots_cost_time and source.worth is Worth.STALE
        return MIN_WORTHWHILE_TOKENS if is_dear else EXPENDABLE_TOKENS

    def _copy_of_swapped(self, source: CacheEntry, length: int) -> tuple[int, int]:
        assert self._storage
        slot = self._storage.load(self._storage.dump(source.slot))
        try:
            self._with_eviction(lambda: self._backend.swap_in(slot), keep=source)
        except (CacheFull, UnusableState):
            self._backend.free(slot)
            raise
        return slot, self._backend.truncate(slot, length)

    def _swap_out_idle(self, keep: CacheEntry | None = None) -> None:
        """Evicts the forecasts, and the idle entries that fit in host memory without pushing others out."""
        for entry in [entry for entry in self.idle if entry.length > MIN_WORTHWHILE_TOKENS]:
            fits = self._size(entry) + sum(self.swapped_bytes.values()) <= self._max_swapped_bytes
            if (fits or entry.outlook.is_forecast) and self._may_evict(entry, keep):
                self._evict(entry, keep)

    def _with_eviction(self, attempt: Callable[[], _T], keep: CacheEntry | None = None) -> _T:
        """Retries an allocation, evicting idle entries other than `keep`, until it fits."""
        while True:
            try:
                return attempt()
            except CacheFull:
                by_worth = sorted(self.idle, key=lambda entry: entry.worth)
                victim = next((entry for entry in by_worth if self._may_evict(entry, keep)), None)
                if victim is None:
                    raise
                self._evict(victim, keep)

    def _is_protected(self, entry: CacheEntry) -> bool:
        """Whether a forecast is being served, and must leave this entry whole."""
        return self._serves_forecast and entry.worth is Worth.NEEDED

    def _may_evict(self, entry: CacheEntry, keep: CacheEntry | None) -> bool:
        """For a forecast, an entry of any worth may only move to host memory, unless it awaits a result."""
        if entry is keep:
            return False
        if not self._serves_forecast or entry.worth is Worth.STALE:
            return True
        return not _awaits_result(entry) and self._fits_in_host(entry, keep, above=Worth.STALE)

    def _fits_in_host(self, entry: CacheEntry, keep: CacheEntry | None, above: Worth) -> bool:
        """Whether it can be swapped out beside `keep`, and all entries whose worth is above the given."""
        kept = (size for each, size in self.swapped_bytes.items() if each is keep or each.worth > above)
        return self._size(entry) + sum(kept) <= self._max_swapped_bytes

    def _evict(self, victim: CacheEntry, keep: CacheEntry | None) -> None:
        """Swaps an idle entry out, or drops it if it is too short to keep or too large for host memory."""
        is_short = victim.length <= MIN_WORTHWHILE_TOKENS and not self._is_protected(victim)
        if is_short or not self._fits_in_host(victim, keep, victim.worth):
            self._drop(victim)
            return
        self._drop_swapped(self._max_swapped_bytes - self._size(victim), keep)
        self._swap_out(victim)
        self._drop_swapped(self._max_swapped_bytes, keep)

    def _size(self, entry: CacheEntry) -> int:
        return entry.length * self._backend.token_bytes

    def _swap_out(self, entry: CacheEntry) -> None:
        self.idle.remove(entry)
        self.swapped_bytes[entry] = self._backend.swap_out(entry.slot)

    def _drop_swapped(self, max_bytes: int, keep: CacheEntry | None = None) -> None:
        excess = sum(self.swapped_bytes.values()) - max_bytes
        if excess <= 0:
            return
        # An entry that exceeds the cap by itself goes first, so that it pushes no other out.
        ranks = {
            each: (size <= self._max_swapped_bytes, each.worth) for each, size in self.swapped_bytes.items()
        }
        for entry in sorted(ranks, key=ranks.__getitem__):
            if excess > 0 and entry is not keep and not self._is_protected(entry):
                excess -= self.swapped_bytes[entry]
                self._drop(entry)

    def _drop(self, entry: CacheEntry) -> None:
        """Frees an entry's slot, after handing its contents to the disk cache if that wants them."""
        if self._disk and self._storage and self._disk.wants(entry, entry.used_at, self._size(entry)):
            if entry not in self.swapped_bytes:
                self._swap_out(entry)
            self._disk.write(entry, entry.used_at, self._storage.dump(entry.slot), self._storage)
        if self.swapped_bytes.pop(entry, None) is None:
            self.idle.remove(entry)
        self._backend.free(entry.slot)

    def _discard(self, entry: CacheEntry) -> None:
        """Frees a swapped-out entry that the engine has rejected, and deletes its file."""
        del self.swapped_bytes[entry]
        self._backend.free(entry.slot)
        if self._disk and entry.origin:
            self._disk.discard(entry.origin)


def _awaits_result(entry: CacheEntry) -> bool:
    return entry.outlook.awaits_result and entry.worth is not Worth.STALE
