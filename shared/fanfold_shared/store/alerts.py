"""Alerts are stored in the transaction that gives cause for them, and delivered from here."""

from collections.abc import Sequence
from typing import Protocol

from sqlalchemy import bindparam, insert, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.model import limits
from fanfold_shared.model.error_text import without_passwords
from fanfold_shared.store.core import WAKE, Change, Store
from fanfold_shared.store.schema import alerts

# After this many of one kind for one job within the quiet time, the rest become one digest.
BURST = 3
QUIET_SECONDS = 300.0
_PER_PASS = 500

_DUE = (
    select(alerts)
    .where(alerts.c.namespace == bindparam("namespace"), alerts.c.send_at <= NOW)
    .order_by(alerts.c.send_at)
    .limit(_PER_PASS)
)


class AlertRow(Protocol):
    id: int
    kind: str
    job: str
    run_id: int | None
    message: str
    repeats: int
    created_at: float


class DueAlert(AlertRow, Protocol):
    attempts: int
    reached: list[str] | None


def record(change: Change, kind: str, job: str, run_id: int | None, message: str) -> None:
    subject = {"namespace": change.store.namespace, "kind": kind, "job": job}
    message = without_passwords(message)
    news = {"run_id": run_id, "message": limits.storable(message, limits.LABEL_CHARACTERS)}
    recent = change.execute(
        select(alerts.c.id, ((alerts.c.send_at > NOW) & (alerts.c.attempts == 0)).label("waits"))
        .filter_by(**subject)
        .where(alerts.c.created_at > NOW - QUIET_SECONDS)
        .order_by(alerts.c.id.desc())
        .limit(BURST)
    ).all()
    if recent and recent[0].waits:
        digest = update(alerts).where(alerts.c.id == recent[0].id)
        change.execute(digest.values(repeats=alerts.c.repeats + 1, **news))
        return
    delay = QUIET_SECONDS if len(recent) == BURST else 0
    change.execute(insert(alerts).values(created_at=NOW, send_at=NOW + delay, **subject, **news))
    change.notifications.add(WAKE)


def due(store: Store, job: str | None = None) -> list[DueAlert]:
    with store.reading() as connection:
        query = _DUE if job is None else _DUE.where(alerts.c.job == job)
        return list(connection.execute(query, {"namespace": store.namespace}))


def take(store: Store, rows: Sequence[DueAlert], repeats: int, retry_in: float) -> bool:
    """Claim one try at delivering the first, which from now on stands for the others too."""
    first, *others = rows
    untaken = update(alerts).where(alerts.c.id == first.id, alerts.c.attempts == first.attempts)
    taking = untaken.values(attempts=first.attempts + 1, send_at=NOW + retry_in, repeats=repeats)
    with store.change() as change:
        if not change.execute(taking).rowcount:
            return False
        merged = update(alerts).where(alerts.c.id.in_([other.id for other in others]))
        change.execute(merged, {"send_at": None})
        return True


def note_reached(store: Store, alert: DueAlert, reached: list[str], *, is_over: bool) -> None:
    over = {"send_at": None} if is_over else {}
    with store.statement() as connection:
        connection.execute(
            update(alerts).where(alerts.c.id == alert.id), {"reached": reached, **over}
        )
