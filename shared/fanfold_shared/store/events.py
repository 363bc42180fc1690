"""Records what people did, and what befell runs and processes, in the transaction that does it.

A run's trigger, start and end are not recorded here, since its own row tells them. So a run that
nothing happens to costs no event.
"""

from typing import Literal

from sqlalchemy import insert, select

from fanfold_shared.db.clock import NOW
from fanfold_shared.model import limits
from fanfold_shared.model.actors import Actor
from fanfold_shared.model.error_text import without_passwords
from fanfold_shared.model.rows import RunRow
from fanfold_shared.store.core import Change
from fanfold_shared.store.schema import events

Kind = Literal[
    "triggered",
    "started",
    "succeeded",
    "failed",
    "skipped",
    "paused",
    "resumed",
    "cancelled",
    "retried",
    "limited",
    "backfilled",
    "rescheduled",
    "held",
    "released",
    "worker_lost",
]


def record(
    change: Change,
    kind: Kind,
    message: str,
    *,
    job_id: int | None = None,
    run_id: int | None = None,
    by: Actor | None = None,
    at: float | None = None,
) -> None:
    """With neither a job nor a run, it is an event of the fleet."""
    who = {"actor": by.name, "via": by.via, "note": by.note, "request": by.request} if by else {}
    change.execute(
        insert(events).values(created_at=NOW if at is None else at),
        {
            "namespace": change.store.namespace,
            "job_id": job_id,
            "run_id": run_id,
            "kind": kind,
            "message": limits.storable(without_passwords(message), limits.LABEL_CHARACTERS),
            **who,
        },
    )


def of_run(
    change: Change,
    run: RunRow,
    kind: Kind,
    message: str,
    by: Actor | None = None,
    at: float | None = None,
) -> None:
    """What a person did is also an event of the run's job."""
    record(change, kind, message, job_id=run.job_id if by else None, run_id=run.id, by=by, at=at)


def is_repeat(change: Change, job_id: int, by: Actor) -> bool:
    """Whether this request has been carried out. Ask with the job locked.

    A repeat may come late, and must not undo what others have done since.
    """
    return by.request is not None and _exists(change, request=by.request, job_id=job_id)


def has_happened(change: Change, run_id: int, kind: Kind) -> bool:
    return _exists(change, run_id=run_id, kind=kind)


def _exists(change: Change, **values: object) -> bool:
    return change.execute(select(events.c.id).filter_by(**values).limit(1)).first() is not None
