"""What the threads of one worker share about a run's calls, and what they tell the fleet."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from fanfold_shared.model.call_figures import Counts, InProcess, share_of
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.rows import ClaimRow
from fanfold_shared.runtime.loop import in_background
from fanfold_shared.runtime.node import Node
from fanfold_shared.store.work import calls, rests
from fanfold_workers.calls.caller import Caller
from fanfold_workers.calls.results import Result
from fanfold_workers.calls.running import on_loop
from fanfold_workers.calls.window import TICK_SECONDS

log = logging.getLogger("fanfold")
_REPORT_SECONDS = 0.5
_AT_DATABASE = 3  # shards at once, unless one has waited for a tick


class RunCalls:
    def __init__(self, node: Node, job: Job, row: ClaimRow) -> None:
        self.caller = Caller(job, self._tell_of_rest, node.deployment.clean_up)
        self.kept: dict[str, Result] = {}  # by place: results that the tables cannot hold
        self.has_steady_rows = False
        self.committed_at = time.monotonic()  # by any of its shards
        self._node = node
        self._row = row
        self._ceiling: int | None = None
        self._reported = Counts()
        self._report_at = 0.0
        self._reporting = threading.Lock()
        self._turns = threading.Semaphore(_AT_DATABASE)

    def _tell_of_rest(self, began: float, until: float) -> None:
        in_background(
            partial(rests.begin, self._node.store, self._row.job_id, began, until), "rest"
        )

    @contextmanager
    def turn_at_database(self, *, waits: bool = True) -> Iterator[None]:
        """Shards use the database only in short spells, so a few connections serve them all."""
        has_turn = self._turns.acquire(timeout=TICK_SECONDS * waits)
        try:
            yield
        finally:
            if has_turn:
                self._turns.release()

    def allow(self, ceiling: int | None) -> None:
        """Let calls start. Under a ceiling they wait for the next report, which takes a share."""
        if ceiling and ceiling < (self._ceiling or math.inf):
            self._ceiling, self._report_at = ceiling, 0
        if not self._ceiling and not self.caller.share:
            on_loop(self.caller.set_share, math.inf)

    def report_if_due(self) -> None:
        if time.monotonic() >= self._report_at and self._reporting.acquire(blocking=False):
            try:
                self._report()
            finally:
                self._reporting.release()

    def report_if_idle(self) -> None:
        """After a window has stopped. The last one leaves whole figures, and frees the share."""
        with self._reporting:
            if on_loop(self.caller.let_go_if_idle):
                self._report()
                self._report_at = 0

    def _report(self) -> None:
        caller, meter = self.caller, self.caller.meter
        self._report_at = time.monotonic() + _REPORT_SECONDS
        counts, share = replace(meter.counts), None

        def own_figures(others: list[int]) -> InProcess | None:
            nonlocal share
            if not caller.queues:
                return None
            held = 0.0
            if self._ceiling:
                share = share_of(self._ceiling, others)
                # What it gives up is free for others only once those calls have ended.
                held = max(share, min(caller.share, self._ceiling), meter.in_flight)
            return InProcess(meter.in_flight, meter.limit.latency, int(held))

        try:
            added = counts.plus(self._reported, -1)
            calls.report(self._node.store, self._row, self._node.id, added, own_figures)
        except Exception as error:
            log.info("Could not report on the run's calls: %s", in_words(error))
            return
        self._reported = counts
        if share is not None:
            on_loop(caller.set_share, share)
