"""Encodes turn events as stream events, and as the message that they add up to."""

from collections.abc import Iterable

import msgspec

from trunkline_edge.apis.fields import Json, object_text
from trunkline_edge.apis.mcp_steps import McpSteps
from trunkline_edge.apis.messages.signatures import signature
from trunkline_edge.apis.messages.web_search import call_block, result_block
from trunkline_edge.apis.responses.mcp_output import McpEvent
from trunkline_edge.core.errors import report_for
from trunkline_edge.core.events import (
    Accepted,
    Annotation,
    Ending,
    Finished,
    ReasoningDelta,
    SearchCall,
    SearchResult,
    TextDelta,
    TurnEvent,
)
from trunkline_edge.core.ids import new_id
from trunkline_edge.http.error_responses import anthropic_error
from trunkline_protos.conversation_pb2 import ItemEnd, SummaryDelta, ToolCall, Usage
from trunkline_runtime.errors import TrunklineError

_STOP_REASONS = {Ending.MAX_OUTPUT_TOKENS: "max_tokens", Ending.CONTENT_FILTER: "refusal"}


class MessageEncoder:
    """Encodes one message. Each method returns the stream events to send next."""

    def __init__(self, model: str) -> None:
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
        self._end: Json = {"stop_reason": None, "stop_sequence": None}
        self._usage = _usage(Usage())
        self._blocks: list[Json] = []
        self._mcp = McpSteps()
        self._num_searches = 0
        # The client's calls follow the server-side ones of their round, whose results they carry.
        self._held_calls: list[ToolCall] = []
        self._events: list[Json] = []
        # The type of the last block while it is open, which is also the key of its text.
        self._open: str | None = None
        self._deltas: list[str] = []
        # The index of the current paragraph, if the open thinking block is a summary.
        self._paragraph: int | None = None

    def result(self) -> Json:
        return self._head | {
            "content": list(self._blocks),
            **self._end,
            "usage": self._usage,
            **self._mcp.field,
        }

    def start(self) -> list[Json]:
        return [{"type": "message_start", "message": self.result()}]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def encode(self, events: Iterable[TurnEvent]) -> list[Json]:
        for event in events:
            if isinstance(event, TextDelta):
                self._write("text", event.text)
            elif isinstance(event, ReasoningDelta):
                self._write("thinking", event.text)
            elif isinstance(event, SummaryDelta):
                is_new_paragraph = self._paragraph not in (None, event.index)
                self._write("thinking", f"\n\n{event.text}" if is_new_paragraph else event.text)
                self._paragraph = event.index
            elif isinstance(event, Annotation):
                self._cite(msgspec.json.decode(event.json))
            elif isinstance(event, ItemEnd):
                self._close(event.encrypted_content)
            elif isinstance(event, Accepted | ToolCall | McpEvent | Finished):
                self._close()
                self._add_whole(event)
        taken, self._events = self._events, []
        return taken

    def fail(self, error: TrunklineError) -> list[Json]:
        return [anthropic_error(report_for(error), str(error))]

    def _emit(self, kind: str, **fields: Json) -> None:
        self._events.append({"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields})

    def _begin(self, block: Json) -> Json:
        """A block carries the server-side calls before it, since clients send back only the blocks."""
        block = block | self._mcp.take_calls()
        self._blocks.append(dict(block))
        self._emit("start", content_block=block)
        return self._blocks[-1]

    def _write(self, kind: str, text: str) -> None:
        if self._open != kind:
            self._close()
            self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._open = kind
        self._deltas.append(text)
        self._emit("delta", delta={"type": f"{kind}_delta", kind: text})

    def _cite(self, annotation: Json) -> None:
        if self._open == "text" and annotation.get("type") == "url_citation":
            source = {key: annotation.get(key) for key in ("url", "title")}
            citation = {
                "type": "web_search_result_location",
                **source,
                "cited_text": "",
                "encrypted_index": "",
            }
            self._blocks[-1].setdefault("citations", []).append(citation)
            self._emit("delta", delta={"type": "citations_delta", "citation": citation})

    def _close(self, encrypted_content: str = "") -> None:
        kind, self._open = self._open, None
        if kind == "thinking":
            signed = self._blocks[-1]["signature"] = signature(encrypted_content, self._paragraph is not None)
            self._emit("delta", delta={"type": "signature_delta", "signature": signed})
        if kind:
            self._blocks[-1][kind] = "".join(self._deltas)
            self._deltas, self._paragraph = [], None
            self._emit("stop")
        if encrypted_content and kind != "thinking":
            self._begin({"type": "redacted_thinking", "data": signature(encrypted_content, is_summary=False)})
            self._emit("stop")

    def _add_whole(self, event: Accepted | ToolCall | McpEvent | Finished) -> None:
        if isinstance(event, ToolCall) and self._mcp.field:
            self._held_calls.append(event)
        elif isinstance(event, ToolCall):
            self._add_call(event)
        elif isinstance(event, Finished):
            for call in self._held_calls:
                self._add_call(call)
            self._finish(event)
        elif isinstance(event, SearchCall):
            self._add_call(event.call, call_block(event.call))
        elif isinstance(event, SearchResult):
            self._num_searches += not event.outcome.is_error
            self._begin(result_block(event))
            self._emit("stop")
        elif isinstance(event, McpEvent) and (steps := self._mcp.encode(event)):
            self._events.append({"type": "ping", "mcp": steps})

    def _add_call(self, call: ToolCall, head: Json | None = None) -> None:
        arguments = object_text(call.arguments)
        head = head or {"type": "tool_use", "id": call.call_id, "name": call.name.name}
        block = self._begin(head | {"input": {}})
        block["input"] = msgspec.Raw(arguments)
        self._emit("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        self._emit("stop")

    def _finish(self, finished: Finished) -> None:
        has_call = any(block["type"] == "tool_use" for block in self._blocks)
        complete = "tool_use" if has_call else "stop_sequence" if finished.stop_sequence else "end_turn"
        reason = _STOP_REASONS.get(finished.ending, complete)
        self._end = {
            "stop_reason": reason,
            "stop_sequence": finished.stop_sequence if reason == "stop_sequence" else None,
        }
        self._usage = _usage(finished.usage)
        if self._num_searches:
            self._usage["server_tool_use"] = {
                "web_search_requests": self._num_searches,
                "web_fetch_requests": 0,
            }
        self._events.append(
            {"type": "message_delta", "delta": self._end, "usage": self._usage, **self._mcp.field}
        )
        self._events.append({"type": "message_stop"})


def _usage(usage: Usage) -> Json:
    """Converts usage to Anthropic's form, in which `input_tokens` excludes the cache's reads and writes."""
    return {
        "input_tokens": max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
    }
