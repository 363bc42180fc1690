"""Prometheus metrics. They are read from the tables, so one process reports the whole fleet.

All are gauges, since a counter read from the tables would fall when old runs are deleted. Labels
hold only states and the names of jobs, queues and roles, which keeps the number of series small.
"""

from collections import Counter
from collections.abc import Iterable

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fanfold.status import reasons
from fanfold.status.fleet_state import SILENT_SECONDS, FleetState, read_fleet
from fanfold.status.progress import Progress
from fanfold_shared.model import lanes
from fanfold_shared.model.states import FINAL
from fanfold_shared.store.core import Store
from fanfold_shared.store.reconciling import figures_of, is_one_off, rows_of
from fanfold_shared.store.reports import jobs, runs

MOST_JOBS = 10_000
_MOST_RUNNING = 200
_RECENT_SECONDS = 3600

GAUGES = {
    "leader": ((), "1 while a ticker leads."),
    "processes": (("role",), "Live processes."),
    "silent_processes": ((), "Processes that have stopped renewing their lease."),
    "broker_problems": ((), "Live processes whose messages are not moving."),
    "planner_slots": ((), "Threads of live planners."),
    "slots": (("queue",), "Threads of live workers."),
    "busy_slots": (("queue",), "Threads that hold a shard."),
    "queued_shards": (("queue",), "Shards that wait for a thread."),
    "runs": (("job_name", "state"), "Runs that are waiting, running or paused."),
    "runs_ended_last_hour": (("job_name", "state"), "Runs that ended in the last hour."),
    "lateness_seconds": (("job_name",), "How long the oldest run that is due has waited to start."),
    "running_seconds": (("job_name",), "The age of the oldest running run."),
    "stuck_runs": (("job_name",), "Running runs that a fault holds up."),
    "paced_threads": (("job_name", "cause"), "The threads that a job holds back to, and why."),
    "runs_outside_hours": (("job_name",), "Running runs that rest until their job's hours."),
    "rows_done": (("job_name",), "Rows done by running runs."),
    "rows_failed": (("job_name",), "Rows set aside by running runs."),
    "rows_left": (("job_name",), "Rows that running runs have left, as estimated."),
    "rows_per_second": (("job_name",), "The recent rate of running runs."),
    "calls_in_flight": (("job_name",), "Calls of map() that running runs have out."),
    "call_latency_seconds": (("job_name",), "Their recent mean latency."),
    "call_refusals": (("job_name",), "Calls of running runs that raised RetryAfter."),
    "call_retries": (("job_name",), "Calls of running runs that failed with attempts left."),
    "last_success_timestamp_seconds": (("job_name",), "When the newest successful run ended."),
    "last_failure_timestamp_seconds": (("job_name",), "When the newest failed run ended."),
    "last_success_duration_seconds": (("job_name",), "How long the newest successful run took."),
    "last_success_lateness_seconds": (("job_name",), "How long it waited to start."),
    "last_success_rows": (("job_name",), "How many rows it did."),
    "open_differences": (("job_name",), "Unexplained differences of the newest reconciliation."),
    "carried_rows": (("job_name",), "Rows that it carries forward, for lack of a partner."),
}


class _Gauges(Collector):
    def __init__(self) -> None:
        self._values: dict[str, dict[tuple[str, ...], float]] = {name: {} for name in GAUGES}

    def add(self, name: str, value: float, *labels: str) -> None:
        self._values[name][labels] = self._values[name].get(labels, 0) + value

    def raise_to(self, name: str, value: float, *labels: str) -> None:
        self._values[name][labels] = max(self._values[name].get(labels, 0), value)

    def collect(self) -> Iterable[Metric]:
        for name, (label_names, meaning) in GAUGES.items():
            family = GaugeMetricFamily(f"fanfold_{name}", meaning, labels=label_names)
            for labels, value in self._values[name].items():
                family.add_metric(labels, value)
            yield family


def exposition(store: Store) -> bytes:
    """The text that Prometheus scrapes. Raises if the database is down."""
    gauges = _Gauges()
    with read_fleet(store) as fleet:
        _add_fleet(gauges, fleet)
        _add_jobs(gauges, fleet)
        _add_running(gauges, fleet)
    return generate_latest(gauges)


def _add_fleet(gauges: _Gauges, fleet: FleetState) -> None:
    live = [fleet.nodes[node] for node in fleet.live.lanes]
    roles = Counter(role for node in live for role in node.roles)
    gauges.add("leader", fleet.leader is not None)
    for role in ("ticker", "planner", "worker"):
        gauges.add("processes", roles[role], role)
    silent = sum(fleet.silence(node) > SILENT_SECONDS for node in fleet.nodes.values())
    gauges.add("silent_processes", silent)
    gauges.add("broker_problems", sum(bool(node.problem) for node in live))
    gauges.add("planner_slots", fleet.live.threads(lanes.PLAN))
    for queue in fleet.queues():
        gauges.add("slots", queue.slots, queue.name)
        gauges.add("busy_slots", queue.busy, queue.name)
        gauges.add("queued_shards", queue.queued, queue.name)


def _add_jobs(gauges: _Gauges, fleet: FleetState) -> None:
    connection = fleet.connection
    outcomes = jobs.outcomes(connection, fleet.namespace, MOST_JOBS)
    outcomes = [job for job in outcomes if not is_one_off(job.name)]
    names = {job.id: job.name for job in outcomes}
    for group in fleet.live_runs:
        if name := names.get(group.job_id):
            gauges.add("runs", group.runs, name, group.state)
            if group.state == "waiting" and group.due_since:
                gauges.raise_to("lateness_seconds", fleet.now - group.due_since, name)
    for ended in runs.ended_since(connection, fleet.namespace, FINAL, fleet.now - _RECENT_SECONDS):
        if name := names.get(ended.job_id):
            gauges.add("runs_ended_last_hour", ended.runs, name, ended.state)
    latest = [run_id for job in outcomes for run_id in (job.succeeded, job.failed) if run_id]
    newest_success = {job.id: job.succeeded for job in outcomes if job.succeeded}
    reconciled = figures_of(connection, newest_success.values())
    for run in jobs.timings(connection, latest):
        name = names[run.job_id]
        if run.state == "failed":
            gauges.add("last_failure_timestamp_seconds", run.ended_at, name)
        elif run.state == "succeeded":
            gauges.add("last_success_timestamp_seconds", run.ended_at, name)
            seconds = run.ended_at - run.started_at - run.idle_seconds
            gauges.add("last_success_duration_seconds", seconds, name)
            gauges.raise_to("last_success_lateness_seconds", run.started_at - run.start_at, name)
            figures = reconciled.get(newest_success[run.job_id])
            gauges.add("last_success_rows", rows_of(figures) if figures else run.done, name)
            if figures:
                gauges.add("open_differences", figures.open or 0, name)
                gauges.add("carried_rows", figures.carried or 0, name)


def _add_running(gauges: _Gauges, fleet: FleetState) -> None:
    for run in runs.in_state(fleet.connection, fleet.namespace, "running", _MOST_RUNNING):
        if is_one_off(run.job):
            continue
        progress = Progress(fleet, run)
        gauges.raise_to("running_seconds", fleet.now - (run.started_at or fleet.now), run.job)
        gauges.add("stuck_runs", any(each.is_fault for each in reasons.of_run(progress)), run.job)
        gauges.add("runs_outside_hours", progress.closed_until is not None, run.job)
        if pace := progress.pace:
            gauges.raise_to("paced_threads", pace.threads, run.job, pace.cause)
        gauges.add("rows_done", progress.counts.totals.done, run.job)
        gauges.add("rows_failed", progress.counts.totals.failed, run.job)
        gauges.add("rows_left", progress.left, run.job)
        gauges.add("rows_per_second", progress.rate or 0, run.job)
        if calls := progress.calls:
            gauges.add("calls_in_flight", calls.in_flight, run.job)
            gauges.raise_to("call_latency_seconds", calls.latency or 0, run.job)
            gauges.add("call_refusals", calls.refusals, run.job)
            gauges.add("call_retries", calls.retries, run.job)
