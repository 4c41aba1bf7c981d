"""Loads what `previous_response_id` and `item_reference` refer to, and saves new responses."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.responses.input_cache import InputCache, ParsedBody
from trunkline_edge.apis.responses.item_arrays import input_array, input_pieces, joined, split_input
from trunkline_edge.core.errors import PreviousResponseNotFound, TooLarge, quoted
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.core.limits import MAX_BODY_BYTES, megabytes
from trunkline_edge.core.thread_offload import HEAVY_BYTES, off_loop_if
from trunkline_edge.store.responses import ResponseStore
from trunkline_edge.store.rows import Record
from trunkline_runtime.errors import InvalidRequest

_SETTINGS = ("instructions", "tools")


@dataclass(frozen=True)
class LoadedHistory:
    """A request body with its references replaced by the items that they name."""

    body: bytes
    # JSON arrays of items: the earlier responses', and the request's own if it had references.
    earlier: Sequence[bytes] = ()
    own: bytes | None = None
    parent_id: str | None = None


class ResponseHistory:
    """One tenant's stored responses. With `holds_latest`, the last one is also kept in memory."""

    def __init__(
        self, store: ResponseStore, inputs: InputCache, tenant: str, holds_latest: bool = False
    ) -> None:
        self.tenant = tenant
        self.holds_latest = holds_latest
        self._store = store
        self._inputs = inputs
        self._saved_id: str | None = None
        self._latest: dict[str, list[bytes]] = {}

    async def parse(self, body: bytes) -> ParsedBody:
        return await off_loop_if(
            len(body) > HEAVY_BYTES, functools.partial(self._inputs.parse, self.tenant), body
        )

    async def load(self, parsed: ParsedBody) -> LoadedHistory:
        items = enumerate(parsed.items, parsed.start.num_items)
        references = {index: item.id or "" for index, item in items if item.kind == "item_reference"}
        body, parent_id = parsed.body, parsed.request.previous_response_id
        if not (parent_id or references):
            return LoadedHistory(body)
        earlier = await self._chain(parent_id) if parent_id else []
        given, fields = split_input(body)
        own = await self._resolved(given, references)
        _check_size(len(own) + sum(map(len, earlier)))
        fields["input"] = msgspec.Raw(joined([*earlier, own]))
        return LoadedHistory(msgspec.json.encode(fields), earlier, own, parent_id or None)

    async def _chain(self, response_id: str) -> list[bytes]:
        chain = self._latest.get(response_id) or await stored_chain(self._store, self.tenant, response_id)
        if chain:
            return chain
        raise PreviousResponseNotFound(f"Previous response with id {quoted(response_id)} not found.")

    async def _resolved(self, array: bytes, references: dict[int, str]) -> bytes:
        if not references:
            return array
        items = decode_body(array, list[msgspec.Raw])
        known: dict[str, bytes] = {}
        size = 0
        for index, item_id in references.items():
            if item_id not in known:
                output = await self._store.output_with(self.tenant, item_id)
                if output is None:
                    raise InvalidRequest(
                        f"`input[{index}]`: no stored response has an item {quoted(item_id)}."
                    )
                with self._store.decoding():
                    known |= {item["id"]: msgspec.json.encode(item) for item in msgspec.json.decode(output)}
            _check_size(size := size + len(known[item_id]))
            items[index] = msgspec.Raw(known[item_id])
        return msgspec.json.encode(items)

    async def save(self, loaded: LoadedHistory, response: Json) -> None:
        """Saves a response, or replaces an earlier state of it."""
        output = msgspec.json.encode(response["output"])
        if response["store"]:
            await self._save_to_store(loaded, response, output)
            self._saved_id = response["id"]
        if self.holds_latest:
            own = loaded.own or input_array(loaded.body)
            self._latest = {response["id"]: [*loaded.earlier, own, output]}

    async def _save_to_store(self, loaded: LoadedHistory, response: Json, output: bytes) -> None:
        settings = msgspec.json.encode({key: response[key] for key in _SETTINGS})
        fields = msgspec.json.encode(response | dict.fromkeys((*_SETTINGS, "output")))
        ids = [item["id"] for item in response["output"]]
        record = functools.partial(
            Record, response["id"], self.tenant, response["created_at"], settings, fields, output, ids
        )
        if response["id"] == self._saved_id:
            await self._store.replace(record([]))
            return
        parent_id, own = loaded.parent_id, loaded.own
        if parent_id and own and await self._store.save(record([own], parent_id)):
            return
        # The whole input is stored, since the parent is absent, was never stored, or has been deleted.
        pieces = await off_loop_if(len(loaded.body) > HEAVY_BYTES, input_pieces, loaded.body)
        await self._store.save(record(pieces))


async def stored_chain(store: ResponseStore, tenant: str, response_id: str) -> list[bytes]:
    """Loads a response's chain, and checks its JSON so that a damaged store is not blamed on the request."""
    chain = await store.chain(tenant, response_id)
    whole = b"[%b]" % b",".join(chain)
    with store.decoding():
        await off_loop_if(len(whole) > HEAVY_BYTES, functools.partial(decode_body, shape=msgspec.Raw), whole)
    return chain


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(
            f"With the items that it refers to, the input is larger than {megabytes(MAX_BODY_BYTES)}."
        )
