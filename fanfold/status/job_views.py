"""Views of jobs. They are read from the tables, so they work without the jobs' code."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection

from fanfold.status.models import PAGE, JobSummary, Page, PastRun, paged, rows_to_read, to_datetime
from fanfold_shared import schedules
from fanfold_shared.model import limits
from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.run_clock import seconds_run
from fanfold_shared.schedules import Cron
from fanfold_shared.store import reconciling, registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.reports.jobs import (
    JobWithSuccess,
    by_name,
    histories,
    slots_used_after,
    with_ids,
)
from fanfold_shared.store.scheduling import job_schedule, upstream

_HISTORY = 20
_LONG_HISTORY = 100


def jobs(
    store: Store, search: str | None = None, after: str | None = None, limit: int = PAGE
) -> Page[JobSummary]:
    """A page of jobs, ordered by name. `search` matches a part of the name, in any case."""
    search, after = (text and limits.storable(text, 1_000) for text in (search, after))
    with store.reading() as connection:
        rows = by_name(connection, store.namespace, search, after, rows_to_read(limit))
        return paged(rows, limit, _summaries(connection, rows[:limit], _HISTORY), key="name")


def job(store: Store, name: str) -> JobSummary:
    job_id = registry.require(store, limits.storable(name, 1_000)).id
    with store.reading() as connection:
        return _summaries(connection, with_ids(connection, [job_id]), _LONG_HISTORY)[0]


def _summaries(
    connection: Connection, rows: Sequence[JobWithSuccess], most: int
) -> list[JobSummary]:
    past: defaultdict[int, list[PastRun]] = defaultdict(list)
    ids = [row.id for row in rows]
    found = histories(connection, ids, most)
    reconciled = reconciling.figures_of(
        connection, [it.id for it in found if it.state == "succeeded"]
    )
    for run in found:
        past[run.job_id].append(
            PastRun(
                id=run.id,
                state=run.state,
                scheduled_for=run.scheduled_for,
                ended_at=to_datetime(run.ended_at),
                seconds=seconds_run(run, run.ended_at) if run.ended_at else None,
                verdict=reconciling.verdict_of(reconciled[run.id])
                if run.id in reconciled
                else None,
            )
        )
    used: defaultdict[int, set[datetime]] = defaultdict(set)
    for job_id, slot in slots_used_after(connection, ids, to_datetime(rows[0].now)) if rows else ():
        used[job_id].add(slot)
    summaries = ((row, _summary(row, past[row.id], used[row.id])) for row in rows)
    return [_as_follower(connection, row, summary) for row, summary in summaries]


def _as_follower(connection: Connection, row: JobWithSuccess, summary: JobSummary) -> JobSummary:
    """It has the zone of the jobs that it is After, and says which of them it still awaits."""
    if row.follows:
        summary.zone = str(job_schedule.zone_of(job_schedule.head_on(connection, row)))
    names = upstream.awaited(connection, row) if row.follows == registry.SEVERAL else []
    if not 0 < len(names) < len(registry.upstream_of(row.definition | row.overrides)):
        return summary
    words = f"{summary.schedule}, and waits for {' and '.join(names)}"
    return summary.model_copy(update={"schedule": words})


def _summary(row: JobWithSuccess, history: list[PastRun], used: set[datetime]) -> JobSummary:
    firings = job_schedule.next_firings(row, row.now, len(used) + 1)
    coming = (slot.astimezone(UTC) for slot in firings)
    problem = row.problem or ("No live process has its code." if row.absent_since else None)
    return JobSummary(
        name=row.name,
        **_described(registry.settings_of(row)),
        is_overridden="schedule" in row.overrides,
        is_paused=job_schedule.why_paused(row) is not None,
        why_paused=job_schedule.why_paused(row),
        problem=problem,
        next_at=next((slot for slot in coming if slot not in used), None),
        last_success_at=to_datetime(row.succeeded_at),
        history=sorted(history, key=lambda run: run.id, reverse=True),
    )


def unregistered(code: Job) -> JobSummary:
    """The summary of a job that is in the code, but that no process has stored yet."""
    schedule = code.options.schedule
    coming = schedule.next_after(datetime.now(UTC)) if isinstance(schedule, Cron) else None
    return JobSummary(
        name=code.name,
        **_described(JobSettings.of(code.definition(), {})),
        next_at=coming and coming.astimezone(UTC),
    )


def _described(settings: JobSettings) -> dict[str, Any]:
    return {
        **{name: getattr(settings, name) for name in ("queue", "concurrency", "rate", "max_runs")},
        "schedule": settings.schedule and schedules.in_words(settings.schedule),
        "zone": str(schedules.zone_of(settings.schedule or {})),
        "is_plain": settings.plain,
    }
