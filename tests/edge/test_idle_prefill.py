"""What the edge tells workers in a pause, and when a worker starts."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from tests.edge.client import DEADLINE, PATCH, PATCH_TOOL, body, function, namespace, running_edge
from tests.edge.scripted_worker import ScriptedWorker, call, reasoning, text
from trunkline_edge import idle_prefill
from trunkline_runtime.config import ModelConfig

pytestmark = pytest.mark.timeout(3 * DEADLINE)

TOOLS = [namespace("fs", function("read", lines="integer")), PATCH_TOOL]
ASKED = [{"role": "developer", "content": "Work with care."}, {"role": "user", "content": "Go."}]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(idle_prefill, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(idle_prefill, "POLL_SECONDS", 0.01)


async def test_a_worker_is_told_the_history_as_the_client_will_send_it_back(edge, worker, stream):
    calls = [call("read", '{"lines": "7"}'), call("apply_patch", json.dumps({"input": PATCH}))]
    worker.say(reasoning("Hm."), text("Read"), text("ing."), *calls)
    output = (await edge.respond(stream, input=ASKED, tools=TOOLS))["output"]
    told = await worker.idle_prefills.get()
    await edge.respond(input=[*ASKED, *output], tools=TOOLS)
    assert (told.items, told.tools) == (worker.conversation.items, worker.conversation.tools)
    assert (told.items[-2].call.name.name, json.loads(told.items[-2].call.arguments)) == (
        "fs__read",
        {"lines": 7},
    )


async def test_after_an_interrupted_answer_it_is_told_the_history_before_that(edge, worker):
    worker.say(text("Let me"), asyncio.Event())
    async with edge.http.stream("POST", "/v1/responses", json=body(input=ASKED, stream=True)) as answer:
        await anext(line async for line in answer.aiter_lines() if "Let me" in line)
    assert (await worker.idle_prefills.get()).items == worker.conversation.items


async def test_a_turn_that_follows_within_the_pause_takes_its_place(edge, worker, monkeypatch):
    monkeypatch.setattr(idle_prefill, "PAUSE_SECONDS", 3600)
    output = (await edge.respond(input=ASKED))["output"]
    monkeypatch.setattr(idle_prefill, "PAUSE_SECONDS", 0)
    await edge.respond(input=[*ASKED, *output, ASKED[-1]])
    assert len((await worker.idle_prefills.get()).items) == 5
    waiting = [task for task in asyncio.all_tasks() if task.get_coro().__qualname__ == "IdlePrefill._run"]
    assert len(waiting) == 1


async def test_a_restarted_worker_gets_the_conversation_and_a_model_in_its_place_the_opening(
    config, broker, state
):
    first, again = (ScriptedWorker(f"unix:{state}/first", state) for _ in range(2))
    other = ScriptedWorker(f"unix:{state}/other", state, "other")
    config = replace(config, models={"other": ModelConfig(workers=other.address)})
    async with running_edge(config, broker, [first.address]) as edge:
        async with first.running():
            await edge.until_health(200)
            await edge.respond(input=ASKED, tools=TOOLS)
            told = await first.idle_prefills.get()
        async with again.running():
            assert await again.idle_prefills.get() == told
            async with other.running():
                # Each start and stop of a worker makes the edge tell the conversation's own again.
                await again.idle_prefills.get()
            await again.idle_prefills.get()
        assert other.idle_prefills.empty()
        await edge.until_health(503)
        async with other.running():
            opening = await other.idle_prefills.get()
    assert (opening.items[:], opening.tools) == (told.items[:1], told.tools)


async def test_the_setting_turns_it_off(config, broker, worker):
    async with running_edge(replace(config, idle_prefill=False), broker, [worker.address]) as edge:
        await edge.until_health(200)
        await edge.respond()
        assert not any(task.get_coro().__qualname__ == "IdlePrefill._run" for task in asyncio.all_tasks())
    assert worker.idle_prefills.empty()
