"""Live splitting: a running shard shrinks to the batch in hand, and the rest becomes new shards.

No row is lost or repeated. The batch is cut first, so the handler gets no row past the cut. Then
one fenced transaction ends the shard at the cut and makes shards of everything after it.
"""

import logging
from typing import NamedTuple

from fanfold_shared.model.error_text import in_words
from fanfold_shared.runtime.consumer import about
from fanfold_shared.runtime.node import Node
from fanfold_shared.sources import Position, Walk
from fanfold_shared.store.work import settle, shards
from fanfold_shared.store.work.shards import Child, Claim
from fanfold_workers import sizing
from fanfold_workers.batch import BatchControl

log = logging.getLogger("fanfold")
_MOST_ROWS_COUNTED = 30_000


class Request(NamedTuple):
    idle_threads: int
    row_seconds: float  # the pace that made the shard worth splitting
    round_trip: float = 0.0  # to Fanfold's database, in seconds


class Split(NamedTuple):
    """The shard as it is afterwards."""

    upto: Position
    size: int


def spare_rows(claim: Claim, batch: BatchControl | None, is_size_exact: bool) -> int:
    """About how many rows the shard could give away. Its size is exact once it has been split."""
    if batch is None:
        return claim.rows_left
    page, taken = batch.page, batch.rows_taken()
    in_page, taken = len(page.items) - taken, batch.rows_before + taken
    estimate = claim.rows_left - taken
    if is_size_exact:
        return max(estimate, 0)
    if page.is_last:
        return in_page
    # Past its estimate, as inside a huge parent, a shard likely has as much again to go.
    return max(estimate if estimate > 0 else claim.progress.done + taken, in_page)


def give_away(
    node: Node,
    claim: Claim,
    walk: Walk,
    batch: BatchControl,
    request: Request,
    is_size_exact: bool,
) -> Split | None:
    """`claim` is a copy, with the progress from before the batch's transaction."""
    batch.cut_short()
    page, rows_left = batch.page, max(spare_rows(claim, batch, is_size_exact), 1)
    kept = batch.rows  # read once: if its loop has not begun, the batch may yet be cut short
    at = page.position(kept)
    if at == claim.upto or (page.is_last and kept == len(page.items)):
        return None
    # If the page alone is as large as the rest was thought to be, the plan's estimate was too low.
    must_count = len(page.items) >= claim.rows_left and not (page.is_last or is_size_exact)
    idle, row_seconds, round_trip = request
    try:
        if must_count:
            counted = walk.cut(at, claim.upto, _MOST_ROWS_COUNTED, 1)
            rows_left = max(sum(piece.rows for piece in counted), 1)
        threads = node.store.fleet().threads(claim.work_lane)
        waves = sizing.waves(rows_left, row_seconds, idle, threads, round_trip)
        children = pieces(walk, at, claim.upto, rows_left, waves)
    except Exception as error:  # nothing is written yet, so the shard just goes on whole
        log.info("Could not split the shard: %s", in_words(error), extra=about(claim))
        return None
    split = Split(at, claim.progress.done + batch.rows_before + kept)
    with settle.settling(node.store, claim.row.job_id, claim.row.run_id) as (change, _):
        shards.shrink(change, claim, split.upto, split.size, children, "split", row_seconds)
    return split


def pieces(
    walk: Walk, after: Position, upto: Position, rows_left: int, waves: list[tuple[int, int]]
) -> list[Child]:
    children: list[Child] = []
    for rows, count in waves:
        cut = walk.cut(after, upto, rows, count)
        children += [Child(piece.upto, piece.rows) for piece in cut]
        if not cut:
            # Nothing is left, so the last piece, if any, takes the empty end of the range.
            return children[:-1] + [child._replace(upto=upto) for child in children[-1:]]
        if (after := cut[-1].upto) == upto:
            return children
    return [*children, Child(upto, max(rows_left - sum(child.size for child in children), 0))]
