"""A model's chat template, and what probing shows about it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from trunkline_inference.syntax.calls import CallSyntax
from trunkline_inference.syntax.json_calls import JsonCalls
from trunkline_inference.syntax.tag_calls import TagCalls
from trunkline_runtime.errors import InvalidRequest, StartupError

ChatMessage = dict[str, Any]

_EFFORTS = ("low", "medium", "high", "xhigh")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_POSITIONS = frozenset({"index", "index0", "first", "last"})
_PLAIN_JSON = json.JSONEncoder(ensure_ascii=False)
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "PROBE_DESCRIPTION",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}
_PROBE_CALL = {
    "id": "probe0001",
    "type": "function",
    "function": {"name": "probe", "arguments": {"key": "v"}},
}
_CALL_SYNTAXES: Mapping[str, CallSyntax] = {
    r'<tool_call>\s*\{"name": ?"probe", ?"arguments": ?\{"key": ?"v"\}\}\s*</tool_call>': JsonCalls(),
    r"<tool_call>\s*<function=probe>\s*<parameter=key>\nv\n</parameter>": TagCalls(),
}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Gives what the stock sandbox gives. Its checks take most of a render, and these reads need none."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_POSITIONS:
            return getattr(obj, attribute)
        if type(obj) is Namespace and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if type(value) in (bool, int, str):
                return value
        return super().getattr(obj, attribute)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    if not ensure_ascii and not layout:
        return _PLAIN_JSON.encode(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _compile(source: str) -> jinja2.Template:
    """In the environment that transformers gives a template."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    try:
        # `generation` only marks the model's own text, for training.
        return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", source))
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"The chat template is not valid Jinja, line {error.lineno}: {error}") from error


def _says(role: str, content: str) -> ChatMessage:
    return {"role": role, "content": content}


class ChatTemplate:
    def __init__(
        self, source: str, bos_text: str = "", eos_text: str = "", variables: Mapping[str, Any] | None = None
    ) -> None:
        self._template = _compile(source)
        # Where a template can keep earlier reasoning, the prompt's start then stays as it was.
        self._variables = {"bos_token": bos_text, "eos_token": eos_text, "preserve_thinking": True}
        self._variables |= variables or {}
        system, user, answer = (
            _says("system", "SYSTEM"),
            _says("user", "QUESTION"),
            _says("assistant", "ANSWER"),
        )
        try:
            plain = self.render([user], [], {})
        except InvalidRequest as error:
            raise StartupError(str(error)) from error
        if "QUESTION" not in plain:
            raise StartupError("The chat template does not render a user's message.")
        self.takes_system = "SYSTEM" in self._probe([system, user])
        self.takes_late_system = bool(
            re.search("(?s)ANSWER.*SYSTEM", self._probe([user, answer, system, user]))
        )
        self.takes_repeated_roles = bool(self._probe([user, user]))
        self.needs_user = not self._probe([system])
        self.reasons = "<think>" in source
        self._efforts = [effort for effort in _EFFORTS if self._probe([user], reasoning_effort=effort)]
        call = _says("assistant", "") | {"tool_calls": [_PROBE_CALL]}
        result = _says("tool", "RESULT") | {"tool_call_id": _PROBE_CALL["id"], "name": "probe"}
        called = self._probe([user, call, result], [_PROBE_TOOL])
        shows_tools = "PROBE_DESCRIPTION" in called and "RESULT" in called
        known = (syntax for pattern, syntax in _CALL_SYNTAXES.items() if re.search(pattern, called))
        # None where the template has no tools, or writes calls in a way that we cannot read.
        self.call_syntax = next(known, None) if shows_tools else None

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """Sets the effort to the nearest level that the template accepts."""
        if effort in ("none", "minimal"):
            return {"enable_thinking": False}
        if not effort or not self._efforts:
            return {}
        wanted = _EFFORTS.index(effort) if effort in _EFFORTS else len(_EFFORTS)
        nearest = min(reversed(self._efforts), key=lambda level: abs(_EFFORTS.index(level) - wanted))
        return {"reasoning_effort": nearest}

    def render(
        self,
        messages: Sequence[ChatMessage],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        add_header: bool = True,
    ) -> str:
        given = {
            "messages": messages,
            "add_generation_prompt": add_header,
            **({"tools": tools} if tools else {}),
        }
        try:
            return self._template.render({**self._variables, **variables, **given})
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"The model's chat template refuses the conversation: {error!r}") from error

    def header(self, variables: Mapping[str, Any]) -> str:
        """What the template writes to open the model's turn."""
        question = [_says("user", "QUESTION")]
        closed, opened = (self.render(question, [], variables, add_header) for add_header in (False, True))
        return opened.removeprefix(closed) if opened.startswith(closed) else ""

    def _probe(
        self, messages: Sequence[ChatMessage], tools: Sequence[Mapping[str, Any]] = (), **variables: str
    ) -> str:
        try:
            return self.render(messages, tools, variables)
        except InvalidRequest:
            return ""
