"""The types of a Responses request body. Replayed items may lack some fields."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, field

from trunkline_edge.apis.fields import (
    CallLimit,
    Json,
    OpenAiSampling,
    TokenLimit,
    TopK,
    TopLogprobs,
)


# `gc=False`: decoded JSON has no cycles, and the garbage collector would rescan a long history.
class Part(Struct, gc=False):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | dict[str, Any] | None = None
    detail: str | None = None
    filename: str | None = None
    file_data: str | None = None
    encrypted_content: str | None = None


class CustomFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Tool(Struct):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[Tool] | None" = None
    execution: str | None = None
    defer_loading: bool | None = None


class ToolChoice(Struct):
    type: str = "function"
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ToolChoice] | None" = None


class Item(Struct, gc=False):
    """Every kind of input item in one shape, because a message need not carry a `type` to tag it by."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[Part] | Part | None = None
    tools: list[Tool] | None = None
    execution: str | None = None
    encrypted_content: str | None = None
    phase: str | None = None
    server_label: str | None = None
    error: Any = None
    approval_request_id: str | None = None
    approve: bool | None = None
    reason: str | None = None
    reasoning: "Reasoning | None" = None
    # These are Trunkline's extensions to an `mcp_call`.
    images: list[str] | None = None
    parallel_with_next: bool | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class Text(Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None


class CacheOptions(Struct):
    prewarm: bool | None = None


class Request(OpenAiSampling):
    model: str = ""
    input: str | list[Item] | None = None
    instructions: str | None = None
    stream: bool | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    top_k: TopK | None = None
    max_output_tokens: TokenLimit | None = None
    max_tool_calls: CallLimit | None = None
    # It is decoded later, within a limit on its keys.
    metadata: Annotated[Raw, Meta(extra_json_schema={"type": ["object", "null"]})] = field(
        default_factory=lambda: Raw(b"null")
    )
    prompt_cache_key: str | None = None
    prompt_cache_options: CacheOptions | None = None
    include: list[str] | None = None
    top_logprobs: TopLogprobs | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    generate: bool | None = None
    truncation: str | None = None
    client_metadata: Any = None
    # A WebSocket frame has this.
    type: str | None = None
    # These unsupported fields are decoded only so that setting one gives an error.
    conversation: Any = None
    background: Any = None
    prompt: Any = None
    moderation: Any = None
