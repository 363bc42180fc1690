"""Tells whether two URLs lead to the same data, as a primary and its replica do."""

from functools import cache
from typing import Any

from sqlalchemy import text

from fanfold_shared.db.database import Database

# A clone that was restored from a backup has its origin's identifier, but another timeline.
_POSTGRES = """
SELECT current_database() AS name, system_identifier, timeline_id, pg_is_in_recovery() AS follows,
    pg_postmaster_start_time() AS server
FROM pg_control_system(), pg_control_checkpoint()
"""
_MARIADB = """
SELECT DATABASE() AS name, CONCAT(@@hostname, ':', @@port) AS server,
    IF(@@log_bin, CONCAT('-', @@server_id, '-'), NULL) AS mark, @@gtid_slave_pos AS followed
"""
_MYSQL = """
SELECT DATABASE() AS name, @@server_uuid AS server, @@server_uuid AS mark,
    @@global.gtid_executed AS followed
"""


@cache
def is_copy(source: Database, target: Database) -> bool:
    if source is target:
        return True
    if source.is_sqlite or target.is_sqlite or source.is_postgres != target.is_postgres:
        return False
    ours, theirs = _identity(source), _identity(target)
    if ours.name != theirs.name or ours.server == theirs.server:
        return bool(ours.name == theirs.name)
    if source.is_postgres:
        return bool(ours.follows and ours[1:3] == theirs[1:3])
    return bool(theirs.mark and theirs.mark in ours.followed)


def _identity(database: Database) -> Any:
    with database.reading() as connection:
        is_mariadb = getattr(connection.dialect, "is_mariadb", False)
        query = _POSTGRES if database.is_postgres else _MARIADB if is_mariadb else _MYSQL
        return connection.execute(text(query)).one()
