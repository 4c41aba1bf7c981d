"""Multiplexes the events of an edge's turns onto one gRPC stream, a feed, to save CPU per token.

A turn whose request names no open feed sends its events on its own Generate call.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from trunkline_protos.conversation_pb2 import Event
from trunkline_protos.inference_pb2 import FeedResponse, GenerateRequest, GenerateResponse
from trunkline_runtime.errors import InvalidRequest, Unavailable


class _Feed:
    """One open feed. Every turn that a step wakes runs before the writer does, so a step is one message."""

    def __init__(self) -> None:
        self._pending = FeedResponse()
        self._has_pending = asyncio.Event()
        self._is_free = asyncio.Event()
        self._is_free.set()
        self._is_closed = False

    async def run(self, write: Callable[[FeedResponse], Awaitable[None]]) -> None:
        try:
            while await self._has_pending.wait():
                self._has_pending.clear()
                message, self._pending = self._pending, FeedResponse()
                self._is_free.clear()
                await write(message)
                self._is_free.set()
        finally:
            self._is_closed = True
            self._is_free.set()

    async def carry(self, turn_number: int, batches: AsyncIterator[list[Event]]) -> None:
        try:
            async for events in batches:
                # Backpressure: if the edge does not read, its turns keep their queue places and nothing piles
                # up here.
                await self._is_free.wait()
                if self._is_closed:
                    raise Unavailable("The feed that carried this turn was closed.")
                self._pending.updates.add(turn_number=turn_number, events=events)
                self._has_pending.set()
        finally:
            self._pending.updates.add(turn_number=turn_number, is_last=True)
            self._has_pending.set()


class Feeds:
    """The worker's open feeds, by id."""

    def __init__(self) -> None:
        self._open: dict[str, _Feed] = {}

    async def serve(self, feed_id: str, write: Callable[[FeedResponse], Awaitable[None]]) -> None:
        """Opens a feed and writes its messages, until the call is cancelled."""
        if not feed_id or feed_id in self._open:
            raise InvalidRequest("A feed needs a `feed_id` that no open feed has.")
        feed = self._open[feed_id] = _Feed()
        try:
            await feed.run(write)
        finally:
            del self._open[feed_id]

    async def deliver(
        self,
        request: GenerateRequest,
        batches: AsyncIterator[list[Event]],
        write: Callable[[GenerateResponse], Awaitable[None]],
    ) -> None:
        """Writes a turn's events to its own call, and moves them to its feed as soon as that is open."""
        async for events in batches:
            # A turn that is over by now would only cost the feed a message.
            feed = None if events[-1].HasField("finish") else self._open.get(request.feed_id)
            await write(GenerateResponse(events=events, moves_to_feed=feed is not None))
            if feed:
                return await feed.carry(request.turn_number, batches)
        return None
