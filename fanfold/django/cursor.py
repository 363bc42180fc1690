"""The cursor that Django gets. It runs each statement through SQLAlchemy, past the guard."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from django import db
from sqlalchemy import Connection, exc

from fanfold_shared.db.faults import mysql_code

Connect = Callable[[], AbstractContextManager[Connection]]

_MYSQL_TIME = 11
_MYSQL_INTEGRITY_CODES = (1048, 1690, 3819, 4025)  # which Django takes for IntegrityError


class Parameters(tuple[Any, ...]):
    """Marks a statement as Django's, also after the guard has taken a part of it."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Parameters(found) if isinstance(index, slice) else found


class NamedParameters(dict[str, Any]):
    pass


class Query(NamedTuple):
    """As the driver gets it."""

    sql: str
    parameters: Any

    @classmethod
    def of(cls, sql: str, given: Any, vendor: str) -> "Query":
        if given is None:
            return cls(sql if vendor == "sqlite" else sql.replace("%", "%%"), Parameters())
        if isinstance(given, Mapping):
            named = sql % {name: f":{name}" for name in given} if vendor == "sqlite" else sql
            return cls(named, NamedParameters(given))
        return cls(sql % (("?",) * len(given)) if vendor == "sqlite" else sql, Parameters(given))

    def rows(self, connection: Connection) -> Sequence[Any]:
        return connection.exec_driver_sql(*self)._raw_all_tuples()


class Cursor:
    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._rows: Iterator[Any] = iter(())
        self._native: Any = None  # the driver's cursor of the last statement
        self.description: Any = None
        self.rowcount, self.lastrowid = -1, None
        self.fetched: Sequence[Any] = ()  # the whole last answer, as the driver gave it

    def execute(self, sql: Any, parameters: Any = None) -> "Cursor":
        return self._run(*Query.of(self._text(sql), parameters, self._wrapper.vendor))

    def executemany(self, sql: Any, parameter_sets: Iterable[Any]) -> "Cursor":
        sql, vendor = self._text(sql), self._wrapper.vendor
        queries = [Query.of(sql, each, vendor) for each in parameter_sets]
        return self._run(queries[0].sql, [each.parameters for each in queries]) if queries else self

    def _text(self, sql: Any) -> str:
        if hasattr(sql, "as_string"):  # composed with psycopg.sql
            return str(sql.as_string())
        return sql.decode() if isinstance(sql, bytes) else str(sql)

    def _run(self, sql: str, parameters: Any) -> "Cursor":
        if not self._wrapper.is_needed(sql):
            return self
        with raising_djangos(), self._wrapper.borrow() as connection:
            result = connection.exec_driver_sql(sql, parameters, {"preserve_rowcount": True})
            self._native, self.rowcount = result.context.cursor, result.rowcount
            self.lastrowid = getattr(self._native, "lastrowid", None)
            self.description = self._native.description if result.returns_rows else None
            self.answer(result._raw_all_tuples() if result.returns_rows else ())
        return self

    def answer(self, rows: Sequence[Any], description: Any = None) -> None:
        """Have these rows be fetched next."""
        self.fetched, columns = rows, description or self.description or ()
        if self._wrapper.vendor == "mysql" and any(each[1] == _MYSQL_TIME for each in columns):
            rows = [tuple(map(_time_from_mysql, row, columns)) for row in rows]
        self._rows = iter(rows)

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int = 1) -> Sequence[Any]:
        # Django reads until it gets this very kind of empty sequence.
        return list(islice(self._rows, size)) or self._wrapper.features.empty_fetchmany_value

    def fetchall(self) -> Sequence[Any]:
        return list(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def close(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        """Anything else, such as `copy` or `callproc`, is the driver's."""
        if name.startswith("_") or name == "statusmessage":
            # DEBUG asks for the statement that was sent, also where none had to be.
            return None if self._native is None else getattr(self._native, name)
        return getattr(self._wrapper.native_cursor(), name)


def _time_from_mysql(value: Any, column: Any) -> Any:
    is_time = column[1] == _MYSQL_TIME and value is not None
    return (datetime.min + value).time() if is_time else value  # noqa: DTZ901


@contextmanager
def raising_djangos() -> Iterator[None]:
    """Django and SQLAlchemy both name their errors as the DB-API does."""
    try:
        yield
    except exc.DBAPIError as error:
        kind = getattr(db, type(error).__name__, db.Error)
        if mysql_code(error.orig) in _MYSQL_INTEGRITY_CODES:
            kind = db.IntegrityError
        translated = kind(*(error.orig or error).args)
        translated.original = error
        raise translated from error.orig


def original(error: BaseException) -> BaseException:
    """SQLAlchemy's error, if this is one that a cursor has turned into Django's."""
    return getattr(error, "original", error) if isinstance(error, db.Error) else error
