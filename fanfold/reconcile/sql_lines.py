"""A row as a line of CSV, written by its database, and what each database's columns hold.

NULL is an empty cell, and text is always in quotes.
"""

from collections.abc import Container
from functools import reduce
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.engine.interfaces import ReflectedColumn
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.expression import FunctionElement

from fanfold.reconcile.plan import Column, Held

Expression = sa.ColumnElement[Any]

_HOLDINGS: list[tuple[Any, Held]] = [
    (sa.Boolean, "boolean"),
    ((sa.Integer, mysql.BIT, mysql.YEAR), "integer"),
    (sa.Float, "float"),
    ((sa.Numeric, postgresql.MONEY), "decimal"),
    (sa.DateTime, "timestamp"),
    (sa.Date, "date"),
    (sa.Time, "time"),
    (sa.Uuid, "uuid"),
    (sa.JSON, "json"),
    ((sa.LargeBinary, sa.BINARY, sa.VARBINARY), "binary"),
    ((mysql.TINYBLOB, mysql.MEDIUMBLOB, mysql.LONGBLOB), "binary"),
]


def column_of(reflected: ReflectedColumn, dialect: str) -> Column:
    declared = getattr(reflected["type"], "data_type", reflected["type"])  # a domain's own type
    holds: Held = next((held for kind, held in _HOLDINGS if isinstance(declared, kind)), "text")
    column = Column(name=reflected["name"], holds=holds, is_nullable=reflected["nullable"])
    column.is_checked = dialect != "sqlite"
    if holds in ("decimal", "float"):
        column.digits = getattr(declared, "scale", None)
        is_single = isinstance(declared, sa.REAL if dialect == "postgresql" else mysql.FLOAT)
        column.is_single = is_single and column.digits is None
        if dialect == "sqlite":  # which keeps a DECIMAL as a double
            column.holds = "float"
    elif dialect == "sqlite":  # which ignores a declared precision
        column.holds = "untyped" if isinstance(declared, sa.types.NullType) else holds
    elif holds in ("timestamp", "time") and dialect == "postgresql":
        column.digits = getattr(declared, "precision", None)
        column.is_zoned = getattr(declared, "timezone", False)
    elif holds in ("timestamp", "time"):
        column.digits = getattr(declared, "fsp", None) or 0
        column.is_zoned = isinstance(declared, sa.TIMESTAMP)
    return column


def line(columns: list[Column], dialect: str, keeps_zeros: Container[str] = ()) -> Expression:
    """The SQL expression for a row's line. The session's time zone must be UTC.

    Decimals lose their trailing zeros, so that equal rows of two tables give equal lines, but for
    those that are named in `keeps_zeros`.
    """
    if dialect == "sqlite":
        cells: list[Expression] = [
            func.coalesce(_sqlite_cell(column), _text("")) for column in columns
        ]
        return reduce(lambda start, cell: start.concat(_text(",")).concat(cell), cells)
    write = _postgres_cell if dialect == "postgresql" else _mysql_cell
    parts: list[Expression] = []
    for column in columns:
        cell = write(column, column.name in keeps_zeros)
        if column.is_nullable and dialect != "postgresql":  # whose concat() skips NULL
            cell = func.coalesce(cell, _text(""))
        parts += [_text(","), cell]
    # A function takes at most 100 arguments.
    joined = [func.concat(*parts[at : at + 98]) for at in range(1, len(parts), 98)]
    return joined[0] if len(joined) == 1 else func.concat(_text(""), *joined)


def exact_text(column: Column, is_postgres: bool) -> Expression:
    """The column as text that compares by its characters, whatever its collation."""
    if is_postgres:
        return sa.cast(value_of(column), sa.Text).collate("C")
    return sa.cast(value_of(column), mysql.CHAR(charset="utf8mb4")).collate("utf8mb4_bin")


def amount(column: Column, is_postgres: bool) -> Expression:
    value = value_of(column)
    if not is_postgres or column.holds == "integer":
        return value
    if column.holds == "boolean":
        return sa.cast(value, sa.Integer)
    number = sa.cast(value, sa.Numeric)
    if column.digits is not None:
        return func.nullif(number, _text("NaN"))
    return sa.case((func.abs(number) < _text("Infinity"), number))


def total(amount: Expression) -> Expression:
    return func.sum(amount, type_=sa.types.NullType())  # as the driver gives it, never rounded


def _postgres_cell(column: Column, keeps_zeros: bool) -> Expression:
    value = value_of(column)
    match column.holds:
        case "decimal" if not keeps_zeros:
            return func.trim_scale(sa.cast(value, sa.Numeric))
        case "boolean":
            return sa.cast(value, sa.Integer)
        case "timestamp":
            return sa.cast(value, sa.DateTime)
        case "binary":
            return func.encode(value, _text("hex"))
        case "text" | "json":  # replace() refuses a nondeterministic collation
            return _in_quotes(exact_text(column, True))
    return value


def _mysql_cell(column: Column, keeps_zeros: bool) -> Expression:
    value = value_of(column)
    plus_zero = value.op("+")(sa.literal_column("0"))  # drops ZEROFILL, and reads a BIT
    match column.holds:
        case "integer" | "boolean":
            return plus_zero
        case "decimal":
            return _without_zeros(plus_zero) if column.digits and not keeps_zeros else plus_zero
        case "float" if column.digits is None:  # a FLOAT's own text has only six digits
            return value.op("+")(sa.literal_column("0e0"))
        case "timestamp" | "time" if column.digits:
            return _without_zeros(value)
        case "binary":
            return func.lower(func.hex(value))
        case "text" | "json":
            text = sa.cast(value, mysql.CHAR(charset="utf8mb4"))
            return func.concat(_text('"'), func.replace(text, _text('"'), _text('""')), _text('"'))
        case "float" | "uuid":
            return sa.cast(value, mysql.CHAR(charset="utf8mb4"))
    return value


def _sqlite_cell(column: Column) -> Expression:
    """Any column may hold any type. quote() writes a double with all its digits."""
    value = value_of(column)
    return sa.case(
        {"real": func.quote(value), "integer": value, "blob": func.lower(func.hex(value))},
        value=func.typeof(value),
        else_=_in_quotes(value),
    )


def value_of(column: Column) -> Expression:
    return sa.column(sa.quoted_name(column.name, quote=True))


def _text(constant: str) -> Expression:
    return sa.literal_column(f"'{constant}'")


def _in_quotes(text: Expression) -> Expression:
    return _text('"').concat(func.replace(text, _text('"'), _text('""'))).concat(_text('"'))


class _without_zeros(FunctionElement[str]):
    inherit_cache = True


@compiles(_without_zeros)
def _compile(element: _without_zeros, compiler: SQLCompiler, **options: Any) -> str:
    value = compiler.process(element.clauses, **options)
    return f"TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM {value}))"
