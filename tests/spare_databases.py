"""Databases that one test after another uses, either empty or with Fanfold's tables and no rows.

Creating, migrating and dropping a database costs more than most tests do. A database is used again
only if its catalog, once the test's own tables are dropped, is just as it was at first.
"""

import shutil
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager

import sqlalchemy as sa

from fanfold_shared.db.database import Databases
from fanfold_shared.store import migrate
from tests import servers


def _migrate(url):
    with closing(Databases(url, {}, pool_size=5)) as databases:
        migrate.upgrade(databases.own)


class _Spare:
    def __init__(self, kind, migrated):
        with ExitStack() as stack:
            self.url = stack.enter_context(servers.empty_database(kind, None))
            if migrated:
                _migrate(self.url)
            self._engine = sa.create_engine(
                self.url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
            )
            with self._engine.connect() as connection:
                self._own = self._tables(connection)
                self._at_first = self._catalog(connection)
            self.drop = stack.pop_all().close

    def restore(self):
        """Whether it is as new again."""
        try:
            with self._engine.connect() as connection:
                self._end_other_sessions(connection)
                if added := self._tables(connection) - self._own:
                    connection.exec_driver_sql(f"DROP TABLE {', '.join(added)} CASCADE")
                if self._catalog(connection) != self._at_first:
                    return False
                self._empty(connection)
                return True
        except sa.exc.DBAPIError:
            return False

    def _tables(self, connection):
        quote = connection.dialect.identifier_preparer.quote
        return set(map(quote, connection.scalars(sa.text(self.TABLES))))

    def _catalog(self, connection):
        version = [f"SELECT * FROM {migrate.VERSION_TABLE}"] if self._own else []
        queries = [*self.CATALOG, *version]
        return [sorted(map(str, connection.exec_driver_sql(query))) for query in queries]


class _Postgres(_Spare):
    TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    CATALOG = (
        # Whatever is created has a row here, and what comes with the server has a lower number.
        "SELECT classid, objid, objsubid, refobjid FROM pg_depend WHERE objid >= 16384",
        "SELECT relname, relacl, reloptions, relrowsecurity, attname, atttypid, attnotnull "
        "FROM pg_class JOIN pg_attribute ON attrelid = oid WHERE oid >= 16384 AND attnum > 0",
        "SELECT nspname, nspacl FROM pg_namespace WHERE nspname !~ '^pg_'",
        "SELECT datacl, datconnlimit, setconfig FROM pg_database "
        "LEFT JOIN pg_db_role_setting ON setdatabase = oid WHERE datname = current_database()",
    )

    def _end_other_sessions(self, connection):
        connection.exec_driver_sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )

    def _empty(self, connection):
        used = connection.exec_driver_sql(
            f"{self.TABLES} AND tablename <> '{migrate.VERSION_TABLE}' "
            "AND pg_relation_size(to_regclass(tablename)) > 0"
        )
        if names := ", ".join(used.scalars()):
            connection.exec_driver_sql(f"TRUNCATE {names} RESTART IDENTITY CASCADE")


class _MariaDB(_Spare):
    TABLES = "SHOW TABLES"
    CATALOG = tuple(
        f"SELECT {columns} FROM information_schema.{view} WHERE {schema} = DATABASE()"
        for columns, view, schema in [
            ("table_name, column_name, column_type, is_nullable", "columns", "table_schema"),
            ("table_name, index_name, column_name", "statistics", "table_schema"),
            ("trigger_name", "triggers", "event_object_schema"),
            ("routine_name", "routines", "routine_schema"),
            ("default_collation_name", "schemata", "schema_name"),
        ]
    )

    def _end_other_sessions(self, connection):
        servers.end_mariadb_sessions(connection, self._engine.url.database)
        connection.exec_driver_sql("SET foreign_key_checks = 0")

    def _empty(self, connection):
        for name in self._own - {migrate.VERSION_TABLE}:
            connection.exec_driver_sql(f"DELETE FROM {name}")  # TRUNCATE makes a new file
        counted = connection.exec_driver_sql(
            "SELECT table_name FROM information_schema.tables "
            "WHERE table_schema = DATABASE() AND auto_increment > 1"
        )
        for name in counted.scalars().all():
            connection.exec_driver_sql(f"ALTER TABLE {name} AUTO_INCREMENT = 1")


class SpareDatabases:
    def __init__(self, folder):
        self._free = defaultdict(list)
        self._sqlite = folder / "migrated.db"
        _migrate(f"sqlite:///{self._sqlite}")

    @contextmanager
    def borrow(self, kind, folder, migrated):
        if kind == "sqlite":
            with servers.empty_database(kind, folder) as url:
                if migrated:
                    shutil.copy(self._sqlite, sa.make_url(url).database)
                yield url
            return
        free = self._free[kind, migrated]
        make = _Postgres if kind == "postgres" else _MariaDB
        spare = free.pop() if free else make(kind, migrated)
        try:
            yield spare.url
        finally:
            if spare.restore():
                free.append(spare)
            else:
                spare.drop()

    def close(self):
        for free in self._free.values():
            for spare in free:
                spare.drop()
