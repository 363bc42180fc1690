"""What every role needs of an app: its settings, databases and jobs."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from fanfold_shared.db.database import Databases
from fanfold_shared.db.given_engines import Location
from fanfold_shared.db.orm_sessions import SessionKind, lend_to
from fanfold_shared.model.alert import Alert
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.settings import Settings
from fanfold_shared.sources import Source
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import traffic
from fanfold_shared.transport.contract import Transport
from fanfold_shared.transport.local import LocalTransport

Wrapper = Callable[[Any], AbstractContextManager[object]]  # of a ctx
DEFAULT_DATABASE_URL = "sqlite:///fanfold.db"


class Deployment:
    def __init__(
        self,
        settings: Settings,
        databases: Mapping[str, Location],
        own: "Location | None" = None,
        sessions: SessionKind | None = None,
    ) -> None:
        """`own` is the engine, if there is one, behind the database's URL in the settings."""
        self.settings = settings
        own = own or settings.database_url or DEFAULT_DATABASE_URL
        self.databases = Databases(own, databases, settings.pool_size, sessions)
        self.jobs: dict[str, Job] = {}
        self.around_batch: list[Wrapper] = []  # outermost first
        if sessions and sessions.scoped:
            self.around_batch.append(lend_to(sessions.scoped))
        self.alert_hooks: list[Callable[[Alert], object]] = []
        # The class of a batch's transaction, where a framework has its own.
        self.unit_of_work: type[Any] | None = None
        # Called on a thread that has run user code, to close what a framework opened for it.
        self.clean_up: Callable[[], None] = lambda: None

    def check_databases(self, job: Job) -> None:
        """Raise if one that the job names does not answer, which a fleet would wait out."""
        over = job.options.over
        for name in {None, job.options.writes_to, over.db if isinstance(over, Source) else None}:
            self.databases[name].connect().close()

    def open_store(self, *, with_broker: bool = True) -> Store:
        """A store with a transport of its own, which the caller closes. Connects at first use."""

        def poll(lanes: Collection[str]) -> list[tuple[str, int]]:
            return [(shard.lane, shard.id) for shard in traffic.queued(store, lanes)]

        transport: Transport
        if self.settings.broker_url and with_broker:
            from fanfold_shared.transport.rabbit import RabbitTransport

            transport = RabbitTransport(self.settings.broker_url, self.settings.namespace)
        else:
            transport = LocalTransport(poll)
        store = Store(self.databases.own, self.settings.namespace, transport)
        return store
