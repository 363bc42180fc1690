"""Makes the calls of `.map` for a sample, with the engine's own caller and window."""

import time
from collections.abc import Callable
from functools import partial
from typing import cast

from fanfold.rehearsal.forecast import Calls
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.retry import RetryAfter
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.sources import Position, Walk
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.calls.answered import AnsweredWalk, Unanswered
from fanfold_workers.calls.call import CallContext
from fanfold_workers.calls.caller import LONGEST_WAIT_SECONDS, Caller
from fanfold_workers.calls.running import on_loop
from fanfold_workers.calls.shelf import Shelf
from fanfold_workers.calls.window import Window
from fanfold_workers.endings import Culprit

_GLANCE_SECONDS = 0.05


class Calling:
    def __init__(self, node: Node, run: OpenRun, claim: Claim) -> None:
        self._caller = Caller(run.job, lambda began, until: None, node.deployment.clean_up)
        source, context = run.source(claim), partial(CallContext, run.facts, claim.row)
        shelf = Shelf(node.store, 0, None, {})  # which is never loaded or saved
        self._window = Window(self._caller, run.walk(source), shelf, context)
        self._window.queue.retries_in_place = False
        self._answered = AnsweredWalk(run.walk(source), self._window)
        self.walk = cast(Walk, self._answered)
        self._cpu: list[tuple[float, int]] = []  # for each round, with its calls

    @property
    def has_rows_in_hand(self) -> bool:
        return bool(self._window.line)

    def answer(
        self, claim: Claim, rows: int, watch: Callable[[], None]
    ) -> int | tuple[Culprit, BaseException]:
        """Call for the next rows. Returns how many are ready, or the first one's failure."""
        window = self._window
        if not window.line:
            window.read_again(claim.progress.cursor)
            if not window.first_call:
                window.has_steady_rows(claim.upto)
            began, before = time.process_time(), window.queue.started
            window.read_ahead(claim.upto, rows, rows, 0)
            self._wait(watch)
            self._cpu.append((time.process_time() - began, window.queue.started - before))
        if (ready := window.answered_rows()) or not window.line:
            return min(max(ready, 1), rows)
        unit = window.unit_at(0)
        error = next(call.error for call in unit if call.error)
        if isinstance(error, UsageError):
            raise error
        page, end = unit[-1].row.page, unit[-1].row.number + 1
        culprit = Culprit(page.position(end), len(unit), page.label(end - 1), False)
        window.leave_behind(unit, culprit.upto, is_in_line=True)
        return culprit, error

    def _wait(self, watch: Callable[[], None]) -> None:
        window, caller = self._window, self._caller
        if first := window.first_call:
            on_loop(caller.set_share, first.concurrency or caller.meter.most)
        on_loop(caller.hurry, window.line)  # or else many failures would keep the rest waiting
        while any(call.state in ("queued", "out") for call in window.line):
            window.queue.woken.wait(_GLANCE_SECONDS)
            window.queue.woken.clear()
            watch()
            if (rest := caller.meter.rest_until - time.monotonic()) > LONGEST_WAIT_SECONDS:
                raise RetryAfter(rest)

    def pass_rows(self, rows: int, cursor: Position) -> None:
        """They were in the last batch, and are done or have failed."""
        if calls := self._answered.handed_out[:rows]:
            self._window.commit(calls, cursor)
        else:
            self.read_again(cursor)

    @staticmethod
    def has_changed(error: BaseException) -> bool:
        """Whether a batch failed because its first row had changed since its call."""
        return isinstance(error, Unanswered)

    def read_again(self, cursor: Position) -> None:
        self._window.read_again(cursor)

    def close(self) -> None:
        """Start no more calls. Those that are out end by themselves."""
        self._window.queue.is_stopped = True

    @property
    def refusals(self) -> int:
        return self._caller.meter.counts.refusals

    def figures(self) -> Calls | None:
        meter, first = self._caller.meter, self._window.first_call
        if not (first and meter.counts.answers):
            return None
        cpu = min(seconds / calls for seconds, calls in self._cpu if calls)
        at_once = int(min(first.concurrency or meter.most, meter.most))
        if self.refusals:
            at_once = min(at_once, max(int(meter.limit.calls), 1))
        return Calls(meter.counts.seconds / meter.counts.answers, cpu, at_once)
