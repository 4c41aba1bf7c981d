"""How an image that the model will see passes through a template: as a mark in the text.

A mark holds the image's hash between lone surrogates, which no request's text can hold.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence

from trunkline_inference.prompt.environment import ChatMessage
from trunkline_protos.conversation_pb2 import Part

EDGE = "\ud8fd"
MARK = re.compile(f"{EDGE}([0-9a-f]+){EDGE}")
# No client can send this as an image's address.
_SEEN = secrets.token_hex(16)
_IMAGE = {"type": "image"}
_TAG = r"(?:<[^<>\s]+>|\[[^\[\]\s]+\])"


def seen_part(digest: str) -> Part:
    return Part(image_url=_SEEN + digest)


def mark_of(part: Part) -> str | None:
    url = part.image_url
    return EDGE + url.removeprefix(_SEEN) + EDGE if url.startswith(_SEEN) else None


def find_placeholder(render: Callable[[list[ChatMessage]], str]) -> str | None:
    """The tags that the template writes for an image in a user's message, if it has a place for one."""
    before, after = ({"type": "text", "text": word} for word in ("Zbefore", "Zafter"))
    shown = render([{"role": "user", "content": [before, _IMAGE, after]}])
    found = re.search(f"Zbefore[^<\\[]*({_TAG}+)[^<\\[]*Zafter", shown)
    return found[1] if found and shown.count(found[1]) == 1 else None


def rendered_with_images(
    messages: Sequence[ChatMessage], placeholder: str | None, render: Callable[[Sequence[ChatMessage]], str]
) -> str:
    """Users' images go to the template as parts, so that it sets them off in its own way.

    Any other stays a mark in its message's text, which every template has a place for.
    """
    marks: list[str] = []
    parted = [_with_image_parts(m, marks) if m["role"] == "user" else m for m in messages if placeholder]
    if placeholder and marks:
        first, *rest = render(parted).split(placeholder)
        if len(rest) == len(marks):
            return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))
    return render(messages)


def _with_image_parts(message: ChatMessage, marks: list[str]) -> ChatMessage:
    content = message["content"]
    text = content if isinstance(content, str) else content[0]["text"]
    if EDGE not in text:
        return message
    marks += (found[0] for found in MARK.finditer(text))
    return message | {"content": list(_parts(text))}


def _parts(text: str) -> Iterator[dict[str, str]]:
    for index, piece in enumerate(MARK.split(text)):
        if index % 2:
            yield _IMAGE
        elif piece:
            yield {"type": "text", "text": piece}
