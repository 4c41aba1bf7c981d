"""Rewrites the lists of types in a tool's schema, which Gemini refuses without naming the tool."""

import functools
import json
import re
from typing import Any

from trunkline_protos.conversation_pb2 import Tool

_HAS_UNION = re.compile(r'"type"\s*:\s*\[')
# The keywords that hold a schema or a list of schemas, and those that hold schemas by name.
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS_OF_TYPE = {"object": ("properties", "required", "additionalProperties"), "array": ("items",)}


def with_single_types(tool: Tool) -> Tool:
    if not _HAS_UNION.search(tool.parameters_json):
        return tool
    rewritten = Tool()
    rewritten.CopyFrom(tool)
    rewritten.parameters_json = _rewritten_json(tool.parameters_json)
    return rewritten


@functools.lru_cache(128)
def _rewritten_json(schema_json: str) -> str:
    try:
        return json.dumps(_rewritten(json.loads(schema_json)), allow_nan=False)
    except (ValueError, RecursionError):
        return schema_json


def _rewritten(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_rewritten(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    for key, value in schema.items():
        if key in _NESTED:
            schema[key] = _rewritten(value)
        elif key in _NAMED and isinstance(value, dict):
            schema[key] = {name: _rewritten(each) for name, each in value.items()}
    if isinstance(types := schema.get("type"), list):
        _split(schema, [str(each) for each in types])
    return schema


def _split(schema: dict[str, Any], types: list[str]) -> None:
    """`null` becomes Gemini's `nullable`, and several other types become the branches of an `anyOf`."""
    if "null" in types:
        schema["nullable"] = True
    others = [each for each in types if each != "null"]
    if len(others) == 1:
        schema["type"] = others[0]
        return
    del schema["type"]
    if others and "anyOf" not in schema:
        schema["anyOf"] = [
            {"type": each}
            | {key: schema.pop(key) for key in _KEYWORDS_OF_TYPE.get(each, ()) if key in schema}
            for each in others
        ]
