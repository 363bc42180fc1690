"""Asks MariaDB which tables are in use, by trying to lock each for a moment, and never waiting.

A transaction keeps a lock on each table that it has touched. So once a table could be locked,
every transaction that had touched it before has ended.
"""

import math
from collections.abc import Collection
from typing import Literal

from sqlalchemy import Connection, exc, select, text

from fanfold_shared.db.clock import NOW
from fanfold_shared.db.faults import mysql_code

_LOCK_IS_TAKEN, _NO_SUCH_TABLE = 1205, 1146
_TABLES = text("""
    SELECT table_schema, table_name FROM information_schema.tables
    WHERE table_schema = :schema AND table_type <> 'VIEW' AND LEFT(table_name, 8) <> 'fanfold_'
""")


class TableLocks:
    """A READ lock is kept from us by writers, and a WRITE lock by readers too."""

    def __init__(self, mode: Literal["READ", "WRITE"]) -> None:
        self._mode = mode
        self._free_at: dict[str, float] = {}

    def in_use_since(
        self, connection: Connection, schemas: Collection[str], instant: float
    ) -> list[str] | None:
        """The tables that have not been seen free since `instant`. The connection is spent.

        None if this user may not lock them, or on MySQL, which has no NOWAIT.
        """
        quote = connection.dialect.identifier_preparer.quote_identifier
        now = connection.execute(select(NOW)).scalar_one()
        tables = [
            f"{quote(schema)}.{quote(table)}"
            for name in schemas
            for schema, table in connection.execute(_TABLES, {"schema": name})
        ]
        in_use = []
        try:
            # If this process freezes with a lock, the server ends its session.
            connection.exec_driver_sql("SET SESSION wait_timeout = 1")
            for table in tables:
                if self._free_at.get(table, -math.inf) >= instant:
                    continue
                try:  # which also gives up the lock before
                    connection.exec_driver_sql(f"LOCK TABLES {table} {self._mode} NOWAIT")
                    self._free_at[table] = now
                except exc.DBAPIError as error:
                    if error.connection_invalidated:
                        raise
                    if mysql_code(error.orig) == _LOCK_IS_TAKEN:
                        in_use.append(table)
                    elif mysql_code(error.orig) != _NO_SUCH_TABLE:
                        return None
        finally:
            connection.invalidate()
        return in_use
