"""Keeps Fanfold's tables at the version that this code needs."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, exc, inspect, text

from fanfold_shared.db.database import Database
from fanfold_shared.db.faults import is_from_demoted_server, is_transient
from fanfold_shared.model.errors import UsageError

VERSION_TABLE = "fanfold_version"
_SCRIPTS = Path(__file__).parent / "migrations"
# Revisions are numbered, so that the usual start needs no import of Alembic.
KNOWN = sorted(script.name.partition("_")[0] for script in _SCRIPTS.glob("versions/[0-9]*.py"))
HEAD = KNOWN[-1]
_CURE = "Run `fanfold migrate` as a user who may create tables."
_WATCH_SECONDS = 3.0  # a process renews its lease every second
_ALEMBIC = threading.Lock()  # its context is global


def version_of(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return version


def ensure(database: Database) -> None:
    """Set up an empty database, or upgrade a SQLite file. A server's data waits for `upgrade`."""
    try:
        with database.reading() as connection:
            version = version_of(connection)
        is_in_doubt = version in KNOWN[:-1]  # MySQL commits each revision by itself
    except exc.DBAPIError as error:
        if not is_transient(error):
            raise
        is_in_doubt = True
    if is_in_doubt:
        with changing_schema(database, _CURE) as connection:  # another process may be at it
            version = version_of(connection)
    if version in KNOWN[:-1] and not database.is_sqlite:
        raise UsageError(
            f"Fanfold's tables in {database} are at version {version}, and this code needs "
            f"{HEAD}. Stop the processes that run the older code, and run `fanfold migrate`."
        )
    if version != HEAD:
        upgrade(database)


def upgrade(database: Database) -> str | None:
    """Bring the tables to the newest version, and return the version that they were at."""
    from alembic import command
    from alembic.config import Config

    with _ALEMBIC:
        _refuse_under_older_code(database)
        with changing_schema(database, _CURE) as connection:
            version = version_of(connection)
            if version not in (None, *KNOWN):
                raise UsageError(
                    f"Fanfold's tables in {database} are at version {version}, which is newer "
                    f"than this code's {HEAD}. Upgrade Fanfold."
                )
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
            command.upgrade(config, "head")
    return version


def _refuse_under_older_code(database: Database) -> None:
    """Watch the leases for a moment. A killed process leaves its row, but does not renew it."""

    def leases() -> dict[str, float]:
        # On SQLite this waits for a long write, which keeps a live process from renewing.
        with changing_schema(database, _CURE) as connection:
            if version_of(connection) not in KNOWN[:-1]:
                return {}
            return dict(connection.execute(text("SELECT id, seen_at FROM fanfold_nodes")).all())

    if not (before := leases()):
        return
    time.sleep(_WATCH_SECONDS)
    if live := sorted(node for node, seen_at in leases().items() if seen_at != before.get(node)):
        raise UsageError(
            f"Fanfold's tables in {database} need an upgrade to version {HEAD}, and older code "
            f"that would misread them is still running: {', '.join(live[:5])}. Stop those "
            "processes, and run `fanfold migrate`. Their runs go on where they stopped."
        )


@contextmanager
def changing_schema(database: Database, cure: str) -> Iterator[Connection]:
    """A transaction for DDL, which processes that start together take in turn."""
    is_mysql = not (database.is_postgres or database.is_sqlite)
    try:
        with database.transaction() as connection:
            if database.is_postgres:
                # Held by the transaction, not the session, so it works through PgBouncer.
                connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('fanfold'))"))
            elif is_mysql:
                # DDL commits at once there, so the lock lasts until the connection is closed.
                connection.detach()
                connection.execute(text("DO GET_LOCK(CONCAT('fanfold', CRC32(DATABASE())), 3600)"))
            yield connection
    except exc.DBAPIError as error:
        if is_transient(error) and not is_from_demoted_server(error.orig or error):
            raise
        reason = str(error.orig).splitlines()[0]
        raise UsageError(
            f"Cannot set up Fanfold's tables in {database}: {reason}. {cure}"
        ) from None
