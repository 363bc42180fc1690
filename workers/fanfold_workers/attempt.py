"""One try at one batch: read its rows, call the handler, and commit its writes with the progress.

The batches of further small parents may follow it before the commit, as `shared_commits` allows.
It runs on the handler's thread, with a copy of the claim, and returns an `Outcome`.
"""

import math
import sys
import threading
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from dataclasses import dataclass, replace
from typing import NamedTuple

from fanfold_shared.db.database import Database
from fanfold_shared.model import counters
from fanfold_shared.model.errors import ClaimLost, OtherShape, UsageError
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.runtime.run_context import ONE_CALL
from fanfold_shared.runtime.run_logs import Lines
from fanfold_shared.sources import Page, Walk
from fanfold_shared.store.work import control, receipts, shards
from fanfold_shared.store.work.shards import Claim, Progress
from fanfold_workers import around
from fanfold_workers.batch import BatchControl
from fanfold_workers.context import Context
from fanfold_workers.failure import Failure, Interrupted, Stage
from fanfold_workers.shared_commits import PATIENCE_SECONDS, Handled
from fanfold_workers.sizing import SAMPLE_SECONDS, Timing
from fanfold_workers.sql.effects import Effects
from fanfold_workers.sql.transaction import SqlAlchemyTransaction
from fanfold_workers.unit_of_work import Conflict, GaveWay, Locks, UnitOfWork


@dataclass(frozen=True)
class Assignment:
    """What stays the same for all the attempts of one claim."""

    node: Node
    run: OpenRun
    walk: Walk
    writes_to: str | None
    effects: Effects
    is_stopping: Callable[[], bool]

    @classmethod
    def of(
        cls,
        node: Node,
        run: OpenRun,
        claim: Claim,
        effects: Effects,
        is_stopping: Callable[[], bool],
    ) -> "Assignment":
        row, writes_to = claim.row, run.job.options.writes_to
        if row.kind == "work":
            return cls(node, run, run.walk(run.source(claim)), writes_to, effects, is_stopping)
        is_wanted = row.kind in (*claim.settings.hooks, *(row.hooks or ())) and not row.home
        if is_wanted and not run.job.hooks[row.kind]:
            raise OtherShape(f"its code has no on_{row.kind} hook")
        writes_to = writes_to or run.hook_db(claim)
        return cls(node, run, run.walk(ONE_CALL), writes_to, effects, is_stopping)


class Offer(NamedTuple):
    rows: int
    booked: int | None = None  # under `rate=`, the most rows that the handler may get
    locks: Locks | None = None
    verdict: Exception | None = None  # to raise in place of calling the handler
    commit_seconds: float = 0  # what the last commit took, or 0 if this one may not be shared
    polls_for_locks: bool = False


class Outcome(NamedTuple):
    progress: Progress  # as far as it is known to have committed
    receipt: Database | None  # where this owner holds a receipt that is current
    is_last: bool = False  # the shard's range is done
    timing: Timing | None = None  # if a handler's batch has committed
    failure: Failure | None = None
    unbooked_rows: int = 0  # of a page that held more than was booked, and so was not handed out


class Attempt:
    def __init__(
        self, assignment: Assignment, claim: Claim, receipt: Database | None, offer: Offer
    ) -> None:
        self.offer = offer
        self.stage: Stage = "reading"
        self.batch: BatchControl | None = None
        self.handled = Handled()
        self.is_shared = False  # it has gone on past its first batch
        self.row_seconds: float | None = None  # of the last few rows, as last sampled
        deployment = assignment.node.deployment
        self._databases = databases = deployment.databases
        self.transaction: UnitOfWork = (deployment.unit_of_work or SqlAlchemyTransaction)(
            databases, assignment.writes_to, assignment.effects, offer.locks
        )
        self.transaction.footprint.polls_for_locks = offer.polls_for_locks
        self._assignment = assignment
        self._store = assignment.node.store
        self._claim = replace(claim)
        self._lines = Lines(assignment.node.logs, claim.row, "open")
        self._receipt = receipt
        self._db = assignment.writes_to
        self._may_have_committed = self._saw_stopping = False
        self._is_last_batch = False
        self._asked_for_locks = False  # with `lock=True`, others are to wait rather than it repeat
        self._gave_way: GaveWay | None = None
        self._began = time.monotonic()  # of the batch in hand, less earlier waits for a connection
        self.read_seconds = 0.0
        self._timing: Timing | None = None  # set when the handler is left
        self._sample: tuple[float, int] | None = None  # busy seconds, and the rows taken by then
        self._thread: int | None = None
        self._leaving_handler = threading.Lock()

    # On the handler's thread.

    def run(self) -> Outcome:
        return around.observed(self._assignment.run, self._claim, self._lines, self._run)

    def _run(self) -> Outcome:
        self._thread = threading.get_ident()
        try:
            try:
                outcome = self._read_and_handle()
            finally:
                self.transaction.close()
            if outcome.timing and self._receipt:
                shards.follow(self._store, self._claim)
            return outcome
        except BaseException as error:
            return self._failed(error)

    def _read_and_handle(self) -> Outcome:
        claim, transaction, booked = self._claim, self.transaction, self.offer.booked
        transaction.lock_first()
        with transaction.footprint.statement(is_own=True):
            page = self._assignment.walk.read(
                claim.progress.cursor, claim.upto, self.offer.rows, transaction
            )
        self.stage, self.read_seconds = "preparing", self.busy_for()
        self._asked_for_locks = transaction.is_open and not self.offer.locks
        if not page.items:
            return self._pass_over(page)
        if booked is not None and len(page.items) > booked:
            return Outcome(claim.progress, self._receipt, unbooked_rows=len(page.items))
        self._db = transaction.target_of(page.db)
        if not self._hold_receipt():
            return Outcome(claim.progress, self._receipt)
        self.batch = BatchControl(page)
        rows = self._handle(self.batch)
        while rows == len(page.items) and (following := self._batch_after(page)):
            page = following.page
            rows = self._handle(following) if page.items else 0
        began = time.monotonic()
        with transaction.footprint.statement(is_own=True):
            self._commit(page, rows)
        timing = self.handled.timing._replace(commit_seconds=time.monotonic() - began)
        is_last = page.is_last and rows == len(page.items)
        return Outcome(claim.progress, self._receipt, is_last, timing)

    def _batch_after(self, page: Page) -> BatchControl | None:
        """The next parent's, if it may share the commit. An empty one only moves the cursor."""
        transaction, handled = self.transaction, self.handled
        if not page.ends_parent or page.is_last or self._is_last_batch:
            return None
        room = handled.room(self.offer.rows, self.offer.commit_seconds)
        if not (room and transaction.may_be_shared):
            return None
        began = time.monotonic() - transaction.waited()
        self.stage, self.is_shared = "reading", True
        transaction.end_batch()
        page = self._assignment.walk.read_on(page, self._claim.upto, room, transaction)
        batch = BatchControl(page, handled.timing.rows)
        seconds = time.monotonic() - transaction.waited() - began
        fits = len(page.items) <= room and transaction.admit(batch, self._db, seconds)
        with self._leaving_handler:
            self.stage = "committing"
            if not fits or self._is_last_batch:
                return None
            self.batch = batch if page.items else None
            self._began, self.read_seconds, self._timing, self._sample = began, seconds, None, None
        return batch

    def _pass_over(self, page: Page) -> Outcome:
        """No handler is called, so the cursor moves in Fanfold's own database."""
        claim = self._claim
        if page.is_last:
            return Outcome(claim.progress, self._receipt, is_last=True)
        self.transaction.close()
        self._may_have_committed = True
        before = claim.progress
        progress = before._replace(cursor=page.position(0), checkpoints=before.checkpoints + 1)
        with self._store.statement() as connection:
            shards.checkpoint(connection, claim, progress)
        return Outcome(progress, None)

    def _hold_receipt(self) -> bool:
        """Take one where the batch commits, if needed. False if the page must be read again."""
        database = self._databases[self._db]
        if database is self._databases.own:
            self._receipt = None
        elif database is not self._receipt:
            assert self._db
            # The rows may have been read in the transaction, which must not wait for another.
            if was_open := self.transaction.is_open:
                self.transaction.close()
            shards.point_to_receipt(self._store, self._claim, self._db)
            self._claim.progress = receipts.take_over(database, self._claim)
            self._receipt = database
            return not was_open
        return True

    def _handle(self, batch: BatchControl) -> int:
        """Call the user's code, and return how many rows it did."""
        if self.offer.verdict:
            self.stage = "handling"
            raise self.offer.verdict
        self.transaction.begin_handling(batch, self._db, self.read_seconds)
        ctx = self._context(batch)
        self.stage = "handling"
        try:
            self._call_wrapped(batch, ctx)
            self.transaction.finish_handling()
        except Conflict:
            raise
        except Exception as error:
            self.transaction.explain_failure(error)
            if not self._saw_stopping:
                raise
        if self._saw_stopping:
            raise Interrupted
        if batch.is_left_open:
            raise UsageError(
                f"The handler of job {self._claim.row.job!r} left its first pass over the batch "
                "halfway, by break or return, so nobody can tell whether the last row was done. "
                "Let the loop end: Fanfold ends it early by itself. Use `continue` to skip a row."
            )
        rows = len(batch.for_handler)
        if not self._leave_handler("committing"):
            raise ClaimLost("the handler timed out")
        assert self._timing
        self.handled = self.handled.plus(self._timing)
        return rows

    def _context(self, batch: BatchControl) -> Context:
        claim, facts = self._claim, self._assignment.run.facts
        is_hook = claim.row.kind != "work"
        totals = control.totals_of(self._store, claim.row.run_id).counters if is_hook else None
        return Context(facts, claim, batch, self.transaction, self._db, self._is_stopping, totals)

    def _is_stopping(self) -> bool:
        self._saw_stopping |= self.stage == "revoked" or self._assignment.is_stopping()
        return self._saw_stopping

    def _call_wrapped(self, batch: BatchControl, ctx: Context) -> None:
        if not (wrappers := self._assignment.node.deployment.around_batch):
            return self._call(batch, ctx)

        def call() -> None:
            self._call(batch, ctx)
            self.transaction.flush()  # while the wrappers' tenant or span is still in force

        around.call(wrappers, ctx, call)

    def _call(self, batch: BatchControl, ctx: Context) -> None:
        job, kind = self._assignment.run.job, self._claim.row.kind
        if kind != "work":
            for hook in job.hooks[kind]:
                _require_done(hook(ctx))
        else:
            _require_done(job.handler(ctx) if job.is_plain else job.handler(batch.for_handler, ctx))

    def _commit(self, page: Page, rows: int) -> None:
        claim, transaction, before = self._claim, self.transaction, self._claim.progress
        progress = Progress(
            cursor=page.position(rows),
            done=before.done + (self.handled.timing.rows if claim.row.kind == "work" else 0),
            counters=counters.total(before.counters, transaction.tally.counters),
            checkpoints=before.checkpoints + 1,
        )
        names = self._assignment.run.counter_names
        if not names.issuperset(progress.counters):
            counters.check_names(names | progress.counters.keys())
            names.update(progress.counters)
        if self._receipt:
            shards.check_owned(self._store, claim)
        checkpoint = receipts.checkpoint if self._receipt else shards.checkpoint
        checkpoint(transaction.connection_on(self._db), claim, progress)
        self._may_have_committed = True
        transaction.commit()
        claim.progress = progress
        self._lines.end("committed")

    def _failed(self, error: BaseException) -> Outcome:
        error = self._gave_way or error
        fault = "lost_race" if isinstance(error, GaveWay) else self.transaction.classify(error)
        if fault == "transient" and not all(map(Database.answers, self._databases_in_use())):
            fault = "unreachable"
        how_far = self.stage, self.units, self.busy_for(), self._may_have_committed, self.is_shared
        failure = Failure(error, fault, *how_far)
        is_in_doubt = self._may_have_committed and fault != "refusal"
        self._lines.end("unknown" if is_in_doubt else "rolled_back", error)
        return Outcome(self._claim.progress, self._receipt, failure=failure)

    def _databases_in_use(self) -> set[Database]:
        if self.stage == "reading":  # which of them a source with several levels was at is unknown
            return set(self._databases.distinct())
        return {self._databases.own, self._databases[self._db]}

    def _leave_handler(self, stage: Stage) -> bool:
        """Decide the race between a handler's return and its timeout."""
        with self._leaving_handler:
            if self.stage != "handling" or not self.batch:
                return False
            sealed_at, seconds = self.batch.sealed_at, self.busy_for()
            sealed = time.monotonic() - sealed_at - self.transaction.waited() if sealed_at else 0
            self._timing = Timing(self.batch.rows, seconds, self.read_seconds, max(sealed, 0))
            self.stage = stage
            return True

    # For the threads that watch it.

    def busy_for(self) -> float:
        """Seconds spent reading and handling, without the waits for a connection."""
        if timing := self._timing:
            return timing.seconds
        return time.monotonic() - self._began - self.transaction.waited()

    def handling_for(self) -> float:
        return self.busy_for() - self.read_seconds

    @property
    def units(self) -> int:
        """How many rows or groups it has. If one was asked for, it cannot be made smaller."""
        batch = self.batch
        return min(batch.rows_before + batch.units, self.offer.rows) if batch else self.offer.rows

    def rows_taken(self) -> int:
        """The rows that the handler gets before the commit, even if it is cut short now."""
        batch = self.batch
        return batch.rows_before + batch.rows_taken() if batch else self.handled.timing.rows

    def last_batch(self) -> BatchControl | None:
        """Have it commit after the batch in hand, which is returned."""
        with self._leaving_handler:
            self._is_last_batch = True
            return self.batch

    def let_go_if_stuck(self) -> None:
        """Roll back earlier parents' batches, if a later call keeps their locks for long."""
        seconds = time.monotonic() - self._began - self.transaction.waited()
        has_earlier = self.stage == "reading" or bool(self.batch and self.batch.rows_before)
        if has_earlier and seconds > PATIENCE_SECONDS and self.transaction.blocks_others:
            self.let_go(GaveWay("A batch kept the locks of earlier parents for too long."))

    def let_go(self, why: GaveWay) -> None:
        """Roll back now, unless it is committing. The attempt ends when the handler does."""
        with self._leaving_handler:
            if self.stage in ("reading", "handling") and not self._gave_way:
                self._is_last_batch, self._gave_way = True, why
                if self.batch:  # first, or a loop that the rollback frees would run on
                    self.batch.abandon()
                self.transaction.revoke()

    def beyond_cutting_for(self) -> float:
        """For how long only a rollback could have ended it early. 0 if that would not be right."""
        batch = self.batch
        if not batch or self.stage != "handling" or self.units == 1 or self._asked_for_locks:
            return 0.0
        if batch.sealed_at:
            return time.monotonic() - batch.sealed_at
        return 0.0 if batch.is_left_open else math.inf

    def revoke(self, timeout: float) -> Outcome | None:
        """Roll back a handler that has run out of time, unless it has just returned."""
        if not (self.batch and self._leave_handler("revoked")):
            return None
        error = TimeoutError(f"The handler took longer than its timeout of {timeout:g} s.")
        error.add_note(f"It was at:\n{self.stack()}")
        self.transaction.revoke()
        self.batch.cut_short()
        return self._failed(error)

    def sample_pace(self, usual: float) -> None:
        """Measure the rows just behind the cursor. A batch's average would hide a slow cluster.

        `usual` is the time for a row in the run's latest batch.
        """
        batch, busy = self.batch, self.busy_for()
        if not batch or self.stage != "handling":
            return
        taken = batch.rows_taken()
        if not (began := batch.cuttable_since):
            # The wait is longer here, since the handler's own writes fall in it.
            if self.handling_for() >= 4 * SAMPLE_SECONDS:
                self.row_seconds = max(self.row_seconds or 0, busy / taken)
            return
        then, taken_then = self._sample or (max(busy - (time.monotonic() - began), 0), 1)
        if busy - then < 0.95 * SAMPLE_SECONDS:
            return
        if taken == taken_then:
            # The row in hand is slow: as slow as the others, or else at a guess half done.
            so_far = busy - then
            likely = max(so_far, usual) if 2 * usual > so_far else 2 * so_far
            self.row_seconds = max(self.row_seconds or 0, likely)
        else:
            self.row_seconds, self._sample = (busy - then) / (taken - taken_then), (busy, taken)

    def stack(self) -> str:
        """Where its thread is now, from the handler's frame on."""
        frame = sys._current_frames().get(self._thread or 0)
        frames = traceback.extract_stack(frame) if frame else []
        own = max((n for n, each in enumerate(frames) if each.filename == __file__), default=-1)
        return "".join(traceback.format_list(frames[own + 1 :]))


def recover_receipt(node: Node, claim: Claim) -> Outcome:
    """Before a claim's first attempt. An earlier owner's last batch may show only in a receipt."""
    if not claim.row.receipt_db:
        return Outcome(claim.progress, None)
    database = node.deployment.databases[claim.row.receipt_db]
    recovered = replace(claim)
    recovered.progress = receipts.recover(database, recovered)
    if recovered.has_moved:
        shards.follow(node.store, recovered)
    return Outcome(recovered.progress, database)


def _require_done(result: object) -> None:
    """A decorator can hide, when the job is defined, that a function is async or a generator."""
    if isinstance(result, Awaitable | Generator | AsyncGenerator):
        raise UsageError(
            f"The handler returned a {type(result).__name__}, and so has not done its work. "
            "Use an ordinary function, which may call asyncio.run()."
        )
