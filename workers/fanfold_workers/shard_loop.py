"""A thread's time with one shard: it sizes each batch, watches over it, and acts on its outcome.

Only this thread changes the claim. Attempts and splits run on other threads, with copies of it.
"""

import logging
import math
import random
import threading
import time
import traceback
from concurrent.futures import Future
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

from fanfold_shared.db.database import Database
from fanfold_shared.model import limits
from fanfold_shared.model.error_text import in_words, summary_of
from fanfold_shared.model.errors import ClaimLost, Postponed
from fanfold_shared.model.retry import RetryAfter
from fanfold_shared.runtime.consumer import about
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.store.work import allowance, outages, shards
from fanfold_shared.store.work.shards import Claim
from fanfold_workers import crash_isolation, endings, failure, giving_way, sizing, splitting
from fanfold_workers.attempt import Assignment, Attempt, Offer, Outcome, recover_receipt
from fanfold_workers.estimates import Estimates
from fanfold_workers.failure import Failure
from fanfold_workers.giving_way import LockWatch
from fanfold_workers.handler_thread import HandlerThread
from fanfold_workers.long_calls import LongCall
from fanfold_workers.pacer import Pacer
from fanfold_workers.pacing import Pacing
from fanfold_workers.shared_commits import Replay
from fanfold_workers.sizing import Timing
from fanfold_workers.splitting import Split
from fanfold_workers.throttle import Throttle
from fanfold_workers.unit_of_work import Conflict, Deadlock, Locks

log = logging.getLogger("fanfold")
_GLANCE_SECONDS = 0.25  # between looks at a batch, unless something wakes the thread
_READ_POLL_SECONDS = 0.002  # while a request waits for the batch's read to end


class ShardLoop:
    def __init__(
        self,
        node: Node,
        run: OpenRun,
        estimates: Estimates,
        handler_thread: HandlerThread,
        pacer: Pacer,
        claim: Claim,
    ) -> None:
        self.claim = claim
        self.began = time.monotonic()
        self.attempt: Attempt | None = None
        self.may_go_on = True  # to the run's next shard
        self._node = node
        self._job = run.job
        self._estimates = estimates
        self._handler_thread = handler_thread
        self._is_one_call = run.is_one_call(claim)
        self._allowance = claim.allowance
        self._cost = estimates.cost.near(claim.row.row_seconds)
        self._row_seconds = 0.0  # of the last rows before the batch in hand
        self._search: failure.Search | None = None
        self._locks: Locks | None = None  # for the batch that is being redone after a conflict
        self._setbacks = 0
        self._replay = Replay()
        self._split_request: splitting.Request | None = None
        self._split: Future[Split | None] | None = None
        self._has_split = False
        self._stopping = threading.Event()
        self._leaving = threading.Event()
        self._woken = threading.Event()
        self._assignment = Assignment.of(node, run, claim, estimates.effects, self._stopping.is_set)
        self._receipt: Database | None = None
        rate = claim.row.kind == "work" and self._allowance.rate
        self._throttle = Throttle(node.store, estimates, rate, self._leaving) if rate else None
        database = node.deployment.databases[self._assignment.writes_to or run.hook_db(claim)]
        is_paced = run.job.options.gentle and not (self._is_one_call or database.is_sqlite)
        self._pacing = (
            Pacing(pacer.meter_for(claim.row.job_id, database), claim) if is_paced else None
        )

    def run(self) -> Claim | None:
        """Work until the shard is finished or given up. Returns the next one, if it took one."""
        node, claim = self._node, self.claim
        self._take_in(recover_receipt(node, claim))
        allowed = allowance.canary_rows_left(node.store, claim)
        last_row = math.inf if allowed is None else claim.progress.done + allowed
        while self._goes_on() and claim.progress.done < last_row:
            rows = int(min(self._rows_to_offer(), last_row - claim.progress.done))
            if self._throttle and (away := self._throttle.book(claim, rows, self._cost)):
                endings.hand_back(node, claim, away.seconds)
                return None
            with self._pacing.turn(rows) if self._pacing else nullcontext(True) as may_start:
                if not may_start:
                    break
                outcome = self._do_batch(rows)
            if not outcome:
                endings.hand_back(node, claim, 1, "Its process is trying a suspect row.")
                return None
            if outcome.timing:
                self._learn_from(outcome.timing)
            elif outcome.failure and not self._recovers_from(outcome.failure):
                return None
            if outcome.is_last or (claim.upto is not None and claim.progress.cursor == claim.upto):
                go_on = self.may_go_on and self._allowance.may_claim_next
                return endings.finish(node, claim, go_on=go_on)
            del outcome  # an error would keep its rows in memory beside the next batch's
        endings.hand_back(node, claim)
        return None

    def _goes_on(self) -> bool:
        """A lone row that has just lost a race is redone first, as others may be waiting for it."""
        return not (self._stopping if self._setbacks == 1 else self._leaving).is_set()

    # One batch.

    def _rows_to_offer(self) -> int:
        claim = self.claim
        if claim.crashes and failure.is_cleared(
            claim.crashes, claim.progress.done - claim.row.done
        ):
            claim.crashes = 0
        if claim.attempts or (self._allowance.is_probing and not claim.has_moved):
            return 1
        return min(
            sizing.batch_rows(self._cost, claim.size, self._job.timeout, claim.rows_left),
            int(min(self._estimates.ceiling.rows, giving_way.most_rows(self._estimates.holding))),
            failure.most_rows(claim.crashes),
            self._search.rows if self._search else limits.BATCH_ROWS,
            self._job.options.batch_size or limits.BATCH_ROWS,
            self._throttle.most_rows(self._cost) if self._throttle else limits.BATCH_ROWS,
        )

    def _do_batch(self, rows: int) -> Outcome | None:
        """None if the batch may not start, because another thread is trying a suspect row."""
        claim, throttle = self.claim, self._throttle
        booked = throttle.booked if throttle else None
        locks = self._locks or self._estimates.locks_for_next_batch()
        retry = self._job.options.retry
        verdict = failure.verdict(claim.crashes, claim.trials, claim.attempts, retry)
        polls = self._job.options.gentle and self._estimates.polls_for_locks
        offer = Offer(
            min(rows, booked or rows), booked, locks, verdict, self._commit_seconds(locks), polls
        )
        is_suspect = claim.crashes >= failure.CRASHES_TO_SUSPECT
        chances = failure.TRIALS_TO_CONVICT - claim.trials
        with crash_isolation.OF_THIS_PROCESS.take(
            is_suspect=is_suspect, is_last_chance=is_suspect and chances == 1
        ) as may_start:
            if not may_start:
                return None
            if is_suspect and not verdict:
                shards.begin_trial(self._node.store, claim)
            self.attempt = attempt = Attempt(self._assignment, claim, self._receipt, offer)
            with closing(LongCall(self._node, claim, attempt)) as long_call:
                outcome = self._watch_over(attempt, long_call)
        self._take_in(outcome)
        if (batch := attempt.batch) and (outcome.timing or batch.was_read):
            self._assignment.run.tables.note_batch(batch.was_read)
        claim.has_survived_trial |= bool(is_suspect and attempt.batch and not verdict)
        self._keep_pace(attempt, outcome)
        self._take_in_split()  # before the next read, which must stop at the shard's new end
        if throttle:
            throttle.after_batch(attempt.rows_taken(), outcome.unbooked_rows)
        return outcome

    def _commit_seconds(self, locks: Locks | None) -> float:
        """What sharing a commit would save. 0 if the next one may not be shared."""
        is_alone = locks or self._search or self.claim.progress.done < self._replay.until
        latest = self._cost.latest
        return (
            latest.commit_seconds
            if latest and self._estimates.shares_commits and not is_alone
            else 0
        )

    def _keep_pace(self, attempt: Attempt, outcome: Outcome) -> None:
        footprint, estimates = attempt.transaction.footprint, self._estimates
        if self._job.options.gentle and outcome.timing and footprint.locking_since:
            on_network = self._cost.commit * (1 + footprint.statements / 2)  # whatever its rows
            held = Timing(outcome.timing.rows, max(footprint.locking_for() - on_network, 0))
            estimates.holding = estimates.holding.after(held)
        if self._pacing:
            self._pacing.after_batch(footprint, outcome)
            if self._pacing.is_outdated:
                self.ask_to_leave()
            self._pacing.rest(outcome, self._leaving)

    def _take_in(self, outcome: Outcome) -> None:
        self.claim.progress, self._receipt = outcome.progress, outcome.receipt

    def _watch_over(self, attempt: Attempt, long_call: LongCall) -> Outcome:
        """Cut the batch short in time, split the shard when asked, and heed timeout and cancel."""
        timeout = self._job.timeout or math.inf
        answer = self._handler_thread.submit(attempt.run)
        answer.add_done_callback(lambda _: self._woken.set())
        wait = 0 if self._split_request else min(_GLANCE_SECONDS, timeout)
        locks = LockWatch(attempt, self._estimates.holding, self._woken.set)
        for_locks = giving_way.HOLD_SECONDS if self._job.options.gentle else math.inf
        while True:
            for_pace = self._pacing.glance_seconds if self._pacing else math.inf
            self._woken.wait(min(wait, for_locks, for_pace))
            self._woken.clear()
            if answer.done():
                return answer.result()
            if long_call.is_cancelled(self._leaving.is_set()):
                self.ask_to_leave(stopping=True)
                self._handler_thread.dismiss()
                long_call.abandon(answer)
                raise ClaimLost("its shard was cancelled or taken back during a long call")
            if self._job.options.gentle:
                for_locks = locks.glance()
            if self._pacing:
                self._pacing.during_batch(attempt.transaction.footprint)
            if self._leaving.is_set():
                attempt.last_batch()
            if attempt.is_shared:
                attempt.let_go_if_stuck()
            batch, is_asked = attempt.batch, self._split_request or self._leaving.is_set()
            if batch is None or attempt.stage != "handling":
                wait = _READ_POLL_SECONDS if is_asked else _GLANCE_SECONDS
                continue
            self._split_if_asked(attempt)
            wait = _GLANCE_SECONDS
            if began := batch.cuttable_since:
                longest = self._cost.batch_seconds * (sizing.STRETCH if batch.page.is_last else 1)
                left = longest - min(time.monotonic() - began, attempt.busy_for())
                if left <= 0 or self._leaving.is_set():
                    batch.cut_short()
                wait = min(wait, max(left, 0.01))
            if attempt.handling_for() > timeout and (outcome := attempt.revoke(timeout)):
                self._handler_thread.dismiss()
                long_call.abandon(answer)
                return outcome

    def _learn_from(self, timing: Timing) -> None:
        claim, attempt = self.claim, self.attempt
        assert attempt
        is_first_batch = claim.progress.done == claim.row.done + timing.rows
        if self._allowance.is_probing and is_first_batch:
            outages.lift(self._node.store, claim)
        claim.retries, self._setbacks, self._locks = 0, 0, None
        self._search = self._search and self._search.after_success(timing.rows)
        if attempt.is_shared:
            self._replay = Replay()
        if attempt.transaction.has_changed_parents:
            self._assignment.walk.forget_parents()
        if not self._is_one_call:
            self._cost = cost = self._cost.after(timing)
            self._estimates.after_success(cost, had_locks=attempt.offer.locks is not None)
            is_known = cost.is_fitted or timing.rows < attempt.offer.rows
            self._row_seconds = attempt.row_seconds or (cost.per_row if is_known else 0.0)

    # After a failure.

    def _recovers_from(self, failed: Failure) -> bool:
        """Do as `failure.decide` says. True if the shard stays in hand."""
        claim, attempt, error = self.claim, self.attempt, failed.error
        assert attempt
        history = failure.History(
            self._job.options.retry,
            claim.attempts,
            claim.retries,
            self._setbacks,
            self._allowance.is_probing,
            self._is_one_call,
        )
        decision = failure.decide(failed, history)
        self._assignment.walk.forget_parents()  # the handler may have changed them
        if decision.shrinks_batches and not self._is_one_call:
            self._estimates.back_off(attempt.rows_taken() or attempt.offer.rows)
        if isinstance(error, Deadlock):
            self._estimates.after_deadlock()
        if decision.action == "replay":
            self._estimates.shares_commits &= failed.fault not in ("lost_race", "transient")
        elif isinstance(error, Conflict):
            if not attempt.offer.locks:
                self._estimates.after_conflict(error.locks)
            self._locks = error.locks
        try:
            return self._carry_out(decision, error, attempt)
        finally:
            # Its frames hold the rows in a cycle, which would wait for the garbage collector.
            traceback.clear_frames(error.__traceback__)

    def _carry_out(self, decision: failure.Decision, error: BaseException, tried: Attempt) -> bool:
        node, claim, batch, offered = self._node, self.claim, tried.batch, tried.offer.rows
        match decision.action:
            case "redo":
                if not isinstance(error, Conflict):  # those are an everyday matter
                    log.info("Doing a batch again: %s", summary_of(error), extra=about(claim))
                if tried.units == 1:
                    self._setbacks += 1
                self._leaving.wait(random.uniform(0, decision.wait))
            case "replay":
                rows = tried.handled.timing.rows + 1  # as far as the first row of the next batch
                self._replay = self._replay.after_failure(claim.progress.done, rows)
            case "narrow":
                rows, before = (
                    (batch.rows, batch.rows_before_current()) if batch else (offered, None)
                )
                self._search = failure.search_after(offered, rows, before)
            case "retry":
                said = "Row %s failed, and is tried again: %s"
                label = batch and batch.page.label(0)
                log.warning(said, label, summary_of(error), extra=about(claim))
                claim.retries += 1
                self._leaving.wait(decision.wait)
            case "isolate":
                walk = self._assignment.walk
                culprit = endings.find_culprit(claim, walk, batch, error, self._is_one_call)
                return self._isolate(culprit, error)
            case "hand_back":
                if isinstance(error, RetryAfter):
                    endings.rest_job(node, claim, error)
                why = f"It waits, as {error}." if decision.shrinks_batches else None
                return self._hand_back(decision.wait, why)
            case "give_up":
                claim.retries += decision.counts
                raise error
        return True

    def _isolate(self, culprit: endings.Culprit, error: BaseException) -> bool:
        walk, retry = self._assignment.walk, self._job.options.retry
        endings.isolate(self._node, self.claim, walk, culprit, error, retry)
        return False

    def _hand_back(self, delay: float = 0, why: str | None = None) -> bool:
        endings.hand_back(self._node, self.claim, delay, why)
        return False

    # Live splits.

    def _split_if_asked(self, attempt: Attempt) -> None:
        if self._split and self._split.done() and not self._split.exception():
            self._take_in_split()
        if (request := self._split_request) and not self._split and (batch := attempt.last_batch()):
            arguments = replace(self.claim), self._assignment.walk, batch
            # On SQLite the split waits for the handler, whose timeout must still be watched.
            thread = HandlerThread()
            self._split = thread.submit(
                partial(splitting.give_away, self._node, *arguments, request, self._has_split)
            )
            self._split.add_done_callback(lambda _: self._woken.set())
            self._split_request = None
            thread.dismiss()

    def _take_in_split(self) -> None:
        """Wait for it. If it raised, the shard's end is unknown, and so the shard is given up."""
        try:
            split = self._split.result() if self._split else None
        except ClaimLost:
            raise
        except Exception as error:
            raise Postponed(0, f"A split failed: {in_words(error)}") from error
        if split:
            self.claim.upto, self.claim.size, self._has_split = split.upto, split.size, True
        self._split = None

    # What the balancer and the worker ask of it, on their own threads.

    @property
    def row_seconds(self) -> float:
        """How long its latest rows have taken. 0 until that is known."""
        attempt = self.attempt
        return (attempt and attempt.row_seconds) or self._row_seconds

    def ask_to_leave(self, *, stopping: bool = False) -> None:
        if stopping:
            self._stopping.set()
        self.may_go_on = False
        self._leaving.set()
        self._woken.set()

    def ask_to_rest(self, began: float, until: float) -> None:
        self.ask_to_leave()

    def ask_to_take_turns(self) -> bool:
        """Have it hand its thread back, and say whether that frees one soon."""
        attempt = self.attempt
        if self._is_one_call or self._search or self._leaving.is_set():
            return False
        self.ask_to_leave()
        return not attempt or attempt.busy_for() < 2 * sizing.BATCH_SECONDS

    def ask_to_split(self, idle_threads: int, round_trip: float) -> None:
        if row_seconds := self.row_seconds:
            self._split_request = splitting.Request(idle_threads, row_seconds, round_trip)
            self._woken.set()

    def threads_worth_filling(self, round_trip: float) -> int:
        attempt = self.attempt
        if not attempt or self._is_one_call or self._stopping.is_set() or self._search:
            return 0
        if self._split_request or self._split or (self._throttle and self._throttle.is_limiting):
            return 0
        cost = self._estimates.cost
        attempt.sample_pace(cost.per_row if cost.latest else 0)
        rows = splitting.spare_rows(self.claim, attempt.batch, self._has_split)
        return sizing.threads_worth_filling(
            rows, self.row_seconds, round_trip, attempt.read_seconds
        )

    def ends_within(self, seconds: float) -> bool:
        """Whether its thread will want another shard that soon, to judge by its latest rows."""
        attempt, row_seconds = self.attempt, self.row_seconds
        if not (attempt and row_seconds and self.may_go_on) or self._throttle:
            return False
        return (
            splitting.spare_rows(self.claim, attempt.batch, self._has_split) * row_seconds < seconds
        )

    def key_in_hand(self, attempt: Attempt) -> str | None:
        if not attempt.batch or self._is_one_call:
            return None
        return attempt.batch.page.label(attempt.batch.rows_before_current() or 0)
