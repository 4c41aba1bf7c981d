"""Tools that only an upstream can run, and the items that they leave in history."""

from collections.abc import Container

import msgspec

from trunkline_protos.conversation_pb2 import Conversation


class _Typed(msgspec.Struct):
    type: str


def item_type(hosted_json: str) -> str:
    return msgspec.json.decode(hosted_json, type=_Typed).type


def hosted_types(conversation: Conversation, accepted: Container[str] = ()) -> set[str]:
    """The types of the conversation's hosted tools and items, but for the accepted ones."""
    types = {tool.type for tool in conversation.hosted_tools}
    types.update(item_type(item.hosted_json) for item in conversation.items if item.hosted_json)
    return {kind for kind in types if kind not in accepted}
