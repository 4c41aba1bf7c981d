"""One request, as the scheduler sees it."""

import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from trunkline_inference.core.backend import Logits, SampleRequest, SamplingSettings, Tile, TokenMask
from trunkline_inference.core.penalties import Penalties, penalties_in
from trunkline_protos.conversation_pb2 import Finish, Usage
from trunkline_runtime.errors import TrunklineError


class OutputState(Protocol):
    """The scheduler's view of a sequence's parser, grammar and drafter.

    Its methods may raise a TrunklineError, which fails the sequence.
    """

    def accept(self, token: int) -> bool:
        """Takes the next sampled token, and returns whether generation continues."""

    def propose_drafts(self, after: Sequence[int] = ()) -> Iterator[tuple[int, float]]:
        """Yields draft tokens, each with its acceptance probability if the earlier ones are accepted.

        They follow `after`, which is another source's draft.
        """

    def masks(self, draft: Sequence[int]) -> list[TokenMask | None]:
        """The grammar's mask for the next position, and after each draft token. None allows every token."""


@dataclass(frozen=True)
class PlacedTile:
    """The range of a prompt that holds one image tile. Its placeholder tokens are negative."""

    start: int
    end: int
    # Starts the vision encoder, on a prefix-cache miss. The future may raise a TrunklineError.
    embed: Callable[[], Future[Tile]]


@dataclass(frozen=True)
class TokenRecord:
    """The tokens that the model sampled in one turn of a conversation."""

    conversation_id: int
    start: int  # the length of the turn's prompt
    prompt_digest: bytes  # of the prompt's text
    answer_digest: bytes  # of that and the answer's words
    tokens: bytes  # as 32-bit numbers

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // 4


@dataclass(eq=False)
class Outlook:
    """What may follow a sequence. Its KV cache entry shares this, since some is known only after its end."""

    conversation_id: int | None = None  # no two tenants have the same
    # It is no request, but the start of a prompt to come, for idle prefill.
    is_forecast: bool = False
    awaits_result: bool = False  # of a tool call
    is_superseded: bool = False  # by a later turn

    def continues(self, other: "Outlook") -> bool:
        return self.conversation_id is not None and self.conversation_id == other.conversation_id


@dataclass(eq=False)
class SequenceState:
    """One request's tokens, sampling state and outcome. It survives preemption."""

    tenant: str
    tokens: "array[int]"  # the prompt, and then the output as it grows
    # The length that the next turn's prompt should share. A backend that cannot rewind checkpoints there.
    stable_length: int
    settings: SamplingSettings
    seed: int
    max_output_tokens: int | None
    output_state: OutputState
    # Other positions where later prompts are likely to diverge, such as the start of each user message.
    checkpoint_positions: Sequence[int] = ()
    # Warms the KV cache: all but the last prompt token are prefilled, and nothing is decoded.
    prefill_only: bool = False
    # For logprobs. It gets each sampled token with its logits, just before `output_state` does.
    watch_logits: Callable[[int, Logits], None] | None = None
    # The conversation's `TokenRecords`. They go to disk with its KV cache, so that any worker can reuse it.
    records: list[TokenRecord] = field(default_factory=list)
    opening_length: int = 0  # the tokens before the model's first turn
    tiles: Sequence[PlacedTile] = ()  # in order
    usual_chunk: int | None = None  # the length of its prefill chunks, if not the backend's longest
    # False if later prompts seldom share what is past `stable_length`, so its slot may be taken over.
    keeps_tail: bool = True
    outlook: Outlook = field(default_factory=Outlook)
    num_prompt_tokens: int = field(init=False)
    num_cached_tokens: int | None = None  # set when it is first admitted
    admitted_at: float | None = None  # by the monotonic clock
    diverged_at: int | None = None  # token index at which the prompt left a longer cached sequence
    outcome: "Finish.Reason.ValueType | TrunklineError | None" = None
    _uniforms: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)
        self._random = random.Random(self.seed)
        self._penalties = Penalties(self.settings) if penalties_in(self.settings) else None

    @property
    def num_input_tokens(self) -> int:
        return self.num_prompt_tokens - self.prefill_only

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    def usage(self, num_reasoning_tokens: int = 0) -> Usage:
        return Usage(
            input_tokens=self.num_input_tokens,
            # A resumed turn may find its own output cached too.
            cached_tokens=min(self.num_cached_tokens or 0, self.num_input_tokens),
            output_tokens=self.num_output_tokens,
            reasoning_tokens=num_reasoning_tokens,
        )

    def num_tokens_left(self, context: int) -> int:
        """How many more tokens may be generated, within the context and the output limit."""
        left, limit = context - len(self.tokens), self.max_output_tokens
        return left if limit is None else min(left, limit - self.num_output_tokens)

    def sample_requests(self, draft: Sequence[int], masks: Sequence[TokenMask | None]) -> list[SampleRequest]:
        """One request for the next position, and one for the position after each draft token."""
        penalties = self._penalties.for_draft(draft) if self._penalties else [None] * len(masks)
        numbered = enumerate(zip(masks, penalties, strict=True), self.num_output_tokens)
        return [
            SampleRequest(self.settings, mask, self.uniform(index), penalty)
            for index, (mask, penalty) in numbered
        ]

    def accept(self, token: int, context: int) -> None:
        """Appends a sampled token, and sets `outcome` if it ends the sequence."""
        self.tokens.append(token)
        if self._penalties:
            self._penalties.count(token)
        if not self.output_state.accept(token):
            self.outcome = Finish.REASON_STOP
        elif self.num_output_tokens == self.max_output_tokens:
            self.outcome = Finish.REASON_MAX_OUTPUT_TOKENS
        elif not self.num_tokens_left(context):
            self.outcome = Finish.REASON_CONTEXT_FULL

    def uniform(self, index: int) -> float:
        """The random number for that output token. It depends on the seed, not on batching or drafts."""
        while len(self._uniforms) <= index:
            self._uniforms.append(self._random.random())
        return self._uniforms[index]
