"""Keeps a batch from holding its locks for long, and has it be the one that loses a deadlock.

Most batches need only the first two steps, which ask the database nothing.

1. A batch gets as many rows as it can write in a tenth of a second.
2. A loop that has held locks for that long is cut short.
3. A batch that cannot be cut, and is overdue, is rolled back if anyone waits for it.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from fanfold_shared.db import lock_waits
from fanfold_shared.db.lock_waits import Standing
from fanfold_shared.runtime.loop import in_background
from fanfold_workers.attempt import Attempt
from fanfold_workers.sizing import BATCH_SECONDS, Cost
from fanfold_workers.unit_of_work import Deadlock, GaveWay

HOLD_SECONDS = 0.1
GLANCE_SECONDS = 0.05


def hold_seconds(holding: Cost) -> float:
    """How long a batch's rows may keep it locking. `holding` is the time that batches have held."""
    return max(HOLD_SECONDS, 4 * holding.fixed)  # or the commits would take most of its time


def most_rows(holding: Cost) -> float:
    if not holding.latest or holding.latest.seconds < HOLD_SECONDS / 4:
        return math.inf  # so short a time is mostly noise
    return max(hold_seconds(holding) / holding.per_row, 1 if holding.is_fitted else 2)


class LockWatch:
    """Over one attempt. The shard's thread calls `glance`, and is woken when it should again."""

    def __init__(self, attempt: Attempt, holding: Cost, wake: Callable[[], object]) -> None:
        self._attempt = attempt
        self._cut_after = min(hold_seconds(holding), BATCH_SECONDS)
        self._overdue_after = holding.fixed + hold_seconds(holding) + GLANCE_SECONDS
        self._wake = wake
        self._answer: Future[Standing] | None = None

    def glance(self) -> float:
        """Returns the seconds until the next glance."""
        attempt, footprint = self._attempt, self._attempt.transaction.footprint
        if not (held := footprint.locking_for()):
            return HOLD_SECONDS
        if held > self._cut_after and (batch := attempt.last_batch()):
            # Time before the loop is no reason to give the loop fewer rows.
            looping = time.monotonic() - (batch.cuttable_since or math.inf)
            if looping > self._cut_after or batch.rows_before:
                batch.cut_short()
        began = footprint.statement_began
        may_be_blocked = began is not None and time.monotonic() - began > GLANCE_SECONDS
        could_be_shorter = min(held, attempt.beyond_cutting_for()) > self._overdue_after
        if (database := footprint.database) is None or database.is_sqlite:  # it shows no waiters
            return GLANCE_SECONDS
        if self._answer is None:
            if could_be_shorter or (may_be_blocked and database.is_postgres):
                self._ask(partial(lock_waits.look, database, footprint.session))
        elif self._answer.done():
            standing = Standing() if self._answer.exception() else self._answer.result()
            self._answer = None
            if standing.is_deadlocked:
                attempt.let_go(Deadlock())
            elif standing.is_awaited and could_be_shorter:
                attempt.let_go(GaveWay("Another session was waiting for the batch's locks."))
        return GLANCE_SECONDS

    def _ask(self, look: Callable[[], Standing]) -> None:
        # On a thread, since this one must still enforce `timeout` if the database hangs.
        self._answer = in_background(look, "lock-watch")
        self._answer.add_done_callback(lambda _: self._wake())
