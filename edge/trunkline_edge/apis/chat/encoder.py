"""Encodes turn events as chunks, and as the completion that they add up to."""

import time
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from trunkline_edge.apis.chat.history import SEALED_REASONING
from trunkline_edge.apis.fields import Json, token_logprobs
from trunkline_edge.apis.mcp_steps import McpSteps
from trunkline_edge.apis.responses.mcp_output import McpEvent
from trunkline_edge.core.errors import report_for
from trunkline_edge.core.events import (
    Accepted,
    Annotation,
    Ending,
    Finished,
    ReasoningDelta,
    TextDelta,
    TurnEvent,
)
from trunkline_edge.core.ids import new_id
from trunkline_edge.http.error_responses import openai_error
from trunkline_protos.conversation_pb2 import (
    TOOL_KIND_CUSTOM,
    ItemEnd,
    Logprobs,
    SummaryDelta,
    ToolCall,
    Usage,
)
from trunkline_runtime.errors import TrunklineError

FINISH_REASONS = {Ending.MAX_OUTPUT_TOKENS: "length", Ending.CONTENT_FILTER: "content_filter"}


class ChatEncoder:
    """Encodes one completion. The model's messages are joined into one, with a blank line between."""

    def __init__(self, model: str, streams_usage: bool, has_logprobs: bool) -> None:
        self._head = {"id": new_id("chatcmpl").replace("_", "-"), "created": int(time.time()), "model": model}
        self._chunk_head = (
            self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if streams_usage else {})
        )
        self._streams_usage = streams_usage
        self._logprobs: list[Json] | None = [] if has_logprobs else None
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._lists: defaultdict[str, list[Json]] = defaultdict(list)
        # The field and paragraph that the last delta went to.
        self._place: tuple[str, int] | None = None
        self._message_start = 0
        self._mcp = McpSteps()
        self._finish_reason = "stop"
        self._usage = usage_fields(Usage())

    def start(self) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def keep_alive(self) -> list[Json]:
        return [self._chunk({})]

    def encode(self, events: Iterable[TurnEvent]) -> list[Json]:
        chunks = []
        for event in events:
            if isinstance(event, TextDelta):
                chunks.append(self._write("content", event.text))
            elif isinstance(event, ReasoningDelta):
                chunks.append(self._write("reasoning_content", event.text))
            elif isinstance(event, SummaryDelta):
                chunks.append(self._write("reasoning_content", event.text, event.index))
            elif isinstance(event, Logprobs):
                chunks += self._add_logprobs(event)
            elif isinstance(event, Annotation):
                chunks += self._cite(msgspec.json.decode(event.json))
            elif isinstance(event, Finished):
                chunks += self._finish(event)
            elif isinstance(event, Accepted | ItemEnd | ToolCall | McpEvent):
                self._place = None
                chunks += self._add_whole(event)
        return chunks

    def fail(self, error: TrunklineError) -> list[Json]:
        return [error_chunk(error)]

    def result(self) -> Json:
        message: Json = {
            "role": "assistant",
            "content": None if "tool_calls" in self._lists else "",
            "refusal": None,
        }
        message |= {field: "".join(deltas) for field, deltas in self._texts.items()}
        message |= self._lists | self._mcp.field
        logprobs = None if self._logprobs is None else {"content": self._logprobs, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": self._finish_reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage}

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return {**self._chunk_head, "choices": [choice]}

    def _write(self, field: str, text: str, paragraph: int = 0) -> Json:
        deltas = self._texts[field]
        if self._place != (field, paragraph):
            self._place = field, paragraph
            gap = "\n\n" if deltas else ""
            if field == "content":
                self._message_start = sum(map(len, deltas)) + len(gap)
            text = gap + text
        deltas.append(text)
        return self._chunk({field: text})

    def _append(self, field: str, entry: Json) -> Json:
        """Adds an entry to a list field. It carries an `index`, by which the SDK joins chunks."""
        entries = self._lists[field]
        entries.append(entry)
        return self._chunk({field: [{"index": len(entries) - 1, **entry}]})

    def _add_whole(self, event: Accepted | ItemEnd | ToolCall | McpEvent) -> list[Json]:
        if isinstance(event, ToolCall):
            return [self._append("tool_calls", _call(event))]
        if isinstance(event, ItemEnd) and event.encrypted_content:
            return [
                self._append("reasoning_details", {"type": SEALED_REASONING, "data": event.encrypted_content})
            ]
        if isinstance(event, McpEvent):
            return [self._append("mcp", step) for step in self._mcp.encode(event)]
        return []

    def _cite(self, annotation: Json) -> list[Json]:
        if annotation.pop("type", None) != "url_citation":
            return []
        for key in ("start_index", "end_index"):
            if isinstance(annotation.get(key), int):
                annotation[key] += self._message_start
        return [self._append("annotations", {"type": "url_citation", "url_citation": annotation})]

    def _add_logprobs(self, logprobs: Logprobs) -> list[Json]:
        if self._logprobs is None:
            return []
        tokens = token_logprobs(logprobs)
        self._logprobs += tokens
        return [self._chunk({}, {"content": tokens, "refusal": None})]

    def _finish(self, finished: Finished) -> list[Json]:
        complete = "tool_calls" if "tool_calls" in self._lists else "stop"
        self._finish_reason = FINISH_REASONS.get(finished.ending, complete)
        self._usage = usage_fields(finished.usage)
        usage = [self._chunk_head | {"choices": [], "usage": self._usage}] if self._streams_usage else []
        return [self._chunk({}, finish_reason=self._finish_reason), *usage]


def error_chunk(error: TrunklineError) -> Json:
    report = report_for(error)
    return openai_error(report.status, report.code, str(error))


def _call(call: ToolCall) -> Json:
    kind, key = ("custom", "input") if call.kind == TOOL_KIND_CUSTOM else ("function", "arguments")
    return {"id": call.call_id, "type": kind, kind: {"name": call.name.name, key: call.arguments}}


def usage_fields(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "completion_tokens": usage.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
