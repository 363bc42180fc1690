"""A page of a job's calendar: each slot in a span of time, and what became of it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta, tzinfo
from itertools import islice, takewhile

from fanfold.status.models import Calendar, CalendarUnit, Slot, SlotState, to_datetime
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import JobRow, RunRow
from fanfold_shared.schedules import After, Delay, Every, behind
from fanfold_shared.schedules.slots import TICK, When, read_when, slot_before, start_of
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.reports import slots as reports
from fanfold_shared.store.scheduling import job_schedule, stand_ins, windows
from fanfold_shared.store.scheduling.windows import Span

MOST_SLOTS = 400
_SAMPLE = 30
# A page spans the first of these whose slots are at least so far apart, on average.
_UNITS: dict[CalendarUnit, timedelta] = {
    "decade": timedelta(days=80),
    "year": timedelta(days=6),
    "month": timedelta(hours=4),
    "week": timedelta(minutes=50),
    "day": timedelta(minutes=5),
    "hour": timedelta(seconds=15),
    "minute": timedelta(seconds=0.2),
    "second": timedelta(),
}


def calendar(
    store: Store, name: str, at: When | None = None, code: job_schedule.Code | None = None
) -> Calendar:
    """The page that holds `at`, or now. It spans a second to a decade, as the schedule needs."""
    job = registry.require(store, name)
    if not registry.settings_of(job).schedule:
        raise UsageError(f"Job {name!r} has no schedule, and so no slots.")
    slots = _Slots(store, job, code)
    zone = slots.zone
    moment = start_of(read_when(at, zone, "The day"), zone) if at else slots.now
    gap = slots.usual_gap()
    for unit in (unit for unit, least in _UNITS.items() if gap >= least):
        span = _span_around(moment, unit, zone)
        if len(found := slots.within(span)) <= MOST_SLOTS:
            break
    earlier, later = slots.beside(span)
    return Calendar(
        zone=str(zone),
        unit=unit,
        start=span.start,
        end=span.end + TICK,
        slots=slots.described(found[:MOST_SLOTS], span),
        is_cut=len(found) > MOST_SLOTS,
        is_timetable=slots.timetable is not None,
        earlier=earlier,
        later=later,
    )


def _span_around(moment: datetime, unit: CalendarUnit, zone: tzinfo) -> Span:
    local = moment.astimezone(zone)
    # These do not go by the wall clock, on which an hour may come twice.
    if length := {"second": 1, "minute": 60, "hour": 3600}.get(unit):
        start = moment - timedelta(
            0, (60 * local.minute + local.second) % length, local.microsecond
        )
        return Span(start, start + timedelta(seconds=length) - TICK)
    day = local.date()
    monday, first = day - timedelta(days=day.weekday()), day.replace(day=1)
    decade = day.year // 10 * 10
    days = {
        "day": (day, day + timedelta(days=1)),
        "week": (monday, monday + timedelta(days=7)),
        "month": (first, (first + timedelta(days=31)).replace(day=1)),
        "year": (date(day.year, 1, 1), date(day.year + 1, 1, 1)),
        "decade": (date(decade, 1, 1), date(decade + 10, 1, 1)),
    }[unit]
    return Span(start_of(days[0], zone), start_of(days[1], zone) - TICK)


class _Slots:
    """Those that the schedule names now, and those that have had runs under any schedule."""

    def __init__(self, store: Store, job: JobRow, code: job_schedule.Code | None) -> None:
        self._store, self._job, self._head = store, job, job_schedule.head_of(store, job)
        self.now, self.zone = to_datetime(job.now), job_schedule.zone_of(self._head)
        schedule = job_schedule.schedule_of(self._head, code)
        # A fixed rate has no times of its own until a ticker has seen it.
        is_unseen = isinstance(schedule, Every) and self._head.next_slot is None
        self.timetable = None if is_unseen or isinstance(schedule, Delay | After) else schedule

    def _named_from(self, start: datetime) -> Iterator[datetime]:
        if self.timetable is None:
            yield from filter(lambda slot: slot >= start, filter(None, [self._head.next_slot]))
            return
        with suppress(Exception):  # in the user's own schedule, which the ticker reports
            yield from job_schedule.slots_from(self._head, self.timetable, start)

    def usual_gap(self) -> timedelta:
        today = start_of(self.now.astimezone(self.zone).date(), self.zone)
        sample = list(islice(self._named_from(today), _SAMPLE))
        if len(sample) < 2:
            with self._store.reading() as connection:
                sample = reports.beyond(connection, self._job.id, self.now, _SAMPLE, earlier=True)
        return (max(sample) - min(sample)) / (len(sample) - 1) if sample[1:] else _UNITS["month"]

    def within(self, span: Span) -> list[datetime]:
        """One more than a page holds, if there are so many."""
        named = takewhile(lambda slot: slot <= span.end, self._named_from(span.start))
        with self._store.reading() as connection:
            ran = reports.beyond(connection, self._job.id, span.start - TICK, MOST_SLOTS + 1)
        found = {*islice(named, MOST_SLOTS + 1), *(slot for slot in ran if slot <= span.end)}
        return sorted(found)[: MOST_SLOTS + 1]

    def beside(self, span: Span) -> tuple[datetime | None, datetime | None]:
        """The nearest slots on either side, so that paging passes over time that has none."""
        with self._store.reading() as connection:
            earlier = reports.beyond(connection, self._job.id, span.start, 1, earlier=True)
            later = reports.beyond(connection, self._job.id, span.end, 1)
        later += islice(self._named_from(span.end + TICK), 1)
        if not isinstance(self.timetable, Every):
            with suppress(Exception):
                earlier += filter(None, [slot_before(self.timetable, span.start)])
        return max(earlier, default=None), min(later, default=None)

    def described(self, slots: Sequence[datetime], span: Span) -> list[Slot]:
        if not slots:
            return []
        job = self._job
        with self._store.reading() as connection:
            ran = reports.runs_of(connection, job, slots)
            records = reports.skipped(connection, job.id, slots)
            is_by_window = registry.settings_of(job).reads_window
            near = windows.runs_near(connection, job.id, span) if is_by_window else ()
        in_place: dict[datetime, RunRow] = {}
        # The search reads all later runs, which only a slow schedule has few of.
        if self.timetable and span.end - span.start > timedelta(weeks=2):
            named = list(takewhile(lambda slot: slot <= slots[-1], self._named_from(slots[0])))
            in_place = stand_ins.find(self._store, job, self._head, self.timetable, named)
        found = []
        for slot in slots:
            if run := ran.get(slot):
                state: SlotState = "done" if run.state == "succeeded" else run.state
                found.append(Slot(at=slot, state=state, why=f"Run {run.id}.", run_id=run.id))
            elif other := in_place.get(slot):
                why = f"Run {other.id} ({other.state}) has that period, at another time."
                found.append(Slot(at=slot, state="covered", why=why, run_id=other.id))
            elif taker := _with_in_window(near, slot):
                why = f"Run {taker.id} ({taker.state}) has that time in its window."
                found.append(Slot(at=slot, state="covered", why=why, run_id=taker.id))
            else:
                state, why = self._without_run(slot, records)
                if state != "unrun" or not isinstance(self.timetable, Every):
                    found.append(Slot(at=slot, state=state, why=why, run_id=None))
        return found

    def _without_run(self, slot: datetime, records: Sequence[RunRow]) -> tuple[SlotState, str]:
        job = self._job
        if job.forgotten_upto and slot <= job.forgotten_upto:
            return "unrun", "It is older than the job's history, so it may have run."
        place = bisect_left(records, slot, key=lambda record: record.scheduled_for)
        for record in records[place : place + 1]:
            if (record.first_slot or record.scheduled_for) <= slot:
                is_covered = record.reason in (behind.MERGED, behind.SAME_DAY)
                return "covered" if is_covered else "skipped", record.reason or ""
        is_owed = job.next_slot is not None and job.next_slot <= slot
        if is_owed and (self.now - slot).total_seconds() > behind.LATE_SECONDS:
            return "missed", "No ticker has fired it yet."
        if is_owed or slot > self.now:
            is_paused = job_schedule.why_paused(job)
            return "coming", "It will be skipped if the schedule stays paused." if is_paused else ""
        return "unrun", "It has no run and no record, as before the job had this schedule."


def _with_in_window(near: Sequence[windows.SlotRun], slot: datetime) -> windows.SlotRun | None:
    later = near[bisect_left(near, slot, key=lambda run: run.slot) :]
    return next((run for run in later if run.window_start < slot <= run.window_end), None)
