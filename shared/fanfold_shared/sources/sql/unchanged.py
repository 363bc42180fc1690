"""Shows that many rows are as they were read, in less time than reading them again takes.

These can only say yes. Where they do not, the rows are read and compared.
"""

import secrets
from collections.abc import Callable, Sequence
from datetime import date, datetime
from decimal import Decimal
from operator import itemgetter
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa

from fanfold_shared.sources.sql.selects import Column, Select

MANY_ROWS = 200  # fewer are read again as quickly

_WRITTEN_BEFORE = sa.text(
    "age(xmin) > (SELECT age(CAST(:fanfold_xid AS xid))) "
    "AND pg_postmaster_start_time() = :fanfold_start"
)
_HORIZON = sa.text("""
SELECT pg_snapshot_xmin(pg_current_snapshot())::xid::text, pg_postmaster_start_time()
FROM pg_class WHERE oid = to_regclass(:table) AND relkind IN ('r', 'p')
AND has_table_privilege(oid, 'SELECT')
""")
_PARSERS: dict[type, Callable[[str], Any]] = {
    **{kind: kind for kind in (int, float, Decimal, str, UUID)},
    **{bool: int, date: date.fromisoformat, datetime: datetime.fromisoformat},
}


class Horizon(NamedTuple):
    """Every PostgreSQL transaction before this one had ended when the rows were read."""

    transaction: str
    server: datetime  # its start, since another server may have lost the latest transactions


class Horizons:
    """Takes one before each read of a table, once the run has had to compare its rows."""

    def __init__(self) -> None:
        self._table: str | None = None

    def want(self, table: sa.Table, connection: sa.Connection) -> None:
        schema = connection.schema_for_object(table)
        quote = connection.dialect.identifier_preparer.quote_identifier
        self._table = ".".join(map(quote, filter(None, (schema, table.name)))).replace("%%", "%")

    def take(self, execute: Callable[[Any, dict[str, Any]], sa.Result[Any]]) -> Horizon | None:
        found = execute(_HORIZON, {"table": self._table}).first() if self._table else None
        return Horizon._make(found) if found else None


def written_before(horizon: Horizon) -> sa.TextClause:
    """On PostgreSQL each change makes a new version of the row, which names its transaction."""
    return _WRITTEN_BEFORE.bindparams(fanfold_xid=horizon.transaction, fanfold_start=horizon.server)


def have_same_text(
    select: Select, columns: Sequence[Column], rows: Sequence[Any], connection: sa.Connection
) -> bool:
    """MySQL's driver takes long over each value, so ask for each column as one text.

    The columns must hold a unique key, and have types that leave a value as it is.
    """
    before = [list(map(itemgetter(place), rows)) for place in range(len(columns))]
    has_nulls = [None in values for values in before]
    kinds = [type(next((each for each in values if each is not None), "")) for values in before]
    if not _PARSERS.keys() >= set(kinds):
        return False
    null = f"\1{secrets.token_hex(2)}"
    # Each value ends with a NUL, so a text that the server has cut off lacks one.
    ending: Column = sa.literal_column("'\\0' SEPARATOR ''")
    # It leaves a NULL out, which shows as a difference where there was none.
    cells = (
        sa.case((column.is_(None), null), else_=sa.cast(column, sa.String)) if has_null else column
        for column, has_null in zip(columns, has_nulls, strict=True)
    )
    texts = (sa.func.group_concat(each, ending, type_=sa.String) for each in cells)
    query = select.with_only_columns(sa.func.count(), *texts, maintain_column_froms=True)
    count, *answers = connection.execute(query).one()
    if count != len(rows) or set(map(type, answers)) != {str}:
        return False
    now = []
    for answer, kind in zip(answers, kinds, strict=True):
        *values, rest = answer.split("\0")
        if rest or len(values) != count:
            return False
        parse = _PARSERS[kind]
        try:
            if null in answer:
                now.append([None if value == null else parse(value) for value in values])
            else:
                now.append(list(map(parse, values)))
        except (ValueError, ArithmeticError):
            return False
    return now == before or set(zip(*now, strict=True)) == set(rows)
