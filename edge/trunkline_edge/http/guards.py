"""ASGI middleware against cross-origin requests, DNS rebinding and callers without an API key."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trunkline_edge.auth.caller import Caller
from trunkline_edge.auth.keyring import Keyring
from trunkline_edge.core.errors import Forbidden, Unauthorized, quoted
from trunkline_edge.http.bodies import CALLER_KEY, error_response
from trunkline_edge.telemetry.request_context import current_context
from trunkline_runtime.errors import TrunklineError

# The pages' own files hold no data, and a page must load before it can ask for the key.
OPEN_PATHS = ("/health", "/", "/docs", "/openapi.json")
OPEN_PREFIX = "/assets/"
_PORT = re.compile(r":\d*$")
# A proxy on this machine makes its clients look local. These headers reveal it.
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_POLICY_VIOLATION = 1008


class OriginGuard:
    """Refuses an unknown `Origin`, and an unknown `Host`, which is how DNS rebinding shows."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._app = app
        self._hosts = {"localhost", *(host.lower() for host in hosts)}
        self._origins = set(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._is_ours(host):
            message = f"The host {quoted(host)} is not in the config's `allowed_hosts`."
            await error_response(Forbidden(message))(scope, receive, send)
        # Another port of this machine is another origin: any local web app could otherwise drive the edge.
        elif origin not in (None, f"http://{host}", f"https://{host}") and origin not in self._origins:
            message = f"The origin {quoted(str(origin))} is not in the config's `allowed_origins`."
            await error_response(Forbidden(message))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _is_ours(self, host: str) -> bool:
        name = _PORT.sub("", host)
        if host in self._hosts or name in self._hosts or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
        except ValueError:
            return False
        return True


class KeyGuard:
    """Requires an API key, as a Bearer token or in `x-api-key`, and runs the request under its quota."""

    def __init__(self, app: ASGIApp, keys: Keyring, outside_hosts: Iterable[str]) -> None:
        self._app = app
        self._keys = keys
        # An edge that needs no key listens on loopback, so these names come only through a proxy or tunnel.
        self._outside_hosts = {host.lower() for host in outside_hosts} - {"localhost", "127.0.0.1"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and is_open(scope["path"]):
            await self._app(scope, receive, send)
            return
        try:
            caller = self._identify(Headers(scope=scope))
        except TrunklineError as error:
            await error_response(error)(scope, receive, send)
            return
        if scope["type"] == "websocket":
            socket = _RevocableSocket(caller, receive, send)
            receive, send = socket.receive, socket.send
        scope[CALLER_KEY] = current_context().key = caller
        with caller.quota.charged():
            await self._app(scope, receive, send)

    def _identify(self, headers: Headers) -> Caller:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        caller = self._keys.identify(key.strip().encode("latin-1") for key in given)
        if not self._keys.needs_key and self._is_proxied(headers):
            raise Forbidden(
                "This request came through a proxy, so it needs an API key, and the server has none. "
                "Run `trunkline keys add NAME` there."
            )
        return caller

    def _is_proxied(self, headers: Headers) -> bool:
        host = headers.get("host", "").lower()
        is_outside = host in self._outside_hosts or _PORT.sub("", host) in self._outside_hosts
        return is_outside or any(name in headers for name in _PROXY_HEADERS)


class _RevocableSocket:
    """A WebSocket that closes when its key is revoked. The route, which always reads, sees a disconnect."""

    def __init__(self, caller: Caller, receive: Receive, send: Send) -> None:
        self._caller = caller
        self._receive = receive
        self._send = send
        self._is_closed = False

    async def receive(self) -> Message:
        try:
            with self._caller.unless_revoked():
                return await self._receive()
        except Unauthorized as error:
            self._is_closed = True
            with contextlib.suppress(OSError):
                await self._send({"type": "websocket.close", "code": _POLICY_VIOLATION, "reason": str(error)})
            return {"type": "websocket.disconnect", "code": _POLICY_VIOLATION}

    async def send(self, message: Message) -> None:
        if not self._is_closed:
            await self._send(message)


def is_open(path: str) -> bool:
    return path in OPEN_PATHS or path.startswith(OPEN_PREFIX)
