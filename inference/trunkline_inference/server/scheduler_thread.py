"""Runs the scheduler on a thread of its own, and streams each turn's events to the event loop."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import queue
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from trunkline_inference.core.backend import Backend, abilities_of
from trunkline_inference.core.sequence import SequenceState
from trunkline_inference.kv_cache.disk_cache import DiskCache
from trunkline_inference.models.host import free_host_bytes
from trunkline_inference.scheduler.idle_prefill import MAX_FORECASTS
from trunkline_inference.scheduler.scheduler import Scheduler
from trunkline_inference.server.idle_gate import IdleGate
from trunkline_inference.server.tenant_quotas import TenantQuotas
from trunkline_inference.turn.processor import Prepared, TurnProcessor
from trunkline_inference.turn.progress_reports import ProgressReports
from trunkline_inference.turn.resuming import ResumePoints
from trunkline_protos.conversation_pb2 import Accepted, Event, ResumePoint
from trunkline_protos.inference_pb2 import GenerateRequest, StatsResponse
from trunkline_runtime.config.services import DEFAULT_SERVICES
from trunkline_runtime.errors import TrunklineError, Unavailable
from trunkline_runtime.watchdog.heartbeats import watched

_Progress = list[Event] | TrunklineError


def _default_swapped_bytes() -> int:
    return min(16 * 2**30, free_host_bytes() // 4)


@dataclass(frozen=True)
class WorkerLimits:
    """How many requests, and how much host memory and disk, a worker may take."""

    max_requests: int = 256  # running and waiting together
    max_swapped_bytes: int = field(default_factory=_default_swapped_bytes)
    # The cap is for all workers that share a state folder. None follows the disk's free space; 0 keeps
    # nothing.
    max_disk_bytes: int | None = None


@dataclass(eq=False)
class _Stream:
    """One turn's undelivered events, on the event loop. A slow client gets its deltas merged."""

    merges_deltas: bool
    # Set if the caller wants resume points. Only the scheduler's thread uses it.
    points: ResumePoints | None = None
    reports: ProgressReports | None = None
    events: list[Event] = field(default_factory=list)
    error: TrunklineError | None = None
    ready: asyncio.Event = field(default_factory=asyncio.Event)

    def add(self, progress: _Progress) -> None:
        if isinstance(progress, TrunklineError):
            self.error = progress
        else:
            self.events += progress
        self.ready.set()

    async def take(self) -> list[Event]:
        if self.error is None:
            await self.ready.wait()
        self.ready.clear()
        events, self.events = self.events, []
        if self.error and not events:
            raise self.error
        return _merged(events) if self.merges_deltas else events


class SchedulerThread:
    """Connects the event loop to the scheduler, which takes commands from a queue between steps."""

    def __init__(
        self,
        backend: Backend,
        processor: TurnProcessor,
        limits: WorkerLimits | None = None,
        disk_folder: Path | None = None,
        delta_interval_ms: float = DEFAULT_SERVICES.delta_interval_ms,
    ) -> None:
        limits = limits or WorkerLimits()
        self._disk = None
        if disk_folder and (storage := abilities_of(backend).storage):
            self._disk = DiskCache(disk_folder, storage.fingerprint, limits.max_disk_bytes)
            processor.records.restore_from(self._disk.records)
        self._backend = backend
        self._processor = processor
        self._quotas = TenantQuotas(limits.max_requests)
        # Idle prefill has places and threads of its own, so that it takes none from requests.
        self._idle_quotas = TenantQuotas(MAX_FORECASTS)
        self._idle_gate = IdleGate()
        # Each delivery of deltas wakes three processes, which take the cores from the engine.
        self._delta_seconds = delta_interval_ms / 1000
        self._loop = asyncio.get_running_loop()
        self._streams: set[_Stream] = set()
        self._stopped: Unavailable | None = None
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Only the scheduler's thread changes these.
        self._scheduler = Scheduler(backend, limits.max_swapped_bytes, self._disk)
        self._active: dict[SequenceState, tuple[Prepared, _Stream]] = {}
        self._unreported: dict[SequenceState, None] = {}
        self._before_first_event: set[SequenceState] = set()  # the sequences that have had no event yet
        self._last_report = 0.0
        self._step_seconds = 0.0

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[list[Event]]:
        """Yields a turn's events in batches. Closing or cancelling the generator stops the work."""
        if self._stopped:
            raise self._stopped
        with self._quotas.queue_place(request.conversation.tenant), contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self._idle_gate.closed())
            self._streams.add(stream := _Stream(merges_deltas=self._delta_seconds > 0))
            cleanup.callback(self._streams.remove, stream)
            turn = await self._quotas.run_in_pool(self._prepare, request)
            # Logprobs need the logits of every token, and a replay computes none.
            if request.HasField("resume_from") and not turn.sequence.watch_logits:
                stream.points = ResumePoints(turn, request.resume_from, len(self._processor.pieces))
            events = [Event(accepted=Accepted(resumes=stream.points is not None))]
            if request.reports_progress:
                pieces = self._processor.pieces if request.reports_text else None
                stream.reports = ProgressReports(turn.sequence, pieces)
                events += stream.reports.opening()
            self._commands.put(functools.partial(self._submit, turn, stream))
            try:
                yield events
                while not events[-1].HasField("finish"):
                    yield (events := await stream.take())
            finally:
                self._commands.put(functools.partial(self._cancel, turn.sequence))

    async def prefill_while_idle(self, request: GenerateRequest) -> None:
        """Returns once the forecasts are queued, so that a worker that stops does not wait for them."""
        with self._idle_quotas.queue_place(request.conversation.tenant):
            prepare = functools.partial(self._idle_quotas.run_in_pool, self._forecasts, request)
            forecasts = await self._idle_gate.run(prepare)
        self._commands.put(functools.partial(self._scheduler.prefill_while_idle, forecasts))

    async def count_tokens(self, request: GenerateRequest) -> int:
        await self._quotas.run_in_pool(self._refresh_disk_index, request)
        return await self._quotas.run_in_pool(self._processor.count_tokens, request)

    def stats(self) -> StatsResponse:
        scheduler = self._scheduler
        totals = dataclasses.asdict(scheduler.totals)
        return StatsResponse(**totals, running=scheduler.num_running, waiting=scheduler.num_waiting)

    @contextlib.asynccontextmanager
    async def scheduling(self) -> AsyncIterator[asyncio.Future[None]]:
        """Runs the scheduler for the length of the block. If the engine fails, the future ends early."""
        with ThreadPoolExecutor(1, "scheduler") as thread:
            running = self._loop.run_in_executor(thread, self._run)
            try:
                yield running
            finally:
                self._commands.put(None)
                await running

    def _prepare(self, request: GenerateRequest) -> Prepared:
        self._refresh_disk_index(request)
        if request.conversation.HasField("completion"):
            return self._processor.completions.prepare(request.conversation)
        return self._processor.prepare(request)

    def _forecasts(self, request: GenerateRequest) -> list[SequenceState]:
        self._refresh_disk_index(request)
        return self._processor.forecasts(request)

    def _refresh_disk_index(self, request: GenerateRequest) -> None:
        if self._disk:
            self._disk.refresh(request.conversation.tenant)

    def _run(self) -> None:
        reason = "The worker is stopping."
        try:
            while self._run_commands():
                self._step_until_report()
        except Exception as error:
            reason = f"The worker's engine failed: {error!r}"
            raise
        finally:
            self._loop.call_soon_threadsafe(self._fail_all, Unavailable(reason))
        self._scheduler.clear()
        if self._disk:
            self._disk.close()

    def _step_until_report(self) -> None:
        """Runs steps until a report or a command is due, so that quick steps share the work around them."""
        # The backend's costs are those of short sequences on an idle machine, so the last step counts too.
        expected_seconds = max(self._backend.cost(self._backend.max_batch_tokens), self._step_seconds)
        started, deadline = time.monotonic(), self._last_report + self._delta_seconds
        with watched("the engine", expected_seconds):
            while changed := self._scheduler.step():
                self._unreported |= dict.fromkeys(changed)
                is_due = time.monotonic() >= deadline or any(map(self._is_urgent, changed))
                if is_due or not self._commands.empty():
                    break
            self._report()
        self._step_seconds = time.monotonic() - started

    def _is_urgent(self, sequence: SequenceState) -> bool:
        return sequence.outcome is not None or sequence in self._before_first_event

    def _run_commands(self) -> bool:
        """Runs the queued commands, and blocks while there is no work. Returns False on shutdown."""
        while not (self._scheduler.has_work and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            with watched("the engine", self._step_seconds):
                command()
        return True

    def _submit(self, turn: Prepared, stream: _Stream) -> None:
        try:
            if stream.points:
                stream.points.replay(self._backend.context)
        except TrunklineError as error:
            self._loop.call_soon_threadsafe(stream.add, error)
            return
        self._active[turn.sequence] = turn, stream
        self._before_first_event.add(turn.sequence)
        self._scheduler.submit(turn.sequence)

    def _cancel(self, sequence: SequenceState) -> None:
        self._unreported.pop(sequence, None)
        self._before_first_event.discard(sequence)
        if self._active.pop(sequence, None):
            self._scheduler.cancel(sequence)

    def _report(self) -> None:
        """Sends new events to the event loop: a turn's first and last at once, the others at intervals."""
        now = time.monotonic()
        if now - self._last_report >= self._delta_seconds:
            due, self._last_report = list(self._unreported), now
        else:
            due = list(filter(self._is_urgent, self._unreported))
        updates: list[tuple[_Stream, _Progress]] = []
        for sequence in due:
            del self._unreported[sequence]
            turn, stream = self._active[sequence]
            if stream.reports and (reports := stream.reports.take()):
                updates.append((stream, reports))
            if progress := self._processor.progress(turn):
                if stream.points and sequence.outcome is None and isinstance(progress, list):
                    progress.append(Event(resume_point=stream.points.after(progress)))
                updates.append((stream, progress))
                self._before_first_event.discard(sequence)
            if sequence.outcome is not None:
                del self._active[sequence]
        if updates:
            self._loop.call_soon_threadsafe(_deliver, updates)

    def _fail_all(self, error: Unavailable) -> None:
        self._stopped = error
        _deliver((stream, error) for stream in self._streams)


def _deliver(updates: Iterable[tuple[_Stream, _Progress]]) -> None:
    for stream, progress in updates:
        stream.add(progress)


def _merged(events: list[Event]) -> list[Event]:
    """Joins adjacent deltas, and all resume points, in one go.

    A protobuf message keeps every value that a field has had, so appending would take quadratic memory.
    """
    if len(events) <= 1 or (len(events) == 2 and events[1].HasField("resume_point")):
        return events
    points = [event.resume_point for event in events if event.HasField("resume_point")]
    output = (event for event in events if not event.HasField("resume_point"))
    merged: list[Event] = []
    for kind, run in itertools.groupby(output, lambda event: event.WhichOneof("kind")):
        if kind == "text":
            merged.append(Event(text="".join(event.text for event in run)))
        elif kind == "reasoning":
            merged.append(Event(reasoning="".join(event.reasoning for event in run)))
        else:
            merged += run
    if points and not events[-1].HasField("finish"):
        tokens = [token for point in points for token in point.tokens]
        merged.append(Event(resume_point=ResumePoint(tokens=tokens, checksum=points[-1].checksum)))
    return merged
