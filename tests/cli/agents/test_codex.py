"""`trunkline codex` with the real Codex CLI, against a stand-in for the edge that records what it is sent."""

import json
import os
import pty
import select
import subprocess
import termios
import tomllib
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from bench.ports import free_port
from tests.cli.models.stores import write
from tests.cli.processes import TRUNKLINE, only_message, run, wait_for
from tests.inference.models.fakes import Handler, running, write_program
from trunkline_cli.agents.codex_config import limits_search
from trunkline_cli.agents.codex_resume import forking, is_resuming

NODE_PROGRAMS = Path(__file__).parents[2] / "node_modules/.bin"
MODEL = 'org/repo:Q4 "é"'
CATALOG_ENTRY = {
    "slug": MODEL,
    "display_name": MODEL,
    "visibility": "list",
    "priority": 0,
    "supported_in_api": True,
    "supported_reasoning_levels": [],
    "support_verbosity": False,
    "experimental_supported_tools": [],
    "shell_type": "unified_exec",
    "truncation_policy": {"mode": "tokens", "limit": 10000},
    "base_instructions": "From the catalog.",
    "context_window": 32768,
}
ROOMY = CATALOG_ENTRY | {"slug": "roomy", "context_window": 65536}
ANSWER = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}


class EdgeHandler(Handler):
    protocol_version = "HTTP/1.1"  # or Codex takes seconds to give up its WebSocket

    def do_GET(self):
        if self.path == "/v1" or self.headers["Upgrade"]:
            # Codex then uses HTTP.
            return self.answer(426, b"")
        self.server.keys.add(self.headers["Authorization"])
        body = {
            "data": [{"id": MODEL}],
            "models": [CATALOG_ENTRY, ROOMY],
            "web_search": self.server.web_search,
        }
        if self.server.status != 200:
            body = {"error": {"message": "The worker is loading."}}
        return self.answer(self.server.status, json.dumps(body).encode())

    def do_POST(self):
        self.server.keys.add(self.headers["Authorization"])
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        events = [
            {"type": "response.output_item.done", "item": next(self.server.items, ANSWER)},
            {"type": "response.completed", "response": {"id": "resp_1"}},
        ]
        self.answer(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())


@pytest.fixture
def edge():
    with running(ThreadingHTTPServer(("127.0.0.1", 0), EdgeHandler)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.status, server.keys, server.requests, server.items = 200, set(), [], iter(())
        server.web_search = False
        yield server


@pytest.fixture
def env(env, tmp_path):
    (tmp_path / "codex").mkdir()
    return env | {"CODEX_HOME": str(tmp_path / "codex"), "PATH": f"{env['PATH']}:{NODE_PROGRAMS}"}


def codex_exec(edge, env, *args):
    options = ["exec", "--strict-config", "--skip-git-repo-check", *args, "Hello"]
    result = run(["codex", "--url", edge.url, *options], env, cwd=env["HOME"], timeout=90)
    assert (result.returncode, result.stdout) == (0, "Done.\n"), result.stderr
    return result


def test_codex_uses_the_edge_and_keeps_the_users_config_and_mcp_servers(edge, env, tmp_path):
    config = tmp_path / "codex/config.toml"
    text = (
        "model = 'their-model'\nmodel_reasoning_effort = 'high'\n"
        # This server starts more slowly than Codex would wait by itself.
        f"[mcp_servers.fs]\ncommand = 'sh'\nargs = ['-c', 'sleep 2; exec mcp-server-filesystem {tmp_path}']\n"
    )
    config.write_text(text)
    # Nothing listens at this proxy, so a request sent through it would fail.
    result = codex_exec(edge, env | {"http_proxy": f"http://127.0.0.1:{free_port()}", "NO_PROXY": ""})
    [request] = edge.requests
    tools = {tool.get("name", tool["type"]) for tool in request["tools"]}
    assert (request["model"], request["reasoning"]["effort"]) == (MODEL, "high")
    assert "From the catalog." in json.dumps(request)
    assert "mcp__fs" in tools
    assert not tools & {"web_search", "goals", "multi_agent_v1"}
    assert "sandbox: read-only" in result.stderr
    assert config.read_text() == text


@pytest.mark.parametrize("choice", [["-m", "other"], ["--config", "model=other"]])
def test_the_users_own_flags_win(edge, env, choice):
    codex_exec(edge, env, *choice, "-c", "model_reasoning_effort=low")
    [request] = edge.requests
    assert (request["model"], request["reasoning"]["effort"]) == ("other", "low")


def test_the_stored_key_reaches_the_edge_but_not_the_models_commands(edge, env, tmp_path):
    state = tmp_path / ".local/state/trunkline"
    state.mkdir(parents=True)
    (state / "api-key").write_text("the-key\n")
    arguments = json.dumps({"cmd": 'echo "key=[$TRUNKLINE_API_KEY]"'})
    edge.items = iter(
        [{"type": "function_call", "call_id": "c1", "name": "exec_command", "arguments": arguments}]
    )
    # Test machines often cannot run Codex's sandbox.
    codex_exec(edge, env, "--sandbox", "danger-full-access")
    assert edge.keys == {"Bearer the-key"}
    assert "key=[]" in edge.requests[1]["input"][-1]["output"]


def test_arguments_pass_through_unchanged_and_hold_no_key(edge, env, programs):
    write_program(programs, "codex", 'printf "%s\\n" "$@"; exit 7')
    args = ["-c", "a=b", "-mx", "--search", "exec", "--url", "u", "--print-config", "--", "--help", "a b", ""]
    result = run(["codex", f"--url={edge.url}/v1/", *args], env | {"TRUNKLINE_API_KEY": "the-key"})
    received = result.stdout.splitlines()
    assert (result.returncode, received[-len(args) :]) == (7, args)
    assert f'model_providers.trunkline.base_url="{edge.url}/v1"' in received
    assert "the-key" not in result.stdout


def test_print_config_gives_toml_that_loosens_nothing_and_does_not_phone_home(edge, env):
    settings = tomllib.loads(run(["codex", "--url", edge.url, "--print-config"], env).stdout)
    assert settings["model"] == MODEL
    assert settings["model_providers"]["trunkline"]["model_catalog_url"] == f"{edge.url}/v1/models"
    assert (settings["analytics"], settings["check_for_update_on_startup"]) == ({"enabled": False}, False)
    assert not [key for key in settings if "sandbox" in key or "approval" in key]


def test_codexs_help_needs_no_edge(env):
    result = run(["codex", f"--url=http://127.0.0.1:{free_port()}", "exec", "--help"], env)
    assert "Usage: codex exec" in result.stdout


def test_each_reason_for_not_starting_is_named(edge, env, programs):
    def message(url, **variables):
        return only_message(run(["codex", "--url", url], env | variables))

    assert "npm install -g @openai/codex" in message(edge.url, PATH=str(programs))
    assert "trunkline serve" in message(f"http://127.0.0.1:{free_port()}")
    assert "http://HOST:PORT" in message("localhost:8750")
    edge.status = 503
    assert "The worker is loading." in message(edge.url)
    edge.status = 401
    assert "TRUNKLINE_API_KEY" in message(edge.url)


@pytest.mark.parametrize(
    ("is_served", "config", "flags", "is_live"),
    [
        (True, "", [], [True]),
        (True, "web_search = 'cached'\nsandbox_mode = 'danger-full-access'", [], []),
        (False, "", ["--search"], [True]),
    ],
)
def test_search_is_live_if_the_edge_serves_it_or_the_user_asks(edge, env, is_served, config, flags, is_live):
    edge.web_search = is_served
    (Path(env["CODEX_HOME"]) / "config.toml").write_text(config)
    args = ["codex", "--url", edge.url, *flags, "exec", "--skip-git-repo-check", "Hello"]
    result = run(args, env, cwd=env["HOME"], timeout=90)
    searches = [tool for tool in edge.requests[0]["tools"] if tool["type"] == "web_search"]
    assert [tool["external_web_access"] for tool in searches] == is_live
    assert ("[web_search]" in result.stderr) == (not is_served)


@pytest.mark.parametrize(
    ("file", "text", "is_limited"),
    [
        ("codex/config.toml", "web_search = 'live'\n[tools.web_search]\nallowed_domains = ['a.test']", False),
        ("codex/config.toml", "tools.web_search = false", True),
        ("codex/work.config.toml", "web_search = 'disabled'", True),
        ("project/.codex/config.toml", "web_search = 'indexed'", True),
    ],
)
def test_a_limit_on_search_counts_in_any_of_codexs_files(tmp_path, monkeypatch, file, text, is_limited):
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "codex"))
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text)
    assert limits_search(["-p", "work", "--cd", str(tmp_path / "project/src")]) == is_limited


ORDINARY = """
model = "gpt-5.5"
review_model = "gpt-5.5"
model_context_window = 400_000
model_provider = "other"
features.goals = true
agents.default_subagent_model = "gpt-5.5"
memories = {{ extract_model = "gpt-5.5", consolidation_model = "roomy" }}
[model_providers.other]
name = "Other"
base_url = "{url}/v1"
[projects."{home}"]
trust_level = "trusted"
"""


@pytest.fixture
def ordinary(edge, env, tmp_path):
    """The environment of a user who has used Codex with another provider. Its proxy leads nowhere."""
    (tmp_path / "codex/config.toml").write_text(ORDINARY.format(url=edge.url, home=tmp_path))
    write(tmp_path / "codex/skills/deploy/SKILL.md", b"---\nname: deploy\ndescription: Ships it.\n---\nGo.")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    proxies = dict.fromkeys(("https_proxy", "HTTPS_PROXY"), f"http://127.0.0.1:{free_port()}")
    return env | proxies


def test_the_users_skills_and_switches_hold_and_only_a_short_context_loses_more(edge, ordinary, tmp_path):
    (tmp_path / "codex/work.config.toml").write_text("model = 'roomy'")
    codex_exec(edge, ordinary)
    codex_exec(edge, ordinary, "--profile", "work")
    short, roomy = map(json.dumps, edge.requests)
    assert [request["model"] for request in edge.requests] == [MODEL, "roomy"]
    assert all(text in request for request in (short, roomy) for text in ("Ships it.", '"goals"'))
    extras = ("multi_agent_v1", "skill-creator", "permissions instructions")
    assert [(text in short, text in roomy) for text in extras] == [(False, True)] * 3


@pytest.mark.parametrize(("named", "used"), [("gpt-5.5", MODEL), ("roomy", "roomy")])
def test_a_review_takes_the_users_model_only_if_it_is_served(edge, ordinary, tmp_path, named, used):
    (tmp_path / "codex/config.toml").write_text(f"review_model = '{named}'")
    run(["codex", "--url", edge.url, "review", "--uncommitted"], ordinary, cwd=tmp_path, timeout=90)
    assert [request["model"] for request in edge.requests] == [used]


def test_the_printed_profile_works_beside_an_existing_config(edge, ordinary, tmp_path):
    printed = run(["codex", "--url", edge.url, "--print-config"], ordinary).stdout
    assert "~/.codex/trunkline.config.toml" in printed.splitlines()[0]
    settings = tomllib.loads(printed)
    assert (settings["model_context_window"], settings["memories"]) == (32768, {"extract_model": MODEL})
    (tmp_path / "codex/trunkline.config.toml").write_text(printed)
    command = ["codex", "--profile", "trunkline", "exec", "--strict-config", "Hello"]
    result = subprocess.run(command, env=ordinary, cwd=tmp_path, input="", capture_output=True, text=True)
    assert "provider: trunkline" in result.stderr
    assert [request["model"] for request in edge.requests] == [MODEL]


def test_another_providers_conversation_goes_on_in_a_fork(edge, ordinary, tmp_path):
    quiet = ["--disable", "plugins", "-c", "analytics.enabled=false"]
    first = subprocess.check_output(
        ["codex", *quiet, "exec", "--json", "Old talk"], env=ordinary, cwd=tmp_path, input=b""
    )
    conversation = json.loads(first.splitlines()[0])["thread_id"]
    command = [*TRUNKLINE, "codex", "--url", edge.url, "resume", conversation, "New talk"]
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = subprocess.Popen(
        command, env=ordinary | {"TERM": "xterm"}, cwd=tmp_path, start_new_session=True, **streams
    )

    def has_asked():
        while select.select([screen], [], [], 0)[0]:
            if b"\x1b[6n" in os.read(screen, 2**16):  # it asks where the cursor is
                os.write(screen, b"\x1b[1;1R")
        assert process.poll() is None
        return [request for request in edge.requests if "New talk" in json.dumps(request)]

    try:
        request = wait_for(has_asked)[0]
    finally:
        process.terminate()
        process.wait()
        os.close(screen)
        os.close(terminal)
    assert (request["model"], "Old talk" in json.dumps(request)) == (MODEL, True)


@pytest.mark.parametrize(
    ("args", "forked"),
    [
        ("-p resume resume --all -m x", "-p resume fork ID -m x"),
        ("resume --last go", "fork ID go"),
        ("resume -s read-only name go", "fork ID -s read-only go"),
    ],
)
def test_a_fork_keeps_the_options_and_the_prompt(args, forked):
    assert is_resuming(args.split()) and not is_resuming(["exec", *args.split()])
    assert forking(args.split(), "ID") == forked.split()
