"""Encodes turn events as stream events, and as the response object that they add up to."""

import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trunkline_edge.errors import RETRY_SECONDS, report_for
from trunkline_edge.seams import Finished, ReasoningDelta, TextDelta, TurnEvent
from trunkline_protos.conversation_pb2 import TOOL_KIND_CUSTOM, ToolCall, Usage
from trunkline_runtime.errors import Overloaded, TrunklineError

Json = dict[str, Any]

# A keep-alive must hold a response object, but need not repeat what may be large.
_BRIEF_ECHO: Mapping[str, Any] = {
    "instructions": None,
    "tools": [],
    "metadata": {},
    "text": {},
    "output": [],
}


@dataclass(frozen=True, eq=False)
class _Prose:
    """How a message and a reasoning item differ on the wire."""

    id_prefix: str
    part_type: str
    item_fields: Json
    part_fields: Json
    event_fields: Json

    def part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text, **self.part_fields}


_MESSAGE = _Prose(
    "msg",
    "output_text",
    {"type": "message", "role": "assistant"},
    {"annotations": [], "logprobs": []},
    {"logprobs": []},
)
# Codex sends `reasoning_text` back on later turns. It shows it under `show_raw_agent_reasoning`.
_REASONING = _Prose("rs", "reasoning_text", {"type": "reasoning", "summary": []}, {}, {})


@dataclass
class _OpenItem:
    prose: _Prose
    item: Json
    # The fields by which each of the item's events names it.
    place: Json
    deltas: list[str] = field(default_factory=list)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class ResponseEncoder:
    """One response. Each method returns the stream events to send next; `result` is the object so far."""

    def __init__(self, echo: Json) -> None:
        self._output: list[Json] = []
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            **echo,
        }
        self._open: _OpenItem | None = None
        self._pending: list[Json] = []
        self._sequence_number = 0

    def result(self) -> Json:
        return {**self._response, "output": list(self._output)}

    def start(self) -> list[Json]:
        self._emit("response.created", {"response": self.result()})
        return self.keep_alive()

    def keep_alive(self) -> list[Json]:
        self._emit("response.in_progress", {"response": {**self._response, **_BRIEF_ECHO}})
        return self._flush()

    def encode(self, events: Iterable[TurnEvent]) -> list[Json]:
        for event in events:
            if isinstance(event, TextDelta):
                self._write(_MESSAGE, event.text)
            elif isinstance(event, ReasoningDelta):
                self._write(_REASONING, event.text)
            elif isinstance(event, Finished):
                self._finish(event)
            else:
                self._close("completed")
                if isinstance(event, ToolCall):
                    self._call(event)
        return self._flush()

    def fail(self, error: TrunklineError) -> list[Json]:
        # Codex reads the delay out of these words.
        advice = f" Please try again in {RETRY_SECONDS}s." if isinstance(error, Overloaded) else ""
        self._end("failed", {"error": {"code": report_for(error).stream_code, "message": f"{error}{advice}"}})
        return self._flush()

    def _finish(self, finished: Finished) -> None:
        usage = _usage(finished.usage)
        if finished.cut_off:
            self._end("incomplete", {"usage": usage, "incomplete_details": {"reason": "max_output_tokens"}})
        else:
            self._end("completed", {"usage": usage, "completed_at": int(time.time())})

    def _end(self, status: str, fields: Json) -> None:
        self._close("completed" if status == "completed" else "incomplete")
        self._response.update(fields, status=status)
        self._emit(f"response.{status}", {"response": self.result()})

    def _write(self, prose: _Prose, text: str) -> None:
        if self._open is None or self._open.prose is not prose:
            self._close("completed")
            item = {"id": _new_id(prose.id_prefix), **prose.item_fields}
            place = self._add_item(item | {"content": []}) | {"content_index": 0}
            self._emit("response.content_part.added", place | {"part": prose.part("")})
            self._open = _OpenItem(prose, item, place)
        self._open.deltas.append(text)
        self._emit(
            f"response.{prose.part_type}.delta", {**self._open.place, "delta": text, **prose.event_fields}
        )

    def _close(self, status: str) -> None:
        if self._open is None:
            return
        opened, self._open = self._open, None
        prose, text = opened.prose, "".join(opened.deltas)
        self._emit(f"response.{prose.part_type}.done", {**opened.place, "text": text, **prose.event_fields})
        self._emit("response.content_part.done", opened.place | {"part": prose.part(text)})
        self._finish_item(opened.item | {"content": [prose.part(text)], "status": status})

    def _call(self, call: ToolCall) -> None:
        if call.kind == TOOL_KIND_CUSTOM:
            kind, prefix, key = "custom_tool_call", "ctc", "input"
        else:
            kind, prefix, key = "function_call", "fc", "arguments"
        item = {"id": _new_id(prefix), "type": kind, "call_id": call.call_id, "name": call.name.name}
        if call.name.namespace:
            item["namespace"] = call.name.namespace
        place = self._add_item(item | {key: ""})
        self._emit(f"response.{kind}_{key}.delta", place | {"delta": call.arguments})
        self._emit(f"response.{kind}_{key}.done", place | {"name": call.name.name, key: call.arguments})
        self._finish_item(item | {key: call.arguments, "status": "completed"})

    def _add_item(self, item: Json) -> Json:
        index = {"output_index": len(self._output)}
        self._emit("response.output_item.added", {**index, "item": item | {"status": "in_progress"}})
        return {"item_id": item["id"], **index}

    def _finish_item(self, item: Json) -> None:
        self._emit("response.output_item.done", {"output_index": len(self._output), "item": item})
        self._output.append(item)

    def _emit(self, kind: str, fields: Json) -> None:
        self._pending.append({"type": kind, "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1

    def _flush(self) -> list[Json]:
        events, self._pending = self._pending, []
        return events


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
