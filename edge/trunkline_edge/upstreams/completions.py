"""Asks an upstream for a plain completion: at /completions, or at llama.cpp's /infill."""

from typing import Any

import msgspec

from trunkline_edge.upstreams.chat_reader import CUT_OFF, FAILED
from trunkline_edge.upstreams.failures import BrokenAnswer, error_from_json
from trunkline_edge.upstreams.reader import Reader
from trunkline_edge.upstreams.transport import decode
from trunkline_edge.upstreams.wire import Json, UpstreamRequest, UpstreamRequestSpec, usage_of
from trunkline_protos.conversation_pb2 import Finish


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Timings(msgspec.Struct):
    cache_n: int = 0


class _InfillChunk(msgspec.Struct, gc=False):
    content: str = ""
    stop: bool = False
    stop_type: str = ""
    tokens_evaluated: int = 0
    tokens_predicted: int = 0
    timings: _Timings | None = None
    error: Any = None


_CHUNK, _INFILL_CHUNK = msgspec.json.Decoder(_Chunk), msgspec.json.Decoder(_InfillChunk)


def completion_request(spec: UpstreamRequestSpec) -> UpstreamRequest:
    completion = spec.conversation.completion
    body = _settings(spec) | {"prompt": list(completion.prompt.tokens) or completion.prompt.text}
    if completion.HasField("suffix"):
        body["suffix"] = completion.suffix
    return UpstreamRequest(body | spec.hints(stream_options={"include_usage": True}))


def infill_request(spec: UpstreamRequestSpec) -> UpstreamRequest:
    completion = spec.conversation.completion
    texts = {"input_prefix": completion.prompt.text, "input_suffix": completion.suffix}
    return UpstreamRequest(_settings(spec) | texts)


def _settings(spec: UpstreamRequestSpec) -> Json:
    names = dict(spec.vendor.chat_renamings)
    sampling = {
        names.get(name, name): value for name, value in spec.sampling(spec.vendor.chat_sampling).items()
    }
    limit = {"max_tokens": spec.max_output_tokens} if spec.max_output_tokens else {}
    return {"model": spec.model, "stream": True} | sampling | limit


class CompletionReader(Reader):
    def _read(self, payload: bytes) -> None:
        if payload.startswith(b"[DONE]"):
            self.has_ended = True
            return
        chunk = decode(payload, _CHUNK)
        if chunk.error:
            raise error_from_json(chunk.error)
        for choice in (chunk.choices or ())[:1]:
            if choice.text:
                self._delta("text", choice.text)
            if choice.finish_reason in FAILED:
                raise BrokenAnswer(f"gave up on its answer ({choice.finish_reason})")
            if choice.finish_reason:
                self.has_stopped = True
                self._finish.reason = CUT_OFF.get(choice.finish_reason, Finish.REASON_STOP)
        if usage := chunk.usage:
            cached = (usage.prompt_tokens_details or _Details()).cached_tokens
            self._finish.usage.CopyFrom(usage_of(usage.prompt_tokens, cached, usage.completion_tokens, 0))


class InfillReader(Reader):
    def _read(self, payload: bytes) -> None:
        chunk = decode(payload, _INFILL_CHUNK)
        if chunk.error:
            raise error_from_json(chunk.error)
        if chunk.content:
            self._delta("text", chunk.content)
        if chunk.stop:
            self.has_stopped = self.has_ended = True
            if chunk.stop_type == "limit":
                self._finish.reason = Finish.REASON_MAX_OUTPUT_TOKENS
            cached = (chunk.timings or _Timings()).cache_n
            self._finish.usage.CopyFrom(usage_of(chunk.tokens_evaluated, cached, chunk.tokens_predicted, 0))
