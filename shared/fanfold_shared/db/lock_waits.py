"""Who waits for the locks of a session. It needs no privilege."""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import text

from fanfold_shared.db.database import Database

_FRESH_SECONDS = 0.02  # a process's threads share one answer for so long
# Autovacuum has no user, and is no reason to give way.
_POSTGRES = text("""
    SELECT pid, pg_blocking_pids(pid), application_name LIKE 'fanfold-%'
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE NOT granted AND usesysid IS NOT NULL
""")
# InnoDB's list of who waits for whom needs a privilege, and stands still while it is polled.
INNODB_WAITERS = "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'"


class Wait(NamedTuple):
    session: int
    holders: Sequence[int]
    is_ours: bool


class Standing(NamedTuple):
    """Of one session."""

    holds_up_outsider: bool = False
    must_break_deadlock: bool = False


def standing_of(session: int, waits: Sequence[Wait]) -> Standing:
    """All of Fanfold's sessions leave a deadlock with an outsider. Of their own, one may stay."""
    by_session = {wait.session: wait for wait in waits}

    def awaited_by(start: int) -> Iterator[int]:
        seen: set[int] = set()
        frontier = [start]
        while frontier:
            wait = by_session.get(frontier.pop())
            for holder in set(wait.holders if wait else ()) - seen:
                seen.add(holder)
                frontier.append(holder)
                yield holder

    circle = [by_session[each] for each in awaited_by(session) if session in awaited_by(each)]
    return Standing(
        holds_up_outsider=any(session in wait.holders and not wait.is_ours for wait in waits),
        must_break_deadlock=any(wait.session < session or not wait.is_ours for wait in circle),
    )


class _Answer:
    def __init__(self) -> None:
        self.asking = threading.Lock()
        self.expires = 0.0
        self.waits: list[Wait] = []


_answers: WeakKeyDictionary[Database, _Answer] = WeakKeyDictionary()


def look(database: Database, session: int | None) -> Standing:
    """`session` is PostgreSQL's process id. On MySQL, any waiter may be waiting for it."""
    if not database.is_postgres:
        with database.reading() as connection:
            _, waiters = connection.exec_driver_sql(INNODB_WAITERS).one()
        return Standing(holds_up_outsider=int(waiters) > 0)
    answer = _answers.setdefault(database, _Answer())
    with answer.asking:
        if time.monotonic() >= answer.expires:
            with database.reading() as connection:
                answer.waits = [Wait(*row) for row in connection.execute(_POSTGRES)]
            answer.expires = time.monotonic() + _FRESH_SECONDS
        return standing_of(session or 0, answer.waits)
