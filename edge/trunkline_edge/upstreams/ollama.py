"""Ollama's own API. Its `/v1` routes silently cut a long prompt, and put a completion in a chat template."""

from typing import Any

import msgspec

from trunkline_edge.upstreams.chat_request import chat_request
from trunkline_edge.upstreams.completions import completion_request
from trunkline_edge.upstreams.failures import error_from_json
from trunkline_edge.upstreams.reader import Reader
from trunkline_edge.upstreams.transport import decode
from trunkline_edge.upstreams.wire import (
    Json,
    TokenLogprob,
    UpstreamRequest,
    UpstreamRequestSpec,
    arguments_text,
    usage_of,
)
from trunkline_protos.conversation_pb2 import Finish, WrittenCall
from trunkline_runtime.errors import InvalidRequest

# Chat Completions' fields that Ollama takes under the same name, and those that it takes as `options`.
_SAME_FIELDS = ("model", "stream", "tools", "logprobs", "top_logprobs")
_SAME_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "seed", "stop")
_OPTIONS = {name: name for name in (*_SAME_OPTIONS, "presence_penalty", "frequency_penalty")} | {
    "repetition_penalty": "repeat_penalty",
    "max_tokens": "num_predict",
    "max_completion_tokens": "num_predict",
}
_UNCUT = {"truncate": False, "shift": False}
_THINK: dict[str, str | bool] = {"none": False, "minimal": "low", "xhigh": "max"}


def ollama_request(spec: UpstreamRequestSpec) -> UpstreamRequest:
    """Rewrites the Chat Completions request, whose messages and tools differ only in their spelling."""
    request = chat_request(spec)
    chat = request.body
    tool_names: dict[str, str] = {}
    body = {
        **{name: chat[name] for name in _SAME_FIELDS if name in chat},
        "messages": [_message(message, tool_names) for message in chat["messages"]],
        "options": _options(chat),
        **_UNCUT,
    }
    # Ollama has no `tool_choice`. The turn loop asks again if a required call is missing.
    if chat.get("tool_choice") == "none":
        del body["tools"]
    if effort := spec.effort:
        body["think"] = _THINK.get(effort, effort)
    if output := chat.get("response_format"):
        body["format"] = output["json_schema"]["schema"] if "json_schema" in output else "json"
    return UpstreamRequest(body, request.has_images, request.has_reasoning)


def ollama_completion_request(spec: UpstreamRequestSpec) -> UpstreamRequest:
    """The model's template writes the format for a suffix. Any other prompt goes as it is."""
    completion = spec.conversation.completion
    if completion.prompt.tokens:
        raise InvalidRequest("Ollama takes a `prompt` only as text.")
    form = {"suffix": completion.suffix} if completion.suffix else {"raw": True}
    options = _options(completion_request(spec).body)
    body = {"model": spec.model, "prompt": completion.prompt.text, "stream": True, "options": options}
    return UpstreamRequest(body | form | _UNCUT)


def _options(fields: Json) -> Json:
    return {option: fields[name] for name, option in _OPTIONS.items() if name in fields}


def _message(chat: Json, tool_names: dict[str, str]) -> Json:
    """Rewrites one message. `tool_names` gathers each call's tool by id, since a result must name it."""
    message = {"role": chat["role"], "content": chat["content"] or ""}
    if isinstance(parts := chat["content"], list):
        message["content"] = "\n".join(part["text"] for part in parts if "text" in part)
        message["images"] = [_base64_of(part["image_url"]["url"]) for part in parts if "image_url" in part]
    if thinking := chat.get("reasoning_content") or chat.get("reasoning"):
        message["thinking"] = thinking
    for call in chat.get("tool_calls", ()):
        tool_names[call["id"]] = name = call["function"]["name"]
        function = {"name": name, "arguments": msgspec.Raw(call["function"]["arguments"])}
        message.setdefault("tool_calls", []).append({"id": call["id"], "function": function})
    if call_id := chat.get("tool_call_id"):
        message |= {"tool_call_id": call_id, "tool_name": tool_names[call_id]}
    return message


def _base64_of(image_url: str) -> str:
    header, _, data = image_url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InvalidRequest("Ollama takes an image only as a base64 `data:` URL.")
    return data


class _Function(msgspec.Struct):
    name: str = ""
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function
    id: str = ""


class _Message(msgspec.Struct, gc=False):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Call] | None = None


class _Line(msgspec.Struct, gc=False):
    message: _Message = msgspec.field(default_factory=_Message)
    # A completion's text.
    response: str = ""
    logprobs: list[TokenLogprob] | None = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


_DECODER = msgspec.json.Decoder(_Line)


class OllamaReader(Reader):
    """Reads Ollama's stream, which is one JSON object on each line. Calls arrive whole."""

    def __init__(self, spec: UpstreamRequestSpec, merges_deltas: bool = True) -> None:
        super().__init__(spec, merges_deltas)
        self._calls: list[_Call] = []

    def _read(self, payload: bytes) -> None:
        line = decode(payload, _DECODER)
        if line.error:
            raise error_from_json(line.error)
        if line.response:
            self._delta("text", line.response)
        if line.message.thinking:
            self._delta("reasoning", line.message.thinking)
        if line.message.content:
            self._add_text(line.message.content)
            if line.logprobs:
                self._logprobs(line.logprobs)
        self._calls += line.message.tool_calls or ()
        if line.done:
            self._stop(line)

    def _stop(self, line: _Line) -> None:
        self.has_stopped = self.has_ended = True
        self._finish.usage.CopyFrom(usage_of(line.prompt_eval_count, 0, line.eval_count, 0))
        if line.done_reason == "length":
            limit = self._spec.max_output_tokens
            is_at_limit = limit is not None and line.eval_count >= limit
            self._finish.reason = (
                Finish.REASON_MAX_OUTPUT_TOKENS if is_at_limit else Finish.REASON_CONTEXT_FULL
            )

    def _release(self) -> None:
        for call in self._calls:
            arguments = arguments_text(call.function.arguments)
            written = WrittenCall(name=call.function.name, arguments=arguments, call_id=call.id)
            self._deliver(written, finished_normally=True)
