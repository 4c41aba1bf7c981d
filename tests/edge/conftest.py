import tempfile
from pathlib import Path

import pytest

from tests.edge.client import running_edge
from tests.edge.scripted_worker import ScriptedWorker
from trunkline_runtime.config import Config
from trunkline_toolbroker import service


@pytest.fixture
def state(monkeypatch):
    """A folder whose path is short enough for Unix sockets."""
    monkeypatch.delenv("TRUNKLINE_API_KEY", raising=False)
    with tempfile.TemporaryDirectory(prefix="edge") as folder:
        yield Path(folder)


@pytest.fixture
def config(state):
    return Config(state_dir=str(state))


@pytest.fixture
async def broker(state):
    async with service.running(address := f"unix:{state}/broker", state):
        yield address


@pytest.fixture
async def worker(state):
    scripted = ScriptedWorker(f"unix:{state}/worker", state)
    async with scripted.running():
        yield scripted


@pytest.fixture
async def edge(config, broker, worker):
    async with running_edge(config, broker, [worker.address]) as client:
        await client.until_health(200)
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
