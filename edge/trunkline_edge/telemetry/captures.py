"""Captures: a key's next requests with their text, kept in memory because the key's holder asked for it."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

MAX_CAPTURE_BYTES = 32 * 1024 * 1024
# A capture is erased this long after its time is up.
READING_SECONDS = 30 * 60
# Each piece takes this much of the room besides, so that empty ones are bounded too.
_PIECE_BYTES = 16


class CaptureLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A capture ends at whichever limit it reaches first."""

    requests: Annotated[int, msgspec.Meta(ge=1, le=200)] = 20
    minutes: Annotated[float, msgspec.Meta(gt=0, le=120)] = 15


@dataclass
class CapturedGeneration:
    """One call of a model. An upstream's prompt is the body that it got, and its reply is its stream."""

    model: str
    upstream: str
    prompt: bytes = b""
    reply: bytearray = field(default_factory=bytearray)


@dataclass
class CapturedRequest:
    capture: "Capture"
    number: int
    id: str
    api: str
    started: float = field(default_factory=time.time)
    # What the client sent. If it refers to stored items, a second body has those in their place.
    bodies: list[bytes] = field(default_factory=list)
    generations: list[CapturedGeneration] = field(default_factory=list)
    # The name and the arguments of each call, as the client or the MCP server got them.
    calls: list[tuple[bytes, bytes]] = field(default_factory=list)
    outcome: str = "running"
    error: bytes = b""
    is_cut: bool = False

    def fitted(self, text: bytes) -> bytes:
        """Takes room in the capture for the text, and returns as much of it as fits."""
        kept = text[: self.capture.room]
        self.capture.room = max(self.capture.room - len(text) - _PIECE_BYTES, 0)
        self.is_cut |= len(kept) < len(text)
        return kept

    def add_call(self, name: str, arguments: str) -> None:
        if fitted_name := self.fitted(name.encode()):
            self.calls.append((fitted_name, self.fitted(arguments.encode())))


class Capture:
    def __init__(self, limits: CaptureLimits) -> None:
        self.max_requests = limits.requests
        self.started = time.time()
        self.ends = self.started + 60 * limits.minutes
        self.room = MAX_CAPTURE_BYTES
        self.requests: list[CapturedRequest] = []

    @property
    def is_on(self) -> bool:
        return self.room > 0 and len(self.requests) < self.max_requests and time.time() < self.ends


class Captures:
    """Each tenant's capture. No other key can start or read it, not even the owner's."""

    def __init__(self) -> None:
        self._captures: dict[str, tuple[Capture, asyncio.TimerHandle]] = {}

    def of(self, tenant: str) -> Capture | None:
        return self._captures[tenant][0] if tenant in self._captures else None

    def start(self, tenant: str, limits: CaptureLimits) -> None:
        """Starts a capture in place of the tenant's last one."""
        self.erase(tenant)
        seconds = 60 * limits.minutes + READING_SECONDS
        erasure = asyncio.get_running_loop().call_later(seconds, self.erase, tenant)
        self._captures[tenant] = Capture(limits), erasure

    def erase(self, tenant: str) -> None:
        if tenant in self._captures:
            capture, erasure = self._captures.pop(tenant)
            erasure.cancel()
            # A request that still runs refers to the capture.
            capture.room = 0
            capture.requests.clear()

    def take(self, tenant: str, request_id: str, api: str) -> CapturedRequest | None:
        """Adds a request to the tenant's capture, if one is on."""
        if (capture := self.of(tenant)) is None or not capture.is_on:
            return None
        capture.requests.append(
            request := CapturedRequest(capture, len(capture.requests) + 1, request_id, api)
        )
        return request
