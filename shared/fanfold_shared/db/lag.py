"""Measures how far a database's replicas are behind it."""

import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress

from sqlalchemy import exc, text

from fanfold_shared.db import replicas
from fanfold_shared.db.database import Database
from fanfold_shared.db.replicas import Positions
from fanfold_shared.model.errors import Unreachable

# A replica that is further behind is delayed on purpose, or broken. Waiting would help neither.
_HOPELESS_SECONDS = 600
_STREAMING = text(f"""
    SELECT min(replay_lsn) - '0/0' FROM pg_stat_replication
    WHERE state = 'streaming' AND coalesce(replay_lag, '0') < '{_HOPELESS_SECONDS} s'
""")
_HIDDEN = text("SELECT current_user FROM pg_stat_replication WHERE state IS NULL LIMIT 1")


class Lag:
    """The age of the oldest change that some replica lacks.

    It sees the replicas among the app's own databases, and those that PostgreSQL lists.
    """

    def __init__(self, primary: Database, others: Collection[Database]) -> None:
        self._primary = primary
        self._others = [each for each in others if each is not primary and not each.is_sqlite]
        self._pending: deque[tuple[float, Positions]] = deque()  # what was written, and by when

    def seconds(self) -> float:
        if not (self._primary.is_postgres or self._others):
            return 0.0
        now, written = time.monotonic(), replicas.ask(self._primary).written
        replayed = self._replayed(written)
        pending = self._pending
        pending.append((now, written))
        while pending and not any(_lacks(each, pending[0][1]) for each in replayed):
            pending.popleft()
        if pending and now - pending[0][0] > _HOPELESS_SECONDS:
            del self._pending[-1]
            return 0.0
        return now - pending[0][0] if pending else 0.0

    def _replayed(self, written: Positions) -> list[Positions]:
        replayed: list[Positions] = []
        if self._primary.is_postgres:
            with self._primary.reading() as connection:
                if (position := connection.scalar(_STREAMING)) is not None:
                    replayed.append(dict.fromkeys(written, int(position)))
        for other in self._others.copy():
            positions: Positions = {}
            with suppress(Unreachable, exc.DBAPIError):
                positions = replicas.ask(other).replayed
            if positions.keys() & written.keys():
                replayed.append(positions)
            else:
                self._others.remove(other)
        return replayed


def _lacks(replayed: Positions, written: Positions) -> bool:
    return any(replayed[log] < written[log] for log in replayed.keys() & written.keys())


def missing_grant(database: Database) -> str | None:
    """The statement that would let this user see the lag of the replicas that the server has."""
    if not database.is_postgres:
        return None
    with database.reading() as connection:
        user = connection.scalar(_HIDDEN)
        quote = connection.dialect.identifier_preparer.quote
    return f"GRANT pg_read_all_stats TO {quote(user)}" if user else None
