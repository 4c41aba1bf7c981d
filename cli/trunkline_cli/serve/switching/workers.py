"""Runs the workers of one model. One that dies or is stuck is restarted, and one that cannot load is not."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import grpc
import msgspec

from trunkline_cli.models.launches import Launch, PreparedModel
from trunkline_cli.serve import supervisor
from trunkline_cli.serve.lifecycle import WORKER_STOP_SECONDS
from trunkline_cli.serve.supervisor import POLL_SECONDS, Backoff, Commands, Service
from trunkline_cli.serve.switching.switcher import ReadyWorkers
from trunkline_inference.models.hardware import environment_for
from trunkline_inference.models.placement import DeviceSet
from trunkline_protos.inference_pb2 import DescribeRequest, DescribeResponse
from trunkline_protos.inference_pb2_grpc import InferenceStub
from trunkline_runtime import rpc

logger = logging.getLogger(__name__)


def worker_services(
    commands: Commands, model: PreparedModel, device_sets: Sequence[DeviceSet], first: int
) -> list[Service]:
    """Returns a worker for each set of devices. Their sockets are numbered from `first`."""
    launch, services = model.launch, []
    is_optional = launch.drafter and not launch.settings.draft

    def command(socket: Path, launch: Launch) -> list[str]:
        encoded = msgspec.json.encode(launch).decode()
        return commands.trunkline("inference", f"--listen=unix:{socket}", f"--launch={encoded}")

    for number, devices in enumerate(device_sets, first):
        socket = commands.folder / f"worker-{number}.sock"
        services.append(
            Service(
                f"worker for {launch.name}",
                command(socket, launch),
                environment_for(devices),
                socket,
                WORKER_STOP_SECONDS,
                commands.config.services,
                command(socket, msgspec.structs.replace(launch, drafter=None)) if is_optional else None,
                commands.link(),
            )
        )
    return services


def reclaimable_bytes(loaded: Sequence[PreparedModel]) -> int:
    """The host memory that unloading would free. The system counts mapped weights as free already."""
    return sum(model.demand.host_bytes - model.weight_bytes for model in loaded if model.demand.host_bytes)


class ModelWorkers:
    """Supervises one model's workers, and reports which are ready whenever that changes."""

    def __init__(self, services: Sequence[Service], report: Callable[[ReadyWorkers], None]) -> None:
        self._services = services
        self._report = report
        self._ready: ReadyWorkers = {}
        self._num_alive = len(services)
        self._all_started = False

    async def run(self) -> None:
        async with supervisor.first_failure() as group:
            # They start one after another, so that each sees how much memory the others have taken.
            for service in self._services:
                loaded = asyncio.Event()
                group.create_task(self._keep_running(service, loaded))
                await loaded.wait()
            self._all_started = True
            self._report(self._ready)

    async def _keep_running(self, service: Service, loaded: asyncio.Event) -> None:
        address, backoff = f"unix:{service.socket}", Backoff()
        while True:
            assert service.socket
            service.socket.unlink(missing_ok=True)
            readiness = asyncio.create_task(self._report_when_ready(service, address, loaded))
            try:
                ended = await supervisor.run(service)
            finally:
                readiness.cancel()
            had_loaded = self._ready.pop(address, None) is not None
            # A worker survives its drafter's errors, but not a fault that ends the process or spoils CUDA.
            if service.fallback and not had_loaded:
                logger.warning("%s Starting it without its drafter.", ended)
                service = replace(service, command=service.fallback, fallback=None)
                continue
            # A stuck load may work next time, and no request waits for it while another worker serves.
            if not (self._all_started and (had_loaded or (ended.was_stuck and self._ready))):
                break
            self._report(self._ready)
            await backoff.pause_after(ended)
        self._num_alive -= 1
        if not (self._all_started and self._num_alive):
            raise ended.as_failure_to_start()
        logger.error("%s It is not restarted until its model is loaded anew.", ended)

    async def _report_when_ready(self, service: Service, address: str, loaded: asyncio.Event) -> None:
        await supervisor.until_listening(service)
        self._ready[address] = await _describe(address)
        loaded.set()
        if self._all_started:
            self._report(self._ready)


async def _describe(address: str) -> DescribeResponse:
    async with rpc.connect(address) as channel:
        while True:
            try:
                return await InferenceStub(channel).Describe(DescribeRequest(), wait_for_ready=True)
            except grpc.aio.AioRpcError:  # it died while it answered
                await asyncio.sleep(POLL_SECONDS)
