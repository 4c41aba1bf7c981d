"""Keeps the work on a large request off the event loop, where it would stall every stream."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

_A = TypeVar("_A")
_T = TypeVar("_T")

# Below these the work takes a few milliseconds, and a thread would only add to it.
HEAVY_BYTES = 1024 * 1024
HEAVY_ITEMS = 2000


async def off_loop_if(is_heavy: bool, work: Callable[[_A], _T], argument: _A) -> _T:
    return await asyncio.to_thread(work, argument) if is_heavy else work(argument)
