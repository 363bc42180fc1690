"""The level that walks Rows by key."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from fanfold_shared.db import orm_sessions
from fanfold_shared.model.errors import OtherShape, UsageError
from fanfold_shared.sources.contract import BatchTransaction, KeysOnly
from fanfold_shared.sources.positions import Frame, Key, describe_key
from fanfold_shared.sources.protocol import Level, Reach, Site, Survey
from fanfold_shared.sources.sql import ordering, queries, refusals
from fanfold_shared.sources.sql.columns import canonical
from fanfold_shared.sources.sql.queries import LIMIT, OFFSET, Part, Purpose, Queries
from fanfold_shared.sources.sql.records import record_type, records
from fanfold_shared.sources.sql.row_slice import RowSlice
from fanfold_shared.sources.sql.segments import Segment, equal_to, segments
from fanfold_shared.sources.sql.tables import explaining_mistakes
from fanfold_shared.sources.sql.unchanged import Horizons

if TYPE_CHECKING:
    from fanfold_shared.sources.sql.source import Rows

# A page is in memory several times over: in the driver, as rows, and in the handler's writes.
MAX_PAGE_BYTES = 4 * 1024 * 1024

Execute = Callable[[Any, dict[str, Any]], sa.Result[Any]]


class RowsLevel(Level):
    def __init__(self, source: "Rows", site: Site, frame: Frame | None) -> None:
        db, tables = site.db, site.tables
        self._source, self.db, self._tables = source, db, tables
        self.layout = layout = source.layout_in(site)
        self.filter, self._is_inner = source.where, site.is_inner
        refusals.check_filter(layout, source.where)
        refusals.check_objects_come_once(layout)
        if not source.visible_only:
            refusals.check_row_security(layout, source.where, tables, db)
        self._group = tuple(dict.fromkeys(map(layout.name_of, source.keep_together)))
        if frame and not set(layout.unique) <= set(frame.columns) <= layout.columns.keys():
            raise OtherShape(f"{frame.source} cannot be walked by {', '.join(frame.columns)}")
        ordering.check_whole_items(
            layout, self._group, frame.columns if frame else (), source.where
        )
        self.frame = frame or self._new_frame(site.is_inner)
        self._queries = Queries(layout, self.frame, len(self._group), source.where)
        self.unit_length = len(self._queries.unit)
        self._stride = tables.stride(source)
        self._last_compared: tuple[Key, str, bool] | None = None
        if frame is None:
            refusals.check_keys(layout, source.where, tables, db)
        if frame is None and self._group:
            pinned = layout.pinned(source.where)
            ordering.check_grouping(layout, self._group, pinned, self._has_few_rows)

    def _by(self) -> tuple[str, ...]:
        """Without the columns that would split the items of a GROUP BY or DISTINCT."""
        names = list(map(self.layout.name_of, self._source.by))
        splitting = self.layout.splitting(names, self._source.where)
        return tuple(name for name in names if name not in splitting)

    def _new_frame(self, is_inner: bool) -> Frame:
        layout, identity = self.layout, self._source.identity(self.db)
        by = self._by()
        if self._group or not by:
            columns = ordering.with_unique_key(layout, self._group)
        else:
            pinned = layout.pinned(self._source.where)
            columns = self._tables.once(
                ("columns", identity, layout.unique, by, pinned),
                lambda: ordering.key_columns(layout, by, pinned, self._is_small),
            )
        ceiling = self._tables.ceiling(self.db, layout.key(layout.unique[0]), is_inner)
        return Frame(identity, columns, ceiling)

    def _is_small(self) -> bool:
        tables = {self.layout.key(name).facts.table for name in self.layout.unique}
        return all(self._tables.is_small(self.db, table) for table in tables)

    def _has_few_rows(self) -> bool:
        return self._is_small() or self.seek((), (), ordering.SMALL_TABLE + 1).key is None

    def _segments(self, after: Key, upto: Key) -> list[Segment]:
        return list(segments(self._queries.keys, after, upto, self._same_text))

    def _parts(self, after: Key, upto: Key, txn: BatchTransaction | None = None) -> Sequence[Part]:
        """What needs a statement of its own."""
        parts = self._segments(after, upto)
        return parts if self._locks(txn) else self._queries.joined(parts)

    def _same_text(self, prefix: Key, other: str) -> bool | None:
        if self._last_compared and self._last_compared[:2] == (prefix, other):
            return self._last_compared[2]
        with self._tables.reading(self.db) as connection:
            same = connection.scalar(queries.same_text(self._queries.keys, prefix, other))
        if same is None:
            return None
        self._last_compared = (prefix, other, bool(same))
        return bool(same)

    def _locks(self, txn: BatchTransaction | None) -> bool:
        if txn is None:
            return False
        return self._source.lock or (
            txn.locks_rows and self.layout.is_lockable and txn.writes_to(self.db)
        )

    def reads_in(self, txn: BatchTransaction) -> bool:
        return self._locks(txn) or (self.layout.has_objects and txn.writes_to(self.db))

    def fetch(self, after: Key, upto: Key, size: int, txn: BatchTransaction | None) -> RowSlice:
        if txn and self.reads_in(txn) and self._may_time_out():
            # A timeout would end the batch's transaction, so learn the stride outside it.
            self.seek(after, upto, size + 1)
        return self._first_found(after, upto, partial(self._fetch, size=size, txn=txn))

    def _may_time_out(self) -> bool:
        is_filtered = self.filter is not None or self.layout.select.whereclause is not None
        return is_filtered and self._queries.keys[0].facts.signature.has_timeout

    def _first_found(self, after: Key, upto: Key, read: Callable[[Key, Key], RowSlice]) -> RowSlice:
        """The rows of the first stride that has any."""

        def search() -> RowSlice:
            for start, end in self._stride.ranges(after, upto, self._key_ahead):
                found = read(start, end)
                if found.items:
                    found.ended = found.ended and end == upto
                    break
            return found

        return self._stride.retrying(search)

    def _key_ahead(self, after: Key, upto: Key, rows: int) -> Key | None:
        """At least this many rows ahead, with no filter, and at most as many for each segment."""
        parts = self._segments(after, upto)
        with self._tables.reading_keys(self.db, self._queries.keys) as connection:
            for segment in parts:
                statement, parameters = self._queries.statement("stride", segment)
                if row := connection.execute(statement, {**parameters, OFFSET: rows}).first():
                    return tuple(map(canonical, row[1:]))
        return None

    def _fetch(self, after: Key, upto: Key, size: int, txn: BatchTransaction | None) -> RowSlice:
        size = self._rows_that_fit(after, upto, size)
        if self._group:
            last = self._seek(after, upto, size).key
            found = self._read(self._segments(after, last or upto), None, txn)
            if last and not found.items:  # deleted since the seek, which is not the end
                return self._fetch(last, upto, size, txn)
            found.ended = last in (None, upto)
        else:
            # An extra row shows whether the range ends here, but it must not be locked.
            limit = size if self._locks(txn) else size + 1
            found = self._read(self._parts(after, upto, txn), limit, txn)
            found.ended = len(found.items) < limit
            found.shorten(size)
            found.ended = found.ended or found.key(size - 1) == upto
        return found

    def _rows_that_fit(self, after: Key, upto: Key, size: int) -> int:
        """How many rows to read, at least one. Drivers load a whole result, so ask beforehand."""
        widths = self.layout.widths
        if widths.measured is None:
            return min(size, max(1, MAX_PAGE_BYTES // max(1, widths.declared)))
        rows, room, parts = 0, MAX_PAGE_BYTES, self._parts(after, upto)
        with self._tables.reading(self.db) as connection:
            for segment in parts:
                limit = {LIMIT: size - rows}
                statement, parameters = self._queries.statement("total_size", segment)
                count, total = connection.execute(statement, parameters | limit).one()
                if (total or 0) > room:
                    statement, parameters = self._queries.statement("sizes", segment)
                    sizes = connection.scalars(statement, parameters | limit).all()
                    return max(1, rows + bisect_right(list(accumulate(sizes)), room))
                rows, room = rows + count, room - (total or 0)
                if rows == size:
                    break
        return size

    def fetch_one(self, key: Key) -> RowSlice:
        found = self._read([equal_to(key)], 1, None)
        if not found.items:
            statement, parameters = self._queries.statement("unfiltered", equal_to(key))
            with self._executor(None) as execute:
                found.extend(*self._items_and_keys(execute(statement, parameters | {LIMIT: 1})))
            found.has_wrong_totals = self.layout.has_totals
        if not found.items and (alone := self._queries.from_table_alone(key)) is not None:
            with self._executor(None) as execute:
                found.extend(*self._items_and_keys(execute(alone, {})))
        return found

    def _read(
        self, parts: Sequence[Part], limit: int | None, txn: BatchTransaction | None
    ) -> RowSlice:
        if txn and limit and self._keys_will_do(txn):
            with self._tables.reading(self.db) as connection:
                found = self._read_keys(parts, limit, connection)
            found.items = KeysOnly(found.items)
            return found
        found = RowSlice(self, self._queries.item_places, bool(self._group))
        found.is_locked, found.is_screened = self._locks(txn), self._is_screened
        found.horizons = self._horizons if txn and not found.is_locked else None
        with self._executor(txn) as execute:
            found.horizon = found.horizons.take(execute) if found.horizons else None
            for segment in parts:
                room = {} if limit is None else {LIMIT: limit - len(found.items)}
                found.extend(*self._read_segment(execute, segment, room, found.is_locked))
                if len(found.items) == limit:
                    break
        return found

    def _keys_will_do(self, txn: BatchTransaction) -> bool:
        """Only for the plain rows of one table, which a query of keys alone finds the same."""
        layout, source = self.layout, self._source
        if not self._tables.keys_will_do or self._is_inner or type(self) is not RowsLevel:
            return False
        if source.call or self._locks(txn) or layout.select._with_options or self._is_screened:
            return False
        is_one_table = layout.is_lockable and len(layout.tables) == 1
        return is_one_table and set(layout.matched) <= set(self.frame.columns)

    @cached_property
    def _horizons(self) -> Horizons | None:
        key = self._queries.keys[0]
        if not key.on_postgres or self.layout.has_objects:
            return None
        return self._tables.once(("horizons", self.db, key.facts.table), Horizons)

    def _read_segment(
        self, execute: Execute, segment: Part, room: dict[str, int], locks: bool
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        def run(purpose: Purpose) -> sa.Result[Any]:
            statement, parameters = self._queries.statement(purpose, segment)
            return execute(statement, parameters | room)

        if not locks:
            return self._items_and_keys(run("items"))
        if not self._queries.locks_first:
            return self._items_and_keys(run("locked"))

        # If PostgreSQL waits for a row's lock while its key changes, it gives the row in its old
        # place with the new key, and the cursor would jump there. So lock first, then read, and
        # repeat until every row that is read was locked beforehand.
        places = [self._queries.item_places[name] for name in self.frame.columns]
        held: set[Key] = set()
        while True:
            held.update(tuple(map(canonical, row[1:])) for row in run("lock"))
            items, rows = self._items_and_keys(run("locked"))
            keys = {tuple(canonical(row[place]) for place in places) for row in rows}
            if keys <= held:
                return items, rows
            if not self._group:  # groups are read without locking
                held |= keys

    @contextmanager
    def _executor(self, txn: BatchTransaction | None) -> Iterator[Execute]:
        is_by_session = self.layout.has_objects or self._is_screened
        if txn is not None and self.reads_in(txn):
            if not txn.writes_to(self.db):
                raise UsageError(
                    "lock=True holds rows until the batch commits, so the job must write to the "
                    f"database of {self._source.table_names}. Remove lock= or writes_to=."
                )
            with explaining_mistakes():
                connection = txn.connection_on(self.db)
                yield txn.session_on(self.db).execute if is_by_session else connection.execute
            return
        with self._tables.reading(self.db) as connection:
            if is_by_session:
                with orm_sessions.for_reading(connection) as session:
                    yield session.execute
            else:
                yield connection.execute

    @property
    def _is_screened(self) -> bool:
        """Whether a session's listeners may hide rows, also from a select of a model's columns."""

        def ask() -> bool:
            with self._tables.reading(self.db) as connection:
                return orm_sessions.may_hide_rows(connection)

        return self.layout.names_models and self._tables.once(("screened", self.db), ask)

    def _items_and_keys(self, result: sa.Result[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        hidden, layout = self._queries.hidden, self.layout
        fields = list(result.keys())[: -hidden or None]
        rows: Sequence[Any]
        if layout.has_objects:  # a joined eager load repeats its rows
            rows = result.unique(itemgetter(slice(-hidden, None))).all()
        else:
            rows = result._raw_all_tuples()  # as the ORM reads, without making a Row of each
        if layout.is_one_model:
            return list(map(itemgetter(0), rows)), rows
        if layout.record_type is None:
            layout.record_type = record_type(fields, list(layout.select.selected_columns))
        shown = map(itemgetter(slice(-hidden)), rows) if hidden else rows
        items = records(layout.record_type, shown)
        return items, rows if hidden else items

    def keys(self, after: Key, upto: Key, size: int) -> RowSlice:
        return self._first_found(after, upto, partial(self._keys, size=size))

    def _keys(self, after: Key, upto: Key, size: int) -> RowSlice:
        # Groups are ranked before LIMIT applies, so they need a near bound.
        last = self._seek(after, upto, size + 1).key if self._group else None
        parts = self._parts(after, last or upto)
        with self._tables.reading_keys(self.db, self._queries.keys) as connection:
            found = self._read_keys(parts, size + 1, connection)
        if last and not found.items:  # deleted since the seek
            return self._keys(last, upto, size)
        found.ended = last is None and len(found.items) <= size
        found.shorten(size)
        return found

    def _read_keys(self, parts: Sequence[Part], limit: int, connection: sa.Connection) -> RowSlice:
        found = RowSlice(self, self._queries.trailing_places, bool(self._group))
        for segment in parts:
            statement, parameters = self._queries.statement("keys", segment)
            parameters[LIMIT] = limit - len(found.items)
            rows = connection.execute(statement, parameters)._raw_all_tuples()
            found.extend(rows, rows)
            if len(found.items) == limit:
                break
        return found

    def seek(self, after: Key, upto: Key, rows: int) -> Reach:
        def search() -> Reach:
            passed = 0
            for start, end in self._stride.ranges(after, upto, self._key_ahead):
                reach = self._seek(start, end, rows - passed)
                if reach.key is not None:
                    return Reach(reach.key, rows)
                passed += reach.rows
            return Reach(None, passed)

        return self._stride.retrying(search)

    def _seek(self, after: Key, upto: Key, rows: int) -> Reach:
        passed, parts = 0, self._parts(after, upto)
        with self._tables.reading_keys(self.db, self._queries.keys) as connection:
            for segment in parts:
                statement, parameters = self._queries.statement("seek", segment)
                ahead = max(0, rows - passed - 1)
                if row := connection.execute(statement, {**parameters, OFFSET: ahead}).first():
                    return Reach(tuple(map(canonical, row[1:])), rows)
                if ahead:
                    passed += connection.scalar(*self._queries.statement("count", segment))
        return Reach(None, passed)

    def check(self) -> None:
        """Have the database look the query over, without reading a row."""
        where = self._source.where
        select = self.layout.select if where is None else self.layout.select.where(where)
        with self._tables.reading(self.db) as connection:
            connection.execute(select.limit(0)).close()

    def indexing(self) -> tuple[str | None, str | None]:
        """The index in use, and the CREATE INDEX that would serve the walk if none does."""
        layout, columns, where = self.layout, self.frame.columns, self._source.where
        pinned = layout.pinned(where)
        by = ordering.steady_columns(layout, self._by())
        wanted = self._group or ordering.with_unique_key(layout, by)
        advice = None
        if not (self._group or by):
            advice = ordering.index_for_key(layout, pinned)
        elif not ordering.serving_index(layout, wanted, pinned):
            advice = ordering.create_index(layout, ordering.with_unique_key(layout, wanted), pinned)
        index = ordering.serving_index(layout, self._group or columns, pinned)
        return index.name if index else None, advice

    def survey(self) -> Survey:
        layout, columns, where = self.layout, self.frame.columns, self._source.where
        keys = layout.bare.add_columns(*queries.readers(self._queries.keys))
        listed = (keys if where is None else keys.where(where)).subquery()
        first, count = listed.c.fanfold_key_0, sa.func.count()
        with self._tables.reading_keys(self.db, self._queries.keys) as connection:
            total = connection.execute(sa.select(count).select_from(listed)).scalar_one()
            shared = sa.select(first, count).group_by(first).having(count > 1)
            top = shared.order_by(count.desc()).limit(5)
            heaviest = connection.execute(top).all() if len(columns) > 1 else []
        index, advice = self.indexing()
        return Survey(
            total,
            columns,
            index,
            tuple((describe_key(columns, (canonical(value),)), rows) for value, rows in heaviest),
            advice,
        )
