"""Keeps track of a handler's own queries, for the guard to repeat them.

Some answers cannot be compared: that of INSERT ... SELECT, or one with the time in it. The first
batch that goes on to change such a statement's tables is done again. From then on, the rows behind
the statement are read and compared in its place.
"""

import time
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import Connection, exc

from fanfold_shared.db.database import Database
from fanfold_shared.db.faults import is_transient
from fanfold_shared.db.sessions import is_pooled
from fanfold_shared.sources.snapshot import Comparison
from fanfold_workers.sql import comparing, statements
from fanfold_workers.sql.comparing import Read, RecordingCursor
from fanfold_workers.sql.effects import Effects
from fanfold_workers.sql.savepoints import Savepoints
from fanfold_workers.sql.statements import Statement
from fanfold_workers.sql.writes import Writes, meet
from fanfold_workers.unit_of_work import Locks, Write

# A plain job may make millions. Past this count, a change to a table that was read is a conflict.
_MOST_READS = 100_000


class Reads:
    def __init__(
        self,
        database: Database,
        effects: Effects,
        writes: Writes,
        savepoints: Savepoints,
        locks: Locks | None,
    ) -> None:
        self._database = database
        self._effects = effects
        self._writes = writes
        self._savepoints = savepoints
        self._locks = locks
        self._reads: list[Read] = []
        self._running: Read | None = None  # the one whose answer is about to arrive
        self._overflow: set[str] = set()  # the names in queries past _MOST_READS
        self._incomparable: set[frozenset[str]] = set()  # the tables of each such statement
        self._settings: tuple[tuple[str, Any], ...] = ()
        self._began = 0.0
        # On PostgreSQL this one lets others insert rows that refer to the locked ones.
        self._for_update = "\nFOR NO KEY UPDATE" if database.is_postgres else "\nFOR UPDATE"

    def __bool__(self) -> bool:
        return bool(self._reads)

    def before(self, connection: Connection, statement: Statement, write: Write) -> str:
        """Returns the SQL to run, which may have been made to lock."""
        self._running, sql = None, write.sql
        # On SQLite the batch has held the one write lock since before its first statement.
        if self._database.is_sqlite:
            return sql
        if self._can_lock(statement, connection):
            sql += self._for_update
            if self._savepoints.is_inside:
                self._running = self._as_read(statement, write)
                self._savepoints.note_lock(partial(self._running.lock, for_update=self._for_update))
        elif statement.is_read or statement.is_copy:
            self._record(connection, statement, write)
        elif unlocked := statements.without_partial_lock(statement, sql):
            self._record(connection, statement, write._replace(sql=unlocked))
        self._began = time.monotonic()
        return sql

    def after(self, statement: Statement, write: Write, context: Any) -> None:
        if self._database.is_sqlite:
            return
        if statement.is_setting:
            self._settings = (*self._settings[-100:], (write.sql, write.parameter_sets[0]))
        seconds = time.monotonic() - self._began
        self._effects.slowest_seconds = max(self._effects.slowest_seconds, seconds)
        if read := self._running:
            read.seconds = seconds
            context.cursor = RecordingCursor(context.cursor, read)

    def _can_lock(self, statement: Statement, connection: Connection) -> bool:
        """Rows of a table that the batch is known to change are simply locked as they are read."""
        tables = self._writes.changed | (self._locks.tables if self._locks else set())
        if not (statement.is_plain_read and statement.names & tables):
            return False
        if statement.names & self._savepoints.written:
            return False  # a rollback would release the lock, and change the answer too
        return self._effects.tables_behind(statement, connection) == statement.names

    def _as_read(self, statement: Statement, write: Write) -> Read:
        parameters = write.parameter_sets[0]
        return Read(statement, write.sql, parameters, self._settings, self._writes.count)

    def _record(self, connection: Connection, statement: Statement, write: Write) -> None:
        """Nothing can be looked up afterwards: on MySQL that would discard a streamed answer."""
        writes, effects = self._writes, self._effects
        if len(self._reads) >= _MOST_READS:
            self._overflow |= statement.names
            return
        if not statement.sources and (
            statement.is_copy or effects.tables_behind(statement, connection) == statement.names
        ):
            return  # it reads no table, not even through a function
        read = self._as_read(statement, write)
        if (
            statement.is_copy
            or statement.is_volatile
            or statement.sources & writes.private
            or not effects.of(statement, connection).is_repeatable
        ):
            self._reads += self._in_place_of(read, connection, write)
            return
        self._reads.append(read)
        if statement.names & (writes.changed | writes.inserted if self._locks else writes.changed):
            # Its answer has the batch's own writes in it, which the other connection cannot see.
            # That one reads first, so that a change between the two shows as a difference.
            self._record_outside(read)
        else:
            self._running = read

    def _in_place_of(self, read: Read, connection: Connection, write: Write) -> list[Read]:
        """The queries that stand for a statement whose own answer cannot be compared."""
        dialect = connection.dialect.name
        if not (tables := read.statement.sources - read.statement.functions):
            return []
        statement = read.statement._replace(names=tables, is_plain_read=False)
        unknown = replace(read, statement=statement, is_recorded=False)
        if tables not in self._effects.rewritten:
            self._incomparable.add(tables)
            return [unknown]
        found = []
        for parameters in write.parameter_sets:
            for sql, given in statements.rows_behind(write.sql, parameters, dialect):
                found.append(each := replace(unknown, sql=sql, parameters=given))
                if not self._effects.of(statements.parse(sql, dialect), connection).is_repeatable:
                    continue
                if tables & self._writes.private or is_pooled(connection):
                    self._lock_rows_of(each, connection)
                if not each.is_locked:
                    each.sql = comparing.summed(sql, self._database)
                    self._record_outside(each)
        return found or [unknown]

    def _record_outside(self, read: Read) -> None:
        began, read.is_whole = time.monotonic(), True
        seconds = self._effects.slowest_seconds
        read.is_recorded = comparing.hold_outside(self._database, [read.take_from], seconds)
        read.seconds = time.monotonic() - began

    def _lock_rows_of(self, read: Read, connection: Connection) -> None:
        """PostgreSQL refuses to lock some, such as those of an outer join."""
        sql = comparing.summed(read.sql + self._for_update, self._database)
        locking = replace(read, sql=sql, settings=(), is_whole=True)
        try:
            with connection.begin_nested():
                read.is_locked = locking.take_from(connection)
            if not read.statement.sources & self._savepoints.written:
                self._savepoints.note_lock(locking.gives_the_same)
        except exc.DBAPIError as error:
            if is_transient(error):
                raise

    # What the guard asks.

    def needs_another_try(self, changing: Set[str]) -> bool:
        """Whether a change to these tables follows a statement that cannot be compared."""
        tables = {each for each in self._incomparable if each & (changing - self._writes.private)}
        self._effects.rewritten |= tables
        return bool(tables)

    def locks_on(self, tables: Set[str]) -> list[Comparison]:
        """Each repeats a query with FOR UPDATE, on the batch's own connection."""
        return [
            partial(read.lock, for_update=self._for_update)
            for read in self._reads
            if read.statement.is_plain_read and read.statement.names & tables
            if read.settings == self._settings and not read.is_locked
        ]

    def naming(self, tables: Set[str]) -> list[Read]:
        return [read for read in self._reads if read.statement.names & tables]

    def overwritten(self, connection: Connection | None) -> list[Read]:
        """The queries whose tables the batch went on to change."""

        def is_overwritten(read: Read) -> bool:
            if read.is_locked or not (later := self._writes.changed_since(read.changes_before)):
                return False
            if read.is_recorded and read.statement.sources & self._writes.private:
                return False  # the batch has since taken a table of it whole
            return meet(self._effects.tables_behind(read.statement, connection), later)

        return list(filter(is_overwritten, self._reads))

    def are_the_same(self, reads: list[Read], others: Sequence[Comparison], seconds: float) -> bool:
        """Repeat these and the other comparisons, which took `seconds`, on another connection."""
        if unknown := {read.statement.names for read in reads if not read.is_recorded}:
            self._effects.rewritten |= unknown
        if unknown or self._overflow & self._writes.changed:
            return False
        comparisons = [*others, *(read.gives_the_same for read in reads)]
        seconds += sum(read.seconds for read in reads)
        return not comparisons or comparing.hold_outside(
            self._database, comparisons, seconds, is_own_sql=not reads
        )
