"""Refuses a Rows source whose walk would skip or repeat rows without anyone noticing."""

import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.sql import queries, selects
from fanfold_shared.sources.sql.catalog import TableFacts
from fanfold_shared.sources.sql.columns import KeyColumn
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.selects import Column, Select
from fanfold_shared.sources.sql.tables import Tables

# The session's offset from UTC in each January and July that a TIMESTAMP can hold.
_MYSQL_OFFSETS = "SELECT " + ", ".join(
    f"UNIX_TIMESTAMP('{day}') - TIMESTAMPDIFF(SECOND, '1970-01-01', '{day}')"
    for day in (f"{year}-{month}-15" for year in range(1970, 2038) for month in ("01", "07"))
)
CONNECT_IN_UTC = (
    "Connect in UTC, by adding ?init_command=SET time_zone='%2B00:00' to the database's URL."
)


def has_clock_changes(connection: sa.Connection) -> bool:
    return len(set(connection.exec_driver_sql(_MYSQL_OFFSETS).one())) > 1


def check_filter(layout: Layout, where: Column | None) -> None:
    for table in [] if where is None else selects.tables_named_by(where):
        if table not in layout.tables:
            raise UsageError(
                f"where= names a table object, {table.description}, that is not the one given "
                "to Rows. Give Rows that same object, or a select that joins it."
            )


def check_row_security(
    layout: Layout, where: Column | None, tables: Tables, db: str | None
) -> None:
    if layout.dialect.name != "postgresql":
        return
    filtering = [] if where is None else selects.stored_tables(where)
    for table in {*layout.stored_tables, *filtering}:
        if tables.facts(db, table.schema, table.name).signature.hides_rows:
            raise UsageError(
                f"Row-level security may hide rows of {table.fullname} from this database user, "
                "and the run would succeed without them. Give the user BYPASSRLS or a policy "
                "USING (true). To work on only the rows that it sees, pass visible_only=True "
                "to Rows."
            )


def check_objects_come_once(layout: Layout) -> None:
    if layout.repeats_objects:
        raise UsageError(
            "This select joins its model to a table that can have several rows for one object, "
            "so the handler would get that object several times. Filter without the join, as in "
            "Rows(User, where=User.orders.any(...)), or select both models to get each pair."
        )


def check_keys(layout: Layout, where: Column | None, tables: Tables, db: str | None) -> None:
    """Look at the data for what the catalog cannot prove. A plain primary key costs no query."""
    for facts, names in layout.unproved_keys:
        _check_unique(facts, names, tables, db)
    keys = list(map(layout.key, layout.unique))
    for key in map(layout.key, layout.matched):
        if key.on_mysql and isinstance(key.reflected.type, sa.TIMESTAMP):
            _check_unambiguous(key, tables, db)

    doubtful = (key.facts for key in keys if key.reflected.nullable and not layout.is_grouped)
    if not any(_repeats_a_null_key(facts, tables, db) for facts in doubtful):
        return
    listed = layout.bare.with_only_columns(*queries.readers(keys), maintain_column_froms=True)
    if _has_repeats(listed if where is None else listed.where(where), tables, db):
        raise UsageError(
            f"Several rows of {selects.table_names(layout.select)} have NULL in the primary key "
            f"({', '.join(layout.unique)}) and cannot be told apart, so some would be "
            "skipped. Give them keys, or leave them out with where=."
        )


def _check_unique(
    facts: TableFacts, names: tuple[str, ...], tables: Tables, db: str | None
) -> None:
    def has_repeats() -> bool:
        return _has_repeats(sa.select(*map(facts.column, names)), tables, db)

    if tables.once(("repeats", db, facts.table, names), has_repeats):
        raise UsageError(
            f"Several rows of {facts.table.fullname} have the same ({', '.join(names)}), so some "
            "would be skipped. The database does not enforce this key, as with a view, a key "
            "that only the code declares, or the children of INHERITS. Declare a Table with "
            "primary_key=True on columns that are unique, or walk each child table by itself."
        )


def _check_unambiguous(key: KeyColumn, tables: Tables, db: str | None) -> None:
    """MySQL shows and compares a TIMESTAMP in the session's zone, where an hour can come twice."""

    def is_ambiguous() -> bool:
        instant, column = sa.func.unix_timestamp, key.reflected
        misread = instant(column) != instant(sa.func.concat(column))
        with tables.reading(db) as connection:
            if not has_clock_changes(connection):
                return False
            return connection.scalar(sa.select(column).where(misread).limit(1)) is not None

    if tables.once(("ambiguous", db, key.reflected), is_ambiguous):
        raise UsageError(
            f"The key column {key.name} is a TIMESTAMP with values in an hour that comes twice "
            f"in the session's time zone, so rows would be skipped or repeated. {CONNECT_IN_UTC}"
        )


def _repeats_a_null_key(facts: TableFacts, tables: Tables, db: str | None) -> bool:
    """SQLite lets any number of rows share a primary key that holds a NULL."""
    key = [facts.table.c[name] for each in facts.unique_keys[:1] for name in each]
    nulls = [column.is_(None) for column in key if column.nullable]
    return bool(nulls) and tables.once(
        ("null keys", db, facts.table),
        lambda: _has_repeats(sa.select(*key).where(sa.or_(*nulls)), tables, db),
    )


def _has_repeats(select: Select, tables: Tables, db: str | None) -> bool:
    rows = select.subquery()
    repeats = sa.select(sa.func.count()).group_by(*rows.c).select_from(rows)
    with tables.reading(db) as connection:
        return connection.scalar(repeats.having(sa.func.count() > 1).limit(1)) is not None
