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
    conversation: Conversation
    # The local model that a captured request reached, and its first reply.
    model: str = ""
    reply: str | None = None


class _Tagged(msgspec.Struct):
    object: str = ""


def read_request(path: Path) -> SavedRequest:
    content = read_text(path).encode()
    if decode_body(content, _Tagged).object != CAPTURE_OBJECT:
        return SavedRequest(responses.decode_request(content).turn.conversation)
    captured = decode_body(content, RequestText)
    conversation = _decoded(captured.api, (captured.expanded_body or captured.body).encode())
    # An upstream's reply is its API's stream, which no template parses.
    local = next((each for each in captured.generations if each.prompt and not each.upstream), None)
    return SavedRequest(conversation, local.model, local.reply) if local else SavedRequest(conversation)


def _decoded(api: str, body: bytes) -> Conversation:
    match api:
        case "responses" | "websocket":
            return responses.decode_request(body).turn.conversation
        case "chat":
            return chat.decode_request(body).turn.conversation
        case "messages":
            return messages.decode_request(body).turn.conversation
    raise StartupError(
        f"A request of the API {api!r} is not rendered as it stands, so there is nothing to explain."
    )
