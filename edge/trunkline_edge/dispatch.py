"""Routes a decoded request of any API to the local or upstream model that it names, and starts its turn."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import dataclass, replace

from trunkline_edge.core import hosted_tools
from trunkline_edge.core.errors import UnknownModel
from trunkline_edge.core.events import (
    Accepted,
    Ending,
    Finished,
    ListingTools,
    ServerCall,
    ToolsListed,
    TurnBatches,
    TurnEvent,
)
from trunkline_edge.core.extra_fields import TEMPLATE_FIELDS, leave_out_fields
from trunkline_edge.core.interfaces import Model, is_local
from trunkline_edge.core.request import Purpose, TurnRequest
from trunkline_edge.core.thread_offload import HEAVY_ITEMS, off_loop_if
from trunkline_edge.core.token_estimate import estimate_tokens
from trunkline_edge.model_routes import Affinity, RoutePlan
from trunkline_edge.services import Services
from trunkline_edge.telemetry.request_context import current_context
from trunkline_edge.turn.approvals import settle_approvals
from trunkline_edge.turn.compaction import compact
from trunkline_edge.turn.loop import run_turn
from trunkline_edge.turn.plain import run_plain
from trunkline_edge.turn.server_tool_loop import ServerToolsTurn
from trunkline_edge.turn.server_toolbox import Toolbox
from trunkline_edge.turn.validation import check_conversation
from trunkline_edge.turn.web_search import WebSearch, declare_search
from trunkline_edge.upstreams.embeddings import MAX_UPSTREAM_INPUTS
from trunkline_edge.upstreams.extras import ModelWithExtras, takes_pdfs
from trunkline_edge.upstreams.model import UpstreamModel
from trunkline_edge.upstreams.quirks import randomness_settings
from trunkline_edge.workers.router import conversation_key
from trunkline_protos.conversation_pb2 import ROLE_ASSISTANT, Conversation, Usage
from trunkline_protos.inference_pb2 import GenerateRequest

ESTIMATE_HEADER = "x-trunkline-estimate"

# Cancels its block if the client hangs up.
ClientWatch = AbstractAsyncContextManager[None]


@dataclass(frozen=True)
class RunningTurn:
    # The turn is lazy: nothing runs until this is iterated.
    events: TurnBatches
    # The fields, and the types of tools, items and parts, that this model does not get. It can still grow.
    left_out: set[str]


@dataclass(frozen=True)
class TokenCount:
    input_tokens: int
    headers: dict[str, str]
    left_out: set[str]


async def dispatch(
    services: Services, request: TurnRequest, tenant: str, client: ClientWatch | None = None
) -> RunningTurn:
    """Starts the request's turn on the model that it names, or on the first of a route's that answers."""
    # This comes first, so that a decline stands even if the request is then refused.
    answered = await settle_approvals(request.server_tools.answers, services.broker, tenant)
    plan = await _admit(services, request, tenant)
    if len(plan.models) == 1:
        current_context().answered_by = plan.models[0]
        return await _start(services, replace(request, model=plan.models[0]), answered, client)
    left_out: set[str] = set()

    async def attempt(name: str) -> TurnBatches:
        turn = await _start(services, _copy_for(name, request), answered, None)
        async with aclosing(turn.events) as batches:
            async for events in batches:
                if _is_output(events):
                    left_out.update(turn.left_out)
                yield events

    return RunningTurn(plan.stream(attempt, _is_output, request.purpose is Purpose.PREWARM), left_out)


async def _admit(services: Services, request: TurnRequest, tenant: str) -> RoutePlan:
    """Checks the request against its key's limits, and returns the models to try."""
    name, conversation, routes = request.model, request.conversation, services.routes
    conversation.tenant = tenant
    await check_conversation(conversation)
    caller = services.keys.caller(tenant)
    if name in routes.models:
        plan = routes.plan(request, caller.may_use, _affinity(request))
    else:
        upstream = await _upstream(services, name)
        name = name if upstream else await services.workers.full_name(name, caller.may_use)
        caller.check_model(upstream.name if upstream else name)
        plan = RoutePlan([name])
    caller.admit_turn(request.server_tools)
    return plan


def _affinity(request: TurnRequest) -> Affinity:
    conversation = request.conversation
    key = conversation_key(request.model, conversation, _thread(request))
    is_new = not any(
        item.HasField("call") or item.message.role == ROLE_ASSISTANT for item in conversation.items
    )
    return Affinity(key, is_new)


def _thread(request: TurnRequest) -> str:
    return request.thread_id or request.conversation.hints.prompt_cache_key


def _copy_for(name: str, request: TurnRequest) -> TurnRequest:
    """Copies the request for one of a route's models, since a turn fits the conversation to its model."""
    (conversation := Conversation()).CopyFrom(request.conversation)
    return replace(request, model=name, conversation=conversation)


def _is_output(events: Sequence[TurnEvent]) -> bool:
    return not all(isinstance(event, Accepted | ListingTools | ToolsListed) for event in events)


async def _start(
    services: Services, request: TurnRequest, answered: Sequence[ServerCall], client: ClientWatch | None
) -> RunningTurn:
    """Finds the model, and picks its loop: prewarm, compaction, server-side tools or plain."""
    conversation, tenant = request.conversation, request.conversation.tenant
    model, left_out, search = await _find_model(services, request)
    server_tools = request.server_tools
    keeps_pdfs = request.purpose is Purpose.ANSWER and bool(request.file_part_type) and takes_pdfs(model)
    has_extras = keeps_pdfs or request.extra_fields or randomness_settings(conversation)
    if isinstance(model, UpstreamModel) and has_extras:
        model = ModelWithExtras(model, tenant, request.extra_fields, left_out)
    else:
        leave_out_fields((name for name in request.extra_fields if name not in TEMPLATE_FIELDS), left_out)
    if request.file_part_type:
        async with client or nullcontext():
            await services.files.read_all(request, keeps_pdfs, left_out)
    if request.purpose is Purpose.PREWARM:
        events = _prewarm(services, request, model)
    elif request.purpose is Purpose.PLAIN:
        events = run_plain(conversation, model, None if is_local(model) else MAX_UPSTREAM_INPUTS)
    elif request.purpose is Purpose.COMPACT:
        events = compact(conversation, services.offers, model)
    elif server_tools.entries or answered or search:
        turn = ServerToolsTurn(
            conversation, server_tools, answered, services.offers, services.broker, model, search
        )
        events = turn.run()
    else:
        events = run_turn(conversation, services.offers, model)
    if services.config.idle_prefill and is_local(model):
        events = services.idle_prefill.follow(request, _thread(request), events)
    events = services.keys.caller(tenant).until_revoked(events)
    return RunningTurn(services.monitor.watch(events, model=request.model, left_out=left_out), left_out)


async def count_tokens(services: Services, request: TurnRequest, tenant: str) -> TokenCount:
    """Counts the prompt's tokens: exactly for a local model, and by estimate for an upstream."""
    plan = await _admit(services, request, tenant)
    return await plan.probe(lambda name: _count(services, _copy_for(name, request)))


async def _count(services: Services, request: TurnRequest) -> TokenCount:
    model, left_out, _ = await _find_model(services, request)
    await services.files.read_all(request, False, left_out)
    shown = await _first_round(services, request)
    if is_local(model):
        return TokenCount(await model.count_tokens(shown), {}, left_out)
    return TokenCount(estimate_tokens(shown.conversation), {ESTIMATE_HEADER: "true"}, left_out)


async def _upstream(services: Services, name: str) -> UpstreamModel | None:
    """A local name wins over any upstream's pattern."""
    return await services.upstreams.model(name) if name and not services.workers.serves(name) else None


async def _find_model(services: Services, request: TurnRequest) -> tuple[Model, set[str], WebSearch | None]:
    """Returns the model, what it does not get of the request, and the search that the edge runs for it."""
    name, conversation = request.model, request.conversation
    upstream = await _upstream(services, name)
    (caller := services.keys.caller(conversation.tenant)).check_model(upstream.name if upstream else name)
    model = upstream or _local_model(services, request)
    current_context().model = services.upstreams.label(name) if upstream else name
    has_hosted = request.has_hosted_items or conversation.hosted_tools
    left_out = request.left_out.union(model.left_out(conversation) if has_hosted else ())
    config = services.search_for(caller)
    limits = declare_search(conversation, request.server_tools.search, config is not None, left_out)
    search = WebSearch(config, limits, services.broker, conversation.tenant) if config and limits else None
    hosted_tools.leave_out(conversation, left_out)
    if conversation.hints.verbosity and not upstream:
        left_out.add("verbosity")
    return model, left_out, search


def _local_model(services: Services, request: TurnRequest) -> Model:
    may_use = services.keys.caller(request.conversation.tenant).may_use
    try:
        return services.workers.model(request.model, _thread(request), may_use)
    except UnknownModel as error:
        routes = [name for name, models in services.routes.models.items() if any(map(may_use, models))]
        others = {"Upstreams serve": filter(may_use, services.upstreams.patterns()), "The routes are": routes}
        listed = [f"{words}: {names}." for words, each in others.items() if (names := ", ".join(each))]
        raise UnknownModel(" ".join([str(error), *listed])) from error


async def _first_round(services: Services, request: TurnRequest) -> GenerateRequest:
    """Builds the first request that the model would get, without running any tool."""
    conversation = request.conversation
    toolbox = Toolbox(request.server_tools, services.broker, conversation.tenant)
    async for _ in toolbox.list_tools():
        pass
    toolbox.declare(conversation)
    tools = await services.offers.tools_for(conversation)
    return await off_loop_if(len(conversation.items) > HEAVY_ITEMS, tools.for_model, conversation)


async def _prewarm(services: Services, request: TurnRequest, model: Model) -> TurnBatches:
    """Prefills a local model's KV cache. An upstream is skipped, since that would cost money or quota."""
    usage = Usage()
    if is_local(model) and request.conversation.items:
        shown = await _first_round(services, request)
        shown.prefill_only = True
        async with aclosing(model.generate(shown)) as batches:
            async for batch in batches:
                if batch and batch[0].HasField("accepted"):
                    yield [Accepted(batch[0].accepted.worker)]
                if batch and batch[-1].HasField("finish"):
                    usage = batch[-1].finish.usage
    yield [Finished(usage, Ending.COMPLETE)]
