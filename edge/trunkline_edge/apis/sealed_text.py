"""Packs text into an `encrypted_content` field, which clients send back unread.

It is not encrypted: the client's model has read all of it. Clients store it, so this form must stay readable.
"""

import base64

from trunkline_runtime.errors import InvalidRequest

SEARCH_PREFIX = "trunkline.search.1."


def sealed(text: str) -> str:
    return SEARCH_PREFIX + base64.urlsafe_b64encode(text.encode()).decode()


def unsealed(content: str) -> str:
    try:
        return base64.b64decode(content.removeprefix(SEARCH_PREFIX), b"-_", validate=True).decode()
    except ValueError as error:
        raise InvalidRequest("this web search's `encrypted_content` is damaged.") from error
