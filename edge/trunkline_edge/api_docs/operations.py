"""What each HTTP route does. Bodies and queries are the structs that the routes decode."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from trunkline_edge.admin.local_models_route import Load, Unload
from trunkline_edge.admin.metrics_route import MetricsQuery
from trunkline_edge.admin.monitor_route import UsageQuery
from trunkline_edge.admin.pulls_route import PullSource
from trunkline_edge.apis import completions
from trunkline_edge.apis.chat import decoder as chat_decoder
from trunkline_edge.apis.chat import wire as chat
from trunkline_edge.apis.embeddings import EmbeddingRequest
from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.messages import decoder as messages_decoder
from trunkline_edge.apis.messages import wire as messages
from trunkline_edge.apis.responses import decoder as responses_decoder
from trunkline_edge.apis.responses import wire as responses
from trunkline_edge.apis.responses.stored import Page
from trunkline_edge.core.model_catalog import CatalogQuery
from trunkline_edge.telemetry.captures import CaptureLimits
from trunkline_edge.web.renderer import RenderRequest

JSON = "application/json"
EVENTS = "text/event-stream"
# The page puts the name of a model that is served in its place.
EXAMPLE_MODEL = "MODEL"

# For each request type, the fields that are decoded only to be refused, with the advice for each.
REFUSED_FIELDS: Mapping[type, Mapping[str, str]] = {
    responses.Request: responses_decoder.REFUSED,
    chat.Request: chat_decoder.REFUSED,
    completions.CompletionRequest: completions.REFUSED,
    messages.Request: messages_decoder.REFUSED,
}


@dataclass(frozen=True)
class Operation:
    summary: str
    details: str = ""
    query: type | None = None
    body: type | None = None
    example: Json | None = None
    # The types of the main fields of a JSON answer.
    answer: Mapping[str, Any] = field(default_factory=dict)
    media_types: tuple[str, ...] = (JSON,)
    # Error statuses beyond those common to all routes, or to all routes with a body or a query.
    statuses: tuple[int, ...] = ()


_TURN = (424, 502, 504)
_INPUT = {"model": EXAMPLE_MODEL, "input": "Say hello."}
_MESSAGES = {"model": EXAMPLE_MODEL, "messages": [{"role": "user", "content": "Say hello."}]}
_RESPONSE = {
    "id": str,
    "object": Literal["response"],
    "status": Literal["completed", "incomplete", "failed"],
    "model": str,
    "output": list[Json],
    "error": Json | None,
}
_STREAMS = "With `stream`, the answer is server-sent events."
_COUNTS = "Exact for a local model. For an upstream it is an estimate, marked by `x-trunkline-estimate`."
_SERVERS = {"servers": list[Json]}
_OWN_OR_ALL = "The owner gets those of all keys, and any other key its own."
_CAPTURE = {"is_on": bool, "requests": list[Json]}
_PULLS = {"pulls": list[Json]}
_SOURCE = {"source": "ibm-granite/granite-4.0-350m"}
_OWNERS = "Only the owner may, and only under `trunkline serve`."

# By section, then by method and path.
OPERATIONS: Mapping[str, Mapping[str, Operation]] = {
    "Responses": {
        "POST /v1/responses": Operation(
            "Create a response",
            f"{_STREAMS} The response is stored unless `store` is false.\n\n"
            'A WebSocket at this path takes the same body as a frame with `"type": "response.create"`, '
            "and sends each event as a frame.",
            body=responses.Request,
            example=_INPUT | {"max_output_tokens": 256},
            answer=_RESPONSE,
            media_types=(JSON, EVENTS),
            statuses=_TURN,
        ),
        "POST /v1/responses/input_tokens": Operation(
            "Count a request's input tokens",
            _COUNTS,
            body=responses.Request,
            example=_INPUT,
            answer={"object": Literal["response.input_tokens"], "input_tokens": int},
        ),
        "POST /v1/responses/compact": Operation(
            "Compact a conversation",
            "The output is the input to go on with: what people said, and the model's summary of the rest.",
            body=responses.Request,
            example=_INPUT,
            answer={"id": str, "object": Literal["response.compaction"], "output": list[Json]},
            statuses=_TURN,
        ),
        "GET /v1/responses/{response_id}": Operation(
            "Get a stored response", "It cannot be streamed again.", answer=_RESPONSE, statuses=(400, 404)
        ),
        "DELETE /v1/responses/{response_id}": Operation(
            "Delete a stored response", answer={"id": str, "deleted": bool}, statuses=(404,)
        ),
        "GET /v1/responses/{response_id}/input_items": Operation(
            "List all items before a stored response's output",
            query=Page,
            answer={"data": list[Json], "first_id": str, "last_id": str, "has_more": bool},
            statuses=(404,),
        ),
    },
    "Chat Completions": {
        "POST /v1/chat/completions": Operation(
            "Create a chat completion",
            _STREAMS,
            body=chat.Request,
            example=_MESSAGES | {"max_completion_tokens": 256},
            answer={"id": str, "object": Literal["chat.completion"], "choices": list[Json], "usage": Json},
            media_types=(JSON, EVENTS),
            statuses=_TURN,
        ),
    },
    "Editors": {
        "POST /v1/completions": Operation(
            "Continue a text, or fill in its middle",
            f"With `suffix`, the model writes what belongs between `prompt` and that. {_STREAMS}",
            body=completions.CompletionRequest,
            example={"model": EXAMPLE_MODEL, "prompt": "def add(a, b):", "max_tokens": 32},
            answer={"id": str, "object": Literal["text_completion"], "choices": list[Json], "usage": Json},
            media_types=(JSON, EVENTS),
            statuses=_TURN,
        ),
        "POST /v1/embeddings": Operation(
            "Embed texts",
            "It needs an embedding model. An input that is too long is refused, and never cut.",
            body=EmbeddingRequest,
            example=_INPUT,
            answer={"object": Literal["list"], "data": list[Json], "model": str, "usage": Json},
            statuses=_TURN,
        ),
    },
    "Messages": {
        "POST /v1/messages": Operation(
            "Create a message",
            f"Anthropic's API. {_STREAMS}",
            body=messages.Request,
            example=_MESSAGES | {"max_tokens": 256},
            answer={"id": str, "content": list[Json], "stop_reason": str, "usage": Json},
            media_types=(JSON, EVENTS),
            statuses=_TURN,
        ),
        "POST /v1/messages/count_tokens": Operation(
            "Count a request's input tokens",
            _COUNTS,
            body=messages.Request,
            example=_MESSAGES,
            answer={"input_tokens": int},
        ),
    },
    "Models": {
        "GET /v1/models": Operation(
            "List the models that this key may use",
            "OpenAI's and Anthropic's list is under `data`, and Codex's catalog under `models`. "
            "With `tool_search`, the catalog has Codex hide its MCP tools behind a search. "
            "`model` adds a name that an upstream serves without listing it.",
            query=CatalogQuery,
            answer={"data": list[Json], "models": list[Json]},
        ),
        "GET /v1/models/{name}": Operation("Get one model", answer={"id": str}, statuses=(404,)),
        "GET /local-models": Operation("Show which local models are loaded", answer={"models": list[Json]}),
        "POST /local-models/load": Operation(
            "Load a model",
            f"It answers once the model is loaded, which may unload others. {_OWNERS}",
            body=Load,
            example={"model": EXAMPLE_MODEL},
            answer={"loaded": str},
        ),
        "POST /local-models/unload": Operation(
            "Unload a model",
            f"Without `model`, it unloads all. {_OWNERS}",
            body=Unload,
            example={"model": EXAMPLE_MODEL},
            answer={"unloaded": list[str]},
        ),
        "GET /local-models/pulls": Operation(
            "List the running and recent downloads", _OWNERS, answer=_PULLS, statuses=(400,)
        ),
        "POST /local-models/pulls": Operation(
            "Start to download a model", _OWNERS, body=PullSource, example=_SOURCE, answer=_PULLS
        ),
        "POST /local-models/pulls/cancel": Operation(
            "Stop a download, or forget one that has ended",
            _OWNERS,
            body=PullSource,
            example=_SOURCE,
            answer=_PULLS,
        ),
    },
    "Server": {
        "GET /health": Operation(
            "Say whether requests can be answered",
            "`warnings` has lesser faults, such as a worker that is down or runs another version.",
            answer={"status": Literal["ok"]},
        ),
        "GET /metrics": Operation(
            "Give the figures for Prometheus",
            "With `all`, also those of the services that have a `--metrics-port`.",
            query=MetricsQuery,
            media_types=("text/plain",),
        ),
        "GET /mcp": Operation("List the MCP servers, with their states and tools", answer=_SERVERS),
        "POST /mcp/{name}/reconnect": Operation(
            "Connect to an MCP server again", answer=_SERVERS, statuses=(400, 404)
        ),
    },
    "Usage": {
        "GET /monitor": Operation(
            "Show the workers' totals and the latest requests",
            _OWN_OR_ALL,
            answer={"now": float, "workers": Json, "upstreams": list[Json], "requests": list[Json]},
        ),
        "GET /usage": Operation(
            "Give the requests, tokens and cost by day, key and model",
            _OWN_OR_ALL,
            query=UsageQuery,
            answer={"rows": list[Json], "budgets": list[Json]},
        ),
        "POST /capture": Operation(
            "Keep the text of this key's next requests",
            "It stays in this edge's memory, where no other key can read it. It replaces any earlier one.",
            body=CaptureLimits,
            example={},
            answer=_CAPTURE,
        ),
        "GET /capture": Operation("List the captured requests", answer=_CAPTURE),
        "GET /capture/{number}": Operation(
            "Get a captured request",
            "`trunkline explain` takes the answer as a file.",
            answer={"body": str, "generations": list[Json], "calls": list[Json]},
            statuses=(404,),
        ),
        "DELETE /capture": Operation("End the capture, and erase it", answer=_CAPTURE),
    },
    "Pages": {
        "GET /": Operation("The web page", media_types=("text/html",), statuses=(304,)),
        "GET /assets/{name}": Operation("A file of the web page", media_types=("*/*",), statuses=(304, 404)),
        "POST /render": Operation(
            "Render Markdown and code for the web page",
            "The answer holds the first pieces, as many as there was time for. No text is logged or stored.",
            body=RenderRequest,
            example={"pieces": [{"text": "**Hello.**"}]},
            answer={"pieces": list[Json]},
        ),
        "GET /docs": Operation("This page", media_types=("text/html",), statuses=(304,)),
        "GET /assets/docs/{name}": Operation(
            "A file of this page", media_types=("*/*",), statuses=(304, 404)
        ),
        "GET /openapi.json": Operation("This description", answer={"openapi": str, "paths": Json}),
    },
}
