"""The models view, with the real switchboard, `trunkline pull` and hub client."""

import re

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.cli.serve.fake_workers import Machine, prepared
from tests.edge.client import error_of
from tests.edge.workers.test_on_demand import edge_of
from tests.inference.models.fakes import FakeHub, running
from trunkline_cli.serve.supervisor import Commands

pytestmark = pytest.mark.asyncio(loop_scope="session")

# A pull starts a Python and imports the hub's client, which takes long on a busy machine.
PULL_MS = 120_000


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running(FakeHub()) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server


@pytest_asyncio.fixture(loop_scope="session")
async def machine(tab, stack, hub):
    """It has room for one of its two models. The tab shows them."""
    state, machine = stack.config.state_path, Machine(3e9, first=2 * 10**9, second=2 * 10**9)
    machine.address = f"unix:{state}/board"
    machine.addresses = dict.fromkeys(machine.sizes, stack.worker.address)
    async with (
        machine.listening(Commands(state, stack.config)),
        edge_of(machine, stack.config, stack.broker) as machine.edge,
    ):
        await tab.page.goto(f"http://127.0.0.1:{machine.edge.port}/#models")
        yield machine
        await tab.page.close()


async def test_models_are_loaded_and_unloaded_and_a_failure_shows(tab, machine):
    first, second = tab.server("first"), tab.server("second")
    await expect(first).to_contain_text(re.compile("unloaded.*4,096 tokens.*2 GB"))
    await first.get_by_role("button", name="Load").click()
    await expect(first).to_contain_text("8,192 tokens")
    await first.get_by_role("button", name="Unload").click()
    await expect(first.locator(".badge")).to_have_text("unloaded")
    machine.broken.add("second")
    await second.get_by_role("button", name="Load").click()
    await expect(second).to_contain_text(re.compile("failed.*Its file is damaged"))
    assert machine.log == ["+first", "-first", "+second", "-second"]
    machine.switcher.reconfigure([*machine.switcher.configured, prepared("third", 1)], (), None)
    await expect(tab.server("third")).to_be_visible()
    # The catalog's own poll comes only every 15 s.
    await expect(tab.server("third").get_by_role("button", name="Chat")).to_be_visible(timeout=8000)
    await second.get_by_role("button", name="Chat").click()
    await expect(tab.page.get_by_label("Model", exact=True)).to_have_value("second")


async def test_only_a_pull_downloads_and_it_shows_its_progress_and_can_be_stopped(
    tab, machine, hub, tmp_path
):
    hub.branches["main"] = {"m-Q4_K_M.gguf": b"small", "m-Q8_0.gguf": bytes(30 * 2**20)}
    hub.claimed_sizes["m-Q8_0.gguf"] = 10**8
    error_of(await machine.edge.http.post("/v1/responses", json={"model": "org/repo", "input": "Hi."}), 400)
    error_of(await machine.edge.http.post("/local-models/load", json={"model": "org/repo"}), 400)
    for source in ("", "--help", "a\0b"):
        error_of(await machine.edge.http.post("/local-models/pulls", json={"source": source}), 400)
    assert not hub.requests

    for source, outcome in {
        "org/absent": "The hub has no such repository",
        "org/repo:Q4_K_M": 'source = "org/repo:Q4_K_M"',
        "org/repo:Q8_0": re.compile(r"[1-3]\d(\.\d)? MB of 100 MB"),
    }.items():
        await tab.page.get_by_label("What to pull").fill(source)
        await tab.button("Pull").click()
        await expect(tab.server(f"Pull of {source}")).to_contain_text(outcome, timeout=PULL_MS)
    await tab.button("Cancel").click()
    await expect(tab.server("Pull of org/repo:Q8_0")).to_be_hidden(timeout=PULL_MS)
    assert [path.name for path in tmp_path.rglob("*.gguf")] == ["m-Q4_K_M.gguf"]
