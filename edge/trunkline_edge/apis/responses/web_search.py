"""The items of a web search that the edge runs.

Codex sends a `web_search_call` back without its results, so a reasoning item after it carries them.
"""

from collections import deque

import msgspec

from trunkline_edge.apis.fields import Json
from trunkline_edge.apis.responses import wire
from trunkline_edge.apis.responses.mcp_output import McpEvent, McpOutput
from trunkline_edge.apis.responses.output import Output
from trunkline_edge.apis.sealed_text import SEARCH_PREFIX, sealed, unsealed
from trunkline_edge.core.events import SearchCall, SearchResult
from trunkline_edge.core.ids import new_id
from trunkline_edge.core.json_body import decode_body
from trunkline_edge.core.web_search import SEARCH_ID_PREFIX, SEARCH_NAME, query_of

_CALL = "web_search_call"


class _Search(msgspec.Struct):
    """A search as the model made it, with the text that it got."""

    id: str
    arguments: str
    result: str
    parallel_with_next: bool


class ServerToolOutput(McpOutput):
    """Encodes searches as well as MCP calls."""

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._calls: deque[SearchCall] = deque()
        self._ended: list[_Search] = []

    def encode(self, event: McpEvent) -> None:
        if isinstance(event, SearchCall):
            self._calls.append(event)
            action = {"type": "search", "query": query_of(event.call.arguments)}
            item = {
                "id": f"ws_{event.call.call_id}",
                "type": _CALL,
                "status": "in_progress",
                "action": action,
            }
            self._output.emit(f"response.{_CALL}.searching", self._begin(item))
        elif isinstance(event, SearchResult):
            self._end_search(event)
        else:
            super().encode(event)
        # Items finish in order, so the results wait for the round's other calls.
        if not self._open:
            self._add_results()

    def _end_search(self, result: SearchResult) -> None:
        (item, place), made = self._open.popleft(), self._calls.popleft()
        if not result.outcome.is_error:
            self._output.emit(f"response.{_CALL}.completed", place)
        action = item["action"] | {"sources": [{"type": "url", "url": each.url} for each in result.sources]}
        status = "failed" if result.outcome.is_error else "completed"
        self._output.finish(item | {"status": status, "action": action})
        self._ended.append(
            _Search(result.call_id, made.call.arguments, result.outcome.text, made.is_parallel_with_next)
        )

    def _add_results(self) -> None:
        for search in self._ended:
            item = {"id": new_id("rs"), "type": "reasoning", "summary": []}
            self._output.add(item)
            self._output.finish(item | {"encrypted_content": sealed(msgspec.json.encode(search).decode())})
        self._ended.clear()

    def _end(self, fields: Json) -> None:
        """A search ends here only when the turn breaks off."""
        if self._open[0][0]["type"] == _CALL:
            self._output.finish(self._open.popleft()[0] | {"status": "failed"})
        else:
            super()._end(fields)


def is_own_search(item: wire.Item) -> bool:
    return item.type == _CALL and (item.id or "").startswith(f"ws_{SEARCH_ID_PREFIX}_")


def carried_search(item: wire.Item) -> wire.Item | None:
    """The search that a reasoning item carries, as a server-side call with its result."""
    if not (item.encrypted_content and item.encrypted_content.startswith(SEARCH_PREFIX)):
        return None
    search = decode_body(unsealed(item.encrypted_content).encode(), _Search)
    return wire.Item(
        type="mcp_call",
        id=search.id,
        name=SEARCH_NAME.name,
        arguments=search.arguments,
        output=search.result,
        parallel_with_next=search.parallel_with_next,
    )
