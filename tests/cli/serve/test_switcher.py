"""Which models are loaded, and when."""

import asyncio
import random

import pytest

from tests.cli.serve.fake_workers import LOADED_CONTEXT, PROMISED, Machine, prepared
from trunkline_cli.serve.switching import switcher
from trunkline_runtime.errors import Overloaded, StartupError

pytestmark = pytest.mark.timeout(30)


async def test_models_load_on_first_use_and_the_least_recently_used_leaves():
    machine = Machine(2, a=1, b=1, c=1)
    assert machine.switcher.status().problem
    await machine.use("a", "b", "a", "c", "a")
    assert machine.log == ["+a", "+b", "-b", "+c"]
    assert not machine.switcher.status().problem


async def test_an_idle_model_leaves_before_one_whose_long_turn_began_earlier():
    machine = Machine(2, a=1, b=1, c=1)
    async with machine.switcher.hold("a"):
        await machine.use("b", "c")
    assert machine.running == {"a", "c"}


async def test_a_running_turn_finishes_and_later_ones_wait_behind_the_switch():
    machine = Machine(1, a=1, b=1)
    async with machine.switcher.hold("a"):
        turns = [asyncio.create_task(machine.use(name)) for name in "baba"]
        await machine.until("a", "draining")
        assert machine.log == ["+a"]
    await asyncio.gather(*turns)
    assert machine.log == ["+a", "-a", "+b", "-b", "+a"]


async def test_the_next_model_waits_while_the_last_one_saves():
    machine = Machine(1, a=1, b=1)
    await machine.use("a")
    machine.may_stop["a"].clear()
    turn = asyncio.create_task(machine.use("b"))
    await machine.until("a", "unloading")
    closing = asyncio.create_task(machine.switcher.close())
    await asyncio.wait([closing, turn], timeout=0.01)
    assert machine.log == ["+a"]
    machine.may_stop["a"].set()
    await closing
    turn.cancel()
    assert machine.log == ["+a", "-a"]


async def test_a_client_that_leaves_calls_its_switch_off():
    machine = Machine(1, a=1, b=1)
    async with machine.switcher.hold("a"):
        turn = asyncio.create_task(machine.use("b"))
        await machine.until("a", "draining")
        turn.cancel()
        await machine.use("a")
    assert (machine.log, machine.state("a")) == (["+a"], "loaded")


async def test_a_load_goes_on_for_the_retry_of_a_client_that_gave_up():
    machine = Machine(1, a=1)
    machine.may_load["a"].clear()
    turn = asyncio.create_task(machine.use("a"))
    await machine.until("a", "loading")
    turn.cancel()
    await asyncio.wait([turn])
    machine.may_load["a"].set()
    await machine.use("a")
    assert machine.log == ["+a"]


async def test_a_failure_is_given_to_retries_and_tried_again_only_later(monkeypatch):
    machine = Machine(1, a=1, b=1)
    machine.broken.add("b")
    for _ in range(3):
        await machine.use("a")
        with pytest.raises(StartupError, match=r"Cannot run b\. Its file is damaged\."):
            await machine.use("b")
    assert machine.log == ["+a", "-a", "+b", "-b", "+a"]
    assert (machine.state("b"), machine.switcher.status().problem) == ("failed", "")
    monkeypatch.setattr(switcher, "FAILURE_SECONDS", 0)
    machine.broken.clear()
    await machine.use("b")


async def test_an_idle_model_is_unloaded_but_never_during_a_turn():
    machine = Machine(2, idle_seconds=0.02, a=1, b=1)
    async with machine.switcher.hold("a"):
        await machine.use("b")
        await machine.until("b", "unloaded")
        assert machine.state("a") == "loaded"
    await machine.until("a", "unloaded")
    assert not machine.switcher.status().problem


async def test_unloading_waits_for_running_turns_and_the_context_shown_is_then_the_promised_one():
    machine = Machine(2, a=1, b=1)
    async with machine.switcher.hold("a"):
        assert machine.switcher.status().models[0].description.context == LOADED_CONTEXT
        unloading = asyncio.create_task(machine.switcher.unload(["a", "b"]))
        await machine.until("a", "draining")
    assert await unloading == ["a"]
    assert (machine.state("a"), machine.running) == ("unloaded", set())
    assert machine.switcher.status().models[0].description.context == PROMISED


async def test_a_full_line_refuses_only_those_who_would_wait(monkeypatch):
    monkeypatch.setattr(switcher, "MAX_WAITING", 1)
    machine = Machine(2, a=1, b=1)
    await machine.use("a")
    machine.may_load["b"].clear()
    turn = asyncio.create_task(machine.use("b"))
    await machine.until("b", "loading")
    with pytest.raises(Overloaded):
        await machine.use("b")
    await machine.use("a")
    turn.cancel()


@pytest.mark.parametrize("seed", range(25))
async def test_beside_clients_that_never_pause_every_turn_runs_on_a_loaded_model(seed):
    chance = random.Random(seed)
    machine = Machine(4, **{name: chance.randint(1, 4) for name in "abcd"})

    async def turn(name):
        async with machine.switcher.hold(name):
            for _ in range(chance.randrange(8)):
                await asyncio.sleep(0)
                assert machine.state(name) in ("loaded", "draining")

    async def without_pause(name):
        while True:
            await turn(name)
            await asyncio.sleep(0)

    async def visitor():
        for _ in range(8):
            name = chance.choice("abcd")
            abandoned = asyncio.create_task(turn(chance.choice("abcd")))
            await (machine.switcher.unload([name]) if chance.random() < 0.2 else turn(name))
            abandoned.cancel()

    async with asyncio.TaskGroup() as group:
        busy = [group.create_task(without_pause(name)) for name in "aab"]
        await asyncio.gather(visitor(), visitor())
        for task in busy:
            task.cancel()
    await machine.switcher.close()
    assert not machine.running


async def test_a_reload_drains_changed_and_removed_models_and_leaves_the_others_loaded():
    machine = Machine(4, same=1, changed=1, removed=1)
    await machine.use("same")
    [same] = machine.switcher.loaded
    machine.sizes["added"] = 1
    async with machine.switcher.hold("changed"), machine.switcher.hold("removed"):
        models = [same, prepared("changed", 1), prepared("added", 1)]
        machine.switcher.reconfigure(models, {"changed"}, None)
        later = asyncio.create_task(machine.use("changed", "added"))
        with pytest.raises(StartupError, match="no longer served"):
            await machine.use("removed")
        assert machine.running == {"same", "changed", "removed"}
    await later
    assert sorted(machine.log[3:]) == ["+added", "+changed", "-changed", "-removed"]
    assert [model.description.model for model in machine.switcher.status().models] == [
        "same",
        "changed",
        "added",
    ]
