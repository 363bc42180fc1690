"""Rolling back a savepoint releases the row locks taken in it, so they are taken again."""

from collections.abc import Set

from sqlalchemy import Connection

from fanfold_shared.sources.snapshot import Comparison
from fanfold_workers.sql.statements import Statement


class Savepoints:
    """The handler's open ones."""

    def __init__(self) -> None:
        self.written: set[str] = set()  # the tables with writes that a rollback could undo
        self._open: list[tuple[str, int]] = []  # each name, and how many locks came before it
        self._locks: list[Comparison] = []

    @property
    def is_inside(self) -> bool:
        return bool(self._open)

    def note_write(self, tables: Set[str]) -> None:
        if self._open:
            self.written |= tables

    def note_lock(self, lock: Comparison) -> None:
        """`lock` takes it again, and says whether the rows are still the same."""
        if self._open:
            self._locks.append(lock)

    def follow(self, statement: Statement, connection: Connection) -> bool:
        """Called after each statement. False if a row changed while its lock was released."""
        if statement.savepoint:
            self._open.append((statement.savepoint, len(self._locks)))
        name = statement.rolls_back_to or statement.releases
        places = [place for place, (each, _) in enumerate(self._open) if each == name]
        if not places:
            return True
        released = self._locks[self._open[places[-1]][1] :] if statement.rolls_back_to else []
        # SQLAlchemy never releases one that it has rolled back to, and never uses it again.
        is_kept = statement.rolls_back_to and not statement.rolls_back_to.startswith("sa_savepoint")
        del self._open[places[-1] + bool(is_kept) :]
        if not self._open:
            self.written, self._locks = set(), []
        return all(lock(connection) for lock in released)
