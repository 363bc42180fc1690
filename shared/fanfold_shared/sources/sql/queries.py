"""The statements that read a segment. Each is built once, and takes its bounds as parameters."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from fanfold_shared.sources.positions import Frame
from fanfold_shared.sources.sql import selects
from fanfold_shared.sources.sql.columns import AS_STORED, KeyColumn, as_stored
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.ordering import serving_index
from fanfold_shared.sources.sql.segments import Segment
from fanfold_shared.sources.sql.selects import Column, Select

Purpose = Literal[
    "items",  # the user's columns
    "locked",  # the same, FOR UPDATE
    "lock",  # FOR UPDATE alone
    "unfiltered",  # the user's columns, whatever the filters say
    "keys",  # the key columns
    "seek",  # one key at an offset
    "count",  # how many rows
    "stride",  # one key at an offset, whatever the filters say
    "sizes",  # the bytes of each row
    "total_size",  # how many rows, and their bytes together
]

LIMIT, OFFSET, CEILING = "fanfold_limit", "fanfold_offset", "fanfold_ceiling"
_COMPARE = {"=": operator.eq, ">": operator.gt, "<": operator.lt, "<=": operator.le}


class Joined(NamedTuple):
    """Consecutive segments, which one statement reads in turn until it has enough rows."""

    segments: list[Segment]


Part = Segment | Joined


class Queries:
    """A result row holds the user's columns, then hidden ones: its keys, and its group's rank."""

    def __init__(self, layout: Layout, frame: Frame, group_length: int, where: Column | None):
        self._layout, self._frame, self._where = layout, frame, where
        self._group_length = group_length
        self._filtered: dict[Any, Any] = {}
        self.keys = [layout.key(name) for name in frame.columns]
        self.unit = self.keys[:group_length] or self.keys
        self.locks_first = self.keys[0].on_postgres
        self._capped = layout.key(layout.unique[0])

        # Items come with the keys of joined tables too, for `batch.where`.
        joined = [layout.key(name) for name in layout.matched if name not in frame.columns]
        self._item_keys = read = joined + self.keys
        trailing = {
            key.name: place - len(read) - bool(group_length) for place, key in enumerate(read)
        }
        self.trailing_places = {name: trailing[name] for name in frame.columns}

        # Rows are quickest when they need no hidden columns taken off again.
        places = layout.column_places
        is_shown = all(key.arrives_as_stored and key.column in places for key in read)
        self.hidden = 0 if is_shown and not group_length else len(read) + bool(group_length)
        self.item_places = (
            trailing if self.hidden else {key.name: places[key.column] for key in read}
        )

    def joined(self, segments: list[Segment]) -> Sequence[Part]:
        """The segments as one part, where that is possible. It takes no locks.

        PostgreSQL runs the branches of a UNION ALL in order if each has a LIMIT, which rules out
        parallel workers. Only a foreign table could answer out of turn, and that has no index.
        """
        can_join = (
            len(segments) > 1
            and self._layout.column_places  # the ORM's options would not reach into a UNION
            and not self._group_length
            and all(key.on_postgres and key.facts.indexes for key in self.keys)
        )
        return [Joined(segments)] if can_join else segments

    def statement(self, purpose: Purpose, part: Part) -> tuple[Select, dict[str, Any]]:
        segments = part.segments if isinstance(part, Joined) else [part]
        frame, patterns = self._frame, tuple(map(_pattern_of, segments))
        form = (purpose, patterns, frame.columns, frame.end is None, self._group_length)
        # With no filter of its own, it can serve the run's other shards too.
        known = self._layout.statements if self._where is None else self._filtered
        if (statement := known.get(form)) is None:
            statement = known[form] = self._whole(purpose, segments)
        parameters = {
            f"fanfold_{branch}_{number}": self.keys[test.place].bound(test.value)
            for branch, segment in enumerate(segments)
            for number, test in enumerate(segment)
            if test.operator in _COMPARE
        }
        if frame.end is not None:
            parameters[CEILING] = self._capped.bound(frame.end)
        return statement, parameters

    def _whole(self, purpose: Purpose, segments: list[Segment]) -> Any:
        is_seek = purpose == "seek" and len(segments) > 1
        branches = [
            self._branch("keys" if is_seek else purpose, *each) for each in enumerate(segments)
        ]
        offset, statement = sa.bindparam(OFFSET, type_=sa.BigInteger), branches[0]
        if is_seek:
            statement = sa.union_all(*(each.limit(offset + 1) for each in branches))
            statement = statement.limit(1).offset(offset)
        elif len(branches) > 1:
            limit = None if purpose == "count" else sa.bindparam(LIMIT, type_=sa.Integer)
            statement = sa.union_all(*branches).limit(limit)
        if purpose == "count":
            return sa.select(sa.func.count()).select_from(statement.subquery())
        if purpose == "total_size":
            return sa.select(sa.func.count(), sa.func.sum(statement.subquery().c.fanfold_size))
        return statement.execution_options(**branches[0].get_execution_options())

    def _branch(self, purpose: Purpose, branch: int, segment: Segment) -> Any:
        frame, shared = self._frame, self._layout.statements
        form = (
            branch,
            purpose,
            _pattern_of(segment),
            frame.columns,
            frame.end is None,
            self._group_length,
        )
        if (statement := shared.get(form)) is None:
            statement = shared[form] = self._build(purpose, branch, segment)
        if index := self._index_to_force(segment):
            quoted = self._layout.dialect.identifier_preparer.quote_identifier(index)
            hint = f"FORCE INDEX ({quoted})".replace("%", "%%")
            statement = statement.with_hint(self.keys[0].table, hint)
        if self._where is not None and purpose not in ("unfiltered", "stride"):
            statement = statement.where(self._where)
        return statement

    def from_table_alone(self, key: tuple[Any, ...]) -> Select | None:
        """Reads an item that has dropped out of a join or a subquery, where that can be done."""
        select = self._layout.unjoined
        if select is None or len({each.stored.table for each in self._item_keys}) > 1:
            return None
        if self.hidden:
            select = select.add_columns(*readers(self._item_keys, lambda each: each.stored))
        return select.where(*map(_holds, self.keys, key)).limit(1)

    def _index_to_force(self, segment: Segment) -> str | None:
        """Without a hint, MariaDB serves `a = 1 AND b > 7` by scanning all of a = 1, each page."""
        first = self.keys[0]
        is_ranged = any(test.operator not in ("=", "null") for test in segment)
        if not (first.on_mysql and is_ranged) or isinstance(first.table, sa.Subquery | sa.CTE):
            return None
        pinned = self._layout.pinned(self._where)
        index = serving_index(self._layout, [key.name for key in self.unit], pinned)
        if index is None:
            return None
        is_held = segment[0].operator in ("=", "null") or index.columns[0] != first.reflected.name
        return index.name if is_held else None

    def _build(self, purpose: Purpose, branch: int, segment: Segment) -> Select:
        if purpose in ("sizes", "total_size"):
            return self._build_sizes(branch, segment)
        with_items = purpose in ("items", "locked", "unfiltered")
        statement = self._layout.select if with_items else self._layout.bare
        if purpose == "unfiltered":
            statement = self._layout.unfiltered
        elif purpose == "stride":
            statement, purpose = selects.without_columns(self._layout.unfiltered), "seek"
        statement = statement.where(*self._conditions(branch, segment))
        if not with_items:
            statement = statement.add_columns(
                *readers(self.unit if purpose == "seek" else self.keys)
            )
        elif self.hidden:
            statement = statement.add_columns(*readers(self._item_keys))
        if purpose == "count":
            return statement
        if self._group_length and purpose not in ("seek", "lock"):
            # The database says where a group ends, since its collation may ignore case.
            rank = sa.func.dense_rank().over(order_by=[key.column for key in self.unit])
            statement = statement.add_columns(rank.label("fanfold_group"))
        statement = statement.order_by(*self._order(purpose, segment))

        if purpose in ("locked", "lock"):
            required = [table for table, optional in self._layout.tables.items() if not optional]
            # PostgreSQL allows no window function beside FOR UPDATE.
            if not (purpose == "locked" and self._group_length and self.locks_first):
                statement = statement.with_for_update(of=required)
            statement = statement.execution_options(populate_existing=True)
        if purpose == "seek":
            return statement.limit(1).offset(sa.bindparam(OFFSET, type_=sa.BigInteger))
        if self._group_length and purpose != "keys":
            return statement
        return statement.limit(sa.bindparam(LIMIT, type_=sa.Integer))

    def _build_sizes(self, branch: int, segment: Segment) -> Select:
        layout = self._layout
        size = (layout.widths.measured + layout.widths.declared).label("fanfold_size")
        keys = [key.column for key in self.keys if layout.is_grouped]  # DISTINCT must see them
        sizes = layout.bare.with_only_columns(size, *keys, maintain_column_froms=True)
        sizes = sizes.where(*self._conditions(branch, segment))
        sizes = sizes.order_by(*self._order("sizes", segment))
        return sizes.limit(sa.bindparam(LIMIT, type_=sa.Integer))

    def _order(self, purpose: Purpose, segment: Segment) -> list[Column]:
        keys = self.unit if purpose in ("seek", "keys") else self.keys
        # To see that an index gives the order, PostgreSQL needs a column that is held to NULL
        # listed, and MySQL needs it left out.
        held = sum(test.operator in ("=", "null") for test in segment)
        return [key.column for key in (keys if keys[0].on_postgres else keys[held:])]

    def _conditions(self, branch: int, segment: Segment) -> Iterator[Column]:
        for number, test in enumerate(segment):
            column = self.keys[test.place].column
            if test.operator in _COMPARE:
                bound = sa.bindparam(f"fanfold_{branch}_{number}", type_=AS_STORED)
                yield _COMPARE[test.operator](as_stored(column), bound)
            else:
                yield column.is_(None) if test.operator == "null" else column.is_not(None)

        # Given two upper bounds on one column, SQLite may scan up to the farther one.
        capped = self._capped
        tested = {test.operator for test in segment if self.keys[test.place] is capped}
        if tested <= {">", "not null"}:
            is_null = capped.column.is_(None)
            if self._frame.end is None:
                yield is_null
            else:
                below = as_stored(capped.column) <= sa.bindparam(CEILING, type_=AS_STORED)
                # SQLite reads both sides of an OR in full, and sorts them.
                yield sa.or_(below, is_null) if capped.nullable and not tested else below


def _pattern_of(segment: Segment) -> tuple[tuple[int, str], ...]:
    return tuple((test.place, test.operator) for test in segment)


def readers(
    keys: list[KeyColumn], column_of: Callable[[KeyColumn], Column] = lambda key: key.column
) -> list[Column]:
    return [
        key.reader(column_of(key)).label(f"fanfold_key_{place}") for place, key in enumerate(keys)
    ]


def same_text(keys: list[KeyColumn], prefix: tuple[Any, ...], other: str) -> Select:
    """Compares text under a column's collation, by way of any row that holds the prefix."""
    last = keys[len(prefix) - 1]
    tests = [
        _holds(key, value)
        for key, value in zip(keys, prefix, strict=False)
        if key.table is last.table and key.stored.table is last.stored.table
    ]
    row = sa.select(as_stored(last.stored).label("text")).where(*tests).limit(1).subquery()
    return sa.select(row.c.text == _bound(last, other))


def _holds(key: KeyColumn, value: Any) -> Column:
    return key.stored.is_(None) if value is None else as_stored(key.stored) == _bound(key, value)


def _bound(key: KeyColumn, value: Any) -> Column:
    return sa.bindparam(None, key.bound(value), AS_STORED)
