"""A run's pace from its start to now, beside the limits that it had."""

from bisect import bisect_left
from statistics import fmean

from fanfold.status.fleet_state import read_fleet
from fanfold.status.models import Pace, PaceStep
from fanfold.status.progress import Progress
from fanfold_shared.model.run_clock import Point, done_at
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import readings

_MOST_STEPS = 90
_SHORTEST_STEP_SECONDS = 2.0


def pace(store: Store, run_id: int) -> Pace:
    """In equal steps of the run's own clock. A run of under a second or two has none."""
    with read_fleet(store) as fleet:
        progress = Progress(fleet, fleet.run(run_id))
        taken, seconds = readings.of_run(fleet.connection, run_id), progress.seconds or 0
        if not taken or not seconds:
            return Pace(seconds=seconds, steps=[])
        points = progress.up_to_now([Point(0, 0), *(Point(it.seconds, it.done) for it in taken)])
    count = min(max(int(seconds / _SHORTEST_STEP_SECONDS), 1), _MOST_STEPS)
    width, times, steps = seconds / count, [reading.seconds for reading in taken], []
    for start, end in ((n * width, (n + 1) * width) for n in range(count)):
        first = min(bisect_left(times, start), len(taken) - 1)
        within = taken[first : max(bisect_left(times, end), first + 1)]
        terms, before = within[-1].terms, taken[max(first - 1, 0)].terms
        steps.append(
            PaceStep(
                start=start,
                end=end,
                rate=(done_at(points, end) - done_at(points, start)) / width,
                threads=fmean(reading.threads for reading in within),
                rate_limit=terms.rate,
                concurrency=terms.concurrency,
                idle_seconds=terms.idle_seconds - before.idle_seconds
                if start <= times[first] < end
                else 0,
            )
        )
    return Pace(seconds=seconds, steps=steps)
