"""Tells a worker, during a pause, what the conversation's next request will start with.

The edge does this because it knows the calls as they ran, and outlives a worker. No model is loaded for it,
or kept loaded, and it counts as no key's usage.
"""

import asyncio
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trunkline_edge.core.events import Accepted, Finished, TurnBatches, TurnEvent
from trunkline_edge.core.request import Purpose, TurnRequest
from trunkline_edge.core.thread_offload import HEAVY_ITEMS, off_loop_if
from trunkline_edge.turn.tool_offers import Offers
from trunkline_edge.turn.transcript import Transcript
from trunkline_edge.workers.client import Worker
from trunkline_edge.workers.pool import MayUse, WorkerPool
from trunkline_edge.workers.router import conversation_key
from trunkline_protos.conversation_pb2 import ROLE_SYSTEM, Conversation, Item, ToolCall
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import TrunklineError

# Most tools answer sooner, and so a busy agent's turns cause no work here.
PAUSE_SECONDS = 0.5
POLL_SECONDS = 1.0
# Each tenant's latest conversation is kept for this long, for a worker that starts, if it is no larger.
_KEPT_SECONDS = 3600
_MAX_KEPT_BYTES = 8 * 2**20
_MAX_CONVERSATIONS = 32


@dataclass(frozen=True)
class _Turn:
    model: str
    affinity: str | None
    # A loop with server-side tools appends its rounds to this.
    conversation: Conversation


class IdlePrefill:
    def __init__(self, workers: WorkerPool, offers: Offers, may_use: Callable[[str], MayUse]) -> None:
        """`may_use` takes a tenant, and raises a TrunklineError if its key is gone."""
        self._workers = workers
        self._offers = offers
        self._may_use = may_use
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by conversation, the oldest first
        self._latest: dict[str, int] = {}  # each tenant's conversation

    def follow(self, request: TurnRequest, affinity: str | None, events: TurnBatches) -> TurnBatches:
        """Passes on the events of a local model's turn."""
        if request.purpose not in (Purpose.ANSWER, Purpose.COMPACT):
            return events
        turn = _Turn(request.model, affinity, request.conversation)
        return self._follow(turn, events, is_kept=request.purpose is Purpose.ANSWER)

    async def _follow(self, turn: _Turn, events: TurnBatches, is_kept: bool) -> TurnBatches:
        """`is_kept` is False if the client is about to replace the history."""
        conversation, key = turn.conversation, None
        num_items = len(conversation.items)
        output: list[TurnEvent] = []
        try:
            async with contextlib.aclosing(events):
                async for batch in events:
                    if key is None:  # only now, since the worker is at work meanwhile
                        self._cancel(key := conversation_key(turn.model, conversation, turn.affinity))
                    output += batch
                    yield batch
        finally:
            # A user who interrupts an answer is about to write a message.
            if is_kept and key is not None and output and not isinstance(output[-1], Accepted):
                self._start(key, turn, _unrecorded(output, len(conversation.items) > num_items))

    async def aclose(self) -> None:
        tasks = list(self._tasks.values())
        for key in list(self._tasks):
            self._cancel(key)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, key: int, turn: _Turn, answer: Sequence[Item]) -> None:
        self._cancel(key)
        self._latest[turn.conversation.tenant] = key
        work = self._run(key, turn, len(turn.conversation.items), answer)
        task = self._tasks[key] = asyncio.create_task(work, context=contextvars.Context())
        task.add_done_callback(lambda _: self._tasks.get(key) is task and self._tasks.pop(key))
        if len(self._tasks) > _MAX_CONVERSATIONS:
            self._cancel(next(iter(self._tasks)))

    def _cancel(self, key: int) -> None:
        if task := self._tasks.pop(key, None):
            task.cancel()

    async def _run(self, key: int, turn: _Turn, num_items: int, answer: Sequence[Item]) -> None:
        await asyncio.sleep(PAUSE_SECONDS)
        with contextlib.suppress(TrunklineError, TimeoutError):
            async with asyncio.timeout(_KEPT_SECONDS):
                request, running = await self._request(turn.conversation, num_items, answer), self._runs()
                await self._tell(turn, request, started=())
                is_small = request.ByteSize() <= _MAX_KEPT_BYTES
                while is_small and self._latest[turn.conversation.tenant] == key:
                    earlier, running = running, self._runs()
                    if running != earlier:
                        await self._tell(turn, request, [worker for worker, _ in running - earlier])
                    await asyncio.sleep(POLL_SECONDS)

    def _runs(self) -> set[tuple[Worker, int]]:
        return {(worker, worker.num_connections) for worker in self._workers.running()}

    async def _request(self, asked: Conversation, num_items: int, answer: Sequence[Item]) -> GenerateRequest:
        (conversation := Conversation()).CopyFrom(asked)
        del conversation.items[num_items:]
        conversation.items.extend(answer)
        tools = await self._offers.tools_for(conversation)
        return await off_loop_if(num_items > HEAVY_ITEMS, tools.for_model, conversation)

    async def _tell(self, turn: _Turn, request: GenerateRequest, started: Sequence[Worker]) -> None:
        """The next turn's worker gets the conversation, and others that have started get its opening.

        Another model gets it only after a switch. One that runs beside this one, such as an editor's, may
        share its processor, and would slow its turns.
        """
        may_use = self._may_use(request.conversation.tenant)
        holder = self._workers.next_for(turn.model, request.conversation, turn.affinity)
        others = [worker for worker in started if holder is None or worker.name == holder.name]
        for worker in dict.fromkeys(filter(None, [holder, *others])):
            if may_use(worker.name or ""):
                with contextlib.suppress(TrunklineError):
                    await worker.prefill_while_idle(request if worker is holder else _opening(request))


def _unrecorded(output: Sequence[TurnEvent], has_rounds: bool) -> list[Item]:
    """The items that the client will add to the conversation. Of an unfinished turn it keeps no text."""
    transcript = Transcript()
    if isinstance(output[-1], Finished) and not has_rounds:
        transcript.add(output)
    return [*transcript.items(), *(Item(call=event) for event in output if isinstance(event, ToolCall))]


def _opening(request: GenerateRequest) -> GenerateRequest:
    """The request with only its instructions and tools."""
    (opening := GenerateRequest()).CopyFrom(request)
    items = opening.conversation.items
    del items[sum(1 for _ in itertools.takewhile(lambda item: item.message.role == ROLE_SYSTEM, items)) :]
    return opening
