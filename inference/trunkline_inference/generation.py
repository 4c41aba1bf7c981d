"""One request, as the scheduler sees it."""

import random
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from trunkline_inference.backend import SamplingSettings, TokenMask
from trunkline_protos.conversation_pb2 import Finish
from trunkline_runtime.errors import TrunklineError


class Writing(Protocol):
    """What the scheduler needs of a reply. Its methods may raise a TrunklineError, which fails the turn."""

    def accept(self, token: int) -> bool:
        """Takes the next token, and says whether the turn goes on."""

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Likely next tokens, each with its chance if those before it are right."""

    def masks(self, draft: Sequence[int]) -> list[TokenMask | None]:
        """The tokens that may come next, and after each token of the draft. None allows all."""


@dataclass(eq=False)
class Generation:
    tenant: str
    tokens: "array[int]"  # the prompt, and then the output as it grows
    # A later prompt is likely to part from this one here, so a backend that cannot rewind keeps a checkpoint.
    stable_length: int
    settings: SamplingSettings
    seed: int
    max_output_tokens: int | None
    writing: Writing
    num_prompt_tokens: int = field(init=False)
    num_cached_tokens: int = 0
    outcome: "Finish.Reason.ValueType | TrunklineError | None" = None
    _noise: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)
        self._random = random.Random(self.seed)

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    def noise(self, index: int) -> float:
        """The chance behind that output token. It depends on the seed alone, not on how steps fall."""
        while len(self._noise) <= index:
            self._noise.append(self._random.random())
        return self._noise[index]
