"""Saves, finds and removes responses. It reads none of their JSON."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trunkline_edge.store.database import Connection, database_of
from trunkline_edge.store.pool import Pool
from trunkline_runtime.config.store import StoreConfig
from trunkline_runtime.errors import Unavailable

SWEEP_SECONDS = 3600
_FIRST_SWEEP_SECONDS = 60
_BATCH = 200
# No other id is ever stored, and PostgreSQL would refuse some.
_ID = re.compile(r"[!-~]{1,1000}")
_VISIBLE = "tenant = ? AND is_deleted = 0 AND created_at >= ?"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    id: str
    tenant: str
    created_at: int
    # The response object without its output, and two arrays of items.
    fields: bytes
    output: bytes
    input: bytes
    output_ids: Sequence[str]
    parent_id: str | None = None


class ResponseStore:
    """A deleted or expired response cannot be found. Its items stay while a later one continues it."""

    def __init__(self, pool: Pool, retention_days: float) -> None:
        self._pool = pool
        self._retention_seconds = retention_days * 86_400

    def _oldest(self) -> int:
        return math.ceil(time.time() - self._retention_seconds) if self._retention_seconds else 0

    async def save(self, record: Record) -> bool:
        """Returns once the record is on disk, or with False if its parent is gone."""

        def insert(connection: Connection) -> bool:
            try:
                with connection.transaction():
                    _insert(connection, record)
            except self._pool.database.broken_reference:
                return False
            return True

        return await self._pool.run(insert)

    async def _find(self, sql: str, tenant: str, key: str) -> list[tuple[bytes, ...]]:
        if not _ID.fullmatch(key):
            return []
        return await self._pool.run(lambda connection: connection.run(sql, [key, tenant, self._oldest()]))

    async def response(self, tenant: str, response_id: str) -> tuple[bytes, ...] | None:
        """Its fields and its output."""
        sql = f"SELECT fields, output FROM responses WHERE id = ? AND {_VISIBLE}"
        return next(iter(await self._find(sql, tenant, response_id)), None)

    async def chain(self, tenant: str, response_id: str) -> list[bytes]:
        """The input and the output of each response up to this one, oldest first. Empty if there is none."""
        sql = f"""
            WITH RECURSIVE chain (id, parent_id, age) AS (
                SELECT id, parent_id, 0 FROM responses WHERE id = ? AND {_VISIBLE}
                UNION ALL
                SELECT responses.id, responses.parent_id, age + 1
                FROM responses JOIN chain ON responses.id = chain.parent_id
            )
            SELECT input, output FROM chain JOIN responses USING (id) ORDER BY age DESC"""
        return [items for row in await self._find(sql, tenant, response_id) for items in row]

    async def output_with(self, tenant: str, item_id: str) -> bytes | None:
        """The output that holds this item."""
        sql = f"""
            SELECT output FROM output_items JOIN responses ON responses.id = response_id
            WHERE output_items.id = ? AND {_VISIBLE} LIMIT 1"""
        return next((output for (output,) in await self._find(sql, tenant, item_id)), None)

    async def delete(self, tenant: str, response_id: str) -> bool:
        if await self.response(tenant, response_id) is None:
            return False
        await self._pool.run(lambda connection: _remove(connection, [response_id]))
        return True

    async def sweep(self) -> None:
        """Removes what is too old, in batches between which requests get their turn."""

        def remove_some(connection: Connection) -> bool:
            sql = f"SELECT id FROM responses WHERE is_deleted = 0 AND created_at < ? LIMIT {_BATCH}"
            expired = [response_id for (response_id,) in connection.run(sql, [self._oldest()])]
            _remove(connection, expired)
            return bool(expired)

        while await self._pool.run(remove_some):
            pass


def _insert(connection: Connection, record: Record) -> None:
    connection.run(
        "INSERT INTO responses (id, tenant, parent_id, created_at, fields, output, input) "
        "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [
            record.id,
            record.tenant,
            record.parent_id,
            record.created_at,
            record.fields,
            record.output,
            record.input,
        ],
    )
    for item_id in filter(_ID.fullmatch, record.output_ids):
        connection.run("INSERT INTO output_items VALUES (?, ?) ON CONFLICT DO NOTHING", [record.id, item_id])


def _remove(connection: Connection, response_ids: Sequence[str]) -> None:
    """Hides each response. One that nothing continues goes, and then the hidden ones that only it needed."""
    with connection.transaction():
        for response_id in response_ids:
            connection.run(
                "UPDATE responses SET is_deleted = 1, fields = ? WHERE id = ?", [b"{}", response_id]
            )
            parents: list[tuple[str | None, ...]] = [(response_id,)]
            while parents and (unneeded := parents[0][0]):
                parents = connection.run(
                    "DELETE FROM responses WHERE id = ? AND is_deleted = 1 "
                    "AND NOT EXISTS (SELECT 1 FROM responses WHERE parent_id = ?) RETURNING parent_id",
                    [unneeded, unneeded],
                )


@contextlib.asynccontextmanager
async def opened_store(config: StoreConfig, state_dir: Path) -> AsyncIterator[ResponseStore]:
    with contextlib.closing(Pool(database_of(config, state_dir))) as pool:
        store = ResponseStore(pool, config.retention_days)
        sweeping = asyncio.create_task(_keep_sweeping(store))
        try:
            yield store
        finally:
            sweeping.cancel()


async def _keep_sweeping(store: ResponseStore) -> None:
    await asyncio.sleep(_FIRST_SWEEP_SECONDS)
    while True:
        try:
            await store.sweep()
        except Unavailable as error:
            logger.warning("%s", error)
        await asyncio.sleep(SWEEP_SECONDS)
