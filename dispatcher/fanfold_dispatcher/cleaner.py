"""The leader's duty to delete old history, a little at a time."""

import logging
import time

from fanfold_shared.model.error_text import in_words
from fanfold_shared.runtime.loop import is_expected
from fanfold_shared.runtime.node import Node
from fanfold_shared.store import retention

log = logging.getLogger("fanfold")

_DAY_SECONDS = 86_400
_EVENT_SECONDS = 365 * _DAY_SECONDS  # a changed schedule matters for longer than a run does
_IDLE_SECONDS = 600.0
_SHORTEST_REST = 0.1
_REST_PER_SECOND_OF_WORK = 4  # cleaning takes at most a fifth of the time, to spare live runs


class Cleaner:
    def __init__(self, node: Node) -> None:
        self._store = node.store
        self._databases = node.deployment.databases
        self._kept_seconds = node.deployment.settings.retention_days * _DAY_SECONDS
        self._next_at = 0.0

    def one_pass(self) -> float:
        """Clean if it is time to, and return the seconds until the next pass is due."""
        began = time.monotonic()
        if began >= self._next_at:
            if self.clean_some():
                rest = max((time.monotonic() - began) * _REST_PER_SECOND_OF_WORK, _SHORTEST_REST)
            else:
                rest = min(max(self._kept_seconds / 10, 1), _IDLE_SECONDS)
            self._next_at = time.monotonic() + rest
        return max(self._next_at - time.monotonic(), 0)

    def clean_some(self) -> bool:
        """Delete one batch each of old alerts, events, shards, items and runs. False if none."""
        store = self._store
        now = store.now()
        cutoff = max(now - self._kept_seconds, 0)
        count = retention.delete_alerts(store, cutoff) + retention.mark(store, cutoff)
        count += retention.delete_events(store, min(cutoff, now - _EVENT_SECONDS))
        if runs := retention.marked(store):
            shards = retention.some_shards(store, runs, with_receipts=True)
            if any(shard.receipt_db for shard in shards) and not self._delete_receipts(
                runs, shards
            ):
                shards = retention.some_shards(store, runs, with_receipts=False)
            retention.delete_shards(store, runs, shards)
            count += len(shards) + retention.delete_items(store, runs)
            count += retention.finish(store, runs, cutoff)
        return count > 0

    def _delete_receipts(
        self, runs: list[retention.OldRun], shards: list[retention.OldShard]
    ) -> bool:
        # A shard that covers several parents may have left a receipt in each parent's database.
        others = {self._databases[name] for name in self._databases.names} - {self._databases.own}
        try:
            for database in others:
                retention.delete_receipts(database, runs, shards)
        except Exception as error:
            if not is_expected(error):
                raise
            log.warning("Left old receipts for later: %s", in_words(error))
            return False
        return True
