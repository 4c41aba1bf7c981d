"""What the upstreams' formats share: the request spec, and parts of requests and answers."""

import json
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from trunkline_edge.upstreams.claude_tools import FittedSchema, fitted_schema, with_keys_renamed
from trunkline_edge.upstreams.joined_arguments import is_json_object
from trunkline_edge.upstreams.listing import ModelFacts
from trunkline_edge.upstreams.quirks import UpstreamQuirks
from trunkline_edge.upstreams.tool_limit import tools_within
from trunkline_edge.upstreams.union_types import with_single_types
from trunkline_edge.upstreams.vendors import Endpoint, Vendor
from trunkline_protos.conversation_pb2 import (
    Conversation,
    Item,
    OutputFormat,
    Tool,
    Usage,
)
from trunkline_runtime.errors import InvalidRequest

Json = dict[str, Any]

MAX_CALLS = 1024
_NEUTRAL_SAMPLING = {
    "top_k": 0,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}


@dataclass(frozen=True)
class UpstreamRequestSpec:
    """Everything that determines one request to an upstream."""

    upstream: str
    model: str
    vendor: Vendor
    tool_types: Container[str]
    conversation: Conversation
    facts: ModelFacts
    quirks: UpstreamQuirks
    max_output_tokens: int | None
    # Whether an item of reasoning may be sent.
    keeps: Callable[[Item], bool]
    extra_body: Json = field(default_factory=dict)

    @property
    def endpoint(self) -> Endpoint:
        if self.conversation.HasField("embedding"):
            return "embeddings"
        if self.conversation.HasField("completion"):
            has_suffix = self.conversation.completion.HasField("suffix")
            return self.vendor.infill_endpoint if has_suffix else self.vendor.completion_endpoint
        return self.quirks.endpoint_for(bool(self.conversation.tools))

    @property
    def sends_stop(self) -> bool:
        """Whether the upstream gets the stop sequences. If not, the edge applies them."""
        if self.endpoint == "v1/messages" and any(map(str.isspace, self.conversation.sampling.stop)):
            return False
        return self.endpoint != "responses" and "stop" not in self.quirks.refused_hints

    @property
    def effort(self) -> str | None:
        return self.quirks.effort(self.conversation.reasoning_effort)

    def sampling(self, honoured: Container[str]) -> Json:
        """Returns the sampling settings except the output limit. Raises for one that would have no effect."""
        settings: Json = {}
        for described, value in self.conversation.sampling.ListFields():
            name = described.name
            is_left_to_us = name == "max_output_tokens" or (name == "stop" and not self.sends_stop)
            if is_left_to_us or name in self.quirks.refused_hints:
                continue
            if name in honoured:
                settings[name] = list(value) if name == "stop" else value
            elif _NEUTRAL_SAMPLING.get(name) != value:
                raise InvalidRequest(
                    f"`{name}` is not supported by /{self.endpoint} of the upstream "
                    f"`{self.upstream}`. Leave it out."
                )
        if settings.get("seed", 0) >= 2**63:
            settings["seed"] -= 2**64
        return settings

    def hints(self, **fields: Any) -> Json:
        """Returns the optional fields that are set, and that the upstream has not refused."""
        refused = self.quirks.refused_hints
        return {name: value for name, value in fields.items() if value != "" and name not in refused}

    def chosen_tools(self, keep_all: bool) -> Sequence[Tool]:
        """Returns the tools to send. Few servers know `allowed_tools`, so only the allowed ones are sent."""
        choice = self.conversation.tool_choice
        tools = tools_within(self.quirks.max_tools, self.conversation)
        if not keep_all and (choice.among or choice.hosted_types) and choice.mode == choice.MODE_REQUIRED:
            names = {name.name for name in choice.among}
            tools = [tool for tool in tools if tool.name.name in names]
        if self._fitted_schemas:
            tools = [self._fitted(tool) for tool in tools]
        return tools if self.vendor.takes_union_types else list(map(with_single_types, tools))

    def replayed_arguments(self, arguments: str) -> str:
        """Wraps malformed arguments. Servers parse earlier calls, so one would fail every later turn."""
        if is_json_object(arguments):
            aliases = self._property_aliases
            return with_keys_renamed(arguments, aliases) if aliases else arguments
        return json.dumps({"malformed_arguments": arguments} if arguments.strip() else {}, ensure_ascii=False)

    def declared_arguments(self, written: str) -> str:
        """Returns a call's arguments under the names that the client declared."""
        return with_keys_renamed(written, {alias: name for name, alias in self._property_aliases.items()})

    def _fitted(self, tool: Tool) -> Tool:
        if (schema := self._fitted_schemas.get(tool.name.name)) is None:
            return tool
        (fitted := Tool()).CopyFrom(tool)
        fitted.parameters_json = schema.text
        return fitted

    @cached_property
    def _fitted_schemas(self) -> dict[str, FittedSchema]:
        """The schemas that Claude would refuse, by tool. On Messages any name may stand for Claude."""
        tools = self.conversation.tools if self.vendor.is_claude or self.endpoint == "v1/messages" else ()
        return {tool.name.name: schema for tool in tools if (schema := fitted_schema(tool.parameters_json))}

    @cached_property
    def _property_aliases(self) -> dict[str, str]:
        return {name: alias for each in self._fitted_schemas.values() for name, alias in each.aliases.items()}


@dataclass(frozen=True)
class UpstreamRequest:
    """A request body, and what it contains that affects headers and retries."""

    body: Json
    has_images: bool = False
    has_reasoning: bool = False
    # The optional features that it uses, by their names in quirks.py.
    features: Collection[str] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    # The settings that only this request goes without.
    left_out: Collection[str] = ()


def function_fields(tool: Tool) -> Json:
    parameters = msgspec.Raw(tool.parameters_json or '{"type":"object","properties":{}}')
    # Some servers refuse an empty description.
    return {
        "name": tool.name.name,
        "description": tool.description or tool.name.name,
        "parameters": parameters,
    }


def schema_fields(output: OutputFormat) -> Json | None:
    """Returns the fields of a `json_schema` format, or None if any JSON object will do."""
    if not output.name and output.schema_json == '{"type":"object"}':
        return None
    return {
        "name": output.name or "output",
        "schema": msgspec.Raw(output.schema_json),
        "strict": output.strict,
    }


def arguments_text(value: Any) -> str:
    """Returns arguments as JSON text. Some servers send an object instead."""
    return value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()


class TokenLogprob(msgspec.Struct):
    token: str = ""
    logprob: float | None = None
    piece: list[int] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: list["TokenLogprob"] | None = None


def usage_of(*counts: int | None) -> Usage:
    """Builds a Usage from the counts of input, cached, output, reasoning and cache-write tokens, in order."""
    names = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens", "cache_write_tokens")
    return Usage(**{name: min(max(n or 0, 0), 2**31) for name, n in zip(names, counts, strict=False)})
