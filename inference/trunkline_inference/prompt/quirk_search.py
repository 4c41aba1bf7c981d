"""Learns a template's quirks: fits probe conversations in one way after another, until their words show."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from trunkline_inference.prompt.environment import ChatMessage, ChatTool
from trunkline_inference.prompt.fitting import fitted, fitted_tools
from trunkline_inference.prompt.probes import (
    ANSWER,
    FOLLOW_UP,
    IDS,
    KEY,
    NAMES,
    PURPOSE,
    QUESTION,
    REMARK,
    RESULTS,
    RULES,
    THOUGHT,
    VALUES,
    Probe,
    exchange,
    in_order,
    says,
    shared_start,
    tool,
)
from trunkline_inference.prompt.quirks import AS_PART, AS_TAGS, Quirks, TextBesideCall

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan", AS_PART)
_RESULT_ROLES = ("tool", "ipython", "observation", "function", None)
_LONG_IDS = ("call_0123456789abcdef", "toolu-2")


def shown(
    probe: Probe,
    quirks: Quirks,
    messages: Sequence[ChatMessage],
    tools: Sequence[ChatTool] = (),
    add_header: bool = True,
) -> str:
    fit = fitted(messages, quirks)
    return fit.completed(probe(fit.messages, fitted_tools(tools, quirks), add_header))


class QuirkSearch:
    """Each step takes the quirks that are known so far, and adds to them."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._system, self._user = says("system", RULES), says("user", QUESTION)
        self._answer, self._follow_up = says("assistant", ANSWER), says("user", FOLLOW_UP)
        self._tools = [tool(0), tool(1)]

    def content(self) -> Quirks:
        """Whether contents are strings or parts. Enough to render a question."""
        chat = [self._user, self._answer, self._follow_up]
        sets = ((), ("assistant",), ("user",), ("user", "assistant", "system", "tool"))
        options = ({"roles_with_parts": frozenset(roles)} for roles in sets)
        found = _first(Quirks(), options, lambda q: self._shows(q, chat, QUESTION, ANSWER, FOLLOW_UP))
        return found or Quirks()

    def rest(self, quirks: Quirks, reasons: bool) -> Quirks:
        quirks = self._calls(self._tool_list(self._roles(quirks)))
        quirks = self._reasoning(quirks, reasons)
        if quirks.shows_calls:
            quirks = self._text_beside_call(self._call_text(self._ids(quirks)))
        return self._late_system(self._order(quirks))

    def _show(self, quirks: Quirks, messages: Sequence[ChatMessage], add_header: bool = True) -> str:
        has_calls = any("tool_calls" in message for message in messages)
        tools = self._tools if has_calls and quirks.lists_tools else ()
        return shown(self._probe, quirks, messages, tools, add_header)

    def _shows(self, quirks: Quirks, messages: Sequence[ChatMessage], *words: str) -> bool:
        return in_order(self._show(quirks, messages), *words)

    def _roles(self, quirks: Quirks) -> Quirks:
        user, parts = self._user, quirks.roles_with_parts
        options = (
            {"system_role": role, "roles_with_parts": parts ^ flip}
            for role in ("system", "developer")
            for flip in (set(), {role})
        )
        found = _first(quirks, options, lambda q: self._shows(q, [self._system, user], RULES))
        quirks = found or replace(quirks, system_role=None)
        return replace(
            quirks,
            takes_repeated_roles=self._shows(quirks, [user, self._follow_up], QUESTION, FOLLOW_UP),
            needs_user=not self._shows(quirks, [self._system], RULES),
        )

    def _tool_list(self, quirks: Quirks) -> Quirks:
        def lists(q: Quirks) -> bool:
            text = shown(self._probe, q, [self._user], self._tools)
            return PURPOSE in text and NAMES[1] in text

        found = _first(quirks, ({"bare_tools": bare} for bare in (False, True)), lists)
        return found or replace(quirks, lists_tools=False)

    def _calls(self, quirks: Quirks) -> Quirks:
        def works(q: Quirks, strictly: bool) -> bool:
            text = self._show(q, [self._user, *exchange()])
            # Python's notation for the mapping, or JSON within JSON, means that it wanted the other form.
            misread = f"{{'{KEY}'" in text or (q.arguments_as_text and f'\\"{KEY}' in text)
            return in_order(text, QUESTION, VALUES[0], RESULTS[0]) and not (strictly and misread)

        options = [
            {"result_role": role, "arguments_as_text": as_text, "no_text": no_text}
            for role, as_text, no_text in itertools.product(_RESULT_ROLES, (False, True), ("", None))
        ]
        found = _first(quirks, options, lambda q: works(q, True))
        found = found or _first(quirks, options, lambda q: works(q, False))
        if not found:
            return replace(quirks, shows_calls=False)
        both = self._show(found, [self._user, *exchange(2)])
        return replace(found, takes_parallel_calls=in_order(both, *VALUES) and in_order(both, *RESULTS))

    def _ids(self, quirks: Quirks) -> Quirks:
        if not self._shows(quirks, [self._user, *exchange(2, _LONG_IDS)], *RESULTS):
            return replace(quirks, needs_short_ids=True)
        turns = self._show(quirks, [self._user, *exchange(2)]).partition(QUESTION)[2]
        calls = turns.partition(VALUES[1])[0]
        if IDS[1] in calls and NAMES[1] not in calls:  # the id has to carry the name
            return replace(quirks, id_form="functions.{name}:{count}")
        # Results show an id, and calls one that the template made up: the two must agree.
        made_up = re.search(rf"([\w.]*){NAMES[1]}([:_#-])1\b", calls)
        if made_up and IDS[1] in turns and IDS[1] not in calls:
            return replace(quirks, id_form=f"{made_up[1]}{{name}}{made_up[2]}{{index}}")
        return quirks

    def _reasoning(self, quirks: Quirks, reasons: bool) -> Quirks:
        def field(name: str, turn: Sequence[ChatMessage], after: str) -> str | None:
            for candidate in (*_REASONING_FIELDS, *([AS_TAGS] if reasons else [])):
                fields: dict[str, Any] = {name: candidate}
                text = self._show(replace(quirks, **fields), [self._user, *turn], add_header=False)
                text = text.partition(QUESTION)[2]
                if in_order(text, THOUGHT, after) and "'thinking'" not in text and text.count("</think>") < 2:
                    return candidate
            return None

        answer = self._answer | {"reasoning_content": THOUGHT}
        return replace(
            quirks,
            reasoning_field=field("reasoning_field", [answer], ANSWER),
            call_reasoning_field=field(
                "call_reasoning_field", exchange(reasoning_content=THOUGHT), VALUES[0]
            ),
        )

    def _call_text(self, quirks: Quirks) -> Quirks:
        """A call starts where an answer would."""
        tools = self._tools if quirks.lists_tools else ()
        answered = shown(self._probe, quirks, [self._user, self._answer], tools, add_header=False)
        opening, _, closing = answered.partition(ANSWER)
        called = self._show(quirks, [self._user, exchange()[0]], add_header=False)
        example = called.removeprefix(opening) if called.startswith(opening) else ""
        if not example:
            rest = called.removeprefix(shared_start(opening, called))
            return replace(quirks, call_example=rest.removesuffix(closing))
        # Only its first tag, since an id or a number may follow.
        lead = re.match(r"\s*[^>\]]*.?", example.partition(NAMES[0])[0])
        return replace(quirks, call_example=example.removesuffix(closing), call_lead=lead[0] if lead else "")

    def _text_beside_call(self, quirks: Quirks) -> Quirks:
        thought = [THOUGHT] if quirks.call_reasoning_field else []
        turn = [self._user, *exchange(content=REMARK, reasoning_content=THOUGHT)]
        ways = [way for way in TextBesideCall if way is not TextBesideCall.SPLICED or quirks.call_lead]
        # Text stays text where it can.
        ways.sort(key=lambda way: way is TextBesideCall.AS_REASONING and bool(quirks.call_lead))
        options = ({"text_beside_call": way} for way in ways)
        words = [*thought, REMARK, VALUES[0], RESULTS[0]]
        return _first(quirks, options, lambda q: self._shows(q, turn, *words)) or quirks

    def _order(self, quirks: Quirks) -> Quirks:
        user, follow_up = self._user, self._follow_up
        first = shown(self._probe, quirks, [self._answer, user], self._tools if quirks.lists_tools else ())
        takes_model_first = in_order(first, ANSWER, QUESTION)
        if quirks.shows_calls:
            takes_model_first &= self._shows(quirks, [*exchange(), user], VALUES[0], RESULTS[0], QUESTION)
            after = self._shows(quirks, [user, *exchange(), follow_up], RESULTS[0], FOLLOW_UP)
            quirks = replace(quirks, takes_user_after_result=after)
        return replace(quirks, needs_user_first=not takes_model_first)

    def _late_system(self, quirks: Quirks) -> Quirks:
        user, system, answer = self._user, self._system, self._answer
        trials = [
            ([says("system", REMARK), user, answer, system, self._follow_up], (ANSWER, RULES, FOLLOW_UP)),
            ([user, system, answer, self._follow_up], (QUESTION, RULES, ANSWER, FOLLOW_UP)),
        ]
        if quirks.shows_calls:
            trials.append(([user, *exchange(), system], (RESULTS[0], RULES)))
        takes = all(self._shows(quirks, messages, *words) for messages, words in trials)
        return replace(quirks, takes_late_system=takes)


def _first(
    quirks: Quirks, options: Iterable[dict[str, Any]], works: Callable[[Quirks], bool]
) -> Quirks | None:
    return next(filter(works, (replace(quirks, **option) for option in options)), None)
