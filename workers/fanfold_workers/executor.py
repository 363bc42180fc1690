"""One batch: read its rows, call the handler, and commit its writes together with the progress."""

import sys
import threading
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Literal

from fanfold_shared.db.database import Database
from fanfold_shared.model import counters
from fanfold_shared.model.errors import ClaimLost, OtherShape, UsageError
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import ONE_CALL, OpenRun
from fanfold_shared.sources import Page
from fanfold_shared.store.work import control, receipts, shards
from fanfold_shared.store.work.shards import Claim, Progress
from fanfold_workers.batch import BatchControl
from fanfold_workers.context import Context
from fanfold_workers.effects import Effects
from fanfold_workers.guard import Conflict, Locks
from fanfold_workers.transaction import SqlAlchemyTransaction


class Interrupted(Exception):
    """The handler saw `ctx.stopping`, so it may have left work undone."""


class Step:
    """One batch on its way, as the slot that watches over it sees it."""

    def __init__(
        self, offered: int, booked: int | None, transaction: SqlAlchemyTransaction
    ) -> None:
        self.offered = offered
        self.booked = booked  # under `rate=`
        self.unbooked_rows = 0  # of a page that held more, and so was not handed out
        self.transaction = transaction
        self.stage: Literal["reading", "handling", "committing", "revoked"] = "reading"
        self.reading: BatchControl | None = None
        self.error: BaseException | None = None
        self.verdict: Exception | None = None  # to raise in place of calling the handler
        self.has_read = False
        self.may_have_committed = False
        self.is_over = False
        self.is_last = False  # it committed the end of the range
        self.began = time.monotonic()
        self.sealed_for = 0.0  # the part of the handler's time in which no cut was possible
        self.read_seconds = 0.0
        self.thread: int | None = None
        self._busy = 0.0
        self._changing = threading.Lock()

    def busy_for(self) -> float:
        """Seconds spent reading and handling, without the waits for a connection."""
        return self._busy or time.monotonic() - self.began - self.transaction.waited()

    def stack(self) -> str:
        """Where its thread is now, from the handler's frame on."""
        frame = sys._current_frames().get(self.thread or 0)
        frames = traceback.extract_stack(frame) if frame else []
        own = max((n for n, each in enumerate(frames) if each.filename == __file__), default=-1)
        return "".join(traceback.format_list(frames[own + 1 :]))

    def forget_error(self) -> None:
        """Its frames hold the rows in a cycle, which would wait for the garbage collector."""
        error, self.error = self.error, None
        traceback.clear_frames(error.__traceback__ if error else None)

    def leave_handler(self, stage: Literal["committing", "revoked"]) -> bool:
        """Decide the race between a handler's return and its timeout."""
        with self._changing:
            if self.stage != "handling":
                return False
            self._busy, self.stage = self.busy_for(), stage
            if self.reading and (sealed_at := self.reading.sealed_at):
                self.sealed_for = max(time.monotonic() - sealed_at - self.transaction.waited(), 0)
            return True


class Executor:
    """Does the batches of one claim, one after another."""

    def __init__(
        self, node: Node, run: OpenRun, claim: Claim, is_stopping: Callable[[], bool]
    ) -> None:
        self._node = node
        self._run = run
        self._claim = claim
        self._is_stopping = is_stopping
        self._databases = node.deployment.databases
        self._receipt: Database | None = None  # where this owner holds a receipt that is current
        self._effects = Effects()
        self.locks: Locks | None = None
        self._is_hook = claim.row.kind != "work"
        self._writes_to = run.job.options.writes_to
        if self._is_hook:
            known = (*claim.settings.hooks, *(claim.row.hooks or ()))
            is_wanted = claim.row.kind in known and not claim.row.home
            if is_wanted and not run.job.hooks[claim.row.kind]:
                raise OtherShape(f"its code has no on_{claim.row.kind} hook")
            self._writes_to = self._writes_to or run.hook_db(claim)
        self.walk = run.walk(ONE_CALL if self._is_hook else run.source(claim))
        if claim.row.receipt_db:
            self._take_receipt(claim.row.receipt_db)
            if claim.has_moved:
                shards.follow(node.store, claim)

    def new_step(self, offered: int, booked: int | None = None) -> Step:
        return Step(
            offered,
            booked,
            SqlAlchemyTransaction(self._databases, self._writes_to, self._effects, self.locks),
        )

    def execute(self, step: Step) -> None:
        step.thread = threading.get_ident()
        try:
            try:
                committed = self._execute(step)
            finally:
                step.transaction.close()
            if committed and self._receipt:
                shards.follow(self._node.store, self._claim)
        except BaseException as error:
            if step.stage != "revoked":
                step.error = error

    def _execute(self, step: Step) -> bool:
        claim, transaction = self._claim, step.transaction
        transaction.lock_first()
        page = self.walk.read(claim.progress.cursor, claim.upto, step.offered, transaction)
        step.has_read, step.read_seconds = True, step.busy_for()
        if not page.items and page.is_last:
            step.is_last = True
            return False
        if step.booked is not None and len(page.items) > step.booked:
            step.unbooked_rows = len(page.items)
            return False
        db = transaction.target_of(page.db)
        if self._databases[db] is self._databases.own:
            self._receipt = None
        elif self._databases[db] is not self._receipt:
            assert db
            # The rows may have been read in the transaction, which must not wait for another.
            read_again = transaction.is_open
            if read_again:
                transaction.close()
            shards.point_to_receipt(self._node.store, claim, db)
            self._take_receipt(db)
            if read_again:
                return False
        rows = self._handle(step, page, db) if page.items else 0
        before = claim.progress
        progress = Progress(
            cursor=page.position(rows),
            done=before.done + (0 if self._is_hook else rows),
            counters=counters.total(before.counters, transaction.tally.counters),
            checkpoints=before.checkpoints + 1,
        )
        self._run.counter_names.update(progress.counters)
        counters.check_names(self._run.counter_names.copy())
        if self._receipt:
            shards.check_owned(self._node.store, claim)
        checkpoint = receipts.checkpoint if self._receipt else shards.checkpoint
        checkpoint(transaction.connection_on(db), claim, progress)
        step.may_have_committed = True
        transaction.commit()
        claim.progress = progress
        if transaction.has_changed_parents:
            self.walk.forget_parents()
        step.is_last = page.is_last and rows == len(page.items)
        return True

    def _handle(self, step: Step, page: Page, db: str | None) -> int:
        """Call the user's code, and return how many rows it did."""
        claim, job = self._claim, self._run.job
        saw_stopping = False

        def is_stopping() -> bool:
            nonlocal saw_stopping
            saw_stopping = saw_stopping or step.stage == "revoked" or self._is_stopping()
            return saw_stopping

        totals = control.totals_of(self._node.store, claim.row.run_id) if self._is_hook else None
        step.reading = reading = BatchControl(page)
        ctx = Context(
            self._run.facts,
            claim,
            reading,
            step.transaction,
            db,
            is_stopping,
            totals.counters if totals else None,
        )
        if step.verdict:
            raise step.verdict
        step.transaction.begin_handling(reading, db, step.read_seconds)
        step.stage = "handling"
        try:
            if self._is_hook:
                for hook in job.hooks[claim.row.kind]:
                    _require_done(hook(ctx))
            elif job.is_plain:
                _require_done(job.handler(ctx))
            else:
                _require_done(job.handler(reading.batch, ctx))
            step.transaction.finish_handling()
        except Conflict:
            raise
        except Exception as error:
            step.transaction.explain_failure(error)
            if not saw_stopping:
                raise
        if saw_stopping:
            raise Interrupted
        if reading.is_left_open:
            raise UsageError(
                f"The handler of job {job.name!r} left its first pass over the batch halfway, by "
                "break or return, so nobody can tell whether the last row was done. Let the loop "
                "end: Fanfold ends it early by itself. Use `continue` to skip a row."
            )
        if not step.leave_handler("committing"):
            raise ClaimLost("the handler timed out")
        return len(reading.batch)

    def _take_receipt(self, db: str) -> None:
        database = self._databases[db]
        receipts.take_over(database, self._claim)
        self._receipt = database


def _require_done(result: object) -> None:
    """A decorator can hide, when the job is defined, that a function is async or a generator."""
    if isinstance(result, Awaitable | Generator | AsyncGenerator):
        raise UsageError(
            f"The handler returned a {type(result).__name__}, and so has not done its work. "
            "Use an ordinary function, which may call asyncio.run()."
        )
