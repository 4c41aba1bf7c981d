"""Converts one generation into turn events, and checks whether the model finished its turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from trunkline_edge.core.call_identity import canonical_arguments
from trunkline_edge.core.errors import FruitlessTurn
from trunkline_edge.core.events import (
    Accepted,
    Annotation,
    HostedItem,
    ReasoningDelta,
    SearchCall,
    ServerCall,
    TextDelta,
    TurnEvent,
)
from trunkline_edge.core.ids import new_call_id
from trunkline_edge.core.web_search import SEARCH_ID_PREFIX, SEARCH_NAME
from trunkline_edge.telemetry.request_context import note_repairs, note_warning, shortened
from trunkline_edge.turn.tool_offers import TurnTools
from trunkline_protos.conversation_pb2 import Conversation, Event, Finish, ToolCall, ToolChoice, WrittenCall
from trunkline_runtime.errors import ContextOverflow, Unavailable


@dataclass(frozen=True)
class IncompleteTurn:
    """A way in which a model fails to finish its turn."""

    # The label under which the monitor counts the retry.
    kind: str
    # The error for the client. It completes a sentence that begins "The model".
    reason: str
    # The reminder that the model gets before it tries again.
    note: str
    # The next attempt is held to a call.
    needs_call: bool = False


_EMPTY = IncompleteTurn(
    "empty_turn",
    "ended its turn with no text and no tool call",
    "Your turn ended with no answer. Give your answer or make a tool call now.",
)
_BROKEN_CALL = IncompleteTurn(
    "broken_call",
    "ended its turn in the middle of a tool call, or wrote one that could not be read",
    "Your last tool call was not complete or not well formed, so it did not run. Write it again, whole.",
    needs_call=True,
)
_MALFORMED_ARGUMENTS = IncompleteTurn(
    "malformed_arguments",
    "wrote a tool call whose arguments are not one JSON object",
    "The arguments of your last tool call were not one valid JSON object, so it did not run. Make it again.",
    needs_call=True,
)
_FORBIDDEN_CALL = IncompleteTurn(
    "forbidden_call",
    "called a tool that `tool_choice` rules out",
    "That tool is not available now, so nothing ran. Go on without it.",
)
_MISSING_CALL = IncompleteTurn(
    "missing_call",
    "made no tool call, although this turn requires one",
    "A tool call is required. Make it now.",
    needs_call=True,
)


class Delivered:
    """What the client has been sent in all of a turn's attempts, so that no retry sends it twice."""

    def __init__(self, conversation: Conversation) -> None:
        self.has_text = False
        self.has_hosted_item = False
        self.calls: list[ToolCall] = []
        self._conversation = conversation
        self._used_ids: set[str] | None = None

    @property
    def has_output(self) -> bool:
        return self.has_text or self.has_hosted_item or bool(self.calls)

    def claim(self, call_id: str) -> bool:
        """Whether the upstream's call id is unused. It may need its id back, but some reuse ids each turn."""
        if not call_id:
            return False
        if self._used_ids is None:
            self._used_ids = {item.call.call_id for item in self._conversation.items}
        is_new = call_id not in self._used_ids
        self._used_ids.add(call_id)
        return is_new


def _identity(call: ToolCall) -> tuple[str, str, str]:
    return call.name.namespace, call.name.name, canonical_arguments(call.arguments)


class Attempt:
    """One generation of a turn. With `runs_tools`, any call but to a client's tool becomes a ServerCall."""

    def __init__(self, tools: TurnTools, delivered: Delivered, needs_call: bool, runs_tools: bool) -> None:
        # All that this attempt has yielded. A retry's history is made from it.
        self.events: list[TurnEvent] = []
        self._tools = tools
        self._delivered = delivered
        self._needs_call = needs_call
        self._runs_tools = runs_tools
        # Only a call is still wanted of a retry that follows text. Its own text would say the same again.
        self._is_muted = delivered.has_text
        self._earlier_calls = set(map(_identity, delivered.calls))
        self._refused_call: IncompleteTurn | None = None
        self._finish: Finish | None = None
        self._kind: str | None = None
        # Leading whitespace, held back until other text follows. None once that has happened.
        self._blank: list[str] | None = []

    async def read(self, batch: Sequence[Event]) -> list[TurnEvent]:
        events: list[TurnEvent] = []
        for event in batch:
            kind = event.WhichOneof("kind")
            if self._is_muted and kind in ("text", "logprobs", "annotation_json"):
                continue
            if kind != self._kind and kind not in ("logprobs", "annotation_json"):
                self._kind, self._blank = kind, []
            if kind == "text":
                if text := self._unless_blank(event.text):
                    self._delivered.has_text = True
                    events.append(TextDelta(text))
            elif kind == "reasoning":
                if text := self._unless_blank(event.reasoning):
                    events.append(ReasoningDelta(text))
            elif kind == "call":
                events += await self._deliver(event.call)
            elif kind == "accepted":
                events.append(Accepted(event.accepted.worker))
            elif kind == "finish":
                self._finish = event.finish
                note_repairs(event.finish.repairs)
            elif kind == "annotation_json":
                events.append(Annotation(event.annotation_json))
            elif kind == "hosted_json":
                self._delivered.has_hosted_item, self._needs_call = True, False
                events.append(HostedItem(event.hosted_json))
            elif kind:
                events.append(getattr(event, kind))
        self.events += events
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
        answer = await self._tools.resolve(written)
        # A server-side tool's `problem` goes to the model as the call's result, which asks it again too.
        if answer is None or (answer.is_malformed and not answer.problem):
            self._refused_call = _FORBIDDEN_CALL if answer is None else _MALFORMED_ARGUMENTS
            return []
        call, self._needs_call = answer.call, False
        if self._earlier_calls and _identity(call) in self._earlier_calls:
            return []
        self._delivered.calls.append(call)
        note_repairs(answer.repairs)
        if not answer.resolved:
            note_warning(f"The model called `{shortened(written.name)}`, which is no tool of the request.")
        repairs: list[TurnEvent] = [repair] if (repair := self._tools.repair(written, answer)) else []
        if call.name == SEARCH_NAME:
            call.call_id = new_call_id(SEARCH_ID_PREFIX)
            return [*repairs, SearchCall(call, problem=answer.problem)]
        if call.name.server_side or (self._runs_tools and not answer.resolved):
            call.name.server_side = True
            call.call_id = new_call_id("mcp")
            return [*repairs, ServerCall(call, problem=answer.problem)]
        call.call_id = written.call_id if self._delivered.claim(written.call_id) else new_call_id("call")
        return [*repairs, call]

    def checked_finish(self) -> Finish:
        """Returns the Finish event. Raises if there was none, the model looped, or the context filled up."""
        if self._finish is None:
            raise Unavailable("The model's output ended before its turn was finished.")
        if self._finish.reason == Finish.REASON_REPETITION:
            raise FruitlessTurn("The model was stopped because it kept repeating itself.")
        if self._finish.reason == Finish.REASON_CONTEXT_FULL:
            usage = self._finish.usage
            raise ContextOverflow(
                f"The model's context is full: {usage.input_tokens} tokens of input and "
                f"{usage.output_tokens} of output left no room to finish the turn."
            )
        return self._finish

    def incomplete(self) -> IncompleteTurn | None:
        """Why the model must be asked again, or None if it finished its turn."""
        finish = self.checked_finish()
        if self._delivered.calls and self._tools.choice.single_call:
            return None
        if finish.reason == Finish.REASON_BROKEN_CALL:
            return _FORBIDDEN_CALL if self._tools.choice.mode == ToolChoice.MODE_NONE else _BROKEN_CALL
        if self._refused_call:
            return self._refused_call
        if self._needs_call:
            return _MISSING_CALL
        return None if self._delivered.has_output or finish.stop_sequence else _EMPTY
