"""Makes sure that a row which a batch changes is the row as the handler saw it.

Reading takes no locks. Just before the commit, every read of a table that the batch has changed
is repeated on another connection, which sees what others have committed and nothing of this batch.
The batch holds the locks of the rows that it changed. So if the answers are the same, nobody got
between its reads and its writes, and nobody can before the commit.

Behind PgBouncer, waiting for another connection could block the whole pool. So there the rows are
locked and compared on the batch's own connection, just before its first change to their table.

Some answers cannot be compared: that of INSERT ... SELECT, or one with the time in it. Once a batch
has gone on to change such a statement's tables, the rows behind it are read and compared instead.

If they differ, the batch is done again with its reads locked. If that conflicts too, as a sum or
an outer join can, the next try begins by locking the rows that this one wrote.
"""

import time
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import Connection, exc

from fanfold_shared.db import identity
from fanfold_shared.db.database import Database, Databases
from fanfold_shared.db.faults import is_transient
from fanfold_shared.db.sessions import is_pooled
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.snapshot import FILTERED, Comparison, Snapshot, fingerprints
from fanfold_workers.batch import BatchControl
from fanfold_workers.sql import reads, statements
from fanfold_workers.sql.effects import ANY_TABLE, Effects
from fanfold_workers.sql.reads import Read, RecordingCursor
from fanfold_workers.sql.savepoints import Savepoints
from fanfold_workers.sql.statements import Statement
from fanfold_workers.unit_of_work import Conflict, Locks, Write

# A plain job may make millions of statements. Past these counts, a change to a table that was
# read is taken for a conflict, and a further try has no list of rows to lock first.
_MOST_READS = 100_000
_MOST_WRITES = 10_000


class Guard:
    """Watches one try at one batch. `before` and `after` are called around each statement."""

    def __init__(self, databases: Databases, effects: Effects, locks: Locks | None) -> None:
        self._databases = databases
        self._effects = effects
        self._locks = locks
        self._batch: BatchControl | None = None
        self._db: str | None = None
        self._items: Snapshot | None = None
        self._parents: list[Snapshot] = []
        self._snapshots: list[Snapshot] = []  # of both
        self._here: list[Snapshot] = []  # from the database that is written to, or its replica
        self._reads: list[Read] = []
        self._savepoints = Savepoints()
        self._running: Read | None = None  # the one whose answer is about to arrive
        self._unrecorded: set[str] = set()  # tables read by queries past _MOST_READS
        self._settings: tuple[tuple[str, Any], ...] = ()
        self._read_seconds = 0.0
        self._statement_began = 0.0
        self._changes: list[frozenset[str]] = []  # the tables of each statement that changed any
        self._changed: set[str] = set()
        self._inserted: set[str] = set()
        self._assigned: set[str] = set()
        self._private: set[str] = set()  # tables that no other connection can read
        self._has_deleted = self._is_stale = False
        self._was_read_under_lock = False  # SQLite's one write lock
        self._writes: list[Write] = []
        self._held: set[int] | None = None  # the rows locked first, while no other is changed
        self._rows_to_change = 0

    def lock_first(self, connection: Connection) -> None:
        assert self._locks
        if self._locks.writes and connection.dialect.name != "sqlite":
            locked = [_lock(connection, write) or [] for write in self._locks.writes]
            self._held = {row for rows in locked for row in rows}

    def watch(
        self, batch: BatchControl, db: str | None, read_seconds: float, *, is_open: bool
    ) -> None:
        """Called between the read of the page and the handler, which writes to `db`."""
        self._was_read_under_lock = is_open and self._databases[db].is_sqlite
        self._batch, self._db, self._read_seconds = batch, db, read_seconds
        self._items, self._parents = batch.page.snapshot(), batch.page.parent_snapshots()
        self._snapshots = [*self._parents, self._items] if self._items else self._parents
        databases, here = self._databases, self._database
        self._here = [
            each for each in self._snapshots if identity.is_copy(databases[each.db], here)
        ]
        if self._items:
            self._items.set_parents(self._parents)

    @property
    def _database(self) -> Database:
        return self._databases[self._db]

    @property
    def has_changed_parents(self) -> bool:
        return any(_meet(each.tables, self._changed) for each in self._parents)

    # Each statement of the handler.

    def before(self, connection: Connection, statement: Statement, write: Write) -> str:
        """Returns the SQL to run, which may have been made to lock."""
        self._running = None
        if "truncate" in statement.names and (tables := statements.truncated(write.sql)):
            self._compare_before_truncate(connection, statement, tables)
        if FILTERED in write.sql and self._assigned:
            self._check_filter(connection)
        if statement.changes or statement.inserts or statement.is_call or statement.functions:
            self._before_writing(connection, statement, write)
        is_locking = self._locks_as_it_reads(statement, connection)
        # On SQLite the batch has held the one write lock since before its first statement.
        if (statement.is_read or statement.is_copy) and not (
            is_locking or self._database.is_sqlite
        ):
            self._before_reading(connection, statement, write)
        elif unlocked := statements.without_partial_lock(statement, write.sql):
            self._before_reading(connection, statement, write._replace(sql=unlocked))
        elif is_locking and self._savepoints.is_inside:
            self._running = self._as_read(statement, write)
            self._savepoints.note_lock(partial(self._running.lock, for_update=self._for_update))
        self._private |= statement.takes_whole
        self._statement_began = time.monotonic()
        return write.sql + self._for_update if is_locking else write.sql

    def _as_read(self, statement: Statement, write: Write) -> Read:
        [parameters, *_] = write.parameter_sets
        return Read(statement, write.sql, parameters, self._settings, len(self._changes))

    def _before_reading(self, connection: Connection, statement: Statement, write: Write) -> None:
        """Nothing can be looked up afterwards: on MySQL that would discard a streamed answer."""
        if len(self._reads) >= _MOST_READS:
            self._unrecorded |= statement.names
            return
        if not statement.sources and (
            statement.is_copy or self._behind(statement, connection) == statement.names
        ):
            return  # it reads no table, not even through a function
        read = self._as_read(statement, write)
        own_rows = self._changed | self._inserted if self._locks else self._changed
        if (
            statement.is_copy
            or statement.is_volatile
            or statement.sources & self._private
            or not self._effects.of(statement, connection).is_repeatable
        ):
            self._reads += self._reads_in_place_of(read, connection, write)
            return
        self._reads.append(read)
        if statement.names & own_rows:
            # Its answer has the batch's own writes in it, which the other connection cannot see.
            # That one reads first, so that a change between the two shows as a difference.
            self._record_outside(read)
        else:
            self._running = read

    def _reads_in_place_of(self, read: Read, connection: Connection, write: Write) -> list[Read]:
        """For a statement whose own answer cannot be compared."""
        dialect = connection.dialect.name
        if not (tables := read.statement.sources - read.statement.functions):
            return []
        statement = read.statement._replace(names=tables, is_plain_read=False)
        unknown = replace(read, statement=statement, is_recorded=False)
        if tables not in self._effects.rewritten:
            return [unknown]
        found = []
        for parameters in write.parameter_sets:
            for sql, given in statements.rows_behind(write.sql, parameters, dialect):
                found.append(each := replace(unknown, sql=sql, parameters=given))
                if not self._effects.of(statements.parse(sql, dialect), connection).is_repeatable:
                    continue
                if tables & self._private or is_pooled(connection):
                    self._lock_rows_of(each, connection)
                if not each.is_locked:
                    each.sql = reads.summed(sql, self._database)
                    self._record_outside(each)
        return found or [unknown]

    def _record_outside(self, read: Read) -> None:
        began, read.is_whole = time.monotonic(), True
        seconds = max(self._read_seconds, self._effects.slowest_seconds)
        read.is_recorded = reads.hold_outside(self._database, [read.take_from], seconds)
        read.seconds = time.monotonic() - began

    def _lock_rows_of(self, read: Read, connection: Connection) -> None:
        """PostgreSQL refuses to lock some, such as those of an outer join."""
        sql = reads.summed(read.sql + self._for_update, self._database)
        locking = replace(read, sql=sql, settings=(), is_whole=True)
        try:
            with connection.begin_nested():
                read.is_locked = locking.take_from(connection)
            if not read.statement.sources & self._savepoints.written:
                self._savepoints.note_lock(locking.gives_the_same)
        except exc.DBAPIError as error:
            if is_transient(error):
                raise

    def _compare_before_truncate(
        self, connection: Connection, statement: Statement, tables: str
    ) -> None:
        """Afterwards no other connection can read the tables. This lock still lets them."""
        emptied = statement.changes - self._private
        if earlier := [read for read in self._reads if read.statement.names & emptied]:
            connection.exec_driver_sql(f"LOCK {tables} IN EXCLUSIVE MODE")
            self._is_stale |= not self._are_the_same(earlier, [])

    @property
    def _for_update(self) -> str:
        # On PostgreSQL this one lets others insert rows that refer to the locked ones.
        return "\nFOR NO KEY UPDATE" if self._database.is_postgres else "\nFOR UPDATE"

    def _before_writing(self, connection: Connection, statement: Statement, write: Write) -> None:
        if statement.is_read and not (self._snapshots or self._reads):
            return
        effect = self._effects.of(statement, connection)
        self._inserted |= statement.inserts
        self._savepoints.note_write(statement.inserts | effect.changes)
        if statement.inserts and self._batch:
            self._check_insert(connection, statement, write, self._batch.rows_taken())
        if not effect.changes:
            return
        for snapshot in self._snapshots:
            if _meet(snapshot.tables, effect.changes):
                snapshot.keep()
        if (new := effect.changes - self._changed) and is_pooled(connection):
            self._compare_under_locks(connection, new)
        if not self._changes or self._changes[-1] != effect.changes or self._has_read_since():
            self._changes.append(effect.changes)
        self._changed |= effect.changes
        self._assigned |= effect.assigns
        self._has_deleted |= statement.deletes
        if len(self._writes) < _MOST_WRITES:
            self._writes.append(write)
        if self._held is not None:
            rows = _lock(connection, write) if effect.changes == statement.changes else None
            self._held = None if rows is None or not self._held.issuperset(rows) else self._held
            self._rows_to_change = len(rows or ())

    def _compare_under_locks(self, connection: Connection, changing: frozenset[str]) -> None:
        locks: list[Comparison] = []
        for snapshot in self._here:
            is_parent = snapshot is not self._items
            count = self._batch.rows if self._batch and not is_parent else 1
            locks += snapshot.locks(count, self._among(snapshot, changing, connection), is_parent)
        for read in self._reads:
            is_lockable = read.statement.is_plain_read and read.settings == self._settings
            if is_lockable and read.statement.names & changing and not read.is_locked:
                locks.append(partial(read.lock, for_update=self._for_update))
        for lock in locks:
            self._is_stale |= not lock(connection)
            self._savepoints.note_lock(lock)

    def _has_read_since(self) -> bool:
        return bool(self._reads) and self._reads[-1].changes_before == len(self._changes)

    def _check_insert(
        self, connection: Connection, statement: Statement, write: Write, count: int
    ) -> None:
        attempt = partial(_try_insert, connection, write)
        for snapshot in self._here:
            if snapshot.tables & statement.inserts:
                snapshot.check_insert(
                    count, connection, statement.inserts, statement.insert_columns, attempt
                )

    def _check_filter(self, connection: Connection) -> None:
        assert self._items and self._batch
        outside = partial(reads.hold_outside, self._database, seconds=self._read_seconds)
        if self._items.tables & self._changed:
            self._items.check_filter(self._batch.rows, connection, self._assigned, outside)

    def _locks_as_it_reads(self, statement: Statement, connection: Connection) -> bool:
        """Rows of a table that the batch is known to change are simply locked."""
        tables = self._changed | self._locks.tables if self._locks else self._changed
        if not (statement.is_plain_read and statement.names & tables) or self._database.is_sqlite:
            return False
        if statement.names & self._savepoints.written:
            return False  # a rollback would take the lock, and change the answer too
        return self._effects.tables_behind(statement, connection) == statement.names

    def after(
        self, connection: Connection, statement: Statement, write: Write, context: Any
    ) -> None:
        [parameters, *_] = write.parameter_sets
        if statement.changes and context.cursor.rowcount > self._rows_to_change:
            self._held = None  # a row came to match just after the lock
        if statement.is_setting:
            self._settings = (*self._settings[-100:], (write.sql, parameters))
        seconds = time.monotonic() - self._statement_began
        self._is_stale |= not self._savepoints.follow(statement, connection)
        self._effects.slowest_seconds = max(self._effects.slowest_seconds, seconds)
        if read := self._running:
            read.seconds = seconds
            context.cursor = RecordingCursor(context.cursor, read)

    def note_unseen_sql(self) -> None:
        """The handler has taken the driver's own connection, on which it may run anything."""
        for snapshot in self._snapshots:
            snapshot.keep()
        self._changes.append(frozenset([ANY_TABLE]))
        self._changed.add(ANY_TABLE)
        self._held = None

    # Before the commit.

    def check(self, connection: Connection | None) -> None:
        """Raise Conflict unless the batch has changed only rows that are as it read them.

        After an error the batch's own connection is of no use, and views are not looked into.
        """
        if not self._changed or self._held is not None:
            return
        changed = {each: self._among(each, self._changed, connection) for each in self._here}
        comparisons = [each for pair in changed.items() for each in self._comparisons_of(*pair)]
        is_hidden = any(self._private & tables for tables in changed.values()) and comparisons
        repeated = [read for read in self._reads if self._is_overwritten(read, connection)]
        if (
            self._is_stale
            or is_hidden
            or self._unrecorded & self._changed
            or not self._are_the_same(repeated, comparisons)
        ):
            raise self._conflict(connection)

    def _are_the_same(self, repeated: list[Read], others: list[Comparison]) -> bool:
        if unknown := {read.statement.names for read in repeated if not read.is_recorded}:
            self._effects.rewritten |= unknown
            return False
        comparisons = [*others, *(read.gives_the_same for read in repeated)]
        seconds = self._read_seconds + sum(read.seconds for read in repeated)
        return not comparisons or reads.hold_outside(self._database, comparisons, seconds)

    def _conflict(self, connection: Connection | None) -> Conflict:
        items = self._items
        has_source = bool(
            items and items in self._here and self._among(items, self._changed, connection)
        )
        writes = self._writes if self._locks or not has_source else ()
        return Conflict(Locks(self._db, frozenset(self._changed), has_source, writes))

    def _among(
        self, snapshot: Snapshot, changed: Set[str], connection: Connection | None
    ) -> set[str]:
        """Those of its tables and views that show rows of the `changed` tables."""
        named = {each: statements.parse(f'"{each}"', "") for each in snapshot.tables}
        return {
            table
            for table, statement in named.items()
            if table in changed or _meet(self._behind(statement, connection), changed)
        }

    def _comparisons_of(self, snapshot: Snapshot, changed: set[str]) -> list[Comparison]:
        assert self._batch
        if snapshot is self._items:
            if self._was_read_under_lock:
                return []
            count, was_read = self._batch.rows_taken(), self._batch.was_read
            return snapshot.comparisons(count, changed, was_read=was_read, is_parent=False)
        was_read = self._batch.were_parents_read
        return snapshot.comparisons(1, changed, was_read=was_read, is_parent=True)

    def _is_overwritten(self, read: Read, connection: Connection | None) -> bool:
        """Whether the batch went on to change a table that this query had read."""
        later = frozenset().union(*set(self._changes[read.changes_before :]))
        later -= self._private
        if not later or read.is_locked:
            return False
        if read.is_recorded and read.statement.sources & self._private:
            return False  # the batch has since taken a table of it whole
        return _meet(self._behind(read.statement, connection), later)

    def _behind(self, read: Statement, connection: Connection | None) -> frozenset[str]:
        return self._effects.tables_behind(read, connection) if connection else read.names

    def refuse_what_cannot_be_kept(self, connection: Connection | None) -> None:
        assert self._batch
        written = self._changed | self._inserted
        for snapshot in self._snapshots:
            is_items = snapshot is self._items
            if model := snapshot.unsaved(written if is_items else set()):
                raise _unsaved(model, is_parent=not is_items)
            is_changed = snapshot.tables & self._changed and snapshot in self._here
            if connection and is_changed:
                count = self._batch.rows if is_items else 1
                snapshot.check_keys(count, connection, self._assigned, self._has_deleted)


def _meet(read: Set[str], changed: Set[str]) -> bool:
    return bool(changed) and bool(ANY_TABLE in changed or ANY_TABLE in read or read & changed)


def _lock(connection: Connection, write: Write) -> list[int] | None:
    """Lock the rows that a write would change. None if its SQL does not show which they are."""
    if not (locking := statements.as_locking_read(write.sql, connection.dialect.name)):
        return None
    (sql, left_out), rows = locking, []
    for each in write.parameter_sets:
        given = each[left_out:] if isinstance(each, tuple | list) else each
        with connection.exec_driver_sql(sql, given) as result:
            rows += fingerprints(result.cursor.fetchall())
    return rows


def _try_insert(connection: Connection, write: Write, key: Sequence[str]) -> list[Any]:
    columns = ", ".join(map(connection.dialect.identifier_preparer.quote, key))
    sql = f"{statements.without_returning(write.sql, connection.dialect.name)}\nRETURNING {columns}"
    return [row for each in write.parameter_sets for row in connection.exec_driver_sql(sql, each)]


def _unsaved(model: str, *, is_parent: bool) -> UsageError:
    if is_parent:
        return UsageError(
            f"The handler changed a {model} of ctx.parents. Many batches share it, and none saves "
            "it. Write to its row with an UPDATE through ctx.db."
        )
    return UsageError(
        f"The handler changed an object of {model} that was read from another database than the "
        "job writes to, so the change would not be saved. Read from the database in writes_to=, "
        "or write with an UPDATE through ctx.db."
    )
