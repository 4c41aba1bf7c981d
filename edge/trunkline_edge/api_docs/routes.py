"""Serves the description, and Swagger UI from the package that ships it."""

import functools
from importlib.resources import files

from fastapi import APIRouter, Request, Response

from trunkline_edge.api_docs.description import description
from trunkline_edge.web.routes import file_response

# Swagger UI sets inline styles and builds its Markdown as HTML. Nothing is loaded from elsewhere.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_PACKAGES = {
    "index.html": "trunkline_edge.api_docs",
    "start.js": "trunkline_edge.api_docs",
    "swagger-ui-bundle.js": "fastapi_swagger.resources",
    "swagger-ui.css": "fastapi_swagger.resources",
}


def docs_router() -> APIRouter:
    router = APIRouter()
    described = functools.cache(description)

    def respond(name: str, request: Request) -> Response:
        found = {name: (files(_PACKAGES[name]) / name).read_bytes()} if name in _PACKAGES else {}
        response = file_response(found, name, request)
        response.headers["content-security-policy"] = _POLICY
        return response

    @router.get("/openapi.json")
    async def openapi() -> Response:
        return Response(described(), media_type="application/json")

    @router.get("/docs")
    async def page(request: Request) -> Response:
        return respond("index.html", request)

    @router.get("/assets/docs/{name}")
    async def asset(name: str, request: Request) -> Response:
        return respond(name, request)

    return router
