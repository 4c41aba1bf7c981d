"""The loop for server-side tools: the model calls, the toolbroker runs them, and the model continues."""

from collections.abc import Sequence
from contextlib import aclosing

from trunkline_edge.core.errors import FruitlessTurn
from trunkline_edge.core.events import Ending, Finished, ServerCall, TurnBatches
from trunkline_edge.core.interfaces import Model, ToolServers
from trunkline_edge.core.mcp_request import ServerToolsRequest
from trunkline_edge.turn.loop import run_turn, spend_output, summed_usage
from trunkline_edge.turn.queue_retry import QueueRetryingModel
from trunkline_edge.turn.server_toolbox import Toolbox, withdraw_server_tools
from trunkline_edge.turn.tool_offers import Offers
from trunkline_edge.turn.transcript import Transcript
from trunkline_edge.turn.web_search import WebSearch
from trunkline_protos.conversation_pb2 import Conversation, ToolCall, ToolChoice, ToolResult

MAX_ROUNDS = 100
# The turn fails after this many consecutive rounds in which every call was refused.
MAX_REFUSED_ROUNDS = 4


class ServerToolsTurn:
    """A turn of several rounds. Each is appended to the conversation as a later request would replay it."""

    def __init__(
        self,
        conversation: Conversation,
        request: ServerToolsRequest,
        answered: Sequence[ServerCall],
        offers: Offers,
        servers: ToolServers,
        model: Model,
        search: WebSearch | None,
    ) -> None:
        self._conversation = conversation
        self._answered = answered
        self._has_declined = bool(request.answers.declined)
        self._offers = offers
        self._model = model
        self._toolbox = Toolbox(request, servers, conversation.tenant, search)
        # A turn that only searches is an agent's ordinary turn, so a call of no known tool is the client's.
        self._uses_mcp = bool(request.entries or answered)
        self._rounds: list[Finished] = []
        self._num_refused_rounds = 0
        self._goes_on = True

    async def run(self) -> TurnBatches:
        """Yields the same events as `run_turn`, and those of the server-side calls."""
        step = self._begin
        while self._goes_on:
            async with aclosing(step()) as batches:
                async for events in batches:
                    yield events
            step = self._round
        last = self._rounds[-1]
        usage = summed_usage([finished.usage for finished in self._rounds])
        if not self._uses_mcp:
            # Agents take input plus output for the size of their context, so the input counts once.
            written = usage.output_tokens, usage.reasoning_tokens
            usage.CopyFrom(last.usage)
            usage.output_tokens, usage.reasoning_tokens = written
        yield [Finished(usage, last.ending, last.stop_sequence, self._rounds[0].cache_break)]

    async def _begin(self) -> TurnBatches:
        async with aclosing(self._toolbox.list_tools()) as listings:
            async for events in listings:
                yield events
        self._toolbox.declare(self._conversation)
        if self._has_declined:
            self._lift_requirement()
        if not self._answered:
            return
        calls, _ = await self._toolbox.admit(self._answered)
        places = {item.result.call_id: item.result for item in self._conversation.items}
        async with aclosing(self._run_calls(calls, [places[call.approval_id] for call in calls])) as batches:
            async for events in batches:
                yield events
        self._lift_requirement()

    async def _round(self) -> TurnBatches:
        transcript = Transcript()
        # The calls run only after the generation has succeeded, so a failed one can be retried.
        written: list[ServerCall] = []
        has_client_call = False
        model = QueueRetryingModel(self._model) if self._rounds or self._answered else self._model
        # A search that was withdrawn at its limit is an unknown tool too, but the client cannot run it.
        keeps_unknown = self._uses_mcp or self._toolbox.has_refused_for_the_limit
        async with aclosing(run_turn(self._conversation, self._offers, model, keeps_unknown)) as batches:
            async for events in batches:
                written += [event for event in events if isinstance(event, ServerCall)]
                self._rounds += [event for event in events if isinstance(event, Finished)]
                has_client_call |= any(isinstance(event, ToolCall) for event in events)
                if passed := [event for event in events if not isinstance(event, ServerCall | Finished)]:
                    transcript.add(passed)
                    yield [*passed]
        calls, approvals = await self._toolbox.admit(written)
        items = self._conversation.items
        items.extend(transcript.items())
        for call in calls:
            items.add(call=call.call)
        results = [items.add(result=ToolResult(call_id=call.call.call_id)).result for call in calls]
        async with aclosing(self._run_calls(calls, results)) as batches:
            async for events in batches:
                yield events
        if approvals:
            yield [*approvals]
        self._goes_on = bool(calls) and not (approvals or has_client_call) and self._prepare_next(calls)

    async def _run_calls(self, calls: Sequence[ServerCall], places: Sequence[ToolResult]) -> TurnBatches:
        if not calls:
            return
        yield [*calls]
        remaining = iter(places)
        async with aclosing(self._toolbox.run(calls)) as results:
            async for result in results:
                place = next(remaining)
                del place.parts[:]
                place.parts.extend(result.outcome.parts())
                yield [result]

    def _prepare_next(self, calls: Sequence[ServerCall]) -> bool:
        """Says whether there is a next round, or raises if the model is getting nowhere."""
        conversation, finished = self._conversation, self._rounds[-1]
        if finished.ending is Ending.COMPLETE and not spend_output(conversation.sampling, finished.usage):
            finished.ending = Ending.MAX_OUTPUT_TOKENS
        if finished.ending is not Ending.COMPLETE:
            return False
        is_refused = all(call.problem for call in calls)
        self._num_refused_rounds = self._num_refused_rounds + 1 if is_refused else 0
        if self._num_refused_rounds >= MAX_REFUSED_ROUNDS:
            raise FruitlessTurn(
                f"The model's calls were refused {MAX_REFUSED_ROUNDS} times in a row. {calls[-1].problem}"
            )
        if len(self._rounds) >= MAX_ROUNDS:
            raise FruitlessTurn(
                f"The model still calls tools after {MAX_ROUNDS} rounds. Send its output back to go on."
            )
        if not is_refused or self._toolbox.has_refused_for_the_limit or self._toolbox.has_refused_to_ask:
            self._lift_requirement()
        if self._toolbox.has_refused_for_the_limit:
            withdraw_server_tools(conversation)
        conversation.hints.is_automatic = True
        return True

    def _lift_requirement(self) -> None:
        """Relaxes `tool_choice: required` after the first call. Otherwise the model could never answer."""
        choice = self._conversation.tool_choice
        if choice.mode == ToolChoice.MODE_REQUIRED:
            choice.mode = ToolChoice.MODE_AUTO
