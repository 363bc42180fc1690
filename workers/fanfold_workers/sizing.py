"""How large a batch should be, and what is worth splitting off. No clock, no I/O.

Everything here follows from one model of a batch: seconds = fixed + rows * per_row.
"""

import math
from typing import NamedTuple

from fanfold_shared.model.limits import BATCH_ROWS

# The time that a batch spends on its rows. A crash loses this much work, and a pause waits for it.
BATCH_SECONDS = 0.5
SAMPLE_SECONDS = 0.02  # how often the pace of a running batch is measured

_GROWTH = 32  # a batch has at most this many times the rows of the largest so far
_LONGEST_FIXED_SECONDS = 5.0  # a call that takes longer for one row is given no more
# A fixed cost is small once the work beside it is this many times as large.
_WORTHWHILE = 8
_SEALED_BATCHES_A_SHARD = 16
_COMMITS_A_BATCH = 2.5  # all its round trips, against the two that its checkpoint and commit take
STRETCH = 4 / 3  # a batch may be this much longer, if that finishes its shard

_QUERIES_A_SPLIT = 13
_QUERIES_A_PIECE = 6  # to claim it, and do one batch
_READS_A_SPLIT = 4  # its rows are counted, cut and read again, each about as slowly as at first
_SECOND_WAVE_GROWTH = 4


class Timing(NamedTuple):
    """Of one batch that committed."""

    rows: int
    seconds: float
    read_seconds: float = 0
    sealed_seconds: float = 0  # after `len(batch)` or the loop's end, when it could not be cut
    commit_seconds: float = 0  # which `seconds` leaves out


class Cost(NamedTuple):
    """The line through the latest batch and the quickest one.

    If 1 row took 0.301 s and 100 took 0.4 s, `fixed` is 0.3 and `per_row` is 0.001.
    """

    fixed: float = 0.0
    per_row: float = BATCH_SECONDS  # so that the first batch has one row
    is_fitted: bool = False  # two batches have differed enough in size to tell the two apart
    quickest: Timing | None = None
    latest: Timing | None = None
    largest: int = 1  # of the batches that ended in about their time
    commit: float = 0.0  # the least that one has taken

    @property
    def batch_seconds(self) -> float:
        """Up to twice as long where the database is far away."""
        worthwhile = _WORTHWHILE * _COMMITS_A_BATCH * self.commit
        return min(max(BATCH_SECONDS, worthwhile), 2 * BATCH_SECONDS)

    def after(self, batch: Timing) -> "Cost":
        quickest, fixed, is_fitted = self.quickest or batch, self.fixed, self.is_fitted
        small, large = sorted((quickest, batch))
        if large.rows >= 2 * small.rows:
            # A process's first read is slow, as it connects and looks the table over.
            seconds = small.seconds - max(small.read_seconds - large.read_seconds, 0)
            slope = max(large.seconds - seconds, 0) / (large.rows - small.rows)
            fixed, is_fitted = max(seconds - small.rows * slope, 0), True
        elif batch.rows <= quickest.rows and batch.seconds > 2 * quickest.seconds:
            quickest, is_fitted = batch, False  # the call may have become slower, so fit again
        elif not is_fitted and batch.read_seconds < BATCH_SECONDS / _WORTHWHILE:
            fixed = batch.read_seconds  # a quick read is all round trips
        fixed = min(fixed, batch.seconds, quickest.seconds)
        is_in_time = batch.seconds - fixed < 2 * self.batch_seconds
        return Cost(
            fixed=fixed,
            per_row=max((batch.seconds - fixed) / batch.rows, 1e-9),
            is_fitted=is_fitted,
            quickest=batch if batch.seconds < quickest.seconds else quickest,
            latest=batch,
            largest=max(self.largest, batch.rows if is_in_time else 1),
            commit=min(self.commit or math.inf, batch.commit_seconds),
        )

    def near(self, row_seconds: float | None) -> "Cost":
        """For a shard that was split off where each row took this long."""
        return self._replace(per_row=max(self.per_row, row_seconds or 0))

    def for_another_run(self) -> "Cost":
        """A run tends to end on its slowest rows, which say little about the next one's first."""
        largest = self.largest
        latest = self.latest and self.latest._replace(rows=max(self.latest.rows, largest))
        return self._replace(per_row=min(self.per_row, self.batch_seconds / largest), latest=latest)


def batch_rows(
    cost: Cost, shard_rows: int, timeout: float | None = None, rows_left: int = 0
) -> int:
    """How many rows to offer next."""
    if not (latest := cost.latest):
        return 1
    longest = timeout / 2 if timeout else math.inf
    # With a fixed cost of 2 s, half a second of rows would leave the thread mostly waiting.
    work = min(
        max(cost.batch_seconds, min(cost.fixed, _LONGEST_FIXED_SECONDS)), longest - cost.fixed
    )
    rows = work / cost.per_row
    if rows < rows_left < rows * STRETCH:
        rows = rows_left
    # If `fixed` is wrong and all of the time was the rows', the batch must still end in time.
    at_worst = min(_WORTHWHILE * max(BATCH_SECONDS, cost.fixed), timeout or math.inf)
    rows = min(rows, latest.rows * at_worst / latest.seconds, cost.largest * _GROWTH, BATCH_ROWS)
    if latest.sealed_seconds > latest.seconds / 2:
        # It cannot be cut if its rows turn out slow, so it gets only a small part of the shard.
        worthwhile = _WORTHWHILE * cost.fixed / cost.per_row
        rows = min(rows, max(shard_rows / _SEALED_BATCHES_A_SHARD, worthwhile))
    if not cost.is_fitted and latest.seconds < min(_LONGEST_FIXED_SECONDS, longest / 2):
        rows = max(rows, 2)  # only a second size can show a fixed cost
    return max(int(rows + 0.5), 1)


class Ceiling(NamedTuple):
    """On a run's batches, once they meet deadlocks, conflicts or a service's limit."""

    rows: float = BATCH_ROWS

    def backed_off(self, rows: int) -> "Ceiling":
        return Ceiling(min(self.rows, max(rows // 4, 1)))

    def recovered(self) -> "Ceiling":
        """After each success. From 1 row it takes 8 to reach 4, and about 60 to reach 1,000."""
        return Ceiling(min(self.rows * 1.1 + 0.2, BATCH_ROWS))


def threads_worth_filling(
    rows_left: int, row_seconds: float, round_trip: float, read_seconds: float = 0
) -> int:
    """How many idle threads a shard's remaining rows could keep busy for longer than it takes."""
    seconds_left = rows_left * row_seconds
    cost = split_seconds(round_trip) + _READS_A_SPLIT * read_seconds
    return int(2 * seconds_left / cost) if seconds_left >= cost else 0


def split_seconds(round_trip: float) -> float:
    """From the moment a thread falls idle until it works on its piece."""
    return 2 * SAMPLE_SECONDS + _QUERIES_A_SPLIT * round_trip


def waves(
    rows_left: int, row_seconds: float, idle: int, threads: int, round_trip: float = 0
) -> list[tuple[int, int]]:
    """The rows in each piece and the number of pieces, for each wave of a live split.

    Slow rows cluster, so the cuts are fine just ahead of the cursor and coarser further on.
    Whatever lies past the waves is one more piece.
    """
    seconds = split_seconds(round_trip)
    if rows_left <= threads and row_seconds >= seconds / 2:
        return [(1, rows_left)]  # a last few slow rows end most evenly one by one
    shortest = 2 * split_seconds(0) + _QUERIES_A_PIECE * round_trip
    # The owner takes one too. Where some threads are idle, the others soon will be.
    count = max(idle + 1, min(int(rows_left * row_seconds / shortest), threads))
    even = math.ceil(rows_left / count)
    rows = max(int(BATCH_SECONDS / row_seconds), 1)
    if even < 2 * rows:
        return [(even, count)]
    return [(rows, count), (min(even - rows, rows * _SECOND_WAVE_GROWTH), count)]
