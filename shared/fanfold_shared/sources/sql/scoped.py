"""The forms of `batch.where`, which look at the statement that they are compiled in."""

import re
from collections.abc import Callable, Iterable, Set
from typing import Any, NamedTuple, Self

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.visitors import InternalTraversal

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.sql import selects


class Scope(NamedTuple):
    own: Set[Any]  # the tables of the innermost statement
    visible: Set[Any]  # with those of the statements around it


class ScopedCondition(sa.ColumnElement[bool]):
    """Adds no table to a statement, where SQLAlchemy would add each one as a cross join."""

    inherit_cache = False
    type = sa.Boolean()

    def __init__(self, write: Callable[[Scope], sa.ColumnElement[bool]], alone: Set[Any]) -> None:
        """`alone` holds the tables to assume when it is printed outside any statement."""
        self.write, self.alone = write, alone

    def self_group(self, against: Any = None) -> Self:
        return self  # or it would be compared with 1, which no index serves


@compiles(ScopedCondition)
def _compile(condition: ScopedCondition, compiler: SQLCompiler, **options: Any) -> str:
    scope = Scope(condition.alone, condition.alone)
    if compiler.stack:
        scope = Scope(compiler.stack[-1]["asfrom_froms"], compiler.stack[-1]["correlate_froms"])
    written = condition.write(scope)
    _check_joined(compiler, map(_name, condition.alone))
    return f"({compiler.process(written, **options)})"


class TableCondition(sa.ColumnElement[bool]):
    """A condition on known tables. Unlike a ScopedCondition, it lets its statement be cached."""

    _traverse_internals = [  # noqa: RUF012
        ("condition", InternalTraversal.dp_clauseelement),
        ("table_names", InternalTraversal.dp_plain_obj),
    ]
    type = sa.Boolean()

    def __init__(self, condition: sa.ColumnElement[bool], table_names: tuple[str, ...]) -> None:
        self.condition, self.table_names = condition, table_names

    @property
    def _from_objects(self) -> list[sa.FromClause]:
        return self.condition._from_objects

    def self_group(self, against: Any = None) -> Self:
        return self  # or it would be compared with 1, which no index serves


@compiles(TableCondition)
def _compile_checked(condition: TableCondition, compiler: SQLCompiler, **options: Any) -> str:
    _check_joined(compiler, condition.table_names)
    return f"({compiler.process(condition.condition, **options)})"


def _check_joined(compiler: SQLCompiler, source_tables: Iterable[str]) -> None:
    """Refuse an UPDATE or DELETE of a table that no condition ties to the source's tables."""
    statement = compiler.stack[-1]["selectable"] if compiler.stack else None
    if not isinstance(statement, sa.Update | sa.Delete):
        return
    targets = {_name(table) for table, _ in selects.tables_in(statement.table)}
    tests = [
        test
        for each in statement._where_criteria
        for test in selects.conjuncts(each)
        if not isinstance(test, TableCondition | ScopedCondition)
    ]
    sources = set(source_tables)
    joined = set(sources)
    for _ in tests:
        for test in tests:
            named = _tables_in(test, targets | sources)
            if named & joined:
                joined |= named
    if not joined & targets:
        target, source = min(targets), min(sources)
        raise UsageError(
            f"batch.where matches rows of {source}, and this statement changes {target} without "
            f"joining the two, so it would change every row of {target}. Add the join, as in "
            f".where({target}.c.id == {source}.c.{target}_id, batch.where)."
        )


def _tables_in(test: Any, candidates: set[str]) -> set[str]:
    """The tables of a condition's columns, and those of the candidates that its SQL text names."""
    named = {_name(each.table) for each in selects.columns_in(test) if each.table is not None}
    if selects.holds_text(test):
        named |= candidates & set(re.findall(r"\w+", str(test)))
    return named


def _name(table: Any) -> str:
    """By name, since the source may have been given as one."""
    return str(table.name)
