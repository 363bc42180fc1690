"""Live splitting: how long a running shard has left, and how it gives that away."""

import time

from fanfold_shared.runtime.node import Node
from fanfold_shared.sources import Position, Walk
from fanfold_shared.store.work import settle, shards
from fanfold_shared.store.work.shards import Child, Claim
from fanfold_workers import pacing
from fanfold_workers.executor import Step
from fanfold_workers.habits import Habits

_SAMPLE_SECONDS = 0.019
_SEALED_SAMPLE_SECONDS = 0.08  # longer, since the handler's own writes fall in it
_FADING = 0.8
_COUNTED_ROWS = 30_000


class Gauge:
    """Measures the rows just behind the cursor. A batch's average would hide a slow cluster."""

    def __init__(self, claim: Claim, habits: Habits) -> None:
        self._claim = claim
        self._habits = habits
        self.row_seconds = 0.0
        self.is_size_exact = False  # as it is once the shard has shrunk to a page
        self._mark: tuple[float, float, int] = (0.0, 0.0, 0)  # the step's start, a time, a row

    def batch_done(self, step: Step, rows: int) -> None:
        marked, _, taken = self._mark
        if marked != step.began or not taken:  # else a sample has told more
            self._measured(step.busy_for() / rows)

    def sample(self, step: Step) -> None:
        if not step.reading or step.stage != "handling":
            return
        busy, taken = step.busy_for(), step.reading.rows_taken()
        marked, then, taken_then = self._mark
        if marked != step.began:
            # From the pass's start, or a short shard's read would count against its few rows.
            began = step.reading.began
            then, taken_then = max(busy - (time.monotonic() - began), 0) if began else 0.0, 1
        if not step.reading.began:
            if busy - step.read_seconds >= _SEALED_SAMPLE_SECONDS:
                self.row_seconds = max(self.row_seconds, busy / taken)
        elif busy - then < _SAMPLE_SECONDS:
            return
        elif taken == taken_then:
            # The row in hand is slow: like the run's other slow rows, or else about half done.
            likely = self._habits.slow_row_seconds or 2 * (busy - then)
            self.row_seconds = max(self.row_seconds, busy - then, likely)
        else:
            self._measured((busy - then) / (taken - taken_then))
            self._mark = (step.began, busy, taken)

    def _measured(self, row_seconds: float) -> None:
        self.row_seconds, habits = row_seconds, self._habits
        if row_seconds >= _SAMPLE_SECONDS:
            habits.slow_row_seconds = max(row_seconds, habits.slow_row_seconds * _FADING)

    def is_past_estimate(self, step: Step) -> bool:
        """Whether the page in hand shows the shard to be larger than thought, by who knows what."""
        if not step.reading or step.reading.page.is_last or self.is_size_exact:
            return False
        return len(step.reading.page.items) >= self._claim.rows_left

    def rows_left(self, step: Step) -> int:
        """The rows that the shard could give away."""
        claim, reading = self._claim, step.reading
        if reading is None:
            return claim.rows_left
        taken = reading.rows_taken()
        estimate, in_page = claim.rows_left - taken, len(reading.page.items) - taken
        if self.is_size_exact:
            return max(estimate, 0)
        if reading.page.is_last:
            return in_page
        # Past its estimate, as inside a huge parent, a shard likely has as much again to go.
        return max(estimate if estimate > 0 else claim.progress.done + taken, in_page)


def give_away(
    node: Node, claim: Claim, walk: Walk, step: Step, done_before: int, gauge: Gauge, idle: int
) -> None:
    """Shrink the shard to the batch in hand, and make new shards of the rest."""
    assert step.reading
    reading = step.reading
    reading.cut()
    rows_left = max(gauge.rows_left(step), 1)
    if reading.page.is_last and reading.rows == len(reading.page.items):
        return
    at = reading.page.position(reading.rows)
    if gauge.is_past_estimate(step):
        rows_left = max(sum(piece.rows for piece in walk.cut(at, claim.upto, _COUNTED_ROWS, 1)), 1)
    slots = node.store.fleet().threads(claim.work_lane)
    waves = pacing.waves(rows_left, gauge.row_seconds, idle, slots)
    children = _pieces(walk, at, claim.upto, rows_left, waves)
    size = done_before + reading.rows
    with settle.settling(node.store, claim.row.job_id, claim.row.run_id) as (change, _):
        shards.split(change, claim, at, size, children, "split", gauge.row_seconds)
    claim.upto, claim.size, gauge.is_size_exact = at, size, True


def _pieces(
    walk: Walk, after: Position, upto: Position, rows_left: int, waves: list[tuple[int, int]]
) -> list[Child]:
    children: list[Child] = []
    for rows, count in waves:
        pieces = walk.cut(after, upto, rows, count)
        children += [Child(piece.upto, piece.rows) for piece in pieces]
        if not pieces:
            # Nothing is left, so the last piece, if any, takes the empty end of the range.
            return children[:-1] + [child._replace(upto=upto) for child in children[-1:]]
        if (after := pieces[-1].upto) == upto:
            return children
    return [*children, Child(upto, max(rows_left - sum(child.size for child in children), 0))]
