"""Prints commands' output for people. Each line is flushed, since a pipe would otherwise buffer it."""

import operator
import re
from collections.abc import Callable, Sequence

# A function that shows the user one line, by printing or logging it.
Say = Callable[[str], None]
# A terminal obeys control characters, and those that set the text's direction reorder a line.
_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")


def say(line: str = "") -> None:
    print(line, flush=True)


def harmless(text: str) -> str:
    """Spells out the characters that a terminal would obey. Line breaks and tabs stay."""
    return _OBEYED.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]], num_figures: int = 0) -> None:
    """Prints aligned columns, the last `num_figures` of them to the right.

    Rows are never wrapped, so that a name can be copied.
    """
    aligners = [str.ljust] * (len(titles) - num_figures) + [str.rjust] * num_figures
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    say()
    for row in (titles, *rows):
        say("  ".join(map(operator.call, aligners, row, widths)).rstrip())
