"""The fleet as a whole, and its processes."""

from collections import Counter

from fanfold.status import reasons, stories
from fanfold.status.fleet_state import SILENT_SECONDS, FleetState, read_fleet
from fanfold.status.models import (
    PAGE,
    ActiveRun,
    Alert,
    Event,
    Overview,
    Page,
    RunSummary,
    Worker,
    paged,
    rows_to_read,
    to_datetime,
)
from fanfold.status.progress import Progress
from fanfold_shared.model import lanes
from fanfold_shared.model.rows import NodeRow, RunWithSettings
from fanfold_shared.model.states import FINAL, LIVE
from fanfold_shared.store.core import Store
from fanfold_shared.store.reports import fleet as fleet_reports
from fanfold_shared.store.reports import runs

_ACTIVE = 15
_RECENT = 10
_ALERTS = 5
_SHARDS_PER_WORKER = 16


def overview(store: Store) -> Overview:
    with read_fleet(store) as fleet:
        connection, namespace = fleet.connection, store.namespace
        counts = Counter[str](dict.fromkeys(LIVE, 0))
        for group in fleet.live_runs:
            counts[group.state] += group.runs
        active: list[RunWithSettings] = []
        for state in filter(counts.__getitem__, LIVE):
            active += runs.in_state(connection, namespace, state, _ACTIVE - len(active))
        ended = [
            run for state in FINAL for run in runs.last_ended(connection, namespace, state, _RECENT)
        ]
        ended.sort(key=lambda run: (run.ended_at or 0, run.id), reverse=True)
        return Overview(
            namespace=namespace,
            now=to_datetime(fleet.now),
            leader=fleet.leader,
            processes=len(fleet.live.lanes),
            planner_slots=fleet.live.threads(lanes.PLAN),
            queues=fleet.queues(),
            run_counts=counts,
            active=[_active(Progress(fleet, run)) for run in active],
            recent=[RunSummary(**Progress(fleet, run).summary()) for run in ended[:_RECENT]],
            alerts=[
                Alert(
                    id=alert.id,
                    kind=alert.kind,
                    job=alert.job,
                    run_id=alert.run_id,
                    message=alert.message,
                    repeats=alert.repeats,
                    created_at=to_datetime(alert.created_at),
                )
                for alert in fleet_reports.latest_alerts(connection, namespace, _ALERTS)
            ],
            problems=reasons.of_fleet(fleet),
            losses=stories.losses(fleet),
        )


def losses(store: Store) -> list[Event]:
    with read_fleet(store) as fleet:
        return stories.losses(fleet)


def _active(progress: Progress) -> ActiveRun:
    return ActiveRun(
        **progress.summary(),
        rate=progress.rate,
        seconds_left=progress.seconds_left,
        why=reasons.of_run(progress),
    )


def workers(store: Store, after: str | None = None, limit: int = PAGE) -> Page[Worker]:
    """Every process of the fleet, by id, with its slowest shards."""
    with read_fleet(store) as fleet:
        ids = sorted(node for node in fleet.nodes if node > (after or ""))[: rows_to_read(limit)]
        running = fleet_reports.running(fleet.connection, *ids[:limit], by="owner")
        held: dict[str, list[fleet_reports.RunningShard]] = {node: [] for node in ids[:limit]}
        for shard in sorted(running, key=fleet.checkpoint_age, reverse=True):
            held[shard.owner].append(shard)
        items = [_worker(fleet, fleet.nodes[node], shards) for node, shards in held.items()]
        return paged([fleet.nodes[node] for node in ids], limit, items)


def _worker(fleet: FleetState, node: NodeRow, running: list[fleet_reports.RunningShard]) -> Worker:
    queues = {name: count for lane, count in node.lanes.items() if (name := lanes.queue_of(lane))}
    # The one thread that a fleet's worker keeps for broadcasts is not counted.
    shared = sum(count for lane, count in node.lanes.items() if not lanes.node_of(lane))
    busy = len(running) + len(fleet.hung_threads(node))
    abandoned = next((each for each in node.activity if "abandoned" in each), {})
    return Worker(
        id=node.id,
        host=node.host,
        pid=node.pid,
        roles=node.roles,
        queues=queues,
        slots=max(shared or sum(node.lanes.values()), busy),
        busy=busy,
        abandoned=abandoned.get("abandoned", 0),
        abandoned_stack=abandoned.get("stack"),
        is_leader=node.id == fleet.leader,
        is_silent=fleet.silence(node) > SILENT_SECONDS,
        silence=fleet.silence(node),
        started_at=to_datetime(node.started_at),
        problem=node.problem,
        activity=[fleet.activity(shard) for shard in running[:_SHARDS_PER_WORKER]],
    )
