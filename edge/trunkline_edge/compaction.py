"""Has the model summarize a conversation, in an item that any model can read later in its place."""

import base64
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from trunkline_edge.errors import FruitlessTurn
from trunkline_edge.offers import Offers
from trunkline_edge.seams import Model
from trunkline_edge.turn import run_turn
from trunkline_edge.turn_events import Accepted, Ending, Finished, HostedItem, TextDelta, TurnEvent
from trunkline_protos.conversation_pb2 import Conversation, ItemEnd, Message, Part, ToolCall, ToolChoice
from trunkline_runtime.errors import InvalidRequest

_REQUEST = """\
The conversation is about to be replaced by your summary of it, so call no tool now. Write what someone \
needs to take over: the task and the user's constraints, what is done and what was learned, the files, \
commands and values that matter, and the steps that remain."""
_INTRODUCTION = "The earlier conversation was replaced by this summary of it. Go on from where it ends.\n\n"
# Clients store these items, so this form must always stay readable. It needs no key and no state.
_PREFIX = "trunkline.summary.1."


async def compact(
    conversation: Conversation, offers: Offers, model: Model
) -> AsyncGenerator[list[TurnEvent], None]:
    """The tools stay in the prompt, which is cached with them, unless the model calls one all the same."""
    conversation.items.add(message=Message(parts=[Part(text=_REQUEST)]))
    conversation.ClearField("output_format")
    conversation.sampling.ClearField("stop")
    conversation.hints.is_automatic = True
    for mode in (ToolChoice.MODE_AUTO, ToolChoice.MODE_NONE):
        conversation.tool_choice.CopyFrom(ToolChoice(mode=mode))
        texts: list[str] = []
        async with aclosing(run_turn(conversation, offers, model)) as batches:
            async for event in (event async for events in batches for event in events):
                if isinstance(event, ToolCall):
                    break
                if isinstance(event, TextDelta):
                    texts.append(event.text)
                elif isinstance(event, ItemEnd):
                    texts.append("\n\n")
                elif isinstance(event, Accepted):
                    yield [event]
                elif isinstance(event, Finished) and event.ending is not Ending.COMPLETE:
                    raise FruitlessTurn(f"The model's summary was cut off ({event.ending.value}).")
                elif isinstance(event, Finished) and (summary := "".join(texts).strip()):
                    yield [_item(summary)]
                    yield [event]
                    return
    raise FruitlessTurn("The model wrote no summary of the conversation.")


def _item(summary: str) -> HostedItem:
    content = _PREFIX + base64.urlsafe_b64encode(summary.encode()).decode()
    item = {"id": f"cmp_{secrets.token_hex(16)}", "type": "compaction", "encrypted_content": content}
    return HostedItem(msgspec.json.encode(item).decode())


def summary_message(encrypted_content: str) -> Message:
    if not encrypted_content.startswith(_PREFIX):
        raise InvalidRequest("another server made this `compaction`, and only it can read it.")
    try:
        summary = base64.b64decode(encrypted_content.removeprefix(_PREFIX), b"-_", validate=True).decode()
    except ValueError as error:
        raise InvalidRequest("this `compaction` is damaged.") from error
    return Message(parts=[Part(text=_INTRODUCTION + summary)])
