"""A row's line in SQL, for PostgreSQL, MariaDB and MySQL, and what their columns hold."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import func
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.engine.interfaces import ReflectedColumn
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.expression import FunctionElement

from fanfold.reconcile import lines
from fanfold.reconcile.plan import Column, Field, Held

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
    ((sa.LargeBinary, sa.BINARY, sa.VARBINARY), "binary"),
    ((mysql.TINYBLOB, mysql.MEDIUMBLOB, mysql.LONGBLOB), "binary"),
]


def column_of(reflected: ReflectedColumn, dialect: str) -> Column:
    declared = getattr(reflected["type"], "data_type", reflected["type"])  # a domain's own type
    holds: Held = next((held for kind, held in _HOLDINGS if isinstance(declared, kind)), "text")
    column = Column(name=reflected["name"], holds=holds, is_nullable=reflected["nullable"])
    if dialect == "sqlite":  # SQLite ignores a declared precision
        column.holds = "untyped" if isinstance(declared, sa.types.NullType) else holds
    elif holds == "decimal":
        column.digits = getattr(declared, "scale", None)
    elif holds in ("timestamp", "time") and dialect == "postgresql":
        column.digits = getattr(declared, "precision", None)
        column.is_zoned = getattr(declared, "timezone", False)
    elif holds in ("timestamp", "time"):
        column.digits = getattr(declared, "fsp", None) or 0
        column.is_zoned = isinstance(declared, sa.TIMESTAMP)
    return column


def line(fields: list[Field], side: int, is_postgres: bool) -> Expression:
    """The SQL expression for a row's line. The session's time zone must be UTC."""
    parts: list[Expression] = []
    for field in fields:
        column = field.columns[side]
        # Trailing zeros can stay where both sides write as many.
        keeps_zeros = column.digits is not None and all(
            (each.holds, each.digits) == ("decimal", column.digits) for each in field.columns
        )
        cell = (_postgres_cell if is_postgres else _mysql_cell)(column, keeps_zeros)
        if column.is_nullable:
            cell = func.coalesce(sa.cast(cell, sa.Text) if is_postgres else cell, _text(lines.NULL))
        parts.append(cell)
    return func.concat_ws(_text(lines.BETWEEN), *parts)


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


def _postgres_cell(column: Column, keeps_zeros: bool) -> Expression:
    value = value_of(column)
    match column.holds:
        case "decimal" if not keeps_zeros:
            return func.trim_scale(sa.cast(value, sa.Numeric))
        case "float":
            return sa.cast(value, sa.Double)
        case "boolean":
            return sa.cast(value, sa.Integer)
        case "timestamp":
            return sa.cast(value, sa.DateTime)
        case "binary":
            return func.encode(value, _text("hex"))
        case "text":  # replace() refuses a nondeterministic collation
            return _escaped(sa.cast(value, sa.Text).collate("C"))
    return value


def _mysql_cell(column: Column, keeps_zeros: bool) -> Expression:
    value = value_of(column)
    plus_zero = value.op("+")(sa.literal_column("0"))  # drops ZEROFILL, and reads a BIT
    match column.holds:
        case "integer" | "boolean":
            return plus_zero
        case "decimal":
            return _without_zeros(plus_zero) if column.digits and not keeps_zeros else plus_zero
        case "float":  # a FLOAT's own text has only six digits
            return value.op("+")(sa.literal_column("0e0"))
        case "timestamp" | "time" if column.digits:
            return _without_zeros(value)
        case "binary":
            return func.lower(func.hex(value))
        case "text" | "uuid":
            return _escaped(sa.cast(value, mysql.CHAR(charset="utf8mb4")))
    return value


def value_of(column: Column) -> Expression:
    return sa.column(sa.quoted_name(column.name, quote=True))


def _text(constant: str) -> Expression:
    return sa.literal_column(f"'{constant}'")


def _escaped(text: Expression) -> Expression:
    for character, escape in lines.ESCAPES:
        text = func.replace(text, _text(character), _text(escape))
    return text


class _without_zeros(FunctionElement[str]):
    inherit_cache = True


@compiles(_without_zeros)
def _compile(element: _without_zeros, compiler: SQLCompiler, **options: Any) -> str:
    value = compiler.process(element.clauses, **options)
    return f"TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM {value}))"
