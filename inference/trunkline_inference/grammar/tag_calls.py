"""The grammar of a call in Qwen's tags."""

from typing import Any

from trunkline_inference.grammar.custom_text import custom_text
from trunkline_inference.grammar.json_values import JsonValues
from trunkline_inference.grammar.lark import ANYTHING, Rules, literal, spaced
from trunkline_inference.grammar.schemas import Members, Schema, alternatives
from trunkline_inference.syntax.tag_calls import FUNCTION_CLOSE, OPENER, PARAMETER_CLOSE, PARAMETER_OPEN
from trunkline_inference.syntax.words import CALL_CLOSE, MAX_NAME_BYTES
from trunkline_protos.conversation_pb2 import Tool

_ANY_KEY = r"/[^<>\n]{1,128}>/"
_THEN_PARAMETER = literal(PARAMETER_CLOSE) + " " + spaced(PARAMETER_OPEN)
_THEN_END = literal(PARAMETER_CLOSE) + " " + spaced(FUNCTION_CLOSE)
# Qwen's templates print Python's constants, so its models write them too.
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}


class TagCallGrammar:
    opener = spaced(*OPENER)
    any_name = rf"/[^<>\x00-\x1f]{{1,{MAX_NAME_BYTES // 4}}}/"
    after_name = '">" GAP? "<"'

    def function(self, rules: Rules, schema: Schema, strict: bool) -> str:
        values = JsonValues(rules, schema)
        bodies = [
            _Parameters(rules, values, schema, Members.of(o)).rule() for o in alternatives(schema, schema)
        ]
        return f'">" GAP? {rules.rule(*bodies)} {spaced(CALL_CLOSE)}'

    def custom(self, rules: Rules, tool: Tool) -> str:
        value = _text_until(rules, _THEN_END)
        if tool.WhichOneof("format"):
            value = rf'"\n" {rules.rule(custom_text(tool, in_json_string=False))} "\n"? {_THEN_END}'
        # The toolbroker takes the one string under any key.
        return f'">" {spaced(PARAMETER_OPEN)} {_ANY_KEY} {value} {spaced(CALL_CLOSE)}'


def _text_until(rules: Rules, closer: str, shunned: str | None = None) -> str:
    """Free text up to where the parser closes the value, which must be with this closer.

    `shunned` is the usual start of the other closer. Masking it early lets the model take the right one;
    masking only its last byte would leave half a tag in the value.
    """
    runs_on = f"{ANYTHING} ({_THEN_PARAMETER} | {_THEN_END}) /(?s:.+)/"
    expression = f"({ANYTHING} {closer}) & ~({runs_on})"
    if shunned:
        expression += f" & ~({ANYTHING} {literal(shunned)} {ANYTHING})"
    return rules.terminal(expression)


class _Parameters:
    """Parameters in any order, each at most once, up to the end of the function."""

    def __init__(self, rules: Rules, values: JsonValues, root: Schema, members: Members) -> None:
        self._rules = rules
        self._values = values
        self._root = root
        self._members = members
        self._key, self._next, self._text = rules.declare(), rules.declare(), rules.declare()

    def rule(self) -> str:
        rules, members = self._rules, self._members
        keys = [
            f"{literal(key + '>')} {self._value(schema)}::{members.after(index)}"
            f" %if {members.condition(index)}"
            for index, (key, schema) in enumerate(members.schemas.items())
        ]
        if members.others is not None:
            other_key = rules.terminal(_ANY_KEY + "".join(f" & ~{literal(k + '>')}" for k in members.schemas))
            keys.append(f"{other_key} {self._value(members.others)}::_")
        if not keys:
            return literal(FUNCTION_CLOSE)
        rules.define(self._key, *keys, parametric=True)
        may_go_on, may_end = members.may_go_on, members.may_end
        rules.define(
            self._next,
            f"{literal(PARAMETER_OPEN)} {self._key}::_ %if {may_go_on}",
            f"{literal(FUNCTION_CLOSE)} %if {may_end}",
            parametric=True,
        )
        must_go_on = _text_until(rules, _THEN_PARAMETER, shunned="\n</parameter>\n</")
        must_end = _text_until(rules, _THEN_END, shunned="\n</parameter>\n<p")
        rules.define(
            self._text,
            f"{_text_until(rules, _THEN_PARAMETER)} {self._key}::_ %if and({may_go_on}, {may_end})",
            f"{_text_until(rules, _THEN_END)} %if and({may_go_on}, {may_end})",
            f"{must_go_on} {self._key}::_ %if not({may_end})",
            f"{must_end} %if not({may_go_on})",
            parametric=True,
        )
        return f"{self._next}::0"

    def _value(self, schema: Any) -> str:
        """The name of a parametric rule for the value and all that follows it."""
        options = alternatives(schema, self._root)
        if any("enum" not in option and option.get("type", "string") == "string" for option in options):
            return self._text
        written = self._rules.rule(*(form for option in options for form in self._forms(option)))
        name = self._rules.declare()
        body = rf'"\n"? {written} "\n"? {literal(PARAMETER_CLOSE)} GAP? {self._next}::_'
        self._rules.define(name, body, parametric=True)
        return name

    def _forms(self, option: Schema) -> list[str]:
        if "enum" not in option:
            python = _PYTHON_CONSTANTS.get(option["type"])
            return [self._values.simple(option), *([python] if python else [])]
        forms = [literal(str(value)) for value in option["enum"] if not isinstance(value, dict | list)]
        if others := [value for value in option["enum"] if not isinstance(value, str)]:
            forms.append(self._values.simple({"enum": others}))
        return forms
