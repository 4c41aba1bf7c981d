"""Fits tools' schemas to Claude, where one that Anthropic refuses would fail the whole request.

It takes valid JSON Schema 2020-12 with a plain object at the root, whose properties have simple names.
"""

import hashlib
import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import cachetools
import msgspec

UNIONS = ("anyOf", "oneOf", "allOf")

_MAX_CACHED_CHARACTERS = 8 * 1024 * 1024
_SIMPLE_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
# A string, and the colon that makes it a key. One that never closes matches too, so the scan is linear.
_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)(\s*:)?', re.DOTALL)

_Json = dict[str, Any]
_Schema = _Json | bool
_Type = Literal["object", "array", "string", "number", "integer", "boolean", "null"]
_Anchor = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_][-A-Za-z0-9._]*$")]
_ONE_SCHEMA = (
    *("items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties", "contentSchema"),
)
_LISTED_SCHEMAS = ("prefixItems", *UNIONS)
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
# What the draft's meta-schema asks of each keyword's value. Older drafts differ on several.
_SHAPES: dict[str, Any] = {
    **dict.fromkeys(_ONE_SCHEMA, _Schema),
    **dict.fromkeys(_LISTED_SCHEMAS, Annotated[list[Any], msgspec.Meta(min_length=1)]),
    **dict.fromkeys(_NAMED_SCHEMAS, _Json),
    **dict.fromkeys(
        ("title", "description", "format", "pattern", "contentEncoding", "contentMediaType"), str
    ),
    **dict.fromkeys(("$schema", "$ref", "$dynamicRef", "$recursiveRef", "$comment"), str),
    **dict.fromkeys(("$anchor", "$dynamicAnchor", "$recursiveAnchor"), _Anchor),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), float),
    **{
        bound + measure: Annotated[int, msgspec.Meta(ge=0)]
        for bound in ("min", "max")
        for measure in ("Length", "Items", "Properties", "Contains")
    },
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), bool),
    **dict.fromkeys(("enum", "examples"), list[Any]),
    "type": _Type | Annotated[list[_Type], msgspec.Meta(min_length=1)],
    "required": list[str],
    "multipleOf": Annotated[float, msgspec.Meta(gt=0)],
    "dependentRequired": dict[str, list[str]],
    "dependencies": dict[str, list[str]],
    "$id": Annotated[str, msgspec.Meta(pattern=r"^[^#]*#?$")],
    "$vocabulary": dict[str, bool],
}


@dataclass(frozen=True)
class FittedSchema:
    text: str
    # The name under which the model sees each property that was renamed.
    aliases: Mapping[str, str]


@cachetools.cached(
    cachetools.LRUCache(_MAX_CACHED_CHARACTERS, lambda entry: entry[0]), lock=threading.Lock(), key=str
)
def _fitted_with_size(schema_json: str) -> tuple[int, FittedSchema | None]:
    size = len(schema_json) + 256
    try:
        declared = msgspec.json.decode(schema_json or '{"type":"object"}')
        schema = _with_plain_root(_valid(declared))
        aliases = _rename_properties(schema)
        if schema == declared:
            return size, None
        return size, FittedSchema(msgspec.json.encode(schema).decode(), aliases)
    except (ValueError, RecursionError):
        return size, None


def fitted_schema(schema_json: str) -> FittedSchema | None:
    """Returns a tool's schema as Claude takes it, or None if it needs no change."""
    return _fitted_with_size(schema_json)[1]


def with_keys_renamed(arguments: str, names: Mapping[str, str]) -> str:
    """Renames keys in the text, so that every value, and any slip that needs repair, stays as written."""

    def renamed(found: re.Match[str]) -> str:
        try:
            name = found[2] and names.get(json.loads(found[1]))
        except ValueError:
            name = None
        return found[0] if name is None else json.dumps(name, ensure_ascii=False) + found[2]

    return _STRING.sub(renamed, arguments) if names else arguments


def with_note(schema: _Json, keywords: _Json) -> _Json:
    """Adds keywords that Anthropic would refuse to the description, where the model still reads them."""
    if not keywords:
        return schema
    return _with_remark(schema, f"It must also match {msgspec.json.encode(keywords).decode()}")


def _with_remark(schema: _Json, remark: str) -> _Json:
    return schema | {"description": f"{schema.get('description', '')}\n\n{remark}".lstrip()}


def _valid(schema: Any) -> Any:
    """Returns a copy in which each keyword that breaks the draft has become a note."""
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else with_note({}, {"type": schema} if schema else {})
    kept: _Json = {}
    noted: _Json = {}
    for key, value in schema.items():
        if not _has_its_shape(key, value):
            noted |= {} if value is None else {key: value}
        elif key in _ONE_SCHEMA:
            kept[key] = _valid(value)
        elif key in _LISTED_SCHEMAS:
            kept[key] = [_valid(each) for each in value]
        elif key in _NAMED_SCHEMAS:
            kept[key] = {name: _valid(each) for name, each in value.items()}
        elif key in ("required", "type") and isinstance(value, list):
            kept[key] = list(dict.fromkeys(value))
        else:
            kept[key] = value
    return with_note(kept, noted)


def _has_its_shape(key: str, value: Any) -> bool:
    try:
        msgspec.convert(value, _SHAPES.get(key, Any))
    except (msgspec.ValidationError, OverflowError):
        return False
    return True


def _with_plain_root(root: _Schema) -> _Json:
    """A union's properties become optional ones, and the description says how they combine."""
    schema = root if isinstance(root, dict) else {}
    unions = {key: schema.pop(key) for key in UNIONS if key in schema}
    branches = [branch for union in unions.values() for branch in union if isinstance(branch, dict)]
    properties: dict[str, list[Any]] = {}
    for each in (*branches, schema):
        for name, inner in each.get("properties", {}).items():
            properties.setdefault(name, []).append(inner)
    if properties:
        schema["properties"] = {
            name: inner[0] if len(inner) == 1 else {"anyOf": inner} for name, inner in properties.items()
        }
    return with_note(schema | {"type": "object"}, unions)


def _rename_properties(schema: _Json) -> dict[str, str]:
    properties = schema.get("properties", {})
    aliases = {name: _alias(name) for name in properties if not _SIMPLE_NAME.fullmatch(name)}
    if aliases:
        schema["properties"] = {
            aliases.get(name, name): _with_remark(inner, f"This is the parameter {name!r}.")
            if name in aliases and isinstance(inner, dict)
            else inner
            for name, inner in properties.items()
        }
        schema["required"] = [aliases.get(name, name) for name in schema.get("required", ())]
    return aliases


def _alias(name: str) -> str:
    """It depends on the name alone, so it is the same in every tool and turn, and no real name has it."""
    words = "_".join(re.findall(r"[A-Za-z0-9]+", name))[:55]
    return f"{words}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
