"""The three services as real processes, and the real Codex CLI as their client."""

import contextlib
import json
import os
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tests.cli.processes import TRUNKLINE, free_port, run, started, wait_for

ROOT = Path(__file__).parents[2]
NODE_PROGRAMS = ROOT / "tests/node_modules/.bin"


def is_healthy(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True


@dataclass
class ScriptedStack:
    url: str
    folder: Path

    def will_say(self, *replies):
        (self.folder / "script.json").write_text(json.dumps(replies))
        (self.folder / "prompts.jsonl").write_text("")

    def prompts(self):
        return [json.loads(line) for line in (self.folder / "prompts.jsonl").read_text().splitlines()]


@contextlib.contextmanager
def scripted_stack(template):
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as processes:
        folder, port = Path(name), free_port()
        broker, worker = f"unix:{folder}/toolbroker", f"unix:{folder}/worker"
        commands = {
            "toolbroker": [*TRUNKLINE, "toolbroker", "--listen", broker],
            "worker": [sys.executable, "-m", "tests.end_to_end.scripted_worker", name, template],
            "edge": [*TRUNKLINE, "edge", "--port", str(port), "--toolbroker", broker, "--worker", worker],
        }
        for service, command in commands.items():
            processes.enter_context(started(command, clean_env(), folder / f"{service}.log", cwd=ROOT))
        stack = ScriptedStack(f"http://127.0.0.1:{port}", folder)
        wait_for(lambda: is_healthy(stack.url))
        yield stack


def clean_env():
    return {name: value for name, value in os.environ.items() if not name.startswith("TRUNKLINE_")}


def run_codex(url, project, task, config=""):
    """Gives the finished items of `codex exec --json`, and the run's usage."""
    home = project.parent / "codex-home"
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(config)
    env = clean_env() | {"HOME": str(home), "CODEX_HOME": str(home)}
    env["PATH"] = f"{NODE_PROGRAMS}{os.pathsep}{env['PATH']}"
    options = ["--strict-config", "--skip-git-repo-check", "--json", "--sandbox", "workspace-write"]
    result = run(["codex", "--url", url, "exec", *options, task], env, cwd=project, timeout=280)
    events = [json.loads(line) for line in result.stdout.splitlines()]
    return [event["item"] for event in events if event["type"] == "item.completed"], events[-1]
