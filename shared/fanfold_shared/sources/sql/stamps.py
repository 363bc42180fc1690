"""The column that `since=` follows: a time, or a number that rises."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.positions import StampRange
from fanfold_shared.sources.sql import refusals
from fanfold_shared.sources.sql.columns import AS_STORED, KeyColumn, as_stored, canonical
from fanfold_shared.sources.sql.selects import Column

# The latest time that can count as past, with a second for an application whose clock is ahead.
# Without a zone, an hour that is about to repeat is not past until it comes for the second time.
_POSTGRES_INSTANT = "now() + interval '1 s'"
_POSTGRES_LOCAL = (
    "least(localtimestamp, (now() + interval '1 h')::timestamp - interval '1 h') + interval '1 s'"
)
_MYSQL_LOCAL = (
    "LEAST(NOW(6), FROM_UNIXTIME(UNIX_TIMESTAMP() + 3601) - INTERVAL 1 HOUR) + INTERVAL 1 SECOND"
)
_ZONE_STEP_SECONDS = 900  # every zone's offset is a multiple of this
_AHEAD_SECONDS = 2
_EPOCH_UNITS = (1, 1e3, 1e6, 1e9)  # a number may be a time in seconds, or in one of their parts
_RECENT_SECONDS = 60


class Stamp:
    def __init__(self, key: KeyColumn) -> None:
        self.key, kind = key, key.reflected.type
        self.is_number = isinstance(kind, sa.Integer | sa.Numeric | sa.Float)
        self._is_text = not (key.on_mysql or key.on_postgres or self.is_number)
        is_time = isinstance(kind, sa.DateTime) or (self._is_text and isinstance(kind, sa.String))
        if not (self.is_number or is_time):
            raise UsageError(
                f"since= needs a date with a time, or a number that rises, and {key.name} is a "
                f"{type(kind).__name__}. Add a column such as updated_at, with an index."
            )

    def within(self, stamps: StampRange) -> sa.ColumnElement[bool]:
        """Only a job's first run has the rows with no stamp."""
        column = as_stored(self.key.column)
        below = sa.false() if stamps.upto is None else column <= self._bound(stamps.upto)
        if not stamps.is_first:
            return below if stamps.after is None else (column > self._bound(stamps.after)) & below
        return sa.or_(below, column.is_(None)) if self.key.nullable else below

    def beyond(self, stamps: StampRange) -> sa.ColumnElement[bool]:
        column = as_stored(self.key.column)
        return column.is_not(None) if stamps.upto is None else column > self._bound(stamps.upto)

    def _bound(self, value: Any) -> Column:
        return sa.bindparam(None, self.key.bound(value), AS_STORED)

    def newest(self, connection: sa.Connection) -> tuple[Any, Any]:
        """The highest stamp that is not in the future, and the highest of all.

        A mark in the future would hide every change until then.
        """
        key = self.key
        is_in_zone = key.on_mysql and isinstance(key.reflected.type, sa.TIMESTAMP)
        if is_in_zone and refusals.has_clock_changes(connection):
            raise UsageError(
                f"since= follows {key.name}, a TIMESTAMP, and an hour comes twice a year in the "
                f"session's time zone, so changes would be missed. {refusals.CONNECT_IN_UTC}"
            )
        highest = canonical(connection.scalar(key.highest))
        if highest is None or self.is_number:
            return highest, highest
        as_number(highest)  # refuses text that is not a time
        return canonical(connection.scalar(key.highest.where(self._is_past()))), highest

    def _is_past(self) -> sa.ColumnElement[bool]:
        key = self.key
        if self._is_text:
            return sa.func.julianday(key.stored) <= sa.func.julianday("now", "+1 second")
        has_zone = getattr(key.reflected.type, "timezone", False)
        on_postgres = _POSTGRES_INSTANT if has_zone else _POSTGRES_LOCAL
        return key.stored <= sa.literal_column(_MYSQL_LOCAL if key.on_mysql else on_postgres)


def as_number(stamp: Any) -> float:
    """It never falls as stamps rise. A time with no zone is taken for UTC."""
    if isinstance(stamp, int | float | Decimal):
        return float(stamp)
    try:
        moment: datetime = datetime.fromisoformat(stamp) if isinstance(stamp, str) else stamp
    except ValueError:
        raise UsageError(
            f"since= met the value {stamp!r:.60}, which is not a time such as 2030-01-31 02:00:00."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def least_age(stamp: Any, now: float) -> float | None:
    """In seconds. None for a number that is no recent time, and so was drawn in a transaction."""
    number = as_number(stamp)
    if isinstance(stamp, datetime) and stamp.tzinfo:
        return now - number
    if isinstance(stamp, datetime | str):  # whichever zone it is in
        return (now - number + _AHEAD_SECONDS) % _ZONE_STEP_SECONDS - _AHEAD_SECONDS
    ages = (now - number / unit for unit in _EPOCH_UNITS)
    return next((age for age in ages if abs(age) < _RECENT_SECONDS), None)


def is_whole_second(stamp: Any) -> bool:
    """Then two changes of one row can have the same stamp."""
    number = as_number(stamp)
    return number.is_integer() and 1e9 < number < 1e10
