"""The worker role: threads that do shards, and the balancer that keeps them evenly busy."""

import sys
import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from fanfold_shared.model.errors import Postponed, UsageError
from fanfold_shared.runtime.consumer import Consumer
from fanfold_shared.runtime.log_fields import kept_in
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun, OpenRuns
from fanfold_shared.runtime.run_logs import Lines
from fanfold_shared.sources.calls import NeedsCalls
from fanfold_shared.store.work.shards import Claim
from fanfold_workers import long_calls
from fanfold_workers.balancer import Balancer
from fanfold_workers.estimates import Estimates
from fanfold_workers.handler_thread import HandlerThread
from fanfold_workers.pacer import Pacer
from fanfold_workers.shard_loop import ShardLoop

if TYPE_CHECKING:
    from fanfold_workers.calls.stage import CallStage
    from fanfold_workers.calls.window import Window


class Worker:
    def __init__(self, node: Node, runs: OpenRuns, threads_by_lane: Mapping[str, int]) -> None:
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            raise UsageError(
                "A worker needs Python's global interpreter lock, to end a batch between two rows. "
                "Start Python with PYTHON_GIL=1, and use --processes for more cores."
            )
        self._node = node
        self._runs = runs
        self._loops: set[ShardLoop] = set()
        self._handler_threads: defaultdict[int, HandlerThread] = defaultdict(HandlerThread)
        self._estimates: WeakKeyDictionary[OpenRun, Estimates] = WeakKeyDictionary()
        self._latest_estimates: dict[str, Estimates] = {}  # by job
        self._remembering = threading.Lock()
        self._pacer = Pacer(node)
        self._calls: CallStage | None = None
        self._jobs_with_calls: set[str] = set()  # those whose `.map` is inside a `.then` function
        self.balancer = Balancer(node, self._loops)
        self.consumers = [
            Consumer(node, lane, threads, self._work) for lane, threads in threads_by_lane.items()
        ]
        node.activity = self._activity

    def stop(self) -> None:
        """Have each thread commit its batch and hand the rest back."""
        for loop in self._loops.copy():
            loop.ask_to_leave(stopping=True)

    def close(self) -> None:
        if self._calls:
            self._calls.join()
        for thread in self._handler_threads.values():
            thread.dismiss()

    def _loop_for(self, claim: Claim) -> ShardLoop:
        if self._calls and (handed_on := self._calls.handed_on.pop(claim.id, None)):
            return self._call_loop(claim, *handed_on)
        if claim.row.rest_seconds > 0 and claim.row.kind == "work":
            raise Postponed(claim.row.rest_seconds, "It waits for the job's rest to end.")
        run, handler_thread = self._runs.open(claim), self._handler_threads[claim.owner.thread]
        is_known = run.job.name in self._jobs_with_calls
        if not run.is_one_call(claim) and (is_known or run.source(claim).call):
            return self._call_loop(claim, run)
        estimates = self._estimates_for(run)
        return ShardLoop(self._node, run, estimates, handler_thread, self._pacer, claim)

    def _call_loop(self, claim: Claim, run: OpenRun, window: "Window | None" = None) -> ShardLoop:
        from fanfold_workers.calls.call_loop import CallLoop
        from fanfold_workers.calls.stage import CallStage

        with self._remembering:
            self._calls = self._calls or CallStage(self._node, self.consumers[0].hold)
        estimates = self._estimates_for(run)
        return CallLoop(self._node, run, estimates, self._pacer, claim, self._calls, window)

    def _work(self, claim: Claim) -> Claim | None:
        try:
            with kept_in(Lines(self._node.logs, claim.row, None)):  # calls of `.map` inherit it
                return self._do(claim)
        finally:
            self._node.logs.store_now()

    def _do(self, claim: Claim) -> Claim | None:
        loop = self._loop_for(claim)
        self.balancer.admit(loop)
        try:
            if self._node.stopping.is_set():
                loop.ask_to_leave(stopping=True)
            return loop.run()
        except NeedsCalls:
            self._jobs_with_calls.add(claim.row.job)
            raise
        finally:
            self._loops.discard(loop)

    def _estimates_for(self, run: OpenRun) -> Estimates:
        with self._remembering:
            if run not in self._estimates:
                earlier = self._latest_estimates.get(run.job.name)
                self._estimates[run] = self._latest_estimates[run.job.name] = Estimates(earlier)
            return self._estimates[run]

    def _activity(self) -> list[dict[str, Any]]:
        """What each busy thread is doing, for operators."""
        busy = [
            long_calls.activity_of(loop.claim, attempt, loop.key_in_hand(attempt), loop.row_seconds)
            for loop in self._loops.copy()
            if (attempt := loop.attempt)
        ]
        return busy + long_calls.activity_of_abandoned(self._node)
