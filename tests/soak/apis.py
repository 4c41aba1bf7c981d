"""How each API is asked, and what a client reads out of its answers and events."""

import json
from dataclasses import dataclass, field

from tests.soak import story

_RETRYABLE_CODES = ("server_error", "rate_limit_exceeded")
_RETRYABLE_TYPES = ("server_error", "api_error", "rate_limit_error")


@dataclass(frozen=True)
class Error:
    message: str
    is_retryable: bool


@dataclass
class Received:
    text: str = ""
    # The arguments of the calls to the client's tool, run together.
    arguments: str = ""
    # By id, the output of each server-side call that succeeded.
    results: dict = field(default_factory=dict)
    # None for a whole answer.
    endings: list[Error | None] = field(default_factory=list)

    def refuse(self, status, headers, body):
        is_retryable = status in (429, 503) and "retry-after" in headers
        self.endings.append(Error(body["error"]["message"], is_retryable))

    def fail(self, error):
        is_retryable = error.get("type") in _RETRYABLE_TYPES or error.get("code") in _RETRYABLE_CODES
        self.endings.append(Error(error["message"], is_retryable))

    def add_results(self, items):
        calls = [item for item in items or () if item["type"] == "mcp_call"]
        self.results |= {call["id"]: call["output"] for call in calls if call.get("output")}


class Responses:
    path = "/v1/responses"

    def body(self, messages, tools):
        return {"input": messages, "tools": tools}

    def client_tool(self):
        return {"type": "function", "name": story.CLIENT_TOOL, "parameters": story.ARGUMENTS}

    def read_whole(self, response, got):
        for item in response["output"]:
            got.text += item["content"][0]["text"] if item["type"] == "message" else ""
            got.arguments += item["arguments"] if item["type"] == "function_call" else ""
        self._end(response, got)

    def read_event(self, event, got):
        if event["type"] == "response.output_text.delta":
            got.text += event["delta"]
        elif event["type"] == "response.function_call_arguments.delta":
            got.arguments += event["delta"]
        elif event["type"] in ("response.completed", "response.failed", "response.incomplete"):
            self._end(event["response"], got)
        elif event["type"] == "error":
            got.refuse(event["status"], event["headers"], event)

    def _end(self, response, got):
        got.add_results(response["output"])
        if response["status"] == "completed":
            got.endings.append(None)
        else:
            got.fail(response["error"] or {"message": response["status"]})


class Chat:
    path = "/v1/chat/completions"

    def body(self, messages, tools):
        return {"messages": messages, "tools": tools}

    def client_tool(self):
        return {"type": "function", "function": {"name": story.CLIENT_TOOL, "parameters": story.ARGUMENTS}}

    def read_whole(self, completion, got):
        self._read(completion["choices"][0], "message", got)

    def read_event(self, chunk, got):
        if "error" in chunk:
            got.fail(chunk["error"])
        else:
            self._read(chunk["choices"][0], "delta", got)

    def _read(self, choice, key, got):
        part = choice[key]
        got.text += part.get("content") or ""
        got.arguments += "".join(call["function"]["arguments"] for call in part.get("tool_calls") or ())
        got.add_results(part.get("mcp"))
        if choice["finish_reason"]:
            got.endings.append(None)


class Messages:
    path = "/v1/messages"

    def body(self, messages, tools):
        return {"messages": messages, "tools": tools, "max_tokens": 500}

    def client_tool(self):
        return {"name": story.CLIENT_TOOL, "input_schema": story.ARGUMENTS}

    def read_whole(self, message, got):
        for block in message["content"]:
            got.text += block.get("text", "")
            got.arguments += json.dumps(block["input"]) if "input" in block else ""
        got.add_results(message.get("mcp"))
        got.endings.append(None)

    def read_event(self, event, got):
        got.add_results(event.get("mcp"))
        if event["type"] == "content_block_delta":
            got.text += event["delta"].get("text", "")
            got.arguments += event["delta"].get("partial_json", "")
        elif event["type"] == "message_stop":
            got.endings.append(None)
        elif event["type"] == "error":
            got.fail(event["error"])


APIS = {"responses": Responses(), "chat": Chat(), "messages": Messages(), "websocket": Responses()}
