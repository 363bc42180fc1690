"""Says which of an app's databases are replicas that lack what their primary has committed."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, text

from fanfold_shared.db.database import Database
from fanfold_shared.model.errors import UsageError

# How far a server has come in each log of changes, by the id of the server that writes that log.
Positions = Mapping[str, int]

_POSTGRES = text("""
    SELECT system_identifier::text, pg_last_wal_replay_lsn() - '0/0',
           CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_flush_lsn() - '0/0' END
    FROM pg_control_system()
""")
_MARIADB = text("SELECT @@server_id, @@gtid_binlog_state, @@gtid_slave_pos, @@read_only")
_MYSQL = text("SELECT @@server_uuid, @@global.gtid_executed, @@read_only")


class Server(NamedTuple):
    is_replica: bool
    written: Positions
    replayed: Positions


def lacks(replica: Database, written: Positions) -> bool:
    """Whether the replica has yet to replay some of what the primaries had written."""
    replayed = ask(replica).replayed
    if not (followed := replayed.keys() & written.keys()):
        raise UsageError(
            f"{replica} is a replica, and only its primary can tell whether it has all the rows "
            "of ctx.window. Name the primary too, in App(databases=...)."
        )
    return any(replayed[log] < written[log] for log in followed)


def ask(database: Database) -> Server:
    if database.is_sqlite:
        return Server(False, {}, {})
    with database.reading() as connection:
        if not database.is_postgres:
            return _ask_mysql(connection)
        cluster, replayed, written = connection.execute(_POSTGRES).one()
    if written is None:
        return Server(True, {}, {cluster: int(replayed)})
    return Server(False, {cluster: int(written)}, {})


def _ask_mysql(connection: Connection) -> Server:
    if getattr(connection.dialect, "is_mariadb", False):
        server, logged, applied, is_read_only = connection.execute(_MARIADB).one()
        # A transaction's id is domain-server-number.
        ids = (each.strip().split("-") for each in f"{applied},{logged}".split(",") if each)
        places = {(origin, domain): int(number) for domain, origin, number in ids}
    else:
        server, executed, is_read_only = connection.execute(_MYSQL).one()
        # Such as uuid:1-500:502, which is whole up to 500.
        sets = (each.strip().split(":") for each in executed.split(",") if each)
        places = {(origin, ""): int(first.split("-")[-1]) for origin, first, *_ in sets}
    own = {"-".join(log): place for log, place in places.items() if log[0] == str(server)}
    others = {"-".join(log): place for log, place in places.items() if log[0] != str(server)}
    if others and is_read_only not in (0, "OFF"):  # a promoted one has others' ids too
        return Server(True, {}, others)
    return Server(False, own, {})
