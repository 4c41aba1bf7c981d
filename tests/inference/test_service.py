"""The worker over real gRPC."""

import asyncio
import contextlib
import tempfile
import threading
from pathlib import Path

import grpc
import pytest

from tests.support.conversations import assistant, function, json_call, request, system, user
from tests.support.fake_backends import CheckpointBackend, PagedBackend
from tests.support.scripted_model import scripted_model, template_source
from trunkline_inference import service
from trunkline_inference.runner import Limits
from trunkline_protos.conversation_pb2 import Finish
from trunkline_protos.inference_pb2 import DescribeRequest, FeedRequest, StatsRequest
from trunkline_protos.inference_pb2_grpc import InferenceStub
from trunkline_runtime import rpc
from trunkline_runtime.errors import ContextOverflow, InvalidRequest, Overloaded, Unavailable

SOURCE = template_source("json_calls")


@contextlib.asynccontextmanager
async def worker(model, **limits):
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/worker"
        async with (
            service.running(model, "toy", address, Path(folder), Limits(**limits)),
            rpc.connect(address) as channel,
        ):
            yield InferenceStub(channel)


async def events_of(stream):
    with rpc.errors_from_statuses("worker"):
        return [event async for response in stream for event in response.events]


async def test_a_turn_streams_in_order_and_counts_its_tokens():
    thought = "<think>Look.</think>"
    reply = f"{thought}\n\nLooking.\n{json_call('ls', {})}"
    model = scripted_model(lambda _: reply, SOURCE, context=2000)
    async with worker(model) as stub:
        described = await stub.Describe(DescribeRequest())
        events = await events_of(stub.Generate(request([user("hi")], [function("ls")])))
    assert (described.model, described.context, described.reasons) == ("toy", 2000, True)
    kinds = [event.WhichOneof("kind") for event in events]
    assert list(dict.fromkeys(kinds)) == ["accepted", "reasoning", "text", "call", "finish"]
    assert "".join(event.text for event in events) == "Looking."
    usage = events[-1].finish.usage
    assert usage.input_tokens + usage.output_tokens - 1 == model.backend.num_rows
    assert usage.reasoning_tokens == len(model.tokenizer.encode("Look.")) + 2


async def test_concurrent_turns_never_mix():
    model = scripted_model(
        lambda prompt: prompt.split("|")[2].removeprefix(">user\n").rstrip("<") * 9, SOURCE
    )
    async with worker(model) as stub:
        turns = await asyncio.gather(*(events_of(stub.Generate(request([user(f"{n}.")]))) for n in range(40)))
    assert ["".join(event.text for event in events) for events in turns] == [f"{n}." * 9 for n in range(40)]


async def test_overflow_is_refused_before_and_reported_during_a_turn():
    async with worker(scripted_model(lambda _: "x" * 500, SOURCE, context=256)) as stub:
        with pytest.raises(ContextOverflow):
            await events_of(stub.Generate(request([user("x" * 300)])))
        finish = (await events_of(stub.Generate(request([user("hi")]))))[-1].finish
    assert finish.reason == Finish.REASON_CONTEXT_FULL
    assert finish.usage.input_tokens + finish.usage.output_tokens == 256


async def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place():
    pace = threading.Event()

    def choose(prompt):
        pace.wait(0.002)
        return "x" * 100_000 if "long" in prompt else "Done."

    model = scripted_model(choose, SOURCE, context=200_000, capacity=200_000)
    async with worker(model, max_requests=1) as stub:
        long = stub.Generate(request([user("long")]))
        await long.read()
        with pytest.raises(Overloaded):
            await events_of(stub.Generate(request([user("short")])))
        long.cancel()
        async with asyncio.timeout(10):
            events = []
            while not events:
                with contextlib.suppress(Overloaded):
                    events = await events_of(stub.Generate(request([user("short")])))
    assert "".join(event.text for event in events) == "Done."
    assert len(model.backend.passes[-1]) == 1


async def test_a_failed_engine_fails_its_turns_and_stops_the_worker():
    def choose(_):
        raise RuntimeError("device lost")

    with pytest.raises(RuntimeError, match="device lost"):
        async with worker(scripted_model(choose, SOURCE)) as stub:
            with pytest.raises(Unavailable, match="device lost"):
                await events_of(stub.Generate(request([user("hi")])))


async def test_on_a_feed_each_step_is_one_message_and_closing_it_stops_its_turns():
    pace = threading.Event()

    def choose(prompt):
        pace.wait(0.002)
        return prompt.split("|")[2][6] * 100_000

    model = scripted_model(choose, SOURCE, context=200_000, capacity=800_000)
    async with worker(model) as stub, asyncio.timeout(30):
        feed, calls = stub.Feed(FeedRequest(feed_id="id")), []
        for number in range(3):
            asked = request([user(f"{number}")])
            asked.feed_id, asked.turn_number = "id", number
            calls.append(stub.Generate(asked))
            while not (await calls[-1].read()).moves_to_feed:
                pass
        while len(updates := (await feed.read()).updates) < 3:
            pass
        assert {(update.turn_number, *set(update.events[0].text)) for update in updates} == {
            (number, f"{number}") for number in range(3)
        }
        with pytest.raises(InvalidRequest, match="feed_id"):
            await events_of(stub.Feed(FeedRequest(feed_id="id")))
        feed.cancel()
        assert [await call.code() for call in calls] == [grpc.StatusCode.UNAVAILABLE] * 3


async def test_stats_add_up_the_turns_and_a_count_needs_no_room():
    model = scripted_model(lambda _: "abc " * 30, SOURCE, context=400)
    async with worker(model) as stub:
        asked = request([user("hi")])
        usages = [(await events_of(stub.Generate(asked)))[-1].finish.usage for _ in range(2)]
        stats = await stub.Stats(StatsRequest())
        assert (await stub.CountTokens(asked)).input_tokens == usages[0].input_tokens
        too_long = await stub.CountTokens(request([user("hi" + "x" * 9000)]))
    assert too_long.input_tokens == usages[0].input_tokens + 9000
    for name in ("input_tokens", "cached_tokens", "output_tokens"):
        assert getattr(stats, name) == sum(getattr(usage, name) for usage in usages) > 0
    assert (
        0 < stats.accepted_tokens == stats.output_tokens - len(model.backend.passes) <= stats.drafted_tokens
    )
    assert (stats.running, stats.waiting) == (0, 0)


INSTRUCTIONS = system("Work with care. " * 20)


@pytest.mark.parametrize("backend", [PagedBackend, CheckpointBackend])
@pytest.mark.parametrize(
    ("early", "added"),
    [
        ([], [user("Go.")]),
        ([INSTRUCTIONS], [user("\nGo.")]),
        ([INSTRUCTIONS], [system("More."), user("Go.")]),
        ([INSTRUCTIONS, user("Here. " * 40)], [user("Go.")]),
        ([INSTRUCTIONS, user("Here. " * 40)], [assistant("Yes."), user("Go.")]),
    ],
)
async def test_a_prefill_writes_nothing_and_the_longer_conversation_finds_it(backend, early, added):
    model, tools = scripted_model(lambda _: "Done.", SOURCE, backend=backend), [function("ls")]
    warming = request(early, tools)
    warming.prefill_only = True
    async with worker(model) as stub:
        accepted, warmed = await events_of(stub.Generate(warming))
        again = (await events_of(stub.Generate(warming)))[-1].finish.usage
        assert model.backend.num_rows == warmed.finish.usage.input_tokens == again.cached_tokens
        finish = (await events_of(stub.Generate(request(early + added, tools))))[-1].finish
    assert accepted.HasField("accepted") and warmed.finish.usage.output_tokens == 0
    shared = "".join(part.text for item in early for part in item.message.parts)
    assert finish.usage.cached_tokens >= max(len(model.tokenizer.encode(shared)), 50)
    if added[0].message.role != INSTRUCTIONS.message.role:
        assert finish.usage.cached_tokens >= again.input_tokens - 12 and not finish.cache_break
