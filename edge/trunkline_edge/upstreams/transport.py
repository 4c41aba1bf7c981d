"""The HTTP client for one upstream: proxy, timeouts, size limits, and hiding secrets in errors."""

import asyncio
import codecs
import contextlib
import re
import urllib.request
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit, urlunsplit

import aiohttp
import msgspec

from trunkline_edge.core.json_body import decode_body
from trunkline_edge.core.limits import megabytes
from trunkline_edge.upstreams.failures import (
    BrokenAnswer,
    Stalled,
    Unreachable,
    UpstreamError,
    client_error,
    error_from_response,
)
from trunkline_edge.upstreams.sse import MAX_EVENT_BYTES, EventSplitter, LineSplitter
from trunkline_edge.upstreams.vendors import vendor_of
from trunkline_runtime.allowed_urls import is_loopback
from trunkline_runtime.config import UpstreamConfig
from trunkline_runtime.errors import InvalidRequest, TrunklineError
from trunkline_runtime.versions import VERSION

_T = TypeVar("_T")

USER_AGENT = f"Trunkline/{VERSION}"
MAX_STREAM_BYTES = 256 * 1024 * 1024
# The timeout for fetching a model list, a token or a login.
LOOKUP_SECONDS = 15

_GATHER_BELOW_BYTES = 16 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_DRAIN_SECONDS = 0.05
_SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie", re.IGNORECASE)
# A shorter secret is a placeholder, and hiding it would garble messages.
_MIN_SECRET_CHARACTERS = 6


def decode(data: bytes, decoder: msgspec.json.Decoder[_T]) -> _T:
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError):
        pass
    try:
        return decode_body(data, cast(type[_T], decoder.type))
    except InvalidRequest as error:
        raise BrokenAnswer(f"sent data that is not what its API defines ({error.__cause__})") from None


def joined_url(base_url: str, path: str) -> str:
    parts = urlsplit(base_url)
    return urlunsplit(parts._replace(path=f"{parts.path.rstrip('/')}/{path}"))


@contextlib.asynccontextmanager
async def open_transport(name: str, config: UpstreamConfig) -> AsyncIterator["Transport"]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=config.connect_seconds),
        # A compressed stream may be held back by the server until a block is full.
        headers={"user-agent": USER_AGENT, "accept-encoding": "identity"},
    ) as session:
        yield Transport(name, config, session)


class Transport:
    """Sends requests. It raises UpstreamError and BrokenAnswer, which `explain` makes safe to show."""

    def __init__(self, name: str, config: UpstreamConfig, session: aiohttp.ClientSession) -> None:
        self.name = name
        self.config = config
        self._session = session
        self._headers = {key.lower(): value for key, value in config.headers.items()}
        self._proxies: dict[tuple[str, str], str | None] = {}
        self._header_secrets = [
            word
            for key, value in self._headers.items()
            if _SECRET_HEADER.search(key)
            for word in value.split()
        ]
        self._tokens: deque[str] = deque(maxlen=16)

    def hide(self, token: str) -> None:
        """Adds a token to the secrets that error messages must not show."""
        if token not in self._tokens:
            self._tokens.append(token)

    def explain(self, failure: UpstreamError | BrokenAnswer, who: str = "") -> TrunklineError:
        """Converts a failure for the client. `who` names its source, if that is not the upstream."""
        if isinstance(failure, UpstreamError) and not who:
            failure.find_cause(vendor_of(self.config, "", "").causes)
        # The last alternative matches a proxy's user and password.
        pattern = re.compile(rf"{self._secrets_pattern()}|(?<=://)[^/\s@]{{1,500}}(?=@)")
        return client_error(failure, who or f"The upstream `{self.name}`", pattern)

    def without_secrets(self, text: bytes) -> bytes:
        return re.sub(self._secrets_pattern().encode(), b"[hidden]", text)

    def _secrets_pattern(self) -> str:
        """Matches any of the secrets, the longest first. With none it matches nothing."""
        secrets = [re.escape(text) for text in (*self._header_secrets, *self._tokens)]
        hidden = sorted((text for text in secrets if len(text) >= _MIN_SECRET_CHARACTERS), key=len)[::-1]
        return "|".join(hidden) or "(?!)"

    async def look_up(
        self, url: str, headers: Mapping[str, str], shape: type[_T], body: Mapping[str, Any] | None = None
    ) -> _T:
        """Sends a GET, or a POST of `body`, and decodes its small JSON answer."""
        headers = {"accept": "application/json", **headers}
        payload = None if body is None else msgspec.json.encode(body)
        with _network_errors(LOOKUP_SECONDS):
            async with asyncio.timeout(LOOKUP_SECONDS), await self._send(url, headers, payload) as response:
                return decode(await _whole_body(response, b""), msgspec.json.Decoder(shape))

    @contextlib.asynccontextmanager
    async def post(self, url: str, headers: Mapping[str, str], body: bytes) -> AsyncIterator["Answer"]:
        """Sends a turn's request. Leaving the block before the answer ends closes the connection."""
        stall_seconds = self.config.stall_seconds
        with _network_errors(stall_seconds):
            async with asyncio.timeout(stall_seconds):
                response = await self._send(url, headers, body)
            async with response:
                with contextlib.closing(Answer(response, stall_seconds)) as answer:
                    yield answer

    async def _send(self, url: str, headers: Mapping[str, str], body: bytes | None) -> aiohttp.ClientResponse:
        content_type = {} if body is None else {"content-type": "application/json"}
        response = await self._session.request(
            "GET" if body is None else "POST",
            url,
            data=None if body is None else aiohttp.BytesPayload(body),
            headers={**content_type, **headers, **self._headers},
            allow_redirects=False,
            proxy=self._proxy(url),
        )
        if response.status < 300:
            return response
        async with response:
            error = b""
            with contextlib.suppress(aiohttp.ClientError):
                while len(error) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
                    error += chunk
        raise error_from_response(response.status, response.headers, error)

    def _proxy(self, url: str) -> str | None:
        """Finds a URL's proxy. aiohttp's `trust_env` would use a thread per request, and send ~/.netrc."""
        parts = urlsplit(url)
        if (origin := (parts.scheme, parts.netloc)) not in self._proxies:
            is_direct = is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc)
            proxy = None if is_direct else urllib.request.getproxies().get(parts.scheme)
            self._proxies[origin] = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        return self._proxies[origin]


@contextlib.contextmanager
def _network_errors(stall_seconds: float) -> Iterator[None]:
    """Converts aiohttp's errors to BrokenAnswer. The cause is dropped, as it holds the request's headers."""
    try:
        yield
    except aiohttp.ConnectionTimeoutError:
        raise Stalled("did not accept a connection in time (`connect_seconds`)") from None
    except TimeoutError:
        raise Stalled(f"stalled: it sent nothing for {stall_seconds:g} s") from None
    except (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, aiohttp.InvalidURL) as error:
        raise Unreachable(f"cannot be reached: {error}") from None
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
        raise Unreachable("closed the connection without an answer") from None
    except aiohttp.ClientResponseError:
        raise BrokenAnswer("did not answer in HTTP") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
        raise BrokenAnswer("closed the connection before its answer was whole") from None


async def _whole_body(response: aiohttp.ClientResponse, start: bytes) -> bytes:
    body = bytearray(start)
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > MAX_EVENT_BYTES:
            raise BrokenAnswer(f"sent an answer of more than {megabytes(MAX_EVENT_BYTES)}")
    return bytes(body)


class Answer:
    """A successful response's body, with a stall timeout that SSE comments and blank lines do not reset."""

    def __init__(self, response: aiohttp.ClientResponse, stall_seconds: float) -> None:
        # The pause between reads, since waking for each token costs far more than its bytes. The caller
        # sets it only while output flows, because neither the first token nor the end should wait.
        self.gather_seconds = 0.0
        self._response = response
        self._loop = asyncio.get_running_loop()
        self._stall_seconds = stall_seconds
        # This is None while the edge waits for its own client, which is not the upstream's fault.
        self._silent_since: float | None = self._loop.time()
        # One timer that checks periodically costs less than a new timer for each read.
        self._watchdog = self._loop.call_later(stall_seconds, self._watch)

    def close(self) -> None:
        self._watchdog.cancel()

    def shorten_stall_timeout(self, seconds: float) -> None:
        """Shortens the stall timeout from now on."""
        if seconds < self._stall_seconds:
            self._stall_seconds = seconds
            self._watchdog.cancel()
            self._watchdog = self._loop.call_later(seconds, self._watch)

    def _watch(self) -> None:
        silence = 0 if self._silent_since is None else self._loop.time() - self._silent_since
        if silence < self._stall_seconds:
            self._watchdog = self._loop.call_later(self._stall_seconds - silence, self._watch)
        else:
            self._response.content.set_exception(TimeoutError())

    async def payloads(self, are_lines: bool = False) -> AsyncGenerator[list[bytes], None]:
        """Yields the data of the events that arrived together. A plain JSON answer is one event."""
        content, size = self._response.content, 0
        splitter = LineSplitter() if are_lines else EventSplitter()
        while (chunk := await content.readany()).isspace():
            pass
        if not are_lines and chunk.lstrip().startswith((b"{", b"[")):
            yield [await _whole_body(self._response, chunk)]
            return
        chunk, has_events = chunk.removeprefix(codecs.BOM_UTF8) or b"\n", False
        while chunk:
            if (size := size + len(chunk)) > MAX_STREAM_BYTES:
                raise BrokenAnswer(f"sent a stream of more than {megabytes(MAX_STREAM_BYTES)}")
            if payloads := splitter.feed(chunk):
                has_events, self._silent_since = True, None
                yield payloads
                if self.gather_seconds and len(chunk) < _GATHER_BELOW_BYTES:
                    await self._gather()
                self._silent_since = self._loop.time()
            chunk = await content.readany()
        # A last event that is incomplete is dropped: the stream was cut, and is not malformed.
        if payloads := [data for data in splitter.end() if data.rstrip().endswith((b"}", b"]"))]:
            yield payloads
        elif not has_events:
            raise BrokenAnswer(f"answered with no events, as {self._response.content_type}")

    async def _gather(self) -> None:
        """Pauses reading, so that the next deltas collect in the kernel's buffer."""
        connection = self._response.connection
        if connection is None or (transport := connection.transport) is None:
            return
        transport.pause_reading()
        try:
            await asyncio.sleep(self.gather_seconds)
        finally:
            if not transport.is_closing():
                transport.resume_reading()

    async def drain(self) -> None:
        """Reads the end of the body if that comes at once, so that the connection can be used again."""
        if not self._response.content.is_eof():
            with contextlib.suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    await self._response.content.readany()
