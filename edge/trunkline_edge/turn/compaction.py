"""Compaction: the model summarizes a conversation into an item that replaces it, for any model."""

import base64
from contextlib import aclosing

import msgspec

from trunkline_edge.core.errors import FruitlessTurn
from trunkline_edge.core.events import (
    Accepted,
    Ending,
    Finished,
    HostedItem,
    ServerCall,
    TextDelta,
    TurnBatches,
)
from trunkline_edge.core.ids import new_id
from trunkline_edge.core.interfaces import Model
from trunkline_edge.core.thread_offload import HEAVY_ITEMS, off_loop_if
from trunkline_edge.turn.history_chunks import HistoryChunks
from trunkline_edge.turn.loop import run_turn, summed_usage
from trunkline_edge.turn.tool_offers import Offers
from trunkline_protos.conversation_pb2 import (
    Conversation,
    Item,
    ItemEnd,
    Message,
    Part,
    ToolCall,
    ToolChoice,
    Usage,
)
from trunkline_runtime.errors import ContextOverflow, InvalidRequest

_REQUEST = """\
The conversation is about to be replaced by your summary of it, so call no tool now. Write what someone \
needs to take over: the task and the user's constraints, what is done and what was learned, the files, \
commands and values that matter, and the steps that remain."""
_INTRODUCTION = "The earlier conversation was replaced by this summary of it. Go on from where it ends.\n\n"
# Clients store these items, so this form must always stay readable. It needs no key and no state.
_PREFIX = "trunkline.summary.1."


async def compact(conversation: Conversation, offers: Offers, model: Model) -> TurnBatches:
    conversation.ClearField("output_format")
    conversation.sampling.ClearField("stop")
    conversation.hints.is_automatic = True
    summarizer = _Summarizer(offers, model)
    async with aclosing(summarizer.run(conversation)) as batches:
        async for events in batches:
            yield events
    yield [_item(summarizer.summary)]
    yield [Finished(summarizer.usage, Ending.COMPLETE, cache_break=summarizer.cache_break)]


class _Summarizer:
    def __init__(self, offers: Offers, model: Model) -> None:
        # The summary of all the history that has been processed so far.
        self.summary = ""
        self.usage = Usage()
        self.cache_break = ""
        self._offers = offers
        self._model = model

    async def run(self, conversation: Conversation) -> TurnBatches:
        """Summarizes the history, in chunks if it does not fit: agents often compact after an overflow."""
        conversation.items.add(message=Message(parts=[Part(text=_REQUEST)]))
        chunks: HistoryChunks | None = None
        asked = conversation
        while True:
            try:
                async with aclosing(self._summarize(asked)) as batches:
                    async for events in batches:
                        yield events
            except ContextOverflow:
                items = conversation.items[:-1]
                chunks = chunks or await off_loop_if(len(items) > HEAVY_ITEMS, HistoryChunks, items)
                if not chunks.shrink():
                    raise
            else:
                if chunks is None:
                    return
                chunks.advance()
                if chunks.is_empty:
                    return
            asked = self._with_next_chunk(conversation, chunks)

    def _with_next_chunk(self, conversation: Conversation, chunks: HistoryChunks) -> Conversation:
        asked = Conversation(
            **{field.name: value for field, value in conversation.ListFields() if field.name != "items"}
        )
        earlier = [Item(message=_in_place_of_history(self.summary))] if self.summary else []
        asked.items.extend([*chunks.instructions, *earlier, *chunks.next_chunk(), conversation.items[-1]])
        return asked

    async def _summarize(self, conversation: Conversation) -> TurnBatches:
        """Asks for a summary. The tools stay, for the prefix cache's sake, unless the model calls one."""
        for mode in (ToolChoice.MODE_AUTO, ToolChoice.MODE_NONE):
            conversation.tool_choice.CopyFrom(ToolChoice(mode=mode))
            texts: list[str] = []
            async with aclosing(run_turn(conversation, self._offers, self._model)) as batches:
                async for event in (event async for events in batches for event in events):
                    if isinstance(event, ToolCall | ServerCall):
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
                        self.summary, self.cache_break = summary, event.cache_break
                        self.usage = summed_usage([self.usage, event.usage])
                        return
        raise FruitlessTurn("The model wrote no summary of the conversation.")


def _item(summary: str) -> HostedItem:
    content = _PREFIX + base64.urlsafe_b64encode(summary.encode()).decode()
    item = {"id": new_id("cmp"), "type": "compaction", "encrypted_content": content}
    return HostedItem(msgspec.json.encode(item).decode())


def summary_message(encrypted_content: str) -> Message:
    """Decodes a compaction item's content into the message that stands for the earlier history."""
    if not encrypted_content.startswith(_PREFIX):
        raise InvalidRequest("another server made this `compaction`, and only it can read it.")
    try:
        summary = base64.b64decode(encrypted_content.removeprefix(_PREFIX), b"-_", validate=True).decode()
    except ValueError as error:
        raise InvalidRequest("this `compaction` is damaged.") from error
    return _in_place_of_history(summary)


def _in_place_of_history(summary: str) -> Message:
    return Message(parts=[Part(text=_INTRODUCTION + summary)])
