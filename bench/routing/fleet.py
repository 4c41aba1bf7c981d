"""Workers that answer at once, each a gRPC server: `python -m bench.routing.fleet FOLDER COUNT`."""

import asyncio
import contextlib
import functools
import random
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import uvloop

from trunkline_inference.server.grpc_service import SERVICE_NAME
from trunkline_inference.server.recent_conversations import RecentConversations
from trunkline_protos import inference_pb2_grpc
from trunkline_protos.conversation_pb2 import Accepted, Event, Finish
from trunkline_protos.inference_pb2 import (
    DescribeResponse,
    GenerateRequest,
    GenerateResponse,
    PrefillWhileIdleResponse,
    StatsResponse,
)
from trunkline_runtime import rpc

MODEL = "simulated"
# Each reports this many more, as if other edges kept it busy.
OTHER_CONVERSATIONS = 8


class _Worker(inference_pb2_grpc.InferenceServicer):
    def __init__(self) -> None:
        self._recent = RecentConversations()
        self._others = {random.getrandbits(60): 1.0 for _ in range(OTHER_CONVERSATIONS)}

    async def Describe(self, request: Any, context: Any) -> DescribeResponse:
        return DescribeResponse(model=MODEL, context=65536)

    async def Stats(self, request: Any, context: Any) -> StatsResponse:
        return StatsResponse(
            running=len(self._others), conversations=self._others | self._recent.seconds_ago()
        )

    async def Generate(self, request: GenerateRequest, context: Any) -> AsyncIterator[GenerateResponse]:
        with self._recent.running(request.conversation_key):
            yield GenerateResponse(
                events=[Event(accepted=Accepted()), Event(text="Hi."), Event(finish=Finish())]
            )

    async def PrefillWhileIdle(self, request: Any, context: Any) -> PrefillWhileIdleResponse:
        return PrefillWhileIdleResponse()

    async def Feed(self, request: Any, context: Any) -> None:  # type: ignore[override]
        await asyncio.Future()


def addresses(folder: Path, count: int) -> list[str]:
    return [f"unix:{folder}/worker-{number}" for number in range(count)]


async def _serve(folder: Path, count: int) -> None:
    async with contextlib.AsyncExitStack() as servers:
        for address in addresses(folder, count):
            register = functools.partial(inference_pb2_grpc.add_InferenceServicer_to_server, _Worker())
            await servers.enter_async_context(rpc.listening(address, folder, SERVICE_NAME, register))
        await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(_serve(Path(sys.argv[1]), int(sys.argv[2])))
