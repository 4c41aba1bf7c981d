"""Moves large requests' work off the event loop, and limits the threads and memory of each API key."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from trunkline_edge.core.limits import MAX_HELD_BYTES, megabytes
from trunkline_runtime.errors import Overloaded

_A = TypeVar("_A")
_T = TypeVar("_T")

# Below these sizes, typical work takes a few milliseconds, and a thread would only add overhead.
HEAVY_BYTES = 1024 * 1024
HEAVY_ITEMS = 2000
# From this size, even copying a request takes milliseconds, so each step of it is heavy.
_HUGE_BYTES = 8 * 1024 * 1024
# More would not be faster, because of the GIL. With one, a costly request would stall its key's others.
_THREADS_PER_KEY = 2


class ThreadQuota:
    """The threads and the memory for request bodies that one API key's requests share."""

    def __init__(self) -> None:
        self.threads = asyncio.Semaphore(_THREADS_PER_KEY)
        self.held_bytes = 0

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        """Wraps one request or WebSocket, so that `charge_body` and `off_loop_if` use this quota."""
        token = _CLAIM.set(claim := _Claim(self))
        try:
            yield
        finally:
            self.held_bytes -= claim.size
            _CLAIM.reset(token)


@dataclass(slots=True)
class _Claim:
    quota: ThreadQuota
    size: int = 0


_CLAIM: ContextVar[_Claim | None] = ContextVar("claim", default=None)


def charge_body(size: int) -> None:
    """Records the current size of this request's body. Raises Overloaded if its key is over the quota."""
    if claim := _CLAIM.get():
        total = claim.quota.held_bytes - claim.size + size
        if total > MAX_HELD_BYTES:
            raise Overloaded(
                f"The open requests of this API key would take more than {megabytes(MAX_HELD_BYTES)}."
            )
        claim.quota.held_bytes, claim.size = total, size


def body_size() -> int:
    """The size of this request's body, with the items that it refers to."""
    return claim.size if (claim := _CLAIM.get()) else 0


async def off_loop_if(is_heavy: bool, work: Callable[[_A], _T], argument: _A) -> _T:
    """Calls `work(argument)`: on a thread within the key's quota if it is heavy, and otherwise inline."""
    if not (is_heavy or body_size() > _HUGE_BYTES):
        return work(argument)
    async with claim.quota.threads if (claim := _CLAIM.get()) else contextlib.nullcontext():
        return await asyncio.to_thread(work, argument)
