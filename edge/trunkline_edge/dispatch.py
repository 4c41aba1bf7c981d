"""From a decoded request of any API to its running turn, on the model that it names."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from trunkline_edge import hosted
from trunkline_edge.seams import Model
from trunkline_edge.server_tools.loop import ServerToolsTurn
from trunkline_edge.services import Services
from trunkline_edge.turn import run_turn
from trunkline_edge.turn_events import TurnEvent
from trunkline_edge.turn_request import TurnRequest


@dataclass(frozen=True)
class Turn:
    # Nothing runs until these are read.
    events: AsyncGenerator[list[TurnEvent], None]
    # All the types that this model does not get.
    left_out: set[str]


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
