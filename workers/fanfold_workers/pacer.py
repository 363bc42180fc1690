"""Reports what a worker's batches ask of their databases, so that the fleet can find its pace.

A job that spends little time in its database is not reported, and so pays nothing for this.
"""

import hashlib
import logging
import math
import threading
import time
from collections import defaultdict, deque

from fanfold_shared.db import outsiders
from fanfold_shared.db.database import Database, Databases
from fanfold_shared.db.lag import Lag
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.pace import MOST_LAG_SECONDS, PERIOD_SECONDS, Pace, Report, Usage
from fanfold_shared.runtime.consumer import about
from fanfold_shared.runtime.node import Node
from fanfold_shared.store.work import paces
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.attempt import Outcome
from fanfold_workers.footprint import Footprint
from fanfold_workers.unit_of_work import Deadlock, GaveWay

log = logging.getLogger("fanfold")
_REPORTS_A_SECOND = 20  # for one job, from the whole fleet
_LIGHT_SECONDS = 1.0  # how often a job with no pace is looked at
_EVIDENCE_SECONDS = 0.03  # in the database, before a job is judged by its share
_LAG_SECONDS, _LAG_AFTER_ERROR_SECONDS = 0.5, 60.0  # between looks
_OUTSIDERS_SECONDS = 5.0  # between looks, once some have been seen


class Pacing:
    """One shard's part: it counts each batch, and keeps to its job's pace."""

    def __init__(self, pacer: "Pacer", claim: Claim, database: Database) -> None:
        self._pacer = pacer
        self._claim = claim
        self._database = database
        self._pace = claim.settings.pace
        self._began = self._counted_upto = time.monotonic()

    def after_batch(self, footprint: Footprint, outcome: Outcome, leaving: threading.Event) -> bool:
        """Rest if the pace is less than a thread. False if the pace has changed."""
        seconds, usage = time.monotonic() - self._counted_upto, Usage()
        if timing := outcome.timing:
            usage = Usage(1, timing.rows, seconds, footprint.database_seconds, footprint.statements)
        elif failure := outcome.failure:
            is_deadlock = isinstance(failure.error, Deadlock) or not isinstance(
                failure.error, GaveWay
            )
            usage = Usage(deadlocks=int(failure.fault == "lost_race" and is_deadlock))
        if self._pacer.count(self._claim, self._pace, self._database, usage) > self._began:
            return False
        if timing and self._pace and self._pace.threads < 1:
            leaving.wait((timing.seconds + timing.commit_seconds) * (1 / self._pace.threads - 1))
        self._counted_upto = time.monotonic()
        return True


class _Gauges:
    """Of one database."""

    def __init__(self, database: Database, databases: Databases) -> None:
        self._database = database
        self._lag = Lag(database, databases.distinct())
        self._round_trips: deque[float] = deque(maxlen=500)
        self._lag_at = 0.0
        self._outsiders_until = 0.0
        self._looking = threading.Lock()
        url = database.url
        self.address = hashlib.sha256(f"{url.host}:{url.port}/{url.database}".encode()).hexdigest()

    def round_trip(self) -> float:
        """Time on the network is no load. A busy server answers late, so the quickest counts."""
        with self._database.reading() as connection:
            for _ in range(1 if self._round_trips else 3):
                with (probe := Footprint()).statement():
                    connection.exec_driver_sql("SELECT 1")
                self._round_trips.append(probe.database_seconds)
        return min(self._round_trips)

    def sees_outsiders(self) -> bool:
        if time.monotonic() >= self._outsiders_until and outsiders.are_busy(self._database):
            self._outsiders_until = time.monotonic() + _OUTSIDERS_SECONDS
        return time.monotonic() < self._outsiders_until

    def lag(self) -> float | None:
        """None if it is too soon to look again."""
        with self._looking:
            if time.monotonic() < self._lag_at:
                return None
            self._lag_at = time.monotonic() + _LAG_AFTER_ERROR_SECONDS
            seconds = self._lag.seconds()
            self._lag_at = time.monotonic() + _LAG_SECONDS
            return seconds


class _Meter:
    """One job's batches since its last report."""

    def __init__(self) -> None:
        self.usage: dict[Pace | None, Usage] = {}
        self.since = time.monotonic()
        self.due_at = self.since + _LIGHT_SECONDS
        self.changed_at = -math.inf  # when a report last came back with another pace
        self.is_screened = False  # its first batches have been judged
        self.counting = threading.Lock()
        self.reporting = threading.Lock()


class Pacer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._meters: defaultdict[int, _Meter] = defaultdict(_Meter)
        self._gauges: dict[Database, _Gauges] = {}

    def count(self, claim: Claim, pace: Pace | None, database: Database, batch: Usage) -> float:
        """Returns when this process last learned of a change in the job's pace.

        The balancer would tell each thread too, but only once it had begun another batch.
        """
        meter = self._meters[claim.row.job_id]
        with meter.counting:
            usage = meter.usage[pace] = meter.usage.get(pace, Usage()).plus(batch)
        is_urgent = not pace and (batch.deadlocks or (_is_heavy(usage) and not meter.is_screened))
        is_due = is_urgent or batch.deadlocks or time.monotonic() >= meter.due_at
        # Until a job has a pace, all of its threads wait for one.
        if is_due and meter.reporting.acquire(blocking=bool(is_urgent)):
            try:
                self._report(claim, database, meter)
            except Exception as error:
                log.info("Could not report the job's pace: %s", in_words(error), extra=about(claim))
            finally:
                meter.reporting.release()
        return meter.changed_at

    def _report(self, claim: Claim, database: Database, meter: _Meter) -> None:
        store, pace, now = self._node.store, claim.settings.pace, time.monotonic()
        if now - meter.changed_at < PERIOD_SECONDS and not pace:
            return
        with meter.counting:
            usage, seconds = meter.usage.get(pace), now - meter.since
            meter.usage, meter.since, meter.due_at = {}, now, now + _LIGHT_SECONDS
        if not usage or not (pace or usage.database_seconds or usage.deadlocks):
            return
        if database not in self._gauges:
            self._gauges[database] = _Gauges(database, self._node.deployment.databases)
        gauges = self._gauges[database]
        may_be_heavy = _is_heavy(usage) or usage.database_seconds > seconds / 2
        if pace or may_be_heavy:
            usage = usage.less_round_trips(gauges.round_trip())
        is_heavy = _is_heavy(usage) or usage.database_seconds > max(seconds, _LIGHT_SECONDS) / 2
        meter.is_screened = may_be_heavy and not is_heavy
        lag = gauges.lag()
        if not (pace or is_heavy or usage.deadlocks or (lag or 0) > MOST_LAG_SECONDS):
            return
        fleet = store.fleet()
        threads = max(fleet.threads(claim.work_lane), 1)
        most = min(claim.row.concurrency or claim.settings.concurrency or threads, threads)
        found = paces.report(
            store,
            gauges.address,
            Report(claim.row.job_id, pace, usage, most, lag, gauges.sees_outsiders()),
        )
        if found != pace:
            meter.changed_at = time.monotonic()
        if found:
            reporters = min(len(fleet.serving(claim.work_lane)), math.ceil(found.threads))
            meter.due_at = now + max(PERIOD_SECONDS / 2, reporters / _REPORTS_A_SECOND)


def _is_heavy(usage: Usage) -> bool:
    return usage.database_seconds >= _EVIDENCE_SECONDS and usage.share >= 1 / 3
