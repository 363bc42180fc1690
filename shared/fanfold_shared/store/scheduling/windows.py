"""Which stretches of time a job's runs have taken, so that no new run's window overlaps them."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple, Protocol

from sqlalchemy import Connection, bindparam, func, select

from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.rows import JobRow
from fanfold_shared.model.states import RunState
from fanfold_shared.store import registry
from fanfold_shared.store.schema import Moment, runs

_FOR_EVER = datetime(9999, 1, 1, tzinfo=UTC)


class Span(NamedTuple):
    start: datetime
    end: datetime

    def as_columns(self) -> dict[str, datetime]:
        return {"window_start": self.start, "window_end": self.end}


class SlotRun(Protocol):
    """A run that has used up a slot. Its window ends at that slot, or before."""

    id: int
    state: RunState
    slot: datetime
    zone: str
    window_start: datetime
    window_end: datetime


_OF_JOB = runs.c.job_id == bindparam("job")
# Scheduled runs' windows are in order, so no run after this one reaches back before its slot.
_NEXT_SCHEDULED = (
    select(runs.c.slot)
    .where(_OF_JOB, runs.c.slot >= bindparam("end"), runs.c.origin == "schedule")
    .where(runs.c.window_start < runs.c.window_end)
    .order_by(runs.c.slot)
    .limit(1)
    .correlate(None)
    .scalar_subquery()
)
_NEAR = (
    select(*runs.c["id", "state", "slot", "zone", "window_start", "window_end"])
    .where(_OF_JOB, runs.c.slot >= bindparam("start"))
    .where(runs.c.slot <= func.coalesce(_NEXT_SCHEDULED, bindparam("never", _FOR_EVER, Moment)))
    .order_by(runs.c.slot)
)


def runs_near(connection: Connection, job_id: int, span: Span) -> Sequence[SlotRun]:
    """By slot, the runs whose slot or window may lie in the span."""
    return connection.execute(_NEAR, {"job": job_id, **span._asdict()}).all()


def of(found: Iterable[SlotRun]) -> list[Span]:
    return [Span(run.window_start, run.window_end) for run in found]


def gaps(span: Span, taken: Iterable[Span]) -> list[Span]:
    """The parts of the span that lie in none of `taken`, in order."""
    found, start = [], span.start
    for other in sorted(each for each in taken if each.start < each.end):
        found.append(Span(start, min(other.start, span.end)))
        start = max(start, other.end)
    return [gap for gap in (*found, Span(start, span.end)) if gap.start < gap.end]


def not_done_upstream(connection: Connection, job: JobRow, span: Span) -> list[Span]:
    """The parts of the span that an `After` job must leave until its upstream job has done them."""
    upstream = registry.leading(connection, job)
    if upstream is None:
        return []
    done = of(run for run in runs_near(connection, upstream.id, span) if run.state == "succeeded")
    return gaps(Span(max(span.start, upstream.forgotten_upto or span.start), span.end), done)


def earliest_start(settings: JobSettings, start_at: float, window_end: datetime) -> float:
    """A run that must wait for its window's end should not hold up the job's others meanwhile."""
    return max(start_at, window_end.timestamp()) if settings.reads_window else start_at
