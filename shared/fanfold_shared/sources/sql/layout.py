"""A Rows source as one select, with its columns named and a key that is proved unique."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from numbers import Number
from typing import Any

import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.sources.sql import selects
from fanfold_shared.sources.sql.catalog import TableFacts, schema_and_name
from fanfold_shared.sources.sql.columns import KeyColumn
from fanfold_shared.sources.sql.selects import Select
from fanfold_shared.sources.sql.widths import Widths, widths_of

FactsOf = Callable[[str | None, str], TableFacts]


class Layout:
    """Independent of `where` and `by`, so that all parents of one table share it."""

    def __init__(
        self, source: Any, facts_of: FactsOf, dialect: sa.Dialect, is_paged: bool = True
    ) -> None:
        self.dialect, self._facts_of = dialect, facts_of
        self.is_by_name = isinstance(source, str)
        if self.is_by_name:
            source = facts_of(*schema_and_name(source)).table
        self.select = selects.pageable(
            source if isinstance(source, sa.Select) else sa.select(source)
        )
        self.bare = selects.without_columns(self.select)
        self.is_grouped = bool(selects.grouping(self.select))
        self.record_type: type[tuple[Any, ...]] | None = None
        self.statements: dict[Any, Select] = {}

        described = self.select.column_descriptions
        self.has_objects = any(isinstance(each["type"], type) for each in described)
        self.is_one_model = self.has_objects and len(described) == 1
        self._attributes = [each["entity"] for each in described if each.get("entity")]
        self.column_places = {} if self._attributes else selects.column_places(self.select)

        froms = self.bare.get_final_froms()
        self.tables = dict(pair for each in froms for pair in selects.tables_in(each))
        self.columns = _named_columns(list(self.tables))
        self._names = {column: name for name, column in self.columns.items()}
        self._keys: dict[str, KeyColumn] = {}
        if is_paged and selects.has_window(self.select):
            raise UsageError(
                "Rows cannot walk a select with a window function, which would see one page at "
                "a time. Compute it in a subquery, and join that to the table."
            )
        unique = self._unique_key(self.select, froms)
        if not unique or not all(self._is_walkable(column) for column in unique):
            raise UsageError(
                f"Rows({selects.table_names(source)}) has no unique key that can be proved, so "
                "rows could be skipped or repeated. Give each table a primary key or a unique "
                "index on NOT NULL columns (for a view, declare a Table with primary_key=True), "
                "and use only plain columns in GROUP BY or DISTINCT."
            )
        self.unique = tuple(dict.fromkeys(self._names[column] for column in unique))
        self.keyed_tables = {self.columns[name].table for name in self.unique}

    def key(self, name: str) -> KeyColumn:
        if name not in self._keys:
            column = self.columns[name]
            stored = selects.stored_column(column)
            if stored is None:
                raise UsageError(f"Cannot walk by {name}, which is computed. Use a table's column.")
            # An outer join may hide inside a subquery.
            optional = self.tables[column.table] or isinstance(column.table, sa.Subquery | sa.CTE)
            facts = self.facts(stored.table)
            if stored.name in facts.signature.composite_columns:
                raise UsageError(
                    f"Cannot walk by {name}, which has a composite type. Declare a Table with "
                    "primary_key=True on other columns that are unique, and leave it out of by=."
                )
            self._keys[name] = KeyColumn(name, column, stored, facts, self.dialect, optional)
        return self._keys[name]

    def facts(self, table: Any) -> TableFacts:
        return self._facts_of(table.schema, table.name)

    def name_of(self, given: Any) -> str:
        """The name of a column that the user gave as an object, a name, a label or an attribute."""
        if not isinstance(given, str):
            if given in self._names:
                return self._names[given]
            own_table = getattr(given.table, "fullname", None)
            if own_table not in (None, *(selects.table_names(each) for each in self.tables)):
                raise UsageError(f"The column {given} is not in this source. Join its table.")
            given = given.name
        if given in self.columns:
            return str(given)
        shown = [getattr(model, given, None) for model in self._attributes]
        for each in map(selects.plain, [*shown, self.select.selected_columns.get(given)]):
            if isinstance(each, sa.ColumnClause) and each in self._names:
                return self._names[each]
        matches = [name for name, column in self.columns.items() if column.name == given]
        if len(matches) > 1:
            raise UsageError(f"The column {given!r} is ambiguous. Write {' or '.join(matches)}.")
        if not matches:
            raise unknown("column", given, self.columns)
        return matches[0]

    def pinned(self, where: Any) -> frozenset[str]:
        """The columns that the filters hold to one value."""
        return frozenset(
            self._names[column]
            for each in (self.select.whereclause, where)
            for column, other in selects.equalities(each)
            if isinstance(other, sa.BindParameter) and column in self._names
        )

    def splitting(self, names: Sequence[str], where: Any) -> list[str]:
        """Those of the columns that can vary within one item of a GROUP BY or DISTINCT."""
        if not self.is_grouped or set(names) <= set(self.unique):
            return []
        known = {self.columns[name] for name in (*self.unique, *self.pinned(where))}
        return self._varying(names, known)

    def _varying(self, names: Sequence[str], known: set[Any]) -> list[str]:
        """Those of the columns that can differ between rows that agree on the `known` ones."""
        links = self._links(self.bare, self.bare.get_final_froms())
        for _ in range(len(links) + 1):
            linked = {
                column
                for column, other in links
                if isinstance(other, sa.BindParameter) or other in known
            }
            known |= {column for column in linked if not self.tables.get(column.table)}
            for table in self.tables:
                if any(map((known | linked).issuperset, self._keys_of(table))):
                    known.update(table.c)
        return [name for name in names if self.columns[name] not in known]

    @cached_property
    def own_keys(self) -> dict[Any, tuple[str, ...]]:
        """The unique key of each table that has one."""
        return {
            table: tuple(self._names[column] for column in key)
            for table in self.tables
            for key in reversed(self._keys_of(table))
            if all(map(self._is_walkable, key))
        }

    @cached_property
    def stands_for_one_table(self) -> bool:
        """Whether the only table with a part in the key is the one that is shown first."""
        first = selects.plain(next(iter(self.select.selected_columns), None))
        return len(self.tables) == 1 or self.keyed_tables == {getattr(first, "table", None)}

    @cached_property
    def matched(self) -> tuple[str, ...]:
        """The columns whose values `batch.where` needs."""
        if self.is_grouped or self.grouped_subquery:
            return self.unique
        others = self._keys_in_subquery() if self.stands_for_one_table else self.own_keys.values()
        return tuple(dict.fromkeys(chain(self.unique, *others)))

    def _keys_in_subquery(self) -> list[list[str]]:
        """If the source is one subquery, the keys that it shows of the tables that it joins."""
        [subquery, *others] = self.tables
        if others or not isinstance(subquery, sa.Subquery | sa.CTE):
            return []
        shown: dict[Any, str] = {
            selects.stored_column(column): name for name, column in self.columns.items()
        }
        names = selects.table_names(subquery).split("+")
        tables = dict.fromkeys(each.table for each in shown if each is not None)
        return [
            [shown[column] for column in key]
            for table in tables
            for key in self._keys_of(table)[:1]
            if names.count(table.fullname) == 1 and all(column in shown for column in key)
        ]

    @cached_property
    def grouped_subquery(self) -> "Layout | None":
        """The subquery whose groups are this source's items, if there is one."""
        [table, *others] = self.tables
        inner = getattr(table, "element", None)
        if (
            others
            or self.is_grouped
            or not (isinstance(inner, sa.Select) and selects.grouping(inner))
        ):
            return None
        return Layout(inner, self._facts_of, self.dialect, is_paged=False)

    @cached_property
    def unfiltered(self) -> Select:
        """The select with only those filters that join its tables or keep its key unique."""
        settled = self.tables.keys() - self.keyed_tables
        in_keys = {column for table in settled for key in self._keys_of(table) for column in key}
        kept = (
            column == other
            for column, other in selects.equalities(self.select.whereclause)
            if column in in_keys or getattr(other, "table", column.table) is not column.table
        )
        return selects.filtered_only_by(self.select, kept)

    @cached_property
    def unjoined(self) -> Select | None:
        """The same items from their table alone, if they and the key come from one table."""
        shown = self.select.selected_columns
        columns = [*map(selects.plain, shown), *(self.columns[name] for name in self.unique)]
        if not all(map(self._is_walkable, columns)):
            return None
        stored: list[Any] = list(map(selects.stored_column, columns))
        names = selects.table_names(self.select).split("+")
        table = stored[0].table
        if any(each.table is not table for each in stored) or names.count(table.fullname) > 1:
            return None
        if self.has_objects:
            is_plain_model = self.is_one_model and table in self.tables
            return sa.select(self._attributes[0]) if is_plain_model else None
        fields = zip(shown.keys(), stored, strict=False)
        return sa.select(*(column.label(name) for name, column in fields))

    @cached_property
    def is_lockable(self) -> bool:
        """Whether its items are rows of plain tables, which FOR UPDATE can lock."""
        stored = (getattr(table, "element", table) for table in self.tables)
        return not self.is_grouped and all(
            isinstance(table, sa.TableClause) and not self.facts(table).is_view for table in stored
        )

    @cached_property
    def stored_tables(self) -> set[sa.Table]:
        return {
            table for each in (self.bare, *self.tables) for table in selects.stored_tables(each)
        }

    @cached_property
    def unproved_keys(self) -> list[tuple[TableFacts, tuple[str, ...]]]:
        """The keys that the walk or `batch.where` relies on and the database does not enforce."""
        if len(self.tables) == 1 and (self.is_grouped or self.grouped_subquery):
            return []
        unproved = []
        for table in self.tables:
            is_joined = len(self.tables) > 1  # then any of its keys may be what settles it
            for key in self._keys_of(table)[: None if is_joined else 1]:
                stored: list[Any] = list(map(selects.stored_column, key))
                if any(each is None or each.table is not stored[0].table for each in stored):
                    continue
                names = tuple(each.name for each in stored)
                own = [tuple(each.name for each in key) for key in self._keys_of(stored[0].table)]
                facts = self.facts(stored[0].table)
                if names in own and not facts.proves_unique(names):
                    unproved.append((facts, names))
        return unproved

    @cached_property
    def repeats_objects(self) -> bool:
        """Whether the select shows one model, and can give one of its objects in several rows."""
        if not self.is_one_model:
            return False
        model = sa.inspect(self._attributes[0])
        own = {table for table, _ in selects.tables_in(model.selectable)}
        if self.keyed_tables <= own:  # a model can be aliased to a subquery that holds the join
            stored = {self.key(name).stored.table for name in self.unique}
            return not stored <= selects.stored_tables(model.mapper.selectable) | {
                *model.mapper.tables
            }
        if self.is_grouped:
            return bool(self._varying(self.unique, {each for table in own for each in table.c}))
        # An anti-join keeps only the rows that found no partner.
        unmatched = {
            column.table
            for column in selects.held_to_null(self.select.whereclause)
            if self._is_walkable(column) and not self._reflected(column).nullable
        }
        keys = {table: self._keys_of(table, with_nullable=True) for table in self.tables}
        links = self._links(self.bare, self.bare.get_final_froms())
        return not _settle_all(own | unmatched, keys, links)

    @cached_property
    def widths(self) -> Widths:
        shown = map(selects.plain, self.select.selected_columns)
        typed = [
            (each, self._reflected(each).type if self._is_walkable(each) else each.type)
            for each in shown
        ]
        return widths_of(typed, self.dialect)

    def _reflected(self, column: Any) -> sa.Column[Any]:
        stored: Any = selects.stored_column(column)
        return self.facts(stored.table).column(stored.name)

    def _links(self, select: Select, froms: Sequence[Any]) -> list[tuple[Any, Any]]:
        return [link for link in selects.links(select, froms) if self._compares_as_indexed(*link)]

    def _compares_as_indexed(self, column: Any, other: Any) -> bool:
        """Unique text can match twice under another type or collation: 1 equals '1' and '01'."""
        collation = self._collation(column)
        if collation is None:
            return True
        if isinstance(other, sa.BindParameter):
            return not isinstance(other.value, Number)
        return collation == self._collation(other)

    def _collation(self, column: Any) -> str | None:
        """None for anything but a table's column of text."""
        stored = selects.stored_column(column) if isinstance(column, sa.ColumnClause) else None
        if stored is None or not isinstance(self._reflected(column).type, sa.String):
            return None
        return self.facts(stored.table).collations[self._reflected(column).name] or "default"

    @property
    def names_models(self) -> bool:
        return bool(self._attributes)

    @property
    def has_totals(self) -> bool:
        shown = map(selects.plain, self.select.selected_columns)
        return self.is_grouped and not all(column in self._names for column in shown)

    def _is_walkable(self, column: Any) -> bool:
        return column in self._names and selects.stored_column(column) is not None

    def _unique_key(self, select: Select, froms: Sequence[Any]) -> list[Any]:
        """The keys of the fewest tables whose rows determine all others. Empty if there is none."""
        if grouping := selects.grouping(select):
            return grouping
        keys = {
            table: self._keys_of(table) for each in froms for table, _ in selects.tables_in(each)
        }
        links = self._links(select, froms)
        needed = list(keys)
        for table in reversed(keys):
            others = [each for each in needed if each is not table]
            if others and _settle_all(others, keys, links):
                needed = others
        if not all(keys[table] for table in needed):
            return []
        return [column for table in needed for column in keys[table][0]]

    def _keys_of(self, table: Any, with_nullable: bool = False) -> list[list[Any]]:
        if isinstance(table, sa.TableClause):
            columns = {column.name: column for column in table.c}
            declared = [list(table.primary_key)] if list(table.primary_key) else []
            facts = self.facts(table)
            return declared + [
                [columns[name] for name in key]
                for key in facts.unique_keys + (facts.nullable_keys if with_nullable else [])
                if all(name in columns for name in key)
            ]
        inner = getattr(table, "element", None)
        if isinstance(inner, sa.Select):
            keys = [self._unique_key(inner, selects.without_columns(inner).get_final_froms())]
        else:
            keys = self._keys_of(inner, with_nullable) if isinstance(inner, sa.FromClause) else []
        shown = [[table.corresponding_column(column) for column in key] for key in keys]
        return [key for key in shown if key and all(column is not None for column in key)]


def _settle_all(
    tables: Iterable[Any], keys: dict[Any, list[list[Any]]], links: list[tuple[Any, Any]]
) -> bool:
    """Whether one row of each of these tables joins at most one row of every other."""
    settled = set(tables)
    for _ in keys:
        known = {
            column
            for column, other in links
            if isinstance(other, sa.BindParameter) or getattr(other, "table", None) in settled
        }
        settled |= {table for table in keys if any(map(known.issuperset, keys[table]))}
    return settled >= keys.keys()


def _named_columns(tables: list[Any]) -> dict[str, Any]:
    """Names that mean the same in every process, which those of anonymous aliases do not."""
    if len(tables) == 1:
        return {str(column.name): column for column in tables[0].c}
    seen: Counter[str] = Counter()
    columns: dict[str, Any] = {}
    for table in tables:
        name = selects.table_names(table)
        seen[name] += 1
        prefix = name if seen[name] == 1 else f"{name}#{seen[name]}"
        columns |= {f"{prefix}.{column.name}": column for column in table.c}
    return columns
