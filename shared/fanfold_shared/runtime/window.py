"""`ctx.window`, which user code gets only once no more rows can be committed inside it.

A row is stamped before its transaction commits. So a window is *closed* when its end has passed,
the transactions that were open then have ended, and the replicas have what they wrote.
"""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from fanfold_shared.db import replicas, writers
from fanfold_shared.db.database import Database
from fanfold_shared.model.errors import Postponed

# For a stamp that was made just before its transaction began, or is rounded down to the second.
GRACE_SECONDS = 2.0
_SHORTEST_WAIT, _LONGEST_WAIT = 0.2, 2.0
_OWNERS_NAMED = 3


class Window(NamedTuple):
    """The stretch of time that a run answers for. `end` is the next run's `start`."""

    start: datetime
    end: datetime


class WindowNotClosed(Postponed):
    pass


class Closing:
    """One run's window, on its way to being closed."""

    def __init__(self, databases: Sequence[Database], end: datetime, what: str = "window") -> None:
        self._what = what
        self._databases = databases
        self._end = end
        self.is_closed = False
        self._deadline = end.timestamp() + GRACE_SECONDS
        self._replicas: list[Database] = []
        self._written: replicas.Positions | None = None  # once the writers have ended

    def require(self, words: Collection[str]) -> None:
        """Raises WindowNotClosed, which says what it waits for. `words` are the job's code's."""
        if self._written is None:
            named = self._databases[1:]  # the first is Fanfold's own, which it writes to
            self._replicas = [each for each in named if replicas.ask(each).is_replica]
            primaries = [each for each in self._databases if each not in self._replicas]
            for database in primaries:
                self._require_writers_ended(database, words)
            servers = map(replicas.ask, primaries if self._replicas else ())
            self._written = {log: at for each in servers for log, at in each.written.items()}
        for replica in self._replicas:
            if replicas.lacks(replica, self._written):
                why = f"Its {self._what} waits for the replica {replica} to catch up."
                raise WindowNotClosed(self._pause(replica), why)
        self.is_closed = True

    def _pause(self, database: Database) -> float:
        """A tenth of the time since the window's end, which is then the most that it adds."""
        late = writers.now_on(database) - self._deadline
        return min(max(late / 10, _SHORTEST_WAIT), _LONGEST_WAIT)

    def _require_writers_ended(self, database: Database, words: Collection[str]) -> None:
        if (early := self._deadline - writers.now_on(database)) >= 0:
            why = f"Its {self._what} ends at {self._end}, and is read {GRACE_SECONDS:g} s later."
            raise WindowNotClosed(early, why)
        if owners := writers.open_since(database, self._deadline, words):
            raise WindowNotClosed(
                self._pause(database),
                f"Its {self._what} waits for transactions on {database} that were open at its end: "
                f"{', '.join(owners[:_OWNERS_NAMED])}.",
            )
