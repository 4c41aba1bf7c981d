"""Reads the file that `trunkline explain` takes: a Responses request, or a captured one of any API."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from trunkline_edge.apis.chat import decoder as chat
from trunkline_edge.apis.messages import decoder as messages
from trunkline_edge.apis.responses import decoder as responses
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.telemetry.capture_text import CAPTURE_OBJECT, RequestText
from trunkline_protos.conversation_pb2 import Conversation
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import read_text


@dataclass(frozen=True)
class SavedRequest:
    api: str
    body: bytes
    # The local model that a captured request reached, and its first prompt and reply.
    model: str = ""
    prompt: str | None = None
    reply: str | None = None

    def conversation(self) -> Conversation:
        match self.api:
            case "responses" | "websocket":
                return responses.decode_request(self.body).turn.conversation
            case "chat":
                return chat.decode_request(self.body).turn.conversation
            case "messages":
                return messages.decode_request(self.body).turn.conversation
        raise StartupError(
            f"`explain` takes a turn of Responses, Chat or Messages, and this is {self.api!r}."
        )


class _Tagged(msgspec.Struct):
    object: str = ""


def read_request(path: Path) -> SavedRequest:
    content = read_text(path).encode()
    if decode_body(content, _Tagged).object != CAPTURE_OBJECT:
        return SavedRequest("responses", content)
    captured = decode_body(content, RequestText)
    body = (captured.expanded_body or captured.body).encode()
    # An upstream's reply is its API's stream, which no template parses.
    for generation in captured.generations:
        if generation.prompt and not generation.upstream:
            # A prefill, such as Codex's first request, has no reply. An empty one would count as a failure.
            return SavedRequest(
                captured.api, body, generation.model, generation.prompt, generation.reply or None
            )
    return SavedRequest(captured.api, body)
