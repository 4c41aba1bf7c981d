"""A model's chat format as text: the prompt for a conversation, and the parser for the reply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trunkline_inference.prompt.literal_text import LiteralText
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_inference.prompt.writer import PromptWriter
from trunkline_inference.syntax.json_calls import JsonCalls
from trunkline_inference.syntax.parser import ReplyParser
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_protos.conversation_pb2 import Conversation, Spelling, ToolChoice


@dataclass(frozen=True)
class Prompt:
    text: str  # users' text is still hidden in it
    header: str  # its end, which opens the model's turn
    starts_in_reasoning: bool
    may_reason: bool


def callable_tools(conversation: Conversation, spellings: Sequence[Spelling]) -> ToolLookup:
    """Under `none` the model sees no tools, since one that sees them would still try to call."""
    forbidden = conversation.tool_choice.mode == ToolChoice.MODE_NONE
    return ToolLookup(() if forbidden else conversation.tools, spellings)


class ChatFormat:
    def __init__(self, template: ChatTemplate, markers: Iterable[str] = ()) -> None:
        self.template = template
        self.syntax = template.call_syntax or JsonCalls()
        self.literal = LiteralText(markers)
        self._writer = PromptWriter(template, self.literal, tools_as_text=template.call_syntax is None)

    @property
    def description(self) -> str:
        if self.template.call_syntax:
            return self.syntax.description
        return "Trunkline's own tool prompt, since the template has no tool calls in a syntax that it reads"

    def prompt(self, conversation: Conversation, tools: ToolLookup) -> Prompt:
        written = self._writer.write(conversation, tools)
        text, header = written.text, written.header
        return Prompt(
            text,
            header,
            starts_in_reasoning=text.rstrip().endswith("<think>"),
            may_reason=self.template.reasons and "</think>" not in header,
        )

    def parser(self, prompt: Prompt, tools: ToolLookup, single_call: bool = False) -> ReplyParser:
        return ReplyParser(self.syntax, tools, prompt.starts_in_reasoning, single_call)
