"""A call of the handler that goes on for long: what operators see of it, and how a cancel ends it.

Python cannot stop a thread. So the call's transaction is rolled back, and the call is left to
itself while its worker thread goes on.
"""

import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from sqlalchemy import exc

from fanfold_shared.model import actors, limits
from fanfold_shared.model.errors import ClaimLost, Unreachable, UsageError
from fanfold_shared.runtime.node import Node
from fanfold_shared.store import long_writes
from fanfold_shared.store.work import control, shards
from fanfold_shared.store.work.shards import Claim
from fanfold_workers.attempt import Attempt, Outcome
from fanfold_workers.unit_of_work import GaveWay

_LONG_SECONDS = 1.0
_STUCK_SECONDS = 3.0  # then a batch's stack is reported
_GRACE_SECONDS = 2.0  # for a handler that watches `ctx.stopping` to return by itself
_LOOK_SECONDS = 0.5

_abandoned: dict[Attempt, Claim] = {}  # the calls that have been left, until they return


class LongCall:
    """Watches one attempt, on the shard's thread."""

    def __init__(self, node: Node, claim: Claim, attempt: Attempt) -> None:
        self._node, self._claim, self._attempt = node, claim, attempt
        self._look_at = time.monotonic() + _LONG_SECONDS
        self._leaving_since: float | None = None
        self._has_reported = False

    def is_cancelled(self, is_leaving: bool) -> bool:
        """If so, the attempt has been rolled back, and its shard is no longer this owner's."""
        store, attempt, now = self._node.store, self._attempt, time.monotonic()
        self._leaving_since = self._leaving_since or (now if is_leaving else None)
        if now < self._look_at or attempt.stage not in ("reading", "handling"):
            return False
        self._look_at = now + _LOOK_SECONDS
        self._report_write_lock()
        asker = long_writes.who_asks_to_cancel(store, self._claim.row.token)
        if not (asker or (now - (self._leaving_since or now) > _GRACE_SECONDS and self._is_lost())):
            return False
        attempt.let_go(GaveWay("Its run was cancelled."))
        self.close()
        if asker:  # at once, since the shard would be claimed again if its asker lost the race
            with actors.acting(asker), suppress(UsageError):
                control.cancel(store, self._claim.row.run_id)
        return True

    def _is_lost(self) -> bool:
        try:
            with suppress(Unreachable, exc.SQLAlchemyError):
                shards.check_owned(self._node.store, self._claim)
        except ClaimLost:
            return True
        return False

    def _report_write_lock(self) -> None:
        node, attempt = self._node, self._attempt
        footprint, own = attempt.transaction.footprint, node.store.database
        if own.is_sqlite and footprint.database is own and attempt.transaction.is_open:
            now, held = time.time(), footprint.locking_for()
            activity = activity_of(self._claim, attempt, None, 0)
            write = long_writes.LongWrite(
                now - held, now, node.id, self._claim.row.run_id, activity
            )
            long_writes.report(node.store, write)
            self._has_reported = True

    def close(self) -> None:
        if self._has_reported:
            long_writes.withdraw(self._node.store)
            self._has_reported = False

    def abandon(self, answer: Future[Outcome]) -> None:
        """Keep it in operators' sight until it returns."""
        _abandoned[self._attempt] = self._claim
        answer.add_done_callback(lambda _: _abandoned.pop(self._attempt))


def activity_of(
    claim: Claim, attempt: Attempt, key: str | None, row_seconds: float
) -> dict[str, Any]:
    seconds = attempt.busy_for()
    return {
        "shard": claim.id,
        "lane": claim.row.lane,
        "slot": claim.owner.thread,
        "key": key and limits.storable(key, limits.NAME_CHARACTERS),
        "batch_seconds": round(seconds, 3),
        "row_seconds": row_seconds,
        "stack": _stack_of(attempt) if seconds > _STUCK_SECONDS else None,
    }


def activity_of_abandoned(node: Node) -> list[dict[str, Any]]:
    """One entry for them all, with the stack of the oldest."""
    own = [attempt for attempt, claim in _abandoned.copy().items() if claim.owner.node == node.id]
    return [{"shard": 0, "abandoned": len(own), "stack": _stack_of(own[0])}] if own else []


def _stack_of(attempt: Attempt) -> str:
    return limits.storable(attempt.stack(), 2 * limits.LABEL_CHARACTERS)
