"""Records recent requests for the monitor: counts, times, names and reasons, and nothing of a prompt."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Set
from contextlib import aclosing
from dataclasses import dataclass, field

from cachetools import LRUCache

from trunkline_edge.core.errors import report_for
from trunkline_edge.core.events import TurnBatches
from trunkline_edge.telemetry.captures import Captures
from trunkline_edge.telemetry.ledger import Key, Ledger
from trunkline_edge.telemetry.reasons import reason_of
from trunkline_edge.telemetry.request_context import (
    MAX_NAMES,
    RequestContext,
    TurnRecord,
    current_context,
    shortened,
)
from trunkline_edge.telemetry.turn_recorder import TurnRecorder
from trunkline_protos.conversation_pb2 import Usage
from trunkline_runtime.errors import TrunklineError

MAX_RECORDS = 200
# So many troubled requests are kept besides, so that a run of good ones does not hide them.
MAX_TROUBLED = 50
_MAX_UPSTREAM_MODELS = 256


@dataclass
class UpstreamTotals:
    """One upstream model's figures since the edge started. A worker counts its own."""

    model: str
    upstream: str
    running: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def add(self, used: "Usage | UpstreamTotals") -> None:
        self.input_tokens += used.input_tokens
        self.cached_tokens += used.cached_tokens
        self.output_tokens += used.output_tokens


@dataclass
class _History:
    """One tenant's records. Each has its own, so that none can evict or count another's requests."""

    latest: deque[TurnRecord] = field(default_factory=lambda: deque(maxlen=MAX_RECORDS))
    troubled: deque[TurnRecord] = field(default_factory=lambda: deque(maxlen=MAX_TROUBLED))
    running: set[TurnRecord] = field(default_factory=set)
    upstreams: LRUCache[tuple[str, str], UpstreamTotals] = field(
        default_factory=lambda: LRUCache(_MAX_UPSTREAM_MODELS)
    )


class Monitor:
    """All that the edge records of its requests: the recent ones, their usage, and captures."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.captures = Captures()
        # Requests without a valid key are under None.
        self._histories: dict[str | None, _History] = defaultdict(_History)

    def recent(self, tenant: str | None) -> list[TurnRecord]:
        """Returns one tenant's records, or for None everyone's, newest first."""
        histories = self._histories_of(tenant)
        latest = _newest(record for history in histories for record in history.latest)
        troubled = _newest(record for history in histories for record in history.troubled)
        running = (record for history in histories for record in history.running)
        return _newest({*latest[:MAX_RECORDS], *troubled[:MAX_TROUBLED], *running})

    def upstream_totals(self, tenant: str | None) -> list[UpstreamTotals]:
        totals: dict[tuple[str, str], UpstreamTotals] = {}
        for history in self._histories_of(tenant):
            for place, own in list(history.upstreams.items()):
                totals.setdefault(place, UpstreamTotals(*place)).add(own)
            for place in ((record.model, record.upstream) for record in history.running if record.upstream):
                totals.setdefault(place, UpstreamTotals(*place)).running += 1
        return [totals[place] for place in sorted(totals)]

    def _histories_of(self, tenant: str | None) -> list[_History]:
        return list(self._histories.values()) if tenant is None else [self._histories[tenant]]

    def _begin(self, context: RequestContext, model: str) -> tuple[TurnRecord, _History]:
        key = context.key
        history = self._histories[key.tenant if key else None]
        number = history.latest[-1].number + 1 if history.latest else 1
        record = TurnRecord(number, context.id, context.api, key.name if key else "", shortened(model))
        record.route = context.route
        history.latest.append(record)
        return record, history

    async def watch(self, turn: TurnBatches, *, model: str, left_out: Set[str]) -> TurnBatches:
        """Passes the turn's events through, and records them."""
        context = current_context()
        record, history = self._begin(context, model)
        record.left_out = [shortened(name) for name in sorted(left_out)[:MAX_NAMES]]
        context.turn, recorder = record, TurnRecorder(record, context.captured)
        history.running.add(record)
        try:
            async with aclosing(turn):
                async for events in turn:
                    recorder.note(events)
                    yield events
        except TrunklineError as error:
            report = report_for(error)
            recorder.end("failed")
            record.fail(report.status, report.code, reason_of(report.code, str(error), has_turn=True))
            raise
        except Exception:
            recorder.end("failed")
            record.fail(500, "server_error", "The edge failed. Its log has the cause.")
            raise
        finally:
            recorder.end("cancelled")
            history.running.remove(record)
            if record.is_troubled:
                history.troubled.append(record)

    def count_generation(self, key: Key, record: TurnRecord, usage: Usage, is_estimate: bool) -> None:
        """Counts what the record's current model has used."""
        record.is_estimate |= is_estimate
        if (cost := self.ledger.count_tokens(key, record.model, usage, is_estimate)) is not None:
            record.cost = (record.cost or 0) + cost
        if record.upstream:
            place = record.model, record.upstream
            self._histories[key.tenant].upstreams.setdefault(place, UpstreamTotals(*place)).add(usage)

    def end(self, context: RequestContext, seconds: float) -> None:
        """Records how a request ended for its client. It may have failed before or after its turn."""
        key, record = context.key, context.turn
        if key and record:
            # A name that no model has answered to may be made up, so it gets no row of its own.
            model = record.model if record.input_tokens else shortened(context.model)
            self.ledger.count_request(key, model, has_failed=bool(context.error_code))
        if captured := context.captured:
            captured.outcome, context.captured = context.outcome, None
        if context.error_code:
            if record is None:
                record, _ = self._begin(context, context.asked_model)
                record.started, record.seconds = time.time() - seconds, seconds
            if not record.is_troubled:
                self._histories[key.tenant if key else None].troubled.append(record)
            record.fail(context.error_status, context.error, context.reason)


def _newest(records: Iterable[TurnRecord]) -> list[TurnRecord]:
    return sorted(records, key=lambda record: (record.started, record.number), reverse=True)
