"""Compares the rows that a batch has read with what the database holds now."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.sql.util import find_tables

from fanfold_shared.db import orm_sessions
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.positions import Frame
from fanfold_shared.sources.snapshot import (
    Comparison,
    HoldOutside,
    KeysOf,
    Record,
    Snapshot,
    fingerprints,
)
from fanfold_shared.sources.sql import parent_links, selects, unchanged
from fanfold_shared.sources.sql.columns import AS_STORED, KeyColumn, as_stored, canonical
from fanfold_shared.sources.sql.keyed import keyed
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.queries import readers
from fanfold_shared.sources.sql.selects import Column, Select

if TYPE_CHECKING:
    from fanfold_shared.sources.sql.object_snapshot import ObjectSnapshot

_IMMUTABLE_TYPES = (
    *(sa.Integer, sa.Numeric, sa.Float, sa.Boolean, sa.String, sa.LargeBinary, sa.Uuid),
    *(sa.Date, sa.DateTime, sa.Time, sa.Interval),
)


def can_change_in_place(column: Any) -> bool:
    """Whether its values may be dicts or lists, as those of JSON are."""
    kind = column.type
    return not isinstance(kind, _IMMUTABLE_TYPES) or type(kind).__name__ == "SET"


def _arrives_as_stored(column: Any) -> bool:
    is_users = not type(column.type).__module__.startswith("sqlalchemy.")
    return not (is_users or can_change_in_place(column))


@dataclass(eq=False)
class RowsSnapshot:
    db: str | None
    layout: Layout
    frame: Frame
    where: Column | None
    items: Sequence[Any]
    rows: Sequence[Any]  # one for each item, with its key columns at `places`
    places: Mapping[str, int]
    is_locked: bool
    unit_length: int = 0  # how many of the frame's columns name a row, or a keep_together group
    note_own_changes: Callable[[Sequence[Any], sa.Connection], Record] | None = None
    horizons: unchanged.Horizons | None = None  # for one table on PostgreSQL
    horizon: unchanged.Horizon | None = None
    has_keys_only: bool = False
    is_screened: bool = False  # by a session's listeners, which are then part of the filter

    def __post_init__(self) -> None:
        self._objects: ObjectSnapshot | None = None
        self._columns = list(self.layout.select.selected_columns)
        self._values = self.items
        self._parents: list[RowsSnapshot] = []
        if self.has_keys_only:
            self._columns = []
        elif self.layout.has_objects:
            self._set_objects_apart()
        # Otherwise the items cannot change, and so remember by themselves what was read.
        is_mutable = any(map(can_change_in_place, self._columns))
        self._fingerprints = fingerprints(self._values) if is_mutable else None

    def _set_objects_apart(self) -> None:
        from fanfold_shared.sources.sql.object_snapshot import ObjectSnapshot

        shown = dict(enumerate(self.layout.select.column_descriptions))
        models = {place: each for place, each in shown.items() if isinstance(each["type"], type)}
        others = [place for place in shown if place not in models]
        self._columns = [shown[place]["expr"] for place in others]
        objects = [self.items]
        if not self.layout.is_one_model:
            objects = [list(map(itemgetter(place), self.items)) for place in models]
            self._values = [tuple(item[place] for place in others) for item in self.items]
        classes = [each["type"] for each in models.values()]
        self._objects = ObjectSnapshot(classes, objects, can_change_in_place)

    @cached_property
    def tables(self) -> frozenset[str]:
        return _tables_in(self.layout) | (self._objects.tables if self._objects else frozenset())

    @property
    def follows_stamps(self) -> bool:
        return self.frame.stamps is not None

    def set_parents(self, parents: Sequence[Snapshot]) -> None:
        self._parents = [each for each in parents if isinstance(each, RowsSnapshot)]

    def keep(self) -> None:
        if self._objects:
            self._objects.keep()

    # Other writers.

    def comparisons(
        self, count: int, changed: Set[str], *, was_read: bool, is_parent: bool
    ) -> list[Comparison]:
        layout, is_held, comparisons = self.layout, self.is_locked and self._is_lockable, []
        if _tables_in(self.layout) & changed and not is_held:
            # A parent that has been begun is finished, even if it has left the filters.
            is_filtered = not is_parent or layout.has_totals
            select = self._filtered(layout.select) if is_filtered else layout.unfiltered
            if self._columns and (was_read or layout.is_grouped):
                comparisons.append(partial(self._has_same_values, count, select))
            elif is_filtered and self.is_screened:
                comparisons.append(partial(self._are_all_shown, count, select))
            elif is_filtered and (select.whereclause is not None or not self._is_one_table):
                comparisons.append(partial(self._has_as_many, count, select))
        if self._objects and was_read:
            return [*comparisons, *self._objects.comparisons(count, changed, is_held)]
        return [*comparisons]

    def locks(self, count: int, changing: Set[str], is_parent: bool) -> list[Comparison]:
        tables = _tables_in(self.layout)
        locks: list[Comparison] = []
        if self._is_lockable and not self.is_locked and tables & changing:
            own = self.comparisons(count, tables, was_read=True, is_parent=is_parent)
            locks, self.is_locked = [partial(self._lock, count), *own], True
        if self._objects:
            locks += self._objects.locks(count, changing, self.is_locked)
        return locks

    def _lock(self, count: int, connection: sa.Connection) -> bool:
        rows = self.layout.bare.where(self._matching(count))
        is_postgres = connection.dialect.name == "postgresql"
        connection.execute(rows.with_for_update(key_share=is_postgres)).close()
        return True

    @property
    def _is_lockable(self) -> bool:
        """An outer join locks only its first side."""
        return self.layout.is_lockable and not any(self.layout.tables.values())

    @property
    def _is_one_table(self) -> bool:
        return len(self.layout.tables) == 1 and self.layout.is_lockable

    def _has_same_values(self, count: int, select: Select, connection: sa.Connection) -> bool:
        if self._objects:
            select = select.with_only_columns(*self._columns, maintain_column_froms=True)
        elif count >= unchanged.MANY_ROWS and self._is_plainly_unchanged(count, select, connection):
            return True
        order = (key.column for key in self._keys(self.frame.columns))
        with self._reader(connection) as reader:
            rows = select.where(self._matching(count)).order_by(*order)
            now = reader.execute(rows)._raw_all_tuples()
        if self._fingerprints is None:
            return list(now) == self._values[:count]
        return fingerprints(now) == self._fingerprints[:count]

    def _are_all_shown(self, count: int, select: Select, connection: sa.Connection) -> bool:
        """Listeners go by what a query selects, and might let a count of it pass."""
        with self._reader(connection) as session:
            result = session.execute(select.where(self._matching(count)))
            return len((result.unique() if self.layout.is_one_model else result).all()) == count

    def _reader(self, connection: sa.Connection) -> AbstractContextManager[Any]:
        return orm_sessions.for_reading(connection) if self.is_screened else nullcontext(connection)

    def _is_plainly_unchanged(self, count: int, select: Select, connection: sa.Connection) -> bool:
        layout = self.layout
        if not (self._is_one_table and all(isinstance(each, sa.Column) for each in self._columns)):
            return False
        keys = self._keys(layout.unique)
        if self.horizons:
            self.horizons.want(keys[0].facts.table, connection)
            if not self.horizon or len(select.get_final_froms()) > 1:
                return False
            older = select.where(unchanged.written_before(self.horizon))
            return self._has_as_many(count, older, connection)
        if not (
            keys[0].on_mysql
            and all(key.column in layout.column_places for key in keys)
            and all(map(_arrives_as_stored, self._columns))
        ):
            return False
        select, rows = select.where(self._matching(count)), self._values[:count]
        return unchanged.have_same_text(select, self._columns, rows, connection)

    def _has_as_many(self, count: int, select: Select, connection: sa.Connection) -> bool:
        rows = selects.without_columns(select).where(self._matching(count)).subquery()
        return connection.scalar(sa.select(sa.func.count()).select_from(rows)) == count

    def unsaved(self, written: Set[str]) -> str | None:
        return self._objects.unsaved(written) if self._objects else None

    # The handler's own writes.

    def own_changes(self, count: int, connection: sa.Connection) -> Record | None:
        note = self.note_own_changes
        return note(list(self._read_keys(count, self.layout.unique)), connection) if note else None

    def check_keys(
        self, count: int, connection: sa.Connection, assigned: Set[str], has_deleted: bool
    ) -> None:
        layout, columns = self.layout, self.frame.columns
        at_risk = [name for name in columns if layout.key(name).stored.name.lower() in assigned]
        if set(at_risk) & set(layout.unique) and not has_deleted:
            everything = layout.unfiltered
            if not self._has_as_many(count, everything, connection):
                raise UsageError(
                    f"The handler changed {', '.join(set(at_risk) & set(layout.unique))}, the key "
                    "by which its source is walked, so the run would meet those rows again. Put "
                    "the new values in another column, or copy the keys to a table and walk that."
                )
        if self._parents and (
            tie := self._tie_to_other_parents(self._matching(count), connection, assigned)
        ):
            raise UsageError(
                f"The handler changed {tie}, which gives those rows to another parent of its "
                "source, so the run would meet them again. Walk them without .then, as a join, or "
                "leave the parents that receive rows out with where=."
            )
        if moving := [name for name in at_risk if name not in layout.unique]:
            query = self._filtered(layout.bare).where(self._matching(count))
            if not self._keys_of(query, columns, connection) <= self._read_keys(count, columns):
                raise _moves_rows(moving)

    def check_update(self, tables: Set[str], assigned: Set[str], keys_of_rows: KeysOf) -> None:
        if self.follows_stamps:  # a row with a new stamp leaves the run, and so is not met again
            return
        layout, unique = self.layout, self._keys(self.layout.unique)
        walked = self._keys([name for name in self.frame.columns if name not in layout.unique])
        moving = [key.name for key in walked if key.stored.name.lower() in assigned]
        # A statement that also sets the unique key writes a whole row back. `check_keys` sees it.
        is_whole_row = all(key.stored.name.lower() in assigned for key in unique)
        if not moving or is_whole_row or set(map(_table_of, walked + unique)) != tables:
            return
        changing = keys_of_rows([key.stored.name for key in unique])
        own = self._read_keys(len(self.rows), layout.unique)
        if any(tuple(map(canonical, key)) not in own for key in changing):
            raise _moves_rows(moving)

    def check_filter(
        self, count: int, connection: sa.Connection, assigned: Set[str], outside: HoldOutside
    ) -> None:
        rows = self._filtered(selects.ungrouped(self.layout.bare))
        if not (
            at_risk := assigned & set(re.findall(r"\w+", str(rows.compile(connection)).lower()))
        ):
            return
        total = sa.select(sa.func.count()).select_from(rows.where(self._matching(count)).subquery())

        totals: list[int] = []

        def count_on(each: sa.Connection) -> bool:
            totals.append(each.scalar(total) or 0)
            return True

        # The other connection counts twice, so that no other writer is taken for the handler.
        is_counted = outside([count_on]) and count_on(connection) and outside([count_on])
        if not is_counted or totals[1] < min(totals[0], totals[2]):
            raise UsageError(
                f"The handler changed {', '.join(sorted(at_risk))}, which took rows out of its "
                "source's filter, and then used batch.where again. With GROUP BY or DISTINCT, "
                "batch.where no longer matches those rows. Make that change in the last statement "
                "that uses batch.where."
            )

    def check_insert(
        self,
        count: int,
        connection: sa.Connection,
        tables: Set[str],
        columns: Set[str] | None,
        keys_of_rows: KeysOf,
    ) -> None:
        layout = self.layout
        capped = layout.key(layout.unique[0])
        for table in layout.keyed_tables:
            names = layout.own_keys.get(table, ())
            if not names or not any(_table_of(key) in tables for key in self._keys(names)):
                continue
            is_numbered = capped.reflected.autoincrement is True and capped.column.table is table
            if is_numbered and columns is not None and capped.stored.name.lower() not in columns:
                continue  # the database numbers the new rows, past the source's end
            if self._would_meet(count, self._keys(names), connection, keys_of_rows):
                raise UsageError(
                    f"The handler inserts rows into {_table_of(capped)} that are in its own "
                    "source, so the run would meet them too. Leave them out with where=, as in "
                    "where=table.c.created_at < ctx.scheduled_for, or write to another table."
                )

    def _would_meet(
        self, count: int, own_key: list[KeyColumn], connection: sa.Connection, keys_of_rows: KeysOf
    ) -> bool:
        layout, unit = self.layout, self.frame.columns[: self.unit_length or None]
        if not connection.dialect.insert_returning:
            return True
        with connection.begin_nested() as savepoint:
            written = keys_of_rows([key.stored.name for key in own_key])
            if not written:
                savepoint.rollback()
                return False
            columns = [as_stored(key.column) for key in own_key]
            is_new = keyed(own_key, columns, list(zip(*written, strict=True)))
            # That one random key lies past the source's end says nothing of the next.
            if self.frame.end is not None and not _is_random(written[0][0]):
                capped = layout.key(layout.unique[0])
                end = sa.bindparam(None, capped.bound(self.frame.end), AS_STORED)
                is_new &= as_stored(capped.column) <= end
            rows = self._filtered(selects.ungrouped(layout.bare)).where(is_new)
            met = self._keys_of(rows, unit, connection)
            is_for_others = self._tie_to_other_parents(is_new, connection)
            savepoint.rollback()
        if is_for_others and not self._tie_to_other_parents(is_new, connection):
            return True
        # A row that joins one of the batch's own groups is behind the cursor once this commits.
        met -= self._read_keys(count, unit)
        # An upsert also returns the rows that were there before.
        return bool(met and met - self._keys_of(rows, unit, connection))

    def _tie_to_other_parents(
        self,
        which: sa.ColumnElement[bool],
        connection: sa.Connection,
        among: Set[str] | None = None,
    ) -> str | None:
        """The column, if any, by which some of these rows now belong to another parent."""
        for parent in self._parents:
            key = parent.layout.key(parent.layout.unique[-1])
            [own] = parent._read_keys(1, [key.name])
            link = parent_links.find(self.layout, self.where, key, own[0])
            if not link or not (among is None or link.name.lower().split(".")[-1] in among):
                continue
            rows = selects.ungrouped(self.layout.bare).where(which, link.other_filters)
            others = self._keys_of(rows, [link.name], connection) - {own, (None,)}
            if others and (parent.db != self.db or parent._has_any(key, others, connection)):
                return link.name
        return None

    def _has_any(self, key: KeyColumn, values: set[Any], connection: sa.Connection) -> bool:
        is_one = keyed([key], [as_stored(key.column)], [[value for (value,) in values]])
        rows = self._filtered(self.layout.bare).where(is_one)
        return connection.execute(rows.limit(1)).first() is not None

    # Their common parts.

    def _keys(self, names: Sequence[str]) -> list[KeyColumn]:
        return list(map(self.layout.key, names))

    def _filtered(self, select: Select) -> Select:
        return select if self.where is None else select.where(self.where)

    def _matching(self, count: int) -> sa.ColumnElement[bool]:
        keys, rows = self._keys(self.layout.unique), self.rows[:count]
        values = [list(map(itemgetter(self.places[key.name]), rows)) for key in keys]
        return keyed(keys, [as_stored(key.column) for key in keys], values)

    def _read_keys(self, count: int, names: Sequence[str]) -> set[tuple[Any, ...]]:
        places = [self.places[name] for name in names]
        return {tuple(canonical(row[place]) for place in places) for row in self.rows[:count]}

    def _keys_of(
        self, rows: Select, names: Sequence[str], connection: sa.Connection
    ) -> set[tuple[Any, ...]]:
        found = connection.execute(rows.add_columns(*readers(self._keys(names))))
        return {tuple(map(canonical, row[1:])) for row in found}


def _moves_rows(columns: Sequence[str]) -> UsageError:
    return UsageError(
        f"The handler changed {', '.join(columns)}, by which its source is walked, so the run "
        "would meet those rows again. Take it out of by= or keep_together=, and start a new run. "
        "The work is spread as evenly without by=."
    )


def _is_random(key: Any) -> bool:
    try:
        return (UUID(bytes=key) if isinstance(key, bytes) else UUID(str(key))).version in (3, 4, 5)
    except ValueError:
        return False


def _table_of(key: KeyColumn) -> str:
    return str(key.facts.table.name).lower()


@lru_cache(256)
def _tables_in(layout: Layout) -> frozenset[str]:
    """The tables that the items come from, those of subqueries included."""
    found = find_tables(layout.select, check_columns=True)
    stored = (table for table in found if isinstance(table, sa.TableClause))
    inner = (each for table in layout.tables for each in find_tables(table))
    return frozenset(str(table.name).lower() for table in (*stored, *inner))
