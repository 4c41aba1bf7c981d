"""The extension field `mcp`, in which APIs that have no items for server-side tools show them."""

from collections.abc import Sequence

from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.responses import wire
from trunkline_edge.apis.responses.mcp_history import McpHistory
from trunkline_edge.apis.responses.mcp_output import McpEvent, McpOutput
from trunkline_edge.apis.responses.output import Output
from trunkline_edge.turn_events import ServerCall
from trunkline_protos.conversation_pb2 import Conversation


class McpSteps:
    """A step is an item of the Responses API. A stream has each call twice: as it starts and as it ends."""

    def __init__(self) -> None:
        self._output = Output()
        self._items = McpOutput(self._output)

    @property
    def field(self) -> Json:
        """All that have ended."""
        return {"mcp": self._output.finished} if self._output.finished else {}

    def encode(self, event: McpEvent) -> list[Json]:
        self._items.encode(event)
        events = self._output.take_events()
        if isinstance(event, ServerCall):
            return [events[0]["item"] | {"arguments": event.call.arguments}]
        return [each["item"] for each in events if each["type"] == "response.output_item.done"]


def add_steps(conversation: Conversation, steps: Sequence[wire.Item]) -> None:
    """Puts the calls of a replayed message into history, with their results."""
    calls = {step.id or index: step for index, step in enumerate(steps) if step.type == "mcp_call"}
    history = McpHistory(conversation, ())
    for call in calls.values():
        history.add(call)
    history.end_round()
