"""Following a run from the terminal: its progress bar, and the summary at its end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from fanfold import status
from fanfold.cli.console import errors, output, plain
from fanfold.run import Run
from fanfold_shared.model.error_text import without_passwords
from fanfold_shared.model.run_clock import seconds_run
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import control

_READ_SECONDS = 0.2
_STILL_SECONDS = 2.0  # after this long without progress, the reason is looked for
_LINE_SECONDS = 10.0  # how often progress is printed when there is no terminal for a bar


class ProgressBar:
    """A run's progress bar, with the reasons why the run is not moving, if it is not."""

    def __init__(self, store: Store, job: str) -> None:
        self._store = store
        self._job = job
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[count]}"),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=errors,
        )
        self._task = self._progress.add_task(plain(job), total=None, count="")
        self._reasons: dict[str, str] = {}
        self._done = 0
        self._read_at = self._asked_at = self._line_at = time.monotonic()

    def __rich__(self) -> Group:
        reasons = (Text(reason, style="yellow") for reason in self._reasons.values())
        return Group(self._progress, *reasons)

    @contextmanager
    def shown(self) -> Iterator["ProgressBar"]:
        if not errors.is_terminal:
            yield self
            return
        # What handlers print goes above the bar, unless it is meant for a file or a pipe.
        with Live(self, console=errors, transient=True, redirect_stdout=output.is_terminal):
            yield self

    def update(self, run_id: int) -> None:
        now = time.monotonic()
        if now - self._read_at < _READ_SECONDS:
            return
        self._read_at = now
        totals = control.totals_of(self._store, run_id)
        total = totals.done + totals.failed + totals.left
        count = f"{totals.done:,} of about {total:,}" if total else "planning"
        count += f", {totals.failed:,} failed" if totals.failed else ""
        # Rich stops a bar's clock once it is full, but more rows may yet be planned. The extra 0.5
        # keeps the bar from ever filling.
        self._progress.update(
            self._task, completed=totals.done + totals.failed, total=total + 0.5, count=count
        )
        if totals.done != self._done:
            self._done, self._asked_at, self._reasons = totals.done, now, {}
        elif now - self._asked_at > _STILL_SECONDS:
            self._asked_at = now
            self._explain(run_id)
        if not errors.is_terminal and now - self._line_at > _LINE_SECONDS:
            self._line_at = now
            errors.print(plain(f"Run {run_id} of {self._job}: {count}"))

    def _explain(self, run_id: int) -> None:
        reasons: dict[str, str] = {
            reason.code: plain(f"{reason.message} {reason.cure}")
            for reason in status.why(self._store, run_id)
        }
        if not errors.is_terminal:
            for code in sorted(reasons.keys() - self._reasons.keys()):
                errors.print(reasons[code])
        self._reasons = reasons


def print_summary(store: Store, run: Run, app: str | None) -> None:
    """Print the run's outcome and what to do next. `app` is the --app to show in commands."""
    row = control.find(store, run.id)
    state = run.state if row.ended_at else f"is {run.state}"
    seconds = seconds_run(row, row.ended_at) if row.ended_at else None
    took = "" if seconds is None else f" in {seconds:.1f} s"
    failed = f", {run.items_failed:,} failed" if run.items_failed else ""
    lines = [f"Run {run.id} of {run.job} {state}{took}: {run.items_done:,} done{failed}."]
    lines += [f"  {name}: {value:,}" for name, value in sorted(run.counters.items())]
    this = f"{run.id} --app {app}" if app else run.id
    if run.state == "succeeded" and "left_rows" in run.counters:
        from fanfold.reconcile import differences  # which other commands need not load

        if found := differences.summary(store, run.id):
            rows = max(found.left_rows, found.right_rows)
            lines = [f"Run {run.id} of {run.job} {state}{took}: {rows:,} rows, {found.verdict}."]
            lines += [*found.lines(), found.conclusion()]
            lines += [f"List them with: fanfold differences {this}"] if found.differences else []
    if run.error:
        lines.append(f"Error: {without_passwords(run.error)}")
    if run.state == "paused":
        lines.append(f"Go on with: fanfold resume {this}")
    if run.state == "failed":
        lines.append(f"See more with: fanfold status {this}")
    if run.state in ("failed", "cancelled"):
        lines.append(f"Do what is left with: fanfold retry {this}")
    output.print("\n".join(map(plain, lines)))
