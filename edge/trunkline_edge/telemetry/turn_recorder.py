"""Fills in a turn's record, and its capture if there is one, from the events that go to the client."""

import time
from collections.abc import Iterable

from trunkline_edge.core.events import (
    Accepted,
    ApprovalRequest,
    Finished,
    ListingTools,
    ReasoningDelta,
    Repaired,
    ServerCall,
    ServerResult,
    TextDelta,
    ToolsListed,
    TurnEvent,
)
from trunkline_edge.telemetry.captures import CapturedRequest
from trunkline_edge.telemetry.request_context import MAX_NAMES, TurnRecord, shortened
from trunkline_protos.conversation_pb2 import SummaryDelta, ToolCall

_DELTAS = frozenset({TextDelta, ReasoningDelta, SummaryDelta})


class TurnRecorder:
    def __init__(self, record: TurnRecord, captured: CapturedRequest | None) -> None:
        self._record = record
        self._captured = captured
        self._started = time.monotonic()
        # The time to first token counts from here, which excludes listing tools and running approved calls.
        self._asked = self._started
        self._is_accepted = False
        # By call id, the warning for each running server-side call, should it fail.
        self._failure_warnings: dict[str, str] = {}

    def note(self, events: Iterable[TurnEvent]) -> None:
        for event in events:
            if self._record.first_token_seconds is None:
                self._time_first_token(event)
            if type(event) not in _DELTAS:
                self._note(event)

    def _time_first_token(self, event: TurnEvent) -> None:
        if isinstance(event, Accepted):
            self._is_accepted = True
        elif not self._is_accepted or isinstance(event, ListingTools | ToolsListed):
            self._asked = time.monotonic()
        elif not isinstance(event, Finished):
            self._record.first_token_seconds = time.monotonic() - self._asked

    def _note(self, event: TurnEvent) -> None:
        record = self._record
        match event:
            case Accepted():
                record.worker = event.worker
            case ToolsListed() if event.error:
                record.warn(f"The MCP server `{shortened(event.server)}` gave no tools.")
            case ToolCall():
                record.calls += 1
                self._capture(event)
            case ServerCall():
                record.calls += 1
                self._capture(event.call)
                ending = "was refused" if event.problem else "failed"
                warning = f"A call of `{shortened(_name_of(event.call))}` {ending}."
                self._failure_warnings[event.call.call_id] = warning
            case ApprovalRequest():
                self._capture(event.call)
            case ServerResult():
                if (failure := self._failure_warnings.pop(event.call_id, "")) and event.outcome.is_error:
                    record.warn(failure)
            case Repaired() if len(record.repairs) < MAX_NAMES:
                names = shortened(event.written_name), shortened(event.name)
                record.repairs.append(Repaired(*names, event.has_new_arguments))
            case Finished():
                self.end(event.ending.value)

    def _capture(self, call: ToolCall) -> None:
        if self._captured:
            self._captured.add_call(_name_of(call), call.arguments)

    def end(self, outcome: str) -> None:
        """Records the outcome. Only the first counts, since a reader may close a turn that has finished."""
        if self._record.seconds is None:
            self._record.outcome = outcome
            self._record.seconds = time.monotonic() - self._started


def _name_of(call: ToolCall) -> str:
    return ".".join(filter(None, (call.name.namespace, call.name.name)))
