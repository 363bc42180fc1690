"""Commands that show and change schedules."""

import json
import sys
from datetime import datetime
from typing import Annotated, Any

import typer

from fanfold import status
from fanfold.app import App
from fanfold.cli.console import output, plain
from fanfold.cli.options import (
    AppOption,
    JsonOption,
    NoteOption,
    ParamOption,
    load_app_or_tables,
    parse_params,
)
from fanfold.cli.runs import warn_of_missing_roles
from fanfold.run import Run
from fanfold_shared import schedules
from fanfold_shared.model import actors
from fanfold_shared.model.error_text import in_words, without_passwords
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import params_as_json
from fanfold_shared.model.rows import JobRow
from fanfold_shared.store import registry
from fanfold_shared.store.scheduling import backfill as backfills
from fanfold_shared.store.scheduling import job_schedule, overrides, triggers

commands = typer.Typer()

_EVENTS = 5
_NEW_HELP = 'Override it: "0 2 * * *", "@daily", "every 5m", "delay 30s" or "after JOB".'
_WHEN_HELP = "2030-01-31, or 2030-01-31T02:00, in the schedule's zone."


@commands.command()
def schedule(
    job: Annotated[str | None, typer.Argument(help="Without one, list every schedule.")] = None,
    app: AppOption = None,
    new: Annotated[str | None, typer.Option("--set", metavar="SCHEDULE", help=_NEW_HELP)] = None,
    tz: Annotated[str | None, typer.Option(help="For --set. Default: the zone it has.")] = None,
    dialect: Annotated[str | None, typer.Option(help="For --set: spring or quartz.")] = None,
    queue: Annotated[str | None, typer.Option(help="Override the job's queue.")] = None,
    pause: Annotated[bool, typer.Option("--pause", help="Skip its slots from now on.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="End a pause.")] = False,
    reset: Annotated[bool, typer.Option("--reset", help="Drop every override.")] = False,
    note: NoteOption = None,
    count: Annotated[int, typer.Option("--next", min=1, max=1000, help="Firings to show.")] = 5,
    as_json: JsonOption = False,
) -> None:
    """Show when jobs fire, or change a job's schedule or queue without a deploy."""
    if new is None and (tz or dialect):
        raise UsageError("--tz and --dialect go with --set.")
    if pause and resume:
        raise UsageError("Choose one of --pause and --resume.")
    if job is None and (new is not None or queue is not None or pause or resume or reset):
        raise UsageError("Name the job to change, as in: fanfold schedule JOB --pause")
    loaded = load_app_or_tables(app)
    store = loaded.store
    if job is None:
        _list(loaded, count, as_json)
        return
    row = loaded.job_row(job)
    if queue is not None:
        overrides.check_queue(queue)  # before anything has changed
    with actors.noting(note):
        if new is not None:
            overrides.set_schedule(store, job, overrides.parse_for(row, new, tz, dialect))
        if reset:
            overrides.reset(
                store, job, *{*overrides.OVERRIDABLE} - ({"schedule"} if new else set())
            )
        if queue is not None:
            overrides.set_queue(store, job, queue)
        if pause or resume:
            (overrides.pause if pause else overrides.resume)(store, job)
    row = loaded.job_row(job)
    facts = _facts(loaded, row, row.now, count)
    output.out(json.dumps(facts, indent=2) if as_json else "\n".join(map(plain, _lines(facts))))
    for event in () if as_json else status.job_events(store, job, limit=_EVENTS).items:
        run = f"Run {event.run_id}: " if event.run_id else ""
        output.out(plain(f"{event.at:%Y-%m-%d %H:%M:%S %Z}  {run}{event}"))


def _list(app: App, count: int, as_json: bool) -> None:
    unstored = app.deployment.jobs.keys() - set(registry.names(app.store))
    registry.register(app.store, {name: app.get_job(name).definition() for name in unstored})
    now = app.store.now()
    rows = [
        row
        for row in registry.listed(app.store)
        if row.definition["schedule"] or row.overrides.keys() & overrides.OVERRIDABLE
    ]
    listed = [_facts(app, row, now, count if as_json else 1) for row in rows]
    if as_json:
        output.out(json.dumps(listed, indent=2))
    elif not listed:
        output.out('No job has a schedule. Give one schedule=Cron("0 2 * * *") in its @app.job.')
    else:
        width = max(len(facts["job"]) for facts in listed)
        for facts in listed:
            overridden = " and ".join(facts["in_code"])
            notes = [f"next {_shown(slot)}" for slot in facts["next"]] + _troubles(facts)
            notes += [f"override of its {overridden}"] * bool(overridden)
            output.out(plain(f"{facts['job']:{width}}  {'; '.join([facts['schedule'], *notes])}"))


def _facts(app: App, row: JobRow, now: float, count: int) -> dict[str, Any]:
    """What `fanfold schedule --json` prints for one job. The text is made from it too."""
    own = row.definition["schedule"]
    in_code = {
        "schedule": schedules.in_words(own) if own else "none",
        "queue": row.definition["queue"],
    }
    try:
        problem = row.problem
        coming = job_schedule.next_firings(row, now, count, app.deployment.jobs)
    except Exception as error:  # a custom schedule's next_after may raise anything
        problem, coming = in_words(error), []
    return {
        "job": row.name,
        "schedule": job_schedule.in_words(row),
        "queue": registry.settings_of(row).queue,
        "in_code": {name: value for name, value in in_code.items() if name in row.overrides},
        "paused": job_schedule.why_paused(row),
        "absent": row.absent_since is not None,
        "problem": without_passwords(problem),
        "next": [slot.isoformat() for slot in coming],
    }


def _lines(facts: dict[str, Any]) -> list[str]:
    def setting(name: str) -> object:
        in_code = facts["in_code"].get(name)
        return f"{facts[name]} (an override; the code has {in_code})" if in_code else facts[name]

    lines = [f"{facts['job']} fires {setting('schedule')}", f"  queue: {setting('queue')}"]
    lines += [f"  {trouble}" for trouble in _troubles(facts)]
    return lines + [f"  {_shown(slot)}" for slot in facts["next"]]


def _troubles(facts: dict[str, Any]) -> list[str]:
    paused = facts["paused"] and f"paused {facts['paused']}"
    absent = facts["absent"] and "not firing: no live process has its code"
    return [trouble for trouble in (paused, absent, facts["problem"]) if trouble]


def _shown(slot: str) -> str:
    moment = datetime.fromisoformat(slot)
    return f"{moment:%a} {moment.isoformat(' ', 'seconds')}"


@commands.command()
def backfill(
    job: str,
    first: Annotated[str, typer.Option("--from", metavar="WHEN", help=_WHEN_HELP)],
    last: Annotated[str, typer.Option("--to", metavar="WHEN", help="Included. As --from.")],
    app: AppOption = None,
    param: ParamOption = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Also redo slots that have run.")] = False,
    note: NoteOption = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Run them without asking.")] = False,
) -> None:
    """List a job's past slots, and run those that have not succeeded."""
    loaded = load_app_or_tables(app)
    row, code = loaded.job_row(job), loaded.deployment.jobs
    params = parse_params(param, code.get(job))
    stored = code[job].dump_params(params) if job in code else params_as_json(params)
    steps = backfills.plan(loaded.store, row, first, last, rerun=rerun, code=code)
    for step in steps:
        action = "leave out" if step.action == "leave" else step.action
        output.out(f"{_shown(step.slot.isoformat())}  {action}{step.why and ': '}{step.why}")
    left_out = sum(step.action == "leave" for step in steps)
    if left_out == len(steps):
        why = (
            "--rerun would redo those that have ended" if steps else "no past slot is in that span"
        )
        output.out(f"Nothing to run: {why}.")
        return
    output.out(f"{len(steps) - left_out:,} to run, {left_out:,} left out.")
    if not (yes or (sys.stdin.isatty() and typer.confirm("Run them?"))):
        output.out("Nothing was started. Add --yes to run them.")
        return
    request = triggers.Request(params=stored, code=code, by=actors.current(note))
    run_ids = backfills.carry_out(loaded.store, row, steps, request)
    output.out(f"Handed {len(run_ids):,} to the fleet. Follow them with: fanfold status")
    if run_ids:
        warn_of_missing_roles(loaded.store, Run(loaded.store, run_ids[0]))
