"""The order in which a conversation tries a model's workers: rendezvous hashing with bounded loads.

It depends only on the conversation, the workers' addresses and their loads, so all edges agree.
"""

import asyncio
import contextlib
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from trunkline_protos.conversation_pb2 import ROLE_ASSISTANT, Conversation
from trunkline_protos.inference_pb2 import StatsResponse
from trunkline_runtime.errors import TrunklineError

# Each conversation bears a load of its own on its worker, as a multiple of the mean. So the same few move
# whenever that is busy, and have their prefix at their second worker too. With one bound for all, each would.
MIN_BOUND = 1.0
MAX_BOUND = 1.3
# This many turns in one batch slow each other less than reading a prefix again would.
HARMLESS_LOAD = 3
POLL_SECONDS = 0.5

_PRIME = 2**61 - 1


class Load:
    """A worker's turns: this edge's as they come and go, and other edges' as the worker last reported."""

    def __init__(self) -> None:
        self.own = 0
        self.others = 0

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        self.own += 1
        try:
            yield
        finally:
            self.own -= 1


class Destination(Protocol):
    # The hash of its address.
    seed: int
    load: Load

    @property
    def is_up(self) -> bool: ...

    async def stats(self) -> StatsResponse: ...


_Destination = TypeVar("_Destination", bound=Destination)


def hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:16]) % _PRIME


def conversation_key(conversation: Conversation, affinity: str | None) -> int:
    """Tenants share no cache, so the same words under two of them are two conversations."""
    identity = affinity.encode() if affinity else _opening(conversation)
    return hashed(hashlib.sha256(conversation.tenant.encode()).digest() + identity)


def _opening(conversation: Conversation) -> bytes:
    """What came before the model's first turn, which is the same on every turn."""
    items = itertools.takewhile(
        lambda item: item.HasField("message") and item.message.role != ROLE_ASSISTANT, conversation.items
    )
    return b"".join(item.SerializeToString() for item in items)


def choose(key: int, workers: Sequence[_Destination]) -> _Destination:
    """The first in the conversation's own order that has room. Some worker is always at or below the mean."""
    loads = [worker.load.own + worker.load.others for worker in workers]
    bound = MIN_BOUND + (MAX_BOUND - MIN_BOUND) * key / _PRIME
    capacity = max(math.ceil(bound * (sum(loads) + 1) / len(workers)), HARMLESS_LOAD)
    with_room = (worker for worker, load in zip(workers, loads, strict=True) if load < capacity)
    return max(with_room, key=lambda worker: key * worker.seed % _PRIME)


async def poll_loads(workers: Callable[[], Sequence[Destination]]) -> None:
    """Runs until cancelled. The calls are spread out, and none waits for another."""
    async with asyncio.TaskGroup() as polls:
        while True:
            if len(up := [worker for worker in workers() if worker.is_up]) < 2:
                await asyncio.sleep(POLL_SECONDS)
                continue
            for worker in up:
                polls.create_task(_poll(worker))
                await asyncio.sleep(POLL_SECONDS / len(up))


async def _poll(worker: Destination) -> None:
    own_before = worker.load.own
    # A worker that is too busy to answer keeps its last figure.
    with contextlib.suppress(TrunklineError):
        if worker.is_up:
            stats = await worker.stats()
            worker.load.others = max(stats.running + stats.waiting - max(own_before, worker.load.own), 0)
