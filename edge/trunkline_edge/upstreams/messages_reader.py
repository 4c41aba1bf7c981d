"""Reads an answer of Anthropic's Messages API, streamed or whole."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from trunkline_edge.upstreams.chat_state import ChatState
from trunkline_edge.upstreams.failures import BrokenAnswer, error_from_json
from trunkline_edge.upstreams.messages_schemas import enforced_schema
from trunkline_edge.upstreams.reader import Reader
from trunkline_edge.upstreams.transport import decode
from trunkline_edge.upstreams.wire import MAX_CALLS, UpstreamRequestSpec, arguments_text, usage_of
from trunkline_protos.conversation_pb2 import Event, Finish, ItemEnd, SummaryDelta, WrittenCall

_CUT_OFF = {
    "max_tokens": Finish.REASON_MAX_OUTPUT_TOKENS,
    "model_context_window_exceeded": Finish.REASON_CONTEXT_FULL,
    "refusal": Finish.REASON_CONTENT_FILTER,
}
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class _Content(msgspec.Struct, gc=False):
    """A content block, a delta of one, or a delta of the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _OutputDetails(msgspec.Struct):
    thinking_tokens: int | None = None


class _Usage(msgspec.Struct):
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None


class _Event(msgspec.Struct, gc=False):
    """A stream event, or a whole message."""

    type: str = ""
    index: int | None = None
    delta: _Content | None = None
    content_block: _Content | None = None
    message: "_Event | str | None" = None
    content: list[_Content] | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: _Usage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_Event)


@dataclass
class _Block:
    start: _Content
    # The pieces of its thinking, or of a call's arguments.
    pieces: list[str] = field(default_factory=list)
    signature: list[str] = field(default_factory=list)


class MessagesReader(Reader):
    """Reads Messages events. A call is held until later output or the end shows that it was not cut off."""

    def __init__(self, spec: UpstreamRequestSpec, merges_deltas: bool = True) -> None:
        super().__init__(spec, merges_deltas)
        self._open: dict[int | None, _Block] = {}
        self._held: list[WrittenCall] = []
        self._usage = _Usage()
        self._stop_reason = ""
        conversation = spec.conversation
        is_unenforced = conversation.HasField("output_format") and not enforced_schema(
            conversation.output_format
        )
        # JSON that was only asked for in words is held, since the model may put a code fence around it.
        self._json: list[str] | None = [] if is_unenforced else None

    def _read(self, payload: bytes) -> None:
        if payload.startswith(b"[DONE]"):
            self.has_ended = True
            return
        event = decode(payload, _DECODER)
        if event.type == "content_block_delta" and event.delta:
            if (block := self._open.get(event.index)) is None:
                raise BrokenAnswer("sent a delta of a block that is not open")
            self._extend(block, event.delta)
        elif event.type == "content_block_start" and event.content_block:
            self._begin(event.index, event.content_block)
        elif event.type == "content_block_stop":
            self._close(event.index)
        elif event.type == "message_start" and isinstance(event.message, _Event):
            self._count(event.message.usage)
        elif event.type == "message_delta":
            self._count(event.usage)
            if event.delta and event.delta.stop_reason:
                self._stop(event.delta.stop_reason, event.delta.stop_sequence)
        elif event.type == "message_stop":
            self.has_stopped = self.has_ended = True
        elif event.type == "error" or event.error:
            raise error_from_json(event.error or decode(payload, msgspec.json.Decoder()))
        elif event.content is not None:
            self._read_whole(event)

    def _read_whole(self, message: _Event) -> None:
        for content in message.content or ():
            self._begin(None, content)
            self._close(None)
        self._count(message.usage)
        self._stop(message.stop_reason or "", message.stop_sequence)

    def _begin(self, index: int | None, start: _Content) -> None:
        if len(self._open) >= MAX_CALLS:
            raise BrokenAnswer(f"left more than {MAX_CALLS} blocks open")
        self._close(index)
        if start.type != "text":
            self._end_text()
        self._deliver_held(finished_normally=True)
        self._open[index] = block = _Block(start)
        self._extend(block, start)

    def _extend(self, block: _Block, delta: _Content) -> None:
        if delta.text and self._json is not None:
            self._json.append(delta.text)
        elif delta.text:
            self._add_text(delta.text)
        elif delta.thinking:
            block.pieces.append(delta.thinking)
            if self._spec.vendor.summarizes_reasoning:
                self._emit(Event(summary=SummaryDelta(text=delta.thinking)))
            else:
                self._delta("reasoning", delta.thinking)
        elif delta.partial_json:
            block.pieces.append(delta.partial_json)
        if delta.signature:
            block.signature.append(delta.signature)

    def _close(self, index: int | None) -> None:
        if (block := self._open.pop(index, None)) is None:
            return
        start, written = block.start, "".join(block.pieces)
        if start.type == "tool_use":
            arguments = written or arguments_text(start.input or None)
            self._held.append(WrittenCall(name=start.name or "", arguments=arguments, call_id=start.id or ""))
        elif start.type == "thinking":
            self._seal(thinking=written, signature="".join(block.signature))
        elif start.type == "redacted_thinking":
            self._seal(data=start.data or "")

    def _seal(self, **block: str) -> None:
        """Packs a whole block, since its signature covers text that a client may change or drop."""
        state = ChatState((self._spec.upstream, self._spec.model), block=block)
        self._emit(Event(item_end=ItemEnd(encrypted_content=state.packed())))

    def _stop(self, reason: str, sequence: str | None) -> None:
        if reason == "schema_enforcement_failed":
            raise error_from_json(f"The model stopped with the reason {reason}")
        self.has_stopped, self._stop_reason = True, reason
        self._finish.reason = _CUT_OFF.get(reason, Finish.REASON_STOP)
        if sequence and sequence in self._spec.conversation.sampling.stop:
            self._finish.stop_sequence = sequence

    def _count(self, update: _Usage | None) -> None:
        """Counts are cumulative, and a later event may leave any out. `input_tokens` excludes the cache's."""
        if update is None:
            return
        given = {name: value for name, value in msgspec.structs.asdict(update).items() if value}
        self._usage = usage = msgspec.structs.replace(self._usage, **given)
        read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
        reasoned = (usage.output_tokens_details or _OutputDetails()).thinking_tokens
        whole = (usage.input_tokens or 0) + read + written
        self._finish.usage.CopyFrom(usage_of(whole, read, usage.output_tokens, reasoned, written))

    def _end_text(self) -> None:
        if self._json:
            text, self._json = "".join(self._json).strip(), []
            self._add_text(fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text)
        super()._end_text()

    def _deliver_held(self, finished_normally: bool) -> None:
        held, self._held = self._held, []
        for call in held:
            self._deliver(call, finished_normally)

    def _release(self) -> None:
        if self._finish.reason == Finish.REASON_CONTENT_FILTER:
            return
        is_unfinished = any(block.start.type == "tool_use" for block in self._open.values())
        is_missing = self._stop_reason == "tool_use" and not (self._held or self._num_calls)
        self._deliver_held(bool(self._stop_reason) and self._stop_reason not in _CUT_OFF)
        if is_unfinished or is_missing:
            self._break_call()
