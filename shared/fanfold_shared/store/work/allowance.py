"""Applies a run's allowance: queues the shards that it has room for, and books rows on its rate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, bindparam, case, func, select, update

from fanfold_shared.model.allowance import LONGEST_RATE_WAIT, Allowance, has_shared_threads
from fanfold_shared.model.next_action import ShardCount
from fanfold_shared.model.rows import RunRow
from fanfold_shared.model.states import ACTIVE, OPEN, UNFINISHED
from fanfold_shared.store import registry
from fanfold_shared.store.core import IDLE, Change, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.schema import runs, shards
from fanfold_shared.store.work import rests
from fanfold_shared.store.work.shards import IS_DUE, Claim

_READY = (
    select(shards.c.id)
    .where(shards.c.run_id == bindparam("run"), shards.c.state == "ready")
    .where(shards.c.lane == bindparam("in_lane"), IS_DUE)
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
# PostgreSQL does both in one round trip.
_QUEUE_AT_ONCE = {
    ready: update(shards)
    .where(shards.c.id.in_(select(ready.cte("ready"))))
    .values(state="queued", queued_at=bindparam("now"))
    .returning(shards.c.id)
    for ready in (_IN_ORDER, _LARGEST_FIRST)
}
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
    .where(_ITS_WORK.where(shards.c.state == "ready", IS_DUE).exists())
    .order_by(runs.c.id)
    .limit(bindparam("room"))
)
_SHUT_OUT = _IN_LINE.where(
    runs.c.held_since.is_(None), ~_ITS_WORK.where(shards.c.state.in_(ACTIVE)).exists()
)
_THIS_RUN = runs.c.id == bindparam("run")
_LIMITS = select(
    *runs.c["concurrency", "rate", "row_limit", "held_since", "rate_at", "booked_rate"]
).where(_THIS_RUN)
_BOOK = update(runs).where(_THIS_RUN)
_HAS_FAILED_ROW = shards.c.label.is_not(None) & (shards.c.id != bindparam("shard"))
# One statement, so that totals moving from the shards to the run are not counted twice.
_TRIED = select(
    runs.c.done
    + select(
        func.coalesce(func.sum(case((_HAS_FAILED_ROW, shards.c.size), else_=shards.c.done)), 0)
    )
    .where(shards.c.run_id == bindparam("run"), shards.c.kind == "work")
    .where(shards.c.state.in_((*UNFINISHED, "closed")))
    .scalar_subquery()
).where(_THIS_RUN)


class Booking(NamedTuple):
    is_granted: bool
    wait: float  # until the rows may start, or else until it is worth asking again


def book_rate(store: Store, claim: Claim, rows: int, patience: float) -> Booking:
    """Book rows on the rate that is in force now, unless they would wait over `patience`."""
    with store.change() as change:
        job = registry.lock(change, claim.row.job_id)
        # A rate of the run's own may have changed since the claim.
        run = change.execute(_LIMITS, {"run": claim.row.run_id}).one() if claim.row.rate else None
        allowance = Allowance.of(job.settings, run or claim.row)
        if allowance.rate is None:
            return Booking(True, 0.0)
        wait = allowance.rate_wait(run if run and allowance.has_own_rate else job.row, job.now)
        if wait > patience:
            # `refill` sees to a longer wait, so that a raised rate is noticed at once.
            return Booking(False, min(wait - patience / 2, LONGEST_RATE_WAIT))
        booked = {"rate_at": job.now + wait + rows / allowance.rate, "booked_rate": allowance.rate}
        if allowance.has_own_rate:
            change.execute(_BOOK, {"run": claim.row.run_id, **booked})
        else:
            registry.write(change, job.id, **booked)
        return Booking(True, wait)


def rows_tried(connection: Connection, run_id: int, but_for_shard: int = 0) -> int:
    """The rows that count toward a canary's limit: done, set aside, or waiting for a retry."""
    return int(connection.execute(_TRIED, {"run": run_id, "shard": but_for_shard}).scalar_one())


def canary_rows_left(store: Store, claim: Claim) -> int | None:
    """How many more rows the shard may try, or None with no limit. Ask before its first batch."""
    limit = claim.allowance.rows
    if limit is None or claim.row.kind != "work":
        return None
    with store.reading() as connection:
        # If this shard is a row's retry, that row is counted once, by the caller.
        return max(limit - rows_tried(connection, claim.row.run_id, claim.id), 0)


def next_in_line(change: Change, job: LockedJob, *, shut_out: bool) -> list[int]:
    """The oldest runs that could use the job's free threads, or only those that have none."""
    if not has_shared_threads(job.settings) or (room := _free_in_job(change, job)) <= 0:
        return []
    in_line = _SHUT_OUT if shut_out else _IN_LINE
    return list(change.execute(in_line, {"job": job.id, "room": room}).scalars())


def shuts_a_run_out(store: Store, job_id: int) -> bool:
    with store.reading() as connection:
        return connection.execute(_SHUT_OUT, {"job": job_id, "room": 1}).first() is not None


def _free_in_job(change: Change, job: LockedJob) -> int:
    taken = change.execute(_ACTIVE_IN_JOB, {"job": job.id}).scalar_one()
    return (job.settings.threads or 0) - taken


def refill(change: Change, job: LockedJob, run: RunRow, counts: Sequence[ShardCount]) -> None:
    """Queue ready shards: on each lane, up to one for each of the fleet's threads."""
    unfinished = [group for group in counts if group.state in OPEN]
    fleet = change.store.fleet(change.connection)
    allowance = Allowance.of(job.settings, run)
    allowed = _free_threads(change, job, run, unfinished)
    if rests.keep_hours(change, job, run.zone):
        unfinished = [group for group in unfinished if group.kind not in ("plan", "work")]
    for lane in sorted({group.lane for group in unfinished}):
        here = [group for group in unfinished if group.lane == lane]
        active = sum(group.shards for group in here if group.state in ACTIVE)
        due = sum(group.due for group in here if group.state == "ready")
        room = max(fleet.threads(lane), 1) - active
        is_work = here[0].kind == "work"
        if is_work:
            room = int(min(room, allowed))
            allowed -= max(min(room, due), 0)
        if room > 0 and due:
            ready = _LARGEST_FIRST if allowance.is_probing else _IN_ORDER
            wanted = {"run": run.id, "in_lane": lane, "room": room}
            if ids := _queue(change, ready, wanted, job.now):
                change.messages[lane] += ids
        if is_work and room > due and not job.settings.plain:
            change.notifications.add(IDLE)


def _queue(change: Change, ready: Select[int], wanted: dict[str, Any], now: float) -> list[int]:
    if change.store.database.is_postgres:
        return sorted(change.execute(_QUEUE_AT_ONCE[ready], wanted | {"now": now}).scalars())
    if ids := list(change.execute(ready, wanted).scalars()):
        change.execute(_QUEUE, {"ids": ids, "now": now})
    return ids


def _free_threads(
    change: Change, job: LockedJob, run: RunRow, unfinished: Sequence[ShardCount]
) -> float:
    if job.row.rest_until > job.now:
        return 0
    allowance = Allowance.of(job.settings, run)
    work = (group for group in unfinished if group.kind == "work" and group.state in ACTIVE)
    free = allowance.free_threads(
        active=sum(group.shards for group in work),
        rate_wait=allowance.rate_wait(run if allowance.has_own_rate else job.row, job.now),
        probe_wait=(run.probe_at or 0) - job.now,
    )
    return min(free, _free_in_job(change, job)) if allowance.shares_threads else free


def withdraw(change: Change, run_id: int) -> None:
    """Make the messages that are on their way find nothing."""
    queued = (shards.c.run_id == run_id, shards.c.state == "queued")
    change.execute(update(shards).where(*queued).values(state="ready"))
