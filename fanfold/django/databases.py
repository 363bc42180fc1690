"""Fanfold's databases, from Django's DATABASES."""

import secrets
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from inspect import signature
from types import SimpleNamespace
from typing import Any

from django.db import connections
from django.db.backends.signals import connection_created
from django.db.utils import load_backend
from sqlalchemy import URL, Connection, Engine, event, func, select
from sqlalchemy.pool.base import _AdhocProxiedConnection

from fanfold.django import lending
from fanfold_shared.db import identity
from fanfold_shared.db.database import Database, Databases
from fanfold_shared.model.errors import UsageError, unknown

_DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql", "sqlite": "sqlite"}
# Of Django's arguments to the driver. Fanfold sets these itself, or for each statement.
_LEFT_OUT = {"context", "cursor_factory", "prepare_threshold", "application_name", "conv"}


def _vendor(settings: Mapping[str, Any]) -> str:
    return str(load_backend(settings["ENGINE"]).DatabaseWrapper.vendor)


def is_in_memory(settings: Mapping[str, Any]) -> bool:
    name = str(settings["NAME"])
    return _vendor(settings) == "sqlite" and (name == ":memory:" or "mode=memory" in name)


def _url(alias: str) -> URL:
    settings = connections.settings[alias]
    if (vendor := _vendor(settings)) not in _DRIVERS:
        raise UsageError(
            f"Fanfold runs on PostgreSQL, MariaDB, MySQL and SQLite, and DATABASES[{alias!r}] has "
            f"the ENGINE {settings['ENGINE']}."
        )
    if is_in_memory(settings):
        raise UsageError(
            f"DATABASES[{alias!r}] is SQLite in memory, which Fanfold's threads cannot share. "
            'For tests, name a file: "TEST": {"NAME": BASE_DIR / "test.sqlite3"}.'
        )
    if vendor == "sqlite":
        return URL.create("sqlite", database=str(settings["NAME"]))
    port = int(settings["PORT"]) if str(settings["PORT"]).isdigit() else None
    host = None if "/" in settings["HOST"] else settings["HOST"] or None
    user, name = settings["USER"] or None, settings["NAME"] or None
    return URL.create(_DRIVERS[vendor], user, None, host, port, name)


class DjangoDatabase(Database):
    """Its connections are opened and set up as Django's are, so that they can stand for those."""

    def __init__(self, alias: str, tag: str, pool_size: int) -> None:
        super().__init__(_url(alias), tag, pool_size)
        self.alias = alias

    def is_copy_of(self, other: "DjangoDatabase") -> bool:
        """Two aliases may lead to one database, and yet to different schemas in it."""
        return self is other or (identity.is_copy(self, other) and self._schemas == other._schemas)

    @cached_property
    def _schemas(self) -> object:
        with self.reading() as connection:
            return self.is_postgres and connection.scalar(select(func.current_schemas(False)))

    def _make_engine(self) -> Engine:
        engine = super()._make_engine()

        @event.listens_for(engine, "do_connect")
        def add_options(dialect: Any, record: Any, arguments: Any, options: dict[str, Any]) -> None:
            given = lending.wrapper_for(self.alias).get_connection_params()
            if not self.is_sqlite:
                options |= {name: each for name, each in given.items() if name not in _LEFT_OUT}
            if dialect.driver == "pymysql":
                known = signature(dialect.loaded_dbapi.connect).parameters
                for name in options.keys() - known:
                    raise UsageError(
                        f"Fanfold connects with PyMySQL, which lacks the option {name!r} of "
                        f"DATABASES[{self.alias!r}]. For TLS, give ssl={{'ca': PATH}}."
                    )

        @event.listens_for(engine, "connect")
        def set_up(driver_connection: Any, record: Any) -> None:
            connection = on_driver_connection(engine, driver_connection, record)
            with lending.lend(self.alias, lambda: nullcontext(connection)) as wrapper:
                wrapper.set_up(driver_connection)
                connection_created.send(sender=wrapper.backend, connection=wrapper)
            driver_connection.commit()

        return engine


def on_driver_connection(engine: Engine, driver_connection: Any, record: Any = None) -> Connection:
    """For statements on a connection that somebody else commits and closes."""
    record = record or SimpleNamespace(driver_connection=driver_connection)
    proxy = _AdhocProxiedConnection(driver_connection, record)
    return Connection(engine, proxy, _has_events=False, _allow_revalidate=False)


class DjangoDatabases(Databases):
    """Named by their aliases. Each is looked at only when used, so any ENGINE may be among them."""

    def __init__(self, own_alias: str, pool_size: int) -> None:
        self.tag = f"fanfold-{secrets.token_hex(6)}"
        self.names = list(connections)
        self._own_alias, self._pool_size = own_alias, pool_size
        self._by_alias: dict[str, DjangoDatabase] = {}

    @property
    def own(self) -> Database:  # type: ignore[override]
        return self[None]

    def close(self) -> None:
        for database in self._by_alias.values():
            database.close()

    def __getitem__(self, name: str | None) -> DjangoDatabase:
        alias = name or self._own_alias
        if alias not in self._by_alias:
            if alias not in self.names:
                raise unknown("database", alias, self.names)
            self._by_alias.setdefault(alias, DjangoDatabase(alias, self.tag, self._pool_size))
        return self._by_alias[alias]

    def usable(self) -> list[str]:
        settings = connections.settings
        return [
            alias
            for alias in self.names
            if _vendor(settings[alias]) in _DRIVERS and not is_in_memory(settings[alias])
        ]

    def distinct(self) -> list[Database]:
        return list(dict.fromkeys([self.own, *map(self.__getitem__, self.usable())]))
