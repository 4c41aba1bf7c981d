"""A gRPC channel to one service, which may start after the edge and may restart."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

import grpc

from trunkline_runtime import rpc
from trunkline_runtime.errors import TrunklineError

PROBE_INTERVAL_SECONDS = 0.1
# Longer than the longest pause between a channel's attempts.
RECONNECT_SECONDS = 3


class Link:
    def __init__(self, service: str, address: str, state_dir: Path) -> None:
        self.service = service
        self.address = address
        self.metadata = rpc.call_metadata(address, state_dir)
        self.channel = rpc.connect(address)
        # Why the service cannot be used, or None while it can.
        self.problem: str | None = f"The {service} has not answered yet."

    async def reconnect(self) -> None:
        """For a service that is known to listen. After a failed attempt, calls fail until the next one."""
        if self.channel.get_state() is not grpc.ChannelConnectivity.READY:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.channel.channel_ready(), RECONNECT_SECONDS)

    async def watch(self, probe: Callable[[], Awaitable[object]]) -> None:
        """Keeps `problem` current. Only a new connection is probed, so a busy service never looks down."""
        while True:
            try:
                await probe()
                self.problem = None
                await self.channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            except TrunklineError as error:
                self.problem = str(error)
                await asyncio.sleep(PROBE_INTERVAL_SECONDS)
