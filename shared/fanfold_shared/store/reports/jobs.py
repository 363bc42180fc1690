"""Jobs, with their latest runs."""

import unicodedata
from collections.abc import Collection
from datetime import datetime
from itertools import islice
from typing import Any, Protocol

from sqlalchemy import Connection, select, union_all

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.rows import JobRow
from fanfold_shared.model.run_clock import Timed
from fanfold_shared.model.states import RunState
from fanfold_shared.store.reports.runs import newest_in_state
from fanfold_shared.store.schema import jobs, runs


class JobWithSuccess(JobRow, Protocol):
    succeeded_at: float | None


class EarlierRun(Timed, Protocol):
    id: int
    job_id: int
    state: RunState
    scheduled_for: datetime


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
    idle_seconds: float


def _newest(column: str, state: str) -> Any:
    """A column of the job's newest run in a state."""
    own = runs.alias()
    query = select(own.c[column]).where(own.c.job_id == jobs.c.id)
    return newest_in_state(query, own, state).limit(1).scalar_subquery()


_CLOCK = ("started_at", "stopped_at", "ended_at", "idle_seconds")
_JOBS = select(jobs, NOW.label("now"), _newest("ended_at", "succeeded").label("succeeded_at"))


def by_name(
    connection: Connection, namespace: str, search: str | None, after: str | None, most: int
) -> list[JobWithSuccess]:
    """Names are matched here, since SQLite knows the cases of ASCII letters only."""
    later = jobs.c.namespace == namespace, jobs.c.name > (after or "")
    query, wanted = select(jobs.c.id, jobs.c.name).where(*later), _folded(search or "")
    names = connection.execute(query.order_by(jobs.c.name).limit(None if wanted else most)).all()
    found = (job_id for job_id, name in names if wanted in _folded(name))
    return with_ids(connection, list(islice(found, most)))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()


def slots_used_after(
    connection: Connection, job_ids: Collection[int], moment: datetime
) -> list[tuple[int, datetime]]:
    """Coming slots that were run early, each with its job."""
    ahead = runs.c.job_id.in_(job_ids), runs.c.slot > moment
    found = connection.execute(select(runs.c.job_id, runs.c.slot).where(*ahead))
    return [(job_id, slot) for job_id, slot in found]


def with_ids(connection: Connection, ids: Collection[int]) -> list[JobWithSuccess]:
    return list(connection.execute(_JOBS.where(jobs.c.id.in_(ids)).order_by(jobs.c.name)))


def histories(connection: Connection, job_ids: Collection[int], most: int) -> list[EarlierRun]:
    """The newest runs of each job."""
    columns = runs.c[("id", "job_id", "state", "scheduled_for", *_CLOCK)]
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
    columns = runs.c[("id", "job_id", "state", "done", "start_at", *_CLOCK)]
    return list(connection.execute(select(*columns).where(runs.c.id.in_(run_ids))))
