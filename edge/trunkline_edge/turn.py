"""The turn loop, the same for every API and every model: offer the tools, generate, resolve the calls."""

import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from trunkline_edge.errors import BrokenTurn, FruitlessTurn
from trunkline_edge.heavy_work import HEAVY_ITEMS, off_loop_if
from trunkline_edge.offers import Offers, TurnTools
from trunkline_edge.seams import Accepted, Finished, Model, ReasoningDelta, TextDelta, TurnEvent
from trunkline_protos.conversation_pb2 import (
    ROLE_SYSTEM,
    Conversation,
    Event,
    Finish,
    Part,
    ToolChoice,
    Usage,
    WrittenCall,
)
from trunkline_runtime.errors import ContextOverflow, Unavailable

MAX_CONTINUATIONS = 2


@dataclass(frozen=True)
class _Lapse:
    """A way in which a model fails to finish its turn."""

    # For the client, after "The model".
    reason: str
    # For the model.
    note: str


_EMPTY = _Lapse(
    "ended its turn with no text and no tool call",
    "Your turn ended with no answer. Give your answer or make a tool call now.",
)
_BROKEN_CALL = _Lapse(
    "ended its turn in the middle of a tool call",
    "Your tool call was not complete, so nothing ran. Write the whole call again.",
)
_FORBIDDEN_CALL = _Lapse(
    "called a tool that `tool_choice` rules out",
    "That tool is not available now, so nothing ran. Go on without it.",
)
_MISSING_CALL = _Lapse(
    "made no tool call, although `tool_choice` requires one",
    "A tool call is required. Make it now.",
)


async def run_turn(
    conversation: Conversation, offers: Offers, model: Model
) -> AsyncGenerator[list[TurnEvent], None]:
    """Yields the events that are ready together, ending with Finished, or raises a TrunklineError."""
    tools = await offers.tools_for(conversation)
    request = await off_loop_if(len(conversation.items) > HEAVY_ITEMS, tools.for_model, conversation)
    sampling = request.conversation.sampling
    usages: list[Usage] = []
    while True:
        attempt = _Attempt(tools, conversation.tool_choice.mode == ToolChoice.MODE_REQUIRED)
        async with aclosing(model.generate(request)) as batches:
            async for batch in batches:
                if events := await attempt.read(batch):
                    yield events
        finish = attempt.checked_finish()
        usages.append(finish.usage)
        lapse = attempt.lapse()
        cut_off = finish.reason == Finish.REASON_MAX_OUTPUT_TOKENS
        if cut_off or lapse is None:
            break
        if attempt.has_output:
            raise BrokenTurn(f"The model {lapse.reason}.")
        if len(usages) > MAX_CONTINUATIONS:
            raise FruitlessTurn(f"The model {lapse.reason}. It was asked {len(usages)} times.")
        if sampling.HasField("max_output_tokens"):
            if cut_off := sampling.max_output_tokens <= finish.usage.output_tokens:
                break
            sampling.max_output_tokens -= finish.usage.output_tokens
        if reasoning := "".join(attempt.reasoning):
            request.conversation.items.add(reasoning=reasoning)
        note = request.conversation.items.add().message
        note.role = ROLE_SYSTEM
        note.parts.append(Part(text=lapse.note))
    yield [Finished(_total(usages), cut_off)]


def _total(usages: Sequence[Usage]) -> Usage:
    """The client's input counts once: agents read input plus output as the size of their context."""
    return Usage(
        input_tokens=usages[0].input_tokens,
        cached_tokens=usages[0].cached_tokens,
        output_tokens=sum(usage.output_tokens for usage in usages),
        reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
    )


class _Attempt:
    """Reads one generation into turn events, and judges how it ended."""

    def __init__(self, tools: TurnTools, needs_call: bool) -> None:
        self.reasoning: list[str] = []
        self.has_output = False
        self._tools = tools
        self._needs_call = needs_call
        self._has_forbidden_call = False
        self._finish: Finish | None = None
        self._kind: str | None = None
        # The whitespace that a run of deltas began with, held until something else follows; then None.
        self._blank: list[str] | None = []

    async def read(self, batch: Sequence[Event]) -> list[TurnEvent]:
        events: list[TurnEvent] = []
        for event in batch:
            kind = event.WhichOneof("kind")
            if kind != self._kind:
                self._kind, self._blank = kind, []
            if kind == "text" and (text := self._unless_blank(event.text)):
                self.has_output = True
                events.append(TextDelta(text))
            elif kind == "reasoning" and (text := self._unless_blank(event.reasoning)):
                self.reasoning.append(text)
                events.append(ReasoningDelta(text))
            elif kind == "call":
                events += await self._deliver(event.call)
            elif kind == "accepted":
                events.append(Accepted())
            elif kind == "finish":
                self._finish = event.finish
        return events

    def _unless_blank(self, delta: str) -> str:
        if self._blank is None:
            return delta
        self._blank.append(delta)
        if not delta.strip():
            return ""
        text, self._blank = "".join(self._blank), None
        return text

    async def _deliver(self, written: WrittenCall) -> list[TurnEvent]:
        call = await self._tools.resolve(written)
        if call is None:
            self._has_forbidden_call = True
            return []
        call.call_id = f"call_{secrets.token_hex(12)}"
        self.has_output = True
        self._needs_call = False
        return [call]

    def checked_finish(self) -> Finish:
        if self._finish is None:
            raise Unavailable("The model's output ended before its turn was finished.")
        if self._finish.reason == Finish.REASON_CONTEXT_FULL:
            usage = self._finish.usage
            raise ContextOverflow(
                f"The model's context is full: {usage.input_tokens} tokens of input and "
                f"{usage.output_tokens} of output left no room to finish the turn."
            )
        return self._finish

    def lapse(self) -> _Lapse | None:
        if self.checked_finish().reason == Finish.REASON_BROKEN_CALL:
            return _BROKEN_CALL
        if self._has_forbidden_call:
            return _FORBIDDEN_CALL
        if self._needs_call:
            return _MISSING_CALL
        return None if self.has_output else _EMPTY
