"""How a run was dispatched: its tree of shards, and its timeline of threads."""

from collections import defaultdict

from fanfold.status.common import PAGE, check_id, moment, one_more_than, paged, reused
from fanfold.status.models import Page, Shard, Span, Timeline, Track
from fanfold.status.snapshot import Snapshot, snapshot
from fanfold_shared.model.rows import RunRow, ShardRow
from fanfold_shared.sources.positions import describe
from fanfold_shared.store.core import Store
from fanfold_shared.store.reports import shards

MOST_SPANS = 1_000
MOST_TRACKS = 128
_MOST_STEPS = 120


def tree(
    store: Store,
    run_id: int,
    parent_id: int | None = None,
    after: int | None = None,
    limit: int = PAGE,
) -> Page[Shard]:
    """The children of a shard, or with no `parent_id` the run's first shard and its hooks."""
    check_id(parent_id)
    check_id(after)
    with snapshot(store) as seen:
        run, most = seen.run(run_id), one_more_than(limit)
        rows = shards.children(seen.connection, run.id, parent_id, after or 0, most)
        counts = shards.child_counts(seen.connection, run.id, [row.id for row in rows])
    return paged(rows, limit, [_shard(row, counts[row.id], seen.now) for row in rows[:limit]])


def _shard(row: ShardRow, children: int, now: float) -> Shard:
    until = now if row.state == "running" else row.ended_at
    same = ("id", "parent_id", "depth", "kind", "origin", "size", "slot", "attempts")
    return Shard(
        **{name: getattr(row, name) for name in same},
        state="done" if row.state == "closed" else row.state,
        after=describe(row.after),
        upto=describe(row.upto),
        items_done=row.done,
        children=children,
        node=row.owner,
        started_at=moment(row.started_at),
        seconds=max(until - row.started_at, 0) if until and row.started_at else None,
        error=row.error and row.error.partition("\n\n")[0],
    )


def timeline(store: Store, run_id: int) -> Timeline:
    """Which worker thread had which shard when. A shard shows only under its last owner."""
    with snapshot(store) as seen:
        run = seen.run(run_id)
        return reused(run, "timeline", lambda: _timeline(seen, run))


def _timeline(seen: Snapshot, run: RunRow) -> tuple[Timeline, int]:
    """The timeline and its number of shards. Beyond `MOST_SPANS`, nearby shards share a span."""
    sample = shards.some_threads(seen.connection, run.id, MOST_SPANS + 1)
    width = None
    if len(sample) > MOST_SPANS:
        steps = min(max(MOST_SPANS // len(set(sample)), 1), _MOST_STEPS)
        width = max((run.ended_at or seen.now) - (run.started_at or 0), 0.001) / steps
    rows = shards.spans(seen.connection, run.id, seen.now, width)
    began = min((row.began for row in rows), default=0.0)
    by_thread: defaultdict[tuple[str, int], list[shards.Claims]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.began):
        by_thread[row.owner, row.slot].append(row)
    busy = {thread: max(sum(row.busy for row in on), 0.0) for thread, on in by_thread.items()}
    seconds = max((row.ended - began for row in rows), default=0.0)
    mean = sum(busy.values()) / max(len(busy), 1)
    tracks = [
        Track(
            node=thread[0],
            slot=thread[1],
            busy_seconds=busy[thread],
            items_done=sum(int(row.done) for row in by_thread[thread]),
            spans=[_span(row, began) for row in by_thread[thread]],
        )
        for thread in sorted(sorted(busy, key=busy.__getitem__)[-MOST_TRACKS:])
    ]
    count = sum(row.shards for row in rows)
    return Timeline(
        started_at=moment(began) if rows else None,
        seconds=seconds,
        tracks=tracks,
        slots=len(busy),
        shards=count,
        splits=sum(row.splits for row in rows),
        is_merged=width is not None,
        evenness=min(mean / max(busy.values()), 1) if mean else None,
        utilization=min(mean / seconds, 1) if seconds else None,
    ), count


def _span(row: shards.Claims, origin: float) -> Span:
    return Span(
        start=row.began - origin,
        end=max(row.ended, row.began) - origin,
        shard_id=row.id,
        shards=row.shards,
        items_done=int(row.done),
        is_split=row.splits > 0,
        state="failed" if row.failed else "running" if row.running else "done",
    )
