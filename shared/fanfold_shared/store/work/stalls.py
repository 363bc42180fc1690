"""Finds the runs that have stopped moving, and alerts once for each stop."""

from typing import Protocol

from sqlalchemy import func, select

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.states import OPEN, ShardKind, ShardState
from fanfold_shared.store import alerts, registry
from fanfold_shared.store.core import Change, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.schema import runs, shards
from fanfold_shared.store.work import settle

_PER_PASS = 100
_CLAIMS_OF_A_LONG_CALL = 5  # with more, it is starting over again and again


class _OpenShards(Protocol):
    kind: ShardKind
    state: ShardState
    claims: int


def report(store: Store, seconds: float) -> None:
    suspects = (
        select(runs.c.id, runs.c.job_id)
        .where(runs.c.namespace == store.namespace, runs.c.state == "running")
        .where(runs.c.progressed_at < NOW - seconds, runs.c.held_since.is_(None))
        .where(func.coalesce(runs.c.alerted_at, 0) < runs.c.progressed_at)
        .limit(_PER_PASS)
    )
    with store.reading() as connection:
        found = connection.execute(suspects).all()
    for run in found:
        with store.change() as change:
            if job := registry.try_lock(change, run.job_id):
                _examine(change, job, run.id, seconds)


def _examine(change: Change, job: LockedJob, run_id: int, seconds: float) -> None:
    unfinished = change.execute(
        select(
            shards.c.kind,
            shards.c.lane,
            shards.c.state,
            func.max(shards.c.progressed_at).label("progressed_at"),
            func.max(shards.c.epoch - shards.c.attempts).label("claims"),
        )
        .where(shards.c.run_id == run_id, shards.c.state.in_(OPEN))
        .group_by(shards.c.kind, shards.c.lane, shards.c.state)
    ).all()
    latest = max((group.progressed_at or 0 for group in unfinished), default=job.now)
    # A plain job or a hook has no checkpoints to go by. `timeout=` bounds those.
    if any(_is_one_long_call(job, group) for group in unfinished):
        latest = job.now
    if job.settings.during:  # resting outside its hours is no stall
        latest = max(latest, min(job.row.rest_until, job.now))
    if latest > job.now - seconds:
        settle.write_run(change, run_id, progressed_at=latest)
        return
    fleet = change.store.fleet(change.connection)
    unserved = [group.lane for group in unfinished if not fleet.threads(group.lane)]
    cause = settle.last_error(change.connection, run_id)
    cause = f"No process serves {unserved[0]}." if unserved else cause
    message = f"Run {run_id} has not moved for {seconds:g} s. {cause} See: fanfold status {run_id}"
    alerts.record(change, "stalled", job.name, run_id, " ".join(message.split()))
    settle.write_run(change, run_id, alerted_at=job.now)


def _is_one_long_call(job: LockedJob, group: _OpenShards) -> bool:
    is_one_call = job.settings.plain or group.kind not in ("plan", "work")
    return is_one_call and group.state == "running" and group.claims <= _CLAIMS_OF_A_LONG_CALL
