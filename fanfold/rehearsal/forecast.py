"""How long a whole run should take, from the batches of a sample. No clock, no I/O.

A sample's batches are small, so most of their time is a batch's fixed cost. Each stretch of the
sample therefore has a batch of one row, and what the others take beyond that is the rows' own.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import NamedTuple

from fanfold.rehearsal.report import Estimate
from fanfold_shared.model.limits import BATCH_ROWS
from fanfold_workers.sizing import BATCH_SECONDS

_NOISE_SECONDS = 0.05  # a difference below this may be the machine's, and not the rows'
_START_SECONDS = 0.1
_TURN_SECONDS = 0.00007  # at each round trip, a thread passes the interpreter's lock to another
_LOOPBACK_SECONDS = 0.0001  # this much of a round trip is the server's work, and not the network's
_FIRST_CALLS, _CALLS_GROWTH = 16, 2.5  # as calls/limit.py ramps up


class Spent(NamedTuple):
    """Seconds, by what limits them when many threads work at once."""

    cpu: float = 0.0  # of Python, which a process does one at a time
    database: float = 0.0
    waiting: float = 0.0  # for anything else
    alone: float = 0.0  # of all those, with SQLite's one write lock
    round_trips: float = 0  # a count

    @property
    def seconds(self) -> float:
        return self.cpu + self.database + self.waiting

    def plus(self, other: "Spent", times: float = 1) -> "Spent":
        return Spent(*(mine + times * its for mine, its in zip(self, other, strict=True)))


_COMMIT = Spent(0.0007, 0.0007, 0, 0.001, 2)  # with the checkpoint. A dry run makes neither.


class Measured(NamedTuple):
    rows: int
    spent: Spent
    is_full: bool  # a run would end it there too, for its parent or its `batch_size`


class Calls(NamedTuple):
    latency: float
    cpu: float  # for each
    at_once: int


class Capacity(NamedTuple):
    threads: int
    processes: int
    rate: float | None
    round_trip: float
    where: str  # in words


def estimate(
    rows: int, stretches: Sequence[Sequence[Measured]], capacity: Capacity, calls: Calls | None
) -> Estimate:
    """Each stretch begins with its smallest batch."""
    fixed, per_row = _fit(stretches)
    per_row = per_row.plus(Spent(cpu=calls.cpu if calls else 0))
    threads = min(capacity.threads, max(rows, 1))
    size = max(BATCH_SECONDS, fixed.seconds) / max(per_row.seconds, 1e-9)
    batches = min(max(rows / min(max(size, 1), BATCH_ROWS), threads), rows)
    whole = Spent().plus(per_row, rows).plus(fixed, batches)
    on_network = whole.round_trips * max(capacity.round_trip - _LOOPBACK_SECONDS, 0)
    # A sample cannot show whether the database gains from more threads, so it is taken not to.
    in_database = max(whole.database - on_network, 0)
    in_python = whole.cpu + whole.round_trips * _TURN_SECONDS * (threads > capacity.processes)
    limits = {
        capacity.where: max(
            whole.seconds / threads,
            in_python / capacity.processes + in_database,
            whole.alone,
        )
    }
    if capacity.rate:
        limits[f"at its rate of {capacity.rate:g} rows a second"] = rows / capacity.rate
    ramp = 0.0
    if calls:
        at_once = min(calls.at_once, rows)
        limits[""] = rows * calls.latency / at_once
        ramp = calls.latency * (1 + math.log(max(at_once / _FIRST_CALLS, 1), _CALLS_GROWTH))
    basis = max(limits, key=limits.__getitem__)
    seconds = _START_SECONDS + ramp + limits[basis]
    if calls:
        pace = f"if the service takes {rows / seconds:,.0f} calls a second"
        basis = f"{basis}, {pace}" if basis else pace
    return Estimate(seconds=seconds, basis=basis)


def _fit(stretches: Sequence[Sequence[Measured]]) -> tuple[Spent, Spent]:
    """The cost of a batch, and of a row."""
    usual = _each(median, [first.spent for first, *_ in stretches])
    quick: list[Spent] = []
    slow: list[Spent] = []
    fixed: list[Spent] = []
    for first, *others in stretches:
        small = first.spent if first.spent.seconds > _NOISE_SECONDS else usual
        spent, rows = Spent(), 0
        for batch in others:
            spent = spent.plus(batch.spent)
            spent = spent.plus(_COMMIT) if batch.is_full else spent.plus(small, -1)
            rows += batch.rows - (0 if batch.is_full else first.rows)
        if rows <= 0:  # too few to tell the two apart
            spent, rows = small.plus(_COMMIT), max(first.rows, 1)
        per_row = Spent().plus(spent, 1 / rows)
        (quick if spent.seconds < _NOISE_SECONDS else slow).append(per_row)
        fixed.append(small.plus(_COMMIT).plus(per_row, -first.rows))
    steadied = [_each(median, quick)] * len(quick) if quick else []
    return _each(median, fixed), _each(fmean, [*steadied, *slow])


def _each(average: Callable[[Sequence[float]], float], some: Sequence[Spent]) -> Spent:
    return Spent(*(max(average(values), 0) for values in zip(*some, strict=True)))
