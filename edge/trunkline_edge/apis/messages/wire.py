"""The types of a Messages request body."""

from typing import Any, Literal

from msgspec import Struct

from trunkline_edge.apis.fields import CallLimit, Json, Probability, TokenLimit, TopK
from trunkline_edge.apis.responses.wire import Item


class Source(Struct, gc=False):
    type: str = "base64"
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class CacheControl(Struct, gc=False):
    ttl: str | None = None


class Tool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    cache_control: CacheControl | None = None


class ToolChange(Struct):
    """The tool that a message adds or removes: by its name, or written out."""

    name: str | None = None
    definition: Tool | None = None


class Block(Struct, gc=False):
    """Every kind of content block in one shape."""

    type: str = "text"
    text: str | None = None
    source: Source | str | None = None
    title: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[Block] | Block | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    encrypted_content: str | None = None
    error_code: str | None = None
    tool: ToolChange | None = None
    cache_control: CacheControl | None = None
    mcp: list[Item] | None = None


class Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]
    mcp: list[Item] | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "mcp", "none"]
    name: str | None = None
    server_label: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str
    budget_tokens: int | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json | None = None


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class Request(Struct):
    messages: list[Message]
    model: str = ""
    system: str | list[Block] | None = None
    stream: bool | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    max_tool_calls: CallLimit | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: list[str] | None = None
    temperature: Probability | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    cache_control: CacheControl | None = None
    # These unsupported fields are decoded only so that setting one gives an error.
    mcp_servers: Any = None
    container: Any = None
    compaction: Any = None
    thread: Any = None
