"""Slots: listing them, the period that each covers, and reading one as people write it."""

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import islice, takewhile
from typing import Any, NamedTuple, overload

from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules.cron import Cron
from fanfold_shared.schedules.kinds import After, Delay, Every, Schedule, Timetable, following

TICK = timedelta(microseconds=1)
When = datetime | date | str
_YEARS = range(1900, 9000)
_LOOK_BACK_DOUBLINGS = 28  # from a second to over four years
_LOOK_BACK_SLOTS = 10_000

_SHORTEST_DAY, _LONGEST_DAY = timedelta(hours=23), timedelta(hours=25)
# A run can stand for a slot whose period is less than this many times as long as its own. So a
# daily run can stand for Friday to Monday (3 days), but not for a week (7).
_LIKE_LENGTHS = 5
SAME_DAY_WITHIN = timedelta(days=2)  # slots of one date are closer than this, in any zones


class Stride(Sequence[datetime]):
    """Slots at a fixed rate. Like a `range`, it computes each one and stores none."""

    def __init__(self, first: datetime, period: timedelta, steps: range) -> None:
        self._first, self._period, self._steps = first, period, steps

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, index: int) -> datetime: ...
    @overload
    def __getitem__(self, index: slice) -> "Stride": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Stride(self._first, self._period, self._steps[index])
        return self._first + self._steps[index] * self._period


def slots_after(schedule: Timetable, moment: datetime) -> Iterator[datetime]:
    """The slots after `moment`. They are in UTC, since within a zone Python compares wall times."""
    while slot := following(schedule, moment):
        moment = slot.astimezone(UTC)
        yield moment


def slot_before(schedule: Schedule | None, slot: datetime) -> datetime | None:
    """The previous slot. A custom schedule only looks forward, so it is asked from ever earlier."""
    if schedule is None or isinstance(schedule, Delay | After):
        return None
    if isinstance(schedule, Cron):
        return schedule.previous(slot)
    if isinstance(schedule, Every):
        return slot - timedelta(seconds=schedule.period)
    for doubling in range(_LOOK_BACK_DOUBLINGS):
        later = slots_after(schedule, slot - timedelta(seconds=2**doubling))
        if found := list(islice(takewhile(lambda each: each < slot, later), _LOOK_BACK_SLOTS)):
            return found[-1]
    return None


def read_when(when: When, zone: tzinfo, what: str) -> datetime | date:
    """A day, or an instant in UTC. Text without an offset is a wall time in `zone`."""
    given = when
    if isinstance(when, str):
        try:
            is_day = len(when) <= len("2030-01-31")
            when = date.fromisoformat(when) if is_day else datetime.fromisoformat(when)
        except ValueError:
            raise UsageError(
                f"{what} must look like 2030-01-31, 2030-01-31T02:00 or 2030-01-31T02:00+08:00, "
                f"not {given!r}."
            ) from None
        if isinstance(when, datetime) and when.tzinfo is None:
            when = when.replace(tzinfo=zone)
    if not isinstance(when, date) or when.year not in _YEARS:
        raise UsageError(f"{what} must be a datetime between 1900 and 8999, not {given!r}.")
    if not isinstance(when, datetime):
        return when
    if when.utcoffset() is None:
        raise UsageError(
            f"{what} needs a time zone, as in datetime(..., tzinfo=UTC): {when} could be any of "
            "several instants."
        )
    return when.astimezone(UTC)


def start_of(when: datetime | date, zone: tzinfo) -> datetime:
    if isinstance(when, datetime):
        return when
    return datetime.combine(when, time(), zone).astimezone(UTC)


def end_of(when: datetime | date, zone: tzinfo) -> datetime:
    return when if isinstance(when, datetime) else start_of(when + timedelta(days=1), zone) - TICK


class Period(NamedTuple):
    """The time from the previous slot up to a slot, and the zone of their schedule.

    When a schedule is changed, periods decide whether an old run and a new slot are for the same
    day, so that the day is not done twice.
    """

    start: datetime
    slot: datetime
    zone: tzinfo

    @property
    def length(self) -> timedelta:
        return self.slot - self.start

    @property
    def day(self) -> date:
        return day_of(self.slot, self.zone)

    @property
    def is_daily_or_slower(self) -> bool:
        return self.length >= _SHORTEST_DAY

    @property
    def spans_several_days(self) -> bool:
        return self.length > _LONGEST_DAY

    def goes_by_day_with(self, run: "Period") -> bool:
        """Whether both are daily or slower, and the run's period is long enough to replace this."""
        are_slow = self.is_daily_or_slower and run.is_daily_or_slower
        return are_slow and self.length < _LIKE_LENGTHS * run.length

    def is_same_day_as(self, run: "Period") -> bool:
        return self.goes_by_day_with(run) and self.day == run.day


def day_of(slot: datetime, zone: tzinfo) -> date:
    """The date that the slot's handler sees."""
    return slot.astimezone(zone).date()
