"""Keeps user text from being tokenized as special tokens.

Before rendering, each character that could start a special token is swapped for a lone surrogate, which no
protobuf string can hold. Every special token left in the prompt then comes from the template, and user text
cannot form one even together with its neighbours.
"""

import re
from collections.abc import Iterable
from typing import Any

from trunkline_inference.prompt.image_marks import EDGE, MARK

_FIRST_SURROGATE = 0xD800
# This separator keeps the text on its two sides from matching as one. `reveal` removes it.
_GAP = "\ud8fe"
# This surrogate replaces no character, so it can mark a position in the prompt.
SPLICE = "\ud8ff"
_ESCAPE_START = "\\ud8"
# An escape that is followed by a low surrogate spells a real character, and does not match.
# A pattern that starts with a literal is searched for several times faster.
_ESCAPE = re.compile(r"\\(?<!\\\\)\\*u(d8[0-9a-f]{2})(?!\\+ud[c-f])")


class LiteralText:
    """Escapes user text before rendering (`hide`), and restores it for the tokenizer (`reveal`)."""

    def __init__(self, markers: Iterable[str]) -> None:
        markers = list(markers)
        # `<` is always hidden, since templates search messages for tags such as `</think>`.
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
        """Hides a name. Templates put names in brackets, where `|im_end|` would become a special token."""
        start = re.split(r"[>\]]", name, maxsplit=1)[0]
        if start in self._insides:
            return self.hide(start) + _GAP + self.hide(name[len(start) :])
        return self.hide(name)

    def hide_within(self, value: Any) -> Any:
        """Hides every string in decoded JSON, where an escape may also have left a lone surrogate."""
        if isinstance(value, str):
            return self.hide(_without_surrogates(value))
        if isinstance(value, dict):
            return {
                self.hide_name(_without_surrogates(key)): self.hide_within(member)
                for key, member in value.items()
            }
        if isinstance(value, list):
            return [self.hide_within(item) for item in value]
        return value

    def unescaped(self, rendered: str) -> str:
        """Restores hidden characters that the template escaped with `repr` or ASCII-only JSON."""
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


def _without_surrogates(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def _first_symbol(marker: str) -> str:
    """Returns the character to hide. Letters and spaces stay, since templates compare and trim them."""
    return next((character for character in marker if not character.isalnum() and character.strip()), "<")
