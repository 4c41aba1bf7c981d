"""Decodes clients' JSON into typed values with clear errors, and encodes values back to text."""

import itertools
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from trunkline_edge.core.errors import TooManyFields
from trunkline_edge.core.limits import MAX_FIELDS, MAX_NESTING, MAX_VALUES
from trunkline_runtime.errors import InvalidRequest

_T = TypeVar("_T")

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_UNCOUNTED = bytes(set(range(256)).difference(b'"[{,'))
# A body is counted in pieces of this size, so that the GIL is released between them.
_PIECE_BYTES = 128 * 1024


def has_too_many_values(body: bytes) -> bool:
    """It first counts the commas and brackets without regard to strings, which is ten times quicker."""
    pieces = (body[start : start + _PIECE_BYTES] for start in range(0, len(body), _PIECE_BYTES))
    bounds = itertools.accumulate(len(piece.translate(None, _UNCOUNTED + b'"')) for piece in pieces)
    return any(bound > MAX_VALUES for bound in bounds) and count_values(body) > MAX_VALUES


def count_values(body: bytes) -> int:
    """Counts a body's JSON values. Decoding it would hold the GIL and take up to 80 times its size.

    Each value follows a comma or a bracket that is outside any string. An empty array or object counts twice.
    The count stops soon after the limit.
    """
    count, is_in_string, escape = 0, False, b""
    for start in range(0, len(body), _PIECE_BYTES):
        piece = (escape + body[start : start + _PIECE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        stretches = piece.replace(b'\\"', b"").translate(None, _UNCOUNTED).split(b'"')
        count += sum(map(len, stretches[is_in_string::2]))
        is_in_string ^= len(stretches) % 2 == 0
        if count > MAX_VALUES:
            break
    return count


def decode_body(body: bytes, shape: type[_T], hook: Callable[[type, Any], Any] | None = None) -> _T:
    """Decodes a body.

    A lone surrogate, common in truncated tool output, becomes U+FFFD: protobuf rejects it.
    """
    try:
        try:
            return msgspec.json.decode(body, type=shape, dec_hook=hook)
        except msgspec.DecodeError:
            if (mended := _without_lone_surrogates(body)) == body:
                raise
            return msgspec.json.decode(mended, type=shape, dec_hook=hook)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"The request is not valid: {error}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}") from error
    except RecursionError as error:
        raise _too_deep("The body") from error


def _without_lone_surrogates(body: bytes) -> bytes:
    """Keeps every position, by which errors and the input cache refer to the body."""
    mended = bytearray(body)
    # Escaped backslashes are masked first, so that each remaining backslash begins an escape.
    for lone in _LONE_SURROGATE.finditer(body.replace(rb"\\", b"__")):
        mended[lone.start() : lone.end()] = rb"\ufffd"
    return bytes(mended)


class _FieldName(str):
    """A type that msgspec does not know, so that it calls a hook for each key."""


def raw_fields(body: bytes) -> dict[str, msgspec.Raw]:
    """Splits an object into its fields. It stops at the limit, since a million would hold the GIL."""
    numbers = itertools.count(1)

    def counted(_type: type, name: str) -> _FieldName:
        if next(numbers) > MAX_FIELDS:
            raise TooManyFields(
                f"The request, or a group of its settings, has more than {MAX_FIELDS} fields."
            )
        return _FieldName(name)

    return {str(name): raw for name, raw in decode_body(body, dict[_FieldName, msgspec.Raw], counted).items()}


def json_text(value: Any, what: str) -> str:
    """Encodes a decoded value again. Key order and integers of any size are kept."""
    try:
        text = msgspec.json.encode(value)
    except RecursionError as error:
        raise _too_deep(what) from error
    if text.count(b"{") + text.count(b"[") > MAX_NESTING and _is_too_deep(value):
        raise _too_deep(what)
    return text.decode()


def arguments_text(arguments: Any) -> str:
    """A replayed call's arguments, which clients send as JSON text or as a value."""
    return arguments if isinstance(arguments, str) else json_text(arguments or {}, "A call's arguments")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    return any(isinstance(child, dict | list) for child in level)


def _too_deep(what: str) -> InvalidRequest:
    return InvalidRequest(f"{what} is nested more than {MAX_NESTING} levels deep.")


class _WholeTools(msgspec.Struct):
    tools: list[dict[str, Any]]


class _WholeInput(msgspec.Struct):
    input: list[msgspec.Raw]


class WholeEntries:
    """A request's raw tools and input items, with all their fields. They are decoded only on demand."""

    def __init__(self, body: bytes) -> None:
        self._body = body

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        return decode_body(self._body, _WholeTools).tools

    def item(self, index: int) -> dict[str, Any]:
        return decode_body(bytes(self._input[index]), dict[str, Any])

    @cached_property
    def _input(self) -> list[msgspec.Raw]:
        return decode_body(self._body, _WholeInput).input
