"""Takes users' selects apart, by private attributes for which SQLAlchemy is pinned."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import operators, visitors
from sqlalchemy.sql.selectable import FromGrouping

from fanfold_shared.model.errors import UsageError

Select = sa.Select[*tuple[Any, ...]]
Column = sa.ColumnElement[Any]


def check_source(source: Any) -> None:
    if isinstance(source, sa.Select):
        if is_limited(source):
            raise UsageError(
                "Rows cannot walk a select with LIMIT, OFFSET or DISTINCT ON, since it reads page "
                "by page. Narrow it with where=, such as table.c.id.in_(that_select)."
            )
        if source._for_update_arg is not None:
            raise UsageError("Leave with_for_update() off the select, and pass lock=True to Rows.")
    elif hasattr(source, "select_related"):
        raise UsageError('To walk a Django queryset, add "fanfold.django" to INSTALLED_APPS.')
    elif not isinstance(source, str | sa.FromClause) and not _is_model(source):
        raise UsageError(
            "Rows takes a Table, a table's name, an ORM model or a select, "
            f"not a {type(source).__name__}. For plain values, use Items."
        )


def _is_model(source: Any) -> bool:
    inspected = sa.inspect(source, raiseerr=False)
    return getattr(inspected, "is_mapper", False) or getattr(inspected, "is_aliased_class", False)


def is_limited(select: Select) -> bool:
    distinct_on = select._distinct_on or select._pre_columns_clause is not None
    return select._has_row_limiting_clause or bool(distinct_on)


def has_window(select: Select) -> bool:
    def holds_window(element: Any) -> bool:
        if isinstance(element, sa.ScalarSelect | sa.ColumnClause):
            return False
        return isinstance(element, sa.Over) or any(map(holds_window, element.get_children()))

    return any(map(holds_window, select.selected_columns))


def plain(element: Any) -> Any:
    """What an ORM attribute or a label stands for."""
    if hasattr(element, "__clause_element__"):
        element = element.__clause_element__()
    while isinstance(element, sa.Label):
        element = element.element
    return element._deannotate() if isinstance(element, sa.ColumnClause) else element


def condition(where: Any) -> Column | None:
    """The user's filter, safe to join to others with AND."""
    if where is None:
        return None
    if isinstance(where, str):
        return sa.literal_column(f"({where}\n)")
    if hasattr(where, "__clause_element__"):
        where = where.__clause_element__()
    if not isinstance(where, sa.ColumnElement | sa.TextClause):
        raise UsageError(
            "where= takes a SQLAlchemy condition, such as table.c.state == 'open', "
            f"or SQL text, not a {type(where).__name__}."
        )
    return _bracketed(where)


def holds_text(where: Any) -> bool:
    return any(
        isinstance(each, sa.TextClause) or getattr(each, "is_literal", False)
        for each in visitors.iterate(where)
    )


def _bracketed(where: Any) -> Column:
    # SQLAlchemy puts no brackets around text, so an OR in it would swallow the range's bounds.
    bracketed: Column = sa.Grouping(where) if holds_text(where) else where
    return bracketed


def pageable(select: Select) -> Select:
    """The select without its order, and safe to add conditions to."""
    select = select.order_by(None)
    select._where_criteria = tuple(map(_bracketed, select._where_criteria))
    return select


def without_columns(select: Select) -> Select:
    """The same tables and filters, to which key columns can be added."""
    return select.with_only_columns(sa.literal_column("1"), maintain_column_froms=True)


def grouping(select: Select) -> list[Any]:
    """The expressions that GROUP BY or DISTINCT make unique."""
    if select._group_by_clauses:
        return [plain(each) for each in select._group_by_clauses]
    return [plain(each) for each in select.selected_columns] if select._distinct else []


def ungrouped(select: Select) -> Select:
    """The rows that the select's groups are made of."""
    select = select.group_by(None).limit(None).offset(None)
    select._having_criteria = ()
    return select


def filtered_only_by(select: Select, conditions: Iterable[Column]) -> Select:
    select = select.where()
    select._where_criteria, select._having_criteria = tuple(conditions), ()
    return select


def conditions_in(select: Select) -> list[Column]:
    """Its filters, and the conditions of its joins."""

    def of_joins(clause: Any) -> list[Column]:
        if isinstance(clause, FromGrouping):
            return of_joins(clause.element)
        if isinstance(clause, sa.Join) and clause.onclause is not None:
            return [*of_joins(clause.left), *of_joins(clause.right), clause.onclause]
        return []

    froms = select.get_final_froms()
    return [*select._where_criteria, *(each for clause in froms for each in of_joins(clause))]


def columns_in(where: Column) -> list[Any]:
    return [plain(each) for each in visitors.iterate(where) if isinstance(each, sa.ColumnClause)]


def hides_rows(table: Any) -> bool:
    """Whether it is a subquery that may leave out rows of its table."""
    inner = getattr(table, "element", None)
    if not isinstance(inner, sa.Select):
        return inner is not None and hides_rows(inner)
    bare = without_columns(inner)
    return (
        bool(conditions_in(bare))
        or is_limited(inner)
        or any(map(hides_rows, bare.get_final_froms()))
    )


def column_places(select: Select) -> dict[Column, int]:
    """Where each column stands in a result row, if that can be known beforehand."""
    columns: list[Any] = list(select._all_selected_columns)
    if not all(isinstance(each, sa.Column | sa.Label) for each in columns):
        return {}
    return {column: place for place, column in enumerate(columns)}


def tables_in(clause: Any, optional: bool = False) -> Iterator[tuple[sa.FromClause, bool]]:
    """Each table or subquery of a FROM clause, and whether an outer join may leave it NULL."""
    if isinstance(clause, FromGrouping):
        yield from tables_in(clause.element, optional)
    elif isinstance(clause, sa.Join):
        yield from tables_in(clause.left, optional or clause.full)
        yield from tables_in(clause.right, optional or clause.isouter or clause.full)
    elif isinstance(clause, sa.FromClause):
        yield clause._deannotate(), optional
    else:
        raise UsageError("Rows cannot find the keys of a FROM clause in text. Select from a Table.")


def tables_named_by(where: Column) -> list[sa.FromClause]:
    return where._from_objects


def stored_tables(element: Any) -> set[sa.Table]:
    """The tables that a select or a condition reads, in subqueries too."""
    named = (getattr(each, "table", each) for each in visitors.iterate(element))
    tables = (each.element if isinstance(each, sa.Alias) else each for each in named)
    return {table._deannotate() for table in tables if isinstance(table, sa.Table)}


def conjuncts(where: Any) -> Iterator[Any]:
    """The parts of a condition that are joined by AND."""
    if isinstance(where, sa.Grouping):
        yield from conjuncts(where.element)
    elif isinstance(where, sa.BooleanClauseList) and where.operator is operators.and_:
        for each in where.clauses:
            yield from conjuncts(each)
    elif where is not None:
        yield where


def held_to_null(where: Any) -> Iterator[Any]:
    """Each column of which the condition insists that it IS NULL."""
    for test in conjuncts(where):
        if getattr(test, "operator", None) is operators.is_ and isinstance(test.right, sa.Null):
            yield plain(test.left)


def links(select: Select, froms: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each `column = something` of the joins and the filter, by which a column is settled."""
    joined = [pair for each in froms for pair in join_equalities(each)]
    return [*joined, *equalities(select.whereclause)]


def join_equalities(clause: Any) -> Iterator[tuple[Column, Column]]:
    """Pairs of columns in which the second one's row settles the value of the first."""
    if isinstance(clause, FromGrouping):
        yield from join_equalities(clause.element)
    elif isinstance(clause, sa.Join):
        yield from join_equalities(clause.left)
        yield from join_equalities(clause.right)
        right = {table for table, _ in tables_in(clause.right)}
        for settled, other in equalities(clause.onclause):
            if not clause.full and (not clause.isouter or settled.table in right):
                yield settled, other


def equalities(where: Any) -> Iterator[tuple[Any, Any]]:
    """Each `column = something` that the condition insists on."""
    for test in conjuncts(where):
        if isinstance(test, sa.BinaryExpression) and test.operator is operators.eq:
            left, right = plain(test.left), plain(test.right)
            for column, other in (left, right), (right, left):
                if isinstance(column, sa.ColumnClause):
                    yield column, other


def stored_column(column: Any) -> sa.ColumnClause[Any] | None:
    """The table's column that this one shows, through any alias or subquery."""
    bases = [plain(each) for each in column.base_columns]
    if len(bases) == 1 and isinstance(getattr(bases[0], "table", None), sa.TableClause):
        stored: sa.ColumnClause[Any] = bases[0]
        return stored
    return None


def table_names(source: Any) -> str:
    """The same text whether a table is given by name, as a Table, a model or a select."""
    if isinstance(source, str):
        return source
    if isinstance(source, sa.TableClause):
        return source.fullname
    if isinstance(source, sa.Select):
        froms = without_columns(source).get_final_froms()
        return "+".join(table_names(table) for each in froms for table, _ in tables_in(each))
    if isinstance(source, sa.Join):
        return "+".join(table_names(table) for table, _ in tables_in(source))
    if isinstance(source, sa.Alias | sa.Subquery | sa.CTE):
        return table_names(source.element)
    return table_names(sa.inspect(source).selectable) if _is_model(source) else "subquery"
