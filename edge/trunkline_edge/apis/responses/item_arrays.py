"""Items as JSON arrays, which are stored and joined without being read."""

from collections.abc import Iterable

import msgspec

from trunkline_edge.json_body import decode_body


class _RawInput(msgspec.Struct):
    input: msgspec.Raw = msgspec.Raw(b"null")


def input_array(body: bytes) -> bytes:
    """The `input` of a request that is known to be valid."""
    given = bytes(decode_body(body, _RawInput).input)
    if given.startswith(b'"'):
        return b'[{"type":"message","role":"user","content":%b}]' % given
    return given if given.startswith(b"[") else b"[]"


def joined(arrays: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(filter(None, (array[1:-1].strip() for array in arrays)))


def with_input(body: bytes, array: bytes) -> bytes:
    return msgspec.json.encode(decode_body(body, dict[str, msgspec.Raw]) | {"input": msgspec.Raw(array)})
