"""Refuses a server whose locks cannot keep Fanfold's promises."""

import re
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from fanfold_shared.model.errors import UsageError

# MySQL and MariaDB got SKIP LOCKED in these. Fanfold uses functions that the others lacked before.
OLDEST = {"PostgreSQL": (14,), "MariaDB": (10, 6), "MySQL": (8, 0), "SQLite": (3, 35)}
# Each of these speaks the protocol of one of those, and names itself in its version.
_OTHER_LOCKS = {
    "TiDB": "takes no lock for FOR UPDATE SKIP LOCKED",
    "Vitess": "has no transaction that spans its shards",
    "CockroachDB": "does not list the open transactions in pg_locks",
    "-YB-": "does not list the open transactions in pg_locks",
}
_SEVERAL_WRITERS = (
    "takes writes on several nodes, and a lock holds on only one. Two workers could then do the "
    "same rows"
)
_MYSQL = """
    SHOW GLOBAL VARIABLES WHERE variable_name IN
        ('version', 'wsrep_on', 'group_replication_single_primary_mode')
"""


def check(connection: Any, backend: str, name: str) -> None:
    """`connection` is the driver's own."""
    facts = {"version": f"SQLite {sqlite3.sqlite_version}"}
    if backend != "sqlite":
        with closing(connection.cursor()) as cursor:
            cursor.execute("SELECT 'version', version()" if backend == "postgresql" else _MYSQL)
            facts = dict(cursor.fetchall())
        connection.rollback()
    if why := objection(facts):
        versions = (f"{kind} {'.'.join(map(str, oldest))}" for kind, oldest in OLDEST.items())
        raise UsageError(
            f"Fanfold cannot keep its promises on {name}, which {why}. Use a server with one "
            f"primary, no older than {', '.join(versions)}."
        )


def objection(facts: Mapping[str, str]) -> str | None:
    version = facts.get("version", "")
    for mark, why in _OTHER_LOCKS.items():
        if mark in version:
            return f"is {version[:60]}, and {why}"
    if facts.get("wsrep_on") == "ON" or facts.get("group_replication_single_primary_mode") == "OFF":
        return _SEVERAL_WRITERS
    kind = next((each for each in OLDEST if each in version), "MySQL")
    number = re.search(r"(\d+)(?:\.(\d+))?", version)
    if number and tuple(int(part or 0) for part in number.groups()) < OLDEST[kind]:
        return f"is {kind} {number[0]}"
    return None
