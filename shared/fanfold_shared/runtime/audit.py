"""Compares what a process believes with the tables, to make up for what was lost on its way."""

import time

from fanfold_shared.runtime.loop import Loop
from fanfold_shared.runtime.node import Node
from fanfold_shared.store import leases
from fanfold_shared.store.work import traffic
from fanfold_shared.transport.local import LocalTransport

_PASS_SECONDS = 2.0
_DEAF_SECONDS = 7.0


class Audit:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._store = node.store
        self._has_broker = not isinstance(node.store.transport, LocalTransport)
        self._orphans: set[tuple[int, int]] = set()
        self._unanswered: dict[tuple[int, int], float] = {}  # queued shards, and since when
        self.loop = Loop("check for lost claims", self._one_pass)

    def _one_pass(self) -> float:
        if self._node.lanes and self._node.joined.is_set():
            self._give_up_orphans()
            if self._has_broker:
                self._check_hearing()
        return _PASS_SECONDS

    def _give_up_orphans(self) -> None:
        """A claim whose reply was lost leaves a shard running here that no slot knows of."""
        orphans = leases.owned_by(self._store, self._node.id) - self._node.held.copy()
        # One sighting may be a claim whose reply is still on its way.
        if confirmed := orphans & self._orphans:
            leases.disown(self._store, confirmed)
        self._orphans = orphans

    def _check_hearing(self) -> None:
        """The sweeper rings again and again, so a shard that stays queued is not being heard."""
        now, unanswered = time.monotonic(), {}
        for shard in traffic.queued(self._store, self._node.lanes):
            turn = (shard.id, shard.epoch)
            unanswered[turn] = self._unanswered.get(turn, now)
            if now - unanswered[turn] > _DEAF_SECONDS:
                self._store.transport.doubt(shard.lane)
                unanswered[turn] = now
        self._unanswered = unanswered
