"""Creates the runs that people and applications ask for."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Insert, Table, bindparam, delete, exc, insert, select

from fanfold_shared.db.faults import again_after_deadlock
from fanfold_shared.db.urls import shown
from fanfold_shared.model import actors, limits, tracing
from fanfold_shared.model.actors import Actor
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import JobRow, RunRow
from fanfold_shared.schedules import slots
from fanfold_shared.schedules.options import length_of
from fanfold_shared.schedules.slots import When
from fanfold_shared.store import registry
from fanfold_shared.store.core import WAKE, Store
from fanfold_shared.store.scheduling import backlog, job_schedule, named_slots, windows
from fanfold_shared.store.scheduling.windows import Span
from fanfold_shared.store.schema import keys, runs
from fanfold_shared.store.work import chunks, settle

log = logging.getLogger("fanfold")
REQUEST_KEY = "request:"  # starts the key of a run that was asked for over HTTP without one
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
    code: job_schedule.Code | None = None
    by: Actor = field(default_factory=actors.current)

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


class Placed(NamedTuple):
    run: RunRow
    notice: str | None = None  # why no run was started, if an earlier one has the caller's key


def trigger(store: Store, job: JobRow, request: Request) -> int:
    return place(store, job, request).run.id


@again_after_deadlock
def place(store: Store, job: JobRow, request: Request) -> Placed:
    """`job` is a row from `registry.find`."""
    if request.key is None and request.by.request:  # a backfill is one request for many slots
        slot = f" {request.slot}" if request.slot else ""
        request = replace(request, key=f"{REQUEST_KEY}{request.by.request}{slot}")
    values = values_for(store, job, request)
    with store.change() as change:
        # A slot is the ticker's business too. A key is not, and its insert may have to wait for a
        # caller's open transaction, which must not happen with the job locked.
        if request.slot is not None:
            job = registry.lock(change, job.id).row
            values |= _window(change.connection, job, request, values, is_locked=True)
        run, notice = _add(
            change.connection, job, request, values, lambda query: change.execute(query).first()
        )
        is_covered = run.window_start == run.window_end < run.scheduled_for
        if is_covered and request.origin == "slot" and registry.settings_of(job).reads_window:
            log.warning("The window of run %d is empty, since another run has that time", run.id)
        # If the job is busy, the sweeper or the next run to end starts this one.
        locked = registry.try_lock(change, job.id)
        if locked:
            settle.admit(change, locked)
        if not locked or values["start_at"] > locked.now:
            change.notifications.add(WAKE)
        return Placed(run, notice)


def trigger_within(store: Store, connection: Connection, job: JobRow, request: Request) -> Placed:
    """Add the run in a caller's transaction, and lock nothing. The sweeper finds it afterwards."""
    values = values_for(store, job, request)
    if request.slot is not None and job.next_slot and values["scheduled_for"] >= job.next_slot:
        raise UsageError(
            "With db=, slot= must be one that has passed: an open transaction that holds a coming "
            "slot would hold up the ticker."
        )
    if request.slot is not None:
        # On SQLite the caller may be the one writer, whose own runs only it can see.
        with nullcontext(connection) if store.database.is_sqlite else store.reading() as reading:
            values |= _window(reading, job, request, values, is_locked=False)

    def first(query: Any) -> RunRow | None:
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


def values_for(store: Store, job: JobRow, request: Request) -> dict[str, Any]:
    zone = job_schedule.zone_of(job)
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
        triggered_by=request.by.name,
        triggered_via=request.by.via,
        note=request.by.note,
        home=request.home,
        row_limit=request.row_limit,
        start_at=start_at,
        wake_at=start_at,
    )
    if request.slot is not None:
        values |= _slot_values(store, job, request, request.slot)
        in_code = (request.code or {}).get(job.name)
        if in_code is None or in_code.waits_for_writers:
            start_at = windows.earliest_start(registry.settings_of(job), start_at, values["slot"])
            values |= {"start_at": start_at, "wake_at": start_at}
    return values


def _slot_values(store: Store, job: JobRow, request: Request, when: When) -> dict[str, Any]:
    slot = named_slots.find(store, job, when, request.code, rerun=request.rerun)
    # A backfill's plan has looked already.
    is_checked = request.rerun or request.origin == "backfill"
    if not is_checked and (other := slot.stand_in()) and not _has_key(store, job, request.key):
        _refuse_used(job, slot.period.end, other)
    times = {"scheduled_for": slot.period.end, "slot": slot.period.end, **slot.period.as_columns()}
    return {"origin": request.origin, "zone": str(slot.zone), **times}


def _window(
    connection: Connection, job: JobRow, request: Request, run: dict[str, Any], is_locked: bool
) -> dict[str, datetime]:
    """A rerun keeps its slot's whole period."""
    if request.rerun:
        return {}
    period = Span(run["window_start"], run["window_end"])
    return named_slots.window(connection, job, period, is_locked).as_columns()


def _has_key(store: Store, job: JobRow, key: str | None) -> bool:
    if key is None:
        return False
    with store.reading() as connection:
        return connection.execute(_RUN.filter_by(job_id=job.id, key=key)).first() is not None


def _add(
    connection: Connection,
    job: JobRow,
    request: Request,
    values: dict[str, Any],
    first: Callable[[Any], Any],
) -> Placed:
    """Insert the run, or find the one with its key. A lost race goes round again."""
    of_job = _RUN.where(runs.c.job_id == job.id)
    while True:
        if same := _with_key(job, request, values, first):
            return same
        if slot := values.get("slot"):
            earlier = first(of_job.where(runs.c.slot == slot))
            if not request.rerun:
                _refuse_used(job, slot, earlier)
            elif earlier:
                values = values | {"slot": None}
                if earlier.window_start < earlier.window_end:
                    values |= Span(earlier.window_start, earlier.window_end).as_columns()
        key = {"job_id": job.id, "key": request.key}
        if request.key is not None and not _insert_unless_taken(connection, keys, key):
            if same := _with_key(job, request, values, first):
                return same
            raise UsageError(f"The run with the key {request.key!r} has been deleted.")
        if run_id := _insert_unless_taken(connection, runs, values):
            if span := tracing.current():
                chunks.add(connection, run_id, tracing.SCOPE, span)
            return Placed(connection.execute(_BY_ID, {"run": run_id}).one())
        connection.execute(delete(keys).filter_by(**key))


def _with_key(
    job: JobRow, request: Request, values: dict[str, Any], first: Callable[[Any], Any]
) -> Placed | None:
    """Other params are no error, since a default such as the time of day differs at each try."""
    if request.key is None:
        return None
    same = first(_RUN.filter_by(job_id=job.id, key=request.key).add_columns(runs.c.params))
    if same is None or request.key.startswith(REQUEST_KEY):
        return same and Placed(same)
    notice = f"No run was started: run {same.id} has the key {request.key!r} already"
    if json.loads(same.params) != json.loads(request.params):
        other = "other params"
    elif request.slot is not None and same.scheduled_for != values["scheduled_for"]:
        other = "another slot"
    else:
        return Placed(same, f"{notice}.")
    notice += f", with {other}. A new run needs a new key."
    log.warning("%s", notice)
    return Placed(same, notice)


def _refuse_used(job: JobRow, slot: datetime, earlier: RunRow | None) -> None:
    this = f"The slot {slot.astimezone(job_schedule.zone_of(job))} of job {job.name!r}"
    cure = "To run all of it again, pass rerun=True (--rerun)."
    if earlier:
        if earlier.state in ("failed", "cancelled"):
            cure = f"`fanfold retry {earlier.id}` does what is left. {cure}"
        raise UsageError(f"{this} has run {earlier.id}, whose state is {earlier.state}. {cure}")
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
