"""The seam between the scheduler and an engine. The engine owns cache memory and logits; nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# Bit `t % 32` of word `t // 32` is set where token t is allowed. It covers the tokenizer's vocabulary.
TokenMask = NDArray[np.int32]


class CacheFull(Exception):
    """There is no room. Nothing has changed, so the caller may free something and try again."""


@dataclass(frozen=True, slots=True)
class SamplingSettings:
    """Applied in this order, after the mask: temperature, top-k, top-p, min-p."""

    temperature: float = 1.0  # 0 picks the likeliest token
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens to append to one slot."""

    slot: int
    tokens: Sequence[int]
    # How many of the last tokens need logits: 0 inside a prompt, 1 to decode, and 1 more per draft token.
    num_logits: int


@dataclass(frozen=True, slots=True)
class Choice:
    """How to pick the token that follows one position."""

    settings: SamplingSettings
    mask: TokenMask | None
    # Uniform in [0, 1), and the only source of chance: the same logits and choice give the same token.
    noise: float


class Backend(Protocol):
    """Slots of cached tokens, and a forward pass over them. One thread makes all calls.

    A slot holds the state of one token sequence. An attention-only model can return to any length; a
    recurrent or hybrid one only to zero, to where it stands, or to a checkpoint.
    """

    @property
    def context(self) -> int:
        """The longest sequence. One slot can always reach it when it is alone in the cache."""

    @property
    def max_rows(self) -> int:
        """The most tokens in one `forward`."""

    @property
    def max_logits(self) -> int:
        """The most positions with logits in one `forward`, and the most spans."""

    @property
    def rewinds(self) -> bool:
        """Whether `fork` and `truncate` always keep the full length asked for. Drafts need that."""

    @property
    def idle_slots_cost_time(self) -> bool:
        """Whether a slot slows the passes that it has no part in, so that it is better parked."""

    @property
    def token_bytes(self) -> int:
        """About how much host memory one token of a parked slot takes."""

    def cost(self, rows: int) -> float:
        """The seconds that a forward pass of that many tokens takes, as measured here."""

    def open(self) -> int:
        """Gives an empty slot, or raises CacheFull."""

    def fork(self, source: int, length: int) -> tuple[int, int]:
        """Gives a new slot with at most `length` of the source's tokens, and how many; or raises CacheFull.

        The new slot inherits the checkpoints within that length. The source is not parked.
        """

    def truncate(self, slot: int, length: int) -> int:
        """Keeps at most `length` tokens, gives back the room beyond them, and says how many it kept."""

    def checkpoint(self, slot: int) -> None:
        """Makes the slot's present length one to which it can return. Old checkpoints may be dropped."""

    def reserve(self, slot: int, length: int) -> None:
        """Makes room for the slot to hold `length` tokens, or raises CacheFull. It never shrinks a slot."""

    def park(self, slot: int) -> int:
        """Moves the slot to host memory, frees its room, and says how many bytes it takes there.

        A parked slot takes only `unpark` and `free`.
        """

    def unpark(self, slot: int) -> None:
        """Brings a parked slot back as it was, or raises CacheFull."""

    def free(self, slot: int) -> None: ...

    def forward(self, spans: Sequence[Span]) -> None:
        """Appends each span to its slot, whose room is reserved. A slot appears at most once.

        It may return before the device has finished, so that the caller computes masks meanwhile.
        """

    def pick(self, choices: Sequence[Sequence[Choice]]) -> list[list[int]]:
        """Picks tokens from the last `forward`: for each of its spans, one choice per position with logits.

        A span's picks end with the first that differs from the token which the span has next, since the
        logits behind it followed a wrong draft. Ids outside the tokenizer's vocabulary are never picked.
        """

    def close(self) -> None: ...
