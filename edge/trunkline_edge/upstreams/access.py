"""Where an upstream's requests go, and what authorizes them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from trunkline_edge.upstreams.failures import not_set_up
from trunkline_edge.upstreams.transport import Transport

ANTHROPIC_VERSION = {"anthropic-version": "2023-06-01"}


@dataclass(frozen=True)
class Authorization:
    """The base URL and the headers for a request to an upstream."""

    base_url: str
    headers: Mapping[str, str] = field(repr=False)


class Access(Protocol):
    """A source of credentials for one upstream."""

    async def authorize(self) -> Authorization:
        """Returns the URL and headers to use. Raises a TrunklineError that says how to fix the set-up."""

    def revoke(self, authorization: Authorization) -> bool:
        """Drops an authorization that the upstream refused. Returns whether the next one may differ."""


def checked_secret(secret: str, source: str) -> str:
    if not (secret.isascii() and secret.isprintable()):
        raise not_set_up(f"{source} must be printable ASCII on one line, since it is sent in a header.")
    return secret


def secret_in(variable: str) -> str:
    return checked_secret(os.environ.get(variable, "").strip(), variable)


class KeyAccess:
    """Authorizes with an API key from the environment, or with nothing."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def authorize(self) -> Authorization:
        config, headers = self._transport.config, {}
        if config.api_key_env:
            if not (key := secret_in(config.api_key_env)):
                raise not_set_up(
                    f"The upstream `{self._transport.name}` takes its key from {config.api_key_env}, "
                    "which is not set. Set it, and start Trunkline again."
                )
            self._transport.hide(key)
            headers["authorization"] = f"Bearer {key}"
            if config.kind == "messages":  # Anthropic reads this header, and some other servers the first.
                headers |= {"x-api-key": key, **ANTHROPIC_VERSION}
        return Authorization(config.base_url or "", headers)

    def revoke(self, authorization: Authorization) -> bool:
        return False
