"""A run's own clock, and its pace by that clock.

The clock starts with the run. It stands still while the run is paused, and from its end until a
retry starts, so that neither lengthens the run's duration or lowers its rate.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple, Protocol

RECENT_SECONDS = 30.0
_FEWEST_SECONDS = 2.0  # less than this says more about the sizes of batches than about the pace
_FEWEST_COMMITS = 3


class Timed(Protocol):
    started_at: float | None
    stopped_at: float | None
    ended_at: float | None
    idle_seconds: float


class Point(NamedTuple):
    seconds: float  # on the run's clock
    done: float


def seconds_run(run: Timed, now: float) -> float | None:
    """None until it starts."""
    if run.started_at is None:
        return None
    return max((run.stopped_at or run.ended_at or now) - run.started_at - run.idle_seconds, 0)


def recent_rate(points: Sequence[Point], now: float) -> float | None:
    """Rows a second over the last half minute, or over the last three commits if they took longer.

    The first point is any moment, and the others are commits. It measures from commit to commit,
    so that the rate does not swing with how long ago the last one was.
    """
    first, *commits = points
    if not commits or commits[-1].seconds - commits[0].seconds < _FEWEST_SECONDS:
        span = now - first.seconds
        return (points[-1].done - first.done) / span if span >= _FEWEST_SECONDS else None
    usual_gap = median_low(b.seconds - a.seconds for a, b in pairwise(commits[-6:]))
    end = max(commits[-1].seconds, now - usual_gap)  # a longer wait is a slowdown, and counts
    start = max(end - max(RECENT_SECONDS, _FEWEST_COMMITS * usual_gap), commits[0].seconds)
    return (commits[-1].done - done_at(commits, start)) / (end - start)


def done_at(points: Sequence[Point], seconds: float) -> float:
    """On the line through the points, the first of which is no later than `seconds`."""
    place = bisect_right(points, seconds, key=lambda point: point.seconds)
    if place == len(points):
        return points[-1].done
    before, after = points[place - 1], points[place]
    share = (seconds - before.seconds) / (after.seconds - before.seconds)
    return before.done + share * (after.done - before.done)
