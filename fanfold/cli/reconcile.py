"""The command that compares two tables or files."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fanfold.cli.options import AppOption, JsonOption
from fanfold_shared.model.errors import UsageError

commands = typer.Typer()

_SIDE = "URL#table, NAME#table for a database of the app, or a CSV file."


def _option(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Pairs = list[str] | None


@commands.command("reconcile")
def reconcile_command(
    left: Annotated[str, typer.Argument(help=_SIDE)],
    right: Annotated[str, typer.Argument(help=_SIDE)],
    key: Annotated[str, _option("The columns that identify a row.", metavar="COL,...")],
    compare: Annotated[str | None, _option("Default: all that both sides have.")] = None,
    amounts: Annotated[str | None, _option("The columns to total. Default: decimals.")] = None,
    mapping: Annotated[Pairs, _option("Pair two columns.", "--map", metavar="LEFT=RIGHT")] = None,
    tolerance: Annotated[Pairs, _option("For amounts, or a column.", metavar="[COL=]GAP")] = None,
    types: Annotated[
        Pairs, _option("number, date, timestamp, uuid or text.", "--type", metavar="COL=TYPE")
    ] = None,
    left_where: Annotated[str | None, _option("A SQL condition on the left table.")] = None,
    right_where: Annotated[str | None, _option("A SQL condition on the right table.")] = None,
    left_tz: Annotated[str, typer.Option(help="The zone of times that carry none.")] = "UTC",
    right_tz: Annotated[str, typer.Option(help="The zone of times that carry none.")] = "UTC",
    encoding: Annotated[str, typer.Option(help="Of CSV files.")] = "utf-8",
    decimal: Annotated[str | None, _option("The decimal mark in CSV files: . or ,")] = None,
    date_format: Annotated[str | None, _option("In CSV files, such as %d/%m/%Y.")] = None,
    skip_footer: Annotated[int, typer.Option(help="Last rows of the one file to leave out.")] = 0,
    left_skip_footer: Annotated[int, typer.Option(help="The same, of the left file.")] = 0,
    right_skip_footer: Annotated[int, typer.Option(help="The same, of the right file.")] = 0,
    export: Annotated[Path | None, _option("Write all differences as CSV.", "--output")] = None,
    threads: Annotated[int, typer.Option(min=1, max=8, help="Ranges compared at a time.")] = 4,
    as_json: JsonOption = False,
    app_path: AppOption = None,
) -> None:
    """Compare two tables or CSV files by key. Exits 0 if equal, 1 if not, 2 if it cannot tell."""
    from fanfold.cli import reconcile_run

    csv_format: dict[str, Any] = {
        "encoding": encoding,
        "decimal": decimal,
        "date_format": date_format,
    }
    urls: dict[str, Any] = {}
    sides = [
        reconcile_run.parse_side(left, "left", urls, left_where, csv_format, tz=left_tz),
        reconcile_run.parse_side(
            right, "right", urls, right_where, csv_format, tz=right_tz, columns=_pairs(mapping)
        ),
    ]
    sides = reconcile_run.without_footers(sides, skip_footer, [left_skip_footer, right_skip_footer])
    is_for_amounts = tolerance and len(tolerance) == 1 and "=" not in tolerance[0]
    options = {
        "key": _names(key),
        "compare": None if compare is None else _names(compare),
        "amounts": None if amounts is None else _names(amounts),
        "tolerance": tolerance[0] if tolerance and is_for_amounts else _pairs(tolerance),
        "types": _pairs(types),
    }
    are_equal = reconcile_run.compare(
        sides, urls, options, app_path=app_path, threads=threads, export=export, as_json=as_json
    )
    raise typer.Exit(0 if are_equal else 1)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _pairs(given: Pairs) -> dict[str, str]:
    pairs = [each.partition("=") for each in given or ()]
    for name, _, value in pairs:
        if not (name and value):
            raise UsageError(f"Expected COLUMN=VALUE, not {name or value!r}.")
    return {name.strip(): value.strip() for name, _, value in pairs}
