"""Kills, freezes and stops the soak's processes. Workers, the toolbroker and MCP servers suffer at once."""

import asyncio
import contextlib
import itertools
import random
import signal
import time
from dataclasses import dataclass

import psutil

from tests.soak.stack import WORKERS

# It is only ever frozen, so that it can be measured over the whole run. So is the toolbroker, from halfway.
SURVIVOR = WORKERS[0]
KINDS = {
    "worker": ("freeze", "kill", "drain"),
    "toolbroker": ("kill", "drain", "freeze"),
    "MCP server": ("kill", "freeze"),
}


@dataclass(frozen=True)
class Fault:
    target: str
    kind: str
    started_at: float
    ended_at: float
    exit_status: int | None = None


class Faults:
    def __init__(self, stack, agents, seconds, seed):
        self.done = []
        self._stack = stack
        self._agents = agents
        self._seconds = seconds
        self._start = time.monotonic()
        self._chance = random.Random(seed)

    async def run(self):
        """Until the time is up and each fault has happened."""
        async with asyncio.TaskGroup() as targets:
            for target in KINDS:
                targets.create_task(self._torment(target))

    @property
    def _progress(self):
        return (time.monotonic() - self._start) / self._seconds

    async def _torment(self, target):
        # The toolbroker's faults stall most agents, so they are the rarest.
        longest_pause = min(self._seconds / 20, 8) * (3 if target == "toolbroker" else 1)
        for count, kind in enumerate(itertools.cycle(KINDS[target])):
            await asyncio.sleep(self._chance.uniform(0.3, 1) * longest_pause)
            is_repeat = count >= len(KINDS[target])
            if is_repeat and self._progress >= 1:
                return
            if is_repeat and target == "toolbroker" and self._progress > 0.4:
                kind = "freeze"
            if target == "MCP server":
                await self._hit_server(kind)
            else:
                await self._hit_service(target, kind)

    async def _hit_service(self, target, kind):
        stack, started, status = self._stack, time.monotonic(), None
        name = target if target == "toolbroker" else self._chance.choice(WORKERS[kind != "freeze" :])
        if kind == "freeze":
            await self._freeze(psutil.Process(stack.processes[name].pid))
        else:
            status = await stack.stop(name, signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            stack.start(name)
        if kind == "kill" and target == "worker":
            await self._until_running_requests_end()
        self.done.append(Fault(target, kind, started, time.monotonic(), status))
        await stack.until_whole(with_workers=target == "worker")
        stack.changing.discard(name)

    async def _hit_server(self, kind):
        while not (servers := self._stack.mcp_servers()):
            await asyncio.sleep(0.2)
        server, started = self._chance.choice(servers), time.monotonic()
        with contextlib.suppress(psutil.NoSuchProcess):  # It may end with its toolbroker.
            if kind == "freeze":
                await self._freeze(server)
            else:
                server.kill()
        self.done.append(Fault("MCP server", kind, started, time.monotonic()))

    async def _freeze(self, process):
        """It thaws only after the requests that it caught have ended, so one that waits for it hangs."""
        process.suspend()
        try:
            await asyncio.sleep(0.7)
            await self._until_running_requests_end()
        finally:
            process.resume()

    async def _until_running_requests_end(self):
        if running := [agent.request for agent in self._agents if agent.request]:
            await asyncio.wait(running)
