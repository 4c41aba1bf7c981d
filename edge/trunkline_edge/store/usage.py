"""The `usage` table: each edge's totals by day, key and model."""

from collections.abc import Sequence
from typing import Any

import msgspec

from trunkline_edge.store.database import DatabaseConnection
from trunkline_edge.store.pool import Pool
from trunkline_edge.telemetry.ledger import UsageRow

# These follow a row's day, key and model, in its order.
_FIGURES = UsageRow.__struct_fields__[3:]
_COLUMNS = ("writer", "revision", "tenant", "day", "key_name", "model", *_FIGURES)
# A write that timed out may still arrive, after a later one.
_SAVE = f"""
    INSERT INTO usage ({", ".join(_COLUMNS)}) VALUES ({", ".join("?" * len(_COLUMNS))})
    ON CONFLICT (day, tenant, model, writer) DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in ("revision", *_FIGURES))}
    WHERE usage.revision < excluded.revision"""
_SUMS = ", ".join(f"SUM({name})" if name == "cost" else f"CAST(SUM({name}) AS BIGINT)" for name in _FIGURES)


class StoredUsage:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def save(self, writer: str, revision: int, rows: Sequence[tuple[str, UsageRow]]) -> None:
        def write(connection: DatabaseConnection) -> None:
            with connection.transaction(durable=False):
                for tenant, row in rows:
                    connection.run(_SAVE, [writer, revision, tenant, *msgspec.structs.astuple(row)])

        await self._pool.run(write)

    async def rows(self, since: str, tenant: str | None) -> list[UsageRow]:
        """Sums the writers' rows. Keys that had the same name count as one."""
        condition, values = ("", [since]) if tenant is None else ("AND tenant = ?", [since, tenant])
        sql = f"""
            SELECT day, key_name, model, {_SUMS} FROM usage WHERE day >= ? {condition}
            GROUP BY day, key_name, model ORDER BY day, key_name, model"""
        return [UsageRow(*row) for row in await self._read(sql, values)]

    async def costs(self, since: str, other_than: str) -> Sequence[tuple[str, str, float]]:
        sql = """
            SELECT tenant, day, SUM(cost) FROM usage WHERE day >= ? AND writer != ? AND cost > 0
            GROUP BY day, tenant"""
        return await self._read(sql, [since, other_than])

    async def _read(self, sql: str, values: Sequence[str]) -> list[tuple[Any, ...]]:
        return await self._pool.run(lambda connection: connection.run(sql, values))
