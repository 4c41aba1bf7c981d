"""A model's chat format as text: the prompt for a conversation, and the parser for the reply."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trunkline_inference.prompt.literal_text import LiteralText
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_inference.prompt.writer import PromptWriter
from trunkline_inference.syntax.calls import Calls
from trunkline_inference.syntax.derivation import derive, own_prompt_layout
from trunkline_inference.syntax.parser import ReplyParser, ReplyRules
from trunkline_inference.syntax.probes import NotDerivable
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_protos.conversation_pb2 import Conversation, Spelling, ToolChoice

log = logging.getLogger(__name__)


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
        self.literal = LiteralText(markers)
        self._writer = PromptWriter(template, self.literal, tools_as_text=False)
        try:
            self.layout, fallback = derive(self.plain_prompt), []
        except NotDerivable as failure:
            log.warning("The model gets Trunkline's own tool prompt, since %s.", failure)
            self._writer = PromptWriter(template, self.literal, tools_as_text=True)
            self.layout = own_prompt_layout(self.plain_prompt)
            fallback = [f"Trunkline's own tool prompt, since {failure}"]
        self.calls = Calls(self.layout.calls)
        # For people, a clause for each thing that was learnt.
        self.findings = [*fallback, *self.layout.description]

    @property
    def description(self) -> str:
        return "; ".join(self.findings)

    def prompt(self, conversation: Conversation, tools: ToolLookup) -> Prompt:
        written, reasoning = self._writer.write(conversation, tools), self.layout.reasoning
        end = written.text[-256:].rstrip()
        reasons = self.layout.reasons or self.template.reasons
        is_open = end.endswith(reasoning.open.text.strip())
        is_closed = not is_open and reasoning.close.words[0] in written.header
        return Prompt(written.text, written.header, is_open, may_reason=reasons and not is_closed)

    def parser(self, prompt: Prompt, tools: ToolLookup, asked: Conversation | None = None) -> ReplyParser:
        """With `asked`, it keeps to that request's limits on calls and text."""
        rules = ReplyRules()
        if asked is not None:
            stops = tuple(asked.sampling.stop)
            rules = ReplyRules(asked.tool_choice.single_call, stops, asked.HasField("output_format"))
        return ReplyParser(self.layout, self.calls, tools, prompt.starts_in_reasoning, rules)

    def plain_prompt(self, conversation: Conversation, tools: ToolLookup) -> str:
        """As the model reads it, with nothing hidden."""
        return self.literal.reveal(self._writer.write(conversation, tools).text)
