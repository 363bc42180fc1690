"""What the shards of one run say about it."""

from collections import Counter
from collections.abc import Collection
from typing import Any, Protocol

from sqlalchemy import Connection, case, func, select

from fanfold_shared.model.rows import ShardRow
from fanfold_shared.model.states import UNFINISHED, ShardKind, ShardState, ShardWait
from fanfold_shared.store.reports.runs import newest_in_state
from fanfold_shared.store.schema import shards
from fanfold_shared.store.work.totals import ROWS_LEFT

_FINISHED = ("closed", "done")


class AtDepth(Protocol):
    depth: int
    shards: int
    done: int


class UnfinishedShards(AtDepth, Protocol):
    kind: ShardKind
    lane: str
    state: ShardState
    rows_left: int
    delayed: int  # how many may not start yet
    next_due: float | None
    errors: int
    troubled: int | None  # the id of one that has an error


class Pace(Protocol):
    kind: ShardKind
    done: int
    started_at: float
    progressed_at: float | None


class Trouble(Protocol):
    lane: str
    label: str | None
    error: str
    waits_for: ShardWait | None


class FailedShard(Protocol):
    id: int
    kind: ShardKind
    label: str | None
    error: str | None
    attempts: int
    owner: str | None
    ended_at: float | None
    rows_left: int


class Claims(Protocol):
    """One thread's time with a shard, or with several in a row."""

    owner: str
    slot: int
    id: int
    began: float
    ended: float
    busy: float
    shards: int
    done: int
    splits: int
    failed: int
    running: int


def unfinished(connection: Connection, run_id: int, now: float) -> list[UnfinishedShards]:
    """Counts by depth, kind, lane and state."""
    groups = shards.c["depth", "kind", "lane", "state"]
    waits_until = case((shards.c.not_before > now, shards.c.not_before))
    query = (
        select(
            *groups,
            func.count().label("shards"),
            func.sum(shards.c.done).label("done"),
            func.sum(ROWS_LEFT).label("rows_left"),
            func.count(case(((shards.c.not_before > now) | shards.c.is_deferred, 1))).label(
                "delayed"
            ),
            func.min(waits_until).label("next_due"),
            func.count(shards.c.error).label("errors"),
            func.min(case((shards.c.error.is_not(None), shards.c.id))).label("troubled"),
        )
        .where(shards.c.run_id == run_id, shards.c.state.in_(UNFINISHED))
        .group_by(*groups)
    )
    return list(connection.execute(query))


def finished(connection: Connection, run_id: int) -> list[AtDepth]:
    """Counts by depth."""
    query = (
        select(shards.c.depth, func.count().label("shards"), func.sum(shards.c.done).label("done"))
        .where(shards.c.run_id == run_id, shards.c.state.in_(_FINISHED))
        .group_by(shards.c.depth)
    )
    return list(connection.execute(query))


def latest(connection: Connection, run_id: int, state: str, most: int) -> list[Pace]:
    """The newest work shards in a state, as a sample of the run's pace."""
    query = select(*shards.c["kind", "done", "started_at", "progressed_at"])
    query = newest_in_state(query.where(shards.c.run_id == run_id), shards, state)
    return list(connection.execute(query.limit(most)))


def troubles(connection: Connection, ids: Collection[int]) -> list[Trouble]:
    query = select(*shards.c["id", "lane", "label", "error", "waits_for"]).where(
        shards.c.id.in_(ids)
    )
    return list(connection.execute(query.where(shards.c.error.is_not(None)))) if ids else []


def failed(connection: Connection, run_id: int, after: int, most: int) -> list[FailedShard]:
    query = (
        select(*shards.c["id", "kind", "label", "error", "attempts", "owner", "ended_at"])
        .add_columns(ROWS_LEFT.label("rows_left"))
        .where(shards.c.run_id == run_id, shards.c.state == "failed", shards.c.id > after)
    )
    return list(connection.execute(query.order_by(shards.c.id).limit(most)))


def children(
    connection: Connection, run_id: int, parent_id: int | None, after: int, most: int
) -> list[ShardRow]:
    query = select(shards).where(shards.c.run_id == run_id, shards.c.id > after)
    if parent_id is None:
        query = query.where(shards.c.parent_id.is_(None))
    else:  # a range, for the reason that `newest_in_state` gives
        query = query.where(shards.c.parent_id.between(parent_id, parent_id))
    return list(connection.execute(query.order_by(shards.c.parent_id, shards.c.id).limit(most)))


def child_counts(connection: Connection, run_id: int, ids: Collection[int]) -> Counter[int]:
    """Not a subquery of `children`: where one parent has most shards, each would scan the table."""
    below = shards.c.run_id == run_id, shards.c.parent_id.in_(ids)
    query = select(shards.c.parent_id, func.count()).where(*below).group_by(shards.c.parent_id)
    return Counter(dict(connection.execute(query).all()))


def _claimed_by_worker(run_id: int) -> tuple[Any, ...]:
    return shards.c.run_id == run_id, shards.c.kind != "plan", shards.c.started_at.is_not(None)


def some_threads(connection: Connection, run_id: int, most: int) -> list[tuple[str, int]]:
    """The owner and thread of up to `most` shards that workers have claimed."""
    query = select(shards.c.owner, shards.c.slot).where(*_claimed_by_worker(run_id))
    return [(owner, thread) for owner, thread in connection.execute(query.limit(most))]


def spans(connection: Connection, run_id: int, now: float, width: float | None) -> list[Claims]:
    """Each shard's last claim. A thread's claims within `width` seconds are merged."""
    is_running = shards.c.state == "running"
    until = func.coalesce(
        shards.c.ended_at,
        case(
            (is_running, now),
            (shards.c.progressed_at > shards.c.started_at, shards.c.progressed_at),
            else_=shards.c.started_at,
        ),
    )
    step = func.floor(shards.c.started_at / width) if width else shards.c.id
    query = (
        select(
            shards.c.owner,
            shards.c.slot,
            func.min(shards.c.id).label("id"),
            func.min(shards.c.started_at).label("began"),
            func.max(until).label("ended"),
            func.sum(until - shards.c.started_at).label("busy"),
            func.count().label("shards"),
            func.sum(shards.c.done).label("done"),
            func.count(case((shards.c.origin == "split", 1))).label("splits"),
            func.count(case((shards.c.state == "failed", 1))).label("failed"),
            func.count(case((is_running, 1))).label("running"),
        )
        .where(*_claimed_by_worker(run_id))
        .group_by(step, shards.c.slot, shards.c.owner)
    )
    return list(connection.execute(query))
