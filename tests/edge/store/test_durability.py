import asyncio
import contextlib
import os
import random
import re
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx2
import msgspec
import pytest

from bench.ports import free_port
from tests.edge.client import DEADLINE, Client, running_edge
from tests.edge.store.test_stored_responses import query, texts
from tests.edge.telemetry.figures import usage_rows
from trunkline_cli import doctor
from trunkline_edge.store import responses, rows
from trunkline_edge.store.database import SQLITE_FILE, database_of
from trunkline_edge.store.schema import migrate
from trunkline_runtime.config.store import StoreConfig

pytestmark = pytest.mark.parametrize("config", ["sqlite"], indirect=True)

# What each released version wrote. A sample is never changed; a new version adds its own.
SAMPLES = sorted(Path(__file__).with_name("samples").glob("*.sql"))


async def test_a_completed_response_survives_a_kill(config, broker, worker):
    (file := config.state_path / "trunkline.toml").write_text('state_dir = "."')
    options = [
        f"--config={file}",
        f"--port={(port := free_port())}",
        f"--toolbroker={broker}",
        f"--worker={worker.address}",
    ]
    with subprocess.Popen([sys.executable, "-m", "trunkline_cli", "edge", *options]) as process:
        try:
            async with (
                httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
                asyncio.timeout(60),
            ):
                while True:
                    with contextlib.suppress(httpx2.ConnectError):
                        await Client(http, port).until_health(200)
                        break
                    await asyncio.sleep(0.05)
                response = await Client(http, port).respond(True)
        finally:
            process.kill()
    files = list(config.state_path.glob(f"{SQLITE_FILE}*"))
    assert {stat.S_IMODE(each.stat().st_mode) for each in files} == {0o600}
    async with running_edge(config, broker, [worker.address]) as edge:
        assert (await edge.http.get(f"/v1/responses/{response['id']}")).json() == response


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
async def test_what_a_released_version_stored_opens_whole(config, broker, worker, sample):
    with contextlib.closing(sqlite3.connect(config.state_path / SQLITE_FILE)) as connection:
        connection.executescript(sample.read_text())
    config = msgspec.structs.replace(config, store=StoreConfig(retention_days=0))
    async with running_edge(config, broker, [worker.address]) as edge:
        await edge.until_health(200)
        assert (await edge.http.get("/v1/responses/resp_second")).json()["output"][0]["id"] == "msg_second"
        await edge.respond(previous_response_id="resp_second", input=[{"id": "msg_first"}])
        assert [row["requests"] for row in await usage_rows(edge)] == [1]
    assert texts(worker.conversation) == ["One é.", "First.", "Two.", "Second.", "First."]


async def test_nothing_is_saved_to_a_file_that_was_removed(edge, config, broker, worker):
    await edge.respond()
    for file in config.state_path.glob(f"{SQLITE_FILE}*"):
        file.unlink()
    response = await edge.respond()
    async with running_edge(config, broker, [worker.address]) as other:
        assert (await other.http.get(f"/v1/responses/{response['id']}")).json() == response


async def test_a_store_that_does_not_answer_fails_the_request(edge, config, monkeypatch):
    await edge.respond()
    monkeypatch.setattr("trunkline_edge.store.pool.DEADLINE_SECONDS", 0.1)
    with contextlib.closing(sqlite3.connect(config.state_path / SQLITE_FILE)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert "no answer" in (await edge.refusal(503))["message"]


def on_disk(config):
    # Closing one of SQLite's files in this process would release the edge's locks on it.
    return subprocess.check_output(["cat", *config.state_path.glob(f"{SQLITE_FILE}*")])


async def test_a_deleted_or_expired_response_is_in_no_file_while_the_edge_runs(edge, config):
    deleted = await edge.respond(input="deleted input", instructions="deleted instructions")
    expired = await edge.respond(input="expired input")
    assert b"deleted input" in on_disk(config)
    await edge.http.delete(f"/v1/responses/{deleted['id']}")
    assert b"deleted in" not in on_disk(config) and b"expired input" in on_disk(config)
    query(config, f"UPDATE responses SET created_at = 0 WHERE id = '{expired['id']}'")
    async with responses.opened_store(config.store, config.state_path) as store:
        await store.sweep()
        assert b"expired input" not in on_disk(config)


async def test_a_deletion_that_a_crash_cut_short_is_finished_at_the_start(config):
    with contextlib.closing(database_of(config.store, config.state_path).connect()) as crashed:
        migrate(crashed)
        with crashed.transaction():
            rows.insert(
                crashed, rows.Record("a", "", int(time.time()), b"{}", b"{}", b"[]", [], [b'["secret"]'])
            )
        rows.remove(crashed, ["a"])
        assert b"secret" in on_disk(config)
        async with responses.opened_store(config.store, config.state_path), asyncio.timeout(DEADLINE):
            while b"secret" in on_disk(config):
                await asyncio.sleep(0.01)


def test_no_text_is_on_the_pages_that_sqlite_rearranges_since_it_leaves_copies_there(config):
    rng = random.Random(1)
    with contextlib.closing(database_of(config.store, config.state_path).connect()) as connection:
        migrate(connection)
        with connection.transaction():
            for number in range(200):
                texts = [b"<%d>" % number * rng.choice([1, 10, 900]) for _ in range(5)]
                rows.insert(connection, rows.Record(f"r{number}", "", 1, *texts[:3], [], texts[3:]))
        connection.scrub(waits=True)
    data = on_disk(config)
    leaves = [data[start : start + 4096] for start in range(0, len(data), 4096) if data[start] == 13]
    assert len(leaves) > 20 and b"<199>" in data and not any(re.search(rb"<\d+><", leaf) for leaf in leaves)


@pytest.mark.parametrize("cause", ["full", "truncated"])
async def test_a_broken_store_shows_and_costs_no_answer(edge, config, worker, monkeypatch, capsys, cause):
    async def until_health_warns(is_wanted):
        async with asyncio.timeout(DEADLINE):
            while ("response store" in str(await edge.until_health(200))) != is_wanted:
                await asyncio.sleep(0.01)

    monkeypatch.setattr(responses, "_WATCH_SECONDS", 0.01)
    await edge.respond(input="Hi. " * 50_000)
    await edge.http.delete(f"/v1/responses/{(await edge.respond())['id']}")
    await edge.respond()
    with monkeypatch.context() as disk:
        if cause == "full":
            disk.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        else:
            os.truncate(config.state_path / SQLITE_FILE, 100_000)
        await until_health_warns(True)
        worker.requests.clear()
        assert "The response store" in (await edge.refusal(503, stream=True))["message"]
        assert not worker.requests
        assert (await edge.respond(store=False))["status"] == "completed"
        await doctor._check_store(doctor._Findings(), config)
        assert capsys.readouterr().out.startswith("FAULT Response store")
    if cause == "truncated":
        for file in config.state_path.glob(f"{SQLITE_FILE}*"):
            file.unlink()
    await until_health_warns(False)
    assert (await edge.respond())["status"] == "completed"
