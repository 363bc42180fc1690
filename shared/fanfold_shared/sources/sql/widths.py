"""How many bytes a row can take, so that a page of wide rows is cut short before it is read."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from fanfold_shared.sources.sql.columns import as_stored
from fanfold_shared.sources.sql.selects import Column

_FIXED_BYTES = 8
_FIXED = (sa.Integer, sa.Numeric, sa.Float, sa.Boolean, sa.Date, sa.DateTime, sa.Time, sa.Uuid)
# Columns that are declared longer seldom fill their length, so they are measured instead.
_LONGEST_TRUSTED = 1024


class Widths(NamedTuple):
    declared: int  # the most that the columns of a known length take together
    measured: Any  # SQL for the bytes of all the other columns, or None if there are none


def widths_of(columns: Iterable[tuple[Column, Any]], dialect: sa.Dialect) -> Widths:
    """Takes each selected column with its type."""
    declared = 0
    measured: Column | None = None
    for column, kind in columns:
        length = getattr(kind, "length", None)
        if isinstance(kind, _FIXED):
            declared += _FIXED_BYTES
        elif length and length <= _LONGEST_TRUSTED:
            declared += length
        elif not getattr(column, "is_literal", False):  # text, such as "*", may be no expression
            size = sa.func.coalesce(_bytes_in(as_stored(column), kind, dialect), 0)
            measured = size if measured is None else measured + size
    return Widths(declared, measured)


def _bytes_in(column: Column, kind: Any, dialect: sa.Dialect) -> Column:
    if dialect.name == "sqlite":
        return sa.func.length(sa.cast(column, sa.LargeBinary), type_=sa.Integer)
    if dialect.name == "postgresql" and not isinstance(kind, sa.LargeBinary):
        column = sa.cast(column, sa.Text)
    return sa.func.octet_length(column, type_=sa.Integer)
