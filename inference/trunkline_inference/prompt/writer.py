"""Writes the prompt for a conversation through a model's template."""

from dataclasses import dataclass

from trunkline_inference.prompt.fitting import fitted, fitted_tools
from trunkline_inference.prompt.literal_text import LiteralText
from trunkline_inference.prompt.messages import chat_messages, chat_tool, with_instructions
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_inference.prompt.tool_prompt import with_tool_list, with_tools_as_text
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_protos.conversation_pb2 import Conversation

_JSON_ANSWER = "Write your final answer as JSON alone, by this schema:\n"


@dataclass(frozen=True)
class WrittenPrompt:
    text: str  # users' text is still hidden in it
    header: str  # its end, which opens the model's turn


class PromptWriter:
    """With `tools_as_text`, tools and calls are written by our own tool prompt, and not by the template."""

    def __init__(self, template: ChatTemplate, literal: LiteralText, tools_as_text: bool) -> None:
        self._template = template
        self._literal = literal
        self._tools_as_text = tools_as_text

    def write(self, conversation: Conversation, tools: ToolLookup) -> WrittenPrompt:
        quirks = self._template.quirks
        messages = chat_messages(conversation.items, self._literal)
        shown_tools = [chat_tool(tool, self._literal) for tool in tools.tools.values()]
        if conversation.HasField("output_format"):
            schema = self._literal.hide(conversation.output_format.schema_json)
            messages = with_instructions(messages, _JSON_ANSWER + schema)
        if self._tools_as_text:
            messages, shown_tools = with_tools_as_text(messages, shown_tools), []
        elif shown_tools and quirks.shows_calls and not quirks.lists_tools:
            messages, shown_tools = with_tool_list(messages, shown_tools, quirks.call_example), []
        variables = self._template.effort_variables(conversation.reasoning_effort)
        fit = fitted(messages, quirks)
        rendered = self._template.render(fit.messages, fitted_tools(shown_tools, quirks), variables)
        text = fit.completed(self._literal.unescaped(rendered))
        header = self._template.header(variables)
        return WrittenPrompt(text, header if text.endswith(header) else "")
