"""Records recent turns for the monitor. It keeps counts, times and tool names, and no other text."""

import time
from collections import defaultdict, deque
from collections.abc import Set
from contextlib import aclosing

from trunkline_edge.core.errors import report_for
from trunkline_edge.core.events import (
    Accepted,
    Finished,
    ListingTools,
    ReasoningDelta,
    Repaired,
    ServerCall,
    TextDelta,
    ToolsListed,
    TurnBatches,
    TurnEvent,
)
from trunkline_edge.telemetry.request_context import TurnRecord, current_context
from trunkline_protos.conversation_pb2 import SummaryDelta, ToolCall
from trunkline_runtime.errors import TrunklineError

MAX_RECORDS = 200
MAX_NAMES = 32
MAX_NAME_LENGTH = 128
_DELTAS = frozenset({TextDelta, ReasoningDelta, SummaryDelta})


class Monitor:
    def __init__(self) -> None:
        # Each tenant has its own records and numbers, so that none can evict or count another's turns.
        self._records: dict[str, deque[TurnRecord]] = defaultdict(lambda: deque(maxlen=MAX_RECORDS))

    def recent(self, tenant: str) -> list[TurnRecord]:
        """Returns the tenant's records, newest first."""
        return list(reversed(self._records.get(tenant, ())))

    async def watch(self, turn: TurnBatches, *, model: str, left_out: Set[str], tenant: str) -> TurnBatches:
        """Passes the turn's events through, and records them."""
        names = [name[:MAX_NAME_LENGTH] for name in sorted(left_out)[:MAX_NAMES]]
        records = self._records[tenant]
        number = records[-1].number + 1 if records else 1
        records.append(record := TurnRecord(number, model[:MAX_NAME_LENGTH], names, time.time()))
        current_context().turn, record.route = record, current_context().route
        recorder = _Recorder(record)
        try:
            async with aclosing(turn):
                async for events in turn:
                    for event in events:
                        if type(event) not in _DELTAS or record.first_token_seconds is None:
                            recorder.note(event)
                    yield events
        except Exception as error:
            record.error = report_for(error).code if isinstance(error, TrunklineError) else "server_error"
            recorder.end("failed")
            raise
        finally:
            recorder.end("cancelled")


class _Recorder:
    def __init__(self, record: TurnRecord) -> None:
        self._record = record
        self._started = time.monotonic()
        # The time to first token counts from here, which excludes listing tools and running approved calls.
        self._asked = self._started

    def note(self, event: TurnEvent) -> None:
        record = self._record
        if isinstance(event, Accepted):
            record.worker = event.worker
        elif record.worker is None or isinstance(event, ListingTools | ToolsListed):
            self._asked = time.monotonic()
        elif record.first_token_seconds is None and not isinstance(event, Finished):
            record.first_token_seconds = time.monotonic() - self._asked
        if isinstance(event, ToolCall | ServerCall):
            record.calls += 1
        elif isinstance(event, Repaired) and len(record.repairs) < MAX_NAMES:
            written, name = event.written_name[:MAX_NAME_LENGTH], event.name[:MAX_NAME_LENGTH]
            record.repairs.append(Repaired(written, name, event.has_new_arguments))
        elif isinstance(event, Finished):
            record.input_tokens = event.usage.input_tokens
            record.cached_tokens = event.usage.cached_tokens
            record.output_tokens = event.usage.output_tokens
            record.cache_break = event.cache_break
            self.end(event.ending.value)

    def end(self, outcome: str) -> None:
        """Records the outcome. Only the first counts, since a reader may close a turn that has finished."""
        if self._record.seconds is None:
            self._record.outcome = outcome
            self._record.seconds = time.monotonic() - self._started
