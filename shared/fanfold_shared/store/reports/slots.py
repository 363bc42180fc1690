"""A job's runs by the times of their slots."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Connection, select

from fanfold_shared.model.rows import JobRow, RunRow
from fanfold_shared.store.scheduling.stand_ins import history_of
from fanfold_shared.store.schema import runs

_AT = runs.c.scheduled_for


def beyond(
    connection: Connection, job_id: int, moment: datetime, most: int, earlier: bool = False
) -> list[datetime]:
    """The nearest slots after the moment, or before it, that have a run or end a record."""
    query = select(_AT).where(runs.c.job_id == job_id, runs.c.origin != "manual")
    side = query.where(moment > _AT if earlier else moment < _AT)
    return list(connection.scalars(side.order_by(_AT.desc() if earlier else _AT).limit(most)))


def runs_of(
    connection: Connection, job: JobRow, slots: Sequence[datetime]
) -> dict[datetime, RunRow]:
    """From the first of the slots to the last, the run that counts for each."""
    found = connection.execute(history_of(job).where(_AT.between(slots[0], slots[-1])))
    return {run.scheduled_for: run for run in found}


def skipped(connection: Connection, job_id: int, slots: Sequence[datetime]) -> list[RunRow]:
    """In order, the records of skipped slots that end among these, and the next one."""
    query = select(*runs.c["scheduled_for", "first_slot", "reason"]).order_by(_AT)
    query = query.where(runs.c.job_id == job_id, runs.c.state == "skipped")
    among = connection.execute(query.where(_AT.between(slots[0], slots[-1]))).all()
    return [*among, *connection.execute(query.where(slots[-1] < _AT).limit(1))]
