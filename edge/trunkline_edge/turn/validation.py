"""Checks the limits that apply to a decoded conversation of any API. They protect the worker."""

from trunkline_edge.core.errors import TooLarge
from trunkline_edge.core.json_body import count_values
from trunkline_edge.core.limits import MAX_GRAMMAR_CHARACTERS, MAX_ITEMS, MAX_PARTS, MAX_VALUES
from trunkline_edge.core.thread_offload import body_size, off_loop_if
from trunkline_protos.conversation_pb2 import TOOL_KIND_CUSTOM, Conversation


async def check_conversation(conversation: Conversation) -> None:
    num_items = len(conversation.items)
    if num_items > MAX_ITEMS:
        raise TooLarge(f"The conversation has {num_items:,} items; the limit is {MAX_ITEMS:,}.")
    if sum(len(tool.lark) + len(tool.regex) for tool in conversation.tools) > MAX_GRAMMAR_CHARACTERS:
        raise TooLarge(f"The tools' grammars have more than {MAX_GRAMMAR_CHARACTERS:,} characters together.")
    # A smaller body cannot exceed these limits: a part takes at least three bytes, and a value one.
    if body_size() > min(3 * MAX_PARTS, MAX_VALUES):
        await off_loop_if(True, _check_items, conversation)


def _check_items(conversation: Conversation) -> None:
    num_parts, arguments = 0, []
    for item in conversation.items:
        kind = item.WhichOneof("kind")
        if kind in ("message", "result"):
            num_parts += len(getattr(item, kind).parts)
        elif kind == "call" and (call := item.call).kind != TOOL_KIND_CUSTOM:
            arguments.append(call.arguments)
    if num_parts > MAX_PARTS:
        raise TooLarge(f"The messages and results have more than {MAX_PARTS:,} parts together.")
    # Arguments are strings in the body, so its value count skipped them, but a worker decodes them.
    if (
        sum(map(len, arguments)) > MAX_VALUES
        and sum(count_values(text.encode()) for text in arguments) > MAX_VALUES
    ):
        raise TooLarge(f"The arguments of the calls have more than {MAX_VALUES:,} JSON values together.")
