"""Finds the runs that did a slot's work under an earlier schedule, at another instant."""

from bisect import bisect_right
from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import Select, select

from fanfold_shared.schedules import Timetable
from fanfold_shared.schedules.behind import SHORTEST_DAY
from fanfold_shared.schedules.slots import slot_before
from fanfold_shared.schedules.zones import find_zone
from fanfold_shared.store.core import Record, Store
from fanfold_shared.store.scheduling import timetable
from fanfold_shared.store.schema import runs
from fanfold_shared.store.work.settle import FINAL

_LONGEST_DAY = timedelta(hours=25)
_SAME_DATE_WITHIN = timedelta(days=2)  # in any two zones


def history_of(job: Record) -> Select:  # type: ignore[type-arg]
    """Of a slot's runs the last counts: one that is going, or else one that succeeded."""
    return (
        select(*runs.c["id", "state", "scheduled_for", "window_start", "zone", "pruned_at"])
        .where(runs.c.job_id == job.id, runs.c.origin != "manual", runs.c.state != "skipped")
        .order_by(runs.c.state.not_in(FINAL), runs.c.state == "succeeded", runs.c.id)
    )


def stand_ins(
    store: Store, job: Record, head: Record, schedule: Timetable, slots: Sequence[datetime]
) -> dict[datetime, Record]:
    """For consecutive `slots`, the runs of the same periods whose slots the schedule lacks.

    A daily slot goes by its date. Any other goes by the middle of its window, as does a daily one
    against a run that covered more than a day.
    """
    if not slots:
        return {}
    zone, own = timetable.zone_of(head), set(slots)
    starts = [slot_before(schedule, slots[0]) or slots[0], *slots[:-1]]
    lengths = [slot - start for start, slot in zip(starts, slots, strict=True)]
    middles = [slot - length / 2 for slot, length in zip(slots, lengths, strict=True)]
    daily = {slot for slot, length in zip(slots, lengths, strict=True) if length >= SHORTEST_DAY}
    by_date = {slot.astimezone(zone).date(): slot for slot in daily}
    margin = _SAME_DATE_WITHIN if daily else timedelta()
    near = history_of(job).where(
        runs.c.scheduled_for >= middles[0] - margin, runs.c.window_start <= slots[-1] + margin
    )
    with store.reading() as connection:
        others = [run for run in connection.execute(near) if run.scheduled_for not in own]
    by_window, by_day = {}, {}
    for run in others:
        end = run.scheduled_for
        if next(timetable.slots_from(head, schedule, end), None) == end:
            continue
        if same_day := by_date.get(end.astimezone(find_zone(run.zone)).date()):
            by_day[same_day] = run
        for slot in slots[bisect_right(middles, run.window_start) : bisect_right(middles, end)]:
            if slot not in daily or end - run.window_start > _LONGEST_DAY:
                by_window[slot] = run
    return by_window | by_day
