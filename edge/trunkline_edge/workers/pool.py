"""Finds local models by name, among standalone workers and the switchboard's on-demand models."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path

from trunkline_edge.core.errors import UnknownModel, quoted
from trunkline_edge.core.grpc_channel import ServiceChannel
from trunkline_edge.core.interfaces import Model
from trunkline_edge.workers.client import Worker
from trunkline_edge.workers.discovery import WorkerGroup
from trunkline_edge.workers.failover import ReplicatedModel
from trunkline_edge.workers.on_demand import Switchboard, SwitchedModel
from trunkline_edge.workers.router import Router, conversation_key
from trunkline_protos.conversation_pb2 import Conversation
from trunkline_protos.inference_pb2 import DescribeResponse, StatsResponse
from trunkline_protos.switchboard_pb2 import LocalModel
from trunkline_runtime.config import Config, ModelConfig
from trunkline_runtime.errors import InvalidRequest, Unavailable
from trunkline_runtime.files import read_text
from trunkline_runtime.reloading import SharedResources
from trunkline_runtime.tasks import in_background

# Whether the caller's key may use a model. An error names no other.
MayUse = Callable[[str], bool]
# A found model answers without its tag too, as Ollama's and the hub's do.
_IMPLIED_TAGS = ("", ":latest", ":Q4_K_M")


def _any_model(name: str) -> bool:
    return True


class WorkerPool:
    def __init__(
        self,
        groups: Sequence[WorkerGroup],
        switchboard: Switchboard | None,
        configured: Mapping[str, ModelConfig],
        router: Router,
    ) -> None:
        self._groups = groups
        self._router = router
        self.switchboard = switchboard
        self._configured = configured
        self._aliases = {alias: name for name, model in configured.items() for alias in model.aliases}
        self._instructions = {
            name: read_text(Path(model.instructions_file))
            for name, model in configured.items()
            if model.workers and model.instructions_file
        }

    @property
    def is_empty(self) -> bool:
        return not (self._groups or self._switched)

    @property
    def _workers(self) -> list[Worker]:
        """The standalone workers, which the switchboard does not manage."""
        return [worker for group in self._groups for worker in group.workers]

    @property
    def _names(self) -> list[str]:
        names = [*(worker.name for worker in self._workers), *(group.name for group in self._groups)]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def _has_unnamed(self) -> bool:
        return not all(group.is_named for group in self._groups)

    @property
    def _switched(self) -> Mapping[str, LocalModel]:
        """The configured models that load on demand."""
        return {name: model for name, model in self._on_demand.items() if not model.store}

    @property
    def _on_demand(self) -> Mapping[str, LocalModel]:
        """Those, and the ones that `serve` has found on disk."""
        return self.switchboard.models if self.switchboard else {}

    def found(self) -> list[DescribeResponse]:
        return [model.description for model in self._on_demand.values() if model.store]

    async def look_for_models(self, timeout: float | None = None) -> None:
        if self.switchboard:
            await self.switchboard.find("", timeout)

    async def full_name(self, name: str, may_use: MayUse = _any_model) -> str:
        """The name of the found model that a client means, if there is one, and otherwise its own word."""
        if not (name and self.switchboard) or self.serves(name):
            return name
        names = [name + tag for tag in _IMPLIED_TAGS if may_use(name + tag)]
        # A model that is not loaded may have been replaced or deleted.
        if names and not any(self._on_demand.get(each, LocalModel()).workers for each in names):
            await self.switchboard.find(name, None)
        known = {*self._on_demand, *self.switchboard.refusals}
        return next((each for each in names if each in known), name)

    def problem(self) -> str | None:
        """Why no model can answer, or None if one can."""
        problems = [self.switchboard.problem] if self.switchboard and self._switched else []
        problems += [group.problem for group in self._groups]
        if not problems:
            return "No model is configured."
        return problems[0] if all(problems) else None

    def warnings(self) -> list[str]:
        """What is wrong with some of the workers. `/health` needs no key, so no model is named."""
        is_down = not all(worker.is_up for worker in self._all_workers())
        is_down |= any(model.lacks_workers for model in self._switched.values())
        has_failed = any(model.failure for model in self._switched.values())
        found = {"An inference worker is down.": is_down, "A local model has failed to load.": has_failed}
        return [warning for warning, holds in found.items() if holds]

    def descriptions(self) -> list[DescribeResponse]:
        """One description for each name and alias, with the smallest context among its workers."""
        models = self._described()
        # Codex looks a model up in the catalog under the very name that it was given.
        for alias, name in self._aliases.items():
            if name in models:
                models[alias] = renamed(models[name], alias)
        return list(models.values())

    def states(self) -> list[LocalModel]:
        """Each model's load state, without aliases.

        A standalone model is "loading" while no worker answers.
        """
        described, states = self._described(), dict(self._on_demand)
        up = {worker.name for worker in self._workers if worker.is_up}
        for name in self._names:
            state = LocalModel.STATE_LOADED if name in up else LocalModel.STATE_LOADING
            description = described.get(name, DescribeResponse(model=name))
            states.setdefault(name, LocalModel(description=description, state=state))
        return sorted(states.values(), key=lambda model: bool(model.store))

    def aliases(self, name: str) -> Sequence[str]:
        return self._configured.get(name, ModelConfig()).aliases

    async def follow_loads(self) -> None:
        await self._router.follow(self._all_workers)

    def _all_workers(self) -> list[Worker]:
        return [*(self.switchboard.workers() if self.switchboard else ()), *self._workers]

    def connections(self) -> dict[str, ServiceChannel]:
        """The channel to each worker, by its label."""
        return {worker.label: worker.connection for worker in self._all_workers()}

    async def stats(self) -> dict[str, StatsResponse]:
        """The statistics of each worker that answers, by its label."""
        workers = self._all_workers()
        answers = await asyncio.gather(*(worker.stats() for worker in workers), return_exceptions=True)
        return {
            worker.label: answer
            for worker, answer in zip(workers, answers, strict=True)
            if isinstance(answer, StatsResponse)
        }

    def serves(self, name: str) -> bool:
        """Whether the name may be a configured local model's. A found one yields to the upstreams.

        Any name may while some worker has not reported its own.
        """
        is_known = name in self._configured or name in self._aliases or name in self._switched
        return is_known or self._has_unnamed or name in self._names

    def model(self, name: str, affinity: str | None, may_use: MayUse = _any_model) -> Model:
        name = self._aliases.get(name, name)
        if self.switchboard and name in self._on_demand:
            return SwitchedModel(self.switchboard, self._router, name, affinity)
        self._check_served(name, may_use)

        def workers() -> list[Worker]:
            return [worker for worker in self._workers if worker.name == name]

        def is_restarting() -> bool:
            return any(worker.connection.is_restarting for worker in workers())

        return ReplicatedModel(self._router, name, workers, affinity, is_restarting)

    def running(self) -> list[Worker]:
        return [worker for worker in self._all_workers() if worker.is_up]

    def next_for(self, name: str, conversation: Conversation, affinity: str | None) -> Worker | None:
        """The running worker that the conversation's next turn would go to. It loads no model."""
        name = self._aliases.get(name, name)
        workers = [worker for worker in self.running() if worker.name == name]
        return (
            self._router.choose(conversation_key(name, conversation, affinity), workers) if workers else None
        )

    def loads_on_demand(self, name: str) -> bool:
        return name in self._on_demand

    async def load(self, name: str) -> str:
        """Loads a model as a request for it would, and gives its own name."""
        name = self._switched_name(await self.full_name(name))
        assert self.switchboard
        async with self.switchboard.hold(name):
            return name

    async def unload(self, name: str | None) -> Sequence[str]:
        """Unloads one model, or all. Gives the names of those that were loaded."""
        names = list(self._on_demand) if name is None else [self._switched_name(await self.full_name(name))]
        return await self.switchboard.unload(names) if self.switchboard else []

    def _switched_name(self, name: str) -> str:
        name = self._aliases.get(name, name)
        if name not in self._on_demand:
            self._check_served(name, _any_model)
            raise InvalidRequest(
                f"{quoted(name)} runs on workers that were started on their own. Start or stop those."
            )
        return name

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

    def _check_served(self, name: str, may_use: MayUse) -> None:
        if name in self._names:
            return
        if self.switchboard and (refusal := self.switchboard.refusals.get(name)):
            raise UnknownModel(refusal)
        names = filter(may_use, dict.fromkeys([*self._on_demand, *self._names]))
        served = f"The local models are: {', '.join(names) or 'none'}."
        if name and self._has_unnamed:
            raise Unavailable(f"{quoted(name)} is not served yet, and a worker is still starting. {served}")
        raise UnknownModel(
            f"There is no model {quoted(name)}. {served}" if name else f"Name a `model`. {served}"
        )


def renamed(description: DescribeResponse, name: str) -> DescribeResponse:
    return _changed(description, DescribeResponse(model=name))


def _changed(description: DescribeResponse, changes: DescribeResponse) -> DescribeResponse:
    merged = DescribeResponse()
    merged.MergeFrom(description)
    merged.MergeFrom(changes)
    return merged


@contextlib.asynccontextmanager
async def _watched_group(
    address: str, config: Config, name: str | None, context: int | None
) -> AsyncIterator[WorkerGroup]:
    group = WorkerGroup(address, config, name, context)
    async with in_background(group.watch()):
        yield group


@contextlib.asynccontextmanager
async def _watched_switchboard(address: str, config: Config) -> AsyncIterator[Switchboard]:
    """Yields it once it has listed its models, so that none is routed to an upstream."""
    switchboard = Switchboard(address, config)
    try:
        async with in_background(switchboard.watch()):
            await switchboard.has_answered.wait()
            yield switchboard
    finally:
        await switchboard.close()


@contextlib.asynccontextmanager
async def _new_router() -> AsyncIterator[Router]:
    yield Router()


@contextlib.asynccontextmanager
async def connected_workers(
    config: Config,
    addresses: Sequence[str],
    switchboard_address: str | None,
    shared: SharedResources | None = None,
) -> AsyncIterator[WorkerPool]:
    """The pools of one `shared` have the same connections, and know which worker has which prefix."""
    shared = shared or SharedResources()
    channels = Config(state_dir=config.state_dir, services=config.services)
    places: list[tuple[str, str | None, int | None]] = [(address, None, None) for address in addresses]
    places += [(model.workers, name, model.context) for name, model in config.models.items() if model.workers]
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        groups = [await enter(shared.using(_watched_group, at, channels, *rest)) for at, *rest in places]
        switchboard = None
        if switchboard_address:
            switchboard = await enter(shared.using(_watched_switchboard, switchboard_address, channels))
        pool = WorkerPool(groups, switchboard, config.models, await enter(shared.using(_new_router)))
        async with in_background(pool.follow_loads()):
            yield pool
