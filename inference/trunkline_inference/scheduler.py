"""Continuous batching: each step decodes every running stream, and reads some of the new prompts."""

from collections import deque
from dataclasses import dataclass

from trunkline_inference.backend import Backend, CacheFull, Choice, Span
from trunkline_inference.generation import Generation
from trunkline_inference.prefix_cache import Entry, PrefixCache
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

    @property
    def num_unread(self) -> int:
        return len(self.generation.tokens) - self.entry.length


class Scheduler:
    """One thread makes all calls."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.cache = PrefixCache(backend)
        self._max_running = min(MAX_RUNNING, backend.max_logits, max(backend.max_rows // 2, 1))
        self._waiting: deque[Generation] = deque()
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

    def step(self) -> list[Generation]:
        """Runs one forward pass, and gives the generations that grew or ended."""
        refused = self._admit()
        batch = self._plan()
        if not batch:
            return refused
        self._backend.forward([span for _, span in batch])
        choices = [self._choices(running.generation) if span.num_logits else [] for running, span in batch]
        for (running, span), picked in zip(batch, self._backend.pick(choices), strict=True):
            self._apply(running, span, picked)
        return refused + [running.generation for running, span in batch if span.num_logits]

    def _admit(self) -> list[Generation]:
        refused = []
        while self._waiting and len(self._running) < self._max_running and not self._cache_full:
            generation = self._waiting[0]
            try:
                entry = self.cache.acquire(generation.tenant, generation.tokens)
            except CacheFull:
                self._cache_full = bool(self._running)
                if not self._running:
                    generation.outcome = Unavailable("The worker's cache cannot hold this conversation.")
                    refused.append(self._waiting.popleft())
                continue
            if not generation.num_output_tokens:
                generation.num_cached_tokens = entry.length
            self._running.append(_Running(self._waiting.popleft(), entry))
        return refused

    def _plan(self) -> list[tuple[_Running, Span]]:
        self._make_room()
        batch = [(running, self._span(running, 1)) for running in self._running if running.num_unread == 1]
        prefilling = sorted((r for r in self._running if r.num_unread > 1), key=lambda r: r.num_unread)
        rows = self._prefill_rows(len(batch)) if prefilling else 0
        # Equal shares, and what a short prompt leaves goes to the longer ones: none waits for another.
        for index, running in enumerate(prefilling):
            if share := min(rows, max(rows // (len(prefilling) - index), 1)):
                batch.append((running, self._span(running, share)))
                rows -= len(batch[-1][1].tokens)
        return batch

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
                    self._waiting.appendleft(youngest.generation)
                    self._cache_full = bool(self._running)

    def _prefill_rows(self, num_decoding: int) -> int:
        rows = self._backend.max_rows - num_decoding
        if num_decoding:
            allowed = max(_STALL_SECONDS, _STALL_FACTOR * self._backend.cost(num_decoding))
            while rows >= 2 * _MIN_PREFILL_ROWS and self._backend.cost(num_decoding + rows) > allowed:
                rows //= 2
        return rows

    def _span(self, running: _Running, max_rows: int) -> Span:
        generation, start = running.generation, running.entry.length
        end = min(start + max_rows, len(generation.tokens))
        if not self._backend.rewinds and start < generation.stable_length:
            end = min(end, generation.stable_length)
        return Span(running.entry.slot, generation.tokens[start:end], int(end == len(generation.tokens)))

    def _choices(self, generation: Generation) -> list[Choice]:
        try:
            mask = generation.writing.mask()
        except TrunklineError as error:
            generation.outcome, mask = error, None
        return [Choice(generation.settings, mask, generation.noise(generation.num_output_tokens))]

    def _apply(self, running: _Running, span: Span, picked: list[int]) -> None:
        generation, entry = running.generation, running.entry
        entry.length += len(span.tokens)
        if entry.length == generation.stable_length:
            self._backend.checkpoint(entry.slot)
        for token in picked:
            if generation.outcome is None:
                generation.outcome = self._accept(generation, token)
        if generation.outcome is not None:
            self._release(running)

    def _accept(self, generation: Generation, token: int) -> "Finish.Reason.ValueType | None":
        generation.tokens.append(token)
        if not generation.writing.accept(token):
            return Finish.REASON_STOP
        if generation.num_output_tokens == generation.max_output_tokens:
            return Finish.REASON_MAX_OUTPUT_TOKENS
        return Finish.REASON_CONTEXT_FULL if len(generation.tokens) >= self._backend.context else None

    def _release(self, running: _Running) -> None:
        self._running.remove(running)
        self.cache.release(running.entry)
        self._cache_full = False
