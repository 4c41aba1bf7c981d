"""Packs the reasoning state that a Chat or Messages server wants back into `encrypted_content`."""

import base64
from typing import Any

import msgspec

# Encrypted content with this prefix is Trunkline's own, and is never sent upstream as it is.
OWN_PREFIX = "trunkline"
DEFAULT_FIELD = "reasoning_content"
_PREFIX = f"{OWN_PREFIX}-chat."


class ChatState(msgspec.Struct, omit_defaults=True):
    """One message's reasoning state. It is not encrypted, as the upstream sent all of it for this client."""

    # The upstream and the model that wrote the state. It is sent to no other.
    origin: tuple[str, str]
    # The message's field for the text of the reasoning.
    field: str = DEFAULT_FIELD
    # The reasoning came in a `<think>` block at the start of the text, and goes back there.
    is_inline: bool = False
    # Copilot's `reasoning_opaque`.
    opaque: str = ""
    # OpenRouter's `reasoning_details`.
    details: list[dict[str, Any]] = []
    # Gemini's thought signatures: the `extra_content` of the message, and of each call by its position.
    extra: dict[str, Any] | None = None
    call_extras: dict[int, dict[str, Any]] = {}
    # From Messages: a thinking block's `thinking` and `signature`, or a redacted one's `data`.
    block: dict[str, str] = {}

    def packed(self) -> str:
        """Returns the state as text, which is empty if there is nothing to keep."""
        if self == ChatState(self.origin):
            return ""
        return _PREFIX + base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()


def unpacked(encrypted_content: str, origin: tuple[str, str]) -> ChatState | None:
    """Returns the packed state, or None if it is damaged or another upstream or model wrote it."""
    if not encrypted_content.startswith(_PREFIX):
        return None
    try:
        state = msgspec.json.decode(
            base64.urlsafe_b64decode(encrypted_content[len(_PREFIX) :]), type=ChatState
        )
    except (ValueError, RecursionError):
        return None
    is_ours = state.origin == origin and state.field in (DEFAULT_FIELD, "reasoning", "reasoning_text")
    return state if is_ours else None
