"""Moves a run on from whatever state its shards are in. Safe to call at any time, by anyone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    case,
    func,
    insert,
    select,
    true,
    update,
)

from fanfold_shared.model import lanes, limits
from fanfold_shared.model.allowance import Allowance, has_shared_threads
from fanfold_shared.model.next_action import Action, ShardCount, next_action
from fanfold_shared.model.rows import RunRow
from fanfold_shared.model.states import ACTIVE, OPEN, UNFINISHED, RunState, ShardKind
from fanfold_shared.store import alerts, events, registry
from fanfold_shared.store.core import ENDED, IDLE, REVISED, WAKE, Change, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.scheduling import on_run_end
from fanfold_shared.store.schema import nodes, runs, shards
from fanfold_shared.store.work import allowance, holds, readings, totals
from fanfold_shared.store.work.shards import Claim

# How often the sweeper settles a run:
SETTLE_SECONDS = 1.0  # while it runs
_QUEUED_SECONDS = 5.0  # while it is new or only waits for threads, as thousands of runs may
_TURN_SECONDS = 60.0  # while it waits its turn, since the end of the run before it starts it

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
_GROUPS = _COUNTS.subquery()
_RUN_AND_COUNTS = _RUN.add_columns(
    *(each.label(f"of_shards_{each.name}") for each in _GROUPS.c)
).outerjoin_from(runs, _GROUPS, true())
_OF_RUN = select(shards.c.id).where(shards.c.run_id == bindparam("run"))
_HAS_OPEN = select(
    _OF_RUN.where(shards.c.state == "ready").exists(),
    _OF_RUN.where(shards.c.state.in_(ACTIVE)).exists(),
)
_RELEASE_DEFERRED = (
    update(shards)
    .where(shards.c.run_id == bindparam("run"), shards.c.state.in_(OPEN))
    .values(is_deferred=False)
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
_NEXT_IN_TURN = (
    _RUNS.add_columns(_GOING.correlate(None).scalar_subquery().label("going"))
    .where(*_IS_NEXT)
    .order_by(runs.c.id)
    .limit(bindparam("room"))
)


def settle(store: Store, job_id: int, run_id: int) -> bool:
    """Advance the run and bring its totals up to date. False if its job is locked just now."""
    with store.change() as change:
        if job := registry.try_lock(change, job_id):
            advance(change, job, run_id, roll_up=True)
        return job is not None


def after_close(store: Store, claim: Claim) -> None:
    """Settle once a shard's close has committed, unless all that is left is already under way.

    Threads that finish together would otherwise queue for the job's lock to learn only that. Of two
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


def read_run(change: Change, run_id: int) -> RunRow:
    return change.execute(_RUN, {"run": run_id}).one()


def write_run(change: Change, run_id: int, **values: Any) -> None:
    change.execute(_UPDATE, {"run": run_id, **values})


def revise(change: Change, run: RunRow, **values: Any) -> None:
    """Change the run in a way that its shards' owners must hear of."""
    write_run(change, run.id, revision=run.revision + 1, **values)
    change.notifications.add(REVISED)


def advance(change: Change, job: LockedJob, run_id: int, *, roll_up: bool = False) -> None:
    """Do what `next_action` says, until the run has to wait for something or has ended."""
    while True:
        run, counts = _run_and_counts(change, job, run_id)
        if run.state == "running" and _pass_threads_on(change, job, shut_out=True):
            counts = _counts(change, job, run_id)
        stranded = _stranded_lanes(change, run, counts)
        tried = allowance.rows_tried(change.connection, run_id) if run.row_limit else 0
        action = next_action(
            run, counts, job.settings, job.now, rows_tried=tried, has_stranded=bool(stranded)
        )
        match action:
            case Action.CANCEL_SHARDS:
                cancel_shards(change, run_id, shards.c.kind != "failure")
                continue
            case Action.ABORT_FOR_FAILED_ROWS:
                why = f"{limits.FAILED_ROWS:,} rows were set aside, which is the limit"
                _give_up(change, run_id, why)
                continue
            case Action.ABORT_FOR_OUTAGE:
                _give_up(change, run_id, f"Nearly every row failed for {job.settings.hold_for:g} s")
                continue
            case Action.RELEASE_DEFERRED:
                change.execute(_RELEASE_DEFERRED, {"run": run_id})
                continue
            case Action.MOVE_STRANDED:
                has_lost_home = run.home in map(lanes.node_of, stranded)
                move(change, run, None if has_lost_home else run.home, shards.c.lane.in_(stranded))
                continue
            case Action.WAIT_FOR_TURN:
                _wait_for_turn(change, job, run)
            case Action.REST:
                if run.wake_at is not None:
                    write_run(change, run_id, wake_at=None)
            case Action.PAUSE_CANARY:
                why = f"Paused, having reached its limit of {run.row_limit:,} rows."
                events.of_run(change, run, "paused", why)
                pause(change, job, run, row_limit=None)
            case Action.REFILL:
                if run.held_since and job.settings.closed_until(job.now, run.zone):
                    revise(change, run, held_since=None)  # no probe could end it before `hold_for`
                allowance.refill(change, job, run, counts)
                _set_next_visit(change, job, run, counts, roll_up)
            case Action.CALL_ON_SUCCESS | Action.CALL_ON_FAILURE:
                hook: ShardKind = "success" if action is Action.CALL_ON_SUCCESS else "failure"
                write_run(change, run_id, hook=hook, held_since=None, row_limit=None)
                _start_shard(change, job, run, hook)
            case Action.SUCCEED | Action.FAIL:
                end(change, job, run, "succeeded" if action is Action.SUCCEED else "failed")
                admit(change, job)
        _pass_threads_on(change, job, shut_out=False)
        return


def _run_and_counts(change: Change, job: LockedJob, run_id: int) -> tuple[RunRow, list[ShardCount]]:
    rows = change.execute(_RUN_AND_COUNTS, {"run": run_id, "now": job.now}).all()
    counts = [ShardCount(*row[-len(_GROUPS.c) :]) for row in rows if row.of_shards_kind]
    return rows[0], counts if rows[0].state == "running" else []


def _counts(change: Change, job: LockedJob, run_id: int) -> list[ShardCount]:
    return [ShardCount(*row) for row in change.execute(_COUNTS, {"run": run_id, "now": job.now})]


def _pass_threads_on(change: Change, job: LockedJob, *, shut_out: bool) -> bool:
    """Offer what is free of a shared `concurrency` to the runs in line. False if there is none."""
    in_line = allowance.next_in_line(change, job, shut_out=shut_out)
    for run_id in in_line:
        allowance.refill(change, job, *_run_and_counts(change, job, run_id))
    return bool(in_line)


def _wait_for_turn(change: Change, job: LockedJob, run: RunRow) -> None:
    is_early = run.start_at > job.now
    write_run(change, run.id, wake_at=run.start_at if is_early else job.now + _TURN_SECONDS)
    if is_early:
        change.notifications.add(WAKE)
    admit(change, job)


def _set_next_visit(
    change: Change, job: LockedJob, run: RunRow, counts: Sequence[ShardCount], roll_up: bool
) -> None:
    still_open = [count for count in counts if count.state in OPEN]
    moments = (run.probe_at, job.row.rest_until, *(count.next_due for count in still_open))
    coming = [moment for moment in moments if moment and moment > job.now]
    only_queued = all(count.state == "queued" for count in still_open) and not run.home
    wake_at = min([job.now + (_QUEUED_SECONDS if only_queued else SETTLE_SECONDS), *coming])
    if roll_up:
        holds.notice(change, job, run)
        write_run(change, run.id, wake_at=wake_at, **totals.roll_up(change, run))
        if not only_queued:
            readings.take(change, job, run, still_open)
    elif run.wake_at is None or wake_at < run.wake_at:
        write_run(change, run.id, wake_at=wake_at)
        if coming:
            change.notifications.add(WAKE)


def _stranded_lanes(change: Change, run: RunRow, counts: Sequence[ShardCount]) -> list[str]:
    """The lanes on which the run's shards wait for nobody."""
    waiting = {count.lane for count in counts if count.state in ("ready", "queued")}
    # These were running in a fleet when `app.run` took the run over.
    if run.home and (in_fleet := [lane for lane in waiting if not lanes.node_of(lane)]):
        return in_fleet
    wanted = {node for lane in waiting if (node := lanes.node_of(lane))}
    # The cached fleet may not know a new node yet, so it only tells whom to look up.
    if wanted and (gone := wanted - change.store.fleet(change.connection).lanes.keys()):
        gone -= set(change.execute(select(nodes.c.id).where(nodes.c.id.in_(gone))).scalars())
        return [lane for lane in waiting if lanes.node_of(lane) in gone]
    return []


def move(change: Change, run: RunRow, home: str | None, *which: ColumnElement[bool]) -> None:
    """Give the run to one node, or with None to the fleet, and move its waiting shards there."""
    plan, work = (lanes.for_shard(kind, run.queue, home) for kind in ("plan", "work"))
    write_run(change, run.id, home=home)
    change.execute(
        update(shards)
        .where(shards.c.run_id == run.id, shards.c.state.in_(("ready", "queued")), *which)
        .values(state="ready", lane=case((shards.c.kind == "plan", plan), else_=work))
    )


def _give_up(change: Change, run_id: int, why: str) -> None:
    abort(change, run_id, f"{why}. The last error: {last_error(change.connection, run_id)}")


def last_error(connection: Connection, run_id: int) -> str:
    query = (
        select(shards.c.error)
        .where(shards.c.run_id == run_id, shards.c.state.in_(UNFINISHED))
        .where(shards.c.error.is_not(None), shards.c.ended_at.is_not(None))
        .order_by(shards.c.kind == "failure", shards.c.ended_at.desc())
        .limit(1)
    )
    return str(connection.execute(query).scalar() or "").partition("\n\n")[0]


def end(change: Change, job: LockedJob, run: RunRow, state: RunState) -> None:
    """Give the run its final state. The caller then admits the next."""
    ending = {"state": state, "ended_at": job.now, "wake_at": None, "held_since": None}
    write_run(
        change, run.id, **ending, **_clock_stopped(run, job.now), **totals.roll_up(change, run)
    )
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


def _clock_stopped(run: RunRow, now: float) -> dict[str, Any]:
    return {"stopped_at": now} if run.state == "running" else {}


def pause(change: Change, job: LockedJob, run: RunRow, **values: Any) -> None:
    values |= _clock_stopped(run, job.now)
    revise(change, run, state="paused", wake_at=None, held_since=None, **values)
    allowance.withdraw(change, run.id)


def cancel_shards(change: Change, run_id: int, *which: ColumnElement[bool]) -> None:
    unfinished = (shards.c.run_id == run_id, shards.c.state.in_(OPEN), *which)
    change.execute(update(shards).where(*unfinished).values(state="cancelled"))


def admit(change: Change, job: LockedJob) -> None:
    """Start the job's waiting runs, oldest first, as far as `max_runs` allows."""
    this = {"job": job.id, "now": job.now}
    # Seldom do more than two wait, and the first read also tells how much room there is.
    waiting = change.execute(_NEXT_IN_TURN, this | {"room": 2}).all()
    if not waiting or (room := job.settings.max_runs - waiting[0].going) <= 0:
        return
    if room > len(waiting) > 1:
        waiting = change.execute(_NEXT_IN_TURN, this | {"room": room}).all()
    for run in waiting[:room]:
        wake_at = job.now + (SETTLE_SECONDS if run.home else _QUEUED_SECONDS)
        start = {"state": "running", "wake_at": wake_at, "progressed_at": job.now}
        if run.stopped_at:
            idle_seconds = run.idle_seconds + job.now - run.stopped_at
            start |= {"stopped_at": None, "idle_seconds": idle_seconds}
        write_run(change, run.id, started_at=run.started_at or job.now, **start)
        if run.started_at is None:
            _start_shard(change, job, run, "work" if job.settings.plain else "plan")
        else:  # a retry, left to the sweeper so that one run's end cannot recurse into another's
            write_run(change, run.id, wake_at=0)
            change.notifications.add(WAKE)


def _start_shard(change: Change, job: LockedJob, run: RunRow, kind: ShardKind) -> None:
    """Create a shard that spans its whole source: a run's first, or a hook."""
    lane = lanes.for_shard(kind, run.queue, run.home)
    must_wait = kind == "work" and Allowance.of(job.settings, run).threads is not None
    must_wait |= kind in ("plan", "work") and job.settings.during is not None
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
        _pass_threads_on(change, job, shut_out=True)
        counts = _counts(change, job, run.id)
        allowance.refill(change, job, run, counts)
        _set_next_visit(change, job, read_run(change, run.id), counts, roll_up=False)
    else:
        change.messages[lane].append(inserted[0])
