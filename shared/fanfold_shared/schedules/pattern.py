"""What a cron expression means, whatever its dialect: a set of times on the wall clock."""

from calendar import monthrange
from copy import copy
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from croniter import croniter

LAST = -1
# The rarest date that cron can name, 29 February on a given weekday, can be 40 years away.
SEARCH_YEARS = 41
# The calendar repeats every 28 years, so a date that fits none of these years never comes.
_CALENDAR_CYCLE = range(2000, 2028)
_SATURDAY, _SUNDAY = 5, 6


@dataclass(frozen=True, order=True)
class MonthDay:
    """`L`, `L-3`, `LW` or `15W`. Days from the end are negative, and `LAST` is the last."""

    day: int
    nearest_weekday: bool

    def matches(self, day: date) -> bool:
        first_weekday, length = monthrange(day.year, day.month)
        target = self.day if self.day > 0 else length + 1 + self.day
        if self.nearest_weekday and target > 0:
            weekday = (first_weekday + target - 1) % 7
            if weekday == _SATURDAY:
                target += 2 if target == 1 else -1
            elif weekday == _SUNDAY:
                target += -2 if target == length else 1
        return day.day == target


@dataclass(frozen=True, order=True)
class NthWeekday:
    """`FRI#2`, or `FRIL` with `nth` as `LAST`. Sunday is 0."""

    weekday: int
    nth: int

    def matches(self, day: date) -> bool:
        if day.isoweekday() % 7 != self.weekday:
            return False
        if self.nth == LAST:
            return day.day + 7 > monthrange(day.year, day.month)[1]
        return (day.day + 6) // 7 == self.nth


@dataclass(frozen=True)
class Pattern:
    """Each field's values, in order. Sunday is 0, and no years means every year."""

    seconds: tuple[int, ...]
    minutes: tuple[int, ...]
    hours: tuple[int, ...]
    days: tuple[int, ...]
    day_rules: tuple[MonthDay, ...]
    months: tuple[int, ...]
    weekdays: tuple[int, ...]
    weekday_rules: tuple[NthWeekday, ...]
    years: tuple[int, ...]
    either_day: bool  # one of the two day fields is enough, as in Unix

    @property
    def every_hour(self) -> bool:
        return len(self.hours) == 24

    def is_possible(self) -> bool:
        return any(
            self._allows(date(year, month, day))
            for year in self.years or _CALENDAR_CYCLE
            for month in self.months
            for day in range(1, monthrange(year, month)[1] + 1)
        )

    def nearest(self, wall: datetime, forward: bool) -> datetime | None:
        """The first matching time strictly after `wall`, or the last strictly before it."""
        while found := self._ask_croniter(wall, forward):
            day = found.date()
            if self._allows(day):
                return found
            step = timedelta(days=1 if forward else -1)
            while not self._allows(day + step) and (day + step).month == day.month:
                day += step
            wall = end_of(day, forward)
        return None

    def _allows(self, day: date) -> bool:
        by_month = day.day in self.days or any(rule.matches(day) for rule in self.day_rules)
        by_week = day.isoweekday() % 7 in self.weekdays or any(
            rule.matches(day) for rule in self.weekday_rules
        )
        return (by_month or by_week) if self.either_day else (by_month and by_week)

    def _ask_croniter(self, wall: datetime, forward: bool) -> datetime | None:
        from croniter import CroniterBadDateError

        cursor = copy(self._croniter)  # it keeps its position, and threads share a pattern
        seek = cursor.get_next if forward else cursor.get_prev
        try:
            return seek(datetime, start_time=wall)
        except CroniterBadDateError:
            return None

    @cached_property
    def _croniter(self) -> "croniter":
        """A croniter for this pattern, given as plain lists of numbers, which no dialect disputes.

        croniter lacks several of the L, W and # rules, so with those it offers every day and
        `_allows` chooses. It is imported only here because the import is slow.
        """
        from croniter import croniter

        has_rules = self.day_rules or self.weekday_rules
        days, weekdays = ((), ()) if has_rules else (self.days, self.weekdays)
        fields = (self.minutes, self.hours, days, self.months, weekdays, self.seconds, self.years)
        text = " ".join(
            ",".join(map(str, values)) if 0 < len(values) < size else "*"
            for values, size in zip(fields, (60, 24, 31, 12, 7, 60, 131), strict=True)
        )
        reach = 200 if self.years else SEARCH_YEARS
        return croniter(text, day_or=self.either_day, max_years_between_matches=reach)


def end_of(day: date, forward: bool) -> datetime:
    """Where to search from so as to skip `day`: its last second, or its first when going back."""
    return datetime.combine(day, time(23, 59, 59) if forward else time.min)
