"""Keeps a shard to its run's `rate`: rows are booked, fleet-wide, before a handler gets them."""

import threading
import time
from typing import NamedTuple

from fanfold_shared.model.allowance import LONGEST_RATE_WAIT
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import allowance
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.estimates import Estimates
from fanfold_workers.sizing import Cost

# At 200 rows a second a batch has 10 rows, which is then the largest burst that a service sees.
_BOOKING_SECONDS = 0.05
_LONGEST_BOOKING_SECONDS = 0.8 * LONGEST_RATE_WAIT
_BOOKINGS_IN_LINE = 3  # enough to keep the rate in use. Further threads are better off elsewhere.


class Away(NamedTuple):
    """The shard should give up its thread, and come back after so long."""

    seconds: float


class Throttle:
    def __init__(
        self, store: Store, estimates: Estimates, rate: float, leaving: threading.Event
    ) -> None:
        self.booked = 0
        self._store = store
        self._estimates = estimates
        self._rate = rate
        self._leaving = leaving
        self._needed = 0  # by a page whose whole groups came to more than was booked
        self._taken_until = 0.0

    @property
    def is_limiting(self) -> bool:
        """Whether the rate is used up, so that more threads would only wait for it."""
        return time.monotonic() < self._taken_until

    def most_rows(self, cost: Cost) -> int:
        return max(int(self._rate * _booking_seconds(cost)), 1)

    def book(self, claim: Claim, offered: int, cost: Cost) -> Away | None:
        """Wait until the next batch may start, unless that would take too long."""
        if self._estimates.has_large_groups and not self._needed:
            return None  # only a read tells how many rows to book
        rows = self._needed or min(offered, claim.rows_left or offered)
        self.booked = self._estimates.take_unused_rate(rows)
        if not (missing := rows - self.booked):
            return None
        patience, seconds = LONGEST_RATE_WAIT, _booking_seconds(cost)
        if claim.has_moved:  # it leaves the line short enough for another run's first batch
            line = _BOOKINGS_IN_LINE * max(seconds, 1 / self._rate)
            patience = min(line, LONGEST_RATE_WAIT - seconds)
        is_granted, wait = allowance.book_rate(self._store, claim, missing, patience)
        if not is_granted:
            self._estimates.return_unused_rate(self.booked)
            return Away(wait)
        self.booked = rows
        self._taken_until = time.monotonic() + wait + missing / self._rate if wait else 0
        return Away(0) if self._leaving.wait(wait) else None

    def after_batch(self, rows_taken: int, unbooked_rows: int) -> None:
        self._estimates.return_unused_rate(self.booked - rows_taken)
        self._estimates.has_large_groups |= unbooked_rows > 0
        self.booked, self._needed = 0, unbooked_rows


def _booking_seconds(cost: Cost) -> float:
    """If each call takes 0.2 s whatever its rows, it needs 0.2 s of rows to keep up the rate."""
    fixed = cost.fixed if cost.is_fitted else 0
    return min(max(_BOOKING_SECONDS, fixed), _LONGEST_BOOKING_SECONDS)
