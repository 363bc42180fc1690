"""Who waits for the locks of a session. It needs no privilege."""

import threading
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import text

from fanfold_shared.db.database import Database

_FRESH_SECONDS = 0.02  # a process's threads share one answer for so long
_POSTGRES = text("SELECT pid, pg_blocking_pids(pid) FROM pg_locks WHERE NOT granted")
# InnoDB's list of who waits for whom needs a privilege, and stands still while it is polled.
INNODB_WAITERS = "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'"


Waits = Mapping[int, Collection[int]]  # for each session that waits, those that it waits for


class Standing(NamedTuple):
    """Of one session."""

    is_awaited: bool = False
    is_deadlocked: bool = False


def standing_of(session: int, waits: Waits) -> Standing:
    awaited: set[int] = set()
    frontier = {session}
    while frontier:
        frontier = {holder for each in frontier for holder in waits.get(each, ())} - awaited
        awaited |= frontier
    return Standing(any(session in holders for holders in waits.values()), session in awaited)


class _Answer:
    def __init__(self) -> None:
        self.asking = threading.Lock()
        self.expires = 0.0
        self.waits: Waits = {}


_answers: WeakKeyDictionary[Database, _Answer] = WeakKeyDictionary()


def look(database: Database, session: int | None) -> Standing:
    """`session` is PostgreSQL's process id. On MySQL, any waiter may be waiting for it."""
    if not database.is_postgres:
        with database.reading() as connection:
            _, waiters = connection.exec_driver_sql(INNODB_WAITERS).one()
        return Standing(is_awaited=int(waiters) > 0)
    answer = _answers.setdefault(database, _Answer())
    with answer.asking:
        if time.monotonic() >= answer.expires:
            with database.reading() as connection:
                answer.waits = dict(connection.execute(_POSTGRES).all())
            answer.expires = time.monotonic() + _FRESH_SECONDS
        return standing_of(session or 0, answer.waits)
