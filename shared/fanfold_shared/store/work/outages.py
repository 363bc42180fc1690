"""Holding back: when nearly everything fails, the cause is not a row."""

from typing import Any

from sqlalchemy import ColumnElement, Double, bindparam, func, select, update

from fanfold_shared.store import alerts, registry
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
    return shards.c.state.in_((*settle.OPEN, "failed")), shards.c.failed_at >= moment


_OF_RUN = shards.c.run_id == bindparam("run")
_SINCE = bindparam("since", type_=Double)
_PROGRESS = (
    select(func.coalesce(func.max(shards.c.progressed_at), _SINCE).label("at"))
    .where(_OF_RUN, shards.c.state.in_((*settle.OPEN, "closed", "failed")))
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


def failures_to_hold(rows_done: int) -> int:
    """How many rows must fail with none succeeding. A bad account is a small share of a run."""
    return min(max(rows_done // 50, _FEWEST_FAILURES), _MOST_FAILURES)


def _could_all_be_bad(rows: totals.Totals) -> bool:
    """Other slots finish the good rows first, and leave a bad account looking like an outage."""
    return rows.left + rows.failed <= min(rows.done // _GOOD_FOR_EACH_BAD, _MOST_FAILURES)


def after_failure(change: Change, job: LockedJob, run_id: int, is_from_network: bool) -> None:
    run = settle.read_run(change, run_id)
    if run.state != "running" or run.error or not job.settings.hold_for:
        return
    if run.held_since:
        pause = min(max((job.now - run.held_since) / 4, _FIRST_PROBE_SECONDS), _LAST_PROBE_SECONDS)
        settle.write_run(change, run_id, probe_at=job.now + pause)
        # A last attempt that was under way when the hold began does not count either.
        late = (shards.c.run_id == run_id, shards.c.state == "failed", shards.c.ended_at >= job.now)
        change.execute(update(shards).where(*late, shards.c.failed_at.is_not(None)).values(_REFUND))
        return
    this = {"run": run_id, "since": run.progressed_at or 0}
    progressed_at, failures = change.execute(_FAILURES_SINCE_PROGRESS, this).one()
    if failures < _DOUBTFUL_FAILURES:
        return
    since_progress = (shards.c.run_id == run_id, *_failed_since(progressed_at))
    rows = totals.read(change.connection, run_id)
    is_lasting = job.now - progressed_at > _OUTAGE_SECONDS
    enough = _FEWEST_FAILURES if is_lasting else failures_to_hold(rows.done)
    if failures < enough or (_could_all_be_bad(rows) and not is_from_network):
        # It may be the start of one, so none is set aside while other rows can still tell.
        untried = select(shards.c.id).where(
            shards.c.run_id == run_id, shards.c.state.in_(settle.OPEN), shards.c.failed_at.is_(None)
        )
        if change.execute(untried.limit(1)).first():
            doubtful = update(shards).where(*since_progress, shards.c.state == "failed")
            change.execute(doubtful.values(state="ready", not_before=0, is_deferred=True))
        return
    # These rows were not at fault, so they get their attempts back.
    change.execute(
        update(shards).where(*since_progress, shards.c.state != "running").values(_REFUND)
    )
    settle.revise(change, run, held_since=job.now, probe_at=job.now + _FIRST_PROBE_SECONDS)
    allowance.withdraw(change, run_id)
    cause = settle.last_error(change.connection, run_id)
    message = f"Run {run_id} holds back, as nearly every row fails. The last error: {cause}"
    alerts.record(change, "held", job.name, run_id, message)


def lift(store: Store, claim: Claim) -> None:
    """A probe worked, so the run goes on."""
    with store.change() as change:
        job = registry.lock(change, claim.row.job_id)
        run = settle.read_run(change, claim.row.run_id)
        if run.held_since:
            settle.revise(change, run, held_since=None, progressed_at=job.now)
            settle.advance(change, job, run.id)
