"""A batch's unit of work on SQLAlchemy. It opens at first use, and the handler cannot end it."""

import threading
import time
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from sqlalchemy import Transaction

from fanfold_shared.db import faults, identity
from fanfold_shared.db.database import Database, Databases
from fanfold_shared.db.faults import Fault
from fanfold_shared.db.sessions import is_pooled
from fanfold_shared.model.counters import Tally
from fanfold_shared.model.errors import ClaimLost
from fanfold_workers.batch import BatchControl
from fanfold_workers.footprint import Footprint
from fanfold_workers.sql.connection import BatchConnection, RolledBack
from fanfold_workers.sql.effects import Effects
from fanfold_workers.sql.guard import Guard
from fanfold_workers.sql.writes import Writes
from fanfold_workers.unit_of_work import Locks

if TYPE_CHECKING:
    from fanfold_workers.sql.session import BatchSession


class SqlAlchemyTransaction:
    """See `UnitOfWork` for what each method has to do."""

    def __init__(
        self, databases: Databases, writes_to: str | None, effects: Effects, locks: Locks | None
    ) -> None:
        self.tally, self.footprint = Tally(), Footprint()
        self.locks_rows = bool(locks and locks.has_source)
        self.has_changed_parents = False
        self._databases = databases
        self._writes_to = writes_to
        self._locks = locks
        self._effects = effects
        self._writes = Writes()
        self._guard: Guard | None = None
        self._guarded: BatchControl | None = None
        self._database: Database | None = None
        self._connection: BatchConnection | None = None
        self._severed: BatchConnection | None = None
        self._transaction: Transaction | None = None
        self._session: BatchSession | None = None
        self._listening: list[BatchSession] = []  # for the commit
        self._has_committed = False
        self._opening = threading.RLock()  # a handler's threads may all ask at once
        self._ending = threading.Lock()
        self._is_handling = self._is_over = False
        self._waiting_since: float | None = None
        self._waited = 0.0

    def waited(self) -> float:
        since = self._waiting_since
        return self._waited + (time.monotonic() - since if since else 0)

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def target_of(self, db: str | None) -> str | None:
        return self._writes_to or db

    def writes_to(self, db: str | None) -> bool:
        source, target = self._databases[db], self._databases[self.target_of(db)]
        # A replica takes no locks, so after a conflict its rows are read from the primary.
        return source is target or (self.locks_rows and identity.is_copy(source, target))

    def connection_on(self, db: str | None) -> BatchConnection:
        with self._opening:
            if self._connection is None and not self._is_over:
                self._waiting_since = time.monotonic()
                try:
                    self._open(self._databases[self.target_of(db)])
                finally:
                    self._waited, self._waiting_since = self.waited(), None
        if self._connection is None:
            raise ClaimLost("this batch is over, and ctx.db with it")
        return self._connection

    def open_on(self, db: str | None) -> BatchConnection | None:
        return self._connection if self._database is self._databases[db] else None

    def _open(self, database: Database) -> None:
        database.queue_for_batch()
        try:
            connection = database.connect_as(
                lambda engine: BatchConnection(engine, database, self.tally, self.footprint)
            )
        except BaseException:
            database.done_with_batch()
            raise
        self._database, self._connection = database, connection
        self._transaction = connection.begin()
        database.lock_to_write(connection)
        if self._guard is None or database.is_sqlite:  # a source opens it only to lock its rows
            connection.note_locks()
        connection.has_begun, connection.guard = True, self._guard if self._is_handling else None
        if self._is_over:
            self.close()

    def session_on(self, db: str | None) -> "BatchSession":
        from fanfold_workers.sql.session import BatchSession

        with self._opening:
            if self._session is None:
                self._session = BatchSession.on(self.connection_on(db))
                if self._session.has_commit_listeners:
                    self._listening.append(self._session)
            return self._session

    def lock_first(self) -> None:
        if self._locks and self._locks.writes:
            connection = self.connection_on(self._locks.db)
            if connection.dialect.name != "sqlite":  # where beginning has locked everything
                self._writes.lock_first(connection, self._locks.writes)

    def begin_handling(self, batch: BatchControl, db: str | None, read_seconds: float) -> None:
        if batch is not self._guarded:
            self._watch(batch, db, read_seconds)
        self._is_handling = True
        if self._connection:
            self._connection.guard = self._guard

    def _watch(self, batch: BatchControl, db: str | None, read_seconds: float) -> Guard:
        known = self._effects, self._writes, self._locks
        self._guard = Guard(self._databases, db, batch, *known, read_seconds, self.is_open)
        self._guarded = batch
        return self._guard

    def write_rows(self, db: str | None, table: Any, rows: Any, is_update: bool) -> int:
        from fanfold_workers.sql.bulk.writer import Writer

        writer = Writer(self.connection_on(db), self._effects.answers, is_update)
        return writer.write(table, rows, lambda: self.session_on(db))

    def flush(self) -> None:
        self._check_not_undone()
        if self._transaction and not self._transaction.is_active:
            raise RolledBack
        if self._session:
            self._session.close()

    def finish_handling(self) -> None:
        assert self._guard
        self.flush()
        self._is_handling = False
        if self._connection:
            self._connection.take_back()
            with self.footprint.statement() if self._writes.changed else nullcontext():
                self._guard.check(self._connection)
            self.has_changed_parents |= self._guard.has_changed_parents(self._connection)
        self._guard.refuse_what_cannot_be_kept(self._connection)

    @property
    def may_be_shared(self) -> bool:
        # Behind a pooler, user code that opened a second connection could block the whole pool.
        is_scarce = self._connection is not None and is_pooled(self._connection)
        return bool(self._guard and self._guard.leaves_only_rows and not is_scarce)

    def end_batch(self) -> None:
        assert self._guard
        self.locks_rows |= self._guard.has_changed_items(self._connection)
        self._writes = self._writes.for_next_batch()
        if session := self._session:
            self._session = None
            session.reset()

    def admit(self, batch: BatchControl, db: str | None, read_seconds: float) -> bool:
        guard = self._watch(batch, db, read_seconds)
        return not self._connection or guard.lock_after_earlier_batches(self._connection)

    @property
    def blocks_others(self) -> bool:
        connection = self._connection
        return bool(connection and (self._writes.changed or connection.dialect.name == "sqlite"))

    def explain_failure(self, error: Exception) -> None:
        self._check_not_undone()  # the handler may have wrapped that error, or the next
        if self._guarded:
            self._guarded.require_rows()
        if self._guard and self._connection and self.classify(error) in ("refusal", "other"):
            self._connection.guard = None
            self._guard.check(None)

    def _check_not_undone(self) -> None:
        if self._connection and self._connection.undone_by:
            raise self._connection.undone_by

    def classify(self, error: BaseException) -> Fault:
        return faults.classify(error)

    def commit(self) -> None:
        assert self._connection and self._transaction
        self._connection.may_commit = True
        self._transaction.commit()
        self._has_committed = True

    def close(self) -> None:
        if self._severed:
            self._severed.discard_if_idle()
        if connection := self._take_connection():
            try:
                with suppress(Exception):  # a connection that broke has rolled back anyway
                    if self._session:
                        self._session.reset()
                with suppress(Exception):
                    connection.give_back()
            finally:
                self._give_place_back()
            for session in self._listening if self._has_committed else ():
                session.announce_commit()

    def revoke(self) -> None:
        if connection := self._take_connection():
            self._severed = connection
            with suppress(Exception):
                assert self._database
                self._database.sever(connection)
            self._give_place_back()
            # Free the socket now, unless a statement is using it. Then `close` will.
            connection.discard_if_idle()

    def _take_connection(self) -> BatchConnection | None:
        with self._ending:
            connection, self._connection = self._connection, None
            self._is_over = True
        if connection:
            connection.is_revoked, connection.guard = True, None
        return connection

    def _give_place_back(self) -> None:
        assert self._database
        self._database.done_with_batch()
