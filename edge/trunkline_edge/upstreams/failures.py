"""Parses and classifies an upstream's errors, and converts them to errors for the client."""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qs

import msgspec

from trunkline_edge.core.errors import RETRY_SECONDS, NotServed, Relayed, Report
from trunkline_runtime.errors import ContextOverflow, TrunklineError

# A client is not told to wait longer than this, since it would look like a hang.
MAX_CLIENT_WAIT_SECONDS = 60
_MAX_WAIT_SECONDS = 366 * 86_400
_MAX_MESSAGE_CHARACTERS = 1000
_NO_RETRY = {"x-should-retry": "false"}

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceeds the context window|input tokens exceed the configured limit"  # OpenAI
    r"|model_max_prompt_tokens_exceeded|prompt token count of \d+ exceeds"  # Copilot
    r"|exceed_context_size|exceeds the available context|context size has been exceeded"  # llama.cpp
    r"|is too large to process|larger than the max context size"  # and its embeddings
    r"|maximum context length|longer than the maximum model length|model's context length is only"  # vLLM
    r"|longer than the model's context length|model's maximum context limit"  # SGLang
    r"|(exceeds|longer than|greater than) the context length"  # Ollama, LM Studio
    r"|prompt (is )?too long|exceed context limit|prompt exceeds max length"  # Anthropic, Ollama, z.ai
    r"|maximum prompt length is|reduce the length of the messages"  # xAI, Groq
    r"|exceeded model token limit|context window exceeds limit|range of input length"  # Kimi, MiniMax, Qwen
    r"|exceeds the maximum allowed input length"  # OpenRouter
    r"|exceeds the maximum number of tokens allowed"  # Gemini
    r"|`inputs` tokens \+ `max_new_tokens` must be|input is too long",  # TGI, Bedrock
    re.IGNORECASE,
)
# The words before each number in the overflow errors of known upstreams, another Trunkline included.
_PROMPT_SIZE = re.compile(
    r"(?:prompt has(?: at least)?|token count of|resulted in|you requested|request (?:has|contains)"
    r"|too long:|requested:|(?:request|input|token count|length) \()\s?(\d{1,12})\b"
)
_CONTEXT_SIZE = re.compile(
    r"(?:context holds|limit of|context length is(?: only)?|model length of|tokens >"
    r"|prompt length is|token limit:|(?:context size|context length|allowed) \()\s?(\d{1,12})\b"
)
_QUOTA = re.compile(r"quota_exceeded|insufficient_quota|overage_limit_reached|billing_not_configured")
_SPENT_CREDIT = re.compile(
    r"credit balance is too low|reached your specified .{0,20}usage limits"
)  # Anthropic
_NO_SUCH_MODEL = re.compile(
    r"model_not_(found|supported)|model_decommissioned|not available for integrator"  # OpenAI, Groq, Copilot
    r"|model not exist|is not a valid model id|invalid model name",  # DeepSeek, OpenRouter, LiteLLM
    re.IGNORECASE,
)
_RATE_LIMIT = re.compile(r"rate_limit|tokens per minute")
_BAD_REQUEST = re.compile(r"invalid|unsupported|content_filter|content_policy|not_found|bad_?request", re.I)
_WAIT_IN_WORDS = re.compile(r"try again in (\d+(?:\.\d+)?) ?(ms|s)", re.IGNORECASE)
_ADVICE = {
    401: "Check its key or login.",
    403: "Check its key or login.",
    404: "Check its `base_url`, its `kind` and the model's name.",
    466: "It does not accept this client. Its `headers` setting changes what is sent.",
}


class BrokenAnswer(Exception):
    """The answer is missing, incomplete or unreadable. The message continues "The upstream NAME ..."."""


class Stalled(BrokenAnswer):
    """The upstream sent nothing within the time limit."""


class Unreachable(BrokenAnswer):
    """The upstream has not begun to answer, so a retry is safe."""


@dataclass(eq=False)
class UpstreamError(Exception):
    """An error that the upstream reported. One inside a stream gets the HTTP status that fits it."""

    status: int
    # Its code, type and parameter: upstreams do not agree on which of them holds what.
    labels: str
    message: str
    wait_seconds: float | None = None
    # What is known of its cause and cure, beyond its own words.
    advice: str = ""
    # The upstream's list says that the account may not use the model.
    is_switched_off: bool = False

    def find_cause(self, causes: Iterable[tuple[str, str]]) -> None:
        words = f"{self.status} {self.labels} {self.message[:_MAX_MESSAGE_CHARACTERS]}"
        found = (cause for pattern, cause in causes if re.search(pattern, words, re.IGNORECASE | re.DOTALL))
        self.advice = self.advice or next(found, "")

    def says(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.search(f"{self.labels} {self.message}"))

    @property
    def is_overflow(self) -> bool:
        return not self.is_rate_limit and (self.status == 413 or self.says(_OVERFLOW))

    @property
    def is_rate_limit(self) -> bool:
        """Groq answers 413 to a request that alone is beyond its tokens a minute."""
        return self.status == 429 or (self.status == 413 and self.says(_RATE_LIMIT))

    @property
    def is_spent(self) -> bool:
        return self.status == 402 or bool(_QUOTA.search(self.labels)) or self.says(_SPENT_CREDIT)

    @property
    def lacks_endpoint(self) -> bool:
        return self.status in (404, 405, 410, 501)

    @property
    def is_not_served(self) -> bool:
        """Whether the upstream would refuse any request for this model."""
        is_elsewhere = 300 <= self.status < 400 or self.lacks_endpoint
        return is_elsewhere or self.status == 466 or self.is_switched_off or self.says(_NO_SUCH_MODEL)

    @property
    def is_lasting_limit(self) -> bool:
        """Whether a quota or a rate limit will last too long for the client to wait."""
        is_long = (self.wait_seconds or 0) > MAX_CLIENT_WAIT_SECONDS
        never_fits = self.status == 413 and self.is_rate_limit
        return self.is_spent or never_fits or (is_long and self._has_transient_status)

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed shortly."""
        return self._has_transient_status and not self.is_overflow and not self.is_lasting_limit

    @property
    def _has_transient_status(self) -> bool:
        return self.status in (408, 409, 429, 499) or (self.status >= 500 and self.status != 501)


def error_from_response(status: int, headers: Mapping[str, str], body: bytes) -> UpstreamError:
    if 300 <= status < 400:
        return UpstreamError(status, "", "Redirects are not followed. Configure the final address.")
    try:
        error = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        error = body.decode(errors="replace")
    refusal = error_from_json(error, status)
    if (wait_seconds := _wait_seconds(headers.get("retry-after", ""))) is not None:
        refusal.wait_seconds = wait_seconds
    elif status == 402 and (snapshot := headers.get("x-quota-snapshot-premium_interactions")):  # Copilot
        refusal.message += "".join(
            f" The quota resets on {day}." for day in parse_qs(snapshot).get("rst", ())
        )
    return refusal


def error_from_json(error: Any, status: int | None = None) -> UpstreamError:
    """Parses an error object, bare or in a wrapper."""
    if isinstance(error, list) and error:  # Gemini
        error = error[0]
    if isinstance(error, dict) and isinstance(error.get("error"), dict):
        error = error["error"]
    fields = error if isinstance(error, dict) else {}
    labels = " ".join(value for key in ("code", "type", "param") if isinstance(value := fields.get(key), str))
    message = str(fields.get("message") or fields.get("error") or fields.get("detail") or error or "")
    if isinstance(metadata := fields.get("metadata"), dict) and "raw" in metadata:  # OpenRouter
        message += f": {metadata['raw']}"
    wait = _WAIT_IN_WORDS.search(message)
    seconds = min(float(wait[1]) / (1000 if wait[2] == "ms" else 1), _MAX_WAIT_SECONDS) if wait else None
    return UpstreamError(status or _implied_status(fields.get("code"), labels), labels, message, seconds)


def _implied_status(code: Any, labels: str) -> int:
    if isinstance(code, int) and 400 <= code < 600:
        return code
    return 429 if _RATE_LIMIT.search(labels) else 400 if _BAD_REQUEST.search(labels) else 500


def _wait_seconds(header: str) -> float | None:
    seconds = None
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        seconds = float(header)
    else:
        with contextlib.suppress(ValueError, OverflowError):
            seconds = email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return None if seconds is None else min(max(seconds, 0), _MAX_WAIT_SECONDS)


def not_set_up(message: str) -> Relayed:
    """Builds an error that only the user can fix. It is a 400, since Codex retries other statuses."""
    return NotServed(message, Report(400, "upstream_not_authorized"))


def client_error(failure: UpstreamError | BrokenAnswer, who: str, secrets: re.Pattern[str]) -> TrunklineError:
    """Converts a failure for the client. `who` starts the message, and `secrets` matches what to hide."""
    if isinstance(failure, BrokenAnswer):
        status, code = (504, "upstream_stalled") if isinstance(failure, Stalled) else (502, "upstream_failed")
        return Relayed(f"{who} {_shown(str(failure), secrets)}.", Report(status, code, "server_error"))
    labels = f" ({failure.labels})" if failure.labels else ""
    words = _shown(f"{failure.status}{labels}: {failure.message or 'no reason given'}", secrets)
    message = f"{who} answered {words.removesuffix('.')}."
    if failure.is_overflow:
        size, limit = _PROMPT_SIZE.search(words), _CONTEXT_SIZE.search(words)
        return ContextOverflow(
            message, prompt_tokens=int(size[1]) if size else None, context=int(limit[1]) if limit else None
        )
    if failure.is_lasting_limit:
        return _lasting_limit(failure, message)
    if failure.is_transient:
        wait = {"retry-after": str(math.ceil(failure.wait_seconds or RETRY_SECONDS))}
        if failure.status == 429:
            return Relayed(message, Report(429, "rate_limit_exceeded", "rate_limit_exceeded", wait))
        return Relayed(message, Report(502, "upstream_failed", "server_error", wait))
    message = f"{message} {failure.advice or _ADVICE.get(failure.status, '')}".rstrip()
    if failure.status in (401, 403):
        return not_set_up(message)
    return (NotServed if failure.is_not_served else Relayed)(message, Report(400, "upstream_refused"))


def _lasting_limit(refusal: UpstreamError, message: str) -> Relayed:
    headers = dict(_NO_RETRY)
    if refusal.wait_seconds and refusal.status != 413:
        reset = datetime.fromtimestamp(time.time() + refusal.wait_seconds, UTC)
        hours, minutes = divmod(math.ceil(refusal.wait_seconds / 60), 60)
        message += f" The limit resets at {reset:%Y-%m-%d %H:%M} UTC, in {hours} h {minutes} min."
        headers["retry-after"] = str(math.ceil(refusal.wait_seconds))
    code = "insufficient_quota" if refusal.is_spent else "rate_limit_exceeded"
    # Under either of those codes on a stream, Codex would hide the message or wait.
    return Relayed(message, Report(429, code, "invalid_prompt", headers))


def _shown(text: str, secrets: re.Pattern[str]) -> str:
    text = secrets.sub("[hidden]", text)
    line = "".join(char if char.isprintable() else " " for char in text[:_MAX_MESSAGE_CHARACTERS])
    return " ".join(line.split()) + ("..." if len(text) > _MAX_MESSAGE_CHARACTERS else "")
