"""A digest of all that a call can see of a row, which tells whether a result is still for it.

It is the same in any process, and whichever other rows were read with the row.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from hashlib import blake2b
from typing import Any
from uuid import UUID

from fanfold_shared.sources import Page

# The repr of these is whole. That of a SQLAlchemy row or a NumPy array leaves out the middle.
_PLAIN = frozenset(
    (type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta)
)


def fingerprints(page: Page) -> list[tuple[str, int]]:
    """With each row's size in bytes."""
    contents = (repr(_plain(item, ())).encode() for item in page.items)
    if not page.can_change:
        return [("", len(each)) for each in contents]
    return [(blake2b(each, digest_size=8).hexdigest(), len(each)) for each in contents]


def _plain(value: Any, within: tuple[object, ...]) -> Any:
    """`within` has the objects that lead to it: an ORM object's class, and any other's id."""
    if type(value) in _PLAIN or isinstance(value, str | Enum):
        return value
    if hasattr(type(value), "tobytes"):
        return value.tobytes()
    if isinstance(value, Sequence):
        return [each if type(each) in _PLAIN else _plain(each, within) for each in value]
    if isinstance(value, Mapping):
        return {key: _plain(each, within) for key, each in value.items()}
    if isinstance(value, Set):
        return _in_any_order(value, within)
    if not (attributes := getattr(value, "__dict__", None)):
        return value
    if not (parts := _orm_parts(attributes)):
        return None if id(value) in within else _plain(attributes, (*within, id(value)))
    columns, related = parts
    # What an employee's manager has loaded depends on whether the manager is in the page too.
    related = [] if type(value) in within else related
    within = (*within, type(value))
    return _plain(columns, within), [_in_any_order(each, within) for each in related]


def _in_any_order(values: Iterable[Any], within: tuple[object, ...]) -> list[bytes]:
    listed = values.values() if isinstance(values, Mapping) else values
    return sorted(repr(_plain(each, within)).encode() for each in listed)


def _orm_parts(loaded: dict[str, Any]) -> tuple[list[Any], list[Iterable[Any]]] | None:
    """An ORM object's loaded columns, and the objects that were loaded with it."""
    if state := loaded.get("_sa_instance_state"):
        columns, links = state.mapper.column_attrs, state.mapper.relationships
        return [loaded[each.key] for each in columns if each.key in loaded], [
            loaded[each.key] if each.uselist else [loaded[each.key]]
            for each in links
            if each.key in loaded
        ]
    if hasattr(loaded.get("_state"), "fields_cache"):  # Django's
        related: list[Iterable[Any]] = [[each] for each in loaded["_state"].fields_cache.values()]
        related += loaded.get("_prefetched_objects_cache", {}).values()
        return [loaded[name] for name in sorted(loaded) if not name.startswith("_")], related
    return None
