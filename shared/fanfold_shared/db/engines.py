"""Makes an engine from a URL, with the settings that each database needs."""

import os
import re
import socket
import sqlite3
import time
from contextlib import nullcontext
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event, exc
from sqlalchemy.engine import ExceptionContext

from fanfold_shared.db import given_engines, servers, sessions
from fanfold_shared.db.datetimes import bind_instants
from fanfold_shared.db.faults import is_from_demoted_server, missing_own_table
from fanfold_shared.db.urls import package_for, shown
from fanfold_shared.model.errors import MissingTable, UsageError

_OWN_STATEMENT = re.compile(r" (?:fanfold_(?:shards|runs|jobs|nodes|leaders|receipts)|pg_class)\b")
_INSERT_OF_VALUES = re.compile(
    r"INSERT INTO (?!.*(?:SELECT|RETURNING|\), \())[^;\n]* VALUES .*\)", re.I
)
_CONNECT_SECONDS = 5
_SQLITE_BUSY_SECONDS = 30
_SQLITE_RETRY_SECONDS = 0.01
# A host that vanishes must not hold a thread for the kernel's 15 minutes, or its two hours.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPALIVE": 10,  # its name on macOS
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 4,
    "TCP_USER_TIMEOUT": 30_000,
}


def make_engine(url: URL, tag: str, pool_size: int, given: Engine | None = None) -> Engine:
    """With `given`, that engine opens the connections."""
    backend = url.get_backend_name()
    options = given_engines.options_of(given) if given else {}
    arguments: dict[str, Any] = {}
    if backend != "sqlite":
        options["isolation_level"] = "READ COMMITTED"
        arguments = {} if "connect_timeout" in url.query else {"connect_timeout": _CONNECT_SECONDS}
    if backend == "postgresql":
        arguments["application_name"] = tag
    try:
        engine = create_engine(
            url,
            connect_args=arguments,
            pool_size=pool_size,
            max_overflow=0,
            pool_use_lifo=True,
            pool_recycle=3600,
            **options,
        )
    except (ImportError, exc.NoSuchModuleError) as error:
        raise UsageError(
            f"The driver for {shown(url)} is missing ({error}). "
            f"Install Fanfold with its extra: {package_for(url)}."
        ) from None

    # Before SQLAlchemy's own first queries, which another kind of server may not understand.
    @event.listens_for(engine, "connect", insert=True)
    def check_server(connection: Any, record: object) -> None:
        if not checked:
            servers.check(connection, backend, shown(url))
            checked.append(True)

    checked: list[bool] = []

    @event.listens_for(engine, "connect")
    def prepare(connection: Any, record: object) -> None:
        if backend == "sqlite":
            return _prepare_sqlite(
                connection, float(str(url.query.get("timeout", _SQLITE_BUSY_SECONDS)))
            )
        if not any(name.startswith(("keepalives", "tcp_")) for name in url.query):
            _keep_alive(connection)
        if backend != "postgresql":
            sessions.tag_mysql_session(connection, tag)
        elif given:
            connection.execute("SELECT set_config('application_name', %s, false)", (tag,))
            connection.commit()

    @event.listens_for(engine, "handle_error")
    def explain(context: ExceptionContext) -> MissingTable | None:
        if is_from_demoted_server(context.original_exception):
            context.is_disconnect = True
        table = missing_own_table(context.original_exception)
        is_asking = (context.statement or "").startswith("DESCRIBE")  # whether the table exists
        return MissingTable(table, shown(url)) if table and not is_asking else None

    bind_instants(engine)
    if backend == "postgresql":
        _prepare_own_statements(engine)
    if given:
        given_engines.copy_listeners(given, engine)
    return engine


def _keep_alive(connection: Any) -> None:
    own = getattr(connection, "_sock", None)  # PyMySQL's. Of libpq's there is only a number.
    with nullcontext(own) if own else socket.socket(fileno=os.dup(connection.fileno())) as line:
        if line.family != socket.AF_UNIX:
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _TCP_OPTIONS.keys() & vars(socket).keys():
                line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _TCP_OPTIONS[name])


def _prepare_sqlite(connection: Any, busy_seconds: float) -> None:
    if isinstance(getattr(connection, "autocommit", None), bool):  # which overrules the next
        connection.autocommit = True
        connection.autocommit = -1  # sqlite3.LEGACY_TRANSACTION_CONTROL, from Python 3.12 on
    # Reads take no lock, and the first write takes the write lock before it reads anything.
    connection.isolation_level = "IMMEDIATE"
    connection.execute(f"PRAGMA busy_timeout = {busy_seconds * 1000:.0f}")
    _use_wal(connection)


def _use_wal(connection: sqlite3.Connection) -> None:
    """SQLite does not wait when two processes switch a new file at once, so try again."""
    give_up_at = time.monotonic() + _SQLITE_BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
            time.sleep(_SQLITE_RETRY_SECONDS)


def _prepare_own_statements(engine: Engine) -> None:
    """Planning Fanfold's small statements costs the server more than running them.

    So does a user's INSERT of one row. Their other statements and the walk's are left alone: one
    plan cannot suit every account.
    """

    @event.listens_for(engine, "connect")
    def unless_pooled(connection: Any, record: object) -> None:
        # A pooler such as PgBouncer moves a client between sessions, and makes up its process id.
        (session,) = connection.execute("SELECT pg_backend_pid()").fetchone()
        connection.rollback()
        connection.prepare_threshold = 1 if session == connection.info.backend_pid else None

    @event.listens_for(engine, "do_execute")
    def execute(cursor: Any, statement: str, parameters: Any, context: object) -> bool | None:
        if hasattr(cursor, "name"):  # a server-side cursor, which is never prepared
            return None
        has_one_plan = _OWN_STATEMENT.search(statement) or _INSERT_OF_VALUES.fullmatch(statement)
        cursor.execute(statement, parameters, prepare=None if has_one_plan else False)
        return True
