"""Lists of runs."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from sqlalchemy import ColumnElement, Connection, Select, case, func, select

from fanfold_shared.model.rows import RunWithSettings, WholeRun
from fanfold_shared.model.states import LIVE, RunState
from fanfold_shared.store.schema import jobs, runs

_later = runs.alias()
_MADE_UP = (
    select(func.count())
    .where(_later.c.job_id == runs.c.job_id)
    .where(_later.c.slot.between(runs.c.first_slot, runs.c.scheduled_for))
    .where(_later.c.origin != "schedule", _later.c.state == "succeeded")
    .scalar_subquery()
)
_WITH_JOB = select(
    *(column for column in runs.c if column.name != "params"),
    jobs.c.name.label("job"),
    jobs.c.definition,
    jobs.c.overrides,
    jobs.c.rest_until,
    case((runs.c.state == "skipped", _MADE_UP)).label("made_up"),
).join_from(runs, jobs, jobs.c.id == runs.c.job_id)


class RunCount(Protocol):
    job_id: int
    state: RunState
    runs: int


class LiveRuns(RunCount, Protocol):
    queue: str
    started: int
    due: int  # how many may start now
    due_since: float | None


class GoingRun(Protocol):
    id: int
    state: RunState


def newest_in_state(query: Select[*tuple[Any, ...]], table: Any, state: str) -> Any:
    """Order by id through an index that ends in (state, id).

    With `state = ?`, PostgreSQL may walk the primary key back through all of history instead.
    """
    in_state = query.where(table.c.state.between(state, state))
    return in_state.order_by(table.c.state.desc(), table.c.id.desc())


def one(connection: Connection, namespace: str, run_id: int) -> WholeRun | None:
    query = _WITH_JOB.add_columns(runs.c.params)
    return connection.execute(
        query.where(runs.c.id == run_id, runs.c.namespace == namespace)
    ).first()


class Filter(NamedTuple):
    job_id: int | None = None
    state: str | None = None
    start: datetime | None = None  # of `scheduled_for`
    end: datetime | None = None


def ids_from(
    connection: Connection, namespace: str, wanted: Filter, edge: int | None, most: int, older: bool
) -> list[int]:
    """The ids nearest to `edge`, on one side of it. With no edge, the newest."""
    which: list[ColumnElement[bool]] = [runs.c.namespace == namespace]
    if wanted.job_id is not None:
        which.append(runs.c.job_id == wanted.job_id)
    if wanted.state is not None:
        which.append(runs.c.state == wanted.state)
    if wanted.start is not None:
        which.append(runs.c.scheduled_for >= wanted.start)
    if wanted.end is not None:
        which.append(func.coalesce(runs.c.first_slot, runs.c.scheduled_for) <= wanted.end)
    if edge is not None:
        which.append(runs.c.id < edge if older else runs.c.id > edge)
    order = runs.c.id.desc() if older else runs.c.id
    return list(connection.scalars(select(runs.c.id).where(*which).order_by(order).limit(most)))


def with_ids(connection: Connection, ids: Collection[int]) -> list[RunWithSettings]:
    """Newest first. The ids come first, so that no database joins or sorts rows that it drops."""
    return list(connection.execute(_WITH_JOB.where(runs.c.id.in_(ids)).order_by(runs.c.id.desc())))


def in_state(
    connection: Connection, namespace: str, state: str, most: int | None = None
) -> list[RunWithSettings]:
    """Live runs, oldest first."""
    query = _WITH_JOB.where(runs.c.namespace == namespace, runs.c.state == state)
    return list(connection.execute(query.order_by(runs.c.created_at, runs.c.id).limit(most)))


def last_ended(
    connection: Connection, namespace: str, state: str, most: int
) -> list[RunWithSettings]:
    query = _WITH_JOB.where(runs.c.namespace == namespace, runs.c.state == state)
    return list(connection.execute(query.order_by(runs.c.ended_at.desc()).limit(most)))


def live_counts(connection: Connection, namespace: str, now: float) -> list[LiveRuns]:
    """By job, queue and state."""
    due_at = case(((runs.c.start_at <= now) & runs.c.waits_for.is_(None), runs.c.start_at))
    query = (
        select(
            runs.c.job_id,
            runs.c.queue,
            runs.c.state,
            func.count().label("runs"),
            func.count(runs.c.started_at).label("started"),
            func.count(due_at).label("due"),
            func.min(due_at).label("due_since"),
        )
        .where(runs.c.namespace == namespace, runs.c.state.in_(LIVE))
        .group_by(runs.c.job_id, runs.c.queue, runs.c.state)
    )
    return list(connection.execute(query))


def going(connection: Connection, job_id: int, most: int) -> list[GoingRun]:
    """The job's runs that hold a place under `max_runs`."""
    query = select(runs.c.id, runs.c.state).where(
        runs.c.job_id == job_id,
        runs.c.state.in_(("running", "paused")),
        runs.c.started_at.is_not(None),
    )
    return list(connection.execute(query.order_by(runs.c.state, runs.c.id).limit(most)))


def ended_since(
    connection: Connection, namespace: str, states: tuple[str, ...], since: float
) -> list[RunCount]:
    """Counts by job and state."""
    query = (
        select(runs.c.job_id, runs.c.state, func.count().label("runs"))
        .where(runs.c.namespace == namespace, runs.c.state.in_(states), runs.c.ended_at >= since)
        .group_by(runs.c.job_id, runs.c.state)
    )
    return list(connection.execute(query))
