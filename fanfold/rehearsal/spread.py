"""Counts a source as a planner would, and divides it into stretches of equally many rows."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate, pairwise

from fanfold_shared.sources import Piece, Position, Walk

_PIECES_A_WAVE = 16
_FIRST_ROWS, _MOST_ROWS = 64, 100_000  # in a piece. The most keeps each query short.


def stretches(
    walk: Walk, start: Position, most: int, watch: Callable[[], None]
) -> tuple[int, list[tuple[Position, Position]]]:
    """The source's rows, and up to `most` ranges that cover it."""
    pieces: list[Piece] = []
    after, rows = start, _FIRST_ROWS
    while wave := walk.cut(after, None, rows, _PIECES_A_WAVE):
        pieces += wave
        after, rows = wave[-1].upto, min(4 * rows, _MOST_ROWS)
        if after is None:
            break
        watch()
    before = list(accumulate((piece.rows for piece in pieces), initial=0))
    starts, total = [start, *(piece.upto for piece in pieces)], before[-1]

    def position_past(rows: int) -> Position:
        watch()
        place = bisect_right(before, rows) - 1
        if rows == before[place]:
            return starts[place]
        cut = walk.cut(starts[place], pieces[place].upto, rows - before[place], 1)
        return cut[0].upto if cut else pieces[place].upto

    offsets = sorted({total * number // most for number in range(most)} - {0})
    inner = dict.fromkeys(filter(None, map(position_past, offsets)))
    return total, list(pairwise([start, *inner, None]))
