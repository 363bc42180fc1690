"""The state of the fleet, shared by the parts of one view so that each query runs once."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from sqlalchemy import Connection

from fanfold.status.models import Activity, Queue
from fanfold_shared.model import lanes
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import NodeRow, WholeRun
from fanfold_shared.sources.positions import describe
from fanfold_shared.store.core import LEASE_SECONDS, Fleet, Store
from fanfold_shared.store.reports import fleet as fleet_reports
from fanfold_shared.store.reports import runs
from fanfold_shared.store.work.traffic import ActiveShards, active_in

SILENT_SECONDS = 5.0  # a process renews its lease every second


class FleetState:
    """The fleet's processes, queues and live runs. Each is read when first asked for, and once."""

    def __init__(self, store: Store, connection: Connection) -> None:
        self.connection = connection
        self.namespace = store.namespace
        self.now = fleet_reports.now(connection)

    def run(self, run_id: int) -> WholeRun:
        if 0 < run_id < 2**63 and (run := runs.one(self.connection, self.namespace, run_id)):
            return run
        raise UsageError(f"There is no run {run_id}. `fanfold status` lists the recent ones.")

    @cached_property
    def nodes(self) -> dict[str, NodeRow]:
        return {node.id: node for node in fleet_reports.members(self.connection, self.namespace)}

    def silence(self, node: NodeRow) -> float:
        return max(self.now - node.seen_at, 0)

    @cached_property
    def live(self) -> Fleet:
        nodes = self.nodes.values()
        return Fleet({node.id: node.lanes for node in nodes if self.silence(node) < LEASE_SECONDS})

    @cached_property
    def leader(self) -> str | None:
        return fleet_reports.leader(self.connection, self.namespace)

    @cached_property
    def traffic(self) -> list[ActiveShards]:
        return active_in(self.connection, self.namespace)

    @cached_property
    def shards_on(self) -> Counter[tuple[str, str]]:
        """Queued and running shards, by lane and state."""
        counts: Counter[tuple[str, str]] = Counter()
        for group in self.traffic:
            counts[group.lane, group.state] += group.shards
        return counts

    @cached_property
    def live_runs(self) -> list[runs.LiveRuns]:
        return runs.live_counts(self.connection, self.namespace, self.now)

    def queues(self) -> list[Queue]:
        served = {lane for threads in self.live.lanes.values() for lane in threads}
        used = {lane for lane, _ in self.shards_on}
        wanted = {lanes.for_queue(group.queue) for group in self.live_runs}
        return [
            Queue(
                name=name,
                workers=len(self.live.serving(lane)),
                slots=self.live.threads(lane),
                busy=self.shards_on[lane, "running"],
                queued=self.shards_on[lane, "queued"],
            )
            for lane in sorted(served | used | wanted)
            if (name := lanes.queue_of(lane))
        ]

    @cached_property
    def _reports(self) -> dict[tuple[str, int], dict[str, Any]]:
        nodes = self.nodes.values()
        return {(node.id, each["shard"]): each for node in nodes for each in node.activity}

    def report_on(self, shard: fleet_reports.RunningShard) -> dict[str, Any]:
        """What the shard's worker reported with its last heartbeat: the row, timings and stack."""
        return self._reports.get((shard.owner, shard.id), {})

    def checkpoint_age(self, shard: fleet_reports.RunningShard) -> float:
        return max(self.now - max(shard.progressed_at or 0, shard.started_at), 0)

    def activity(self, shard: fleet_reports.RunningShard) -> Activity:
        node, report = self.nodes.get(shard.owner), self.report_on(shard)
        return Activity(
            shard_id=shard.id,
            run_id=shard.run_id,
            job=shard.job,
            kind=shard.kind,
            node=shard.owner,
            host=node.host if node else None,
            slot=shard.slot,
            after=describe(shard.after),
            upto=describe(shard.upto),
            size=shard.size,
            items_done=shard.done,
            seconds=max(self.now - shard.started_at, 0),
            checkpoint_age=self.checkpoint_age(shard),
            **{name: report.get(name) for name in ("key", "batch_seconds", "row_seconds", "stack")},
        )


@contextmanager
def read_fleet(store: Store) -> Iterator[FleetState]:
    with store.reading() as connection:
        yield FleetState(store, connection)
