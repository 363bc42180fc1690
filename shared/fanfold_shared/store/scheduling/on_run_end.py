"""What the end of a run means for schedules: Delay, After, and the breaker."""

from datetime import UTC, datetime

from sqlalchemy import bindparam, select

from fanfold_shared.schedules.behind import ABSENCE_SECONDS, ABSENT, PAUSED
from fanfold_shared.store import alerts, registry
from fanfold_shared.store.core import WAKE, Change, Record
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.scheduling import backlog
from fanfold_shared.store.scheduling.backlog import Backlog
from fanfold_shared.store.schema import jobs

# The ticker starts a follower's run, since it knows whether any process still has the job.
HELD = "Waits for a ticker, and for a process that has the job's code."
_HELD_SECONDS = 365 * 86_400.0

_FOLLOWERS = (
    select(jobs.c.id)
    .where(jobs.c.namespace == bindparam("namespace"), jobs.c.follows == bindparam("name"))
    .order_by(jobs.c.name)
)


def of_run(change: Change, job: LockedJob, run: Record, state: str) -> None:
    """Called in the transaction that gives the run its final state."""
    _start_delay(change, job, run)
    if state == "failed" and run.origin == "schedule":
        _count_failure(change, job, run)
    elif state == "succeeded":
        if job.row.failures:
            registry.write(change, job.id, failures=0)
        this = {"namespace": run.namespace, "name": job.name}
        for follower_id in change.execute(_FOLLOWERS, this).scalars().all():
            _follow(change, registry.lock(change, follower_id), run)


def _start_delay(change: Change, job: LockedJob, run: Record) -> None:
    spec = job.row.followed
    if spec and spec["kind"] == "delay" and (run.started_at or job.row.next_slot is None):
        slot = datetime.fromtimestamp(job.now + spec["pause"], UTC)
        # A change of schedule may be waiting for a ticker, which must still come at once.
        due_at = slot.timestamp() if job.settings.schedule == spec else 0
        registry.write(change, job.id, next_slot=slot, due_at=due_at)
        change.nudges.add(WAKE)


def _count_failure(change: Change, job: LockedJob, run: Record) -> None:
    failures, limit = job.row.failures + 1, job.settings.pause_after_failures
    registry.write(change, job.id, failures=failures)
    if limit and failures >= limit and not job.settings.paused:
        why = f"after {failures} failed run{'s' * (failures > 1)}"
        registry.revise(change, job, job.row.definition, job.row.overrides | {"paused": why})
        cure = f"Go on with: fanfold schedule {job.name} --resume"
        alerts.record(change, "breaker", job.name, run.id, f"The schedule is paused {why}. {cure}")


def _follow(change: Change, job: LockedJob, run: Record) -> None:
    """Give the job a run with the slot and window of the one that has succeeded."""
    line = Backlog(change, job, backlog.open_runs(change, [job.id])[job.id], run.zone)
    slot, row = run.scheduled_for, job.row
    held = {
        "window_start": run.window_start,
        "window_end": run.window_end,
        "reason": HELD,
        "start_at": job.now + _HELD_SECONDS,
        "wake_at": None,
    }
    if job.settings.paused:
        line.record([slot], PAUSED)
    elif row.absent_since and job.now - row.absent_since > ABSENCE_SECONDS:
        line.record([slot], ABSENT)
    elif run.origin == "schedule" and (row.covered_upto is None or slot > row.covered_upto):
        line.offer([slot], job.settings.behind or "all", False, **held)
    else:
        # Someone asked for this run, or it is out of order, so it is never merged or dropped.
        is_used = run.origin == "manual" or backlog.user_of(change, job.id, slot)
        if run.slot is None or not is_used:  # only a rerun runs a follower's slot again
            origin = "slot" if run.origin == "schedule" else run.origin
            line.add_run(origin=origin, scheduled_for=slot, slot=None if is_used else slot, **held)
    registry.write(change, job.id, due_at=0, **line.updates)
    change.nudges.add(WAKE)
