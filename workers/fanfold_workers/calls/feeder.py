"""Keeps a shard's calls going: it reads rows ahead of the cursor, and books their `rate=`."""

import math
import threading
import time

from fanfold_shared.runtime.node import Node
from fanfold_shared.store.work import allowance, shards
from fanfold_shared.store.work.shards import Claim
from fanfold_workers import crash_isolation, failure
from fanfold_workers.calls.run_calls import RunCalls
from fanfold_workers.calls.running import on_loop
from fanfold_workers.calls.window import TICK_SECONDS, Window
from fanfold_workers.estimates import Estimates
from fanfold_workers.sizing import Cost
from fanfold_workers.throttle import Away, Throttle

_MOST_ROWS_AHEAD = 4_000  # whose calls have not started


class Feeder:
    """Its methods return `Away` when the shard should give up its thread."""

    def __init__(
        self, node: Node, claim: Claim, calls: RunCalls, window: Window, estimates: Estimates
    ) -> None:
        self._node, self._claim, self._calls, self._window = node, claim, calls, window
        self._rate = rate = claim.allowance.rate
        self._is_probing = claim.allowance.is_probing
        self._throttle = Throttle(node.store, estimates, rate, threading.Event()) if rate else None

    def begin(self) -> None:
        claim, window, queue = self._claim, self._window, self._window.queue
        if (allowed := allowance.canary_rows_left(self._node.store, claim)) is not None:
            window.rows_allowed = min(window.rows_allowed, allowed)
        if self._throttle and queue.booked == math.inf:
            queue.booked = queue.started
        queue.retries_in_place &= not self._is_probing
        if not self._calls.has_steady_rows:
            self._calls.has_steady_rows = window.has_steady_rows(claim.upto)

    def feed(self, batch_rows: int, leaving: threading.Event) -> Away | None:
        claim, window = self._claim, self._window
        if claim.crashes >= failure.CRASHES_TO_SUSPECT and not window.line:
            return self._try_suspect(leaving)
        most: float = failure.most_rows(claim.crashes) if claim.crashes else math.inf
        if claim.attempts or (self._is_probing and not claim.has_moved):
            most = 1
        wanted = self._rows_ahead()
        is_handler_behind = window.answered_rows() >= max(2 * batch_rows, wanted)
        if not is_handler_behind and window.wants_rows(wanted):
            with self._calls.turn_at_database():
                window.read_ahead(claim.upto, wanted, most, claim.attempts if most == 1 else 0)
        return self._let_calls_start()

    def _rows_ahead(self) -> int:
        """Enough for its share of the limit, or for a tick. Rows that wait longer go stale."""
        caller = self._calls.caller
        limit = caller.meter.limit
        calls = min(limit.calls, caller.share or limit.calls)
        rows = calls * max(TICK_SECONDS / (limit.latency or TICK_SECONDS), 1)
        rows = min(rows, limit.rate, self._rate or math.inf)
        return min(math.ceil(rows / max(len(caller.queues), 1)), _MOST_ROWS_AHEAD)

    def _let_calls_start(self) -> Away | None:
        window, queue, throttle = self._window, self._window.queue, self._throttle
        if queue.waiting and (first := window.first_call):
            self._calls.allow(first.concurrency)
        self._calls.report_if_due()
        if not (throttle and queue.waiting and queue.started >= queue.booked):
            return None
        rows = min(len(queue.waiting), throttle.most_rows(Cost()))
        if not (away := throttle.book(self._claim, rows, Cost())):
            queue.booked += throttle.booked
            on_loop(self._calls.caller.start_calls)
        elif all(call.state == "queued" for call in window.line):
            return away
        elif not queue.out and not window.answered_rows():
            time.sleep(min(away.seconds, TICK_SECONDS))
            queue.woken.set()
        return None

    def _try_suspect(self, leaving: threading.Event) -> Away | None:
        """The row's call may be what kills the process, so it is on trial as a handler would be."""
        claim, window, queue = self._claim, self._window, self._window.queue
        is_last_chance = failure.TRIALS_TO_CONVICT - claim.trials == 1
        turns = crash_isolation.OF_THIS_PROCESS
        with turns.take(is_suspect=True, is_last_chance=is_last_chance) as may_start:
            if not may_start:
                return Away(1)
            shards.begin_trial(self._node.store, claim)
            window.read_ahead(claim.upto, 1, 1, claim.attempts)
            on_loop(self._calls.caller.hurry, window.line)
            while any(call.state in ("queued", "out") for call in window.line):
                if away := Away(0) if leaving.is_set() else self._let_calls_start():
                    return away
                queue.woken.wait(TICK_SECONDS)
                queue.woken.clear()
        return None
