"""The condition that matches exactly the rows with the given keys, however many they are."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from fanfold_shared.sources.sql.columns import AS_STORED, KeyColumn
from fanfold_shared.sources.sql.selects import Column


def keyed(
    keys: list[KeyColumn], columns: list[Column], values: Sequence[Sequence[Any]]
) -> sa.ColumnElement[bool]:
    if not values[0]:
        return sa.false()
    if not any(key.nullable and None in each for key, each in zip(keys, values, strict=True)):
        return _among(keys, columns, values)

    by_nulls = defaultdict(list)
    for row in zip(*values, strict=True):
        by_nulls[tuple(value is None for value in row)].append(row)
    choices = []
    for nulls, rows in by_nulls.items():
        tests = [column.is_(None) for column, null in zip(columns, nulls, strict=True) if null]
        if present := [place for place, null in enumerate(nulls) if not null]:
            among = _among(
                [keys[place] for place in present],
                [columns[place] for place in present],
                [[row[place] for row in rows] for place in present],
            )
            choices.append(sa.and_(*tests, among))
        else:
            choices.append(sa.and_(*tests))
    return sa.or_(*choices)


def _among(
    keys: list[KeyColumn], columns: list[Column], values: Sequence[Sequence[Any]]
) -> sa.ColumnElement[bool]:
    lists = [
        list(map(key.bound, each) if key.needs_converting else each)
        for key, each in zip(keys, values, strict=True)
    ]
    if len(keys) == 1 and (ends := _ends_if_consecutive(keys[0], lists[0])):
        low, high = (sa.bindparam(None, end, AS_STORED) for end in ends)
        return columns[0].between(low, high)
    has_arrays = any(isinstance(key.reflected.type, sa.ARRAY) for key in keys)
    if keys[0].on_postgres and not has_arrays:  # PostgreSQL has no arrays of arrays
        # One array a column: a long list of row values overflows the parser's stack.
        arrays = list(map(_array, lists))
        if len(keys) == 1:
            return columns[0] == sa.any_(arrays[0])
        unnested = (
            sa.func.unnest(sa.cast(array, sa.ARRAY(key.reflected.type)))
            for key, array in zip(keys, arrays, strict=True)
        )
        return sa.tuple_(*columns).in_(sa.select(*unnested))
    if len(keys) == 1:
        return columns[0].in_(sa.bindparam(None, lists[0], AS_STORED, expanding=True))
    rows = list(zip(*lists, strict=True))
    on_sqlite = not (keys[0].on_mysql or keys[0].on_postgres)
    if not on_sqlite or not all(_survives_json(value) for each in lists for value in each):
        return sa.tuple_(*columns).in_(rows)
    # One parameter: SQLite may allow no more than 32,766.
    listed = sa.func.json_each(json.dumps(rows)).table_valued("value")
    parts = (sa.func.json_extract(listed.c.value, f"$[{place}]") for place in range(len(keys)))
    return sa.tuple_(*columns).in_(sa.select(*parts))


def _ends_if_consecutive(key: KeyColumn, values: list[Any]) -> tuple[int, int] | None:
    """Whole numbers with no gap, so that no other row can come to lie among them."""
    if not isinstance(key.reflected.type, sa.Integer) or type(low := values[0]) is not int:
        return None
    high = low + len(values) - 1
    if values[-1] == high and values == list(range(low, high + 1)):  # in order, as most are
        return low, high
    if set(map(type, values)) != {int}:
        return None
    low, high = min(values), max(values)
    return (low, high) if high - low < len(values) and high - low + 1 == len(set(values)) else None


def _array(values: list[Any]) -> Column:
    if set(map(type, values)) != {int} or max(map(abs, values)) >= 2**63:
        return sa.bindparam(None, values, AS_STORED)
    # The driver would write each number with a call of its own.
    text = sa.bindparam(None, f"{{{str(values)[1:-1]}}}", AS_STORED)
    return sa.cast(text, sa.ARRAY(sa.BigInteger))


def _survives_json(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, str) and "\0" not in value)
