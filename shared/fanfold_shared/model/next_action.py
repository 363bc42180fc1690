"""What should happen to a run next, given the states of its shards. No clock, no I/O."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from fanfold_shared.model import limits
from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.rows import RunRow
from fanfold_shared.model.states import OPEN, ShardKind, ShardState


class ShardCount(NamedTuple):
    """A run's unfinished shards of one kind and state, on one lane."""

    kind: ShardKind
    lane: str
    state: ShardState
    shards: int
    due: int  # how many may start now
    deferred: int  # how many wait until nothing else is left
    next_due: float | None  # when the first of the delayed ones may start


class Action(Enum):
    WAIT_FOR_TURN = auto()
    REST = auto()
    # After these the run is looked at again.
    CANCEL_SHARDS = auto()
    ABORT_FOR_FAILED_ROWS = auto()
    ABORT_FOR_OUTAGE = auto()
    RELEASE_DEFERRED = auto()
    MOVE_STRANDED = auto()
    # These are the last for now.
    PAUSE_CANARY = auto()
    REFILL = auto()
    CALL_ON_SUCCESS = auto()
    CALL_ON_FAILURE = auto()
    SUCCEED = auto()
    FAIL = auto()


def next_action(
    run: RunRow,
    counts: Sequence[ShardCount],
    settings: JobSettings,
    now: float,
    *,
    rows_tried: int = 0,
    has_stranded: bool = False,
) -> Action:
    """`has_stranded` says that some shards wait on a lane that nobody will ever serve."""
    if run.state != "running":
        return Action.WAIT_FOR_TURN if run.state == "waiting" else Action.REST
    still_open = [count for count in counts if count.state in OPEN]
    if not still_open:
        return _ending(run, counts, settings)
    if run.error:
        if any(count.kind != "failure" for count in still_open):
            return Action.CANCEL_SHARDS
    elif sum(count.shards for count in counts if count.state == "failed") >= limits.FAILED_ROWS:
        return Action.ABORT_FOR_FAILED_ROWS
    elif run.held_since and now - run.held_since > settings.hold_for:
        return Action.ABORT_FOR_OUTAGE
    if run.row_limit and rows_tried >= run.row_limit:
        return Action.PAUSE_CANARY
    if all(count.deferred == count.shards for count in still_open):
        return Action.RELEASE_DEFERRED
    return Action.MOVE_STRANDED if has_stranded else Action.REFILL


def _ending(run: RunRow, counts: Sequence[ShardCount], settings: JobSettings) -> Action:
    """Nothing is open, so whatever is counted was set aside or cancelled."""
    has_failed = run.error is not None or any(count.kind != "failure" for count in counts)
    hook = "failure" if has_failed else "success"
    if hook in (*settings.hooks, *(run.hooks or ())) and run.hook != hook:
        return Action.CALL_ON_FAILURE if has_failed else Action.CALL_ON_SUCCESS
    return Action.FAIL if has_failed else Action.SUCCEED
