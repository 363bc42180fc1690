"""How many threads and rows a run may have now. Every limit on a run is decided here.

A new kind of limit lowers `threads` in `Allowance.of`. Whoever queues shards, splits them or sizes
the fleet then follows it.
"""

import math
from typing import NamedTuple

from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.rows import RateBookings, RunLimits

# No thread waits longer than this for the rate. It hands its shard back instead.
LONGEST_RATE_WAIT = 1.0
# A batch books about 0.05 s of the rate. With more than that booked, a thread is already waiting.
_RATE_IS_TAKEN_SECONDS = 0.06


class Allowance(NamedTuple):
    """None stands for no limit."""

    threads: int | None
    rate: float | None  # rows a second
    rows: int | None  # a canary pauses once it has tried this many
    is_probing: bool  # nearly every row fails, so one row goes out now and then
    shares_threads: bool  # the job's other runs draw on the same `threads`
    has_own_rate: bool  # or else the job's other runs draw on the same `rate`

    @classmethod
    def of(cls, settings: JobSettings, run: RunLimits) -> "Allowance":
        is_probing = run.held_since is not None
        concurrency = settings.within_pace(run.concurrency or settings.concurrency)
        return cls(
            threads=1 if is_probing or run.row_limit else concurrency,
            rate=run.rate or settings.rate,
            rows=run.row_limit,
            is_probing=is_probing,
            # A probe goes out even while other runs use every thread, or it would never be tried.
            shares_threads=has_shared_threads(settings) and not (is_probing or run.concurrency),
            has_own_rate=run.rate is not None,
        )

    @property
    def may_claim_next(self) -> bool:
        """Whether a thread may go from one shard to the next without settling the run."""
        return not (self.is_probing or self.rows)

    def rate_wait(self, bookings: RateBookings, now: float) -> float:
        """The seconds until the rate has room for another row.

        What was booked at a lower rate is paid off at this one. One row at 0.001 a second is 1,000
        seconds, and 0.01 once the rate is raised to 100.
        """
        if self.rate is None:
            return 0.0
        return max(bookings.rate_at - now, 0.0) * min(bookings.booked_rate / self.rate, 1.0)

    def free_threads(self, active: int, rate_wait: float = 0, probe_wait: float = 0) -> float:
        """How many more of its work shards may be queued, beside those queued or running."""
        if rate_wait > LONGEST_RATE_WAIT or (self.is_probing and probe_wait > 0):
            return 0
        most = 1 if rate_wait > _RATE_IS_TAKEN_SECONDS else self.threads
        return math.inf if most is None else max(most - active, 0)

    def useful_threads(self, row_seconds: float | None) -> float:
        """How many threads it can keep busy. 50 rows a second of 0.1 s each need 5."""
        for_rate = self.rate * row_seconds if self.rate and row_seconds else math.inf
        return min(math.inf if self.threads is None else self.threads, for_rate)


def has_shared_threads(settings: JobSettings) -> bool:
    """Whether several of the job's runs may go at once under one `concurrency` or pace."""
    return settings.max_runs > 1 and settings.threads is not None
