"""How far a run has got and how fast it goes, with a cache for what is costly to read."""

import threading
import time
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import takewhile
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from fanfold.status.fleet_state import FleetState
from fanfold.status.models import Calls, to_datetime
from fanfold_shared.model import lanes
from fanfold_shared.model.allowance import Allowance
from fanfold_shared.model.call_figures import CallFigures
from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.pace import Pace
from fanfold_shared.model.rows import RunRow, RunWithSettings
from fanfold_shared.model.run_clock import Point, recent_rate, seconds_run
from fanfold_shared.model.states import OPEN
from fanfold_shared.store import reconciling
from fanfold_shared.store.reports import fleet as fleet_reports
from fanfold_shared.store.reports import shards
from fanfold_shared.store.scheduling.triggers import REQUEST_KEY
from fanfold_shared.store.work import readings, settle, totals

_SAMPLE = 200
_NEARLY_ALL = 0.999  # with every row done, `on_success` may still fail
_SHARDS_PER_SECOND = 10_000  # an answer that read this many shards is cached for a second
_FEW_SHARDS = 2_000  # an answer that read no more is not cached
_CACHE_SIZE = 256

Answer = TypeVar("Answer")
_cache: dict[Hashable, tuple[float, Any]] = {}
_cache_lock = threading.Lock()


class ShardCounts(NamedTuple):
    """A run's totals, and its unfinished shards in groups."""

    totals: totals.Totals
    groups: list[shards.UnfinishedShards]


class Progress:
    """The figures of one run. Each is read from the database when it is first asked for."""

    def __init__(self, fleet: FleetState, run: RunWithSettings) -> None:
        self.fleet = fleet
        self.run = run
        self.settings = JobSettings.of(run.definition, run.overrides)
        self.allowance = Allowance.of(self.settings, run)
        # as configured, for display
        self.concurrency = run.concurrency or self.settings.concurrency

    @cached_property
    def counts(self) -> ShardCounts:
        run, connection = self.run, self.fleet.connection
        if run.state == "succeeded" or run.started_at is None:
            return ShardCounts(totals.Totals(run.done, 0, 0, run.counters), [])

        def read() -> tuple[ShardCounts, int]:
            groups = shards.unfinished(connection, run.id, self.fleet.now)
            return ShardCounts(totals.read(connection, run.id), groups), sum(
                g.shards for g in groups
            )

        return cached(run, "counts", read)

    @cached_property
    def open(self) -> list[shards.UnfinishedShards]:
        return [group for group in self.counts.groups if group.state in OPEN]

    @cached_property
    def running(self) -> list[fleet_reports.RunningShard]:
        """Its running shards, the one that has gone longest without a checkpoint first."""
        running = fleet_reports.running(self.fleet.connection, self.run.id, by="run_id")
        return sorted(running, key=self.fleet.checkpoint_age, reverse=True)

    @property
    def closed_until(self) -> float | None:
        """When its job's hours next begin, if it rests until then."""
        has_rows_to_do = self.run.hook is None
        return self.settings.closed_until(self.fleet.now, self.run.zone) if has_rows_to_do else None

    @property
    def pace(self) -> Pace | None:
        """Its job's pace, if that is what keeps it from having more threads."""
        pace, run = self.settings.pace, self.run
        threads = self.fleet.live.threads(lanes.for_shard("work", run.queue, run.home))
        is_limiting = pace and pace.threads < min(threads, self.concurrency or threads)
        return pace if is_limiting and self.left else None

    @cached_property
    def calls(self) -> Calls | None:
        if not self.run.calls:
            return None
        figures = CallFigures.of(self.run.calls, self.fleet.live.lanes)
        return Calls(in_flight=figures.in_flight, latency=figures.latency, **vars(figures.counts))

    @property
    def is_planning(self) -> bool:
        return any(group.kind == "plan" for group in self.open)

    @property
    def left(self) -> int:
        groups = self.counts.groups
        return sum(int(group.rows_left) for group in groups if group.state != "failed")

    @property
    def seconds(self) -> float | None:
        return seconds_run(self.run, self.fleet.now)

    @cached_property
    def rate(self) -> float | None:
        """Rows a second: lately while it runs, and overall once it has ended."""
        run, seconds = self.run, self.seconds
        if seconds is None or self.settings.plain:
            return None
        if run.ended_at:
            return self.counts.totals.done / max(seconds, 0.001)
        if run.state != "running":
            return None
        # What it did before a pause, or under other limits, says nothing of its pace now.
        terms = readings.Terms.of(self.settings, run)
        taken = readings.of_run(self.fleet.connection, run.id, readings.LATEST)
        current = list(takewhile(lambda reading: reading.terms == terms, reversed(taken)))
        points = [Point(reading.seconds, reading.done) for reading in reversed(current)]
        if len(current) == len(taken) <= 2 and not run.idle_seconds:
            points.insert(0, Point(0, 0))
        return recent_rate(self.up_to_now(points), seconds) if points else None

    def up_to_now(self, points: list[Point]) -> list[Point]:
        """With the last commit, if it came after them."""
        run, sums, last = self.run, self.counts.totals, points[-1]
        if sums.done <= last.done:
            return points
        seconds = seconds_run(run, sums.committed_at or self.fleet.now) or 0
        return [*points, Point(max(seconds, last.seconds), sums.done)]

    @cached_property
    def row_seconds(self) -> float | None:
        """The time that one thread needs for a row."""
        # Workers' own figures are the most recent, and leave out waiting for `rate=`.
        reports = (self.fleet.report_on(shard).get("row_seconds") for shard in self.running)
        if reported := [seconds for seconds in reports if seconds]:
            return fmean(reported)
        sample: list[shards.Pace] = [*self.running]
        for state in ("closed", "done"):
            sample += shards.latest(self.fleet.connection, self.run.id, state, _SAMPLE)
        timed = [
            (shard.done, shard.progressed_at - shard.started_at)
            for shard in sample
            if shard.kind == "work" and shard.done and shard.progressed_at
            if shard.progressed_at > shard.started_at
        ]
        rows = sum(done for done, _ in timed)
        return sum(seconds for _, seconds in timed) / rows if rows else None

    @property
    def seconds_left(self) -> float | None:
        is_known = self.run.state == "running" and not self.is_planning
        return self.left / self.rate if is_known and self.rate else None

    def summary(self) -> dict[str, Any]:
        """The fields of a `RunSummary`."""
        run, sums = self.run, self.counts.totals
        rows = sums.done + sums.failed + self.left
        progress = min(sums.done / rows, _NEARLY_ALL) if rows else None
        error = run.error
        if run.state == "failed" and not error:
            error = settle.last_error(self.fleet.connection, run.id)
        times = ("created_at", "start_at", "started_at", "ended_at")
        same = ("id", "job", "state", "origin", "queue", "scheduled_for", "slots", "reason")
        return {
            **{name: getattr(run, name) for name in same},
            **{name: to_datetime(getattr(run, name)) for name in times},
            "key": None if (run.key or "").startswith(REQUEST_KEY) else run.key,
            "triggered_by": run.triggered_by,
            "note": run.note,
            "zone": run.zone,
            "made_up": run.made_up or 0,
            "seconds": self.seconds,
            "items_done": sums.done,
            "items_failed": sums.failed,
            "items_left": self.left,
            "is_planning": self.is_planning,
            "progress": 1.0 if run.state == "succeeded" else None if run.pruned_at else progress,
            "counters": sums.counters,
            "error": error,
            **self._as_reconciliation(),
        }

    def _as_reconciliation(self) -> dict[str, Any]:
        """Its items are parts of the work, so the rows of its longer side are shown instead."""
        if self.run.state != "succeeded" or "left_rows" not in self.counts.totals.counters:
            return {}
        if not (
            found := reconciling.figures_of(self.fleet.connection, [self.run.id]).get(self.run.id)
        ):
            return {}
        return {"verdict": reconciling.verdict_of(found), "items_done": reconciling.rows_of(found)}


def cached(run: RunRow, aspect: str, read: Callable[[], tuple[Answer, int]]) -> Answer:
    """Call `read`, or return its cached answer for this `aspect` of the run.

    `read` returns the answer and the number of shards that it read. The more shards, the longer the
    answer is cached (5 s for 50,000), so that watching a huge run does not load the database. A
    pause, a retry or the run's end changes the cache key, and so shows at once.
    """
    key = (aspect, run.token, run.state, run.revision, run.pruned_at)
    expires, answer = _cache.get(key, (0.0, None))
    if time.monotonic() >= expires:
        answer, shards = read()
        if shards > _FEW_SHARDS:
            with _cache_lock:
                _cache.pop(key, None)
                _cache[key] = (time.monotonic() + shards / _SHARDS_PER_SECOND, answer)
                if len(_cache) > _CACHE_SIZE:
                    del _cache[next(iter(_cache))]
    return answer  # type: ignore[no-any-return]


def clear_cache() -> None:
    with _cache_lock:
        _cache.clear()
