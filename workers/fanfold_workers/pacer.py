"""Reports what a worker's batches ask of their databases, so that the fleet can find its pace.

A job that spends little time in its database is not reported, and so pays nothing for this. On a
busy machine any statement may be slow, so it takes one of these to call a job *heavy*: batches
that ran alone, several in a row whose statements took long, or a load that lasts.
"""

import hashlib
import logging
import math
import threading
import time
from collections import deque

from fanfold_shared.db import outsiders
from fanfold_shared.db.database import Database, Databases
from fanfold_shared.db.lag import Lag
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.pace import MOST_LAG_SECONDS, Pace, Report, Usage, threads_under
from fanfold_shared.runtime.consumer import about
from fanfold_shared.runtime.node import Node
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import paces
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.footprint import Footprint

log = logging.getLogger("fanfold")
HEAVY_SHARE = 1 / 3
HEAVY_SECONDS = 0.1  # in the database, before a job may be called heavy
LIGHT_SECONDS = 0.03  # of scouting, before it may be called light
_LASTING_SECONDS = 3.0
_REPORT_SECONDS = 0.1
_REPORTS_A_SECOND = 20  # at most, for one job from the whole fleet
_UNREPORTED_SECONDS = 1.0  # how often a job that is not reported is looked at
_LAG_SECONDS, _LAG_AFTER_ERROR_SECONDS = 0.5, 60.0  # between looks
_OUTSIDERS_SECONDS = 5.0  # between looks, once some have been seen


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


class Meter:
    """One job's batches on one database, since this process last reported them."""

    def __init__(self, store: Store, gauges: _Gauges) -> None:
        self.pace: Pace | None = None  # as the last report found it
        self.changed_at = -math.inf  # when a report last changed the job's threads
        self.is_known = False  # whether the job is heavy or light
        self.last_share = 0.0
        self.long_batches = 0  # in a row, whose handlers' statements took long
        self.scouting = threading.Lock()
        self._store = store
        self._gauges = gauges
        self._usage: dict[Pace | None, Usage] = {}
        self._scouted = Usage()
        self._heavy_since = math.inf
        self._since = time.monotonic()
        self._due_at = self._since + _UNREPORTED_SECONDS
        self._counting = threading.Lock()
        self._reporting = threading.Lock()

    def scouted(self, batch: Usage) -> Usage:
        """Add a batch that ran alone to the earlier ones."""
        self._scouted = usage = self._scouted.plus(batch)
        self.is_known |= usage.seconds >= LIGHT_SECONDS and usage.share < HEAVY_SHARE
        return usage

    def count(self, claim: Claim, pace: Pace | None, batch: Usage, evidence: Usage | None) -> None:
        """`evidence` is of batches that are enough to judge the job by."""
        with self._counting:
            self._usage[pace] = self._usage.get(pace, Usage()).plus(batch)
        is_news = evidence is not None and _is_heavy(evidence) and not (pace or self.pace)
        is_urgent = is_news or batch.deadlocks > 0
        if (is_urgent or time.monotonic() >= self._due_at) and self._reporting.acquire(is_urgent):
            try:
                if not (is_news and self.pace):  # or another thread has just done it
                    self._report(claim, pace, evidence if is_news else None)
            except Exception as error:
                log.info("Could not report the job's pace: %s", in_words(error), extra=about(claim))
            finally:
                self.is_known |= is_news
                self._reporting.release()

    def _report(self, claim: Claim, pace: Pace | None, evidence: Usage | None) -> None:
        gauges, now = self._gauges, time.monotonic()
        with self._counting:
            usage, seconds = evidence or self._usage.pop(pace, Usage()), now - self._since
            self._usage, self._since, self._due_at = {}, now, now + _UNREPORTED_SECONDS
        if not (usage.database_seconds or usage.deadlocks or (pace and usage.rows)):
            return
        if pace or _is_heavy(usage, seconds):
            usage = usage.less_round_trips(gauges.round_trip())
        lag = gauges.lag()
        self._heavy_since = min(self._heavy_since, now) if _is_heavy(usage, seconds) else math.inf
        is_heavy = now - self._heavy_since >= (0 if evidence else _LASTING_SECONDS)
        if not (pace or is_heavy or usage.deadlocks or (lag or 0) > MOST_LAG_SECONDS):
            return
        fleet = self._store.fleet()
        threads = max(fleet.threads(claim.work_lane), 1)
        most = min(claim.row.concurrency or claim.settings.concurrency or threads, threads)
        report = Report(claim.row.job_id, pace, usage, most, lag, gauges.sees_outsiders())
        self.pace = found = paces.report(self._store, gauges.address, report)
        self.is_known = True
        if threads_under(found, most) != threads_under(pace, most):
            self.changed_at = time.monotonic()
        if found:
            reporters = min(len(fleet.serving(claim.work_lane)), math.ceil(found.threads))
            self._due_at = now + max(_REPORT_SECONDS, reporters / _REPORTS_A_SECOND)


def _is_heavy(usage: Usage, within_seconds: float = math.inf) -> bool:
    """Whether each thread keeps much of a session busy, or all of them together half of one."""
    if usage.database_seconds > max(within_seconds, _UNREPORTED_SECONDS) / 2:
        return True
    return usage.share >= HEAVY_SHARE and usage.database_seconds >= HEAVY_SECONDS


class Pacer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._meters: dict[tuple[int, Database], Meter] = {}
        self._gauges: dict[Database, _Gauges] = {}

    def meter_for(self, job_id: int, database: Database) -> Meter:
        if (job_id, database) not in self._meters:
            gauges = _Gauges(database, self._node.deployment.databases)
            meter = Meter(self._node.store, self._gauges.setdefault(database, gauges))
            self._meters.setdefault((job_id, database), meter)
        return self._meters[job_id, database]
