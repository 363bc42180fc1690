"""Compares a batch's ORM objects, and those loaded with them, with their rows as they are now."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import cache, partial
from itertools import chain
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import InstanceState, Mapper, class_mapper
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.orm.base import LoaderCallableStatus

from fanfold_shared.sources.snapshot import Comparison, fingerprints

State = InstanceState[Any]
Values = dict[str, Any]  # an object's attributes as they were loaded

_KEYS_A_QUERY = 2_000
_NOT_LOADED = LoaderCallableStatus.NO_VALUE


class ObjectSnapshot:
    def __init__(
        self,
        classes: Sequence[type],
        objects: Sequence[Sequence[Any]],
        can_change_in_place: Callable[[Any], bool],
    ) -> None:
        """`objects` has a list for each model that the source selects."""
        self._objects = objects
        self._is_mutable = can_change_in_place
        self._loaded: dict[State, Values] | None = None
        self._locked: set[Mapper[Any]] = set()
        mappers = _reachable(*classes)
        self.tables = frozenset(chain.from_iterable(map(_tables_of, mappers)))
        # Otherwise SQLAlchemy remembers the old values until it flushes, so there is no hurry.
        if any(can_change_in_place(column) for mapper in mappers for column in mapper.columns):
            self.keep()

    def keep(self) -> None:
        if self._loaded is None:
            self._loaded = dict(_with_related(self._states(), self._as_loaded))

    def _states(self, count: int | None = None) -> list[State]:
        given = chain.from_iterable(objects[:count] for objects in self._objects)
        return [instance_state(each) for each in given if each is not None]

    def _as_loaded(self, state: State) -> Values:
        values = state.dict | state.committed_state
        for name in _mutable_names(state.mapper, self._is_mutable):
            if name in values:
                [values[name]] = fingerprints([values[name]])
        for name in _relationship_names(state.mapper):
            if name in values:
                values[name] = _objects_in(values[name])
        return values

    def comparisons(
        self, count: int, changed: Set[str], are_items_locked: bool
    ) -> list[Comparison]:
        by_mapper = self._to_compare(count, changed, are_items_locked)
        return [partial(self._are_unchanged, *each, False) for each in by_mapper.items()]

    def locks(self, count: int, changing: Set[str], are_items_locked: bool) -> list[Comparison]:
        by_mapper = self._to_compare(count, changing, are_items_locked)
        self._locked.update(by_mapper)
        return [partial(self._are_unchanged, *each, True) for each in by_mapper.items()]

    def _to_compare(
        self, count: int, changed: Set[str], are_items_locked: bool
    ) -> dict[Mapper[Any], dict[Any, Values]]:
        """The loaded values of the objects in the changed tables, by model and primary key."""
        if not self.tables & changed:
            return {}
        self.keep()
        loaded, items = self._loaded or {}, self._states(count)
        locked = set(items) if are_items_locked else ()
        by_mapper: defaultdict[Mapper[Any], dict[Any, Values]] = defaultdict(dict)
        for state, values in _with_related(items, lambda state: loaded.get(state, {})):
            if values and state.key and state not in locked:
                by_mapper[state.mapper][state.key[1]] = values
        return {
            mapper: by_key
            for mapper, by_key in by_mapper.items()
            if _tables_of(mapper) & changed and mapper not in self._locked
        }

    def _are_unchanged(
        self,
        mapper: Mapper[Any],
        by_key: Mapping[Any, Values],
        locks: bool,
        connection: sa.Connection,
    ) -> bool:
        in_use = set().union(*by_key.values())
        columns = {name: column for name, column in _columns(mapper).items() if name in in_use}
        query = sa.select(*mapper.primary_key, *(column.label(None) for column in columns.values()))
        query, width = query.select_from(mapper.persist_selectable), len(mapper.primary_key)
        query = query.with_for_update() if locks else query
        found = (connection.execute(query.where(each)) for each in _matching(mapper, list(by_key)))
        rows = chain.from_iterable(result._raw_all_tuples() for result in found)
        now = [row for row in rows if row[:width] in by_key]
        if len(now) != len(by_key):
            return False
        loaded = [by_key[row[:width]] for row in now]
        for place, name in enumerate(columns, width):
            new = [row[place] for row in now]
            if name in _mutable_names(mapper, self._is_mutable):
                new = fingerprints(new)
            old = [values.get(name, _NOT_LOADED) for values in loaded]
            pairs = zip(old, new, strict=True)
            if old != new and any(_differ(a, b) for a, b in pairs if a is not _NOT_LOADED):
                return False
        return True

    def unsaved(self, written: Set[str]) -> str | None:
        if not all(state.detached for state in self._states(1)):
            return None
        for state, _ in _with_related(self._states(), _as_now):
            # The handler may have saved it by session.merge(), or by SQL of its own.
            if state.modified and state.detached and not _tables_of(state.mapper) & written:
                return state.class_.__name__
        return None


def _differ(old: Any, new: Any) -> bool:
    return bool(old != new) and (old == old or new == new)  # NaN is not equal to itself


def _as_now(state: State) -> Values:
    names = _relationship_names(state.mapper)
    return {name: _objects_in(state.dict[name]) for name in names if name in state.dict}


def _with_related(
    states: list[State], values_of: Callable[[State], Values]
) -> Iterator[tuple[State, Values]]:
    """Each of the objects, and each that their loaded relationships lead to, once."""
    known = set(states)
    while states:
        state = states.pop()
        values = values_of(state)
        yield state, values
        for name in _relationship_names(state.mapper):
            if new := set(map(instance_state, values.get(name, ()))) - known:
                known |= new
                states += new


def _objects_in(related: Any) -> list[Any]:
    if related is None or isinstance(related, LoaderCallableStatus):
        return []
    if isinstance(related, Mapping):
        return list(related.values())
    return list(related) if isinstance(related, list | set) else [related]


def _matching(mapper: Mapper[Any], keys: list[Any]) -> Iterable[sa.ColumnElement[bool]]:
    """Conditions that together match the rows with these primary keys, and few others."""
    if len(mapper.primary_key) > 1:
        column: Any = sa.tuple_(*mapper.primary_key)
    else:
        column, keys = mapper.primary_key[0], [key for (key,) in keys]
        if set(map(type, keys)) == {int} and max(keys) - min(keys) < 2 * len(keys):
            return [column.between(min(keys), max(keys))]
    return (column.in_(keys[at : at + _KEYS_A_QUERY]) for at in range(0, len(keys), _KEYS_A_QUERY))


@cache
def _reachable(*classes: type) -> frozenset[Mapper[Any]]:
    mappers: set[Mapper[Any]] = set()
    waiting: list[Mapper[Any]] = list(map(class_mapper, classes))
    while waiting:
        for mapper in set(waiting.pop().self_and_descendants) - mappers:
            mappers.add(mapper)
            waiting += (relationship.mapper for relationship in mapper.relationships)
    return frozenset(mappers)


@cache
def _tables_of(mapper: Mapper[Any]) -> frozenset[str]:
    return frozenset(table.name.lower() for table in mapper.tables)


@cache
def _columns(mapper: Mapper[Any]) -> dict[str, sa.Column[Any]]:
    """By attribute, and without those that are computed by an expression."""
    return {name: each for name, each in mapper.columns.items() if isinstance(each, sa.Column)}


@cache
def _mutable_names(mapper: Mapper[Any], is_mutable: Callable[[Any], bool]) -> tuple[str, ...]:
    return tuple(name for name, column in _columns(mapper).items() if is_mutable(column))


@cache
def _relationship_names(mapper: Mapper[Any]) -> tuple[str, ...]:
    """Without the dynamic and write-only ones, which hold no objects."""
    loadable = (each for each in mapper.relationships if each.lazy not in ("dynamic", "write_only"))
    return tuple(each.key for each in loadable)
