"""The local models by name: those of workers that run on their own, and those of the switchboard."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from trunkline_edge.errors import UnknownModel, quoted
from trunkline_edge.seams import Model
from trunkline_edge.switchboard import Switchboard, SwitchedModel
from trunkline_edge.workers import Replicas, Worker
from trunkline_protos.inference_pb2 import DescribeResponse, StatsResponse
from trunkline_protos.switchboard_pb2 import LocalModel
from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.errors import InvalidRequest, Unavailable
from trunkline_runtime.files import read_text


class WorkerPool:
    def __init__(
        self,
        workers: Sequence[Worker],
        switchboard: Switchboard | None,
        configured: Mapping[str, ModelConfig],
    ) -> None:
        self._workers = workers
        self._switchboard = switchboard
        self._configured = configured
        self._aliases = {alias: name for name, model in configured.items() for alias in model.aliases}
        self._instructions = {
            name: read_text(Path(model.instructions_file))
            for name, model in configured.items()
            if model.workers and model.instructions_file
        }

    @property
    def is_empty(self) -> bool:
        return not (self._workers or self._switchboard)

    @property
    def _switched(self) -> Mapping[str, LocalModel]:
        return self._switchboard.models if self._switchboard else {}

    def problem(self) -> str | None:
        """Why no model can answer, or None if one can."""
        problems = [peer.link.problem for peer in (self._switchboard, *self._workers) if peer]
        if not problems:
            return "No model is configured."
        return problems[0] if all(problems) else None

    def descriptions(self) -> list[DescribeResponse]:
        """One for each name, with the context that all of its workers can hold."""
        models = self._described()
        # Codex looks a model up in the catalog under the very name that it was given.
        for alias, name in self._aliases.items():
            if name in models:
                models[alias] = _changed(models[name], DescribeResponse(model=alias))
        return list(models.values())

    def states(self) -> list[LocalModel]:
        """Without the aliases. A model on workers of its own counts as loading while none answers."""
        described, states = self._described(), dict(self._switched)
        for worker in self._workers:
            if name := worker.name:
                description = described.get(name, DescribeResponse(model=name))
                loading = LocalModel(description=description, state=LocalModel.STATE_LOADING)
                state = states.setdefault(name, loading)
                if state is not self._switched.get(name) and not worker.link.problem:
                    state.state = LocalModel.STATE_LOADED
        return list(states.values())

    def aliases(self, name: str) -> Sequence[str]:
        return self._configured.get(name, ModelConfig()).aliases

    async def stats(self) -> dict[str, StatsResponse]:
        """By label, of the workers that answer."""
        workers = [*(self._switchboard.workers() if self._switchboard else ()), *self._workers]
        answers = await asyncio.gather(*(worker.stats() for worker in workers), return_exceptions=True)
        return {
            worker.label: answer
            for worker, answer in zip(workers, answers, strict=True)
            if isinstance(answer, StatsResponse)
        }

    def serves(self, name: str) -> bool:
        """Whether the name is a local model's, or may be: until a worker has said its own, any name may."""
        is_known = name in self._configured or name in self._aliases or name in self._switched
        return is_known or any(worker.name in (name, None) for worker in self._workers)

    def model(self, name: str, affinity: str | None) -> Model:
        name = self._aliases.get(name, name)
        if self._switchboard and name in self._switched:
            return SwitchedModel(self._switchboard, name, affinity)
        return Replicas(self._workers_of(name), affinity)

    async def unload(self, name: str | None) -> Sequence[str]:
        """Unloads one model, or all. Gives the names of those that were loaded."""
        name = name and self._aliases.get(name, name)
        if name is not None and name not in self._switched and self._workers_of(name):
            raise InvalidRequest(
                f"{quoted(name)} runs on workers that were started on their own. Stop those."
            )
        names = list(self._switched) if name is None else [name]
        return await self._switchboard.unload(names) if self._switchboard else []

    def _described(self) -> dict[str, DescribeResponse]:
        models = {name: model.description for name, model in self._switched.items()}
        for worker in self._workers:
            if described := worker.description:
                name = described.model
                described = _changed(
                    described, DescribeResponse(instructions=self._instructions.get(name, ""))
                )
                models[name] = min(models.get(name, described), described, key=lambda model: model.context)
        return models

    def _workers_of(self, name: str) -> Sequence[Worker]:
        if workers := [worker for worker in self._workers if worker.name == name]:
            return workers
        names = dict.fromkeys([*self._switched, *(worker.name for worker in self._workers)])
        served = f"The models served are: {', '.join(filter(None, names)) or 'none'}."
        if name and None in names:
            raise Unavailable(f"{quoted(name)} is not served yet, and a worker is still starting. {served}")
        raise UnknownModel(
            f"There is no model {quoted(name)}. {served}" if name else f"Name a `model`. {served}"
        )


def _changed(description: DescribeResponse, changes: DescribeResponse) -> DescribeResponse:
    merged = DescribeResponse()
    merged.MergeFrom(description)
    merged.MergeFrom(changes)
    return merged


@contextlib.asynccontextmanager
async def connected_workers(
    config: Config, addresses: Sequence[str], switchboard_address: str | None
) -> AsyncIterator[WorkerPool]:
    """It begins once the switchboard has named its models, so that none is taken for an upstream's."""
    state_dir = config.state_path
    workers = [Worker(address, state_dir) for address in addresses]
    workers += [
        Worker(model.workers, state_dir, name, model.context)
        for name, model in config.models.items()
        if model.workers
    ]
    switchboard = Switchboard(switchboard_address, state_dir) if switchboard_address else None
    peers = [peer for peer in (switchboard, *workers) if peer]
    watchers = [asyncio.create_task(peer.watch()) for peer in peers]
    try:
        if switchboard:
            await switchboard.has_answered.wait()
        yield WorkerPool(workers, switchboard, config.models)
    finally:
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)
        for peer in peers:
            await peer.close()
