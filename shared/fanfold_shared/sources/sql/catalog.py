"""What the database itself says about a table. Declared models can be wrong about it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy.engine.interfaces import ReflectedColumn, ReflectedIndex

from fanfold_shared.model.errors import unknown


class Index(NamedTuple):
    name: str
    columns: tuple[str, ...]  # in the order it is sorted by, any implicit suffix included
    is_unique: bool = False


class Signature(NamedTuple):
    """What one cheap query says about a table. While it stays the same, so do the other facts."""

    definition: str
    has_loose_keys: bool = False  # a SELECT may give rows that its unique indexes would forbid
    hides_rows: bool = False  # from this user, by row-level security
    composite_columns: tuple[str, ...] = ()
    has_timeout: bool = False  # PostgreSQL's statement_timeout, which ends a transaction


@dataclass(frozen=True)
class TableFacts:
    table: sa.Table
    unique_keys: list[tuple[str, ...]]  # on NOT NULL columns, and the primary key first
    nullable_keys: list[tuple[str, ...]]  # unique but for NULLs, which is enough for a join
    indexes: list[Index]
    collations: dict[str, str | None]  # equal for two columns that compare text alike
    is_view: bool
    signature: Signature
    layouts: dict[Any, Any] = field(default_factory=dict)  # by source; they go stale with the facts

    def column(self, name: str) -> sa.Column[Any]:
        if name in self.table.c:
            return self.table.c[name]
        for column in self.table.c:
            if column.name.casefold() == name.casefold():
                return column
        raise unknown(f"column of {self.table.fullname}", name, self.table.c.keys())

    def proves_unique(self, names: Iterable[str]) -> bool:
        stored = {self.column(name).name for name in names}
        return not self.signature.has_loose_keys and any(map(stored.issuperset, self.unique_keys))


_known: WeakKeyDictionary[sa.Engine, dict[tuple[str | None, str], TableFacts]] = WeakKeyDictionary()

# A catalog row's xmin changes whenever the row does.
_POSTGRES_SIGNATURE = sa.text("""
SELECT
  concat(
    c.oid,
    ARRAY(SELECT xmin::text FROM pg_attribute WHERE attrelid = c.oid ORDER BY attnum),
    ARRAY(SELECT concat(indexrelid, indisvalid) FROM pg_index WHERE indrelid = c.oid ORDER BY 1)
  ),
  -- A unique index covers partitions, but not the children of INHERITS.
  c.relkind <> 'p' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)
  OR EXISTS (
    SELECT FROM pg_index i
    JOIN pg_attribute a ON a.attrelid = i.indrelid
    WHERE i.indrelid = c.oid AND i.indisunique AND (
      i.indisprimary AND NOT i.indisvalid
      OR i.indcollation[array_position(i.indkey::int2[], a.attnum)] <> a.attcollation
    )
  ),
  -- Only a policy of USING (true), with no restrictive one beside it, is known to hide nothing.
  row_security_active(c.oid) AND NOT (
    SELECT coalesce(
      bool_or(pg_get_expr(polqual, polrelid) = 'true') AND bool_and(polpermissive), false
    )
    FROM pg_policy
    WHERE polrelid = c.oid AND polcmd IN ('r', '*') AND EXISTS (
      SELECT FROM unnest(polroles) r WHERE CASE r WHEN 0 THEN true ELSE pg_has_role(r, 'USAGE') END
    )
  ),
  ARRAY(
    SELECT attname::text FROM pg_attribute
    WHERE attrelid = c.oid AND (SELECT typtype FROM pg_type WHERE oid = atttypid) = 'c'
    ORDER BY attnum
  ),
  current_setting('statement_timeout') <> '0'
FROM pg_class c WHERE c.oid = to_regclass(:table)
""")
_MYSQL_TABLE = "table_schema = coalesce(:schema, database()) AND table_name = :name"
_MYSQL_NO_SUCH_TABLE = (1049, 1146)


def schema_and_name(table: str | sa.Table) -> tuple[str | None, str]:
    if isinstance(table, sa.Table):
        return table.schema, table.name
    schema, _, name = table.rpartition(".")
    return schema or None, name


def table_facts(connection: sa.Connection, schema: str | None, name: str) -> TableFacts:
    """Current facts. They take several queries, so they are kept until the table is altered."""
    translations = connection.get_execution_options().get("schema_translate_map") or {}
    real_schema = translations.get(schema, schema)
    signature = _signature(connection, real_schema, name)
    known = _known.setdefault(connection.engine, {})
    facts = known.get((schema, name))
    if facts is None or facts.signature != signature:
        facts = known[schema, name] = _reflect(connection, schema, real_schema, name, signature)
    return facts


def _signature(connection: sa.Connection, schema: str | None, name: str) -> Signature:
    """Empty if there is no such table."""
    quote = connection.dialect.identifier_preparer.quote_identifier
    prefix = f"{quote(schema)}." if schema else ""
    if connection.dialect.name == "postgresql":
        table = (prefix + quote(name)).replace("%%", "%")  # a value, so the driver needs no escape
        row = connection.execute(_POSTGRES_SIGNATURE, {"table": table}).first()
        return Signature(row[0], row[1], row[2], tuple(row[3]), row[4]) if row else Signature("")
    if connection.dialect.name == "sqlite":
        query = f"SELECT sql FROM {prefix}sqlite_master WHERE tbl_name = ? COLLATE NOCASE"
        definition = ";".join(filter(None, connection.exec_driver_sql(query, (name,)).scalars()))
        # An index may have another collation than its column, and SQLite does not tell the latter.
        return Signature(definition, has_loose_keys="COLLATE" in definition.upper())
    try:
        created = connection.exec_driver_sql(f"SHOW CREATE TABLE {prefix}{quote(name)}").one()
    except sa.exc.DBAPIError as error:
        if error.orig is None or error.orig.args[0] not in _MYSQL_NO_SUCH_TABLE:
            raise
        return Signature("")
    return Signature(re.sub(r" AUTO_INCREMENT=\d+", "", created[1]))


def _reflect(
    connection: sa.Connection,
    schema: str | None,
    real_schema: str | None,
    name: str,
    signature: Signature,
) -> TableFacts:
    inspector, dialect = sa.inspect(connection), connection.dialect.name
    try:
        columns = inspector.get_columns(name, real_schema)
    except sa.exc.NoSuchTableError:
        if real_schema is not None and not inspector.has_schema(real_schema):
            raise unknown("schema", real_schema, inspector.get_schema_names()) from None
        raise unknown("table", name, inspector.get_table_names(real_schema)) from None
    primary = tuple(inspector.get_pk_constraint(name, real_schema)["constrained_columns"])
    table = sa.Table(name, sa.MetaData(), *map(_column, columns), schema=schema)
    collations = {column.name: getattr(column.type, "collation", None) for column in table.c}

    suffix: tuple[str, ...] = ()  # InnoDB ends each index with the primary key, SQLite the row id
    if dialect in ("mysql", "mariadb"):
        suffix, names = primary, {"schema": real_schema, "name": name}
        query = f"SELECT * FROM information_schema.statistics WHERE {_MYSQL_TABLE}"
        found = list(mysql_indexes(connection.execute(sa.text(query), names).mappings()))
        query = "SELECT column_name, collation_name FROM information_schema.columns"
        listed = connection.execute(sa.text(f"{query} WHERE {_MYSQL_TABLE}"), names)
        collations |= {row[0]: row[1] for row in listed}
    else:
        found = [
            Index(str(each["name"]), tuple(map(str, each["column_names"])), bool(each["unique"]))
            for each in inspector.get_indexes(name, real_schema, include_auto_indexes=True)
            if _is_plain(each)
        ]
    if dialect == "sqlite":
        if signature.has_loose_keys:
            collations = {column.name: f"that of {column}" for column in table.c}
        if len(primary) == 1 and not _has_primary_index(connection, real_schema, name):
            suffix, row_id = primary, table.c[primary[0]]
            row_id.nullable, row_id.autoincrement = False, True

    unique_keys = [primary] if primary else []
    nullable_keys: list[tuple[str, ...]] = []
    indexes = [Index("PRIMARY", primary, is_unique=True)] if primary else []
    for index in found:
        indexes.append(index._replace(columns=tuple(dict.fromkeys(index.columns + suffix))))
        if index.is_unique:
            is_nullable = any(table.c[each].nullable for each in index.columns)
            (nullable_keys if is_nullable else unique_keys).append(index.columns)
    is_view = not indexes and name in inspector.get_view_names(real_schema)
    return TableFacts(table, unique_keys, nullable_keys, indexes, collations, is_view, signature)


def mysql_indexes(statistics: Iterable[Any]) -> Iterator[Index]:
    """The plain secondary indexes among rows of information_schema.STATISTICS.

    SQLAlchemy's reflection drops an index's expressions, so that UNIQUE (a, (f(b))) would pass
    for a key on a alone.
    """
    parts_of = defaultdict(list)
    for row in statistics:
        part = {name.upper(): value for name, value in row.items()}
        parts_of[part["INDEX_NAME"]].append(part)
    for name, parts in sorted(parts_of.items()):
        is_plain = all(
            part["COLUMN_NAME"] is not None
            and part["SUB_PART"] is None
            and part["COLLATION"] == "A"
            and part["INDEX_TYPE"] == "BTREE"
            and part.get("IS_VISIBLE") != "NO"  # MySQL
            and part.get("IGNORED") != "YES"  # MariaDB
            for part in parts
        )
        if is_plain and name != "PRIMARY":
            parts.sort(key=lambda part: part["SEQ_IN_INDEX"])
            columns = tuple(part["COLUMN_NAME"] for part in parts)
            yield Index(name, columns, is_unique=not int(parts[0]["NON_UNIQUE"]))


def _has_primary_index(connection: sa.Connection, schema: str | None, name: str) -> bool:
    """SQLite makes one unless the key is the row id. INT and INTEGER reflect alike."""
    indexes = sa.func.pragma_index_list(name, schema).table_valued("origin")
    return "pk" in connection.scalars(sa.select(indexes.c.origin)).all()


def _column(reflected: ReflectedColumn) -> sa.Column[Any]:
    changes = "computed" in reflected or " ON UPDATE " in (reflected["default"] or "").upper()
    return sa.Column(
        reflected["name"],
        reflected["type"],
        nullable=reflected["nullable"],
        autoincrement=reflected.get("autoincrement") is True,
        server_onupdate=sa.FetchedValue() if changes else None,
    )


def _is_plain(index: ReflectedIndex) -> bool:
    """Whether it holds every row, sorted by whole columns in their own order."""
    options = index.get("dialect_options", {})
    return not (
        None in index["column_names"]
        or index.get("column_sorting")
        or options.get("postgresql_using", "btree") != "btree"
        or any(option.endswith(("_where", "_ops", "_invalid")) for option in options)
    )
