"""The jobs table: what the fleet's code defines, and what operators have overridden."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, exc, func, insert, inspect, select, update

from fanfold_shared.db.clock import NOW
from fanfold_shared.db.faults import again_after_disconnect
from fanfold_shared.model.errors import unknown
from fanfold_shared.model.job_settings import JobSettings
from fanfold_shared.model.rows import JobRow, StoredSettings
from fanfold_shared.store.core import LEASE_SECONDS, WAKE, Change, Store
from fanfold_shared.store.schema import jobs

Definitions = Mapping[str, dict[str, Any]]

_LOCK = select(jobs, NOW.label("now")).where(jobs.c.id == bindparam("id")).with_for_update()
# The server ends the transaction if its process is suspended in it, so that the job goes on.
_LOCK_ON_POSTGRES = _LOCK.add_columns(
    func.set_config(
        "idle_in_transaction_session_timeout", bindparam("idle", f"{LEASE_SECONDS:g}s"), True
    )
)
_TRY_LOCK = _LOCK.with_for_update(skip_locked=True)
_TRY_LOCK_ON_POSTGRES = _LOCK_ON_POSTGRES.with_for_update(skip_locked=True)
_BY_NAME = select(jobs, NOW.label("now")).where(
    jobs.c.namespace == bindparam("namespace"), jobs.c.name == bindparam("name")
)
_UPDATE = update(jobs).where(jobs.c.id == bindparam("job"))
# A process registers its jobs just before it joins, and only then do they count as present.
_JOINING_SECONDS = 0.5
SEVERAL = "*"  # in `follows`, for a job that is After more than one


class LockedJob(NamedTuple):
    id: int
    name: str
    settings: JobSettings
    now: float
    row: JobRow


def settings_of(row: StoredSettings) -> JobSettings:
    return JobSettings.of(row.definition, row.overrides)


def locked(row: JobRow) -> LockedJob:
    return LockedJob(row.id, row.name, settings_of(row), row.now, row)


def lock(change: Change, job_id: int) -> LockedJob:
    query = _LOCK_ON_POSTGRES if change.store.database.is_postgres else _LOCK
    return locked(change.execute(query, {"id": job_id}).one())


def try_lock(change: Change, job_id: int) -> LockedJob | None:
    """For the leader, whom one frozen process must not keep from all other jobs."""
    query = _TRY_LOCK_ON_POSTGRES if change.store.database.is_postgres else _TRY_LOCK
    row = change.execute(query, {"id": job_id}).first()
    return locked(row) if row else None


def write(change: Change, job_id: int, **values: Any) -> None:
    change.execute(_UPDATE, {"job": job_id, **values})


def upstream_of(settings: Mapping[str, Any]) -> list[str]:
    """The jobs that these settings' schedule is After. The first gives it its slots."""
    spec = settings["schedule"] or {}
    return [spec["job"], *spec.get("others", ())] if "job" in spec else []


def leading(connection: Connection, job: JobRow) -> JobRow | None:
    names = upstream_of(job.definition | job.overrides)
    return read(connection, job.namespace, names[0]) if names else None


def _follows(settings: Mapping[str, Any]) -> str | None:
    names = upstream_of(settings)
    return SEVERAL if len(names) > 1 else next(iter(names), None)


def revise(
    change: Change, job: LockedJob, definition: dict[str, Any], overrides: dict[str, Any]
) -> None:
    """Store the job's settings, and have a ticker look at them."""
    follows = _follows(definition | overrides)
    write(change, job.id, definition=definition, overrides=overrides, follows=follows, due_at=0)
    change.notifications.add(WAKE)


def note_reads_window(store: Store, job_id: int) -> None:
    """Tell all processes of a job whose code hides that it reads `ctx.window`."""
    with store.change() as change:
        write(change, job_id, overrides=lock(change, job_id).row.overrides | {"reads_window": True})


def register(store: Store, definitions: Definitions) -> None:
    """Make the stored definitions match these, which are those of a process's code."""
    while True:
        try:
            with store.change() as change:
                stored = _stored(change.connection, store.namespace, definitions)
                new = definitions.keys() - stored.keys()
                add(change.connection, store.namespace, {name: definitions[name] for name in new})
                for name, row in sorted(stored.items()):
                    if row.definition != definitions[name]:
                        job = lock(change, row.id)
                        revise(change, job, definitions[name], job.row.overrides)
                    if row.absent_since:
                        write(change, row.id, due_at=lock(change, row.id).now + _JOINING_SECONDS)
                change.notifications.add(WAKE)
            return
        except exc.IntegrityError:
            continue  # another process added the same job first


def add(connection: Connection, namespace: str, definitions: Definitions) -> None:
    common = {"namespace": namespace, "overrides": {}, "due_at": 0}
    rows = [
        common | {"name": name, "definition": definition, "follows": _follows(definition)}
        for name, definition in sorted(definitions.items())
    ]
    if rows:
        connection.execute(insert(jobs), rows)


def differing(store: Store, definitions: Definitions) -> Definitions:
    """Those of the definitions for which another is stored."""
    with store.reading() as connection:
        stored = _stored(connection, store.namespace, definitions)
    return {
        name: definitions[name]
        for name, row in stored.items()
        if row.definition != definitions[name]
    }


def _stored(connection: Connection, namespace: str, names: Iterable[str]) -> dict[str, JobRow]:
    wanted = set(names)
    query = select(jobs.c.id, jobs.c.name, jobs.c.definition, jobs.c.absent_since).where(
        jobs.c.namespace == namespace
    )
    if len(wanted) == 1:
        query = query.where(jobs.c.name.in_(wanted))
    return {row.name: row for row in connection.execute(query) if row.name in wanted}


def is_set_up(store: Store) -> bool:
    """Whether Fanfold's tables exist. Unlike any other use of the store, this creates none."""
    with store.database.reading() as connection:
        return inspect(connection).has_table(jobs.name)


def read(connection: Connection, namespace: str, name: str) -> JobRow | None:
    return connection.execute(_BY_NAME, {"namespace": namespace, "name": name}).first()


@again_after_disconnect
def find(store: Store, name: str) -> JobRow | None:
    with store.reading() as connection:
        return read(connection, store.namespace, name)


def listed(store: Store) -> list[JobRow]:
    query = select(jobs).where(jobs.c.namespace == store.namespace).order_by(jobs.c.name)
    with store.reading() as connection:
        return list(connection.execute(query))


def names(store: Store) -> list[str]:
    query = select(jobs.c.name).where(jobs.c.namespace == store.namespace)
    with store.reading() as connection:
        return list(connection.scalars(query))


def require(store: Store, name: str, also_known: Iterable[str] = ()) -> JobRow:
    if row := find(store, name):
        return row
    raise unknown("job", name, [*names(store), *also_known])
