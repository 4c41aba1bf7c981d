"""Signing in to a server that uses OAuth."""

from pathlib import Path

import msgspec
from mcp.client.oauth import OAuthError, UserAuth

from trunkline_runtime.config import McpServerConfig
from trunkline_runtime.errors import StartupError
from trunkline_toolbroker.servers.endpoint import Endpoint, Login, ServerError, token_folder
from trunkline_toolbroker.servers.oauth import explain_oauth, oauth_for
from trunkline_toolbroker.servers.server import Server

# The SDK gives a person 300 s.
_LOGIN_SECONDS = 330


async def sign_in(label: str, config: McpServerConfig, state_dir: Path, login: Login) -> bool:
    """Stores new tokens, even if the old ones work. False if the server has no login. Raises StartupError."""
    patient = msgspec.structs.replace(config, startup_timeout_sec=config.startup_seconds + _LOGIN_SECONDS)
    endpoint = Endpoint(label, patient, token_folder(state_dir), login=login)
    try:
        if obstacle := config.obstacle:
            raise ServerError(obstacle)
        if not (auth := await oauth_for(endpoint)):
            raise ServerError("It has a command or credentials of its own, so it has no use for a login.")
        before = await auth.get_tokens()
        # The server's refusal says where to sign in, and for which scopes.
        await _connect(endpoint)
        if (await auth.get_settings()).grant or await auth.get_tokens() != before:
            return True
        # The old tokens work, or the server asks for none until a tool is called.
        if before or await _offers_oauth(auth):
            await auth.authorize()
            return True
        return False
    except (ServerError, OAuthError, ValueError) as error:
        failure = explain_oauth(error, label) if isinstance(error, OAuthError) else error
        raise StartupError(f"Cannot sign in to {label}. {endpoint.without_secrets(str(failure))}") from error


async def _connect(endpoint: Endpoint) -> None:
    server = Server(endpoint, retries=False)
    try:
        if reason := (await server.settled()).reason:
            raise ServerError(reason)
    finally:
        await server.stop()


async def _offers_oauth(auth: UserAuth) -> bool:
    try:
        await auth.discover()
    except OAuthError:
        return False
    return True
