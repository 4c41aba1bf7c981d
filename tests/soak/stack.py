"""The soak's services, each a real process that can be stopped and started alone."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import aiohttp
import psutil

from bench.ports import free_port
from tests.cli.processes import TRUNKLINE
from tests.end_to_end.stack import ROOT
from tests.soak import story

WORKERS = ("worker-1", "worker-2", "worker-3")
START_SECONDS = 90
JOURNAL_SERVER = str(ROOT / "tests/soak/journal_server.py")


def _config(folder):
    command = f"command = {json.dumps(sys.executable)}\ntool_timeout_sec = 2"
    args = json.dumps(["-S", JOURNAL_SERVER, str(folder / "journal")])
    servers = [f"[mcp_servers.{name}]\n{command}\nargs = {args}" for name in story.SERVERS]
    return "\n".join(["state_dir = 'state'", "[services]\nfrozen_seconds = 2", *servers])


class Stack:
    def __init__(self, folder, num_agents):
        self.folder = folder
        self.port = free_port()
        self.processes = {}
        # Those that are on their way down or up.
        self.changing = set()
        config, broker = folder / "trunkline.toml", f"unix:{folder}/toolbroker"
        config.write_text(_config(folder))
        # All workers together have room for every agent, and two have not.
        places = str(-(-num_agents * 3 // 8))
        edge = ["edge", f"--port={self.port}", f"--toolbroker={broker}", f"--config={config}"]
        self._commands = {
            "edge": [*TRUNKLINE, *edge, *(f"--worker=unix:{folder}/{name}" for name in WORKERS)],
            "toolbroker": [*TRUNKLINE, "toolbroker", f"--listen={broker}", f"--config={config}"],
            **{
                name: [
                    sys.executable,
                    "-m",
                    "tests.soak.worker",
                    str(folder),
                    f"unix:{folder}/{name}",
                    places,
                ]
                for name in WORKERS
            },
        }

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @contextlib.asynccontextmanager
    async def running(self):
        try:
            for name in self._commands:
                self.start(name)
            await self.until_whole()
            self.changing.clear()
            yield
        finally:
            for process in self.processes.values():
                process.kill()
                process.wait()

    def start(self, name):
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "OPENBLAS_NUM_THREADS": "1"}
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                self._commands[name], cwd=ROOT, env=environment, stdout=log, stderr=log
            )

    async def stop(self, name, number):
        """Gives the exit status."""
        self.changing.add(name)
        self.processes[name].send_signal(number)
        return await asyncio.to_thread(self.processes[name].wait, START_SECONDS)

    def mcp_servers(self):
        servers = []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.processes["toolbroker"].pid).children(recursive=True)
            servers = [child for child in children if child.cmdline()[2:3] == [JOURNAL_SERVER]]
        return servers

    async def worker_figures(self):
        """Of the workers that answer the edge."""
        async with aiohttp.ClientSession() as http, http.get(f"{self.url}/monitor") as answer:
            return (await answer.json())["workers"]

    async def until_whole(self, with_workers=True):
        async with asyncio.timeout(START_SECONDS), aiohttp.ClientSession(raise_for_status=True) as http:
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    (await http.get(f"{self.url}/health")).release()
                    servers = (await (await http.get(f"{self.url}/mcp")).json())["servers"]
                    has_workers = not with_workers or len(await self.worker_figures()) == len(WORKERS)
                    if has_workers and any(server["state"] == "ready" for server in servers):
                        return
                await asyncio.sleep(0.2)

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []
