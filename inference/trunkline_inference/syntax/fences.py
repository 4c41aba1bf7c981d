"""Whether a place in Markdown is inside a code fence."""

import re
from dataclasses import dataclass

# Tildes also underline a Python traceback, so they must be unindented, and followed by a word at most.
_FENCE_LINE = re.compile(rb"^(?:[ \t]*(`{3,})([^`\n]*)|(~{3,})(\w*[ \t\r]*))$", re.MULTILINE)


@dataclass(frozen=True)
class Fences:
    """The state of the text before `position`."""

    position: int
    open_fence: bytes = b""

    def advanced(self, text: bytearray, position: int) -> "Fences":
        open_fence = self.open_fence
        for line in _FENCE_LINE.finditer(text, self.position, position):
            fence, info = bytes(line[1] or line[3]), line[2] or line[4] or b""
            if not open_fence:
                open_fence = fence
            elif fence.startswith(open_fence) and not info.strip():
                open_fence = b""
        return Fences(position, open_fence)
