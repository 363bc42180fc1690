"""A worker's calls: those of each run, and the windows that pass from one shard to the next."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.calls.call import CallContext
from fanfold_workers.calls.run_calls import RunCalls
from fanfold_workers.calls.shelf import Shelf
from fanfold_workers.calls.window import Window

_RUNS_REMEMBERED = 8  # beside those that a thread works on
_MOST_SLOW_CALLS = 32  # that have a shard and a thread of their own


class CallStage:
    def __init__(self, node: Node, hold: Callable[[Claim], object]) -> None:
        """`hold` does a claimed shard as a worker's thread would."""
        self.handed_on: dict[int, tuple[OpenRun, Window]] = {}  # by the shard that gets it
        self._node = node
        self._hold = hold
        self._by_run: WeakValueDictionary[str, RunCalls] = WeakValueDictionary()
        self._recent: deque[RunCalls] = deque(maxlen=_RUNS_REMEMBERED)
        self._aside: set[threading.Thread] = set()
        self._lock = threading.Lock()

    def of_run(self, run: OpenRun, claim: Claim) -> RunCalls:
        with self._lock:
            if not (calls := self._by_run.get(claim.row.token)):
                calls = self._by_run[claim.row.token] = RunCalls(self._node, run.job, claim.row)
                self._recent.append(calls)
            return calls

    def new_window(self, run: OpenRun, claim: Claim) -> Window:
        calls = self.of_run(run, claim)
        shelf = Shelf(self._node.store, claim.row.run_id, claim.upto, calls.kept)
        context = partial(CallContext, run.facts, claim.row)
        return Window(calls.caller, run.walk(run.source(claim)), shelf, context)

    @property
    def has_room_aside(self) -> bool:
        return len(self._aside) < _MOST_SLOW_CALLS

    def hold_aside(self, run: OpenRun, claim: Claim, window: Window) -> None:
        """Wait for a slow call on a thread of its own, and then do its batch there."""

        def hold() -> None:
            try:
                self._hold(claim)
            finally:
                self._aside.discard(thread)

        self.handed_on[claim.id] = run, window
        thread = threading.Thread(target=hold, name="fanfold-slow-call", daemon=True)
        self._aside.add(thread)
        thread.start()

    def join(self) -> None:
        for thread in self._aside.copy():
            thread.join()
