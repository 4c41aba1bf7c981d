"""An edge with a scripted model and the real filesystem server, and a browser to look at it with."""

import contextlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from playwright.async_api import async_playwright

from tests.edge.client import Client, running_edge
from tests.edge.scripted_worker import ScriptedWorker
from trunkline_protos.inference_pb2 import StatsResponse
from trunkline_runtime.config import Config, McpServerConfig
from trunkline_runtime.config.mcp_servers import ToolConfig
from trunkline_toolbroker import service

FILESYSTEM_SERVER = (
    Path(__file__).parents[2] / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
)
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class SharedWorker(ScriptedWorker):
    """It serves many tests, and its totals are a test's to set."""

    def __init__(self, address, state_dir):
        super().__init__(address, state_dir)
        self.totals = StatsResponse()

    def forget(self):
        self._scripts.clear()
        self.requests.clear()
        self.was_cancelled.clear()

    async def Stats(self, request, context):
        return self.totals


@dataclass(frozen=True)
class Stack:
    config: Config
    broker: str
    worker: SharedWorker
    edge: Client
    # All that the filesystem server may touch.
    files: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.edge.port}/"


@contextlib.asynccontextmanager
async def running_stack():
    if not FILESYSTEM_SERVER.exists():
        pytest.skip("The filesystem server is not installed. scripts/test installs it.")
    with tempfile.TemporaryDirectory(prefix="web") as folder:
        state = Path(folder).resolve()
        (files := state / "files").mkdir()
        servers = {
            "filesystem": McpServerConfig(
                command="node",
                args=(str(FILESYSTEM_SERVER), str(files)),
                startup_timeout_sec=60,
                tools={"move_file": ToolConfig(approval_mode="prompt")},
            ),
            "missing": McpServerConfig(command="no-such-program"),
        }
        config = Config(state_dir=str(state), mcp_servers=servers)
        worker = SharedWorker(f"unix:{state}/worker", state)
        async with contextlib.AsyncExitStack() as parts:
            await parts.enter_async_context(service.running(broker := f"unix:{state}/broker", state, config))
            await parts.enter_async_context(worker.running())
            with mock.patch.dict(os.environ, TRUNKLINE_API_KEY=""):
                edge = await parts.enter_async_context(running_edge(config, broker, [worker.address]))
            await edge.until_health(200)
            yield Stack(config, broker, worker, edge, files)


@contextlib.asynccontextmanager
async def running_browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("There is no `chromium` on the PATH.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        await browser.close()
