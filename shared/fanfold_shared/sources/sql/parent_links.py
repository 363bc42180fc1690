"""Finds the condition that ties an inner `Rows` to its parent, such as `owner_id == owner.id`."""

import re
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from fanfold_shared.sources.sql import selects
from fanfold_shared.sources.sql.columns import KeyColumn
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.selects import Column


class ParentLink(NamedTuple):
    name: str  # of the child's column
    other_filters: Column  # the child's `where`, with this condition left out


def find(layout: Layout, where: Column | None, key: KeyColumn, value: Any) -> ParentLink | None:
    """`key` is the parent's key column, and `value` this parent's value in it."""
    if where is None:
        return None
    equalities = _in_text(layout, where) or _in_expression(layout, where)
    same = [link for link, other in equalities if _plain(other) == _plain(value)]
    # `status == 1` also fits parent 1, so among several conditions the column has to fit too.
    fitting = (each for each in same if _refers_to(layout.columns[each.name], key))
    return next(fitting, same[0] if same and len(equalities) == 1 else None)


def _plain(value: Any) -> str:
    return str(value).strip("'").replace("-", "")  # a UUID may be stored without its dashes


def _refers_to(column: Any, key: KeyColumn) -> bool:
    table = key.facts.table.name
    is_declared = any(table in each.target_fullname.split(".") for each in column.foreign_keys)
    stem = re.split(r"[\W_]", column.name.lower())[0]
    return is_declared or column.name == key.stored.name or stem in table.lower()


def _in_expression(layout: Layout, where: Column) -> list[tuple[ParentLink, Any]]:
    def without(column: Any) -> Column:
        def replace(element: Any, **_: Any) -> Any:
            is_it = isinstance(element, sa.BinaryExpression) and any(
                each is column for each, _ in selects.equalities(element)
            )
            return sa.literal_column("(1 = 1)") if is_it else None

        return visitors.replacement_traverse(where, {}, replace)

    names = {column: name for name, column in layout.columns.items()}
    return [
        (ParentLink(names[column], without(column)), other.effective_value)
        for column, other in selects.equalities(where)
        if isinstance(other, sa.BindParameter) and column in names
    ]


def _in_text(layout: Layout, where: Any) -> list[tuple[ParentLink, Any]]:
    if not getattr(where, "is_literal", False):
        return []
    sql, names = where.name, {column.name: name for name, column in layout.columns.items()}
    return [
        (ParentLink(names[found[1]], sa.literal_column(sql.replace(found[0], "1 = 1"))), found[2])
        for found in re.finditer(r"(?:\w+\.)?(\w+)\s*=\s*('[^']*'|[\w.-]+)", sql)
        if found[1] in names
    ]
