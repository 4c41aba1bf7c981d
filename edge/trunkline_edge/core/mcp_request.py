"""The `mcp` entry of `tools`, by which a request in any API asks for a server's tools."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import Struct

from trunkline_edge.core.errors import quoted
from trunkline_edge.core.limits import MAX_MCP_SERVERS
from trunkline_edge.core.web_search import SearchRequest
from trunkline_protos.conversation_pb2 import ToolCall
from trunkline_protos.toolbroker_pb2 import ServerChoice, ServerTool
from trunkline_runtime.errors import InvalidRequest


# A mistyped key would make a filter match every tool, and so lift all approvals.
class ToolFilter(Struct, omit_defaults=True, forbid_unknown_fields=True):
    tool_names: list[str] | None = None
    read_only: bool | None = None

    @property
    def is_set(self) -> bool:
        return self.tool_names is not None or self.read_only is not None

    def matches(self, tool: ServerTool) -> bool:
        is_named = self.tool_names is None or tool.name in self.tool_names
        return is_named and self.read_only in (None, tool.read_only)


class ApprovalFilter(Struct, omit_defaults=True, forbid_unknown_fields=True):
    always: ToolFilter | None = None
    never: ToolFilter | None = None


class McpEntry(Struct, omit_defaults=True):
    server_label: str
    server_url: str | None = None
    server_description: str | None = None
    authorization: str | None = None
    headers: dict[str, str] | None = None
    allowed_tools: list[str] | ToolFilter | None = None
    require_approval: Literal["always", "never"] | ApprovalFilter | None = None

    def choice(self, tenant: str) -> ServerChoice:
        headers = dict(self.headers or {})
        if self.authorization:
            headers["Authorization"] = f"Bearer {self.authorization.removeprefix('Bearer ')}"
        return ServerChoice(
            label=self.server_label, url=self.server_url or "", headers=headers, tenant=tenant
        )

    def allows(self, tool: ServerTool) -> bool:
        allowed = self.allowed_tools
        return tool.name in allowed if isinstance(allowed, list) else allowed is None or allowed.matches(tool)

    def needs_approval(self, tool: ServerTool) -> bool:
        if tool.needs_approval:
            return True
        rule = self.require_approval
        if not isinstance(rule, ApprovalFilter):
            return rule != "never"
        always, never = (each and each.is_set and each.matches(tool) for each in (rule.always, rule.never))
        return bool(always) or not never

    def echo(self) -> dict[str, Any]:
        """The entry without its secrets."""
        public = msgspec.structs.replace(self, authorization=None, headers=None)
        return {"type": "mcp", **msgspec.to_builtins(public)}


@dataclass
class ApprovalAnswers:
    """The user's answers to the approval requests in a history. A call's `call_id` is its approval's id."""

    # The calls that were answered after the model's last output, and have no result yet.
    approved: list[ToolCall] = field(default_factory=list)
    declined: list[ToolCall] = field(default_factory=list)
    # Those of them that were approved, also if that was withdrawn.
    approved_ids: set[str] = field(default_factory=set)
    # Every decline in the history.
    declined_ids: set[str] = field(default_factory=set)


@dataclass
class ServerToolsRequest:
    """The MCP servers that a request names, with its call limit and approvals."""

    entries: dict[str, McpEntry] = field(default_factory=dict)
    max_calls: int | None = None
    answers: ApprovalAnswers = field(default_factory=ApprovalAnswers)
    # Whether the client's API has a step for approvals.
    can_ask: bool = True
    # A web search that only the edge can run. One that an upstream may run is among the hosted tools.
    search: SearchRequest | None = None

    def add(self, declared: dict[str, Any]) -> McpEntry:
        """Validates and adds one `mcp` entry of `tools`. Raises InvalidRequest if it cannot be honoured."""
        for key in ("command", "args", "connector_id", "tunnel_id"):
            if declared.get(key):
                raise InvalidRequest(
                    f"An `mcp` tool cannot have `{key}`. Name a configured server in `server_label`."
                )
        try:
            entry = msgspec.convert(declared, McpEntry)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"An `mcp` tool is not valid: {error}") from error
        if not entry.server_label:
            raise InvalidRequest("An `mcp` tool needs a `server_label`.")
        if self.entries.setdefault(entry.server_label, entry) != entry:
            raise InvalidRequest(f"Two `mcp` tools have the `server_label` {quoted(entry.server_label)}.")
        if len(self.entries) > MAX_MCP_SERVERS:
            raise InvalidRequest(f"The request names more than {MAX_MCP_SERVERS} MCP servers.")
        return entry
