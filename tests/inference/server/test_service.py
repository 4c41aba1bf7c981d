"""The worker over real gRPC."""

import asyncio
import contextlib
import dataclasses
import math
import tempfile
import threading
from pathlib import Path

import grpc
import pytest

from tests.support.conversations import assistant, call, function, json_call, request, result, system, user
from tests.support.fake_backends import CheckpointBackend, PagedBackend
from tests.support.scripted_model import scripted_model, template_source
from trunkline_inference.core.backend import Abilities, SamplingSettings
from trunkline_inference.server import grpc_service
from trunkline_inference.server.scheduler_thread import WorkerLimits
from trunkline_protos.conversation_pb2 import Finish
from trunkline_protos.inference_pb2 import DescribeRequest, FeedRequest, StatsRequest
from trunkline_protos.inference_pb2_grpc import InferenceStub
from trunkline_runtime import rpc
from trunkline_runtime.errors import ContextOverflow, InvalidRequest, Overloaded, Unavailable

SOURCE = template_source("json_calls")


@contextlib.asynccontextmanager
async def worker(model, state_dir=None, **limits):
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/worker"
        async with (
            grpc_service.running(model, "toy", address, state_dir or Path(folder), WorkerLimits(**limits)),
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
    assert usage.input_tokens + usage.output_tokens - 1 == model.backend.num_computed_tokens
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
        with pytest.raises(ContextOverflow) as raised:
            await events_of(stub.Generate(request([user("x" * 300)])))
        assert raised.value.prompt_tokens > 300 and raised.value.context == 256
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
        assert model.backend.num_computed_tokens == warmed.finish.usage.input_tokens == again.cached_tokens
        finish = (await events_of(stub.Generate(request(early + added, tools))))[-1].finish
    assert accepted.HasField("accepted") and warmed.finish.usage.output_tokens == 0
    shared = "".join(part.text for item in early for part in item.message.parts)
    assert finish.usage.cached_tokens >= max(len(model.tokenizer.encode(shared)), 50)
    if added[0].message.role != INSTRUCTIONS.message.role:
        assert finish.usage.cached_tokens >= again.input_tokens - 12 and not finish.cache_break


async def finish_of(stub, asked):
    return (await events_of(stub.Generate(asked)))[-1].finish


async def test_a_new_worker_prefills_nothing_again_though_the_model_laid_its_calls_out_in_its_own_way(
    tmp_path,
):
    items, tools, known = [INSTRUCTIONS, user("Go. " * 50)], [function("ls", {"path": {"type": "string"}})], 1
    for number in range(3):
        model = scripted_model(lambda _: json_call("ls", '{"path":"a"}'), SOURCE, backend=CheckpointBackend)
        async with worker(model, tmp_path) as stub:
            usage = (await finish_of(stub, request(items, tools))).usage
        assert usage.cached_tokens == known - 1
        known = usage.input_tokens + usage.output_tokens
        items += [call("ls", {"path": "a"}, f"c{number}"), result("a.py", f"c{number}")]


async def test_with_no_room_on_disk_nothing_is_kept_there(tmp_path):
    for limit, num_files in ((None, 1), (0, 0)):
        model = scripted_model(lambda _: "Done.", SOURCE, backend=CheckpointBackend)
        async with worker(model, tmp_path, max_disk_bytes=limit) as stub:
            await finish_of(stub, request([INSTRUCTIONS, user("Go.")]))
        assert len(list(tmp_path.rglob("*.sealed"))) == num_files


@pytest.mark.parametrize("backend", [PagedBackend, CheckpointBackend])
async def test_a_turn_names_the_message_at_which_it_broke_the_cache(backend):
    history = [INSTRUCTIONS, user("One."), assistant("Done."), user("Two. " * 20)]
    edited = [*history[:-1], user("Three.")]
    async with worker(scripted_model(lambda _: "Done.", SOURCE, backend=backend)) as stub:
        finishes = [
            await finish_of(stub, request(items)) for items in (history[:2], history, history, edited)
        ]
    assert [finish.cache_break for finish in finishes] == ["", "", "", "message 3 (user)"]
    assert finishes[-1].usage.cached_tokens >= finishes[0].usage.input_tokens


async def test_logprobs_follow_the_text_and_leave_out_reasoning_and_calls():
    text = "a café 日本, a"
    reply = f"<think>a</think>\n\n{text}\n{json_call('ls', {})}"
    model = scripted_model(lambda _: reply, SOURCE, spells_out=True)
    async with worker(model) as stub:
        for _ in range(2):  # the second time from drafts
            asked = request([user("hi")], [function("ls")], sampling={"top_logprobs": 2})
            events, said, scored = await events_of(stub.Generate(asked)), b"", []
            for event in events:
                said += event.text.encode()
                scored += event.logprobs.tokens
                assert said.startswith(b"".join(token.piece for token in scored))
            assert b"".join(token.piece for token in scored) == text.encode()
            assert all((token.top[0].piece, len(token.top)) == (token.piece, 2) for token in scored)
            # Of the two tokens that fit at the first "é", the script prefers the shorter by a logit of 1.
            split = scored[len("a caf")]
            expected = [-math.log(1 + math.exp(-1)), -math.log(1 + math.exp(1))]
            assert [split.logprob, split.top[1].logprob] == pytest.approx(expected, abs=1e-5)
        assert (await stub.Stats(StatsRequest())).accepted_tokens


async def text_of(stub, **sampling):
    return "".join(
        event.text for event in await events_of(stub.Generate(request([user("hi")], sampling=sampling)))
    )


async def test_the_model_s_own_penalty_applies_unless_the_request_sets_it():
    model = scripted_model(lambda _: ["xyx", "xyz"], SOURCE)
    own = dataclasses.replace(model, sampling=SamplingSettings(temperature=0, repetition_penalty=3))
    async with worker(own) as stub:
        assert [await text_of(stub), await text_of(stub, repetition_penalty=1)] == ["xyz", "xyx"]
        for name, value in [("repetition_penalty", 0), ("presence_penalty", math.nan), ("top_logprobs", 21)]:
            with pytest.raises(InvalidRequest, match=name):
                await text_of(stub, **{name: value})


async def test_what_an_engine_cannot_honour_is_refused_by_name():
    model = scripted_model(lambda _: "Done.", SOURCE)
    model.backend.abilities = Abilities()
    own = dataclasses.replace(model, sampling=SamplingSettings(temperature=0, repetition_penalty=1.05))
    async with worker(own) as stub:
        assert await text_of(stub, presence_penalty=0, frequency_penalty=0) == "Done."
        for name in ("presence_penalty", "frequency_penalty", "repetition_penalty", "top_logprobs"):
            with pytest.raises(InvalidRequest, match=name):
                await text_of(stub, **{name: 2})


async def test_a_stop_sequence_is_named_and_has_no_logprobs():
    asked = request([user("hi")], sampling={"stop": ["never", "END"], "top_logprobs": 0})
    async with worker(scripted_model(lambda _: "x EN y END z", SOURCE)) as stub:
        events = await events_of(stub.Generate(asked))
    text = "".join(event.text for event in events)
    assert (text.strip(), events[-1].finish.stop_sequence) == ("x EN y", "END")
    assert b"".join(token.piece for event in events for token in event.logprobs.tokens) == text.encode()


async def test_idle_prefill_waits_for_requests_and_counts_apart_from_them():
    opening, go_on = [system("Work with care. " * 20)], threading.Event()
    model = scripted_model(lambda _: go_on.wait() and "Done.", SOURCE)
    async with worker(model) as stub:
        running = stub.Generate(request([user("hi")]))
        await running.read()
        told = asyncio.ensure_future(stub.PrefillWhileIdle(request(opening)))
        assert not (await asyncio.wait([told], timeout=0.05))[0]
        go_on.set()
        await told
        before = await stub.Stats(StatsRequest())
        while not (stats := await stub.Stats(StatsRequest())).idle_prefill_tokens:
            await asyncio.sleep(0.01)
        assert (stats.input_tokens, stats.running, stats.waiting) == (before.input_tokens, 0, 0)
        usage = (await events_of(stub.Generate(request([*opening, user("Go.")]))))[-1].finish.usage
        assert 0 < (await stub.Stats(StatsRequest())).idle_prefill_used_tokens <= usage.cached_tokens
