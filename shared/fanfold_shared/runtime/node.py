"""This process as a member of the fleet. Its one lease is renewed from a thread of its own."""

import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from sqlalchemy import Connection

from fanfold_shared.db import sessions
from fanfold_shared.model.jobs import Job
from fanfold_shared.runtime.deployment import Deployment
from fanfold_shared.runtime.loop import Loop
from fanfold_shared.runtime.run_logs import LogKeeper
from fanfold_shared.store import leases, live_code, registry
from fanfold_shared.store.core import NODES, Store

log = logging.getLogger("fanfold")
RENEW_SECONDS = 1.0


class Node:
    def __init__(self, deployment: Deployment, store: Store, jobs: Mapping[str, Job]) -> None:
        self.deployment = deployment
        self.store = store
        self.jobs = jobs
        self.host = socket.gethostname()
        plain_host = re.sub(r"[^\w.-]", "-", self.host, flags=re.ASCII)[:64]
        self.id = f"{plain_host}:{os.getpid()}:{secrets.token_hex(3)}"
        self.defines_jobs = True  # for the whole fleet
        self.roles: list[str] = []
        self.lanes: dict[str, int] = {}
        self.held: set[tuple[int, int]] = set()  # the id and epoch of each claim in hand
        self.activity: Callable[[], list[dict[str, Any]]] = list
        self.joined = threading.Event()
        self.stopping = threading.Event()
        self.logs = LogKeeper(deployment, store)
        self.lease = Loop("lease", self._renew)
        self._steady_since = self._renewed_at = float("-inf")
        self._connection: Connection | None = None
        self._kept = ExitStack()
        self._started_at = 0.0
        self._definitions: registry.Definitions = {}
        store.transport.listen(self._on_notification)

    def steady_for(self) -> float:
        """How long this node has renewed its lease without a gap, as the others could have too."""
        now = time.monotonic()
        return now - self._steady_since if now - self._renewed_at < 2 * RENEW_SECONDS else 0.0

    def join(self) -> None:
        if not self.joined.is_set():
            # Kept when it joins again, so that old code that thaws does not pass for the newest.
            self._started_at = self.store.now()
            self._definitions = {name: job.definition() for name, job in self.jobs.items()}
        leases.join(
            self.store,
            self.id,
            host=self.host,
            pid=os.getpid(),
            tag=self._tag(),
            roles=self.roles,
            lanes=self._lanes(),
            jobs=self._definitions,
            started_at=self._started_at,
        )
        if self.defines_jobs and not self.joined.is_set():
            registry.register(self.store, self._definitions)
        self.joined.set()

    def _tag(self) -> str:
        """A pooler such as Supavisor renames sessions, and then their absence proves nothing."""
        database, tag = self.store.database, self.deployment.databases.tag
        if database.is_sqlite:
            return tag
        with database.reading() as connection:
            return tag if sessions.any_open(connection, tag) else sessions.UNTAGGED

    def leave(self) -> None:
        self.lease.stop()
        self.lease.join(RENEW_SECONDS)
        self._disconnect()
        if self.joined.is_set():
            leases.leave(self.store, self.id)
            if self.defines_jobs:
                live_code.restore_definitions(self.store)

    def _lanes(self) -> dict[str, int]:
        return {} if self.stopping.is_set() else self.lanes

    def _on_notification(self, topic: str) -> None:
        if topic == NODES:
            self.store.forget_fleet()

    def _renew(self) -> float:
        if not self.joined.is_set():
            self.join()
        elif not self._write_lease():
            log.warning("This process was taken for dead, and joins the fleet again")
            self.join()
        if not self.steady_for():
            self._steady_since = time.monotonic()
        self._renewed_at = time.monotonic()
        return RENEW_SECONDS

    def _write_lease(self) -> bool:
        facts = {
            "lanes": self._lanes(),
            "activity": self.activity(),
            "problem": self.store.transport.problem,
        }
        database = self.store.database
        if database.is_sqlite:
            with database.autocommitting() as connection:
                return leases.renew(connection, self.id, **facts)
        try:
            # Kept open, so that handlers that fill the pool cannot starve the lease.
            if self._connection is None:
                self._connection = self._kept.enter_context(database.autocommitting())
            return leases.renew(self._connection, self.id, **facts)
        except Exception:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        self._connection = None
        self._kept.close()
