"""`fanfold run --dry-run`."""

import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from fanfold.cli.console import errors, output, plain
from fanfold.cli.logs import as_text
from fanfold.hosting import signals
from fanfold.rehearsal.report import WARNING, Rehearsal
from fanfold.rehearsal.rollback import refusing_on_every_thread
from fanfold.rehearsal.sampling import Stopped
from fanfold_shared.store.core import Store

_LINES_SHOWN = 10
_TRACES_SHOWN = 1


def rehearse(
    store: Store, do: Callable[[Callable[[int], None]], Rehearsal], as_json: bool
) -> NoReturn:
    """Exit with 1 if any row failed. A signal ends the sample, and the report is still printed."""
    (errors if as_json else output).print(WARNING, style="yellow")
    stop = signals.Stop()
    signals.on_signal(stop.set, before_exit=lambda: None)

    def watch(_: int) -> None:
        if stop.wait(0):
            raise Stopped("It was interrupted, so the sample does not cover the source.")

    store.ensure_tables()
    with refusing_on_every_thread():
        report = do(watch)
    if as_json:
        output.out(report.model_dump_json(indent=2, ensure_ascii=True))
    else:
        output.print("\n".join(_lines(report)))
    sys.exit(130 if stop.wait(0) else int(report.has_failed))


def _lines(report: Rehearsal) -> Iterator[str]:
    statements = [f"{each.calls:,} x {each.sql}" for each in report.statements]
    counters = [f"{name}: {value:,}" for name, value in sorted(report.counters.items())]
    logs = [part for line in report.logs[:_LINES_SHOWN] for part in as_text(line).split("\n")]
    sections = {
        "Statements": statements,
        "Rows changed": list(_changes(report)),
        "Counters": counters,
        "First log lines" if len(report.logs) > _LINES_SHOWN else "Log lines": logs,
        "Errors": list(_errors(report)),
        "Notes": report.notes,
    }
    for title, lines in sections.items():
        if lines:
            yield from ("", title, *(f"  {plain(line)}" for line in lines))
    yield ""
    yield plain(report.summary())
    if report.error:
        yield from map(plain, f"Error: {report.error}".split("\n"))
    if forecast := report.forecast():
        yield forecast


def _changes(report: Rehearsal) -> Iterator[str]:
    if report.items_done and not report.tables:
        yield "none"
    for table in report.tables:
        yield f"{table.table}: {table.in_words()}"
        for example in table.examples:
            yield f"  {example.heading()}  {', '.join(example.columns())}"


def _errors(report: Rehearsal) -> Iterator[str]:
    for number, each in enumerate(report.errors):
        summary, _, trace = each.error.partition("\n\n")
        yield f"{each.key}: {summary}" if each.key else summary
        if number < _TRACES_SHOWN:
            yield from (f"  {line}" for line in trace.splitlines())
