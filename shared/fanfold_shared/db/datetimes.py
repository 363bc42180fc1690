"""Binds an aware datetime as the same instant on every database.

PostgreSQL does so by itself. The drivers of MySQL and SQLite drop the zone and keep the wall time,
so here the value is first moved to the zone in which that database's own `now()` writes.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from sqlalchemy import (
    TIMESTAMP,
    BinaryExpression,
    BindParameter,
    DateTime,
    Dialect,
    Engine,
    event,
    type_coerce,
)
from sqlalchemy.dialects import sqlite
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler
from sqlalchemy.sql import operators
from sqlalchemy.types import NullType, TypeDecorator, TypeEngine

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


class _SqliteBound(TypeDecorator[Any]):
    """A column's own type, but a whole second is written with no fraction.

    SQLite compares text, and its `now` writes 10:00:00, which sorts before 10:00:00.000000. The
    shorter form is the right bound for both under >= and <.
    """

    impl = DateTime
    cache_ok = True

    def __init__(self, stored: TypeEngine[Any]) -> None:
        super().__init__()
        self.stored = stored

    def bind_processor(self, dialect: Dialect) -> Callable[[Any], Any]:
        write = self.stored.dialect_impl(dialect).bind_processor(dialect)
        assert write
        return lambda value: (
            write(value).removesuffix(".000000" * is_aware(value)) if value else value
        )


class _SqliteCompiler(SQLiteCompiler):
    """Makes a bound of each time that follows >= or <, precedes <= or >, or stands in text SQL."""

    def visit_binary(self, binary: Any, *args: Any, **options: Any) -> Any:
        if binary.operator in (operators.ge, operators.lt) and _is_time(binary.right):
            bound = _as_bound(binary.right)
            binary = BinaryExpression(binary.left, bound, binary.operator, binary.type)
        elif binary.operator in (operators.le, operators.gt) and _is_time(binary.left):
            bound = _as_bound(binary.left)
            binary = BinaryExpression(bound, binary.right, binary.operator, binary.type)
        return super().visit_binary(binary, *args, **options)  # type: ignore[no-untyped-call]

    def visit_textclause(self, *args: Any, **options: Any) -> Any:
        return super().visit_textclause(*args, **options | {"in_text": True})  # type: ignore[no-untyped-call]

    def visit_bindparam(self, bindparam: Any, *args: Any, **options: Any) -> Any:
        if options.pop("in_text", False) and _is_time(bindparam):
            bindparam = _as_bound(bindparam)
        return super().visit_bindparam(bindparam, *args, **options)  # type: ignore[no-untyped-call]


def _is_time(element: object) -> bool:
    return isinstance(element, BindParameter) and isinstance(element.type, DateTime)


def _as_bound(bind: BindParameter[Any]) -> Any:
    return type_coerce(bind, _SqliteBound(bind.type)).typed_expression


def _on_sqlite(engine: Engine) -> None:
    """SQLite's `now` is in UTC."""
    own_types: dict[type, type] = dict.fromkeys((DateTime, TIMESTAMP), _SqliteDateTime)
    engine.dialect.colspecs = {**engine.dialect.colspecs, **own_types}
    engine.dialect.statement_compiler = _SqliteCompiler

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
