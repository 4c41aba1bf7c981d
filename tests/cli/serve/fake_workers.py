"""The real model switcher, with fake workers that only log their starts and stops."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import replace

from trunkline_cli.models.launches import Launch, PreparedModel
from trunkline_cli.serve.switching import service
from trunkline_cli.serve.switching.finder import ModelFinder
from trunkline_cli.serve.switching.pulls import Puller
from trunkline_cli.serve.switching.switcher import ModelSwitcher
from trunkline_inference.models.engines import Engine
from trunkline_inference.models.hardware import Device, Kind
from trunkline_inference.models.placement import Demand
from trunkline_protos.inference_pb2 import DescribeResponse
from trunkline_protos.switchboard_pb2 import LocalModel
from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.errors import StartupError

PROMISED, LOADED_CONTEXT = 4096, 8192


def prepared(name, size):
    demand = Demand(((Device(Kind.CPU, "CPU", None),),), 1, PROMISED, size)
    promise = DescribeResponse(model=name, context=PROMISED)
    return PreparedModel(Launch(name, name, Engine.LLAMA_CPP, ModelConfig()), demand, size, promise)


def open_gate():
    gate = asyncio.Event()
    gate.set()
    return gate


class Machine:
    def __init__(self, room, idle_seconds=None, **sizes):
        self.sizes, self.room = sizes, room
        self.running, self.log, self.broken, self.addresses = set(), [], set(), {}
        self.reports = {}
        self.may_load, self.may_stop = defaultdict(open_gate), defaultdict(open_gate)
        models = [prepared(name, size) for name, size in sizes.items()]
        self.switcher = ModelSwitcher(models, self._run, lambda _: room, idle_seconds)

    async def _run(self, model, _device_sets, report):
        name = model.launch.name
        self.running.add(name)
        self.log.append(f"+{name}")
        try:
            assert len(self.running) == 1 or sum(map(self.sizes.get, self.running)) <= self.room
            await asyncio.sleep(0)
            await self.may_load[name].wait()
            if name in self.broken:
                raise StartupError("Its file is damaged.")
            self.reports[name] = report
            report({self.addresses.get(name, name): DescribeResponse(model=name, context=LOADED_CONTEXT)})
            await asyncio.Future()
        finally:
            await asyncio.sleep(0)
            await self.may_stop[name].wait()
            self.running.remove(name)
            self.log.append(f"-{name}")

    def listening(self, commands):
        """Serves the switchboard at `address`. It looks for no models on this machine."""
        unseeing = replace(commands, config=Config(find_models=False))
        finder = ModelFinder(self.switcher, unseeing, 1, lambda: None)
        return service.listening(self.switcher, finder, Puller(commands), self.address, commands.folder)

    async def use(self, *names):
        for name in names:
            async with self.switcher.hold(name):
                assert name in self.running

    def state(self, name):
        [model] = [model for model in self.switcher.status().models if model.description.model == name]
        return LocalModel.State.Name(model.state).removeprefix("STATE_").lower()

    async def until(self, name, state):
        async with contextlib.aclosing(self.switcher.watch()) as changes:
            async for _ in changes:
                if self.state(name) == state:
                    return
