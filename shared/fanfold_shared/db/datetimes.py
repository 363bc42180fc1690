"""Binds an aware datetime as the same instant on every database.

PostgreSQL does so by itself. The drivers of MySQL and SQLite drop the zone and keep the wall time,
so here the value is first moved to the zone in which that database's own `now()` writes.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from sqlalchemy import TIMESTAMP, DateTime, Dialect, Engine, event
from sqlalchemy.dialects import sqlite
from sqlalchemy.types import NullType

# MySQL's CONVERT_TZ leaves a time outside these years as it is.
_CONVERTIBLE_YEARS = range(1971, 2038)
_CALENDAR_CYCLE_YEARS = 28  # after which dates fall on the same weekdays


def is_aware(value: object) -> bool:
    return isinstance(value, datetime) and value.utcoffset() is not None


def _needs_moving(value: Any) -> bool:
    # The first and the last year stand for "never" and "for ever", and could overflow.
    return is_aware(value) and datetime.min.year < value.year < datetime.max.year  # noqa: DTZ901


def _naive_utc(value: Any) -> Any:
    if not _needs_moving(value):
        return value
    utc = value.astimezone(UTC)
    return datetime.combine(utc.date(), utc.time())  # of the exact type, which drivers go by


def bind_instants(engine: Engine) -> None:
    if engine.dialect.name == "sqlite":
        _on_sqlite(engine)
    elif engine.dialect.name != "postgresql":
        event.listen(engine, "connect", _on_mysql)


def _on_mysql(connection: Any, record: object) -> None:
    """The server converts, since only it knows the session's zone and that zone's rules."""

    def wrapping(encode: Callable[..., str]) -> Callable[..., str]:
        return lambda value, *rest: (
            _mysql_instant(_naive_utc(value)) if _needs_moving(value) else encode(value, *rest)
        )

    encoders = connection.encoders = dict(connection.encoders)
    # A subclass of datetime, such as pandas', has no encoder of its own and gets that of `str`.
    for kind in encoders.keys() & {datetime, str}:
        encoders[kind] = wrapping(encoders[kind])


def _mysql_instant(utc: datetime) -> str:
    twin = utc
    if utc.year not in _CONVERTIBLE_YEARS:
        first = _CONVERTIBLE_YEARS.start
        if utc.year > first:
            first = _CONVERTIBLE_YEARS.stop - _CALENDAR_CYCLE_YEARS
        twin = utc.replace(year=first + (utc.year - first) % _CALENDAR_CYCLE_YEARS)
    local = f"CONVERT_TZ('{twin}', '+00:00', @@session.time_zone)"
    return local if twin is utc else f"({local} + INTERVAL {(utc - twin).days} DAY)"


class _SqliteDateTime(sqlite.DATETIME):
    def bind_processor(self, dialect: Dialect) -> Callable[[Any], Any]:
        write = super().bind_processor(dialect)
        assert write
        return lambda value: write(_naive_utc(value))


def _on_sqlite(engine: Engine) -> None:
    """SQLite's `now` is in UTC."""
    own_types: dict[type, type] = dict.fromkeys((DateTime, TIMESTAMP), _SqliteDateTime)
    engine.dialect.colspecs = {**engine.dialect.colspecs, **own_types}

    # The parameters of text SQL have no type, and so go to the driver as they are.
    @event.listens_for(engine, "do_execute")
    def execute(cursor: Any, statement: str, parameters: Any, context: Any) -> bool | None:
        if not _has_untyped_datetimes(context, [parameters]):
            return None
        cursor.execute(statement, _moved(parameters))
        return True

    @event.listens_for(engine, "do_executemany")
    def execute_many(cursor: Any, statement: str, rows: Any, context: Any) -> bool | None:
        if not _has_untyped_datetimes(context, rows):
            return None
        cursor.executemany(statement, map(_moved, rows))
        return True


def _has_untyped_datetimes(context: Any, rows: list[Any]) -> bool:
    binds = getattr(getattr(context, "compiled", None), "binds", None)
    if binds is not None and not any(isinstance(each.type, NullType) for each in binds.values()):
        return False
    values: Iterable[Any] = rows
    if rows and isinstance(rows[0], Mapping):
        values = (row.values() for row in rows)
    return any(issubclass(kind, datetime) for kind in set(map(type, chain.from_iterable(values))))


def _moved(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {name: _naive_utc(value) for name, value in row.items()}
    return tuple(map(_naive_utc, row))
