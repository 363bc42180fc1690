"""The processes, what they have in hand, and the alerts."""

from collections.abc import Collection

from sqlalchemy import Connection, func, select

from fanfold_shared.db.clock import NOW
from fanfold_shared.model.states import ACTIVE
from fanfold_shared.store.core import Record
from fanfold_shared.store.schema import alerts, jobs, leaders, nodes, runs, shards


def now(connection: Connection) -> float:
    return connection.execute(select(NOW)).scalar_one()


def members(connection: Connection, namespace: str) -> list[Record]:
    """Without their jobs' names, of which each may have thousands."""
    query = select(*(column for column in nodes.c if column.name != "jobs"))
    return list(connection.execute(query.where(nodes.c.namespace == namespace)))


def jobs_known_to(connection: Connection, node_ids: Collection[str]) -> set[str]:
    known = connection.scalars(select(nodes.c.jobs).where(nodes.c.id.in_(node_ids)))
    return {name for names in known for name in names}


def leader(connection: Connection, namespace: str) -> str | None:
    query = select(leaders.c.node).where(leaders.c.namespace == namespace)
    node: str | None = connection.scalar(query.where(leaders.c.expires_at > NOW))
    return node


def running(connection: Connection, *which: int | str, by: str) -> list[Record]:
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


def latest_alerts(connection: Connection, namespace: str, most: int) -> list[Record]:
    query = select(*alerts.c["id", "kind", "job", "run_id", "message", "repeats", "created_at"])
    query = query.where(alerts.c.namespace == namespace).order_by(alerts.c.id.desc())
    return list(connection.execute(query.limit(most)))


def active(connection: Connection, namespace: str) -> list[Record]:
    """Counts of queued and running shards, by lane, state and owner."""
    groups = shards.c["lane", "state", "owner"]
    query = select(*groups, func.count().label("shards")).group_by(*groups)
    in_window = shards.c.state.in_(ACTIVE), shards.c.namespace == namespace
    return list(connection.execute(query.where(*in_window)))
