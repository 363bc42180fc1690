"""How many worker replicas the work that remains can use."""

import math
from collections import Counter
from statistics import median_low

from fanfold.hosting.process import WORKER_THREADS
from fanfold.status.progress import Progress
from fanfold.status.snapshot import Snapshot, snapshot
from fanfold_shared.model import lanes
from fanfold_shared.model.errors import UsageError
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.reports import jobs, runs
from fanfold_shared.store.work import allowance

# Slots are asked for so that each has this much to do. For less, starting a replica does not pay.
SECONDS_PER_SLOT = 10.0


def replicas(store: Store, queue: str | None = None, slots_per_replica: int | None = None) -> int:
    """For one queue, or for all. Raises if the database is down, since 0 would stop the fleet.

    `slots_per_replica` is by default that of the live workers.
    """
    if slots_per_replica is not None and slots_per_replica < 1:
        raise UsageError(f"A replica has at least one slot, not {slots_per_replica}.")
    with snapshot(store) as seen:
        slots = _for_running_runs(seen, queue) + _for_waiting_runs(seen, queue)
        return math.ceil(slots / (slots_per_replica or _usual_slots(seen, queue)))


def _usual_slots(seen: Snapshot, queue: str | None) -> int:
    slots = [
        count
        for served in seen.live.lanes.values()
        for lane, count in served.items()
        if (name := lanes.queue_of(lane)) and queue in (None, name)
    ]
    return median_low(slots or [WORKER_THREADS])


def _for_running_runs(seen: Snapshot, queue: str | None) -> int:
    # Runs that have no limits of their own share their job's.
    wanted: Counter[tuple[str, int]] = Counter()
    for run in runs.in_state(seen.connection, seen.namespace, "running"):
        if queue in (None, run.queue) and run.home not in seen.live.lanes:
            progress = Progress(seen, run)
            has_own = run.concurrency or run.rate or run.held_since or run.row_limit
            sharers = ("run", run.id) if has_own else ("job", run.job_id)
            wanted[sharers] = math.ceil(
                min(wanted[sharers] + _slots_for(progress), _most_slots(progress))
            )
    return wanted.total()


def _slots_for(progress: Progress) -> int:
    if progress.settings.plain:
        return 1
    # Rows that wait out a backoff can use no slot yet.
    can_start = any(group.delayed < group.shards for group in progress.open)
    seconds = progress.left * (progress.row_seconds or 0) if can_start else 0
    busy = sum(shard.kind != "plan" for shard in progress.running)
    return max(min(math.ceil(seconds / SECONDS_PER_SLOT), progress.left), busy, 1)


def _most_slots(progress: Progress) -> float:
    most = allowance.concurrency_of(progress.settings, progress.run) or math.inf
    if progress.rate_limit and not progress.settings.plain and progress.row_seconds:
        return min(most, progress.rate_limit * progress.row_seconds)
    return most


def _for_waiting_runs(seen: Snapshot, queue: str | None) -> int:
    """One for each run that is due, and that `max_runs` would let start."""
    due: Counter[int] = Counter()
    going: Counter[int] = Counter()
    for group in seen.live_runs:
        if group.state != "waiting":
            going[group.job_id] += group.started
        elif queue in (None, group.queue):
            due[group.job_id] += group.due
    slots = 0
    for job in jobs.with_ids(seen.connection, due) if due else ():
        settings = registry.settings_of(job)
        room = settings.max_runs - going[job.id]
        slots += max(min(due[job.id], room, settings.concurrency or room), 0)
    return slots
