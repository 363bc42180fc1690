"""A batch's transaction. It opens at first use, and the handler cannot end it."""

import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from sqlalchemy import Transaction

from fanfold_shared.db.database import Database, Databases
from fanfold_shared.model.errors import ClaimLost
from fanfold_workers.connection import BatchConnection, RolledBack

if TYPE_CHECKING:
    from fanfold_workers.session import BatchSession


class BatchTransaction:
    def __init__(self, databases: Databases, writes_to: str | None) -> None:
        self._databases = databases
        self._writes_to = writes_to
        self.locks_rows = False
        self._database: Database | None = None
        self._connection: BatchConnection | None = None
        self._transaction: Transaction | None = None
        self._session: BatchSession | None = None
        self._opening = threading.RLock()  # a handler's threads may all ask at once
        self._ending = threading.Lock()
        self._is_over = False
        self._waiting_since: float | None = None
        self._waited = 0.0

    def waited(self) -> float:
        """Seconds spent waiting for a connection, or for SQLite's write lock."""
        since = self._waiting_since
        return self._waited + (time.monotonic() - since if since else 0)

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def target_of(self, db: str | None) -> str | None:
        return self._writes_to or db

    def writes_to(self, db: str | None) -> bool:
        return self._databases[self.target_of(db)] is self._databases[db]

    def connection_on(self, db: str | None) -> BatchConnection:
        with self._opening:
            if self._connection is None and not self._is_over:
                self._waiting_since = time.monotonic()
                try:
                    self._open(self._databases[db])
                finally:
                    self._waited, self._waiting_since = self.waited(), None
        if self._connection is None:
            raise ClaimLost("this batch is over, and ctx.db with it")
        return self._connection

    def _open(self, database: Database) -> None:
        database.queue_for_batch()
        try:
            connection = database.connect_as(BatchConnection)
        except BaseException:
            database.done_with_batch()
            raise
        self._database, self._connection = database, connection
        self._transaction = connection.begin()
        database.lock_to_write(connection)
        connection.has_begun = True
        if self._is_over:
            self.close()

    def session_on(self, db: str | None) -> "BatchSession":
        from fanfold_workers.session import BatchSession

        with self._opening:
            self._session = self._session or BatchSession(self.connection_on(db))
            return self._session

    def check_not_undone(self) -> None:
        if self._connection and self._connection.undone_by:
            raise self._connection.undone_by

    def finish_writes(self) -> None:
        """Flush the session, and make sure that all the handler wrote is still there."""
        self.check_not_undone()
        if self._transaction and not self._transaction.is_active:
            raise RolledBack
        if self._session:
            self._session.close()
        if self._connection:
            self._connection.return_to_own_tables()

    def commit(self) -> None:
        assert self._connection and self._transaction
        self._connection.may_commit = True
        self._transaction.commit()

    def close(self) -> None:
        """Roll back whatever is not committed, and give the connection back."""
        if connection := self._take_connection():
            try:
                with suppress(Exception):  # a connection that broke has rolled back anyway
                    if self._session:
                        self._session.reset()
                with suppress(Exception):
                    connection.give_back()
            finally:
                self._give_place_back()

    def revoke(self) -> None:
        """Roll back from another thread, while the handler's may never return."""
        if connection := self._take_connection():
            with suppress(Exception):
                pooled = connection.connection
                driver_connection = pooled.driver_connection
                pooled.detach()  # the pool gets its place back
                assert self._database
                self._database.sever(driver_connection)
            self._give_place_back()

    def _take_connection(self) -> BatchConnection | None:
        with self._ending:
            connection, self._connection = self._connection, None
            self._is_over = True
        if connection:
            connection.is_revoked = True
        return connection

    def _give_place_back(self) -> None:
        assert self._database
        self._database.done_with_batch()
