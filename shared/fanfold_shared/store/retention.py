"""Deletes old history. Each step is one small batch, and leaves every run's totals right.

A run is first marked, which ends the chance to retry it. Then its receipts, shards and items go.
Last, its own row is either kept for ever or forgotten. A job that is locked waits for a later pass.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Protocol

from sqlalchemy import ColumnElement, Table, delete, exists, inspect, select, true, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.db.database import Database
from fanfold_shared.model import counters
from fanfold_shared.model.states import FINAL, RunState
from fanfold_shared.store import reconciling, registry
from fanfold_shared.store.core import Change, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.reports.runs import newest_in_state
from fanfold_shared.store.schema import (
    alerts,
    chunks,
    events,
    jobs,
    logs,
    marks,
    readings,
    receipts,
    runs,
    shards,
)
from fanfold_shared.store.work import settle

RUNS_PER_BATCH = 100
ROWS_PER_BATCH = 1_000
_CHUNKS_PER_BATCH = 100
_STORED_VALUES = (chunks, logs, reconciling.copies, readings)
_FAR_APART = timedelta(hours=1)


class OldRun(Protocol):
    id: int
    job_id: int
    token: str
    key: str | None
    slot: datetime | None
    state: RunState
    scheduled_for: datetime


class OldShard(Protocol):
    id: int
    receipt_db: str | None


def mark(store: Store, cutoff: float) -> int:
    """Begin to prune runs that ended before the cutoff. Returns how many were due."""
    # The next run of a job with since= takes over what such a run has left, however late it comes.
    is_owed = (runs.c.state != "succeeded") & exists().where(marks.c.run_id == runs.c.id)
    has_ended = (runs.c.ended_at < cutoff, runs.c.state.in_(FINAL))
    is_old = (runs.c.pruned_at.is_(None), *has_ended, ~is_owed)
    query = select(runs.c.id, runs.c.job_id).where(runs.c.namespace == store.namespace, *is_old)
    with store.reading() as connection:
        found = connection.execute(query.order_by(runs.c.ended_at).limit(RUNS_PER_BATCH)).all()
    for job_id, own in _by_job(found).items():
        with store.change() as change:
            # Asked again under the job's lock, which a retry takes too.
            if registry.try_lock(change, job_id):
                _mark(change, runs.c.id.in_(_ids(own)), *is_old)
    return len(found)


def _mark(change: Change, *which: ColumnElement[bool]) -> None:
    unexplained = select(runs.c.id).where(*which).filter_by(state="failed", error=None)
    for run_id in change.execute(unexplained).scalars().all():
        settle.write_run(change, run_id, error=settle.last_error(change.connection, run_id))
    change.execute(update(runs).where(*which).values(pruned_at=NOW, is_pruning=True))


def marked(store: Store) -> list[OldRun]:
    query = select(*runs.c["id", "job_id", "token", "key", "slot", "state", "scheduled_for"]).where(
        runs.c.namespace == store.namespace, runs.c.is_pruning == true()
    )
    with store.reading() as connection:
        return list(connection.execute(query.order_by(runs.c.ended_at).limit(RUNS_PER_BATCH)))


def some_shards(store: Store, of: Sequence[OldRun], *, with_receipts: bool) -> list[OldShard]:
    query = select(shards.c.id, shards.c.receipt_db).where(shards.c.run_id.in_(_ids(of)))
    if not with_receipts:
        query = query.where(shards.c.receipt_db.is_(None))
    with store.reading() as connection:
        return list(connection.execute(query.limit(ROWS_PER_BATCH)))


def delete_receipts(database: Database, of: Sequence[OldRun], some: Sequence[OldShard]) -> None:
    """By their runs' tokens, never by age: another deployment may keep receipts here too."""
    with database.reading() as connection:
        if not inspect(connection).has_table(receipts.name):
            return
    own = receipts.c.run_token.in_([run.token for run in of]), receipts.c.shard_id.in_(_ids(some))
    with database.transaction() as connection:
        connection.execute(delete(receipts).where(*own))


def delete_shards(store: Store, of: Sequence[OldRun], some: Sequence[OldShard]) -> None:
    """What a shard still holds of its run's totals moves to the run's row."""
    sums = select(*runs.c["id", "done", "failed", "counters"]).where(runs.c.id.in_(_ids(of)))
    these = shards.c.id.in_(_ids(some))
    unfolded = select(*shards.c["run_id", "state", "size", "done", "counters"]).where(
        these, shards.c.state != "done"
    )
    with store.change() as change:
        # Locked first, so that two cleaners cannot add the same shard.
        locked = change.execute(sums.order_by(runs.c.id).with_for_update()).all()
        parts = change.execute(unfolded).all()
        for run in locked:
            if own := [shard for shard in parts if shard.run_id == run.id]:
                failed = (max(each.size - each.done, 0) for each in own if each.state == "failed")
                settle.write_run(
                    change,
                    run.id,
                    done=run.done + sum(shard.done for shard in own),
                    failed=run.failed + sum(failed),
                    counters=counters.total(run.counters, *(shard.counters for shard in own)),
                )
        change.execute(delete(shards).where(these))


def delete_items(store: Store, of: Sequence[OldRun]) -> int:
    count = reconciling.delete_some_differences(store, _ids(of), ROWS_PER_BATCH)
    for table in _STORED_VALUES:
        query = select(*table.primary_key).where(table.c.run_id.in_(_ids(of)))
        with store.change() as change:
            for key in change.execute(query.limit(_CHUNKS_PER_BATCH)).all():
                count += change.execute(delete(table).filter_by(**key._asdict())).rowcount
    return count


def finish(store: Store, of: Sequence[OldRun], cutoff: float) -> int:
    """Keep or forget the marked runs of which nothing else is left. Returns how many were due."""
    parts = (shards, reconciling.differences, *_STORED_VALUES)
    bare = select(runs.c.id).where(
        runs.c.id.in_(_ids(of)),
        *(~exists().where(table.c.run_id == runs.c.id) for table in parts),
    )
    with store.reading() as connection:
        ready = set(connection.scalars(bare))
    for job_id, own in _by_job(run for run in of if run.id in ready).items():
        with store.change() as change:
            if job := registry.try_lock(change, job_id):
                _keep_or_forget(change, job, own, cutoff)
    return len(ready)


def _keep_or_forget(change: Change, job: LockedJob, own: list[OldRun], cutoff: float) -> None:
    succeeded = newest_in_state(select(runs.c.id).filter_by(job_id=job.id), runs, "succeeded")
    last_success = change.execute(succeeded.limit(1)).scalar()
    is_one_off = reconciling.is_one_off(job.name) and not job.settings.schedule
    if is_one_off:
        last_success = None
    gone = [
        run
        for run in own
        if run.key is None
        and run.id not in (last_success, job.row.record_id)
        and _is_one_of_many(change, job, run, cutoff)
    ]
    if slots := [run.slot for run in gone if run.slot]:
        upto = max(filter(None, (*slots, job.row.forgotten_upto)))
        registry.write(change, job.id, forgotten_upto=upto)
    reconciling.delete_runs(change.connection, _ids(gone))
    change.execute(delete(events).where(events.c.run_id.in_(_ids(gone))))
    change.execute(delete(runs).where(runs.c.id.in_(_ids(gone))))
    change.execute(update(runs).where(runs.c.id.in_(_ids(own))).values(is_pruning=False))
    if is_one_off and not change.execute(select(runs.c.id).filter_by(job_id=job.id)).first():
        change.execute(delete(jobs).filter_by(id=job.id))


def _is_one_of_many(change: Change, job: LockedJob, run: OldRun, cutoff: float) -> bool:
    """Whether it used no slot, or one that has another less than an hour away."""
    slot = run.scheduled_for if run.state == "skipped" else run.slot
    if slot is None:
        return True
    if slot > datetime.fromtimestamp(cutoff, UTC):
        return False  # to forget a slot that was run early would refuse all those before it
    if job.row.forgotten_upto and abs(slot - job.row.forgotten_upto) < _FAR_APART:
        return True
    near = select(runs.c.id).where(
        runs.c.job_id == job.id,
        runs.c.slot > slot - _FAR_APART,
        runs.c.slot < slot + _FAR_APART,
        runs.c.id != run.id,
    )
    return change.execute(near.limit(1)).first() is not None


def delete_alerts(store: Store, cutoff: float) -> int:
    return _delete_oldest(store, alerts, cutoff)


def delete_events(store: Store, cutoff: float) -> int:
    """Those of jobs and of the fleet. A run's stay as long as its row does."""
    return _delete_oldest(store, events, cutoff, events.c.run_id.is_(None))


def _delete_oldest(store: Store, table: Table, cutoff: float, *which: ColumnElement[bool]) -> int:
    # Ids rise with time, so the first few tell whether any are old, with no index on the time.
    query = select(table.c.id, table.c.created_at).where(
        table.c.namespace == store.namespace, *which
    )
    with store.reading() as connection:
        first = connection.execute(query.order_by(table.c.id).limit(ROWS_PER_BATCH)).all()
    if old := [row.id for row in first if row.created_at < cutoff]:
        with store.statement() as connection:
            connection.execute(delete(table).where(table.c.id.in_(old)))
    return len(old)


def _ids(rows: Iterable[OldRun | OldShard]) -> list[int]:
    return [row.id for row in rows]


def _by_job(found: Iterable[OldRun]) -> dict[int, list[OldRun]]:
    by_job: defaultdict[int, list[OldRun]] = defaultdict(list)
    for run in found:
        by_job[run.job_id].append(run)
    return by_job
