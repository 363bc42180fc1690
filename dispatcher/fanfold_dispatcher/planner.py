"""Cuts a range into shards, in waves, so that workers start while the rest is still being cut."""

import math
import time
from collections.abc import Iterator, Sequence

from fanfold_dispatcher import since
from fanfold_shared.runtime.consumer import Consumer, leave, release
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun, OpenRuns
from fanfold_shared.sources import Piece, Source, Walk
from fanfold_shared.sources.cutting import KEYS_AT_ONCE
from fanfold_shared.store.core import Change
from fanfold_shared.store.work import settle, shards, traffic
from fanfold_shared.store.work.shards import Child, Claim

# Shards are large, since each costs a transaction and any can be split while it runs.
SHARD_ROWS = 30_000
_SHARDS_A_WAVE = 6
_TURN_SECONDS = 1.0  # then other runs get the planner's thread

# The first wave is small, and comes from one short read. It keeps the threads busy while the next
# is cut. If that read was quick the next wave will be too, and the small one is dropped.
_FIRST_WAVE_ROWS = 2_048
_QUICK_SECONDS = 0.01
_FEWEST_ROWS = 64  # that are worth a shard of their own
_FEWEST_THREADS = 4  # to plan for, as workers may still be starting

# Under a filter that few rows pass, a full wave could take minutes to find. So where it would
# take over about three turns, each wave is one read, cut into small shards.
_SPARSE_ROW_SECONDS = 3 * _TURN_SECONDS / (SHARD_ROWS * _SHARDS_A_WAVE)
_SPARSE_SHARD_ROWS, _SPARSE_SHARDS = 1_024, 16


class Planner:
    def __init__(self, node: Node, runs: OpenRuns, lane: str, threads: int) -> None:
        self._node = node
        self._runs = runs
        # By job, the rows of a tiny run in a crowd, and until when the next are taken to be alike.
        self._tiny_runs: dict[int, tuple[int, float]] = {}
        self.consumer = Consumer(node, lane, threads, self._plan)

    def _plan(self, claim: Claim) -> None:
        run = self._runs.open(claim)
        source = run.source(claim)
        if source.since is not None and claim.progress.cursor is None:
            since.begin(self._node, run, source, claim)
        walk = run.walk(source)
        if source.is_per_worker:
            return self._broadcast(claim, run, walk)
        store, row = self._node.store, claim.row
        turn_ends = time.monotonic() + _TURN_SECONDS
        for pieces in self._waves(walk, claim, source):
            children = [_child(piece) for piece in pieces]
            if _ends(pieces, claim):
                if self._goes_uncut(claim, children):
                    return None
                return self._finish(claim, children)
            with settle.settling(store, row.job_id, row.run_id) as (change, _):
                progress = shards.plan(change, claim, children)
            claim.progress = progress
            if time.monotonic() > turn_ends or self._node.stopping.is_set():
                return release(self._node, claim)

    def _waves(self, walk: Walk, claim: Claim, source: Source) -> Iterator[list[Piece]]:
        """Each is cut from where the claim's cursor then stands."""
        row, threads = claim.row, self._node.store.fleet().threads(claim.work_lane)
        # A shard of calls ends by waiting for its slowest, so those are as few as can be.
        fewest = 1 if source.call else _FEWEST_THREADS
        threads = max(min(threads, claim.settings.concurrency or threads), fewest)
        is_sparse = bool(row.checkpoints)  # after a hand-back, until a wave shows otherwise
        if not row.depth and not row.checkpoints:
            pieces, seconds = self._first_wave(walk, claim, threads)
            if _ends(pieces, claim) or seconds > (
                _TURN_SECONDS / 4 if source.call else _QUICK_SECONDS
            ):
                yield pieces
                is_sparse = _is_sparse(pieces, seconds)
        # How many threads have no shard yet. A plan that is taken up again has filled them.
        unfilled = 0 if row.checkpoints > 1 else threads
        while True:
            rows, count = SHARD_ROWS, _SHARDS_A_WAVE
            if source.below:  # its cuts rest on a sample, which costs the same for any count
                count = max(count, unfilled)
            elif is_sparse:
                rows, count = _SPARSE_SHARD_ROWS, _SPARSE_SHARDS
            pieces, seconds = self._cut(walk, claim, rows, count, unfilled)
            yield pieces
            unfilled, is_sparse = max(unfilled - count, 0), _is_sparse(pieces, seconds)

    def _first_wave(self, walk: Walk, claim: Claim, threads: int) -> tuple[list[Piece], float]:
        """Its seconds leave out the network's, which a further wave would only add to."""
        began = time.monotonic()
        # Where others already queue, a small run is best done in one piece.
        is_crowded = traffic.has_queued(
            self._node.store, [claim.row.lane, claim.work_lane], threads
        )
        count, round_trip = 1 if is_crowded else threads, time.monotonic() - began
        size, until = self._tiny_runs.get(claim.row.job_id, (0, 0))
        if is_crowded and began < until:  # if this one is larger after all, workers split it
            return [Piece(claim.upto, size)], 0
        rows = min(max(_FIRST_WAVE_ROWS // count, _FEWEST_ROWS), max(KEYS_AT_ONCE // count, 1))
        walk.indexing()  # so that looking the table over is not timed
        pieces, seconds = self._cut(walk, claim, rows, count, count)
        size = sum(each.rows for each in pieces)
        if is_crowded and _ends(pieces, claim) and 0 < size < _FEWEST_ROWS:
            self._tiny_runs[claim.row.job_id] = size, began + _TURN_SECONDS
        return pieces, seconds - round_trip

    def _cut(
        self, walk: Walk, claim: Claim, rows: int, count: int, threads: int
    ) -> tuple[list[Piece], float]:
        """One wave and its seconds. The last is cut again if a thread would get nothing."""
        row, after, upto = claim.row, claim.progress.cursor, claim.upto
        began = time.monotonic()
        pieces = walk.cut(after, upto, rows, count, delegate=True)
        if pieces and _ends(pieces, claim) and not any(each.needs_planning for each in pieces):
            total = sum(each.rows for each in pieces)
            if row.parent_id and total < threads * _FEWEST_ROWS:
                # A tiny range leaves most threads to the shards and plans beside it.
                peers = traffic.children_of(self._node.store, row.run_id, row.parent_id)
                threads = max(threads // peers, total // _FEWEST_ROWS)
            if len(pieces) < threads < total:
                pieces = walk.cut(after, upto, math.ceil(total / threads), threads)
        return pieces, time.monotonic() - began

    def _broadcast(self, claim: Claim, run: OpenRun, walk: Walk) -> None:
        self._node.store.forget_fleet()
        workers = run.broadcast_lanes()
        if not workers:
            return release(self._node, claim, 1, "It waits for a worker to broadcast to.")
        pieces = walk.cut(None, None, 1, 1_000_000)
        spare = [None] * len(pieces)  # for workers that have left since the total was fixed
        homes = zip(pieces, [*workers, *spare], strict=False)
        self._finish(claim, [Child(piece.upto, piece.rows, lane=lane) for piece, lane in homes])

    def _goes_uncut(self, claim: Claim, children: Sequence[Child]) -> bool:
        """A run's plan becomes its only shard, so that small runs spare their job's lock."""
        is_whole = len(children) == 1 and not (claim.row.depth or claim.progress.checkpoints)
        if not is_whole or claim.allowance.threads is not None:
            return False
        [whole] = children
        return whole.kind == "work" and shards.turn_to_work(self._node.store, claim, whole.size)

    def _finish(self, claim: Claim, children: Sequence[Child]) -> None:
        def write(change: Change, job: object) -> None:
            if children:
                shards.plan(change, claim, children)
            else:
                shards.close(change.connection, claim)

        leave(self._node, claim, write)


def _ends(pieces: Sequence[Piece], claim: Claim) -> bool:
    return not pieces or pieces[-1].upto == claim.upto


def _is_sparse(pieces: Sequence[Piece], seconds: float) -> bool:
    return seconds > _SPARSE_ROW_SECONDS * sum(each.rows for each in pieces)


def _child(piece: Piece) -> Child:
    return Child(piece.upto, piece.rows, "plan" if piece.needs_planning else "work")
