"""The processes, what they have in hand, and the alerts."""

from collections.abc import Collection
from typing import Protocol

from sqlalchemy import Connection, select

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.rows import NodeRow
from fanfold_shared.store.alerts import AlertRow
from fanfold_shared.store.reports.shards import Pace
from fanfold_shared.store.schema import alerts, jobs, leaders, nodes, runs, shards


class RunningShard(Pace, Protocol):
    id: int
    run_id: int
    job: str
    lane: str
    owner: str
    slot: int
    after: str | None
    upto: str | None
    size: int


def now(connection: Connection) -> float:
    return connection.execute(select(NOW)).scalar_one()


def members(connection: Connection, namespace: str) -> list[NodeRow]:
    """Without their jobs' names, of which each may have thousands."""
    query = select(*(column for column in nodes.c if column.name != "jobs"))
    return list(connection.execute(query.where(nodes.c.namespace == namespace)))


def jobs_known_to(connection: Connection, node_ids: Collection[str]) -> set[str]:
    known = connection.scalars(select(nodes.c.jobs).where(nodes.c.id.in_(node_ids)))
    return {name for names in known for name in names}


def leader(connection: Connection, namespace: str, at: float) -> str | None:
    query = select(leaders.c.node).where(leaders.c.namespace == namespace)
    node: str | None = connection.scalar(query.where(leaders.c.expires_at > at))
    return node


def running(connection: Connection, *which: int | str, by: str) -> list[RunningShard]:
    """The running shards of some runs (`by="run_id"`) or nodes (`by="owner"`)."""
    query = (
        select(
            *shards.c["id", "run_id", "kind", "lane", "owner", "slot", "after", "upto", "size"],
            *shards.c["done", "started_at", "progressed_at"],
            jobs.c.name.label("job"),
        )
        .join_from(shards, runs, runs.c.id == shards.c.run_id)
        .join(jobs, jobs.c.id == runs.c.job_id)
        .where(shards.c.state == "running", shards.c[by].in_(which))
    )
    return list(connection.execute(query))


def latest_alerts(connection: Connection, namespace: str, most: int) -> list[AlertRow]:
    query = select(*alerts.c["id", "kind", "job", "run_id", "message", "repeats", "created_at"])
    query = query.where(alerts.c.namespace == namespace).order_by(alerts.c.id.desc())
    return list(connection.execute(query.limit(most)))
