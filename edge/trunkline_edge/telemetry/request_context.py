"""The per-request context that logs, metrics and traces report. Only a capture holds any prompt."""

import time
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from trunkline_edge.core.events import Repaired
from trunkline_edge.core.thread_offload import HEAVY_BYTES, off_loop_if
from trunkline_edge.telemetry.cache_misses import CacheMiss
from trunkline_edge.telemetry.captures import CapturedRequest, Captures
from trunkline_edge.telemetry.credentials import without_credentials
from trunkline_edge.telemetry.ledger import Key, Ledger
from trunkline_edge.telemetry.reasons import reason_of
from trunkline_protos.conversation_pb2 import Usage

MAX_NAMES = 32
MAX_NAME_LENGTH = 128
# These APIs' bodies are no request to a model.
_NEVER_CAPTURED = ("", "other", "count_tokens")


def shortened(name: str) -> str:
    """Makes a name that a client or a model chose fit to be kept and shown."""
    name = name[:MAX_NAME_LENGTH]
    return name if name.isprintable() else ascii(name)[1:-1][:MAX_NAME_LENGTH]


@dataclass(slots=True, eq=False)
class TurnRecord:
    """One row of the monitor. Its tokens are those of all the turn's generations."""

    number: int = 0
    id: str = ""
    api: str = ""
    # The API key's name. Empty if the request had no valid key.
    key: str = ""
    model: str = ""
    left_out: list[str] = field(default_factory=list)
    # Seconds since the epoch.
    started: float = field(default_factory=time.time)
    worker: str | None = None
    upstream: str = ""
    # The route that chose the model, if the request named one.
    route: str = ""
    # "running", "cancelled", "failed", or an Ending's value.
    outcome: str = "running"
    # A failure's HTTP status, its code, and as much of its message as cannot quote the prompt.
    status: int | None = None
    error: str | None = None
    reason: str = ""
    # What went wrong without ending the turn.
    warnings: list[str] = field(default_factory=list)
    seconds: float | None = None
    first_token_seconds: float | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    is_estimate: bool = False
    cost: float | None = None
    # The output after each generation's first token, and the time that it took. They give the speed.
    decoded_tokens: int = 0
    decode_seconds: float = 0
    calls: int = 0
    repairs: list[Repaired] = field(default_factory=list)
    # How many repairs and retries there were of each kind.
    repair_counts: dict[str, int] = field(default_factory=dict)
    retry_counts: dict[str, int] = field(default_factory=dict)
    cache_break: str = ""
    cache_miss: CacheMiss | None = None

    @property
    def is_troubled(self) -> bool:
        return bool(self.error or self.warnings or self.cache_miss)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings and len(self.warnings) < MAX_NAMES:
            self.warnings.append(warning)

    def fail(self, status: int, code: str, reason: str) -> None:
        self.outcome, self.status, self.error, self.reason = "failed", status, code, reason


class Records(Protocol):
    """What the code that serves a request needs of the edge's monitor."""

    ledger: Ledger
    captures: Captures

    def count_generation(self, key: Key, record: TurnRecord, usage: Usage, is_estimate: bool) -> None: ...


@dataclass(slots=True)
class RequestContext:
    id: str = ""
    api: str = ""
    # The method and the path, for a request that no API's label describes.
    path: str = ""
    monitor: Records | None = None
    key: Key | None = None
    captured: CapturedRequest | None = None
    # The name that the client gave.
    asked_model: str = ""
    # The name from the configuration, a worker or an upstream's list. Empty until the request is routed.
    model: str = ""
    # The route that the request named, if any, and the error code of each model that it moved on from.
    route: str = ""
    fallbacks: dict[str, str] = field(default_factory=dict)
    # The route can still move on to a model that does not rest, so a failing one is hardly waited for.
    has_fallback: bool = False
    # The name of the model that answers. Empty while a route may still move on.
    answered_by: str = ""
    turn: TurnRecord | None = None
    # The error that the client was given, and the HTTP status that goes with it.
    error: str = ""
    error_status: int = 0
    reason: str = ""
    # The upstream and the reason, for each try that failed.
    upstream_failures: list[tuple[str, str]] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        # A turn that is still running when its request ends was abandoned by the client.
        if self.turn and self.turn.outcome in ("cancelled", "running"):
            return "cancelled"
        if self.error:
            return "refused" if self.error_status < 500 else "failed"
        return self.turn.outcome if self.turn else "complete"

    @property
    def error_code(self) -> str:
        """The error's code, or "" if the client had already left."""
        return "" if self.outcome == "cancelled" else self.error


CURRENT_CONTEXT: ContextVar[RequestContext | None] = ContextVar("request context", default=None)


def current_context() -> RequestContext:
    """Returns the current request's context, or a throwaway one outside a request."""
    return CURRENT_CONTEXT.get() or RequestContext()


def note_repairs(kinds: Iterable[str]) -> None:
    for kind in kinds:
        if turn := current_context().turn:
            turn.repair_counts[kind] = turn.repair_counts.get(kind, 0) + 1


def note_retry(kind: str) -> None:
    if turn := current_context().turn:
        turn.retry_counts[kind] = turn.retry_counts.get(kind, 0) + 1


def note_warning(warning: str) -> None:
    if turn := current_context().turn:
        turn.warn(warning)


def note_error(status: int, code: str, message: str) -> None:
    context = current_context()
    context.error_status, context.error = status, code
    context.reason = reason_of(code, message, has_turn=context.turn is not None)
    if context.captured and context.error_code:
        context.captured.error = context.captured.fitted(message.encode(errors="replace"))


async def note_body(body: bytes) -> None:
    """Keeps a request's body, if its key has a capture on."""
    context = current_context()
    if context.monitor and context.key and context.api not in _NEVER_CAPTURED and not context.captured:
        context.captured = context.monitor.captures.take(context.key.tenant, context.id, context.api)
    if captured := context.captured:
        body = await off_loop_if(len(body) > HEAVY_BYTES, without_credentials, body)
        captured.bodies.append(captured.fitted(body))
