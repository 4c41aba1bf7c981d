"""Keeps users' text from becoming markers.

Before rendering, each character with which a marker could start is swapped for a lone surrogate, which no
protobuf string can hold. Every marker left in the rendered prompt is then the template's own, even one that
users' text would complete together with its neighbours.
"""

import re
from collections.abc import Iterable
from typing import Any

from trunkline_inference.prompt.image_marks import EDGE, MARK

_FIRST_SURROGATE = 0xD800
# Stands for nothing, and keeps the text on its two sides from being read as one.
_GAP = "\ud8fe"
# Never hides anything, so that it can mark a place in the prompt.
SPLICE = "\ud8ff"
_ESCAPE_START = "\\ud8"
# With a low surrogate behind it, the escape is of a real character.
_ESCAPE = re.compile(r"(?<!\\)\\+u(d8[0-9a-f]{2})(?!\\+ud[c-f])")


class LiteralText:
    def __init__(self, markers: Iterable[str]) -> None:
        markers = list(markers)
        # `<` in any case: templates search messages for tags such as `</think>`.
        characters = sorted({"<", *map(_first_symbol, markers)})
        self._swaps = [(character, chr(_FIRST_SURROGATE + n)) for n, character in enumerate(characters)]
        self._insides = frozenset(
            inside
            for marker in markers
            for inside in (marker[1:-1], marker[2:-1].removeprefix("/"))
            if inside
        )

    def hide(self, text: str) -> str:
        for character, surrogate in self._swaps:
            text = text.replace(character, surrogate)
        # Text that spells a surrogate's escape must not pass for one of ours.
        return text.replace("\\ud", f"\\u{_GAP}d") if "\\" in text else text

    def hide_name(self, name: str) -> str:
        """Templates put names between brackets, where one such as `|im_end|` would make a marker."""
        start = re.split(r"[>\]]", name, maxsplit=1)[0]
        if start in self._insides:
            return self.hide(start) + _GAP + self.hide(name[len(start) :])
        return self.hide(name)

    def hide_within(self, value: Any) -> Any:
        """Hides every string in decoded JSON, where an escape may also have left a lone surrogate."""
        if isinstance(value, str):
            return self.hide(_whole(value))
        if isinstance(value, dict):
            return {self.hide_name(_whole(key)): self.hide_within(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self.hide_within(item) for item in value]
        return value

    def unescaped(self, rendered: str) -> str:
        """Undoes what `repr` and ASCII-only JSON make of hidden characters."""
        return _ESCAPE.sub(_unescape, rendered) if _ESCAPE_START in rendered else rendered

    def reveal(self, text: str) -> str:
        for character, surrogate in self._swaps:
            text = text.replace(surrogate, character)
        text = text.replace(_GAP, "")
        return MARK.sub("[image]", text) if EDGE in text else text


def _unescape(escape: re.Match[str]) -> str:
    # Each round of escaping doubles the backslashes before it. The lowest set bit counts the escape's own.
    count = escape[0].index("u")
    return "\\" * (count & (count - 1)) + chr(int(escape[1], 16))


def _whole(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def _first_symbol(marker: str) -> str:
    """Letters and spaces stay, since templates compare and trim them."""
    return next((character for character in marker if not character.isalnum() and character.strip()), "<")
