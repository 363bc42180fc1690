"""A dry run from start to end, in this process."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from copy import copy
from dataclasses import replace
from typing import Any, cast

from fanfold.reconcile.job import Definition
from fanfold.rehearsal import forecast, rollback, spread, stand_in
from fanfold.rehearsal.attempt import uncommittable
from fanfold.rehearsal.changes import Findings
from fanfold.rehearsal.report import Estimate, Rehearsal
from fanfold.rehearsal.sampling import Sampler, Stopped
from fanfold_dispatcher import since
from fanfold_shared.db.database import Database
from fanfold_shared.model import lanes
from fanfold_shared.model.error_text import report_of, traceback_for_log
from fanfold_shared.model.errors import Unreachable, UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.retry import RetryAfter
from fanfold_shared.runtime.deployment import Deployment
from fanfold_shared.runtime.log_fields import kept_in
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_logs import Lines
from fanfold_shared.store.scheduling import triggers
from fanfold_workers.attempt import Assignment
from fanfold_workers.sql.effects import Effects
from fanfold_workers.unit_of_work import EndedByHandler

SAMPLE_ROWS, SAMPLE_SECONDS = 1_000, 10.0  # whichever comes first, unless a limit is given
_STRETCHES = 8
_TRIED_TO_COMMIT = (
    "The handler tried to end the batch's transaction, in a procedure or on the driver's own "
    "connection. Nothing was committed, but a run would fail. Take the COMMIT or ROLLBACK out."
)


def rehearse(
    deployment: Deployment,
    job: Job,
    request: triggers.Request,
    threads: int,
    watch: Callable[[], None],
) -> Rehearsal:
    """`watch` is called often. It may raise `Stopped`, to get what has been found so far."""
    if isinstance(getattr(job.handler, "__self__", None), Definition):
        raise UsageError(
            f"Job {job.name!r} is a reconciliation, which only reads its sides, so a dry run has "
            "nothing to show. Run it."
        )
    deployment = copy(deployment)
    deployment.unit_of_work = uncommittable(cast(Any, deployment.unit_of_work))
    store = deployment.open_store(with_broker=False)
    with closing(store.transport):
        # A slot that has had its run may be rehearsed too, with its whole period.
        request = replace(request, rerun=request.slot is not None)
        return _DryRun(Node(deployment, store, {job.name: job}), job, request, threads).do(watch)


class _DryRun:
    def __init__(self, node: Node, job: Job, request: triggers.Request, threads: int) -> None:
        node.logs = self._logs = stand_in.UnstoredLogs(node)
        self._node, self._job, self._threads, self._limit = node, job, threads, request.row_limit
        self._claim = stand_in.claim_for(node, job, replace(request, row_limit=None))
        self._report = Rehearsal(job=job.name)
        self._findings = Findings(self._report, Effects(), node.logs.secrets.hide)
        self._sampler: Sampler | None = None

    def do(self, watch: Callable[[], None]) -> Rehearsal:
        report, began = self._report, time.monotonic()
        try:
            with (
                rollback.refusing_other_writes(),
                kept_in(Lines(self._logs, self._claim.row, None)),
            ):
                self._sample(watch)
        except Stopped as why:
            report.note(str(why))
        except RetryAfter as asked:
            report.note(f"It stopped, since the job was asked to wait for {asked.seconds:.0f} s.")
        except Unreachable:
            raise
        except Exception as error:
            said = str(error) if isinstance(error, UsageError) else report_of(error)
            said = _TRIED_TO_COMMIT if isinstance(error, EndedByHandler) else said
            report.error = self._findings.hide(traceback_for_log(said))
        finally:
            if self._sampler:
                self._sampler.close()
        report.seconds, report.logs = time.monotonic() - began, self._logs.lines()
        report.estimate = None if report.error else self._estimate()
        if any(self._job.hooks.values()):
            report.note("Its hooks were not called.")
        return report

    def _sample(self, watch: Callable[[], None]) -> None:
        node, claim, report = self._node, self._claim, self._report
        run = stand_in.UnstoredRun(node, self._job, claim)
        source = run.source(claim)
        start = None if source.since is None else since.start_now(node, run, source, claim)
        assignment = Assignment.of(node, run, claim, self._findings.effects, lambda: False)
        limit = self._limit or SAMPLE_ROWS
        total, stretches = spread.stretches(assignment.walk, start, min(_STRETCHES, limit), watch)
        report.items_total = total
        self._database = node.deployment.databases[assignment.writes_to or source.db]
        self._sampler = sampler = Sampler(assignment, claim, self._findings, watch)
        is_timed = not (self._limit or self._job.is_plain)
        seconds, is_whole = SAMPLE_SECONDS / len(stretches) if is_timed else math.inf, True
        for number, (after, upto) in enumerate(stretches):
            left = limit - sampler.rows_tried
            share = left if total <= limit else math.ceil(left / (len(stretches) - number))
            is_whole &= sampler.do(after, upto, share, seconds)
        report.items_total = sampler.rows_tried if is_whole else max(total, sampler.rows_tried)

    def _estimate(self) -> Estimate | None:
        sampler, report, settings = self._sampler, self._report, self._claim.settings
        if not (sampler and report.items_done):
            return None
        if sampler.calling and (refusals := sampler.calling.refusals):
            report.note(f"The service refused {refusals:,} calls, so a run may well be slower.")
        if settings.during:
            report.note(f"The estimate leaves out its rests outside {settings.during}.")
        stretches = [each for each in sampler.stretches if each] or [sampler.untimed[-1:]]
        calls = sampler.calling.figures() if sampler.calling else None
        return forecast.estimate(report.items_total, stretches, self._capacity(), calls)

    def _capacity(self) -> forecast.Capacity:
        fleet, settings = self._node.store.fleet(), self._claim.settings
        lane = lanes.for_queue(settings.queue)
        workers = len(fleet.serving(lane))
        threads = fleet.threads(lane) or self._threads
        threads = 1 if self._job.is_plain else min(threads, settings.threads or threads)
        where = f"on {threads} thread{'s' * (threads > 1)} of "
        where += "the fleet" if workers else "one process"
        processes, round_trip = min(workers or 1, threads), _round_trip(self._database)
        return forecast.Capacity(threads, processes, settings.rate, round_trip, where)


def _round_trip(database: Database) -> float:
    """The part of a statement's wait that is the network's, which threads do not compete for."""
    waits = []
    with database.reading() as connection:
        for _ in range(5):
            began, cpu = time.monotonic(), time.thread_time()
            connection.exec_driver_sql("SELECT 1")
            waits.append(time.monotonic() - began - (time.thread_time() - cpu))
    return max(min(waits), 0)
