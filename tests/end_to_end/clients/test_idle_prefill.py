"""The real agents' follow-ups, under a template that rewrites history."""

import re
import urllib.request

import pytest

from tests.cli.processes import wait_for
from tests.end_to_end.clients.runs import run_claude
from tests.end_to_end.stack import run_codex, scripted_stack
from tests.support.conversations import json_call

# What `seq 900` prints takes this many of the scripted model's tokens.
RESULT_TOKENS = 3400


@pytest.fixture(scope="module")
def stack():
    with scripted_stack("drops_reasoning", context=131072) as running:
        yield running


def idle_tokens(stack):
    with urllib.request.urlopen(f"{stack.url}/metrics") as response:
        text = response.read().decode()
    return float(re.search(r"^trunkline_worker_idle_prefill_tokens_total.* (.+)", text, re.MULTILINE)[1])


def codex(stack, project, message, is_follow_up):
    run_codex(stack.url, project, message, after=["resume", "--last"] * is_follow_up)


def claude(stack, project, message, is_follow_up):
    run_claude(stack.url, project, message, "--allowedTools", "Bash", *["--continue"] * is_follow_up)


@pytest.mark.parametrize(
    ("ask", "tool", "key"), [(codex, "exec_command", "cmd"), (claude, "Bash", "command")]
)
def test_a_follow_up_does_not_compute_the_last_run_again(stack, project, ask, tool, key):
    replies = [json_call(tool, {key: "seq 900"}), "Done.", "Still done."]
    stack.will_say(*(f"<think>Hm.</think>{reply}" for reply in replies))
    before = idle_tokens(stack)
    ask(stack, project, "Count.", False)
    wait_for(lambda: idle_tokens(stack) > before + RESULT_TOKENS)
    ask(stack, project, "Sure?", True)
    follow_up = stack.turns()[-1]
    assert "\n899\n" in stack.prompts()[-1] and "Hm." not in stack.prompts()[-1]
    assert follow_up["input_tokens"] - follow_up["cached_tokens"] < RESULT_TOKENS // 5
