"""`trunkline claude` with the real Claude Code, against a stand-in for the edge that records requests."""

import json
import re
import subprocess
from http.server import ThreadingHTTPServer

import pytest

from bench.ports import free_port
from tests.cli.models.stores import write
from tests.cli.processes import only_message, run
from tests.end_to_end.stack import agent_env
from tests.inference.models.fakes import Handler, running, write_program
from trunkline_edge.apis.messages.encoder import MessageEncoder
from trunkline_edge.core.events import Ending, Finished, TextDelta
from trunkline_protos.conversation_pb2 import ToolCall, ToolName, Usage

MODELS = [{"slug": "org/big's:Q4", "context_window": 200_000}, {"slug": "small", "context_window": 32_768}]
SHOW_VARIABLES = ToolCall(call_id="c", name=ToolName(name="Bash"), arguments='{"command": "env"}')


class EdgeHandler(Handler):
    def do_GET(self):
        self.answer(200, json.dumps({"models": MODELS}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((dict(self.headers), body))
        encoder = MessageEncoder(body["model"])
        said = self.server.call if len(self.server.requests) == 1 else TextDelta("Done.")
        events = encoder.start() + encoder.encode([said, Finished(Usage(), Ending.COMPLETE)])
        stream = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        self.answer(200, stream.encode(), {"Content-Type": "text/event-stream"})


@pytest.fixture
def edge():
    with running(ThreadingHTTPServer(("127.0.0.1", 0), EdgeHandler)) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.call = SHOW_VARIABLES
        yield server


@pytest.mark.parametrize("key", ["", "the-key"])
def test_nothing_of_the_users_own_account_reaches_the_edge_and_no_key_the_model(edge, tmp_path, key):
    variables = {
        "ANTHROPIC_API_KEY": "own-secret",
        "ANTHROPIC_AUTH_TOKEN": "own-secret",
        "ANTHROPIC_CUSTOM_HEADERS": "x-team: own-secret",
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{free_port()}",
        "ANTHROPIC_MODEL": "own-model",
        "CLAUDE_CODE_OAUTH_TOKEN": "own-secret",
    }
    login = {"accessToken": "own-secret", "expiresAt": 2**43, "scopes": ["user:inference"]}
    files = {
        ".claude/settings.json": {"env": variables, "model": "own-model", "apiKeyHelper": "echo own-secret"},
        ".claude/.credentials.json": {"claudeAiOauth": login},
    }
    (tmp_path / ".claude").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / ".claude.json").write_text(json.dumps({"primaryApiKey": "own-secret"}))
    with agent_env(tmp_path) as env:
        args = ["claude", "--url", edge.url, "--print", "Hello", "--allowedTools", "Bash"]
        result = run(args, env | variables | {"TRUNKLINE_API_KEY": key}, cwd=tmp_path, timeout=90)
    assert result.stdout == "Done.\n", result.stderr
    assert {headers["Authorization"] for headers, _ in edge.requests} == {f"Bearer {key or 'none'}"}
    assert re.findall(r".{0,40}own-(?:secret|model)", json.dumps(edge.requests)) == []
    _, last = edge.requests[-1]
    assert last["model"] == MODELS[0]["slug"]
    assert "PATH=" in json.dumps(last) and "the-key" not in json.dumps(last)
    assert {name: json.loads((tmp_path / name).read_text()) for name in files} == files


def test_the_users_own_settings_add_to_trunklines(edge, tmp_path):
    own = {"env": {"OWN": "own-value"}, "permissions": {"allow": ["Bash"], "deny": ["WebFetch"]}}
    (tmp_path / "own.json").write_text(json.dumps(own))
    with agent_env(tmp_path) as env:
        args = ["claude", "--url", edge.url, "--settings", "own.json", "--print", "Hello"]
        result = run(args, env, cwd=tmp_path, timeout=90)
    assert result.stdout == "Done.\n", result.stderr
    _, last = edge.requests[-1]
    assert not {tool["name"] for tool in last["tools"]} & {"WebSearch", "WebFetch"}
    assert "OWN=own-value" in json.dumps(last)


def test_arguments_pass_through_and_the_users_own_limits_win(edge, env, programs):
    write_program(
        programs, "claude", 'printf "%s\\n" "$MAX_MCP_OUTPUT_TOKENS" "$ANTHROPIC_MODEL" "$@"; exit 7'
    )
    args = ["-p", "a b", "--model=small", "--url", "u", "--", "--help", "--model", ""]
    result = run(["claude", "--url", edge.url, *args], env | {"MAX_MCP_OUTPUT_TOKENS": "5"})
    received = result.stdout.splitlines()
    assert json.loads(received[received.index("--settings") + 1])["disableAutoMode"] == "disable"
    assert (result.returncode, received[:2], received[-len(args) :]) == (7, ["5", "small"], args)


def printed(edge, env, *args):
    script = run(["claude", "--url", edge.url, "--print-config", *args], env).stdout
    assert "the-key" not in script
    shell_env = {"TRUNKLINE_API_KEY": "the-key"}
    lines = subprocess.check_output(["sh", "-c", f"{script}env"], env=shell_env, text=True).splitlines()
    return dict(line.split("=", 1) for line in lines)


def test_print_config_gives_a_shell_every_slot_and_the_context(edge, env):
    variables = printed(edge, env | {"TRUNKLINE_API_KEY": "the-key"})
    assert {value for name, value in variables.items() if name.endswith("_MODEL")} == {MODELS[0]["slug"]}
    assert (variables["ANTHROPIC_BASE_URL"], variables["ANTHROPIC_AUTH_TOKEN"]) == (edge.url, "the-key")
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "200000"
    small = printed(edge, env, "--model", "small")
    assert (small["ANTHROPIC_DEFAULT_HAIKU_MODEL"], small["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == (
        "small",
        "8192",
    )


def test_help_needs_no_edge_and_each_reason_for_not_starting_is_named(edge, env, programs):
    def claude(url, *args):
        return run(["claude", "--url", url, *args], env | {"PATH": str(programs)})

    assert "npm install -g @anthropic-ai/claude-code" in only_message(claude(edge.url))
    write_program(programs, "claude", "echo 1.0")
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert claude(nowhere, "--version").stdout == "1.0\n"
    assert "trunkline serve" in only_message(claude(nowhere))
    assert "small" in only_message(claude(edge.url, "--model", "smol"))
    assert "[web_search]" in claude(edge.url, "--allowedTools", "Bash,WebSearch").stderr


def test_the_users_skill_is_listed_and_their_small_model_runs_their_agent(edge, tmp_path):
    write(tmp_path / ".claude/settings.json", {"env": {"ANTHROPIC_DEFAULT_HAIKU_MODEL": "small"}})
    write(
        tmp_path / ".claude/agents/quick.md", b"---\nname: quick\ndescription: Fast.\nmodel: haiku\n---\nGo."
    )
    write(tmp_path / ".claude/skills/deploy/SKILL.md", b"---\nname: deploy\ndescription: Ships it.\n---\nGo.")
    arguments = json.dumps({"description": "Look", "prompt": "Look.", "subagent_type": "quick"})
    edge.call = ToolCall(call_id="c", name=ToolName(name="Agent"), arguments=arguments)
    with agent_env(tmp_path) as env:
        run(["claude", "--url", edge.url, "--print", "Hello"], env, cwd=tmp_path, timeout=90)
    assert "Ships it." in json.dumps(edge.requests[0])
    assert {body["model"] for _, body in edge.requests} == {MODELS[0]["slug"], "small"}


def test_a_side_model_holds_if_it_is_served_and_only_a_short_context_loses_tools(edge, env):
    own = {"CLAUDE_CODE_SUBAGENT_MODEL": "haiku", "ANTHROPIC_DEFAULT_OPUS_MODEL": "claude-opus-5"}
    roomy = printed(edge, env | own, "--small-model", "small")
    slots = [*own, "ANTHROPIC_DEFAULT_HAIKU_MODEL"]
    assert [roomy[name] for name in slots] == ["haiku", MODELS[0]["slug"], "small"]
    short = printed(edge, env | {"ANTHROPIC_SMALL_FAST_MODEL": "small"}, "--model", "haiku")
    assert short["ANTHROPIC_MODEL"] == "small"
    assert ["CLAUDE_CODE_DISABLE_WORKFLOWS" in each for each in (roomy, short)] == [False, True]
