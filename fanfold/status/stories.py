"""What happened to a run or a job: the stored events, merged with what runs' own rows tell."""

import heapq
import re
from itertools import islice

from fanfold.status.fleet_state import FleetState, read_fleet
from fanfold.status.models import PAGE, Event, Page, check_id, rows_to_read, to_datetime
from fanfold_shared.model import limits
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import RunRow
from fanfold_shared.schedules.zones import find_zone
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.events import Kind
from fanfold_shared.store.reports import events
from fanfold_shared.store.work import settle

_NEWEST = 2**63 - 1
_LOSSES, _LOSS_SECONDS = 10, 7 * 86_400


def run_events(
    store: Store, run_id: int, after: int | None = None, limit: int = PAGE
) -> Page[Event]:
    """Newest first."""
    check_id(after)
    with read_fleet(store) as fleet:
        return story(fleet, fleet.run(run_id), after, limit)


def story(
    fleet: FleetState, run: RunRow, after: int | None = None, limit: int = PAGE
) -> Page[Event]:
    """`limit` counts the stored events. The run's trigger, start and end come with them."""
    # A later page reads the last event of the page before it too, to know where that one ended.
    before, most = (after + 1, rows_to_read(limit) + 1) if after else (_NEWEST, rows_to_read(limit))
    rows = events.of_run(fleet.connection, run.id, min(before, _NEWEST), most)
    upto = rows.pop(0).created_at if after and rows else float("inf")
    last = rows[limit - 1] if len(rows) > limit else None
    is_cancel_told = bool(after) or any(row.kind == "cancelled" for row in rows)
    own = [
        event
        for at, event in _told_by_row(fleet, run, is_cancel_told)
        if (last.created_at if last else 0) <= at < upto
    ]
    # A resume and the start that it allows have one time, so the row's own events win a tie.
    merged = heapq.merge(own, map(_event, rows[:limit]), key=lambda it: it.at, reverse=True)
    return Page(items=list(merged), next=last.id if last else None)


def _told_by_row(fleet: FleetState, run: RunRow, is_cancel_told: bool) -> list[tuple[float, Event]]:
    def told(at: float, kind: Kind, message: str) -> tuple[float, Event]:
        return at, Event(at=to_datetime(at), kind=kind, message=message, run_id=run.id)

    found = [(run.created_at, _trigger(run))]
    if run.started_at:
        found.append(told(run.started_at, "started", "Started."))
    if run.ended_at and not (run.state == "cancelled" and is_cancel_told):
        cause = run.error or run.reason or ""
        if run.state == "failed" and not run.error:
            cause = settle.last_error(fleet.connection, run.id)
        ending = "" if run.state == "skipped" else f"{run.state.capitalize()}. "  # its reason says
        message = ending + cause.partition("\n\n")[0]
        kind: Kind = run.state  # type: ignore[assignment]
        found.append(told(run.ended_at, kind, message.strip()))
    return found[::-1]


def _trigger(run: RunRow) -> Event:
    slot = f"{run.scheduled_for.astimezone(find_zone(run.zone)):%Y-%m-%d %H:%M:%S %Z}"
    messages = {
        "manual": "Triggered.",
        "slot": f"Triggered for the slot {slot}.",
        "backfill": f"Triggered by a backfill, for the slot {slot}.",
        "schedule": f"Came due on its schedule, for the slot {slot}.",
    }
    return Event(
        at=to_datetime(run.created_at),
        kind="triggered",
        message=messages[run.origin],
        run_id=run.id,
        by=run.triggered_by,
        via=run.triggered_via,
        note=run.note,
    )


def _event(row: events.EventRow) -> Event:
    same = {name: getattr(row, name) for name in ("kind", "message", "run_id", "via", "note")}
    return Event(at=to_datetime(row.created_at), by=row.actor, **same)


def job_events(store: Store, name: str, after: str | None = None, limit: int = PAGE) -> Page[Event]:
    """What people did to the job and its runs, newest first."""
    job_id, most = registry.require(store, limits.storable(name, 1_000)).id, rows_to_read(limit)
    if after and not re.fullmatch(r"[0-9]{1,18}-[0-9]{1,18}", after):
        raise UsageError(f"after={after!r:.60} is not the `next` of an earlier answer.")
    # A page ends at one place among the events, and at another among the runs. 0 is the start.
    places = [int(each) for each in (after or "0-0").split("-")]
    with store.reading() as connection:
        stored = events.of_job(connection, job_id, places[0] or _NEWEST, most)
        triggered = events.triggered(connection, job_id, places[1] or _NEWEST, most)
    merged = heapq.merge(
        ((0, row.id, _event(row)) for row in stored),
        ((1, run.id, _trigger(run)) for run in triggered),
        key=lambda each: each[2].at,
        reverse=True,
    )
    items = []
    for source, row_id, event in islice(merged, limit):
        places[source] = row_id
        items.append(event)
    has_more = len(stored) + len(triggered) > limit
    return Page(items=items, next="-".join(map(str, places)) if has_more else None)


def losses(fleet: FleetState) -> list[Event]:
    """The processes that died or froze lately, newest first."""
    since = fleet.now - _LOSS_SECONDS
    return list(map(_event, events.of_fleet(fleet.connection, fleet.namespace, since, _LOSSES)))
