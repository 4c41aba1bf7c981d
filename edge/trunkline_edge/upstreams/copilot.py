"""Copilot's address and bearer token for a GitHub login, and the headers that it reads."""

import asyncio
import re
import time
import uuid
from collections.abc import Container
from dataclasses import dataclass, field
from math import inf

import msgspec

from trunkline_edge.upstreams.access import Authorization, checked_secret
from trunkline_edge.upstreams.failures import not_set_up
from trunkline_edge.upstreams.github import CLIENT_HEADERS, GITHUB_API_URL, GitHubAccount
from trunkline_edge.upstreams.transport import Transport
from trunkline_protos.conversation_pb2 import ROLE_SYSTEM, ROLE_USER, Conversation
from trunkline_runtime.config.upstreams import is_plain_url
from trunkline_runtime.errors import TrunklineError

COPILOT_URL = "https://api.githubcopilot.com"
# After a failure, GitHub is not asked again for this long.
EXCHANGE_PAUSE_SECONDS = 5
_REFRESH_AHEAD_SECONDS = 60
_ADDRESS_SECONDS = 3600
# There is no `Copilot-Integration-Id`, since the known values name other products.
_HEADERS = CLIENT_HEADERS | {"x-github-api-version": "2026-06-01"}
# GitHub exchanges only the tokens of GitHub Apps, and only of those that it has approved.
_APP_TOKEN_PREFIX = "ghu_"


class _Endpoints(msgspec.Struct):
    api: str = ""


class _User(msgspec.Struct):
    endpoints: _Endpoints | None = None


class _Grant(_User, kw_only=True):
    token: str
    expires_at: float | None = None
    refresh_in: float | None = None


@dataclass
class _Lease:
    """One GitHub token's latest grant. It uses wall-clock time, which advances while a laptop sleeps."""

    github_token: str = field(repr=False)
    authorization: Authorization | None = None
    error: TrunklineError | None = None
    renew_at: float = 0
    expires_at: float = 0


class CopilotAccess:
    """Authorizes with the GitHub token itself, or with the short-lived token that GitHub gives for it."""

    def __init__(self, transport: Transport, account: GitHubAccount) -> None:
        self._transport = transport
        self._account = account
        self._lease = _Lease("")
        self._lock = asyncio.Lock()

    async def authorize(self) -> Authorization:
        github_token = self._account.token()
        async with self._lock:
            if self._lease.github_token != github_token:
                self._lease = _Lease(github_token)
            lease = self._lease
            if time.time() >= lease.renew_at:
                try:
                    await self._renew(lease)
                except TrunklineError as error:
                    lease.error, lease.renew_at = error, time.time() + EXCHANGE_PAUSE_SECONDS
            if lease.error and (lease.authorization is None or time.time() >= lease.expires_at):
                raise lease.error.with_traceback(None)
            assert lease.authorization
            return lease.authorization

    def revoke(self, authorization: Authorization) -> bool:
        if self._lease.authorization is authorization:
            self._lease = _Lease(self._lease.github_token)
        return True

    async def _renew(self, lease: _Lease) -> None:
        answer = await self._grant(lease.github_token)
        self._transport.hide(checked_secret(answer.token, "Copilot's token"))
        now = time.time()
        headers = {**_HEADERS, "authorization": f"Bearer {answer.token}"}
        lease.authorization, lease.error = Authorization(self._base_url(answer), headers), None
        lease.expires_at = answer.expires_at or now + (answer.refresh_in or 0)
        # `refresh_in` comes first, as it does not depend on our clock being right.
        life = lease.expires_at - now if answer.refresh_in is None else answer.refresh_in
        lease.renew_at = now + max(life - _REFRESH_AHEAD_SECONDS, life / 2)

    async def _grant(self, github_token: str) -> _Grant:
        ask = self._account.ask
        is_of_an_app = github_token.startswith(_APP_TOKEN_PREFIX)
        if is_of_an_app and (exchanged := await ask("copilot_internal/v2/token", _Grant, github_token)):
            return exchanged
        # Each plan has an address of its own.
        has_address = self._transport.config.base_url
        user = None if has_address else await ask("copilot_internal/user", _User, github_token)
        endpoints = user.endpoints if user else None
        return _Grant(endpoints, token=github_token, expires_at=inf, refresh_in=_ADDRESS_SECONDS)

    def _base_url(self, answer: _Grant) -> str:
        if configured := self._transport.config.base_url:
            return configured
        if not (url := (answer.endpoints or _Endpoints()).api):
            # Another GitHub's token must not go to github.com's Copilot.
            if self._account.api_url != GITHUB_API_URL:
                raise not_set_up("GitHub named no address for Copilot. Set `base_url`.")
            return COPILOT_URL
        is_downgrade = self._account.api_url.startswith("https:") and not url.startswith("https:")
        if is_downgrade or not is_plain_url(url):
            raise not_set_up("GitHub named an address for Copilot that is not safe to use. Set `base_url`.")
        return url


def listed_name(name: str, listed: Container[str]) -> str:
    """Anthropic's clients ask for claude-sonnet-4-5-20250514, which Copilot lists as claude-sonnet-4.5."""
    if name in listed or not name.startswith("claude-"):
        return name
    respelled = re.sub(r"(?<=-\d)-(?=\d\b)", ".", re.sub(r"-\d{8}$", "", name))
    return respelled if respelled in listed else name


def turn_headers(conversation: Conversation, has_images: bool) -> dict[str, str]:
    """Returns Copilot's per-request headers. `x-initiator` says whether a user or an agent sent it."""
    return {
        "x-initiator": "user" if _is_started_by_a_person(conversation) else "agent",
        "x-request-id": str(uuid.uuid4()),
        "openai-intent": "conversation-panel",
        **({"copilot-vision-request": "true"} if has_images else {}),
    }


def _is_started_by_a_person(conversation: Conversation) -> bool:
    if conversation.hints.is_automatic:
        return False
    for item in reversed(conversation.items):
        if not item.HasField("message"):
            return False
        if item.message.role != ROLE_SYSTEM:
            return item.message.role == ROLE_USER
    # The conversation has only system messages.
    return True
