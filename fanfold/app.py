"""The app: where jobs are defined, and runs are asked for."""

import atexit
import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel
from sqlalchemy import Connection, Engine

from fanfold.hosting import embedded
from fanfold.hosting.process import WORKER_THREADS
from fanfold.run import Promise, Run
from fanfold_shared.db.given_engines import Location, resolve
from fanfold_shared.db.orm_sessions import SessionKind
from fanfold_shared.model import actors
from fanfold_shared.model.alert import Alert
from fanfold_shared.model.durations import Duration
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.model.jobs import Behind, Handler, Job, params_as_json, require_ordinary
from fanfold_shared.model.retry import Retry
from fanfold_shared.model.rows import JobRow
from fanfold_shared.model.settings import load_settings
from fanfold_shared.runtime.deployment import Deployment
from fanfold_shared.schedules import After, Schedule
from fanfold_shared.schedules.slots import When
from fanfold_shared.sources import Source
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.scheduling import overrides, triggers
from fanfold_shared.store.work import control

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
    from sqlalchemy.orm import Session, scoped_session

    from fanfold.rehearsal.report import Rehearsal

Params = Mapping[str, Any] | BaseModel | None
Around = TypeVar("Around", bound=Callable[[Any], object])
AlertHook = TypeVar("AlertHook", bound=Callable[[Alert], object])


class TriggerOptions(TypedDict, total=False):
    key: str | None
    at: When | timedelta | None
    slot: When | None
    rerun: bool
    limit: int | None
    note: str | None


class RunOptions(TypedDict, total=False):
    slot: When | None
    rerun: bool
    limit: int | None
    note: str | None
    threads: int
    watch: Callable[[int], None]


class App:
    """Unset arguments come from FANFOLD_DATABASE_URL, FANFOLD_BROKER_URL and FANFOLD_NAMESPACE.

    With neither URL it uses the SQLite file `fanfold.db` and no broker. Nothing is connected to
    before its first use. An Engine may stand wherever a database's URL does. `session_factory`
    gives `ctx.session` its class and listeners, and the app its database if nothing else does.
    """

    def __init__(
        self,
        database_url: "Location | None" = None,
        broker_url: str | None = None,
        databases: Mapping[str, Location] | None = None,
        namespace: str | None = None,
        session_factory: Callable[..., object] | None = None,
    ) -> None:
        sessions = None if session_factory is None else SessionKind.of(session_factory)
        settings, own = load_settings(broker_url=broker_url, namespace=namespace), database_url
        if not (own or settings.database_url) and sessions:
            own = sessions.bind
        if own:
            settings.database_url = resolve(own)[0].render_as_string(hide_password=False)
        self.deployment = Deployment(settings, databases or {}, own, sessions)

    @functools.cached_property
    def store(self) -> Store:
        store = self.deployment.open_store()
        atexit.register(store.transport.flush, 2)  # a script may exit right after a trigger
        return store

    def engine(self, name: str | None = None) -> Engine:
        """The engine of a named database, or of Fanfold's own."""
        return self.deployment.databases[name].engine

    def close(self) -> None:
        """Close the app's connections. It opens new ones if it is used again."""
        if store := self.__dict__.pop("store", None):
            atexit.unregister(store.transport.flush)
            store.transport.flush(2)
            store.transport.close()
        self.deployment.databases.close()

    @overload
    def job(self, handler: Handler, /) -> Job: ...
    @overload
    def job(
        self,
        /,
        *,
        name: str | None = None,
        over: Source | Callable[[Any], Source] | None = None,
        schedule: Schedule | None = None,
        params: type[BaseModel] | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        queue: str = "default",
        concurrency: int | None = None,
        rate: float | None = None,
        batch_size: int | None = None,
        writes_to: str | None = None,
        behind: Behind | None = None,
        max_runs: int = 1,
        pause_after_failures: int | None = None,
        during: str | None = None,
        gentle: bool = True,
    ) -> Callable[[Handler], Job]: ...
    def job(self, handler: Handler | None = None, /, **options: Any) -> Any:
        """Define a job. With `over=` its handler is `fn(batch, ctx)`, and without it `fn(ctx)`."""

        def define(handler: Handler) -> Job:
            job = Job(handler, self, **options)
            if job.name in self.deployment.jobs:
                raise UsageError(f"Two jobs are named {job.name!r}. Give one another name=.")
            self.deployment.databases[job.options.writes_to]
            overrides.refuse_circle(job.name, _upstream_of(job), self._upstream_of)
            self.deployment.jobs[job.name] = job
            return job

        if handler is not None and not callable(handler):
            raise UsageError(f"@app.job takes options by name, as in @app.job(name={handler!r}).")
        return define if handler is None else define(handler)

    def _upstream_of(self, name: str) -> tuple[str, ...]:
        return _upstream_of(self.deployment.jobs[name]) if name in self.deployment.jobs else ()

    def on_alert(self, hook: AlertHook) -> AlertHook:
        """Have `hook(alert)` called for each alert, on the ticker that leads."""
        require_ordinary(hook, "on_alert")
        self.deployment.alert_hooks.append(hook)
        return hook

    def around_batch(self, wrapper: Around) -> Around:
        """Run each handler and hook at the one `yield` of the generator `wrapper(ctx)`."""
        if not inspect.isgeneratorfunction(inspect.unwrap(wrapper)):
            raise UsageError(
                "around_batch takes a generator function of ctx, with one `yield` where the "
                "handler is to run."
            )
        is_wrapped = not inspect.isgeneratorfunction(wrapper)  # by contextmanager already
        given: Any = wrapper
        self.deployment.around_batch.append(given if is_wrapped else contextmanager(given))
        return wrapper

    def get_run(self, run_id: int) -> Run:
        return Run(self.store, run_id)

    def get_job(self, name: str | Job) -> Job:
        name = name.name if isinstance(name, Job) else name
        if name not in self.deployment.jobs:
            raise unknown("job", name, self.deployment.jobs)
        return self.deployment.jobs[name]

    def job_row(self, name: str | Job) -> JobRow:
        """The job as the database has it. One that only this code has is stored first."""
        name = name.name if isinstance(name, Job) else name
        row = registry.find(self.store, name)
        if row is None and (job := self.deployment.jobs.get(name)):
            registry.register(self.store, {name: job.definition()})
        return row or registry.require(self.store, name, self.deployment.jobs)

    @overload
    def trigger(
        self,
        name: str | Job,
        params: Params = None,
        *,
        db: "Connection | Session | scoped_session[Any] | None" = None,
        **options: Unpack[TriggerOptions],
    ) -> Run: ...
    @overload
    def trigger(
        self,
        name: str | Job,
        params: Params = None,
        *,
        db: "AsyncConnection | AsyncSession | async_scoped_session[Any]",
        **options: Unpack[TriggerOptions],
    ) -> Awaitable[Run]: ...
    def trigger(
        self,
        name: str | Job,
        params: Params = None,
        *,
        key: str | None = None,
        at: When | timedelta | None = None,
        slot: When | None = None,
        rerun: bool = False,
        db: Any = None,
        limit: int | None = None,
        note: str | None = None,
    ) -> Run | Awaitable[Run]:
        """Hand a run to the fleet.

        The same `key` gives the same run. `at` delays its start. `slot` sets `scheduled_for`, and
        one that has run needs `rerun=True`; a date stands for the schedule's slot on that day, and
        text is read in the schedule's zone. With `db`, the run is stored in the caller's
        transaction and exists only if that commits. If `db` is async, await the result. The run
        pauses after about `limit` rows. `note` says why, for whoever reads its history.
        """
        name = name.name if isinstance(name, Job) else name
        job = self.deployment.jobs.get(name)
        request = triggers.Request(
            params=job.dump_params(params) if job else params_as_json(params),
            key=key,
            at=at,
            slot=slot,
            rerun=rerun,
            row_limit=limit,
            code=self.deployment.jobs,
            by=actors.current(note),
        )
        if db is None:
            run, notice = triggers.place(self.store, self.job_row(name), request)
            return Run(self.store, run.id, notice=notice)
        if inspect.iscoroutinefunction(getattr(db, "commit", None)):
            return self._trigger_awaited(db if hasattr(db, "run_sync") else db(), name, request)
        return self._trigger_within(db, name, request)

    async def _trigger_awaited(self, db: Any, name: str, request: triggers.Request) -> Run:
        import asyncio

        # Storing a new job can wait for a lock, whose holder may need the event loop to go on.
        if not await db.run_sync(lambda each: self._is_sqlites_writer(_connection_of(each))):
            await asyncio.to_thread(self.job_row, name)
        run: Run = await db.run_sync(self._trigger_within, name, request)
        return run

    def _is_sqlites_writer(self, connection: Connection) -> bool:
        triggers.check_database(self.store, connection)
        driver: Any = connection.connection.driver_connection
        return self.store.database.is_sqlite and driver.in_transaction

    def _trigger_within(self, db: Any, name: str, request: triggers.Request) -> Run:
        connection = _connection_of(db)
        row = self._job_row_within(connection, name)
        run, notice = triggers.trigger_within(self.store, connection, row, request)
        promise = Promise(name, run, connection.get_transaction())
        return Run(self.store, run.id, promise=promise, notice=notice)

    def _job_row_within(self, connection: Connection, name: str) -> JobRow:
        store, job = self.store, self.deployment.jobs.get(name)
        if not self._is_sqlites_writer(connection):
            return self.job_row(name)
        # The caller may be SQLite's one writer, for whom a write of ours would wait for ever.
        if not registry.is_set_up(store):
            raise UsageError(
                "Fanfold's tables cannot be created while db= holds SQLite's write lock. "
                "Run `fanfold migrate` first."
            )
        if job and not registry.read(connection, store.namespace, name):
            registry.add(connection, store.namespace, {name: job.definition()})
        row = registry.read(connection, store.namespace, name)
        return row or registry.require(store, name, self.deployment.jobs)

    @overload
    def run(
        self,
        name: str | Job,
        params: Params = None,
        *,
        dry_run: Literal[False] = False,
        **options: Unpack[RunOptions],
    ) -> Run: ...
    @overload
    def run(
        self,
        name: str | Job,
        params: Params = None,
        *,
        dry_run: Literal[True],
        **options: Unpack[RunOptions],
    ) -> "Rehearsal": ...
    def run(
        self,
        name: str | Job,
        params: Params = None,
        *,
        dry_run: bool = False,
        slot: When | None = None,
        rerun: bool = False,
        limit: int | None = None,
        note: str | None = None,
        threads: int = WORKER_THREADS,
        watch: Callable[[int], None] = lambda run_id: None,
    ) -> "Run | Rehearsal":
        """Do a run in this process, and return it when it has ended, failed or not.

        `slot`, `rerun`, `limit` and `note` are as for `trigger`. `watch` is called with the run's
        id about ten times a second. A dry run does a sample of `limit` rows, rolls it back, and
        returns a report. Its calls outside the database are real.
        """
        job = self.get_job(name)
        request = triggers.Request(
            params=job.dump_params(params),
            slot=slot,
            rerun=rerun,
            row_limit=limit,
            code=self.deployment.jobs,
            by=actors.current(note),
        )
        self.deployment.check_databases(job)
        if dry_run:
            from fanfold.rehearsal.whole import rehearse

            return rehearse(self.deployment, job, request, threads, lambda: watch(0))

        def begin(store: Store, job_id: int, node: str) -> int:
            row = registry.require(store, job.name)
            control.refuse_if_blocked(store, row)
            return triggers.trigger(store, row, replace(request, home=node))

        run_id = embedded.run_here(self.deployment, job, begin, threads=threads, watch=watch)
        return Run(self.store, run_id, functools.partial(self.finish_here, threads=threads))

    def finish_here(
        self,
        run_id: int,
        *,
        threads: int = WORKER_THREADS,
        watch: Callable[[int], None] = lambda run_id: None,
    ) -> Run:
        """Do the rest of a waiting or running run in this process."""

        def begin(store: Store, job_id: int, node: str) -> int:
            control.adopt(store, run_id, node)
            return run_id

        job = self.get_job(control.find(self.store, run_id).job)
        embedded.run_here(self.deployment, job, begin, threads=threads, watch=watch)
        return self.get_run(run_id)


def _upstream_of(job: Job) -> tuple[str, ...]:
    return job.options.schedule.jobs if isinstance(job.options.schedule, After) else ()


def _connection_of(db: "Connection | Session") -> Connection:
    if isinstance(db, Connection):
        return db
    from sqlalchemy.orm import Session, scoped_session

    if not isinstance(db, Session | scoped_session):
        raise UsageError(
            f"db= takes the SQLAlchemy Connection or Session of your transaction, not {db!r:.60}."
        )
    return db.connection()
