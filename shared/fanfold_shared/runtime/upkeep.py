"""What a process with threads checks now and then: its own lost claims, and frozen peers."""

import logging
import threading
import time

from sqlalchemy import exc

from fanfold_shared.db import sessions
from fanfold_shared.db.database import Database, Databases
from fanfold_shared.model.error_text import in_words
from fanfold_shared.runtime.loop import Loop
from fanfold_shared.runtime.node import Node
from fanfold_shared.store import evictions, leases

log = logging.getLogger("fanfold")
_PASS_SECONDS = 2.0
_EVICTION_PAUSES = (1, 2, 5, 10, 30, 0)


class Upkeep:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._unknown_claims: set[tuple[int, int]] = set()
        self._evicted: set[int] = set()
        self.loop = Loop("upkeep", self._one_pass)

    def _one_pass(self) -> float:
        if self._node.lanes and self._node.joined.is_set():
            if not self._node.store.database.is_sqlite:
                self._evict_peers()
            self._give_back_lost_claims()
        return _PASS_SECONDS

    def _evict_peers(self) -> None:
        """The sweeper may log in as another user, who cannot end a frozen worker's sessions."""
        pending = evictions.pending(self._node.store)
        for eviction in pending.keys() - self._evicted:
            end_sessions(self._node.deployment.databases, pending[eviction])
        self._evicted = set(pending)

    def _give_back_lost_claims(self) -> None:
        """A claim whose reply was lost leaves a shard running here that no thread knows of."""
        node = self._node
        unknown = leases.owned_by(node.store, node.id) - node.held.copy()
        # One sighting may be a claim whose reply is still on its way.
        if confirmed := unknown & self._unknown_claims:
            leases.disown(node.store, confirmed)
        self._unknown_claims = unknown


def end_sessions(databases: Databases, tag: str) -> None:
    """End a dead process's sessions on every database, as far as this process's users may."""
    if tag == databases.tag:
        return
    own, *others = databases.distinct()
    _end_on(own, tag)
    for database in others:  # each on a thread, as it may be down
        threading.Thread(target=_keep_trying, args=(database, tag), daemon=True).start()


def _end_on(database: Database, tag: str) -> None:
    if database.is_sqlite:
        return
    try:
        with database.reading() as connection:
            sessions.end_all(connection, tag)
    except exc.ProgrammingError as error:  # a process that logs in as it did will do it
        log.info("May not end a dead process's sessions: %s", in_words(error))


def _keep_trying(database: Database, tag: str) -> None:
    for pause in _EVICTION_PAUSES:
        try:
            return _end_on(database, tag)
        except Exception as error:
            log.warning("Could not end a dead process's sessions: %s", in_words(error))
            time.sleep(pause)
