"""The handle that every store function takes, and its transaction."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

from sqlalchemy import Connection, Row, Update, bindparam, select

from fanfold_shared.db.clock import NOW
from fanfold_shared.db.database import Database
from fanfold_shared.store import migrate
from fanfold_shared.store.schema import nodes
from fanfold_shared.transport.contract import Transport

Record = Row[*tuple[Any, ...]]

# The topics of notifications, which every process gets.
IDLE = "idle"  # threads have nothing to do
REVISED = "revised"  # a run was paused, cancelled or given other limits
ENDED = "ended"  # a run that has a home got its final state
RESIGNED = "resigned"  # the leader has given up its lease
NODES = "nodes"  # a process came or went
WAKE = "wake"  # something falls due sooner than the leader expects

# A process that has not renewed its lease for this long is taken for frozen.
LEASE_SECONDS = 20.0
_FLEET_CACHE_SECONDS = 1.0
_LIVE_NODES = select(nodes.c.id, nodes.c.lanes).where(
    nodes.c.namespace == bindparam("namespace"), nodes.c.seen_at > NOW - LEASE_SECONDS
)


class Fleet(NamedTuple):
    """The live processes' threads, by node and lane."""

    lanes: dict[str, dict[str, int]]

    def threads(self, lane: str) -> int:
        return sum(served.get(lane, 0) for served in self.lanes.values())

    def serving(self, lane: str) -> list[str]:
        return sorted(node for node, served in self.lanes.items() if lane in served)


class Written(Protocol):
    @property
    def rowcount(self) -> int: ...


class Executes(Protocol):
    """All that a checkpoint needs of the transaction that holds a handler's writes."""

    def execute(self, statement: Update, parameters: dict[str, Any], /) -> Written: ...


class Change:
    """A transaction, and the messages to send once it has committed."""

    def __init__(self, store: "Store", connection: Connection) -> None:
        self.store = store
        self.connection = connection
        self.execute = connection.execute
        self.messages: defaultdict[str, list[int]] = defaultdict(list)  # shard ids by lane
        self.notifications: set[str] = set()


@contextmanager
def _ended_if_idle(connection: Connection) -> Iterator[None]:
    """Have MySQL end the transaction if this process is suspended in it, with a job locked."""
    connection.exec_driver_sql(
        f"SET @fanfold_wait = @@wait_timeout, SESSION wait_timeout = {LEASE_SECONDS:.0f}"
    )
    try:
        yield
        connection.commit()
    finally:
        try:  # through the driver, so that no new transaction begins
            connection.connection.cursor().execute("SET SESSION wait_timeout = @fanfold_wait")
        except Exception:
            connection.invalidate()


class Store:
    def __init__(self, database: Database, namespace: str, transport: Transport) -> None:
        self.database = database
        self.namespace = namespace
        self.transport = transport
        self.has_lease = False  # if so, the sweeper ends its transactions when it freezes
        self._has_tables = False
        self._setting_up = threading.Lock()
        self._fleet = Fleet({})
        self._fleet_expires = 0.0

    def ensure_tables(self) -> None:
        if not self._has_tables:
            with self._setting_up:
                if not self._has_tables:
                    migrate.ensure(self.database)
                    self._has_tables = True

    def reading(self) -> AbstractContextManager[Connection]:
        self.ensure_tables()
        return self.database.reading()

    def statement(self) -> AbstractContextManager[Connection]:
        self.ensure_tables()
        return self.database.statement()

    @contextmanager
    def change(self) -> Iterator[Change]:
        self.ensure_tables()
        is_mysql = not (self.database.is_postgres or self.database.is_sqlite)
        # On PostgreSQL, `registry.lock` sets such a limit at no cost.
        limit = _ended_if_idle if is_mysql and not self.has_lease else nullcontext
        with self.database.transaction() as connection, limit(connection):
            change = Change(self, connection)
            yield change
        for lane, shard_ids in change.messages.items():
            self.transport.publish(lane, shard_ids)
        for topic in change.notifications:
            self.transport.notify(topic)

    def now(self) -> float:
        with self.reading() as connection:
            return connection.execute(select(NOW)).scalar_one()

    def fleet(self, connection: Connection | None = None) -> Fleet:
        """A recent view of the fleet. If it is stale, work is only shared out less evenly."""
        if time.monotonic() >= self._fleet_expires:
            if connection is None:
                with self.reading() as own:
                    return self.fleet(own)
            live = connection.execute(_LIVE_NODES, {"namespace": self.namespace})
            self._fleet = Fleet({node.id: node.lanes for node in live})
            self._fleet_expires = time.monotonic() + _FLEET_CACHE_SECONDS
        return self._fleet

    def forget_fleet(self) -> None:
        self._fleet_expires = 0.0
