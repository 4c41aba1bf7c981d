"""The turn loop, the same for every API and every model: offer the tools, generate, resolve the calls."""

from collections.abc import Sequence
from contextlib import aclosing

from trunkline_edge.core.errors import BrokenTurn, FruitlessTurn, report_for
from trunkline_edge.core.events import Ending, Finished, ServerCall, TurnBatches, TurnEvent
from trunkline_edge.core.interfaces import Model
from trunkline_edge.core.thread_offload import HEAVY_ITEMS, off_loop_if
from trunkline_edge.telemetry.request_context import note_retry
from trunkline_edge.turn.attempt import Attempt, Delivered
from trunkline_edge.turn.tool_offers import Offers, TurnTools
from trunkline_edge.turn.transcript import Transcript
from trunkline_protos.conversation_pb2 import (
    ROLE_SYSTEM,
    Conversation,
    Finish,
    Part,
    Sampling,
    ToolCall,
    ToolChoice,
    ToolResult,
    Usage,
)
from trunkline_runtime.errors import ContextOverflow, TrunklineError

MAX_CONTINUATIONS = 2
_NO_RESULT_YET = "[This call was received, and its result comes later. Do not make it again.]"

_ENDINGS = {
    Finish.REASON_MAX_OUTPUT_TOKENS: Ending.MAX_OUTPUT_TOKENS,
    Finish.REASON_CONTENT_FILTER: Ending.CONTENT_FILTER,
}


async def run_turn(
    conversation: Conversation, offers: Offers, model: Model, runs_tools: bool = False
) -> TurnBatches:
    """Runs one turn, and asks again if it is incomplete. Yields event batches, and Finished alone last."""
    tools = await offers.tools_for(conversation)
    request = await off_loop_if(len(conversation.items) > HEAVY_ITEMS, tools.for_model, conversation)
    choice = request.conversation.tool_choice
    needs_call = is_required = choice.mode == ToolChoice.MODE_REQUIRED
    can_hold = choice.mode == ToolChoice.MODE_AUTO
    delivered = Delivered(conversation)
    finishes: list[Finish] = []
    while True:
        attempt = Attempt(tools, delivered, needs_call, runs_tools)
        if is_held := needs_call and can_hold:
            choice.mode = ToolChoice.MODE_REQUIRED
        try:
            async with aclosing(model.generate(request)) as batches:
                async for batch in batches:
                    if events := await attempt.read(batch):
                        yield events
        except TrunklineError as error:
            if not is_held or attempt.events or not _may_refuse_the_hold(error):
                raise
            can_hold, choice.mode = False, ToolChoice.MODE_AUTO
            continue
        finishes.append(finish := attempt.checked_finish())
        ending = _ENDINGS.get(finish.reason, Ending.COMPLETE)
        if ending is not Ending.COMPLETE or (incomplete := attempt.incomplete()) is None:
            break
        needs_call = is_required or (
            (needs_call or incomplete.needs_call) and bool(request.conversation.tools)
        )
        if len(finishes) > MAX_CONTINUATIONS or (delivered.has_output and not needs_call):
            error_type = BrokenTurn if delivered.has_output else FruitlessTurn
            count = f" It was asked {len(finishes)} times." if len(finishes) > 1 else ""
            raise error_type(f"The model {incomplete.reason}.{count}")
        if not spend_output(request.conversation.sampling, finish.usage):
            ending = Ending.MAX_OUTPUT_TOKENS
            break
        note_retry(incomplete.kind)
        _remind(request.conversation, tools, attempt.events, incomplete.note)
    yield [Finished(_total(finishes), ending, finish.stop_sequence, finishes[0].cache_break)]


def spend_output(sampling: Sampling, usage: Usage) -> bool:
    """Subtracts a generation's output from `max_output_tokens`. Returns whether any tokens are left."""
    if sampling.HasField("max_output_tokens"):
        if sampling.max_output_tokens <= usage.output_tokens:
            return False
        sampling.max_output_tokens -= usage.output_tokens
    return True


def summed_usage(usages: Sequence[Usage]) -> Usage:
    names = (field.name for field in Usage.DESCRIPTOR.fields)
    return Usage(**{name: sum(getattr(usage, name) for usage in usages) for name in names})


def _may_refuse_the_hold(error: TrunklineError) -> bool:
    """Whether the error may be a refusal of `tool_choice: required`. Each server words that differently."""
    return report_for(error).status in (400, 502) and not isinstance(error, ContextOverflow)


def _remind(conversation: Conversation, tools: TurnTools, events: Sequence[TurnEvent], note: str) -> None:
    """Appends an attempt's output and a note. The earlier prompt stays a prefix, which is cached."""
    transcript = Transcript()
    transcript.add(events)
    conversation.items.extend(transcript.items())
    calls = [
        e.call if isinstance(e, ServerCall) else e for e in events if isinstance(e, ServerCall | ToolCall)
    ]
    for call in calls:
        conversation.items.add(call=tools.as_offered(call))
    for call in calls:
        conversation.items.add(result=ToolResult(call_id=call.call_id, parts=[Part(text=_NO_RESULT_YET)]))
    message = conversation.items.add().message
    message.role = ROLE_SYSTEM
    message.parts.append(Part(text=note))
    conversation.hints.is_automatic = True


def _total(finishes: Sequence[Finish]) -> Usage:
    """Sums the attempts' usage. Input counts once, since agents take input plus output for their context."""
    return Usage(
        input_tokens=finishes[0].usage.input_tokens,
        cached_tokens=finishes[0].usage.cached_tokens,
        cache_write_tokens=finishes[0].usage.cache_write_tokens,
        output_tokens=sum(finish.usage.output_tokens for finish in finishes),
        reasoning_tokens=sum(finish.usage.reasoning_tokens for finish in finishes),
    )
