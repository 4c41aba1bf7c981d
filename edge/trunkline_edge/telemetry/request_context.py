"""The per-request context that logs, metrics and traces report. It holds none of the client's text."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field

from trunkline_edge.core.events import Repaired


@dataclass(slots=True)
class TurnRecord:
    number: int
    model: str
    left_out: list[str]
    # Seconds since the epoch.
    started: float
    worker: str | None = None
    # The route that chose the model, if the request named one.
    route: str = ""
    # "running", "cancelled", "failed", or an Ending's value.
    outcome: str = "running"
    # A code, because a message may quote the request.
    error: str | None = None
    seconds: float | None = None
    first_token_seconds: float | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    calls: int = 0
    repairs: list[Repaired] = field(default_factory=list)
    # How many repairs and retries there were of each kind.
    repair_counts: dict[str, int] = field(default_factory=dict)
    retry_counts: dict[str, int] = field(default_factory=dict)
    cache_break: str = ""


@dataclass(slots=True)
class RequestContext:
    # The name from the configuration, a worker or an upstream's list. Empty until the request is routed.
    model: str = ""
    # The route that the request named, if any, and the error code of each model that it moved on from.
    route: str = ""
    fallbacks: dict[str, str] = field(default_factory=dict)
    # The name of the model that answers. Empty while a route may still move on.
    answered_by: str = ""
    turn: TurnRecord | None = None
    # The error that the client was given, and the HTTP status that goes with it.
    error: str = ""
    error_status: int = 0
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


def note_error(status: int, code: str) -> None:
    context = current_context()
    context.error_status, context.error = status, code
