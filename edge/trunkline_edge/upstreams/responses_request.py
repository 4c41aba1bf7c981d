"""Writes a conversation as a Responses request. Items carry no ids, since nothing is stored upstream."""

from collections.abc import Sequence

import msgspec

from trunkline_edge.core.extra_fields import leave_out_fields
from trunkline_edge.upstreams.chat_state import OWN_PREFIX
from trunkline_edge.upstreams.history import Exchange, ModelTurn, arrange, pdf_fields, text_of
from trunkline_edge.upstreams.hosted_tools import item_entry, tool_entry
from trunkline_edge.upstreams.wire import (
    Json,
    UpstreamRequest,
    UpstreamRequestSpec,
    function_fields,
    schema_fields,
)
from trunkline_protos.conversation_pb2 import (
    ROLE_SYSTEM,
    TOOL_KIND_CUSTOM,
    Item,
    Message,
    Part,
    Tool,
    ToolChoice,
)
from trunkline_runtime.custom_tools import CUSTOM_INPUT_KEY

_SAMPLING = ("temperature", "top_p", "top_logprobs")
_MODES = {ToolChoice.MODE_AUTO: "auto", ToolChoice.MODE_NONE: "none", ToolChoice.MODE_REQUIRED: "required"}


# A long history has hundreds of these, and a struct is built and encoded more quickly than a dict.
class _Call(msgspec.Struct, tag="function_call", gc=False):
    call_id: str
    name: str
    arguments: str


class _CustomCall(msgspec.Struct, tag="custom_tool_call", gc=False):
    call_id: str
    name: str
    input: str


class _Output(msgspec.Struct, tag="function_call_output", gc=False):
    call_id: str
    output: str | list[Json]


class _CustomOutput(_Output, tag="custom_tool_call_output"):
    pass


_Item = Json | msgspec.Struct


def responses_request(spec: UpstreamRequestSpec) -> UpstreamRequest:
    conversation, items = spec.conversation, _Items(spec)
    # A Chat upstream can move a model to this endpoint, which takes no extra fields.
    leave_out_fields(conversation.extra_fields, set())
    history, hints = arrange(conversation, spec.quirks.short_ids), conversation.hints
    body = {
        "model": spec.model,
        "input": items.write(history.entries),
        "stream": True,
        "store": False,
        **spec.hints(include=["reasoning.encrypted_content"], prompt_cache_key=hints.prompt_cache_key),
        **spec.sampling(_SAMPLING),
        **_tools(spec),
    }
    if "top_logprobs" in body:
        body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
    optional = {
        "instructions": history.instructions,
        "max_output_tokens": spec.max_output_tokens,
        "reasoning": spec.hints(effort=spec.effort or "", summary=hints.reasoning_summary),
        "text": spec.hints(verbosity=hints.verbosity) | _format(spec),
    }
    body.update({key: value for key, value in optional.items() if value})
    if not body["input"] and history.instructions:
        body["input"] = [{"type": "message", "role": "developer", "content": body.pop("instructions")}]
    return UpstreamRequest(body, items.has_images, items.has_reasoning)


def _format(spec: UpstreamRequestSpec) -> Json:
    if not spec.conversation.HasField("output_format"):
        return {}
    schema = schema_fields(spec.conversation.output_format)
    return {"format": {"type": "json_schema", **schema} if schema else {"type": "json_object"}}


def _tools(spec: UpstreamRequestSpec) -> Json:
    choice = spec.conversation.tool_choice
    is_named = choice.mode == ToolChoice.MODE_REQUIRED and len(choice.among) == 1 and not choice.hosted_types
    is_narrowed = choice.hosted_types or (choice.among and not is_named)
    tools = [_tool(tool, spec) for tool in spec.chosen_tools(keep_all=is_named)]
    mode: str | Json = _MODES[choice.mode]
    if is_named:
        name = choice.among[0].name
        mode = {"type": next(tool["type"] for tool in tools if tool["name"] == name), "name": name}
    for hosted in spec.conversation.hosted_tools:
        is_chosen = not is_narrowed or hosted.type in choice.hosted_types
        if is_chosen and (entry := tool_entry(hosted, spec.tool_types)):
            tools.append(entry)
    if not tools:
        return {}
    return {"tools": tools, "tool_choice": mode, **spec.hints(parallel_tool_calls=not choice.single_call)}


def _tool(tool: Tool, spec: UpstreamRequestSpec) -> Json:
    if "custom" not in spec.tool_types or tool.kind != TOOL_KIND_CUSTOM:
        # `strict` is always sent, because this API's default is true.
        return {"type": "function", **function_fields(tool), "strict": tool.strict}
    name = tool.name.name
    entry: Json = {"type": "custom", "name": name, "description": tool.bare_description or name}
    if syntax := tool.WhichOneof("format"):
        entry["format"] = {"type": "grammar", "syntax": syntax, "definition": getattr(tool, syntax)}
    return entry


class _Items:
    def __init__(self, spec: UpstreamRequestSpec) -> None:
        self.has_images = False
        self.has_reasoning = False
        self._spec = spec
        self._takes_custom = "custom" in spec.tool_types

    def write(self, entries: Sequence[Message | ModelTurn]) -> list[_Item]:
        items: list[_Item] = []
        for entry in entries:
            if isinstance(entry, ModelTurn):
                self._add_turn(entry, items)
            else:
                is_system = entry.role == ROLE_SYSTEM and not self._spec.quirks.system_first
                role = "developer" if is_system else "user"
                items.append({"type": "message", "role": role, "content": self._parts(entry.parts)})
        return items

    def _parts(self, parts: Sequence[Part]) -> list[Json]:
        return [self._part(part) for part in parts]

    def _part(self, part: Part) -> Json:
        if part.HasField("file"):
            return {"type": "input_file", **pdf_fields(part.file)}
        if self._spec.quirks.text_only or not part.HasField("image_url"):
            return {"type": "input_text", "text": text_of([part])}
        self.has_images = True
        return {"type": "input_image", "image_url": part.image_url, "detail": part.image_detail or "auto"}

    def _add_turn(self, turn: ModelTurn, items: list[_Item]) -> None:
        results: list[_Item] = []
        start, has_said = len(items), False
        for step in turn.steps:
            if isinstance(step, Exchange):
                call, result = self._exchange(step)
                items.append(call)
                results.append(result)
            elif item := self._step(step):
                items.append(item)
                has_said |= item["type"] != "reasoning"
        if results:
            items += results
        elif not has_said:  # OpenAI refuses reasoning that no message or call follows.
            del items[start:]

    def _step(self, step: Item) -> Json | None:
        if step.HasField("hosted_json"):
            return item_entry(step.hosted_json, self._spec.tool_types)
        if not step.HasField("message"):
            return self._reasoning(step)
        content = [{"type": "output_text", "text": text_of(step.message.parts), "annotations": []}]
        phase = {"phase": step.message.phase} if step.message.phase else {}
        return {"type": "message", "role": "assistant", "content": content, **phase}

    def _reasoning(self, item: Item) -> Json | None:
        state = item.reasoning_state
        sealed = "" if state.encrypted_content.startswith(OWN_PREFIX) else state.encrypted_content
        text = item.reasoning if self._spec.vendor.takes_plain_reasoning and not state.is_summary_only else ""
        if not (sealed or text) or not self._spec.keeps(item):
            return None
        self.has_reasoning = True
        return {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": paragraph} for paragraph in state.summary],
            **({"content": [{"type": "reasoning_text", "text": text}]} if text else {}),
            **({"encrypted_content": sealed} if sealed else {}),
        }

    def _exchange(self, exchange: Exchange) -> tuple[_Item, _Item]:
        call, call_id, result = exchange.call, exchange.call_id, exchange.result
        output = result if isinstance(result, str) else self._parts(result)
        if self._takes_custom and call.kind == TOOL_KIND_CUSTOM:
            text = msgspec.json.decode(call.arguments)[CUSTOM_INPUT_KEY]
            return _CustomCall(call_id, call.name.name, text), _CustomOutput(call_id, output)
        arguments = self._spec.replayed_arguments(call.arguments)
        return _Call(call_id, call.name.name, arguments), _Output(call_id, output)
