"""What operators do to a run: pause, resume, cancel, retry, and change its limits."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import bindparam, select, update

from fanfold_shared.db.faults import again_after_deadlock, again_after_disconnect
from fanfold_shared.model import actors, lanes
from fanfold_shared.model.actors import Actor
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.rows import JobRow, NamedRun, RunRow
from fanfold_shared.model.states import FINAL, RunState
from fanfold_shared.store import events, long_writes, registry
from fanfold_shared.store.core import Change, Store
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.schema import jobs, runs, shards
from fanfold_shared.store.work import allowance, settle, totals

_RUN = (
    select(runs, jobs.c.name.label("job"))
    .join_from(runs, jobs, jobs.c.id == runs.c.job_id)
    .where(runs.c.id == bindparam("run"), runs.c.namespace == bindparam("namespace"))
)


@again_after_disconnect
def find(store: Store, run_id: int) -> NamedRun:
    with store.reading() as connection:
        this = {"run": run_id, "namespace": store.namespace}
        if 0 < run_id < 2**63 and (run := connection.execute(_RUN, this).first()):
            return run
    raise UsageError(f"There is no run {run_id}. `fanfold status` lists the recent ones.")


def totals_of(store: Store, run_id: int) -> totals.Totals:
    with store.reading() as connection:
        return totals.read(connection, run_id)


def cause_of_failure(store: Store, run: RunRow) -> str | None:
    if run.error or run.state != "failed":
        return run.error
    with store.reading() as connection:
        return settle.last_error(connection, run.id)


@contextmanager
def _locked(store: Store, run_id: int) -> Iterator[tuple[Change, LockedJob, RunRow]]:
    job_id = find(store, run_id).job_id
    with store.change() as change:
        job = registry.lock(change, job_id)
        yield change, job, settle.read_run(change, run_id)


def _take_up(change: Change, job: LockedJob, run: RunRow, **values: object) -> None:
    settle.revise(change, run, state="waiting", **values)
    settle.advance(change, job, run.id)  # starts it, if its turn has come
    settle.advance(change, job, run.id)  # and then queues its shards


def _require(run: RunRow, action: str, *states: RunState) -> None:
    if run.state not in states:
        cure = " Use `retry` to do what is left." if run.state in ("failed", "cancelled") else ""
        raise UsageError(f"Run {run.id} cannot be {action}: its state is {run.state}.{cure}")


def _is_done_already(change: Change, run: RunRow, kind: events.Kind) -> bool:
    """Whether the run was taken up in this way before, and has gone on or succeeded since."""
    has_gone_on = run.state in ("waiting", "running", "succeeded")
    return has_gone_on and events.has_happened(change, run.id, kind)


@again_after_deadlock
def pause(store: Store, run_id: int, note: str | None = None) -> None:
    by = actors.current(note)
    with _locked(store, run_id) as (change, job, run):
        if run.state != "paused" and not events.is_repeat(change, job.id, by):
            _require(run, "paused", "waiting", "running")
            events.of_run(change, run, "paused", "Paused.", by)
            settle.pause(change, job, run)


@again_after_deadlock
def resume(store: Store, run_id: int, note: str | None = None) -> None:
    by = actors.current(note)
    with _locked(store, run_id) as (change, job, run):
        if not (_is_done_already(change, run, "resumed") or events.is_repeat(change, job.id, by)):
            _require(run, "resumed", "waiting", "running", "paused")
            if run.state != "paused":
                return
            events.of_run(change, run, "resumed", "Resumed.", by, job.now)
            _take_up(change, job, run)


@again_after_deadlock
def cancel(store: Store, run_id: int, note: str | None = None) -> None:
    by = actors.current(note)
    asking = long_writes.asking_to_cancel(store, find(store, run_id).token, by)
    with asking, _locked(store, run_id) as (change, job, run):
        if run.state != "cancelled" and not events.is_repeat(change, job.id, by):
            _require(run, "cancelled", "waiting", "running", "paused")
            cancel_locked(change, job, run, by)
            settle.admit(change, job)


def cancel_locked(change: Change, job: LockedJob, run: RunRow, by: Actor | None = None) -> None:
    """End the run now. Batches in hand find their shards cancelled, and roll back."""
    message = "Cancelled." if by else "Cancelled, to make room for the run of a later slot."
    events.of_run(change, run, "cancelled", message, by)
    settle.cancel_shards(change, run.id)
    settle.revise(change, run)
    settle.end(change, job, run, "cancelled")


@again_after_deadlock
def retry(store: Store, run_id: int, note: str | None = None) -> None:
    """Open again the shards that failed or were cancelled, and no others."""
    by = actors.current(note)
    with _locked(store, run_id) as (change, job, run):
        if _is_done_already(change, run, "retried") or events.is_repeat(change, job.id, by):
            return
        if run.state not in ("failed", "cancelled"):
            cure = "" if run.state in FINAL else " To go on with it, use `fanfold resume`."
            raise UsageError(
                f"Only a failed or cancelled run can be retried, and run {run_id} is {run.state}."
                + cure
            )
        if run.taken_by:
            raise UsageError(f"Run {run.taken_by} has taken over what run {run_id} left undone.")
        if run.pruned_at:
            raise UsageError(f"Run {run_id} is too old to retry: its progress has been cleaned up.")
        if run.state == "failed":  # its row is about to forget that
            cause = run.error or settle.last_error(change.connection, run_id)
            message = "Failed. " + cause.partition("\n\n")[0]
            events.of_run(change, run, "failed", message, at=run.ended_at)
        events.of_run(change, run, "retried", "Retried.", by, job.now)
        of_run = shards.c.run_id == run_id
        undone = update(shards).where(of_run, shards.c.state.in_(("failed", "cancelled", "ready")))
        change.execute(undone.where(shards.c.kind == "failure").values(state="closed"))
        # They keep failed_at, or a list of bad rows would look like an outage.
        afresh = {"attempts": 0, "trials": 0, "not_before": 0, "is_deferred": False}
        change.execute(undone.values(state="ready", **afresh))
        # on_success keeps its one shard, whose receipt may show that it has committed.
        began = change.execute(select(shards.c.id).where(of_run, shards.c.kind == "success"))
        hook = "success" if began.first() else None
        _take_up(change, job, run, error=None, ended_at=None, hook=hook)


@again_after_deadlock
def set_limits(store: Store, run_id: int, note: str | None = None, **limits: float | None) -> None:
    """Give the run a `concurrency` or a `rate` of its own. None goes back to the job's."""
    by = actors.current(note)
    with _locked(store, run_id) as (change, job, run):
        if events.is_repeat(change, job.id, by):
            return
        _require(run, "given limits", "waiting", "running", "paused")
        if changes := [
            f"{name} from {_limit_in_words(getattr(run, name))} to {_limit_in_words(value)}"
            for name, value in limits.items()
            if value != getattr(run, name)
        ]:
            events.of_run(change, run, "limited", f"Changed {', and '.join(changes)}.", by)
        settle.revise(change, run, **limits)
        allowance.withdraw(change, run_id)
        settle.advance(change, job, run_id)


def _limit_in_words(limit: float | None) -> str:
    return "the job's" if limit is None else f"{limit:.10g}"


@again_after_deadlock
def adopt(store: Store, run_id: int, node: str) -> None:
    """Have one node do the rest of the run."""
    with _locked(store, run_id) as (change, job, run):
        if run.state not in FINAL:
            settle.move(change, run, node)
            settle.revise(change, run)
            settle.advance(change, job, run_id)


def follow_queues(store: Store) -> None:
    """Move runs from a queue that nobody serves to the one that their job has now.

    Otherwise a run that old code began on its own queue would hold up the job for ever.
    """
    query = (
        select(runs.c.id, runs.c.job_id, runs.c.queue, jobs.c.definition, jobs.c.overrides)
        .join_from(runs, jobs, jobs.c.id == runs.c.job_id)
        .where(runs.c.namespace == store.namespace, runs.c.state == "running")
        .where(runs.c.home.is_(None))
    )
    with store.reading() as connection:
        fleet, running = store.fleet(connection), connection.execute(query).all()
    for each in running:
        old, new = lanes.for_queue(each.queue), lanes.for_queue(registry.settings_of(each).queue)
        if fleet.threads(old) or not fleet.threads(new):
            continue
        with store.change() as change:
            if job := registry.try_lock(change, each.job_id):
                _move_to_queue(change, job, settle.read_run(change, each.id))


def _move_to_queue(change: Change, job: LockedJob, run: RunRow) -> None:
    if run.state == "running" and run.home is None:
        shared = [lanes.for_shard(kind, run.queue, None) for kind in ("plan", "work")]
        settle.revise(change, run, queue=job.settings.queue)
        settle.move(change, settle.read_run(change, run.id), None, shards.c.lane.in_(shared))
        settle.advance(change, job, run.id)


def unserved_before(store: Store, run: RunRow) -> list[int]:
    """The runs that this one waits behind, or is, which no live process would ever finish."""
    query = (
        select(runs.c.id, runs.c.queue, runs.c.home)
        .where(runs.c.job_id == run.job_id, runs.c.state.in_(("waiting", "running")))
        .where((runs.c.id <= run.id) | (runs.c.state == "running"))
        .where(runs.c.start_at <= store.now(), runs.c.waits_for.is_(None))
    )
    store.forget_fleet()
    with store.reading() as connection:
        fleet = store.fleet(connection)
        return [
            each.id
            for each in connection.execute(query)
            if each.home not in fleet.lanes and not fleet.threads(lanes.for_queue(each.queue))
        ]


def refuse_if_blocked(store: Store, job: JobRow) -> None:
    """A caller that waits for its run would wait for ever behind paused ones."""
    query = select(runs.c.id).where(
        runs.c.job_id == job.id, runs.c.state == "paused", runs.c.started_at.is_not(None)
    )
    with store.reading() as connection:
        paused = connection.scalars(query.order_by(runs.c.id)).all()
    if len(paused) >= JobSettings.of(job.definition, job.overrides).max_runs:
        raise UsageError(
            f"Run {paused[0]} of job {job.name!r} is paused, and a new one would wait behind it. "
            f"Use `fanfold resume {paused[0]}` or `fanfold cancel {paused[0]}`."
        )
