"""The FastAPI application: its routes, exception handlers and middleware."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from trunkline_edge.admin.capture_route import capture_router
from trunkline_edge.admin.local_models_route import local_models_router
from trunkline_edge.admin.metrics_route import metrics_router
from trunkline_edge.admin.monitor_route import monitor_router
from trunkline_edge.admin.pulls_route import pulls_router
from trunkline_edge.api_docs.routes import docs_router
from trunkline_edge.apis.chat.routes import chat_router
from trunkline_edge.apis.completions import completions_router
from trunkline_edge.apis.embeddings import embeddings_router
from trunkline_edge.apis.messages.routes import messages_router
from trunkline_edge.apis.models import models_router
from trunkline_edge.apis.responses.routes import responses_router
from trunkline_edge.auth.keyring import Keyring
from trunkline_edge.core.errors import Report, quoted
from trunkline_edge.http.bodies import LEFT_OUT_HEADER, MODEL_HEADER, error_response, json_response
from trunkline_edge.http.error_responses import ErrorResponse
from trunkline_edge.http.guards import KeyGuard, OriginGuard
from trunkline_edge.services import Services
from trunkline_edge.telemetry.reasons import plain_path
from trunkline_edge.telemetry.request_context import note_error
from trunkline_edge.telemetry.request_log import ID_HEADERS
from trunkline_edge.web.routes import web_router
from trunkline_runtime.config import Config
from trunkline_runtime.errors import TrunklineError, Unavailable


def create_app(services: Services) -> FastAPI:
    # FastAPI's own description would lack the bodies, and its pages load scripts from elsewhere.
    # Its telemetry would look for exporters on each request, and the edge has its own.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    for router in (responses_router, chat_router, messages_router, models_router, metrics_router):
        app.include_router(router(services))
    app.include_router(completions_router(services))
    app.include_router(embeddings_router(services))
    # This comes before the web page's router, which matches every other path under /assets.
    app.include_router(docs_router())
    app.include_router(web_router(services))
    app.include_router(monitor_router(services))
    app.include_router(capture_router(services.monitor.captures))
    app.include_router(local_models_router(services.workers))
    app.include_router(pulls_router(services.workers))

    @app.get("/health")
    async def health() -> Response:
        if problem := services.problem():
            raise Unavailable(problem)
        warnings = services.warnings()
        return json_response({"status": "ok", "warnings": warnings} if warnings else {"status": "ok"})

    @app.exception_handler(TrunklineError)
    async def report_error(_request: Request, error: TrunklineError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def report_bad_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}."
        reason = f"{error.detail}: {request.method} {plain_path(request.scope['path'])}."
        note_error(error.status_code, code := HTTPStatus(error.status_code).name.lower(), reason)
        return ErrorResponse(Report(error.status_code, code, headers=error.headers or {}), message)

    @app.exception_handler(ClientDisconnect)
    async def drop_abandoned_request(_request: Request, _error: ClientDisconnect) -> Response:
        note_error(400, "incomplete_body", "The client left before its request had begun.")
        return Response(status_code=400)

    return app


def guarded(app: ASGIApp, host: str, config: Config, keys: Keyring) -> ASGIApp:
    """Adds the middleware, outermost first: origin and host, CORS, API key. A CORS preflight has no key."""
    origins = [origin.lower().rstrip("/") for origin in config.allowed_origins]
    app = KeyGuard(app, keys, config.allowed_hosts)
    if origins:
        exposed = [LEFT_OUT_HEADER, MODEL_HEADER, "retry-after", *ID_HEADERS]
        app = CORSMiddleware(
            app, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return OriginGuard(app, [host, *config.allowed_hosts], origins)
