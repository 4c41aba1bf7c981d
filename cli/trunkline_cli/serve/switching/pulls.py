"""The Puller gRPC service. Each pull is a `trunkline pull` process, so it can be stopped at any point."""

import asyncio
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from trunkline_cli.models.pull_progress import FILE_VARIABLE, Progress
from trunkline_cli.serve import supervisor
from trunkline_cli.serve.supervisor import Commands, Exit, Service
from trunkline_protos.pulls_pb2 import ListPullsRequest, Pull, PullRequest, PullsResponse
from trunkline_protos.pulls_pb2_grpc import PullerServicer
from trunkline_runtime import rpc
from trunkline_runtime.errors import InvalidRequest, Overloaded

MAX_RUNNING = 4
MAX_KEPT = 20

_Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(frozen=True)
class _Job:
    task: asyncio.Task[Exit]
    progress_file: Path


class Puller(PullerServicer):
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._jobs: dict[str, _Job] = {}

    async def ListPulls(self, request: ListPullsRequest, context: _Context) -> PullsResponse:
        return self._statuses()

    async def StartPull(self, request: PullRequest, context: _Context) -> PullsResponse:
        async with rpc.statuses_from_errors(context):
            self._start(request.source)
        return self._statuses()

    async def CancelPull(self, request: PullRequest, context: _Context) -> PullsResponse:
        await self._forget(request.source)
        return self._statuses()

    async def close(self) -> None:
        await asyncio.gather(*map(self._forget, list(self._jobs)))

    def _start(self, source: str) -> None:
        # An empty name would pull the recommended model, and one with a dash would be an option.
        if not source or source.startswith("-") or not source.isprintable():
            raise InvalidRequest("Name a model: org/repo, org/repo:Q4_K_M or org/repo@branch.")
        running = [name for name, job in self._jobs.items() if not job.task.done()]
        if source in running:
            return
        if len(running) >= MAX_RUNNING:
            raise Overloaded(f"{MAX_RUNNING} models are being pulled already.")
        self._jobs.pop(source, None)
        if len(self._jobs) >= MAX_KEPT:
            del self._jobs[next(name for name in self._jobs if name not in running)]
        file = self._commands.folder / f"{secrets.token_hex(8)}.progress"
        environment = {FILE_VARIABLE: str(file), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        service = Service(
            "download", self._commands.trunkline("pull", source), environment, link=self._commands.link()
        )
        self._jobs[source] = _Job(asyncio.create_task(supervisor.run(service)), file)

    async def _forget(self, source: str) -> None:
        if job := self._jobs.pop(source, None):
            job.task.cancel()
            await asyncio.wait([job.task])

    def _statuses(self) -> PullsResponse:
        return PullsResponse(pulls=[_status(source, job) for source, job in self._jobs.items()])


def _status(source: str, job: _Job) -> Pull:
    ended = job.task.result() if job.task.done() else None
    if ended and ended.status:
        return Pull(source=source, state=Pull.STATE_FAILED, message=ended.reason or str(ended))
    progress = Progress.read(job.progress_file)
    return Pull(
        source=source,
        state=Pull.STATE_DONE if ended else Pull.STATE_RUNNING,
        message=progress.message,
        received_bytes=progress.received_bytes(),
        total_bytes=progress.total_bytes,
    )
