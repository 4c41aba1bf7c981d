import asyncio
import contextlib
import random

from trunkline_runtime.config import Config
from trunkline_runtime.errors import StartupError
from trunkline_runtime.reloading import Generations, SharedResources


async def test_exactly_what_the_current_generation_and_running_requests_use_is_open():
    rng, shared, opened = random.Random(1), SharedResources(), []

    @contextlib.asynccontextmanager
    async def connection(name):
        if name == "bad":
            raise StartupError(name)
        opened.append(name)
        try:
            yield name
        finally:
            opened.remove(name)

    @contextlib.asynccontextmanager
    async def build(config):
        async with contextlib.AsyncExitStack() as exits:
            yield [await exits.enter_async_context(shared.using(connection, n)) for n in config.allowed_hosts]

    async with Generations(build, Config()) as generations:
        requests, applied = [], []
        for _ in range(300):
            names, agrees = rng.sample([*"abcdef", "bad"], 2), rng.random() < 0.7
            with contextlib.suppress(StartupError):
                await generations.reload(
                    Config(allowed_hosts=tuple(names)), lambda a=agrees: asyncio.sleep(0, a)
                )
            applied = names if agrees and "bad" not in names else applied
            requests.append((lease := contextlib.ExitStack(), lease.enter_context(generations.leased())))
            while requests and rng.random() < 0.55:
                requests.pop(rng.randrange(len(requests)))[0].close()
            await asyncio.sleep(0)
            assert generations.current == applied
            assert sorted(opened) == sorted({*applied, *(name for _, used in requests for name in used)})
    assert opened == []
