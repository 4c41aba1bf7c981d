"""Lets a running service take a new configuration.

All that a service builds from its configuration is one generation. A reload builds the next beside it, and
the old one is closed after its last request. So no table of the configuration needs a rule of its own.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from trunkline_runtime.config import Config

_Value = TypeVar("_Value")


@dataclass(eq=False)
class _Opened(Generic[_Value]):
    key: Any
    value: _Value
    exits: AsyncExitStack
    num_users: int = 0


async def _open(key: Any, resource: AbstractAsyncContextManager[_Value]) -> _Opened[_Value]:
    exits = AsyncExitStack()
    return _Opened(key, await exits.enter_async_context(resource), exits)


class SharedResources:
    """Hands a connection or a process from one generation to the next, while its settings stay the same."""

    def __init__(self) -> None:
        self._opened: list[_Opened[Any]] = []

    @contextlib.asynccontextmanager
    async def using(
        self, opener: Callable[..., AbstractAsyncContextManager[_Value]], *settings: object
    ) -> AsyncIterator[_Value]:
        """Enters `opener(*settings)`, unless an equal call is in use. Its last user exits it."""
        key = (opener, settings)
        if not (opened := next((each for each in self._opened if each.key == key), None)):
            self._opened.append(opened := await _open(key, opener(*settings)))
        opened.num_users += 1
        try:
            yield opened.value
        finally:
            opened.num_users -= 1
            if not opened.num_users:
                self._opened.remove(opened)
                await opened.exits.aclose()


class Generations(Generic[_Value]):
    """An async context manager, which builds the first generation and in the end closes all."""

    def __init__(
        self,
        build: Callable[[Config], AbstractAsyncContextManager[_Value]],
        config: Config,
        on_reload: Callable[[Config], None] = lambda _config: None,
    ) -> None:
        """`on_reload` tells the parts that outlive a generation of the new configuration."""
        self._build = build
        self._first_config = config
        self._on_reload = on_reload
        # The current generation is the last.
        self._live: list[_Opened[_Value]] = []
        self._closing: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> "Generations[_Value]":
        self._live.append(await _open(None, self._build(self._first_config)))
        return self

    async def __aexit__(self, *_failure: object) -> None:
        await asyncio.gather(*self._closing, *(generation.exits.aclose() for generation in self._live))

    @property
    def current(self) -> _Value:
        return self._live[-1].value

    @contextlib.contextmanager
    def leased(self) -> Iterator[_Value]:
        """Yields the current generation, and keeps it open for the block."""
        generation = self._live[-1]
        generation.num_users += 1
        try:
            yield generation.value
        finally:
            generation.num_users -= 1
            self._close_unused()

    async def reload(self, config: Config, is_agreed: Callable[[], Coroutine[Any, Any, bool]]) -> None:
        """Builds the next generation, and makes it current if the other services could build theirs."""
        async with AsyncExitStack() as exits:
            value = await exits.enter_async_context(self._build(config))
            if await is_agreed():
                self._live.append(_Opened(None, value, exits.pop_all()))
                self._on_reload(config)
                self._close_unused()

    def _close_unused(self) -> None:
        for generation in [each for each in self._live[:-1] if not each.num_users]:
            self._live.remove(generation)
            self._closing.add(closing := asyncio.create_task(generation.exits.aclose()))
            closing.add_done_callback(self._closing.discard)


# Runs beside a service, and reloads it when its supervisor says so.
FollowReloads = Callable[[Generations[Any]], Coroutine[Any, Any, None]]


async def never_reload(generations: Generations[Any]) -> None:
    """A service that was started on its own keeps its configuration."""
