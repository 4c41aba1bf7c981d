"""Writes a conversation as a Chat Completions request."""

from collections.abc import Iterable, Sequence

import msgspec

from trunkline_edge.upstreams.cache_marks import (
    CACHE_MARKS,
    HOUR_MARKS,
    mark_chat_request,
    reminder,
    takes_chat_marks,
)
from trunkline_edge.upstreams.chat_state import DEFAULT_FIELD, ChatState, unpacked
from trunkline_edge.upstreams.history import (
    Exchange,
    ModelTurn,
    arrange,
    has_image,
    has_pdf,
    pdf_fields,
    text_of,
)
from trunkline_edge.upstreams.inline_reasoning import THINK_CLOSE, THINK_OPEN
from trunkline_edge.upstreams.wire import (
    Json,
    UpstreamRequest,
    UpstreamRequestSpec,
    function_fields,
    schema_fields,
)
from trunkline_protos.conversation_pb2 import ROLE_SYSTEM, Item, Message, Part, ToolChoice

_IMAGE_FOLLOWS = "[An image, which follows in the next user message.]"
_PDF_FOLLOWS = "[A PDF, which follows in the next user message.]"
# Google documents this value for calls that Gemini did not write.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def chat_request(spec: UpstreamRequestSpec) -> UpstreamRequest:
    conversation, messages = spec.conversation, _Messages(spec)
    body = {
        **{name: msgspec.Raw(value) for name, value in conversation.extra_fields.items()},
        "model": spec.model,
        "messages": messages.write(),
        "stream": True,
        **spec.hints(stream_options={"include_usage": True}, verbosity=conversation.hints.verbosity),
        **_sampling(spec),
        **_tools(spec),
    }
    if effort := spec.effort:
        body["reasoning_effort"] = effort
    if conversation.HasField("output_format"):
        schema = schema_fields(conversation.output_format)
        body["response_format"] = (
            {"type": "json_schema", "json_schema": schema} if schema else {"type": "json_object"}
        )
    if has_marks := takes_chat_marks(spec):
        mark_chat_request(body["messages"], spec)
    return UpstreamRequest(
        body, messages.has_images, messages.has_reasoning, [CACHE_MARKS, HOUR_MARKS] * has_marks
    )


def _sampling(spec: UpstreamRequestSpec) -> Json:
    settings = spec.sampling(spec.vendor.chat_sampling)
    if spec.max_output_tokens is not None:
        settings["max_completion_tokens" if spec.quirks.completion_tokens else "max_tokens"] = (
            spec.max_output_tokens
        )
    if "top_logprobs" in settings:
        settings["logprobs"] = True
        settings["top_logprobs"] = max(settings["top_logprobs"], spec.vendor.least_top_logprobs)
    renamings = dict(spec.vendor.chat_renamings)
    return {renamings.get(name, name): value for name, value in settings.items()}


def _tools(spec: UpstreamRequestSpec) -> Json:
    choice = spec.conversation.tool_choice
    is_named = (
        choice.mode == ToolChoice.MODE_REQUIRED and len(choice.among) == 1 and spec.vendor.takes_named_choice
    )
    tools = [
        {"type": "function", "function": function_fields(tool) | ({"strict": True} if tool.strict else {})}
        for tool in spec.chosen_tools(keep_all=is_named)
    ]
    if not tools:
        return {}
    fields = {"tools": tools, **spec.hints(parallel_tool_calls=not choice.single_call)}
    if is_named:
        fields["tool_choice"] = {"type": "function", "function": {"name": choice.among[0].name}}
    elif choice.mode != ToolChoice.MODE_AUTO:
        fields["tool_choice"] = "none" if choice.mode == ToolChoice.MODE_NONE else "required"
    return fields


class _Messages:
    def __init__(self, spec: UpstreamRequestSpec) -> None:
        self.has_images = False
        self.has_reasoning = False
        self._spec = spec
        self._quirks = spec.quirks
        self._messages: list[Json] = []

    def write(self) -> list[Json]:
        history = arrange(self._spec.conversation, self._quirks.short_ids)
        if history.instructions:
            self._messages.append({"role": "system", "content": history.instructions})
        for entry in history.entries:
            if isinstance(entry, ModelTurn):
                self._add_turn(entry)
            else:
                self._add_message(entry)
        messages = _alternating(self._messages) if self._quirks.alternates else self._messages
        for message in messages if self._quirks.needs_reasoning else ():
            if message["role"] == "assistant":
                message.setdefault(DEFAULT_FIELD, "")
        return messages

    def _add_message(self, message: Message) -> None:
        content = self._content(message.parts)
        is_system = message.role == ROLE_SYSTEM and not self._quirks.system_first and isinstance(content, str)
        if is_system and takes_chat_marks(self._spec):
            is_system, content = False, reminder(str(content))
        self._messages.append({"role": "system" if is_system else "user", "content": content})

    def _content(self, parts: Sequence[Part]) -> str | list[Json]:
        shows_images = not self._quirks.text_only and has_image(parts)
        if not (shows_images or has_pdf(parts)):
            return text_of(parts)
        self.has_images |= shows_images
        return [_part(part, shows_images) for part in parts]

    def _add_turn(self, turn: ModelTurn) -> None:
        items = [step for step in turn.steps if not isinstance(step, Exchange)]
        text = _said(items) if items else ""
        if not text and not turn.exchanges:
            return
        message: Json = {"role": "assistant", "content": text or None}
        state = self._add_reasoning(message, items) if items else None
        if turn.exchanges:
            message["tool_calls"] = calls = [_call(exchange, self._spec) for exchange in turn.exchanges]
            if self._quirks.needs_signatures:
                calls[0]["extra_content"] = _NO_SIGNATURE
            for position, extra in state.call_extras.items() if state else ():
                if 0 <= position < len(calls):
                    calls[position]["extra_content"] = extra
        self._messages.append(message)
        self._add_results(turn.exchanges)

    def _add_reasoning(self, message: Json, items: Iterable[Item]) -> ChatState | None:
        spec, texts, state = self._spec, [], None
        for item in items:
            if item.HasField("reasoning") and spec.keeps(item):
                sealed = item.reasoning_state
                state = unpacked(sealed.encrypted_content, (spec.upstream, spec.model)) or state
                if not sealed.is_summary_only:
                    texts.append(item.reasoning)
        fields: Json = {}
        if state and state.is_inline and any(texts):
            # The model's template looks for it where the model wrote it, and decides whether to keep it.
            message["content"] = f"{THINK_OPEN}{''.join(texts)}{THINK_CLOSE}\n\n{message['content'] or ''}"
            texts = []
        if state:
            fields = {
                state.field: "".join(texts),
                "reasoning_opaque": state.opaque,
                "reasoning_details": state.details,
                "extra_content": state.extra,
            }
        elif spec.vendor.takes_plain_reasoning:
            fields = {DEFAULT_FIELD: "".join(texts)}
        message.update({key: value for key, value in fields.items() if value})
        self.has_reasoning |= bool(state) or any(fields.values())
        return state

    def _add_results(self, exchanges: Iterable[Exchange]) -> None:
        """A tool message holds only text, so its images and PDFs follow all results in a user message."""
        shown: list[Part] = []
        for exchange in exchanges:
            parts = exchange.result
            if isinstance(parts, str):
                text = parts
            elif self._quirks.text_only:
                text = text_of(parts)
            else:
                noted = [Part(text=_PDF_FOLLOWS) if part.HasField("file") else part for part in parts]
                text = text_of(noted, _IMAGE_FOLLOWS)
                shown.append(Part(text=f"From the result of the call {exchange.call_id}:"))
                shown += [part for part in parts if part.HasField("image_url") or part.HasField("file")]
            self._messages.append({"role": "tool", "tool_call_id": exchange.call_id, "content": text})
        if shown:
            self._messages.append({"role": "user", "content": self._content(shown)})


def _said(items: Iterable[Item]) -> str:
    return "\n\n".join([text_of(item.message.parts) for item in items if item.HasField("message")])


def _call(exchange: Exchange, spec: UpstreamRequestSpec) -> Json:
    function = {
        "name": exchange.call.name.name,
        "arguments": spec.replayed_arguments(exchange.call.arguments),
    }
    return {"id": exchange.call_id, "type": "function", "function": function}


def _part(part: Part, shows_images: bool) -> Json:
    if part.HasField("file"):
        return {"type": "file", "file": pdf_fields(part.file)}
    if not (shows_images and part.HasField("image_url")):
        return {"type": "text", "text": text_of([part])}
    # This API has no "original".
    detail = "high" if part.image_detail == "original" else part.image_detail
    return {
        "type": "image_url",
        "image_url": {"url": part.image_url} | ({"detail": detail} if detail else {}),
    }


def _alternating(messages: Iterable[Json]) -> list[Json]:
    """Joins neighbouring user messages, and has the assistant answer a result before the user speaks."""
    runs: list[list[Json]] = []
    for message in messages:
        last_role = runs[-1][0]["role"] if runs else None
        if message["role"] == "user" == last_role:
            runs[-1].append(message)
            continue
        if message["role"] == "user" and last_role == "tool":
            runs.append([{"role": "assistant", "content": "..."}])
        runs.append([message])
    return [run[0] if len(run) == 1 else _joined([each["content"] for each in run]) for run in runs]


def _joined(contents: Sequence[str | list[Json]]) -> Json:
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return {"role": "user", "content": "\n\n".join(texts)}
    lists = [[{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents]
    return {"role": "user", "content": [part for parts in lists for part in parts]}
