"""Reads a side that is a table, as lines."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC
from functools import cached_property
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from fanfold.files.kinds import NotReady
from fanfold.reconcile import sql_lines
from fanfold.reconcile.plan import Column, Field, Plan
from fanfold.reconcile.sides import Side
from fanfold.reconcile.sql_lines import Expression
from fanfold_shared.db.database import Database
from fanfold_shared.db.datetimes import bind_instants, is_aware
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.schedules.zones import find_zone
from fanfold_shared.sources.sql import catalog, selects

BLOCK_BYTES = 4 * 2**20  # the most text that a server joins into one value
_MOST_ROWS = 20_000  # of one fetch
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 300, 4000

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
    "boolean": ("boolean", "integer"),
}


class TableReader:
    date_format = None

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

    @property
    def filter(self) -> str | None:
        """The filter with its values, for people."""
        for where in self._where:
            dialect: Any = self.database.url.get_dialect()
            compiled = where.compile(dialect=dialect(paramstyle="named"))
            values = {name: repr(str(value)) for name, value in compiled.params.items()}
            text = re.sub(r"__\[POSTCOMPILE_(\w+)\]", r":\1", str(compiled))
            text = re.sub(r"(?<!:):(\w+)(::\w+)?", lambda it: values.get(it[1], it[0]), text)  # noqa: B023
            return " ".join(text.replace("\n)", ")").split())
        return None

    def _in_own_zone(self, where: Expression) -> Expression:
        """The filter, with aware datetimes converted to `tz`, in which this side stores times."""
        binds = (each for each in visitors.iterate(where) if isinstance(each, sa.BindParameter))
        if find_zone(self.side.tz) is UTC or not any(is_aware(bind.value) for bind in binds):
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
        return self._columns

    @cached_property
    def _columns(self) -> list[Column]:
        name, schema = self._table.name, self._table.schema
        with self.connect() as connection:
            inspector = sa.inspect(connection)
            if not inspector.has_table(name, schema):
                known = inspector.get_table_names(schema) + inspector.get_view_names(schema)
                raise unknown(f"table in {self.database}:", name, known)
            reflected = inspector.get_columns(name, schema)
            columns = [sql_lines.column_of(each, connection.dialect.name) for each in reflected]
            for column in columns:
                if column.holds == "untyped":  # as SQLite's view of a sum is
                    value = sql_lines.value_of(column)
                    first = sa.select(sa.func.typeof(value)).select_from(self._table)
                    first = first.where(value.is_not(None)).limit(_SAMPLE_ROWS)
                    if (held := set(connection.scalars(first))) and held <= {"integer", "real"}:
                        column.holds = "float" if "real" in held else "integer"
            return columns

    def sample(self, column: Column) -> list[str]:
        """The first values of a column of text, or of no declared type."""
        return [str(row[column.name]) for row in self._sample if row[column.name] not in (None, "")]

    @cached_property
    def _sample(self) -> Sequence[sa.RowMapping]:
        starts = (
            sa.func.substr(sa.cast(sql_lines.value_of(each), sa.Text), 1, _SAMPLE_CHARACTERS).label(
                each.name
            )
            for each in self._columns
            if each.holds in ("text", "untyped")
        )
        with self.connect() as connection:
            return connection.execute(self.select(*starts).limit(_SAMPLE_ROWS)).mappings().all()

    def check_row_security(self) -> None:
        if self.side.visible_only or not self.database.is_postgres:
            return
        with self.connect() as connection:
            facts = catalog.table_facts(connection, self._table.schema, self._table.name)
        if facts.signature.hides_rows:
            raise UsageError(
                f"Row-level security may hide rows of {self.label} from this database user. Give "
                "the user BYPASSRLS, or compare only the rows that it sees with --visible-only "
                "(visible_only=True)."
            )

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

    def line(self, plan: Plan, only: list[Column] | None = None) -> Expression:
        # Trailing zeros can stay, which is quicker, unless the other table writes more or fewer.
        keeps_zeros = {
            own.name
            for field in plan.fields
            if (own := field.columns[self.place]) and own.digits is not None
            if all(each and each.digits == own.digits for each in field.columns) or plan.trims_text
        }
        dialect = self.database.url.get_backend_name()
        return sql_lines.line(
            plan.sources(self.place) if only is None else only, dialect, keeps_zeros
        )

    def amounts(self, plan: Plan) -> list[Expression]:
        columns = (field.column(self.place) for field in plan.amounts)
        return [sql_lines.amount(column, self.database.is_postgres) for column in columns]

    def currency(self, plan: Plan) -> Expression:
        if plan.currency is None:
            return sa.cast(sa.null(), sa.Text)
        return sql_lines.exact_text(plan.currency.column(self.place), self.database.is_postgres)

    def compares_in_place(self, field: Field) -> bool:
        """Whether two equal cells of this field in the servers' lines mean equal values."""
        if self.database.is_sqlite or self.side.grouped or field.is_context:
            return False
        column = field.column(self.place)
        if column.terms:
            return False
        if field.type in ("text", "json", "time"):
            return True
        if column.holds == "float" and field.type == "number":
            return not (field.is_key or field.is_amount)
        if (
            column.holds == "timestamp"
            and not column.is_zoned
            and find_zone(self.side.tz) is not UTC
        ):
            return False
        return column.holds in _WRITTEN_AS[field.type]

    def blocks(self, plan: Plan, *conditions: Expression) -> Iterator[bytes]:
        """The rows as CSV, a few megabytes at a time."""
        query = self.select(self.line(plan)).where(*conditions)
        streaming = {"stream_results": True, "max_row_buffer": 1}
        with (
            self.connect() as connection,
            connection.execute(query, execution_options=streaming) as result,
        ):
            # Past the one row that SQLAlchemy has buffered, the driver's cursor is twice as quick.
            rows: Sequence[Any] = [first] if (first := result.fetchone()) else []
            failure = connection.dialect.loaded_dbapi.Error
            while rows:
                yield (block := as_block([line for (line,) in rows]))
                most = min(len(rows) * 8, _MOST_ROWS, len(rows) * BLOCK_BYTES // len(block))
                try:
                    rows = result.cursor.fetchmany(max(most, 1))
                except failure as error:
                    raise sa.exc.DBAPIError.instance(None, None, error, failure) from error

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


def as_block(lines: Iterable[str]) -> bytes:
    # With the comma, a row of one NULL is not an empty line.
    return (",\n".join(lines) + ",\n").encode()
