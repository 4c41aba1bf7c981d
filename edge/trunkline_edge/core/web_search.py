"""A request's web search, in any API: its limits, and the events of the searches that the edge runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from trunkline_edge.core.errors import quoted
from trunkline_protos.conversation_pb2 import ToolName
from trunkline_runtime.errors import InvalidRequest

# The tool that the model sees. No MCP server has an empty label.
SEARCH_NAME = ToolName(name="web_search", server_side=True)
# Begins the id of each search, so that a replayed one is told from an upstream's.
SEARCH_ID_PREFIX = "tl"
MAX_DOMAINS = 100
NO_PAGE = "The search found no page."

_Domains = Annotated[list[Annotated[str, msgspec.Meta(max_length=500)]], msgspec.Meta(max_length=MAX_DOMAINS)]
_DOMAIN = re.compile(r"[\w-]+(\.[\w-]+)*(/[\w./~%-]*)?", re.ASCII)
# These only tune a search. They are named as left out.
_HINTS = ("user_location", "search_context_size", "search_content_types")
_KNOWN = {"type", "filters", "external_web_access", *_HINTS}


class SearchLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A domain covers its subdomains, and may be followed by a path."""

    allowed_domains: _Domains | None = None
    blocked_domains: _Domains | None = None
    max_uses: Annotated[int, msgspec.Meta(ge=1)] | None = None

    @property
    def has_filter(self) -> bool:
        return bool(self.allowed_domains or self.blocked_domains)

    def allows(self, url: str) -> bool:
        try:
            # A browser reads a backslash as a slash, which can change the host.
            parts = urlsplit(url.replace("\\", "/"))
            host = (parts.hostname or "").rstrip(".").encode("idna").decode()
        except ValueError:
            return False

        def covers(domain: str) -> bool:
            name, _, path = domain.partition("/")
            return f".{host}".endswith(f".{name.lower()}") and f"{parts.path}/".startswith(
                f"/{path.rstrip('/')}/" if path else "/"
            )

        is_allowed = not self.allowed_domains or any(map(covers, self.allowed_domains))
        return is_allowed and not any(map(covers, self.blocked_domains or ()))


def search_limits(fields: Any) -> SearchLimits:
    """Raises InvalidRequest for a limit that cannot be honoured."""
    try:
        limits = msgspec.convert(fields, SearchLimits)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"The web search's limits are not valid: {error}") from error
    for domain in (*(limits.allowed_domains or ()), *(limits.blocked_domains or ())):
        if not _DOMAIN.fullmatch(domain):
            raise InvalidRequest(
                f"A web search cannot filter by {quoted(domain)}. Write a domain in ASCII, with no scheme or "
                "wildcard, such as `docs.python.org` or `example.com/blog`."
            )
    return limits


def is_live(entry: dict[str, Any]) -> bool:
    """Whether a Responses search tool may reach the whole live web. An unknown field may forbid that."""
    is_cached = entry.get("external_web_access") not in (None, True)
    return not is_cached and not any(value for name, value in entry.items() if name not in _KNOWN)


def unused_hints(entry: dict[str, Any]) -> list[str]:
    return [f"web_search.{name}" for name in _HINTS if entry.get(name)]


def query_of(arguments: str) -> str:
    """The query in a search call's arguments, or "" if they hold none."""
    try:
        return msgspec.json.decode(arguments, type=_Arguments).query
    except (ValueError, RecursionError):
        return ""


class _Arguments(msgspec.Struct):
    query: str


@dataclass(frozen=True, slots=True)
class Source:
    """One page that a search found."""

    url: str
    title: str
    # All that the search server said of it.
    text: str


@dataclass(frozen=True)
class SearchRequest:
    """A request's wish for web search."""

    # The type of its entry in `tools`.
    type: str
    limits: SearchLimits
    hints: Sequence[str] = ()
