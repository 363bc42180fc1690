"""How much to offer a handler, and how to cut what a shard gives away. No clock, no I/O."""

import math
from dataclasses import dataclass, replace

from fanfold_shared.model.limits import BATCH_ROWS

BATCH_SECONDS = 0.5
_GROWTH = 32
_GROWTH_UNDER_FIXED_COST = 8
# A sealed batch cannot be cut, however slow its rows turn out. So it takes only this part of its
# shard, unless its work would then be under this many times the cost of making a call.
_SEALED_BATCHES_A_SHARD = 16
_WORK_TO_OVERHEAD = 8

# A remainder shorter than this would be over before another slot had started on it.
_WORTH_SHARING_SECONDS = 0.08
_QUERIES_TO_SHARE = 10  # their time counts instead, where an overload makes it longer
_MOVING_A_ROW_SECONDS = 40e-6
_MOST_MOVING_SECONDS = 1.0
_PIECE_SECONDS = 0.5
_SECONDS_A_SLOT = 0.12
_SECOND_WAVE = 4


@dataclass(frozen=True)
class Pace:
    """What is known of a handler's speed."""

    rows: int = 1  # to offer next
    quickest_call: float = math.inf
    ceiling: float = BATCH_ROWS
    most_done: int = 1  # in a batch that ended in time
    has_fixed_cost: bool = False

    def after(self, rows: int, seconds: float, timeout: float | None, read: float = 0) -> "Pace":
        """The pace once a batch of `rows` has taken `seconds`, `read` of them to read it."""
        quickest = min(self.quickest_call, seconds)
        # A handler that is slow to start would otherwise be starved down to single rows.
        target = max(BATCH_SECONDS, quickest + min(quickest, 5))
        target = min(target, timeout / 2 if timeout else target)
        # A quick read's time is mostly round trips, which more rows do not add to.
        fitting = rows * target / max(seconds - (read if read < target / 8 else 0), 1e-6)
        # More rows in no more time show a cost that is the call's, and says little of the rows'.
        is_flat = rows > self.most_done and seconds < 1.2 * self.quickest_call < math.inf
        has_fixed_cost = self.has_fixed_cost or is_flat
        if has_fixed_cost and seconds * _GROWTH_UNDER_FIXED_COST < (timeout or math.inf):
            growth = BATCH_SECONDS / max(seconds - quickest, 1e-6)
            fitting = max(fitting, rows * min(growth, _GROWTH_UNDER_FIXED_COST))
        ceiling = min(self.ceiling * 1.1 + 0.2, BATCH_ROWS)
        # A short batch, such as a small parent's, is no reason to offer less.
        if rows < self.rows and seconds < target / 2:
            fitting = max(fitting, self.rows)
        most = max(rows * _GROWTH, self.rows)
        most_done = max(self.most_done, rows if seconds < 2 * target else 1)
        offer = max(int(min(fitting + 0.5, most, ceiling)), 1)
        return Pace(offer, quickest, ceiling, most_done, has_fixed_cost)

    def backed_off(self, rows: int) -> "Pace":
        """The pace once a batch has met a deadlock or a rate limit. It recovers slowly."""
        fewer = max(rows // 4, 1)
        return replace(self, rows=min(self.rows, fewer), ceiling=min(self.ceiling, fewer))

    def near(self, row_seconds: float | None) -> "Pace":
        """The pace to start a shard at, whose neighbouring rows each took this long."""
        fitting = int(BATCH_SECONDS / row_seconds) if row_seconds else self.rows
        return replace(self, rows=max(min(self.rows, fitting), 1))

    def for_another_run(self) -> "Pace":
        """A run tends to end on its slowest rows, which say little about the next one's first."""
        return Pace(int(min(max(self.rows, self.most_done), self.ceiling)))


@dataclass(frozen=True)
class Sealing:
    """What is known of the time that a handler spends on batches that can no longer be cut."""

    quickest: float = math.inf
    rows_worth_a_call: float = 1

    def after(self, rows: int, seconds: float, sealed: float) -> "Sealing":
        """Once a batch of `rows` has taken `seconds`, and was sealed for `sealed` of them."""
        quickest = min(self.quickest, sealed)
        overhead = seconds - sealed + quickest
        worth = rows * _WORK_TO_OVERHEAD * overhead / max(sealed, 1e-6)
        # Where the overhead is the larger part, it hides how little the rows may cost.
        is_telling = sealed > 2 * overhead
        return Sealing(quickest, worth if is_telling else max(worth, self.rows_worth_a_call))

    def most_rows(self, shard_rows: int) -> int:
        return int(max(shard_rows / _SEALED_BATCHES_A_SHARD, self.rows_worth_a_call, 1))


def slots_worth_filling(rows_left: int, row_seconds: float, query_seconds: float) -> int:
    seconds_left = rows_left * row_seconds
    delay = max(_WORTH_SHARING_SECONDS, query_seconds * _QUERIES_TO_SHARE)
    # Rows in hand have to be cut and read again, which for quick ones outweighs a small gain.
    least = delay + min(rows_left * _MOVING_A_ROW_SECONDS, _MOST_MOVING_SECONDS)
    return int(2 * seconds_left / least) if seconds_left >= least else 0


def waves(rows_left: int, row_seconds: float, idle: int, slots: int) -> list[tuple[int, int]]:
    """The rows in each piece and the number of pieces, for each wave of a live split.

    Slow rows cluster, so the cuts are fine just ahead of the cursor and coarser further on.
    Whatever lies past the waves is one more piece.
    """
    # The owner takes one too. Where some slots are idle, the others soon will be.
    count = max(idle + 1, min(int(rows_left * row_seconds / _SECONDS_A_SLOT), slots))
    if rows_left <= slots and row_seconds >= _WORTH_SHARING_SECONDS / 2:
        return [(1, rows_left)]  # a last few slow rows end most evenly one by one
    even = math.ceil(rows_left / count)
    rows = max(int(_PIECE_SECONDS / row_seconds), 1)
    if even < 2 * rows:
        return [(even, count)]
    return [(rows, count), (min(even - rows, rows * _SECOND_WAVE), count)]
