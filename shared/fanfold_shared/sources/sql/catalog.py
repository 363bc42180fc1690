"""What the database itself says about a table. Declared models can be wrong about it."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy.engine.interfaces import ReflectedColumn, ReflectedIndex

from fanfold_shared.model.errors import unknown

# Workers live for months, and should notice a new index or column without a restart.
FRESH_SECONDS = 60


class Index(NamedTuple):
    name: str
    columns: tuple[str, ...]  # in the order it is sorted by, any implicit suffix included


@dataclass(frozen=True)
class TableFacts:
    table: sa.Table
    unique_keys: list[tuple[str, ...]]  # the primary key first
    indexes: list[Index]
    is_view: bool
    read_at: float
    layouts: dict[Any, Any] = field(default_factory=dict)  # by source; they go stale with the facts

    def column(self, name: str) -> sa.Column[Any]:
        if name in self.table.c:
            return self.table.c[name]
        for column in self.table.c:
            if column.name.casefold() == name.casefold():
                return column
        raise unknown(f"column of {self.table.fullname}", name, self.table.c.keys())


_known: WeakKeyDictionary[sa.Engine, dict[tuple[str | None, str], TableFacts]] = WeakKeyDictionary()


def schema_and_name(table: str | sa.Table) -> tuple[str | None, str]:
    if isinstance(table, sa.Table):
        return table.schema, table.name
    schema, _, name = table.rpartition(".")
    return schema or None, name


def table_facts(connection: sa.Connection, schema: str | None, name: str) -> TableFacts:
    known = _known.setdefault(connection.engine, {})
    facts = known.get((schema, name))
    if facts is None or time.monotonic() - facts.read_at > FRESH_SECONDS:
        facts = known[schema, name] = _reflect(connection, schema, name)
    return facts


def _reflect(connection: sa.Connection, schema: str | None, name: str) -> TableFacts:
    inspector, dialect = sa.inspect(connection), connection.dialect.name
    translations = connection.get_execution_options().get("schema_translate_map") or {}
    real_schema = translations.get(schema, schema)
    try:
        columns = inspector.get_columns(name, real_schema)
    except sa.exc.NoSuchTableError:
        if real_schema is not None and not inspector.has_schema(real_schema):
            raise unknown("schema", real_schema, inspector.get_schema_names()) from None
        raise unknown("table", name, inspector.get_table_names(real_schema)) from None
    primary = tuple(inspector.get_pk_constraint(name, real_schema)["constrained_columns"])
    table = sa.Table(
        name,
        sa.MetaData(),
        *map(_column, columns),
        schema=schema,
    )
    is_integer = len(primary) == 1 and isinstance(table.c[primary[0]].type, sa.INTEGER)
    if is_integer and table.c[primary[0]].nullable:  # SQLite alone allows it, but not in a row id
        table.c[primary[0]].nullable = _has_primary_index(connection, real_schema, name)
    # InnoDB ends every index with the primary key, and SQLite with the row id.
    suffix = (
        primary if dialect in ("mysql", "mariadb") or (dialect == "sqlite" and is_integer) else ()
    )

    unique_keys = [primary] if primary else []
    indexes = [Index("PRIMARY", primary)] if primary else []
    for index in inspector.get_indexes(name, real_schema, include_auto_indexes=True):
        if _is_plain(index):
            names = tuple(map(str, index["column_names"]))
            indexes.append(Index(str(index["name"]), tuple(dict.fromkeys(names + suffix))))
            if index["unique"] and not any(table.c[each].nullable for each in names):
                unique_keys.append(names)
    is_view = not indexes and name in inspector.get_view_names(real_schema)
    return TableFacts(table, unique_keys, indexes, is_view, time.monotonic())


def _has_primary_index(connection: sa.Connection, schema: str | None, name: str) -> bool:
    """SQLite makes one unless the key is the row id. INT and INTEGER reflect alike."""
    indexes = sa.func.pragma_index_list(name, schema).table_valued("origin")
    return "pk" in connection.scalars(sa.select(indexes.c.origin)).all()


def _column(reflected: ReflectedColumn) -> sa.Column[Any]:
    changes = " ON UPDATE " in (reflected["default"] or "").upper()
    return sa.Column(
        reflected["name"],
        reflected["type"],
        nullable=reflected["nullable"],
        server_onupdate=sa.FetchedValue() if changes else None,
    )


def _is_plain(index: ReflectedIndex) -> bool:
    """Whether it holds every row, sorted by whole columns in their own order."""
    options = index.get("dialect_options", {})
    return not (
        None in index["column_names"]
        or index.get("column_sorting")
        or options.get("postgresql_using", "btree") != "btree"
        or any(
            option.endswith(("_where", "_length", "_prefix", "_ops", "_invalid"))
            for option in options
        )
    )
