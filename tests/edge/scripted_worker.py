"""An inference worker that plays back a script and records what it was asked."""

import asyncio
from collections import deque

from trunkline_inference.server.multiplex import Feeds
from trunkline_protos import inference_pb2_grpc
from trunkline_protos.conversation_pb2 import Accepted, Event, Finish, Progress, Usage, WrittenCall
from trunkline_protos.inference_pb2 import (
    CountTokensResponse,
    DescribeResponse,
    PrefillWhileIdleResponse,
    StatsResponse,
    Task,
)
from trunkline_runtime import rpc

MODEL = "scripted"
ACCEPTED = Event(accepted=Accepted())


def text(delta):
    return Event(text=delta)


def reasoning(delta):
    return Event(reasoning=delta)


def call(name, arguments="{}"):
    return Event(call=WrittenCall(name=name, arguments=arguments))


def progress(prefill_seconds=0, **usage):
    return Event(progress=Progress(usage=Usage(**usage), prefill_seconds=prefill_seconds))


def finish(reason=Finish.REASON_STOP, **usage):
    return Event(finish=Finish(reason=reason, usage=Usage(**{"input_tokens": 9, "output_tokens": 5} | usage)))


class ScriptedWorker(inference_pb2_grpc.InferenceServicer):
    """A step is an event, a list of them for one message, an error to raise or an asyncio.Event to await."""

    def __init__(self, address, state_dir, model=MODEL, context=8192, reasons=False):
        self.address = address
        self.requests = []
        self.idle_prefills = asyncio.Queue()
        self.is_waiting = asyncio.Event()
        self.was_cancelled = asyncio.Event()
        self._state_dir = state_dir
        self._description = DescribeResponse(
            model=model, context=context, reasons=reasons, engine="script", device="CPU", tasks=Task.values()
        )
        self._scripts = deque()
        self._feeds = Feeds()
        self.feed_messages = []
        self.open_feeds = asyncio.Queue()  # the tasks that serve them

    def running(self):
        return rpc.listening(
            self.address,
            self._state_dir,
            "trunkline.v1.Inference",
            lambda server: inference_pb2_grpc.add_InferenceServicer_to_server(self, server),
        )

    def play(self, *steps):
        """Queues one generation, exactly as given."""
        self._scripts.append(steps)

    def say(self, *steps, reason=Finish.REASON_STOP, **usage):
        """Queues one generation that is accepted and finished."""
        self.play(ACCEPTED, *steps, finish(reason, **usage))

    @property
    def conversation(self):
        return self.requests[-1].conversation

    async def Describe(self, request, context):
        return self._description

    async def Stats(self, request, context):
        return StatsResponse()

    async def Generate(self, request, context):
        self.requests.append(request)
        async with rpc.statuses_from_errors(context):
            await self._feeds.deliver(request, self._batches(request), context.write)

    async def CountTokens(self, request, context):
        self.requests.append(request)
        return CountTokensResponse(input_tokens=request.conversation.ByteSize())

    async def PrefillWhileIdle(self, request, context):
        self.idle_prefills.put_nowait(request.conversation)
        return PrefillWhileIdleResponse()

    async def Feed(self, request, context):
        async def write(message):
            self.feed_messages.append(message)
            await context.write(message)

        serving = asyncio.create_task(self._feeds.serve(request.feed_id, write))
        self.open_feeds.put_nowait(serving)
        try:
            await asyncio.wait([serving])
        finally:
            serving.cancel()

    async def _batches(self, request):
        output = [Event(vector=bytes(16)) for _ in request.conversation.embedding.inputs] or text("Hello.")
        for step in self._scripts.popleft() if self._scripts else (ACCEPTED, output, finish()):
            if isinstance(step, Exception):
                raise step
            if isinstance(step, asyncio.Event):
                await self._wait_for(step)
            else:
                yield step if isinstance(step, list) else [step]

    async def _wait_for(self, event):
        self.is_waiting.set()
        try:
            await event.wait()
        except asyncio.CancelledError:
            self.was_cancelled.set()
            raise
