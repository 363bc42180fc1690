"""Makes up for lost messages and dead processes. Each pass is bounded, and safe to repeat."""

import logging
import threading
import time
from collections import Counter

import psutil

from fanfold_shared.db import sessions
from fanfold_shared.db.database import Database
from fanfold_shared.runtime.loop import in_words, is_expected
from fanfold_shared.runtime.node import RENEW_SECONDS, Node
from fanfold_shared.store import leases
from fanfold_shared.store.core import LEASE_SECONDS, Record
from fanfold_shared.store.work import settle, traffic

log = logging.getLogger("fanfold")

# A process that is silent this long and has no connection left is dead, not slow.
DEAD_SECONDS = 2 * RENEW_SECONDS
_PATROL_SECONDS = 1.0
_LONGEST_WAIT = 0.5
_SHORTEST_WAIT = 0.01
_RUNS_PER_PASS = 100
_EVICTION_PAUSES = (1, 2, 5, 10, 30, 0)
# A doorbell is rung again soon if slots are idle, and now and then if they are all busy.
_UNANSWERED_SECONDS = 1.0
_UNANSWERED_WHILE_BUSY_SECONDS = 10.0


class Sweeper:
    """`find_dead` and `sweep` need a thread each: a sweep may wait for a frozen process's locks."""

    def __init__(self, node: Node, only_job: int | None = None) -> None:
        self._node = node
        self._store = node.store
        self._only_job = only_job
        self._dead: set[str] = set()
        self._members: set[str] = set()
        self._strangers: set[str] = set()
        self._patrol_at = 0.0

    def find_dead(self) -> bool:
        """End the sessions of the nodes whose leases are over, and say if there are any."""
        members = leases.silences(self._store)
        self._members = {member.id for member in members}
        # After an outage everyone is silent, and gets the time that this node needed.
        if self._node.steady_for() < DEAD_SECONDS:
            return False
        for member in members:
            if member.silence > DEAD_SECONDS and self._is_dead(member):
                if member.tag != self._store.database.tag:
                    self._evict(member.tag)
                self._dead.add(member.id)
        return bool(self._dead)

    def _evict(self, tag: str) -> None:
        own, *others = self._node.deployment.databases.distinct()
        _end_sessions(own, tag)
        for database in others:  # each on a thread, as it may be down
            threading.Thread(target=_keep_trying, args=(database, tag), daemon=True).start()

    def _is_dead(self, member: Record) -> bool:
        expired = bool(member.silence > LEASE_SECONDS)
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
            node = self._dead.pop()
            if taken := leases.bury(self._store, node, DEAD_SECONDS):
                log.warning("Took back %d shards from %s, which died or froze", taken, node)
        if time.monotonic() >= self._patrol_at:
            self._patrol_at = time.monotonic() + _PATROL_SECONDS
            self._patrol()
        waking = traffic.waking(self._store, _RUNS_PER_PASS, self._only_job)
        due = [run for run in waking if run.wait <= 0]
        busy_jobs = set()
        for run in due:
            if run.job_id not in busy_jobs and not self._settle(run):
                busy_jobs.add(run.job_id)
        return _SHORTEST_WAIT if due else min([_LONGEST_WAIT, *(run.wait for run in waking[:1])])

    def _settle(self, run: Record) -> bool:
        try:
            return settle.settle(self._store, run.job_id, run.id)
        except Exception as error:
            if is_expected(error):
                raise
            log.exception("Could not settle run %d", run.id)  # which must not hold up the others
            traffic.postpone(self._store, run.id, _UNANSWERED_WHILE_BUSY_SECONDS)
            return True

    def _patrol(self) -> None:
        groups = traffic.active(self._store)
        running: Counter[str] = Counter()
        waited: dict[str, float] = {}
        for group in groups:
            if group.state == "running":
                running[group.lane] += group.shards
            else:
                waited[group.lane] = max(waited.get(group.lane, 0), group.waited)
        # A node that was buried while frozen may claim a shard and die before it joins again.
        strangers = {group.owner for group in groups if group.state == "running"} - self._members
        self._dead |= strangers & self._strangers
        self._strangers = strangers
        if self._only_job is not None:
            return
        for lane, seconds in waited.items():
            slots = self._store.fleet().threads(lane)
            idle = slots - running[lane]
            patience = _UNANSWERED_SECONDS if idle > 0 else _UNANSWERED_WHILE_BUSY_SECONDS
            if slots and seconds > patience:
                traffic.ring_again(self._store, lane, patience, max(idle, 1))


def _end_sessions(database: Database, tag: str) -> None:
    if not database.is_sqlite:
        with database.reading() as connection:
            sessions.end_all(connection, tag)


def _keep_trying(database: Database, tag: str) -> None:
    for pause in _EVICTION_PAUSES:
        try:
            return _end_sessions(database, tag)
        except Exception as error:
            log.warning("Could not end a dead process's sessions: %s", in_words(error))
            time.sleep(pause)
