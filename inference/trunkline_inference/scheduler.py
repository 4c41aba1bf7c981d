"""Continuous batching: each step decodes every running stream, checks drafts, and reads some new prompts.

Drafts change nothing but the time. Each position is sampled as it would be alone, with its own mask and
noise, and a draft token only saves a pass when it is the token that was sampled.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from trunkline_inference.backend import Backend, CacheFull, Choice, Span
from trunkline_inference.drafts.sizing import Calibration, Guess, sized
from trunkline_inference.generation import Generation
from trunkline_inference.prefix_cache import MIN_WORTHWHILE_TOKENS, Entry, PrefixCache, common_length
from trunkline_protos.conversation_pb2 import Finish
from trunkline_runtime.errors import TrunklineError, Unavailable

MAX_RUNNING = 64
# While streams are running, prefill may make a step this long, or this many times as long as without it.
_STALL_SECONDS = 0.1
_STALL_FACTOR = 8
_MIN_PREFILL_ROWS = 16


@dataclass(eq=False)
class _Running:
    generation: Generation
    entry: Entry
    # Where a backend that cannot rewind is to keep checkpoints.
    stops: set[int]
    calibration: Calibration = field(default_factory=Calibration)

    @property
    def num_unread(self) -> int:
        return len(self.generation.tokens) - self.entry.length


@dataclass
class _Part:
    """One sequence's share of a pass: some of its unread tokens and, behind the last of them, a draft."""

    running: _Running
    num_tokens: int
    draft: list[int] = field(default_factory=list)

    @property
    def samples(self) -> bool:
        return self.num_tokens == self.running.num_unread

    def span(self) -> Span:
        entry = self.running.entry
        tokens = entry.tokens[entry.length : entry.length + self.num_tokens].tolist() + self.draft
        return Span(entry.slot, tokens, len(self.draft) + 1 if self.samples else 0)


class Scheduler:
    """One thread makes all calls."""

    def __init__(self, backend: Backend, max_parked_bytes: int = 0) -> None:
        self._backend = backend
        self.cache = PrefixCache(backend, max_parked_bytes)
        self._max_running = min(MAX_RUNNING, backend.max_logits, max(backend.max_rows // 2, 1))
        self._waiting: list[Generation] = []
        self._running: list[_Running] = []  # the oldest first
        # Set when the cache had no room; only a turn that ends can change that.
        self._cache_full = False

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, generation: Generation) -> None:
        self._waiting.append(generation)

    def cancel(self, generation: Generation) -> None:
        """Stops the work, and keeps what is computed for a retry. Harmless once the turn has ended."""
        if generation in self._waiting:
            self._waiting.remove(generation)
            self._cache_full = False
        for running in [running for running in self._running if running.generation is generation]:
            self._release(running)

    def clear(self) -> None:
        """Drops every turn, and leaves the backend empty."""
        self._waiting.clear()
        self._running.clear()
        self.cache.clear()

    def step(self) -> list[Generation]:
        """Runs one forward pass, and gives the generations that grew or ended."""
        changed = self._admit()
        self._make_room()
        if not (parts := self._plan()):
            return changed
        changed += [part.running.generation for part in parts if part.samples]
        self._backend.forward([part.span() for part in parts])
        # The device is busy with the pass while the masks are computed.
        choices = [self._choices(part) if part.samples else [] for part in parts]
        for part, picked in zip(parts, self._backend.pick(choices), strict=True):
            self._apply(part, picked)
        return changed

    def _admit(self) -> list[Generation]:
        refused = []
        for generation in list(self._waiting):
            if self._cache_full or len(self._running) == self._max_running:
                break
            try:
                if self._start(generation):
                    self._waiting.remove(generation)
            except CacheFull:
                self._cache_full = bool(self._running)
                if not self._running:
                    generation.outcome = Unavailable("The worker's cache cannot hold this conversation.")
                    self._waiting.remove(generation)
                    refused.append(generation)
        return refused

    def _start(self, generation: Generation) -> bool:
        """False while another turn is reading a prefix that this one needs too."""
        source, shared = self.cache.match(generation.tenant, generation.tokens)
        for other in self._running:
            if other.entry.tenant == generation.tenant and other.num_unread > 1:
                coming = common_length(other.entry.tokens, generation.tokens, len(generation.tokens) - 1)
                if coming - shared >= (1 if coming in other.stops else MIN_WORTHWHILE_TOKENS):
                    other.stops.add(coming)
                    return False
        entry = self.cache.acquire(generation.tenant, generation.tokens, source, shared)
        if not generation.num_output_tokens:
            generation.num_cached_tokens = entry.length
        # Where this prompt parts from another, more are likely to.
        stops = {generation.stable_length, shared if shared - entry.length >= MIN_WORTHWHILE_TOKENS else 0}
        self._running.append(_Running(generation, entry, stops))
        return True

    def _make_room(self) -> None:
        """When the cache is full, the youngest turn goes back to the queue, to resume later."""
        for running in list(self._running):
            while running in self._running:
                try:
                    self.cache.reserve(running.entry, len(running.generation.tokens))
                    break
                except CacheFull:
                    youngest = self._running[-1]
                    self._release(youngest)
                    self._waiting.insert(0, youngest.generation)
                    self._cache_full = bool(self._running)

    def _plan(self) -> list[_Part]:
        parts = [_Part(running, 1) for running in self._running if running.num_unread == 1]
        prefilling = sorted((r for r in self._running if r.num_unread > 1), key=lambda r: r.num_unread)
        rows = self._prefill_rows(len(parts)) if prefilling else 0
        # Equal shares, and what a short prompt leaves goes to the longer ones: none waits for another.
        for index, running in enumerate(prefilling):
            if share := min(rows, max(rows // (len(prefilling) - index), 1), self._next_stop(running)):
                parts.append(_Part(running, share))
                rows -= share
        if self._backend.rewinds and any(part.samples for part in parts):
            self._add_drafts(parts)
        return parts

    def _prefill_rows(self, num_decoding: int) -> int:
        rows = self._backend.max_rows
        if num_decoding:
            rows -= max(num_decoding, min(self._backend.max_logits, rows // 4))
            allowed = max(_STALL_SECONDS, _STALL_FACTOR * self._backend.cost(num_decoding))
            while rows >= 2 * _MIN_PREFILL_ROWS and self._backend.cost(num_decoding + rows) > allowed:
                rows //= 2
        return rows

    def _next_stop(self, running: _Running) -> int:
        """How many tokens may be read in one go."""
        stops = () if self._backend.rewinds else (stop - running.entry.length for stop in running.stops)
        return min([running.num_unread, *(distance for distance in stops if distance > 0)])

    def _add_drafts(self, parts: list[_Part]) -> None:
        sampling = [part for part in parts if part.samples]
        rows = sum(part.num_tokens for part in parts)
        spare = min(self._backend.max_rows - rows, self._backend.max_logits - len(parts))
        guesses = [self._guesses(part.running) for part in sampling]
        for part, draft in zip(sampling, sized(guesses, rows, spare, self._backend.cost), strict=True):
            running = part.running
            try:
                self.cache.reserve(running.entry, len(running.generation.tokens) + len(draft))
            except CacheFull:
                continue
            part.draft = draft

    def _guesses(self, running: _Running) -> Iterator[Guess]:
        guesses = running.calibration.corrected(running.generation.writing.guesses())
        return itertools.islice(guesses, self._room(running.generation) - 1)

    def _room(self, generation: Generation) -> int:
        """How many more tokens the turn may have."""
        room = self._backend.context - len(generation.tokens)
        limit = generation.max_output_tokens
        return room if limit is None else min(room, limit - generation.num_output_tokens)

    def _choices(self, part: _Part) -> list[Choice]:
        generation = part.running.generation
        try:
            masks = generation.writing.masks(part.draft)
        except TrunklineError as error:
            generation.outcome, masks = error, [None] * (len(part.draft) + 1)
        numbered = enumerate(masks, generation.num_output_tokens)
        return [Choice(generation.settings, mask, generation.noise(index)) for index, mask in numbered]

    def _apply(self, part: _Part, picked: list[int]) -> None:
        running = part.running
        generation, entry = running.generation, running.entry
        for token in picked:
            if generation.outcome is None:
                generation.outcome = self._accept(generation, token)
        entry.length += part.num_tokens
        if part.draft:
            entry.length = self._backend.truncate(entry.slot, max(entry.length, len(generation.tokens) - 1))
            running.calibration.record(len(part.draft), len(picked) - 1)
        if entry.length in running.stops:
            self._backend.checkpoint(entry.slot)
        if generation.outcome is not None:
            self._release(running)

    def _accept(self, generation: Generation, token: int) -> "Finish.Reason.ValueType | None":
        generation.tokens.append(token)
        if not generation.writing.accept(token):
            return Finish.REASON_STOP
        if generation.num_output_tokens == generation.max_output_tokens:
            return Finish.REASON_MAX_OUTPUT_TOKENS
        return None if self._room(generation) else Finish.REASON_CONTEXT_FULL

    def _release(self, running: _Running) -> None:
        self._running.remove(running)
        self.cache.release(running.entry)
        self._cache_full = False
