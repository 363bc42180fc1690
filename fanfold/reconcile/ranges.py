"""Compares two servers' tables in place, in ranges of a key that both put in the same order.

Only rows that have no identical twin on the other side are passed on.
"""

import re
from collections.abc import Iterable
from datetime import date
from itertools import filterfalse
from typing import Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import func

from fanfold.reconcile import sql_lines
from fanfold.reconcile.plan import Field, Plan, Tally
from fanfold.reconcile.sql_lines import Expression
from fanfold.reconcile.tables import BLOCK_BYTES, TableReader, as_block

RANGE_ROWS = 20_000
# The cuts come from one side, so a range may hold far more rows on the other. Beyond this many, the
# rows are streamed instead of fetched as one value.
MOST_ROWS = 50_000
_SAMPLE_ROWS = 200
_BETWEEN = "\x1e"
_ORDINARY_DATE = re.compile(r"(?!0000)\d{4}-(?!00)\d\d-(?!00)\d\d")


class Block(NamedTuple):
    """One side of a range."""

    tally: Tally
    text: str | None  # its lines or their checksum; None if they are too many for one value


def lay_out(plan: Plan, tables: list[TableReader]) -> bool:
    """Add ranges to the plan, if the tables allow them."""
    indexes = [table.indexes() for table in tables]
    left, right = (
        any(is_unique and {*names} <= _never_null(plan, side) for names, is_unique in found)
        for side, found in enumerate(indexes)
    )
    plan.is_unique = left, right
    for place, field in enumerate(plan.key):
        is_indexed = all(
            any(names[0] == field.column(side).name for names, _ in found)
            for side, found in enumerate(indexes)
        )
        if is_indexed and _sorts_alike(field, tables):
            plan.cut_by = place
            # Find the cuts on PostgreSQL if a side is there, since its OFFSET is faster.
            plan.cuts = _cuts(plan, max(tables, key=lambda table: table.database.is_postgres))
            return True
    return False


def _sorts_alike(field: Field, tables: list[TableReader]) -> bool:
    holds = {column.holds for column in field.columns if column}
    if holds == {"uuid"}:  # MariaDB sorts them by their last part first
        return all(table.database.is_postgres for table in tables)
    return holds in ({"integer"}, {"date"})


def _never_null(plan: Plan, side: int) -> set[str | None]:
    """The key's NOT NULL columns. A unique index rules out duplicates only in those."""
    return {each.column(side).name for each in plan.key if not each.column(side).is_nullable}


def _cuts(plan: Plan, table: TableReader) -> list[int | str]:
    field = plan.fields[plan.cut_by or 0]
    key = sql_lines.value_of(field.column(table.place))
    is_integer = field.column(0).holds == "integer"
    cuts: list[int | str] = []
    with table.connect() as connection:
        sample = connection.scalars(table.select(table.line(plan)).limit(_SAMPLE_ROWS)).all()
        width = sum(len(line.encode()) for line in sample) // max(len(sample), 1)
        rows = max(min(RANGE_ROWS, BLOCK_BYTES // 2 // (width + 1)), 1)
        while True:
            later = key > _bound(field, cuts[-1]) if cuts else key.is_not(None)
            next_key = table.select(key.label("k")).where(later).order_by(key).offset(rows - 1)
            found = next_key.limit(1).subquery().c.k
            cut = connection.scalar(sa.select(found + 0 if is_integer else sa.cast(found, sa.Text)))
            if cut is None or (
                field.column(0).holds == "date" and not _ORDINARY_DATE.fullmatch(cut)
            ):
                return cuts
            cuts.append(int(cut) if is_integer else cut)


def _bound(field: Field, cut: Any) -> Expression:
    # BIGINT, since the cut may not fit the other side's type
    if field.column(0).holds == "integer":
        return sa.literal(cut, sa.BigInteger)
    return sa.literal(date.fromisoformat(cut) if field.column(0).holds == "date" else UUID(cut))


class Ranges:
    """Reads the ranges: one up to each cut, one after the last cut, and one for NULL keys."""

    def __init__(self, plan: Plan, tables: list[TableReader]) -> None:
        self.count = len(plan.cuts) + 2
        self._plan = plan
        self._tables = tables
        self._field = plan.fields[plan.cut_by or 0]
        self._parts = [(table.line(plan), table.amounts(plan)) for table in tables]
        self._unequal_lately = 0.0

    def read(self, number: int) -> list[tuple[Tally, Iterable[bytes]]]:
        """For each side, the tally of all its rows, and the CSV of those that may differ."""
        # Compare checksums first, unless recent ranges differed, since then the lines must be
        # fetched anyway. It also takes a unique index, or equal sides could hide the same
        # duplicate.
        if self._unequal_lately < 0.6 and any(self._plan.is_unique):
            left, right = (self._block(table, number, True) for table in self._tables)
            if left.text is not None and left == right:
                self._note(is_equal=True)
                return [(left.tally, ()), (right.tally, ())]
        blocks = [self._block(table, number, False) for table in self._tables]
        self._note(is_equal=blocks[0] == blocks[1])
        lines = [block.text.split(_BETWEEN) if block.text else [] for block in blocks]
        # A block may be too long for one value, or a value may hold the separator.
        if any(len(own) != block.tally.rows for own, block in zip(lines, blocks, strict=True)):
            return [
                (block.tally, table.blocks(self._plan, *self._within(table, number)))
                for block, table in zip(blocks, self._tables, strict=True)
            ]
        return [
            (block.tally, [as_block(own)] if own else [])
            for block, own in zip(blocks, self._without_twins(*lines), strict=True)
        ]

    def _without_twins(self, left: list[str], right: list[str]) -> list[list[str]]:
        if not all(self._plan.is_unique):  # a duplicate's rows count even if they have twins
            return [left, right]
        lefts = set(left)
        rights = list(filterfalse(lefts.__contains__, right))
        lefts.difference_update(right)
        return [list(lefts), rights]

    def _note(self, is_equal: bool) -> None:
        self._unequal_lately = (self._unequal_lately + (not is_equal)) / 2

    def _within(self, table: TableReader, number: int) -> list[Expression]:
        cuts, column = self._plan.cuts, self._field.column(table.place)
        key = sql_lines.value_of(column)
        if number > len(cuts):
            # In a NOT NULL column, MySQL's IS NULL would match the zero date.
            return [key.is_(None) if column.is_nullable else sa.false()]
        after = [key > _bound(self._field, cuts[number - 1])] if number else []
        upto = [key <= _bound(self._field, cuts[number])] if number < len(cuts) else []
        whole: list[Expression] = [key.is_not(None) if column.is_nullable else sa.true()]
        return after + upto or whole

    def _block(self, table: TableReader, number: int, as_checksum: bool) -> Block:
        is_postgres, plan = table.database.is_postgres, self._plan
        line, amounts = self._parts[table.place]
        currency, within = table.currency(plan), self._within(table, number)
        by_currency = table.select(currency, func.count(), *map(sql_lines.total, amounts)).where(
            *within
        )
        query = table.select().where(*within)
        if is_postgres:
            key = sql_lines.value_of(self._field.column(table.place))
            named = (it.label(f"fanfold_{n}") for n, it in enumerate([line, currency, *amounts]))
            rows = query.add_columns(*named).order_by(key).limit(MOST_ROWS + 1).subquery()
            columns: list[Expression] = list(rows.c)
            query, (line, currency, *amounts) = sa.select().select_from(rows), columns
        text: Expression = func.aggregate_strings(line, _BETWEEN)
        if not is_postgres:
            text = func.sha2(text, 256) if as_checksum else text
        elif as_checksum:
            utf8 = func.convert_to(text, sa.literal_column("'UTF8'"))
            text = func.encode(func.sha256(utf8), sa.literal_column("'hex'"))
        else:
            text = sa.case((func.octet_length(text) <= BLOCK_BYTES, text))
        named_or_not = func.coalesce(currency, sa.literal_column("''"))
        query = query.add_columns(
            text,
            func.max(named_or_not),
            func.min(named_or_not),
            func.count(),
            *map(sql_lines.total, amounts),
        )
        with table.connect() as connection:
            found, last, *totals = connection.execute(query).one()
            first, count = totals[:2]
            # MySQL cuts a long GROUP_CONCAT short, with nothing but a warning.
            was_cut = not is_postgres and connection.scalar(sa.text("SELECT @@warning_count"))
            groups: Iterable[Any] = [totals]
            if first != last or count > MOST_ROWS:
                groups = connection.execute(by_currency.group_by(sa.literal_column("1"))).all()
        found = None if was_cut or count > MOST_ROWS else found if count else ""
        return Block(Tally.of(plan, groups), found)
