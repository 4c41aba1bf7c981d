"""Removes the credentials from a request's body, before a capture keeps it."""

import json
import re
from typing import Any

HIDDEN = "[hidden]"
_SECRET_FIELD = re.compile(
    r"authorization|authentication|credentials|headers$|password|secret|api.?key|access.?key"
    r"|(access|auth|bearer|refresh|session).?token$",
    re.IGNORECASE,
)
# These hold schemas and the conversation, where such names are the prompt's own.
_PROMPT_FIELDS = frozenset({"parameters", "input_schema", "schema", "messages"})
# An MCP server's URL may have a token in its user, path or query.
_ORIGIN = re.compile(r"(\w+://)(?:[^/]*@)?([^/?#@]*)")


def without_credentials(body: bytes) -> bytes:
    """Returns the same bytes if they hold none. What is not JSON cannot be checked, so it is left out."""
    try:
        value = json.loads(body)
        return json.dumps(value).encode() if _hide(value) else body
    except (ValueError, RecursionError):
        return b"[%d bytes that are not JSON]" % len(body)


def _hide(value: Any) -> bool:
    """Changes the value in place, and says whether it did."""
    if isinstance(value, list):
        return sum(map(_hide, value)) > 0
    if not isinstance(value, dict):
        return False
    has_changed = False
    for name, field in value.items():
        if field and _SECRET_FIELD.search(name):
            value[name] = dict.fromkeys(field, HIDDEN) if isinstance(field, dict) else HIDDEN
        elif field and (name == "server_url" or (name == "url" and value.get("type") == "url")):
            origin = _ORIGIN.match(str(field))
            value[name] = f"{origin[1]}{origin[2]}/{HIDDEN}" if origin else HIDDEN
        elif name in _PROMPT_FIELDS or not _hide(field):
            continue
        has_changed = True
    return has_changed
