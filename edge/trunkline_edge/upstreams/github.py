"""The user's GitHub account: the stored token, the device flow, and calls to GitHub's API."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import msgspec

from trunkline_edge.upstreams.access import checked_secret, secret_in
from trunkline_edge.upstreams.failures import BrokenAnswer, UpstreamError, not_set_up
from trunkline_edge.upstreams.transport import USER_AGENT, Transport, joined_url
from trunkline_runtime.files import replace_privately

_T = TypeVar("_T")

GITHUB_URL = "https://github.com"
GITHUB_API_URL = "https://api.github.com"
CLIENT_HEADERS = {
    "editor-version": USER_AGENT,
    "editor-plugin-version": USER_AGENT,
    "x-github-api-version": "2025-04-01",
}
SLOW_DOWN_SECONDS = 5
_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"


class _DeviceAnswer(msgspec.Struct):
    """GitHub's answer to either step of the device flow (RFC 8628)."""

    device_code: str = ""
    user_code: str = ""
    verification_uri: str = ""
    expires_in: float = 900
    interval: float = 5
    access_token: str = ""
    error: str = ""
    error_description: str = ""


class GitHubAccount:
    """The GitHub login of one Copilot upstream. Its methods raise TrunklineError."""

    def __init__(self, transport: Transport, state_dir: Path, on_trial: str = "") -> None:
        """`on_trial` is a token to use in place of the account's, before it is stored."""
        self._on_trial = on_trial
        self.token_path = state_dir / "copilot" / f"{quote(transport.name, safe='')}.token"
        self._transport = transport
        self._config = transport.config
        self._how_to_sign_in = f"Run `trunkline login copilot {transport.name}`"

    @property
    def api_url(self) -> str:
        return self._config.github_api_url or GITHUB_API_URL

    def token_from_environment(self) -> str:
        return secret_in(self._config.api_key_env) if self._config.api_key_env else ""

    def token(self) -> str:
        """Returns the GitHub token. It is read each time, so that a new login takes effect at once."""
        if not (token := self._on_trial or self.token_from_environment() or self._stored_token()):
            variable = self._config.api_key_env or "the variable that its `api_key_env` names"
            raise not_set_up(
                f"The upstream `{self._transport.name}` is not signed in. "
                f"{self._how_to_sign_in}, or put the output of `gh auth token` in {variable}."
            )
        self._transport.hide(token)
        return token

    def _stored_token(self) -> str:
        try:
            return checked_secret(self.token_path.read_text(errors="replace").strip(), "The stored token")
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise not_set_up(f"The stored GitHub token cannot be read: {error.strerror}.") from error

    async def ask(self, path: str, shape: type[_T], token: str) -> _T | None:
        """Asks GitHub's API. Returns None if the path is closed to this token."""
        headers = {**CLIENT_HEADERS, "authorization": f"token {token}"}
        try:
            return await self._transport.look_up(joined_url(self.api_url, path), headers, shape)
        except (UpstreamError, BrokenAnswer) as failure:
            error = self._transport.explain(failure, f"For the upstream `{self._transport.name}`, GitHub")
            status = failure.status if isinstance(failure, UpstreamError) else None
            is_rate_limit = "rate limit" in str(error)
        if status == 401:
            raise not_set_up(f"{error} {self._how_to_sign_in}, or renew the token in its `api_key_env`.")
        if status in (403, 404) and not is_rate_limit:
            return None
        raise error

    async def device_token(self, show_code: Callable[[str, str], None]) -> str:
        """Runs the device flow for `client_id`. `show_code` gets the page to open and the code to type."""
        code = await self._device_step("login/device/code", scope="read:user")
        if not code.device_code:
            raise not_set_up(f"GitHub refused to start a login: {code.error_description or code.error!r}.")
        self._transport.hide(code.device_code)
        show_code(code.verification_uri, code.user_code)
        deadline, interval = time.monotonic() + code.expires_in, code.interval
        while time.monotonic() < deadline:
            await asyncio.sleep(interval)
            answer = await self._device_step(
                "login/oauth/access_token", device_code=code.device_code, grant_type=_DEVICE_GRANT
            )
            if answer.access_token:
                return answer.access_token
            if answer.error == "slow_down":
                interval += SLOW_DOWN_SECONDS
            elif answer.error == "expired_token":
                break
            elif answer.error not in ("", "authorization_pending"):
                raise not_set_up(f"GitHub refused the login: {answer.error_description or answer.error!r}.")
        raise not_set_up("The code expired before it was entered. Sign in again.")

    async def _device_step(self, path: str, **fields: str) -> _DeviceAnswer:
        url = joined_url(self._config.github_url or GITHUB_URL, path)
        body = {"client_id": self._config.client_id, **fields}
        try:
            return await self._transport.look_up(url, {}, _DeviceAnswer, body)
        except (UpstreamError, BrokenAnswer) as failure:
            # One poll that is lost must not cost the user the code.
            if "device_code" in fields and (isinstance(failure, BrokenAnswer) or failure.is_transient):
                return _DeviceAnswer()
            raise self._transport.explain(failure, "GitHub") from None

    def store(self, token: str) -> None:
        folder = self.token_path.parent
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            replace_privately(self.token_path, f"{token}\n".encode())
        except OSError as error:
            raise not_set_up(f"Cannot write {self.token_path}: {error.strerror}.") from error
