"""The `Backend` over one llama.cpp context."""

import itertools
import time
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from trunkline_inference.backends.llama_cpp import pieces
from trunkline_inference.backends.llama_cpp.cells import CellLedger
from trunkline_inference.backends.llama_cpp.context import MAX_BATCH_TOKENS, MAX_LOGITS, Append, Context
from trunkline_inference.backends.llama_cpp.costs import measure_costs, measure_snapshot_seconds
from trunkline_inference.backends.llama_cpp.drafter import DflashContext
from trunkline_inference.backends.llama_cpp.head import DraftingContext, MtpContext
from trunkline_inference.backends.llama_cpp.projector import Projector
from trunkline_inference.backends.llama_cpp.sizing import CachePlan
from trunkline_inference.backends.llama_cpp.slots import Slot, SwappedSlot, Undo, within
from trunkline_inference.core.backend import (
    Abilities,
    Bytes,
    CacheFull,
    Logits,
    Pixels,
    Rollback,
    SampleRequest,
    Span,
    Tile,
    UnusableState,
)
from trunkline_inference.core.sampling import sample_token


class _DraftHead:
    """The `DraftHead` over a model's MTP head or its drafter."""

    def __init__(self, native: DraftingContext, slots: Mapping[int, Slot]) -> None:
        self.max_draft = native.max_draft
        self._native = native
        self._slots = slots

    def cost(self, num_slots: int, length: int) -> float:
        return self._native.draft_seconds(num_slots, length)

    def propose(self, next_tokens: Sequence[tuple[int, int]], length: int) -> list[list[int]]:
        held = [(self._slots[slot], token) for slot, token in next_tokens]
        return self._native.propose(
            [Append(slot.sequence, slot.position(slot.length), [token], 1) for slot, token in held], length
        )


class _Vision:
    """The `Vision` ability: encodes images with the projector, and prefills their embeddings."""

    def __init__(
        self, native: Context, projector: Projector, slots: Mapping[int, Slot], cells: CellLedger
    ) -> None:
        self._native = native
        self._projector = projector
        self._slots = slots
        self._cells = cells

    def lay_out(self, width: int, height: int) -> Sequence[Sequence[int] | int]:
        return self._projector.lay_out(width, height)

    def embed(self, pixels: Pixels) -> list[Tile]:
        return self._projector.embed(pixels)

    def prefill(self, slot: int, tile: Tile, start: int, max_batch_tokens: int) -> int:
        held, is_whole, size = self._slots[slot], self._projector.reads_tiles_whole, len(tile.rows)
        end = size if is_whole else min(size, start + min(max_batch_tokens, MAX_BATCH_TOKENS))
        if held.length + end - start > self._cells.claim(slot):
            raise ValueError(f"Slot {slot} has not reserved room for its image.")
        positions = tile.positions[start:end] + tile.moves[start:end] * held.position(held.length - start)
        self._native.process_image(held.sequence, tile.rows[start:end], positions, is_causal=not is_whole)
        held.length += end - start
        if end == size and tile.num_positions != size:
            held.lags[held.length] = size - tile.num_positions
        return end - start


class LlamaCppBackend:
    """Maps each slot that is not swapped out to a llama.cpp sequence. It owns the context and the model."""

    max_logits = MAX_LOGITS
    idle_slots_cost_time = True  # attention runs over the whole KV cache

    def __init__(
        self,
        native: Context,
        plan: CachePlan,
        max_batch_tokens: int,
        token_bytes: int,
        unused_tokens: Sequence[int],
        fingerprint: str,
        projector: Projector | None = None,
    ) -> None:
        self.context = plan.context
        self.max_checkpoints = plan.num_checkpoints
        self.fingerprint = fingerprint
        self.rewinds = native.model.rewinds
        self.max_batch_tokens = max_batch_tokens
        self.token_bytes = token_bytes
        self._native = native
        self._projector = projector
        self._costs = measure_costs(native)
        self._unused_tokens = np.array(unused_tokens, np.intp)
        self._cells = CellLedger(native.num_cells)
        self._slot_ids = itertools.count()
        self._slots: dict[int, Slot] = {}
        self._swapped: dict[int, SwappedSlot] = {}
        self._last_spans: Sequence[Span] = ()
        # The mean number of cached tokens that a token of the last pass attended to. `cost` assumes it.
        self._depth = 0.0
        self._undos: dict[int, Undo] = {}
        self._rollback = self._plan_rollback()
        self.abilities = Abilities(
            checkpoints=self,
            rollback=self._rollback,
            storage=self,
            drafter=_DraftHead(native, self._slots) if isinstance(native, DflashContext) else None,
            draft_head=_DraftHead(native, self._slots) if isinstance(native, MtpContext) else None,
            vision=_Vision(native, projector, self._slots, self._cells) if projector else None,
            penalizes=True,
            read_logits=self._read_logits,
        )

    def cost(self, num_tokens: int) -> float:
        num_logits = min(num_tokens, self.max_logits)
        return self._costs.seconds(self._cheapest_size(num_tokens, num_logits), num_logits, self._depth)

    def open(self) -> int:
        sequence, slot = self._idle_sequence(), next(self._slot_ids)
        self._cells.add(slot, 0)
        self._slots[slot] = Slot(sequence)
        return slot

    def fork(self, source: int, length: int) -> tuple[int, int]:
        parent = self._slots[source]
        kept = self._reachable(parent, length)
        if kept == 0:
            return self.open(), 0
        sequence, slot = self._idle_sequence(), next(self._slot_ids)
        self._native.share(parent.sequence, sequence, parent.position(kept))
        if not self.rewinds:
            # Copy the state even at the parent's end: llama.cpp never reuses a shared sliding-window
            # cell, so they would run out.
            state = parent.checkpoints.get(kept)
            if state is None:
                state = self._native.save(parent.sequence, partial=True)
            self._native.restore(sequence, state, partial=True)
        self._cells.add_fork(slot, source, kept)
        self._slots[slot] = parent.shortened(sequence, kept)
        return slot, kept

    def truncate(self, slot: int, length: int) -> int:
        held = self._slots[slot]
        undo = self._undos.pop(slot, None) or Undo(0 if self.rewinds else held.length, {})
        states = within(held.checkpoints | undo.snapshots, length)
        kept = min(length, held.length) if length >= undo.shortest_cut else max(states, default=0)
        if kept < held.length:
            if 0 < kept < undo.shortest_cut:
                self._native.restore(held.sequence, states[kept], partial=True)
            self._native.cut(held.sequence, held.position(kept))
            self._slots[slot] = held.shortened(held.sequence, kept)
        self._cells.shrink(slot, kept)
        return kept

    def checkpoint(self, slot: int) -> None:
        held = self._slots[slot]
        if not self.rewinds and held.length and held.length not in held.checkpoints:
            held.checkpoints[held.length] = self._native.save(held.sequence, partial=True)

    def drop_checkpoint(self, slot: int, length: int) -> None:
        del self._slots[slot].checkpoints[length]

    def reserve(self, slot: int, length: int) -> None:
        self._cells.grow(slot, length)

    def swap_out(self, slot: int) -> int:
        held = self._slots[slot]
        state = self._native.save(held.sequence, partial=False)
        partial_bytes, reserved = self._native.partial_bytes(held.sequence), self._cells.claim(slot)
        swapped = SwappedSlot(state, partial_bytes, held.length, reserved, held.checkpoints, held.lags)
        self.free(slot)
        self._swapped[slot] = swapped
        return swapped.num_bytes

    def swap_in(self, slot: int) -> None:
        swapped, sequence = self._swapped[slot], self._idle_sequence()
        self._cells.add(slot, swapped.reserved)
        try:
            if swapped.length:
                self._native.restore(sequence, swapped.state, partial=False)
        except UnusableState:
            self._native.cut(sequence, 0)
            self._cells.remove(slot)
            raise
        self._slots[slot] = Slot(sequence, swapped.length, swapped.checkpoints, swapped.lags)
        del self._swapped[slot]

    def dump(self, slot: int) -> list[Bytes]:
        return self._swapped[slot].to_parts()

    def load(self, parts: Sequence[Bytes]) -> int:
        self._swapped[slot := next(self._slot_ids)] = SwappedSlot.from_parts(parts)
        return slot

    def split(self, parts: Sequence[Bytes], ends: Sequence[int]) -> Mapping[int, Iterable[Bytes]]:
        return pieces.split(SwappedSlot.from_parts(parts), ends)

    join = staticmethod(pieces.join)

    def free(self, slot: int) -> None:
        self._undos.pop(slot, None)
        if self._swapped.pop(slot, None) is None:
            self._native.cut(self._slots.pop(slot).sequence, 0)
            self._cells.remove(slot)

    def forward(self, spans: Sequence[Span]) -> None:
        appends, num_tokens, num_logits = [], 0, 0
        for span in spans:
            appends.append(self._checked_append(span))
            num_tokens, num_logits = num_tokens + len(span.tokens), num_logits + span.num_logits
        self._check_batch(spans, num_tokens, num_logits)
        self._last_spans = ()
        if not self.rewinds:
            exact_draft = self._rollback.among(len(spans)).exact_draft
            self._undos = {span.slot: self._undo(span, exact_draft) for span in spans if span.num_logits > 1}
        self._process(appends, num_tokens, num_logits)
        for span in spans:
            self._slots[span.slot].length += len(span.tokens)
        self._last_spans = tuple(spans)

    def logits(self) -> list[list[Logits]]:
        """Views of each span's logits from the last `forward`, valid until the next one."""
        ends = itertools.accumulate(len(span.tokens) for span in self._last_spans)
        return [
            [self._native.logits(row) for row in range(end - span.num_logits, end)]
            for span, end in zip(self._last_spans, ends, strict=True)
        ]

    def sample(self, requests: Sequence[Sequence[SampleRequest]]) -> list[list[int]]:
        sampled, end = [], 0
        for span, span_requests in zip(self._last_spans, requests, strict=True):
            end += len(span.tokens)
            sampled.append(self._sample_span(span, end, span_requests))
        return sampled

    def close(self) -> None:
        self._slots.clear()
        self._swapped.clear()
        self._last_spans = ()
        if self._projector:
            self._projector.close()
        self._native.close()
        if isinstance(self._native, DflashContext):
            self._native.drafter.close()
        self._native.model.close()

    def _plan_rollback(self) -> Rollback:
        longest = MAX_LOGITS - 1
        if not self._native.model.is_recurrent:
            return Rollback(longest, longest)  # a window's cells are reused only in a later pass
        seconds = measure_snapshot_seconds(self._native)
        # llama.cpp runs spans of unequal length one after another, each reading the weights again. A later
        # one may also move an earlier one's state, and leave behind the copies that would undo its draft.
        shared = Rollback(longest, 0, seconds + self.cost(1))
        return Rollback(longest, self._native.num_undoable, seconds, shared)

    def _undo(self, span: Span, exact_draft: int) -> Undo:
        held, num_drafted = self._slots[span.slot], span.num_logits - 1
        shortest_cut = held.length + len(span.tokens) - min(num_drafted, exact_draft)
        if num_drafted <= exact_draft or not held.length:
            return Undo(shortest_cut, {})
        snapshot = held.checkpoints.get(held.length) or self._native.save(held.sequence, partial=True)
        return Undo(shortest_cut, {held.length: snapshot})

    def _read_logits(self, span_index: int, position: int) -> Logits:
        end = sum(len(span.tokens) for span in self._last_spans[: span_index + 1])
        return self._native.logits(end - self._last_spans[span_index].num_logits + position)

    def _process(self, appends: list[Append], num_tokens: int, num_logits: int) -> None:
        self._depth = sum(len(a.tokens) * (a.start + len(a.tokens) / 2) for a in appends) / num_tokens
        last = appends[-1]
        end = last.start + len(last.tokens)
        spare = self._cheapest_size(num_tokens, num_logits) - num_tokens
        # Padding can reach the faster tiled kernel. It comes last, so no real token attends to it.
        filler = [last.tokens[-1]] * spare if spare and spare <= self._cells.num_free() else []
        started = time.perf_counter()
        self._native.process([*appends, Append(last.sequence, end, filler, 0)] if filler else appends)
        self._costs.record(num_tokens + len(filler), num_logits, self._depth, time.perf_counter() - started)
        if filler:
            self._native.cut(last.sequence, end)

    def _cheapest_size(self, num_tokens: int, num_logits: int) -> int:
        return self._costs.cheapest_size(num_tokens, num_logits, self._depth) if self.rewinds else num_tokens

    def _sample_span(self, span: Span, end: int, requests: Sequence[SampleRequest]) -> list[int]:
        """`end` is the batch's row after the span."""
        sampled: list[int] = []
        for from_end, request in zip(range(-span.num_logits, 0), requests, strict=True):
            if sampled and sampled[-1] != span.tokens[from_end]:
                break
            logits = self._native.logits(end + from_end)
            if len(self._unused_tokens):
                logits[self._unused_tokens] = -np.inf
            sampled.append(sample_token(logits, request))
        return sampled

    def _check_batch(self, spans: Sequence[Span], num_tokens: int, num_logits: int) -> None:
        """Validates a batch, since llama.cpp aborts the process on some mistakes."""
        if not spans or len({span.slot for span in spans}) < len(spans):
            raise ValueError("A pass needs at least one span, and at most one for each slot.")
        if num_tokens > self.max_batch_tokens:
            raise ValueError(f"A pass takes at most {self.max_batch_tokens} tokens.")
        if num_logits > self.max_logits:
            raise ValueError(f"A pass gives logits for at most {self.max_logits} tokens.")

    def _checked_append(self, span: Span) -> Append:
        held = self._slots[span.slot]
        if len(span.tokens) < max(span.num_logits, 1):
            raise ValueError(f"The span of slot {span.slot} has too few tokens.")
        if held.length + len(span.tokens) > self._cells.claim(span.slot):
            raise ValueError(f"Slot {span.slot} has not reserved room for its span.")
        return Append(held.sequence, held.position(held.length), span.tokens, span.num_logits)

    def _reachable(self, held: Slot, length: int) -> int:
        """The most tokens, up to `length`, to which the slot can return."""
        if self.rewinds or length >= held.length:
            return min(length, held.length)
        return max(within(held.checkpoints, length), default=0)

    def _idle_sequence(self) -> int:
        idle = set(range(self._native.num_sequences)) - {held.sequence for held in self._slots.values()}
        if not idle:
            raise CacheFull(f"All {self._native.num_sequences} sequences are taken.")
        return min(idle)
