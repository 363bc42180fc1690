"""Has a batch on MariaDB poll for a row lock, where it would otherwise wait in line.

InnoDB ends a deadlock at once, by rolling back the smaller transaction. Beside a batch that is the
application's. A session that never waits is never part of a deadlock, and can give up by itself.
"""

import time
import weakref
from functools import partial
from typing import Any

from fanfold_shared.db.faults import mysql_code
from fanfold_shared.db.lock_waits import INNODB_WAITERS
from fanfold_workers.unit_of_work import Deadlock

_PREFIX = "SET STATEMENT innodb_lock_wait_timeout = 0 FOR "
_LOCK_IS_TAKEN = 1205
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.02
_PATIENCE_SECONDS = 0.15  # while anyone on the server waits for a lock, perhaps for one of ours
_LONGEST_SECONDS = 0.5  # two batches that poll for each other's locks would do so for ever


def use_on(cursor: Any) -> None:
    """For a statement that is undone whole if it fails. `executemany` calls `execute` too."""
    cursor.execute = partial(_execute, weakref.proxy(cursor), type(cursor).execute)


def _execute(cursor: Any, execute: Any, sql: str | bytes, parameters: Any = None) -> Any:
    def number_from(query: str) -> int:
        execute(cursor, query)
        return int(cursor.fetchall()[0][-1])

    sql = _PREFIX + sql if isinstance(sql, str) else _PREFIX.encode() + sql
    began, pause = time.monotonic(), _FIRST_PAUSE
    while True:
        try:
            return execute(cursor, sql, parameters)
        except Exception as error:
            if mysql_code(error) != _LOCK_IS_TAKEN:
                raise
        waited = time.monotonic() - began
        if (
            waited > _LONGEST_SECONDS
            or number_from("SELECT @@innodb_rollback_on_timeout")  # then all is undone already
            or (waited > _PATIENCE_SECONDS and number_from(INNODB_WAITERS))
        ):
            raise Deadlock
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
