"""Fits JSON schemas to what Anthropic takes: of a tool's input, and of an answer."""

from typing import Any

import msgspec

from trunkline_edge.upstreams.wire import Json
from trunkline_protos.conversation_pb2 import OutputFormat

_UNIONS = ("anyOf", "oneOf", "allOf")
_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_ENFORCED = ("type", "enum", "const", "required", "$ref", "title", "description")


class _Root(msgspec.Struct, rename="camel", gc=False):
    type: Any = None
    any_of: Any = None
    one_of: Any = None
    all_of: Any = None


_ROOT = msgspec.json.Decoder(_Root)
_PLAIN_ROOT = _Root("object")


class _Unenforceable(Exception):
    pass


def input_schema(parameters: msgspec.Raw) -> msgspec.Raw | Json:
    """Returns a tool's schema with a plain object at its root, where Anthropic refuses a union.

    The union's properties become optional ones, and the description says how they combine.
    """
    if _ROOT.decode(parameters) == _PLAIN_ROOT:
        return parameters
    schema: Json = msgspec.json.decode(parameters)
    unions = {key: schema.pop(key) for key in _UNIONS if key in schema}
    branches = [branch for union in unions.values() if isinstance(union, list) for branch in union]
    properties: Json = {}
    for each in (*branches, schema):
        for name, inner in _properties(each).items():
            properties.setdefault(name, []).append(inner)
    merged = {name: inner[0] if len(inner) == 1 else {"anyOf": inner} for name, inner in properties.items()}
    return _with_note(schema | {"type": "object", "properties": merged}, unions)


def enforced_schema(output: OutputFormat) -> msgspec.Raw | Json | None:
    """Returns the schema to which Anthropic can hold the answer, or None if an object's keys are free.

    A strict schema goes as it is, so that one that cannot be enforced whole is refused.
    """
    if output.strict:
        return msgspec.Raw(output.schema_json)
    try:
        return _closed(msgspec.json.decode(output.schema_json))
    except (_Unenforceable, RecursionError):
        return None


def _closed(schema: Any) -> Json:
    """Closes every object, and moves the keywords that Anthropic may refuse into the description."""
    if not isinstance(schema, dict) or not schema.keys() & {"type", "enum", "const", "$ref", *_UNIONS}:
        raise _Unenforceable
    kept: Json = {}
    noted: Json = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: _closed(inner) for name, inner in value.items()}
        elif key in _UNIONS and isinstance(value, list):
            kept["anyOf" if key == "oneOf" else key] = [_closed(branch) for branch in value]
        elif key == "items":
            kept[key] = _closed(value)
        elif key not in ("additionalProperties", "$schema"):
            (kept if key in _ENFORCED else noted)[key] = value
    if "object" in (kinds if isinstance(kinds := schema.get("type"), list) else [kinds]):
        if "properties" not in kept or isinstance(schema.get("additionalProperties"), dict):
            raise _Unenforceable
        kept["additionalProperties"] = False
    return _with_note(kept, noted)


def _properties(schema: Any) -> Json:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def _with_note(schema: Json, keywords: Json) -> Json:
    if not keywords:
        return schema
    note = f"It must also match {msgspec.json.encode(keywords).decode()}"
    return schema | {"description": f"{schema.get('description', '')}\n\n{note}".lstrip()}
