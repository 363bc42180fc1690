"""`ctx.db`: a connection on which the handler can do anything but end the transaction."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NoReturn

from sqlalchemy import (
    Connection,
    Engine,
    NestedTransaction,
    PoolProxiedConnection,
    RootTransaction,
    TextClause,
    event,
    exc,
    false,
    null,
    select,
    text,
)
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.engine.interfaces import ExecuteStyle

from fanfold_shared.db import sessions
from fanfold_shared.db.database import Database
from fanfold_shared.db.faults import MYSQL_ROLLED_BACK, is_transient, mysql_code
from fanfold_shared.model.counters import Tally
from fanfold_shared.model.errors import ClaimLost, UsageError
from fanfold_workers.footprint import Footprint
from fanfold_workers.sql import polling, statements
from fanfold_workers.sql.guard import Guard
from fanfold_workers.sql.statements import Statement
from fanfold_workers.unit_of_work import Conflict, EndedByHandler, GaveWay, Write

NO_ROWS = select(null()).where(false())
_POSTGRES_SETTINGS = ("session_authorization", "role", "search_path")  # in the order to restore
_READ_SETTINGS = "SELECT " + ", ".join(f"current_setting('{name}')" for name in _POSTGRES_SETTINGS)
_RESTORE_SETTINGS = text(
    "SELECT " + ", ".join(f"set_config('{name}', :{name}, true)" for name in _POSTGRES_SETTINGS)
)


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


def writes_no_rows(statement: Any, parameters: Any) -> bool:
    """SQLAlchemy takes an empty list for no parameters, and so would insert a row of NULLs."""
    if not (isinstance(parameters, list | tuple) and not parameters):
        return False
    if isinstance(statement, TextClause):
        return bool(statement.compile().params)
    return bool(getattr(statement, "is_dml", False))


class BatchConnection(Connection):
    def __init__(
        self, engine: Engine, database: Database, tally: Tally, footprint: Footprint
    ) -> None:
        self.has_begun = self.is_revoked = self.may_commit = False
        self.guard: Guard | None = None  # while statements are the handler's, and not Fanfold's
        self.undone_by: BaseException | None = None  # an error at which everything was rolled back
        self.before_savepoint: Callable[[], object] = lambda: None
        self.footprint = footprint
        self._database = database
        self._tally = tally
        self._own_settings: Any = None  # as they were before the handler's first SET or USE
        self._has_lasting_settings = self._has_savepoints = self._has_marker = False
        self._executing = threading.RLock()  # for a handler's own threads
        if not event.contains(engine, "handle_error", _note_rollback):
            event.listen(engine, "handle_error", _note_rollback)
        super().__init__(engine)

    # The transaction is not the handler's to end.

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

    def commit(self) -> NoReturn:
        raise _refusal("ctx.db.commit()")

    def rollback(self) -> NoReturn:
        raise _refusal("ctx.db.rollback()")

    def close(self) -> NoReturn:
        raise _refusal("Closing ctx.db")

    def begin_nested(self) -> NestedTransaction:
        if self.guard:
            self.before_savepoint()
        return super().begin_nested()

    # Every way to run SQL leads through one of these three.

    def execute(self, statement: Any, parameters: Any = None, **options: Any) -> Any:
        if writes_no_rows(statement, parameters):
            statement, parameters = NO_ROWS, None
        return self._alone(super().execute, statement, parameters, **options)

    def scalar(self, *arguments: Any, **options: Any) -> Any:
        return self._alone(super().scalar, *arguments, **options)

    def exec_driver_sql(self, *arguments: Any, **options: Any) -> Any:
        return self._alone(super().exec_driver_sql, *arguments, **options)

    def _alone(self, run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._executing:
            if self.is_revoked:
                raise ClaimLost("this batch is over, and ctx.db with it")
            with self.footprint.statement() if self.guard else nullcontext():
                return run(*arguments, **options)

    def note_locks(self) -> None:
        """From here on, others may have to wait for this transaction."""
        if self.footprint.locking_since is None:
            self.footprint.note_locks(self._database, sessions.process_id(self))

    @property
    def connection(self) -> PoolProxiedConnection:
        """What a handler runs on the driver's own connection, such as COPY, cannot be seen."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if (guard := self.guard) and not caller.startswith(("sqlalchemy.", "fanfold_")):
            with self.own_statements():
                self._set_marker()
                self.note_locks()
                guard.note_unseen_sql()
        return super().connection

    @contextmanager
    def own_statements(self) -> Iterator[None]:
        with self._executing:
            guard, self.guard = self.guard, None
            try:
                yield
            finally:
                self.guard = guard

    @property
    def has_settings(self) -> bool:
        """Whether the handler has run SET or USE."""
        return self._own_settings is not None

    def _before(self, guard: Guard, statement: Statement, write: Write) -> str:
        if statement.ending:
            raise _refusal(f"{statement.ending} on {self.dialect.name}")
        if statement.is_setting and self._own_settings is None and self.dialect.name != "sqlite":
            self._own_settings = self._settings()
        self._has_lasting_settings |= statement.outlasts_transaction
        if statement.is_call:
            self._set_marker()
        sql = guard.before(self, statement, write)
        if sql != write.sql or not (statement.is_read or statement.is_setting):
            self.note_locks()
        return sql

    def _after(self, guard: Guard, statement: Statement, write: Write, context: Any) -> None:
        if statement.savepoint:
            self._has_savepoints = True
            self._tally.save(statement.savepoint)
        elif statement.rolls_back_to:
            self._tally.restore(statement.rolls_back_to)
        guard.after(self, statement, write, context)

    def _set_marker(self) -> None:
        """A commit that cannot be refused, as in a procedure, shows by ending this savepoint."""
        # Inside one of the handler's own, it would end with that one.
        if not (self._has_marker or self._has_savepoints):
            self.exec_driver_sql("SAVEPOINT fanfold_marker")
            self._has_marker = True

    # After the handler.

    def take_back(self) -> None:
        """Undo a handler's role and schema, so that the checkpoint finds Fanfold's tables."""
        self.guard = None
        self._execution_options = self.engine.get_execution_options()
        if self._has_marker:
            self._check_marker()
        if self._own_settings is None:
            return
        if self.dialect.name == "postgresql":
            self.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")  # under the handler's settings
            settings = zip(_POSTGRES_SETTINGS, self._own_settings, strict=True)
            self.execute(_RESTORE_SETTINGS, dict(settings))
        elif self._settings() != self._own_settings:
            database, role = self._own_settings
            quote = self.dialect.identifier_preparer.quote
            self.exec_driver_sql(f"SET ROLE {role or 'NONE'}")
            self.exec_driver_sql(f"USE {quote(database)}")

    def _settings(self) -> Any:
        is_postgres = self.dialect.name == "postgresql"
        query = _READ_SETTINGS if is_postgres else "SELECT DATABASE(), CURRENT_ROLE()"
        return self.exec_driver_sql(query).one()

    def _check_marker(self) -> None:
        try:
            self.exec_driver_sql("RELEASE SAVEPOINT fanfold_marker")
        except exc.DBAPIError as error:
            if is_transient(error) or "fanfold_marker" not in str(error.orig):
                raise
            raise EndedByHandler(
                "The handler ended the batch's transaction, in a procedure or on the driver's own "
                "connection. If that was a commit, this batch's writes are stored without its "
                "progress: check them before a retry, and take the COMMIT out."
            ) from None

    def discard_if_idle(self) -> None:
        if self._executing.acquire(blocking=False):
            with suppress(Exception):
                self.invalidate()
            self._executing.release()

    def give_back(self) -> None:
        """Roll back whatever is not committed. No next user inherits a handler's settings."""
        with self._executing:
            self.guard = None
            if self._has_lasting_settings and not self.invalidated:
                self.detach()
            super().close()


def _parse(
    connection: Connection, sql: str, parameters: Any, context: Any
) -> tuple[Statement, Write]:
    # Before its IN lists are filled in, a statement's text is short and the same each time.
    template = context.compiled.string if context and context.compiled else sql
    is_many = context and context.execute_style is ExecuteStyle.EXECUTEMANY
    write = Write(sql, parameters if is_many else [parameters])
    return statements.parse(template, connection.dialect.name), write


@event.listens_for(BatchConnection, "before_cursor_execute", retval=True)
def _before_statement(
    connection: BatchConnection, cursor: Any, sql: str, parameters: Any, context: Any, many: bool
) -> tuple[str, Any]:
    may_poll = sql.endswith("FOR UPDATE")
    if guard := connection.guard:
        statement, write = _parse(connection, sql, parameters, context)
        is_one_step = (
            statement.is_about_rows and not statement.is_call and ";" not in sql.rstrip("; \n")
        )
        may_poll = is_one_step and statement.names.isdisjoint(("nowait", "wait"))
        with connection.own_statements():
            sql = connection._before(guard, statement, write)
    is_mariadb = getattr(connection.dialect, "is_mariadb", False)
    if is_mariadb and may_poll and connection.footprint.polls_for_locks:
        polling.use_on(cursor)
    return sql, parameters


@event.listens_for(BatchConnection, "after_cursor_execute")
def _after_statement(
    connection: BatchConnection, cursor: Any, sql: str, parameters: Any, context: Any, many: bool
) -> None:
    if (guard := connection.guard) and context:
        with connection.own_statements():
            connection._after(guard, *_parse(connection, sql, parameters, context), context)


@event.listens_for(BatchConnection, "commit")
def _refuse_commit(connection: BatchConnection) -> None:
    """Every way to commit leads here, that of `get_transaction()` included."""
    if not connection.may_commit:
        connection.connection.rollback()  # SQLAlchemy makes none after a commit that raised
        connection.undone_by = connection.undone_by or _refusal("That commit")
        raise connection.undone_by


def _note_rollback(context: ExceptionContext) -> None:
    """Remember a rollback, in case the handler swallows its error and carries on."""
    connection = context.connection
    if isinstance(connection, BatchConnection) and not connection.undone_by:
        if context.is_disconnect or connection.invalidated:
            is_undone = True
        elif isinstance(context.original_exception, UsageError | Conflict | GaveWay):
            is_undone = True  # these must not be swallowed either
        elif context.dialect.name == "sqlite":
            is_undone = not connection.connection.in_transaction and connection.has_begun
        else:
            is_undone = mysql_code(context.original_exception) in MYSQL_ROLLED_BACK
        if is_undone:
            connection.undone_by = context.sqlalchemy_exception or context.original_exception
