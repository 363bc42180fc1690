"""The hours of the day in which a job works: `during="01:00-05:00"`."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import NamedTuple

from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules import zones

_TIME = r"\s*([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)\s*"
_SPAN = re.compile(f"{_TIME}-{_TIME}", re.ASCII)


class Hours(NamedTuple):
    """From `start` until just before `end`, on the wall. They may pass midnight."""

    start: time
    end: time

    @classmethod
    def parse(cls, text: str) -> "Hours":
        if not (span := _SPAN.fullmatch(text)):
            raise UsageError(
                f'during= takes two times on a 24-hour clock, as in "22:00-05:30", not {text!r}.'
            )
        hours = cls(*(time(int(span[n]) % 24, int(span[n + 1])) for n in (1, 3)))
        if hours.start == hours.end:
            raise UsageError(
                f"during={text!r} ends when it starts. For a job that works all day, leave it out."
            )
        return hours

    def opens_at(self, now: float, zone: tzinfo) -> float | None:
        """When the hours next begin, or None if `now` is inside them."""
        today = datetime.fromtimestamp(now, UTC).astimezone(zone).date()
        for days in range(-1, 3):
            day = today + timedelta(days)
            last_day = day + timedelta(self.end < self.start)
            opens = _instants(datetime.combine(day, self.start), zone)[0]
            closes = _instants(datetime.combine(last_day, self.end), zone)[-1]
            if opens < closes and now < closes:
                return opens if now < opens else None
        raise AssertionError("no clock change takes out two days")


def _instants(wall: datetime, zone: tzinfo) -> list[float]:
    """A time that a clock change skips falls on that change."""
    moments = zones.occurrences(wall, zone) or [zones.change_at(wall, zone)]
    return [moment.timestamp() for moment in moments]
