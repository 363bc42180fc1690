"""What the end of a run means for schedules: Delay, After, and the breaker."""

from datetime import UTC, datetime

from sqlalchemy import bindparam, select, update

from fanfold_shared.model.rows import RunRow
from fanfold_shared.schedules.behind import ABSENCE_SECONDS, ABSENT, PAUSED
from fanfold_shared.store import alerts, events, registry
from fanfold_shared.store.core import WAKE, Change
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.scheduling.backlog import Backlog, has_run, open_runs
from fanfold_shared.store.scheduling.windows import Span
from fanfold_shared.store.schema import jobs, runs

# The ticker starts a follower's run, since it knows whether any process still has the job.
_WAITS_FOR_TICKER = {
    "waits_for": "ticker",
    "reason": "Waits for a ticker, and for a process that has the job's code.",
    "wake_at": None,
}

_FOLLOWERS = (
    select(jobs.c.id, jobs.c.definition, jobs.c.overrides)
    .where(jobs.c.namespace == bindparam("namespace"))
    .where(jobs.c.follows.in_([bindparam("name"), registry.SEVERAL]))
    .order_by(jobs.c.name)
)


def of_run(change: Change, job: LockedJob, run: RunRow, state: str) -> None:
    """Called in the transaction that gives the run its final state."""
    _start_delay(change, job, run)
    if state == "failed" and run.origin == "schedule":
        _count_failure(change, job, run)
    elif state == "succeeded":
        if job.row.failures:
            registry.write(change, job.id, failures=0)
        this = {"namespace": run.namespace, "name": job.name}
        for follower in change.execute(_FOLLOWERS, this).all():
            first, *others = registry.upstream_of(follower.definition | follower.overrides)
            if job.name == first:
                _follow(change, registry.lock(change, follower.id), run, bool(others))
            elif job.name in others:  # the ticker lets go the runs that waited for this one
                registry.write(change, follower.id, due_at=0)
                change.notifications.add(WAKE)


def _start_delay(change: Change, job: LockedJob, run: RunRow) -> None:
    spec = job.row.followed
    if spec and spec["kind"] == "delay" and (run.started_at or job.row.next_slot is None):
        slot = datetime.fromtimestamp(job.now + spec["pause"], UTC)
        # A change of schedule may be waiting for a ticker, which must still come at once.
        due_at = slot.timestamp() if job.settings.schedule == spec else 0
        registry.write(change, job.id, next_slot=slot, due_at=due_at)
        change.notifications.add(WAKE)


def _count_failure(change: Change, job: LockedJob, run: RunRow) -> None:
    change.execute(update(runs).filter_by(id=run.id).values(failures=run.failures + 1))
    if run.failures:  # it was retried, and has been counted
        return
    failures, limit = job.row.failures + 1, job.settings.pause_after_failures
    registry.write(change, job.id, failures=failures)
    if limit and failures >= limit and not job.settings.paused:
        why = f"after {failures} failed run{'s' * (failures > 1)}"
        registry.revise(change, job, job.row.definition, job.row.overrides | {"paused": why})
        events.record(change, "paused", f"Paused the schedule {why}.", job_id=job.id)
        cure = f"Go on with: fanfold schedule {job.name} --resume"
        alerts.record(change, "breaker", job.name, run.id, f"The schedule is paused {why}. {cure}")


def _follow(change: Change, job: LockedJob, run: RunRow, has_others: bool) -> None:
    """Give the job a run with the slot and window of the one that has succeeded."""
    unfinished = open_runs(change, [job.id])[job.id]
    is_awaiting = any(each.origin == "manual" and each.waits_for for each in unfinished)
    if has_others and run.origin == "manual" and is_awaiting:  # that run stands for this one too
        return
    backlog = Backlog(change, job, unfinished, run.zone)
    slot, row, window = run.scheduled_for, job.row, Span(run.window_start, run.window_end)
    if run.origin == "schedule":
        backlog.covered_upto = row.covered_upto or window.start
    if job.settings.paused:
        backlog.record([slot], PAUSED)
    elif row.absent_since and job.now - row.absent_since > ABSENCE_SECONDS:
        backlog.record([slot], ABSENT)
    elif run.origin == "schedule" and (row.covered_upto is None or slot > row.covered_upto):
        backlog.offer([slot], job.settings.behind or "all", False, **_WAITS_FOR_TICKER)
    elif run.slot is None:  # a rerun or a manual run, which does its window again
        is_first = run.origin != "manual" and not has_run(change.connection, job.id, slot)
        times = {"scheduled_for": slot, "slot": slot if is_first else None, **window.as_columns()}
        backlog.add_run(origin=run.origin, **times, **_WAITS_FOR_TICKER)
    elif not has_run(
        change.connection, job.id, slot
    ):  # asked for, or retried, so never merged or dropped
        origin = "slot" if run.origin == "schedule" else run.origin
        backlog.add_out_of_turn(slot, window, origin=origin, **_WAITS_FOR_TICKER)
    backlog.save(due_at=0)
    change.notifications.add(WAKE)
