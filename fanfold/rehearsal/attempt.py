"""The engine's attempt and transaction, up to the point where they would commit."""

import math
import time
from collections.abc import Callable
from contextvars import copy_context
from functools import cache, partial
from threading import Event
from typing import Any, NoReturn

from fanfold.rehearsal import rollback
from fanfold.rehearsal.changes import Findings, Observer
from fanfold.rehearsal.forecast import Spent
from fanfold_shared.db.database import Database
from fanfold_shared.sources import Page
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.attempt import Assignment, Attempt, Offer, Outcome
from fanfold_workers.batch import BatchControl
from fanfold_workers.giving_way import GLANCE_SECONDS, LockWatch
from fanfold_workers.handler_thread import HandlerThread
from fanfold_workers.sizing import Cost
from fanfold_workers.sql.guard import Guard
from fanfold_workers.sql.transaction import SqlAlchemyTransaction
from fanfold_workers.unit_of_work import GaveWay


class Uncommittable(SqlAlchemyTransaction):
    observer: Observer
    _release: rollback.Release | None = None

    def _open(self, database: Database) -> None:
        cpu = time.thread_time()
        super()._open(database)
        if connection := self._connection:
            try:
                self._release = rollback.forbid_commit(connection)
            except BaseException:
                self.revoke()  # a handler that swallowed the error must not get the connection
                raise
            self.observer.watch(connection)
        self.observer.cpu_seconds += time.thread_time() - cpu

    def _watch(self, batch: BatchControl, db: str | None, read_seconds: float) -> Guard:
        guard = super()._watch(batch, db, read_seconds)
        tell_guard = guard.note_unseen_sql

        def note_unseen_sql() -> None:
            tell_guard()
            assert self._connection
            self.observer.note_unseen_sql(self._connection)

        guard.note_unseen_sql = note_unseen_sql  # type: ignore[method-assign]
        return guard

    def check_as_a_commit_would(self) -> None:
        if self._connection and self._connection.dialect.name == "postgresql":
            self._connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")

    def commit(self) -> NoReturn:
        raise AssertionError("A dry run never commits.")

    def close(self) -> None:
        release, self._release = self._release, None
        if release and self._connection:
            try:
                release()
            except Exception:
                self.revoke()
        super().close()


@cache
def uncommittable(kind: Any) -> type[Uncommittable]:
    """Mixed with a framework's own class of transaction."""
    return type(Uncommittable.__name__, (Uncommittable, kind), {}) if kind else Uncommittable


class RehearsedAttempt(Attempt):
    transaction: Uncommittable

    def __init__(
        self, assignment: Assignment, claim: Claim, offer: Offer, findings: Findings
    ) -> None:
        super().__init__(assignment, claim, None, offer)
        self.observer = self.transaction.observer = Observer(findings)
        self.spent = Spent()
        self._cpu_before = 0.0

    def _read_and_handle(self) -> Outcome:
        self._began, self._cpu_before = time.monotonic(), time.thread_time()
        return super()._read_and_handle()

    def _hold_receipt(self) -> bool:
        return True

    def _pass_over(self, page: Page) -> Outcome:
        self.spent = self._spent(self.busy_for())
        return Outcome(self._claim.progress._replace(cursor=page.position(0)), None, page.is_last)

    def _commit(self, page: Page, rows: int) -> None:
        if self._gave_way:
            raise self._gave_way
        self.observer.finish_count()
        self.spent = self._spent(self.handled.timing.seconds)
        self.transaction.check_as_a_commit_would()
        self._claim.progress = self._claim.progress._replace(cursor=page.position(rows))

    def _spent(self, seconds: float) -> Spent:
        footprint, observer = self.transaction.footprint, self.observer
        seconds = max(seconds - observer.seconds, 0)
        cpu = min(time.thread_time() - self._cpu_before - observer.cpu_seconds, seconds)
        in_database = footprint.handler_seconds + footprint.own_seconds
        in_database -= max(observer.seconds - observer.cpu_seconds, 0)
        in_database = min(max(in_database, 0), seconds - cpu)
        is_only_writer = footprint.database and footprint.database.is_sqlite
        alone = max(footprint.locking_for() - observer.seconds, 0) if is_only_writer else 0
        round_trips = 1 + footprint.statements + observer.repeats
        return Spent(cpu, in_database, seconds - cpu - in_database, alone, round_trips)

    def beyond_cutting_for(self) -> float:
        """A dry run gives way to anyone, even with one row in hand."""
        return math.inf

    def watch_over(
        self, thread: HandlerThread, timeout: float, cut_after: float, watch: Callable[[], None]
    ) -> Outcome:
        """Run it on that thread. If `watch` raises, it is rolled back at once."""
        woken = Event()
        answer = thread.submit(partial(copy_context().run, self.run))
        answer.add_done_callback(lambda _: woken.set())
        locks = LockWatch(self, Cost(), woken.set)
        try:
            while True:
                woken.wait(GLANCE_SECONDS)
                woken.clear()
                if answer.done():
                    return answer.result()
                watch()
                locks.glance()
                if self.is_shared:
                    self.let_go_if_stuck()
                if self.batch and self.busy_for() > cut_after:
                    self.batch.cut_short()
                if self.handling_for() > timeout and (outcome := self.revoke(timeout)):
                    thread.dismiss()
                    return outcome
        except BaseException:
            self.let_go(GaveWay("The dry run was stopped."))
            raise
