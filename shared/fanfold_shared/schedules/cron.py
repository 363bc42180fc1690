"""A cron schedule: an expression, its time zone and the holidays that it skips."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta, tzinfo
from typing import Never

from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules import dialects, zones
from fanfold_shared.schedules.options import Holidays, read_holidays, refuse_misspelt
from fanfold_shared.schedules.pattern import SEARCH_YEARS, Pattern, end_of


@dataclass(init=False, unsafe_hash=True)
class Cron:
    """Fires at the times that a Unix, Spring or Quartz cron expression names.

    `tz` is UTC unless given. `dialect` is needed only where Spring and Quartz read the expression
    differently. `skip` leaves out holidays: dates, a container of them, or a function of a date.
    """

    expr: str
    tz: tzinfo
    dialect: str
    skip: frozenset[date] | Callable[[date], bool] = field(hash=False, repr=False)
    pattern: Pattern = field(compare=False, repr=False)

    def __init__(
        self,
        expr: str,
        tz: str | tzinfo | None = None,
        dialect: str | None = None,
        skip: Holidays | None = None,
        **misspelt: Never,
    ) -> None:
        refuse_misspelt("Cron", misspelt, "tz", "dialect", "skip")
        if not isinstance(expr, str):
            raise UsageError(f'A cron expression is text, such as "0 2 * * *", not {expr!r}.')
        self.expr = " ".join(expr.split())
        self.tz = zones.find_zone(tz)
        self.dialect, self.pattern = dialects.read(
            self.expr, None if dialect is None else str(dialect).lower()
        )
        self.skip = read_holidays(skip)

    def next_after(self, moment: datetime) -> datetime | None:
        """The first firing strictly after `moment`, or None if there is no more."""
        return self._nearest(zones.in_utc(moment), forward=True)

    def previous(self, moment: datetime) -> datetime | None:
        """The last firing strictly before `moment`, or None if there was none."""
        return self._nearest(zones.in_utc(moment), forward=False)

    def _nearest(self, moment: datetime, forward: bool) -> datetime | None:
        wall = moment.astimezone(self.tz).replace(tzinfo=None, fold=0)
        starts = [wall]
        if span := zones.repeated_span(wall, self.tz):
            # When clocks go back, an hour happens twice, and the second 01:10 comes after the first
            # 01:50. So the search also starts from the edge of that hour.
            starts.append(span[0] - timedelta(seconds=1) if forward else span[1])
        found = []
        for start in starts:
            for firing in self._firings_from(start, forward):
                if firing > moment if forward else firing < moment:
                    found.append(firing)
                    break
        return zones.in_zone(min(found) if forward else max(found), self.tz) if found else None

    def _firings_from(self, wall: datetime, forward: bool) -> Iterator[datetime]:
        is_holiday = self.skip if callable(self.skip) else self.skip.__contains__
        first = match = self.pattern.nearest(wall, forward)
        # The bound ends the search when `skip` leaves out every day.
        while first and match and abs(match.year - first.year) <= SEARCH_YEARS:
            if is_holiday(match.date()):
                match = end_of(match.date(), forward)
            else:
                yield from self._instants(match)[:: 1 if forward else -1]
            match = self.pattern.nearest(match, forward)

    def _instants(self, wall: datetime) -> list[datetime]:
        """The instants at which a matching wall time fires, given that clocks change.

        An expression that fires in every hour follows the clock: twice in a repeated hour, and not
        in a skipped one. Any other fires exactly once: at the first of two 01:30s, or at the clock
        change if 02:30 is skipped.
        """
        instants = zones.occurrences(wall, self.tz)
        if self.pattern.every_hour:
            return instants
        return instants[:1] or [zones.change_at(wall, self.tz)]
