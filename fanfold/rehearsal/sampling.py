"""Does the first rows of each stretch of a source, batch by batch, and notes what came of them."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from fanfold.rehearsal.attempt import RehearsedAttempt
from fanfold.rehearsal.changes import Findings
from fanfold.rehearsal.forecast import Measured
from fanfold.rehearsal.report import RowError
from fanfold_shared.model import counters, limits
from fanfold_shared.model.error_text import report_of, traceback_for_log
from fanfold_shared.model.errors import Postponed
from fanfold_shared.model.retry import Retry
from fanfold_shared.sources import Position
from fanfold_shared.sources.calls import NeedsCalls
from fanfold_shared.store.work.shards import Claim
from fanfold_workers import endings, failure
from fanfold_workers.attempt import Assignment, Offer, Outcome
from fanfold_workers.endings import Culprit
from fanfold_workers.failure import Failure
from fanfold_workers.handler_thread import HandlerThread
from fanfold_workers.sizing import BATCH_SECONDS
from fanfold_workers.unit_of_work import Conflict, GaveWay, Locks

if TYPE_CHECKING:
    from fanfold.rehearsal.calling import Calling

MOST_ERRORS = 20
_LONGEST_BATCH_SECONDS = 2.0  # if its rows turn out to take all of the last one's time
_WARM_UP = (1, 4)  # rows of the first batches, which connect and compile, and so are not timed
_SHARED_COMMIT_SECONDS = 0.002
_MOST_REPEATS = 5  # of a batch that no row is to blame for


class Stopped(Exception):
    """The sample ends early, for the reason given. What it has found so far stands."""


class Sampler:
    def __init__(
        self, assignment: Assignment, claim: Claim, findings: Findings, watch: Callable[[], None]
    ) -> None:
        self.stretches: list[list[Measured]] = []
        self.untimed: list[Measured] = []  # the batches that warmed up
        self.calling: Calling | None = None
        self._assignment, self._claim = assignment, claim
        self._findings, self._report, self._watch = findings, findings.report, watch
        self._job = assignment.run.job
        self._thread = HandlerThread()
        self._search: failure.Search | None = None
        self._locks: Locks | None = None
        self._repeats = 0
        self._shares_commits = True
        self._has_ended = self._has_let_go = False
        self._next_row_at = 0.0  # under `rate=`

    @property
    def rows_tried(self) -> int:
        return self._report.items_done + self._report.items_failed

    def close(self) -> None:
        if self.calling:
            self.calling.close()
        self._thread.submit(self._assignment.node.deployment.clean_up)
        self._thread.dismiss()

    def do(self, after: Position, upto: Position, rows: int, seconds: float) -> bool:
        """Up to `rows` rows of the range, for about `seconds`. True if that was all of it."""
        claim, last = self._claim, self.rows_tried + rows
        claim.progress, claim.upto = claim.progress._replace(cursor=after), upto
        self._has_ended, self._search, ends_at = False, None, time.monotonic() + seconds
        timed: list[Measured] = []
        warm_up = [] if self.stretches else list(_WARM_UP[: max(rows // sum(_WARM_UP), 1)])
        self.stretches.append(timed)
        size = 1
        while not self._has_ended and self.rows_tried < last:
            is_late = time.monotonic() > ends_at and not (
                self.calling and self.calling.has_rows_in_hand
            )
            if is_late and (len(timed) > 1 or time.monotonic() > ends_at + 2 * seconds):
                break
            offer = min(warm_up[0] if warm_up else size, last - self.rows_tried)
            self._wait_for_rate(seconds)
            began = time.monotonic()
            if not (measured := self._do_batch(offer)):
                continue
            if warm_up and measured.rows:
                del warm_up[0]
                self.untimed.append(measured)
            elif timed or measured.rows:
                timed.append(measured)
                fitting = measured.rows * _LONGEST_BATCH_SECONDS / (time.monotonic() - began)
                size = max(int(fitting), 3, size if measured.is_full else 0)
        if self.calling:
            self.calling.read_again(claim.progress.cursor)
        return self._has_ended and not self._has_let_go

    def _wait_for_rate(self, patience: float) -> None:
        if self._next_row_at - time.monotonic() > patience:
            raise Stopped("The sample is small, since it keeps to the job's rate.")
        self._watch()
        while (left := self._next_row_at - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))
            self._watch()

    def _do_batch(self, rows: int) -> Measured | None:
        """None if it failed."""
        claim, job, rate = self._claim, self._job, self._claim.allowance.rate
        full = min(job.options.batch_size or limits.BATCH_ROWS, limits.BATCH_ROWS)
        rows = min(rows, full, self._search.rows if self._search else rows)
        rows = min(rows, math.ceil(rate * BATCH_SECONDS)) if rate else rows
        if self.calling:
            answered = self.calling.answer(claim, rows, self._watch)
            if isinstance(answered, tuple):
                self._set_aside(*answered)
                return None
            rows = answered
        is_shared = self._shares_commits and not (self._search or self._locks)
        commit_seconds = _SHARED_COMMIT_SECONDS * is_shared
        offer = Offer(rows, None, self._locks, None, commit_seconds, job.options.gentle)
        attempt = RehearsedAttempt(self._assignment, claim, offer, self._findings)
        began, timeout = time.monotonic(), job.timeout or math.inf
        outcome = attempt.watch_over(self._thread, timeout, _LONGEST_BATCH_SECONDS, self._watch)
        if rate:
            self._next_row_at = began + attempt.rows_taken() / rate
        if attempt.batch and (outcome.timing or attempt.batch.was_read):
            self._assignment.run.tables.note_batch(attempt.batch.was_read)
        if outcome.failure or attempt.transaction.has_changed_parents:
            self._assignment.walk.forget_parents()
        if outcome.failure:
            self._recover(outcome.failure, attempt)
            return None
        done = self._take_in(outcome, attempt)
        is_cut = attempt.batch and attempt.batch.rows < len(attempt.batch.page.items)
        is_full = done >= full or (done < rows and not (is_cut or self._has_ended))
        return Measured(done, attempt.spent, is_full)

    def _take_in(self, outcome: Outcome, attempt: RehearsedAttempt) -> int:
        report, rows = self._report, outcome.timing.rows if outcome.timing else 0
        report.items_done += rows
        report.counters = counters.total(report.counters, attempt.transaction.tally.counters)
        counters.check_names(report.counters)
        for change in attempt.observer.changes:
            self._findings.add_change(*change)
        self._search = self._search and self._search.after_success(rows)
        self._move_to(outcome.progress.cursor, outcome.is_last)
        if self.calling:
            self.calling.pass_rows(rows, outcome.progress.cursor)
        return rows

    def _move_to(self, cursor: Position, is_last: bool) -> None:
        claim = self._claim
        claim.progress, self._locks, self._repeats = claim.progress._replace(cursor=cursor), None, 0
        self._has_ended = is_last or cursor == claim.upto

    def _recover(self, failed: Failure, attempt: RehearsedAttempt) -> None:
        """As a run would, except that no row gets a second attempt."""
        error, batch, is_plain = failed.error, attempt.batch, self._job.is_plain
        history = failure.History(Retry(attempts=1), setbacks=self._repeats, is_one_call=is_plain)
        action = failure.decide(failed, history).action
        self._locks = error.locks if isinstance(error, Conflict) else self._locks
        if isinstance(error, NeedsCalls):
            return self._begin_calls()
        if action == "replay":
            self._shares_commits = False
        elif isinstance(error, GaveWay):
            self._report.note("It let go of a batch, as another session waited for its locks.")
            self._has_ended = self._has_let_go = True
        elif self._is_worth_repeating(error, action):
            self._repeats += 1
        elif action in ("narrow", "redo") and attempt.units > 1:
            rows, before = (
                (batch.rows, batch.rows_before_current()) if batch else (attempt.units, None)
            )
            self._search = failure.search_after(attempt.offer.rows, rows, before)
        elif action in ("isolate", "redo"):
            walk = self._assignment.walk
            culprit = endings.find_culprit(self._claim, walk, batch, error, is_plain)
            self._set_aside(culprit, error)
            if self.calling:
                self.calling.pass_rows(culprit.rows, culprit.upto)
        else:
            raise error

    def _is_worth_repeating(self, error: BaseException, action: str) -> bool:
        if self.calling and self.calling.has_changed(error):
            self.calling.read_again(self._claim.progress.cursor)
        elif not (action == "redo" or isinstance(error, Postponed)):
            return False
        return self._repeats < _MOST_REPEATS

    def _begin_calls(self) -> None:
        from fanfold.rehearsal.calling import Calling

        self.calling = Calling(self._assignment.node, self._assignment.run, self._claim)
        self._assignment = replace(self._assignment, walk=self.calling.walk)

    def _set_aside(self, culprit: Culprit, error: BaseException) -> None:
        report, self._search = self._report, None
        report.items_failed += culprit.rows
        text = self._findings.hide(traceback_for_log(report_of(error)))
        key = culprit.label and limits.storable(culprit.label, limits.LABEL_CHARACTERS)
        report.errors.append(RowError(key=key, error=text))
        self._move_to(culprit.upto, culprit.is_last)
        if len(report.errors) == MOST_ERRORS:
            raise Stopped(f"It stopped at {MOST_ERRORS} errors.")
