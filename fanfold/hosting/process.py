"""Puts roles together in one process, starts them, and stops them in the right order."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Self

from fanfold_dispatcher.leader import Leader
from fanfold_dispatcher.planner import Planner
from fanfold_shared.model import lanes
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.jobs import Job
from fanfold_shared.runtime.consumer import Consumer
from fanfold_shared.runtime.deployment import Deployment
from fanfold_shared.runtime.loop import Loop
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRuns
from fanfold_shared.runtime.upkeep import Upkeep
from fanfold_workers.worker import Worker

log = logging.getLogger("fanfold")
WORKER_THREADS = 8
PLANNER_THREADS = 4


class Process:
    """The roles of one process. Add them, then enter it to start them and exit it to stop them."""

    def __init__(
        self,
        deployment: Deployment,
        jobs: Mapping[str, Job] | None = None,
        *,
        with_broker: bool = True,
    ) -> None:
        store = deployment.open_store(with_broker=with_broker)
        store.has_lease = True
        self.node = Node(deployment, store, deployment.jobs if jobs is None else jobs)
        self.loops: list[Loop] = [Upkeep(self.node).loop]
        self._runs = OpenRuns(self.node)
        self._consumers: list[Consumer] = []
        self._worker: Worker | None = None
        self._leader: Leader | None = None

    def add_ticker(self) -> Self:
        self.node.roles.append("ticker")
        self._leader = Leader(self.node)
        self.loops += self._leader.loops
        return self

    def add_planner(self, threads: int = PLANNER_THREADS, lane: str = lanes.PLAN) -> Self:
        self.node.roles.append("planner")
        self._consumers.append(Planner(self.node, self._runs, lane, threads).consumer)
        return self

    def add_worker(
        self, threads: int = WORKER_THREADS, queues: Collection[str] = ("default",)
    ) -> Self:
        """Each queue gets that many threads. With no queue, they all go to this node's own lane."""
        self.node.roles.append("worker")
        by_lane = {lanes.for_queue(queue): threads for queue in queues}
        # A Broadcast reaches a worker through its own lane.
        by_lane[lanes.private("work", self.node.id)] = 1 if queues else threads
        self._worker = Worker(self.node, self._runs, by_lane)
        self._consumers += self._worker.consumers
        self.loops += [self._worker.balancer.loop, self.node.logs.loop]
        return self

    @property
    def problem(self) -> str | None:
        """Why the process is not healthy, if it is not."""
        node = self.node
        problems = (
            *(loop.problem for loop in (node.lease, *self.loops)),
            node.store.transport.problem,
        )
        starting = None if node.joined.is_set() else "It has not joined the fleet yet."
        return next(filter(None, problems), starting)

    def __enter__(self) -> Self:
        self.node.lease.start()
        for loop in self.loops:
            loop.start()
        for consumer in self._consumers:
            consumer.start()
        return self

    def wind_down(self) -> None:
        """Take no more work, and have the threads hand back what they hold."""
        self.node.stopping.set()
        self.node.lease.wake()
        for loop in self.loops:
            loop.stop()
        for consumer in self._consumers:
            consumer.stop()
        if self._worker:
            self._worker.stop()

    def __exit__(self, *exc_info: object) -> None:
        """Checkpoint, hand everything back and leave. The lease is renewed until then."""
        node = self.node
        self.wind_down()
        for loop in self.loops:
            loop.join(timeout=1)
        if self._leader:
            _if_possible(self._leader.resign)
        for consumer in self._consumers:
            consumer.join()
        if self._worker:
            self._worker.close()
        node.logs.store_now()
        _if_possible(node.leave)
        node.store.transport.flush(timeout=2)
        node.store.transport.close()


def _if_possible(sign_off: Callable[[], None]) -> None:
    try:
        sign_off()
    except Exception as error:
        log.warning("Could not sign off, so the lease will expire: %s", in_words(error))
