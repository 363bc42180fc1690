"""Views of runs: the list, one run in detail, its tree of shards and its timeline of threads."""

import json
from collections import Counter, defaultdict
from datetime import UTC
from functools import partial
from typing import get_args

from fanfold.status import reasons, stories
from fanfold.status.fleet_state import FleetState, read_fleet
from fanfold.status.models import (
    PAGE,
    FailedRow,
    Level,
    Page,
    Reason,
    RunDetail,
    RunState,
    RunSummary,
    Shard,
    Span,
    Timeline,
    Track,
    TwoWayPage,
    check_id,
    paged,
    rows_to_read,
    to_datetime,
)
from fanfold.status.progress import Progress, cached
from fanfold_shared.model.errors import unknown
from fanfold_shared.model.rows import RunRow, ShardRow
from fanfold_shared.schedules.slots import When, end_of, read_when, start_of
from fanfold_shared.sources.positions import describe
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.reports import shards
from fanfold_shared.store.reports.runs import Filter, ids_from, with_ids
from fanfold_shared.store.scheduling import job_schedule

_SLOWEST = 8
_FIRST_FAILED = 5

MOST_SPANS = 1_000
MOST_TRACKS = 128
_MOST_STEPS = 120


def runs(
    store: Store,
    job: str | None = None,
    state: str | None = None,
    after: int | None = None,
    limit: int = PAGE,
    *,
    before: int | None = None,
    first: When | None = None,
    last: When | None = None,
) -> TwoWayPage[RunSummary]:
    """Newest first. `first` and `last` bound their slots, in the job's zone or else in UTC."""
    check_id(after)
    check_id(before)
    if state and state not in get_args(RunState):
        raise unknown("state", state, get_args(RunState))
    row = registry.require(store, job) if job else None
    zone = job_schedule.zone_of(job_schedule.head_of(store, row)) if row else UTC
    wanted = Filter(
        job_id=row.id if row else None,
        state=state or None,
        start=start_of(read_when(first, zone, "From"), zone) if first else None,
        end=end_of(read_when(last, zone, "To"), zone) if last else None,
    )
    with read_fleet(store) as fleet:
        find = partial(ids_from, fleet.connection, store.namespace, wanted)
        most = rows_to_read(limit)
        # Going back to the start gives a whole first page.
        newer = find(before, most, False) if before is not None else []
        if len(newer) == most:
            after = newer[-1]
        ids = find(after, most, True)
        rows = with_ids(fleet.connection, ids[:limit])
        return TwoWayPage(
            items=[RunSummary(**Progress(fleet, row).summary()) for row in rows],
            next=ids[limit - 1] if len(ids) == most else None,
            previous=max(after - 1, 0) if after is not None else None,
        )


def run(store: Store, run_id: int) -> RunDetail:
    with read_fleet(store) as fleet:
        row = fleet.run(run_id)
        progress = Progress(fleet, row)
        failed = shards.failed(fleet.connection, run_id, 0, _FIRST_FAILED)
        return RunDetail(
            **progress.summary(),
            params=json.loads(row.params),
            first_slot=row.first_slot,
            window_start=row.window_start,
            window_end=row.window_end,
            concurrency=progress.concurrency,
            rate_limit=progress.allowance.rate,
            row_limit=row.row_limit,
            is_pruned=row.pruned_at is not None,
            rate=progress.rate,
            seconds_left=progress.seconds_left,
            calls=progress.calls,
            levels=_levels(progress),
            slowest=[fleet.activity(shard) for shard in progress.running[:_SLOWEST]],
            failed_rows=[_failed_row(shard) for shard in failed],
            why=reasons.of_run(progress),
            events=stories.story(fleet, row).items[::-1],
        )


def why(store: Store, run_id: int) -> list[Reason]:
    """What holds the run up, faults first. Empty if nothing does."""
    with read_fleet(store) as fleet:
        return reasons.of_run(Progress(fleet, fleet.run(run_id)))


def failed_rows(
    store: Store, run_id: int, after: int | None = None, limit: int = PAGE
) -> Page[FailedRow]:
    check_id(after)
    with read_fleet(store) as fleet:
        rows = shards.failed(
            fleet.connection, fleet.run(run_id).id, after or 0, rows_to_read(limit)
        )
    return paged(rows, limit, [_failed_row(shard) for shard in rows[:limit]])


def _failed_row(shard: shards.FailedShard) -> FailedRow:
    error, _, traceback = (shard.error or "").partition("\n\n")
    return FailedRow(
        shard_id=shard.id,
        kind=shard.kind,
        key=shard.label,
        rows=shard.rows_left,
        attempts=shard.attempts,
        error=error,
        traceback=traceback,
        node=shard.owner,
        failed_at=to_datetime(shard.ended_at),
    )


def _levels(progress: Progress) -> list[Level]:
    def read() -> tuple[list[shards.AtDepth], int]:
        groups = shards.finished(progress.fleet.connection, progress.run.id)
        return groups, sum(group.shards for group in groups)

    states: defaultdict[int, Counter[str]] = defaultdict(Counter)
    done: Counter[int] = Counter()
    for group in (*progress.counts.groups, *cached(progress.run, "finished", read)):
        states[group.depth][getattr(group, "state", "done")] += group.shards
        done[group.depth] += int(group.done)
    return [
        Level(depth=depth, shards=counts.total(), states=counts, items_done=done[depth])
        for depth, counts in sorted(states.items())
    ]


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
    with read_fleet(store) as fleet:
        run, most = fleet.run(run_id), rows_to_read(limit)
        rows = shards.children(fleet.connection, run.id, parent_id, after or 0, most)
        counts = shards.child_counts(fleet.connection, run.id, [row.id for row in rows])
    return paged(rows, limit, [_shard(row, counts[row.id], fleet.now) for row in rows[:limit]])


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
        started_at=to_datetime(row.started_at),
        seconds=max(until - row.started_at, 0) if until and row.started_at else None,
        error=row.error and row.error.partition("\n\n")[0],
        is_failing=row.state == "failed" or bool(row.attempts or row.crashes),
    )


def timeline(store: Store, run_id: int) -> Timeline:
    """Which worker thread had which shard when. A shard shows only under its last owner."""
    with read_fleet(store) as fleet:
        run = fleet.run(run_id)
        return cached(run, "timeline", lambda: _timeline(fleet, run))


def _timeline(fleet: FleetState, run: RunRow) -> tuple[Timeline, int]:
    """The timeline and its number of shards. Beyond `MOST_SPANS`, nearby shards share a span."""
    sample = shards.some_threads(fleet.connection, run.id, MOST_SPANS + 1)
    width = None
    if len(sample) > MOST_SPANS:
        steps = min(max(MOST_SPANS // len(set(sample)), 1), _MOST_STEPS)
        width = max((run.ended_at or fleet.now) - (run.started_at or 0), 0.001) / steps
    rows = shards.spans(fleet.connection, run.id, fleet.now, width)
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
        started_at=to_datetime(began) if rows else None,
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
