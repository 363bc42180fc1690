"""A slot's time with one shard: it sizes each batch, watches over it, and acts on its outcome."""

import threading
import time

from fanfold_shared.db.faults import is_transient
from fanfold_shared.model import limits
from fanfold_shared.model.retry import RetryAfter
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.store.work import control, outages, shards
from fanfold_shared.store.work.shards import Claim
from fanfold_workers import crash_isolation, endings, failure, pacing, sharing
from fanfold_workers.executor import Executor, Step
from fanfold_workers.guard import Conflict
from fanfold_workers.habits import Habits
from fanfold_workers.narrowing import Narrowing
from fanfold_workers.runner import Runner
from fanfold_workers.throttle import Throttle

_GLANCE_SECONDS = 0.25


class Task:
    def __init__(
        self, node: Node, run: OpenRun, habits: Habits, runner: Runner, claim: Claim
    ) -> None:
        self.claim = claim
        self.began = time.monotonic()
        self.step: Step | None = None
        self.gauge = sharing.Gauge(claim, habits)
        self.may_go_on = True  # to the run's next shard
        self._node = node
        self._job = run.job
        self._habits = habits
        self._runner = runner
        self._is_one_call = run.is_one_call(claim)
        self._pace = habits.pace.near(claim.row.row_seconds)
        self._idle = 0
        self._is_sharing = False
        self._doubt: BaseException | None = None
        self._stopping = threading.Event()
        self._leaving = threading.Event()
        self._woken = threading.Event()
        self._executor = Executor(node, run, claim, self._stopping.is_set)
        self._narrowing = Narrowing(node, run, claim, self._executor.walk, self._leaving)
        rate = claim.row.kind == "work" and (claim.row.rate or claim.settings.rate)
        self._meter = Throttle(node, claim, habits, rate, self._leaving) if rate else None

    # What other threads ask of it.

    def ask_to_leave(self, *, stopping: bool = False) -> None:
        if stopping:
            self._stopping.set()
        self.may_go_on = False
        self._leaving.set()
        self._woken.set()

    def ask_to_take_turns(self) -> bool:
        """Have it hand its slot back, and say whether that frees one soon."""
        step = self.step
        if self._is_one_call or self._narrowing.search or self._leaving.is_set():
            return False
        self.ask_to_leave()
        return not step or step.busy_for() < 2 * pacing.BATCH_SECONDS

    def ask_to_share(self, idle: int) -> None:
        self._idle = idle
        self._woken.set()

    def slots_worth_filling(self, query_seconds: float) -> int:
        step = self.step
        if not step or self._is_one_call or self._stopping.is_set() or self._narrowing.search:
            return 0
        if self._idle or self._is_sharing or (self._meter and self._meter.is_holding_back):
            return 0
        self.gauge.sample(step)
        rows_left = self.gauge.rows_left(step)
        return pacing.slots_worth_filling(rows_left, self.gauge.row_seconds, query_seconds)

    def current_key(self, step: Step) -> str | None:
        if not step.reading or self._is_one_call:
            return None
        return step.reading.page.label(step.reading.rows_before_current() or 0)

    # Its own thread.

    def run(self) -> Claim | None:
        """Work until the shard is finished or given up. Returns the next one, if it took one."""
        node, claim = self._node, self.claim
        last_row = self._last_row_of_canary()
        while not self._leaving.is_set() and claim.progress.done < last_row:
            rows = int(min(self._rows_to_offer(), last_row - claim.progress.done))
            if self._meter and (away := self._meter.book(rows)) is not None:
                endings.hand_back(node, claim, away, "It waits for its rate." if away else None)
                return None
            if not (step := self._do_batch(rows)):
                endings.hand_back(node, claim, 1, "Its process is trying a suspect row.")
                return None
            if step.error is None:
                self._learn_from(step)
            elif not self._recovers(step, step.error):
                return None
            at_end = claim.upto is not None and claim.progress.cursor == claim.upto
            if step.is_last or at_end:
                is_free = not (claim.row.held_since or claim.row.row_limit)
                return endings.finish(node, claim, go_on=self.may_go_on and is_free)
            del step  # or its rows would stay in memory beside the next batch's
        endings.hand_back(node, claim)
        return None

    def _last_row_of_canary(self) -> float:
        row = self.claim.row
        if not row.row_limit or row.kind != "work":
            return float("inf")
        allowed: int = row.row_limit - control.totals_of(self._node.store, row.run_id).done
        return self.claim.progress.done + allowed

    def _rows_to_offer(self) -> int:
        claim = self.claim
        if claim.crashes and failure.is_cleared(
            claim.crashes, claim.progress.done - claim.row.done
        ):
            claim.crashes = 0
        is_probe = claim.row.held_since and not claim.has_moved
        if is_probe or claim.attempts:
            return 1
        search = self._narrowing.search
        return min(self._most_rows(), search.rows if search else limits.BATCH_ROWS)

    def _most_rows(self) -> int:
        return min(
            self._pace.rows,
            self._habits.sealing.most_rows(self.claim.size),
            failure.most_rows(self.claim.crashes),
            self._job.options.batch_size or limits.BATCH_ROWS,
            self._meter.most_rows if self._meter else limits.BATCH_ROWS,
        )

    def _do_batch(self, rows: int) -> Step | None:
        claim, meter = self.claim, self._meter
        is_suspect = claim.crashes >= failure.CRASHES_TO_SUSPECT
        chances = failure.TRIALS_TO_CONVICT - claim.trials
        is_last_chance = is_suspect and chances == 1
        with crash_isolation.OF_THIS_PROCESS.take(
            is_suspect=is_suspect, is_last_chance=is_last_chance
        ) as go:
            if not go:
                return None
            booked = meter.booked if meter else None
            self.step = step = self._executor.new_step(min(rows, booked or rows), booked)
            if is_suspect and chances <= 0:
                step.verdict = failure.KilledItsProcess("The process died each time it did this.")
            elif is_suspect:
                shards.begin_trial(self._node.store, claim)
            self._watch_over(step)
        claim.has_survived_trial |= bool(is_suspect and step.reading and not step.verdict)
        if meter:
            meter.after(step)
        return step

    def _watch_over(self, step: Step) -> None:
        def execute() -> None:
            self._executor.execute(step)
            step.is_over = True
            self._woken.set()

        done_before, timeout = self.claim.progress.done, self._job.timeout
        splitter: threading.Thread | None = None
        self._runner.start(execute)
        # A request to share may be left from the last batch's end.
        wait = 0 if self._idle else min(_GLANCE_SECONDS, timeout or _GLANCE_SECONDS)
        while True:
            self._woken.wait(wait)
            self._woken.clear()
            if step.is_over:
                break
            reading = step.reading
            wait = 0.002 if self._idle or self._leaving.is_set() else _GLANCE_SECONDS
            if reading is None or step.stage != "handling":
                continue
            if self._idle and not self._is_sharing:
                self._is_sharing = True
                # On SQLite the split waits for the handler, whose timeout must still be watched.
                splitter = threading.Thread(
                    target=self._share, args=(step, done_before), daemon=True
                )
                splitter.start()
            if began := reading.began:
                left = pacing.BATCH_SECONDS - min(time.monotonic() - began, step.busy_for())
                if left <= 0 or self._leaving.is_set():
                    reading.cut()
                wait = min(_GLANCE_SECONDS, max(left, 0.01))
            else:
                wait = _GLANCE_SECONDS
            if timeout and step.busy_for() > timeout and step.leave_handler("revoked"):
                step.error = _timeout_error(step, timeout)
                step.transaction.revoke()
                reading.cut()
                self._runner.dismiss()
                break
        if splitter:
            splitter.join()
        if self._doubt:
            raise self._doubt

    def _share(self, step: Step, done_before: int) -> None:
        idle, self._idle = self._idle, 0
        walk = self._executor.walk
        try:
            sharing.give_away(self._node, self.claim, walk, step, done_before, self.gauge, idle)
        except BaseException as error:
            self._doubt = error  # the batch in hand is this shard's whether or not it committed
        else:
            self._is_sharing = False

    def _learn_from(self, step: Step) -> None:
        if step.reading is None:
            return
        rows, self._executor.locks = step.reading.rows, None
        if self.claim.row.held_since and self.claim.progress.done == self.claim.row.done + rows:
            outages.lift(self._node.store, self.claim)
        self._narrowing.after_success(rows)
        if not self._is_one_call:
            habits, seconds = self._habits, step.busy_for()
            self._pace = self._pace.after(rows, seconds, self._job.timeout, step.read_seconds)
            habits.pace = self._pace
            habits.sealing = habits.sealing.after(rows, seconds, step.sealed_for)
            # While batches still grow, their time is mostly overhead and says little of the rows.
            if rows < step.offered or self._most_rows() < 2 * rows:
                self.gauge.batch_done(step, rows)

    def _recovers(self, step: Step, error: BaseException) -> bool:
        if step.reading and (isinstance(error, RetryAfter | Conflict) or is_transient(error)):
            self._habits.pace = self._pace.backed_off(step.reading.rows_taken())
        self._executor.walk.forget_parents()
        try:
            if isinstance(error, Conflict):
                self._executor.locks = error.locks
                return True
            return self._narrowing.goes_on(step, error)
        finally:
            step.forget_error()


def _timeout_error(step: Step, timeout: float) -> TimeoutError:
    error = TimeoutError(f"The handler took longer than its timeout of {timeout:g} s.")
    error.add_note(f"It was at:\n{step.stack()}")
    return error
