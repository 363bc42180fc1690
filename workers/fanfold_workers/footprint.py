"""What one transaction asks of its database: time, and locks."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fanfold_shared.db.database import Database

# A read that takes longer makes the database search, and so counts in full.
_SCAN_SECONDS = 0.1
# While a statement takes its turns at the interpreter's lock, so can this many other threads.
_RIVAL_THREADS = 16


class Footprint:
    """Its handler's thread writes it, and other threads may read it."""

    def __init__(self) -> None:
        self.polls_for_locks = False  # see sql/polling.py
        self.handler_seconds = 0.0
        self.own_seconds = 0.0  # of the page's read and the commit
        self.statements = 0
        self.statement_began: float | None = None  # while one is under way
        self.locking_since: float | None = None
        self.database: Database | None = None
        self.session: int | None = None  # on PostgreSQL, its server's process id

    def note_locks(self, database: Database, session: int | None) -> None:
        self.database, self.session, self.locking_since = database, session, time.monotonic()

    def locking_for(self) -> float:
        since = self.locking_since
        return time.monotonic() - since if since else 0.0

    @property
    def database_seconds(self) -> float:
        """Fanfold's own statements count only beside as much time of the handler's."""
        own, handler = self.own_seconds, self.handler_seconds
        return handler + (own if own >= _SCAN_SECONDS else min(own, handler))

    @contextmanager
    def statement(self, *, is_own: bool = False) -> Iterator[None]:
        """Count the time that it waits for the database."""
        self.statement_began = began = time.monotonic()
        own, everyones = time.thread_time(), time.process_time()
        try:
            yield
        finally:
            self.statement_began = None
            own, everyones = time.thread_time() - own, time.process_time() - everyones
            seconds = _waited(time.monotonic() - began, own, everyones)
            if is_own:
                self.own_seconds += seconds
            else:
                self.handler_seconds += seconds
                self.statements += 1


def _waited(seconds: float, own_cpu: float, process_cpu: float) -> float:
    """A statement's time, less this thread's work and its waits for the interpreter's lock.

    Those waits cannot be measured. They are next to nothing in a quiet process, and all of the
    other threads' time in one that is always busy.
    """
    busy = min(process_cpu / seconds, 1) if seconds else 0
    most = own_cpu * _RIVAL_THREADS + sys.getswitchinterval()
    return max(seconds - own_cpu - min((process_cpu - own_cpu) * busy**2, most), 0)
