"""Saves, finds and removes responses. Their JSON is opaque to the store."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trunkline_edge.store.database import DatabaseConnection, database_of
from trunkline_edge.store.pool import Pool
from trunkline_edge.store.rows import ID, Record, insert, remove, try_write, update
from trunkline_edge.store.usage import StoredUsage
from trunkline_runtime.config.store import StoreConfig
from trunkline_runtime.errors import InvalidRequest, Unavailable
from trunkline_runtime.tasks import in_background

_T = TypeVar("_T")

SWEEP_SECONDS = 60
_WATCH_SECONDS = 2
_TRIAL_SECONDS = 0.1
_VERIFY_SECONDS = 600
_BATCH = 200
_VISIBLE = "tenant = ? AND is_hidden = 0 AND created_at >= ?"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deletion:
    # Its items stay until the last response that continues it goes.
    is_continued: bool


class ResponseStore:
    """Stored responses by tenant. A deleted or expired one's items stay while a later one continues it."""

    def __init__(self, pool: Pool, retention_days: float) -> None:
        self.usage = StoredUsage(pool)
        self._pool = pool
        self._retention_seconds = retention_days * 86_400
        self._problem: str | None = None
        self._tried_at = -math.inf
        # An earlier edge may have been killed between a deletion and its scrub.
        self._needs_scrub = True

    def warnings(self) -> list[str]:
        """`/health` needs no key, so the cause and the store's name are only logged."""
        advice = "The log and `trunkline doctor` say why."
        return [f"The response store is failing. {advice}"] if self._problem else []

    async def _write(self, work: Callable[[DatabaseConnection], _T]) -> _T:
        try:
            return await self._pool.run(work)
        except Unavailable as error:
            if self._problem != str(error):
                logger.warning("%s", error)
            self._problem = str(error)
            raise

    async def check(self, num_bytes: int = 0) -> None:
        """Raises Unavailable unless a response of about that size can be saved now."""

        def write(connection: DatabaseConnection) -> None:
            connection.check(num_bytes)
            # Under load, the responses themselves show whether the store takes writes.
            if self._problem or time.monotonic() - self._tried_at > _TRIAL_SECONDS:
                try_write(connection)
                self._tried_at = time.monotonic()

        await self._write(write)
        self._problem = None

    async def watch(self) -> None:
        """Keeps `warnings` current. A store that is well is not written to for that."""
        while True:
            with contextlib.suppress(Unavailable):
                if self._problem or self._needs_scrub:
                    await self.check()
                    await self._scrub()
                await self._write(lambda connection: connection.check(0))
            await asyncio.sleep(_WATCH_SECONDS)

    async def _scrub(self, waits: bool = False) -> None:
        self._needs_scrub = True
        await self._pool.run(lambda connection: connection.scrub(waits))
        self._needs_scrub = False

    def _oldest(self) -> int:
        return math.ceil(time.time() - self._retention_seconds) if self._retention_seconds else 0

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        """Wraps the decoding of stored JSON. It was valid when saved, so an error means a damaged store."""
        try:
            yield
        except (InvalidRequest, ValueError) as error:
            raise self._pool.failure("a response in it is damaged") from error

    async def save(self, record: Record) -> bool:
        """Returns once the record is on disk, or with False if its parent is gone."""

        def write(connection: DatabaseConnection) -> bool:
            try:
                with connection.transaction():
                    insert(connection, record)
            except self._pool.database.broken_reference:
                return False
            return True

        return await self._write(write)

    async def replace(self, record: Record) -> None:
        """Updates a saved response that has gone on since. One that was deleted stays so."""

        def write(connection: DatabaseConnection) -> None:
            with connection.transaction():
                update(connection, record)

        await self._write(write)

    async def _find(self, sql: str, tenant: str, key: str) -> list[tuple[bytes, ...]]:
        if not ID.fullmatch(key):
            return []
        return await self._pool.run(lambda connection: connection.run(sql, [key, tenant, self._oldest()]))

    async def response(self, tenant: str, response_id: str) -> tuple[bytes, ...] | None:
        """Returns the response's settings, other fields and output as JSON, or None if it is not found."""
        sql = f"""
            SELECT settings.fields, responses.fields, output
            FROM responses JOIN settings ON settings.id = settings_id WHERE responses.id = ? AND {_VISIBLE}"""
        return next(iter(await self._find(sql, tenant, response_id)), None)

    async def chain(self, tenant: str, response_id: str) -> list[bytes]:
        """The input and the output of each response up to this one, oldest first. Empty if there is none."""
        sql = f"""
            WITH RECURSIVE chain (age, parent_id, input, output) AS (
                SELECT 0, parent_id, input, output FROM responses WHERE id = ? AND {_VISIBLE}
                UNION ALL
                SELECT age + 1, responses.parent_id, responses.input, responses.output
                FROM responses JOIN chain ON responses.id = chain.parent_id
            )
            SELECT age, input, output FROM chain"""
        # The database would sort them in a temporary file.
        rows = sorted(await self._find(sql, tenant, response_id), reverse=True)
        return [items[:1] + items[1:].lstrip() for row in rows for items in row[1:]]

    async def output_with(self, tenant: str, item_id: str) -> bytes | None:
        """The output that holds this item."""
        sql = f"""
            SELECT output FROM output_items JOIN responses ON responses.id = response_id
            WHERE output_items.id = ? AND {_VISIBLE} LIMIT 1"""
        return next((output for (output,) in await self._find(sql, tenant, item_id)), None)

    async def delete(self, tenant: str, response_id: str) -> Deletion | None:
        """Returns once what could be removed is in no file, or with None if the response is not found."""
        if not await self._find(f"SELECT 1 FROM responses WHERE id = ? AND {_VISIBLE}", tenant, response_id):
            return None

        def remove_one(connection: DatabaseConnection) -> Deletion:
            remove(connection, [response_id])
            return Deletion(bool(connection.run("SELECT 1 FROM responses WHERE id = ?", [response_id])))

        deletion = await self._pool.run(remove_one)
        await self._scrub(waits=True)
        return deletion

    async def sweep(self) -> None:
        """Removes expired responses, in batches so that requests can run between them."""

        def remove_some(connection: DatabaseConnection) -> bool:
            sql = f"SELECT id FROM responses WHERE is_hidden = 0 AND created_at < ? LIMIT {_BATCH}"
            expired = [response_id for (response_id,) in connection.run(sql, [self._oldest()])]
            if expired:
                remove(connection, expired)
            return bool(expired)

        while await self._write(remove_some):
            self._needs_scrub = True
        if self._needs_scrub:
            await self._scrub()


@contextlib.asynccontextmanager
async def opened_store(config: StoreConfig, state_dir: Path) -> AsyncIterator[ResponseStore]:
    with contextlib.closing(Pool(database_of(config, state_dir))) as pool:
        store = ResponseStore(pool, config.retention_days)
        async with in_background(store.watch(), _keep_sweeping(store)):
            yield store


async def examine_store(config: StoreConfig, state_dir: Path) -> str:
    """Checks the store thoroughly, and returns its name. Raises Unavailable or StartupError."""
    with contextlib.closing(Pool(database_of(config, state_dir))) as pool:
        await ResponseStore(pool, config.retention_days).check()
        await pool.run(lambda connection: connection.verify(), _VERIFY_SECONDS)
        return pool.database.name


async def _keep_sweeping(store: ResponseStore) -> None:
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        with contextlib.suppress(Unavailable):  # `watch` reports it
            await store.sweep()
