"""Keeps the messages of each conversation's past, so that a turn converts only its new items."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from trunkline_inference.prompt.environment import ChatMessage
from trunkline_inference.prompt.literal_text import LiteralText
from trunkline_inference.prompt.messages import is_models, round_messages, rounds
from trunkline_inference.prompt.prefix_memo import PrefixMemo
from trunkline_protos.conversation_pb2 import Conversation


@dataclass(frozen=True)
class _Past:
    """Items up to a turn of the model. Nothing after them changes their messages."""

    encoded: bytes
    num_items: int = 0
    messages: Sequence[ChatMessage] = ()


class Histories:
    """Safe to call from any thread. Callers must not change the messages."""

    def __init__(self, literal: LiteralText) -> None:
        self._literal = literal
        self._pasts: PrefixMemo[bytes, _Past] = PrefixMemo()

    def messages(self, conversation: Conversation) -> list[ChatMessage]:
        items, tenant = conversation.items, conversation.tenant
        opening = Conversation(
            tenant=tenant, items=itertools.takewhile(lambda item: not is_models(item), items)
        )
        key = hashlib.sha256(opening.SerializeToString()).digest()
        # Protobuf writes the tenant, and then the items one by one: equal bytes are equal items.
        past = self._pasts.find(key, conversation.SerializeToString())
        if not (past and past.num_items < len(items) and is_models(items[past.num_items])):
            past = _Past(Conversation(tenant=tenant).SerializeToString())
        new = items[past.num_items :]
        *closed, last = rounds(new)
        messages = [*past.messages, *(m for done in closed for m in round_messages(done, self._literal))]
        if last.start:
            encoded = past.encoded + Conversation(items=new[: last.start]).SerializeToString()
            self._pasts.keep(key, encoded, _Past(encoded, past.num_items + last.start, messages))
        return messages + round_messages(last, self._literal)
