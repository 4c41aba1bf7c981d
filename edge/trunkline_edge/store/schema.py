"""The store's tables. A change is a new migration at the end: users' stores have run the earlier ones."""

from trunkline_edge.store.database import Connection

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        # A response holds only its own items, as JSON arrays, and its parent those before them.
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            tenant TEXT NOT NULL,
            parent_id TEXT REFERENCES responses (id),
            created_at BIGINT NOT NULL,
            is_deleted INTEGER NOT NULL DEFAULT 0,
            fields BYTEA NOT NULL,
            output BYTEA NOT NULL,
            input BYTEA NOT NULL
        )""",
        "CREATE INDEX responses_by_parent ON responses (parent_id) WHERE parent_id IS NOT NULL",
        "CREATE INDEX responses_by_age ON responses (created_at) WHERE is_deleted = 0",
        """CREATE TABLE output_items (
            response_id TEXT NOT NULL REFERENCES responses (id) ON DELETE CASCADE,
            id TEXT NOT NULL,
            PRIMARY KEY (response_id, id)
        )""",
        "CREATE INDEX output_items_by_id ON output_items (id)",
    ),
)


class NewerSchema(Exception):
    pass


def migrate(connection: Connection) -> None:
    with connection.transaction():
        connection.lock_schema()
        connection.run("CREATE TABLE IF NOT EXISTS migrations (version INTEGER PRIMARY KEY)")
        [(current,)] = connection.run("SELECT COUNT(*) FROM migrations")
        if current > len(MIGRATIONS):
            raise NewerSchema(f"a newer Trunkline wrote it (version {current}). Upgrade this one")
        for version, statements in enumerate(MIGRATIONS[current:], current + 1):
            for statement in statements:
                connection.run(statement)
            connection.run("INSERT INTO migrations VALUES (?)", [version])
