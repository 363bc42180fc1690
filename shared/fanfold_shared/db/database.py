"""An app's databases. None is opened before its first use."""

import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, event, exc

from fanfold_shared.db import orm_sessions, sessions
from fanfold_shared.db.engines import make_engine
from fanfold_shared.db.faults import is_transient
from fanfold_shared.db.given_engines import Location, resolve
from fanfold_shared.db.orm_sessions import SessionKind
from fanfold_shared.db.urls import shown
from fanfold_shared.model.errors import Unreachable, UsageError, unknown

AnyConnection = TypeVar("AnyConnection", bound=Connection)
_KEPT_FROM_HANDLERS = 4  # connections, for the lease, reads, claims and the leader's duties


class Database:
    given: Engine | None = None  # the application's engine, which opens the connections
    sessions: SessionKind | None = None  # the application's

    def __init__(self, url: URL, tag: str, pool_size: int) -> None:
        self.url = url
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.is_postgres = url.get_backend_name() == "postgresql"
        self.tag = tag
        self._pool_size = pool_size
        self._engine: Engine | None = None
        self._batch_places = threading.Semaphore(pool_size - _KEPT_FROM_HANDLERS)
        self._making = threading.Lock()
        # SQLite's own waiting polls, and lets one thread starve the rest. This lock queues them.
        self._writing = threading.Lock()
        self._borrowers: dict[Any, int] = {}  # the thread that has each SQLite connection
        # Its driver drops the interpreter's lock at every row, so threads that read at once crawl.
        self._reading = threading.RLock() if self.is_sqlite else nullcontext()

    def __str__(self) -> str:
        return shown(self.url)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            with self._making:
                self._engine = self._engine or self._make_engine()
        return self._engine

    def _make_engine(self) -> Engine:
        engine = make_engine(self.url, self.tag, self._pool_size, self.given)
        if self.sessions:
            engine.update_execution_options(**{orm_sessions.OPTION: self.sessions})
        if self.is_sqlite:
            lent = self._borrowers
            event.listen(
                engine, "checkout", lambda it, *_: lent.update({it: threading.get_ident()})
            )
            for returned in ("checkin", "detach", "close"):
                event.listen(engine, returned, lambda it, *_: lent.pop(it, None))
        return engine

    def connect(self) -> Connection:
        return self.connect_as(Connection)

    def connect_as(self, kind: Callable[[Engine], AnyConnection]) -> AnyConnection:
        try:
            return kind(self.engine)
        except exc.DBAPIError as error:
            raise self._unreachable(error.orig) from None

    def _unreachable(self, cause: BaseException | None) -> Unreachable:
        reason = str(cause).strip().splitlines()[0]
        return Unreachable(
            f"Cannot reach the database {self}: {reason}. Check its URL, and that it is up."
        )

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """A transaction that may write. On SQLite it holds the write lock from the start."""
        self.queue_to_write()
        try:
            with self.connect() as connection, connection.begin():
                self.lock_to_write(connection)
                yield connection
        finally:
            self.done_writing()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A connection on which each statement stands alone."""
        with self._reading, self.connect() as connection:
            if self.is_postgres:  # saves BEGIN and ROLLBACK; on MySQL the switch would cost more
                connection.execution_options(isolation_level="AUTOCOMMIT")
            yield connection

    def statement(self) -> AbstractContextManager[Connection]:
        """A connection for one write, in as few round trips as the database allows."""
        return self.reading() if self.is_postgres else self.transaction()

    def autocommitting(self) -> AbstractContextManager[Connection]:
        """A connection whose writes leave no lock behind, even if this process freezes."""
        if self.is_sqlite:
            return self.transaction()
        connection = self.connect()
        try:
            return connection.execution_options(isolation_level="AUTOCOMMIT")
        except self.engine.dialect.loaded_dbapi.Error as error:
            # On MySQL the switch is a round trip, whose failure SQLAlchemy passes on unwrapped.
            connection.invalidate()
            connection.close()
            raise self._unreachable(error) from None

    def answers(self) -> bool:
        try:
            with self.reading() as connection:
                connection.exec_driver_sql("SELECT 1")
        except (Unreachable, exc.SQLAlchemyError):
            return False
        return True

    def queue_to_write(self) -> None:
        if not self.is_sqlite:
            return
        me = threading.get_ident()
        if any(by == me and each.in_transaction for each, by in self._borrowers.copy().items()):
            raise UsageError(
                "SQLite has one writer, and this thread's open transaction is it. Commit first, or "
                "pass that connection (in a handler, ctx.db) to app.trigger as db=."
            )
        self._writing.acquire()

    def lock_to_write(self, connection: Connection) -> None:
        while self.is_sqlite:
            try:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                return
            except exc.OperationalError as error:
                if not is_transient(error):
                    raise

    def done_writing(self) -> None:
        if self.is_sqlite:
            self._writing.release()

    def queue_for_batch(self) -> None:
        """Wait for a place among the handlers, who may hold their connections for long."""
        self.queue_to_write()
        self._batch_places.acquire()

    def done_with_batch(self) -> None:
        self._batch_places.release()
        self.done_writing()

    def sever(self, connection: Connection) -> None:
        """End a transaction that another thread may be using, without waiting for that thread."""
        pooled = connection.connection
        driver_connection: Any = pooled.driver_connection
        pooled.detach()  # the pool gets its place back
        if self.is_sqlite:
            driver_connection.interrupt()
            driver_connection.rollback()
        elif self.is_postgres:
            driver_connection.cancel()
            _hang_up(driver_connection.fileno())
        else:
            _hang_up(driver_connection._sock.fileno())
            # MySQL goes on with a statement, and keeps its locks, when the client has gone.
            with self.reading() as other:
                sessions.kill(other, self.tag, driver_connection.thread_id())

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()


def _hang_up(descriptor: int) -> None:
    """Shut the socket, which unlike closing it is safe while another thread reads from it."""
    with socket.socket(fileno=os.dup(descriptor)) as line:
        line.shutdown(socket.SHUT_RDWR)


class Databases:
    """Fanfold's own database, under the name None, and the named ones."""

    sessions: SessionKind | None = None

    def __init__(
        self,
        own: Location,
        named: Mapping[str, Location],
        pool_size: int,
        sessions: SessionKind | None = None,
    ) -> None:
        self.tag = f"fanfold-{secrets.token_hex(6)}"
        self.sessions = sessions
        self._by_name: dict[str | None, Database] = {}
        made: dict[object, Database] = {}
        for name, location in [(None, own), *named.items()]:
            url, given = resolve(location)
            # Two engines with one URL may reach different data, but not in a file of SQLite.
            same = url if url.get_backend_name() == "sqlite" else given or url
            self._by_name[name] = each = made.setdefault(same, Database(url, self.tag, pool_size))
            each.given, each.sessions = each.given or given, sessions
        self.own = self._by_name[None]
        self.names = list(named)

    def __getitem__(self, name: str | None) -> Database:
        if name not in self._by_name:
            raise unknown("database", name, self.names)
        return self._by_name[name]

    def distinct(self) -> list[Database]:
        """Each database once, Fanfold's own first."""
        return list(dict.fromkeys(self._by_name.values()))

    def close(self) -> None:
        for database in self.distinct():
            database.close()
