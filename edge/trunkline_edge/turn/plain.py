"""Runs a plain completion or an embedding request. Neither has tools, so the model is asked only once."""

from contextlib import aclosing

from trunkline_edge.core.events import Accepted, Ending, Finished, TextDelta, TurnBatches, TurnEvent, Vector
from trunkline_edge.core.interfaces import Model
from trunkline_protos.conversation_pb2 import Conversation, Embedding, Event, Finish, Usage
from trunkline_protos.inference_pb2 import GenerateRequest
from trunkline_runtime.errors import Unavailable

_ENDINGS = {
    Finish.REASON_MAX_OUTPUT_TOKENS: Ending.MAX_OUTPUT_TOKENS,
    Finish.REASON_CONTEXT_FULL: Ending.MAX_OUTPUT_TOKENS,
    Finish.REASON_CONTENT_FILTER: Ending.CONTENT_FILTER,
}


async def run_plain(conversation: Conversation, model: Model, max_inputs: int | None = None) -> TurnBatches:
    """With `max_inputs`, the model gets that many inputs to embed at a time."""
    usage = Usage()
    for part in _parts(conversation, max_inputs):
        finish = None
        async with aclosing(model.generate(GenerateRequest(conversation=part))) as batches:
            async for batch in batches:
                if events := list(filter(None, map(_turn_event, batch))):
                    yield events
                if batch and batch[-1].HasField("finish"):
                    finish = batch[-1].finish
        if finish is None:
            raise Unavailable("The model's answer ended before it was finished.")
        finish.usage.input_tokens += usage.input_tokens
        usage = finish.usage
    assert finish
    yield [Finished(usage, _ENDINGS.get(finish.reason, Ending.COMPLETE), finish.stop_sequence)]


def _parts(conversation: Conversation, max_inputs: int | None) -> list[Conversation]:
    inputs = conversation.embedding.inputs
    if max_inputs is None or len(inputs) <= max_inputs:
        return [conversation]
    wanted = conversation.embedding
    embeddings = (
        Embedding(
            inputs=inputs[at : at + max_inputs], dimensions=wanted.dimensions, as_base64=wanted.as_base64
        )
        for at in range(0, len(inputs), max_inputs)
    )
    return [Conversation(tenant=conversation.tenant, embedding=each) for each in embeddings]


def _turn_event(event: Event) -> TurnEvent | None:
    if event.HasField("accepted"):
        return Accepted(event.accepted.worker)
    return Vector(event.vector) if event.vector else TextDelta(event.text) if event.text else None
