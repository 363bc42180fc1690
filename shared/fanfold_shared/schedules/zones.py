"""Time zones, and what a clock change does to a time on the wall."""

import re
from bisect import bisect_left
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from fanfold_shared.model.errors import UsageError, unknown

_FIXED_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(1[0-8]|0?[0-9])(?::?([0-5][0-9]))?")
# This name means another zone on each machine, so two tickers could disagree.
_MACHINES_OWN = "localtime"


def find_zone(tz: str | tzinfo | None) -> tzinfo:
    """The zone that `tz` names. `str()` of the result names it again."""
    if tz is None or tz == "UTC":
        return UTC
    if isinstance(tz, timezone):
        tz = str(timezone(tz.utcoffset(None)))  # without the label that it may carry
    if not isinstance(tz, str | tzinfo):
        raise UsageError(f"tz must be a zone's name, such as 'Asia/Shanghai', not {tz!r}.")
    name = str(tz)
    if fixed := _FIXED_OFFSET.fullmatch(name):
        offset = timedelta(hours=int(fixed[2]), minutes=int(fixed[3] or 0))
        return timezone(offset if fixed[1] == "+" else -offset)
    try:
        if name != _MACHINES_OWN:
            return UTC if name == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    raise unknown("time zone", name, available_timezones() - {_MACHINES_OWN})


def in_utc(moment: datetime) -> datetime:
    """Convert to UTC. Within any other zone, Python compares and adds wall times, not instants."""
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise UsageError(
            f"A schedule needs a datetime with a zone, such as datetime.now(UTC), not {moment!r}."
        )
    return moment.astimezone(UTC)


def in_zone(instant: datetime, zone: tzinfo) -> datetime:
    """`instant` on the zone's clock.

    A time that happens twice gets its fixed offset. Under the zone itself Python would call the
    two passes equal to each other, and neither equal to the same instant in UTC.
    """
    local = instant.astimezone(zone)
    before, after = _offsets(local, zone)
    if before == after:
        return local
    return local.replace(tzinfo=timezone(after if local.fold else before, local.tzname() or ""))


def occurrences(wall: datetime, zone: tzinfo) -> list[datetime]:
    """The instants at which the clock shows `wall`: none in a gap, two in a repeated hour."""
    before, after = _offsets(wall, zone)
    if before < after:
        return []
    return [(wall - offset).replace(tzinfo=UTC) for offset in dict.fromkeys((before, after))]


def change_at(wall: datetime, zone: tzinfo) -> datetime:
    """The instant of the clock change that skips or repeats `wall`."""
    before, after = _offsets(wall, zone)
    earliest = (wall - max(before, after)).replace(microsecond=0, tzinfo=UTC)

    def has_changed(seconds: int) -> bool:
        return (earliest + timedelta(seconds=seconds)).astimezone(zone).utcoffset() == after

    span = range(abs(before - after) // timedelta(seconds=1) + 1)
    return earliest + timedelta(seconds=bisect_left(span, True, key=has_changed))


def repeated_span(wall: datetime, zone: tzinfo) -> tuple[datetime, datetime] | None:
    """The start and end, on the wall, of the repeated hour that `wall` lies in."""
    before, after = _offsets(wall, zone)
    if before <= after:
        return None
    change = change_at(wall, zone).replace(tzinfo=None)
    return change + after, change + before


def _offsets(wall: datetime, zone: tzinfo) -> tuple[timedelta, timedelta]:
    """The offsets before and after the change at `wall`: the same twice if there is none."""
    before, after = (wall.replace(tzinfo=zone, fold=fold).utcoffset() for fold in (0, 1))
    assert before is not None and after is not None
    return before, after
