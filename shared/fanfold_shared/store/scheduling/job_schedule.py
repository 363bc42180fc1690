"""The schedule that a job's row describes, overrides included, and its slots."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import islice

from sqlalchemy import Connection

from fanfold_shared import schedules
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.rows import JobRow
from fanfold_shared.schedules import After, Delay, Every, Schedule, Timetable
from fanfold_shared.schedules.slots import TICK, slots_after
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store

Code = Mapping[str, Job]


def schedule_of(row: JobRow, code: Code | None = None) -> Schedule | None:
    """None if the job has no schedule, or one that needs code which is not at hand."""
    spec = registry.settings_of(row).schedule
    if spec is None or spec["kind"] != "custom":
        return schedules.from_spec(spec) if spec else None
    own: Schedule | None = code[row.name].options.schedule if code and row.name in code else None
    return None if isinstance(own, Delay | After) else own


def zone_of(row: JobRow) -> tzinfo:
    return schedules.zone_of(registry.settings_of(row).schedule or {})


def in_words(row: JobRow) -> str:
    spec = registry.settings_of(row).schedule
    return schedules.in_words(spec) if spec else "only when triggered"


def why_paused(row: JobRow) -> str | None:
    """Such as "by an operator" or "after 3 failed runs"."""
    why: str | None = row.overrides.get("paused")
    return why


def next_firings(
    row: JobRow, now: float, count: int = 5, code: Code | None = None
) -> list[datetime]:
    """The job's coming slots in its zone, as far as they are known. A paused job has none."""
    if why_paused(row) or row.absent_since:
        return []
    zone = zone_of(row)
    coming = _coming(row, schedule_of(row, code), datetime.fromtimestamp(now, UTC))
    return [slot.astimezone(zone) for slot in islice(coming, count)]


def slots_from(row: JobRow, schedule: Timetable, start: datetime) -> Iterator[datetime]:
    """The job's slots at or after `start`, in UTC, be they past or to come."""
    if not isinstance(schedule, Every):
        return slots_after(schedule, start - TICK)
    # A fixed rate has the phase of the moment at which a ticker first saw it.
    is_followed = row.followed == registry.settings_of(row).schedule
    anchor = row.next_slot if is_followed and row.next_slot else start
    period = timedelta(seconds=schedule.period)
    return slots_after(schedule, start + (anchor - start) % period - period)


def head_of(store: Store, row: JobRow) -> JobRow:
    """The job whose slots this one has: itself, or the first in its chain of After."""
    if not row.follows:
        return row
    with store.reading() as connection:
        return head_on(connection, row)


def head_on(connection: Connection, row: JobRow) -> JobRow:
    seen = {row.name}
    while (up := registry.leading(connection, row)) and up.name not in seen:
        seen.add(up.name)
        row = up
    return row


def _coming(row: JobRow, schedule: Schedule | None, now: datetime) -> Iterator[datetime]:
    is_followed = row.followed == registry.settings_of(row).schedule
    if isinstance(schedule, Every):
        first = row.next_slot if is_followed and row.next_slot else schedule.first(now)
        yield from slots_from(row, schedule, max(first, now))
    elif schedule is not None and not isinstance(schedule, Delay | After):
        yield from slots_after(schedule, now)
    elif is_followed and row.next_slot:
        yield row.next_slot
