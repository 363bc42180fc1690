"""Finds the runs that did a slot's work under an earlier schedule, at another instant."""

from bisect import bisect_right
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Select, select

from fanfold_shared.model.rows import JobRow, RunRow
from fanfold_shared.model.states import FINAL
from fanfold_shared.schedules import Timetable
from fanfold_shared.schedules.slots import SAME_DAY_WITHIN, Period, slot_before
from fanfold_shared.schedules.zones import find_zone
from fanfold_shared.store.core import Store
from fanfold_shared.store.scheduling import job_schedule
from fanfold_shared.store.schema import runs


def history_of(job: JobRow) -> Select[*tuple[Any, ...]]:
    """The job's runs of slots. Of one slot's, the last counts: one that is going, or succeeded."""
    return (
        select(*runs.c["id", "state", "scheduled_for", "window_start", "zone", "pruned_at"])
        .where(runs.c.job_id == job.id, runs.c.origin != "manual", runs.c.state != "skipped")
        .order_by(runs.c.state.not_in(FINAL), runs.c.state == "succeeded", runs.c.id)
    )


def find(
    store: Store, job: JobRow, head: JobRow, schedule: Timetable, slots: Sequence[datetime]
) -> dict[datetime, RunRow]:
    """For consecutive `slots`, the runs of the same periods at times that the schedule lacks.

    That is the run of the same day, or else the one whose window holds the middle of the slot's.
    """
    if not slots:
        return {}
    zone, own = job_schedule.zone_of(head), set(slots)
    starts = [slot_before(schedule, slots[0]) or slots[0], *slots[:-1]]
    periods = [Period(start, slot, zone) for start, slot in zip(starts, slots, strict=True)]
    middles = [period.slot - period.length / 2 for period in periods]
    by_date = {period.day: period for period in periods if period.is_daily_or_slower}
    margin = SAME_DAY_WITHIN * bool(by_date)
    near = history_of(job).where(
        runs.c.scheduled_for >= middles[0] - margin, runs.c.window_start <= slots[-1] + margin
    )
    with store.reading() as connection:
        others: list[RunRow] = [
            run for run in connection.execute(near) if run.scheduled_for not in own
        ]
    by_window, by_day = {}, {}
    for run in others:
        ran = Period(run.window_start, run.scheduled_for, find_zone(run.zone))
        if next(job_schedule.slots_from(head, schedule, ran.slot), None) == ran.slot:
            continue
        if (period := by_date.get(ran.day)) and period.is_same_day_as(ran):
            by_day[period.slot] = run
        for period in periods[bisect_right(middles, ran.start) : bisect_right(middles, ran.slot)]:
            if ran.spans_several_days or not period.goes_by_day_with(ran):
                by_window[period.slot] = run
    return by_window | by_day
