"""Every write that a shard's owner makes. Each matches the epoch of its claim."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Double, Update, bindparam, insert, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.model import lanes, limits
from fanfold_shared.model.allowance import Allowance
from fanfold_shared.model.counters import Counters
from fanfold_shared.model.errors import ClaimLost
from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.rows import ClaimRow
from fanfold_shared.model.states import ShardWait
from fanfold_shared.sources.contract import Position
from fanfold_shared.store.core import Change, Executes, Store
from fanfold_shared.store.schema import runs, shards


class Progress(NamedTuple):
    cursor: Position
    done: int
    counters: Counters
    checkpoints: int


class Child(NamedTuple):
    """A new shard. It starts where the one before it ends."""

    upto: Position
    size: int
    kind: str = "work"
    lane: str | None = None  # by default, the run's


class Owner(NamedTuple):
    node: str
    thread: int


@dataclass
class Claim:
    """A shard in hand. The fields that its owner changes are kept apart from the row as claimed."""

    row: ClaimRow
    owner: Owner
    progress: Progress
    upto: Position
    size: int
    crashes: int
    retries: int = 0  # made on the spot, and not yet in the tables
    has_survived_trial: bool = False

    @property
    def id(self) -> int:
        return self.row.id

    @property
    def rows_left(self) -> int:
        return max(self.size - self.progress.done, 0)

    @property
    def has_moved(self) -> bool:
        return self.progress.checkpoints > self.row.checkpoints

    @property
    def attempts(self) -> int:
        """How often the row just past the cursor has failed."""
        return self.retries + (0 if self.has_moved else self.row.attempts)

    @property
    def trials(self) -> int:
        """How many owners in a row have died with the row just past the cursor in hand."""
        return 0 if self.has_moved or self.has_survived_trial else self.row.trials

    @property
    def work_lane(self) -> str:
        """Where its run's new shards wait. Its own may be a planner's, or one worker's."""
        return lanes.for_shard("work", self.row.queue, self.row.home)

    @property
    def settings(self) -> JobSettings:
        return JobSettings.of(self.row.definition, self.row.overrides)

    @property
    def allowance(self) -> Allowance:
        """Its run's, as it was when the shard was claimed."""
        return Allowance.of(self.settings, self.row)

    @property
    def fence(self) -> dict[str, Any]:
        return {"shard": self.id, "at_epoch": self.row.epoch}

    def lost(self) -> ClaimLost:
        return ClaimLost(f"shard {self.id} was taken back or cancelled")


# Whether a ready shard may be queued or claimed now.
IS_DUE = (shards.c.not_before <= NOW) & ~shards.c.is_deferred
_FENCE = (shards.c.id == bindparam("shard"), shards.c.epoch == bindparam("at_epoch"))
_AT_EPOCH = update(shards).where(*_FENCE)
_OWNED = _AT_EPOCH.where(shards.c.state == "running")
_IS_OWNED = select(shards.c.id).where(*_FENCE, shards.c.state == "running")
_PROGRESSED = {
    "progressed_at": NOW,
    "attempts": 0,
    "trials": 0,
    "error": None,
    "label": None,
    "waits_for": None,
}
_UNMOVED = _OWNED.where(shards.c.checkpoints == bindparam("previous"))
_CHECKPOINT = _UNMOVED.values(_PROGRESSED)
_LAST_CHECKPOINT = _CHECKPOINT.values(state="closed", ended_at=NOW)
# A batch that commits in another database counts even if its run was cancelled meanwhile.
_FOLLOW = _AT_EPOCH.where(shards.c.state != "done").values(_PROGRESSED)
_LEAVE = _OWNED.values(ended_at=NOW, not_before=NOW + bindparam("delay", type_=Double))
CLOSE = _OWNED.values(state="closed", ended_at=NOW, trials=0)
_UNCLAIMED = {"owner": None, "slot": None, "started_at": None, "attempts": 0, "crashes": 0}
_TO_WORK = _OWNED.values(
    kind="work", state="queued", queued_at=NOW, error=None, waits_for=None, **_UNCLAIMED
).where(
    select(runs.c.revision).where(runs.c.id == shards.c.run_id).scalar_subquery()
    == bindparam("at_revision")
)
_ADD = insert(shards)
_FIX = update(runs).where(runs.c.id == bindparam("run"), runs.c.shape.is_(None))


def _fenced(connection: Executes, write: Update, claim: Claim, **values: Any) -> None:
    if not connection.execute(write, claim.fence | values).rowcount:
        raise claim.lost()


def checkpoint(
    connection: Executes, claim: Claim, progress: Progress, write: Update = _CHECKPOINT
) -> None:
    """Move the cursor, in the transaction that holds the handler's writes."""
    _fenced(
        connection,
        write,
        claim,
        previous=claim.progress.checkpoints,
        crashes=claim.crashes,
        **progress._asdict(),
    )


def follow(store: Store, claim: Claim) -> None:
    """Copy progress that has committed in another database."""
    with store.statement() as connection:
        seen = {"receipt_checkpoints": claim.progress.checkpoints, **claim.progress._asdict()}
        _fenced(connection, _FOLLOW, claim, crashes=claim.crashes, **seen)


def check_owned(store: Store, claim: Claim) -> None:
    """For a batch that commits in another database, whose fence knows nothing of a cancel."""
    with store.reading() as connection:
        if not connection.execute(_IS_OWNED, claim.fence).first():
            raise claim.lost()


def point_to_receipt(store: Store, claim: Claim, db: str) -> None:
    with store.statement() as connection:
        _fenced(
            connection,
            _OWNED,
            claim,
            receipt_db=db,
            receipt_checkpoints=0,
            **claim.progress._asdict(),
        )


def begin_trial(store: Store, claim: Claim) -> None:
    """Leave word that this shard is to blame if the process dies before the next checkpoint."""
    with store.statement() as connection:
        _fenced(connection, _OWNED, claim, trials=claim.trials + 1)


def plan(change: Change, claim: Claim, children: Sequence[Child]) -> Progress:
    """Create the shards just past a planner's cursor, and move the cursor past them.

    If they reach the end of the range, that closes the shard.
    """
    before = claim.progress
    progress = before._replace(cursor=children[-1].upto, checkpoints=before.checkpoints + 1)
    write = _LAST_CHECKPOINT if progress.cursor == claim.upto else _CHECKPOINT
    checkpoint(change.connection, claim, progress, write)
    _add(change, claim, before.cursor, children, "plan")
    return progress


def turn_to_work(store: Store, claim: Claim, size: int) -> bool:
    """Pass a plan's whole range to the workers, unless its run has been revised meanwhile."""
    values = {"lane": claim.work_lane, "size": size, "at_revision": claim.row.revision}
    with store.statement() as connection:
        is_turned = bool(connection.execute(_TO_WORK, claim.fence | values).rowcount)
    if is_turned:
        store.transport.publish(claim.work_lane, [claim.id])
    return is_turned


def shrink(
    change: Change,
    claim: Claim,
    at: Position,
    size: int,
    children: Sequence[Child],
    origin: str,
    row_seconds: float | None = None,
) -> None:
    """Shrink the shard to end `at`, and make the children of all that lay past it."""
    _fenced(change.connection, _OWNED, claim, upto=at, size=size)
    _add(change, claim, at, children, origin, row_seconds)


def _add(
    change: Change,
    claim: Claim,
    after: Position,
    children: Sequence[Child],
    origin: str,
    row_seconds: float | None = None,
) -> None:
    parent = claim.row
    is_sibling = origin == "rest" and parent.parent_id is not None
    common = {
        "namespace": parent.namespace,
        "run_id": parent.run_id,
        "parent_id": parent.parent_id if is_sibling else parent.id,
        "depth": parent.depth + (not is_sibling),
        "origin": origin,
        "state": "ready",
        "row_seconds": row_seconds,
        "crashes": 0 if origin == "plan" else claim.crashes,
    }
    rows = []
    for child in children:
        lane = child.lane or lanes.for_shard(child.kind, parent.queue, parent.home)
        rows.append(common | child._asdict() | {"lane": lane, "after": after, "cursor": after})
        after = child.upto
    if origin == "split":  # threads take them in this order, and end most evenly on the small ones
        rows.sort(key=itemgetter("size"), reverse=True)
    if rows:
        change.execute(_ADD, rows)


def pin(connection: Connection, claim: Claim, *, with_rest: bool) -> None:
    """Keep the shard to its owner's process, and with it any that were just cut from its end."""
    lane = lanes.private("work", claim.owner.node)
    _fenced(connection, _AT_EPOCH, claim, lane=lane)
    if with_rest:
        connection.execute(update(shards).where(*rest_of(claim)).values(lane=lane))


def rest_of(claim: Claim) -> tuple[ColumnElement[bool], ...]:
    """Matches the new shard that ends where the claim's did, just after `shrink`."""
    is_new = shards.c.run_id == claim.row.run_id, shards.c.state == "ready", shards.c.id > claim.id
    return *is_new, shards.c.upto == claim.upto


def close(connection: Connection, claim: Claim) -> None:
    _fenced(connection, CLOSE, claim)


def release(
    connection: Connection,
    claim: Claim,
    delay: float = 0,
    why: str | None = None,
    *,
    waits_for: ShardWait | None = None,
) -> None:
    """Give the shard up as the tables have it, which is right whatever its last commit did."""
    if claim.retries:
        counted = {"previous": claim.progress.checkpoints, "attempts": claim.attempts}
        connection.execute(_UNMOVED, claim.fence | counted)
    reason = {"error": limits.storable(why, limits.ERROR_CHARACTERS)} if why else {}
    _fenced(
        connection,
        _LEAVE,
        claim,
        state="ready",
        delay=delay,
        trials=claim.trials,
        waits_for=waits_for,
        **reason,
    )


def fail(
    connection: Connection,
    claim: Claim,
    *,
    error: str,
    attempts: int,
    retry_in: float | None,
    label: str | None = None,
    failed_at: float | None = None,
) -> None:
    """Have the shard tried again later, or with no `retry_in` set it aside."""
    _fenced(
        connection,
        _LEAVE,
        claim,
        state="failed" if retry_in is None else "ready",
        delay=retry_in or 0,
        error=error,
        label=label and limits.storable(label, limits.LABEL_CHARACTERS),
        attempts=attempts,
        trials=0,
        failed_at=failed_at,
        waits_for=None,
    )


def fix_run(store: Store, run_id: int, shape: str, params: str) -> tuple[str, str]:
    """Record the source's shape and the params' defaults, unless another process has."""
    with store.statement() as connection:
        if connection.execute(_FIX, {"run": run_id, "shape": shape, "params": params}).rowcount:
            return shape, params
        fixed = connection.execute(select(*runs.c["shape", "params"]).filter_by(id=run_id)).one()
        return fixed.shape, fixed.params


def note_hooks(store: Store, run_id: int, hooks: list[str]) -> None:
    with store.statement() as connection:
        connection.execute(update(runs).where(runs.c.id == run_id), {"hooks": hooks})
