"""What the backend knows of each slot, and a parked one as bytes."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trunkline_inference.backend import Bytes
from trunkline_inference.backends.llama_cpp.context import State

# Partial states by length. They never change, so forks share them.
States = dict[int, State]


def within(checkpoints: States, length: int) -> States:
    return {position: state for position, state in checkpoints.items() if position <= length}


@dataclass
class Slot:
    sequence: int
    length: int = 0
    checkpoints: States = field(default_factory=dict)


@dataclass(frozen=True)
class Undo:
    """How to take back a draft, until the next pass."""

    shortest_cut: int  # down to this length, cutting the sequence is enough
    snapshots: States  # from before the span, if the draft reaches further than that


@dataclass(frozen=True)
class ParkedSlot:
    state: State
    length: int
    reserved: int
    checkpoints: States

    @property
    def num_bytes(self) -> int:
        return sum(part.nbytes for part in itertools.chain(self.state, *self.checkpoints.values()))

    def to_parts(self) -> list[Bytes]:
        states = [(self.length, self.state), *self.checkpoints.items()]
        outline = json.dumps([(length, len(state)) for length, state in states]).encode()
        return [np.frombuffer(outline, np.uint8), *(part for _, state in states for part in state)]

    @classmethod
    def from_parts(cls, parts: Sequence[Bytes]) -> "ParkedSlot":
        rest = iter(parts[1:])
        (length, state), *checkpoints = [
            (length, tuple(itertools.islice(rest, count))) for length, count in json.loads(parts[0].tobytes())
        ]
        return cls(state, length, length, dict(checkpoints))
