"""Keeps users' text from becoming markers.

Before rendering, each character with which a marker could start is swapped for a lone surrogate, which no
protobuf string can hold. Every marker left in the rendered prompt is then the template's own, even one that
users' text would complete together with its neighbours.
"""

import re
from collections.abc import Iterable
from typing import Any

_FIRST_SURROGATE = 0xD800


class LiteralText:
    def __init__(self, markers: Iterable[str]) -> None:
        # `<` in any case: templates search messages for tags such as `</think>`.
        characters = sorted({"<", *map(_first_symbol, markers)})
        self._swaps = [(character, chr(_FIRST_SURROGATE + n)) for n, character in enumerate(characters)]
        self._suspect = re.compile(rf"\\u|[{re.escape(''.join(characters))}]")

    def hide(self, text: str) -> str:
        for character, surrogate in self._swaps:
            text = text.replace(character, surrogate)
        return text

    def hide_decoded(self, value: Any, source: str) -> Any:
        """As `hide_within`, for a value decoded from that JSON text. Most have nothing to hide."""
        return value if self._suspect.search(source) is None else self.hide_within(value)

    def hide_within(self, value: Any) -> Any:
        """Hides every string in decoded JSON, where an escape may also have left a lone surrogate."""
        if isinstance(value, str):
            return self.hide(value if value.isascii() else value.encode(errors="replace").decode())
        if isinstance(value, dict):
            return {self.hide_within(key): self.hide_within(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self.hide_within(item) for item in value]
        return value

    def reveal(self, text: str) -> str:
        for character, surrogate in self._swaps:
            text = text.replace(surrogate, character)
        return text


def _first_symbol(marker: str) -> str:
    """Letters and spaces stay, since templates compare and trim them."""
    return next((character for character in marker if not character.isalnum() and character.strip()), "<")
