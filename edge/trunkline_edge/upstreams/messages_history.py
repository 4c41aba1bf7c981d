"""Writes a history as Messages: alternating turns of content blocks, none of them blank."""

import hashlib
import re
from collections.abc import Container, Iterable, Sequence

import msgspec

from trunkline_edge.upstreams.cache_marks import reminder
from trunkline_edge.upstreams.chat_state import unpacked
from trunkline_edge.upstreams.history import IMAGE_NOTE, Exchange, ModelTurn, text_of
from trunkline_edge.upstreams.wire import Json, UpstreamRequestSpec
from trunkline_protos.conversation_pb2 import ROLE_SYSTEM, Item, Message, Part

# The user's turn before a history that starts with the model's, and after one that ends with it.
_FILLER = "..."
_UNKNOWN_IMAGE = "[An image was left out: this model takes only JPEG, PNG, GIF and WebP.]"
# How each format begins in base64. Anthropic refuses an image whose stated type is wrong.
_IMAGE_TYPES = {"/9j/": "image/jpeg", "iVBO": "image/png", "R0lG": "image/gif", "UklG": "image/webp"}
_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")


class MessagesHistory:
    """A search's result refers to the `deferrable` tools that it found, and does not describe them."""

    def __init__(
        self, spec: UpstreamRequestSpec, entries: Sequence[Message | ModelTurn], deferrable: Container[str]
    ) -> None:
        self.messages: list[Json] = []
        self.has_images = False
        self.has_reasoning = False
        self.referred_tools: set[str] = set()
        self._spec = spec
        # Anthropic takes references only with no other content, and the one part is their description.
        results = [item.result for item in spec.conversation.items] if deferrable else ()
        self._found = {
            result.call_id: [name.name for name in result.found if name.name in deferrable]
            for result in results
            if len(result.parts) == 1
        }
        for entry in entries:
            if isinstance(entry, ModelTurn):
                self._add_turn(entry)
            else:
                self._add("user", self._blocks(entry.parts, entry.role == ROLE_SYSTEM))
        if not self.messages or self.messages[-1]["role"] != "user":
            self._add("user", text_blocks(_FILLER))
        if self.messages[0]["role"] != "user":
            self.messages.insert(0, {"role": "user", "content": text_blocks(_FILLER)})

    def is_in_loop_without_thinking(self) -> bool:
        """Whether the history ends in a tool loop whose first turn does not start with thinking."""
        opening = None
        for message in reversed(self.messages):
            kind = message["content"][0]["type"]
            if message["role"] == "assistant":
                opening = kind
            elif kind != "tool_result":
                break
        return opening in ("text", "tool_use")

    def _add(self, role: str, blocks: list[Json]) -> None:
        if self.messages and self.messages[-1]["role"] == role:
            self.messages[-1]["content"] += blocks
        elif blocks:
            self.messages.append({"role": role, "content": blocks})

    def _add_turn(self, turn: ModelTurn) -> None:
        blocks: list[Json] = []
        results: list[Json] = []
        for step in turn.steps:
            if isinstance(step, Exchange):
                call, call_id = step.call, _valid_id(step.call_id)
                arguments = msgspec.Raw(self._spec.replayed_arguments(call.arguments))
                blocks.append({"type": "tool_use", "id": call_id, "name": call.name.name, "input": arguments})
                results.append({"type": "tool_result", "tool_use_id": call_id, "content": self._result(step)})
            elif step.HasField("message"):
                blocks += text_blocks(text_of(step.message.parts))
            elif thinking := self._thinking(step):
                blocks.append(thinking)
        # A turn may not end in thinking, as one that was cut off does.
        while blocks and blocks[-1]["type"] not in ("text", "tool_use"):
            blocks.pop()
        self._add("assistant", blocks)
        self._add("user", results)

    def _result(self, exchange: Exchange) -> str | list[Json]:
        if found := self._found.get(exchange.call_id):
            self.referred_tools.update(found)
            return [{"type": "tool_reference", "tool_name": name} for name in found]
        return exchange.result if isinstance(exchange.result, str) else self._blocks(exchange.result)

    def _thinking(self, item: Item) -> Json | None:
        """Returns a block exactly as this model wrote it. Other reasoning has no signature that it takes."""
        spec = self._spec
        state = unpacked(item.reasoning_state.encrypted_content, (spec.upstream, spec.model))
        if not (state and state.block and spec.keeps(item)):
            return None
        self.has_reasoning = True
        if "data" in (block := state.block):
            return {"type": "redacted_thinking", "data": block["data"]}
        return {"type": "thinking", "thinking": block.get("thinking"), "signature": block.get("signature")}

    def _blocks(self, parts: Iterable[Part], is_system: bool = False) -> list[Json]:
        blocks: list[Json] = []
        for part in parts:
            if part.HasField("file"):
                source = _base64("application/pdf", part.file.base64.decode())
                title = {"title": part.file.name[:200]} if part.file.name else {}
                blocks.append({"type": "document", "source": source, **title})
            elif part.HasField("image_url"):
                blocks += self._image(part.image_url)
            elif part.text.strip():
                blocks += text_blocks(reminder(part.text) if is_system else part.text)
        return blocks

    def _image(self, url: str) -> list[Json]:
        if self._spec.quirks.text_only:
            return text_blocks(IMAGE_NOTE)
        source = {"type": "url", "url": url}
        if url.startswith("data:"):
            data = url.partition(",")[2]
            if (media_type := _IMAGE_TYPES.get(data[:4])) is None:
                return text_blocks(_UNKNOWN_IMAGE)
            source = _base64(media_type, data)
        self.has_images = True
        return [{"type": "image", "source": source}]


def text_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _base64(media_type: str, data: str) -> Json:
    return {"type": "base64", "media_type": media_type, "data": data}


def _valid_id(call_id: str) -> str:
    return call_id if _VALID_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:24]
