"""What a slot does about a batch's error: find the row at fault, or give the shard up."""

import logging
import threading

from fanfold_shared.db.faults import is_refusal, is_transient
from fanfold_shared.model import limits
from fanfold_shared.model.errors import ClaimLost, OtherShape, Postponed, UsageError
from fanfold_shared.model.retry import RetryAfter
from fanfold_shared.runtime.consumer import about
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.sources import BadParent, Walk, describe
from fanfold_shared.store.work.shards import Claim
from fanfold_workers import endings, failure
from fanfold_workers.endings import Culprit
from fanfold_workers.executor import Interrupted, Step

log = logging.getLogger("fanfold")
# Up to here, a row's call and its backoff together are not worth a trip through the queue.
_ON_THE_SPOT_SECONDS = 0.1
_ON_THE_SPOT_RETRIES = 2  # then the failure is recorded, in case it is an outage


class Narrowing:
    def __init__(
        self, node: Node, run: OpenRun, claim: Claim, walk: Walk, leaving: threading.Event
    ) -> None:
        self.search: failure.Search | None = None
        self._node = node
        self._retry = run.job.options.retry
        self._claim = claim
        self._walk = walk
        self._leaving = leaving
        self._is_one_call = run.is_one_call(claim)

    def after_success(self, rows: int) -> None:
        self._claim.retries = 0
        self.search = self.search and self.search.after_success(rows)

    def goes_on(self, step: Step, error: BaseException) -> bool:
        """Act on a batch's error. True if the shard stays in hand, for smaller batches."""
        node, claim, reading = self._node, self._claim, step.reading
        if isinstance(error, Interrupted):
            endings.hand_back(node, claim)
        elif isinstance(error, RetryAfter):
            endings.hand_back(node, claim, error.seconds, f"It waits, as {error}.")
        elif isinstance(error, BadParent):
            culprit = Culprit(error.position, 1, error.label, error.position == claim.upto)
            self._isolate(culprit, error.__cause__ or error)
        elif isinstance(error, ClaimLost | OtherShape | Postponed | UsageError):
            raise error
        elif is_transient(error) or (step.may_have_committed and not is_refusal(error)):
            raise error  # what the tables hold is unknown, so the shard is read again
        elif not reading:
            return self._narrows_read(step, error)
        elif reading.units > 1:
            before = reading.rows_before_current()
            self.search = failure.search_after(step.offered, reading.rows, before)
            return True
        else:
            page, rows = reading.page, reading.rows
            label = None if self._is_one_call else page.label(0)
            if label and self._waits_to_retry(step, error):
                said = "Row %s failed, and is tried again: %s"
                log.warning(said, label, limits.summary_of(error), extra=about(claim))
                claim.retries += 1
                return True
            upto = page.position(rows)
            is_last = upto == claim.upto or (page.is_last and rows == len(page.items))
            self._isolate(Culprit(upto, rows, label, is_last), error)
        return False

    def _waits_to_retry(self, step: Step, error: BaseException) -> bool:
        claim = self._claim
        wait = failure.retry_in(error, claim.attempts + 1, self._retry)
        if wait is None or claim.retries >= _ON_THE_SPOT_RETRIES or claim.row.held_since:
            return False
        is_quick = step.busy_for() + wait <= _ON_THE_SPOT_SECONDS and step.stage != "revoked"
        return is_quick and not self._leaving.wait(wait)

    def _narrows_read(self, step: Step, error: BaseException) -> bool:
        """A row may fail as it is read, as one with an unknown enum value does."""
        claim = self._claim
        if step.has_read or self._is_one_call:
            raise error
        if step.offered > 1:
            self.search = failure.search_after(step.offered, step.offered, None)
            return True
        pieces = self._walk.cut(claim.progress.cursor, claim.upto, 1, 1)  # reads keys only
        if not pieces:
            raise error
        upto, rows, _ = pieces[0]
        is_last = upto == claim.upto
        # A read looks one row ahead, so the row is not surely at fault until it is alone.
        label = describe(upto) if upto else "at the source's end"
        self._isolate(Culprit(upto, rows, label, is_last, is_sure=is_last), error)
        return False

    def _isolate(self, culprit: Culprit, error: BaseException) -> None:
        if is_transient(error):
            raise error
        endings.isolate(self._node, self._claim, self._walk, culprit, error, self._retry)
