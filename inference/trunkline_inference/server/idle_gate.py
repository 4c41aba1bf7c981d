"""Keeps the preparation of idle prefill out of the way of requests."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


class IdleGate:
    """Runs one piece of work at a time, while the worker has no request. Only the event loop calls it."""

    def __init__(self) -> None:
        self._num_requests = 0
        self._is_idle = asyncio.Event()
        self._lock = asyncio.Lock()
        self._running: asyncio.Timeout | None = None

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Marks a request. Work that is under way is cancelled, and starts again after the last request."""
        self._num_requests += 1
        self._is_idle.clear()
        if self._running and not self._running.expired():
            self._running.reschedule(0)
        try:
            yield
        finally:
            self._num_requests -= 1
            if not self._num_requests:
                self._is_idle.set()

    async def run(self, work: Callable[[], Awaitable[_T]]) -> _T:
        async with self._lock:
            while True:
                while self._num_requests:
                    await self._is_idle.wait()
                try:
                    async with asyncio.timeout(None) as self._running:
                        return await work()
                except TimeoutError:
                    continue
                finally:
                    self._running = None
