"""Models that load on demand, through the switchboard: the model-switching service of `trunkline serve`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeVar

from trunkline_edge.core.errors import Relayed, Report
from trunkline_edge.core.grpc_channel import PROBE_INTERVAL_SECONDS, ServiceChannel
from trunkline_edge.core.hosted_tools import hosted_types
from trunkline_edge.telemetry.request_context import current_context
from trunkline_edge.workers.client import Worker
from trunkline_edge.workers.failover import ReplicatedModel
from trunkline_edge.workers.router import Router
from trunkline_protos.conversation_pb2 import Conversation, Event
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_protos.switchboard_pb2 import FindRequest, HoldRequest, LocalModel, UnloadRequest, WatchRequest
from trunkline_protos.switchboard_pb2_grpc import SwitchboardStub
from trunkline_runtime.config import Config
from trunkline_runtime.errors import TrunklineError, Unavailable
from trunkline_runtime.model_tasks import check_task
from trunkline_runtime.rpc import errors_from_statuses

# Asking again at once would give the same answer.
_LOAD_FAILURE = Report(503, "model_load_failed", headers={"x-should-retry": "false"})
_STATUS_LAG_SECONDS = 5

_T = TypeVar("_T")


class Switchboard:
    """The edge's gRPC client for the switchboard, with the workers of the models that it has loaded."""

    def __init__(self, address: str, config: Config) -> None:
        self.connection = ServiceChannel("switchboard", address, config)
        self.models: dict[str, LocalModel] = {}
        # Why the stored models that are not among them cannot run.
        self.refusals: Mapping[str, str] = {}
        self.has_answered = asyncio.Event()
        self._changed = asyncio.Event()
        self._stub = SwitchboardStub(self.connection.channel)
        self._config = config
        # Workers by address. Only running ones are watched, so an unloaded model costs nothing.
        self._workers: dict[str, Worker] = {}
        self._watchers: dict[Worker, asyncio.Task[None]] = {}

    @property
    def problem(self) -> str | None:
        """Why no model can answer, or None if one can. The edge may see a worker fail before `serve` does."""
        problems = [_problem(self.workers_of(name)) for name, m in self.models.items() if not m.store]
        return self.connection.problem or (problems[0] if problems and all(problems) else None)

    async def watch(self) -> None:
        """Keeps `models` and the channel's `problem` current. That is also set while no model can answer."""
        while True:
            try:
                with errors_from_statuses(self.connection.service):
                    async for status in self._stub.Watch(WatchRequest(), metadata=self.connection.metadata):
                        self.models = {model.description.model: model for model in status.models}
                        self.connection.problem = status.problem or None
                        self.has_answered.set()
                        self._changed.set()
                        self._changed = asyncio.Event()
                        self._watch_only(self.workers())
            except TrunklineError as error:
                self.connection.problem = str(error)
                self.has_answered.clear()
            await asyncio.sleep(PROBE_INTERVAL_SECONDS)

    async def find(self, wanted: str, timeout: float | None) -> None:
        """Has `serve` look through the stores. If that fails or takes too long, `models` is as it was."""
        with contextlib.suppress(TrunklineError, TimeoutError), errors_from_statuses(self.connection.service):
            request = FindRequest(model=wanted)
            answer = await self._stub.Find(request, metadata=self.connection.metadata, timeout=timeout)
            self.refusals = dict(answer.refusals)
            async with asyncio.timeout(_STATUS_LAG_SECONDS):
                while not self.models.keys() >= set(answer.models):
                    await self._changed.wait()

    def workers(self) -> list[Worker]:
        return [worker for name in self.models for worker in self.workers_of(name)]

    def workers_of(self, name: str) -> list[Worker]:
        model = self.models.get(name, LocalModel())  # a reload may have removed it
        return [self._worker(name, address) for address in model.workers]

    def is_restarting(self, name: str, workers: Sequence[Worker]) -> bool:
        """Whether one of a model's workers is expected. A load is waited for, since `serve` watches it."""
        model = self.models.get(name, LocalModel())
        if model.failure or not self.has_answered.is_set():
            return False
        is_loading = not model.workers and model.state in (
            LocalModel.STATE_LOADING,
            LocalModel.STATE_DRAINING,
        )
        return is_loading or any(worker.connection.is_restarting for worker in workers)

    @contextlib.asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[Sequence[Worker]]:
        """Waits until the model is loaded, and keeps it so for the block."""
        call = self._stub.Hold(HoldRequest(model=name), metadata=self.connection.metadata)
        try:
            with errors_from_statuses(self.connection.service):
                answer = await self._unless_crashed(name, anext(aiter(call), None))
            if answer is None:
                raise Unavailable("The server is shutting down.")
            if answer.failure:
                raise Relayed(answer.failure, _LOAD_FAILURE)
            workers = [self._worker(name, address) for address in answer.workers]
            self._watch(workers)
            yield workers
        finally:
            call.cancel()

    async def _unless_crashed(self, name: str, answer: Awaitable[_T]) -> _T:
        """A route with another model left waits for a load, but not for the restart after a crash."""
        if not current_context().has_fallback:
            return await answer
        answering = asyncio.ensure_future(answer)
        try:
            while not (await asyncio.wait([answering], timeout=PROBE_INTERVAL_SECONDS))[0]:
                if (model := self.models.get(name, LocalModel())).lacks_workers and not model.workers:
                    raise Unavailable(f"The inference worker for {name} is restarting.")
            return answering.result()
        finally:
            answering.cancel()

    async def unload(self, names: Sequence[str]) -> Sequence[str]:
        with errors_from_statuses(self.connection.service):
            return (
                await self._stub.Unload(UnloadRequest(models=names), metadata=self.connection.metadata)
            ).models

    async def close(self) -> None:
        watchers = list(self._watchers.values())
        self._watch_only([])
        await asyncio.gather(*watchers, return_exceptions=True)
        for worker in self._workers.values():
            await worker.close()
        await self.connection.channel.close()

    def _watch(self, workers: Sequence[Worker]) -> None:
        for worker in workers:
            if worker not in self._watchers:
                self._watchers[worker] = asyncio.create_task(worker.watch())
                worker.connection.expect()

    def _watch_only(self, workers: Sequence[Worker]) -> None:
        self._watch(workers)
        for worker in self._watchers.keys() - workers:
            self._watchers.pop(worker).cancel()

    def _worker(self, name: str, address: str) -> Worker:
        if address not in self._workers:
            self._workers[address] = Worker(address, self._config, name)
        return self._workers[address]


def _problem(workers: Sequence[Worker]) -> str | None:
    problems = [worker.connection.problem for worker in workers]
    return problems[0] if problems and all(problems) else None


_Batches = asyncio.Queue[Sequence[Event] | TrunklineError | None]


@dataclass(frozen=True)
class SwitchedModel:
    """A Model that is loaded on demand, and kept loaded while a turn runs."""

    switchboard: Switchboard
    router: Router
    name: str
    affinity: str | None

    def left_out(self, conversation: Conversation) -> Set[str]:
        return hosted_types(conversation)

    async def count_tokens(self, request: GenerateRequest) -> int:
        async with self.switchboard.hold(self.name) as workers:
            return await self._replicas(workers).count_tokens(request)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        """Buffers the turn's events. Otherwise a stalled client would keep other models from loading."""
        # This comes before the load, which might evict another model in vain.
        check_task(self.switchboard.models[self.name].description, request.conversation)
        batches: _Batches = asyncio.Queue()
        reading = asyncio.create_task(self._read(request, batches))
        try:
            while (batch := await batches.get()) is not None:
                if isinstance(batch, TrunklineError):
                    raise batch
                yield batch
            await reading
        finally:
            reading.cancel()

    def _replicas(self, held: Sequence[Worker]) -> ReplicatedModel:
        def workers() -> list[Worker]:
            """The switchboard's status may lag behind the hold, and later lists replacements."""
            return list(dict.fromkeys([*held, *self.switchboard.workers_of(self.name)]))

        def is_restarting() -> bool:
            return self.switchboard.is_restarting(self.name, workers())

        return ReplicatedModel(self.router, self.name, workers, self.affinity, is_restarting)

    async def _read(self, request: GenerateRequest, batches: _Batches) -> None:
        try:
            async with (
                self.switchboard.hold(self.name) as workers,
                contextlib.aclosing(self._replicas(workers).generate(request)) as turn,
            ):
                async for batch in turn:
                    batches.put_nowait(batch)
        except TrunklineError as error:
            batches.put_nowait(error)
        finally:
            batches.put_nowait(None)
