"""One request's MCP servers and web search: lists their tools, checks approvals, and runs calls."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

from trunkline_edge.core.errors import quoted
from trunkline_edge.core.events import (
    ApprovalRequest,
    ListingTools,
    SearchCall,
    ServerCall,
    ServerResult,
    ToolsListed,
    TurnBatches,
)
from trunkline_edge.core.interfaces import ToolServers
from trunkline_edge.core.mcp_request import ServerToolsRequest
from trunkline_edge.core.mcp_result import Outcome
from trunkline_edge.turn.web_search import WebSearch
from trunkline_protos.conversation_pb2 import Conversation, Tool, ToolCall, ToolChoice, ToolName
from trunkline_protos.toolbroker_pb2 import CallRequest, ServerTool
from trunkline_runtime.errors import InvalidRequest, TrunklineError


@contextlib.contextmanager
def _cancelling(tasks: Sequence[asyncio.Task[Any]]) -> Iterator[None]:
    """Cancels the tasks on exit. A TaskGroup cannot stay open across a generator's `yield`."""
    try:
        yield
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()


class Toolbox:
    def __init__(
        self, request: ServerToolsRequest, servers: ToolServers, tenant: str, search: WebSearch | None = None
    ) -> None:
        self.has_refused_for_the_limit = False
        self.has_refused_to_ask = False
        self._request = request
        self._servers = servers
        self._search = search
        self._choices = {label: entry.choice(tenant) for label, entry in request.entries.items()}
        self._tools: dict[tuple[str, str], ServerTool] = {}
        self._errors: dict[str, str] = {}
        self._num_calls = 0

    async def list_tools(self) -> TurnBatches:
        listings = [
            asyncio.create_task(self._servers.list_tools(choice)) for choice in self._choices.values()
        ]
        with _cancelling(listings):
            for (label, entry), listing in zip(self._request.entries.items(), listings, strict=True):
                yield [ListingTools(label)]
                answer = await listing
                tools = [tool for tool in answer.tools if entry.allows(tool)]
                self._tools |= {(label, tool.name): tool for tool in tools}
                self._errors[label] = answer.error
                yield [ToolsListed(label, tools, answer.error)]

    def declare(self, conversation: Conversation) -> None:
        """Adds the tools in an order that depends only on their names, and resolves the tool choice."""
        declared = [
            Tool(
                name=ToolName(namespace=label, name=name, server_side=True),
                description=tool.description,
                parameters_json=tool.input_schema_json,
                namespace_description=self._request.entries[label].server_description or "",
            )
            for (label, name), tool in sorted(self._tools.items())
        ]
        conversation.tools.extend(declared)
        choice, served = (
            conversation.tool_choice,
            [tool for tool in conversation.tools if tool.name.server_side],
        )
        among = [name for chosen in choice.among for name in self._expanded(chosen, served, choice)]
        _set_among(choice, among)

    def _expanded(self, chosen: ToolName, declared: Sequence[Tool], choice: ToolChoice) -> list[ToolName]:
        """Expands one entry of the tool choice. A server's label with no name stands for all of its tools."""
        if not chosen.server_side:
            return [chosen]
        names = [
            tool.name
            for tool in declared
            if tool.name.namespace == chosen.namespace and chosen.name in ("", tool.name.name)
        ]
        if not names and choice.mode == ToolChoice.MODE_REQUIRED:
            raise InvalidRequest(f"`tool_choice` cannot be met. {self._absence(chosen)}")
        return names

    def _absence(self, name: ToolName) -> str:
        if name.namespace not in self._errors:
            return f"The request has no `mcp` tool with the `server_label` {quoted(name.namespace)}."
        wanted = f"tool {quoted(name.name)}" if name.name else "tool"
        return self._errors[name.namespace] or f"{quoted(name.namespace)} offers this request no {wanted}."

    async def admit(self, calls: Sequence[ServerCall]) -> tuple[list[ServerCall], list[ApprovalRequest]]:
        """Splits calls into those that run or are refused now, and those that wait for approval."""
        now, waiting = [], []
        for call in calls:
            call.problem = call.problem or self._refusal(call)
            self._num_calls += not call.problem
            if call.problem or not self._must_ask(call):
                now.append(call)
            else:
                call.call.call_id = await self._servers.ask_approval(self._call_request(call))
                waiting.append(ApprovalRequest(call.call))
        for index, call in enumerate(now):
            call.is_parallel_with_next = bool(waiting) or index < len(now) - 1
        return now, waiting

    def _refusal(self, call: ServerCall) -> str:
        if self._tool(call.call) is None and not isinstance(call, SearchCall):
            return f"The call did not run. {self._absence(call.call.name)}"
        if self._request.max_calls is not None and self._num_calls >= self._request.max_calls:
            self.has_refused_for_the_limit = True
            return (
                f"`max_tool_calls` is {self._request.max_calls}, so this call did not run. Answer without it."
            )
        if isinstance(call, SearchCall) and self._search and (refusal := self._search.refusal()):
            # The MCP servers' tools have no such limit, so they must stay.
            self.has_refused_for_the_limit |= not self._tools
            return refusal
        if self._must_ask(call) and not self._request.can_ask:
            self.has_refused_to_ask = True
            return (
                "This call needs approval, and this API has no step for that, so it did not run. "
                'It runs if `require_approval` is "never" and the configuration demands no approval.'
            )
        return ""

    def _tool(self, call: ToolCall) -> ServerTool | None:
        return self._tools.get((call.name.namespace, call.name.name))

    def _must_ask(self, call: ServerCall) -> bool:
        if call.approval_id or (tool := self._tool(call.call)) is None:
            return False
        return self._request.entries[call.call.name.namespace].needs_approval(tool)

    def _call_request(self, call: ServerCall) -> CallRequest:
        return CallRequest(
            server=self._choices[call.call.name.namespace],
            name=call.call.name.name,
            arguments_json=call.call.arguments,
            approval_id=call.approval_id,
        )

    async def run(self, calls: Sequence[ServerCall]) -> AsyncGenerator[ServerResult, None]:
        """Runs the calls concurrently, and yields their results in the calls' order.

        A tool that may write runs in order with its server's other calls, which may depend on it. In MCP
        that is any tool without `readOnlyHint: true`.
        """
        tasks: list[asyncio.Task[ServerResult]] = []
        since_write: dict[str, list[asyncio.Task[ServerResult]]] = {}
        last_write: dict[str, list[asyncio.Task[ServerResult]]] = {}
        with _cancelling(tasks):
            for call in calls:
                label, tool = call.call.name.namespace, self._tool(call.call)
                writes = tool is not None and not tool.read_only
                earlier = last_write.get(label, []) + (since_write.pop(label, []) if writes else [])
                tasks.append(task := asyncio.create_task(self._result(call, earlier)))
                if writes:
                    last_write[label] = [task]
                else:
                    since_write.setdefault(label, []).append(task)
            for task in tasks:
                yield await task

    async def _result(self, call: ServerCall, earlier: Sequence[asyncio.Task[ServerResult]]) -> ServerResult:
        if earlier:
            await asyncio.wait(earlier)
        if isinstance(call, SearchCall) and self._search:
            return await self._search.run(call)
        return ServerResult(call.call.call_id, await self._outcome(call))

    async def _outcome(self, call: ServerCall) -> Outcome:
        if call.problem:
            return Outcome.error(call.problem)
        try:
            return Outcome.of(await self._servers.call(self._call_request(call)))
        except TrunklineError as error:
            return Outcome.error(f"{error} The call may have run.")


def withdraw_server_tools(conversation: Conversation) -> None:
    own = [tool for tool in conversation.tools if not tool.name.server_side]
    del conversation.tools[:]
    conversation.tools.extend(own)
    choice = conversation.tool_choice
    _set_among(choice, [name for name in choice.among if not name.server_side])


def _set_among(choice: ToolChoice, among: Sequence[ToolName]) -> None:
    """Replaces the allowed tools. An empty list would allow all, so emptying it sets MODE_NONE."""
    if choice.among and not among and not choice.hosted_types:
        choice.mode = ToolChoice.MODE_NONE
    del choice.among[:]
    choice.among.extend(among)
