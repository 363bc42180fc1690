"""What to do about a batch that failed. No clock, no I/O: `shard_loop` carries it out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fanfold_shared.db.faults import Fault
from fanfold_shared.model.errors import ClaimLost, OtherShape, Postponed, UsageError
from fanfold_shared.model.limits import BATCH_ROWS
from fanfold_shared.model.retry import Permanent, Retry, RetryAfter
from fanfold_shared.sources import BadParent
from fanfold_workers.unit_of_work import Conflict, EndedByHandler

Stage = Literal["reading", "preparing", "handling", "committing", "revoked"]

# How many of these in a row a single row meets for free. After that each costs an attempt.
_FREE_CONFLICTS = 5
_FREE_SETBACKS = {"transient": 2, "lost_race": 20}
_SETBACK_SECONDS = 0.25
# Up to here, a row's call and its backoff together are not worth a trip through the queue.
_IN_PLACE_SECONDS = 0.1
_IN_PLACE_RETRIES = 2  # then the failure is recorded, in case it is an outage

# The most rows in a batch, by how many of the shard's owners have died.
_ROWS_AFTER_CRASHES = (BATCH_ROWS, 512, 24, 1)
CRASHES_TO_SUSPECT = len(_ROWS_AFTER_CRASHES) - 1
TRIALS_TO_CONVICT = 3  # two can be chance, where workers are lost every few seconds
_MOST_WRAPPERS = 10


class Interrupted(Exception):
    """The handler saw `ctx.stopping`, so it may have left work undone."""


class NeverCommits(Permanent):
    """Stands for the error of a row whose every commit has lost its connection."""


class KilledItsProcess(Permanent):
    """Stands for the error of a row that leaves no process to raise one."""


@dataclass(frozen=True)
class Search:
    """The rows just past the cursor, among which one failed."""

    suspects: int
    likely: int | None  # how many come before the one that was in hand

    @property
    def rows(self) -> int:
        """To offer next."""
        return max(self.suspects // 2 if self.likely is None else self.likely, 1)

    def after_success(self, rows: int) -> "Search | None":
        if self.likely is None:
            return Search(self.suspects - rows, None) if self.suspects > rows else None
        # The handler never saw the rows past the one in hand.
        return Search(self.suspects - rows, self.likely - rows) if self.likely >= rows else None


def search_after(offered: int, rows: int, before_current: int | None) -> Search:
    """Whole groups can exceed what was offered, so the offer has to shrink whatever came of it."""
    likely = before_current if before_current is not None and before_current < offered else None
    return Search(min(rows, offered), likely)


class Failure(NamedTuple):
    error: BaseException
    fault: Fault = "other"  # what the database makes of the error
    stage: Stage = "handling"
    units: int = 1  # rows or groups in the batch, or rows asked for if the read failed
    seconds: float = 0.0
    may_have_committed: bool = False
    is_shared: bool = False  # the transaction had gone on past its first batch


class History(NamedTuple):
    """Of the row just past the cursor."""

    retry: Retry
    attempts: int = 0
    retries_in_place: int = 0
    setbacks: int = 0  # free failures in a row, with the row alone in its batch
    is_probe: bool = False
    is_one_call: bool = False


class Decision(NamedTuple):
    """What the shard's thread does next.

    redo       the same rows again, at no cost of an attempt
    replay     the same parents again, with a commit each
    narrow     smaller batches, until the row at fault is alone
    retry      the one row again, which costs an attempt
    isolate    make the one row a shard of its own, to be retried later or set aside
    hand_back  give up the thread, and come back after `wait`
    give_up    no row is to blame, so the consumer loop deals with the error
    """

    action: Literal["redo", "replay", "narrow", "retry", "isolate", "hand_back", "give_up"]
    wait: float = 0.0
    shrinks_batches: bool = False  # the run's batches get smaller
    counts: bool = False  # giving up costs an attempt, unless the batch has committed after all


def decide(failure: Failure, history: History) -> Decision:
    error, fault, is_alone = failure.error, failure.fault, failure.units == 1
    if isinstance(error, Interrupted):
        return Decision("hand_back")
    if isinstance(error, RetryAfter):
        return Decision("hand_back", error.seconds, shrinks_batches=True)
    if isinstance(error, ClaimLost | Postponed | EndedByHandler) or fault == "unreachable":
        return Decision("give_up")
    if failure.is_shared and (fault == "refusal" or not failure.may_have_committed):
        return Decision("replay")
    if isinstance(error, OtherShape | UsageError):
        return Decision("give_up")
    if failure.may_have_committed and fault != "refusal":
        # Only the tables know where the cursor is now, so the shard has to be claimed again.
        return Decision("give_up", shrinks_batches=True, counts=is_alone and fault == "transient")
    if failure.stage == "preparing" or (failure.stage == "reading" and history.is_one_call):
        return Decision("give_up")
    if isinstance(error, BadParent):
        return Decision("isolate")
    free = _FREE_CONFLICTS if isinstance(error, Conflict) else _FREE_SETBACKS.get(fault, 0)
    if free and (not is_alone or history.setbacks < free):
        wait = 0 if isinstance(error, Conflict) else _SETBACK_SECONDS
        return Decision("redo", wait, shrinks_batches=True)
    if not is_alone:
        return Decision("narrow")
    return _after_lone_failure(failure, history)


def verdict(crashes: int, trials: int, attempts: int, retry: Retry) -> Permanent | None:
    """The error with which the next row is set aside, without another call of the handler."""
    if crashes >= CRASHES_TO_SUSPECT and trials >= TRIALS_TO_CONVICT:
        return KilledItsProcess("The process died each time it did this.")
    if attempts >= retry.attempts + _FREE_SETBACKS["transient"]:
        return NeverCommits("The connection was lost each time this was committed.")
    return None


def _after_lone_failure(failure: Failure, history: History) -> Decision:
    wait = retry_in(failure.error, history.attempts + 1, history.retry)
    is_in_place = (
        wait is not None
        and failure.seconds + wait <= _IN_PLACE_SECONDS
        and failure.stage in ("handling", "committing")
        and history.retries_in_place < _IN_PLACE_RETRIES
        and not (history.is_probe or history.is_one_call)
    )
    return Decision("retry", wait or 0) if is_in_place else Decision("isolate")


def retry_in(error: BaseException, attempts: int, retry: Retry) -> float | None:
    """The seconds until a row that has failed `attempts` times is tried again, if it is."""
    if isinstance(error, Permanent) or attempts >= retry.attempts:
        return None
    return retry.delay_after(attempts)


def is_from_network(error: BaseException) -> bool:
    """Clients wrap these in errors of their own."""
    cause: BaseException | None = error
    for _ in range(_MOST_WRAPPERS):
        if cause is None or isinstance(cause, ConnectionError | TimeoutError):
            return cause is not None
        cause = cause.__cause__ or cause.__context__
    return False


def most_rows(crashes: int) -> int:
    return _ROWS_AFTER_CRASHES[min(crashes, CRASHES_TO_SUSPECT)]


def is_cleared(crashes: int, rows_since: int) -> bool:
    """Whether a shard has got past the whole batch that its last owner may have died of."""
    return rows_since >= most_rows(max(min(crashes, CRASHES_TO_SUSPECT) - 1, 0))
