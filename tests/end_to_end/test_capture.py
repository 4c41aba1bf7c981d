"""`logs --prompts`, `explain` and `usage` against the three processes."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
from typer.testing import CliRunner

from tests.cli.processes import wait_for
from tests.support.scripted_model import template_source
from trunkline_cli import main

FIND = {"name": "find", "input_schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
# It would clear the screen, set the clipboard and reverse a line.
HOSTILE = "Find \x1b[2J\x1b]52;c;aGk=\x07 \x9b \u202e it."


def trunkline(*args):
    result = CliRunner().invoke(main.app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_followed_capture_shows_what_the_model_saw_and_explain_replays_it(stack, dialect, tmp_path):
    stack.will_say(dialect.answer(written := dialect.call("find", {"n": 7})))
    with httpx2.Client(base_url=stack.url, trust_env=False) as http, ThreadPoolExecutor(1) as terminal:
        http.delete("/capture")
        assert "No prompt is being kept" in trunkline("logs", "--prompts", "--url", stack.url)
        following = terminal.submit(trunkline, "logs", "--prompts", "--follow", "--url", stack.url)
        wait_for(lambda: http.get("/capture").json()["is_on"])
        messages = [{"role": "user", "content": HOSTILE}]
        http.post(
            "/v1/messages",
            json={"model": "scripted", "max_tokens": 900, "messages": messages, "tools": [FIND]},
        )
        while http.get("/capture").json()["is_on"]:
            http.post("/v1/responses", json={})
        shown = following.result()
    assert written in shown.partition("--- Raw reply")[2] and "--- Call of find" in shown
    assert "=== Request 20" in shown and "The capture has ended." in shown
    assert r"Find \u001b[2J" in shown and not set(shown) & set("\x1b\x07\x9b\u202e")

    trunkline("logs", "--prompts", "--url", stack.url, "--save", tmp_path / "saved")
    [saved] = (tmp_path / "saved").glob("*-1.json")
    (template := tmp_path / "template").write_text(template_source(dialect.template))
    explained = json.loads(trunkline("explain", saved, "--template", template, "--json"))
    [generation] = json.loads(saved.read_text())["generations"]
    assert explained["prompt"] == generation["prompt"] and "differs_from_capture" not in explained
    assert "Pass --template" in str(CliRunner().invoke(main.app, ["explain", str(saved)]).exception)
    assert generation["prompt"].startswith(stack.prompts()[0])
    assert json.loads(explained["output"][-1]["arguments"]) == {"n": 7}
    assert "\x1b" not in trunkline("explain", saved, "--template", template)
    # Codex's first request is only prefilled, up to where the user's message will start.
    prefill = generation | {"prompt": generation["prompt"][:20], "reply": ""}
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"generations": [prefill]}))
    explained = json.loads(trunkline("explain", saved, "--template", template, "--json"))
    assert explained["differs_from_capture"] and "error" not in explained


def test_a_cancelled_turn_counts_what_the_worker_had_done(stack, dialect):
    def totals():
        rows = json.loads(trunkline("usage", "--json", "--url", stack.url))["rows"]
        return [
            sum(row[name] for row in rows)
            for name in ("requests", "estimated", "input_tokens", "output_tokens")
        ]

    stack.will_say(dialect.answer(" ".join(map(str, range(4000)))))
    before = totals()
    body = {"model": "scripted", "input": "Count.", "stream": True}
    with httpx2.stream("POST", f"{stack.url}/v1/responses", json=body, trust_env=False) as answer:
        next(line for line in answer.iter_lines() if "output_text.delta" in line)
    wait_for(lambda: totals()[0] > before[0])
    [turn] = stack.turns()
    assert turn["outcome"] == "cancelled" and turn["input_tokens"] > 0 and turn["output_tokens"] > 0
    grown = [after - earlier for earlier, after in zip(before, totals(), strict=True)]
    assert grown == [1, 0, turn["input_tokens"], turn["output_tokens"]]
    assert f"{totals()[2]:,}" in trunkline("usage", "--by", "model", "--url", stack.url).partition("Total")[2]
