"""Reads a Responses answer, streamed or whole."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from trunkline_edge.upstreams.failures import BrokenAnswer, error_from_json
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
from trunkline_protos.conversation_pb2 import Event, Finish, ItemEnd, SummaryDelta, WrittenCall
from trunkline_runtime.custom_tools import CUSTOM_INPUT_KEY

_CALLS = ("function_call", "custom_tool_call")
_DELTAS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
    "response.reasoning_summary_text.delta": "summary",
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "arguments",
}
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.done")


class _Part(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None
    annotations: list[Json] | None = None
    logprobs: list[TokenLogprob] | None = None


class _Kind(msgspec.Struct):
    type: str = "message"
    id: str | None = None


class _Item(_Kind):
    """A message, reasoning or a call."""

    status: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    phase: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: Any = None
    input: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class _Usage(msgspec.Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(msgspec.Struct):
    status: str | None = None
    output: list[msgspec.Raw] | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: _Details | None = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int = 0
    delta: Any = None
    logprobs: list[TokenLogprob] | None = None
    item: msgspec.Raw = msgspec.Raw()
    annotation: Json | None = None
    response: _Response | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Event)
_RESPONSE = msgspec.json.Decoder(_Response)
_KIND = msgspec.json.Decoder(_Kind)
_ITEM = msgspec.json.Decoder(_Item)

# Items are keyed by `output_index`, since Copilot varies the id. The id serves if there is no index.
_Key = int | str | None


@dataclass(eq=False)
class _Progress:
    """How much of an item has come in deltas."""

    call: _Item | None = None
    arguments: list[str] = field(default_factory=list)
    num_characters: int = 0
    summary_characters: dict[int, int] = field(default_factory=dict)
    num_annotations: int = 0


class ResponsesReader(Reader):
    """Reads Responses events. A call is held until later output or the end shows that it was not cut off."""

    def __init__(self, spec: UpstreamRequestSpec, merges_deltas: bool = True) -> None:
        super().__init__(spec, merges_deltas)
        self._unfinished: dict[_Key, _Progress] = {}
        self._finished: list[_Key] = []
        # The item whose text went out last, until it is ended.
        self._open: _Progress | None = None
        self._held: list[tuple[_Item, WrittenCall]] = []

    def _read(self, payload: bytes) -> None:
        if payload.startswith(b"[DONE]"):
            self.has_ended = True
            return
        event = decode(payload, _EVENT)
        if kind := _DELTAS.get(event.type):
            self._read_delta(kind, event)
        elif event.type == "response.output_item.done":
            self._finish_item(event.output_index, bytes(event.item))
        elif event.type == "response.output_item.added":
            self._begin_item(event.output_index, bytes(event.item))
        elif event.type == "response.output_text.annotation.added" and event.annotation:
            self._annotate(self._progress(event), event.annotation)
        elif event.type in _ENDS:
            self._end(event.response or _Response(), event.type.removeprefix("response."))
        elif event.type == "error" or event.error:
            raise error_from_json(event.error or decode(payload, msgspec.json.Decoder()))
        elif not event.type and (whole := decode(payload, _RESPONSE)).output is not None:
            self._end(whole, "completed")

    def _progress(self, event: _Event) -> _Progress:
        key = event.item_id if event.output_index is None else event.output_index
        if (progress := self._unfinished.get(key)) is None:
            # With neither index nor id, a delta is for the latest item.
            latest = next(reversed(self._unfinished.values()), None) if key is None else None
            progress = latest or self._unfinished.setdefault(key, _Progress())
        return progress

    def _read_delta(self, kind: str, event: _Event) -> None:
        if not isinstance(text := event.delta, str):
            raise BrokenAnswer("sent a delta with no text")
        progress = self._progress(event)
        if kind == "arguments":
            progress.arguments.append(text)
        elif kind == "summary":
            self._summarize(progress, event.summary_index, text)
        else:
            self._write(progress, kind, text)
            if event.logprobs:
                self._logprobs(event.logprobs)

    def _enter(self, progress: _Progress | None) -> None:
        if self._open is not progress:
            if self._open:
                self._end_text()
                self._emit(Event(item_end=ItemEnd()))
            self._open = progress
        if self._held:
            self._release()

    def _write(self, progress: _Progress, kind: str, text: str) -> None:
        if text:
            self._enter(progress)
            progress.num_characters += len(text)
            if kind == "text":
                self._add_text(text)
            else:
                self._delta(kind, text)

    def _summarize(self, progress: _Progress, index: int, text: str) -> None:
        if text:
            self._enter(progress)
            progress.summary_characters[index] = progress.summary_characters.get(index, 0) + len(text)
            self._emit(Event(summary=SummaryDelta(index=index % 2**32, text=text)))

    def _annotate(self, progress: _Progress, annotation: Json) -> None:
        progress.num_annotations += 1
        self._emit(Event(annotation_json=msgspec.json.encode(annotation).decode()))

    def _begin_item(self, index: int | None, raw: bytes) -> None:
        kind = decode(raw, _KIND)
        call = decode(raw, _ITEM) if kind.type in _CALLS else None
        self._unfinished[kind.id if index is None else index] = _Progress(call)

    def _finish_item(self, index: int | None, raw: bytes) -> None:
        kind = decode(raw, _KIND)
        key = kind.id if index is None else index
        progress = self._unfinished.pop(key, None) or self._unfinished.pop(None, None) or _Progress()
        self._finished.append(key)
        if kind.type in _CALLS:
            self._hold(decode(raw, _ITEM), progress)
        elif kind.type in ("message", "reasoning"):
            self._finish_prose(decode(raw, _ITEM), progress)
        else:
            self._enter(None)
            self._emit(Event(hosted_json=msgspec.json.encode(decode(raw, msgspec.json.Decoder())).decode()))

    def _finish_prose(self, item: _Item, progress: _Progress) -> None:
        """Emits the parts of a finished message or reasoning item that did not come in deltas."""
        parts = item.content or []
        for index, part in enumerate(item.summary or ()):
            self._summarize(progress, index, (part.text or "")[progress.summary_characters.get(index, 0) :])
        had_deltas = progress.num_characters > 0
        text = "".join(part.text or part.refusal or "" for part in parts)
        self._write(
            progress, "text" if item.type == "message" else "reasoning", text[progress.num_characters :]
        )
        if not had_deltas and (logprobs := [logprob for part in parts for logprob in part.logprobs or ()]):
            self._logprobs(logprobs)
        annotations = [annotation for part in parts for annotation in part.annotations or ()]
        for annotation in annotations[progress.num_annotations :]:
            self._annotate(progress, annotation)
        if item.encrypted_content:
            self._enter(progress)
        if self._open is progress:
            self._end_text()
            self._open = None
            end = ItemEnd(encrypted_content=item.encrypted_content or "", phase=item.phase or "")
            self._emit(Event(item_end=end))

    def _hold(self, item: _Item, progress: _Progress) -> None:
        if self._num_calls + len(self._held) >= MAX_CALLS:
            raise BrokenAnswer(f"sent more than {MAX_CALLS} calls in one answer")
        begun, streamed = progress.call or item, "".join(progress.arguments)
        if item.type == "custom_tool_call":
            arguments = msgspec.json.encode({CUSTOM_INPUT_KEY: item.input or streamed}).decode()
        else:
            # Some servers end the item with the placeholder that began it.
            final = arguments_text(item.arguments)
            arguments = streamed or final if final in ("", "{}") else final
        # No namespace was offered, but a model may split a flat name again.
        name = ".".join(filter(None, (item.namespace, item.name or begun.name)))
        call = WrittenCall(name=name, arguments=arguments, call_id=item.call_id or begun.call_id or "")
        self._held.append((item, call))

    def _end(self, response: _Response, implied_status: str) -> None:
        status = implied_status if implied_status in ("failed", "incomplete") else response.status
        if response.error or status in ("failed", "cancelled", "queued", "in_progress"):
            raise error_from_json(response.error or f"The response ended as {status}")
        if status == "incomplete":
            is_filtered = (response.incomplete_details or _Details()).reason == "content_filter"
            self._finish.reason = (
                Finish.REASON_CONTENT_FILTER if is_filtered else Finish.REASON_MAX_OUTPUT_TOKENS
            )
        self._finish_the_rest(response.output or [])
        if usage := response.usage:
            cache = usage.input_tokens_details or _Details()
            reasoned = (usage.output_tokens_details or _Details()).reasoning_tokens
            counts = (usage.input_tokens, cache.cached_tokens, usage.output_tokens, reasoned)
            self._finish.usage.CopyFrom(usage_of(*counts, cache.cache_write_tokens))
        self.has_stopped = self.has_ended = True

    def _finish_the_rest(self, output: list[msgspec.Raw]) -> None:
        """Finishes the items that had no `done` event."""
        if len(output) > len(self._finished):
            finished = set(self._finished)
            for index, raw in enumerate(map(bytes, output)):
                item_id = decode(raw, _KIND).id
                if index not in finished and item_id not in finished:
                    self._finish_item(None if item_id in self._unfinished else index, raw)
        if any(progress.call for progress in self._unfinished.values()):
            self._break_call()

    def _release(self) -> None:
        held, self._held = self._held, []
        finished_normally = self._finish.reason in (Finish.REASON_STOP, Finish.REASON_BROKEN_CALL)
        for item, call in held:
            # A custom tool's text has no closing bracket to show that it is complete.
            is_unsure = item.type == "custom_tool_call" and not finished_normally
            if (
                item.status == "incomplete"
                or is_unsure
                or self._finish.reason == Finish.REASON_CONTENT_FILTER
            ):
                self._break_call()
            else:
                self._deliver(call, finished_normally)
