"""What operators change about a job without a deploy: its schedule, its queue, and a pause."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sqlalchemy import update

from fanfold_shared import schedules
from fanfold_shared.db.faults import again_after_deadlock
from fanfold_shared.model import actors
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.model.jobs import QUEUE_PATTERN
from fanfold_shared.model.rows import JobRow
from fanfold_shared.schedules import Cron, Schedule
from fanfold_shared.store import events, registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.scheduling.job_schedule import why_paused
from fanfold_shared.store.schema import runs

OVERRIDABLE = ("schedule", "queue", "paused")


def refuse_circle(
    name: str, upstream: Sequence[str], next_up: Callable[[str], Sequence[str]]
) -> None:
    chains, seen = [[name, each] for each in upstream], set()
    while chains:
        *_, last = chain = chains.pop()
        if last == name:
            raise UsageError(
                f"Jobs cannot follow each other in a circle: {' after '.join(chain)}. "
                "Use Delay to loop."
            )
        if last not in seen:
            seen.add(last)
            chains += ([*chain, each] for each in next_up(last))


def pause(store: Store, name: str) -> None:
    """Record the job's slots as skipped from now on. Its runs go on, and it can be triggered."""
    if not registry.settings_of(registry.require(store, name)).schedule:
        raise UsageError(f"Job {name!r} has no schedule. To pause a run, use `fanfold pause RUN`.")
    _override(store, name, paused=f"by {actors.current().name}")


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

    def next_up(each: str) -> list[str]:
        row = registry.require(store, each)
        return registry.upstream_of(row.definition | row.overrides)

    refuse_circle(name, registry.upstream_of({"schedule": spec}), next_up)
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
    _override(store, name, **dict.fromkeys(settings or (*OVERRIDABLE, "reads_window")))


@again_after_deadlock
def _override(store: Store, name: str, /, **changes: Any) -> None:
    """None takes an override away."""
    job_id, by = registry.require(store, name).id, actors.current()
    with store.change() as change:
        job = registry.lock(change, job_id)
        if events.is_repeat(change, job_id, by) or (changes.get("paused") and why_paused(job.row)):
            return
        overrides = {key: value for key, value in (job.row.overrides | changes).items() if value}
        for kind, message in _news(job.row, overrides):
            events.record(change, kind, message, job_id=job_id, by=by)
        registry.revise(change, job, job.row.definition, overrides)
        if why_paused(job.row) and "paused" not in overrides:
            registry.write(change, job_id, resumed_at=job.now, failures=0)
        if "queue" in changes:
            unstarted = update(runs).filter_by(job_id=job_id, state="waiting", started_at=None)
            change.execute(unstarted.values(queue=(job.row.definition | overrides)["queue"]))


def _news(row: JobRow, overrides: dict[str, Any]) -> Iterator[tuple[events.Kind, str]]:
    old, new = row.definition | row.overrides, row.definition | overrides
    if old["schedule"] != new["schedule"]:
        was, now = (
            schedules.in_words(it["schedule"]) if it["schedule"] else "none" for it in (old, new)
        )
        yield "rescheduled", f'Changed the schedule from "{was}" to "{now}".'
    if old["queue"] != new["queue"]:
        yield "rescheduled", f"Changed the queue from {old['queue']} to {new['queue']}."
    if "paused" in overrides and not why_paused(row):
        yield "paused", "Paused the schedule."
    elif why_paused(row) and "paused" not in overrides:
        yield "resumed", "Resumed the schedule."
