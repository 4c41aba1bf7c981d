"""A client of the edge that holds every answer to the rules of the API, and some requests to send."""

import asyncio
import contextlib
import json
from collections import defaultdict

import httpx2

from tests.edge.scripted_worker import MODEL
from tests.support import openai_schema
from trunkline_edge import server

DEADLINE = 10
TERMINAL = ("response.completed", "response.incomplete", "response.failed")
PATCH = '*** Begin Patch\n*** Add File: é.txt\n+"naïve" \\ 日本\n*** End Patch\n'
PATCH_TOOL = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /(.|\\n)+/"},
}


def function(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "name": name, "parameters": schema}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "tools": list(tools)}


def body(**fields):
    return {"model": MODEL, "input": "Hi."} | fields


@contextlib.asynccontextmanager
async def running_edge(config, toolbroker, workers):
    async with (
        server.running(config, "127.0.0.1", 0, toolbroker, workers) as port,
        httpx2.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=DEADLINE, trust_env=False, verify=False
        ) as http,
    ):
        yield Client(http, port)


class Client:
    def __init__(self, http, port):
        self.http = http
        self.port = port

    async def until_health(self, status):
        async with asyncio.timeout(DEADLINE):
            while (answer := await self.http.get("/health")).status_code != status:
                await asyncio.sleep(0.01)
        return answer.json()

    async def post(self, headers=None, **fields):
        return await self.http.post("/v1/responses", content=json.dumps(body(**fields)), headers=headers)

    async def refusal(self, status, **fields):
        return error_of(await self.post(**fields), status)

    async def events(self, **fields):
        answer = await self.post(**fields | {"stream": True})
        assert answer.status_code == 200, answer.text
        assert answer.headers["content-type"] == "text/event-stream"
        return checked_events(answer.text)

    async def respond(self, stream=False, **fields):
        """The final response object, whichever way it came."""
        if stream:
            return (await self.events(**fields))[-1]["response"]
        answer = await self.post(**fields)
        assert answer.status_code == 200, answer.text
        if openai_schema.has_schema():
            openai_schema.assert_valid_response(answer.json())
        return answer.json()


def error_of(answer, status):
    assert answer.status_code == status, answer.text
    if openai_schema.has_schema():
        openai_schema.assert_valid(answer.json(), "ErrorResponse")
    return answer.json()["error"]


def checked_events(stream):
    events = []
    for block in stream.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
        if openai_schema.has_schema():
            openai_schema.assert_valid_event(events[-1])
    assert_true_stream(events)
    return events


def assert_true_stream(events):
    """Each item has one id and index, and its deltas add up. Only server-side calls are open together."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    assert [event for event in events if event["type"] in TERMINAL] == events[-1:]
    added, finished, deltas = [], [], defaultdict(str)
    for event in (event for event in events if "response" not in event):
        index = event["output_index"]
        if event["type"] == "response.output_item.added":
            assert index == len(added)
            assert all(item["type"] in ("mcp_call", "web_search_call") for item in added[len(finished) :])
            added.append(event["item"])
        elif event["type"] == "response.output_item.done":
            item = event["item"]
            assert index == len(finished)
            assert all(item.get(key) == added[index].get(key) for key in ("id", "call_id", "namespace"))
            assert item["type"] == "mcp_approval_request" or (value_of(item) or "") == deltas[index, None]
            assert all(part["text"] == deltas[index, n] for n, part in enumerate(item.get("summary", ())))
            finished.append(item)
        else:
            assert index >= len(finished)
            assert event["item_id"] == added[index]["id"]
            deltas[part := (index, event.get("summary_index"))] += event.get("delta", "")
            assert all(event[key] == deltas[part] for key in ("text", "arguments", "input") if key in event)
    assert len(added) == len(finished)
    assert events[-1]["response"]["output"] == finished
    assert len({item["id"] for item in finished}) == len(finished)


def value_of(item):
    return item["content"][0]["text"] if item.get("content") else item.get("arguments", item.get("input"))


def outline(response):
    return [(item["type"], value_of(item)) for item in response["output"]]
