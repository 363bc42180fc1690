"""Moves a run on from whatever state its shards are in. Safe to call at any time, by anyone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, bindparam, case, func, insert, select, update

from fanfold_shared.model import lanes, limits
from fanfold_shared.model.allowance import Allowance, has_shared_threads
from fanfold_shared.model.states import ACTIVE, UNFINISHED
from fanfold_shared.model.states import FINAL as FINAL
from fanfold_shared.model.states import OPEN as OPEN
from fanfold_shared.store import alerts, registry
from fanfold_shared.store.core import ENDED, IDLE, REVISED, WAKE, Change, Record, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.scheduling import on_run_end
from fanfold_shared.store.schema import runs, shards
from fanfold_shared.store.work import allowance, totals
from fanfold_shared.store.work.shards import Claim

SETTLE_SECONDS = 1.0  # the sweeper's visits to a running run
_QUEUED_SECONDS = 5.0  # to one that is new or only waits for slots, as thousands may
_TURN_SECONDS = 60.0  # and to a waiting one, which the end of the run before it starts anyway

_RUNS = select(*(column for column in runs.c if column.name != "params"))
_RUN = _RUNS.where(runs.c.id == bindparam("run"))
_UPDATE = update(runs).where(runs.c.id == bindparam("run"))
_ADD_SHARD = insert(shards)
_IS_DELAYED = shards.c.not_before > bindparam("now")
# One statement: with two, a split between them could make an open run look finished.
_COUNTS = (
    select(
        shards.c.kind,
        shards.c.lane,
        shards.c.state,
        func.count().label("shards"),
        func.count(case((~_IS_DELAYED & ~shards.c.is_deferred, 1))).label("due"),
        func.count(case((shards.c.is_deferred, 1))).label("deferred"),
        func.min(case((_IS_DELAYED, shards.c.not_before))).label("next_due"),
    )
    .where(shards.c.run_id == bindparam("run"), shards.c.state.in_(UNFINISHED))
    .group_by(shards.c.kind, shards.c.lane, shards.c.state)
)
_OF_RUN = select(shards.c.id).where(shards.c.run_id == bindparam("run"))
_HAS_OPEN = select(
    _OF_RUN.where(shards.c.state == "ready").exists(),
    _OF_RUN.where(shards.c.state.in_(ACTIVE)).exists(),
)
_IS_NEXT = (
    runs.c.job_id == bindparam("job"),
    runs.c.state == "waiting",
    runs.c.waits_for.is_(None),
    runs.c.start_at <= bindparam("now"),
)
_GOING = select(func.count()).where(
    runs.c.job_id == bindparam("job"),
    runs.c.state.in_(("running", "paused")),
    runs.c.started_at.is_not(None),
)
_GOING_IF_ANY_WAITS = select(_GOING.scalar_subquery()).where(
    select(runs.c.id).where(*_IS_NEXT).exists()
)
_NEXT_IN_TURN = _RUNS.where(*_IS_NEXT).order_by(runs.c.id).limit(bindparam("room"))


def settle(store: Store, job_id: int, run_id: int) -> bool:
    """Advance the run and bring its totals up to date. False if its job is locked just now."""
    with store.change() as change:
        if job := registry.try_lock(change, job_id):
            advance(change, job, run_id, fold=True)
        return job is not None


def after_close(store: Store, claim: Claim) -> None:
    """Settle once a shard's close has committed, unless all that is left is already under way.

    Slots that finish together would otherwise queue for the job's lock to learn only that. Of two
    that close last, at least one sees both closes.
    """
    job_id, run_id = claim.row.job_id, claim.row.run_id
    with store.reading() as connection:
        has_ready, has_active = connection.execute(_HAS_OPEN, {"run": run_id}).one()
    if has_active and not has_ready and not has_shared_threads(claim.settings):
        store.transport.notify(IDLE)
        return
    with store.change() as change:
        advance(change, registry.lock(change, job_id), run_id)


@contextmanager
def settling(store: Store, job_id: int, run_id: int) -> Iterator[tuple[Change, LockedJob]]:
    """A transaction that changes a run's shards, and then advances the run."""
    with store.change() as change:
        job = registry.lock(change, job_id)
        yield change, job
        advance(change, job, run_id)


def read_run(change: Change, run_id: int) -> Record:
    return change.execute(_RUN, {"run": run_id}).one()


def write_run(change: Change, run_id: int, **values: Any) -> None:
    change.execute(_UPDATE, {"run": run_id, **values})


def revise(change: Change, run: Record, **values: Any) -> None:
    """Change the run in a way that its shards' owners must hear of."""
    write_run(change, run.id, revision=run.revision + 1, **values)
    change.notifications.add(REVISED)


def advance(change: Change, job: LockedJob, run_id: int, *, fold: bool = False) -> None:
    """Refill the run's window, or go on to its hook or its end."""
    run = read_run(change, run_id)
    if run.state == "waiting":
        turn = run.start_at if run.start_at > job.now else job.now + _TURN_SECONDS
        write_run(change, run.id, wake_at=turn)
        if run.start_at > job.now:
            change.notifications.add(WAKE)
        admit(change, job)
    elif run.state == "running":
        _advance_running(change, job, run, fold)
    elif run.wake_at is not None:
        write_run(change, run.id, wake_at=None)
    _pass_places_on(change, job, shut_out=False)


def _pass_places_on(change: Change, job: LockedJob, *, shut_out: bool) -> None:
    for run_id in allowance.next_in_line(change, job, shut_out=shut_out):
        unfinished = [group for group in _counts(change, job, run_id) if group.state in OPEN]
        allowance.refill(change, job, read_run(change, run_id), unfinished)


def _counts(change: Change, job: LockedJob, run_id: int) -> Sequence[Record]:
    return change.execute(_COUNTS, {"run": run_id, "now": job.now}).all()


def _advance_running(change: Change, job: LockedJob, run: Record, fold: bool) -> None:
    _pass_places_on(change, job, shut_out=True)
    counts = _counts(change, job, run.id)
    unfinished = [group for group in counts if group.state in OPEN]
    if not unfinished:
        failed = any(group.kind != "failure" for group in counts)
        _conclude(change, job, run, failed or run.error is not None)
    elif run.error and any(group.kind != "failure" for group in unfinished):
        cancel_shards(change, run.id, shards.c.kind != "failure")
        advance(change, job, run.id)
    elif not run.error and (reason := _reason_to_give_up(change, job, run, counts)):
        abort(change, run.id, reason)
        advance(change, job, run.id)
    elif run.row_limit and allowance.rows_tried(change.connection, run.id) >= run.row_limit:
        pause(change, run, row_limit=None)
    elif all(group.deferred == group.shards for group in unfinished):
        last = update(shards).where(shards.c.run_id == run.id, shards.c.state == "ready")
        change.execute(last.values(is_deferred=False))
        advance(change, job, run.id)
    elif allowance.rehome(change, run, unfinished):
        advance(change, job, run.id)
    else:
        allowance.refill(change, job, run, unfinished)
        waits = [group.next_due for group in unfinished if group.next_due]
        if run.held_since and run.probe_at > job.now:
            waits.append(run.probe_at)
        only_queues = all(group.state == "queued" for group in unfinished) and not run.home
        wake_at = min([job.now + (_QUEUED_SECONDS if only_queues else SETTLE_SECONDS), *waits])
        if fold:
            write_run(change, run.id, wake_at=wake_at, **totals.fold(change, run))
        elif run.wake_at is None or wake_at < run.wake_at:
            write_run(change, run.id, wake_at=wake_at)
            if waits:
                change.notifications.add(WAKE)


def _reason_to_give_up(change: Change, job: LockedJob, run: Record, counts: Any) -> str | None:
    if sum(group.shards for group in counts if group.state == "failed") >= limits.FAILED_ROWS:
        reason = f"{limits.FAILED_ROWS:,} rows were set aside, which is the limit"
    elif run.held_since and job.now - run.held_since > job.settings.hold_for:
        reason = f"Nearly every row failed for {job.settings.hold_for:g} s"
    else:
        return None
    return f"{reason}. The last error: {last_error(change.connection, run.id)}"


def last_error(connection: Connection, run_id: int) -> str:
    query = (
        select(shards.c.error)
        .where(shards.c.run_id == run_id, shards.c.state.in_(UNFINISHED))
        .where(shards.c.error.is_not(None), shards.c.ended_at.is_not(None))
        .order_by(shards.c.kind == "failure", shards.c.ended_at.desc())
        .limit(1)
    )
    return str(connection.execute(query).scalar() or "").partition("\n\n")[0]


def _conclude(change: Change, job: LockedJob, run: Record, failed: bool) -> None:
    hook = "failure" if failed else "success"
    if hook in (*job.settings.hooks, *(run.hooks or ())) and run.hook != hook:
        write_run(change, run.id, hook=hook, held_since=None, row_limit=None)
        _start_shard(change, job, run, hook)
    else:
        end(change, job, run, "failed" if failed else "succeeded")
        admit(change, job)


def end(change: Change, job: LockedJob, run: Record, state: str) -> None:
    """Give the run its final state. The caller then admits the next."""
    ending = {"state": state, "ended_at": job.now, "wake_at": None, "held_since": None}
    write_run(change, run.id, **ending, **totals.fold(change, run))
    if run.home:
        change.notifications.add(ENDED)
    if state == "failed":
        rows = totals.read(change.connection, run.id).failed
        cause = run.error or last_error(change.connection, run.id)
        if rows and not run.error and not job.settings.plain:
            cause = f"{rows:,} set aside. The last error: {cause}"
        alerts.record(change, "failed", job.name, run.id, f"Run {run.id} failed. {cause}")
    on_run_end.of_run(change, job, run, state)


def abort(change: Change, run_id: int, error: str) -> None:
    """Have the run fail as a whole. What is still open gets cancelled, for a retry to take up."""
    run = read_run(change, run_id)
    error = run.error or limits.storable(error, limits.ERROR_CHARACTERS)
    revise(change, run, error=error, held_since=None)


def pause(change: Change, run: Record, **values: Any) -> None:
    revise(change, run, state="paused", wake_at=None, held_since=None, **values)
    allowance.withdraw(change, run.id)


def cancel_shards(change: Change, run_id: int, *which: Any) -> None:
    unfinished = (shards.c.run_id == run_id, shards.c.state.in_(OPEN), *which)
    change.execute(update(shards).where(*unfinished).values(state="cancelled"))


def admit(change: Change, job: LockedJob) -> None:
    """Start the job's waiting runs, oldest first, as far as `max_runs` allows."""
    this = {"job": job.id, "now": job.now}
    going = change.execute(_GOING_IF_ANY_WAITS, this).scalar()
    if going is None or (room := job.settings.max_runs - going) <= 0:
        return
    for run in change.execute(_NEXT_IN_TURN, this | {"room": room}).all():
        wake_at = job.now + (SETTLE_SECONDS if run.home else _QUEUED_SECONDS)
        start = {"state": "running", "wake_at": wake_at, "progressed_at": job.now}
        write_run(change, run.id, started_at=run.started_at or job.now, **start)
        if run.started_at is None:
            _start_shard(change, job, run, "work" if job.settings.plain else "plan")
        else:  # it is being retried; the sweeper settles it, so that endings do not recurse
            write_run(change, run.id, wake_at=0)
            change.notifications.add(WAKE)


def _start_shard(change: Change, job: LockedJob, run: Record, kind: str) -> None:
    """Create a shard that spans its whole source: a run's first, or a hook."""
    lane = lanes.for_shard(kind, run.queue, run.home)
    must_wait = kind == "work" and Allowance.of(job.settings, run).threads is not None
    shard = {
        "namespace": run.namespace,
        "run_id": run.id,
        "kind": kind,
        "origin": "run",
        "lane": lane,
        "size": int(kind == "work"),
        "state": "ready" if must_wait else "queued",
        "queued_at": job.now,
    }
    inserted: Any = change.execute(_ADD_SHARD, shard).inserted_primary_key
    if must_wait:
        advance(change, job, run.id)
    else:
        change.messages[lane].append(inserted[0])
