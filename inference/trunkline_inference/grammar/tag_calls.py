"""The grammar of a call in Qwen's tags."""

from typing import Any

from trunkline_inference.grammar.custom_text import custom_text
from trunkline_inference.grammar.json_values import JsonValues
from trunkline_inference.grammar.lark import ANYTHING, Rules, literal, spaced
from trunkline_inference.grammar.schemas import Members, Schema, alternatives
from trunkline_inference.syntax.tag_calls import FUNCTION_CLOSE, OPENER, PARAMETER_CLOSE, PARAMETER_OPEN
from trunkline_inference.syntax.words import CALL_CLOSE, GAP, MAX_GAP, MAX_NAME_BYTES
from trunkline_protos.conversation_pb2 import Tool

_ANY_KEY = r"/[^<>\n]{1,128}>/"
# Qwen's templates print Python's constants, so its models write them too.
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}


class TagCallGrammar:
    opener = spaced(*OPENER)
    any_name = rf"/[^<>\x00-\x1f]{{1,{MAX_NAME_BYTES // 4}}}/"
    after_name = '">" GAP? "<"'

    def function(self, rules: Rules, schema: Schema, strict: bool) -> str:
        values = JsonValues(rules, schema)
        options = [Members.of(option) for option in alternatives(schema, schema)]
        bodies = [_Parameters(rules, values, schema, members).rule() for members in options]
        return f'">" {rules.rule(*bodies)} {spaced(CALL_CLOSE)}'

    def custom(self, rules: Rules, tool: Tool) -> str:
        closer = f"{literal(PARAMETER_CLOSE)} {spaced(FUNCTION_CLOSE)}"
        if tool.WhichOneof("format"):
            # Here the parser wants one of the two closing tags at the start of a line.
            tight = literal(PARAMETER_CLOSE + b"\n" + FUNCTION_CLOSE)
            value = rf'"\n" {rules.rule(custom_text(tool, in_json_string=False))} ("\n" {closer} | {tight})'
        else:
            value = rules.lazy(f"{ANYTHING} {closer}")
        # The toolbroker takes the one string under any key.
        return f'">" {spaced(PARAMETER_OPEN)} {_ANY_KEY} {value} {spaced(CALL_CLOSE)}'


def _none_of(words: list[bytes]) -> str:
    """The shortest texts that are no gap and then one of these tags, nor the start of that."""
    turns = [r"/[^< \t\r\n]/"]
    for prefix in sorted({word[:length] for word in words for length in range(1, len(word))}):
        onward = "".join(rf"\x{word[len(prefix)]:02x}" for word in words if word.startswith(prefix))
        turns.append(f"{literal(prefix)} /[^{onward}]/")
    return rf"/{GAP}/ ({' | '.join(turns)}) | /[ \t\r\n]{{{MAX_GAP + 1}}}/"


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
            return rules.terminal(spaced(FUNCTION_CLOSE))
        rules.define(self._key, *keys, parametric=True)
        rules.define(
            self._next,
            f"{rules.terminal(spaced(PARAMETER_OPEN))} {self._key}::_ %if {members.may_go_on}",
            f"{rules.terminal(spaced(FUNCTION_CLOSE))} %if {members.may_end}",
            parametric=True,
        )
        self._define_text()
        return f"{self._next}::0"

    def _define_text(self) -> None:
        """Free text, which a closing tag ends only if `_next` follows, as in the parser.

        After a closing tag on its own line, the tag that may not come next is masked from its second byte.
        The model then takes the other one; masking only the last byte would leave half a tag in the value.
        """
        rules, members = self._rules, self._members
        closer = literal(PARAMETER_CLOSE)
        after_inline, after_line = rules.declare(), rules.declare()
        rules.define(
            self._text,
            rules.lazy(f"({ANYTHING} /./)? {closer}") + f" {after_inline}::_",
            rules.lazy(rf'{ANYTHING} "\n" {closer}') + f" {after_line}::_",
            parametric=True,
        )
        more_text = f"({_none_of([PARAMETER_OPEN, FUNCTION_CLOSE, PARAMETER_CLOSE])})"
        another_closer = f"{rules.terminal(spaced(PARAMETER_CLOSE))} {after_inline}::_"
        rules.define(
            after_inline,
            f"{self._next}::_",
            f"{rules.terminal(more_text)} {self._text}::_",
            another_closer,
            parametric=True,
        )
        not_an_end = rules.terminal(rf'{more_text} & ~("\n</" {ANYTHING})')
        not_a_parameter = rules.terminal(rf'{more_text} & ~("\n<p" {ANYTHING})')
        rules.define(
            after_line,
            f"{self._next}::_",
            f"{after_inline}::_ %if and({members.may_go_on}, {members.may_end})",
            f"{not_an_end} {self._text}::_ %if not({members.may_end})",
            f"{not_a_parameter} {self._text}::_ %if not({members.may_go_on})",
            f"{another_closer} %if not({members.may_go_on})",
            parametric=True,
        )

    def _value(self, schema: Any) -> str:
        """The name of a parametric rule for the value and all that follows it."""
        options = alternatives(schema, self._root)
        if any("enum" not in option and option.get("type", "string") == "string" for option in options):
            return self._text
        written = self._rules.rule(*(form for option in options for form in self._forms(option)))
        name = self._rules.declare()
        body = rf'"\n"? {written} "\n"? {literal(PARAMETER_CLOSE)} {self._next}::_'
        self._rules.define(name, body, parametric=True)
        return name

    def _forms(self, option: Schema) -> list[str]:
        if "enum" not in option:
            python = _PYTHON_CONSTANTS.get(option["type"])
            return [self._values.simple(option), *([python] if python else [])]
        bare = " | ".join(literal(str(v)) for v in option["enum"] if not isinstance(v, dict | list))
        forms = [self._rules.terminal(bare)] if bare else []
        if others := [value for value in option["enum"] if not isinstance(value, str)]:
            forms.append(self._values.simple({"enum": others}))
        return forms
