"""What a batch has written so far."""

from collections.abc import Sequence, Set
from typing import Any

from sqlalchemy import Connection

from fanfold_shared.sources.snapshot import fingerprints
from fanfold_workers.sql import statements
from fanfold_workers.sql.effects import ANY_TABLE, Effect
from fanfold_workers.sql.statements import Statement
from fanfold_workers.unit_of_work import Write

_MOST_KEPT = 10_000  # a plain job may make millions of statements


def meet(read: Set[str], changed: Set[str]) -> bool:
    """Whether these two sets of tables may have one in common."""
    return bool(changed) and bool(ANY_TABLE in changed or ANY_TABLE in read or read & changed)


class Writes:
    def __init__(self) -> None:
        self.changed: set[str] = set()  # the tables whose rows it may have updated or deleted
        self.inserted: set[str] = set()
        self.assigned: set[str] = set()  # columns
        self.private: set[str] = set()  # the tables that no other connection can now read
        self.has_deleted = False
        self.changes: list[Write] = []  # for the next try to lock first, after a conflict
        self.count = 0  # of its changes so far
        self._last_change: dict[str, int] = {}  # by table, the count just after it
        self._held: set[int] | None = None  # the rows locked first, until another is changed
        self._rows_to_change = 0

    def for_next_batch(self) -> "Writes":
        """Another connection cannot see these writes, so the next batch must know their tables."""
        following = Writes()
        following.changed, following.inserted = set(self.changed), set(self.inserted)
        return following

    def lock_first(self, connection: Connection, earlier: Sequence[Write]) -> None:
        """Lock the rows that an earlier try changed."""
        self._held = {row for write in earlier for row in _lock(connection, write) or ()}

    @property
    def were_all_locked_first(self) -> bool:
        """Then they were locked before anything was read, and so nobody got in between."""
        return self._held is not None

    def before_change(
        self, connection: Connection, statement: Statement, write: Write, effect: Effect
    ) -> None:
        self._note(effect.changes)
        self.assigned |= effect.assigns
        self.has_deleted |= statement.deletes
        if len(self.changes) < _MOST_KEPT:
            self.changes.append(write)
        if self._held is not None:
            rows = _lock(connection, write) if effect.changes == statement.changes else None
            if rows is None or not self._held.issuperset(rows):
                self._held = None
            self._rows_to_change = len(rows or ())

    def after_change(self, rows: int) -> None:
        if rows > self._rows_to_change:  # a row came to match just after the lock
            self._held = None

    def note_unseen_sql(self) -> None:
        self._note({ANY_TABLE})
        self._held = None

    def _note(self, tables: Set[str]) -> None:
        self.count += 1
        self.changed |= tables
        self._last_change |= dict.fromkeys(tables, self.count)

    def changed_since(self, count: int) -> set[str]:
        return {table for table, at in self._last_change.items() if at > count} - self.private


def rows_of(connection: Connection, write: Write, columns: str = "*") -> list[Any] | None:
    """Lock and read the rows that a write would change. None if its SQL does not show them."""
    if not (locking := statements.as_locking_read(write.sql, connection.dialect.name, columns)):
        return None
    sql, left_out = locking
    rows: list[Any] = []
    for each in write.parameter_sets:
        given = each[left_out:] if isinstance(each, tuple | list) else each
        with connection.exec_driver_sql(sql, given) as result:
            rows += result.cursor.fetchall()
    return rows


def _lock(connection: Connection, write: Write) -> list[int] | None:
    rows = rows_of(connection, write)
    return None if rows is None else fingerprints(rows)
