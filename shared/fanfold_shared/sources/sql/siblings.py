"""Reads the children of many parents in one query, where their sources differ in one value alone.

`owner_id = 7 AND is_open` and `owner_id = 8 AND is_open` become `owner_id IN (7, 8) AND is_open`.
Wherever that might not give each parent the rows of its own query, nothing is read.
"""

from collections.abc import Sequence
from copy import copy
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.sql import visitors
from sqlalchemy.sql.functions import FunctionElement

from fanfold_shared.sources.protocol import Site, Slice
from fanfold_shared.sources.sql import selects
from fanfold_shared.sources.sql.columns import KeyColumn
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.selects import Column
from fanfold_shared.sources.sql.snapshot import can_change_in_place

if TYPE_CHECKING:
    from fanfold_shared.sources.sql.source import Rows

_QUERY_PARTS = (sa.Select, sa.ColumnElement)


class _Form(NamedTuple):
    """A source, apart from the values in it."""

    shape: Any
    parameters: list[sa.BindParameter[Any]]

    @classmethod
    def of(cls, rows: "Rows") -> "_Form | None":
        parts = [each for each in (rows.source, rows.where) if isinstance(each, _QUERY_PARTS)]
        keys = [key for part in parts if (key := part._generate_cache_key())]
        if len(keys) < len(parts):
            return None
        source = rows.source
        rest = source.get_execution_options() if isinstance(source, sa.Select) else source
        options = rows.by, rows.db, rows.keep_together, rows.lock, rows.visible_only
        shape = [key.key for key in keys], rest, options
        return cls(shape, [parameter for key in keys for parameter in key.bindparams])

    def values(self) -> list[Any]:
        return [parameter.effective_value for parameter in self.parameters]


def fetch(sources: Sequence["Rows"], site: Site, size: int) -> list[Slice | None]:
    """All the rows of each of the first few sources, or None for one that `size` did not reach."""
    first = sources[0]
    if first.keep_together or first.lock or not (link := _link_of(sources)):
        return []
    level, (parameter, values) = first.open(site, None), link
    if level.filter is not first.where or not _is_plain(level.layout, _conditions(first)):
        return []
    others = [each for each in _conditions(first) if _column_held_to(parameter, each) is None]
    held = (_column_held_to(parameter, each) for each in _conditions(first))
    columns = [each for each in held if each is not None]
    elsewhere = (*others, *level.layout.select.selected_columns)
    if len(columns) != 1 or any(
        part is parameter for each in elsewhere for part in visitors.iterate(each)
    ):
        return []
    name = level.layout.name_of(columns[0])
    if not all(_equals_as_in_python(level.layout.key(name), value) for value in values):
        return []

    among = columns[0].in_(sa.bindparam(None, values, parameter.type, expanding=True))
    together = copy(first)
    together.where = sa.and_(among, *others)
    if isinstance(first.source, sa.Select):
        together.source = selects.filtered_only_by(first.source, ())
    order = tuple(dict.fromkeys([name, *level.frame.columns]))
    found = together.open(site, level.frame._replace(columns=order)).fetch((), (), size, None)

    dialect, stored = level.layout.dialect, found.stored_values(name)
    is_uuid = isinstance(values[0], UUID)
    if as_stored := parameter.type.dialect_impl(dialect).bind_processor(dialect):
        values = list(map(as_stored, values))
    if is_uuid:  # MariaDB takes it without dashes, and gives it with them
        values, stored = (
            [str(each).replace("-", "") for each in some] for some in (values, stored)
        )
    if (places := _places_by_value(stored, found.ended, set(values))) is None:
        return []
    # Two parents with one value must not share a dict or a list that a handler could change.
    is_mutable = any(map(can_change_in_place, level.layout.select.selected_columns))
    parts = (places.pop(value, None) if is_mutable else places.get(value) for value in values)
    return [
        part and found.part(part, level.frame, _filter_of(source))
        for source, part in zip(sources, parts, strict=False)
    ]


def _link_of(sources: Sequence["Rows"]) -> tuple[sa.BindParameter[Any], list[Any]] | None:
    """The first one's parameter in which the sources differ, and its value in the first few."""
    forms = map(_Form.of, sources)
    if not (first := next(forms)):
        return None
    alike = takewhile(lambda form: form and form.shape == first.shape, forms)
    by_parameter = list(
        zip(first.values(), *(form.values() for form in alike if form), strict=True)
    )
    differing = [
        (parameter, list(values))
        for parameter, values in zip(first.parameters, by_parameter, strict=True)
        if not all(type(each) is type(values[0]) and (each == values[0]) is True for each in values)
    ]
    return differing[0] if len(differing) == 1 else None


def _conditions(source: "Rows") -> list[Column]:
    own = source.source.whereclause if isinstance(source.source, sa.Select) else None
    return [*selects.conjuncts(own), *selects.conjuncts(source.where)]


def _filter_of(source: "Rows") -> Column | None:
    return sa.and_(*_conditions(source)) if isinstance(source.source, sa.Select) else source.where


def _column_held_to(parameter: sa.BindParameter[Any], test: Column) -> Any:
    return next((column for column, other in selects.equalities(test) if other is parameter), None)


def _is_plain(layout: Layout, conditions: list[Column]) -> bool:
    """Whether its rows depend on nothing else that an earlier parent's handler could write."""
    shown = map(selects.plain, layout.select.selected_columns)
    parts = (part for each in (*conditions, *shown) for part in visitors.iterate(each))
    return (
        len(layout.tables) == 1
        and layout.is_lockable
        and not layout.has_objects
        and not any(
            isinstance(part, sa.SelectBase | sa.TextClause | FunctionElement)
            or getattr(part, "is_literal", False)
            for part in parts
        )
    )


def _equals_as_in_python(key: KeyColumn, value: Any) -> bool:
    """A collation may take two texts for the same. PostgreSQL's default never does."""
    kind = key.reflected.type
    if type(value) is str:
        is_text = type(kind) in (sa.TEXT, sa.VARCHAR)
        return key.on_postgres and is_text and not key.facts.collations[key.reflected.name]
    return isinstance(value, UUID) or (type(value) is int and isinstance(kind, sa.Integer))


def _places_by_value(stored: list[Any], ended: bool, wanted: set[Any]) -> dict[Any, slice] | None:
    """Where the rows of each value lie, if they are all there. None if any row is unexpected."""
    places: dict[Any, slice] = dict.fromkeys(wanted if ended else (), slice(0))
    start = 0
    for value, rows in groupby(stored):
        if value not in wanted:
            return None
        end = start + len(list(rows))
        if ended or end < len(stored):
            places[value] = slice(start, end)
        start = end
    return places
