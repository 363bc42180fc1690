"""Jobs, with their latest runs."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, Protocol

from sqlalchemy import Connection, func, select, union_all

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.rows import JobRow
from fanfold_shared.model.states import RunState
from fanfold_shared.store.reports.runs import newest_in_state
from fanfold_shared.store.schema import jobs, runs


class JobWithSuccess(JobRow, Protocol):
    succeeded_at: float | None


class EarlierRun(Protocol):
    id: int
    job_id: int
    state: RunState
    scheduled_for: datetime
    started_at: float | None
    ended_at: float | None


class Outcomes(Protocol):
    id: int
    name: str
    succeeded: int | None
    failed: int | None


class Timing(Protocol):
    job_id: int
    state: RunState
    done: int
    start_at: float
    started_at: float
    ended_at: float


def _newest(column: str, state: str) -> Any:
    """A column of the job's newest run in a state."""
    own = runs.alias()
    query = select(own.c[column]).where(own.c.job_id == jobs.c.id)
    return newest_in_state(query, own, state).limit(1).scalar_subquery()


_JOBS = select(jobs, NOW.label("now"), _newest("ended_at", "succeeded").label("succeeded_at"))


def by_name(
    connection: Connection, namespace: str, search: str | None, after: str | None, most: int
) -> list[JobWithSuccess]:
    query = select(jobs.c.id).where(jobs.c.namespace == namespace, jobs.c.name > (after or ""))
    if search:
        query = query.where(func.lower(jobs.c.name).contains(search.lower(), autoescape=True))
    return with_ids(connection, connection.scalars(query.order_by(jobs.c.name).limit(most)).all())


def with_ids(connection: Connection, ids: Collection[int]) -> list[JobWithSuccess]:
    return list(connection.execute(_JOBS.where(jobs.c.id.in_(ids)).order_by(jobs.c.name)))


def histories(connection: Connection, job_ids: Collection[int], most: int) -> list[EarlierRun]:
    """The newest runs of each job."""
    columns = runs.c["id", "job_id", "state", "scheduled_for", "started_at", "ended_at"]
    ids, found = list(job_ids), list[EarlierRun]()
    for start in range(0, len(ids), 100):  # SQLite limits the parts of a union
        parts = [
            select(*columns)
            .where(runs.c.job_id.between(job_id, job_id))  # see `newest_in_state`
            .order_by(runs.c.job_id.desc(), runs.c.id.desc())
            .limit(most)
            .subquery()
            .select()
            for job_id in ids[start : start + 100]
        ]
        found += connection.execute(union_all(*parts))
    return found


def outcomes(connection: Connection, namespace: str, most: int) -> list[Outcomes]:
    """Each job's name, and the ids of its newest success and failure."""
    latest = (_newest("id", state).label(state) for state in ("succeeded", "failed"))
    query = select(jobs.c.id, jobs.c.name, *latest).where(jobs.c.namespace == namespace)
    return list(connection.execute(query.order_by(jobs.c.name).limit(most)))


def timings(connection: Connection, run_ids: Collection[int]) -> list[Timing]:
    columns = runs.c["id", "job_id", "state", "done", "start_at", "started_at", "ended_at"]
    return list(connection.execute(select(*columns).where(runs.c.id.in_(run_ids))))
