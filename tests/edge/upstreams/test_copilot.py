"""Copilot's login, tokens, endpoints and quota, against a mock."""

import asyncio
import io
import logging
import stat

import pytest
from msgspec.structs import replace

from tests.cli.processes import run
from tests.edge.upstreams.asking import call, events_from, result, text_in, user
from tests.edge.upstreams.mock_upstream import (
    APPROVED_APP_TOKEN,
    CHAT,
    GITHUB_TOKEN,
    OWN_APP_TOKEN,
    PERSONAL_TOKEN,
    RESPONSES,
)
from tests.edge.upstreams.replies import Turn, error, whole
from tests.end_to_end.stack import clean_env
from trunkline_cli import copilot
from trunkline_edge.upstreams import github
from trunkline_edge.upstreams.copilot import listed_name
from trunkline_protos.conversation_pb2 import Hints
from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError, TrunklineError

SIGNED_IN = whole({"access_token": GITHUB_TOKEN})


@pytest.fixture
def approved_app(config_file, monkeypatch):
    monkeypatch.setenv("MOCK_GITHUB_TOKEN", APPROVED_APP_TOKEN)


def with_settings(config, **settings):
    return replace(config, upstreams={"plan": replace(config.upstreams["plan"], **settings)})


async def test_each_model_is_asked_at_an_endpoint_that_it_supports(edge, mock):
    mock.will(*[Turn("Hello.")] * 4)
    for name in ("co-chat", "co-responses", "co-unlabelled", "co-unlabelled"):
        assert text_in(await edge.respond(True, model=name)) == "Hello."
    assert [seen.path for seen in mock.requests] == [CHAT, RESPONSES, CHAT, RESPONSES, RESPONSES]
    assert mock.refusals.pop().startswith("unsupported_api_for_model")
    assert "no API that" in (await edge.refusal(400, model="co-socket"))["message"]


def test_a_claude_model_is_found_under_anthropics_name_for_it():
    names = ["claude-sonnet-4-5-20250514", "claude-sonnet-4-20250514", "claude-opus-9-1"]
    found = [listed_name(name, {"claude-sonnet-4.5", "claude-sonnet-4"}) for name in names]
    assert found == ["claude-sonnet-4.5", "claude-sonnet-4", "claude-opus-9-1"]


async def test_effort_and_output_are_held_to_what_the_list_says(edge, mock):
    mock.will(Turn("One."), Turn("Two."))
    await edge.respond(model="co-responses", reasoning={"effort": "xhigh"}, max_output_tokens=32_000)
    assert (mock.last["reasoning"], mock.last["max_output_tokens"]) == ({"effort": "high"}, 4096)
    await edge.respond(model="co-chat", reasoning={"effort": "high"})
    assert "reasoning_effort" not in mock.last


async def test_only_a_turn_that_a_person_started_costs_quota(edge, config, mock):
    mock.will(*[Turn("Hello.")] * 3, Turn(), Turn("Reminded."), Turn("Summary."), Turn("Summary."))
    worked = [user("Go."), call("c"), result("c")]
    note = {"role": "developer", "content": "Plan mode is on."}
    for history in (worked[:1], [*worked, note], [*worked, user("More."), note], worked[:1]):
        await edge.respond(model="co-responses", input=history)
    await edge.post({"x-codex-turn-metadata": '{"request_kind":"compaction"}'}, model="co-responses")
    await events_from(config, "co-chat", hints=Hints(is_automatic=True))
    initiators = [seen.headers["x-initiator"] for seen in mock.requests]
    assert initiators == ["user", "agent", "user", "user", "agent", "agent", "agent"]
    headers = mock.requests[0].headers
    assert headers["user-agent"].startswith("Trunkline/") and "vscode" not in str(headers).lower()


@pytest.mark.parametrize("token", [GITHUB_TOKEN, OWN_APP_TOKEN])
async def test_a_token_that_github_does_not_exchange_is_the_bearer_itself(config, mock, monkeypatch, token):
    monkeypatch.setenv("MOCK_GITHUB_TOKEN", token)
    mock.will(Turn("Hello."))
    await events_from(config, "co-chat")
    headers = mock.requests[0].headers
    assert (headers["authorization"], headers["x-github-api-version"]) == (f"Bearer {token}", "2026-06-01")
    assert "copilot-integration-id" not in headers


async def test_with_no_address_named_only_github_coms_token_goes_to_its_copilot(config, mock, monkeypatch):
    monkeypatch.setattr("trunkline_edge.upstreams.copilot.COPILOT_URL", f"{mock.url}/copilot")
    mock.overrides["/copilot_internal/user"] = error(404, "Not Found")
    mock.will(Turn("One."), Turn("Two."))
    with pytest.raises(TrunklineError, match="Set `base_url`"):
        await events_from(config, "co-chat")
    await events_from(with_settings(config, base_url=f"{mock.url}/copilot"), "co-chat")
    monkeypatch.setattr("trunkline_edge.upstreams.copilot.GITHUB_API_URL", mock.url)
    await events_from(config, "co-chat")
    assert len(mock.requests) == 2


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        (error(403, "Forbidden"), "does not pose as one"),
        (error(400, 'The requested model is not available for integrator "x".'), "does not pose as one"),
        (error(403, "unauthorized: not licensed to use Copilot"), "has no Copilot plan"),
        (error(401, "unauthorized"), "expired or revoked"),
    ],
)
async def test_a_refusal_names_its_cause(config, mock, refusal, cause):
    mock.will(refusal, refusal)
    with pytest.raises(TrunklineError, match=cause):
        await events_from(config, "co-chat")


async def test_concurrent_requests_share_one_exchange_and_one_renewal(approved_app, edge, mock):
    for count in (1, 2):
        mock.will(*[Turn("Hello.")] * 6)
        await asyncio.gather(*(edge.respond(model="co-chat") for _ in range(6)))
        assert mock.num_exchanges == count
        mock.valid_tokens.clear()


async def test_a_token_is_renewed_when_due_and_serves_on_while_github_is_down(approved_app, edge, mock):
    mock.refresh_in = 0
    mock.will(*[Turn("Hello.")] * 3)
    for _ in range(2):
        await edge.respond(model="co-chat")
    mock.overrides["/copilot_internal/v2/token"] = error(503, "Down")
    await edge.respond(model="co-chat")
    first, second, third = (seen.headers["authorization"] for seen in mock.requests)
    assert first != second == third


async def test_a_token_that_is_refused_again_is_reported_and_never_shown(approved_app, edge, mock, caplog):
    caplog.set_level(logging.DEBUG)
    mock.will(*(error(401, f"tid={n};copilot-secret of {APPROVED_APP_TOKEN} is expired") for n in (1, 2)))
    message = (await edge.refusal(400, model="co-chat"))["message"]
    assert "is expired" in message and len(mock.requests) == 2
    assert not any(secret in message + caplog.text for secret in ("copilot-secret", APPROVED_APP_TOKEN))


async def test_a_login_made_while_the_edge_runs_is_used(edge, config, mock, monkeypatch, capsys):
    monkeypatch.delenv("MOCK_GITHUB_TOKEN")
    monkeypatch.setattr(github, "SLOW_DOWN_SECONDS", 0)
    assert "trunkline login copilot" in (await edge.refusal(400, model="co-responses"))["message"]
    waits = [whole({"error": "authorization_pending"}), whole({"error": "slow_down"}), whole({})]
    mock.polls = [*waits, error(502, "Hiccup"), SIGNED_IN]
    await asyncio.to_thread(copilot.login, config, None)
    shown = capsys.readouterr().out
    assert "WXYZ-1234" in shown and GITHUB_TOKEN not in shown
    [stored] = (config.state_path / "copilot").iterdir()
    assert stat.S_IMODE(stored.stat().st_mode) == 0o600
    mock.will(Turn("Hello."))
    assert text_in(await edge.respond(model="co-responses")) == "Hello."


async def test_a_login_needs_only_the_github_cli(config, mock, monkeypatch, tmp_path, capsys):
    config = with_settings(config, client_id=None, api_key_env=None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("GH_TOKEN", PERSONAL_TOKEN)
    with pytest.raises(StartupError, match="--with-token"):
        copilot.login(config, None)
    (gh := tmp_path / "gh").touch(0o700)
    gh.write_text("#!/bin/sh\nexit 1")
    with pytest.raises(StartupError, match="gh auth login"):
        copilot.login(config, None)
    arguments = f"auth token --hostname {mock.url.removeprefix('http://')}"
    gh.write_text(f'#!/bin/sh\n[ "$*" = "{arguments}" ] && echo ${{GH_TOKEN:-{GITHUB_TOKEN}}}')
    await asyncio.to_thread(copilot.login, config, None)
    assert "co-responses" in capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{PERSONAL_TOKEN}\n"))
    with pytest.raises(StartupError, match=r"not stored.*takes no personal access token"):
        await asyncio.to_thread(copilot.login, config, None, True)
    mock.will(Turn("Hello."))
    await events_from(config, "co-chat")
    assert mock.requests[0].headers["authorization"] == f"Bearer {GITHUB_TOKEN}"


async def test_a_login_that_fails_says_why(config, mock, monkeypatch):
    monkeypatch.delenv("MOCK_GITHUB_TOKEN")
    mock.overrides["/copilot/models"] = error(403, "unauthorized: not licensed to use Copilot")
    mock.polls = [whole({"error": "access_denied"}), whole({"error": "expired_token"}), SIGNED_IN]
    for reason in ("access_denied", "expired", "no Copilot plan"):
        with pytest.raises(StartupError, match=reason):
            await asyncio.to_thread(copilot.login, config, "plan")
    with pytest.raises(StartupError, match="of kind copilot: plan"):
        copilot.login(config, "lab")
    with pytest.raises(StartupError, match="No upstream"):
        copilot.show_quota(Config(), None)


async def test_the_command_line_shows_the_quota(config_file):
    finished = await asyncio.to_thread(run, ["quota", "--config", str(config_file)], clean_env())
    assert finished.stdout.splitlines() == [
        "Plan: individual",
        "Chat: unlimited",
        "Premium interactions: 120 of 300 left, 40%",
        "Resets: 2027-02-01",
    ]
