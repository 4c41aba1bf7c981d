"""The store's tables. A change is a new migration at the end: users' stores have run the earlier ones."""

from trunkline_edge.store.database import DatabaseConnection

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        # An agent's instructions and tools, which are long and the same on every turn.
        "CREATE TABLE settings (id TEXT PRIMARY KEY, fields BYTEA NOT NULL)",
        # A response holds only its own items, as JSON arrays, and its parent those before them.
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            tenant TEXT NOT NULL,
            parent_id TEXT REFERENCES responses (id),
            settings_id TEXT REFERENCES settings (id),
            created_at BIGINT NOT NULL,
            is_hidden INTEGER NOT NULL,
            input BYTEA NOT NULL,
            output BYTEA NOT NULL,
            fields BYTEA NOT NULL
        )""",
        "CREATE INDEX responses_by_parent ON responses (parent_id) WHERE parent_id IS NOT NULL",
        "CREATE INDEX responses_by_settings ON responses (settings_id) WHERE settings_id IS NOT NULL",
        "CREATE INDEX responses_by_age ON responses (created_at) WHERE is_hidden = 0",
        """CREATE TABLE output_items (
            response_id TEXT NOT NULL REFERENCES responses (id) ON DELETE CASCADE,
            id TEXT NOT NULL,
            PRIMARY KEY (response_id, id)
        )""",
        "CREATE INDEX output_items_by_id ON output_items (id)",
    ),
    (
        # A writer is one run of an edge. Only it changes its rows, so a write can be repeated.
        """CREATE TABLE usage (
            day TEXT NOT NULL,
            tenant TEXT NOT NULL,
            model TEXT NOT NULL,
            writer TEXT NOT NULL,
            revision BIGINT NOT NULL,
            key_name TEXT NOT NULL,
            requests BIGINT NOT NULL,
            failed BIGINT NOT NULL,
            estimated BIGINT NOT NULL,
            input_tokens BIGINT NOT NULL,
            cached_tokens BIGINT NOT NULL,
            cache_write_tokens BIGINT NOT NULL,
            output_tokens BIGINT NOT NULL,
            cost DOUBLE PRECISION,
            PRIMARY KEY (day, tenant, model, writer)
        )""",
    ),
)


class NewerSchema(Exception):
    pass


def migrate(connection: DatabaseConnection) -> None:
    """Applies the missing migrations. A current store is only read, so a read-only one still works."""
    if connection.has_table("migrations") and _version(connection) == len(MIGRATIONS):
        return
    with connection.transaction(alone=True):
        connection.run("CREATE TABLE IF NOT EXISTS migrations (version INTEGER PRIMARY KEY)")
        current = _version(connection)
        for version, statements in enumerate(MIGRATIONS[current:], current + 1):
            for statement in statements:
                connection.run(statement)
            connection.run("INSERT INTO migrations VALUES (?)", [version])


def _version(connection: DatabaseConnection) -> int:
    [(version,)] = connection.run("SELECT COUNT(*) FROM migrations")
    if version > len(MIGRATIONS):
        raise NewerSchema(f"a newer Trunkline wrote it (version {version}). Upgrade this one")
    return int(version)
