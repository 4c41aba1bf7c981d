"""SQLite or PostgreSQL behind one small interface. Queries are written once, with `?` for parameters."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from trunkline_runtime.config.store import StoreConfig
from trunkline_runtime.errors import StartupError

SQLITE_FILE = "responses.sqlite"
_TIMEOUT_SECONDS = 10
_MIGRATION_LOCK = 0x7472756E6B


class Connection(Protocol):
    def run(self, sql: str, parameters: Sequence[object] = ()) -> list[tuple[Any, ...]]: ...

    def transaction(self) -> contextlib.AbstractContextManager[object]: ...

    def lock_schema(self) -> None:
        """Until the transaction ends, since edges may start together."""

    def close(self) -> None: ...


class Database(Protocol):
    # For people. It holds no password.
    name: str
    max_connections: int
    error: type[Exception]
    broken_reference: type[Exception]

    def connect(self) -> Connection: ...


def database_of(config: StoreConfig, state_dir: Path) -> Database:
    if config.url_env and not os.environ.get(config.url_env):
        raise StartupError(f"[store] names the variable {config.url_env}, which is not set.")
    url = os.environ[config.url_env].strip() if config.url_env else config.url
    return _Postgres(url) if url else _Sqlite(state_dir / SQLITE_FILE)


class _Sqlite:
    max_connections = 1
    error: type[Exception] = sqlite3.Error
    broken_reference: type[Exception] = sqlite3.IntegrityError

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path

    def connect(self) -> Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite gives its other files this one's permissions.
        with contextlib.suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        connection = sqlite3.connect(
            self._path, _TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        for setting in (
            "journal_mode = WAL",
            "synchronous = FULL",
            "foreign_keys = ON",
            "secure_delete = ON",
        ):
            connection.execute(f"PRAGMA {setting}")
        return _SqliteConnection(connection)


class _SqliteConnection:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def run(self, sql: str, parameters: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        return self._connection.execute(sql, parameters).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def lock_schema(self) -> None:
        """A transaction already keeps other writers out."""

    def close(self) -> None:
        self._connection.close()


class _Postgres:
    max_connections = 4

    def __init__(self, url: str) -> None:
        import psycopg  # slow to import, and few need it

        if not url.startswith(("postgresql://", "postgres://")):
            raise StartupError("The URL of [store] must start with postgresql://. With none, SQLite is used.")
        try:
            self._settings: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            # Its message would repeat the URL.
            raise StartupError("The URL of [store] is not valid. Percent-encode its password.") from None
        self.name = f"PostgreSQL database {self._settings.get('dbname', '')}".rstrip()
        self.error: type[Exception] = psycopg.Error
        self.broken_reference: type[Exception] = psycopg.errors.ForeignKeyViolation
        self._connect = psycopg.connect

    def connect(self) -> Connection:
        timeouts: dict[str, Any] = {
            "connect_timeout": _TIMEOUT_SECONDS,
            "tcp_user_timeout": _TIMEOUT_SECONDS * 1000,
        }
        return _PostgresConnection(self._connect(autocommit=True, **timeouts | self._settings))


class _PostgresConnection:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def run(self, sql: str, parameters: Sequence[object] = ()) -> list[tuple[Any, ...]]:
        cursor = self._connection.execute(sql.replace("?", "%s"), parameters, binary=True)
        return cursor.fetchall() if cursor.description else []

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._connection.transaction():
            yield

    def lock_schema(self) -> None:
        self.run("SELECT pg_advisory_xact_lock(?)", [_MIGRATION_LOCK])

    def close(self) -> None:
        self._connection.close()
