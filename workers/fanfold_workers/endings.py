"""The ways in which a worker's time with a shard ends."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from fanfold_shared.db.faults import is_transient
from fanfold_shared.model.error_text import report_of, summary_of
from fanfold_shared.model.retry import Permanent, Retry, RetryAfter
from fanfold_shared.runtime.consumer import about, leave, persistently, release
from fanfold_shared.runtime.node import Node
from fanfold_shared.sources import BadParent, Piece, Position, Walk, describe
from fanfold_shared.store.core import Change
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.work import claiming, outages, rests, settle, shards
from fanfold_shared.store.work.shards import Child, Claim
from fanfold_workers import failure
from fanfold_workers.batch import BatchControl

log = logging.getLogger("fanfold")


def finish(node: Node, claim: Claim, *, go_on: bool) -> Claim | None:
    """Close a finished shard, and with `go_on` take the run's next if one is ready."""
    if claim.row.parent_id is None and claim.upto is None:  # the run has no other
        leave(node, claim, lambda change, _: shards.close(change.connection, claim))
        return None

    def write() -> Claim | None:
        if go_on:
            return claiming.close_and_claim_next(node.store, claim)
        with node.store.statement() as connection:
            shards.close(connection, claim)
        return None

    following = persistently(node, write)
    if following is None:
        settle.after_close(node.store, claim)
    return following


def hand_back(node: Node, claim: Claim, delay: float = 0, why: str | None = None) -> None:
    """Give up the thread. What was done stays a shard of its own, as the record of who did it."""
    if delay or claim.retries or not claim.has_moved or claim.row.kind != "work":
        return release(node, claim, delay, why)

    def write(change: Change, job: LockedJob) -> None:
        rest = [Child(claim.upto, claim.rows_left)]
        shards.shrink(change, claim, claim.progress.cursor, claim.progress.done, rest, "rest")
        shards.close(change.connection, claim)

    leave(node, claim, write)


def rest_job(node: Node, claim: Claim, error: RetryAfter) -> None:
    """Have every shard of the job wait as this one's handler asked."""
    if error.seconds and error.rests_job and claim.row.kind == "work":
        now, job_id = time.monotonic(), claim.row.job_id
        persistently(node, lambda: rests.begin(node.store, job_id, now, now + error.seconds))


class Culprit(NamedTuple):
    """The unit just past the cursor, which failed alone."""

    upto: Position
    rows: int
    label: str | None
    is_last: bool
    is_sure: bool = True


def find_culprit(
    claim: Claim, walk: Walk, batch: BatchControl | None, error: BaseException, is_one_call: bool
) -> Culprit:
    if isinstance(error, BadParent):
        if error.__cause__ and is_transient(error.__cause__):
            raise error.__cause__
        return Culprit(error.position, 1, error.label, error.position == claim.upto)
    if batch:
        page, upto = batch.page, batch.page.position(batch.rows)
        is_last = upto == claim.upto or (page.is_last and batch.rows == len(page.items))
        return Culprit(upto, batch.rows, None if is_one_call else page.label(0), is_last)
    # A row may fail as it is read, as one with an unknown enum value does. Its key can be read.
    if not (pieces := walk.cut(claim.progress.cursor, claim.upto, 1, 1)):
        raise error
    upto, is_last = pieces[0].upto, pieces[0].upto == claim.upto
    label = describe(upto) if upto else "at the source's end"
    # A read looks one row ahead, so the row is not surely at fault until it is alone.
    return Culprit(upto, pieces[0].rows, label, is_last, is_sure=is_last)


def isolate(
    node: Node,
    claim: Claim,
    walk: Walk,
    culprit: Culprit,
    error: BaseException,
    retry: Retry,
    also: Callable[[Change, list[Child]], None] = lambda change, rest: None,
) -> None:
    """Shrink the shard to its culprit, to be tried again or set aside. The rest goes on.

    `also` writes in the same transaction, before anyone can claim either.
    """
    if isinstance(error, BadParent):
        error = error.__cause__ or error
    may_be_outage = claim.row.kind == "work" and not isinstance(error, Permanent)
    is_probe = may_be_outage and claim.allowance.is_probing and not claim.has_moved
    is_free = is_probe or not culprit.is_sure
    attempts = claim.attempts + (not is_free)
    retry_in = 0 if is_free else failure.retry_in(error, attempts, retry)
    rest = [] if culprit.is_last else _rest(claim, walk, culprit, halves=is_probe)
    fate = "is set aside" if retry_in is None else "will be tried again"
    subject = f"Row {culprit.label}" if culprit.label else "The call"
    log.log(
        # Error trackers take up only errors.
        logging.ERROR if retry_in is None else logging.INFO if is_free else logging.WARNING,
        "%s failed, and %s: %s",
        subject,
        fate,
        summary_of(error),
        exc_info=not is_free and error,
        extra=about(claim) | {"failed_row": culprit.label},
    )

    def write(change: Change, job: LockedJob) -> None:
        rows = culprit.rows if claim.row.kind == "work" else 0
        upto = claim.upto if culprit.is_last else culprit.upto
        shards.shrink(change, claim, upto, claim.progress.done + rows, rest, "rest")
        first_failed_at = None if claim.has_moved else claim.row.failed_at
        shards.fail(
            change.connection,
            claim,
            error=report_of(error),
            attempts=attempts,
            retry_in=retry_in,
            label=culprit.label,
            failed_at=(first_failed_at or job.now) if may_be_outage else None,
        )
        if may_be_outage:
            is_from_network = failure.is_from_network(error) or is_transient(error)
            outages.after_failure(change, job, claim.row.run_id, is_from_network)
        also(change, rest)

    leave(node, claim, write)


def _rest(claim: Claim, walk: Walk, culprit: Culprit, *, halves: bool) -> list[Child]:
    """What lies past the culprit. Halves spread the probes, in case only these rows are bad."""
    rows = max(claim.rows_left - culprit.rows, 0)
    first: list[Piece] = (
        walk.cut(culprit.upto, claim.upto, rows // 2, 1) if halves and rows > 1 else []
    )
    if first and first[0].upto != claim.upto:
        return [
            Child(first[0].upto, first[0].rows),
            Child(claim.upto, max(rows - first[0].rows, 0)),
        ]
    return [Child(claim.upto, rows)]
