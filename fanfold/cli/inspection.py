"""The read-only commands: status, jobs, workers, plan and doctor.

Each imports its views when it is called, so that the other commands start sooner.
"""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from pydantic_core import to_jsonable_python
from rich.console import Console, RenderableType

from fanfold.cli.console import errors, output, plain
from fanfold.cli.options import (
    AppOption,
    JsonOption,
    ParamOption,
    load_app,
    load_app_or_tables,
    parse_params,
)
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.states import FINAL
from fanfold_shared.runtime.loop import is_expected
from fanfold_shared.store import registry
from fanfold_shared.store.core import Store

if TYPE_CHECKING:
    from fanfold.status.models import Page

commands = typer.Typer()
View = TypeVar("View")
_WATCH_SECONDS = 1.0
_PIPE_COLUMNS = 400
_MOST_JOBS = 200
_PAGE = 250


@commands.command()
def status(
    run: Annotated[int | None, typer.Argument(help="A run's id. Without it, the fleet.")] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Stay live until it ends.")] = False,
    as_json: JsonOption = False,
    app: AppOption = None,
) -> None:
    """Show the fleet or one run: progress, the slowest shards, and why it is not moving."""
    from fanfold import status
    from fanfold.cli import rendering

    store = _open_store(app)
    read: Callable[[], Any] = partial(status.overview, store)
    draw: Callable[[Any], RenderableType] = rendering.overview
    if run is not None:
        read, draw = partial(status.run, store, run), rendering.run
    if watch:
        _watch(read, draw, as_json)
    else:
        _show(read(), draw, as_json)


@commands.command()
def jobs(
    search: Annotated[str | None, typer.Argument(help="A part of the name.")] = None,
    as_json: JsonOption = False,
    app: AppOption = None,
) -> None:
    """List the jobs, with their schedules, next firings and last runs."""
    from fanfold import status
    from fanfold.cli import rendering

    loaded = load_app_or_tables(app)
    store = loaded.deployment.open_store(with_broker=False)
    # Jobs that are in the code but not yet in the tables are listed too.
    code, stored = loaded.deployment.jobs, set(registry.names(store))
    most = None if as_json else _MOST_JOBS
    found = _all_pages(lambda after: status.jobs(store, search, after, _PAGE), most)
    found += [
        status.unregistered(job)
        for name, job in code.items()
        if name not in stored and (search or "").lower() in name.lower()
    ]
    found.sort(key=lambda job: job.name)
    _show(found[:most], rendering.jobs, as_json)
    if most and len(found) > most:
        errors.print(f"These are the first {most}. Give a part of a name, or --json for all.")


@commands.command()
def workers(as_json: JsonOption = False, app: AppOption = None) -> None:
    """List the fleet's processes, and what they have in hand."""
    from fanfold import status
    from fanfold.cli import rendering

    store = _open_store(app)
    _show(_all_pages(lambda after: status.workers(store, after, _PAGE)), rendering.workers, as_json)


@commands.command()
def plan(
    job: str,
    param: ParamOption = None,
    as_json: JsonOption = False,
    app: AppOption = None,
) -> None:
    """Show what a run would walk: rows, levels, the heaviest keys and the index. Stores nothing."""
    from fanfold.cli import rendering
    from fanfold.status import plan_preview

    loaded = load_app(app)
    _show(
        plan_preview.plan(loaded, job, parse_params(param, loaded.deployment.jobs.get(job))),
        rendering.plan,
        as_json,
    )


@commands.command()
def doctor(as_json: JsonOption = False, app: AppOption = None) -> None:
    """Check the databases, schema, broker, fleet and indexes. Exits with 1 on a fault."""
    from fanfold.cli import rendering
    from fanfold.status.doctor import examine

    examination = examine(load_app_or_tables(app))
    _show(examination, rendering.examination, as_json)
    raise typer.Exit(0 if examination.ok else 1)


def _open_store(app: str | None) -> Store:
    return load_app_or_tables(app).deployment.open_store(with_broker=False)


def _all_pages(read: "Callable[[Any], Page[View]]", enough: int | None = None) -> list[View]:
    page = read(None)
    items = list(page.items)
    while page.next is not None and not (enough and len(items) > enough):
        page = read(page.next)
        items += page.items
    return items


def _show(view: View, draw: Callable[[View], RenderableType], as_json: bool) -> None:
    if as_json:
        # json.dumps escapes all that is not ASCII, so no control character reaches the terminal.
        print(json.dumps(to_jsonable_python(view)), flush=True)
    elif output.is_terminal:
        output.print(draw(view), soft_wrap=False)
    else:  # wide, so that grep finds a key or a message on one line
        Console(width=_PIPE_COLUMNS).print(draw(view))


def _watch(read: Callable[[], View], draw: Callable[[View], RenderableType], as_json: bool) -> None:
    """Redraw on a terminal. Elsewhere, and as JSON, print one view after another."""
    from rich.live import Live

    view = read()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        live = None
        if output.is_terminal and not as_json:
            live = stack.enter_context(Live(console=Console(), auto_refresh=False))
        while True:
            if live:
                live.update(draw(view), refresh=True)
            else:
                _show(view, draw, as_json)
            if getattr(view, "state", None) in FINAL:
                return
            view = _next_view(read)


def _next_view(read: Callable[[], View]) -> View:
    """Read the view again after a pause. If the database is down, say so once and keep trying."""
    said = False
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            return read()
        except Exception as error:
            if not is_expected(error):
                raise
            if not said:
                errors.print(f"Trying again: {plain(in_words(error))}")
                said = True
