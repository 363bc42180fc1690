"""The window: how many of a run's shards may be queued or running, and on which lanes."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, case, func, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.model import lanes
from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.store.core import IDLE, Change, Record, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.schema import nodes, runs, shards

ACTIVE = ("queued", "running")
LONGEST_RATE_WAIT = 1.0  # on a slot
_RATE_IS_TAKEN_SECONDS = 0.06  # booked this far ahead, slots are already waiting for it

_READY = (
    select(shards.c.id)
    .where(shards.c.run_id == bindparam("run"), shards.c.state == "ready")
    .where(shards.c.lane == bindparam("lane"), shards.c.not_before <= bindparam("now"))
    .limit(bindparam("room"))
    .with_for_update(skip_locked=True)
)
_IN_ORDER = _READY.order_by(shards.c.id)
# A probe tells the most where no row has been tried yet.
_LARGEST_FIRST = _READY.order_by(
    (shards.c.size - shards.c.done).desc(), func.coalesce(shards.c.ended_at, 0)
)
_QUEUE = (
    update(shards)
    .where(shards.c.id.in_(bindparam("ids", expanding=True)))
    .values(state="queued", queued_at=bindparam("now"))
)
_ACTIVE_IN_JOB = (
    select(func.count())
    .join_from(runs, shards, shards.c.run_id == runs.c.id)
    .where(runs.c.job_id == bindparam("job"), runs.c.state.in_(("running", "paused")))
    .where(shards.c.state.in_(ACTIVE), shards.c.kind == "work")
)
_ITS_WORK = select(shards.c.id).where(shards.c.run_id == runs.c.id, shards.c.kind == "work")
_IN_LINE = (
    select(runs.c.id)
    .where(runs.c.job_id == bindparam("job"), runs.c.state == "running", runs.c.error.is_(None))
    .where(_ITS_WORK.where(shards.c.state == "ready", shards.c.not_before <= NOW).exists())
    .order_by(runs.c.id)
    .limit(bindparam("room"))
)
_SHUT_OUT = _IN_LINE.where(
    runs.c.held_since.is_(None), ~_ITS_WORK.where(shards.c.state.in_(ACTIVE)).exists()
)


def concurrency_of(settings: JobSettings, run: Record) -> int | None:
    """How many slots the run may use. A canary and a run that holds back use one."""
    return 1 if run.held_since or run.row_limit else run.concurrency or settings.concurrency


def has_shared_places(settings: JobSettings) -> bool:
    """Whether several of the job's runs may go at once under one `concurrency`."""
    return settings.concurrency is not None and settings.max_runs > 1


def next_in_line(change: Change, job: LockedJob, *, shut_out: bool) -> list[int]:
    """The oldest runs that could use the job's free places, or only those that have none."""
    if not has_shared_places(job.settings) or (room := _free_places(change, job)) <= 0:
        return []
    in_line = _SHUT_OUT if shut_out else _IN_LINE
    return list(change.execute(in_line, {"job": job.id, "room": room}).scalars())


def shuts_a_run_out(store: Store, job_id: int) -> bool:
    with store.reading() as connection:
        return connection.execute(_SHUT_OUT, {"job": job_id, "room": 1}).first() is not None


def _free_places(change: Change, job: LockedJob) -> int:
    taken = change.execute(_ACTIVE_IN_JOB, {"job": job.id}).scalar_one()
    return (job.settings.concurrency or 0) - taken


def refill(change: Change, job: LockedJob, run: Record, unfinished: Sequence[Record]) -> None:
    fleet = change.store.fleet(change.connection)
    allowed = _allowance(change, job, run, unfinished)
    for lane in sorted({group.lane for group in unfinished}):
        here = [group for group in unfinished if group.lane == lane]
        active = sum(group.shards for group in here if group.state in ACTIVE)
        due = sum(group.due for group in here if group.state == "ready")
        room = max(fleet.threads(lane), 1) - active
        is_work = here[0].kind == "work"
        if is_work and allowed is not None:
            room = min(room, allowed)
            allowed -= max(min(room, due), 0)
        if room > 0 and due:
            ready = _LARGEST_FIRST if run.held_since else _IN_ORDER
            wanted = {"run": run.id, "lane": lane, "now": job.now, "room": room}
            if ids := list(change.execute(ready, wanted).scalars()):
                change.execute(_QUEUE, {"ids": ids, "now": job.now})
                change.rings[lane] += ids
        if is_work and room > due and not job.settings.plain:
            change.nudges.add(IDLE)


def _allowance(
    change: Change, job: LockedJob, run: Record, unfinished: Sequence[Record]
) -> int | None:
    """How many more work shards the run's limits let out, or None if it has none."""
    work = (group for group in unfinished if group.kind == "work" and group.state in ACTIVE)
    active, limits = sum(int(group.shards) for group in work), []
    booked = job.row.rate_at - job.now if run.rate or job.settings.rate else 0
    if booked > _RATE_IS_TAKEN_SECONDS:
        limits.append(int(booked <= LONGEST_RATE_WAIT) - active)
    if run.held_since and job.now < run.probe_at:
        return 0
    # A probe goes out even with no place free, or its run would give up untried.
    if has_shared_places(job.settings) and not (run.held_since or run.concurrency):
        limits.append(_free_places(change, job))
    if (concurrency := concurrency_of(job.settings, run)) is not None:
        limits.append(concurrency - active)
    return min(limits, default=None)


def withdraw(change: Change, run_id: int) -> None:
    """Make the doorbells that are on their way find nothing."""
    queued = (shards.c.run_id == run_id, shards.c.state == "queued")
    change.execute(update(shards).where(*queued).values(state="ready"))


def rehome(change: Change, run: Record, unfinished: Sequence[Record]) -> bool:
    """Move the shards that wait where nobody will come for them, and say if there were any."""
    waiting = {group.lane for group in unfinished if group.state != "running"}
    # These were running when a node took the run over from a fleet.
    if run.home and (strays := [lane for lane in waiting if not lanes.node_of(lane)]):
        move(change, run, run.home, shards.c.lane.in_(strays))
        return True
    wanted = {node for lane in waiting if (node := lanes.node_of(lane))}
    # The cached fleet may not know a new node yet, so it only tells whom to look up.
    if missing := wanted - change.store.fleet(change.connection).lanes.keys():
        missing -= set(change.execute(select(nodes.c.id).where(nodes.c.id.in_(missing))).scalars())
    if missing:
        home = None if run.home in missing else run.home
        gone = [lane for lane in waiting if lanes.node_of(lane) in missing]
        move(change, run, home, shards.c.lane.in_(gone))
    return bool(missing)


def move(change: Change, run: Record, home: str | None, *which: Any) -> None:
    """Give the run a new home, or with None the fleet, and move its waiting shards there."""
    plan, work = (lanes.for_shard(kind, run.queue, home) for kind in ("plan", "work"))
    change.execute(update(runs).where(runs.c.id == run.id).values(home=home))
    change.execute(
        update(shards)
        .where(shards.c.run_id == run.id, shards.c.state.in_(("ready", "queued")), *which)
        .values(state="ready", lane=case((shards.c.kind == "plan", plan), else_=work))
    )
