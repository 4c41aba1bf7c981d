"""The web page's routes: its files, Markdown rendering and the MCP servers' states."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from trunkline_edge.auth.caller import Caller
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.http.bodies import NOT_CACHED, caller_of, json_response, read_decoded
from trunkline_edge.services import Services
from trunkline_edge.web.renderer import Renderer, RenderRequest
from trunkline_protos.toolbroker_pb2 import ServersResponse, ServerStatus, ServerTool

ASSETS = Path(__file__).with_name("assets")
# `mimetypes` follows the machine's own tables, and a browser refuses a module that has the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_PAGE_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # Otherwise the browser would look up the host of each link that a model writes.
    "x-dns-prefetch-control": "off",
    "cache-control": "no-cache",
}


def web_router(services: Services) -> APIRouter:
    router = APIRouter()
    renderer = Renderer()
    files = {
        path.relative_to(ASSETS).as_posix(): path.read_bytes()
        for path in ASSETS.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }

    @router.get("/")
    async def page(request: Request) -> Response:
        return file_response(files, "index.html", request)

    @router.get("/assets/{name:path}")
    async def asset(name: str, request: Request) -> Response:
        return file_response(files, name, request)

    @router.post("/render")
    async def render(http: Request) -> Response:
        request = await read_decoded(http, lambda body: decode_body(body, RenderRequest))
        return json_response({"pieces": await renderer.render(request)}, headers=NOT_CACHED)

    @router.get("/mcp")
    async def servers(http: Request) -> Response:
        return _servers_response(await services.broker.servers(), caller_of(http))

    @router.post("/mcp/{name:path}/reconnect")
    async def reconnect(name: str, http: Request) -> Response:
        caller = caller_of(http)
        caller.check_server(name)
        caller.count_request()
        return _servers_response(await services.broker.reconnect(name), caller)

    return router


def file_response(files: Mapping[str, bytes], name: str, request: Request) -> Response:
    """Serves a static file with the page's security headers, or 304 if the browser's copy is current."""
    if name not in files:
        raise HTTPException(404)
    headers = _PAGE_HEADERS | {"etag": f'"{hashlib.sha256(files[name]).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(files[name], headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])


def _servers_response(answer: ServersResponse, caller: Caller) -> Response:
    servers = [
        {
            "name": server.label,
            "state": ServerStatus.State.Name(server.state).removeprefix("STATE_").lower(),
            "reason": server.reason,
            "drops": server.drops,
            # The rest is the server's own output, which may hold another key's arguments.
            "drop_reason": server.drop_reason if caller.is_owner else server.drop_reason.partition(". ")[0],
            "transport": server.transport,
            "tools": [_tool(tool) for tool in server.tools],
        }
        for server in answer.servers
        if caller.grant.allows_server(server.label)
    ]
    return json_response({"servers": servers}, headers=NOT_CACHED)


def _tool(tool: ServerTool) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description,
        "input_schema": msgspec.Raw(tool.input_schema_json or "{}"),
        "read_only": tool.read_only if tool.HasField("read_only") else None,
        "needs_approval": tool.needs_approval,
    }
