"""Counts usage by day, key and model. Requests add to it in memory, and a background task saves it."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Protocol

import msgspec

from trunkline_edge.core.errors import KeyLimit, Report, quoted, report_for
from trunkline_protos.conversation_pb2 import Usage
from trunkline_runtime.config.prices import Price, price_of
from trunkline_runtime.errors import Unavailable
from trunkline_runtime.key_file import Budget, Grant
from trunkline_runtime.tasks import in_background

# A crash loses at most this much usage, and other edges see it this much later.
SAVE_SECONDS = 1.0
_LAST_SAVE_SECONDS = 3
# No budget reaches further back.
_KEPT = timedelta(days=31)

logger = logging.getLogger(__name__)


class Key(Protocol):
    """The API key that a request came with."""

    tenant: str
    name: str
    grant: Grant


class UsageRow(msgspec.Struct):
    """What one key used of one model on one day, in UTC."""

    day: str
    key: str
    model: str
    requests: int = 0
    failed: int = 0
    # The generations whose tokens were estimated, since no count of them came.
    estimated: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    # In dollars, at the prices of the time. None if there was no price.
    cost: float | None = None


class UsageTable(Protocol):
    """The store's side. Each run of an edge is a writer with rows of its own, so no write is a sum."""

    async def save(self, writer: str, revision: int, rows: Sequence[tuple[str, UsageRow]]) -> None:
        """Replaces the writer's rows, each given with its tenant, unless they have a later revision."""

    async def rows(self, since: str, tenant: str | None) -> list[UsageRow]: ...

    async def costs(self, since: str, other_than: str) -> Sequence[tuple[str, str, float]]:
        """The other writers' cost for each tenant and day."""


def today() -> date:
    return datetime.now(UTC).date()


class Ledger:
    def __init__(self, table: UsageTable, prices: Mapping[str, Price]) -> None:
        self.prices = prices
        self._table = table
        self._writer = secrets.token_hex(8)
        self._revision = 0
        # This run's rows by tenant, and then by day and model.
        self._rows: dict[str, dict[tuple[str, str], UsageRow]] = {}
        self._unsaved: dict[tuple[str, str, str], UsageRow] = {}
        self._saving = asyncio.Lock()
        # What earlier runs and other edges spent, by tenant and day. It is read once a budget needs it.
        self._spent_elsewhere: dict[str, dict[str, float]] | None = None

    def count_request(self, key: Key, model: str, has_failed: bool) -> None:
        row = self._row(key, model)
        row.requests += 1
        row.failed += has_failed

    def count_tokens(self, key: Key, model: str, usage: Usage, is_estimate: bool) -> float | None:
        """Adds a generation's tokens, and returns their cost if the model has a price."""
        row = self._row(key, model)
        row.estimated += is_estimate
        row.input_tokens += usage.input_tokens
        row.cached_tokens += usage.cached_tokens
        row.cache_write_tokens += usage.cache_write_tokens
        row.output_tokens += usage.output_tokens
        if (price := price_of(model, self.prices)) is None:
            return None
        cost = price.cost(
            usage.input_tokens, usage.cached_tokens, usage.cache_write_tokens, usage.output_tokens
        )
        row.cost = (row.cost or 0) + cost
        return cost

    def _row(self, key: Key, model: str) -> UsageRow:
        day, rows = today().isoformat(), self._rows.setdefault(key.tenant, {})
        if (row := rows.get((day, model))) is None:
            oldest = (today() - _KEPT).isoformat()
            for old in [place for place in rows if place[0] < oldest]:
                del rows[old]
            row = rows[day, model] = UsageRow(day, key.name, model)
        self._unsaved[key.tenant, day, model] = row
        return row

    async def admit(self, key: Key, model: str, is_upstream: bool) -> None:
        """Raises unless the key's budget allows the model. One that costs nothing is always allowed."""
        if (budget := key.grant.budget) is None:
            return
        price = price_of(model, self.prices)
        if price is None and is_upstream:
            message = (
                f"This API key has a budget, and the model {quoted(model)} has no price. "
                "The server's owner can give it one under [prices], which may be 0."
            )
            raise KeyLimit(message, Report(403, "forbidden"))
        if not (price and any(msgspec.structs.astuple(price))):
            return
        try:
            spent = await self.spent(key.tenant, budget)
        except Unavailable as error:
            message = "This API key has a budget, and the store that holds its usage is failing."
            raise KeyLimit(message, report_for(error)) from error
        if spent >= budget.dollars:
            message = (
                f"This API key has spent its budget of {budget}. "
                f"It starts again on {budget.next_start(today())}, at 00:00 UTC."
            )
            raise KeyLimit(message, Report(429, "insufficient_quota", headers={"x-should-retry": "false"}))

    async def spent(self, tenant: str, budget: Budget) -> float:
        """The dollars that all edges have counted against the budget in its current period."""
        elsewhere = await self._read_costs() if self._spent_elsewhere is None else self._spent_elsewhere
        own = ((row.day, row.cost or 0) for row in self._rows.get(tenant, {}).values())
        since = budget.start(today()).isoformat()
        return sum(cost for day, cost in (*own, *elsewhere.get(tenant, {}).items()) if day >= since)

    async def _read_costs(self) -> dict[str, dict[str, float]]:
        costs: dict[str, dict[str, float]] = {}
        for tenant, day, cost in await self._table.costs((today() - _KEPT).isoformat(), self._writer):
            costs.setdefault(tenant, {})[day] = cost
        self._spent_elsewhere = costs
        return costs

    async def report(self, num_days: int, tenant: str | None) -> list[UsageRow]:
        """The rows of the last days, today included, for one tenant or for all."""
        await self.save()
        return await self._table.rows((today() - timedelta(days=num_days - 1)).isoformat(), tenant)

    async def save(self) -> None:
        """Raises Unavailable if the store fails. The rows are then saved with the next call."""
        async with self._saving:
            if not self._unsaved:
                return
            saving, self._unsaved = self._unsaved, {}
            self._revision += 1
            try:
                await self._table.save(self._writer, self._revision, _copies(saving.items()))
            except BaseException:
                self._unsaved |= saving
                raise

    async def keep_current(self) -> None:
        is_failing = False
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            try:
                await self.save()
                if self._spent_elsewhere is not None:
                    await self._read_costs()
                is_failing = False
            except Unavailable as error:
                if not is_failing:
                    logger.warning("Usage waits in memory until the store takes it. %s", error)
                is_failing = True


def _copies(rows: Iterable[tuple[tuple[str, str, str], UsageRow]]) -> list[tuple[str, UsageRow]]:
    """Another thread writes the rows, while requests go on adding to them."""
    return [(tenant, msgspec.structs.replace(row)) for (tenant, _, _), row in rows]


@contextlib.asynccontextmanager
async def opened_ledger(table: UsageTable, prices: Mapping[str, Price]) -> AsyncIterator[Ledger]:
    ledger = Ledger(table, prices)
    try:
        async with in_background(ledger.keep_current()):
            yield ledger
    finally:
        try:
            await asyncio.wait_for(ledger.save(), _LAST_SAVE_SECONDS)
        except (Unavailable, TimeoutError):
            logger.warning("The latest usage is lost, since the store did not take it.")
