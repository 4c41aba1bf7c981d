"""Failover between a model's workers. A turn that loses its worker moves, or waits for a restart."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence, Set
from contextlib import aclosing
from dataclasses import dataclass
from typing import Protocol

from trunkline_edge.core.grpc_channel import PROBE_INTERVAL_SECONDS
from trunkline_edge.core.hosted_tools import hosted_types
from trunkline_edge.telemetry.generations import metered
from trunkline_edge.telemetry.request_context import current_context
from trunkline_edge.workers.router import Destination, Router, conversation_key
from trunkline_protos.conversation_pb2 import Conversation, Event
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import Draining, Overloaded, TrunklineError, Unavailable

# A request that crashes its worker must not go on to crash all of them, or one again and again.
MAX_TRIES = 4
MAX_TRIES_PER_WORKER = 2
RETRY_SECONDS = 0.5
# A turn that is under way waits this many rounds for a place in another worker's queue.
MAX_FULL_ROUNDS = 60
# A route with another model left waits only as long as a worker that has just started may take to connect.
MAX_WAIT_BEFORE_FALLBACK_SECONDS = 3


class Replica(Destination, Protocol):
    def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]: ...

    async def count_tokens(self, request: GenerateRequest) -> int: ...


@dataclass(frozen=True)
class ReplicatedModel:
    """A Model over all the workers that serve one name. The router picks a worker for each try."""

    router: Router
    name: str
    # It is called for each try, since workers come and go during a request.
    workers: Callable[[], Sequence[Replica]]
    affinity: str | None
    # Whether a worker that is down is expected back.
    is_restarting: Callable[[], bool] = lambda: False

    def left_out(self, conversation: Conversation) -> Set[str]:
        return hosted_types(conversation)

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        return metered(self.name, request, lambda _: self._generate(request))

    async def _generate(self, request: GenerateRequest) -> AsyncGenerator[Sequence[Event], None]:
        """Each worker that takes the turn before its first output sends its own `accepted`."""
        tries, delivered = _Tries(self, request), _Delivered(request)
        while True:
            worker = await tries.next_worker()
            if request.conversation_key:
                self.router.note_turn(request.conversation_key, worker.load)
            try:
                with worker.load.counted():
                    async with aclosing(worker.generate(request)) as batches:
                        async for batch in batches:
                            if events := delivered.add(batch):
                                yield events
                return
            except (Unavailable, Overloaded) as error:
                if delivered.is_whole:
                    return
                if not delivered.can_resume:
                    raise
                tries.note_failure(worker, error)

    async def count_tokens(self, request: GenerateRequest) -> int:
        tries = _Tries(self, request)
        while True:
            worker = await tries.next_worker()
            try:
                with worker.load.counted():
                    return await worker.count_tokens(request)
            except Unavailable as error:
                tries.note_failure(worker, error)


class _Delivered:
    """What a turn's client has got. It keeps the request's `resume_from` at that point."""

    def __init__(self, request: GenerateRequest) -> None:
        self.can_resume = True
        self.is_whole = False
        request.ClearField("resume_from")
        request.resume_from.SetInParent()
        self._point = request.resume_from

    def add(self, batch: Sequence[Event]) -> list[Event]:
        """Returns the events that are for the client."""
        events = []
        for event in batch:
            kind = event.WhichOneof("kind")
            if kind == "resume_point":
                self._point.MergeFrom(event.resume_point)
                self.can_resume = True
            elif kind == "progress":
                events.append(event)
            elif kind != "accepted":
                self.can_resume, self.is_whole = False, kind == "finish"
                events.append(event)
            elif not self._point.tokens:
                events.append(event)
            elif not event.accepted.resumes:
                raise Unavailable("The turn's worker was lost, and another worker is too old to carry it on.")
        return events


class _Tries:
    """Picks one request's workers: those that are up in turn, and again while any other restarts."""

    def __init__(self, model: ReplicatedModel, request: GenerateRequest) -> None:
        self._model = model
        self._request = request
        self._tried_this_round: list[Replica] = []
        self._losses: Counter[Replica] = Counter()
        self._latest: TrunklineError | None = None
        self._full: Overloaded | None = None
        self._num_full_rounds = 0
        self._waiting_since: float | None = None

    def note_failure(self, worker: Replica, error: TrunklineError) -> None:
        self._tried_this_round.append(worker)
        self._losses[worker] += not isinstance(error, Overloaded | Draining)
        self._latest = error
        if isinstance(error, Overloaded):
            self._full = error

    async def next_worker(self) -> Replica:
        """Raises the error for the client once there is none to try or to wait for."""
        if isinstance(self._latest, Unavailable):
            await asyncio.sleep(PROBE_INTERVAL_SECONDS)  # so that the channel notices the loss too
        while self._losses.total() < MAX_TRIES:
            workers = self._model.workers()
            usable = [worker for worker in workers if self._losses[worker] < MAX_TRIES_PER_WORKER]
            untried = [worker for worker in usable if worker.is_up and worker not in self._tried_this_round]
            if untried and len(self._tried_this_round) < MAX_TRIES:
                return self._choose(untried, len(workers))
            if (workers and not usable) or not (self._waits_for_a_restart() or self._waits_for_a_place()):
                if usable and not self._latest:
                    return self._choose(usable, len(workers))  # it may be back, or give the cause
                break
            # Looking for a worker that is up costs nothing, but each try sends the whole conversation.
            await asyncio.sleep(RETRY_SECONDS if self._tried_this_round else PROBE_INTERVAL_SECONDS)
            self._tried_this_round.clear()
        if self._full and self._request.resume_from.tokens:
            # Callers take a full queue to mean that there was no output.
            raise Unavailable("The turn's inference worker was lost, and the others are full.")
        raise self._full or self._latest or Unavailable("The model has no worker at the moment.")

    def _waits_for_a_restart(self) -> bool:
        self._waiting_since = self._waiting_since or time.monotonic()
        is_long = time.monotonic() - self._waiting_since >= MAX_WAIT_BEFORE_FALLBACK_SECONDS
        return self._model.is_restarting() and not (is_long and current_context().has_fallback)

    def _waits_for_a_place(self) -> bool:
        self._num_full_rounds += 1
        return (
            bool(self._full and self._request.resume_from.tokens) and self._num_full_rounds <= MAX_FULL_ROUNDS
        )

    def _choose(self, candidates: Sequence[Replica], num_workers: int) -> Replica:
        model, request = self._model, self._request
        if num_workers > 1 and not request.conversation_key:
            request.conversation_key = conversation_key(model.name, request.conversation, model.affinity)
        return model.router.choose(request.conversation_key, candidates)
