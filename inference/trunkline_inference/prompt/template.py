"""Loads a model's chat template, and probes it to learn how it behaves."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from trunkline_inference.prompt import probes
from trunkline_inference.prompt.call_forms import CallForm, taught_forms
from trunkline_inference.prompt.environment import ChatMessage, ChatTool, compile_template
from trunkline_inference.prompt.fitting import fitted
from trunkline_inference.prompt.image_marks import find_placeholder
from trunkline_inference.prompt.loop_resuming import LoopRecords
from trunkline_inference.prompt.message_openers import find_message_openers
from trunkline_inference.prompt.probes import ANSWER, FOLLOW_UP, QUESTION, RULES, THOUGHT, Probe, says
from trunkline_inference.prompt.quirk_search import QuirkSearch, render_probe
from trunkline_inference.prompt.quirks import TemplateQuirks
from trunkline_inference.prompt.schemas import Function, printable
from trunkline_inference.prompt.thinking import find_reasoning_retention, find_thinking
from trunkline_runtime.errors import InvalidRequest, StartupError

_TOOLS_NAME = re.compile("tool|function")


class ChatTemplate:
    """A compiled chat template with its quirks, reasoning switches and message openers."""

    def __init__(
        self, source: str, bos_text: str = "", eos_text: str = "", variables: Mapping[str, Any] | None = None
    ) -> None:
        if not source:
            raise StartupError("The chat template is empty.")
        program = compile_template(source)
        names, chosen = list(program.names), dict(variables or {})
        tokens = {"bos_token": bos_text, "eos_token": eos_text, "strftime_now": date.today().strftime}
        probe = _without_tools(Probe(program, tokens | chosen))
        user = says("user", QUESTION)
        quirks = QuirkSearch(probe).content()
        probe, self.taught_forms = _with_tools_name(probe, quirks)
        try:
            plain = program.run(fitted([user], quirks).messages, [], probe.variables)
        except InvalidRequest as error:
            raise StartupError(str(error)) from error
        if QUESTION not in plain:
            raise StartupError("The chat template does not render a user's message.")

        def show(settings: Mapping[str, Any]) -> str:
            trial = probe.given(settings)
            return render_probe(trial, quirks, [says("system", RULES), user]) + render_probe(
                trial, quirks, [user]
            )

        self.thinking = find_thinking(show, names, program.constants)
        self.efforts = self.thinking.efforts
        has_tags = any("<think>" in text for text in (source, plain))
        self.quirks = QuirkSearch(probe.given(self.thinking.on)).remaining(quirks, has_tags)
        self.reasons = bool(has_tags or self.efforts or self.quirks.reasoning_field)
        if chosen.keys().isdisjoint(self.thinking.on):  # a template may have two names for one switch
            probe = probe.given(self.thinking.on)
        self.probe = probe.given(
            find_reasoning_retention(lambda s: self._keeps_reasoning(probe.given(s)), names)
        ).given(chosen)
        self.message_openers = find_message_openers(self.probe, self.quirks)
        self.image_placeholder = find_placeholder(self.probe)
        self.reads_date = "strftime_now" in names

    def effort_variables(self, effort: str) -> dict[str, Any]:
        return self.thinking.variables(effort)

    def render(
        self,
        messages: Sequence[ChatMessage],
        tools: Sequence[ChatTool],
        variables: Mapping[str, Any],
        add_header: bool = True,
        records: LoopRecords | None = None,
    ) -> str:
        """Renders the messages as they are, without reshaping them for the template's quirks."""
        return self.probe.program.run(
            messages, tools, {**self.probe.variables, **variables}, add_header, records
        )

    def header(self, variables: Mapping[str, Any], after_result: bool = False) -> str:
        """Returns the generation prompt, which opens the assistant's turn."""
        history = [says("user", QUESTION), *(probes.exchange() if after_result else ())]
        probe = self.probe.given(variables)
        closed, opened = (
            render_probe(probe, self.quirks, history, (), add_header) for add_header in (False, True)
        )
        return opened.removeprefix(closed) if opened.startswith(closed) else ""

    def call_text(self, variables: Mapping[str, Any]) -> str:
        """Returns a probe's call from its name to its value, or an empty string if none renders."""
        history = [says("user", QUESTION), *probes.exchange()]
        turn = render_probe(self.probe.given(variables), self.quirks, history).partition(QUESTION)[2]
        return (
            turn.partition(probes.NAMES[0])[2].partition(probes.VALUES[0])[0]
            if probes.VALUES[0] in turn
            else ""
        )

    def printable(self, function: Function) -> Function:
        """Returns the function in a form whose keys and allowed values the template renders."""
        question = [says("user", QUESTION)]
        return printable(
            function,
            lambda f: render_probe(self.probe, self.quirks, question, [{"type": "function", "function": f}]),
        )

    def _keeps_reasoning(self, probe: Probe) -> bool:
        """Whether reasoning from before the last user message stays in the prompt."""
        turns = [says("assistant", ANSWER) | {"reasoning_content": THOUGHT}]
        if self.quirks.call_reasoning_field and not self.quirks.reasoning_field:
            turns = [*probes.exchange(reasoning_content=THOUGHT), *turns]
        return THOUGHT in render_probe(
            probe, self.quirks, [says("user", QUESTION), *turns, says("user", FOLLOW_UP)]
        )


def _with_tools_name(probe: Probe, quirks: TemplateQuirks) -> tuple[Probe, list[CallForm]]:
    """Finds the variable that takes tools, and the forms of a call that the template then teaches.

    If `tools` is not read and several others are, the first that teaches a form is chosen.
    """
    found = []
    for name in dict.fromkeys(["tools", *filter(_TOOLS_NAME.search, probe.program.names)]):
        trial = replace(probe, program=replace(probe.program, tools_name=name))
        if listing := QuirkSearch(trial).tool_listing(quirks):
            found.append((trial, list(taught_forms(listing))))
            if name == "tools":
                break
    return max(found, key=lambda pair: bool(pair[1]), default=(probe, []))


def _without_tools(probe: Probe) -> Probe:
    """Sets `tools` to None, as transformers does, unless the template needs it empty or undefined."""
    question = [says("user", QUESTION)]
    trials = [probe.given({"tools": None, "documents": None}), probe.given({"tools": [], "documents": None})]
    return next((trial for trial in (*trials, probe) if trial(question)), trials[0])
