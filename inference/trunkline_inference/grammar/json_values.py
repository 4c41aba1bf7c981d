"""Rules for the JSON values of a schema.

llguidance's own `%json` fixes the order of keys, which would steer a model that writes them in another.
So objects and arrays are built here, and only scalars are left to `%json`.
"""

import json
from typing import Any

from trunkline_inference.grammar.lark import Rules, compile_error, literal
from trunkline_inference.grammar.schemas import TYPES, Members, Schema, alternatives
from trunkline_inference.syntax.words import MAX_GAP

JSON_STRING = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SCALAR_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
}
_UNENFORCED = ("uniqueItems", "contains", "not", "if", "propertyNames", "patternProperties", "prefixItems")
# Past these, values are any JSON and arrays any length.
_MAX_DEPTH = 32
_MAX_SCHEMAS = 4096
_MAX_COUNTED_ITEMS = 1000


def _embedded(schema: Schema, options: Schema) -> str:
    options = options | {"json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def exact_json(schema: Schema) -> str:
    """The whole schema as `%json`: every keyword is enforced, and keys come in the schema's order."""
    return _embedded(schema, {"whitespace_pattern": rf"[ \t\r\n]{{1,{MAX_GAP}}}"})


def _scalar_json(schema: Schema) -> str:
    return _embedded(schema, {"whitespace_flexible": False})


class JsonValues:
    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules = rules
        self._root = root
        self._built: dict[str, str] = {}
        self._depth = 0

    def value(self, schema: Any) -> str:
        """The name of a rule for the schema's values."""
        if self._depth > _MAX_DEPTH or len(self._built) > _MAX_SCHEMAS:
            self._rules.relaxed.append("its deepest parts")
            schema = {}
        options = alternatives(schema, self._root)
        key = json.dumps(options)
        if key not in self._built:
            # Declared first, so that a schema may refer to itself.
            name = self._built[key] = self._rules.declare()
            self._depth += 1
            self._rules.define(name, *(self.simple(option) for option in options))
            self._depth -= 1
        return self._built[key]

    def simple(self, schema: Schema) -> str:
        """An expression for one of a schema's `alternatives`."""
        self._rules.relaxed += [keyword for keyword in _UNENFORCED if keyword in schema]
        if "enum" in schema:
            return self._rules.rule(*(self._constant(value) for value in schema["enum"]))
        match schema.get("type"):
            case None:
                return self._rules.rule(*(self.simple({"type": name}) for name in TYPES))
            case "object":
                return self._object(Members.of(schema))
            case "array":
                return self._array(schema)
        return self._scalar(schema)

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            properties = {key: {"const": member} for key, member in value.items()}
            return self._object(Members(properties, len(properties), None))
        if isinstance(value, list):
            return '"[" GAP? ' + ' "," GAP? '.join(f"{self._constant(item)} GAP?" for item in value) + ' "]"'
        return self._rules.terminal(_spellings(value))

    def _object(self, members: Members) -> str:
        member, rest = self._rules.declare(), self._rules.declare()
        choices = [
            f'{self._constant(key)} GAP? ":" GAP? {self.value(schema)} GAP? {rest}::{members.after(index)}'
            f" %if {members.condition(index)}"
            for index, (key, schema) in enumerate(members.schemas.items())
        ]
        if members.others is not None:
            key = self._rules.terminal(
                JSON_STRING + "".join(f" & ~({_spellings(k)})" for k in members.schemas)
            )
            choices.append(f'{key} GAP? ":" GAP? {self.value(members.others)} GAP? {rest}::_')
        empty = [] if members.num_required else ['"{" GAP? "}"']
        if not choices:
            return self._rules.rule(*empty)
        self._rules.define(member, *choices, parametric=True)
        endings = f'"}}" %if {members.may_end}', f'"," GAP? {member}::_ %if {members.may_go_on}'
        self._rules.define(rest, *endings, parametric=True)
        return self._rules.rule(f'"{{" GAP? {member}::0', *empty)

    def _array(self, schema: Schema) -> str:
        item = self.value({} if "prefixItems" in schema else schema.get("items"))
        least, most = (_count(schema.get(keyword)) for keyword in ("minItems", "maxItems"))
        empty = [] if least and most != 0 else ['"[" GAP? "]"']
        if most == 0:
            return self._rules.rule(*empty)
        least = max(least or 0, 1)
        repeats = f"{{{least - 1},{'' if most is None else max(most, least) - 1}}}"
        more = "" if most == 1 else f'("," GAP? {item} GAP?){repeats}'
        return self._rules.rule(f'"[" GAP? {item} GAP? {more} "]"', *empty)

    def _scalar(self, schema: Schema) -> str:
        kept = {"type": schema["type"]}
        for keyword in _SCALAR_KEYWORDS.get(schema["type"], ()):
            if keyword not in schema:
                continue
            if compile_error("start: " + _scalar_json(kept | {keyword: schema[keyword]})):
                self._rules.relaxed.append(keyword)
            else:
                kept[keyword] = schema[keyword]
        if kept == {"type": "string"}:
            return self._rules.terminal(JSON_STRING)
        return self._rules.rule(_scalar_json(kept))


def _spellings(value: Any) -> str:
    written = {json.dumps(value, ensure_ascii=escaped) for escaped in (False, True)}
    return " | ".join(literal(text) for text in sorted(written))


def _count(bound: Any) -> int | None:
    return bound if isinstance(bound, int) and 0 <= bound <= _MAX_COUNTED_ITEMS else None
