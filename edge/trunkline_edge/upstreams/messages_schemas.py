"""Fits an answer's JSON schema to what Anthropic can enforce."""

from typing import Any

import msgspec

from trunkline_edge.upstreams.claude_tools import UNIONS, with_note
from trunkline_edge.upstreams.wire import Json
from trunkline_protos.conversation_pb2 import OutputFormat

_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_ENFORCED = ("type", "enum", "const", "required", "$ref", "title", "description")


class _Unenforceable(Exception):
    pass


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
    if not isinstance(schema, dict) or not schema.keys() & {"type", "enum", "const", "$ref", *UNIONS}:
        raise _Unenforceable
    kept: Json = {}
    noted: Json = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: _closed(inner) for name, inner in value.items()}
        elif key in UNIONS and isinstance(value, list):
            kept["anyOf" if key == "oneOf" else key] = [_closed(branch) for branch in value]
        elif key == "items":
            kept[key] = _closed(value)
        elif key not in ("additionalProperties", "$schema"):
            (kept if key in _ENFORCED else noted)[key] = value
    if "object" in (kinds if isinstance(kinds := schema.get("type"), list) else [kinds]):
        if "properties" not in kept or isinstance(schema.get("additionalProperties"), dict):
            raise _Unenforceable
        kept["additionalProperties"] = False
    return with_note(kept, noted)
