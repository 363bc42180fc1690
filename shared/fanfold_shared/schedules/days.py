"""The rule by which a slot of one schedule and a slot of another are the same day's."""

from datetime import date, datetime, timedelta, tzinfo
from typing import NamedTuple

_SHORTEST_DAY, _LONGEST_DAY = timedelta(hours=23), timedelta(hours=25)
_LIKE_LENGTHS = 5  # a weekend is like a day, and a week is not
SAME_DAY_WITHIN = timedelta(days=2)  # in any two zones


class Period(NamedTuple):
    """The time from the slot before up to a slot, and the zone of their schedule."""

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
        """Whether the run's period is long enough to stand for this one."""
        are_slow = self.is_daily_or_slower and run.is_daily_or_slower
        return are_slow and self.length < _LIKE_LENGTHS * run.length

    def is_same_day_as(self, run: "Period") -> bool:
        return self.goes_by_day_with(run) and self.day == run.day


def day_of(slot: datetime, zone: tzinfo) -> date:
    """The date that the slot's handler sees."""
    return slot.astimezone(zone).date()
