"""The backend seam over one llama.cpp context."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trunkline_inference.backend import CacheFull, Choice, Logits, Span
from trunkline_inference.backends.llama_cpp.cells import CellLedger
from trunkline_inference.backends.llama_cpp.context import MAX_LOGITS, Append, Context, State
from trunkline_inference.backends.llama_cpp.costs import PassCosts
from trunkline_inference.backends.llama_cpp.sizing import MAX_CHECKPOINTS
from trunkline_inference.sampling import pick_token


@dataclass
class _Slot:
    sequence: int
    length: int = 0
    # Partial states by length, oldest first. They never change, so forks share them.
    checkpoints: dict[int, State] = field(default_factory=dict)


@dataclass(frozen=True)
class _ParkedSlot:
    state: State
    length: int
    reserved: int
    checkpoints: dict[int, State]


class LlamaCppBackend:
    """A slot takes one of llama.cpp's sequences while it is not parked. It owns the context and its model."""

    max_logits = MAX_LOGITS
    idle_slots_cost_time = True  # attention runs over the whole pool of cells

    def __init__(
        self,
        native: Context,
        context: int,
        max_rows: int,
        token_bytes: int,
        costs: PassCosts,
        unused_tokens: Sequence[int],
    ) -> None:
        self.context = context
        self.rewinds = native.model.rewinds
        self.max_rows = max_rows
        self.token_bytes = token_bytes
        self._native = native
        self._costs = costs
        self._unused_tokens = np.array(unused_tokens, np.intp)
        self._cells = CellLedger(native.num_cells)
        self._slot_ids = itertools.count()
        self._slots: dict[int, _Slot] = {}
        self._parked: dict[int, _ParkedSlot] = {}
        self._last_spans: Sequence[Span] = ()
        # How many cached tokens a row of the last pass read, on average. The next is taken to be alike.
        self._depth = 0.0

    def cost(self, rows: int) -> float:
        num_logits = min(rows, self.max_logits)
        return self._costs.seconds(self._cheapest_rows(rows, num_logits), num_logits, self._depth)

    def open(self) -> int:
        sequence, slot = self._idle_sequence(), next(self._slot_ids)
        self._cells.add(slot, 0)
        self._slots[slot] = _Slot(sequence)
        return slot

    def fork(self, source: int, length: int) -> tuple[int, int]:
        parent = self._slots[source]
        kept = self._reachable(parent, length)
        if kept == 0:
            return self.open(), 0
        sequence, slot = self._idle_sequence(), next(self._slot_ids)
        self._native.share(parent.sequence, sequence, kept)
        if not self.rewinds:
            # At the live end too: llama.cpp never reuses a shared window cell, so they would run out.
            state = parent.checkpoints.get(kept)
            if state is None:
                state = self._native.save(parent.sequence, partial=True)
            self._native.restore(sequence, state, partial=True)
        self._cells.add_fork(slot, source, kept)
        self._slots[slot] = _Slot(sequence, kept, _within(parent.checkpoints, kept))
        return slot, kept

    def truncate(self, slot: int, length: int) -> int:
        held = self._slots[slot]
        kept = self._reachable(held, length)
        if kept < held.length:
            if kept and not self.rewinds:
                self._native.restore(held.sequence, held.checkpoints[kept], partial=True)
            self._native.cut(held.sequence, kept)
            held.length, held.checkpoints = kept, _within(held.checkpoints, kept)
        self._cells.shrink(slot, kept)
        return kept

    def checkpoint(self, slot: int) -> None:
        held = self._slots[slot]
        if self.rewinds or held.length == 0 or held.length in held.checkpoints:
            return
        if len(held.checkpoints) == MAX_CHECKPOINTS:
            # The oldest stays: it is the only way back when early history is rewritten.
            del held.checkpoints[list(held.checkpoints)[1]]
        held.checkpoints[held.length] = self._native.save(held.sequence, partial=True)

    def reserve(self, slot: int, length: int) -> None:
        self._cells.grow(slot, length)

    def park(self, slot: int) -> int:
        held = self._slots[slot]
        state = self._native.save(held.sequence, partial=False)
        parked = _ParkedSlot(state, held.length, self._cells.claim(slot), held.checkpoints)
        self.free(slot)
        self._parked[slot] = parked
        return state.nbytes + sum(checkpoint.nbytes for checkpoint in held.checkpoints.values())

    def unpark(self, slot: int) -> None:
        parked, sequence = self._parked[slot], self._idle_sequence()
        self._cells.add(slot, parked.reserved)
        if parked.length:
            self._native.restore(sequence, parked.state, partial=False)
        self._slots[slot] = _Slot(sequence, parked.length, parked.checkpoints)
        del self._parked[slot]

    def free(self, slot: int) -> None:
        if self._parked.pop(slot, None) is None:
            self._native.cut(self._slots.pop(slot).sequence, 0)
            self._cells.remove(slot)

    def forward(self, spans: Sequence[Span]) -> None:
        self._check(spans)
        slots = [self._slots[span.slot] for span in spans]
        appends = [
            Append(held.sequence, held.length, span.tokens, span.num_logits)
            for held, span in zip(slots, spans, strict=True)
        ]
        self._last_spans = ()
        self._process(appends)
        for held, span in zip(slots, spans, strict=True):
            held.length += len(span.tokens)
        self._last_spans = tuple(spans)

    def logits(self) -> list[list[Logits]]:
        """For each span of the last `forward`, views of its logits, good until the next."""
        ends = itertools.accumulate(len(span.tokens) for span in self._last_spans)
        return [
            [self._native.logits(row) for row in range(end - span.num_logits, end)]
            for span, end in zip(self._last_spans, ends, strict=True)
        ]

    def pick(self, choices: Sequence[Sequence[Choice]]) -> list[list[int]]:
        return [
            self._pick_span(span, rows, span_choices)
            for span, rows, span_choices in zip(self._last_spans, self.logits(), choices, strict=True)
        ]

    def close(self) -> None:
        self._slots.clear()
        self._parked.clear()
        self._last_spans = ()
        self._native.close()
        self._native.model.close()

    def _process(self, appends: list[Append]) -> None:
        rows = sum(len(append.tokens) for append in appends)
        num_logits = sum(append.num_logits for append in appends)
        self._depth = sum(len(a.tokens) * (a.start + len(a.tokens) / 2) for a in appends) / rows
        last = appends[-1]
        end = last.start + len(last.tokens)
        spare = self._cheapest_rows(rows, num_logits) - rows
        # No real row attends to the filler, which stands behind them all.
        filler = [last.tokens[-1]] * spare if spare and spare <= self._cells.num_free() else []
        started = time.perf_counter()
        self._native.process([*appends, Append(last.sequence, end, filler, 0)])
        self._costs.record(rows + len(filler), num_logits, self._depth, time.perf_counter() - started)
        if filler:
            self._native.cut(last.sequence, end)

    def _cheapest_rows(self, rows: int, num_logits: int) -> int:
        return self._costs.cheapest_rows(rows, num_logits, self._depth) if self.rewinds else rows

    def _pick_span(self, span: Span, rows: list[Logits], choices: Sequence[Choice]) -> list[int]:
        drafts = span.tokens[len(span.tokens) - span.num_logits + 1 :]
        picks: list[int] = []
        for index, (logits, choice) in enumerate(zip(rows, choices, strict=True)):
            if index and picks[-1] != drafts[index - 1]:
                break
            logits[self._unused_tokens] = -np.inf
            picks.append(pick_token(logits, choice))
        return picks

    def _check(self, spans: Sequence[Span]) -> None:
        """llama.cpp answers some mistakes by ending the process."""
        if not spans or len({span.slot for span in spans}) < len(spans):
            raise ValueError("A pass needs at least one span, and at most one for each slot.")
        if sum(len(span.tokens) for span in spans) > self.max_rows:
            raise ValueError(f"A pass takes at most {self.max_rows} tokens.")
        if sum(span.num_logits for span in spans) > self.max_logits:
            raise ValueError(f"A pass gives logits for at most {self.max_logits} tokens.")
        for span in spans:
            if len(span.tokens) < max(span.num_logits, 1):
                raise ValueError(f"The span of slot {span.slot} has too few tokens.")
            if self._slots[span.slot].length + len(span.tokens) > self._cells.claim(span.slot):
                raise ValueError(f"Slot {span.slot} has not reserved room for its span.")

    def _reachable(self, held: _Slot, length: int) -> int:
        """The most tokens, up to `length`, to which the slot can return."""
        if self.rewinds or length >= held.length:
            return min(length, held.length)
        return max(_within(held.checkpoints, length), default=0)

    def _idle_sequence(self) -> int:
        idle = set(range(self._native.num_sequences)) - {held.sequence for held in self._slots.values()}
        if not idle:
            raise CacheFull(f"All {self._native.num_sequences} sequences are taken.")
        return min(idle)


def _within(checkpoints: dict[int, State], length: int) -> dict[int, State]:
    return {position: state for position, state in checkpoints.items() if position <= length}
