"""`fanfold logs`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from fanfold.cli.console import errors, plain
from fanfold.cli.options import AppOption, load_app_or_tables
from fanfold.cli.runs import RunId
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.states import FINAL
from fanfold_shared.runtime.run_logs import STORE_SECONDS
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import control

if TYPE_CHECKING:
    from fanfold.status.logs import LogLine

commands = typer.Typer()
_PAGE = 2_000


@commands.command()
def logs(
    run_id: RunId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each line as JSON.")] = False,
    app: AppOption = None,
) -> None:
    """Print what a run's handlers, hooks and calls have logged."""
    store = load_app_or_tables(app).store
    printer, run = _Printer(store, run_id, as_json), control.find(store, run_id)
    printer.print_new()
    if follow and run.state not in FINAL:
        printer.follow()
    if not printer.count:
        why = "has had its lines cleaned up" if run.pruned_at else "has logged nothing"
        errors.print(f"Run {run_id} {why}.")


def as_text(line: "LogLine") -> str:
    """Further lines of a message are indented, so that none of them looks like a record."""
    mark = f"[{line.mark}] " if line.mark else ""
    shard = f" shard={line.shard}" if line.shard else ""
    first, *rest = line.message.split("\n")
    at = line.at.isoformat(timespec="milliseconds")
    head = f"{at} {line.level:7} {line.logger}{shard} {mark}{first}"
    return "\n    ".join(map(plain, (head, *rest)))


class _Printer:
    def __init__(self, store: Store, run_id: int, as_json: bool) -> None:
        self.count = 0
        self._store, self._run_id, self._as_json = store, run_id, as_json

    def print_new(self) -> None:
        from fanfold.status.logs import lines

        while found := lines(self._store, self._run_id, self.count, _PAGE).items:
            as_json = (each.model_dump_json(ensure_ascii=True) for each in found)
            print("\n".join(as_json if self._as_json else map(as_text, found)), flush=True)
            self.count = found[-1].number

    def follow(self) -> None:
        """Through any outage of the database, and once more after the end, for the last lines."""
        has_ended, problem = False, None
        while True:
            time.sleep(STORE_SECONDS)
            try:
                is_final = control.find(self._store, self._run_id).state in FINAL
                self.print_new()
            except Exception as error:
                if not is_transient(error):
                    raise
                if problem != (problem := in_words(error)):
                    errors.print(plain(f"Still following. {problem}"))
                continue
            if has_ended and is_final:
                return
            has_ended = is_final
