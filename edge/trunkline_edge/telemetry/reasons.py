"""Words a failure for the monitor and the log, which must keep nothing of a prompt that it quotes."""

import re

MAX_REASON_LENGTH = 300
# These errors quote only the names of models, servers and stored responses.
_QUOTING_NAMES = frozenset({"model_not_found", "forbidden", "not_found"})
_QUOTATION = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*+(?:\1|$)""", re.DOTALL)
# After these come an upstream's own words, or what was wrong with a call's arguments.
_OTHERS_WORDS = re.compile(r"(?<= answered \d{3})\b.*|(?<= times in a row)\b.*", re.DOTALL)
_REFUSED_IN_TURN = (
    "The model's template, its grammar or the toolbroker refused it. A capture has their words."
)
_ROUTE_WORD = re.compile(r"[\w.:-]{0,20}", re.ASCII)
_MAX_SEGMENTS = 8


def plain_path(path: str) -> str:
    """Keeps the segments that may be a route's words. Any other may be a key, or a client's text."""
    segments = path.split("/", _MAX_SEGMENTS)
    return "/".join(segment if _ROUTE_WORD.fullmatch(segment) else "..." for segment in segments)


def reason_of(code: str, message: str, has_turn: bool) -> str:
    if has_turn and code == "invalid_request":
        return _REFUSED_IN_TURN
    reason = _OTHERS_WORDS.sub(".", message[:MAX_REASON_LENGTH], count=1)
    return reason if code in _QUOTING_NAMES else _QUOTATION.sub("'…'", reason)
