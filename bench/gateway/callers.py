"""A client of each API, on a connection that it keeps. All take a Responses request and stream the answer."""

import contextlib
import http.client
import json
from collections.abc import Callable, Iterator

from websockets.sync.client import connect

from bench.gateway.client import ENDS, TIMEOUT_SECONDS, Refused
from bench.gateway.requests import Json

# Sends a request for that many tokens, checks that they came, and returns the answer's final state.
Call = Callable[[Json, int], Json]


def _functions(request: Json) -> list[Json]:
    """The other APIs have no namespaces, so the same tools go as plain functions."""
    patch = {"type": "object", "properties": {"input": {"type": "string"}}}
    return [
        {
            "name": tool["name"],
            "description": tool["description"],
            "parameters": tool.get("parameters", patch),
        }
        for entry in request["tools"]
        for tool in entry.get("tools", [entry])
    ]


def as_chat(request: Json, num_tokens: int) -> Json:
    def message(item: Json) -> Json:
        if item["type"] == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        if item["type"] == "function_call_output":
            return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
        return {"role": item["role"], "content": item["content"][0]["text"]}

    return {
        "model": request["model"],
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": num_tokens,
        "tools": [{"type": "function", "function": function} for function in _functions(request)],
        "messages": [{"role": "system", "content": request["instructions"]}, *map(message, request["input"])],
    }


def as_messages(request: Json, num_tokens: int) -> Json:
    def message(item: Json) -> Json:
        if item["type"] == "function_call":
            use = {"id": item["call_id"], "name": item["name"], "input": json.loads(item["arguments"])}
            return {"role": "assistant", "content": [{"type": "tool_use", **use}]}
        if item["type"] == "function_call_output":
            result = {"type": "tool_result", "tool_use_id": item["call_id"], "content": item["output"]}
            return {"role": "user", "content": [result]}
        return {"role": item["role"], "content": item["content"][0]["text"]}

    return {
        "model": request["model"],
        "stream": True,
        "max_tokens": num_tokens,
        "system": request["instructions"],
        "tools": [{"input_schema": tool.pop("parameters"), **tool} for tool in _functions(request)],
        "messages": list(map(message, request["input"])),
    }


def as_responses(request: Json, num_tokens: int) -> Json:
    return request | {"max_output_tokens": num_tokens}


_ROUTES = {
    "responses": ("/v1/responses", as_responses),
    "chat": ("/v1/chat/completions", as_chat),
    "messages": ("/v1/messages", as_messages),
}


def _checked(event: Json, num_tokens: int) -> Json:
    """Takes the last event that tells the usage."""
    answer: Json = event.get("response", event)
    usage = answer.get("usage") or {}
    if usage.get("output_tokens", usage.get("completion_tokens")) != num_tokens:
        raise Refused(f"The answer does not hold the {num_tokens} tokens asked for: {str(event)[:500]}")
    return answer


@contextlib.contextmanager
def caller(api: str, port: int) -> Iterator[Call]:
    with _over_websocket(port) if api == "websocket" else _over_http(api, port) as call:
        yield call


@contextlib.contextmanager
def _over_http(api: str, port: int) -> Iterator[Call]:
    path, translate = _ROUTES[api]
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)

    def call(request: Json, num_tokens: int) -> Json:
        connection.request("POST", path, json.dumps(translate(request, num_tokens)).encode())
        text = connection.getresponse().read()
        events = [line for line in text.splitlines() if line.startswith(b"data: {") and b'"usage"' in line]
        if not events:
            raise Refused(f"The answer failed: {text[-500:]!r}")
        return _checked(json.loads(events[-1].removeprefix(b"data: ")), num_tokens)

    with contextlib.closing(connection):
        yield call


@contextlib.contextmanager
def _over_websocket(port: int) -> Iterator[Call]:
    with connect(f"ws://127.0.0.1:{port}/v1/responses", proxy=None, max_size=None) as socket:

        def call(request: Json, num_tokens: int) -> Json:
            socket.send(json.dumps({"type": "response.create", **as_responses(request, num_tokens)}))
            while (event := json.loads(socket.recv(TIMEOUT_SECONDS)))["type"] not in ENDS:
                pass
            return _checked(event, num_tokens)

        yield call
