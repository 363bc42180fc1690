"""Holding back: when nearly every row fails, the cause is an outage and not the rows.

A run that holds back sends one row now and then as a probe, and goes on when one succeeds.
"""

from enum import Enum, auto
from typing import Any

from sqlalchemy import ColumnElement, Double, bindparam, func, select, update

from fanfold_shared.model.rows import RunRow
from fanfold_shared.model.states import OPEN
from fanfold_shared.store import alerts, events, registry
from fanfold_shared.store.core import Change, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.schema import shards
from fanfold_shared.store.work import allowance, settle, totals
from fanfold_shared.store.work.shards import Claim

# Counts of rows that have failed with no batch succeeding in between.
_DOUBTFUL_FAILURES = 5
_FEWEST_FAILURES = 20
_MOST_FAILURES = 1_000
_GOOD_FOR_EACH_BAD = 4
_OUTAGE_SECONDS = 15.0  # with no success, after which the fewest failures are enough
_FIRST_PROBE_SECONDS = 0.25
_LAST_PROBE_SECONDS = 5.0
_REFUND = {
    "state": "ready",
    "attempts": 0,
    "not_before": 0,
    "is_deferred": False,
    "failed_at": None,
}


def _failed_since(moment: Any) -> tuple[ColumnElement[bool], ...]:
    return shards.c.state.in_((*OPEN, "failed")), shards.c.failed_at >= moment


_OF_RUN = shards.c.run_id == bindparam("run")
_SINCE = bindparam("since", type_=Double)
_PROGRESS = (
    select(func.coalesce(func.max(shards.c.progressed_at), _SINCE).label("at"))
    .where(_OF_RUN, shards.c.state.in_((*OPEN, "closed", "failed")))
    .where(shards.c.kind == "work", shards.c.progressed_at > _SINCE)
    .subquery()
)
_FAILURES_SINCE_PROGRESS = select(
    _PROGRESS.c.at,
    select(func.count())
    .where(_OF_RUN, *_failed_since(_PROGRESS.c.at))
    .correlate(_PROGRESS)
    .scalar_subquery(),
)
_UNTRIED = (
    select(shards.c.id)
    .where(_OF_RUN, shards.c.state.in_(OPEN), shards.c.failed_at.is_(None))
    .limit(1)
)


class Verdict(Enum):
    BAD_ROWS = auto()  # each is retried or set aside as usual
    DOUBTFUL = auto()  # none is set aside while other rows can still tell
    OUTAGE = auto()  # the run holds back, and the rows get their attempts back


def judge(failures: int, seconds: float, rows: totals.Totals, is_from_network: bool) -> Verdict:
    """`failures` rows have failed in the `seconds` since a batch last succeeded."""
    if failures < _DOUBTFUL_FAILURES:
        return Verdict.BAD_ROWS
    enough = _FEWEST_FAILURES if seconds > _OUTAGE_SECONDS else failures_to_hold(rows.done)
    # Near a run's end the good rows are done, and one bad account looks like an outage.
    could_all_be_bad = rows.left + rows.failed <= min(
        rows.done // _GOOD_FOR_EACH_BAD, _MOST_FAILURES
    )
    if failures < enough or (could_all_be_bad and not is_from_network):
        return Verdict.DOUBTFUL
    return Verdict.OUTAGE


def failures_to_hold(rows_done: int) -> int:
    """2% of the rows done, within bounds: a bad account is a small share of a run."""
    return min(max(rows_done // 50, _FEWEST_FAILURES), _MOST_FAILURES)


def after_failure(change: Change, job: LockedJob, run_id: int, is_from_network: bool) -> None:
    """Call once a row's failure is written, if something other than the row may be its cause."""
    run = settle.read_run(change, run_id)
    if run.state != "running" or run.error or not job.settings.hold_for:
        return
    if run.held_since:
        return _after_failed_probe(change, job, run_id, held_for=job.now - run.held_since)
    this = {"run": run_id, "since": run.progressed_at or 0}
    progressed_at, failures = change.execute(_FAILURES_SINCE_PROGRESS, this).one()
    if failures < _DOUBTFUL_FAILURES:  # spares the usual failure a query for the totals
        return
    rows = totals.read(change.connection, run_id)
    suspects = update(shards).where(shards.c.run_id == run_id, *_failed_since(progressed_at))
    match judge(failures, job.now - progressed_at, rows, is_from_network):
        case Verdict.DOUBTFUL if change.execute(_UNTRIED, {"run": run_id}).first():
            set_aside = suspects.where(shards.c.state == "failed")
            change.execute(set_aside.values(state="ready", not_before=0, is_deferred=True))
        case Verdict.OUTAGE:
            change.execute(suspects.where(shards.c.state != "running").values(_REFUND))
            _hold_back(change, job, run)


def _hold_back(change: Change, job: LockedJob, run: RunRow) -> None:
    settle.revise(change, run, held_since=job.now, probe_at=job.now + _FIRST_PROBE_SECONDS)
    allowance.withdraw(change, run.id)
    cause = settle.last_error(change.connection, run.id)
    why = f"as nearly every row fails. The last error: {cause}"
    alerts.record(change, "held", job.name, run.id, f"Run {run.id} holds back, {why}")
    events.of_run(change, run, "held", f"Held back, {why}")


def _after_failed_probe(change: Change, job: LockedJob, run_id: int, held_for: float) -> None:
    pause = min(max(held_for / 4, _FIRST_PROBE_SECONDS), _LAST_PROBE_SECONDS)
    settle.write_run(change, run_id, probe_at=job.now + pause)
    # A last attempt that was under way when the hold began does not count either.
    late = (shards.c.run_id == run_id, shards.c.state == "failed", shards.c.ended_at >= job.now)
    change.execute(update(shards).where(*late, shards.c.failed_at.is_not(None)).values(_REFUND))


def lift(store: Store, claim: Claim) -> None:
    """A probe worked, so the run goes on."""
    with store.change() as change:
        job = registry.lock(change, claim.row.job_id)
        run = settle.read_run(change, claim.row.run_id)
        if run.held_since:
            settle.revise(change, run, held_since=None, progressed_at=job.now)
            events.of_run(change, run, "released", "Went on, as a row succeeded.")
            settle.advance(change, job, run.id)
