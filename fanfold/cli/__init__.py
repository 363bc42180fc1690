"""The `fanfold` command."""

import gc
import io
import os
import sys
from typing import Annotated

import typer

from fanfold.cli import inspection, logs, reconcile, roles, runs, schedules
from fanfold.cli.console import errors, output, plain
from fanfold.cli.options import AppOption
from fanfold_shared.model import actors
from fanfold_shared.model.error_text import in_words
from fanfold_shared.runtime.loop import is_expected

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for module in (roles, runs, inspection, logs, schedules, reconcile):
    cli.add_typer(module.commands)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        output.print(f"fanfold {version('fanfold')}")
        raise typer.Exit


@cli.callback()
def before_any_command(
    context: typer.Context,
    app: AppOption = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    """Run a scheduled job over millions of rows on every worker, evenly and exactly once."""
    context.with_resource(actors.acting(actors.on_this_machine("the command line")))
    if app:
        os.environ["FANFOLD_APP"] = app


def main(arguments: list[str] | None = None, program: str = "fanfold") -> None:
    # Without this, the garbage collection at exit scans every imported module, which takes 0.1 s.
    gc.freeze()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    try:
        cli(arguments, prog_name=program)
    except Exception as error:
        if not is_expected(error):
            raise
        errors.print(f"Error: {plain(in_words(error))}")
        sys.exit(2)
