"""ASGI middleware that keeps out web pages, rebound host names and callers without the key."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline_edge.errors import Forbidden, Unauthorized, quoted
from trunkline_edge.http_io import TENANT_KEY, error_response
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import TrunklineError

# The page's own files hold no data, and it must load before it can ask for the key.
OPEN_PATHS = ("/health", "/")
OPEN_PREFIX = "/assets/"
_PORT = re.compile(r":\d*$")


class OriginGuard:
    """Refuses a foreign `Origin`, and a foreign `Host`, by which a page could make itself our origin."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._app = app
        self._hosts = {"localhost", *(host.lower() for host in hosts)}
        self._origins = set(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._is_ours(host):
            message = f"The host {quoted(host)} is not in the config's `allowed_hosts`."
            await _refuse(Forbidden(message), scope, receive, send)
        # Another port of this machine is another origin: any local web app could otherwise drive the edge.
        elif origin not in (None, f"http://{host}", f"https://{host}") and origin not in self._origins:
            message = f"The origin {quoted(str(origin))} is not in the config's `allowed_origins`."
            await _refuse(Forbidden(message), scope, receive, send)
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
    """Demands the API key, as a Bearer token or in `x-api-key`."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()
        self._tenant = hashlib.sha256(self._key).hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _is_open(scope) or self._has_key(Headers(scope=scope)):
            await self._app({**scope, TENANT_KEY: self._tenant}, receive, send)
            return
        message = (
            f"The API key is missing or wrong. Send the server's {API_KEY.variable} "
            "as a Bearer token or in `x-api-key`."
        )
        await _refuse(Unauthorized(message), scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(key.strip().encode("latin-1"), self._key) for key in given)


def _is_open(scope: Scope) -> bool:
    path: str = scope["path"]
    return scope["type"] == "http" and (path in OPEN_PATHS or path.startswith(OPEN_PREFIX))


async def _refuse(error: TrunklineError, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket" and "websocket.http.response" not in scope.get("extensions", {}):
        # This server cannot answer a handshake with a body. Closing before accepting makes it a 403.
        await send({"type": "websocket.close"})
    else:
        await error_response(error)(scope, receive, send)
