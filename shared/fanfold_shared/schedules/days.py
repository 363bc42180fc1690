"""The rule by which a slot of one schedule and a slot of another are the same day's."""

from datetime import date, datetime, timedelta, tzinfo
from typing import NamedTuple

_SHORTEST_DAY, _LONGEST_DAY = timedelta(hours=23), timedelta(hours=25)
# A run can stand for a slot whose period is less than this many times as long as its own. So a
# daily run can stand for Friday to Monday (3 days), but not for a week (7).
_LIKE_LENGTHS = 5
SAME_DAY_WITHIN = timedelta(days=2)  # slots of one date are closer than this, in any zones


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
