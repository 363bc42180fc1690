"""One shard's part in its job's pace: it counts what each batch asks of the database, and rests."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fanfold_shared.model.pace import PERIOD_SECONDS, Usage
from fanfold_shared.runtime.loop import in_background
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.attempt import Outcome
from fanfold_workers.footprint import Footprint
from fanfold_workers.pacer import HEAVY_SECONDS, HEAVY_SHARE, LIGHT_SECONDS, Meter
from fanfold_workers.unit_of_work import Deadlock, GaveWay

_HARMLESS_ROWS = 32
_HARMLESS_SHARE = 0.1
_LONGEST_TURN_SECONDS = 1.0
_LONG_BATCHES_IN_A_ROW = 3


class Pacing:
    def __init__(self, meter: Meter, claim: Claim) -> None:
        self._meter = meter
        self._claim = claim
        self._pace = claim.settings.pace
        self._began = self._counted_upto = time.monotonic()
        self._database_seconds = 0.0  # of the batch in hand, when it was last looked at
        self._is_scout = False

    @property
    def is_outdated(self) -> bool:
        """The balancer would say so too, but only once another batch had begun."""
        return self._meter.changed_at > self._began

    @contextmanager
    def turn(self, rows: int) -> Iterator[bool]:
        """A new job's first sizeable batches go one at a time, until its load is known.

        Yields False if the job has meanwhile been given fewer threads.
        """
        meter = self._meter
        may_harm = rows > _HARMLESS_ROWS and meter.last_share >= _HARMLESS_SHARE
        if may_harm and not (self._pace or meter.is_known):
            began = time.monotonic()
            self._is_scout = meter.scouting.acquire(timeout=_LONGEST_TURN_SECONDS)
            self._counted_upto += time.monotonic() - began
            meter.is_known |= not self._is_scout
            if meter.is_known:
                self._end_turn()
        try:
            yield not (may_harm and self.is_outdated)
        finally:
            self._end_turn()

    def _end_turn(self) -> None:
        if self._is_scout:
            self._is_scout = False
            self._meter.scouting.release()

    @property
    def glance_seconds(self) -> float:
        return LIGHT_SECONDS if self._is_scout else math.inf

    def during_batch(self, footprint: Footprint) -> None:
        """A batch that waits elsewhere must not keep the job's other rows waiting."""
        seconds = time.monotonic() - self._counted_upto
        inside = footprint.database_seconds - self._database_seconds
        if footprint.statement_began or inside >= HEAVY_SHARE * seconds:
            return
        if self._is_scout and seconds >= LIGHT_SECONDS:
            self._meter.is_known = True
            self._end_turn()
        elif self._pace and seconds > PERIOD_SECONDS:
            self._counted_upto += seconds
            self._database_seconds += inside
            pace = self._meter.pace if self.is_outdated else self._pace
            usage = Usage(1, 1, seconds, inside)
            in_background(partial(self._meter.count, self._claim, pace, usage, None), "pacing")

    def after_batch(self, footprint: Footprint, outcome: Outcome) -> None:
        seconds, usage = time.monotonic() - self._counted_upto, Usage()
        if timing := outcome.timing:
            inside = footprint.database_seconds - self._database_seconds
            usage = Usage(1, timing.rows, seconds, inside, footprint.statements)
            self._meter.last_share = usage.share
        elif (failure := outcome.failure) and failure.fault == "lost_race":
            was_asked = isinstance(failure.error, GaveWay) and not isinstance(
                failure.error, Deadlock
            )
            usage = Usage(deadlocks=int(not was_asked))
        self._database_seconds = 0.0
        # A first batch has one row, and pays for connecting.
        was_long = footprint.handler_seconds >= HEAVY_SECONDS and usage.rows > 1
        self._meter.long_batches = (self._meter.long_batches + 1) * was_long
        evidence = usage if self._meter.long_batches >= _LONG_BATCHES_IN_A_ROW else None
        if self._is_scout:
            evidence = self._meter.scouted(usage)
        self._meter.count(self._claim, self._pace, usage, evidence)
        self._counted_upto = time.monotonic()

    def rest(self, outcome: Outcome, leaving: threading.Event) -> None:
        """At a pace of less than one thread."""
        if (timing := outcome.timing) and self._pace and self._pace.threads < 1:
            leaving.wait((timing.seconds + timing.commit_seconds) * (1 / self._pace.threads - 1))
            self._counted_upto = time.monotonic()
