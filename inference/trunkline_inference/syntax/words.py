"""Matching fixed words in output that is still growing."""

import enum
import re
from collections.abc import Sequence

# The most whitespace between two words of a call, for the parser and the grammar alike.
MAX_GAP = 40
GAP = rf"[ \t\r\n]{{0,{MAX_GAP}}}"

THINK_OPEN = b"<think>"
THINK_CLOSE = b"</think>"
CALL_OPEN = b"<tool_call>"
CALL_CLOSE = b"</tool_call>"
MAX_NAME_BYTES = 256

_GAP = re.compile(GAP.encode())


class Miss(enum.Enum):
    NOT_YET = enum.auto()  # more output may still make it a match
    NEVER = enum.auto()


def match_words(text: bytearray, position: int, words: Sequence[bytes]) -> int | Miss:
    """Where the words end, if they stand at that position, each after an optional gap."""
    for word in words:
        gap = _GAP.match(text, position)
        assert gap
        position = gap.end()
        found = text[position : position + len(word)]
        if found != word:
            return Miss.NOT_YET if word.startswith(found) else Miss.NEVER
        position += len(word)
    return position


def match_any(text: bytearray, position: int, *phrases: Sequence[bytes]) -> tuple[int, int] | Miss:
    """The index of the phrase that stands at that position, and where it ends."""
    miss = Miss.NEVER
    for index, words in enumerate(phrases):
        end = match_words(text, position, words)
        if isinstance(end, int):
            return index, end
        if end is Miss.NOT_YET:
            miss = end
    return miss


def match_name(text: bytearray, position: int, terminator: bytes) -> int | Miss:
    """Where the name that starts at that position ends, before its terminator."""
    end = text.find(terminator, position, position + MAX_NAME_BYTES + 1)
    if text.find(b"\n", position, len(text) if end < 0 else end) >= 0 or end == position:
        return Miss.NEVER
    if end < 0:
        return Miss.NOT_YET if len(text) - position <= MAX_NAME_BYTES else Miss.NEVER
    return end


def as_text(written: bytes | bytearray) -> str:
    return written.decode(errors="replace")
