"""A job's schedule as it stands, and what operators do to it without a deploy."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import islice
from typing import Any

from sqlalchemy import update

from fanfold_shared import schedules
from fanfold_shared.db.faults import again_after_deadlock
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.model.jobs import QUEUE_PATTERN, Job
from fanfold_shared.model.rows import JobRow
from fanfold_shared.schedules import After, Cron, Delay, Every, Schedule, Timetable
from fanfold_shared.schedules.slots import TICK, slots_after
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.schema import runs

OVERRIDABLE = ("schedule", "queue", "paused")
Code = Mapping[str, Job]


def schedule_of(row: JobRow, code: Code | None = None) -> Schedule | None:
    """None if the job has no schedule, or one that needs code which is not at hand."""
    spec = registry.settings_of(row).schedule
    if spec is None or spec["kind"] != "custom":
        return schedules.from_spec(spec) if spec else None
    own: Schedule | None = code[row.name].options.schedule if code and row.name in code else None
    return None if isinstance(own, Delay | After) else own


def zone_of(row: JobRow) -> tzinfo:
    return schedules.zone_of(registry.settings_of(row).schedule or {})


def in_words(row: JobRow) -> str:
    spec = registry.settings_of(row).schedule
    return schedules.in_words(spec) if spec else "only when triggered"


def why_paused(row: JobRow) -> str | None:
    """Such as "by an operator" or "after 3 failed runs"."""
    why: str | None = row.overrides.get("paused")
    return why


def next_firings(
    row: JobRow, now: float, count: int = 5, code: Code | None = None
) -> list[datetime]:
    """The job's coming slots in its zone, as far as they are known. A paused job has none."""
    if why_paused(row) or row.absent_since:
        return []
    zone = zone_of(row)
    coming = _coming(row, schedule_of(row, code), datetime.fromtimestamp(now, UTC))
    return [slot.astimezone(zone) for slot in islice(coming, count)]


def slots_from(row: JobRow, schedule: Timetable, start: datetime) -> Iterator[datetime]:
    """The job's slots at or after `start`, in UTC, be they past or to come."""
    if not isinstance(schedule, Every):
        return slots_after(schedule, start - TICK)
    # A fixed rate has the phase of the moment at which a ticker first saw it.
    is_followed = row.followed == registry.settings_of(row).schedule
    anchor = row.next_slot if is_followed and row.next_slot else start
    period = timedelta(seconds=schedule.period)
    return slots_after(schedule, start + (anchor - start) % period - period)


def head_of(store: Store, row: JobRow) -> JobRow:
    """The job whose slots this one has: itself, or the first in its chain of After."""
    seen = {row.name}
    while row.follows and row.follows not in seen and (up := registry.find(store, row.follows)):
        seen.add(up.name)
        row = up
    return row


def _coming(row: JobRow, schedule: Schedule | None, now: datetime) -> Iterator[datetime]:
    is_followed = row.followed == registry.settings_of(row).schedule
    if isinstance(schedule, Every):
        first = row.next_slot if is_followed and row.next_slot else schedule.first(now)
        yield from slots_from(row, schedule, max(first, now))
    elif schedule is not None and not isinstance(schedule, Delay | After):
        yield from slots_after(schedule, now)
    elif is_followed and row.next_slot:
        yield row.next_slot


def refuse_circle(name: str, upstream: str | None, next_up: Callable[[str], str | None]) -> None:
    chain = [name]
    while upstream and upstream not in chain:
        chain.append(upstream)
        upstream = next_up(upstream)
    if upstream == name:
        circle = " after ".join([*chain, name])
        raise UsageError(f"Jobs cannot follow each other in a circle: {circle}. Use Delay to loop.")


def pause(store: Store, name: str) -> None:
    """JobRow the job's slots as skipped from now on. Its runs go on, and it can be triggered."""
    if not registry.settings_of(registry.require(store, name)).schedule:
        raise UsageError(f"Job {name!r} has no schedule. To pause a run, use `fanfold pause RUN`.")
    _override(store, name, paused="by an operator")


def resume(store: Store, name: str) -> None:
    reset(store, name, "paused")


def parse_for(
    row: JobRow, text: str, tz: str | None = None, dialect: str | None = None
) -> Schedule:
    """A schedule as typed. A cron expression keeps the job's listed holidays, and its zone."""
    schedule = schedules.parse(text, tz, dialect)
    if not isinstance(schedule, Cron):
        return schedule
    before = registry.settings_of(row).schedule or {}
    return Cron(text, tz or before.get("tz"), dialect, before.get("skip"))


def set_schedule(store: Store, name: str, schedule: Schedule) -> None:
    spec = schedules.to_spec(schedule)
    if spec["kind"] == "custom":
        raise UsageError("A schedule that needs code cannot be an override. Put it in @app.job.")
    upstream = registry.upstream_of({"schedule": spec})
    refuse_circle(name, upstream, lambda each: registry.require(store, each).follows)
    _override(store, name, schedule=spec)


def set_queue(store: Store, name: str, queue: str) -> None:
    """Runs that have started stay on the queue that they have."""
    check_queue(queue)
    _override(store, name, queue=queue)


def check_queue(queue: str) -> None:
    if not re.fullmatch(QUEUE_PATTERN, queue):
        raise UsageError(f"A queue's name is 1 to 64 letters, digits, _ . or -, not {queue!r}.")


def reset(store: Store, name: str, *settings: str) -> None:
    """Go back to what the code says of these settings, or of all."""
    for setting in set(settings) - set(OVERRIDABLE):
        raise unknown("override", setting, OVERRIDABLE)
    _override(store, name, **dict.fromkeys(settings or OVERRIDABLE))


@again_after_deadlock
def _override(store: Store, name: str, /, **changes: Any) -> None:
    """None takes an override away."""
    job_id = registry.require(store, name).id
    with store.change() as change:
        job = registry.lock(change, job_id)
        overrides = {key: value for key, value in (job.row.overrides | changes).items() if value}
        registry.revise(change, job, job.row.definition, overrides)
        if why_paused(job.row) and "paused" not in overrides:
            registry.write(change, job_id, resumed_at=job.now, failures=0)
        if "queue" in changes:
            unstarted = update(runs).filter_by(job_id=job_id, state="waiting", started_at=None)
            change.execute(unstarted.values(queue=(job.row.definition | overrides)["queue"]))
