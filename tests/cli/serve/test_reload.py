"""`trunkline reload` on a real server: tiny models, a mock upstream and scripted MCP servers."""

import asyncio
import json
import sys

import httpx2
import msgspec
import psutil
import pytest
import websockets

from bench.ports import free_port
from tests.cli.processes import is_alive, only_message, run, wait_for
from tests.edge.upstreams.mock_upstream import KEY, MockUpstream
from tests.edge.upstreams.replies import Turn
from tests.inference.backends.llama_cpp.tiny_gguf import write_tiny_gguf
from tests.toolbroker.servers import scripted
from trunkline_cli.serve.config_link import decode_config
from trunkline_runtime.config import load_config


def mcp_server(name, tool="echo"):
    args = [scripted.__file__, json.dumps({"names": [tool], "label": name})]
    return f"[mcp_servers.{name}]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps(args)}\n"


class Server:
    def __init__(self, env, folder, mock):
        self.env, self.mock, self.port = env | {"MOCK_KEY": KEY}, mock, free_port()
        self.file = folder / ".config/trunkline/trunkline.toml"
        self.file.parent.mkdir(parents=True)
        write_tiny_gguf(self.file.with_name("tiny.gguf"))
        self.http = httpx2.AsyncClient(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, timeout=60)

    def upstream(self, name, model):
        address = f"kind = 'chat'\nbase_url = '{self.mock.url}/v1'\napi_key_env = 'MOCK_KEY'"
        return f"[upstreams.{name}]\n{address}\nmodels = ['{model}']\n"

    def write(self, *parts):
        self.file.write_text("\n".join([f"port = {self.port}", *parts]))

    async def command(self, *args):
        return await asyncio.to_thread(run, args, self.env)

    async def reload(self, *parts):
        self.write(*parts)
        result = await self.command("reload")
        assert result.returncode == 0, result.stderr
        return result.stdout

    async def ask(self, model, **fields):
        body = {"model": model, "input": "Hi " * 40, "max_output_tokens": 16} | fields
        return await self.http.post("/v1/responses", json=body)

    async def names(self):
        return {model["slug"] for model in (await self.http.get("/v1/models")).json()["models"]}

    def process(self, word):
        [record] = self.file.parents[2].glob(".local/state/trunkline/servers/*/*.json")
        children = psutil.Process(json.loads(record.read_text())["pid"]).children(recursive=True)
        return wait_for(lambda: next((each for each in children if word in " ".join(each.cmdline())), None))


@pytest.fixture
async def server(env, tmp_path):
    async with MockUpstream().running() as mock:
        server = Server(env, tmp_path, mock)
        yield server
        log = (await server.command("logs", "--lines=1000")).stdout
        await server.command("stop")
        await server.http.aclose()
    assert "Traceback" not in log, log


TINY = "[models.tiny]\nsource = 'tiny.gguf'\n"


async def test_an_edit_is_applied_around_what_is_running_and_a_bad_one_changes_nothing(server):
    server.write(TINY, server.upstream("old", "chat-1"), mcp_server("kept"), mcp_server("gone"))
    assert (await server.command("serve", "--detach")).returncode == 0
    await server.ask("tiny", tools=[{"type": "mcp", "server_label": name} for name in ("kept", "gone")])
    await server.ask("tiny")
    kept, gone, worker = (server.process(word) for word in ('"kept"', '"gone"', "--launch"))
    has_arrived, may_answer = asyncio.Event(), asyncio.Event()

    async def late(_body):
        has_arrived.set()
        await may_answer.wait()
        return Turn("Late.")

    server.mock.will(late, Turn("Routed."), Turn("Searched."))
    running = asyncio.create_task(server.ask("chat-1"))
    await has_arrived.wait()
    good = [
        TINY + "aliases = ['small']",
        "[models.more]\nsource = 'tiny.gguf'",
        server.upstream("new", "chat-2"),
        "[routes.auto]\nmodels = ['chat-2']",
        "[web_search]\nserver = 'finder'\ntool = 'find'",
        "[prices.chat-2]\ninput = 1e6\noutput = 1e6",
        mcp_server("kept"),
        mcp_server("finder", "find"),
    ]
    async with websockets.connect(f"ws://127.0.0.1:{server.port}/v1/responses", proxy=None) as socket:
        said = await server.reload("state_dir = 'other'", "allowed_hosts = ['lab']", *good)
        await socket.send(json.dumps({"type": "response.create", "model": "auto", "input": "Hi"}))
        while (event := json.loads(await socket.recv()))["type"] not in ("response.completed", "error"):
            pass
    assert "Routed." in str(event)
    for line in ("Added [models.more].", "Removed [upstreams.old].", "Needs a restart: state_dir."):
        assert line in said
    may_answer.set()
    assert "Late." in (await running).text
    assert await server.names() == {"tiny", "small", "more", "chat-2", "auto"}
    assert (await server.ask("small")).json()["usage"]["input_tokens_details"]["cached_tokens"] > 0
    assert (await server.http.get("/health", headers={"host": "lab"})).status_code == 200
    await server.ask("chat-2", tools=[{"type": "web_search"}])
    assert [tool["function"]["name"] for tool in server.mock.last["tools"]] == ["web_search"]
    usage = (await server.http.get("/usage")).json()["rows"]
    assert {row["model"] for row in usage if row["cost"]} == {"chat-2"} < {row["model"] for row in usage}
    wait_for(lambda: not is_alive(gone))

    server.write("idle_minuts = 1", "memory_gb = 0")
    assert "2 errors" in only_message(await server.command("reload"))
    server.write(server.upstream("late", "chat-3"), "[mcp_servers.dead]\ncommand = 'false'\nrequired = true")
    assert "required MCP server 'dead' failed" in only_message(await server.command("reload"))
    assert is_alive(kept) and is_alive(worker)
    # A worker that starts now gets the configuration that was applied, not the file's.
    server.file.write_text("not TOML")
    assert (await server.ask("more")).status_code == 200
    assert await server.names() == {"tiny", "small", "more", "chat-2", "auto"}

    assert "tiny is unloaded" in await server.reload(TINY + "context = 256")
    await server.ask("tiny")
    [model] = (await server.http.get("/local-models")).json()["models"][:1]
    assert (model["name"], model["state"], model["context"]) == ("tiny", "loaded", 256)
    assert not is_alive(worker)


async def test_a_model_that_the_flag_keeps_out_is_not_reported_as_just_added(server):
    server.write(TINY)
    assert (await server.command("serve", "--detach", "--model=tiny")).returncode == 0
    said = await server.reload(TINY, "[models.more]\nsource = 'tiny.gguf'")
    assert said.endswith("Needs a restart without --model, which serves one model alone: more.\n")
    assert await server.names() == {"tiny"}


def test_a_service_gets_what_was_read_from_other_programs_files_too(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hidden")
    servers = {"good": {"command": "x", "args": ["${TOKEN}"]}, "bad": {"type": "pigeon"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    (file := tmp_path / "own.toml").write_text("mcp_server_files = ['mcp.json']")
    config = load_config(file)
    assert decode_config(msgspec.json.encode(config)).mcp_servers == config.mcp_servers
    assert config.mcp_servers["good"].expansions and config.mcp_servers["bad"].problem
