"""The edge's own errors, and the one table of how each error is reported to a client."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trunkline_runtime.errors import ContextOverflow, InvalidRequest, Overloaded, TrunklineError, Unavailable

RETRY_SECONDS = 2


class UnknownModel(InvalidRequest):
    pass


class NotFound(InvalidRequest):
    pass


class PreviousResponseNotFound(InvalidRequest):
    pass


class TooLarge(InvalidRequest):
    pass


class TooManyFields(InvalidRequest):
    pass


class UnsupportedEncoding(InvalidRequest):
    pass


class Unauthorized(TrunklineError):
    pass


class Forbidden(TrunklineError):
    pass


class BrokerUnavailable(Unavailable):
    """The toolbroker is down, so no other model would do better."""


class FruitlessTurn(TrunklineError):
    """The model produced no usable output, even after it was asked again."""


class BrokenTurn(TrunklineError):
    """The model wrote a call that cannot be delivered, after output that the client already has."""


@dataclass(frozen=True)
class Report:
    """How a client gets an error: as an HTTP response, or with `stream_code` once a stream has begun."""

    status: int
    code: str
    # Codex stops at `invalid_prompt`, compacts after `context_length_exceeded`, and retries the others.
    stream_code: str = "invalid_prompt"
    headers: Mapping[str, str] = field(default_factory=dict)
    # The sizes of a context overflow, where they are known.
    prompt_tokens: int | None = None
    context: int | None = None
    is_lower_bound: bool = False


class Relayed(TrunklineError):
    """An error that carries its own Report, such as an upstream's rate limit with its Retry-After."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


class NotServed(Relayed):
    """An upstream refuses the model or the login, which says nothing about the request."""


class KeyLimit(Relayed):
    """The caller's own key has reached a limit, which says nothing about the model."""


_RETRY = {"retry-after": str(RETRY_SECONDS)}
_UNAVAILABLE = Report(503, "service_unavailable", "server_error", _RETRY)  # Codex hides the text of a 500.
_REPORTS: Mapping[type, Report] = {
    InvalidRequest: Report(400, "invalid_request"),
    TooManyFields: Report(400, "invalid_request"),
    UnknownModel: Report(400, "model_not_found"),  # Codex would send the request six times for a 404.
    NotFound: Report(404, "not_found"),
    PreviousResponseNotFound: Report(400, "previous_response_not_found"),
    ContextOverflow: Report(400, "context_length_exceeded", "context_length_exceeded"),
    Unauthorized: Report(401, "invalid_api_key", headers={"www-authenticate": "Bearer"}),
    Forbidden: Report(403, "forbidden"),
    TooLarge: Report(413, "request_too_large"),
    UnsupportedEncoding: Report(415, "unsupported_content_encoding", headers={"accept-encoding": "zstd"}),
    Overloaded: Report(429, "rate_limit_exceeded", "rate_limit_exceeded", _RETRY),
    FruitlessTurn: Report(502, "fruitless_turn", headers={"x-should-retry": "false"}),
    # Codex's retry includes the finished items, so the model continues from there.
    BrokenTurn: Report(502, "broken_call", "server_error"),
}


def report_for(error: TrunklineError) -> Report:
    if isinstance(error, ContextOverflow):
        return replace(
            _REPORTS[ContextOverflow],
            prompt_tokens=error.prompt_tokens,
            context=error.context,
            is_lower_bound=error.is_lower_bound,
        )
    return error.report if isinstance(error, Relayed) else _REPORTS.get(type(error), _UNAVAILABLE)


def needs_an_event(error: TrunklineError) -> bool:
    """Whether the error must be sent as a Responses stream event for Codex to act on it.

    Codex compacts only after an event. It hides the text of an HTTP 429, and sleeps through any Retry-After.
    """
    report = report_for(error)
    is_lasting_limit = report.status == 429 and report.stream_code == "invalid_prompt"
    return is_lasting_limit or report.code == "context_length_exceeded"


def not_retryable(error: TrunklineError) -> Relayed:
    """Marks an error as not retryable. A server-side tool was called, and a retry would call it again."""
    report = report_for(error)
    is_overflow = isinstance(error, ContextOverflow)
    warning = "Server-side tools were called before this, so the request must not simply be sent again."
    # In a stream there is no status, and a client goes by the code.
    invites_retry = report.status in (429, 503)
    return Relayed(
        f"{str(error).rstrip('.')}. {warning}",
        Report(
            400 if is_overflow else 424,
            "failed_after_tool_call" if invites_retry else report.code,
            report.stream_code if is_overflow else "invalid_prompt",
            {"x-should-retry": "false"},
            report.prompt_tokens,
            report.context,
            report.is_lower_bound,
        ),
    )


def quoted(text: str) -> str:
    """Escapes and shortens a client's text for use in an error message."""
    return repr(text if len(text) <= 100 else text[:100] + "...")
