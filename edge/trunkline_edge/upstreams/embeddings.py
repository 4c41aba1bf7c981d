"""Asks an upstream for embeddings."""

import binascii
from array import array
from typing import Any

import msgspec

from trunkline_edge.upstreams.failures import BrokenAnswer, error_from_json
from trunkline_edge.upstreams.reader import Reader
from trunkline_edge.upstreams.transport import decode
from trunkline_edge.upstreams.wire import UpstreamRequest, UpstreamRequestSpec, usage_of
from trunkline_protos.conversation_pb2 import Event

# The answer to this many inputs stays within the size limit, with 8,192 numbers for each.
MAX_UPSTREAM_INPUTS = 128


class _Entry(msgspec.Struct, gc=False):
    embedding: list[float] | str
    index: int = 0  # Gemini leaves out the first


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Answer(msgspec.Struct, gc=False):
    data: list[_Entry] = []
    usage: _Usage | None = None
    error: Any = None


_ANSWER = msgspec.json.Decoder(_Answer)


def embedding_request(spec: UpstreamRequestSpec) -> UpstreamRequest:
    wanted = spec.conversation.embedding
    body = {"model": spec.model, "input": [list(each.tokens) or each.text for each in wanted.inputs]}
    options = {"dimensions": wanted.dimensions, "encoding_format": wanted.as_base64 and "base64"}
    return UpstreamRequest(body | {name: value for name, value in options.items() if value})


class EmbeddingReader(Reader):
    """Takes numbers or base64, since some servers send numbers whatever was asked."""

    def _read(self, payload: bytes) -> None:
        answer = decode(payload, _ANSWER)
        if answer.error:
            raise error_from_json(answer.error)
        entries = sorted(answer.data, key=lambda entry: entry.index)
        count = len(self._spec.conversation.embedding.inputs)
        if [entry.index for entry in entries] != list(range(count)):
            raise BrokenAnswer(f"did not send one embedding for each of {count} inputs")
        vectors = [_vector(entry.embedding) for entry in entries]
        if not vectors[0] or len(set(map(len, vectors))) > 1:
            raise BrokenAnswer("sent embeddings that are empty, or differ in length")
        for vector in vectors:
            self._emit(Event(vector=vector.tobytes()))
        usage = answer.usage or _Usage()
        self._finish.usage.CopyFrom(usage_of(usage.prompt_tokens or usage.total_tokens, 0, 0, 0))
        self.has_stopped = self.has_ended = True


def _vector(embedding: list[float] | str) -> "array[float]":
    try:
        return array("f", binascii.a2b_base64(embedding) if isinstance(embedding, str) else embedding)
    except ValueError:
        raise BrokenAnswer("sent an embedding that is not base64 of 32-bit floats") from None
