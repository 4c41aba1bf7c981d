"""`trunkline login copilot` and `trunkline quota`."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import msgspec

from trunkline_edge.upstreams.access import checked_secret
from trunkline_edge.upstreams.copilot import CopilotAccess
from trunkline_edge.upstreams.github import GITHUB_URL, GitHubAccount
from trunkline_edge.upstreams.listing import ModelList
from trunkline_edge.upstreams.transport import Transport, open_transport
from trunkline_runtime.config import Config, default_config_file
from trunkline_runtime.errors import StartupError, TrunklineError


class _Allowance(msgspec.Struct):
    unlimited: bool = False
    entitlement: float | None = None
    remaining: float | None = None
    percent_remaining: float | None = None
    overage_count: float | None = None


class _Plan(msgspec.Struct):
    copilot_plan: str | None = None
    quota_reset_date: str | None = None
    quota_snapshots: dict[str, _Allowance | None] | None = None


def login(config: Config, upstream_name: str | None, with_token: bool = False) -> None:
    """Stores a token from stdin, from the device flow of `client_id`, or else from the GitHub CLI."""
    name = _chosen(config, upstream_name)
    settings, token = config.upstreams[name], None
    if with_token:
        token = sys.stdin.readline().strip()
    elif not settings.client_id:
        token = _github_cli_token(urlsplit(settings.github_url or GITHUB_URL).netloc)
    if token == "":
        raise StartupError("The token is empty. `gh auth token` prints one after `gh auth login`.")
    asyncio.run(_login(config, name, token))


def _github_cli_token(host: str) -> str:
    command = ["gh", "auth", "token", "--hostname", host]
    # These would win over its own login, and mostly hold personal access tokens, which Copilot refuses.
    overrides = ("GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
    environment = {name: value for name, value in os.environ.items() if name not in overrides}
    try:
        return subprocess.check_output(command, env=environment, text=True).strip()
    except OSError as error:
        raise StartupError(
            f"The login takes the token of the GitHub CLI, `gh`, which cannot be run: {error.strerror}. "
            "Install it and run `gh auth login`, or pipe a token to `trunkline login copilot --with-token`."
        ) from error
    except subprocess.CalledProcessError as error:
        raise StartupError(
            f"The GitHub CLI is not signed in. Run `gh auth login --hostname {host}`."
        ) from error


def show_quota(config: Config, upstream_name: str | None) -> None:
    plan = asyncio.run(_plan(config, _chosen(config, upstream_name)))
    _say(f"Plan: {plan.copilot_plan or 'not told'}")
    for kind, allowance in (plan.quota_snapshots or {}).items():
        _say(f"{kind.replace('_', ' ').capitalize()}: {_left(allowance or _Allowance())}")
    if not plan.quota_snapshots:
        _say("GitHub tells no quota for this plan.")
    if plan.quota_reset_date:
        _say(f"Resets: {plan.quota_reset_date}")


def _chosen(config: Config, wanted: str | None) -> str:
    names = [name for name, upstream in config.upstreams.items() if upstream.kind == "copilot"]
    if not names:
        raise StartupError(f'No upstream has kind = "copilot". Add one to {default_config_file()}.')
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    raise StartupError(f"Name one of the upstreams of kind copilot: {', '.join(names)}.")


@contextlib.asynccontextmanager
async def _connected(config: Config, name: str) -> AsyncIterator[tuple[Transport, GitHubAccount]]:
    try:
        async with open_transport(name, config.upstreams[name]) as transport:
            yield transport, GitHubAccount(transport, config.state_path)
    except TrunklineError as error:
        raise StartupError(str(error)) from error


async def _login(config: Config, name: str, token: str | None) -> None:
    async with _connected(config, name) as (transport, account):
        token = token or await account.device_token(lambda page, code: _say(f"Open {page} and enter {code}"))
        # A token that Copilot refuses fails here, and does not replace one that works.
        on_trial = GitHubAccount(transport, config.state_path, checked_secret(token, "The token"))
        listed = ModelList(transport, CopilotAccess(transport, on_trial))
        await listed.fetch()
        if listed.error:
            raise StartupError(f"The token was not stored. {listed.error}")
        account.store(token)
        _say(f"Signed in. The token is in {account.token_path}.")
        _say(f"Models: {', '.join(model for model, facts in listed.models.items() if facts.is_usable)}")
        if account.token_from_environment():
            _say(f"While {transport.config.api_key_env} is set, its token is used instead.")


async def _plan(config: Config, name: str) -> _Plan:
    async with _connected(config, name) as (_, account):
        if (plan := await account.ask("copilot_internal/user", _Plan, account.token())) is None:
            raise StartupError("The account has no Copilot plan, or GitHub does not show it to this token.")
        return plan


def _left(allowance: _Allowance) -> str:
    if allowance.unlimited:
        return "unlimited"
    figures = []
    if allowance.remaining is not None and allowance.entitlement is not None:
        figures.append(f"{allowance.remaining:g} of {allowance.entitlement:g} left")
    if allowance.percent_remaining is not None:
        figures.append(f"{allowance.percent_remaining:.0f}%" + ("" if figures else " left"))
    if allowance.overage_count:
        figures.append(f"{allowance.overage_count:g} over")
    return ", ".join(figures) or "not told"


def _say(line: str) -> None:
    """Prints a line without control characters, since parts of it come from a server."""
    print("".join(filter(str.isprintable, line)), flush=True)
