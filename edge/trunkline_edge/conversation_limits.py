"""The limits that show only once a request is decoded, whatever its API. They spare the worker."""

from trunkline_edge.errors import TooLarge
from trunkline_edge.heavy_work import HEAVY_ITEMS, off_loop_if
from trunkline_edge.json_body import count_values
from trunkline_edge.limits import MAX_GRAMMAR_CHARACTERS, MAX_ITEMS, MAX_VALUES
from trunkline_protos.conversation_pb2 import TOOL_KIND_CUSTOM, Conversation


async def check_conversation(conversation: Conversation) -> None:
    num_items = len(conversation.items)
    if num_items > MAX_ITEMS:
        raise TooLarge(f"The conversation has {num_items:,} items; the limit is {MAX_ITEMS:,}.")
    if sum(len(tool.lark) + len(tool.regex) for tool in conversation.tools) > MAX_GRAMMAR_CHARACTERS:
        raise TooLarge(f"The tools' grammars have more than {MAX_GRAMMAR_CHARACTERS:,} characters together.")
    arguments = await off_loop_if(num_items > HEAVY_ITEMS, _json_arguments, conversation)
    if sum(map(len, arguments)) > MAX_VALUES:
        await off_loop_if(True, _check_values, arguments)


def _json_arguments(conversation: Conversation) -> list[str]:
    calls = (item.call for item in conversation.items if item.HasField("call"))
    return [call.arguments for call in calls if call.kind != TOOL_KIND_CUSTOM]


def _check_values(arguments: list[str]) -> None:
    """They came as strings, which the body's count passed over, but a worker decodes them."""
    if sum(count_values(text.encode()) for text in arguments) > MAX_VALUES:
        raise TooLarge(f"The arguments of the calls have more than {MAX_VALUES:,} JSON values together.")
