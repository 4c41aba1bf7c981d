"""Gives each request an id, and reports it once it ends: to the log, the metrics and the trace."""

import contextlib
import itertools
import logging
import random
import re
import time
from collections.abc import Awaitable, Iterator, Mapping

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trunkline_edge.telemetry.ledger import Key
from trunkline_edge.telemetry.metrics import EdgeMetrics
from trunkline_edge.telemetry.reasons import plain_path
from trunkline_edge.telemetry.recent_turns import Monitor
from trunkline_edge.telemetry.request_context import CURRENT_CONTEXT, RequestContext, note_error
from trunkline_runtime.request_ids import CURRENT_TAG, ID_HEADER, TRACE_HEADERS, RequestTag, is_valid_id
from trunkline_runtime.telemetry import Telemetry

# OpenAI's SDKs and Codex read the first, and Anthropic's the second.
ID_HEADERS = (ID_HEADER, "request-id")
MAX_CLIENT_ID_CHARACTERS = 128

_APIS = {
    "/v1/responses": "responses",
    "/v1/responses/compact": "compact",
    "/v1/responses/input_tokens": "count_tokens",
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/embeddings": "embeddings",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "count_tokens",
    "/v1/models": "models",
}
_READ_HEADERS = frozenset(name.encode() for name in (ID_HEADER, *TRACE_HEADERS))
_ANSWER_STARTS = frozenset({"http.response.start", "websocket.accept", "websocket.http.response.start"})
# Codex's keys in a frame's `client_metadata`. Within a JSON string, the quotes would be escaped.
_FRAME_TRACE = re.compile(rb'"ws_request_header_(traceparent|tracestate)":\s?"([^"\\]{1,512})"')
_FRAMES_KEY = "trunkline.frames"
# Browsers ask for these by themselves.
_UNASKED_PATHS = re.compile(r"/(favicon\.|apple-touch-icon|\.well-known/)")
_SPAN_ATTRIBUTES = {
    "model": "gen_ai.request.model",
    "input_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
}

_Fields = dict[str, str | int | float]

logger = logging.getLogger(__name__)


class RequestLog:
    """ASGI middleware that tags and reports requests. Probes, scrapes and preflights are only tagged."""

    def __init__(self, app: ASGIApp, telemetry: Telemetry, monitor: Monitor) -> None:
        self._app = app
        self._monitor = monitor
        self._metrics = EdgeMetrics(telemetry.registry)
        self.tracer = telemetry.tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {
            name.decode(): value.decode("latin-1")
            for name, value in scope["headers"]
            if name in _READ_HEADERS
        }
        request_id = headers.get(ID_HEADER, "")
        if len(request_id) > MAX_CLIENT_ID_CHARACTERS or not is_valid_id(request_id):
            request_id = f"req_{random.getrandbits(96):024x}"  # not a secret, so no system call
        method, path = scope.get("method", "GET"), scope["path"]
        is_socket, is_lookup = scope["type"] == "websocket", method in ("GET", "HEAD")
        context = self.context_for(request_id, "websocket" if is_socket else _APIS.get(path, "other"))
        if path not in _APIS:
            context.path = f"{method} {plain_path(path)}"
        send = _with_id(send, request_id)
        if is_socket:
            scope[_FRAMES_KEY] = _Frames(self, context, headers)
        elif method != "OPTIONS" and (path.startswith("/v1/") or not is_lookup):
            with self.reported(context, headers, is_lookup):
                await self._app(scope, receive, send)
            return
        # A WebSocket's frames are reported by themselves, and its handshake only if it is refused.
        started = time.monotonic()
        with _serving(RequestTag(request_id), context):
            await self._app(scope, receive, send)
            is_lost = context.error_status == 404 and method == "GET" and not _UNASKED_PATHS.match(path)
            if is_lost or (is_socket and context.error):
                self._report(context, time.monotonic() - started, is_lookup=False)

    def context_for(self, request_id: str, api: str, key: Key | None = None) -> RequestContext:
        return RequestContext(request_id, api, monitor=self._monitor, key=key)

    @contextlib.contextmanager
    def reported(
        self, context: RequestContext, headers: Mapping[str, str], is_lookup: bool = False
    ) -> Iterator[None]:
        span = self.tracer.start(context.api, context.id, headers) if self.tracer else None
        started = time.monotonic()
        with _serving(span.tag if span else RequestTag(context.id), context):
            self._metrics.num_running += 1
            try:
                yield
            except BaseException:
                note_error(500, "server_error", "The edge failed. Its log has the cause.")
                raise
            finally:
                self._metrics.num_running -= 1
                fields = self._report(context, time.monotonic() - started, is_lookup)
                if span:
                    attributes = {
                        _SPAN_ATTRIBUTES.get(key, f"trunkline.{key}"): fields[key] for key in fields
                    }
                    span.end(attributes, context.error if context.outcome == "failed" else "")

    def _report(self, context: RequestContext, seconds: float, is_lookup: bool) -> _Fields:
        self._metrics.add(context, seconds)
        self._monitor.end(context, seconds)
        fields = _fields(context, seconds)
        level = logging.DEBUG if is_lookup and not context.error else logging.INFO
        logger.log(level, "%s", _summary(fields), extra={"fields": fields})
        return fields


class _Frames:
    def __init__(self, log: RequestLog, handshake: RequestContext, headers: Mapping[str, str]) -> None:
        self._log = log
        self._handshake = handshake
        self._ids = (f"{handshake.id}.{number}" for number in itertools.count(1))
        self._headers = headers

    def reported(self, frame: bytes) -> contextlib.AbstractContextManager[None]:
        found = _FRAME_TRACE.findall(frame) if self._log.tracer else ()
        own = {name.decode(): value.decode("latin-1") for name, value in found}
        context = self._log.context_for(next(self._ids), "websocket", self._handshake.key)
        return self._log.reported(context, own or self._headers)


def frame_request(scope: Scope, frame: bytes) -> contextlib.AbstractContextManager[None]:
    """Reports one WebSocket frame as a request. Its id is the handshake's, a dot, and its number from 1."""
    frames: _Frames = scope[_FRAMES_KEY]
    return frames.reported(frame)


@contextlib.contextmanager
def _serving(tag: RequestTag, context: RequestContext) -> Iterator[None]:
    """Sets the request's context variables. After an uncaught error they stay, for the server's log line."""
    tag_token, context_token = CURRENT_TAG.set(tag), CURRENT_CONTEXT.set(context)
    yield
    CURRENT_TAG.reset(tag_token)
    CURRENT_CONTEXT.reset(context_token)


def _with_id(send: Send, request_id: str) -> Send:
    # This is a plain function, to spare a coroutine for each chunk of a stream.
    def send_with_id(message: Message) -> Awaitable[None]:
        if message["type"] in _ANSWER_STARTS:
            added = [(name.encode(), request_id.encode()) for name in ID_HEADERS]
            message["headers"] = [*message.get("headers", ()), *added]
        return send(message)

    return send_with_id


def _fields(context: RequestContext, seconds: float) -> _Fields:
    fields: _Fields = {"api": context.api, "outcome": context.outcome, "seconds": round(seconds, 4)}
    if context.path:
        fields["path"] = context.path
    if context.model:
        fields["model"] = context.model
    if context.route:
        fields["route"] = context.route
    if context.fallbacks:
        fields["fallbacks"] = " ".join(f"{model}={code}" for model, code in context.fallbacks.items())
    if context.error_code:
        fields["error"] = context.error_code
    if turn := context.turn:
        if turn.worker:
            fields["worker"] = turn.worker
        if turn.first_token_seconds is not None:
            fields["first_token_seconds"] = round(turn.first_token_seconds, 4)
        if turn.input_tokens or turn.output_tokens:
            fields["input_tokens"], fields["cached_tokens"] = turn.input_tokens, turn.cached_tokens
            fields["output_tokens"], fields["calls"] = turn.output_tokens, turn.calls
        for name, counts in (("repairs", turn.repair_counts), ("retries", turn.retry_counts)):
            if counts:
                fields[name] = " ".join(f"{kind}={count}" for kind, count in counts.items())
    return fields


def _summary(fields: _Fields) -> str:
    shown = ("path" if "path" in fields else "api", "model", "outcome", "error")
    words = " ".join(str(fields[key]) for key in shown if key in fields)
    line = f"{words} in {fields['seconds']:.2f} s"
    if "input_tokens" in fields:
        line += (
            f": {fields['input_tokens']} in ({fields['cached_tokens']} cached), {fields['output_tokens']} out"
        )
    notes = ("route", "fallbacks", "repairs", "retries")
    return line + "".join(f"; {name}: {fields[name]}" for name in notes if name in fields)
