"""Renders a conversation to prompt text through the model's chat template."""

import functools
import json
import logging
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import cachetools

from trunkline_inference.core.interruption import interruption_point
from trunkline_inference.prompt.call_forms import CallForm
from trunkline_inference.prompt.dates import ConversationDates
from trunkline_inference.prompt.environment import CachedJsonDict, ChatMessage, ChatTool
from trunkline_inference.prompt.fitting import fitted, fitted_tools
from trunkline_inference.prompt.histories import HistoryCache
from trunkline_inference.prompt.image_marks import rendered_with_images
from trunkline_inference.prompt.literal_text import LiteralText
from trunkline_inference.prompt.loop_resuming import LoopRecords
from trunkline_inference.prompt.messages import Round, round_messages, with_flat_arguments, with_instructions
from trunkline_inference.prompt.quirks import TemplateQuirks
from trunkline_inference.prompt.request_variables import request_variables
from trunkline_inference.prompt.template import ChatTemplate
from trunkline_inference.prompt.tool_prompt import with_calls_as_text, with_tool_instructions
from trunkline_inference.syntax.tool_lookup import ToolLookup
from trunkline_protos.conversation_pb2 import Conversation, Tool
from trunkline_runtime.errors import InvalidRequest

log = logging.getLogger(__name__)

_JSON_ANSWER = "Write your final answer as JSON alone, by this schema:\n"
_MAX_TOOL_CHARACTERS = 4_000_000
_TOOL_COST = 500
_MAX_SETTINGS = 32
_MAX_RECORD_CHARACTERS = 64_000_000
_RECORD_COST = 20_000


@dataclass(frozen=True)
class WrittenPrompt:
    text: str  # user text is still hidden
    header: str  # the generation prompt, with which `text` ends


class PromptWriter:
    """Renders prompts, and caches converted messages, tools and what the template wrote. It is thread-safe.

    With a `call_form`, calls are written as text in that form, and not by the template.
    """

    def __init__(
        self,
        template: ChatTemplate,
        literal: LiteralText,
        call_form: CallForm | None,
        today: Callable[[], date] = date.today,
    ) -> None:
        self._template = template
        self._literal = literal
        self._call_form = call_form
        self._histories = HistoryCache(self._round_messages)
        self._dates = ConversationDates(today)
        self._settings = functools.lru_cache(_MAX_SETTINGS)(self._find_settings)
        self._lock = threading.Lock()
        self._tools: cachetools.LRUCache[Hashable, tuple[ChatTool, int]] = cachetools.LRUCache(
            _MAX_TOOL_CHARACTERS, lambda entry: min(entry[1] + _TOOL_COST, _MAX_TOOL_CHARACTERS)
        )
        self._records: cachetools.LRUCache[Hashable, tuple[LoopRecords, int]] = cachetools.LRUCache(
            _MAX_RECORD_CHARACTERS, lambda entry: entry[1]
        )

    def write(self, conversation: Conversation, tools: ToolLookup) -> WrittenPrompt:
        quirks = self._template.quirks
        history = self._histories.history(conversation)
        messages = history.messages
        with self._lock:
            records = dict(self._records.get(history.lineage, ({}, 0))[0])
        variables, headers = self._settings(
            conversation.reasoning_effort, conversation.template_variables_json
        )
        if self._template.reads_date:
            variables = variables | {"strftime_now": self._dates.of(conversation.tenant, messages).strftime}
        shown_tools = [
            self._tool(conversation.tenant, tool) for tool in tools.tools.values() if not tool.is_found
        ]
        if conversation.HasField("output_format"):
            schema = self._literal.hide(conversation.output_format.schema_json)
            messages = with_instructions(messages, _JSON_ANSWER + schema)
        if shown_tools:
            messages = with_tool_instructions(messages, shown_tools, quirks, self._call_form)
        shown_tools = shown_tools if quirks.lists_tools else []
        try:
            text = self._render(messages, shown_tools, variables, quirks, records)
        except InvalidRequest:
            # The template has a rule that no probe found, such as on a value's type. Retry in the plainest
            # form, so that one old tool call does not fail every later turn.
            text = self._render(with_flat_arguments(messages), shown_tools, variables, quirks.strictest())
            log.info("The chat template refused a conversation, and took it in a plainer form.")
        # Each loop has two records, with their text and their messages.
        if (size := 2 * (len(text) + history.num_bytes) + _RECORD_COST) <= _MAX_RECORD_CHARACTERS:
            with self._lock:
                self._records[history.lineage] = records, size
        return WrittenPrompt(text, next(filter(text.endswith, headers), ""))

    def _round_messages(self, given: Round) -> list[ChatMessage]:
        messages, form = round_messages(given, self._literal), self._call_form
        return with_calls_as_text(messages, self._template.quirks, form) if form else messages

    def _find_settings(self, effort: str, variables_json: str) -> tuple[dict[str, Any], list[str]]:
        """Returns the template's variables, and the generation prompts that they give."""
        variables = request_variables(self._template, self._literal, effort, variables_json)
        return variables, [self._template.header(variables, after_result) for after_result in (False, True)]

    def _render(
        self,
        messages: Sequence[ChatMessage],
        tools: Sequence[ChatTool],
        variables: Mapping[str, Any],
        quirks: TemplateQuirks,
        records: LoopRecords | None = None,
    ) -> str:
        fit = fitted(messages, quirks)
        render = functools.partial(
            self._template.render, tools=fitted_tools(tools, quirks), variables=variables, records=records
        )
        rendered = rendered_with_images(fit.messages, self._template.image_placeholder, render)
        return fit.splices.apply(self._literal.unescaped(rendered))

    def _tool(self, tenant: str, tool: Tool) -> ChatTool:
        name, description, schema = tool.name.name, tool.description, tool.parameters_json
        key = tenant, name, description, schema
        with self._lock:
            entry = self._tools.get(key)
        if entry is None:
            interruption_point()
            function = {"name": name, "description": description, "parameters": json.loads(schema or "{}")}
            if self._template.quirks.lists_tools:
                function = self._template.printable(function)
            hidden = self._literal.hide_within(function) | {"name": self._literal.hide_name(name)}
            chat_tool = CachedJsonDict(type="function", function=CachedJsonDict(hidden))
            entry = chat_tool, len(description) + len(schema)
            with self._lock:
                self._tools[key] = entry
        return entry[0]
