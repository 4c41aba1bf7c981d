"""Turns that run at once share a feed, and stay as independent as they were on calls of their own."""

import asyncio
import contextlib
import threading

import pytest

from tests.edge.client import DEADLINE, function, outline
from tests.edge.scripted_worker import ACCEPTED, call, finish, text
from trunkline_edge.apis.responses import creation
from trunkline_edge.core import thread_offload
from trunkline_edge.workers.client import Worker
from trunkline_edge.workers.multiplex import MAX_BATCH_EVENTS
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import ContextOverflow, InvalidRequest, Unavailable
from trunkline_toolbroker import service
from trunkline_toolbroker.broker import NameBroker

pytestmark = pytest.mark.timeout(3 * DEADLINE)


@pytest.fixture
async def start(worker, config):
    """Starts turns that play the scripts once all have moved to the feed. Gives them, and the feed's task."""
    remote = Worker(worker.address, config)

    async def start(*scripts):
        turns, move, go = [], asyncio.Event(), asyncio.Event()
        for script in scripts:
            worker.play(ACCEPTED, move, text("Moved."), go, *script)
            turns.append(
                await stack.enter_async_context(contextlib.aclosing(remote.generate(GenerateRequest())))
            )
            assert [event.WhichOneof("kind") for event in await anext(turns[-1])] == ["accepted"]
        feed = await worker.open_feeds.get()
        move.set()
        for turn in turns:
            await anext(turn)
        worker.feed_messages.clear()
        go.set()
        return turns, feed

    async with remote.connection.channel, contextlib.AsyncExitStack() as stack:
        yield start


async def text_of(turn):
    return "".join([event.text async for batch in turn for event in batch])


async def test_one_step_of_many_turns_is_one_message_and_the_feed_closes_after_them(start, worker):
    turns, feed = await start(*([text(f"{n}"), finish()] for n in range(20)))
    assert [await text_of(turn) for turn in turns] == [f"{n}" for n in range(20)]
    assert len(worker.feed_messages) == 1
    await asyncio.wait([feed])


async def test_an_error_follows_its_own_turn_s_output_and_reaches_no_other(start):
    later = asyncio.Event()
    (failing, other), _ = await start([text("Hal"), InvalidRequest("No.")], [later, text("Whole."), finish()])
    assert [event.text for event in await anext(failing)] == ["Hal"]
    with pytest.raises(InvalidRequest, match="No"):
        await anext(failing)
    later.set()
    assert await text_of(other) == "Whole."


async def test_a_turn_that_is_closed_stops_alone(start, worker):
    later = asyncio.Event()
    (leaving, other), _ = await start([text("Hal"), asyncio.Event()], [later, text("Whole."), finish()])
    await anext(leaving)
    await leaving.aclose()
    await worker.was_cancelled.wait()
    later.set()
    assert await text_of(other) == "Whole."


async def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(start):
    words = [f"{n} " for n in range(3 * MAX_BATCH_EVENTS)]
    (slow, quick), _ = await start(*[[*map(text, words), finish()]] * 2)
    assert await text_of(quick) == "".join(words)
    batches = [batch async for batch in slow]
    assert max(map(len, batches)) <= MAX_BATCH_EVENTS
    assert [event.text for batch in batches for event in batch] == [*words, ""]


async def test_a_broken_feed_fails_its_turns_and_later_turns_get_a_new_one(start):
    turns, feed = await start([asyncio.Event()], [asyncio.Event()])
    feed.cancel()
    for turn in turns:
        with pytest.raises(Unavailable, match="feed"):
            await anext(turn)
    turns, _ = await start([text("A"), finish()], [text("B"), finish()])
    assert [await text_of(turn) for turn in turns] == ["A", "B"]


async def test_a_refusal_keeps_its_status_while_the_feed_is_open(edge, worker):
    worker.say(release := asyncio.Event(), text("First."))
    first = asyncio.create_task(edge.respond(True))
    await worker.is_waiting.wait()
    worker.play(ContextOverflow("Too long."))
    assert (await edge.refusal(400))["code"] == "context_length_exceeded"
    release.set()
    assert outline(await first) == [("message", "First.")]


@pytest.mark.parametrize(
    ("owner", "name", "fields"),
    [
        (
            creation,
            "decode_parsed",
            {"input": [{"role": "user", "content": "x" * 600}] * (thread_offload.HEAVY_ITEMS + 1)},
        ),
        (NameBroker, "offer", {"tools": [function(f"t{n}") for n in range(service.MAX_SMALL_NAMES + 1)]}),
    ],
    ids=["history", "tools"],
)
async def test_others_are_answered_during_the_work_on_a_large_request(
    edge, worker, monkeypatch, owner, name, fields
):
    work, has_begun, release = getattr(owner, name), threading.Event(), threading.Event()

    def first_is_held(*arguments, **named):
        if not has_begun.is_set():
            has_begun.set()
            assert release.wait(DEADLINE)
        return work(*arguments, **named)

    monkeypatch.setattr(owner, name, first_is_held)
    large = asyncio.create_task(edge.respond(**{"tools": [function("t1")]} | fields))
    await asyncio.to_thread(has_begun.wait, DEADLINE)
    worker.say(call("small"))
    assert (await edge.respond(tools=[function("small")]))["output"][0]["name"] == "small"
    worker.say(call("functions.t1"))
    release.set()
    assert (await large)["output"][0]["name"] == "t1"
