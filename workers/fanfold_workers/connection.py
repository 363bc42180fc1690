"""`ctx.db`: a connection on which the handler can do anything but end the transaction."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

from sqlalchemy import (
    Connection,
    Engine,
    NestedTransaction,
    RootTransaction,
    event,
    func,
    select,
    true,
)
from sqlalchemy.engine import ExceptionContext

from fanfold_shared.db.faults import MYSQL_ROLLED_BACK, mysql_code
from fanfold_shared.model.errors import ClaimLost, UsageError
from fanfold_workers import statements


class RolledBack(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "The handler rolled the batch's transaction back, and went on. To undo only a part, "
            "put it in `with ctx.db.begin_nested():` or `with ctx.session.begin_nested():`."
        )


def _refusal(what: str) -> UsageError:
    return UsageError(
        f"{what} would end the batch's transaction, which Fanfold commits together with the "
        "progress. Return to commit, or raise to roll back."
    )


class BatchConnection(Connection):
    def __init__(self, engine: Engine) -> None:
        self.has_begun = self.is_revoked = self.may_commit = self._has_settings = False
        self._own_tables: str | None = None  # the search path or database that the handler left
        self.undone_by: BaseException | None = None  # an error at which everything was rolled back
        self.before_savepoint: Callable[[], object] = lambda: None
        self._executing = threading.RLock()  # for a handler's own threads
        super().__init__(engine)

    def begin(self) -> RootTransaction:
        """After a session's rollback, its next statement would begin one that it then commits."""
        if not self.has_begun:
            return super().begin()
        if self.in_transaction():
            raise UsageError(
                "ctx.db is in the batch's transaction already. Leave out ctx.db.begin(), or use "
                "ctx.db.begin_nested() for a savepoint."
            )
        raise RolledBack

    def _commit_impl(self) -> None:
        """Every way to commit leads here, that of `get_transaction()` included."""
        if not self.may_commit:
            self._rollback_impl()  # SQLAlchemy makes none after a commit that raised
            self.undone_by = self.undone_by or _refusal("That commit")
            raise self.undone_by
        super()._commit_impl()

    def commit(self) -> NoReturn:
        raise _refusal("ctx.db.commit()")

    def rollback(self) -> NoReturn:
        raise _refusal("ctx.db.rollback()")

    def close(self) -> NoReturn:
        raise _refusal("Closing ctx.db")

    def _execute_context(
        self, dialect: Any, constructor: Any, statement: Any, *args: Any, **kw: Any
    ) -> Any:
        """Every way to run SQL leads here."""
        with self._executing:
            if self.is_revoked:
                raise ClaimLost("this batch is over, and ctx.db with it")
            for sql in statements.each_of(str(statement), dialect.name):
                self._look_at(sql, dialect.name)
            return super()._execute_context(dialect, constructor, statement, *args, **kw)

    def _look_at(self, sql: str, dialect: str) -> None:
        if words := statements.ending_of(sql, dialect):
            raise _refusal(f"{words} on {dialect}")
        self._has_settings |= statements.outlasts_transaction(sql, dialect)
        if self._own_tables is None and statements.may_move_to_other_tables(sql, dialect):
            where = "SHOW search_path" if dialect == "postgresql" else "SELECT DATABASE()"
            self._own_tables = self.exec_driver_sql(where).scalar_one()

    def begin_nested(self) -> NestedTransaction:
        self.before_savepoint()
        return super().begin_nested()

    def return_to_own_tables(self) -> None:
        """For the checkpoint, after a handler that worked in a tenant's schema."""
        self._execution_options = self.engine.get_execution_options()
        if self._own_tables is None:
            return
        if self.dialect.name == "postgresql":
            self.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")  # they are the tenant's
            self.execute(select(func.set_config("search_path", self._own_tables, true())))
        else:
            self.exec_driver_sql(f"USE {self.dialect.identifier_preparer.quote(self._own_tables)}")

    def give_back(self) -> None:
        """Roll back whatever is not committed. No next user inherits a handler's settings."""
        with self._executing:
            if self._has_settings and not self.invalidated:
                self.detach()
            super().close()


@event.listens_for(Engine, "handle_error")
def _note_rollback(context: ExceptionContext) -> None:
    """Remember a rollback, in case the handler swallows its error and carries on."""
    connection = context.connection
    if isinstance(connection, BatchConnection) and not connection.undone_by:
        if context.is_disconnect or connection.invalidated:
            is_undone = True
        elif context.dialect.name == "sqlite":
            is_undone = not connection.connection.in_transaction and connection.has_begun
        else:
            is_undone = mysql_code(context.original_exception) in MYSQL_ROLLED_BACK
        if is_undone:
            connection.undone_by = context.sqlalchemy_exception or context.original_exception
