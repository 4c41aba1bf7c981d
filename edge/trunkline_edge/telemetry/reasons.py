"""Words a failure for the monitor. An error may quote the prompt, which the monitor must not keep."""

import re

MAX_REASON_LENGTH = 300
# These errors quote only the names of models, servers and paths.
_QUOTING_NAMES = frozenset({"model_not_found", "forbidden", "not_found", "method_not_allowed"})
_QUOTATION = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*+(?:\1|$)""", re.DOTALL)
# After these come an upstream's own words, or what was wrong with a call's arguments.
_OTHERS_WORDS = re.compile(r"(?<= answered \d{3})\b.*|(?<= times in a row)\b.*", re.DOTALL)
_REFUSED_IN_TURN = (
    "The model's template, its grammar or the toolbroker refused it. A capture has their words."
)


def reason_of(code: str, message: str, has_turn: bool) -> str:
    if has_turn and code == "invalid_request":
        return _REFUSED_IN_TURN
    reason = _OTHERS_WORDS.sub(".", message[:MAX_REASON_LENGTH], count=1)
    return reason if code in _QUOTING_NAMES else _QUOTATION.sub("'…'", reason)
