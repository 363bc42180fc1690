"""Lists of events, and of the runs that people triggered. Each is newest first."""

from typing import Any, Protocol

from sqlalchemy import Connection, Select, select

from fanfold_shared.model.rows import RunRow
from fanfold_shared.store.events import Kind
from fanfold_shared.store.schema import events, runs


class EventRow(Protocol):
    id: int
    run_id: int | None
    kind: Kind
    message: str
    actor: str | None
    via: str | None
    note: str | None
    created_at: float


def of_run(connection: Connection, run_id: int, before: int, most: int) -> list[EventRow]:
    return _newest(connection, before, most, events.c.run_id, run_id)


def of_job(connection: Connection, job_id: int, before: int, most: int) -> list[EventRow]:
    return _newest(connection, before, most, events.c.job_id, job_id)


def of_fleet(connection: Connection, namespace: str, since: float, most: int) -> list[EventRow]:
    query = select(events).filter_by(run_id=None, job_id=None, namespace=namespace)
    newest = query.order_by(events.c.run_id.desc(), events.c.id.desc()).limit(most)
    return [event for event in connection.execute(newest) if event.created_at > since]


def triggered(connection: Connection, job_id: int, before: int, most: int) -> list[RunRow]:
    """Without a backfill's, which has one event for them all."""
    query = select(
        *runs.c["id", "origin", "created_at", "scheduled_for", "zone"],
        *runs.c["triggered_by", "triggered_via", "note"],
    ).where(runs.c.job_id == job_id, runs.c.id < before, runs.c.triggered_by.is_not(None))
    found: list[RunRow] = [
        run
        for origin in ("manual", "slot")
        for run in connection.execute(_by_index(query, runs.c.origin, origin).limit(most))
    ]
    return sorted(found, key=lambda run: run.id, reverse=True)[:most]


def _newest(
    connection: Connection, before: int, most: int, column: Any, value: int
) -> list[EventRow]:
    query = select(events).where(events.c.id < before)
    return list(connection.execute(_by_index(query, column, value).limit(most)))


def _by_index(query: Select[*tuple[Any, ...]], column: Any, value: object) -> Any:
    """With `=`, PostgreSQL may walk the primary key back through all of history instead."""
    return query.where(column.between(value, value)).order_by(
        column.desc(), column.table.c.id.desc()
    )
