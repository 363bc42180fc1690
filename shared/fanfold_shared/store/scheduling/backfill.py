"""Runs a job's slots of other days, and leaves out those that need no run."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import Literal, NamedTuple

from fanfold_shared.model import actors
from fanfold_shared.model.actors import Actor
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import JobRow, RunRow
from fanfold_shared.model.states import FINAL
from fanfold_shared.schedules import After, Delay, slots
from fanfold_shared.schedules.slots import When
from fanfold_shared.store import events, registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.scheduling import job_schedule, stand_ins, triggers, windows
from fanfold_shared.store.scheduling.windows import Span
from fanfold_shared.store.schema import runs
from fanfold_shared.store.work import control

MOST_SLOTS = 10_000


class PlannedSlot(NamedTuple):
    slot: datetime  # in the schedule's zone
    action: Literal["run", "rerun", "retry", "leave"]
    why: str = ""
    run_id: int | None = None


def plan(
    store: Store,
    job: JobRow,
    first: When,
    last: When,
    *,
    rerun: bool = False,
    code: job_schedule.Code | None = None,
    most: int = MOST_SLOTS,
) -> list[PlannedSlot]:
    """What to do about each past slot from `first` to `last`. A day includes all its slots."""
    head = job_schedule.head_of(store, job)
    schedule, zone = job_schedule.schedule_of(head, code), job_schedule.zone_of(head)
    if schedule is None or isinstance(schedule, Delay | After):
        raise UsageError(
            f"The slots of job {job.name!r} cannot be listed: it fires "
            f"{job_schedule.in_words(head)}. Name the app with --app if that takes its code, or "
            "use `fanfold trigger --slot`."
        )
    start = slots.start_of(slots.read_when(first, zone, "--from"), zone)
    end = slots.end_of(slots.read_when(last, zone, "--to"), zone)
    if end < start:
        raise UsageError(f"--from {first} is later than --to {last}.")
    end = min(end, datetime.fromtimestamp(job.now, UTC))
    within = takewhile(lambda slot: slot <= end, job_schedule.slots_from(head, schedule, start))
    found = list(islice(within, most + 1))
    if len(found) > most:
        raise UsageError(
            f"That is more than {most:,} slots, which is the limit of one backfill. "
            f"It is reached at {found[-2].astimezone(zone)}."
        )
    history = stand_ins.history_of(job).where(runs.c.scheduled_for.between(start, end))
    with store.reading() as connection:
        by_slot: dict[datetime, RunRow] = {
            run.scheduled_for: run for run in connection.execute(history)
        }
        is_by_window = registry.settings_of(job).reads_window
        near = windows.runs_near(connection, job.id, Span(start, end)) if is_by_window else ()
    by_slot = stand_ins.find(store, job, head, schedule, found) | by_slot
    steps = (_step(job, slot, by_slot.get(slot), rerun) for slot in found)
    noted = (_if_covered(step, near, rerun) for step in steps)
    return [step._replace(slot=step.slot.astimezone(zone)) for step in noted]


def _if_covered(step: PlannedSlot, near: Sequence[windows.SlotRun], rerun: bool) -> PlannedSlot:
    """A slot that was skipped has its time in a later run's window."""
    for run in near if step.action == "run" else ():
        if run.window_start < step.slot <= run.window_end:
            if rerun:
                return step._replace(action="rerun", why=f"run {run.id} has that time")
            return step._replace(why=f"with an empty window, since run {run.id} has that time")
    return step


def _step(job: JobRow, slot: datetime, run: RunRow | None, rerun: bool) -> PlannedSlot:
    if run and run.state not in FINAL:
        return PlannedSlot(slot, "leave", f"run {run.id} is {run.state}", run.id)
    if run and run.state != "succeeded" and not (run.pruned_at or rerun):
        ending = "failed" if run.state == "failed" else "was cancelled"
        return PlannedSlot(slot, "retry", f"run {run.id} {ending}", run.id)
    if run:
        too_old = ", and is too old to retry" * bool(run.state != "succeeded" and run.pruned_at)
        why = f"run {run.id} {run.state}{too_old}"
        if run.scheduled_for != slot:
            why += ", for the same period at another time"
    elif job.forgotten_upto and slot <= job.forgotten_upto:
        why = "it is older than the job's history, so it may have run"
    else:
        return PlannedSlot(slot, "run")
    return PlannedSlot(slot, "rerun" if rerun else "leave", why, run.id if run else None)


def carry_out(
    store: Store, job: JobRow, steps: Sequence[PlannedSlot], request: triggers.Request
) -> list[int]:
    """Hand the runs to the fleet, oldest slot first, and return their ids."""
    run_ids = []
    if slots_to_do := [step.slot for step in steps if step.action != "leave"]:
        _record(store, job, slots_to_do, request.by)
    for step in steps:
        if step.action == "retry" and step.run_id:
            if step.run_id not in run_ids:  # one of an earlier schedule can stand for several
                with actors.acting(request.by._replace(request=None)):  # it names the backfill
                    control.retry(store, step.run_id)
                run_ids.append(step.run_id)
        elif step.action != "leave":
            one = replace(request, slot=step.slot, rerun=step.action == "rerun", origin="backfill")
            run_ids.append(triggers.trigger(store, job, one))
    return run_ids


def _record(store: Store, job: JobRow, to_do: list[datetime], by: Actor) -> None:
    first, last = (f"{slot:%Y-%m-%d %H:%M %Z}" for slot in (to_do[0], to_do[-1]))
    span = f"{len(to_do):,} slots, from {first} to {last}" if to_do[1:] else f"the slot {first}"
    with store.change() as change:
        if not events.is_repeat(change, registry.lock(change, job.id).id, by):
            events.record(change, "backfilled", f"Backfilled {span}.", job_id=job.id, by=by)
