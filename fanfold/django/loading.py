"""Has Django load a page's items, and keeps the answers for the guard to compare."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from django import db
from django.db.models import F
from django.db.models.expressions import Col
from sqlalchemy import Connection

from fanfold.django import lending
from fanfold.django.cursor import Query, original
from fanfold.django.filters import HasKey, among
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import BatchTransaction
from fanfold_shared.sources.positions import Key
from fanfold_shared.sources.snapshot import Comparison, fingerprints
from fanfold_shared.sources.sql.columns import canonical
from fanfold_shared.sources.sql.snapshot import RowsSnapshot
from fanfold_shared.sources.sql.tables import Tables, explaining_mistakes
from fanfold_shared.sources.sql.unchanged import MANY_ROWS
from fanfold_workers.sql import statements
from fanfold_workers.sql.comparing import Read

_MUTABLE = {list, dict}
_LOCKS = {"postgresql": " FOR NO KEY UPDATE", "mysql": " FOR UPDATE", "sqlite": ""}


class Part(NamedTuple):
    """Columns of the main query that are compared together."""

    tables: frozenset[str]
    places: list[int]
    key_places: list[int]  # of the row that they come from
    # The stored columns of one table can be read and locked by its key. Computed ones cannot.
    select: str = ""
    key_columns: Sequence[str] = ()
    is_own: bool = False


@dataclass
class Loaded:
    queryset: Any
    vendor: str
    parts: list[Part]
    rows: dict[Key, Any]  # of the main query, as the driver gave them
    items: list[Any] = field(default_factory=list)
    prefetched: list[Read] = field(default_factory=list)


@contextmanager
def raising_originals() -> Iterator[None]:
    """The walk tells by SQLAlchemy's errors whether a row, the query or the server is at fault."""
    with explaining_mistakes():
        try:
            yield
        except db.Error as error:
            if (cause := original(error)) is error:
                raise
            raise cause from error.__cause__


def load(queryset: Any, keys: list[Key], tables: Tables, txn: BatchTransaction | None) -> Loaded:
    """The items with these keys, in this order, but for those that have left the queryset."""
    alias = queryset.db
    with raising_originals(), ExitStack() as stack:
        connection = txn.connection_on(alias) if txn else stack.enter_context(tables.reading(alias))
        wrapper = stack.enter_context(lending.lend(alias, lambda: nullcontext(connection)))
        compiler, sql, parameters = _main_query(queryset, keys, wrapper)
        cursor = wrapper.create_cursor().execute(sql, parameters)
        key_places = _key_places(compiler)
        rows = _by_key(cursor.fetched, key_places)
        present = [rows[key] for key in keys if key in rows]
        if len(present) < len(rows):
            raise UsageError(
                f"Django reads the primary key of {queryset.model.__name__} in another form than "
                "it is stored in. Walk its table by name, with Rows(Model._meta.db_table)."
            )
        loaded = Loaded(queryset, wrapper.vendor, _parts(compiler, key_places), rows)
        if hidden := {compiler.annotation_col_map[name] for name in _hidden(queryset)}:
            shown = _taking([place for place in range(len(compiler.select)) if place not in hidden])
            present, cursor.description = list(map(shown, present)), shown(cursor.description)
        answers = [(present, cursor.description)]

        def answer(execute: Any, sql: str, parameters: Any, many: bool, context: Any) -> Any:
            """The first query is the main one, which has been made already."""
            own = context["cursor"].cursor
            if answers:
                return own.answer(*answers.pop())
            result = execute(sql, parameters, many, context)
            query = Query.of(sql, parameters, wrapper.vendor)
            read = Read(statements.parse(query.sql, wrapper.vendor), *query, (), 0, is_whole=True)
            read.add(own.fetched)
            loaded.prefetched.append(read)
            return result

        if not _MUTABLE.isdisjoint(map(type, chain.from_iterable(present))):
            loaded.rows = {key: _unshared(row) for key, row in rows.items()}
        with wrapper.execute_wrapper(answer):
            loaded.items = list(queryset.all())
    if len(loaded.items) != len(present):
        raise UsageError(
            f"The queryset of {queryset.model.__name__} does not give one item for each row, "
            "as when a cache answers it. Give Rows a plain queryset."
        )
    if queryset._fields is None and (queryset.query.select_related or loaded.prefetched):
        _share_related(loaded.items)
    return loaded


def _share_related(items: list[Any]) -> None:
    """Django makes a new customer for each of her orders, whose saves would undo one another."""

    def identity(each: Any, path: tuple[str, ...]) -> Any:
        # What is prefetched for an object may depend on the path to it.
        names = frozenset([*vars(each), *each._state.fields_cache])
        return type(each), each.pk, names, path if "_prefetched_objects_cache" in names else ()

    known = {identity(each, ()): each for each in items}
    waiting: list[tuple[Any, tuple[str, ...]]] = [(each, ()) for each in items]
    met = set(map(id, items))
    for holder, path in waiting:
        related = holder._state.fields_cache
        for name, each in related.items():
            if each is not None:
                related[name] = first = known.setdefault(identity(each, (*path, name)), each)
                if id(first) not in met:
                    met.add(id(first))
                    waiting.append((first, (*path, name)))


def _hidden(queryset: Any) -> dict[str, F]:
    """The key's columns, for a queryset that may not show them."""
    fields = queryset.model._meta.pk_fields if queryset._fields is not None else ()
    return {f"fanfold_key_{place}": F(each.attname) for place, each in enumerate(fields)}


def _main_query(queryset: Any, keys: Sequence[Key], wrapper: Any) -> tuple[Any, str, Any]:
    query = queryset.filter(HasKey(queryset.model, keys)).annotate(**_hidden(queryset)).query
    compiler = query.get_compiler(connection=wrapper)
    return compiler, *compiler.as_sql()


def _stored(compiler: Any) -> Iterator[tuple[int, Any]]:
    """Each place of the main query that shows a column of a table as it is."""
    selected = enumerate(each for each, _, _ in compiler.select)
    return ((place, each) for place, each in selected if type(each) is Col)


def _key_places(compiler: Any, alias: str | None = None) -> list[int]:
    """Empty if the query does not show the key of that table."""
    alias = alias or compiler.query.base_table
    places = {each.target: place for place, each in _stored(compiler) if each.alias == alias}
    key = next(iter(places)).model._meta.pk_fields
    return [places[each] for each in key] if places.keys() >= set(key) else []


def _parts(compiler: Any, own_key: list[int]) -> list[Part]:
    query, vendor = compiler.query, compiler.connection.vendor
    sql = [each for _, (each, _), _ in compiler.select]
    by_alias = defaultdict(list)
    for place, column in _stored(compiler):
        by_alias[column.alias].append(place)
    parts = []
    for alias, places in by_alias.items():
        if key := _key_places(compiler, alias):
            table = query.alias_map[alias].table_name
            named = compiler.connection.ops.quote_name(table) + f" {alias}" * (alias != table)
            select = f"SELECT {', '.join(sql[place] for place in places)} FROM {named}"
            tables, key_columns = statements.parse(select, vendor).sources, [sql[n] for n in key]
            parts.append(Part(tables, places, key, select, key_columns, alias == query.base_table))
    rest = set(range(len(sql))).difference(*(part.places for part in parts))
    parsed = {place: statements.parse(f"SELECT {sql[place]}", vendor) for place in rest}
    # What depends on the clock or on chance is never the same twice.
    if places := [
        n for n in sorted(rest) if not (parsed[n].is_volatile or "random" in parsed[n].functions)
    ]:
        joined = ", ".join(f'"{each.table_name}"' for each in query.alias_map.values())
        tables = statements.parse(f"SELECT 1 FROM {joined}", "").sources
        parts.append(Part(tables.union(*(parsed[n].sources for n in places)), places, own_key))
    return parts


def _taking(places: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    first, *others = places
    return itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))


def _by_key(rows: Sequence[Any], key_places: list[int]) -> dict[Key, Any]:
    """A filter on related rows repeats a row for each that matches. Here it is kept once."""
    keys = list(map(_taking(key_places), rows))
    if keys and not all(isinstance(value, int | str) for value in keys[0]):
        keys = [tuple(map(canonical, key)) for key in keys]
    return dict(zip(keys, rows, strict=True))


def _unshared(row: Any) -> tuple[Any, ...]:
    """The handler gets the driver's own arrays, and may change them in place."""
    return tuple(deepcopy(value) if type(value) in _MUTABLE else value for value in row)


class QuerySetSnapshot(RowsSnapshot):
    """The walk's snapshot sees to keys and the filter, and this one to what Django loaded."""

    def __init__(self, of_keys: RowsSnapshot, loaded: Loaded, keys: list[Key]) -> None:
        vars(self).update(vars(of_keys))
        self._loaded, self._item_keys, self._columns = loaded, keys, []
        self._locked: set[int] = set()  # the ids of parts and reads
        read = [*(each.tables for each in loaded.parts)]
        read += [each.statement.sources for each in loaded.prefetched]
        self.tables = self.tables.union(*read)

    def comparisons(
        self, count: int, changed: Set[str], *, was_read: bool, is_parent: bool
    ) -> list[Comparison]:
        found = super().comparisons(count, changed, was_read=was_read, is_parent=is_parent)
        # A related manager hands its parent on to the children, as `order.customer`.
        if not (was_read or is_parent):
            return found
        own = next(each.tables for each in self._loaded.parts if each.is_own)
        held = own if self.is_locked and self._is_lockable else frozenset()
        for part in self._unlocked(self._loaded.parts):
            is_joined = part.select and not part.is_own
            if part.tables & (changed if is_joined else changed - held):
                found.append(partial(self._is_the_same, part, count, ""))
        reads = self._unlocked(self._loaded.prefetched)
        return found + [each.gives_the_same for each in reads if each.statement.sources & changed]

    def locks(self, count: int, changing: Set[str], is_parent: bool) -> list[Comparison]:
        lock, found = _LOCKS[self._loaded.vendor], []
        for part in self._unlocked(self._loaded.parts):
            if part.select and not part.is_own and part.tables & changing:
                self._locked.add(id(part))
                found.append(partial(self._is_the_same, part, count, lock))
        for read in self._unlocked(self._loaded.prefetched):
            if read.statement.is_plain_read and read.statement.sources & changing:
                self._locked.add(id(read))
                found.append(partial(replace(read).lock, for_update=lock))
        return [*found, *super().locks(count, changing, is_parent)]

    def _unlocked(self, things: Sequence[Any]) -> list[Any]:
        return [each for each in things if id(each) not in self._locked]

    def _is_the_same(self, part: Part, count: int, lock: str, connection: Connection) -> bool:
        loaded, keys = self._loaded, self._item_keys[:count]
        has_versions = part.is_own and self.horizons and count >= MANY_ROWS
        if has_versions and self._is_plainly_unchanged(count, self.layout.unfiltered, connection):
            return True
        rows = _by_key([loaded.rows[key] for key in keys], part.key_places)
        if not part.is_own:
            rows = {key: row for key, row in rows.items() if None not in key}  # of an outer join
        if not rows:
            return True
        places, key_places = part.places, part.key_places
        if part.select:
            where, parameters = among(part.key_columns, list(rows), loaded.vendor)
            sql = f"{part.select} WHERE {where}{lock}"
            places, key_places = list(range(len(places))), list(map(places.index, key_places))
        else:
            with lending.lend(loaded.queryset.db, lambda: nullcontext(connection)) as wrapper:
                _, sql, parameters = _main_query(loaded.queryset, keys, wrapper)
        now = _by_key(Query.of(sql, parameters, loaded.vendor).rows(connection), key_places)
        if now.keys() != rows.keys():
            return False
        old = list(map(_taking(part.places), rows.values()))
        new = list(map(_taking(places), map(now.__getitem__, rows)))
        return old == new or fingerprints(old) == fingerprints(new)  # NaN is not equal to NaN
