"""Views of runs: the list, one run in detail, its tree of shards and its timeline of threads."""

import json
from collections import Counter, defaultdict
from typing import get_args

from fanfold.status import reasons
from fanfold.status.common import PAGE, check_id, moment, one_more_than, paged, reused
from fanfold.status.models import FailedRow, Level, Page, Reason, RunDetail, RunState, RunSummary
from fanfold.status.progress import Progress
from fanfold.status.snapshot import snapshot
from fanfold_shared.model.errors import unknown
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.reports import shards
from fanfold_shared.store.reports.runs import newest

_SLOWEST = 8
_FIRST_FAILED = 5


def runs(
    store: Store,
    job: str | None = None,
    state: str | None = None,
    after: int | None = None,
    limit: int = PAGE,
) -> Page[RunSummary]:
    """Newest first."""
    check_id(after)
    if state and state not in get_args(RunState):
        raise unknown("state", state, get_args(RunState))
    job_id = registry.require(store, job).id if job else None
    with snapshot(store) as seen:
        rows = newest(
            seen.connection, store.namespace, job_id, state or None, after, one_more_than(limit)
        )
        items = [RunSummary(**Progress(seen, row).summary()) for row in rows[:limit]]
    return paged(rows, limit, items)


def run(store: Store, run_id: int) -> RunDetail:
    with snapshot(store) as seen:
        row = seen.run(run_id)
        progress = Progress(seen, row)
        failed = shards.failed(seen.connection, run_id, 0, _FIRST_FAILED)
        return RunDetail(
            **progress.summary(),
            params=json.loads(row.params),
            zone=row.zone,
            window_start=row.window_start,
            window_end=row.window_end,
            concurrency=progress.concurrency,
            rate_limit=progress.allowance.rate,
            row_limit=row.row_limit,
            is_pruned=row.pruned_at is not None,
            rate=progress.rate,
            seconds_left=progress.seconds_left,
            levels=_levels(progress),
            slowest=[seen.activity(shard) for shard in progress.running[:_SLOWEST]],
            failed_rows=[_failed_row(shard) for shard in failed],
            why=reasons.of_run(progress),
        )


def why(store: Store, run_id: int) -> list[Reason]:
    """What holds the run up, faults first. Empty if nothing does."""
    with snapshot(store) as seen:
        return reasons.of_run(Progress(seen, seen.run(run_id)))


def failed_rows(
    store: Store, run_id: int, after: int | None = None, limit: int = PAGE
) -> Page[FailedRow]:
    check_id(after)
    with snapshot(store) as seen:
        rows = shards.failed(seen.connection, seen.run(run_id).id, after or 0, one_more_than(limit))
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
        failed_at=moment(shard.ended_at),
    )


def _levels(progress: Progress) -> list[Level]:
    def read() -> tuple[list[shards.AtDepth], int]:
        groups = shards.finished(progress.seen.connection, progress.run.id)
        return groups, sum(group.shards for group in groups)

    states: defaultdict[int, Counter[str]] = defaultdict(Counter)
    done: Counter[int] = Counter()
    for group in (*progress.census.groups, *reused(progress.run, "finished", read)):
        states[group.depth][getattr(group, "state", "done")] += group.shards
        done[group.depth] += int(group.done)
    return [
        Level(depth=depth, shards=counts.total(), states=counts, items_done=done[depth])
        for depth, counts in sorted(states.items())
    ]
