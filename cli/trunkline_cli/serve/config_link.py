"""Carries the configuration from `serve` to a service, as JSON lines on a socket pair.

A service never reads the file, so one that starts later is not affected by an edit that has not been applied.
The first line is the configuration to start with. A reload has two phases, so that all services take it or
none does: each builds its next generation and answers, and then `serve` says whether to switch to it.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from trunkline_runtime.config import Config
from trunkline_runtime.config.mcp_servers import ImportedServerConfig
from trunkline_runtime.errors import StartupError, TrunklineError
from trunkline_runtime.reloading import Generations

_MAX_LINE_BYTES = 2**28

logger = logging.getLogger(__name__)


class _SentConfig(Config, frozen=True):
    mcp_servers: dict[str, ImportedServerConfig] = {}  # type: ignore[assignment]  # noqa: RUF012


def decode_config(line: bytes) -> Config:
    return msgspec.json.decode(line, type=_SentConfig)


@dataclass(frozen=True)
class _Peer:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def on(cls, end: socket.socket) -> "_Peer":
        return cls(*await asyncio.open_connection(sock=end, limit=_MAX_LINE_BYTES))

    def send(self, message: object) -> None:
        self.writer.write(msgspec.json.encode(message) + b"\n")

    async def ask(self, message: object) -> Any:
        """Returns the answer, or None if the other process is gone."""
        if not self.writer.is_closing():
            self.send(message)
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(await self.reader.readline())
        return None


class ConfigLink:
    """The supervisor's end, for one service through all its restarts."""

    def __init__(self, applied: Callable[[], Config]) -> None:
        self._applied = applied
        self.peer: _Peer | None = None

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[int]:
        """Yields the file descriptor for one process."""
        ours, theirs = socket.socketpair()
        with theirs:
            self.peer = peer = await _Peer.on(ours)
            try:
                peer.send(self._applied())
                yield theirs.fileno()
            finally:
                self.peer = None
                peer.writer.transport.abort()


async def reload_services(links: Mapping[str, ConfigLink], config: Config, apply: Callable[[], None]) -> None:
    """Has all services take the configuration, as `apply` is called, or none. Raises StartupError."""
    peers = {name: link.peer for name, link in links.items() if link.peer}
    asked = await asyncio.gather(*(peer.ask(config) for peer in peers.values()))
    answers = dict(zip(peers, asked, strict=True))
    errors = [answer for answer in asked if answer]
    errors += [
        f"The {name} is restarting. Try again."
        for name, link in links.items()
        if answers.get(name) is None or link.peer is not peers[name]
    ]
    if not errors:
        apply()
    await asyncio.gather(*(peer.ask(not errors) for name, peer in peers.items() if answers[name] == ""))
    if errors:
        raise StartupError("\n".join(errors))


class Supervisor:
    """The service's end."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        # A buffer could swallow the start of a reload.
        with self._socket.makefile("rb", buffering=0) as stream:
            self.config = decode_config(stream.readline())

    async def follow_reloads(self, generations: Generations[Any]) -> None:
        peer = await _Peer.on(self._socket)

        async def is_agreed() -> bool:
            return bool(await peer.ask(""))

        while line := await peer.reader.readline():
            try:
                await generations.reload(decode_config(line), is_agreed)
                peer.send("")
            except TrunklineError as error:
                peer.send(str(error))
            except Exception as error:
                logger.exception("The configuration cannot be applied.")
                peer.send(f"The server's log has the cause: {type(error).__name__}.")
