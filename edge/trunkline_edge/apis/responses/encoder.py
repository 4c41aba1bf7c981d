"""Encodes turn events as stream events, and as the response object that they add up to."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from trunkline_edge.apis.fields import Json, object_text, token_logprobs
from trunkline_edge.apis.responses.mcp_output import McpEvent
from trunkline_edge.apis.responses.output import Output
from trunkline_edge.apis.responses.prose import OpenMessage, OpenReasoning
from trunkline_edge.apis.responses.web_search import ServerToolOutput
from trunkline_edge.core.errors import report_for
from trunkline_edge.core.events import (
    Accepted,
    Annotation,
    Ending,
    Finished,
    HostedItem,
    ReasoningDelta,
    TextDelta,
    TurnEvent,
)
from trunkline_edge.core.ids import new_id
from trunkline_edge.core.json_body import decode_body
from trunkline_protos.conversation_pb2 import (
    TOOL_KIND_CUSTOM,
    TOOL_KIND_SEARCH,
    ItemEnd,
    Logprobs,
    SummaryDelta,
    ToolCall,
    Usage,
)
from trunkline_runtime.errors import TrunklineError

# A keep-alive must hold a response object, but need not repeat what may be large.
_BRIEF_ECHO: Mapping[str, Any] = {
    "instructions": None,
    "tools": [],
    "metadata": {},
    "text": {},
    "output": [],
}


class ResponseEncoder:
    """Encodes one response. Methods return the next stream events; `result` is the object so far."""

    def __init__(self, echo: Json) -> None:
        self._response: Json = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            **echo,
        }
        self._output = Output()
        self._mcp = ServerToolOutput(self._output)
        self._open: OpenMessage | OpenReasoning | None = None
        self._settled: Json | None = None

    def result(self) -> Json:
        return {**self._response, "output": list(self._output.finished)}

    def so_far(self) -> Json:
        """The response as it should be found if the edge died now, with the calls that have no result."""
        return self.result() | {
            "output": [*self._output.finished, *self._mcp.unfinished("No result has come.")]
        }

    def start(self) -> list[Json]:
        self._output.emit("response.created", {"response": self.result()})
        return self.keep_alive()

    def keep_alive(self) -> list[Json]:
        self._output.emit("response.in_progress", {"response": {**self._response, **_BRIEF_ECHO}})
        return self._output.take_events()

    def encode(self, events: Iterable[TurnEvent]) -> list[Json]:
        for event in events:
            if isinstance(event, TextDelta):
                self._message().write(event.text)
            elif isinstance(event, ReasoningDelta):
                self._reasoning().write(event.text)
            elif isinstance(event, SummaryDelta):
                self._reasoning().summarize(event.index, event.text)
            elif isinstance(event, Logprobs) and isinstance(self._open, OpenMessage):
                self._open.add_logprobs(token_logprobs(event))
            elif isinstance(event, Annotation):
                self._message().annotate(msgspec.json.decode(event.json))
            elif isinstance(event, ItemEnd):
                if event.encrypted_content:
                    self._reasoning()
                self._close(end=event)
            elif isinstance(event, Finished):
                self._end(self.settle(event))
            elif isinstance(event, Accepted | ToolCall | HostedItem | McpEvent):
                self._close()
                self._add_whole(event)
        return self._output.take_events()

    def fail(self, error: TrunklineError) -> list[Json]:
        self._end(self.settle_failure(error))
        return self._output.take_events()

    def settle_failure(self, error: TrunklineError) -> Json:
        """Closes the open items, and returns the failed response. It does not emit the final event."""
        report = report_for(error)
        # Codex reads the delay out of these words.
        delay = report.headers.get("retry-after") if report.stream_code == "rate_limit_exceeded" else None
        advice = f" Please try again in {delay}s." if delay else ""
        self._mcp.break_off(str(error))
        self._close("incomplete")
        failure = {"code": report.stream_code, "message": f"{error}{advice}"}
        return self.result() | {"status": "failed", "error": failure}

    def settle(self, finished: Finished) -> Json:
        """Closes the open item, and returns the final response, so that it can be saved before it is sent."""
        if self._settled is None:
            is_complete = finished.ending is Ending.COMPLETE
            status = "completed" if is_complete else "incomplete"
            self._close(status)
            details = {"incomplete_details": {"reason": finished.ending.value}}
            self._settled = {"status": status, "usage": _usage(finished.usage)}
            self._settled |= {"completed_at": int(time.time())} if is_complete else details
        return self.result() | self._settled

    def _end(self, fields: Json) -> None:
        self._response |= fields
        self._output.emit(f"response.{fields['status']}", {"response": self.result()})

    def _message(self) -> OpenMessage:
        if not isinstance(self._open, OpenMessage):
            self._close()
            self._open = OpenMessage(self._output)
        return self._open

    def _reasoning(self) -> OpenReasoning:
        if not isinstance(self._open, OpenReasoning):
            self._close()
            self._open = OpenReasoning(self._output)
        return self._open

    def _close(self, status: str = "completed", end: ItemEnd | None = None) -> None:
        if self._open:
            self._open.close(status, end or ItemEnd())
            self._open = None

    def _add_whole(self, event: Accepted | ToolCall | HostedItem | McpEvent) -> None:
        if isinstance(event, ToolCall) and event.kind == TOOL_KIND_SEARCH:
            item = {
                "id": new_id("tsc"),
                "type": "tool_search_call",
                "call_id": event.call_id,
                "execution": "client",
            }
            self._output.add(item | {"arguments": {}, "status": "in_progress"})
            arguments = decode_body(object_text(event.arguments).encode(), Json)
            self._output.finish(item | {"arguments": arguments, "status": "completed"})
        elif isinstance(event, ToolCall):
            self._call(event)
        elif isinstance(event, HostedItem):
            item = msgspec.json.decode(event.json)
            item["id"] = item.get("id") or new_id("item")
            self._output.add(item)
            self._output.finish(item)
        elif not isinstance(event, Accepted):
            self._mcp.encode(event)

    def _call(self, call: ToolCall) -> None:
        if call.kind == TOOL_KIND_CUSTOM:
            kind, prefix, key = "custom_tool_call", "ctc", "input"
        else:
            kind, prefix, key = "function_call", "fc", "arguments"
        item = {"id": new_id(prefix), "type": kind, "call_id": call.call_id, "name": call.name.name}
        if call.name.namespace:
            item["namespace"] = call.name.namespace
        output = self._output
        place = output.add(item | {key: "", "status": "in_progress"})
        output.emit(f"response.{kind}_{key}.delta", place | {"delta": call.arguments})
        output.emit(f"response.{kind}_{key}.done", place | {"name": call.name.name, key: call.arguments})
        output.finish(item | {key: call.arguments, "status": "completed"})


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
