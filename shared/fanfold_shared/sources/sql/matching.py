"""`batch.where`: the condition that matches a batch's rows in the user's own statements."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.snapshot import FILTERED
from fanfold_shared.sources.sql import selects
from fanfold_shared.sources.sql.columns import AS_STORED, KeyColumn, as_stored
from fanfold_shared.sources.sql.keyed import keyed
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.scoped import Scope, ScopedCondition, TableCondition
from fanfold_shared.sources.sql.selects import Column

Condition = sa.ColumnElement[bool]
Values = Mapping[str, Sequence[Any]]  # a list for each column of `Layout.matched`

_MARK = sa.literal_column(f"{FILTERED} 1") == sa.literal_column("1")


def matching(layout: Layout, where: Column | None, values: Values) -> Condition:
    if inner := layout.grouped_subquery:
        renamed = zip(inner.unique, (values[name] for name in layout.unique), strict=True)
        return matching(inner, None, dict(renamed))
    # No one condition fits an UPDATE of users, an UPDATE of orders and a select of their join.
    if layout.is_grouped and len(layout.tables) > 1:
        return ScopedCondition(
            partial(_in_grouped_join, layout, where, values), layout.tables.keys()
        )
    if not layout.stands_for_one_table:
        return ScopedCondition(partial(_in_join, layout, values), layout.tables.keys())

    keys = [layout.key(name) for name in layout.unique]
    if not (layout.is_grouped or isinstance(keys[0].table, sa.TableClause)):
        stored: set[Any] = {layout.key(name).stored.table for name in layout.matched}
        return ScopedCondition(partial(_in_alias, layout, values), stored | {keys[0].table})
    has_key = keyed(keys, _columns(layout, keys), [values[name] for name in layout.unique])
    table = keys[0].table
    if not layout.is_grouped or _is_taken_whole(table, layout, where):
        condition = has_key
    elif isinstance(table, sa.TableClause):
        condition = sa.and_(has_key, *_filters(layout, where), _MARK)
    else:
        keys = _own_key(layout, table)
        condition = _in_groups([key.stored for key in keys], keys, layout, where, values)
    return TableCondition(condition, tuple(dict.fromkeys(key.facts.table.name for key in keys)))


def _columns(layout: Layout, keys: list[KeyColumn]) -> list[Column]:
    """The columns as the user's own UPDATE will know them."""
    if layout.is_by_name:
        # A second Table object of the same name would be joined to the user's as another table.
        quote = layout.dialect.identifier_preparer.quote
        names = [f"{quote(key.facts.table.name)}.{quote(key.stored.name)}" for key in keys]
        return [sa.literal_column(name, AS_STORED) for name in names]
    return [as_stored(key.stored) for key in keys]


def _in_join(layout: Layout, values: Values, scope: Scope) -> Condition:
    tables = _present(layout.own_keys, layout, scope)
    names = [name for table in tables for name in layout.own_keys[table]]
    # The keys alone are exact. The links spare SQLite from trying every pair of rows.
    required = [table for table in tables if not layout.tables[table]]
    links = [
        column == other
        for column, other in selects.links(layout.bare, layout.bare.get_final_froms())
        if column.table in required and getattr(other, "table", None) in required
    ]
    return sa.and_(_with_values(layout, names, values), *links)


def _in_alias(layout: Layout, values: Values, scope: Scope) -> Condition:
    """The statement may be on the alias or subquery itself, or on the tables behind it."""
    keys = [layout.key(name) for name in layout.matched]
    if keys[0].table in scope.own:
        return _with_values(layout, layout.unique, values)
    behind = [key.stored.table for key in keys]
    present = _present([keys[0].table, *dict.fromkeys(behind)], layout, scope)
    if present == [keys[0].table]:
        return _with_values(layout, layout.unique, values)
    keys = [key for key in keys if key.stored.table in present]
    if len({key.stored for key in keys}) < len(keys):
        raise UsageError(
            "batch.where cannot tell which side of a subquery's self-join the statement is on. "
            "Give Rows the join itself, and write the statement on one of its tables or aliases."
        )
    columns = [as_stored(key.stored) for key in keys]
    return keyed(keys, columns, [values[key.name] for key in keys])


def _in_grouped_join(
    layout: Layout, where: Column | None, values: Values, scope: Scope
) -> Condition:
    tables, tests = _present(layout.tables, layout, scope), []
    if layout.keyed_tables <= set(tables):
        tests.append(_with_values(layout, layout.unique, values))
        tables = [table for table in tables if not _is_taken_whole(table, layout, where)]
    for table in tables:
        keys = _own_key(layout, table)
        test = _in_groups([key.column for key in keys], keys, layout, where, values)
        tests.append(
            sa.or_(test, keys[0].column.is_(None)) if tests and layout.tables[table] else test
        )
    return sa.and_(*tests)


def _present(tables: Collection[Any], layout: Layout, scope: Scope) -> list[Any]:
    """Those of the tables that the statement is on."""
    in_scope = scope.own if layout.keyed_tables <= scope.own else scope.visible
    if present := [table for table in tables if table in in_scope]:
        return present
    names = ", ".join(dict.fromkeys(map(selects.table_names, tables)))
    raise UsageError(
        "batch.where is used in a statement on none of the source's tables "
        f"({names}). Write it on the same table objects or "
        "aliases as the source, or name one in select_from()."
    )


def _with_values(layout: Layout, names: Sequence[str], values: Values) -> Condition:
    keys = [layout.key(name) for name in names]
    return keyed(keys, [as_stored(key.column) for key in keys], [values[name] for name in names])


def _filters(layout: Layout, where: Column | None) -> list[Column]:
    return [*selects.conditions_in(layout.bare), *([] if where is None else [where])]


def _name_one_row(keys: list[KeyColumn]) -> bool:
    """Whether these columns hold a unique key of the one table that they come from."""
    tables: list[Any] = list({key.stored.table for key in keys})
    if len(tables) != 1:
        return False
    names = {key.reflected.name for key in keys}
    declared = [column.name for column in tables[0].primary_key]
    return any(each and names.issuperset(each) for each in [declared, *keys[0].facts.unique_keys])


def _is_taken_whole(table: Any, layout: Layout, where: Column | None) -> bool:
    """Whether no filter or join can tell apart the table's rows within one group."""
    keys = [layout.key(name) for name in layout.unique if layout.columns[name].table is table]
    filters, grouped = _filters(layout, where), {key.column for key in keys}
    tested = {each for test in filters for each in selects.columns_in(test) if each.table is table}
    is_opaque = selects.hides_rows(table) or any(map(selects.holds_text, filters))
    return _name_one_row(keys) or (tested <= grouped and not is_opaque)


def _own_key(layout: Layout, table: Any) -> list[KeyColumn]:
    if table not in layout.own_keys:
        raise UsageError(
            f"batch.where cannot tell which rows of {selects.table_names(table)} went into the "
            "batch's groups, as they have no unique key. Give the table a primary key, and select "
            "it in any subquery."
        )
    return [layout.key(name) for name in layout.own_keys[table]]


def _in_groups(
    columns: Sequence[Column],
    keys: list[KeyColumn],
    layout: Layout,
    where: Column | None,
    values: Values,
) -> Condition:
    """Whether `columns` hold the key of a row that goes into the batch's groups."""
    rows = selects.ungrouped(layout.bare).where(_with_values(layout, layout.unique, values))
    rows = rows.where(_MARK) if where is None else rows.where(where, _MARK)
    listed = rows.with_only_columns(*(key.column for key in keys), maintain_column_froms=True)
    # MySQL reads the table that it is updating only through a subquery in FROM.
    return sa.tuple_(*columns).in_(sa.select(listed.distinct().subquery()))
