"""Checks answers against OpenAI's published schema, which lies in ../shared.

The `assert_valid` functions skip the test where the schema is absent. A test that has more to check than
the schema can ask `has_schema` first.
"""

import functools
import json

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from tests.support.shared_data import SHARED, shared_path

_FILE = "reference/openai-openapi.json"
# Codex needs this code, and OpenAI sends it, but the schema does not list it.
_UNLISTED_ERROR_CODES = ["context_length_exceeded"]


def has_schema():
    return (SHARED / _FILE).exists()


def _with_null(node):
    """Parts of the document still write OpenAPI 3.0's `nullable`, which JSON Schema does not know."""
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


@functools.cache
def _schemas():
    schemas = json.loads(shared_path(_FILE).read_bytes(), object_hook=_with_null)["components"]["schemas"]
    schemas["ResponseErrorCode"]["enum"] += _UNLISTED_ERROR_CODES
    return schemas


@functools.cache
def _validator(name):
    document = DRAFT202012.create_resource({"components": {"schemas": _schemas()}})
    registry = Registry().with_resource("urn:openai", document)
    return Draft202012Validator({"$ref": f"urn:openai#/components/schemas/{name}"}, registry=registry)


@functools.cache
def _event_schema_names():
    names = [option["$ref"].rpartition("/")[2] for option in _schemas()["ResponseStreamEvent"]["anyOf"]]
    return {_schemas()[name]["properties"]["type"]["enum"][0]: name for name in names}


def assert_valid(value, name):
    """`name` is one of the document's component schemas, such as "ListModelsResponse" or "ErrorResponse"."""
    error = best_match(_validator(name).iter_errors(value))
    assert error is None, f"Not a valid {name} at {error.json_path}: {error.message[:500]}"


def assert_valid_response(response):
    assert_valid(response, "Response")


def assert_valid_event(event):
    names = _event_schema_names()
    assert event.get("type") in names, f"Not a type of Responses event: {event.get('type')!r}"
    assert_valid(event, names[event["type"]])
