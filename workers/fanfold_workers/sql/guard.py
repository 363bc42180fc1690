"""Makes sure that a row which a batch changes is the row as the handler saw it.

Reading takes no locks. Just before the commit, every read of a table that the batch has changed
is repeated on another connection, which sees what others have committed and nothing of this batch.
The batch holds the locks of the rows that it changed. So if the answers are the same, nobody got
between its reads and its writes, and nobody can before the commit.

Behind PgBouncer, waiting for another connection could block the whole pool. So there the rows are
locked and compared on the batch's own connection, just before its first change to their table.

If they differ, the batch is done again with its reads locked. If that conflicts too, as a sum or
an outer join can, the next try begins by locking the rows that this one wrote.
"""

from collections.abc import Set
from functools import partial
from typing import Any

from sqlalchemy import Connection

from fanfold_shared.db import identity
from fanfold_shared.db.database import Databases
from fanfold_shared.db.sessions import is_pooled
from fanfold_shared.sources.snapshot import Comparison, Snapshot
from fanfold_workers.batch import BatchControl
from fanfold_workers.sql import comparing, statements
from fanfold_workers.sql.effects import Effects
from fanfold_workers.sql.own_source import OwnSource, refuse_unsaved
from fanfold_workers.sql.reads import Reads
from fanfold_workers.sql.savepoints import Savepoints
from fanfold_workers.sql.statements import Statement
from fanfold_workers.sql.writes import Writes, meet
from fanfold_workers.unit_of_work import Conflict, Locks, Write


class Guard:
    """Watches one call of a handler, which writes to `db`. It is made after the batch's read."""

    def __init__(
        self,
        databases: Databases,
        db: str | None,
        batch: BatchControl,
        effects: Effects,
        writes: Writes,
        locks: Locks | None,
        read_seconds: float,
        was_read_in_transaction: bool,
    ) -> None:
        database = databases[db]
        self.leaves_only_rows = True  # and no setting or temporary table that a commit would end
        self._db, self._batch, self._locks = db, batch, locks
        self._effects, self._writes, self._read_seconds = effects, writes, read_seconds
        self._items, self._parents = batch.page.snapshot(), batch.page.parent_snapshots()
        # Only those from the database that is written to, or from its replica, can be overwritten.
        self._snapshots = [
            each
            for each in (*self._parents, self._items)
            if each and identity.is_copy(databases[each.db], database)
        ]
        if self._items:
            self._items.set_parents(self._parents)
        self._are_items_safe = was_read_in_transaction and database.is_sqlite  # by its one lock
        self._savepoints = Savepoints()
        self._reads = Reads(database, effects, writes, self._savepoints, locks)
        outside = partial(comparing.hold_outside, database, seconds=read_seconds)
        self._own_source = OwnSource(batch, self._items, self._snapshots, writes, outside)
        self._is_stale = False  # a comparison has failed already

    def has_changed_parents(self, connection: Connection) -> bool:
        return any(self._has_changed(each, connection) for each in self._parents)

    def has_changed_items(self, connection: Connection | None) -> bool:
        items = self._items
        return bool(items in self._snapshots and items and self._has_changed(items, connection))

    def _has_changed(self, snapshot: Snapshot, connection: Connection | None) -> bool:
        changed = self._writes.changed
        return bool(changed and self._among(snapshot, changed, connection))

    def lock_after_earlier_batches(self, connection: Connection) -> bool:
        """Lock what was read from the tables that the transaction has changed already.

        No other connection could compare it. False if it is stale, or cannot be locked.
        """
        if not (changed := frozenset(self._writes.changed)):
            return True
        self._compare_under_locks(connection, changed)
        for snapshot in self._snapshots:
            is_parent, tables = (
                snapshot is not self._items,
                self._among(snapshot, changed, connection),
            )
            if snapshot.comparisons(1, tables, was_read=True, is_parent=is_parent):
                return False
        return not self._is_stale

    # Around each statement of the handler.

    def before(self, connection: Connection, statement: Statement, write: Write) -> str:
        """Returns the SQL to run, which may have been made to lock."""
        if "truncate" in statement.names and (tables := statements.truncated(write.sql)):
            self._compare_before_truncate(connection, statement, tables)
        self._own_source.before(connection, statement, write)
        if statement.changes or statement.inserts or statement.is_call or statement.functions:
            self._before_writing(connection, statement, write)
        if statement.is_read and statement.functions:
            self.leaves_only_rows &= self._effects.of(statement, connection).is_repeatable
        self.leaves_only_rows &= statement.is_about_rows
        sql = self._reads.before(connection, statement, write)
        self._writes.private |= statement.takes_whole
        return sql

    def after(
        self, connection: Connection, statement: Statement, write: Write, context: Any
    ) -> None:
        if statement.changes:
            self._writes.after_change(context.cursor.rowcount)
        self._reads.after(statement, write, context)
        self._is_stale |= not self._savepoints.follow(statement, connection)

    def note_unseen_sql(self) -> None:
        """The handler has taken the driver's own connection, on which it may run anything."""
        for snapshot in self._snapshots:
            snapshot.keep()
        self._writes.note_unseen_sql()
        self.leaves_only_rows = False

    def _before_writing(self, connection: Connection, statement: Statement, write: Write) -> None:
        if statement.is_read and not (self._snapshots or self._reads):
            return
        writes, effect = self._writes, self._effects.of(statement, connection)
        writes.inserted |= statement.inserts
        self._savepoints.note_write(statement.inserts | effect.changes)
        if not effect.changes:
            return
        for snapshot in self._snapshots:
            if meet(snapshot.tables, effect.changes):
                snapshot.keep()
        if (new := effect.changes - writes.changed) and is_pooled(connection):
            self._compare_under_locks(connection, new)
        writes.before_change(connection, statement, write, effect)
        if self._reads.needs_another_try(effect.changes) and not writes.were_all_locked_first:
            raise self._conflict(connection)  # now, before the handler has further side effects

    def _compare_under_locks(self, connection: Connection, changing: frozenset[str]) -> None:
        locks = self._reads.locks_on(changing)
        for snapshot in self._snapshots:
            is_parent = snapshot is not self._items
            count = 1 if is_parent else self._batch.rows
            locks += snapshot.locks(count, self._among(snapshot, changing, connection), is_parent)
        for lock in locks:
            self._is_stale |= not lock(connection)
            self._savepoints.note_lock(lock)

    def _compare_before_truncate(
        self, connection: Connection, statement: Statement, tables: str
    ) -> None:
        """Afterwards no other connection can read the tables. This lock still lets them."""
        if earlier := self._reads.naming(statement.changes - self._writes.private):
            connection.exec_driver_sql(f"LOCK {tables} IN EXCLUSIVE MODE")
            self._is_stale |= not self._reads.are_the_same(earlier, [], self._read_seconds)

    # After the handler.

    def check(self, connection: Connection | None) -> None:
        """Raise Conflict unless the batch has changed only rows that are as it read them.

        After an error the batch's own connection is of no use, and views are not looked into.
        """
        writes, items, record = self._writes, self._items, None
        if not writes.changed:
            return
        # A new stamp is the batch's own if no other writer turns out to have changed the row.
        if connection and items in self._snapshots and items and items.follows_stamps:
            is_changed = self._among(items, writes.changed, connection)
            record = items.own_changes(self._batch.rows, connection) if is_changed else None
        if not writes.were_all_locked_first:
            self._compare(connection)
        if record:
            record(self._db)

    def _compare(self, connection: Connection | None) -> None:
        writes = self._writes
        comparisons: list[Comparison] = []
        for snapshot in self._snapshots:
            changed = self._among(snapshot, writes.changed, connection)
            comparisons += (own := self._comparisons_of(snapshot, changed))
            self._is_stale |= bool(own and changed & writes.private)  # they would never answer
        reads = self._reads.overwritten(connection)
        if self._is_stale or not self._reads.are_the_same(reads, comparisons, self._read_seconds):
            raise self._conflict(connection)

    def refuse_what_cannot_be_kept(self, connection: Connection | None) -> None:
        refuse_unsaved(self._items, self._parents, self._writes)
        if connection:
            self._own_source.after_handler(connection)

    def _comparisons_of(self, snapshot: Snapshot, changed: set[str]) -> list[Comparison]:
        batch = self._batch
        if snapshot is not self._items:
            was_read = batch.were_parents_read
            return snapshot.comparisons(1, changed, was_read=was_read, is_parent=True)
        if self._are_items_safe:
            return []
        count = batch.rows_taken()
        return snapshot.comparisons(count, changed, was_read=batch.was_read, is_parent=False)

    def _among(
        self, snapshot: Snapshot, changed: Set[str], connection: Connection | None
    ) -> set[str]:
        """Those of its tables and views that show rows of the `changed` tables."""

        def behind(table: str) -> frozenset[str]:
            return self._effects.tables_behind(statements.parse(f'"{table}"', ""), connection)

        return {each for each in snapshot.tables if each in changed or meet(behind(each), changed)}

    def _conflict(self, connection: Connection | None) -> Conflict:
        items, changed = self._items, frozenset(self._writes.changed)
        has_source = bool(
            items and items in self._snapshots and self._among(items, changed, connection)
        )
        # Locking the source's rows is quicker, and is enough for most. So that is tried first.
        writes = self._writes.changes if self._locks or not has_source else ()
        return Conflict(Locks(self._db, changed, has_source, writes))
