"""Key columns, whose values go to the database and back without changing.

Keys bypass the declared type. It may round, reformat or decode what is stored, and a bound that
differs from the stored value in its last digit skips or repeats a row.
"""

from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import UserDefinedType

from fanfold_shared.sources.sql.catalog import TableFacts
from fanfold_shared.sources.sql.selects import Column, Select


class _AsStored(UserDefinedType[Any]):
    cache_ok = True


AS_STORED = _AsStored()

# What PostgreSQL's drivers load exactly. Any other type is read as text, which it parses back.
_LOADED_EXACTLY = (
    sa.Integer,
    sa.String,
    sa.Numeric,
    sa.Float,
    sa.Boolean,
    sa.Date,
    sa.DateTime,
    sa.Uuid,
    sa.LargeBinary,
)


class KeyColumn:
    def __init__(
        self,
        name: str,
        column: sa.ColumnClause[Any],
        stored: sa.ColumnClause[Any],
        facts: TableFacts,
        dialect: sa.Dialect,
        optional: bool,
    ) -> None:
        """`column` is as the select shows it, and `stored` as its table has it."""
        self.name, self.column, self.stored, self.facts = name, column, stored, facts
        self.table: Any = column.table
        self.reflected = facts.column(stored.name)
        self.nullable = optional or bool(self.reflected.nullable)
        self.on_postgres = dialect.name == "postgresql"
        self.on_mysql = dialect.name in ("mysql", "mariadb")
        self.nulls_first = not self.on_postgres
        kind = self.reflected.type
        # MySQL sorts an ENUM by number, but compares it with text alphabetically.
        self.members = ["", *kind.enums] if self.on_mysql and isinstance(kind, sa.Enum) else None
        declared = column.type.dialect_impl(dialect)
        self.arrives_as_stored = (
            type(declared).__module__.startswith("sqlalchemy.")
            and _is_integer_or_text(declared)
            and _is_integer_or_text(kind)
        )

    def reader(self, column: Column) -> Column:
        """What to select for the exact value of this column, or of its stored twin."""
        kind = self.reflected.type
        if self.on_postgres and not isinstance(kind, _LOADED_EXACTLY):
            column = sa.cast(column, sa.Text)
        elif self.on_mysql and (
            isinstance(kind, sa.Float) or type(kind).__name__ in ("BIT", "SET")
        ):
            # A FLOAT is printed with six digits, and the other two sort as numbers.
            zero = "0e0" if isinstance(kind, sa.Float) else "0"
            column = as_stored(column).op("+")(sa.literal_column(zero))
        return as_stored(column)

    @cached_property
    def highest(self) -> Select:
        """Finds the column's highest value in its whole table."""
        present = sa.select(self.reader(self.stored)).where(self.stored.is_not(None))
        return present.order_by(self.stored.desc()).limit(1)

    def bound(self, value: Any) -> Any:
        """The parameter that the database takes as equal to a key's value."""
        if self.members is not None:
            return self.members.index(value)
        if self.on_postgres and isinstance(value, float):
            return repr(value)  # text takes the column's type, where a float4 would be widened
        return value

    @property
    def needs_converting(self) -> bool:
        return self.members is not None or isinstance(self.reflected.type, sa.Float)

    @property
    def sorts_exactly(self) -> bool:
        kind = self.reflected.type
        if self.on_mysql and self.members is None:
            # MySQL sorts long values by their first kilobyte alone, and shows a TIMESTAMP in
            # the session's zone, where an hour may come twice.
            is_inexact = type(kind).__name__.endswith(("TEXT", "BLOB", "TIMESTAMP"))
            if is_inexact or (getattr(kind, "length", None) or 0) > 255:
                return False
        return not isinstance(kind, sa.JSON)

    @property
    def changes_on_update(self) -> bool:
        return any(
            getattr(self.stored, hook, None) is not None for hook in ("onupdate", "server_onupdate")
        ) or (self.reflected.server_onupdate is not None)


def _is_integer_or_text(kind: Any) -> bool:
    is_choice = isinstance(kind, sa.Enum) or type(kind).__name__ == "SET"
    return isinstance(kind, sa.Integer | sa.String) and not is_choice


def as_stored(column: Column) -> Column:
    return sa.type_coerce(column, AS_STORED)


def canonical(value: Any) -> Any:
    """One spelling of a value, which equals itself after a trip through a position."""
    if isinstance(value, datetime) and value.tzinfo is not None:
        return value.astimezone(UTC)
    if isinstance(value, float | Decimal) and value != value:
        return "NaN"
    return bytes(value) if isinstance(value, memoryview) else value
