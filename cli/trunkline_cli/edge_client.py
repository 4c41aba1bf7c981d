"""A small HTTP client for the commands that call an edge."""

import http.client
import os
import urllib.error
import urllib.request
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from trunkline_cli import server_records
from trunkline_cli.containers import published_key
from trunkline_runtime.allowed_urls import is_loopback
from trunkline_runtime.config import Config
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError

TIMEOUT_SECONDS = 10
_START_ADVICE = "Start one with `trunkline serve --detach`, or name another with --url."

_Answer = TypeVar("_Answer")


class NoEdge(StartupError):
    """Nothing answers at the edge's URL."""


class _Error(msgspec.Struct):
    message: str


class _Failure(msgspec.Struct):
    error: _Error


def is_local(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def edge_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isascii()
    except ValueError:
        is_valid = False
    if not is_valid:
        raise StartupError(f"--url needs the form http://HOST:PORT, not {url!r}.")
    return url.rstrip("/").removesuffix("/v1")


def find_key(url: str, config: Config) -> str | None:
    """Finds the API key for an edge.

    The key in the state folder is sent only to this machine, and a container's only to its published port.
    """
    if not (
        is_local(url) or any(server.url == url for server in server_records.running(server_records.Choice()))
    ):
        return os.environ.get(API_KEY.variable)
    if not os.environ.get(API_KEY.variable) and _demands_key(url) and (key := published_key(url)):
        return key
    return API_KEY.find(config.state_path)


def _demands_key(url: str) -> bool:
    """Whether the edge requires a key. One in a container always does, so Docker is asked only then."""
    try:
        _send(urllib.request.Request(f"{url}/v1", method="HEAD"), use_proxy=False, timeout=TIMEOUT_SECONDS)
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError) and error.code == 401
    return False


def call(
    url: str,
    path: str,
    answer: type[_Answer],
    config: Config,
    body: Any = None,
    timeout: float | None = TIMEOUT_SECONDS,
) -> _Answer:
    """GETs, or POSTs a body as JSON. Raises StartupError, and its subclass NoEdge where nothing answers."""
    url = edge_url(url)
    data = None if body is None else msgspec.json.encode(body)
    try:
        content = get(
            url + path, find_key(url, config), use_proxy=not is_local(url), data=data, timeout=timeout
        )
        return msgspec.json.decode(content, type=answer)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise StartupError(f"The edge at {url} needs its API key in {API_KEY.variable}.") from error
        raise StartupError(f"{url}{path} answered {error.code}: {reason(error)!r}") from error
    except OSError as error:
        advice = own_server_advice(url) or _START_ADVICE
        raise NoEdge(f"No edge answers at {url} ({getattr(error, 'reason', error)}). {advice}") from error
    except msgspec.DecodeError as error:
        raise StartupError(f"What answers at {url} is no Trunkline edge: it sent no model list.") from error


def own_server_advice(silent_url: str) -> str:
    """Where the user's servers are, if any runs. A flag or an edit can put one off the configured address."""
    urls = [server.url for server in server_records.running(server_records.Choice())]
    if silent_url in urls:
        return "Your server there is starting or stopping. See `trunkline status`."
    return f"For the server that you run, pass {' or '.join(f'--url {url}' for url in urls)}." if urls else ""


def reason(error: urllib.error.HTTPError) -> str:
    try:
        return msgspec.json.decode(error.read(), type=_Failure).error.message
    except (msgspec.DecodeError, OSError):
        return error.reason


def get(
    url: str,
    key: str | None,
    *,
    use_proxy: bool,
    data: bytes | None = None,
    timeout: float | None = TIMEOUT_SECONDS,
) -> bytes:
    """Raises OSError for any failure, and its subclass HTTPError for a status other than success."""
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"} if data else {})
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    return _send(request, use_proxy=use_proxy, timeout=timeout)


def _send(request: urllib.request.Request, *, use_proxy: bool, timeout: float | None) -> bytes:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(None if use_proxy else {}))
    try:
        with opener.open(request, timeout=timeout) as response:
            return bytes(response.read())
    except http.client.HTTPException as error:
        raise OSError(f"what answers there does not speak HTTP ({type(error).__name__})") from error
