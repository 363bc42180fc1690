"""Each process's lease, the leader's, and the taking back of what a dead process held."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, Protocol

from sqlalchemy import Connection, bindparam, delete, exc, func, insert, or_, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.store import events
from fanfold_shared.store.core import (
    NODES,
    RESIGNED,
    REVISED,
    WAKE,
    Change,
    Store,
)
from fanfold_shared.store.schema import leaders, nodes, runs, shards

LEADER_SECONDS = 3.0

_RENEW = update(nodes).where(nodes.c.id == bindparam("node")).values(seen_at=NOW)
_OWNED = select(shards.c.id, shards.c.epoch).where(
    shards.c.state == "running", shards.c.owner == bindparam("node")
)
_LEAD = (
    update(leaders)
    .where(leaders.c.namespace == bindparam("in_namespace"))
    .where(or_(leaders.c.node == bindparam("bidder"), leaders.c.expires_at < NOW))
    .values(node=bindparam("bidder"), expires_at=NOW + LEADER_SECONDS)
)
_SILENCES = select(
    nodes.c.id, nodes.c.host, nodes.c.pid, nodes.c.tag, (NOW - nodes.c.seen_at).label("silence")
).where(nodes.c.namespace == bindparam("namespace"))


class Silence(Protocol):
    id: str
    host: str
    pid: int
    tag: str
    silence: float  # seconds since it last renewed its lease


def join(store: Store, node: str, **facts: Any) -> None:
    with store.change() as change:
        change.execute(delete(nodes).where(nodes.c.id == node))
        facts |= {"id": node, "namespace": store.namespace, "activity": []}
        change.execute(insert(nodes).values({"started_at": NOW, "seen_at": NOW} | facts))
        change.notifications.add(NODES)
    store.forget_fleet()


def renew(connection: Connection, node: str, **facts: Any) -> bool:
    """False if the node was given up for dead, and must join again."""
    return bool(connection.execute(_RENEW, {"node": node, **facts}).rowcount)


def leave(store: Store, node: str) -> None:
    with store.change() as change:
        _take_back(change, shards.c.owner == node)
        _remove(change, node)


def owned_by(store: Store, node: str) -> set[tuple[int, int]]:
    """The id and epoch of each shard that the table says this node is running."""
    with store.reading() as connection:
        return {(shard.id, shard.epoch) for shard in connection.execute(_OWNED, {"node": node})}


def disown(store: Store, claims: Collection[tuple[int, int]]) -> None:
    with store.change() as change:
        for shard_id, epoch in claims:
            _take_back(change, shards.c.id == shard_id, shards.c.epoch == epoch)


def silences(store: Store) -> list[Silence]:
    with store.reading() as connection:
        return list(connection.execute(_SILENCES, {"namespace": store.namespace}))


def bury(store: Store, node: str, silence: float) -> int:
    """Take back a dead node's shards, unless it has renewed after all. Returns how many."""
    with store.change() as change:
        this = _SILENCES.where(nodes.c.id == node).with_for_update()
        member = change.execute(this, {"namespace": store.namespace}).first()
        if member and member.silence < silence:
            return 0
        _remove(change, node)
        _tell_of_loss(change, node, member)
        return _take_back(
            change,
            shards.c.owner == node,
            crashes=shards.c.crashes + 1,
            error=f"Taken back from {node}, which died or froze.",
        )


def _tell_of_loss(change: Change, node: str, member: Silence | None) -> None:
    held = change.execute(
        select(shards.c.run_id.label("id"), func.count().label("shards"))
        .where(shards.c.state == "running", shards.c.owner == node)
        .group_by(shards.c.run_id)
    ).all()
    name = f"{member.pid} on {member.host}" if member else node
    news = f"Process {name} died or froze."
    for run in held:
        taken = "Its shard was" if run.shards == 1 else f"Its {run.shards} shards were"
        message = f"{news} {taken} taken back, to go on from the last commit."
        events.record(change, "worker_lost", message, run_id=run.id)
    if member:
        ids = ", ".join(str(run.id) for run in held)
        work = f" It was working on run{'s' * (len(held) > 1)} {ids}." if held else ""
        events.record(change, "worker_lost", news + work)


def _take_back(change: Change, *which: Any, **values: Any) -> int:
    held = (shards.c.state == "running", *which)
    # Read first, so that the update finds its rows by id and locks no others.
    taken = change.execute(select(shards.c.id, shards.c.run_id).where(*held)).all()
    if taken:
        # The runs come first, as they do for everyone who holds a job's lock.
        going = runs.c.id.in_({shard.run_id for shard in taken}), runs.c.state == "running"
        # The survivors hand back, or these rows would wait until one of them finished a shard.
        change.execute(update(runs).where(*going).values(wake_at=0, revision=runs.c.revision + 1))
        change.execute(
            update(shards)
            .where(shards.c.id.in_([shard.id for shard in taken]), *held)
            .values(state="ready", ended_at=NOW, **values)
        )
        change.notifications |= {WAKE, REVISED}
    return len(taken)


def _remove(change: Change, node: str) -> None:
    change.execute(delete(nodes).where(nodes.c.id == node))
    change.notifications.add(NODES)
    change.store.forget_fleet()


def lead(store: Store, node: str) -> bool:
    """Take the leader's lease if it is free, or renew it."""
    this = {"namespace": store.namespace}
    with store.database.autocommitting() as connection:
        bid = {"in_namespace": store.namespace, "bidder": node}
        if connection.execute(_LEAD, bid).rowcount:
            return True
        if connection.execute(select(leaders.c.node).filter_by(**this)).first():
            return False
        # There has been no leader yet, or the table was emptied.
        with suppress(exc.IntegrityError):
            first = insert(leaders).values(expires_at=NOW + LEADER_SECONDS)
            connection.execute(first, this | {"node": node})
            return True
    return False


def resign(store: Store, node: str) -> None:
    with store.database.autocommitting() as connection:
        connection.execute(update(leaders).where(leaders.c.node == node).values(expires_at=0))
    store.transport.notify(RESIGNED)
