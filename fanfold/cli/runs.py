"""Commands that start and steer runs."""

import math
import os
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from fanfold import status
from fanfold.app import App, RunOptions
from fanfold.cli.console import (
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    configure_logging,
    errors,
    output,
    plain,
)
from fanfold.cli.options import (
    MOST_THREADS,
    AppOption,
    JsonOption,
    NoteOption,
    ParamOption,
    load_app,
    load_app_or_tables,
    parse_params,
)
from fanfold.cli.progress import ProgressBar, print_summary
from fanfold.cli.service import collect_less_often
from fanfold.hosting import signals
from fanfold.hosting.process import WORKER_THREADS
from fanfold.run import Run
from fanfold.status import reasons
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model import lanes
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.errors import UsageError
from fanfold_shared.store import migrate as migrations
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import control

commands = typer.Typer()
INTERRUPTED = 130
_EXTRA = "This is an extra run, which makes up for no missed slot. To run a slot, pass --slot."

RunId = Annotated[int, typer.Argument(metavar="RUN", help="The run's number.")]
Threads = Annotated[int, typer.Option(min=1, max=MOST_THREADS, help="Threads in this process.")]
Slot = Annotated[
    str | None, typer.Option(metavar="TIME", help="Set ctx.scheduled_for: a day or a time.")
]
Rerun = Annotated[bool, typer.Option("--rerun", help="Allow a slot that has had its run.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow it. Exit with 1 unless it succeeds.")]
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run", help="Do a sample and roll it back. Calls outside the database are real."
    ),
]
RowLimit = Annotated[
    int | None,
    typer.Option(min=1, max=2**62, help="Pause after about this many rows, or sample this many."),
]
Here = Annotated[bool, typer.Option("--here", help="Do it in this process, whatever workers live.")]


@commands.command()
def run(
    job: str,
    app: AppOption = None,
    param: ParamOption = None,
    slot: Slot = None,
    rerun: Rerun = False,
    dry_run: DryRun = False,
    limit: RowLimit = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a dry run as JSON.")] = False,
    note: NoteOption = None,
    threads: Threads = WORKER_THREADS,
    log_format: LogFormatOption = LogFormat.text,
    log_level: LogLevelOption = LogLevel.warning,
) -> None:
    """Do a run in this process. Exit with 1 unless it succeeds. Ctrl-C pauses it."""
    configure_logging(log_format, log_level, above_bar=True)
    loaded = load_app(app)
    params = parse_params(param, loaded.get_job(job))
    asked = RunOptions(slot=slot, rerun=rerun, limit=limit, note=note, threads=threads)
    if dry_run:
        from fanfold.cli.rehearsal import rehearse

        rehearse(
            loaded.store,
            lambda watch: loaded.run(job, params, dry_run=True, **asked | {"watch": watch}),
            as_json,
        )
    if as_json:
        raise UsageError("--json is for --dry-run. For a run, use `fanfold status RUN --json`.")
    if not (slot or rerun) and loaded.get_job(job).options.schedule:
        errors.print(_EXTRA)
    _run_in_process(
        loaded, app, job, lambda watch: loaded.run(job, params, **asked | {"watch": watch}), limit
    )


@commands.command()
def trigger(
    job: str,
    app: AppOption = None,
    param: ParamOption = None,
    key: Annotated[str | None, typer.Option(help="The same key gives the same run.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="As in 2030-01-31T02:00.")] = None,
    slot: Slot = None,
    rerun: Rerun = False,
    limit: Annotated[
        int | None, typer.Option(min=1, max=2**62, help="Pause after about this many rows.")
    ] = None,
    note: NoteOption = None,
    wait: Wait = False,
    as_json: JsonOption = False,
) -> None:
    """Hand a run to the fleet."""
    loaded = load_app_or_tables(app)
    started = loaded.trigger(
        job,
        parse_params(param, loaded.deployment.jobs.get(job)),
        key=key,
        at=at,
        slot=slot,
        rerun=rerun,
        limit=limit,
        note=note,
    )
    if not (slot or started.notice) and registry.settings_of(loaded.job_row(job)).schedule:
        errors.print(_EXTRA)
    warn_of_missing_roles(loaded.store, started)
    if wait:
        _follow(loaded.store, started)
    if as_json:
        output.out(
            status.run(loaded.store, started.id).model_dump_json(indent=2, ensure_ascii=True)
        )
    else:
        print_summary(loaded.store, started, app)
    if wait:
        _exit_for(started, limit)


@commands.command()
def pause(run_id: RunId, note: NoteOption = None, app: AppOption = None) -> None:
    """Have each thread commit its batch and stop."""
    loaded = load_app_or_tables(app)
    print_summary(loaded.store, loaded.get_run(run_id).pause(note), app)


@commands.command()
def cancel(run_id: RunId, note: NoteOption = None, app: AppOption = None) -> None:
    """End a run now. What has committed stays."""
    loaded = load_app_or_tables(app)
    print_summary(loaded.store, loaded.get_run(run_id).cancel(note), app)


def _reopening_command(action: Callable[[Run, str | None], Run]) -> Callable[..., None]:
    """Build the `resume` or the `retry` command. They differ only in how they reopen the run."""

    def command(
        run_id: RunId,
        app: AppOption = None,
        note: NoteOption = None,
        here: Here = False,
        wait: Wait = False,
        threads: Threads = WORKER_THREADS,
        log_format: LogFormatOption = LogFormat.text,
        log_level: LogLevelOption = LogLevel.warning,
    ) -> None:
        configure_logging(log_format, log_level, above_bar=True)
        loaded = load_app(app) if here else load_app_or_tables(app)
        store, found = loaded.store, loaded.get_run(run_id)
        if here:
            loaded.get_job(found.job)
        action(found, note)
        if here or (_is_unserved(store, run_id) and found.job in loaded.deployment.jobs):
            _run_in_process(
                loaded,
                app,
                found.job,
                lambda watch: loaded.finish_here(run_id, threads=threads, watch=watch),
            )
        warn_of_missing_roles(store, found)
        if wait:
            _follow(store, found)
        print_summary(store, found, app)
        if wait:
            _exit_for(found)

    return command


def _is_unserved(store: Store, run_id: int) -> bool:
    """Whether the run is due and no worker serves its queue.

    A `fanfold run` process that still holds the run does not count: it may just have been killed.
    """
    run = control.find(store, run_id)
    is_due = run.state in ("waiting", "running") and run.start_at <= store.now()
    return is_due and not store.fleet().threads(lanes.for_queue(run.queue))


_WHERE = "The fleet does it, or this process if no worker serves the run's queue."
commands.command("resume", help=f"Go on with a paused run. {_WHERE}")(
    _reopening_command(Run.resume)
)
commands.command("retry", help=f"Do what a failed or cancelled run left undone. {_WHERE}")(
    _reopening_command(Run.retry)
)


@commands.command()
def limit(
    run_id: RunId,
    app: AppOption = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Threads, across the fleet.")
    ] = None,
    rate: Annotated[float | None, typer.Option(help="Rows a second, across the fleet.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the job's limits.")] = False,
    note: NoteOption = None,
) -> None:
    """Change a run's concurrency or rate while it goes on."""
    if rate is not None and not 0 < rate < math.inf:
        raise UsageError("--rate takes a number above 0. To stop the run, pause it.")
    asked = {"concurrency": concurrency, "rate": rate}
    limits = {name: value for name, value in asked.items() if value is not None or reset}
    if not limits:
        raise UsageError("Give --concurrency, --rate or --reset.")
    control.set_limits(load_app_or_tables(app).store, run_id, note, **limits)
    now = (f"{name} {value or 'as its job has it'}" for name, value in limits.items())
    output.print(f"Run {run_id} now has {' and '.join(now)}.")


@commands.command()
def migrate(app: AppOption = None) -> None:
    """Create Fanfold's tables, or bring them to this version."""
    database = load_app_or_tables(app).deployment.databases.own
    before = migrations.upgrade(database)
    state = "were already" if before == migrations.HEAD else "are now"
    output.print(plain(f"Fanfold's tables in {database} {state} at version {migrations.HEAD}."))


def _run_in_process(
    app: App,
    path: str | None,
    job: str,
    do: Callable[[Callable[[int], None]], Run],
    limit: int | None = None,
) -> NoReturn:
    """Do a run in this process with a progress bar, and exit. The first signal pauses the run."""
    stop, bar, cure = signals.Stop(), ProgressBar(app.store, job), ""

    def ask_to_pause() -> None:
        news = "Pausing when the batches in hand commit. A second signal exits at once."
        os.write(2, f"\n{news}{cure}\n".encode())
        stop.set()

    def watch(run_id: int) -> None:
        nonlocal cure
        cure = f" Either way, `fanfold resume {run_id}` goes on."
        # The signal handler only sets a flag, since it may interrupt a transaction.
        if stop.wait(0):
            raise KeyboardInterrupt(run_id)
        bar.update(run_id)

    signals.on_signal(ask_to_pause, before_exit=_show_cursor)
    collect_less_often()
    try:
        with bar.shown():
            ended = do(watch)
    except KeyboardInterrupt as interrupt:
        print_summary(app.store, app.get_run(interrupt.args[0]), path)
        sys.exit(INTERRUPTED)
    print_summary(app.store, ended, path)
    _exit_for(ended, limit)


def _show_cursor() -> None:
    if errors.is_terminal:
        # Not through the console: this runs in a signal handler, and its lock may be held.
        os.write(2, b"\x1b[?25h\n")


def _follow(store: Store, followed: Run) -> None:
    """Wait until the fleet ends the run or it is paused, through any outage of the database."""
    stop, problem = signals.Stop(), None
    signals.on_signal(stop.set, before_exit=_show_cursor)
    with ProgressBar(store, followed.job).shown() as bar:
        while not stop.wait(0.1):
            try:
                if control.find(store, followed.id).state not in ("waiting", "running"):
                    followed.refresh()
                    return
                bar.update(followed.id)
            except Exception as error:
                if not is_transient(error):
                    raise
                if problem != (problem := in_words(error)):
                    errors.print(plain(f"Still waiting. {problem}"))
    errors.print(f"Run {followed.id} goes on. Stop it with: fanfold cancel {followed.id}")
    sys.exit(INTERRUPTED)


def warn_of_missing_roles(store: Store, handed_over: Run) -> None:
    if handed_over.state not in ("waiting", "running"):
        return
    faults = [reason for reason in status.why(store, handed_over.id) if reason.is_fault]
    # A missing worker or ticker may not hold the run up yet, but it will later.
    lane = lanes.for_queue(control.find(store, handed_over.id).queue)
    if not store.fleet().threads(lane):
        faults.append(reasons.unserved(lane))
    if not status.overview(store).leader:
        faults.append(reasons.NO_TICKER)
    for warning in dict.fromkeys(f"{fault.message} {fault.cure}" for fault in faults):
        errors.print(plain(f"Warning: {warning}"))


def _exit_for(ended: Run, limit: int | None = None) -> NoReturn:
    is_healthy_canary = limit and ended.state == "paused" and not ended.items_failed
    sys.exit(0 if ended.state == "succeeded" or is_healthy_canary else 1)
