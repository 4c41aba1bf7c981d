"""All of a broker's MCP servers, and what a request may do with them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import pydantic_core

from trunkline_protos.conversation_pb2 import Part
from trunkline_protos.toolbroker_pb2 import (
    CallRequest,
    CallResponse,
    ListToolsResponse,
    ServerChoice,
    ServerStatus,
    SettleApprovalsRequest,
)
from trunkline_runtime.config import Config
from trunkline_runtime.errors import InvalidRequest, StartupError, Unavailable
from trunkline_runtime.reloading import Generations, SharedResources
from trunkline_runtime.tasks import in_background
from trunkline_toolbroker.servers.approvals import Approvals
from trunkline_toolbroker.servers.endpoint import Endpoint, ServerError, token_folder
from trunkline_toolbroker.servers.limits import MAX_MESSAGE_BYTES
from trunkline_toolbroker.servers.requested import RequestedServers
from trunkline_toolbroker.servers.server import Server


class Registry:
    """Lists and calls the tools of configured servers, and of those that a request names by URL."""

    def __init__(
        self, configured: Mapping[str, Server], requested: RequestedServers, approvals: Approvals
    ) -> None:
        self._configured = configured
        self._requested = requested
        self._approvals = approvals

    def statuses(self) -> list[ServerStatus]:
        return [server.status() for server in self._configured.values()]

    def is_configured(self, choice: ServerChoice) -> bool:
        return not choice.url and choice.label in self._configured

    def reconnect(self, label: str) -> None:
        if label not in self._configured:
            raise InvalidRequest(self._unknown(label))
        self._configured[label].restart()

    async def list_tools(self, choice: ServerChoice) -> ListToolsResponse:
        try:
            with self._using(choice) as server:
                return ListToolsResponse(tools=(await server.ready()).tools.values())
        except ServerError as error:
            return ListToolsResponse(error=str(error))

    async def ask_approval(self, call: CallRequest) -> str:
        return await asyncio.to_thread(self._approvals.ask, call)

    async def settle_approvals(self, answers: SettleApprovalsRequest) -> list[str]:
        return await asyncio.to_thread(self._approvals.settle, answers)

    async def call(self, call: CallRequest) -> CallResponse:
        try:
            arguments = _arguments(call.arguments_json)
            with self._using(call.server) as server:
                connection = await server.ready()
                if call.name not in connection.tools:
                    raise ServerError(
                        f"The MCP server {call.server.label!r:.100} has no tool {call.name!r:.200}."
                    )
                # This check comes last, so that an approval is not spent on a call that cannot be sent.
                await self._check_approval(call, connection.tools[call.name].needs_approval)
                return await server.call(connection, call.name, arguments)
        except ServerError as error:
            return CallResponse(parts=[Part(text=str(error))], is_error=True)

    async def _check_approval(self, call: CallRequest, is_needed: bool) -> None:
        try:
            if call.approval_id and (refusal := await asyncio.to_thread(self._approvals.spend, call)):
                raise ServerError(refusal)
        except Unavailable as error:
            raise ServerError(f"The call did not run. {error}") from error
        if is_needed and not call.approval_id:
            raise ServerError("The call did not run: the configuration demands an approval for this tool.")

    @contextlib.contextmanager
    def _using(self, choice: ServerChoice) -> Iterator[Server]:
        if choice.url:
            with self._requested.using(choice) as server:
                yield server
        elif choice.label in self._configured:
            yield self._configured[choice.label]
        else:
            raise ServerError(self._unknown(choice.label))

    def _unknown(self, label: str) -> str:
        known = "`GET /mcp` lists those that you may use." if self._configured else "None is configured."
        return f"There is no MCP server {label!r:.100}. {known}"


def _arguments(text: str) -> dict[str, Any]:
    data = text.encode()
    if len(data) > MAX_MESSAGE_BYTES:
        raise ServerError(f"The arguments are over the limit of {MAX_MESSAGE_BYTES // 2**20} MB.")
    try:
        # This is the SDK's JSON parser, so it refuses now what would later break the connection's writer.
        arguments = pydantic_core.from_json(data.strip() or b"{}", allow_inf_nan=False)
    except ValueError as error:
        raise ServerError(f"The arguments are not valid JSON: {error}.") from error
    if not isinstance(arguments, dict):
        raise ServerError("The arguments must be a JSON object.")
    return arguments


@contextlib.asynccontextmanager
async def _started(endpoint: Endpoint, retries: bool) -> AsyncIterator[Server]:
    server = Server(endpoint, retries=retries)
    try:
        yield server
    finally:
        await server.stop()


@contextlib.asynccontextmanager
async def _configured_servers(
    config: Config, shared: SharedResources, *, retries: bool
) -> AsyncIterator[dict[str, Server]]:
    tokens = token_folder(config.state_path)
    exits = {label: contextlib.AsyncExitStack() for label, each in config.mcp_servers.items() if each.enabled}
    try:
        yield {
            label: await exits[label].enter_async_context(
                shared.using(_started, Endpoint(label, config.mcp_servers[label], tokens), retries)
            )
            for label in sorted(exits)
        }
    finally:
        await asyncio.gather(*(each.aclose() for each in exits.values()))


@contextlib.asynccontextmanager
async def _requested_servers(config: Config) -> AsyncIterator[RequestedServers]:
    requested = RequestedServers(config)
    try:
        yield requested
    finally:
        await requested.close()


@contextlib.asynccontextmanager
async def running_servers(config: Config) -> AsyncIterator[Generations[Registry]]:
    """Starts the configured servers, and waits only for those that are `required`."""
    shared, approvals = SharedResources(), Approvals(config.state_path)

    @contextlib.asynccontextmanager
    async def registry(config: Config) -> AsyncIterator[Registry]:
        # A request's own connections last until one of the keys that allow them changes.
        remote = {label: server for label, server in config.mcp_servers.items() if server.url}
        allowing = Config(mcp_servers=remote, allowed_mcp_urls=config.allowed_mcp_urls)
        async with (
            shared.using(_requested_servers, allowing) as requested,
            _configured_servers(config, shared, retries=True) as servers,
        ):
            failures = [
                f"The required MCP server {label!r} failed. {reason}"
                for label, server in servers.items()
                if server.endpoint.config.required and (reason := (await server.settled()).reason)
            ]
            if failures:
                raise StartupError("\n".join(failures))
            yield Registry(servers, requested, approvals)

    async with Generations(registry, config) as registries, in_background(approvals.keep_swept()):
        yield registries


async def check_servers(config: Config) -> list[ServerStatus]:
    """Starts each configured server once, and stops it. Returns their statuses, sorted by name."""
    async with _configured_servers(config, SharedResources(), retries=False) as servers:
        return await asyncio.gather(*(server.settled() for server in servers.values()))
