"""Reads a Chat Completions answer, streamed or whole."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from trunkline_edge.upstreams.chat_state import ChatState
from trunkline_edge.upstreams.failures import BrokenAnswer, error_from_json
from trunkline_edge.upstreams.inline_reasoning import THINK_OPEN
from trunkline_edge.upstreams.joined_arguments import is_json_object, is_resent
from trunkline_edge.upstreams.reader import Reader
from trunkline_edge.upstreams.transport import decode
from trunkline_edge.upstreams.wire import (
    MAX_CALLS,
    Json,
    TokenLogprob,
    UpstreamRequestSpec,
    arguments_text,
    usage_of,
)
from trunkline_protos.conversation_pb2 import Event, Finish, ItemEnd, WrittenCall

CUT_OFF = {
    "length": Finish.REASON_MAX_OUTPUT_TOKENS,
    "max_tokens": Finish.REASON_MAX_OUTPUT_TOKENS,
    "model_length": Finish.REASON_CONTEXT_FULL,  # Mistral
    "model_context_window_exceeded": Finish.REASON_CONTEXT_FULL,  # z.ai
    "content_filter": Finish.REASON_CONTENT_FILTER,
}
FAILED = ("error", "abort", "insufficient_system_resource")
# With no call in the answer, these say that the server could not parse the model's. The last is Gemini's.
_CALLED = ("tool_calls", "malformed_function_call")
# The fields of a `reasoning_details` entry that come in pieces.
_DETAIL_TEXTS = ("text", "summary")


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Json | None = None


class _ContentPart(msgspec.Struct):
    text: str | None = None
    thinking: "list[_ContentPart] | str | None" = None  # Mistral


class _Delta(msgspec.Struct, gc=False):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_text: str | None = None
    reasoning_opaque: str | None = None
    reasoning_details: list[Json] | None = None
    extra_content: Json | None = None
    annotations: list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None


class _Logprobs(msgspec.Struct):
    content: list[TokenLogprob] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    # The stop sequence, from vLLM and from SGLang.
    stop_reason: Any = None
    matched_stop: Any = None
    error: Any = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    reasoning_tokens: int | None = None  # Copilot, SGLang


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_DECODER = msgspec.json.Decoder(_Chunk)


@dataclass
class _Call:
    id: str
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Json | None = None

    def is_whole(self) -> bool:
        return bool(self.pieces) and "}" in self.pieces[-1] and is_json_object("".join(self.pieces))


class ChatReader(Reader):
    """Reads Chat Completions chunks. Calls are held until the end, since no chunk marks one complete."""

    def __init__(self, spec: UpstreamRequestSpec, merges_deltas: bool = True) -> None:
        super().__init__(spec, merges_deltas)
        self._state = ChatState((spec.upstream, spec.model))
        self._sent_state = ""
        self._is_reasoning = False
        self._finish_reason = ""
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[tuple[int | None, str], _Call] = {}
        # For each entry of the state's `details`, the pieces of its texts.
        self._detail_pieces: list[dict[str, list[str]]] = []

    def _read(self, payload: bytes) -> None:
        if payload.startswith(b"[DONE]"):
            self.has_stopped = self.has_ended = True
            return
        chunk = decode(payload, _DECODER)
        if chunk.error or chunk.object == "error":
            raise error_from_json(chunk.error or decode(payload, msgspec.json.Decoder()))
        # Only one is asked for, but Copilot spreads a Claude model's text and calls over several.
        for choice in chunk.choices or ():
            if choice.delta:
                self._read_delta(choice.delta)
            elif choice.message:
                self._read_message(choice.message)
            if choice.logprobs and choice.logprobs.content:
                self._logprobs(choice.logprobs.content)
            if choice.finish_reason or choice.error:
                self._stop(choice)
        if chunk.usage:
            self._count(chunk.usage)

    def _read_message(self, message: _Delta) -> None:
        for position, call in enumerate(message.tool_calls or (), len(self._calls)):
            call.index = position
        self._read_delta(message)
        self.has_stopped = True

    def _read_delta(self, delta: _Delta) -> None:
        # A server that sets two of the reasoning fields puts the same text in both.
        if delta.reasoning_content:
            self._add_reasoning(delta.reasoning_content)
        elif text := delta.reasoning or delta.reasoning_text:
            self._state.field = "reasoning" if delta.reasoning else "reasoning_text"
            self._add_reasoning(text)
        if delta.reasoning_opaque:
            self._state.opaque = delta.reasoning_opaque
        if delta.extra_content:
            self._state.extra = delta.extra_content
        for detail in delta.reasoning_details or ():
            self._add_detail(detail)
        if isinstance(delta.content, list):
            self._read_parts(delta.content)
        elif text := delta.content or delta.refusal:
            self._add_text(text)
        for annotation in delta.annotations or ():
            # This API nests the fields under the type's name.
            fields = annotation.get(kind := str(annotation.get("type")))
            flat = {"type": kind, **fields} if isinstance(fields, dict) else annotation
            self._emit(Event(annotation_json=msgspec.json.encode(flat).decode()))
        for call in delta.tool_calls or ():
            self._add_to_call(call)

    def _read_parts(self, parts: list[_ContentPart]) -> None:
        for part in parts:
            if isinstance(part.thinking, list):
                self._add_reasoning("".join(inner.text or "" for inner in part.thinking))
            elif part.thinking:
                self._add_reasoning(part.thinking)
            elif part.text:
                self._add_text(part.text)

    def _add_reasoning(self, text: str) -> None:
        self._is_reasoning = True
        self._delta("reasoning", text)

    def _add_inline_reasoning(self, opener: str, text: str) -> None:
        self._is_reasoning = True
        # Templates refuse other markers in the text, so that reasoning goes back in the usual field.
        self._state.is_inline = opener == THINK_OPEN
        super()._add_inline_reasoning(opener, text)

    def _add_answer(self, text: str) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            self._emit_state()
        self._delta("text", text)

    def _add_detail(self, piece: Json) -> None:
        """Joins the pieces of a `reasoning_details` entry, since its signature covers the whole text."""
        details = self._state.details
        last = details[-1] if details else None
        continues_last = last is not None and all(
            last.get(key) == piece.get(key) for key in ("type", "index")
        )
        if not continues_last or "data" in piece or (details[-1].get("signature") and piece.get("text")):
            details.append({})
            self._detail_pieces.append({})
        for key, value in piece.items():
            if key in _DETAIL_TEXTS and isinstance(value, str):
                self._detail_pieces[-1].setdefault(key, []).append(value)
            elif value or key not in details[-1]:
                details[-1][key] = value

    def _emit_state(self) -> None:
        """Emits the packed reasoning state if it has changed. A turn's last state is the one that counts."""
        for detail, pieces in zip(self._state.details, self._detail_pieces, strict=True):
            detail.update({key: "".join(texts) for key, texts in pieces.items()})
        if (packed := self._state.packed()) != self._sent_state:
            self._sent_state = packed
            self._emit(Event(item_end=ItemEnd(encrypted_content=packed)))

    def _add_to_call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        arguments = arguments_text(function.arguments)
        if (call := self._continued(delta, function.name, arguments)) is None:
            if len(self._calls) >= MAX_CALLS:
                raise BrokenAnswer(f"sent more than {MAX_CALLS} calls in one answer")
            self._calls.append(call := _Call(delta.id or ""))
        call.id = call.id or delta.id or ""
        self._by_index[delta.index] = self._by_id[delta.index, call.id] = call
        if function.name and function.name != call.name:
            call.name += function.name
        if arguments:
            call.pieces.append(arguments)
        call.extra = delta.extra_content or call.extra

    def _continued(self, delta: _CallDelta, name: str | None, arguments: str) -> _Call | None:
        """Finds the call that a delta continues. Some servers stream all calls under one index, or none."""
        call = self._by_index.get(delta.index)
        if call and delta.id and call.id and delta.id != call.id:
            # Others give each piece of one call an id of its own, but a name only to the first.
            call = self._by_id.get((delta.index, delta.id), None if name else call)
        if call is None and not name and arguments and self._calls:
            # And some move on to the next index within a call.
            latest = self._calls[-1]
            is_same = delta.id == latest.id if delta.id else not latest.is_whole()
            return latest if is_same else None
        if call is None or not name:
            return call
        if delta.id and (delta.id, name, ["{}"]) == (call.id, call.name, call.pieces):
            return call
        may_be_another = name != call.name or not call.id or arguments.startswith("{")
        return None if may_be_another and call.is_whole() else call

    def _stop(self, choice: _Choice) -> None:
        if choice.error or choice.finish_reason in FAILED:
            raise error_from_json(choice.error or f"The model stopped with the reason {choice.finish_reason}")
        self.has_stopped, self._finish_reason = True, choice.finish_reason or ""
        self._finish.reason = CUT_OFF.get(choice.finish_reason or "", self._finish.reason)
        if isinstance(matched := choice.stop_reason or choice.matched_stop, str):
            self._finish.stop_sequence = matched if matched in self._spec.conversation.sampling.stop else ""

    def _count(self, usage: _Usage) -> None:
        cache = usage.prompt_tokens_details or _Details()
        cached = cache.cached_tokens or usage.prompt_cache_hit_tokens
        reasoned = (usage.completion_tokens_details or _Details()).reasoning_tokens or usage.reasoning_tokens
        counts = (usage.prompt_tokens, cached, usage.completion_tokens, reasoned, cache.cache_write_tokens)
        self._finish.usage.CopyFrom(usage_of(*counts))

    def _release(self) -> None:
        self._state.call_extras = {n: call.extra for n, call in enumerate(self._calls) if call.extra}
        self._emit_state()
        if self._finish.reason == Finish.REASON_CONTENT_FILTER:
            return
        finished_normally = bool(self._finish_reason) and self._finish.reason == Finish.REASON_STOP
        if (
            not self._calls
            and self._spec.conversation.tools
            and self._finish_reason.lower().endswith(_CALLED)
        ):
            self._break_call()
        filled = {(call.id, call.name) for call in self._calls if call.id and call.pieces}
        for call in self._calls:
            if not call.pieces and (call.id, call.name) in filled:
                self._finish.repairs.append("repeated_call")
                continue
            if finished_normally and is_resent(call.pieces):
                self._finish.repairs.append("joined_pieces")
                del call.pieces[:-1]
            written = WrittenCall(name=call.name, arguments="".join(call.pieces), call_id=call.id)
            self._deliver(written, finished_normally)
