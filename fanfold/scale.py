"""How many worker replicas the work that remains can use."""

import math
from collections import Counter
from statistics import median_low

from fanfold.hosting.process import WORKER_THREADS
from fanfold.status.fleet_state import FleetState, read_fleet
from fanfold.status.progress import Progress
from fanfold_shared.model import lanes
from fanfold_shared.model.errors import UsageError
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.reports import jobs, runs

# Ask for one thread for each 10 s of remaining work. For less work than that, starting a replica
# does not pay.
SECONDS_PER_THREAD = 10.0


def replicas(store: Store, queue: str | None = None, threads_per_replica: int | None = None) -> int:
    """How many workers one queue can use, or all queues together.

    `threads_per_replica` defaults to that of the live workers. If the database is down this raises,
    since an answer of 0 would make an autoscaler stop the fleet.
    """
    if threads_per_replica is not None and threads_per_replica < 1:
        raise UsageError(f"A replica has at least one thread, not {threads_per_replica}.")
    with read_fleet(store) as fleet:
        threads = _for_running_runs(fleet, queue) + _for_waiting_runs(fleet, queue)
        return math.ceil(threads / (threads_per_replica or _usual_threads(fleet, queue)))


def _usual_threads(fleet: FleetState, queue: str | None) -> int:
    threads = [
        count
        for served in fleet.live.lanes.values()
        for lane, count in served.items()
        if (name := lanes.queue_of(lane)) and queue in (None, name)
    ]
    return median_low(threads or [WORKER_THREADS])


def _for_running_runs(fleet: FleetState, queue: str | None) -> int:
    # Runs that have no limits of their own share their job's.
    wanted: Counter[tuple[str, int]] = Counter()
    for run in runs.in_state(fleet.connection, fleet.namespace, "running"):
        if queue in (None, run.queue) and run.home not in fleet.live.lanes:
            progress = Progress(fleet, run)
            allowance = progress.allowance
            has_own = run.concurrency or allowance.has_own_rate or not allowance.may_claim_next
            sharers = ("run", run.id) if has_own else ("job", run.job_id)
            most = allowance.useful_threads(
                None if progress.settings.plain else progress.row_seconds
            )
            wanted[sharers] = math.ceil(min(wanted[sharers] + _threads_for(progress), most))
    return wanted.total()


def _threads_for(progress: Progress) -> int:
    if progress.closed_until:
        return 0
    if progress.settings.plain:
        return 1
    # Rows that wait out a backoff can use no thread yet.
    can_start = any(group.delayed < group.shards for group in progress.open)
    seconds = progress.left * (progress.row_seconds or 0) if can_start else 0
    busy = sum(shard.kind != "plan" for shard in progress.running)
    return max(min(math.ceil(seconds / SECONDS_PER_THREAD), progress.left), busy, 1)


def _for_waiting_runs(fleet: FleetState, queue: str | None) -> int:
    """One thread for each run that is due, and that `max_runs` would let start."""
    due: Counter[int] = Counter()
    going: Counter[int] = Counter()
    for group in fleet.live_runs:
        if group.state != "waiting":
            going[group.job_id] += group.started
        elif queue in (None, group.queue):
            due[group.job_id] += group.due
    threads = 0
    for job in jobs.with_ids(fleet.connection, due) if due else ():
        settings = registry.settings_of(job)
        room = settings.max_runs - going[job.id]
        threads += max(min(due[job.id], room, settings.concurrency or room), 0)
    return threads
