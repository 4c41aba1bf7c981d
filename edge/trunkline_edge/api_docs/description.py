"""The OpenAPI description of the edge."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from trunkline_edge.api_docs.operations import JSON, OPERATIONS, REFUSED_FIELDS, Operation
from trunkline_edge.apis.fields import Json
from trunkline_edge.core.limits import MAX_BODY_BYTES, megabytes
from trunkline_edge.core.mcp_request import McpEntry
from trunkline_edge.http.error_responses import is_anthropic
from trunkline_edge.http.guards import is_open
from trunkline_runtime.versions import VERSION

_INTRODUCTION = (
    "OpenAI's Responses and Chat Completions APIs and Anthropic's Messages API, over the same models. "
    "A body may be compressed with zstd. An answer's schema shows its main fields.\n\n"
    "A server that has an API key takes it under either scheme. One that has none ignores both."
)
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_STATUSES = {
    304: "The file has the `ETag` that was sent.",
    400: "The request can never work, names an unknown model, or does not fit the context.",
    401: "The API key is missing, wrong or revoked.",
    403: "The `Host` or `Origin` is not allowed, or the key may not do this.",
    404: "There is no such thing for this key.",
    413: f"The body is past a limit, such as {megabytes(MAX_BODY_BYTES)}.",
    415: "`Content-Encoding` is neither zstd nor absent.",
    424: "The turn failed after a server-side tool was called. Do not simply send it again.",
    429: "The queue is full, or the key is past its limits. See `Retry-After`.",
    502: "The model or its upstream gave nothing that can be delivered.",
    503: "A service or the store is down, or the server is starting or stopping. See `Retry-After`.",
    504: "The upstream stalled.",
}
_ANY_ROUTE = (403, 503)
_WITH_A_BODY = (400, 413, 415, 429)
_REFERENCE = "#/components/schemas/{name}"


class OpenAIErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: None
    code: str


class OpenAIError(msgspec.Struct):
    error: OpenAIErrorDetail


class AnthropicErrorDetail(msgspec.Struct):
    type: str
    message: str


class AnthropicError(msgspec.Struct):
    type: Literal["error"]
    error: AnthropicErrorDetail


def description() -> bytes:
    bodies = [each.body for section in OPERATIONS.values() for each in section.values() if each.body]
    shapes = list(dict.fromkeys([*bodies, McpEntry, OpenAIError, AnthropicError]))
    found, schemas = msgspec.json.schema_components(shapes, ref_template=_REFERENCE)
    references = dict(zip(shapes, found, strict=True))
    schemas["McpEntry"]["properties"]["type"] = {"const": "mcp"}
    schemas["McpEntry"]["required"].append("type")
    for shape, refused in REFUSED_FIELDS.items():
        _complete(schemas[references[shape]["$ref"].rpartition("/")[2]], refused, references[McpEntry])
    paths: dict[str, Json] = {}
    for tag, section in OPERATIONS.items():
        for route, operation in section.items():
            method, path = route.split()
            paths.setdefault(path, {})[method.lower()] = {
                "tags": [tag],
                **_entry(path, operation, references),
            }
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Trunkline", "version": VERSION, "description": _INTRODUCTION},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _SCHEMES},
    }
    # msgspec tells structs of one name apart by their whole module path.
    return re.sub(rb"trunkline_edge\W+apis\W+(\w+?)\W+wire", rb"\1", msgspec.json.encode(document))


def _complete(request: Json, refused: Mapping[str, str], mcp_entry: Json) -> None:
    """Adds what the decoders handle outside their structs: refused fields, and `mcp` tools."""
    properties = request["properties"]
    for name, advice in refused.items():
        properties[name] |= {"deprecated": True, "description": f"Refused when it is set. {advice}"}
    if "tools" in properties:
        [tools] = (each for each in properties["tools"]["anyOf"] if "items" in each)
        tools["items"] = {"anyOf": [tools["items"], mcp_entry]}


def _entry(path: str, operation: Operation, references: Mapping[Any, Json]) -> Json:
    statuses = {*_ANY_ROUTE, *operation.statuses, *((400,) if operation.query else ())}
    entry: Json = {"summary": operation.summary, "description": operation.details}
    entry["parameters"] = _parameters(path, operation.query)
    if not is_open(path):
        entry["security"] = [{name: []} for name in _SCHEMES]
        statuses.add(401)
    if operation.body:
        content = {"schema": references[operation.body], "example": operation.example}
        entry["requestBody"] = {"required": True, "content": {JSON: content}}
        statuses.update(_WITH_A_BODY)
    answers = {kind: {"schema": _answer(operation)} if kind == JSON else {} for kind in operation.media_types}
    error = {"content": {JSON: {"schema": references[AnthropicError if is_anthropic(path) else OpenAIError]}}}
    entry["responses"] = {"200": {"description": "The answer.", "content": answers}} | {
        str(status): {"description": _STATUSES[status], **(error if status >= 400 else {})}
        for status in sorted(statuses)
    }
    return entry


def _answer(operation: Operation) -> Json:
    properties = {name: msgspec.json.schema(kind) for name, kind in operation.answer.items()}
    return {"type": "object", "properties": properties, "required": list(properties)}


def _parameters(path: str, query: type | None) -> list[Json]:
    parameters: list[Json] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    if query:
        [schema] = msgspec.json.schema_components([query])[1].values()
        for name, kind in schema["properties"].items():
            # A query has no null: the parameter is left out.
            not_null = next(each for each in kind.get("anyOf", [kind]) if each.get("type") != "null")
            parameters.append({"name": name, "in": "query", "schema": not_null})
    return parameters
