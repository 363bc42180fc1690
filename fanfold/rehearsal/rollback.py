"""Makes sure that nothing of a dry run commits.

Fanfold never asks for the commit, and `ctx.db` refuses a handler's. What is left is a commit that
cannot be seen coming, in a procedure or on the driver's own connection, and a write on another
connection. The database itself is made to refuse the first.
"""

import sqlite3
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from sqlalchemy import Connection, Engine, event

from fanfold_shared.model.errors import UsageError
from fanfold_workers.sql import statements
from fanfold_workers.sql.connection import BatchConnection
from fanfold_workers.sql.effects import Effects

Release = Callable[[], None]  # rolls back, and leaves the connection fit for other work

# A cursor WITH HOLD is run by the commit, which therefore fails.
_POSTGRES_TRAP = (
    "SET TRANSACTION READ WRITE; DECLARE fanfold_dry_run CURSOR WITH HOLD FOR "
    "SELECT current_setting('a dry run never commits')"
)
_is_rehearsing = ContextVar("fanfold_is_rehearsing", default=False)
_on_every_thread = threading.Event()
_is_looking_up = ContextVar("fanfold_is_looking_up", default=False)
_WRITING = {"insert", "update", "delete", "merge", "truncate", "call", "setval"}


def forbid_commit(connection: BatchConnection) -> Release:
    """For a transaction that has run no statement yet."""
    # Not through BatchConnection, which would take this for a handler's use of the driver.
    driver = Connection.connection.fget(connection).driver_connection  # type: ignore[attr-defined]
    if connection.dialect.name == "sqlite":
        return _on_sqlite(driver)
    if connection.dialect.name == "postgresql":
        return _on_postgres(driver, connection.dialect)
    return _on_mysql(driver)


def _run(driver: Any, sql: str) -> None:
    with driver.cursor() as cursor:
        cursor.execute(sql)


def _on_postgres(driver: Any, dialect: Any) -> Release:
    def release() -> None:
        driver.rollback()
        dialect.set_readonly(driver, None)

    dialect.set_readonly(driver, True)  # for any transaction that follows a refused commit
    _run(driver, _POSTGRES_TRAP)
    return release


def _on_mysql(driver: Any) -> Release:
    """Inside an XA transaction the server refuses COMMIT, and all that would commit by itself."""
    name = f"'fanfold-dry-run-{uuid.uuid4().hex}'"

    def end() -> None:
        with suppress(driver.Error):  # after a deadlock it has ended already
            _run(driver, f"XA END {name}")
        _run(driver, f"XA ROLLBACK {name}")

    def begin_again() -> None:
        end()
        _run(driver, f"XA START {name}")

    def release() -> None:
        del driver.rollback
        end()

    _run(driver, f"XA START {name}")
    driver.rollback = begin_again  # since the server refuses a plain ROLLBACK too
    return release


def _on_sqlite(driver: Any) -> Release:
    def allows(action: int, word: str | None, *_: object) -> int:
        is_commit = action == sqlite3.SQLITE_TRANSACTION and word == "COMMIT"
        # After a rollback, a statement would commit by itself.
        is_refused = is_commit or not driver.in_transaction
        return sqlite3.SQLITE_DENY if is_refused else sqlite3.SQLITE_OK

    def release() -> None:
        driver.set_authorizer(None)
        driver.rollback()

    driver.set_authorizer(allows)
    return release


@contextmanager
def refusing_other_writes() -> Iterator[None]:
    """On every engine, for the code that this thread calls, and for its tasks."""
    _listen()
    _effects.cache_clear()  # a function may have changed since the last dry run
    token = _is_rehearsing.set(True)
    try:
        yield
    finally:
        _is_rehearsing.reset(token)


@contextmanager
def refusing_on_every_thread() -> Iterator[None]:
    """For a process that does nothing else, so that a handler's own threads are covered too."""
    _on_every_thread.set()
    try:
        yield
    finally:
        _on_every_thread.clear()


def _is_refusing() -> bool:
    return _is_rehearsing.get() or _on_every_thread.is_set()


@cache
def _listen() -> None:
    @event.listens_for(Engine, "before_cursor_execute")
    def check(connection: Connection, cursor: Any, sql: str, *_: Any) -> None:
        if _is_refusing() and not isinstance(connection, BatchConnection):
            dialect, url = connection.dialect.name, connection.engine.url
            if not (dialect == "sqlite" and url.database in (None, "", ":memory:")):
                refuse_write(sql, dialect)
                if _calls_a_writer(connection, sql):
                    raise _outside(sql)


@cache
def _effects() -> Effects:
    return Effects()


def _calls_a_writer(connection: Connection, sql: str) -> bool:
    """Whether a query calls a stored function that writes, as `SELECT pay(7)` may."""
    query = statements.parse(sql, dialect := connection.dialect.name)
    if dialect == "sqlite" or not (query.functions and query.is_about_rows) or _is_looking_up.get():
        return False
    token = _is_looking_up.set(True)  # the catalog's queries come through here too
    try:
        calls = query._replace(names=query.functions)
        return bool(_WRITING & (_effects().tables_behind(calls, connection) - calls.names))
    finally:
        _is_looking_up.reset(token)


def refuse_write(sql: str, dialect: str) -> None:
    """For a statement outside the batch's transaction. It does nothing outside a dry run."""
    if not _is_refusing():
        return
    found = statements.parse(sql, dialect)
    if "fanfold_jobs" in found.inserts:
        raise UsageError(
            "The job triggers one that is new to the database, and a dry run stores no job. Start "
            "a worker with this code first, or put the trigger under `if not ctx.dry_run`."
        )
    makes_table = dialect == "postgresql" and "into" in found.names
    lasts = makes_table or "setval" in found.functions
    if found.changes or found.inserts or found.takes_whole or found.is_call or lasts:
        raise _outside(sql)


def _outside(sql: str) -> UsageError:
    return UsageError(
        "The job writes outside its batch's transaction, which a dry run could not roll back: "
        f"{' '.join(sql.split()[:3])}. Write through ctx.db, pass db=ctx.db to app.trigger, or "
        "put that write under `if not ctx.dry_run`."
    )
