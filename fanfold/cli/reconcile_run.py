"""Carries out `fanfold reconcile`: defines a job for one run, runs it and prints the report.

It is apart from the command's options so that other commands need not import it.
"""

import logging
import math
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import typer
from rich.progress import Progress
from sqlalchemy import exc

from fanfold.app import App
from fanfold.cli.console import errors, output, plain
from fanfold.cli.options import load_app
from fanfold.files.kinds import File
from fanfold.reconcile import CsvFile, Side, differences, reconcile
from fanfold.reconcile.differences import Difference, Summary
from fanfold.reconcile.job import PARTS
from fanfold_shared.db.database import Database
from fanfold_shared.db.urls import parse_url
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.errors import Unreachable, UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.runtime.loop import is_expected
from fanfold_shared.store import reconciling
from fanfold_shared.store.work import control

JOB_NAME = "reconcile"
_TIMEOUT = timedelta(days=1)  # one call compares the whole sides
OUTAGE_SECONDS = 30.0
_SHOWN = 10
_FILE_ENDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".gz", ".zip")
_POLL_SECONDS = 0.5


def compare(
    texts: tuple[str, str],
    read_options: Callable[[], tuple[dict[str, Any], list[dict[str, Any]], dict[str, Any]]],
    *,
    app_path: str | None,
    threads: int,
    export: Path | None,
    as_json: bool,
) -> bool:
    """Print what differs, and say whether nothing does.

    `read_options` gives those for all files, those of each side, and those of the reconciliation.
    """
    with ExitStack() as stack:
        stack.enter_context(_no_verdict_on_a_crash())
        if export:
            clear_export(export, texts)
        shared, own, options = read_options()
        urls: dict[str, Any] = {}
        sides = _sides(texts, shared, own, urls)
        app = stack.enter_context(closing(_app(app_path, urls, stack)))
        named = [app.deployment.databases[side.db] for side in sides if isinstance(side, Side)]
        outages = _OutageCheck([database for database in named if not database.is_sqlite])
        # The job's name is unique, or this process would adopt the run of another `reconcile`.
        name = reconciling.one_off_name()
        job = reconcile(app, name, left=sides[0], right=sides[1], timeout=_TIMEOUT, **options)
        run_id = _run(app, job, threads, outages)
        summary = differences.summary(app.store, run_id)
        assert summary is not None
        if export:
            write_export(export, differences.csv_lines(app.store, run_id))
        if as_json:
            output.print(summary.model_dump_json(indent=2))
        else:
            shown = differences.page(app.store, run_id, limit=_SHOWN).items
            for line in report(summary, shown, summary.differences > len(shown)):
                output.print(plain(line))
    return not summary.differences


@contextmanager
def _no_verdict_on_a_crash() -> Iterator[None]:
    """Exit with 2 after a crash. Python's own status, 1, would mean "the sides differ"."""
    try:
        yield
    except Exception as error:
        if is_expected(error):
            raise
        traceback.print_exc()
        raise typer.Exit(2) from None


def _sides(
    texts: tuple[str, str], shared: dict[str, Any], own: list[dict[str, Any]], urls: dict[str, Any]
) -> list[Side | File]:
    """Parse sides given as URL#table, NAME#table or a path. A URL is also added to `urls`."""
    sides: list[Side | File] = []
    visible_only = shared.pop("visible_only")
    for name, text, options in zip(("left", "right"), texts, own, strict=True):
        database, mark, table = text.rpartition("#")
        if "://" in text and not (mark and table and "@" not in table):
            raise UsageError(f"The {name} side names no table. Write it as URL#table.")
        if "://" in text:
            urls[f"{JOB_NAME}.{name}"], database = parse_url(database), f"{JOB_NAME}.{name}"
        elif not mark or os.path.exists(text) or text.lower().endswith(_FILE_ENDINGS):
            sides.append(CsvFile(text, **shared | options))
            continue
        for option in options.keys() - {"columns", "where", "tz", "grouped"}:
            flag = f"--{name}-{option.replace('_', '-')}"
            raise UsageError(f"{flag} is for a file, and that side is a table.")
        sides.append(Side(table, db=database or None, visible_only=visible_only, **options))
    if shared.get("skip_footer") and all(isinstance(side, File) for side in sides):
        raise UsageError(
            "--skip-footer does not say which file has the footer. Use --left-skip-footer and "
            "--right-skip-footer."
        )
    return sides


def _app(path: str | None, urls: dict[str, Any], stack: ExitStack) -> App:
    """An app for this one job. It keeps its run in the user's database, if there is one."""
    deployment = (load_app(path) if path else App()).deployment
    databases, settings = deployment.databases, deployment.settings
    named = {name: databases[name].url for name in databases.names}
    own: Any = databases.own.url
    if not (path or settings.database_url):
        own = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/reconcile.db"
    return App(own, databases=named | urls, namespace=settings.namespace)


class _OutageCheck:
    """Fails the command if a side's database is down for `OUTAGE_SECONDS`.

    Workers wait for a database for ever, so without this check the command would hang.
    """

    def __init__(self, databases: list[Database]) -> None:
        self._databases = databases
        self._seen_at = -math.inf
        self.check()

    def check(self) -> None:
        try:
            for database in self._databases:
                with database.reading() as connection:
                    connection.exec_driver_sql("SELECT 1")
            self._seen_at = time.monotonic()
        except (Unreachable, exc.DBAPIError) as error:
            if time.monotonic() - self._seen_at > OUTAGE_SECONDS:
                raise UsageError(in_words(error)) from None


def _run(app: App, job: Job, threads: int, outages: _OutageCheck) -> int:
    # The command prints the run's error once at the end, so the log need not repeat it.
    logging.getLogger("fanfold").setLevel(logging.CRITICAL)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        bar = progress.add_task("Reading the sides", total=PARTS)
        look_at, started = 0.0, None

        def watch(run_id: int) -> None:
            nonlocal look_at, started
            started = run_id
            if time.monotonic() < look_at:
                return
            outages.check()
            look_at = time.monotonic() + _POLL_SECONDS
            if (done := control.totals_of(app.store, run_id).done) < PARTS:
                progress.update(bar, completed=done)
            elif progress.tasks[0].id == bar:
                progress.remove_task(bar)
                progress.add_task("Comparing", total=None)

        try:
            run = app.run(job, threads=threads, watch=watch)
        except (KeyboardInterrupt, UsageError) as error:
            # Only this command knows the job, so nobody could resume the run.
            if started:
                with suppress(UsageError):  # it has just ended
                    control.cancel(app.store, started)
            raise UsageError(str(error) or "Interrupted before the end.") from None
    if run.state != "succeeded":
        raise UsageError(run.error or f"Run {run.id} is {run.state}.")
    return run.id


def clear_export(export: Path, sides: Iterable[str] = ()) -> None:
    """Delete an earlier export, which would pass for this command's if this command failed."""
    folder = export.resolve().parent if export.is_file() or not export.exists() else export
    if export.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"Cannot write {export}. Give --output a file in a folder that exists.")
    if not export.is_file():
        return
    for side in sides:
        database = side.rpartition("#")[0].partition(":///")[2].partition("?")[0]
        if any(os.path.exists(each) and export.samefile(each) for each in (side, database)):
            raise UsageError(f"{export} is one of the sides. Give --output another name.")
    export.resolve().unlink()


def write_export(path: Path, lines: Iterable[str]) -> None:
    """A file appears only when it is whole. A pipe or a device is written to as it is."""
    whole = path.resolve()
    part = path if path.exists() else whole.with_name(f".{whole.name}.{os.getpid()}.part")
    try:
        with part.open("w", encoding=differences.ENCODING, newline="") as file:
            file.writelines(lines)
        if part != path:
            part.replace(whole)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if part != path:
            part.unlink(missing_ok=True)


def report(summary: Summary, shown: list[Difference], has_more: bool) -> Iterator[str]:
    yield from summary.lines()
    yield from map(line_of, shown)
    if has_more:
        yield "  and more; --output writes them all"
    yield summary.conclusion()


def line_of(each: Difference) -> str:
    left = each.left_sum or next(iter(each.left), None)
    right = each.right_sum or next(iter(each.right), None)
    if each.kind == "duplicate":
        values = f"{each.left_rows} | {each.right_rows} rows"
    elif left and right:
        values = ", ".join(f"{name} {left[name]!r} | {right[name]!r}" for name in each.columns)
    else:
        values = _pairs(left or right or {})
    notes = [f"{each.age_days} d old"] if each.age_days and not each.explanation else []
    notes += [f"explained: {each.explanation.note}"] if each.explanation else []
    notes += ["carried forward"] if each.state == "carried" else []
    line = f"  {each.kind:<10}  {_pairs(each.key)}  {values}".rstrip()[:300]
    return f"{line}  ({'; '.join(notes)})" if notes else line


def _pairs(values: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())
