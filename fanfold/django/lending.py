"""Puts one of Fanfold's connections in the place of `django.db.connections[alias]`, for a while.

So Django's statements are in the batch's transaction, and no second connection is opened.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from django.conf import settings
from django.db import connections, transaction
from django.db.utils import load_backend
from sqlalchemy import Connection

from fanfold.django.cursor import Connect, Cursor
from fanfold_shared.model.errors import ClaimLost

Check = Callable[[str], bool]
_idle = threading.local()  # wrappers are used again, since each asks the server for its features


class Lent:
    """Mixed into the backend's DatabaseWrapper. To Django it is inside an `atomic` block."""

    pool = None
    isolation_level = None  # Fanfold's connections are READ COMMITTED, which the guard needs
    backend: Any
    vendor: str

    def begin(self: Any, connect: Connect, is_needed: Check) -> None:
        self.borrow, self.is_needed = connect, is_needed
        self.in_atomic_block, self.needs_rollback, self.rollback_exc = True, False, None
        self.atomic_blocks = [transaction.atomic(self.alias)]
        for left in (self.savepoint_ids, self.run_on_commit, self.execute_wrappers):
            left.clear()
        self.queries_log.clear()

    def set_up(self: Any, driver_connection: Any) -> None:
        """What Django does to a new connection."""
        if self.vendor == "postgresql":
            from fanfold.django import postgres

            postgres.adapt(driver_connection, settings.USE_TZ, self.timezone)
        elif self.vendor == "sqlite":
            from django.db.backends.sqlite3._functions import register

            register(driver_connection)
            for command in ("PRAGMA foreign_keys = ON", *self.init_commands):
                driver_connection.execute(command)
        self.isolation_level = None
        self.in_atomic_block = False
        self.init_connection_state()

    @property
    def connection(self: Any) -> Any:
        """The driver's own. Django only looks at it, and anyone else may run anything on it."""
        return self._driver_connection(sys._getframe(1).f_globals["__name__"].startswith("django."))

    @connection.setter
    def connection(self, _: None) -> None:
        pass

    def _driver_connection(self: Any, is_trusted: bool) -> Any:
        if not is_trusted:
            self.is_needed("CALL")
        with self.borrow() as connection:
            # The first bypasses BatchConnection, which would tell the guard of unseen SQL.
            pooled = Connection.connection.fget(connection) if is_trusted else connection.connection  # type: ignore[attr-defined]
            return pooled.dbapi_connection

    def native_cursor(self: Any) -> Any:
        connection = self._driver_connection(is_trusted=False)
        if self.vendor == "postgresql":
            return self.get_connection_params()["cursor_factory"](connection)
        return connection.cursor()

    def create_cursor(self, name: str | None = None) -> Cursor:
        return Cursor(self)

    # The connection is Fanfold's to open, check and close.

    def ensure_connection(self) -> None:
        pass

    close = close_if_health_check_failed = close_if_unusable_or_obsolete = ensure_connection

    def is_usable(self) -> bool:
        return True


def _too_late(*_: Any) -> NoReturn:
    raise ClaimLost("this batch is over, and its connection with it")


@cache
def _lent_class(engine: str) -> type[Any]:
    backend = load_backend(engine).DatabaseWrapper
    return type(backend.__name__, (Lent, backend), {"backend": backend})


def _idle_wrappers(alias: str) -> list[Any]:
    idle: list[Any] = vars(_idle).setdefault(alias, [])
    if idle and idle[-1].settings_dict is not connections.settings[alias]:
        idle.clear()
    if not idle:
        given = connections.settings[alias]
        idle.append(_lent_class(given["ENGINE"])(given, alias))
    return idle


def wrapper_for(alias: str) -> Any:
    """The one that this thread's next `lend` will use."""
    return _idle_wrappers(alias)[-1]


@contextmanager
def lend(alias: str, connect: Connect, is_needed: Check = bool) -> Iterator[Any]:
    """`connect` is called for each statement whose SQL `is_needed`."""
    wrapper = _idle_wrappers(alias).pop()
    wrapper.begin(connect, is_needed)
    before = [each for each in connections.all(initialized_only=True) if each.alias == alias]
    connections[alias] = wrapper
    try:
        yield wrapper
    finally:
        if before:
            connections[alias] = before[0]
        else:
            del connections[alias]
        wrapper.borrow = wrapper.is_needed = _too_late
        vars(_idle)[alias].append(wrapper)
