"""Reads a side that is a table, as lines."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from fanfold.reconcile import lines, sql_lines
from fanfold.reconcile.plan import Column, Field, Plan
from fanfold.reconcile.sides import NotReady, Side
from fanfold.reconcile.sql_lines import Expression
from fanfold_shared.db.database import Database
from fanfold_shared.db.datetimes import bind_instants, is_aware
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.schedules.zones import find_zone
from fanfold_shared.sources.sql import selects

BLOCK_BYTES = 4 * 2**20  # the most text that a server joins into one value

# The first three fix how values are written as text. JIT and parallel workers are turned off
# because starting them takes longer than reading a range.
_POSTGRES_SETTINGS = (
    "SELECT set_config('TimeZone', 'UTC', true), set_config('DateStyle', 'ISO', true), "
    "set_config('extra_float_digits', '1', true), set_config('jit', 'off', true), "
    "set_config('max_parallel_workers_per_gather', '0', true)"
)
_MYSQL_SETTINGS = (
    "SET @fanfold_zone = @@time_zone, @fanfold_length = @@group_concat_max_len, "
    f"time_zone = '+00:00', group_concat_max_len = {BLOCK_BYTES}"
)
_MYSQL_RESTORE = "SET time_zone = @fanfold_zone, group_concat_max_len = @fanfold_length"
_WRITTEN_AS = {
    "number": ("integer", "decimal", "boolean"),
    "date": ("date",),
    "timestamp": ("timestamp",),
    "uuid": ("uuid",),
}


class TableReader:
    def __init__(self, side: Side, place: int, database: Database, ctx: Any) -> None:
        self.side, self.place, self.database = side, place, database
        table = getattr(side.table, "__table__", side.table)
        if isinstance(table, str):
            schema, _, name = table.rpartition(".")
            table = sa.table(name, schema=schema or None)
        self._table: sa.TableClause = table
        self.label = f"{database}#{table.fullname}"
        where = selects.condition(side.where(ctx) if callable(side.where) else side.where)
        self._where = [] if where is None else [self._in_own_zone(where)]

    def _in_own_zone(self, where: Expression) -> Expression:
        """The filter, with aware datetimes converted to `tz`, in which this side stores times."""
        binds = (each for each in visitors.iterate(where) if isinstance(each, sa.BindParameter))
        if self.side.tz == "UTC" or not any(is_aware(bind.value) for bind in binds):
            return where
        words = set(re.findall(r"\w+", str(where).lower()))
        named = (each for each in self.describe() if each.name.lower() in words)
        zoned = {each.is_zoned for each in named if each.holds == "timestamp"}
        if zoned == {True}:
            return where
        if len(zoned) > 1:
            raise UsageError(
                f"The filter of {self.label} has columns with a zone and without. Give it naive "
                f"times: in UTC for the first kind, and in {self.side.tz} for the second."
            )

        def move(bind: sa.BindParameter[Any]) -> None:
            if bind.value and is_aware(bind.value):
                # Label the local time as UTC, the session's zone, so that nothing converts it
                # again.
                bind.value = bind.value.astimezone(find_zone(self.side.tz)).replace(tzinfo=UTC)

        return visitors.cloned_traverse(where, {}, {"bindparam": move})

    def select(self, *columns: Expression) -> sa.Select[*tuple[Any, ...]]:
        return sa.select(*columns).select_from(self._table).where(*self._where)

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        if self.database.is_sqlite:
            with self._read_only_sqlite().connect() as connection:
                yield connection
            return
        with self.database.connect() as connection:
            is_postgres = self.database.is_postgres
            connection.exec_driver_sql(_POSTGRES_SETTINGS if is_postgres else _MYSQL_SETTINGS)
            try:
                yield connection
            finally:
                if not (is_postgres or connection.invalidated):  # handlers share the pool
                    connection.exec_driver_sql(_MYSQL_RESTORE)

    def describe(self) -> list[Column]:
        name, schema = self._table.name, self._table.schema
        with self.connect() as connection:
            inspector = sa.inspect(connection)
            if not inspector.has_table(name, schema):
                known = inspector.get_table_names(schema) + inspector.get_view_names(schema)
                raise unknown(f"table in {self.database}:", name, known)
            reflected = inspector.get_columns(name, schema)
            return [sql_lines.column_of(each, connection.dialect.name) for each in reflected]

    def is_empty(self) -> bool:
        with self.connect() as connection:
            return connection.scalar(self.select(sa.literal_column("1")).limit(1)) is None

    def indexes(self) -> list[tuple[Sequence[str | None], bool]]:
        """The columns of each index that covers every row in order, and whether it is unique."""
        name, schema = self._table.name, self._table.schema
        with self.connect() as connection:
            inspector = sa.inspect(connection)
            primary = inspector.get_pk_constraint(name, schema)["constrained_columns"]
            others = inspector.get_indexes(name, schema)
        odd = {"postgresql_where", "postgresql_using", "postgresql_invalid"}
        plain = [each for each in others if not odd & each.get("dialect_options", {}).keys()]
        found: list[tuple[Sequence[str | None], bool]] = [(primary, True)] if primary else []
        return found + [(each["column_names"], each["unique"]) for each in plain]

    def line(self, plan: Plan) -> Expression:
        return sql_lines.line(plan.fields, self.place, self.database.is_postgres)

    def amounts(self, plan: Plan) -> list[Expression]:
        columns = (field.columns[self.place] for field in plan.amounts.values())
        return [sql_lines.amount(column, self.database.is_postgres) for column in columns]

    def is_written_by_server(self, field: Field, plan: Plan) -> bool:
        """Whether SQL gives the field's canonical text, so that Python need not rewrite it."""
        column = field.columns[self.place]
        if self.database.is_sqlite:
            return False
        if field.type == "text":
            return not plan.trims_text
        if column.holds == "float" and field.type == "number":
            return not (field.is_key or field.is_amount)
        if column.holds == "timestamp" and not column.is_zoned and self.side.tz != "UTC":
            return False
        return column.holds in _WRITTEN_AS[field.type]

    def chunks(self, plan: Plan, *conditions: Expression) -> Iterator[list[str]]:
        is_sqlite = self.database.is_sqlite
        plain: list[Expression] = [sa.column(each.columns[self.place].name) for each in plan.fields]
        query = self.select(*plain if is_sqlite else [self.line(plan)]).where(*conditions)
        writers = [self._writer(field, plan) for field in plan.fields]
        is_ready = all(self.is_written_by_server(field, plan) for field in plan.fields)
        streaming = {"yield_per": lines.CHUNK_ROWS}
        with (
            self.connect() as connection,
            connection.execute(query, execution_options=streaming) as result,
        ):
            for rows in result.partitions(lines.CHUNK_ROWS):
                if is_ready:
                    yield [row[0] for row in rows]
                    continue
                values = rows if is_sqlite else [row[0].split(lines.BETWEEN) for row in rows]
                columns = map(map, writers, zip(*values, strict=True))
                yield list(map(lines.BETWEEN.join, zip(*columns, strict=True)))

    def _writer(self, field: Field, plan: Plan) -> Callable[[Any], str]:
        if self.is_written_by_server(field, plan):
            return str
        column = field.columns[self.place]
        write = lines.writer(field.type, find_zone(self.side.tz), plan.trims_text)
        text_of = _text_of_sqlite_value if self.database.is_sqlite else lines.value_of
        zone = "Z" if column.is_zoned and field.type != "text" else ""

        def cell(value: Any) -> str:
            if (text := text_of(value)) is None:
                return lines.NULL
            try:
                return write(text + zone)
            except (ValueError, OverflowError):
                raise UsageError(
                    f"{self.label} holds {text!r:.80} in {column.name!r}, which is not a "
                    f"{field.type}. Correct it, or give {field.name!r} the type text."
                ) from None

        return cell

    def _read_only_sqlite(self) -> sa.Engine:
        """Not the app's engine, which would create a missing file and change the journal mode."""
        path = Path(self.database.url.database or "")
        if not path.is_file():
            raise NotReady(f"There is no SQLite file {path}.")
        engine = sa.create_engine(
            "sqlite://",
            creator=lambda: sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=30),
            poolclass=sa.NullPool,
        )
        bind_instants(engine)
        return engine


def _text_of_sqlite_value(value: Any) -> str | None:
    # A REAL becomes the shortest decimal that means it, which is what was written to it.
    return None if value is None else value.hex() if isinstance(value, bytes) else str(value)
