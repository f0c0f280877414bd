"""The run's SQLite file: connections, transactions, migrations, and word of what changed."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlite_utils

from coral_mcp import text
from coral_mcp.errors import CoralError
from coral_mcp.store.changes import Changes

MIGRATIONS = Path(__file__).with_name("migrations")
Row = dict[str, Any]


class _Session(threading.local):
    depth = 0
    db: sqlite_utils.Database
    topics: set[str]


class Database:
    """Blocks, so async code calls it in a worker thread. Any number of threads and processes may use it."""

    def __init__(self, path: Path) -> None:
        self.changes = Changes()
        self._path = path
        self._idle: list[sqlite_utils.Database] = []
        self._session = _Session()
        self._writing = threading.RLock()
        try:
            self._migrate()
        except sqlite3.DatabaseError as error:
            self.close()
            raise CoralError(f"Cannot open {path}: {error}. Check the file and its permissions.") from None
        except CoralError:
            self.close()
            raise

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def transaction(self, *topics: str) -> Iterator[None]:
        """Write all or nothing. It is on disk, and watchers of `topics` wake, when the outermost one ends."""
        with self._writing, self._connection() as db:
            if db.conn.in_transaction:
                self._session.topics.update(topics)
                yield
                return
            self._session.topics = set(topics)
            db.conn.execute("BEGIN IMMEDIATE")
            try:
                yield
                db.conn.execute("COMMIT")
            finally:
                if db.conn.in_transaction:
                    db.conn.execute("ROLLBACK")
            self.changes.announce(self._session.topics)

    def rows(self, sql: str, *values: object) -> list[Row]:
        with self._connection() as db:
            cursor = db.conn.execute(sql, _storable(values))
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor]

    def tuples(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        """Quicker than `rows`, for a whole table."""
        with self._connection() as db:
            return db.conn.execute(sql, _storable(values)).fetchall()

    def row(self, sql: str, *values: object) -> Row | None:
        return next(iter(self.rows(sql, *values)), None)

    def value(self, sql: str, *values: object) -> Any:
        row = self.row(sql, *values)
        return next(iter(row.values())) if row else None

    def execute(self, sql: str, *values: object) -> int:
        """Write, in the current transaction or one of its own. Returns the id of an inserted row."""
        with self.transaction(), self._connection() as db:
            return db.conn.execute(sql, _storable(values)).lastrowid or 0

    def insert(self, table: str, row: Mapping[str, object]) -> int:
        columns = ", ".join(f'"{name}"' for name in row)
        return self.execute(f"INSERT INTO {table} ({columns}) VALUES ({', '.join('?' * len(row))})", *row.values())

    @contextmanager
    def _connection(self) -> Iterator[sqlite_utils.Database]:
        session = self._session
        if not session.depth:
            try:
                session.db = self._idle.pop()
            except IndexError:
                session.db = self._connect()
        session.depth += 1
        try:
            yield session.db
        finally:
            session.depth -= 1
            if not session.depth:
                self._idle.append(session.db)

    def _connect(self) -> sqlite_utils.Database:
        connection = sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)
        db = sqlite_utils.Database(connection, execute_plugins=False)
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA foreign_keys = ON")
        return db

    def _migrate(self) -> None:
        migrations = sqlite_utils.Migrations("coral")
        files = sorted(MIGRATIONS.glob("*.sql"))
        for file in files:
            migrations(name=file.stem)(_script(file))
        with self._connection() as db:
            if {each.name for each in migrations.applied(db)} - {file.stem for file in files}:
                raise CoralError(f"{self._path.parent} was written by a newer coral-mcp. Upgrade to open it.")
            if migrations.pending(db):
                db.enable_wal()
                with self.transaction():
                    migrations.apply(db)


def _script(file: Path) -> Callable[[sqlite_utils.Database], None]:
    def apply(db: sqlite_utils.Database) -> None:
        # executescript() would commit, and a migration must apply whole or not at all.
        statement = ""
        for line in file.read_text(encoding="utf-8").splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                db.conn.execute(statement)
                statement = ""

    return apply


def _storable(values: Sequence[object]) -> list[object]:
    return [text.storable(value) if isinstance(value, str) else value for value in values]
