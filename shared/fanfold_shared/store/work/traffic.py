"""What is queued and running now, for those who decide what to claim, split or hand back."""

from collections.abc import Collection
from typing import Protocol

from sqlalchemy import Connection, Double, bindparam, func, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.states import RunState, ShardState
from fanfold_shared.store.core import Store
from fanfold_shared.store.schema import jobs, runs, shards
from fanfold_shared.store.work.shards import IS_DUE

_POLLED_PER_LANE = 1_000

_ACTIVE = (
    select(
        shards.c.lane,
        shards.c.run_id,
        shards.c.state,
        shards.c.owner,
        func.count().label("shards"),
    )
    .where(shards.c.state.in_(("queued", "running")), shards.c.namespace == bindparam("namespace"))
    .group_by(shards.c.lane, shards.c.run_id, shards.c.state, shards.c.owner)
)
_RUNS = select(
    runs.c.id,
    runs.c.revision,
    runs.c.error.is_not(None).label("has_error"),
    runs.c.state,
    select(shards.c.id)
    .where(shards.c.run_id == runs.c.id, shards.c.state == "ready", shards.c.kind == "work")
    .where(IS_DUE)
    .exists()
    .label("has_ready"),
    select(jobs.c.rest_until - NOW).where(jobs.c.id == runs.c.job_id).label("rest_seconds"),
    select(NOW - jobs.c.rest_began).where(jobs.c.id == runs.c.job_id).label("rested_seconds"),
).where(runs.c.id.in_(bindparam("ids", expanding=True)))
_IN_LANES = (
    select(shards.c.id, shards.c.lane)
    .where(shards.c.state == "queued", shards.c.namespace == bindparam("namespace"))
    .where(shards.c.lane.in_(bindparam("lanes", expanding=True)))
)
_QUEUED = _IN_LANES.order_by(shards.c.queued_at, shards.c.id)
_NTH_QUEUED = _IN_LANES.offset(bindparam("before")).limit(1)
_OVERDUE = _QUEUED.where(shards.c.queued_at < NOW - bindparam("seconds", type_=Double)).limit(
    bindparam("most")
)
_READY = select(func.count()).select_from(
    select(shards.c.id)
    .where(shards.c.run_id == bindparam("run"), shards.c.state == "ready", IS_DUE)
    .limit(bindparam("most"))
    .subquery()
)
_CHILDREN = select(func.count()).where(
    shards.c.run_id == bindparam("run"), shards.c.parent_id == bindparam("parent")
)
_WAKING = (
    select(runs.c.id, runs.c.job_id, (runs.c.wake_at - NOW).label("wait"))
    .where(runs.c.namespace == bindparam("namespace"), runs.c.wake_at.is_not(None))
    .order_by(runs.c.wake_at)
    .limit(bindparam("most"))
)


class ActiveShards(Protocol):
    lane: str
    run_id: int
    state: ShardState
    owner: str | None
    shards: int


class RunStatus(Protocol):
    id: int
    revision: int
    has_error: bool
    state: RunState
    has_ready: bool  # work that could be queued now
    rest_seconds: float  # until its job's rest ends, and negative after that
    rested_seconds: float  # since the call that was refused


class QueuedShard(Protocol):
    id: int
    lane: str


class Waking(Protocol):
    id: int
    job_id: int
    wait: float  # seconds until it is due


def active(store: Store) -> list[ActiveShards]:
    with store.reading() as connection:
        return active_in(connection, store.namespace)


def active_in(connection: Connection, namespace: str) -> list[ActiveShards]:
    """Counts of queued and running shards, by lane, run and owner."""
    return list(connection.execute(_ACTIVE, {"namespace": namespace}))


def run_states(store: Store, run_ids: Collection[int]) -> dict[int, RunStatus]:
    with store.reading() as connection:
        return {run.id: run for run in connection.execute(_RUNS, {"ids": list(run_ids)})}


def queued(store: Store, lanes: Collection[str]) -> list[QueuedShard]:
    with store.reading() as connection:
        query = _QUEUED.limit(_POLLED_PER_LANE * len(lanes))
        return list(connection.execute(query, {"namespace": store.namespace, "lanes": list(lanes)}))


def overdue(store: Store, lane: str, seconds: float, most: int) -> list[int]:
    """The shards that have been queued for longest, if that is more than `seconds`."""
    wanted = {"namespace": store.namespace, "lanes": [lane], "seconds": seconds, "most": most}
    with store.reading() as connection:
        return list(connection.scalars(_OVERDUE, wanted))


def has_queued(store: Store, lanes: list[str], count: int) -> bool:
    with store.reading() as connection:
        wanted = {"namespace": store.namespace, "lanes": lanes, "before": count - 1}
        return connection.execute(_NTH_QUEUED, wanted).first() is not None


def ready_of(store: Store, run_id: int, most: int) -> int:
    with store.reading() as connection:
        return connection.execute(_READY, {"run": run_id, "most": most}).scalar_one()


def children_of(store: Store, run_id: int, parent_id: int) -> int:
    with store.reading() as connection:
        return connection.execute(_CHILDREN, {"run": run_id, "parent": parent_id}).scalar_one()


def waking(
    store: Store, most: int, only_job: int | None = None, but_jobs: Collection[int] = ()
) -> list[Waking]:
    """The runs that are next to be settled."""
    query = _WAKING if only_job is None else _WAKING.where(runs.c.job_id == only_job)
    if but_jobs:
        query = query.where(runs.c.job_id.not_in(but_jobs))
    with store.reading() as connection:
        return list(connection.execute(query, {"namespace": store.namespace, "most": most}))


def postpone(store: Store, run_id: int, seconds: float) -> None:
    with store.statement() as connection:
        connection.execute(update(runs).where(runs.c.id == run_id).values(wake_at=NOW + seconds))
