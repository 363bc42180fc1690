"""The ticker's transaction: it fires a job's due slots, and moves the job on past them."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Double, bindparam, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.schedules import Spec, zone_of
from fanfold_shared.schedules import behind as policy
from fanfold_shared.schedules.zones import find_zone
from fanfold_shared.store import alerts, registry
from fanfold_shared.store.core import LEASE_SECONDS, Change, Record, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.scheduling import backlog
from fanfold_shared.store.scheduling.backlog import Backlog
from fanfold_shared.store.scheduling.on_run_end import HELD
from fanfold_shared.store.schema import jobs, nodes, runs
from fanfold_shared.store.work import control, settle

BATCH = 25
_LIKE_PERIODS = 5  # a weekend is like a day, and a week is not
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
_LIVE = select(nodes.c.id, nodes.c.roles).where(
    nodes.c.namespace == bindparam("namespace"), nodes.c.seen_at > NOW - LEASE_SECONDS
)
# What a tick is worked out from. If another process has changed any of it, the tick is void.
_SCHEDULE = ("definition", "overrides", "followed", "last_slot", "next_slot")
_PREMISES = (*_SCHEDULE, "due_at")


@dataclass(frozen=True)
class Tick:
    """What to do about one job, worked out from its row before it is locked."""

    row: Record
    followed: Spec | None = None
    slots: Sequence[datetime] = ()
    behind: str = "all"
    last_slot: datetime | None = None
    next_slot: datetime | None = None
    window_start: datetime | None = None  # for the job's very first run
    has_more: bool = False  # further slots are due already
    look_again: bool = False  # at once, for a new schedule to take over
    is_absent: bool = False
    is_dropped: bool = False  # the slots are owed by a schedule that has been removed
    has_unknown: bool = False  # more may be owed, by code that is gone
    first_period: timedelta | None = None  # of its first slot, if the schedule may be new
    passed_slot: datetime | None = None  # a new schedule's, on a date that has yet to run
    problem: str | None = None


def still_holds(tick: Tick, row: Record) -> bool:
    """Whether a tick that was worked out a while ago fits the job's row as it is now."""
    return all(getattr(row, name) == getattr(tick.row, name) for name in _SCHEDULE)


def due(
    store: Store, ahead: float, among: Collection[str] = (), but: Collection[str] = ()
) -> list[Record]:
    """The jobs to look at now or within `ahead` seconds, soonest first."""
    query = _DUE_AMONG if among else _DUE_EXCEPT if but else _DUE
    values = {"namespace": store.namespace, "ahead": ahead, "names": list(among or but)}
    with store.reading() as connection:
        return list(connection.execute(query, values))


def look_again(store: Store, names: Collection[str]) -> None:
    with store.change() as change:
        again = update(jobs).where(jobs.c.namespace == store.namespace, _NAMED).values(due_at=0)
        change.execute(again, {"names": list(names)})


def code_by_node(store: Store, known: dict[str, frozenset[str]]) -> dict[str, frozenset[str]]:
    """The jobs that each member of the fleet has. Only those not `known` are read."""
    with store.reading() as connection:
        live = connection.execute(_LIVE, {"namespace": store.namespace})
        members = {node.id for node in live if node.roles != ["embedded"]}
        code = {node: known[node] for node in members & known.keys()}
        if new := members - known.keys():
            query = select(nodes.c.id, nodes.c.jobs).where(nodes.c.id.in_(new))
            code |= {node.id: frozenset(node.jobs) for node in connection.execute(query)}
        return code


def apply(store: Store, ticks: Sequence[Tick], patience: float) -> list[str]:
    """Returns the jobs that were locked. A slot that waits `patience` seconds raises an alert."""
    by_id = {tick.row.id: tick for tick in ticks}
    with store.change() as change:
        rows = change.execute(_LOCK, {"ids": list(by_id)}).all()
        unfinished = backlog.open_runs(change, by_id)
        for row in rows:
            tick, job = by_id.pop(row.id), registry.locked(row)
            if all(getattr(row, name) == getattr(tick.row, name) for name in _PREMISES):
                _apply(change, job, tick, unfinished[job.id], patience)
    return [tick.row.name for tick in by_id.values()]


def _apply(
    change: Change, job: LockedJob, tick: Tick, unfinished: list[Record], patience: float
) -> None:
    row = job.row
    is_removed = bool(row.absent_since and job.now - row.absent_since > policy.ABSENCE_SECONDS)
    held = [run for run in unfinished if run.reason == HELD]
    if held and (is_removed or not tick.is_absent):
        _release(change, job, held, is_removed)
        unfinished = backlog.open_runs(change, [job.id])[job.id]
    if tick.is_absent:
        since = row.absent_since or job.now
        wait = min(1 + (job.now - since) / 10, _LONGEST_ABSENT_SECONDS)
        return registry.write(change, job.id, absent_since=since, due_at=job.now + wait)
    if tick.problem and not row.problem:
        alerts.record(change, "schedule", job.name, None, tick.problem)
    # A job that has never run owes nothing for the past.
    if tick.passed_slot and backlog.user_of(change, job.id, row.covered_upto):
        tick = replace(tick, next_slot=tick.passed_slot)

    line = Backlog(change, job, unfinished, (row.followed or tick.followed or {}).get("tz", "UTC"))
    line.updates["covered_upto"] = row.covered_upto or tick.window_start
    is_delay = (tick.followed or {}).get("kind") == "delay"
    if is_delay:
        if tick.slots and not line.unfinished:  # or else the end of that run sets the next slot
            line.offer(tick.slots, "all", False)
    elif is_removed:
        line.record(tick.slots, policy.ABSENT)
    elif tick.is_dropped:
        line.record(tick.slots, policy.REMOVED)
    else:
        _fire(change, job, tick, line, patience)
    if tick.has_unknown:
        line.record([datetime.fromtimestamp(job.now, UTC)], policy.UNKNOWN)
    looks = [tick.next_slot.timestamp()] if tick.next_slot else []
    if line.added or line.waiting or held:
        if job.settings.behind == "replace" and (line.added or line.waiting):
            _make_room(change, job, line)
        settle.admit(change, job)
        if line.added > line.room or line.waiting:
            looks.append(_report_overdue(change, job, line, patience))
    if tick.problem:
        looks = [job.now + _BROKEN_SECONDS]
    elif tick.look_again:
        looks = [job.now]
    elif job.settings.paused and is_delay:
        looks = []  # resuming it calls the ticker back
    values: dict[str, Any] = {
        "last_slot": tick.last_slot,
        "next_slot": tick.next_slot,
        # A long catch-up goes to the back of the line, so that other jobs fire meanwhile.
        "due_at": (job.now if tick.has_more else min(looks, default=None)),
        "absent_since": row.absent_since if is_removed and tick.has_more else None,
        "problem": tick.problem,
    }
    if tick.followed != row.followed:
        values["followed"] = tick.followed
    registry.write(change, job.id, **values, **line.updates)


def _fire(change: Change, job: LockedJob, tick: Tick, line: Backlog, patience: float) -> None:
    slots = tick.slots
    if _repeats_day(change, job, tick):
        line.record(slots[:1], policy.SAME_DAY)
        slots = slots[1:]
    resumed_at = float("inf") if job.settings.paused else job.row.resumed_at or 0
    paused = bisect_right(slots, resumed_at, key=datetime.timestamp)
    line.record(slots[:paused], policy.PAUSED)
    if not (slots := slots[paused:]):
        return
    if tick.has_more and tick.behind != "all":
        return line.record(slots, policy.MISSED if tick.behind == "skip" else policy.MERGED)
    is_late = job.now - slots[-1].timestamp() > policy.LATE_SECONDS
    verdict = line.offer(slots, tick.behind, is_late)
    if verdict.reason == policy.BUSY:
        _report_skipping(change, job, line, patience)


def _repeats_day(change: Change, job: LockedJob, tick: Tick) -> bool:
    """Moving a nightly job from 02:00 to 03:30, at 03:00, must not pay for that night again."""
    period, last_slot = tick.first_period, job.row.covered_upto
    if period is None or period < policy.SHORTEST_DAY:
        return False
    if not (last := backlog.user_of(change, job.id, last_slot)):
        return False
    last_period = last.window_end - last.window_start
    # Each date is the one that its handler sees.
    last_date = last_slot.astimezone(find_zone(last.zone)).date()
    is_same_date = last_date == tick.slots[0].astimezone(zone_of(job.row.followed)).date()
    is_alike = last_period >= policy.SHORTEST_DAY and period < _LIKE_PERIODS * last_period
    return bool(is_same_date and is_alike)


def _report_skipping(change: Change, job: LockedJob, line: Backlog, patience: float) -> None:
    """Skipping is what was asked for, but not behind a run that may never end."""
    record, blocker = settle.read_run(change, line.updates["record_id"]), line.unfinished[0]
    if not record.alerted_at and job.now - blocker.created_at >= patience:
        news = f"Slots are being skipped, since run {blocker.id} is still {blocker.state}."
        alerts.record(change, "overdue", job.name, blocker.id, news)
        settle.write_run(change, record.id, alerted_at=job.now)


def _release(change: Change, job: LockedJob, held: list[Record], is_removed: bool) -> None:
    values: dict[str, Any] = {"reason": None, "start_at": job.now, "wake_at": job.now}
    if is_removed:
        values = {"reason": policy.ABSENT, "state": "skipped", "slot": None, "ended_at": job.now}
    change.execute(update(runs).where(runs.c.id.in_([run.id for run in held])).values(values))


def _make_room(change: Change, job: LockedJob, line: Backlog) -> None:
    """Cancel the oldest scheduled runs. One that somebody asked for is never replaced."""
    going = [run for run in line.unfinished if run.started_at and run.origin == "schedule"]
    for run in going[: max(line.added - line.room, 0)]:
        control.cancel_locked(change, job, settle.read_run(change, run.id))
        settle.write_run(change, run.id, reason="Replaced by the run of a later slot.")


def _report_overdue(change: Change, job: LockedJob, line: Backlog, patience: float) -> float:
    """Alert once for a slot that cannot start, and return when to look again."""
    if not line.waiting or line.waiting[0].alerted_at:
        return job.now + patience
    run = line.waiting[0]
    if job.now < run.created_at + patience:
        return float(run.created_at + patience)
    ahead = [f"run {each.id} is {each.state}" for each in line.unfinished if each.started_at]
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
