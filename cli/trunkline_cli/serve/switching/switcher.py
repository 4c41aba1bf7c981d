"""Decides which models are loaded.

Turns wait in one queue. The first turn whose model is not loaded decides which models are evicted. Those
drain: they finish their running turns and take no new ones. A model that has just loaded takes every turn
that waits for it. So a busy model cannot starve another, and none is unloaded before it has answered.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from trunkline_cli.models.launches import PreparedModel
from trunkline_inference.models.placement import DeviceSet, Resident, make_room
from trunkline_protos.inference_pb2 import DescribeResponse
from trunkline_protos.switchboard_pb2 import LocalModel, WatchResponse
from trunkline_runtime.errors import Overloaded, StartupError

# A failed load is not retried for this long, or a retrying client would keep evicting the models that work.
FAILURE_SECONDS = 30
MAX_WAITING = 256

# The workers that are ready, by address.
ReadyWorkers = dict[str, DescribeResponse]
# Runs a model's workers until it is cancelled, and reports each change. Raises once none is left.
RunWorkers = Callable[
    [PreparedModel, Sequence[DeviceSet], Callable[[ReadyWorkers], None]], Coroutine[Any, Any, None]
]
# The host memory for all models together, given those that are loaded.
HostBudget = Callable[[Sequence[PreparedModel]], int]

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Load:
    """One period in which a model is loaded, from its workers' start to their exit."""

    prepared: PreparedModel
    task: asyncio.Task[None]
    device_sets: Sequence[DeviceSet]
    ready: ReadyWorkers = field(default_factory=dict)
    has_been_ready: bool = False
    is_dismissed: bool = False  # by `unload`, by a reload, or for being idle
    is_draining: bool = False
    is_stopping: bool = False


@dataclass(eq=False)
class _Model:
    prepared: PreparedModel
    description: DescribeResponse
    load: _Load | None = None
    num_turns: int = 0
    last_used: float = 0.0
    idle_timer: asyncio.TimerHandle | None = None
    failure: str = ""
    failed_at: float = 0.0
    is_removed: bool = False  # by a reload; it is forgotten once its turns have finished

    @property
    def name(self) -> str:
        return self.prepared.launch.name


@dataclass(eq=False)
class _Turn:
    model: _Model
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    workers: Sequence[str] = ()


class ModelSwitcher:
    """Loads and unloads local models as turns ask for them."""

    def __init__(
        self,
        models: Sequence[PreparedModel],
        run: RunWorkers,
        host_budget: HostBudget,
        idle_seconds: float | None,
    ) -> None:
        self._models = {model.launch.name: _Model(model, model.expected_description) for model in models}
        self._run = run
        self._host_budget = host_budget
        self._idle_seconds = idle_seconds
        self._waiting: list[_Turn] = []
        self._has_served = not models
        self._is_closed = False
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[Sequence[str]]:
        """Keeps a model loaded for the block, and yields its workers' addresses. Raises StartupError."""
        model = self._models.get(name)
        if model is None or model.is_removed:
            raise StartupError(f"{name} is no longer served.")
        if model.failure and time.monotonic() - model.failed_at < FAILURE_SECONDS:
            raise StartupError(model.failure)
        if len(self._waiting) >= MAX_WAITING and _status(model).state != LocalModel.STATE_LOADED:
            raise Overloaded(f"{MAX_WAITING} requests already wait for a model to load.")
        turn = _Turn(model)
        self._waiting.append(turn)
        try:
            self._advance()
            await turn.answered.wait()
            if not turn.workers:
                raise StartupError(model.failure)
            yield turn.workers
        finally:
            if turn.workers:
                model.num_turns -= 1
                self._note_use(model)
            elif turn in self._waiting:
                self._waiting.remove(turn)
            self._advance()

    async def unload(self, names: Sequence[str]) -> list[str]:
        """Drains and unloads the models, and then returns the names of those that were loaded."""
        loads = {name: model.load for name in names if (model := self._models.get(name)) and model.load}
        for load in loads.values():
            load.is_dismissed = True
        self._advance()
        if loads:
            await asyncio.wait([load.task for load in loads.values()])
        return list(loads)

    @property
    def loaded(self) -> list[PreparedModel]:
        return [model.load.prepared for model in self._models.values() if model.load]

    @property
    def configured(self) -> list[PreparedModel]:
        return [m.prepared for m in self._models.values() if not (m.prepared.store or m.is_removed)]

    @property
    def found_names(self) -> list[str]:
        return [name for name, m in self._models.items() if m.prepared.store and not m.is_removed]

    def offer_found(self, models: Sequence[PreparedModel]) -> None:
        """Serves these found models, in place of the earlier ones."""
        current = {prepared.launch.name: prepared for prepared in models}
        for name in self.found_names:
            if name not in current:
                self._replace(self._models[name], None)
        for name, prepared in current.items():
            model = self._models.setdefault(name, _Model(prepared, prepared.expected_description))
            if model.prepared is not prepared or model.is_removed:
                self._replace(model, prepared)
        self._advance()

    def _replace(self, model: _Model, prepared: PreparedModel | None, is_stale: bool = True) -> None:
        """Gives a model another launch, or with None removes it. If it is stale, its workers drain."""
        model.is_removed = prepared is None
        if prepared:
            if model.prepared is not prepared and not model.load:
                model.description = prepared.expected_description
            model.prepared, model.failure = prepared, ""
        if model.load and is_stale:
            model.load.is_dismissed = True

    def reconfigure(
        self, models: Sequence[PreparedModel], stale: Collection[str], idle_seconds: float | None
    ) -> None:
        """Serves these models from now on. The workers of `stale` ones drain, and all others go on."""
        current = {}
        for prepared in models:
            name = prepared.launch.name
            current[name] = model = self._models.get(name) or _Model(prepared, prepared.expected_description)
            self._replace(model, prepared, is_stale=name in stale or bool(model.prepared.store))
        self._models = current | self._models
        self._idle_seconds = idle_seconds
        for name, model in self._models.items():
            if name not in current and not model.prepared.store:
                self._replace(model, None)
            self._restart_idle_timer(model)
        self._advance()

    async def close(self) -> None:
        """Stops all workers, without waiting for their turns."""
        self._is_closed = True
        if loads := [model.load for model in self._models.values() if model.load]:
            for load in loads:
                _stop(load)
            await asyncio.wait([load.task for load in loads])

    async def watch(self) -> AsyncIterator[WatchResponse]:
        last = None
        while True:
            changed = self._changed
            if (status := self.status()) != last:
                yield (last := status)
            await changed.wait()

    def status(self) -> WatchResponse:
        models = self._models.values()
        problems = [_problem(model) for model in models if not model.prepared.store]
        problem = problems[0] if problems and all(problems) else ""
        return WatchResponse(
            models=map(_status, models),
            problem=problem or ("" if self._has_served else "The first model is still loading."),
        )

    def _advance(self) -> None:
        """Admits turns, and starts and stops workers, as far as it can. Every change of state calls it."""
        if self._is_closed:
            return
        loads = {model: model.load for model in self._models.values() if model.load}
        leaving = {model for model, load in loads.items() if load.is_dismissed or load.is_stopping}
        # Models load one at a time, because an engine sizes its KV cache from the memory that is free.
        may_switch = all(load.has_been_ready for load in loads.values())
        for turn in list(self._waiting):
            load = turn.model.load
            if load and turn.model not in leaving:
                self._admit(turn, load)
            elif may_switch:
                may_switch = False
                leaving |= set() if load else self._switch_to(turn.model, loads, leaving)
        for model, load in loads.items():
            load.is_draining = model in leaving
            is_awaited = not load.has_been_ready and any(turn.model is model for turn in self._waiting)
            if load.is_draining and not (model.num_turns or is_awaited or load.is_stopping):
                logger.info("Unloading %s.", model.name)
                _stop(load)
        awaited = {turn.model for turn in self._waiting}
        self._models = {
            name: each
            for name, each in self._models.items()
            if not each.is_removed or each.load or each in awaited
        }
        self._changed.set()
        self._changed = asyncio.Event()

    def _admit(self, turn: _Turn, load: _Load) -> None:
        if load.ready:
            self._waiting.remove(turn)
            turn.workers = list(load.ready)
            turn.model.num_turns += 1
            turn.answered.set()

    def _switch_to(self, model: _Model, loads: dict[_Model, _Load], leaving: set[_Model]) -> set[_Model]:
        """Starts the model if there is room, and otherwise returns the models to evict."""
        order = sorted(
            loads, key=lambda m: (m not in leaving, not loads[m].is_draining, m.num_turns > 0, m.last_used)
        )
        residents = [
            Resident(each.name, loads[each].prepared.demand, loads[each].device_sets) for each in order
        ]
        host_budget = self._host_budget(self.loaded)
        device_sets, evicted = make_room(model.prepared.demand, residents, host_budget)
        if not evicted and not any(load.is_stopping for load in loads.values()):
            logger.info("Loading %s.", model.name)
            task = asyncio.create_task(
                self._run(model.prepared, device_sets, lambda now: self._report(model, now))
            )
            task.add_done_callback(lambda _: self._end(model, task))
            model.load, model.failure = _Load(model.prepared, task, device_sets), ""
        return {self._models[resident.name] for resident in evicted}

    def _report(self, model: _Model, ready: ReadyWorkers) -> None:
        load = model.load
        assert load
        is_first, load.ready = not load.has_been_ready, dict(ready)
        if ready:
            model.description = min(ready.values(), key=lambda worker: worker.context)
        if ready and is_first:
            load.has_been_ready = self._has_served = True
            self._note_use(model)
            for turn in [turn for turn in self._waiting if turn.model is model and not load.is_stopping]:
                self._admit(turn, load)
        self._advance()

    def _end(self, model: _Model, task: asyncio.Task[None]) -> None:
        is_outdated = model.load is not None and model.load.prepared is not model.prepared
        model.load = None
        if is_outdated:
            model.description = model.prepared.expected_description
        # The next load may find less memory than this one did.
        model.description.context = min(
            model.description.context, model.prepared.expected_description.context
        )
        if not task.cancelled() and task.exception() and not is_outdated:
            model.failure = f"Cannot run {model.name}. {task.exception()}"
            model.failed_at = time.monotonic()
            if self._has_served:  # otherwise `serve` ends with it
                logger.error("%s", model.failure)
            for turn in [turn for turn in self._waiting if turn.model is model]:
                self._waiting.remove(turn)
                turn.answered.set()
        self._advance()

    def _note_use(self, model: _Model) -> None:
        model.last_used = time.monotonic()
        self._restart_idle_timer(model)

    def _restart_idle_timer(self, model: _Model) -> None:
        if model.idle_timer:
            model.idle_timer.cancel()
        if self._idle_seconds and model.load and model.load.has_been_ready:
            loop = asyncio.get_running_loop()
            model.idle_timer = loop.call_later(self._idle_seconds, self._dismiss_if_idle, model, model.load)

    def _dismiss_if_idle(self, model: _Model, load: _Load) -> None:
        if not model.num_turns:
            load.is_dismissed = True
            self._advance()


def _stop(load: _Load) -> None:
    # A second cancellation would cut short the workers' time to save.
    if not load.is_stopping:
        load.is_stopping = True
        load.task.cancel()


def _problem(model: _Model) -> str:
    load = model.load
    is_restarting = load and load.has_been_ready and not (load.ready or load.is_stopping)
    return f"The inference worker for {model.name} is restarting." if is_restarting else model.failure


def _status(model: _Model) -> LocalModel:
    load = model.load
    if load is None:
        state = LocalModel.STATE_FAILED if model.failure else LocalModel.STATE_UNLOADED
    elif load.is_stopping:
        state = LocalModel.STATE_UNLOADING
    elif load.is_draining:
        state = LocalModel.STATE_DRAINING
    else:
        state = LocalModel.STATE_LOADED if load.ready else LocalModel.STATE_LOADING
    return LocalModel(
        description=model.description,
        state=state,
        workers=load.ready if load and not load.is_stopping else (),
        failure=model.failure,
        store=model.prepared.store,
        weight_bytes=model.prepared.weight_bytes,
        host_bytes=model.prepared.demand.host_bytes,
        lacks_workers=bool(
            load and load.has_been_ready and not load.is_stopping and len(load.ready) < len(load.device_sets)
        ),
    )
