"""Carries out `fanfold reconcile`: defines a job for one run, runs it and prints the report.

It is apart from the command's options so that other commands need not import it.
"""

import logging
import math
import os
import tempfile
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import typer
from rich.progress import Progress
from sqlalchemy import exc

from fanfold.app import App
from fanfold.cli.console import errors, output, plain
from fanfold.cli.options import load_app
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
_TIMEOUT = timedelta(days=1)  # one handler call copies a whole side
OUTAGE_SECONDS = 30.0
_SHOWN = 10
_POLL_SECONDS = 0.5


def compare(
    sides: list[Side | CsvFile],
    urls: dict[str, Any],
    options: dict[str, Any],
    *,
    app_path: str | None,
    threads: int,
    export: Path | None,
    as_json: bool,
) -> bool:
    """Print what differs, and say whether the sides are equal."""
    with ExitStack() as stack:
        stack.enter_context(_no_verdict_on_a_crash())
        _check_export(export, sides)
        app = stack.enter_context(closing(_app(app_path, urls, stack)))
        named = [app.deployment.databases[side.db] for side in sides if isinstance(side, Side)]
        outages = _OutageCheck([database for database in named if not database.is_sqlite])
        # The job's name is unique, or this process would adopt the run of another `reconcile`.
        name = reconciling.one_off_name()
        job = reconcile(app, name, left=sides[0], right=sides[1], timeout=_TIMEOUT, **options)
        run_id = _run(app, job, threads, outages)
        summary = differences.summary(app.store, run_id)
        if summary is None or summary.verdict == "unknown":
            raise UsageError("A side has no rows to compare.")
        if export:
            _write(export, differences.csv_lines(app.store, run_id))
        if as_json:
            output.print(summary.model_dump_json(indent=2))
        else:
            shown = differences.page(app.store, run_id, limit=_SHOWN).items
            for line in _report(summary, shown):
                output.print(plain(line))
    return summary.verdict == "equal"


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


def parse_side(
    text: str,
    name: str,
    urls: dict[str, Any],
    where: str | None,
    csv_format: dict[str, Any],
    **options: Any,
) -> Side | CsvFile:
    """Parse a side given as URL#table, NAME#table or a path. A URL is also added to `urls`."""
    database, mark, table = text.rpartition("#")
    if "://" in text and not (mark and table and "@" not in table):
        raise UsageError(f"The {name} side names no table. Write it as URL#table.")
    if "://" in text:
        urls[f"{JOB_NAME}.{name}"] = parse_url(database)
        return Side(table, db=f"{JOB_NAME}.{name}", where=where, **options)
    if mark and not (os.path.exists(text) or text.lower().endswith(".csv")):
        return Side(table, db=database or None, where=where, **options)
    if where:
        raise UsageError(f"--{name}-where is for a table, and {text} is a file.")
    return CsvFile(text, **csv_format, **options)


def without_footers(
    sides: list[Side | CsvFile], shared: int, own: list[int]
) -> list[Side | CsvFile]:
    """Apply --skip-footer (`shared`) or the left and right options (`own`) to the CSV sides."""
    if shared and (any(own) or all(isinstance(side, CsvFile) for side in sides)):
        raise UsageError(
            "--skip-footer does not say which file has the footer, and would drop rows of one that "
            "has none. Use only --left-skip-footer and --right-skip-footer."
        )
    for name, side, rows in zip(("left", "right"), sides, own, strict=True):
        if rows and not isinstance(side, CsvFile):
            raise UsageError(f"--{name}-skip-footer is for a file, and that side is a table.")
    return [
        replace(side, skip_footer=rows or shared) if isinstance(side, CsvFile) else side
        for side, rows in zip(sides, own, strict=True)
    ]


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
            totals = control.totals_of(app.store, run_id)
            found = sum(totals.counters.get(kind, 0) for kind in differences.KINDS)
            if rows := totals.counters.get("left_rows"):
                so_far = f"{rows:,} rows, {found:,} differences"
                progress.update(bar, completed=totals.done, description=so_far)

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


def _check_export(export: Path | None, sides: list[Side | CsvFile]) -> None:
    if export is None:
        return
    if export.is_dir() or not os.access(export if export.exists() else export.parent, os.W_OK):
        raise UsageError(f"Cannot write {export}. Give --output a file in a folder that exists.")
    files = [Path(str(side.path)).resolve() for side in sides if isinstance(side, CsvFile)]
    if export.resolve() in files:
        raise UsageError(f"{export} is one of the sides. Give --output another name.")


def _write(path: Path, lines: Iterable[str]) -> None:
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _report(summary: Summary, shown: list[Difference]) -> Iterator[str]:
    yield f"Left:  {summary.left}, {summary.left_rows:,} rows"
    yield f"Right: {summary.right}, {summary.right_rows:,} rows"
    yield f"Compared by {', '.join(summary.key)}: {', '.join(summary.compared) or 'only the key'}"
    if summary.left_out:
        yield f"Not compared: {', '.join(summary.left_out)}"
    for total in summary.totals:
        yield (
            f"Total {total.column}: {total.left:,f} left, {total.right:,f} right, "
            f"{total.difference:,f} apart"
        )
    for each in shown:
        changes = (
            f"{name} {each.left[0][name]!r} | {each.right[0][name]!r}" for name in each.columns
        )
        rows = f"{each.left_rows} | {each.right_rows} rows" if each.kind == "duplicate" else ""
        key = ", ".join(f"{name}={value!r}" for name, value in each.key.items())
        yield f"  {each.kind:<10}  {key}  {rows or ', '.join(changes)}".rstrip()[:300]
    if summary.differences > len(shown):
        yield f"  and {summary.differences - len(shown):,} more; --output writes them all"
    counts = ", ".join(f"{count:,} {kind}" for kind, count in summary.counts.items() if count)
    yield f"Differences: {counts}" if counts else "Equal"
