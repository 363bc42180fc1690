"""Looks up what lies behind the names in a statement: views, triggers, cascades and functions."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from sqlalchemy import Connection, bindparam, text

# A partition counts as a view of its parent: it is another name for some of the same rows.
# So does a stable function, which can only read.
_POSTGRES = """
WITH named AS (SELECT oid, relname, relkind FROM pg_class WHERE relname IN :names)
SELECT 'view', relname, pg_get_viewdef(oid) FROM named WHERE relkind = 'v'
UNION ALL SELECT 'view', relname, inhparent::regclass::text
    FROM named JOIN pg_inherits ON inhrelid = named.oid
UNION ALL SELECT 'trigger', relname, prosrc
    FROM named JOIN pg_trigger ON tgrelid = named.oid JOIN pg_proc ON pg_proc.oid = tgfoid
    WHERE NOT tgisinternal
UNION ALL SELECT 'cascade', relname, 'DELETE FROM ' || conrelid::regclass::text
    FROM named JOIN pg_constraint ON confrelid = named.oid WHERE confdeltype NOT IN ('a', 'r')
UNION ALL SELECT 'function', proname, prosrc
    FROM pg_proc WHERE proname IN :names AND provolatile = 'v'
UNION ALL SELECT 'view', proname, prosrc FROM pg_proc
    WHERE proname IN :names AND provolatile = 's' AND pronamespace <> 'pg_catalog'::regnamespace
"""
_NO_ROLLBACK = """table_type = 'BASE TABLE'
    AND engine IN ('MyISAM', 'Aria', 'MEMORY', 'CSV', 'ARCHIVE', 'MRG_MyISAM')"""
_ALL_WITHOUT_ROLLBACK = f"""
SELECT lower(table_name) FROM information_schema.tables
WHERE table_schema NOT IN ('mysql', 'sys', 'performance_schema') AND {_NO_ROLLBACK}
"""
_MYSQL = f"""
SELECT 'view', table_name, view_definition FROM information_schema.views
    WHERE table_schema = DATABASE() AND table_name IN :names
UNION ALL SELECT 'trigger', event_object_table, action_statement FROM information_schema.triggers
    WHERE event_object_schema = DATABASE() AND event_object_table IN :names
UNION ALL SELECT 'cascade', referenced_table_name, CONCAT('DELETE FROM `', table_name, '`')
    FROM information_schema.referential_constraints WHERE constraint_schema = DATABASE()
    AND referenced_table_name IN :names AND delete_rule IN ('CASCADE', 'SET NULL')
UNION ALL SELECT 'function', routine_name, routine_definition FROM information_schema.routines
    WHERE routine_schema = DATABASE() AND routine_name IN :names
UNION ALL SELECT 'no_rollback', table_name, engine FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_name IN :names AND {_NO_ROLLBACK}
"""
_SQLITE = """
SELECT type, tbl_name, sql FROM sqlite_master
WHERE type IN ('view', 'trigger') AND lower(tbl_name) IN :names
"""


class Indirection(NamedTuple):
    kind: Literal["view", "trigger", "cascade", "function", "no_rollback"]
    name: str  # in lower case
    sql: str | None  # None where this user may not see it


def look_up(connection: Connection, names: Collection[str]) -> list[Indirection]:
    sql = {"postgresql": _POSTGRES, "sqlite": _SQLITE}.get(connection.dialect.name, _MYSQL)
    query = text(sql).bindparams(bindparam("names", list(names), expanding=True))
    return [Indirection(kind, name.lower(), body) for kind, name, body in connection.execute(query)]


def tables_without_rollback(connection: Connection) -> frozenset[str]:
    """In every schema that this user sees. Only MySQL has such tables."""
    if connection.dialect.name in ("postgresql", "sqlite"):
        return frozenset()
    return frozenset(connection.scalars(text(_ALL_WITHOUT_ROLLBACK)))
