"""Maps a client's declared tools to those that a model sees (the toolbroker's offer), and calls back."""

import collections
import hashlib
import json
from dataclasses import dataclass

import cachetools

from trunkline_edge.core.errors import TooLarge, quoted
from trunkline_edge.core.events import Repaired
from trunkline_edge.core.interfaces import Broker
from trunkline_edge.core.limits import MAX_TOOL_BYTES, megabytes
from trunkline_edge.core.thread_offload import HEAVY_ITEMS, off_loop_if
from trunkline_protos.conversation_pb2 import (
    TOOL_KIND_CUSTOM,
    TOOL_KIND_SEARCH,
    Conversation,
    Item,
    Tool,
    ToolCall,
    ToolChoice,
    ToolName,
    ToolResult,
    WrittenCall,
)
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_protos.toolbroker_pb2 import (
    Alias,
    OfferRequest,
    OfferResponse,
    ResolveRequest,
    ResolveResponse,
)
from trunkline_runtime.errors import InvalidRequest, UnknownToolSet

MAX_CACHED_OFFERS = 64
MAX_CACHED_BYTES = 64 * 1024 * 1024

_Key = tuple[str, str, bool]
# The positions of a history's calls, by their tool and its kind.
_Calls = dict[tuple[_Key, int], list[int]]


def _key(name: ToolName) -> _Key:
    return name.namespace, name.name, name.server_side


@dataclass(frozen=True)
class _Offer:
    response: OfferResponse
    aliases: dict[_Key, Alias]
    tools: dict[str, Tool]
    # The offered name of each tool whose declared name differs from it.
    renamings: dict[_Key, ToolName]

    @classmethod
    def of(cls, response: OfferResponse) -> "_Offer":
        aliases = {_key(alias.name): alias for alias in response.aliases}
        shown = {key: ToolName(name=alias.alias) for key, alias in aliases.items()}
        renamings = {key: name for key, name in shown.items() if key != _key(name)}
        return cls(response, aliases, {tool.name.name: tool for tool in response.tools}, renamings)


def _room_for(offer: _Offer) -> int:
    """An offer's size in the cache. The minimum size bounds the number of entries."""
    return min(max(offer.response.ByteSize(), MAX_CACHED_BYTES // MAX_CACHED_OFFERS), MAX_CACHED_BYTES)


class Offers:
    """An LRU cache of the toolbroker's offers, since an agent declares the same tools on every turn."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._cache: cachetools.LRUCache[bytes, _Offer] = cachetools.LRUCache(MAX_CACHED_BYTES, _room_for)

    async def tools_for(self, conversation: Conversation) -> "TurnTools":
        request, calls = await off_loop_if(
            len(conversation.items) > HEAVY_ITEMS, _offer_request, conversation
        )
        serialized = request.SerializeToString()
        if len(serialized) > MAX_TOOL_BYTES:
            raise TooLarge(f"The request's tools take more than {megabytes(MAX_TOOL_BYTES)}.")
        digest = hashlib.sha256(serialized).digest()
        if (offer := self._cache.get(digest)) is None:
            response = await self._broker.offer(request)
            is_heavy = len(response.aliases) > HEAVY_ITEMS
            offer = self._cache[digest] = await off_loop_if(is_heavy, _Offer.of, response)
        return TurnTools(self._broker, request, offer, conversation, calls)


def _offer_request(conversation: Conversation) -> tuple[OfferRequest, _Calls]:
    calls: _Calls = collections.defaultdict(list)
    has_field = Item.HasField  # Protobuf is slow to find a method on each message.
    for position, item in enumerate(conversation.items):
        if has_field(item, "call"):
            name = (call := item.call).name
            calls[(name.namespace, name.name, name.server_side), call.kind].append(position)
    used = {key for key, _ in calls}
    used.update(_key(name) for name in conversation.tool_choice.among)
    undeclared = used.difference(_key(tool.name) for tool in conversation.tools)
    mentions = [
        ToolName(namespace=namespace, name=name, server_side=server_side)
        for namespace, name, server_side in sorted(undeclared)
    ]
    return OfferRequest(tools=conversation.tools, mentions=mentions), calls


def _description(tool: Tool) -> str:
    name, description = (json.dumps(text, ensure_ascii=False) for text in (tool.name.name, tool.description))
    return f'{{"name": {name}, "description": {description}, "parameters": {tool.parameters_json}}}'


class TurnTools:
    """One request's tools and tool choice. Under MODE_AUTO, `among` lists the only tools to show."""

    def __init__(
        self, broker: Broker, request: OfferRequest, offer: _Offer, conversation: Conversation, calls: _Calls
    ) -> None:
        self._calls = calls
        self._broker = broker
        self._request = request
        self._offer = offer
        self.choice = choice = conversation.tool_choice
        self._is_limited = bool(choice.among or choice.hosted_types)
        self._chosen = dict.fromkeys(self._offered_alias(name) for name in choice.among)
        if choice.mode == ToolChoice.MODE_REQUIRED and not (request.tools or conversation.hosted_tools):
            raise InvalidRequest(
                "`tool_choice` requires a call, but the request has no tool that can be offered."
            )

    def _offered_alias(self, name: ToolName) -> str:
        alias = self._offer.aliases[_key(name)]
        if not alias.offered:
            place = f" in namespace {quoted(name.namespace)}" if name.namespace else ""
            raise InvalidRequest(f"`tool_choice` names {quoted(name.name)}{place}, which is not in `tools`.")
        return alias.alias

    def for_model(self, conversation: Conversation) -> GenerateRequest:
        """The conversation that `tools_for` got, under the offered names, with arguments as JSON text."""
        offer = self._offer.response
        request = GenerateRequest()
        # The constructor would serialize the conversation and parse it again.
        (shown := request.conversation).CopyFrom(conversation)
        del shown.tools[:]
        del shown.tool_choice.among[:]
        if self._is_limited and self.choice.mode == ToolChoice.MODE_AUTO:
            del shown.hosted_tools[:]
            del shown.tool_choice.hosted_types[:]
            shown.hosted_tools.extend(
                tool for tool in conversation.hosted_tools if tool.type in self.choice.hosted_types
            )
            shown.tools.extend(tool for tool in offer.tools if tool.name.name in self._chosen)
            request.spellings.extend(
                spelling for spelling in offer.spellings if spelling.tool in self._chosen
            )
        else:
            shown.tools.extend(offer.tools)
            request.spellings.extend(offer.spellings)
            shown.tool_choice.among.extend(ToolName(name=alias) for alias in self._chosen)
        for (key, kind), positions in self._calls.items():
            for position in positions if key in self._offer.renamings or kind == TOOL_KIND_CUSTOM else ():
                self._rename(shown.items[position].call)
        # Looking into every result of a long history costs more than the renaming.
        if any(tool.is_found for tool in offer.tools) or any(
            kind == TOOL_KIND_SEARCH for _, kind in self._calls
        ):
            for item in shown.items:
                if item.result.found:
                    self._describe_found(item.result)
        return request

    def _describe_found(self, result: ToolResult) -> None:
        """Describes found tools in the search's result.

        Listing them with the others would miss the prefix cache.
        """
        aliases = (self._offer.aliases.get(_key(name)) for name in result.found)
        tools = [self._offer.tools[alias.alias] for alias in aliases if alias and alias.offered]
        result.parts.add(text="\n".join(["These tools can now be called:", *map(_description, tools)]))
        del result.found[:]
        result.found.extend(tool.name for tool in tools)

    def as_offered(self, call: ToolCall) -> ToolCall:
        """Returns a copy of a resolved call, as the model sees it in its history."""
        shown = ToolCall(call_id=call.call_id, name=call.name, kind=call.kind, arguments=call.arguments)
        self._rename(shown)
        return shown

    def _rename(self, call: ToolCall) -> None:
        name = call.name
        if renamed := self._offer.renamings.get(_key(name)):
            name.CopyFrom(renamed)
        if call.kind == TOOL_KIND_CUSTOM:
            wrapped = {self._offer.response.custom_input_key: call.arguments}
            call.arguments = json.dumps(wrapped, ensure_ascii=False)

    async def resolve(self, written: WrittenCall) -> ResolveResponse | None:
        """The call as the client must get it, or None if the tool choice rules it out."""
        if self.choice.mode == ToolChoice.MODE_NONE:
            return None
        try:
            answer = await self._broker.resolve(
                ResolveRequest(digest=self._offer.response.digest, call=written)
            )
        except UnknownToolSet:
            renewed = await self._broker.offer(self._request)
            answer = await self._broker.resolve(ResolveRequest(digest=renewed.digest, call=written))
        if not self._is_limited:
            return answer
        return answer if answer.resolved and self._alias(answer.call) in self._chosen else None

    def _alias(self, call: ToolCall) -> str:
        return self._offer.aliases[_key(call.name)].alias

    def repair(self, written: WrittenCall, answer: ResolveResponse) -> Repaired | None:
        """Describes how the toolbroker changed the call, or returns None if it did not."""
        if not answer.resolved:
            return None
        call, alias = answer.call, self._alias(answer.call)
        is_json = call.kind != TOOL_KIND_CUSTOM and not written.untyped
        has_new_arguments = is_json and call.arguments != written.arguments
        is_repaired = has_new_arguments or written.name != alias
        return Repaired(written.name, alias, has_new_arguments) if is_repaired else None
