"""Finds the open transactions that may yet commit a row stamped before some instant."""

import math
import os
import random
import secrets
import sqlite3
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Row, exc, select, text

from fanfold_shared.db.clock import NOW
from fanfold_shared.db.database import Database
from fanfold_shared.db.faults import mysql_code
from fanfold_shared.db.table_locks import TableLocks
from fanfold_shared.model.errors import UsageError

_SQLITE_LOCK_SECONDS = 0.5
_MYSQL_NEEDS_PRIVILEGE = 1227
_INNODB_CACHE_SECONDS = 0.11  # its list of transactions is renewed only after 0.1 s with no reader
_INNODB_TRIES = 5

# Every transaction locks its own virtual id, and any user may see that. Autovacuum has no user.
# A prepared transaction has no session, and keeps its locks under the same id.
_POSTGRES = text("""
    SELECT l.virtualtransaction AS id, date_part('epoch', a.xact_start) AS began,
           concat('session ', a.pid, ' of user ', a.usename,
                  ' (' || nullif(a.application_name, '') || ')') AS owner
    FROM pg_locks l JOIN pg_stat_activity a USING (pid)
    WHERE l.locktype = 'virtualxid' AND l.virtualxid = l.virtualtransaction
      AND a.datname = current_database() AND a.usesysid IS NOT NULL
      AND a.pid <> pg_backend_pid() AND a.application_name <> 'pg_dump'
      AND a.pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum
                        UNION ALL SELECT pid FROM pg_stat_progress_create_index
                                  WHERE command LIKE '%CONCURRENTLY')
    UNION ALL
    SELECT l.virtualtransaction, NULL, 'the prepared transaction ' || quote_literal(p.gid)
    FROM pg_locks l JOIN pg_prepared_xacts p ON p.transaction = l.transactionid
    WHERE l.pid IS NULL AND p.database = current_database()
""")
_MYSQL = """
    SELECT /* {mark} */ t.trx_mysql_thread_id = CONNECTION_ID() AS is_own, t.trx_query AS query,
           t.trx_mysql_thread_id AS session, p.user, p.db, t.trx_rows_modified AS has_written,
           TIMESTAMPDIFF(SECOND, '1970-01-01', CONVERT_TZ(t.trx_started, 'SYSTEM', '+00:00'))
               AS began
    FROM information_schema.innodb_trx t
    LEFT JOIN information_schema.processlist p ON p.id = t.trx_mysql_thread_id
    WHERE p.id IS NOT NULL OR t.trx_rows_modified
"""
# A statement's now() is fixed when it starts. InnoDB learns of it only at its first row, which can
# be much later, as when it waits for an ALTER TABLE.
_MYSQL_STATEMENTS = text("""
    SELECT id AS session, user, db, info, UNIX_TIMESTAMP(NOW(6)) - time AS began
    FROM information_schema.processlist
    WHERE command IN ('Query', 'Execute') AND time > 0 AND id <> CONNECTION_ID()
""")
_MYSQL_SCHEMAS = text("SELECT schema_name, DATABASE() FROM information_schema.schemata")


class Transaction(NamedTuple):
    id: str
    began: float | None  # PostgreSQL hides this of other users' sessions
    owner: str
    statement: str | None = None  # the id that it had if it was seen before InnoDB knew of it


class _Sightings:
    """What earlier looks at one database have shown.

    A transaction whose start is hidden began after the last look that lacked it.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.written_tables, self.used_tables = TableLocks("READ"), TableLocks("WRITE")
        self._looked_at = -math.inf
        self._began: dict[str, float] = {}

    def date(self, found: Sequence[Transaction], now: float) -> dict[str, float]:
        self._began = {each.id: self._start_of(each) for each in found}
        self._looked_at = now
        return self._began

    def _start_of(self, found: Transaction) -> float:
        if found.began is None:
            return self._began.get(found.id, self._looked_at)
        if found.statement is None:
            return found.began
        return min(self._began.get(seen, found.began) for seen in (found.id, found.statement))


_sightings: WeakKeyDictionary[Database, _Sightings] = WeakKeyDictionary()


def now_on(database: Database) -> float:
    """By the clock that stamps its rows."""
    if database.is_sqlite:
        return time.time()
    with database.reading() as connection:
        return connection.execute(select(NOW)).scalar_one()


def open_since(database: Database, instant: float, words: Collection[str] = ()) -> list[str]:
    """The owners of the open transactions that began by `instant`, which must have passed.

    On MySQL one connection reaches all of a server's databases. Those named in `words` count too.
    """
    if database.is_sqlite:
        return ["the holder of its write lock"] if _is_write_locked(database) else []
    sightings = _sightings.setdefault(database, _Sightings())
    with sightings.lock, database.reading() as connection:
        now = connection.execute(select(NOW)).scalar_one()
        if database.is_postgres:
            found = [Transaction(*row) for row in connection.execute(_POSTGRES)]
        else:
            found = _on_mysql(database, connection, instant, words)
        began = sightings.date(found, now)
    oldest_first = sorted(found, key=lambda each: began[each.id])
    return list(dict.fromkeys(each.owner for each in oldest_first if began[each.id] <= instant))


def _on_mysql(
    database: Database, connection: Connection, instant: float, words: Collection[str]
) -> list[Transaction]:
    listed = connection.execute(_MYSQL_SCHEMAS)
    schemas = {name for name, own in listed if name == own or name.lower() in words}
    # Statements first, so that one that becomes a transaction meanwhile is in either list.
    statements = connection.execute(_MYSQL_STATEMENTS).all()
    try:
        transactions = _innodb_transactions(connection)
    except exc.DBAPIError as error:
        if mysql_code(error.orig) != _MYSQL_NEEDS_PRIVILEGE:
            raise
        return _users_of_tables(database, connection, schemas, instant)
    if transactions is None:
        return [Transaction("", -math.inf, "unknown, as others keep InnoDB's list of them stale")]
    here = {None, *schemas}
    inside = [row for row in transactions if row.db in here]
    # A session may also write outside its default database.
    outside = [
        row
        for row in transactions
        if row.db not in here and row.has_written and row.began <= instant
    ]
    is_waiting = any(row.began <= instant for row in inside)
    if outside and not is_waiting:
        written = _sightings[database].written_tables.in_use_since(connection, schemas, instant)
        if written is None or written:
            inside += outside
    return [
        Transaction(str(row.session), float(row.began), _owner(row))
        for row in statements
        if row.db in schemas or any(schema in (row.info or "") for schema in schemas)
    ] + [
        Transaction(f"{row.session} {row.began}", row.began, _owner(row), str(row.session))
        for row in inside
    ]


def _owner(row: Row[Any]) -> str:
    return f"session {row.session}" + (f" of user {row.user}" if row.user else "")


def _users_of_tables(
    database: Database, connection: Connection, schemas: Collection[str], instant: float
) -> list[Transaction]:
    """For a user who may not list transactions. It cannot tell old ones from new."""
    grant = f"GRANT PROCESS ON *.* TO {connection.scalar(text('SELECT CURRENT_USER()'))}"
    tables = _sightings[database].used_tables.in_use_since(connection, schemas, instant)
    if tables is None:
        raise UsageError(
            f"A job that reads ctx.window waits for open transactions, or it would miss their "
            f"rows, and its user may not list those of {database}. Run: {grant}"
        )
    return [
        Transaction(table, -math.inf, f"whoever uses {table} (if it is never idle, run: {grant})")
        for table in tables[:1]
    ]


def _innodb_transactions(connection: Connection) -> list[Row[Any]] | None:
    # InnoDB answers from a cache, which is fresh only if it shows this very query.
    connection.exec_driver_sql("START TRANSACTION WITH CONSISTENT SNAPSHOT")
    for tries in range(_INNODB_TRIES):
        time.sleep(tries and _INNODB_CACHE_SECONDS * random.uniform(1, 2))
        mark = secrets.token_hex(8)
        rows = connection.exec_driver_sql(_MYSQL.format(mark=mark)).all()
        if any(row.is_own and mark in (row.query or "") for row in rows):
            return [row for row in rows if not row.is_own]
    return None


def _is_write_locked(database: Database) -> bool:
    """SQLite has one writer, so all earlier ones have ended once the lock can be had."""
    path = str(database.url.database)
    if not os.path.exists(path):
        return False
    database.queue_to_write()  # or this process's own batches would keep it from us
    try:
        with closing(sqlite3.connect(path, timeout=_SQLITE_LOCK_SECONDS)) as connection:
            connection.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            return True
        if not error.sqlite_errorname.startswith("SQLITE_READONLY"):
            raise
    finally:
        database.done_writing()
    return False
