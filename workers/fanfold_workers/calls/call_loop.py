"""A thread's time with a shard of a source that has `.map`.

It reads ahead so that calls are always out, and a few times a second commits the rows at the
cursor that have their results. The batches themselves are those of any other shard. However it
leaves the shard, it first waits for the calls that are out, and saves their results.
"""

import math
import threading
import time
from dataclasses import replace
from functools import partial
from typing import cast

from fanfold_shared.model.errors import ClaimLost, Postponed, UsageError
from fanfold_shared.runtime.consumer import leave, persistently
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.sources import Page, Position, Walk
from fanfold_shared.store.core import Change
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.work import allowance, claiming, settle, shards
from fanfold_shared.store.work.shards import Child, Claim
from fanfold_workers import crash_isolation, endings, failure, splitting
from fanfold_workers.attempt import recover_receipt
from fanfold_workers.calls.answered import AnsweredWalk, Unanswered
from fanfold_workers.calls.call import Call, CallContext
from fanfold_workers.calls.caller import LONGEST_WAIT_SECONDS
from fanfold_workers.calls.results import Result
from fanfold_workers.calls.running import event_loop, on_loop
from fanfold_workers.calls.shelf import Shelf
from fanfold_workers.calls.stage import CallStage
from fanfold_workers.calls.window import Window
from fanfold_workers.endings import Culprit
from fanfold_workers.estimates import Estimates
from fanfold_workers.handler_thread import HandlerThread
from fanfold_workers.pacer import Pacer
from fanfold_workers.shard_loop import ShardLoop
from fanfold_workers.sizing import Cost
from fanfold_workers.throttle import Throttle

# A result is committed or saved within two of these, which is all that a crash can lose.
_TICK_SECONDS = 0.4
_MOST_ROWS_AHEAD = 4_000  # whose calls have not started
_SLOW_SECONDS = 1.0  # a call is slow once it has held the cursor for so long,
_SLOW_LATENCIES = 5  # and has been out for this many times the usual latency
_FREE_CHANGES = 2  # of a row during its calls. The next costs an attempt.


class RowKeepsChanging(Exception):
    def __init__(self) -> None:
        super().__init__(
            "The row changed during each of its calls. Select only the columns that the call and "
            "the handler need, and leave out any that the call itself changes."
        )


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
        self._run, self._stage, self._calls = run, stage, stage.of_run(run, claim)
        self._meter = self._calls.caller.meter
        self._window = window or self._new_window(claim.upto)
        self._is_handed_on = window is not None
        self._following: Claim | None = None
        self._walk = AnsweredWalk(self._assignment.walk, self._window)
        self._assignment = replace(self._assignment, walk=cast(Walk, self._walk))
        # The rate counts calls, so batches book nothing.
        rate, self._throttle = self._allowance.rate, None
        self._call_throttle = rate and Throttle(node.store, estimates, rate, threading.Event())
        self._asked_to_split = 0
        self._changes = ("", 0)  # the place of the row at the cursor, and how often it changed
        self._batch_at = self._save_at = self.began + _TICK_SECONDS
        self._moved_at = self.began
        self._unsaved: dict[str, Result] = {}

    def _new_window(self, upto: Position) -> Window:
        run, claim, calls = self._run, self.claim, self._calls
        return Window(
            calls.caller,
            run.walk(run.source(claim)),
            Shelf(self._node.store, claim.row.run_id, upto),
            calls.kept,
            partial(CallContext, run.facts, claim.row),
            claim.progress.cursor,
        )

    def run(self) -> Claim | None:
        try:
            self._begin()
            while self._step():
                pass
        except BaseException:
            self._put_away()
            raise
        finally:
            self._handler_thread.dismiss()
        return self._following

    def _begin(self) -> None:
        claim, window, queue = self.claim, self._window, self._window.queue
        self._take_in(recover_receipt(self._node, claim))
        if not self._is_handed_on:
            window.shelf.load()
            window.frontier = claim.progress.cursor
        if (allowed := allowance.canary_rows_left(self._node.store, claim)) is not None:
            window.rows_allowed = min(window.rows_allowed, allowed)
        if self._call_throttle and queue.booked == math.inf:
            queue.booked = queue.started
        queue.retries_in_place &= not self._allowance.is_probing
        if not self._calls.has_steady_rows:
            self._calls.has_steady_rows = window.has_steady_rows(claim.upto)

    def _step(self) -> bool:
        """False once the shard has left this thread."""
        window = self._window
        window.queue.woken.clear()
        if self._leaving.is_set():
            window.close()
        is_resting = self._meter.rest_until - time.monotonic() > LONGEST_WAIT_SECONDS
        if is_resting and not (window.queue.out or window.answered_rows()):
            return self._hand_back()
        offer = self._rows_to_offer()
        if not self._keep_calls_going(offer):
            return False
        if not window.line:
            is_over = window.is_closing or window.rows_allowed <= 0
            return self._hand_back() if is_over else self._commit(1)
        ready, now = window.answered_rows(), time.monotonic()
        waiting = window.unit_at(ready)
        has_failed = _has_failed(waiting)
        if now >= self._save_at and ready < len(window.line) / 2:
            self._save()
        if ready and (now >= self._batch_at or ready >= offer or has_failed or not waiting):
            return self._commit(min(ready, offer))
        if has_failed:
            return self._isolate_call(waiting)
        if now >= self._save_at:
            self._save()
        if self._asked_to_split:
            self._split_unread()
        if not ready and self._is_slow(waiting, now):
            return self._pass_slow_call(waiting)
        if not window.queue.out and any(c.state == "queued" and not c.is_urgent for c in waiting):
            on_loop(self._calls.caller.hurry, waiting)
        due = min(self._save_at, self._batch_at if self._batch_at > now else now + _TICK_SECONDS)
        window.queue.woken.wait(max(due - time.monotonic(), 0))
        return True

    # Calls.

    def _keep_calls_going(self, offer: int) -> bool:
        claim, window = self.claim, self._window
        if self._verdict():
            return True
        if claim.crashes >= failure.CRASHES_TO_SUSPECT and not window.line:
            return self._try_suspect()
        most: float = failure.most_rows(claim.crashes) if claim.crashes else math.inf
        if claim.attempts or (self._allowance.is_probing and not claim.has_moved):
            most = 1
        wanted = self._rows_ahead()
        if window.answered_rows() < max(2 * offer, wanted):  # or else the handler is behind
            window.read_ahead(claim.upto, wanted, most, claim.attempts if most == 1 else 0)
        return self._let_calls_start()

    def _rows_ahead(self) -> int:
        """Enough for its share of the limit, or for a tick. Rows that wait longer go stale."""
        limit, shards_here = self._meter.limit, max(len(self._calls.caller.queues), 1)
        calls = min(limit.calls, self._calls.caller.share or limit.calls)
        rows = calls * max(_TICK_SECONDS / (limit.latency or _TICK_SECONDS), 1)
        rows = min(rows, limit.rate, self._allowance.rate or math.inf)
        return min(math.ceil(rows / shards_here), _MOST_ROWS_AHEAD)

    def _let_calls_start(self) -> bool:
        window, queue, throttle = self._window, self._window.queue, self._call_throttle
        if queue.waiting and (first := window.first_call):
            self._calls.allow(first.concurrency)
        self._calls.report_if_due()
        if not (throttle and queue.waiting and queue.started >= queue.booked):
            return True
        rows = min(len(queue.waiting), throttle.most_rows(Cost()))
        if not (away := throttle.book(self.claim, rows, Cost())):
            queue.booked += throttle.booked
            on_loop(self._calls.caller.start_calls)
        elif all(call.state == "queued" for call in window.line):
            return self._hand_back(away.seconds)
        elif not queue.out and not window.answered_rows():
            time.sleep(min(away.seconds, _TICK_SECONDS))
            queue.woken.set()
        return True

    def _verdict(self) -> Exception | None:
        claim = self.claim
        return failure.verdict(claim.crashes, claim.trials, claim.attempts, self._job.options.retry)

    def _try_suspect(self) -> bool:
        """The row's call may be what kills the process, so it is on trial as a handler would be."""
        claim, window, queue = self.claim, self._window, self._window.queue
        is_last_chance = failure.TRIALS_TO_CONVICT - claim.trials == 1
        turns = crash_isolation.OF_THIS_PROCESS
        with turns.take(is_suspect=True, is_last_chance=is_last_chance) as may_start:
            if not may_start:
                return self._hand_back(1, "Its process is trying a suspect row.")
            shards.begin_trial(self._node.store, claim)
            window.read_ahead(claim.upto, 1, 1, claim.attempts)
            on_loop(self._calls.caller.hurry, window.line)
            while any(call.state in ("queued", "out") for call in window.line):
                if self._leaving.is_set():
                    return self._hand_back()
                if not self._let_calls_start():
                    return False
                queue.woken.wait(_TICK_SECONDS)
                queue.woken.clear()
        return True

    def _save(self) -> None:
        """Those results that were already waiting at the last tick."""
        results = self._window.results()
        waited = {place: each for place, each in self._unsaved.items() if place in results}
        self._window.shelf.save(waited)
        self._unsaved, self._save_at = results, time.monotonic() + _TICK_SECONDS

    # Batches.

    def _commit(self, rows: int) -> bool:
        claim, window, before = self.claim, self._window, self.claim.progress
        if not (outcome := self._do_batch(rows)):
            return self._hand_back(1, "Its process is trying a suspect row.")
        failed, stays = outcome.failure, True
        if outcome.timing:
            self._learn_from(outcome.timing)
            window.commit(self._walk.handed_out[: outcome.timing.rows], claim.progress.cursor)
            self._moved_at = time.monotonic()
            if outcome.timing.rows >= rows and rows < self._rows_to_offer():
                self._batch_at = self._moved_at + _TICK_SECONDS
        elif failed and isinstance(failed.error, Unanswered):
            stays = self._after_change(failed.error.page)
        elif failed:
            stays = self._recovers_from(failed)
        elif claim.progress.cursor != before.cursor:
            window.read_again(claim.progress.cursor)
        self.attempt = None
        is_done = outcome.is_last or (
            claim.upto is not None and claim.progress.cursor == claim.upto
        )
        if not (stays and is_done):
            return stays
        self._stop_calls()
        window.shelf.clear()
        go_on = self.may_go_on and window.may_go_on and self._allowance.may_claim_next
        self._following = endings.finish(self._node, claim, go_on=go_on)
        return False

    def _after_change(self, page: Page) -> bool:
        place, (last, count) = page.places()[0], self._changes
        self._changes = place, count + 1 if place == last else 1
        error = self._verdict()
        if not error and self._changes[1] <= _FREE_CHANGES:
            self._window.read_again(self.claim.progress.cursor)
            return True
        rows = page.group_ends[0] if page.group_ends else 1
        return self._isolate(self._culprit(page, rows, rows), error or RowKeepsChanging())

    # Leaving some rows behind.

    def _culprit(self, page: Page, end: int, rows: int) -> Culprit:
        upto = page.position(end)
        is_last = upto == self.claim.upto or (page.is_last and end == len(page.items))
        return Culprit(upto, rows, page.label(end - 1), is_last)

    def _isolate_call(self, unit: list[Call]) -> bool:
        failed = max((c for c in unit if c.state == "failed"), key=lambda call: call.attempts)
        assert failed.error
        if isinstance(failed.error, UsageError | Postponed):
            raise failed.error
        self.claim.retries += max(failed.attempts - 1 - self.claim.attempts, 0)
        last = unit[-1].row
        culprit = self._culprit(last.page, last.number + 1, len(unit))
        # Its page may have been read before the shard was split, or before rows were added.
        culprit = culprit._replace(is_last=culprit.upto == self.claim.upto or self._is_all(unit))
        return self._isolate(culprit, failed.error, unit)

    def _is_all(self, unit: list[Call]) -> bool:
        window = self._window
        return window.has_ended and not window.is_closing and len(unit) == len(window.line)

    def _isolate(
        self, culprit: Culprit, error: BaseException, unit: list[Call] | None = None
    ) -> bool:
        """Leave the culprit in this shard, and go on with the rest, whose calls stay out."""
        node, claim, window = self._node, self.claim, self._window
        retry, walk = self._job.options.retry, self._assignment.walk
        # A batch's own page may hold other rows than the line, which is then read again.
        is_in_line = unit is not None
        unit = unit or self._walk.handed_out[: culprit.rows]
        results = {call.place: call.result for call in unit if call.result}
        goes_on = not (culprit.is_last or self._allowance.is_probing) and len(window.line) > len(
            unit
        )
        if not goes_on:
            self._stop_calls()
            self._save_all()
        has_kept = self._keep(results if goes_on else window.results())
        window.shelf.may_end_at(culprit.upto)

        def also(change: Change, rest: list[Child]) -> None:
            if rest:
                window.shelf.file(change, culprit.upto, results)
            for part in rest[:-1]:
                window.shelf.file(change, part.upto, window.results() | window.shelf.unclaimed)
            if has_kept:
                shards.pin(change.connection, claim, with_rest=not goes_on)
            if goes_on:
                self._following = claiming.claim_rest(change, claim)

        endings.isolate(node, claim, walk, culprit, error, retry, also)
        if goes_on:
            window.leave_behind(unit, culprit.upto, is_in_line)
            self._hand_on()
        return False

    def _is_slow(self, unit: list[Call], now: float) -> bool:
        window, usual = self._window, self._meter.limit.unloaded
        if now - self._moved_at < _SLOW_SECONDS or self._allowance.threads:
            return False
        longest = max(_SLOW_SECONDS, _SLOW_LATENCIES * usual if usual < math.inf else 0)
        return (
            any(call.state == "out" and now - call.began > longest for call in unit)
            and any(call.state == "answered" for call in window.line[len(unit) :])
            and self._stage.has_room_aside
        )

    def _pass_slow_call(self, unit: list[Call]) -> bool:
        """Shrink the shard to the slow call, which another thread waits for."""
        claim, window, last = self.claim, self._window, unit[-1].row
        upto = last.page.position(last.number + 1)
        rest = Child(claim.upto, max(claim.rows_left - len(unit), 0))
        slow: list[Claim] = []

        def write(change: Change, job: LockedJob) -> None:
            shards.shrink(change, claim, upto, claim.progress.done + len(unit), [rest], "rest")
            self._following = claiming.claim_rest(change, claim)
            slow[:] = [claiming.claim_by_id(change, claim.id, claim.owner)]

        window.shelf.may_end_at(upto)
        leave(self._node, claim, write)
        aside = self._new_window(upto)
        aside.take_over(unit)
        window.leave_behind(unit, upto, is_in_line=True)
        self._stage.handed_on[claim.id] = self._run, aside
        self._stage.hold_aside(slow[0])
        self._hand_on()
        return False

    def _hand_on(self) -> None:
        following, window = self._following, self._window
        assert following
        window.shelf.ends_at(following.upto)
        window.may_go_on &= self.may_go_on
        if following.allowance.is_probing:  # so the other failures are not the rows' fault
            window.abandon()
        elif self._leaving.is_set() or following.row.revision != self.claim.row.revision:
            window.close()
        self._stage.handed_on[following.id] = self._run, window

    # Leaving the shard.

    def _hand_back(self, delay: float = 0, why: str | None = None) -> bool:
        self._stop_calls()
        self._save_all()
        if self._keep(self._window.results()):
            self._pin()
            delay = delay or 0.001  # which keeps it one shard
        return super()._hand_back(delay, why)

    def _put_away(self) -> None:
        """After an error, whose handling gives the shard up."""
        self._following = None
        self._stop_calls()
        try:
            self._save_all()
            if self._keep(self._window.results()):
                self._pin()
        except ClaimLost:
            pass
        except Exception:
            self._calls.kept |= self._window.results()

    def _stop_calls(self) -> None:
        self._window.stop(self._save)
        self._calls.report_if_idle()

    def _save_all(self) -> None:
        persistently(self._node, partial(self._window.shelf.save, self._window.results()))

    def _keep(self, results: dict[str, Result]) -> bool:
        """Whether any cannot be saved. Their rows must then be done in this process."""
        kept = {place: result for place, result in results.items() if not result.is_storable}
        self._calls.kept |= kept
        return bool(kept)

    def _pin(self) -> None:
        with self._node.store.statement() as connection:
            shards.pin(connection, self.claim, with_rest=False)

    # Live splits, which give away only rows that have not been read.

    def _unread_rows(self) -> int:
        claim, window = self.claim, self._window
        if window.has_ended or self._leaving.is_set():
            return 0
        estimate = claim.rows_left - len(window.line)
        # Past its estimate, as inside a huge parent, a shard likely has as much again to go.
        return estimate if estimate > 0 or self._has_split else claim.progress.done

    def _split_unread(self) -> None:
        claim, window = self.claim, self._window
        idle, self._asked_to_split = self._asked_to_split, 0
        if (rows := self._unread_rows()) < 2 or len(window.line) < len(window.calls):
            return
        waves = [(math.ceil(rows / (idle + 1)), idle)]
        try:
            own, *others = splitting.pieces(
                self._assignment.walk, window.frontier, claim.upto, rows, waves
            )
        except Exception:  # nothing is written yet, so the shard just goes on whole
            return
        size = claim.progress.done + len(window.line) + own.size
        self._has_split = True
        if not others:
            claim.size = size
            return
        window.shelf.may_end_at(own.upto)
        with settle.settling(self._node.store, claim.row.job_id, claim.row.run_id) as (change, _):
            shards.shrink(change, claim, own.upto, size, others, "split")
            moved = window.shelf.move(change, own.upto, [other.upto for other in others])
        window.shelf.ends_at(own.upto, moved)
        claim.upto, claim.size = own.upto, size

    # What the balancer and the worker ask of it, on their own threads.

    @property
    def row_seconds(self) -> float:
        return self._window.row_seconds

    def threads_worth_filling(self, round_trip: float) -> int:
        if self._asked_to_split or self._call_throttle:
            return 0
        return min(
            int(self._unread_rows() * self.row_seconds / _TICK_SECONDS), self._unread_rows() // 2
        )

    def ask_to_split(self, idle_threads: int, round_trip: float) -> None:
        self._asked_to_split = idle_threads
        self._window.queue.woken.set()

    def ask_to_leave(self, *, stopping: bool = False) -> None:
        super().ask_to_leave(stopping=stopping)
        self._window.queue.woken.set()

    def ask_to_rest(self, seconds: float) -> None:
        event_loop().call_soon_threadsafe(
            self._calls.caller.hear_of_rest, time.monotonic() + seconds
        )


def _has_failed(unit: list[Call]) -> bool:
    """Once the rest of its group has ended too."""
    states = {call.state for call in unit}
    return "failed" in states and states <= {"failed", "answered"}
