"""From a decoded request of any API to its running turn, on the model that it names."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from trunkline_edge import hosted
from trunkline_edge.heavy_work import HEAVY_ITEMS, off_loop_if
from trunkline_edge.seams import CountsTokens, Model
from trunkline_edge.server_tools.loop import ServerToolsTurn
from trunkline_edge.server_tools.toolbox import Toolbox
from trunkline_edge.services import Services
from trunkline_edge.turn import run_turn
from trunkline_edge.turn_events import TurnEvent
from trunkline_edge.turn_request import TurnRequest
from trunkline_protos.conversation_pb2 import Conversation

ESTIMATE_HEADER = "x-trunkline-estimate"
_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1500


@dataclass(frozen=True)
class Turn:
    # Nothing runs until these are read.
    events: AsyncGenerator[list[TurnEvent], None]
    # All the types that this model does not get.
    left_out: set[str]


@dataclass(frozen=True)
class TokenCount:
    input_tokens: int
    headers: dict[str, str]


async def find_model(services: Services, name: str, affinity: str | None) -> Model:
    """A local model's name is never sent to an upstream, whatever that one's patterns are."""
    if name and not services.workers.serves(name) and (upstream := await services.upstreams.model(name)):
        return upstream
    return services.workers.model(name, affinity)


async def dispatch(services: Services, request: TurnRequest, thread_id: str | None) -> Turn:
    conversation = request.conversation
    model = await find_model(services, request.model, thread_id or conversation.hints.prompt_cache_key)
    left_out = request.left_out.union(model.left_out(conversation))
    hosted.leave_out(conversation, left_out)
    if request.server_tools.entries or request.server_tools.approved:
        events = ServerToolsTurn(
            conversation, request.server_tools, services.offers, services.broker, model
        ).run()
    else:
        events = run_turn(conversation, services.offers, model)
    watched = services.monitor.watch(
        events, model=request.model, left_out=left_out, tenant=conversation.tenant
    )
    return Turn(watched, left_out)


async def count_tokens(services: Services, request: TurnRequest) -> TokenCount:
    """The size of the prompt for the turn's first round. No tool runs."""
    conversation = request.conversation
    model = await find_model(services, request.model, conversation.hints.prompt_cache_key)
    hosted.leave_out(conversation, model.left_out(conversation))
    toolbox = Toolbox(request.server_tools, services.broker, conversation.tenant)
    async for _ in toolbox.list_tools():
        pass
    toolbox.declare(conversation)
    tools = await services.offers.tools_for(conversation)
    shown = await off_loop_if(len(conversation.items) > HEAVY_ITEMS, tools.for_model, conversation)
    if isinstance(model, CountsTokens):
        return TokenCount(await model.count_tokens(shown), {})
    return TokenCount(_estimate(shown.conversation), {ESTIMATE_HEADER: "true"})


def _estimate(conversation: Conversation) -> int:
    """For an upstream, whose tokenizer we do not have."""
    parts = (part for item in conversation.items for part in (*item.message.parts, *item.result.parts))
    images = [len(part.image_url) for part in parts if part.image_url]
    sealed = sum(item.reasoning_state.ByteSize() for item in conversation.items)
    text_bytes = conversation.ByteSize() - sum(images) - sealed
    return -(-text_bytes // _BYTES_PER_TOKEN) + len(images) * _TOKENS_PER_IMAGE
