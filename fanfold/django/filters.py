"""Conditions between Django and the walk: a queryset's filter one way, a batch's keys the other."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db.models import BooleanField, Exists, F, Func, OuterRef
from django.db.models.expressions import Col
from django.db.models.lookups import Exact
from django.db.models.sql.where import AND, WhereNode

from fanfold_shared.sources.sql.columns import AS_STORED
from fanfold_shared.sources.sql.selects import Column


def condition_of(queryset: Any, table: sa.Table, wrapper: Any) -> Column | None:
    """The queryset's filter, as a condition on its table alone."""
    query = queryset.query.chain()
    query.get_initial_alias()
    compiler = query.get_compiler(connection=wrapper)
    tests = list(_conjuncts(query.where))
    own = [each for each in tests if _is_on_one_table(each, query)]
    is_joined = any(query.alias_refcount[alias] for alias in list(query.alias_map)[1:])
    try:
        found = [each for test in own for each in _translated(test, compiler, table)]
        if is_joined or len(own) < len(tests) or query.extra_tables:
            same_row = {each.attname: OuterRef(each.attname) for each in query.get_meta().pk_fields}
            outer = queryset.model._base_manager.filter(Exists(queryset.filter(**same_row))).query
            found += _translated(outer.where, outer.get_compiler(connection=wrapper), table)
    except EmptyResultSet:
        return sa.literal_column("1") == sa.literal_column("0")
    return sa.and_(*found) if found else None


def _conjuncts(node: Any) -> Iterator[Any]:
    is_and = isinstance(node, WhereNode) and (node.connector == AND or len(node.children) == 1)
    if is_and and not node.negated:
        for child in node.children:
            yield from _conjuncts(child)
    else:
        yield node


def _is_on_one_table(test: Any, query: Any) -> bool:
    if test.contains_aggregate or (len(query.alias_map) > 1 and _holds_text(test)):
        return False
    columns = query._gen_cols([test], include_external=True)
    return all(column.alias == query.base_table for column in columns)


def _holds_text(test: Any) -> bool:
    """SQL that was given as text may name any joined table."""
    parts: Any = getattr(test, "get_source_expressions", list)()
    return hasattr(test, "sqls") or hasattr(test, "sql") or any(map(_holds_text, parts))


def _translated(test: Any, compiler: Any, table: sa.Table) -> list[Column]:
    try:
        sql, parameters = compiler.compile(test)
    except FullResultSet:
        return []
    # The walk must see these to choose an index, and to know what ties a row to its parent.
    is_on_column = isinstance(test, Exact) and type(test.lhs) is Col
    if is_on_column and sql == f"{compiler.compile(test.lhs)[0]} = %s":
        return [table.c[test.lhs.target.column] == sa.bindparam(None, parameters[0], AS_STORED)]
    names = [f"django_{number}" for number in range(len(parameters))]
    text = re.sub(r"(?<![:\w\\]):(?=\w)", r"\\:", sql) % tuple(f" :{name} " for name in names)
    binds = (
        sa.bindparam(name, value, AS_STORED, unique=True)
        for name, value in zip(names, parameters, strict=True)
    )
    return [sa.Grouping(sa.text(text).bindparams(*binds))]


class HasKey(Func):
    """Matches the rows with these primary keys, which are as the database stores them."""

    conditional = True
    output_field = BooleanField()

    def __init__(self, model: Any, keys: Sequence[tuple[Any, ...]]) -> None:
        super().__init__(*(F(field.attname) for field in model._meta.pk_fields))
        self._keys = keys

    @property
    def identity(self) -> int:
        return id(self._keys)  # Django would hash every key

    def as_sql(self, compiler: Any, connection: Any, **_: Any) -> tuple[str, Sequence[Any]]:
        columns = [compiler.compile(each)[0] for each in self.get_source_expressions()]
        return among(columns, self._keys, connection.vendor)


def among(
    columns: Sequence[str], keys: Sequence[tuple[Any, ...]], vendor: str
) -> tuple[str, list[Any]]:
    values = [value for key in keys for value in key]
    if len(columns) > 1:
        rows = ", ".join([f"({', '.join(['%s'] * len(columns))})"] * len(keys))
        listing = "" if vendor == "mysql" else "VALUES "
        return f"({', '.join(columns)}) IN ({listing}{rows})", values
    if set(map(type, values)) != {int}:
        return f"{columns[0]} IN ({', '.join(['%s'] * len(values))})", values
    if max(values) - min(values) + 1 == len(set(values)):
        return f"{columns[0]} BETWEEN %s AND %s", [min(values), max(values)]
    if vendor == "postgresql":  # one parameter is far quicker to write, and for the guard to read
        return f"{columns[0]} = ANY(%s::bigint[])", [f"{{{str(values)[1:-1]}}}"]
    return f"{columns[0]} IN ({str(values)[1:-1]})", []
