"""Keeps the decoded start of each conversation's `input`, so that a request decodes only its last items.

A history is found by its bytes, whether it was sent again, held by a WebSocket or loaded from the store.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import msgspec

from trunkline_edge.apis.responses import wire
from trunkline_edge.apis.responses.history import add_items, num_settled, replaces_earlier
from trunkline_edge.apis.responses.tool_search import listed_tools, lists_tools
from trunkline_edge.core.json_body import WholeEntries, decode_body, raw_fields
from trunkline_edge.core.request import TurnRequest
from trunkline_protos.conversation_pb2 import Conversation
from trunkline_runtime.errors import InvalidRequest
from trunkline_runtime.prefix_memo import PrefixMemo

# A smaller body is decoded as quickly without the cache, and a larger one would take over half of it.
MIN_BYTES = 64 * 1024
_MAX_BYTES = 8_000_000
_OPENING_BYTES = 8 * 1024
# A request that is retried or edited differs in its last items.
_NUM_UNSETTLED = 2


@dataclass(frozen=True)
class _DecodedStart:
    """All that the first items of an `input` add to a turn."""

    num_items: int = 0
    # Where the next item starts in the array's JSON.
    end: int = len(b"[")
    # A serialized Conversation, with the items and any reasoning effort that they set.
    conversation: bytes = b""
    left_out: frozenset[str] = frozenset()
    file_part_type: str | None = None
    # The JSON of the items that list tools.
    listings: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class ParsedBody:
    """A request whose first input items may be decoded already. `request` and `rest` then lack those."""

    body: bytes
    rest: bytes
    request: wire.Request
    start: _DecodedStart = _DecodedStart()
    # The JSON of the whole `input`, and a function that caches the start of it.
    array: bytes = b""
    keep: Callable[[bytes, _DecodedStart], None] | None = None

    @classmethod
    def whole(cls, body: bytes) -> "ParsedBody":
        return cls(body, body, decode_body(body, wire.Request))

    @property
    def items(self) -> Sequence[wire.Item]:
        given = self.request.input
        return [wire.Item(role="user", content=given)] if isinstance(given, str) else given or ()

    def add_input(self, turn: TurnRequest) -> list[tuple[wire.Tool, bool]]:
        """Adds all of `input` to the turn, and returns the tools that its items list."""
        start, items, whole = self.start, self.items, WholeEntries(self.body)
        if self.keep and (count := num_settled(items[:-_NUM_UNSETTLED])):
            start, items = self._extended(count, whole), items[count:]
            self.keep(self.array[: start.end], start)
        turn.conversation.MergeFromString(start.conversation)
        turn.left_out |= start.left_out
        turn.file_part_type = start.file_part_type
        add_items(turn, items, whole, start.num_items)
        return listed_tools([*(decode_body(listing, wire.Item) for listing in start.listings), *items])

    def _extended(self, count: int, whole: WholeEntries) -> _DecodedStart:
        """Decodes that many more items."""
        start, items, added = self.start, self.items[:count], TurnRequest("", Conversation())
        add_items(added, items, whole, start.num_items)
        texts, end = decode_body(b"[" + self.array[start.end :], list[msgspec.Raw]), len(self.array)
        for text in reversed(texts[count:]):
            end = self.array.rindex(text, 0, end)
        listings = (bytes(text) for text, item in zip(texts, items, strict=False) if lists_tools(item))
        return _DecodedStart(
            start.num_items + count,
            end,
            start.conversation + added.conversation.SerializeToString(),
            start.left_out | added.left_out,
            added.file_part_type or start.file_part_type,
            (*start.listings, *listings),
        )


class InputCache:
    """It is bounded and thread-safe, and tenants share nothing."""

    def __init__(self) -> None:
        self._starts: PrefixMemo[bytes, _DecodedStart] = PrefixMemo()

    def parse(self, tenant: str, body: bytes) -> ParsedBody:
        if MIN_BYTES <= len(body) <= _MAX_BYTES:
            # An error must name its place in the whole body.
            with contextlib.suppress(InvalidRequest):
                if parsed := self._parse_rest(tenant, body):
                    return parsed
        return ParsedBody.whole(body)

    def _parse_rest(self, tenant: str, body: bytes) -> ParsedBody | None:
        fields = raw_fields(body)
        if not (array := bytes(fields.get("input", b""))).startswith(b"["):
            return None
        key: Hashable = tenant, hash((bytes(fields.get("prompt_cache_key", b"")), array[:_OPENING_BYTES]))
        start = self._starts.find(key, array) or _DecodedStart()
        rest = msgspec.json.encode(fields | {"input": msgspec.Raw(b"[" + array[start.end :])})
        parsed = ParsedBody(
            body,
            rest,
            decode_body(rest, wire.Request),
            start,
            array,
            functools.partial(self._starts.keep, key),
        )
        return None if replaces_earlier(parsed.items) else parsed
