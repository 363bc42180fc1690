"""Keeps each database's pace for the whole fleet. Whoever reports batches also moves it on."""

from contextlib import suppress

from sqlalchemy import bindparam, exc, func, insert, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.pace import DatabasePace, Pace, Report, threads_under
from fanfold_shared.model.states import ACTIVE
from fanfold_shared.store import registry
from fanfold_shared.store.core import REVISED, WAKE, Change, Store
from fanfold_shared.store.schema import paces, runs, shards

_IS_WANTED = (paces.c.namespace == bindparam("within")) & (paces.c.address == bindparam("wanted"))
_LOCK = select(paces.c.state, NOW.label("now")).where(_IS_WANTED).with_for_update()
_WRITE = update(paces).where(_IS_WANTED)
_BUSY_THREADS = (
    select(runs.c.job_id, func.count())
    .join_from(runs, shards, shards.c.run_id == runs.c.id)
    .where(runs.c.job_id.in_(bindparam("ids", expanding=True)), runs.c.state == "running")
    .where(shards.c.state.in_(ACTIVE), shards.c.kind == "work")
    .group_by(runs.c.job_id)
)
_IS_RUNNING = (runs.c.job_id == bindparam("job"), runs.c.state == "running")
_REVISE = update(runs).where(*_IS_RUNNING).values(revision=runs.c.revision + 1)
_QUEUED = (
    select(shards.c.id, shards.c.run_id)
    .join_from(runs, shards, shards.c.run_id == runs.c.id)
    .where(*_IS_RUNNING, shards.c.state == "queued", shards.c.kind == "work")
)


def report(store: Store, address: str, batches: Report) -> Pace | None:
    """Add batches to the record of the database at `address`, and return their job's pace."""
    this = {"within": store.namespace, "wanted": address}
    while True:
        with store.change() as change:
            if row := change.execute(_LOCK, this).first():
                state = DatabasePace.model_validate(row.state)
                _move_on(change, state, batches, row.now)
                change.execute(_WRITE, this | {"state": state.model_dump(mode="json")})
                return state.jobs[batches.job_id].pace
        with suppress(exc.IntegrityError), store.change() as change:  # another process was first
            change.execute(
                insert(paces).values(namespace=store.namespace, address=address, state={})
            )


def _move_on(change: Change, state: DatabasePace, batches: Report, now: float) -> None:
    state.take_in(batches, now)
    before = {job_id: job.pace for job_id, job in state.jobs.items()}
    busy = change.execute(_BUSY_THREADS, {"ids": list(before)})
    state.step(dict(busy.all()), now)
    for job_id, job in sorted(state.jobs.items()):
        if job.pace != before[job_id] or (job_id == batches.job_id and job.pace != batches.pace):
            _put_in_force(change, job_id, job.pace, job.most_threads)


def _put_in_force(change: Change, job_id: int, pace: Pace | None, most_threads: int) -> None:
    """Every owner hands its shard back, and as many are queued again as the pace allows."""
    job = registry.lock(change, job_id)
    if job.settings.pace == pace:
        return
    others = {name: value for name, value in job.row.overrides.items() if name != "pace"}
    registry.write(change, job_id, overrides=others | ({"pace": pace} if pace else {}))
    if threads_under(pace, most_threads) == threads_under(job.settings.pace, most_threads):
        return
    change.execute(_REVISE, {"job": job_id})
    change.notifications.add(REVISED)
    if queued := change.execute(_QUEUED, {"job": job_id}).all():
        withdrawn = shards.c.id.in_([shard.id for shard in queued]), shards.c.state == "queued"
        change.execute(update(shards).where(*withdrawn).values(state="ready"))
        their_runs = runs.c.id.in_({shard.run_id for shard in queued})
        change.execute(update(runs).where(their_runs).values(wake_at=0))
        change.notifications.add(WAKE)
