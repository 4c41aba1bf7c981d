"""Puts a history in the order that upstreams insist on: each model turn whole, then its calls' results."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from trunkline_protos.conversation_pb2 import (
    ROLE_ASSISTANT,
    ROLE_SYSTEM,
    Conversation,
    File,
    Item,
    Message,
    Part,
    ToolCall,
)

IMAGE_NOTE = "[An image was left out: this model takes text only.]"
_NO_RESULT = "[This call has no result. It may not have run.]"
_NO_CALL = "[The result of a tool call that is no longer in the history:]"


# `gc=False`: a long history makes hundreds of these on every turn, and they hold no cycles.
class Exchange(msgspec.Struct, gc=False):
    """A tool call with its result."""

    call: ToolCall
    # This id is unique in the history, and the same on every turn.
    call_id: str
    # The result: its text, or its parts if an image or a PDF is among them.
    result: str | Sequence[Part] = _NO_RESULT


class ModelTurn(msgspec.Struct, gc=False):
    """All that the model wrote in one turn."""

    # Reasoning, messages, hosted items and calls, as the model wrote them.
    steps: list[Item | Exchange]
    exchanges: list[Exchange]


@dataclass(frozen=True)
class History:
    """A conversation as instructions, followed by messages and model turns."""

    # The leading system messages, joined.
    instructions: str
    entries: Sequence[Message | ModelTurn]


def arrange(conversation: Conversation, short_ids: bool) -> History:
    """Groups items into model turns, and pairs each call with its result."""
    leading = list(itertools.takewhile(_is_instruction, conversation.items))
    entries: list[Message | ModelTurn] = []
    turn: ModelTurn | None = None
    # Some servers number the calls of each turn from 0, so a result is for the latest turn with its id.
    unanswered: dict[str, tuple[ModelTurn, list[Exchange]]] = {}
    used_ids: set[str] = set()
    kind_of = Item.WhichOneof  # Protobuf is slow to find a method on each message.
    for item in conversation.items[len(leading) :]:
        kind = kind_of(item, "kind")
        if kind == "result":
            result = item.result
            if (waiting := unanswered.get(result.call_id)) and waiting[1]:
                waiting[1].pop(0).result = _text_or_parts(result.parts)
                # A late result moves up to its call, so it does not split the text of another turn.
                turn = turn if turn and not turn.exchanges else None
            else:
                turn = None
                entries.append(Message(parts=[Part(text=_NO_CALL), *result.parts]))
            continue
        if kind == "message" and item.message.role != ROLE_ASSISTANT:
            turn = None
            entries.append(item.message)
            continue
        if turn is None:
            entries.append(turn := ModelTurn([], []))
        if kind != "call":
            turn.steps.append(item)
            continue
        call_id = (call := item.call).call_id
        is_fit = call_id and not short_ids and call_id not in used_ids
        exchange = Exchange(call, call_id if is_fit else _new_id(call_id, len(used_ids)))
        used_ids.add(exchange.call_id)
        if (waiting := unanswered.get(call_id)) and waiting[0] is turn:
            waiting[1].append(exchange)
        else:
            unanswered[call_id] = turn, [exchange]
        turn.steps.append(exchange)
        turn.exchanges.append(exchange)
    return History("\n\n".join(text_of(item.message.parts) for item in leading), entries)


def _is_instruction(item: Item) -> bool:
    return item.message.role == ROLE_SYSTEM and not has_image(item.message.parts)


def _new_id(call_id: str, num_earlier: int) -> str:
    """Nine letters or digits, which is all that Mistral's templates take."""
    return hashlib.sha256(f"{num_earlier} {call_id}".encode()).hexdigest()[:9]


def _text_or_parts(parts: Sequence[Part]) -> str | Sequence[Part]:
    # Nearly every result is one text, and looping over a protobuf field costs more than the rest of its work.
    if len(parts) == 1 and (text := (only := parts[0]).text) and not Part.HasField(only, "file"):
        return text
    return parts if has_image(parts) or has_pdf(parts) else text_of(parts)


def has_image(parts: Iterable[Part]) -> bool:
    return any(part.HasField("image_url") for part in parts)


def has_pdf(parts: Iterable[Part]) -> bool:
    return any(part.HasField("file") for part in parts)


def pdf_fields(file: File) -> dict[str, str]:
    """Returns a PDF as both of OpenAI's APIs write it."""
    name = file.name if file.name.lower().endswith(".pdf") else f"{file.name or 'document'}.pdf"
    return {"filename": name, "file_data": f"data:application/pdf;base64,{file.base64.decode()}"}


def text_of(parts: Iterable[Part], image_note: str = IMAGE_NOTE) -> str:
    return "\n".join([image_note if part.HasField("image_url") else part.text for part in parts])
