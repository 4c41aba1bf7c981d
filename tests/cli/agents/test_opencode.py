"""`trunkline opencode` with the real opencode, against a stand-in for the edge that records requests."""

import json
from http.server import ThreadingHTTPServer

import pytest
from PIL import Image

from tests.cli.models.stores import write
from tests.cli.processes import only_message, run
from tests.end_to_end.clients.runs import opencode_env
from tests.inference.models.fakes import Handler, running

MODELS = [
    {"slug": "blind", "context_window": 32_768},
    {"slug": "org/eyes:Q4", "context_window": 200_000, "input_modalities": ["text", "image"]},
    {"slug": "{file:/etc/hostname}", "context_window": 32_768},
]
CALLS = {"read": {"filePath": "dot.png"}, "bash": {"command": "env"}}


class EdgeHandler(Handler):
    def do_GET(self):
        self.answer(200, json.dumps({"models": MODELS}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers["Authorization"], body))
        calls = [
            {"index": n, "id": name, "function": {"name": name, "arguments": json.dumps(arguments)}}
            for n, (name, arguments) in enumerate(CALLS.items())
        ]
        is_first = "tools" in body and all(message["role"] != "tool" for message in body["messages"])
        choice = {"delta": {"content": "Done."}, "finish_reason": "stop"}
        if is_first:
            choice = {"delta": {"tool_calls": calls}, "finish_reason": "tool_calls"}
        stream = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"
        self.answer(200, stream.encode(), {"Content-Type": "text/event-stream"})


@pytest.fixture
def edge():
    with running(ThreadingHTTPServer(("127.0.0.1", 0), EdgeHandler)) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        yield server


def test_the_users_config_holds_and_the_model_sees_images_but_not_the_key(edge, tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    own = {
        "model": "anthropic/theirs",
        "small_model": "anthropic/theirs",
        "agent": {"build": {"model": "anthropic/theirs", "prompt": "Talk like a pirate."}},
        "command": {"ship": {"model": "anthropic/theirs", "template": "Ship it."}},
        "mcp": {"fs": {"type": "local", "command": ["mcp-server-filesystem", str(project)]}},
    }
    write(home / ".config/opencode/opencode.jsonc", f"// Mine.\n{json.dumps(own)}".encode())
    write(home / ".config/opencode/skills/deploy/SKILL.md", b"---\nname: deploy\ndescription: Ships.\n---\n")
    project.mkdir()
    Image.new("RGB", (8, 8)).save(project / "dot.png")
    args = ["opencode", "--url", edge.url, "--small-model=blind", "run", "-m", "org/eyes:Q4", "Look"]
    with opencode_env(home, project) as env:
        result = run(args, env | {"TRUNKLINE_API_KEY": "the-key"}, cwd=project, timeout=200)
    assert result.stdout.strip() == "Done.", result.stderr
    assert {key for key, _ in edge.requests} == {"Bearer the-key"}
    assert {(body["model"], "tools" in body) for _, body in edge.requests} == {
        ("blind", False),
        ("org/eyes:Q4", True),
    }
    last = json.dumps([body for _, body in edge.requests if "tools" in body][-1])
    expected = ("Talk like a pirate.", "fs_read_text_file", "Ships.", "data:image/png", "PATH=")
    assert [text for text in expected if text not in last] == []
    assert "the-key" not in last


def test_print_config_gives_each_models_context_and_names_the_key(edge, env):
    printed = run(["opencode", "--url", edge.url, "--print-config"], env | {"TRUNKLINE_API_KEY": "the-key"})
    provider = json.loads(printed.stdout)["provider"]["trunkline"]
    contexts = {name: model["limit"]["context"] for name, model in provider["models"].items()}
    assert contexts == {"blind": 32_768, "org/eyes:Q4": 200_000}
    assert provider["options"]["apiKey"] == "{env:TRUNKLINE_API_KEY}"
    assert "blind" in only_message(run(["opencode", "--url", edge.url, "--print-config", "-m", "x"], env))
