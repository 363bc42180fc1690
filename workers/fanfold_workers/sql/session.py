"""`ctx.session`: an ORM session that ends with the batch. Only jobs that use it load the ORM."""

from typing import Any

from sqlalchemy.orm import Session, SessionTransaction

from fanfold_workers.sql.connection import NO_ROWS, BatchConnection, writes_no_rows


class BatchSession(Session):
    def __init__(self, connection: BatchConnection) -> None:
        # In this mode its commit only flushes.
        super().__init__(connection, join_transaction_mode="rollback_only", expire_on_commit=False)
        self._connection = connection
        connection.before_savepoint = self._flush_earlier_changes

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
