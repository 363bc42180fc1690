"""A condition that is written only once it is known which tables its statement is on."""

from collections.abc import Callable, Set
from typing import Any, NamedTuple, Self

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler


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
    return f"({compiler.process(condition.write(scope), **options)})"
