"""Caches each conversation's chat messages, so that a request converts only its new items."""

import hashlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from trunkline_inference.prompt.environment import ChatMessage
from trunkline_inference.prompt.messages import Round, is_models, rounds
from trunkline_protos.conversation_pb2 import Conversation
from trunkline_runtime.prefix_memo import PrefixMemo


@dataclass(frozen=True)
class _HistoryPrefix:
    """The items before an assistant turn, and their messages, which no later item can change."""

    encoded: bytes
    num_items: int = 0
    messages: Sequence[ChatMessage] = ()
    lineage: Hashable = field(default_factory=object)


@dataclass(frozen=True)
class History:
    messages: list[ChatMessage]
    # It is the same for a request that continues this one, and never for another tenant's.
    lineage: Hashable
    # The size of the whole request, with its tools.
    num_bytes: int


class HistoryCache:
    """Converts items to chat messages. It is thread-safe, and callers must not change the messages."""

    def __init__(self, convert: Callable[[Round], list[ChatMessage]]) -> None:
        self._convert = convert
        self._prefixes: PrefixMemo[bytes, _HistoryPrefix] = PrefixMemo()

    def history(self, conversation: Conversation) -> History:
        items, tenant = conversation.items, conversation.tenant
        opening = Conversation(
            tenant=tenant, items=itertools.takewhile(lambda item: not is_models(item), items)
        )
        key = hashlib.sha256(opening.SerializeToString()).digest()
        # Protobuf serializes the tenant and then each item, so a common byte prefix means common items.
        past = self._prefixes.find(key, serialized := conversation.SerializeToString())
        if not (past and past.num_items < len(items) and is_models(items[past.num_items])):
            past = _HistoryPrefix(Conversation(tenant=tenant).SerializeToString())
        new = items[past.num_items :]
        *closed, last = rounds(new)
        messages = [*past.messages, *(m for done in closed for m in self._convert(done))]
        if last.start:
            encoded = past.encoded + Conversation(items=new[: last.start]).SerializeToString()
            longer = _HistoryPrefix(encoded, past.num_items + last.start, messages, past.lineage)
            self._prefixes.keep(key, encoded, longer)
        return History(messages + self._convert(last), past.lineage, len(serialized))
