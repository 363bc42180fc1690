"""Makes an engine from a URL, with the settings that each database needs."""

import os
import re
import sqlite3
import time
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event, exc, make_url
from sqlalchemy.engine import ExceptionContext

from fanfold_shared.db import sessions
from fanfold_shared.db.datetimes import bind_instants
from fanfold_shared.db.faults import is_from_demoted_server
from fanfold_shared.model.errors import UsageError

_DEFAULT_DRIVERS = {
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
}
_EXTRAS = {"postgresql": "postgres", "mysql": "mysql", "mariadb": "mysql", "sqlite": ""}
_OWN_STATEMENT = re.compile(r" fanfold_(?:shards|runs|jobs|nodes|leaders|receipts)\b")
_CONNECT_SECONDS = 5
_SQLITE_BUSY_SECONDS = 30
_SQLITE_RETRY_SECONDS = 0.01


def parse_url(text: str | URL) -> URL:
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        raise UsageError(
            "A database URL is malformed. Write it as postgresql://user:password@host/name, "
            "mysql://user:password@host/name or sqlite:///file.db."
        ) from None
    url = url.set(drivername=_DEFAULT_DRIVERS.get(url.drivername, url.drivername))
    if url.get_backend_name() not in _EXTRAS:
        raise UsageError(
            f"Fanfold runs on PostgreSQL, MariaDB, MySQL and SQLite, not on {url.drivername!r}."
        )
    if "@" in (url.host or ""):
        raise UsageError("A database URL's password holds an @. Write it as %40.")
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise UsageError("Threads cannot share SQLite in memory. Use sqlite:///file.db.")
        # So that a later change of folder does not open another file.
        url = url.set(database=os.path.abspath(url.database))
    return url


def shown(url: URL) -> str:
    """The URL without its password, which may be in the query too."""
    return url.set(query={}).render_as_string(hide_password=True)


def make_engine(url: URL, tag: str, pool_size: int) -> Engine:
    backend = url.get_backend_name()
    options: dict[str, Any] = {}
    if backend == "sqlite":
        # Reads take no lock, and the first write takes the write lock before it reads anything.
        arguments = {"isolation_level": "IMMEDIATE", "timeout": _SQLITE_BUSY_SECONDS}
    else:
        options["isolation_level"] = "READ COMMITTED"
        arguments = {"connect_timeout": _CONNECT_SECONDS}
    if backend == "postgresql":
        # A host that vanishes must not hold a thread for the kernel's two hours.
        arguments |= {"keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
    arguments = {name: value for name, value in arguments.items() if name not in url.query}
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
            f"Install Fanfold with its extra: fanfold[{_EXTRAS[backend]}]."
        ) from None

    @event.listens_for(engine, "connect")
    def prepare(connection: Any, record: object) -> None:
        if backend == "sqlite":
            _use_wal(connection)
        elif backend != "postgresql":
            sessions.tag_mysql_session(connection, tag)

    @event.listens_for(engine, "handle_error")
    def leave_demoted_server(context: ExceptionContext) -> None:
        if is_from_demoted_server(context.original_exception):
            context.is_disconnect = True

    bind_instants(engine)
    if url.drivername == "postgresql+psycopg":
        _prepare_own_statements(engine)
    return engine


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

    Users' statements and the walk's are left alone: one plan cannot suit every account.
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
        is_own = _OWN_STATEMENT.search(statement)
        cursor.execute(statement, parameters, prepare=None if is_own else False)
        return True
