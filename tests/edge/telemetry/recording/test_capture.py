"""What a capture keeps, for whom, and for how long."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.edge.client import DEADLINE, function
from tests.edge.scripted_worker import ACCEPTED, MODEL, call, finish
from tests.edge.upstreams.mock_upstream import KEY
from tests.edge.upstreams.replies import Raw
from trunkline_edge.telemetry import captures
from trunkline_edge.telemetry.credentials import without_credentials
from trunkline_protos.conversation_pb2 import Event, Progress


async def captured(edge, number=1, headers=None):
    return (await edge.http.get(f"/capture/{number}", headers=headers)).json()


async def test_a_capture_has_the_body_the_prompt_the_raw_reply_and_the_calls(edge, worker):
    await edge.respond()
    assert not worker.requests[0].reports_text
    await edge.http.post("/capture", json={})
    await edge.http.post("/render", json={"pieces": []})
    texts = [
        Progress(prompt=b"<user>Look."),
        Progress(reply="<é".encode()[:2]),
        Progress(reply="é>".encode()[1:]),
    ]
    worker.play(
        ACCEPTED, *(Event(progress=each) for each in texts), call("functions.find", '{"n": "7"}'), finish()
    )
    sent = await edge.post(input="Look.", tools=[function("find", n="integer")])
    whole = await captured(edge)
    assert worker.requests[1].reports_text
    assert (whole["id"], whole["outcome"]) == (sent.headers["x-request-id"], "complete")
    assert whole["body"] == sent.request.content.decode()
    assert whole["generations"] == [{"model": MODEL, "upstream": "", "prompt": "<user>Look.", "reply": "<é>"}]
    assert [(each["name"], json.loads(each["arguments"])) for each in whole["calls"]] == [("find", {"n": 7})]


async def test_an_upstreams_request_and_stream_are_kept_without_any_credential(edge, mock, key):
    ada = key("ada")
    await edge.http.post("/capture", json={}, headers=ada)
    mock.will(Raw([{"error": {"message": f"The key {KEY} is blocked.", "code": 400}}]))
    await edge.post(ada, model="chat-1", input="Look.")
    server = {
        "server_url": "https://me:hush@127.0.0.1/hush?t=hush",
        "authorization": "hush",
        "headers": {"x": "hush"},
    }
    await edge.post(ada, tools=[{"type": "mcp", "server_label": "far", **server}])
    first, second = [await captured(edge, number, ada) for number in (1, 2)]
    [generation] = first["generations"]
    assert json.loads(generation["prompt"]) == mock.last
    assert "The key [hidden] is blocked." in generation["reply"] and "is blocked" in first["error"]
    assert "https://127.0.0.1/[hidden]" in second["body"]
    for secret in (KEY, "hush", ada["authorization"].split()[1]):
        assert secret not in json.dumps([first, second])


async def test_no_other_key_is_captured_or_can_read_it_not_even_the_owners(edge, key, owner):
    ada, bob = key("ada"), key("bob")
    await edge.http.post("/capture", json={}, headers=ada)
    for headers in (bob, owner(), ada):
        await edge.post(headers)
    for headers in (bob, owner()):
        await edge.http.delete("/capture", headers=headers)
        assert (await edge.http.get("/capture/1", headers=headers)).status_code == 404
    assert len((await edge.http.get("/capture", headers=ada)).json()["requests"]) == 1
    assert (await edge.http.delete("/capture", headers=ada)).json()["requests"] == []


@pytest.mark.parametrize(
    ("limits", "room", "kept"), [({"requests": 2}, 10_000, 2), ({}, 1500, 2), ({"minutes": 1e-9}, 10_000, 0)]
)
async def test_a_capture_ends_by_its_count_its_room_or_its_time(edge, monkeypatch, limits, room, kept):
    monkeypatch.setattr(captures, "MAX_CAPTURE_BYTES", room)
    await edge.http.post("/capture", json=limits)
    for _ in range(3):
        await edge.respond(input="a" * 1000)
    state = (await edge.http.get("/capture")).json()
    wholes = [await captured(edge, each["number"]) for each in state["requests"]]
    assert (state["is_on"], len(wholes)) == (False, kept)
    assert sum(len(each["body"]) for each in wholes) <= room
    assert any(each["is_cut"] for each in wholes) == (room == 1500)


async def test_a_capture_is_erased_by_itself(edge, monkeypatch):
    monkeypatch.setattr(captures, "READING_SECONDS", 0)
    await edge.http.post("/capture", json={"minutes": 0.001})
    async with asyncio.timeout(DEADLINE):
        while (await edge.http.get("/capture")).json()["erased"]:
            await asyncio.sleep(0.02)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.sampled_from(
        ["authorization", "authorization_token", "api_key", "apiKey", "X-Api-Key", "extra_headers"]
    ),
    st.lists(st.sampled_from(["tools", "mcp_servers", "provider", None]), max_size=4),
)
def test_a_credential_is_hidden_at_any_depth_and_a_schemas_field_of_its_name_is_not(name, path):
    value = {name: "hush"}
    for step in path:
        value = {step: value} if step else [0, value]
    body = json.dumps(value).encode()
    assert b"hush" not in without_credentials(body) + without_credentials(body[:-1])
    schema = b'{"max_tokens": 1.10, "tools": [{"parameters": %b}]}' % body
    assert without_credentials(schema) == schema
