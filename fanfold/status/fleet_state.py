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
from fanfold_shared.store import long_writes
from fanfold_shared.store.core import LEASE_SECONDS, Fleet, Store
from fanfold_shared.store.reports import fleet as fleet_reports
from fanfold_shared.store.reports import runs
from fanfold_shared.store.work.traffic import ActiveShards, active_in

SILENT_SECONDS = 5.0  # a process renews its lease every second
_LONG_SECONDS = 1.0  # a shorter call has probably ended since it was reported


class FleetState:
    """The fleet's processes, queues and live runs. Each is read when first asked for, and once."""

    def __init__(self, store: Store, connection: Connection) -> None:
        self.connection = connection
        self.namespace = store.namespace
        self.now = fleet_reports.now(connection)
        self.long_write = long_writes.current(store)
        # Nobody can renew a lease while a handler holds SQLite's write lock.
        self._leases_at = self.long_write.since if self.long_write else self.now

    def run(self, run_id: int) -> WholeRun:
        if 0 < run_id < 2**63 and (run := runs.one(self.connection, self.namespace, run_id)):
            return run
        raise UsageError(f"There is no run {run_id}. `fanfold status` lists the recent ones.")

    @cached_property
    def nodes(self) -> dict[str, NodeRow]:
        return {node.id: node for node in fleet_reports.members(self.connection, self.namespace)}

    def silence(self, node: NodeRow) -> float:
        return max(self._leases_at - node.seen_at, 0)

    @cached_property
    def live(self) -> Fleet:
        nodes = self.nodes.values()
        return Fleet({node.id: node.lanes for node in nodes if self.silence(node) < LEASE_SECONDS})

    @cached_property
    def leader(self) -> str | None:
        return fleet_reports.leader(self.connection, self.namespace, self._leases_at)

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
    def _shards_of(self) -> dict[str | None, set[int]]:
        """The running shards of each node that reports a long call."""
        slow = [node.id for node in self.nodes.values() if any(map(_is_long, node.activity))]
        held: dict[str | None, set[int]] = {node: set() for node in slow}
        for shard in fleet_reports.running(self.connection, *slow, by="owner") if slow else ():
            held[shard.owner].add(shard.id)
        return held

    def hung_threads(self, node: NodeRow) -> list[dict[str, Any]]:
        """The reports of those that are still in a call, though their shards were taken away."""
        return [
            each
            for each in filter(_is_long, node.activity)
            if each["shard"] not in self._shards_of[node.id]
        ]

    def busy_threads(self, lane: str) -> int:
        """Of those that serve the lane, so a dead or stopping process's shards do not count."""
        busy: Counter[str | None] = Counter()
        for group in self.traffic:
            if group.lane == lane and group.state == "running":
                busy[group.owner] += group.shards
        for node in self.live.serving(lane):
            busy[node] += sum(it.get("lane") == lane for it in self.hung_threads(self.nodes[node]))
        return sum(min(busy[node], self.live.lanes[node][lane]) for node in self.live.serving(lane))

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
                busy=self.busy_threads(lane),
                queued=self.shards_on[lane, "queued"],
            )
            for lane in sorted(served | used | wanted)
            if (name := lanes.queue_of(lane))
        ]

    @cached_property
    def _reports(self) -> dict[tuple[str, int], dict[str, Any]]:
        nodes = self.nodes.values()
        reports = {(node.id, each["shard"]): each for node in nodes for each in node.activity}
        if write := self.long_write:
            reports[write.node, write.activity["shard"]] = write.activity
        return reports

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


def _is_long(report: dict[str, Any]) -> bool:
    return bool(report.get("batch_seconds", 0) > _LONG_SECONDS)


@contextmanager
def read_fleet(store: Store) -> Iterator[FleetState]:
    with store.reading() as connection:
        yield FleetState(store, connection)
