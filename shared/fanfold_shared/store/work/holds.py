"""Tells in a run's story what has held it back.

A pace or a rest can come and go every second, so each is told only the first time.
"""

from typing import Literal

from sqlalchemy import update

from fanfold_shared.model import lanes
from fanfold_shared.model.rows import RunRow
from fanfold_shared.store import events
from fanfold_shared.store.core import Change
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.schema import runs

Hold = Literal["hours", "rest", "load", "locks", "replica", "open_writers"]

PACE_CAUSES = {
    "load": "more have not made the database quicker",
    "locks": "its batches have met deadlocks",
    "replica": "a replica lags",
}


def notice(change: Change, job: LockedJob, run: RunRow) -> None:
    """For each of the sweeper's visits. It reads nothing, and writes only when there is news."""
    settings, told = job.settings, run.holds or []
    if run.hook:
        return
    if settings.closed_until(job.now, run.zone):
        tell(change, run, "hours", f"Held back, as it works only during {settings.during}.")
    elif "hours" in told:
        _write(change, run, [hold for hold in told if hold != "hours"])
        events.of_run(change, run, "released", "Went on, as its hours began.")
    elif job.row.rest_until > job.now and not settings.during:
        tell(change, run, "rest", "First held back because RetryAfter asked for a rest.")
    elif (pace := settings.pace) and pace.cause not in told:
        fleet = change.store.fleet(change.connection)
        threads = fleet.threads(lanes.for_shard("work", run.queue, run.home))
        if pace.threads < min(threads, run.concurrency or settings.concurrency or threads):
            why = f"First held back to fewer threads, as {PACE_CAUSES[pace.cause]}."
            tell(change, run, pace.cause, why)


def tell(change: Change, run: RunRow, hold: Hold, message: str) -> None:
    if hold not in (told := run.holds or []):
        _write(change, run, [*told, hold])
        events.of_run(change, run, "held", message)


def _write(change: Change, run: RunRow, holds: list[str]) -> None:
    change.execute(update(runs).filter_by(id=run.id).values(holds=holds))
