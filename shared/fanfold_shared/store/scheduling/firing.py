"""The ticker's transaction: it fires a job's due slots, and moves the job on past them.

One firing goes: `ticker` finds a due job, `due_slots` lists its slots as a `Tick`, `apply` here
locks the job and checks that the tick still holds, and `Backlog` writes the runs.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Double, bindparam, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.rows import JobRow, RunRow
from fanfold_shared.schedules import Spec
from fanfold_shared.schedules import behind as policy
from fanfold_shared.schedules.slots import SAME_DAY_WITHIN, Period
from fanfold_shared.schedules.zones import find_zone
from fanfold_shared.store import alerts, registry
from fanfold_shared.store.core import Change, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.scheduling import upstream, windows
from fanfold_shared.store.scheduling.backlog import Backlog, has_run, open_runs
from fanfold_shared.store.scheduling.windows import Span
from fanfold_shared.store.schema import jobs
from fanfold_shared.store.work import control, settle

BATCH = 25
_BROKEN_SECONDS = 10.0
_LONGEST_ABSENT_SECONDS = 600.0

_DUE = (
    select(jobs, NOW.label("now"))
    .where(jobs.c.namespace == bindparam("namespace"))
    # As a subquery the clock is read once, which lets PostgreSQL use the index.
    .where(jobs.c.due_at <= select(NOW + bindparam("ahead", type_=Double)).scalar_subquery())
    .order_by(jobs.c.due_at)
    .limit(BATCH)
)
_NAMED = jobs.c.name.in_(bindparam("names", expanding=True))
_DUE_AMONG, _DUE_EXCEPT = _DUE.where(_NAMED), _DUE.where(~_NAMED)
_LOCK = (
    select(jobs, NOW.label("now"))
    .where(jobs.c.id.in_(bindparam("ids", expanding=True)))
    .with_for_update(skip_locked=True)
)
# What a tick is worked out from. If another process has changed any of it, the tick is void.
_SCHEDULE = ("definition", "overrides", "followed", "last_slot", "next_slot")
_PREMISES = (*_SCHEDULE, "due_at")


@dataclass(frozen=True)
class Tick:
    """What to do about one job, worked out from its row before it is locked."""

    row: JobRow
    followed: Spec | None = None  # the schedule that gave the slots
    slots: Sequence[datetime] = ()  # those that are due
    behind: str = "all"
    last_slot: datetime | None = None
    next_slot: datetime | None = None
    window_start: datetime | None = None  # for the job's very first run
    has_more: bool = False  # further slots are due already
    look_again: bool = False  # at once, for a new schedule to take over
    is_absent: bool = False  # no live process has the job
    is_dropped: bool = False  # the slots are owed by a schedule that has been removed
    has_unknown: bool = False  # more may be owed, by code that is gone
    first_period: Period | None = None  # of its first slot, if the schedule may be new
    passed_slot: datetime | None = None  # a new schedule's, on a date that has yet to run
    problem: str | None = None


def still_holds(tick: Tick, row: JobRow) -> bool:
    """Whether a tick that was worked out a while ago fits the job's row as it is now."""
    return all(getattr(row, name) == getattr(tick.row, name) for name in _SCHEDULE)


def due(
    store: Store, ahead: float, among: Collection[str] = (), but: Collection[str] = ()
) -> list[JobRow]:
    """The jobs to look at now or within `ahead` seconds, soonest first."""
    query = _DUE_AMONG if among else _DUE_EXCEPT if but else _DUE
    values = {"namespace": store.namespace, "ahead": ahead, "names": list(among or but)}
    with store.reading() as connection:
        return list(connection.execute(query, values))


def look_again(store: Store, names: Collection[str]) -> None:
    with store.change() as change:
        again = update(jobs).where(jobs.c.namespace == store.namespace, _NAMED).values(due_at=0)
        change.execute(again, {"names": list(names)})


def apply(store: Store, ticks: Sequence[Tick], patience: float) -> list[str]:
    """Returns the jobs that were locked. A slot that waits `patience` seconds raises an alert."""
    by_id = {tick.row.id: tick for tick in ticks}
    with store.change() as change:
        rows = change.execute(_LOCK, {"ids": list(by_id)}).all()
        unfinished = open_runs(change, by_id)
        for row in rows:
            tick, job = by_id.pop(row.id), registry.locked(row)
            if all(getattr(row, name) == getattr(tick.row, name) for name in _PREMISES):
                _apply(change, job, tick, unfinished[job.id], patience)
    return [tick.row.name for tick in by_id.values()]


def _apply(
    change: Change, job: LockedJob, tick: Tick, unfinished: list[RunRow], patience: float
) -> None:
    row = job.row
    is_removed = bool(row.absent_since and job.now - row.absent_since > policy.ABSENCE_SECONDS)
    followers = [run for run in unfinished if run.waits_for in ("ticker", "jobs")]
    if followers and (is_removed or not tick.is_absent):
        job = _skip(change, job, followers) if is_removed else _release(change, job, followers)
        row = job.row
        unfinished = open_runs(change, [job.id])[job.id]
    if tick.is_absent:
        since = row.absent_since or job.now
        wait = min(1 + (job.now - since) / 10, _LONGEST_ABSENT_SECONDS)
        return registry.write(change, job.id, absent_since=since, due_at=job.now + wait)
    if tick.problem and not row.problem:
        alerts.record(change, "schedule", job.name, None, tick.problem)
    # A job that has never run owes nothing for the past.
    if tick.passed_slot and has_run(change.connection, job.id, row.covered_upto):
        tick = replace(tick, next_slot=tick.passed_slot)

    zone = (row.followed or tick.followed or {}).get("tz", "UTC")
    backlog = Backlog(change, job, unfinished, zone)
    backlog.covered_upto = row.covered_upto or tick.window_start
    is_delay = (tick.followed or {}).get("kind") == "delay"
    if is_delay:
        if tick.slots and not backlog.unfinished:  # or else the end of that run sets the next slot
            backlog.offer(tick.slots, "all", False)
    elif is_removed:
        backlog.record(tick.slots, policy.ABSENT)
    elif tick.is_dropped:
        backlog.record(tick.slots, policy.REMOVED)
    else:
        _fire(change, job, tick, backlog, patience)
    if tick.has_unknown:
        backlog.record([datetime.fromtimestamp(job.now, UTC)], policy.UNKNOWN)
    due_times = [tick.next_slot.timestamp()] if tick.next_slot else []
    if backlog.added or backlog.waiting or followers:
        if job.settings.behind == "replace" and (backlog.added or backlog.waiting):
            _make_room(change, job, backlog)
        settle.admit(change, job)
        if backlog.added > backlog.room or backlog.waiting:
            due_times.append(_report_overdue(change, job, backlog, patience))
    if tick.problem:
        due_times = [job.now + _BROKEN_SECONDS]
    elif tick.look_again:
        due_times = [job.now]
    elif job.settings.paused and is_delay:
        due_times = []  # resuming it calls the ticker back
    values: dict[str, Any] = {
        "last_slot": tick.last_slot,
        "next_slot": tick.next_slot,
        # A long catch-up goes to the back of the queue, so that other jobs fire meanwhile.
        "due_at": (job.now if tick.has_more else min(due_times, default=None)),
        "absent_since": row.absent_since if is_removed and tick.has_more else None,
        "problem": tick.problem,
    }
    if tick.followed != row.followed:
        values["followed"] = tick.followed
    backlog.save(**values)


def _fire(change: Change, job: LockedJob, tick: Tick, backlog: Backlog, patience: float) -> None:
    slots = tick.slots
    if _repeats_day(change, job, tick):
        backlog.record(slots[:1], policy.SAME_DAY)
        slots = slots[1:]
    resumed_at = float("inf") if job.settings.paused else job.row.resumed_at or 0
    paused = bisect_right(slots, resumed_at, key=datetime.timestamp)
    backlog.record(slots[:paused], policy.PAUSED)
    if not (slots := slots[paused:]):
        return
    if tick.has_more and tick.behind != "all":
        return backlog.record(slots, policy.MISSED if tick.behind == "skip" else policy.MERGED)
    is_late = job.now - slots[-1].timestamp() > policy.LATE_SECONDS
    verdict = backlog.offer(slots, tick.behind, is_late)
    if verdict.reason == policy.BUSY:
        _report_skipping(change, job, backlog, patience)


def _repeats_day(change: Change, job: LockedJob, tick: Tick) -> bool:
    """Moving a nightly job from 02:00 to 03:30, at 03:00, must not pay for that night again."""
    period = tick.first_period
    if period is None or not period.is_daily_or_slower:
        return False
    days = Span(period.slot - SAME_DAY_WITHIN, period.slot + SAME_DAY_WITHIN)
    return any(
        period.is_same_day_as(Period(run.window_start, run.slot, find_zone(run.zone)))
        for run in windows.runs_near(change.connection, job.id, days)
        if run.slot != period.slot
    )


def _report_skipping(change: Change, job: LockedJob, backlog: Backlog, patience: float) -> None:
    """Skipping is what was asked for, but not behind a run that may never end."""
    assert backlog.record_id
    record, blocker = settle.read_run(change, backlog.record_id), backlog.unfinished[0]
    if not record.alerted_at and job.now - blocker.created_at >= patience:
        news = f"Slots are being skipped, since run {blocker.id} is still {blocker.state}."
        alerts.record(change, "overdue", job.name, blocker.id, news)
        settle.write_run(change, record.id, alerted_at=job.now)


def _release(change: Change, job: LockedJob, followers: list[RunRow]) -> LockedJob:
    """Now that a process has the code of an `After` job, start the runs that await no job."""
    for run in followers:
        is_joined = job.row.follows == registry.SEVERAL
        if is_joined and (names := upstream.awaited(change.connection, job.row, run)):
            why = f"Waits for {' and '.join(names)} to succeed for the same period."
            settle.write_run(change, run.id, waits_for="jobs", reason=why)
            continue
        start_at = windows.earliest_start(job.settings, job.now, run.window_end)
        free = {"waits_for": None, "reason": None, "start_at": start_at, "wake_at": start_at}
        settle.write_run(change, run.id, **free)
    return job


def _skip(change: Change, job: LockedJob, followers: list[RunRow]) -> LockedJob:
    """Give up the runs of an `After` job whose code is gone. Its next run gets their time."""
    skipped = {"state": "skipped", "reason": policy.ABSENT, "waits_for": None, "slot": None}
    for run in followers:
        settle.write_run(change, run.id, **skipped, ended_at=job.now, window_end=run.window_start)
    if starts := [run.window_start for run in followers if run.origin == "schedule"]:
        registry.write(change, job.id, covered_upto=min(starts))
    return registry.lock(change, job.id)


def _make_room(change: Change, job: LockedJob, backlog: Backlog) -> None:
    """Cancel the oldest scheduled runs. One that somebody asked for is never replaced."""
    going = [run for run in backlog.unfinished if run.started_at and run.origin == "schedule"]
    for run in going[: max(backlog.added - backlog.room, 0)]:
        control.cancel_locked(change, job, settle.read_run(change, run.id))
        settle.write_run(change, run.id, reason="Replaced by the run of a later slot.")
        if job.settings.reads_window:
            news = f"Run {run.id} was replaced, and no other run does the rest of its window."
            cure = f'Use `fanfold retry {run.id}`, and behind="merge".'
            alerts.record(change, "overdue", job.name, run.id, f"{news} {cure}")


def _report_overdue(change: Change, job: LockedJob, backlog: Backlog, patience: float) -> float:
    """Alert once for a slot that cannot start, and return when to look again."""
    if not backlog.waiting or backlog.waiting[0].alerted_at:
        return job.now + patience
    run = backlog.waiting[0]
    if job.now < run.created_at + patience:
        return float(run.created_at + patience)
    ahead = [f"run {each.id} is {each.state}" for each in backlog.unfinished if each.started_at]
    if ahead and settle.read_run(change, run.id).state == "waiting":
        news = f"Run {run.id} has waited {job.now - run.created_at:,.0f} s to start"
        alerts.record(change, "overdue", job.name, run.id, f"{news}: {', '.join(ahead[:3])}.")
        settle.write_run(change, run.id, alerted_at=job.now)
    return job.now + patience


def report(store: Store, job_id: int, kind: str, problem: str) -> None:
    """Say, once, why a job's schedule cannot fire."""
    with store.change() as change:
        job = registry.try_lock(change, job_id)
        if job and not job.row.problem:
            registry.write(change, job_id, problem=problem)
            alerts.record(change, kind, job.name, None, problem)
