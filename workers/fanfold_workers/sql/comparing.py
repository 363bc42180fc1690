"""Fingerprints a query's answer, and repeats it on another connection."""

from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection

from fanfold_shared.db.database import Database
from fanfold_shared.runtime.loop import in_background
from fanfold_shared.sources.snapshot import Comparison, fingerprints
from fanfold_workers.sql.statements import Statement

# The other connection can be waiting for this batch itself: behind a migration that waits for the
# batch's locks, or in a PgBouncer whose connections are all held by batches.
_PATIENCE_SECONDS = 2.0
_PATIENCE_FACTOR = 4  # times as long as the reads took at first
_ROWS_A_FETCH = 10_000


@dataclass
class Read:
    """One query. It keeps a sum of its rows' fingerprints, so any number of rows will fit."""

    statement: Statement
    sql: str
    parameters: Any
    settings: Sequence[tuple[str, Any]]  # the SET and USE statements that came before it
    changes_before: int  # how many of the batch's changes
    seconds: float = 0.0
    rows: int = 0
    total: int = 0
    is_whole: bool = False  # the handler has seen that no more rows follow
    is_locked: bool = False
    is_recorded: bool = True

    def add(self, rows: Sequence[Any]) -> None:
        self.rows += len(rows)
        self.total += sum(fingerprints(rows))

    def take_from(self, connection: Connection, most: int | None = None) -> bool:
        """Run it on this connection, and record the answer as if the handler had got that."""
        self.rows = self.total = 0
        for sql, parameters in self.settings:
            connection.exec_driver_sql(sql, parameters)
        streams = {"stream_results": connection.dialect.name != "postgresql"}
        with connection.exec_driver_sql(self.sql, self.parameters, streams) as result:
            for some in result.partitions(_ROWS_A_FETCH):
                rows = list(map(tuple, some))
                self.add(rows if most is None else rows[: most - self.rows])
        if self.settings and connection.dialect.name != "postgresql":
            connection.detach()  # where a rollback does not undo them
        return True

    def gives_the_same(self, connection: Connection) -> bool:
        now = replace(self)
        now.take_from(connection, None if self.is_whole else self.rows)
        return (now.rows, now.total) == (self.rows, self.total)

    def lock(self, connection: Connection, for_update: str) -> bool:
        """Repeat it on the batch's own connection, and say if it gives the same."""
        self.is_locked = True
        return replace(self, sql=self.sql + for_update, settings=()).gives_the_same(connection)


class RecordingCursor:
    """Stands in for the driver's cursor, so that only rows which the handler gets are recorded."""

    def __init__(self, cursor: Any, read: Read) -> None:
        self._cursor, self._read = cursor, read

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, *size: int) -> Sequence[Any]:
        rows: Sequence[Any] = self._cursor.fetchmany(*size)
        self._read.add(rows)
        self._read.is_whole = not rows
        return rows

    def fetchall(self) -> Sequence[Any]:
        rows: Sequence[Any] = self._cursor.fetchall()
        self._read.add(rows)
        self._read.is_whole = True
        return rows


def summed(sql: str, database: Database) -> str:
    """PostgreSQL can fingerprint rows by itself, which saves sending them."""
    if not database.is_postgres:
        return sql
    return f"SELECT count(*), sum(hashtextextended(behind::text, 0)) FROM ({sql}\n) AS behind"


def hold_outside(
    database: Database, comparisons: Sequence[Comparison], seconds: float, is_own_sql: bool = False
) -> bool:
    """Whether all are true for another connection. One that fails or has no answer is not.

    Only a handler's SQL needs a rollback, at which psycopg forgets its prepared statements.
    """
    connect = database.reading if is_own_sql and database.is_postgres else database.connect

    def compare() -> bool:
        with connect() as connection:
            return all(each(connection) for each in comparisons)

    answer = in_background(compare, "guard")
    wait([answer], _PATIENCE_SECONDS + _PATIENCE_FACTOR * seconds)
    return answer.done() and not answer.exception() and answer.result()
