"""Which jobs a run of `After(a, b, ...)` still waits for.

A success of the first job makes the run, with its slot and window. The ticker lets it start once
each of the others has succeeded for the same period.
"""

from datetime import UTC, datetime, timedelta, tzinfo

from sqlalchemy import Connection, func, select

from fanfold_shared.model.rows import JobRow, RunRow
from fanfold_shared.schedules import Cron, slots
from fanfold_shared.schedules.slots import TICK, Period
from fanfold_shared.store import registry
from fanfold_shared.store.scheduling import job_schedule
from fanfold_shared.store.schema import runs

_HOUR = timedelta(hours=1)


def awaited(connection: Connection, job: JobRow, run: RunRow | None = None) -> list[str]:
    """Without a run, the jobs that have not succeeded since this one last fired."""
    names = registry.upstream_of(job.definition | job.overrides)[1 if run else 0 :]
    others = ((name, registry.read(connection, job.namespace, name)) for name in names)
    return [name for name, other in others if not (other and _is_done(connection, job, run, other))]


def _is_done(connection: Connection, job: JobRow, run: RunRow | None, other: JobRow) -> bool:
    if run and run.origin != "manual":
        cron = job_schedule.schedule_of(job_schedule.head_on(connection, other))
        if isinstance(cron, Cron):
            return _has_done_period(connection, run, other, cron)
    # With no times of its own to go by, any success since the last firing counts.
    released = select(func.max(runs.c.start_at)).where(runs.c.job_id == job.id)
    released = released.where(runs.c.waits_for.is_(None), runs.c.state != "skipped")
    is_new = runs.c.ended_at > (connection.scalar(released) or 0)
    if run and run.origin != "manual":
        is_new &= runs.c.origin.in_(("manual", "schedule"))
        is_new |= runs.c.scheduled_for == run.scheduled_for
    success = select(runs.c.id).filter_by(job_id=other.id, state="succeeded").where(is_new)
    return connection.scalar(success.order_by(runs.c.id.desc()).limit(1)) is not None


def _has_done_period(connection: Connection, run: RunRow, other: JobRow, cron: Cron) -> bool:
    """Whether its runs have succeeded from its slot for the window's start to that for the end."""
    last, before = (_slot_for(cron, each) for each in (run.scheduled_for, run.window_start))
    if last is None or before is None:
        return False
    start = min(before, last - TICK)
    found = connection.execute(
        select(*runs.c["scheduled_for", "window_start", "state"])
        .where(runs.c.job_id == other.id, runs.c.origin != "manual", runs.c.state != "skipped")
        .where(runs.c.scheduled_for > start)
        # A slot that it skipped is in a later run's window.
        .where((runs.c.scheduled_for <= last) | (runs.c.window_start < last))
    ).all()
    done = {each.scheduled_for for each in found if each.state == "succeeded"}
    return done == {each.scheduled_for for each in found} and max(done, default=start) >= last


def _slot_for(cron: Cron, moment: datetime) -> datetime | None:
    """Its last slot by the end of that day if it is daily, of that hour if hourly, or by then."""
    if (slot := slots.slot_before(cron, moment + TICK)) is None:
        return None
    following = next(slots.slots_after(cron, slot), slot)
    end = _end_of(Period(slot.astimezone(UTC), following, cron.tz), moment, cron.tz)
    slot = slots.slot_before(cron, end + TICK)
    return slot and slot.astimezone(UTC)


def _end_of(period: Period, moment: datetime, zone: tzinfo) -> datetime:
    if period.is_daily_or_slower:
        return slots.end_of(slots.day_of(moment, zone), zone)
    if period.length >= _HOUR:
        hour = moment.astimezone(zone).replace(minute=0, second=0, microsecond=0)
        return hour.astimezone(UTC) + _HOUR - TICK
    return moment
