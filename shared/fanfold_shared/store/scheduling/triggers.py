"""Creates the runs that people and applications ask for."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import islice, takewhile
from typing import Any

from sqlalchemy import Connection, Insert, Table, bindparam, delete, exc, insert, select

from fanfold_shared.db.engines import shown
from fanfold_shared.db.faults import again_after_deadlock
from fanfold_shared.model import limits
from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules import After, Cron, Delay, slots
from fanfold_shared.schedules.options import length_of
from fanfold_shared.schedules.slots import When
from fanfold_shared.store import registry
from fanfold_shared.store.core import WAKE, Record, Store
from fanfold_shared.store.scheduling import backlog, periods, timetable
from fanfold_shared.store.schema import keys, runs
from fanfold_shared.store.work import settle

log = logging.getLogger("fanfold")
_RUN = select(
    *runs.c[
        "id", "token", "state", "reason", "slots", "scheduled_for", "window_start", "window_end"
    ]
)
_BY_ID = _RUN.where(runs.c.id == bindparam("run"))


@dataclass(frozen=True)
class Request:
    """What a caller asks of a run."""

    params: str = "{}"
    key: str | None = None
    home: str | None = None
    row_limit: int | None = None
    at: When | timedelta | None = None
    slot: When | None = None
    rerun: bool = False
    origin: str = "slot"  # if it has one
    code: timetable.Code | None = None

    def __post_init__(self) -> None:
        key, limit = self.key, self.row_limit
        if key is not None and not (
            isinstance(key, str)
            and 0 < len(key) <= limits.NAME_CHARACTERS
            and key.isprintable()
            and key == key.rstrip()  # MySQL would take "a" and "a " for one key
        ):
            raise UsageError(
                f"key= must be 1 to {limits.NAME_CHARACTERS} printable characters with no space at "
                f"the end, not {key!r:.60}. Pass a hash of anything longer."
            )
        if limit is not None and (type(limit) is not int or not 0 < limit < 2**63):
            raise UsageError(f"limit= must be a whole number of rows from 1, not {limit!r}.")
        if self.rerun and self.slot is None:
            raise UsageError("rerun=True needs the slot= to run again.")


@again_after_deadlock
def trigger(store: Store, job: Record, request: Request) -> int:
    """`job` is a row from `catalog.find`."""
    values = _values(store, job, request)
    with store.change() as change:
        # A slot is the ticker's business too. A key is not, and its insert may have to wait for a
        # caller's open transaction, which must not happen with the job locked.
        if request.slot is not None:
            registry.lock(change, job.id)
        run = _add(
            change.connection, job, request, values, lambda query: change.execute(query).first()
        )
        # If the job is busy, the sweeper or the next run to end starts this one.
        locked = registry.try_lock(change, job.id)
        if locked:
            settle.admit(change, locked)
        if not locked or values["start_at"] > locked.now:
            change.nudges.add(WAKE)
        return int(run.id)


def trigger_within(store: Store, connection: Connection, job: Record, request: Request) -> Record:
    """Add the run in a caller's transaction, and lock nothing. The sweeper finds it afterwards."""
    values = _values(store, job, request)
    if request.slot is not None and job.next_slot and values["scheduled_for"] >= job.next_slot:
        raise UsageError(
            "With db=, slot= must be one that has passed: an open transaction that holds a coming "
            "slot would hold up the ticker."
        )

    def first(query: Any) -> Record | None:
        # The caller's snapshot may be too old for others' runs, and only it can see its own.
        with store.reading() as own:
            return own.execute(query).first() or connection.execute(query).first()

    return _add(connection, job, request, values, first)


def check_database(store: Store, connection: Connection) -> None:
    theirs, ours = connection.engine.url, store.database.url
    name = os.path.abspath(theirs.database or "") if store.database.is_sqlite else theirs.database
    kinds = {url.get_backend_name().replace("mariadb", "mysql") for url in (theirs, ours)}
    if len(kinds) > 1 or name != ours.database:
        raise UsageError(
            f"db= is a transaction on {shown(theirs)}, and cannot hold a run, which is stored in "
            f"{shown(ours)}. Trigger after the commit, with a key= to make repeating it safe."
        )


def _values(store: Store, job: Record, request: Request) -> dict[str, Any]:
    zone = timetable.zone_of(job)
    start_at = job.now
    if isinstance(request.at, timedelta):
        start_at += length_of(request.at, "at=", allow_zero=True)
    elif request.at is not None:
        start_at = slots.start_of(slots.read_when(request.at, zone, "at="), zone).timestamp()
    values = backlog.new_run(
        store.namespace,
        job.id,
        job.now,
        queue=registry.settings_of(job).queue,
        zone=str(zone),
        params=request.params,
        key=request.key,
        home=request.home,
        row_limit=request.row_limit,
        start_at=start_at,
        wake_at=start_at,
    )
    if request.slot is not None:
        values |= _slot_values(store, job, request, request.slot)
    return values


def _slot_values(store: Store, job: Record, request: Request, when: When) -> dict[str, Any]:
    head = timetable.head_of(store, job)
    schedule, zone = timetable.schedule_of(head, request.code), timetable.zone_of(head)
    given = slots.read_when(when, zone, "slot=")
    slot, last = slots.start_of(given, zone), slots.end_of(given, zone)
    if schedule is not None and not isinstance(schedule, Delay | After):
        near = timetable.slots_from(head, schedule, slot)
        inside = list(islice(takewhile(lambda each: each <= last, near), 2))
        if len(inside) == 1:
            slot = inside[0]
            if not request.rerun and request.origin != "backfill":  # whose plan has looked
                other = periods.stand_ins(store, job, head, schedule, inside).get(slot)
                if other and not _has_key(store, job, request.key):
                    _refuse_used(job, slot, other)
        elif not isinstance(given, datetime):
            raise UsageError(
                f"Job {job.name!r} has {'several slots' if inside else 'no slot'} on {given}: it "
                f"fires {timetable.in_words(head)}. Give slot= a time too, or use a backfill."
            )
        elif isinstance(schedule, Cron):
            log.warning(
                "%s is not a slot of job %r, which fires %s. This run comes on top of those.",
                slot.astimezone(zone),
                job.name,
                timetable.in_words(head),
            )
    start = slots.slot_before(schedule, slot) or slot
    return {
        "origin": request.origin,
        "zone": str(zone),
        "scheduled_for": slot,
        "slot": slot,
        "window_start": start.astimezone(UTC),
        "window_end": slot,
    }


def _has_key(store: Store, job: Record, key: str | None) -> bool:
    if key is None:
        return False
    with store.reading() as connection:
        return connection.execute(_RUN.filter_by(job_id=job.id, key=key)).first() is not None


def _add(
    connection: Connection,
    job: Record,
    request: Request,
    values: dict[str, Any],
    first: Callable[[Any], Record | None],
) -> Record:
    """Insert the run, or find the one with its key. A lost race goes round again."""
    of_job = _RUN.where(runs.c.job_id == job.id)
    while True:
        if request.key is not None and (same := first(of_job.where(runs.c.key == request.key))):
            return same
        if slot := values.get("slot"):
            user = first(of_job.where(runs.c.slot == slot))
            if not request.rerun:
                _refuse_used(job, slot, user)
            elif user:
                window = {"window_start": user.window_start, "window_end": user.window_end}
                values = values | window | {"slot": None}
        key = {"job_id": job.id, "key": request.key}
        if request.key is not None and not _insert_unless_taken(connection, keys, key):
            if same := first(of_job.where(runs.c.key == request.key)):
                return same
            raise UsageError(f"The run with the key {request.key!r} has been deleted.")
        if run_id := _insert_unless_taken(connection, runs, values):
            return connection.execute(_BY_ID, {"run": run_id}).one()
        connection.execute(delete(keys).filter_by(**key))


def _refuse_used(job: Record, slot: datetime, user: Record | None) -> None:
    this = f"The slot {slot.astimezone(timetable.zone_of(job))} of job {job.name!r}"
    cure = "To run all of it again, pass rerun=True (--rerun)."
    if user:
        if user.state in ("failed", "cancelled"):
            cure = f"`fanfold retry {user.id}` does what is left. {cure}"
        raise UsageError(f"{this} has run {user.id}, whose state is {user.state}. {cure}")
    if job.forgotten_upto and slot <= job.forgotten_upto:
        raise UsageError(f"{this} is older than the job's history, so it may have run. {cure}")


@cache
def _insert_or_nothing(table: Table) -> Insert:
    from sqlalchemy.dialects.postgresql import insert as postgres_insert

    return postgres_insert(table).on_conflict_do_nothing().returning(table.c[0])


def _insert_unless_taken(connection: Connection, table: Table, row: dict[str, Any]) -> int | None:
    """The first column of the new row, or None if another row has its unique values."""
    if connection.dialect.name == "postgresql":  # where an error would spoil the transaction
        return connection.execute(_insert_or_nothing(table), row).scalar()
    try:
        inserted: Any = connection.execute(insert(table), row).inserted_primary_key
    except exc.IntegrityError:
        if table is runs and not row.get("slot"):
            raise
        return None
    return int(inserted[0])
