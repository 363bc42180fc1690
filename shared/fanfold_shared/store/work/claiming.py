"""How a thread comes to own a shard. Each claim raises the shard's epoch.

PostgreSQL can update in a subquery, and so does in one round trip what the others do in several.
"""

from typing import Any

from sqlalchemy import FromClause, Select, Update, bindparam, select, true, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.rows import ClaimRow
from fanfold_shared.store.core import Change, Store
from fanfold_shared.store.schema import jobs, runs, shards
from fanfold_shared.store.work import shards as owned
from fanfold_shared.store.work.shards import Claim, Owner, Progress

_KEPT = (
    *shards.c["id", "namespace", "run_id", "parent_id", "depth", "kind", "lane", "epoch"],
    *shards.c["upto", "cursor", "size", "done", "counters", "checkpoints", "row_seconds"],
    *shards.c["receipt_db", "receipt_checkpoints", "attempts", "crashes", "trials", "failed_at"],
)


def _with_its_run(shard: FromClause) -> Select[*tuple[Any, ...]]:
    return (
        select(
            *(shard.c[column.name] for column in _KEPT),
            *runs.c["job_id", "token", "scheduled_for", "zone", "window_start", "window_end"],
            *runs.c["params", "shape", "queue", "home", "concurrency", "rate", "row_limit"],
            *runs.c["revision", "held_since", "hooks"],
            runs.c.origin.label("run_origin"),
            jobs.c.name.label("job"),
            *jobs.c["definition", "overrides"],
            (jobs.c.rest_until - NOW).label("rest_seconds"),
        )
        .join_from(shard, runs, runs.c.id == shard.c.run_id)
        .join(jobs, jobs.c.id == runs.c.job_id)
    )


def _and_read(take: Update) -> Select[*tuple[Any, ...]]:
    return _with_its_run(take.returning(*_KEPT).cte("taken"))


_IS_WANTED = shards.c.id == bindparam("wanted")
_READ = _with_its_run(shards).where(_IS_WANTED)
_TAKE = update(shards).values(
    state="running",
    epoch=shards.c.epoch + 1,
    owner=bindparam("by_node"),
    slot=bindparam("by_thread"),
    started_at=NOW,
    ended_at=None,
)
_TAKE_BY_ID = _TAKE.where(_IS_WANTED)
_TAKE_QUEUED = _TAKE_BY_ID.where(
    shards.c.state == "queued",
    shards.c.lane == bindparam("in_lane"),  # a late message may name a plan that is now work
    shards.c.namespace == bindparam("in_namespace"),
    select(runs.c.state).where(runs.c.id == shards.c.run_id).scalar_subquery() == "running",
)
_NEXT_READY = (
    select(shards.c.id)
    .where(
        shards.c.run_id == bindparam("run"),
        shards.c.state == "ready",
        shards.c.lane == bindparam("in_lane"),
        owned.IS_DUE,
        select(runs.c.id)
        .where(runs.c.id == bindparam("run"), runs.c.revision == bindparam("at_revision"))
        .where(runs.c.state == "running")
        .exists(),
    )
    .order_by(shards.c.id)
    .limit(1)
    .with_for_update(skip_locked=True)
)

_CLAIM_AT_ONCE = _and_read(_TAKE_QUEUED)
_CLOSED = owned.CLOSE.returning(shards.c.id).cte("closed")
_NEXT_IF_CLOSED = _NEXT_READY.where(select(_CLOSED).exists()).correlate(None).scalar_subquery()
_FOLLOWING = _and_read(_TAKE.where(shards.c.id == _NEXT_IF_CLOSED)).subquery()
_SWAP_AT_ONCE = select(_FOLLOWING).select_from(_CLOSED.outerjoin(_FOLLOWING, true()))


def claim(store: Store, lane: str, shard_id: int, owner: Owner) -> Claim | None:
    """Take the shard that a message named. A duplicate or stray message finds nothing."""
    values = {"wanted": shard_id, "in_namespace": store.namespace, "in_lane": lane, **_named(owner)}
    row: ClaimRow | None
    if store.database.is_postgres:
        with store.statement() as connection:
            row = connection.execute(_CLAIM_AT_ONCE, values).first()
    else:
        with store.change() as change:
            row = _take(change, _TAKE_QUEUED, values)
    return _claim_of(row, owner) if row else None


def close_and_claim_next(store: Store, last: Claim) -> Claim | None:
    """Close a finished shard, and take its run's next if one is ready.

    The run's count of active shards stays the same, so this needs no job lock and no message.
    """
    owner = _named(last.owner)
    like = {"run": last.row.run_id, "in_lane": last.row.lane, "at_revision": last.row.revision}
    row: ClaimRow | None
    if store.database.is_postgres:
        with store.statement() as connection:
            row = connection.execute(_SWAP_AT_ONCE, last.fence | like | owner).first()
        if row is None:
            raise last.lost()
    else:
        with store.change() as change:
            owned.close(change.connection, last)
            wanted = change.execute(_NEXT_READY, like).scalar()
            row = wanted and _take(change, _TAKE_BY_ID, {"wanted": wanted, **owner})
    return _claim_of(row, last.owner) if row and row.id else None


def claim_rest(change: Change, claim: Claim) -> Claim:
    """Take what `shrink` has just cut from the shard's end, before anyone else can."""
    rest = change.execute(select(shards.c.id).where(*owned.rest_of(claim))).scalar_one()
    return claim_by_id(change, rest, claim.owner)


def claim_by_id(change: Change, shard_id: int, owner: Owner) -> Claim:
    """For a shard that this transaction has made, or has written under its fence."""
    row = _take(change, _TAKE_BY_ID, {"wanted": shard_id, **_named(owner)})
    assert row
    return _claim_of(row, owner)


def _named(owner: Owner) -> dict[str, Any]:
    return {"by_node": owner.node, "by_thread": owner.thread}


def _take(change: Change, take: Update, values: dict[str, Any]) -> ClaimRow | None:
    return change.execute(_READ, values).one() if change.execute(take, values).rowcount else None


def _claim_of(row: ClaimRow, owner: Owner) -> Claim:
    progress = Progress(row.cursor, row.done, row.counters, row.checkpoints)
    return Claim(row, owner, progress, row.upto, row.size, row.crashes)
