"""Finds and ends the database sessions of a process, which all carry its tag."""

from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, exc, text

UNTAGGED = "untagged"  # stands for the tag of a process whose sessions do not show it
_POSTGRES = "FROM pg_stat_activity WHERE application_name = :tag"
_MYSQL = text(
    "SELECT id FROM information_schema.processlist WHERE IS_USED_LOCK(CONCAT(:tag, '-', id))"
)


def tag_mysql_session(connection: Any, tag: str) -> None:
    # MySQL has no application name that others can read, but they can see a named lock.
    with connection.cursor() as cursor:
        lock = "GET_LOCK(CONCAT(%s, '-', CONNECTION_ID()), 0)"
        cursor.execute(f"DO {lock}, {lock}", (tag, "fanfold"))  # this process's, and Fanfold's


def is_pooled(connection: Connection) -> bool:
    """Whether it goes through a pooler such as PgBouncer, as `engines` found on connecting."""
    return getattr(connection.connection.driver_connection, "prepare_threshold", 0) is None


def process_id(connection: Connection) -> int | None:
    """Of the PostgreSQL session that has this connection's transaction."""
    if connection.dialect.name != "postgresql":
        return None
    if is_pooled(connection):
        return int(connection.exec_driver_sql("SELECT pg_backend_pid()").scalar_one())
    driver_connection: Any = connection.connection.driver_connection
    return int(driver_connection.info.backend_pid)


def any_open(connection: Connection, tag: str) -> bool:
    postgres = connection.dialect.name == "postgresql"
    found = text(f"SELECT pid {_POSTGRES}") if postgres else _MYSQL
    return connection.execute(found, {"tag": tag}).first() is not None


def end_all(connection: Connection, tag: str) -> None:
    """End a frozen process's transactions, whose locks would otherwise block for ever."""
    if connection.dialect.name == "postgresql":
        # Behind PgBouncer an idle session may already serve someone else.
        ending = f"SELECT pg_terminate_backend(pid) {_POSTGRES} AND xact_start IS NOT NULL"
        connection.execute(text(f"{ending} AND pid <> pg_backend_pid()"), {"tag": tag})
    elif connection.dialect.name != "sqlite":
        kill(connection, tag)


def kill(connection: Connection, tag: str, only: int | None = None) -> None:
    """End a process's MySQL sessions, or one. After a failover its number may be a stranger's."""
    for session in connection.scalars(_MYSQL, {"tag": tag}).all():
        if only in (None, session):
            with suppress(exc.OperationalError):  # it ended by itself
                connection.exec_driver_sql(f"KILL {int(session)}")
