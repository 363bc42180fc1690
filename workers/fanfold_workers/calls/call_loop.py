"""A thread's time with a shard of a source that has `.map`.

A few times a second it commits the rows at the cursor that have their results. The batches
themselves are those of any other shard.
"""

import math
import time
from dataclasses import replace
from typing import cast

from fanfold_shared.model.errors import Postponed, UsageError
from fanfold_shared.model.retry import Permanent
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.sources import Page, Walk
from fanfold_shared.store.work.shards import Claim
from fanfold_workers import endings, failure
from fanfold_workers.attempt import recover_receipt
from fanfold_workers.calls.answered import AnsweredWalk, RowKeepsChanging, Unanswered
from fanfold_workers.calls.call import Call
from fanfold_workers.calls.caller import LONGEST_WAIT_SECONDS
from fanfold_workers.calls.feeder import Feeder
from fanfold_workers.calls.handover import Handover
from fanfold_workers.calls.running import event_loop, on_loop
from fanfold_workers.calls.stage import CallStage
from fanfold_workers.calls.window import TICK_SECONDS, Window
from fanfold_workers.endings import Culprit
from fanfold_workers.estimates import Estimates
from fanfold_workers.handler_thread import HandlerThread
from fanfold_workers.pacer import Pacer
from fanfold_workers.shard_loop import ShardLoop

_SLOW_SECONDS = 1.0  # a call is slow once it has held the cursor for so long,
_SLOW_LATENCIES = 5  # and has been out for this many times the usual latency
_FREE_CHANGES = 2  # of a row during its calls. The next costs an attempt.
_CLOSING_SECONDS = 10.0  # for the calls that stand between the cursor and an unsaved result


class CallLoop(ShardLoop):
    def __init__(
        self,
        node: Node,
        run: OpenRun,
        estimates: Estimates,
        pacer: Pacer,
        claim: Claim,
        stage: CallStage,
        window: Window | None,
    ) -> None:
        """`window` is that of the shard which this one is the rest of, with its calls still out."""
        super().__init__(node, run, estimates, HandlerThread(), pacer, claim)
        self._stage, self._calls = stage, stage.of_run(run, claim)
        self._caller, self._meter = self._calls.caller, self._calls.caller.meter
        self._is_handed_on = window is not None
        self._window = window = window or stage.new_window(run, claim)
        self._feeder = Feeder(node, claim, self._calls, window, estimates)
        self._handover = Handover(node, run, claim, self._assignment.walk, stage, window)
        self._walk = AnsweredWalk(self._assignment.walk, window)
        self._assignment = replace(self._assignment, walk=cast(Walk, self._walk))
        self._throttle = None  # the rate counts calls, so batches book nothing
        self._next_shard: Claim | None = None
        self._asked_to_split = 0
        self._changes = ("", 0)  # the place of the row at the cursor, and how often it changed
        self._batch_at, self._moved_at = self.began + TICK_SECONDS, self.began

    def run(self) -> Claim | None:
        try:
            self._take_in(recover_receipt(self._node, self.claim))
            if not self._is_handed_on:
                self._window.open(self.claim.progress.cursor)
            self._feeder.begin()
            while self._step():
                pass
        except BaseException:
            self._handover.put_away_after_error()
            raise
        finally:
            self._handler_thread.dismiss()
        if rest := self._handover.following:
            self._window.may_go_on &= self.may_go_on
            self._handover.hand_on(rest, is_leaving=self._leaving.is_set())
        return rest or self._next_shard

    def _step(self) -> bool:
        """False once the shard has left this thread."""
        window, queue = self._window, self._window.queue
        queue.woken.clear()
        if self._leaving.is_set():
            window.close()
        offer = self._rows_to_offer()
        if not self._verdict() and (away := self._feeder.feed(offer, self._leaving)):
            return self._hand_back(away.seconds)
        if not window.line:
            is_over = window.is_closing or window.rows_allowed <= 0
            return self._hand_back() if is_over else self._commit(1)
        is_idle = not queue.out  # before the rows are counted, or a last answer could be missed
        ready, now = window.answered_rows(), time.monotonic()
        waiting = window.unit_at(ready)
        has_failed = _has_failed(waiting)
        if ready < len(window.line) / 2:
            window.save_if_due()
        if ready and (now >= self._batch_at or ready >= offer or has_failed or not waiting):
            return self._commit(min(ready, offer))
        if has_failed:
            return self._isolate_call(waiting)
        if is_idle and not ready and self._waits_in_vain(now):
            return self._hand_back()
        window.save_if_due()
        if self._asked_to_split:
            with self._calls.turn_at_database():
                self._handover.split(self._asked_to_split)
            self._asked_to_split = 0
        if not ready and self._is_slow(waiting, now):
            self._handover.pass_slow_call(waiting)
            return False
        if is_idle and any(c.state in ("new", "queued") and not c.is_urgent for c in waiting):
            on_loop(self._caller.hurry, waiting)
        due = min(window.save_at, self._batch_at if self._batch_at > now else math.inf)
        queue.woken.wait(max(due - time.monotonic(), 0))
        return True

    def _verdict(self) -> Exception | None:
        claim = self.claim
        return failure.verdict(claim.crashes, claim.trials, claim.attempts, self._job.options.retry)

    def _waits_in_vain(self, now: float) -> bool:
        """With no call out, and nothing to commit."""
        if self._meter.rest_until - now > LONGEST_WAIT_SECONDS:
            return True
        if not self._window.is_closing:
            return False
        can_save = all(result.is_storable for result in self._window.results().values())
        return can_save or now - self._moved_at > _CLOSING_SECONDS

    def _is_slow(self, unit: list[Call], now: float) -> bool:
        if now - self._moved_at < _SLOW_SECONDS or self._allowance.threads:
            return False
        usual = self._meter.limit.unloaded
        longest = max(_SLOW_SECONDS, _SLOW_LATENCIES * usual if usual < math.inf else 0)
        return (
            any(call.state == "out" and now - call.began > longest for call in unit)
            and any(call.state == "answered" for call in self._window.line[len(unit) :])
            and self._stage.has_room_aside
        )

    def _commit(self, rows: int) -> bool:
        claim, window, before = self.claim, self._window, self.claim.progress
        is_handler_slow = self._cost.latest and self._cost.latest.seconds > TICK_SECONDS
        with self._calls.turn_at_database(waits=not is_handler_slow):
            outcome = self._do_batch(rows)
        if not outcome:
            return self._hand_back(1, "Its process is trying a suspect row.")
        failed, stays = outcome.failure, True
        if outcome.timing:
            self._learn_from(outcome.timing)
            window.commit(self._walk.handed_out[: outcome.timing.rows], claim.progress.cursor)
            self._moved_at = self._calls.committed_at = time.monotonic()
            if outcome.timing.rows >= rows and rows < self._rows_to_offer():
                self._batch_at = self._moved_at + TICK_SECONDS
        elif failed and isinstance(failed.error, Unanswered):
            stays = self._after_change(failed.error.page)
        elif failed:
            stays = self._recovers_from(failed)
        elif claim.progress.cursor != before.cursor:
            window.read_again(claim.progress.cursor)
        self.attempt = None
        is_at_end = claim.upto is not None and claim.progress.cursor == claim.upto
        if not (stays and (outcome.is_last or is_at_end)):
            return stays
        self._handover.stop_calls()
        go_on = self.may_go_on and window.may_go_on and self._allowance.may_claim_next
        with self._calls.turn_at_database():
            window.shelf.clear()
            self._next_shard = endings.finish(self._node, claim, go_on=go_on)
        return False

    def _after_change(self, page: Page) -> bool:
        place, (last, count) = page.places()[0], self._changes
        self._changes = place, count + 1 if place == last else 1
        error = self._verdict()
        if not error and self._changes[1] <= _FREE_CHANGES:
            self._window.read_again(self.claim.progress.cursor)
            return True
        rows = page.group_ends[0] if page.group_ends else 1
        upto = page.position(rows)
        is_last = upto == self.claim.upto or (page.is_last and rows == len(page.items))
        return self._isolate(
            Culprit(upto, rows, page.label(0), is_last), error or RowKeepsChanging()
        )

    def _isolate_call(self, unit: list[Call]) -> bool:
        claim, window, last = self.claim, self._window, unit[-1].row
        failed = max((c for c in unit if c.state == "failed"), key=lambda call: call.attempts)
        assert failed.error
        if isinstance(failed.error, UsageError | Postponed):
            raise failed.error
        is_sure = True
        if self._may_be_lost_to_outage(failed.error, failed.attempts):
            # Results from before an outage still commit during it. The tables would take that for
            # a sign that the service is well, so no row is set aside until those are in.
            is_sure = not any(call.result for call in window.line[len(unit) :])
            quiet_at = self._calls.committed_at + 2 * TICK_SECONDS
            self._leaving.wait(quiet_at - time.monotonic() if is_sure else 0)
        claim.retries += max(failed.attempts - 1 - claim.attempts, 0)
        upto = last.page.position(last.number + 1)
        # Its page cannot tell: it may have been read before a split, or before rows were added.
        is_all = window.has_ended and not window.is_closing and len(unit) == len(window.line)
        label, is_last = last.page.label(last.number), upto == claim.upto or is_all
        culprit = Culprit(upto, len(unit), label, is_last, is_sure)
        self._handover.isolate(culprit, failed.error, unit, is_in_line=True)
        return False

    def _may_be_lost_to_outage(self, error: BaseException, attempts: int) -> bool:
        is_last = attempts >= self._job.options.retry.attempts and not isinstance(error, Permanent)
        if not (is_last and self.claim.settings.hold_for > 0):
            return False
        if self._caller.suspects_outage:
            return True
        # As an outage begins, late answers to earlier calls still break up the run of failures.
        failing = (call for call in self._window.line if call.error and not call.result)
        return failure.is_from_network(error) and len(list(failing)) > 1

    def _isolate(self, culprit: Culprit, error: BaseException) -> bool:
        # A batch's own page may hold other rows than the line, which is then read again.
        unit = self._walk.handed_out[: culprit.rows]
        self._handover.isolate(culprit, error, unit, is_in_line=False)
        return False

    def _hand_back(self, delay: float = 0, why: str | None = None) -> bool:
        if self._handover.put_away():
            delay = delay or 0.001  # which keeps it one shard
        return super()._hand_back(delay, why)

    # What the balancer and the worker ask of it, on their own threads.

    @property
    def row_seconds(self) -> float:
        return self._window.row_seconds

    def threads_worth_filling(self, round_trip: float) -> int:
        if self._asked_to_split or self._allowance.rate or self._leaving.is_set():
            return 0
        rows = self._handover.unread_rows()
        return min(int(rows * self.row_seconds / TICK_SECONDS), rows // 2)

    def ask_to_split(self, idle_threads: int, round_trip: float) -> None:
        self._asked_to_split = idle_threads
        self._window.queue.woken.set()

    def ask_to_leave(self, *, stopping: bool = False) -> None:
        super().ask_to_leave(stopping=stopping)
        self._window.queue.woken.set()

    def ask_to_rest(self, began: float, until: float) -> None:
        event_loop().call_soon_threadsafe(self._meter.hear_of_rest, began, until)


def _has_failed(unit: list[Call]) -> bool:
    """Once the rest of its group has ended too."""
    states = {call.state for call in unit}
    return "failed" in states and states <= {"failed", "answered"}
