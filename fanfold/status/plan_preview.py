"""`fanfold plan`: what a run of a job would walk, found without creating a run."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Connection

from fanfold.app import App
from fanfold_shared import schedules
from fanfold_shared.model import lanes
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.model.jobs import Job
from fanfold_shared.runtime.run_context import RunFacts, source_of
from fanfold_shared.runtime.window import Window
from fanfold_shared.sources import Rows, Source, Walk


class HeavyKey(BaseModel):
    key: str
    rows: int


class Plan(BaseModel):
    """The figures are those of the outermost source. Those under it depend on each parent."""

    job: str
    source: str | None  # None for a plain job, which is one call
    rows: int
    levels: list[str]  # the columns that it is cut by, coarse to fine
    inner_sources: int  # added with `then`
    is_table: bool
    index: str | None
    heaviest: list[HeavyKey]
    advice: str | None  # the CREATE INDEX that would serve `by`, or the key


class _ReadOnly:
    """Gives a `Walk` its databases when there is no run, and refuses to store anything."""

    def __init__(self, app: App, job: Job) -> None:
        self._app = app
        self._lane = lanes.for_queue(job.options.queue)

    def reading(self, db: str | None) -> AbstractContextManager[Connection]:
        return self._app.deployment.databases[db].reading()

    def stored_chunk(self, scope: str, number: int) -> str | None:
        return None

    def store_chunks(self, scope: str, chunks: Iterable[str], /) -> None:
        raise UsageError("A dry run stores no items.")

    def worker_count(self) -> int:
        return len(self._app.store.fleet().serving(self._lane))


def source_now(app: App, job: Job, params: Mapping[str, Any] | None = None) -> Source:
    """The source of a manual run that was triggered now."""
    schedule = job.definition()["schedule"] or {}
    now = datetime.now(UTC).astimezone(schedules.zone_of(schedule))
    facts = RunFacts(job.name, 0, now, Window(now, now), job.parse_params(job.dump_params(params)))
    return source_of(job, facts, app.deployment.databases.own.connect)


def walk_over(source: Source, app: App, job: Job) -> Walk:
    return Walk(source, _ReadOnly(app, job))


def plan(app: App, name: str, params: Mapping[str, Any] | None = None) -> Plan:
    """Counts the source's rows, which may scan its table."""
    if name not in app.deployment.jobs:
        raise unknown("job", name, app.deployment.jobs)
    job = app.deployment.jobs[name]
    source = source_now(app, job, params)
    survey = walk_over(source, app, job).survey()
    return Plan(
        job=name,
        source=None if job.is_plain else source.shape,
        rows=survey.rows,
        levels=[] if job.is_plain else list(survey.key_columns),
        inner_sources=len(source.below),
        is_table=isinstance(source, Rows),
        index=survey.index,
        heaviest=[HeavyKey(key=key, rows=rows) for key, rows in survey.heaviest],
        advice=survey.advice,
    )
