"""Checks the arguments of a tool that the broker runs itself. A client checks its own."""

import itertools
import json

from jsonschema import Draft202012Validator, validators
from referencing import Registry

from trunkline_toolbroker import exact_json
from trunkline_toolbroker.schemas import Node

_MAX_FAULTS = 5
_MAX_FAULT_LENGTH = 300


def argument_problem(arguments: str, schema: Node) -> str:
    """What is wrong with the arguments, or nothing. What cannot be checked here is left to the server."""
    try:
        exact_json.read(arguments)
        value = json.loads(arguments)
    except (ValueError, RecursionError) as error:
        return f"they are not valid JSON ({error})"
    if not isinstance(value, dict):
        return "they must be a JSON object"
    try:
        dialect = validators.validator_for(schema, Draft202012Validator)
        # Python reads patterns otherwise than JSON Schema does, and one could take for ever to match.
        checker = validators.extend(dialect, {"pattern": lambda *_: None})  # type: ignore[no-untyped-call]
        # With an empty registry no reference is fetched.
        faults = list(itertools.islice(checker(schema, registry=Registry()).iter_errors(value), _MAX_FAULTS))
    except Exception:  # a malformed schema makes the validator raise anything
        return ""
    return "; ".join(_shortened(f"{fault.json_path}: {fault.message}") for fault in faults)


def _shortened(fault: str) -> str:
    """A message quotes the whole value first, and says what is wrong last."""
    half = _MAX_FAULT_LENGTH // 2
    short = fault if len(fault) <= _MAX_FAULT_LENGTH else f"{fault[:half]}...{fault[-half:]}"
    return short.encode(errors="replace").decode()
