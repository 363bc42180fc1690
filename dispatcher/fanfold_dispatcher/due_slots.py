"""Works out which of a job's slots are due, from its row alone. No database, and no lock held."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from fanfold_shared import schedules
from fanfold_shared.model.rows import JobRow
from fanfold_shared.schedules import After, Cron, Delay, Every, Schedule, Timetable
from fanfold_shared.schedules.behind import LATE_SECONDS
from fanfold_shared.schedules.slots import Period, Stride, day_of, slot_before, slots_after
from fanfold_shared.store import registry
from fanfold_shared.store.scheduling.firing import Tick

_SLOTS_PER_TICK = 500


class _Forgotten:
    """Stands for a schedule whose code is gone, of which only the stored slot is known."""

    def next_after(self, moment: datetime) -> None:
        return None


_FORGOTTEN = _Forgotten()
_sampled: dict[int, tuple[Schedule, str]] = {}  # by id, which holding the schedule keeps unique


def unchanged(row: JobRow, problem: str | None = None) -> Tick:
    """The tick that leaves the job where it is."""
    return Tick(
        row, row.followed, last_slot=row.last_slot, next_slot=row.next_slot, problem=problem
    )


def next_tick(row: JobRow, schedule: Schedule | None) -> Tick:
    """`schedule` is the one that the job's settings name now."""
    spec = registry.settings_of(row).schedule
    now = datetime.fromtimestamp(row.now, UTC)
    if spec == row.followed:
        return _continue(row, schedule, now)
    # What the old schedule still owes comes first: runs, or a record if the job has none any more.
    if row.followed and row.next_slot and row.next_slot <= now and _kind(row) != "delay":
        old = schedules.from_spec(row.followed)
        owed = _continue(row, old or _FORGOTTEN, now)
        is_long_owed = (now - row.next_slot).total_seconds() > LATE_SECONDS
        owed = replace(owed, is_dropped=not spec, has_unknown=old is None and is_long_owed)
        # The old one gets no next slot, or a fast one would never stop owing.
        return replace(owed, next_slot=owed.next_slot if owed.has_more else None, look_again=True)
    return replace(_begin(row, schedule, now), followed=spec)


def warm(row: JobRow) -> None:
    """Do a coming tick's slow part ahead of its time."""
    if (
        row.next_slot
        and row.followed
        and isinstance(cron := schedules.from_spec(row.followed), Cron)
    ):
        _slot_after(cron, row.next_slot)


def _begin(row: JobRow, schedule: Schedule | None, now: datetime) -> Tick:
    """A schedule owes nothing for the time before a ticker saw it."""
    if schedule is None or isinstance(schedule, After):
        return Tick(row)
    if isinstance(schedule, Delay):
        return Tick(row, last_slot=now, next_slot=schedule.first(now), window_start=now)
    slot = schedule.first(now) if isinstance(schedule, Every) else _slot_after(schedule, now)
    # The first window is a whole one, so that a daily report's first day is not cut short.
    start = slot_before(schedule, slot) if slot and not row.covered_upto else None
    passed = _passed_slot(row, schedule, slot) if slot else None
    return Tick(row, last_slot=now, next_slot=slot, window_start=start or now, passed_slot=passed)


def _passed_slot(row: JobRow, schedule: Schedule, coming: datetime) -> datetime | None:
    """Moving a nightly job from 03:30 to 02:00, at 03:00, must not lose that night."""
    if not (isinstance(schedule, Cron) and row.next_slot and _kind(row) == "cron"):
        return None
    passed = slot_before(schedule, coming)
    if not passed or (row.covered_upto and passed <= row.covered_upto):
        return None
    awaited = day_of(row.next_slot, schedules.zone_of(row.followed or {}))
    is_daily = Period(passed, coming, schedule.tz).is_daily_or_slower
    return passed if is_daily and day_of(passed, schedule.tz) >= awaited else None


def _kind(row: JobRow) -> str | None:
    """Of the schedule that gave the job's stored slots."""
    return row.followed["kind"] if row.followed else None


def _continue(row: JobRow, schedule: Schedule | None, now: datetime) -> Tick:
    tick, slot = unchanged(row), row.next_slot
    if schedule is None or isinstance(schedule, After):
        return tick
    if isinstance(schedule, Delay):
        if slot is None or slot > now or row.overrides.get("paused"):
            return tick
        slot = max(slot, datetime.fromtimestamp(row.resumed_at or 0, UTC))
        return replace(tick, slots=[slot], last_slot=slot, next_slot=None)
    if slot is None or slot > now:
        if _kind(row) == "custom":  # its code may have changed, and left no sign
            slot = _slot_after(schedule, row.last_slot or now)
            slot = _slot_after(schedule, now) if slot and slot <= now else slot
        return replace(tick, next_slot=slot)
    slots, later = _due_slots(schedule, slot, now)
    return replace(
        tick,
        slots=slots,
        behind=registry.settings_of(row).behind or _default_behind(row, schedule),
        last_slot=slots[-1],
        next_slot=later,
        has_more=later is not None and later <= now,
        first_period=_first_period(row, schedule, slot),
    )


def _first_period(row: JobRow, schedule: Schedule, slot: datetime) -> Period | None:
    """From the cron's slot before, if that one made no run, as after a change."""
    if not isinstance(schedule, Cron) or row.covered_upto in (None, row.last_slot):
        return None
    before = slot_before(schedule, slot)
    return Period(before, slot, schedule.tz) if before else None


def _default_behind(row: JobRow, schedule: Schedule) -> str:
    """For users' code it takes many calls, so it is worked out once."""
    if _kind(row) != "custom":
        return schedules.default_behind(schedule)
    if id(schedule) not in _sampled:
        _sampled[id(schedule)] = schedule, schedules.default_behind(schedule)
    return _sampled[id(schedule)][1]


def _due_slots(
    schedule: Timetable, first: datetime, now: datetime
) -> tuple[Sequence[datetime], datetime | None]:
    """The slots from `first` that are due, and the one after them."""
    if type(schedule) is Every:
        period = timedelta(seconds=schedule.period)
        count = (now - first) // period + 1
        return Stride(first, period, range(count)), first + count * period
    slots = [first]
    while (later := _slot_after(schedule, slots[-1])) and later <= now:
        if len(slots) == _SLOTS_PER_TICK:
            break
        slots.append(later)
    return slots, later


def _slot_after(schedule: Timetable, moment: datetime) -> datetime | None:
    if type(schedule) is Cron and not callable(schedule.skip):
        return _cron_slot_after(schedule, moment)
    return next(slots_after(schedule, moment), None)


@lru_cache(maxsize=4096)
def _cron_slot_after(cron: Cron, moment: datetime) -> datetime | None:
    return next(slots_after(cron, moment), None)
