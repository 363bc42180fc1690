"""`ctx.session`: an ORM session that ends with the batch. Only jobs that use it load the ORM."""

import logging
from functools import cache
from typing import Any

from sqlalchemy.orm import Session, SessionTransaction

from fanfold_shared.db import orm_sessions
from fanfold_workers.sql.connection import NO_ROWS, BatchConnection, writes_no_rows

log = logging.getLogger("fanfold")


class BatchSession(Session):
    """It is mixed with the application's own class of session, and so has its listeners."""

    def __init__(self, connection: BatchConnection, **options: Any) -> None:
        self._connection = connection
        # In this mode its commit only flushes.
        mode: dict[str, Any] = {"join_transaction_mode": "rollback_only", "expire_on_commit": False}
        super().__init__(bind=connection, **mode, **options)
        connection.before_savepoint = self._flush_earlier_changes
        self._after_commit = self.dispatch.after_commit
        if self.has_commit_listeners:
            self.dispatch.after_commit = lambda session: None  # type: ignore[attr-defined]

    @staticmethod
    def on(connection: BatchConnection) -> "BatchSession":
        kind = orm_sessions.kind_on(connection)
        return _mixed_with(kind.base)(connection, **kind.options)  # type: ignore[arg-type]

    def get_bind(self, *_: Any, **__: Any) -> BatchConnection:
        """A session that routes to other engines would write outside the batch's transaction."""
        return self._connection

    @property
    def has_commit_listeners(self) -> bool:
        return bool(self._after_commit)

    def announce_commit(self) -> None:
        """Call the listeners of after_commit, now that the batch has really committed."""
        try:
            self._after_commit(self)
        except Exception:
            log.exception("A listener of after_commit failed. Its batch has committed")

    def execute(self, statement: Any, params: Any = None, **options: Any) -> Any:
        if writes_no_rows(statement, params):
            statement, params = NO_ROWS, None
        return super().execute(statement, params, **options)

    def begin(self, nested: bool = False) -> SessionTransaction:
        transaction = super().begin(nested)
        if nested:
            self.connection()  # makes the savepoint now, so that it covers ctx.add too
        return transaction

    def close(self) -> None:
        """Write its changes and keep its objects, to which the handler may make more."""
        if self.is_active:
            self.commit()  # unlike one flush, it also writes what its listeners add
        else:
            self.flush()  # after an error in a savepoint, which raises if anything is unwritten

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        if error is None:
            return self.close()
        self.rollback()  # so that half of a block's work is never saved
        if transaction := self._connection.get_transaction():  # which it may not have joined yet
            transaction.rollback()

    def _flush_earlier_changes(self) -> None:
        """They must not be flushed inside a savepoint of `ctx.db`, and rolled back with it."""
        if not (self.in_nested_transaction() or self._flushing):
            self.flush()


@cache
def _mixed_with(base: type) -> type[BatchSession]:
    return BatchSession if base is Session else type("BatchSession", (BatchSession, base), {})
