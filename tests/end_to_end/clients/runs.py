"""Runs Claude Code and opencode as a new user would, and writes the replies of the scripted model."""

import contextlib
import json

from tests.cli.processes import run
from tests.end_to_end.stack import agent_env
from tests.inference.worker import TAGS


def run_claude(url, project, task, *args, **variables):
    """Gives the events of `claude --print`, whose last is the result."""
    options = ["--print", task, "--output-format", "stream-json", "--verbose", *args]
    with agent_env(project.parent / "claude-home") as env:
        result = run(["claude", "--url", url, *options], env | variables, cwd=project, timeout=200)
    print(result.stderr)
    return [json.loads(line) for line in result.stdout.splitlines()]


@contextlib.contextmanager
def opencode_env(home, project):
    with agent_env(home) as env:
        # It would install its plugin library and language servers.
        offline = {"npm_config_offline": "true", "OPENCODE_DISABLE_LSP_DOWNLOAD": "1"}
        yield env | offline | {"PWD": str(project)}


def run_opencode(url, project, task, *args):
    """Gives the events of `opencode run`."""
    with opencode_env(project.parent / "opencode-home", project) as env:
        options = ["run", "--format", "json", *args, task]
        result = run(["opencode", "--url", url, *options], env, cwd=project, timeout=200)
    print(result.stderr)
    return [json.loads(line) for line in result.stdout.splitlines()]


def calling(name, **arguments):
    return TAGS.answer(TAGS.call(name, arguments))


def saying(text):
    return TAGS.answer(text)
