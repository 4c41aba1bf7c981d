"""The `mcp` extension field, which shows server-side tool calls in Chat Completions and Messages."""

from collections.abc import Sequence
from contextlib import aclosing

from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.responses import wire
from trunkline_edge.apis.responses.mcp_history import McpHistory
from trunkline_edge.apis.responses.mcp_output import McpEvent, McpOutput
from trunkline_edge.apis.responses.output import Output
from trunkline_edge.core.events import (
    Annotation,
    Finished,
    ReasoningDelta,
    ServerCall,
    TextDelta,
    TurnBatches,
    TurnEvent,
)
from trunkline_edge.core.mcp_request import ApprovalAnswers
from trunkline_edge.core.request import TurnRequest
from trunkline_protos.conversation_pb2 import Conversation, Logprobs


class McpSteps:
    """Collects MCP steps as Responses API items. A stream shows a call as it starts and as it ends."""

    def __init__(self) -> None:
        self._output = Output()
        self._items = McpOutput(self._output)
        self._num_taken = 0

    @property
    def field(self) -> Json:
        """The `mcp` field with every finished step, or nothing if there is none."""
        return {"mcp": self._output.finished} if self._output.finished else {}

    def take_calls(self) -> Json:
        """Returns the `mcp` field with the calls that have finished since the last take."""
        steps, self._num_taken = self._output.finished[self._num_taken :], len(self._output.finished)
        calls = [step for step in steps if step["type"] == "mcp_call"]
        return {"mcp": calls} if calls else {}

    def encode(self, event: McpEvent) -> list[Json]:
        self._items.encode(event)
        events = self._output.take_events()
        if isinstance(event, ServerCall):
            return [events[0]["item"] | {"arguments": event.call.arguments}]
        return [each["item"] for each in events if each["type"] == "response.output_item.done"]


def add_steps(conversation: Conversation, steps: Sequence[wire.Item]) -> None:
    """Puts the calls of a replayed message into history, with their results."""
    # A message that was joined from a stream has each call twice. The later one has the result.
    calls = {step.id or index: step for index, step in enumerate(steps) if step.type == "mcp_call"}
    history = McpHistory(conversation, (), ApprovalAnswers())
    for call in calls.values():
        history.add(call)
    history.end_round()


def keep_answer_parsable(request: TurnRequest, turn: TurnBatches) -> TurnBatches:
    """Turns the text before a server-side call into reasoning, if the client asked for structured output.

    These APIs join all rounds into one message, so only the last round's text may count as the answer.
    """
    conversation, server_tools = request.conversation, request.server_tools
    if not conversation.HasField("output_format"):
        return turn
    # A search is among the hosted tools until its model is chosen, and among the server-side ones after.
    searches = conversation.hosted_tools or any(tool.name.server_side for tool in conversation.tools)
    may_call = server_tools.entries or server_tools.search or searches
    return _with_remarks_as_reasoning(turn) if may_call else turn


async def _with_remarks_as_reasoning(turn: TurnBatches) -> TurnBatches:
    # Events are held from a round's first text until it is known whether a server-side call follows.
    held: list[TurnEvent] = []
    async with aclosing(turn):
        async for events in turn:
            ready: list[TurnEvent] = []
            for event in events:
                held.append(event)
                if isinstance(event, ServerCall):
                    held = [
                        _as_reasoning(each) for each in held if not isinstance(each, Logprobs | Annotation)
                    ]
                if isinstance(event, Finished) or not isinstance(held[0], TextDelta):
                    ready, held = ready + held, []
            if ready:
                yield ready


def _as_reasoning(event: TurnEvent) -> TurnEvent:
    return ReasoningDelta(event.text) if isinstance(event, TextDelta) else event
