"""ASGI middleware that keeps out web pages, rebound host names and callers without the key."""

import hmac
import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline_edge.errors import Forbidden, Unauthorized, quoted
from trunkline_edge.http_io import error_response
from trunkline_runtime.credentials import API_KEY

OPEN_PATHS = ("/health",)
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
        app = self._app
        if not self._is_ours(host):
            app = error_response(
                Forbidden(f"The host {quoted(host)} is not in the config's `allowed_hosts`.")
            )
        # Another port of this machine is another origin: any local web app could otherwise drive the edge.
        elif origin not in (None, f"http://{host}", f"https://{host}") and origin not in self._origins:
            message = f"The origin {quoted(str(origin))} is not in the config's `allowed_origins`."
            app = error_response(Forbidden(message))
        await app(scope, receive, send)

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
    """Demands the API key as a Bearer token."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(
            given.strip().encode("latin-1"), self._key
        )
        app = self._app
        if not has_key and scope["path"] not in OPEN_PATHS:
            message = (
                f"The API key is missing or wrong. Send the server's {API_KEY.variable} as a Bearer token."
            )
            app = error_response(Unauthorized(message))
        await app(scope, receive, send)
