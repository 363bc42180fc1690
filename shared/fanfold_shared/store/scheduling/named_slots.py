"""The slot that a caller means by `slot=`, and the window that its run may have."""

from collections.abc import Callable
from datetime import UTC, datetime, tzinfo
from itertools import islice, takewhile
from typing import NamedTuple

from sqlalchemy import Connection

from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import JobRow, RunRow
from fanfold_shared.schedules import After, Delay, Every, Timetable, slots
from fanfold_shared.schedules.slots import When
from fanfold_shared.store.core import Store
from fanfold_shared.store.scheduling import backlog, job_schedule, stand_ins, windows
from fanfold_shared.store.scheduling.windows import Span


class NamedSlot(NamedTuple):
    period: Span  # from the slot before
    zone: tzinfo
    stand_in: Callable[[], RunRow | None] = lambda: None  # finds an earlier schedule's run of it


def find(
    store: Store, job: JobRow, when: When, code: job_schedule.Code | None, *, rerun: bool
) -> NamedSlot:
    head = job_schedule.head_of(store, job)
    schedule, zone = job_schedule.schedule_of(head, code), job_schedule.zone_of(head)
    given = slots.read_when(when, zone, "slot=")
    first, last = slots.start_of(given, zone), slots.end_of(given, zone)
    if schedule is None or isinstance(schedule, Delay | After):
        return NamedSlot(Span(first, first), zone)
    near = job_schedule.slots_from(head, schedule, first)
    inside = list(islice(takewhile(lambda each: each <= last, near), 2))
    if len(inside) == 1:
        return NamedSlot(
            _period(schedule, inside[0]),
            zone,
            lambda: stand_ins.find(store, job, head, schedule, inside).get(inside[0]),
        )
    if not isinstance(given, datetime):
        cure = _nearest(schedule, first, zone)
        if inside or isinstance(schedule, Every):
            cure = "Give slot= a time too, or use a backfill."
        raise UsageError(
            f"Job {job.name!r} has {'several slots' if inside else 'no slot'} on {given}: it "
            f"fires {job_schedule.in_words(head)}. {cure}"
        )
    # A fixed rate has no times of its own. A rerun may be of an earlier schedule's slot.
    if isinstance(schedule, Every) or (rerun and _has_run(store, job, given)):
        return NamedSlot(_period(schedule, given), zone)
    raise UsageError(
        f"{given.astimezone(zone).isoformat()} is not a slot of job {job.name!r}, which fires "
        f"{job_schedule.in_words(head)}. {_nearest(schedule, given, zone)}"
    )


def _nearest(schedule: Timetable, moment: datetime, zone: tzinfo) -> str:
    around = slots.slot_before(schedule, moment), next(slots.slots_after(schedule, moment), None)
    nearest = " and ".join(slot.astimezone(zone).isoformat() for slot in around if slot)
    return f"The nearest: {nearest or 'none'}."


def _period(schedule: Timetable, slot: datetime) -> Span:
    return Span((slots.slot_before(schedule, slot) or slot).astimezone(UTC), slot)


def _has_run(store: Store, job: JobRow, slot: datetime) -> bool:
    with store.reading() as connection:
        return backlog.has_run(connection, job.id, slot)


def window(connection: Connection, job: JobRow, period: Span, is_locked: bool) -> Span:
    """The part of a slot's period that no other run has."""
    nothing = Span(period.start, period.start)
    if period == nothing:
        return nothing
    start, covered = period.start, job.covered_upto
    is_ahead = covered is not None and covered < period.end
    is_due = job.next_slot is not None and job.next_slot <= period.end
    if covered and is_ahead and not is_due and period.end.timestamp() <= job.now:  # it was skipped
        if not is_locked:  # the ticker cannot see this run, so the time is left to its next
            return nothing
        start = covered  # as the next scheduled run would, it takes all the skipped time
    wanted = Span(max(start, job.forgotten_upto or start), period.end)
    taken = windows.of(windows.runs_near(connection, job.id, wanted))
    taken += windows.not_done_upstream(connection, job, Span(wanted.start, period.start))
    gaps = windows.gaps(wanted, taken)
    if len(gaps) > 1 and not is_ahead:  # or else the ticker fills the earlier gaps
        raise UsageError(
            f"Other runs of job {job.name!r} have done the middle of the window from "
            f"{period.start} to {period.end}. To do all of it, pass rerun=True (--rerun)."
        )
    return gaps[-1] if gaps else nothing
