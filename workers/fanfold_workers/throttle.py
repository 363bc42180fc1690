"""Keeps a shard to its job's `rate=`: rows are booked, fleet-wide, before a handler gets them."""

import threading
import time

from fanfold_shared.runtime.node import Node
from fanfold_shared.store import registry
from fanfold_shared.store.work.allowance import LONGEST_RATE_WAIT
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.executor import Step
from fanfold_workers.habits import Habits

_BOOKING_SECONDS = 0.05  # the usual burst that `rate=` lets through
_MOST_BOOKINGS_A_BATCH = 16
_BOOKINGS_IN_LINE = 3  # enough to keep the rate in use. Further slots are better off elsewhere.


class Throttle:
    def __init__(
        self, node: Node, claim: Claim, habits: Habits, rate: float, leaving: threading.Event
    ) -> None:
        self.booked = 0
        self._store = node.store
        self._claim = claim
        self._habits = habits
        self._rate = rate
        self._leaving = leaving
        self._needed = 0  # by a page whose whole groups came to more than was booked
        self._waited = 0.0  # for the last booking
        self._taken_until = 0.0

    @property
    def is_holding_back(self) -> bool:
        return time.monotonic() < self._taken_until

    @property
    def most_rows(self) -> int:
        seconds = _BOOKING_SECONDS * self._habits.bookings_a_batch
        return max(int(self._rate * seconds), 1)

    def book(self, offered: int) -> float | None:
        """Wait until the next batch may start, or else return how long to stay away."""
        if self._habits.has_groups and not self._needed:
            return None  # only a read tells how many rows to book
        rows = self._needed or min(offered, self._claim.rows_left or offered)
        self.booked = self._habits.take_credit(rows)
        if self.booked == rows:
            return None
        seconds = (rows - self.booked) / self._rate
        line = _BOOKINGS_IN_LINE * max(self.most_rows / self._rate, _BOOKING_SECONDS)
        # Later batches leave the line short enough for another run's first to get in.
        room = LONGEST_RATE_WAIT - _BOOKING_SECONDS * self._habits.bookings_a_batch
        patience = min(line, room) if self._claim.has_moved else LONGEST_RATE_WAIT
        wait = registry.reserve_rate(self._store, self._claim.row.job_id, seconds, patience)
        if wait > patience:
            self._habits.return_credit(self.booked)
            return wait - patience / 2
        self.booked, self._waited = rows, wait
        self._taken_until = time.monotonic() + wait + seconds if wait else 0
        return 0 if self._leaving.wait(wait) else None

    def after(self, step: Step) -> None:
        habits, taken = self._habits, step.reading.rows_taken() if step.reading else 0
        habits.return_credit(self.booked - taken)
        habits.has_groups |= step.unbooked_rows > 0
        # Where each call is slow, a few slots can use the rate only with larger batches.
        busy, stretch = step.busy_for(), habits.bookings_a_batch
        if self._waited > busy:
            habits.bookings_a_batch = max(stretch / 2, 1)
        elif self._waited < busy / 4 and self.most_rows <= taken < busy * self._rate:
            habits.bookings_a_batch = min(stretch * 2, _MOST_BOOKINGS_A_BATCH)
        self.booked, self._needed = 0, step.unbooked_rows
