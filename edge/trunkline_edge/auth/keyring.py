"""Authenticates callers by the owner's key or a named key. On loopback with no keys, anyone may call."""

import asyncio
import contextlib
import ipaddress
import logging
import os
from collections.abc import AsyncIterator, Iterable

from trunkline_edge.auth.caller import REVOKED, Caller
from trunkline_edge.core.errors import Unauthorized
from trunkline_runtime.config import Config
from trunkline_runtime.credentials import API_KEY
from trunkline_runtime.errors import StartupError, Unavailable
from trunkline_runtime.key_file import Grant, Key, KeyFile, key_hash
from trunkline_runtime.tasks import in_background

# How soon a revoked key's running requests end. Each new request reads the file itself.
POLL_SECONDS = 0.25
# The one tenant of an edge that needs no key.
_ANYONE = ""
_UNREADABLE = "The server cannot read its API keys. Its log has the cause."

logger = logging.getLogger(__name__)


class Keyring:
    """The edge's valid API keys. Once keys are required, they stay so even if the key file is deleted."""

    def __init__(self, config: Config, address: str) -> None:
        """`address` is the IP address that the edge listens on."""
        self._state_dir = config.state_path
        self._file = KeyFile(self._state_dir)
        self._aliases: dict[str, str] = {}
        self.follow_aliases(config)
        self._content: bytes | None = None
        self._problem: str | None = None
        self._named: dict[str, Caller] = {}
        self._owner = Caller(_ANYONE, Grant(), self._aliases)
        if os.environ.get(API_KEY.variable) or not ipaddress.ip_address(address).is_loopback:
            self._demand_keys(self._own_key())
        self.refresh()

    @property
    def needs_key(self) -> bool:
        return self._owner.tenant != _ANYONE

    def follow_aliases(self, config: Config) -> None:
        """Changes the mapping in place, since every caller holds it."""
        self._aliases.clear()
        self._aliases.update(
            {alias: name for name, model in config.models.items() for alias in model.aliases}
        )

    def named(self) -> list[Caller]:
        return list(self._named.values())

    def identify(self, secrets: Iterable[bytes]) -> Caller:
        """Returns the caller for the first valid secret. Hashes are compared, so timing leaks no key."""
        self.refresh()
        if not self.needs_key:
            return self._owner
        tenants = [key_hash(secret) for secret in secrets if secret]
        for tenant in tenants:
            if tenant == self._owner.tenant or tenant in self._named:
                return self.caller(tenant)
        if tenants and self._problem:
            raise Unavailable(_UNREADABLE)
        raise Unauthorized(
            f"The API key is missing or wrong. Send the server's {API_KEY.variable}, or a key from "
            "`trunkline keys add`, as a Bearer token or in `x-api-key`."
        )

    def caller(self, tenant: str) -> Caller:
        """Looks up an authenticated caller again, since its key may be revoked while its body arrives."""
        self.refresh()
        if tenant == self._owner.tenant:
            return self._owner
        if self._problem:
            raise Unavailable(_UNREADABLE)
        if tenant not in self._named:
            raise Unauthorized(REVOKED)
        return self._named[tenant]

    def refresh(self) -> None:
        """Reloads the key file if it has changed, and revokes the callers whose keys are gone."""
        try:
            content = self._file.content()
            if content == self._content and not self._problem:
                return
            self._follow({key.sha256: key for key in self._file.keys_in(content)})
            self._content, self._problem = content, None
        except StartupError as error:
            if self._problem != str(error):
                logger.error("%s Meanwhile no key from `trunkline keys` starts a request.", error)
            self._problem = str(error)
        if not self.needs_key:
            self._close_loopback()

    def _follow(self, keys: dict[str, Key]) -> None:
        for tenant in self._named.keys() - keys.keys():
            self._named.pop(tenant).revoke()
        for tenant, key in keys.items():
            caller = self._named.setdefault(tenant, Caller(tenant, key.grant, self._aliases, key.name))
            caller.grant = key.grant

    def _close_loopback(self) -> None:
        try:
            self._demand_keys(self._own_key())
        except StartupError as error:
            logger.error("%s", error)
            self._demand_keys(os.urandom(32).hex())

    def _own_key(self) -> str:
        if key := os.environ.get(API_KEY.variable, "").strip():
            logger.info("Clients need a key. The owner's is in %s.", API_KEY.variable)
            return key
        key = API_KEY.ensure(self._state_dir)
        logger.info("Clients need a key. The owner's is kept in %s.", self._state_dir / API_KEY.filename)
        return key

    def _demand_keys(self, own_key: str) -> None:
        self._owner.revoke()
        self._owner = Caller(key_hash(os.fsencode(own_key)), Grant(), self._aliases)


@contextlib.asynccontextmanager
async def watched_keys(config: Config, address: str) -> AsyncIterator[Keyring]:
    async def watch() -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            keys.refresh()

    keys = Keyring(config, address)
    async with in_background(watch()):
        yield keys
