"""Decodes `system` and `messages` to the conversation's items."""

import re
from collections.abc import Sequence

from trunkline_edge.apis.fields import ROLES, file_part, unshown_note
from trunkline_edge.apis.mcp_steps import add_steps
from trunkline_edge.apis.messages import wire
from trunkline_edge.apis.messages.signatures import signed_reasoning
from trunkline_edge.apis.messages.web_search import add_own_block, is_own_block
from trunkline_edge.core.errors import quoted
from trunkline_edge.core.json_body import arguments_text
from trunkline_edge.core.request import TurnRequest
from trunkline_protos.conversation_pb2 import ROLE_SYSTEM, Message, Part
from trunkline_runtime.errors import InvalidRequest

# Claude Code's system prompt starts with this line, which varies and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# Blocks from Anthropic's own server-side tools stay in an agent's history, so they are skipped.
_TRACE_ENDINGS = ("_tool_use", "_tool_result")
_TOOL_CHANGES = {"tool_addition": "now", "tool_removal": "no longer"}


def add_system(turn: TurnRequest, system: str | list[wire.Block] | None) -> None:
    texts = [_BILLING_LINE.sub("", block.text or "") for block in _blocks(system)]
    if text := "\n\n".join(filter(None, texts)):
        turn.conversation.items.add(message=Message(role=ROLE_SYSTEM, parts=[Part(text=text)]))


def add_messages(turn: TurnRequest, messages: Sequence[wire.Message]) -> None:
    for index, message in enumerate(messages):
        try:
            _add_message(turn, message)
        except InvalidRequest as error:
            raise InvalidRequest(f"`messages[{index}]`: {error}") from error


def answers_a_call(messages: Sequence[wire.Message]) -> bool:
    """Whether the last message has a tool result. Any text after it is the agent's, not a user's."""
    last = next((message for message in reversed(messages) if message.role != "system"), None)
    return last is not None and any(block.type == "tool_result" for block in _blocks(last.content))


def _add_message(turn: TurnRequest, message: wire.Message) -> None:
    items = turn.conversation.items
    blocks = _blocks(message.content)
    if message.mcp:
        placed = {step.id for block in blocks for step in block.mcp or ()}
        add_steps(turn.conversation, [step for step in message.mcp if step.id not in placed])
    open_message: Message | None = None
    for block in blocks:
        if block.mcp:
            open_message = None
            add_steps(turn.conversation, block.mcp)
        if (part := _part(turn, block)) is None:
            open_message = None
            _add_item(turn, block)
            continue
        if open_message is None:
            open_message = items.add(message=Message(role=ROLES[message.role])).message
        open_message.parts.append(part)


def _add_item(turn: TurnRequest, block: wire.Block) -> None:
    items = turn.conversation.items
    if block.type == "tool_use":
        if block.name is None:
            raise InvalidRequest("a `tool_use` block needs a `name`.")
        call = items.add().call
        call.call_id, call.name.name, call.arguments = block.id or "", block.name, arguments_text(block.input)
    elif block.type == "tool_result":
        _add_result(turn, block)
    elif block.type in ("thinking", "redacted_thinking"):
        if reasoning := signed_reasoning(block.thinking or "", block.signature or block.data or ""):
            items.append(reasoning)
    elif is_own_block(block):
        add_own_block(turn.conversation, block)
    elif block.type.endswith(_TRACE_ENDINGS):
        turn.left_out.add(block.type)
    else:
        raise InvalidRequest(
            f"this block of type {quoted(block.type)} is not supported. Text, images and documents are."
        )


def _add_result(turn: TurnRequest, block: wire.Block) -> None:
    result = turn.conversation.items.add().result
    result.call_id = block.tool_use_id or ""
    for inner in _blocks(block.content):
        if inner.type == "tool_reference":
            result.found.add(name=inner.tool_name)
        elif (part := _part(turn, inner)) is None:
            turn.left_out.add(inner.type)
            result.parts.add(text=unshown_note(inner.type))
        else:
            result.parts.append(part)
    # No chat template has a flag for a failed call, so the text says it.
    if block.is_error and result.parts and result.parts[0].HasField("text"):
        result.parts[0].text = f"error: {result.parts[0].text}"
    elif block.is_error:
        result.parts.insert(0, Part(text="error"))


def _blocks(content: str | list[wire.Block] | wire.Block | None) -> list[wire.Block]:
    if isinstance(content, str):
        return [wire.Block(text=content)]
    return [content] if isinstance(content, wire.Block) else content or []


def _part(turn: TurnRequest, block: wire.Block) -> Part | None:
    if block.type == "text":
        return Part(text=block.text or "")
    if block.tool and (state := _TOOL_CHANGES.get(block.type)):
        name = block.tool.definition.name if block.tool.definition else block.tool.name
        return Part(text=f"The tool {name} can {state} be called.")
    source = block.source if isinstance(block.source, wire.Source) else wire.Source()
    if block.type == "document":
        return _document(turn, block.title, source)
    if block.type == "image" and source.data and source.media_type:
        return Part(image_url=f"data:{source.media_type};base64,{source.data}")
    return Part(image_url=source.url) if block.type == "image" and source.url else None


def _document(turn: TurnRequest, title: str | None, source: wire.Source) -> Part:
    if source.type == "text":
        return Part(text=source.data or "")
    if source.type != "content":
        return file_part(turn, "document", title, source.data)
    blocks = _blocks(source.content)
    turn.left_out.update(block.type for block in blocks if block.text is None)
    return Part(
        text="\n".join(unshown_note(each.type) if each.text is None else each.text for each in blocks)
    )
