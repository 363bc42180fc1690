"""Settles the runs that are due, and takes shards back from dead processes. Safe to repeat."""

import logging
import time

import psutil

from fanfold_shared.db import sessions
from fanfold_shared.runtime.loop import is_expected
from fanfold_shared.runtime.node import RENEW_SECONDS, Node
from fanfold_shared.runtime.upkeep import end_sessions
from fanfold_shared.store import evictions, leases
from fanfold_shared.store.core import LEASE_SECONDS
from fanfold_shared.store.work import control, settle, traffic

log = logging.getLogger("fanfold")

# A process that is silent this long and has no connection left is dead, not slow.
DEAD_SECONDS = 2 * RENEW_SECONDS
_STRANGERS_SECONDS = 1.0
_LONGEST_WAIT = 0.5
_SHORTEST_WAIT = 0.01
_RUNS_PER_PASS = 100
_LOCKED_WAIT = 0.05  # before a job that was locked is tried again
_BROKEN_RUN_SECONDS = 10.0


class Sweeper:
    """`find_dead` and `sweep` need a thread each: a sweep may wait for a frozen process's locks."""

    def __init__(self, node: Node, only_job: int | None = None) -> None:
        self._node = node
        self._store = node.store
        self._only_job = only_job
        self._dead: set[str] = set()
        self._members: set[str] = set()
        self._strangers: set[str] = set()
        self._strangers_at = 0.0

    def find_dead(self) -> bool:
        """End the sessions of the nodes whose leases are over, and say if there are any."""
        members = leases.silences(self._store)
        self._members = {member.id for member in members}
        # After an outage everyone is silent, and gets the time that this node needed.
        if self._node.steady_for() < DEAD_SECONDS:
            return False
        for member in members:
            if member.silence > DEAD_SECONDS and self._is_dead(member):
                self._evict(member.id, member.tag)
                self._dead.add(member.id)
        return bool(self._dead)

    def _evict(self, node: str, tag: str) -> None:
        end_sessions(self._node.deployment.databases, tag)
        if node not in self._dead and not self._store.database.is_sqlite:
            evictions.record(self._store, tag)

    def _is_dead(self, member: leases.Silence) -> bool:
        expired = bool(member.silence > LEASE_SECONDS)
        if member.tag == sessions.UNTAGGED:
            return expired
        if not self._store.database.is_sqlite:
            with self._store.reading() as connection:
                return expired or not sessions.any_open(connection, member.tag)
        if member.host != self._node.host:
            return expired
        # With one writer a live process can be silent for long, so ask the operating system.
        try:
            process = psutil.Process(member.pid)
            status, born = process.status(), process.create_time()
        except psutil.NoSuchProcess:
            return True
        is_another = born > time.time() - member.silence + 1 or member.pid == psutil.Process().pid
        if status == psutil.STATUS_STOPPED or is_another:
            return expired
        return status == psutil.STATUS_ZOMBIE

    def sweep(self) -> float:
        """One pass. Returns the seconds until the next is needed."""
        while self._dead:
            node = next(iter(self._dead.copy()))
            if taken := leases.bury(self._store, node, DEAD_SECONDS):
                log.warning("Took back %d shards from %s, which died or froze", taken, node)
            self._dead.discard(node)
        if time.monotonic() >= self._strangers_at:
            self._strangers_at = time.monotonic() + _STRANGERS_SECONDS
            self._find_strangers()
            if self._only_job is None and self._node.steady_for() >= DEAD_SECONDS:
                control.follow_queues(self._store)
        return self._settle_due_runs()

    def _settle_due_runs(self) -> float:
        locked: set[int] = set()
        while True:
            # One job that stays locked may have enough runs due to fill every page.
            waking = traffic.waking(self._store, _RUNS_PER_PASS, self._only_job, locked)
            due = [run for run in waking if run.wait <= 0]
            for run in due:
                if run.job_id not in locked and not self._settle(run):
                    locked.add(run.job_id)
            if any(run.job_id not in locked for run in due):
                return _SHORTEST_WAIT
            if len(due) < _RUNS_PER_PASS:
                coming = (run.wait for run in waking if run.wait > 0)
                return min([_LOCKED_WAIT if locked else _LONGEST_WAIT, *coming])

    def _settle(self, run: traffic.Waking) -> bool:
        try:
            return settle.settle(self._store, run.job_id, run.id)
        except Exception as error:
            if is_expected(error):
                raise
            log.exception("Could not settle run %d", run.id)  # which must not hold up the others
            traffic.postpone(self._store, run.id, _BROKEN_RUN_SECONDS)
            return True

    def _find_strangers(self) -> None:
        """A node that was taken for dead may thaw, claim a shard, and die before it joins again."""
        running = (group for group in traffic.active(self._store) if group.state == "running")
        strangers = {group.owner for group in running if group.owner} - self._members
        self._dead |= strangers & self._strangers  # one sighting may be of a node that just joined
        self._strangers = strangers
