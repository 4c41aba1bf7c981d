"""Keeps the decoded start of each conversation's `input`, so that a request decodes only its last items.

A history is found by its bytes, whether it was sent again, held by a WebSocket or loaded from the store.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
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
# These tell conversations apart. An agent's all begin with several kilobytes of the same instructions.
_OPENING_BYTES = 32 * 1024
# A request that is retried or edited differs in its last items.
_NUM_UNSETTLED = 2
_INPUT = re.compile(rb'"input"\s*:\s*\[')
# A name that no request has.
_PROBE = secrets.token_hex()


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
    has_hosted_items: bool = False
    # The JSON of the items that list tools.
    listings: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class ParsedBody:
    """A request whose first input items may be decoded already. `request` and `rest` then lack those."""

    body: bytes
    rest: bytes
    request: wire.Request
    start: _DecodedStart = _DecodedStart()
    # The JSON of the `input` in `rest`, and a function that caches a longer start.
    array: bytes = b""
    keep: Callable[[_DecodedStart], None] | None = None
    # The other fields of `rest`, if it has been split already.
    fields: Mapping[str, msgspec.Raw] | None = None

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
            self.keep(start)
        turn.conversation.MergeFromString(start.conversation)
        turn.left_out |= start.left_out
        turn.file_part_type, turn.has_hosted_items = start.file_part_type, start.has_hosted_items
        add_items(turn, items, whole, start.num_items)
        return listed_tools([*(decode_body(listing, wire.Item) for listing in start.listings), *items])

    def _extended(self, count: int, whole: WholeEntries) -> _DecodedStart:
        """Decodes that many more items."""
        start, items, added = self.start, self.items[:count], TurnRequest("", Conversation())
        add_items(added, items, whole, start.num_items)
        texts, end = decode_body(self.array, list[msgspec.Raw]), len(self.array)
        for text in reversed(texts[count:]):
            end = self.array.rindex(text, 0, end)
        listings = (bytes(text) for text, item in zip(texts, items, strict=False) if lists_tools(item))
        return _DecodedStart(
            start.num_items + count,
            start.end + end - len(b"["),
            start.conversation + added.conversation.SerializeToString(),
            start.left_out | added.left_out,
            added.file_part_type or start.file_part_type,
            added.has_hosted_items or start.has_hosted_items,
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
        """Finds `input` by its name, since even skipping over a long history's JSON is slow."""
        if not (found := _INPUT.search(body)):
            return None
        head, at = body[: found.start()], found.end() - len(b"[")
        key: Hashable = tenant, hash(body[at : at + _OPENING_BYTES])
        start = self._starts.find(key, body, at) or _DecodedStart()
        undecoded = b"[" + body[at + start.end :]
        # Under another name, it shows itself as a field of the request, and as its only `input`.
        fields = raw_fields(b'%b"%b":%b' % (head, _PROBE.encode(), undecoded))
        if _PROBE not in fields or "input" in fields:
            return None
        rest = b'%b"input":%b' % (head, undecoded)
        request = decode_body(rest, wire.Request)

        def keep(longer: _DecodedStart) -> None:
            if longer.end >= _OPENING_BYTES:
                self._starts.keep(key, body[at : at + longer.end], longer)

        parsed = ParsedBody(body, rest, request, start, bytes(fields.pop(_PROBE)), keep, fields)
        # A start ends in a comma, so an item must follow.
        return parsed if parsed.items and not replaces_earlier(parsed.items) else None
