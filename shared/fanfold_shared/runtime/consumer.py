"""The consumer loop: threads that claim the shards that messages name, for planners and workers."""

import logging
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from fanfold_shared.db.faults import is_transient
from fanfold_shared.model.error_text import in_words, report_of
from fanfold_shared.model.errors import ClaimLost, OtherShape, Postponed, UsageError
from fanfold_shared.model.retry import Retry
from fanfold_shared.model.states import ShardWait
from fanfold_shared.runtime.log_fields import logging_with
from fanfold_shared.runtime.loop import RETRY_SECONDS, is_expected
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.window import WindowNotClosed
from fanfold_shared.store import registry
from fanfold_shared.store.core import Change
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.work import claiming, holds, settle, shards, traffic
from fanfold_shared.store.work.shards import Claim, Owner
from fanfold_shared.transport.contract import Inbox

log = logging.getLogger("fanfold")
Result = TypeVar("Result")

# Does a claimed shard, and may return the next one that it claimed.
Work = Callable[[Claim], Claim | None]

_POLL_SECONDS = 2.0
_OVERDUE_SECONDS = 0.5  # a shard that has been queued for longer may have lost its message


def about(claim: Claim) -> dict[str, Any]:
    """The fields that a log record on this shard carries."""
    return {"job": claim.row.job, "run": claim.row.run_id, "shard": claim.id}


def persistently(node: Node, write: Callable[[], Result]) -> Result:
    """Repeat a fenced write until it gets through. If a try did commit, the next is ClaimLost."""
    while True:
        try:
            return write()
        except Exception as error:
            if not is_transient(error) or node.stopping.wait(random.uniform(0, RETRY_SECONDS)):
                raise


def leave(node: Node, claim: Claim, write: Callable[[Change, LockedJob], object]) -> None:
    """Give up a shard with this write, and settle its run."""

    def attempt() -> None:
        with settle.settling(node.store, claim.row.job_id, claim.row.run_id) as (change, job):
            write(change, job)

    persistently(node, attempt)


def release(
    node: Node,
    claim: Claim,
    delay: float = 0,
    why: str | None = None,
    waits_for: ShardWait | None = None,
) -> None:
    def write(change: Change, job: LockedJob) -> None:
        shards.release(change.connection, claim, delay, why, waits_for=waits_for)
        if waits_for == "open_writers":
            run = settle.read_run(change, claim.row.run_id)
            holds.tell(change, run, waits_for, f"Held back. {why}")

    leave(node, claim, write)


class Consumer:
    """Threads that each take one shard at a time from a lane.

    The one cure for a lost message is here. Every two seconds, a thread that is between shards
    looks in the table for overdue ones, and these go before the next messages. So a lost message
    also gets its turn in a fleet that is never idle.
    """

    def __init__(self, node: Node, lane: str, count: int, work: Work) -> None:
        self._node = node
        self._lane = lane
        self._work = work
        self._overdue: list[int] = []
        self._polling = threading.Lock()
        self._poll_at = time.monotonic() + _POLL_SECONDS
        first = sum(node.lanes.values())
        node.lanes[lane] = count
        self._inboxes = [node.store.transport.inbox(lane) for _ in range(count)]
        self._threads = [
            threading.Thread(
                target=self._serve,
                args=(inbox, Owner(node.id, number)),
                name=f"fanfold-thread-{number}",
                daemon=True,
            )
            for number, inbox in enumerate(self._inboxes, first)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        for inbox in self._inboxes:
            inbox.close()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _serve(self, inbox: Inbox, owner: Owner) -> None:
        node = self._node
        while not node.joined.wait(RETRY_SECONDS):
            if node.stopping.is_set():
                return
        while (shard_id := self._next_shard(inbox)) is not None:
            try:
                claim = claiming.claim(node.store, self._lane, shard_id, owner)
                if claim is None:
                    log.debug("Dropped a message for shard %d, which is not queued", shard_id)
                while claim:
                    claim = self.hold(claim)
            except Exception as error:
                # A poll finds it again, or `Upkeep` gives it back if it was claimed.
                trace = not is_expected(error)
                log.warning(
                    "Left shard %d for later: %s", shard_id, in_words(error), exc_info=trace
                )
                time.sleep(RETRY_SECONDS)

    def _next_shard(self, inbox: Inbox) -> int | None:
        while True:
            if (shard_id := self._next_overdue()) is not None:
                inbox.step_aside()
                return shard_id
            with suppress(TimeoutError):
                return inbox.take(max(self._poll_at - time.monotonic(), 0.01))

    def _next_overdue(self) -> int | None:
        with self._polling:
            if self._node.stopping.is_set():
                return None
            if time.monotonic() >= self._poll_at:
                try:
                    self._overdue = traffic.overdue(
                        self._node.store, self._lane, _OVERDUE_SECONDS, len(self._threads)
                    )
                except Exception as error:
                    log.debug("Could not look for overdue shards: %s", in_words(error))
                self._poll_at = time.monotonic() + _POLL_SECONDS
            return self._overdue.pop(0) if self._overdue else None

    def hold(self, claim: Claim) -> Claim | None:
        held = (claim.id, claim.row.epoch)
        self._node.held.add(held)
        try:
            try:
                with logging_with(about(claim)):
                    return self._work(claim)
            except ClaimLost:
                raise
            except BaseException as error:
                self._give_up(claim, error)
        except ClaimLost as lost:
            log.info("Stopped, since %s", lost, extra=about(claim))
        finally:
            self._node.held.discard(held)
            self._node.deployment.clean_up()
        return None

    def _give_up(self, claim: Claim, error: BaseException) -> None:
        """Deal with an error that no one row is to blame for."""
        node = self._node
        job = node.jobs.get(claim.row.job)
        if job and job.was_seen_reading_window and not claim.settings.reads_window:
            registry.note_reads_window(node.store, claim.row.job_id)
        if isinstance(error, OtherShape):
            node.store.transport.leave_to_others(claim.id)
            # Each claim raises the epoch, so a shard that nobody can do comes round more slowly.
            delay, why = min(0.01 * claim.row.epoch, 2), f"Left by {node.id}: {error}"
            release(node, claim, delay, why, waits_for="other_code")
        elif isinstance(error, WindowNotClosed):
            release(node, claim, error.seconds, str(error), waits_for="open_writers")
        elif isinstance(error, Postponed):
            release(node, claim, error.seconds, str(error))
        elif is_transient(error):
            log.info("Handing the shard back: %s", in_words(error), extra=about(claim))
            release(node, claim, random.uniform(0.02, RETRY_SECONDS), in_words(error))
        else:
            trace = not is_expected(error) and error
            log.warning("The shard failed: %s", in_words(error), exc_info=trace, extra=about(claim))
            retry = job.options.retry if job else Retry()
            leave(node, claim, lambda change, _: _fail(change, claim, error, retry))


def _fail(change: Change, claim: Claim, error: BaseException, retry: Retry) -> None:
    is_usage = isinstance(error, UsageError)
    if is_usage and claim.row.kind != "failure":
        shards.release(change.connection, claim)
        settle.abort(change, claim.row.run_id, str(error))
        return
    attempts = claim.attempts + 1
    shards.fail(
        change.connection,
        claim,
        error=report_of(error),
        attempts=attempts,
        retry_in=None if is_usage or attempts >= retry.attempts else retry.delay_after(attempts),
    )
