"""A clock that a test steps, with the real ticker behind it."""

import math
import sqlite3
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from typing import Any, Self

from sqlalchemy import event

from fanfold.app import App
from fanfold.hosting.process import Process
from fanfold.run import Run
from fanfold.testing import doubles, sandbox
from fanfold_dispatcher.ticker import CodeTicker, Ticker
from fanfold_shared.model.durations import Duration, to_seconds
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.rows import RunRow
from fanfold_shared.runtime.node import Node
from fanfold_shared.schedules import slots
from fanfold_shared.schedules.slots import When
from fanfold_shared.store import registry
from fanfold_shared.store.scheduling import backlog, firing
from fanfold_shared.store.work import settle

_JULIAN_DAY_OF_1970 = 2440587.5
_POLL_SECONDS = 0.003


class Clock:
    """Inside `with`, the app is on the test's databases and its time moves only when told to.

    A run takes no time on this clock, unless it waits for a file.
    """

    def __init__(
        self, app: App, start: When | None = None, databases: sandbox.Fixtures = None
    ) -> None:
        self._app = app
        self._fixtures = sandbox.urls_of(databases)
        given = slots.read_when(start or datetime.now(UTC), UTC, "start=")
        self._seconds = _whole_milliseconds(slots.start_of(given, UTC).timestamp())
        self._last_run_id = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            app = stack.enter_context(
                sandbox.sandboxed(self._app, self._fixtures, doubles.unhurried)
            )
            if not app.store.database.is_sqlite:
                raise UsageError(
                    "A Clock can set the time only of SQLite. Give the app's own database a SQLite "
                    "fixture; named databases may be of any kind."
                )
            event.listen(app.engine(), "connect", self._take_over_time)
            self._node = Node(app.deployment, app.store, app.deployment.jobs)
            self._node.join()
            self._tickers = Ticker(self._node), CodeTicker(self._node)
            self._fire()
            self._sandbox = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._sandbox.close()

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self._seconds, UTC)

    def advance(self, duration: Duration, *, work: bool = True) -> list[Run]:
        """Move on, stopping at each slot, and return the runs made since the last call.

        With `work=False` runs start and do not end, as if their handlers were that slow.
        """
        end = self._after(duration)
        with ExitStack() as stack:
            workers = stack.enter_context(self._workers()).node if work else None
            while True:
                self._fire_and_work(workers)
                if self._seconds >= end:
                    break
                self._seconds = self._next_stop(end)
        made = backlog.history(self._app.store, after=self._last_run_id)
        self._last_run_id = made[-1].id if made else self._last_run_id
        return [self._app.get_run(run.id) for run in made]

    def jump(self, duration: Duration) -> None:
        """Move on with nothing firing, as if the whole fleet were down."""
        self._seconds = self._after(duration)

    def runs(self, job: Job | str | None = None) -> list[Run]:
        """The runs so far, of one job or of all, with the records of skipped slots."""
        name = self._app.get_job(job).name if job else None
        found = (self._app.get_run(run.id) for run in backlog.history(self._app.store))
        return [run for run in found if name in (None, run.job)]

    def _after(self, duration: Duration) -> float:
        seconds = to_seconds(duration, "A step of the clock", allow_zero=True)
        return _whole_milliseconds(self._seconds + seconds)

    def _take_over_time(self, connection: sqlite3.Connection, record: object) -> None:
        def julianday(moment: Any) -> Any:
            if moment == "now":
                return _JULIAN_DAY_OF_1970 + self._seconds / 86_400
            with closing(sqlite3.connect(":memory:")) as plain:
                return plain.execute("SELECT julianday(?)", (moment,)).fetchone()[0]

        connection.create_function("julianday", 1, julianday)

    def _fire(self) -> None:
        while min(ticker.one_pass() for ticker in self._tickers) == 0:
            pass

    def _next_stop(self, end: float) -> float:
        store = self._app.store
        times = [row.due_at or 0 for row in firing.due(store, end - self._seconds)]
        times += [run.start_at for run in backlog.history(store, states=["waiting"])]
        stop = min([end, *(each for each in times if each > self._seconds)])
        return max(_whole_milliseconds(stop), _whole_milliseconds(self._seconds + 0.001))

    def _workers(self) -> Process:
        queues = {registry.settings_of(row).queue for row in registry.listed(self._app.store)}
        queues |= {job.options.queue for job in self._app.deployment.jobs.values()}
        return Process(self._app.deployment).add_planner(1).add_worker(1, queues)

    def _fire_and_work(self, workers: Node | None) -> None:
        """The end of a run may fire another, so go round until a round changes nothing."""
        while True:
            before = self._unfinished() if workers else []
            self._fire()
            if not workers:
                return
            self._work(workers)
            if self._unfinished() == before:
                return

    def _unfinished(self) -> list[RunRow]:
        return backlog.history(self._app.store, states=["waiting", "running"])

    def _work(self, workers: Node) -> None:
        """See the runs that can go through to their end."""
        store = workers.store
        if self._unfinished():
            workers.join()  # its lease has not kept up with the clock
        while True:
            # No sweeper runs. One run of each job is enough, since its end starts the next.
            due = [run for run in self._unfinished() if run.start_at <= self._seconds]
            for run in {(run.job_id, run.state): run for run in reversed(due)}.values():
                settle.settle(store, run.job_id, run.id)
            if not backlog.can_move(store):
                return
            time.sleep(_POLL_SECONDS)


def _whole_milliseconds(seconds: float) -> float:
    """Rounded up to what SQLite's clock can show."""
    return math.ceil(round(seconds * 1000, 2)) / 1000
