"""Continuous batching: each step decodes every running sequence, verifies drafts and prefills some chunks.

Speculative decoding is lossless. Each position is sampled as it would be without a draft, with its own mask,
penalty and random number, and a draft token is accepted only if it equals the sampled token. See
`Scheduler._sample_and_verify_drafts`.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trunkline_inference.core.backend import MAX_RUNNING, Backend, CacheFull, SampleRequest, abilities_of
from trunkline_inference.core.sequence import SequenceState
from trunkline_inference.kv_cache.disk_cache import DiskCache
from trunkline_inference.kv_cache.disk_loader import DiskLoader
from trunkline_inference.kv_cache.prefix import MIN_WORTHWHILE_TOKENS, common_length
from trunkline_inference.kv_cache.prefix_cache import PrefixCache, PrefixMatch
from trunkline_inference.scheduler.batch import BatchItem, RunningSequence, plan_batch
from trunkline_inference.scheduler.idle_prefill import Forecasts, idle_chunk_tokens, is_worth_prefilling
from trunkline_inference.scheduler.image_prefill import ImagePrefill
from trunkline_inference.scheduler.speculation import Speculator
from trunkline_protos.conversation_pb2 import Finish
from trunkline_runtime.errors import TrunklineError, Unavailable


@dataclass
class Totals:
    """Token counters since the worker started, for stats and metrics."""

    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    idle_prefill_tokens: int = 0
    idle_prefill_used_tokens: int = 0


class Scheduler:
    """Admits, batches and preempts sequences.

    One thread makes all calls. Any thread may read `totals`, `num_running` and `num_waiting`.
    """

    def __init__(self, backend: Backend, max_swapped_bytes: int = 0, disk: DiskCache | None = None) -> None:
        self._backend = backend
        self.cache = PrefixCache(backend, max_swapped_bytes, disk)
        self.totals = Totals()
        self._disk_loader = DiskLoader(backend, self.cache, disk)
        self._speculator = Speculator(backend, self.cache)
        self._images = ImagePrefill(backend)
        self._read_logits = abilities_of(backend).read_logits
        self._max_running = min(MAX_RUNNING, backend.max_logits, max(backend.max_batch_tokens // 2, 1))
        self._waiting: list[SequenceState] = []
        self._running: list[RunningSequence] = []  # the oldest first
        self._forecasts = Forecasts()
        # The forecast that is being loaded from disk or prefilled. No request runs beside it.
        self._forecast: SequenceState | None = None
        # Pauses admission once the KV cache is full, until a sequence ends or is cancelled.
        self._cache_full = False

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running or self._forecasts.next)

    @property
    def num_running(self) -> int:
        return 0 if self._forecast else len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def submit(self, sequence: SequenceState) -> None:
        self._pause_forecast()
        self._forecasts.drop_conversation(sequence)
        self._waiting.append(sequence)

    def prefill_while_idle(self, forecasts: Sequence[SequenceState]) -> None:
        """Queues one conversation's forecasts, the likeliest first. `step` never returns them."""
        self._pause_forecast()
        self._forecasts.add(forecasts)

    def cancel(self, sequence: SequenceState) -> None:
        """Stops a sequence and keeps its KV cache for a retry. It does nothing to one that has ended."""
        if sequence in self._waiting:
            self._waiting.remove(sequence)
            self._disk_loader.cancel(sequence)
            self._cache_full = False
        for running in [running for running in self._running if running.sequence is sequence]:
            self._release(running)

    def clear(self) -> None:
        """Cancels every sequence, saves the KV cache to disk, and leaves the backend empty."""
        self._pause_forecast()
        self._forecasts.clear()
        for sequence in [*self._waiting, *(running.sequence for running in self._running)]:
            self.cancel(sequence)
        self.cache.save()
        self.cache.clear()

    def step(self) -> list[SequenceState]:
        """Runs one forward pass, and returns the sequences that grew or ended."""
        if self._waiting or self.num_running:
            return self._step()
        if forecast := self._forecasts.next:
            self._step_forecast(forecast)
        return []

    def _step_forecast(self, forecast: SequenceState) -> None:
        """Starts the forecast or prefills a chunk of it, but not both, so that a request waits for one."""
        self._forecast = forecast
        if self._running:
            entry, forecast.usual_chunk = self._running[0].entry, idle_chunk_tokens(self._backend)
            length = entry.length
            self._step()
            self.totals.idle_prefill_tokens += entry.length - length
        elif (match := self._disk_loader.match(forecast)) is None:
            self._disk_loader.wait()
            return
        elif is_worth_prefilling(forecast, match):
            with contextlib.suppress(CacheFull):
                self._start(forecast, match)
        if not self._running:
            self._forecasts.remove(forecast)
            self._forecast = None
            if forecast.outcome is not None:
                self.cache.make_way_for_results()

    def _pause_forecast(self) -> None:
        """Its KV cache stays, so it goes on from there when it is next."""
        if forecast := self._forecast:
            self._disk_loader.cancel(forecast)
            self.cancel(forecast)
            self._forecast = None

    def _step(self) -> list[SequenceState]:
        changed = self._admit()
        self._reserve_or_preempt()
        if at_image := self._images.advance(self._running):
            self._checkpoint_or_finish(at_image)
            if at_image.sequence.outcome is not None:
                changed.append(at_image.sequence)
        if not (batch := plan_batch(self._backend, self._running)):
            if not at_image:
                self._disk_loader.wait()
                self._images.wait()
            return changed
        self._speculator.add_drafts(batch)
        self._backend.forward([item.span() for item in batch])
        sampled = self._sample_and_verify_drafts(batch)
        # This may swap out or free slots, so it comes after every rejected draft has been rolled back.
        for item, tokens in zip(batch, sampled, strict=True):
            self._checkpoint_or_finish(item.running)
            if tokens or item.running.sequence.outcome is not None:
                changed.append(item.running.sequence)
        return changed

    def _sample_and_verify_drafts(self, batch: list[BatchItem]) -> list[list[int]]:
        """Returns each item's new tokens: its accepted draft tokens, and one more that the model sampled.

        `Backend.sample` compares each sample with its draft token, and stops at the first mismatch. The
        rejected tokens are then cut from the KV cache.
        """
        # The device is busy with the forward pass while the grammar masks are computed.
        requests = [self._sample_requests(item) if item.needs_sampling else [] for item in batch]
        sampled = self._backend.sample(requests)
        self._speculator.record(sampled)
        for index, (item, tokens) in enumerate(zip(batch, sampled, strict=True)):
            self._append_tokens(item.running.sequence, index, tokens)
        for item, tokens in zip(batch, sampled, strict=True):
            self._commit_or_roll_back(item, tokens)
        return sampled

    def _admit(self) -> list[SequenceState]:
        """Starts waiting sequences while there is room, and returns those that ended at once."""
        ended = []
        for sequence in self._in_fair_order() if self._waiting and self._has_room else ():
            if not self._has_room:
                break
            try:
                match = self._disk_loader.match(sequence)
                if match is None or self._is_being_prefilled(sequence, match.num_common_tokens):
                    continue
                self._start(sequence, match)
            except CacheFull:
                if self._running:
                    self._cache_full = True
                    break
                sequence.outcome = Unavailable("The worker's cache cannot hold this conversation.")
            self._waiting.remove(sequence)
            if sequence.outcome is not None:
                ended.append(sequence)
        return ended

    @property
    def _has_room(self) -> bool:
        return not self._cache_full and len(self._running) < self._max_running

    def _in_fair_order(self) -> list[SequenceState]:
        """Orders the queue so that the tenant with the fewest running sequences goes first."""
        num_sequences = Counter(running.sequence.tenant for running in self._running)
        ranks = {}
        for sequence in self._waiting:
            num_sequences[sequence.tenant] += 1
            ranks[sequence] = num_sequences[sequence.tenant]
        return sorted(ranks, key=ranks.__getitem__)

    def _is_being_prefilled(self, sequence: SequenceState, num_common_tokens: int) -> bool:
        """Whether a running sequence is prefilling a prefix that this one should wait for and reuse.

        If so, a backend that cannot rewind is asked for a checkpoint at the end of that prefix.
        """
        for other in self._running:
            if other.entry.tenant == sequence.tenant and not other.is_decoding:
                limit = min(len(sequence.tokens) - 1, len(other.entry.tokens) - other.sequence.prefill_only)
                num_shareable = common_length(other.entry.tokens, sequence.tokens, limit)
                min_gain = 1 if num_shareable in other.awaited_lengths else MIN_WORTHWHILE_TOKENS
                if num_shareable - num_common_tokens >= min_gain:
                    if not self._backend.rewinds:
                        other.pending_checkpoints[num_shareable] = True
                    other.awaited_lengths.add(num_shareable)
                    return True
        return False

    def _start(self, sequence: SequenceState, match: PrefixMatch) -> None:
        entry = self.cache.acquire(sequence, match)
        num_unused = match.source.claim_unused(entry.length) if match.source else 0
        if sequence.outlook.is_forecast:
            entry.unused_from -= num_unused
        elif sequence.num_cached_tokens is None:
            self.totals.idle_prefill_used_tokens += num_unused
            sequence.num_cached_tokens, sequence.admitted_at = entry.length, time.monotonic()
            sequence.diverged_at = match.num_common_tokens if match.diverges else None
            self.totals.input_tokens += sequence.num_input_tokens
            self.totals.cached_tokens += entry.length
        # Checkpoints go at the end of the cached prefix, at the end of this prompt, and at branch points.
        wanted = {entry.length: False, sequence.stable_length: False}
        wanted |= dict.fromkeys(sequence.checkpoint_positions, True)
        if match.num_common_tokens - entry.length >= MIN_WORTHWHILE_TOKENS:
            # Where this prompt diverges from a cached one, later prompts are likely to as well.
            wanted[match.num_common_tokens] = True
        self._running.append(
            running := RunningSequence(sequence, entry, self.cache.plan_checkpoints(entry, wanted))
        )
        self._checkpoint_or_finish(running)

    def _reserve_or_preempt(self) -> None:
        """Reserves KV cache for each running sequence. When it is full, preempts the youngest.

        A preempted sequence goes to the front of the queue, and resumes from what the prefix cache has kept.
        """
        for running in list(self._running):
            while running in self._running:
                try:
                    self.cache.reserve(running.entry, len(running.sequence.tokens))
                    break
                except CacheFull:
                    youngest = self._running[-1]
                    self._release(youngest)
                    self._waiting.insert(0, youngest.sequence)
                    self._cache_full = bool(self._running)

    def _sample_requests(self, item: BatchItem) -> list[SampleRequest]:
        sequence = item.running.sequence
        try:
            masks = sequence.output_state.masks(item.draft)
        except TrunklineError as error:
            sequence.outcome, masks = error, [None] * (len(item.draft) + 1)
        return sequence.sample_requests(item.draft, masks)

    def _append_tokens(self, sequence: SequenceState, span_index: int, sampled: list[int]) -> None:
        """Appends sampled tokens to the sequence, until one ends it."""
        for position, token in enumerate(sampled):
            if sequence.outcome is not None:
                return
            if sequence.watch_logits and self._read_logits:
                sequence.watch_logits(token, self._read_logits(span_index, position))
            sequence.accept(token, self._backend.context)
            self.totals.output_tokens += 1

    def _commit_or_roll_back(self, item: BatchItem, sampled: list[int]) -> None:
        """Counts the item's tokens as computed, and rolls the KV cache back past rejected draft tokens."""
        running, entry = item.running, item.running.entry
        running.has_sampled |= bool(sampled)
        entry.length += item.num_tokens
        if item.draft:
            self.cache.truncate(entry, max(entry.length, len(running.sequence.tokens) - 1))
            self.totals.drafted_tokens += len(item.draft)
            self.totals.accepted_tokens += len(sampled) - 1

    def _checkpoint_or_finish(self, running: RunningSequence) -> None:
        """Takes a checkpoint if one is due, and releases the sequence if it has ended."""
        sequence, entry = running.sequence, running.entry
        if entry.length in running.pending_checkpoints:
            self.cache.checkpoint(entry, running.pending_checkpoints.pop(entry.length))
        if sequence.prefill_only and running.num_uncomputed == 1:
            sequence.outcome = Finish.REASON_STOP
        if sequence.outcome is not None:
            self._release(running)

    def _release(self, running: RunningSequence) -> None:
        self._running.remove(running)
        self._images.cancel(running)
        self.cache.release(running.entry)
        self._cache_full = False
