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
_LEFT_ALONE_SECONDS = 60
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
        namesakes = {each for each in others if each.url.database == primary.url.database}
        self._others = dict.fromkeys(namesakes - {primary}, 0.0)  # and when to ask each
        self._pending: deque[tuple[float, Positions]] = deque(
            maxlen=10_000
        )  # what was written, and by when

    def seconds(self) -> float:
        streamed = None
        if self._primary.is_postgres:
            with self._primary.reading() as connection:
                streamed = connection.scalar(_STREAMING)
        if streamed is None and not self._others:
            self._pending.clear()
            return 0.0
        now, written = time.monotonic(), replicas.ask(self._primary).written
        replayed = self._of_others(written)
        if streamed is not None:
            replayed.append(dict.fromkeys(written, int(streamed)))
        pending = self._pending
        if pending and now - pending[-1][0] > _LEFT_ALONE_SECONDS:  # no job has looked since
            pending.clear()
        pending.append((now, written))
        while pending and not any(_lacks(each, pending[0][1]) for each in replayed):
            pending.popleft()
        seconds = now - pending[0][0] if pending else 0.0
        return seconds if seconds < _HOPELESS_SECONDS else 0.0

    def _of_others(self, written: Positions) -> list[Positions]:
        """One that is down, or is no replica of this database, is left alone for a while."""
        replayed = []
        for other, ask_at in self._others.items():
            if time.monotonic() >= ask_at:
                self._others[other] = time.monotonic() + _LEFT_ALONE_SECONDS
                with suppress(Unreachable, exc.DBAPIError):
                    if (positions := replicas.ask(other).replayed).keys() & written.keys():
                        replayed.append(positions)
                        self._others[other] = 0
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
