"""The commands that compare two tables or files, and work through what differs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fanfold.cli.console import output, plain
from fanfold.cli.options import AppOption, JsonOption, load_app_or_tables
from fanfold_shared.model.errors import UsageError

commands = typer.Typer()

_SIDE = "URL#table, NAME#table for a database of the app, or a CSV, Excel or Parquet file."


def _option(help: str, *names: str, metavar: str | None = None, panel: str | None = None) -> Any:
    return typer.Option(
        *names, help=help, metavar=metavar, show_default=False, rich_help_panel=panel
    )


def _of_files(help: str) -> Any:
    return _option(help, panel="Files. For one side, put left- or right- before the name")


def _of_side(help: str, *names: str) -> Any:
    return _option(help, *names, panel="Each side")


Pairs = list[str] | None
OfOneFile = Annotated[str | None, typer.Option(hidden=True)]
Where = Annotated[str | None, _of_side("A SQL condition on its rows.")]
Zone = Annotated[str | None, _of_side("The zone of times that carry none. Default: UTC.")]
RunId = Annotated[int, typer.Argument(metavar="RUN", help="The run's number.")]
Export = Annotated[Path | None, _option("Write the differences as CSV.", "--output")]
_FILE_OPTIONS = (
    "encoding",
    "decimal",
    "date_format",
    "delimiter",
    "header",
    "sheet",
    "member",
    "skip_footer",
)


@commands.command("reconcile")
def reconcile_command(
    command: typer.Context,
    left: Annotated[str, typer.Argument(help=_SIDE)],
    right: Annotated[str, typer.Argument(help=_SIDE)],
    key: Annotated[str, _option("The columns that identify a row.", metavar="COL,...")],
    compare: Annotated[str | None, _option("Default: all that both sides have.")] = None,
    ignore: Annotated[Pairs, _option("Columns to leave out on purpose.", metavar="COL,...")] = None,
    context: Annotated[Pairs, _option("Columns to show, not compare.", metavar="COL,...")] = None,
    amounts: Annotated[str | None, _option("The columns to total. Default: decimals.")] = None,
    currency: Annotated[str | None, _option("The column to total them by.")] = None,
    mapping: Annotated[
        Pairs,
        _option(
            "Pair columns: amount=Betrag, 'amount=Credit - Debit'.",
            "--map",
            "--right-map",
            metavar="LEFT=RIGHT",
        ),
    ] = None,
    tolerance: Annotated[Pairs, _option("For money, or a column.", metavar="[COL=]GAP")] = None,
    types: Annotated[
        Pairs,
        _option("number, date, timestamp, time, uuid, json or text.", "--type", metavar="COL=TYPE"),
    ] = None,
    allow_empty: Annotated[bool, _option("Accept sides with no rows.", "--allow-empty")] = False,
    visible_only: Annotated[
        bool, _option("Accept that row-level security hides rows.", "--visible-only")
    ] = False,
    left_map: Annotated[
        Pairs, _of_side("As --map, for the left side: 'amount=cents / 100'.")
    ] = None,
    left_where: Where = None,
    right_where: Where = None,
    left_tz: Zone = None,
    right_tz: Zone = None,
    left_grouped: Annotated[
        bool, _of_side("Add up its rows of one key.", "--left-grouped")
    ] = False,
    right_grouped: Annotated[
        bool, _of_side("Add up its rows of one key.", "--right-grouped")
    ] = False,
    encoding: Annotated[
        str | None, _of_files("Default: UTF-8, or as a byte order mark says.")
    ] = None,
    decimal: Annotated[str | None, _of_files("The decimal mark: . or ,")] = None,
    date_format: Annotated[str | None, _of_files("Such as %d/%m/%Y.")] = None,
    delimiter: Annotated[str | None, _of_files("Default: one of , ; | and tab.")] = None,
    header: Annotated[str | None, _of_files("The columns' names, if the file has none.")] = None,
    sheet: Annotated[str | None, _of_files("Of a workbook that has several.")] = None,
    member: Annotated[str | None, _of_files("Of a zip file that has several.")] = None,
    skip_footer: Annotated[
        int | None, _of_files("How many last lines may be totals or notes.")
    ] = None,
    left_encoding: OfOneFile = None,
    right_encoding: OfOneFile = None,
    left_decimal: OfOneFile = None,
    right_decimal: OfOneFile = None,
    left_date_format: OfOneFile = None,
    right_date_format: OfOneFile = None,
    left_delimiter: OfOneFile = None,
    right_delimiter: OfOneFile = None,
    left_header: OfOneFile = None,
    right_header: OfOneFile = None,
    left_sheet: OfOneFile = None,
    right_sheet: OfOneFile = None,
    left_member: OfOneFile = None,
    right_member: OfOneFile = None,
    left_skip_footer: Annotated[int | None, typer.Option(hidden=True)] = None,
    right_skip_footer: Annotated[int | None, typer.Option(hidden=True)] = None,
    export: Export = None,
    threads: Annotated[int, typer.Option(min=1, max=8, help="Ranges compared at a time.")] = 4,
    as_json: JsonOption = False,
    app_path: AppOption = None,
) -> None:
    """Compare two tables or files by key. Exits 0 if equal, 1 if not, 2 if it cannot tell."""
    from fanfold.cli import reconcile_run

    def given(prefix: str, *names: str) -> dict[str, Any]:
        found = {name: it for name in names if (it := command.params[prefix + name]) is not None}
        return found | ({"header": _names(found["header"])} if "header" in found else {})

    def read_options() -> tuple[dict[str, Any], list[dict[str, Any]], dict[str, Any]]:
        own = [
            given(prefix, *_FILE_OPTIONS, "where", "tz", "grouped") | {"columns": _pairs(columns)}
            for prefix, columns in (("left_", left_map), ("right_", mapping))
        ]
        is_for_money = tolerance and len(tolerance) == 1 and "=" not in tolerance[0]
        return given("", *_FILE_OPTIONS, "visible_only"), own, {
            "key": _names(key),
            "compare": None if compare is None else _names(compare),
            "ignore": _names(",".join(ignore or ())),
            "context": _names(",".join(context or ())),
            "amounts": None if amounts is None else _names(amounts),
            "currency": currency,
            "tolerance": tolerance[0] if tolerance and is_for_money else _pairs(tolerance),
            "types": _pairs(types),
            "allow_empty": allow_empty,
        }  # fmt: skip

    are_equal = reconcile_run.compare(
        (left, right),
        read_options,
        app_path=app_path,
        threads=threads,
        export=export,
        as_json=as_json,
    )
    raise typer.Exit(0 if are_equal else 1)


@commands.command("differences")
def differences_command(
    run_id: RunId,
    kind: Annotated[str | None, _option("only_left, only_right, different or duplicate.")] = None,
    state: Annotated[str | None, _option("open, explained or carried.")] = None,
    search: Annotated[str | None, _option("Text in a key or a value.")] = None,
    limit: Annotated[int, typer.Option(help="How many to show.")] = 50,
    export: Export = None,
    as_json: JsonOption = False,
    app_path: AppOption = None,
) -> None:
    """List what a reconciliation found. Exits 1 if any is open, and 2 if it cannot tell."""
    from fanfold.cli import reconcile_run
    from fanfold.reconcile import differences

    if export:
        reconcile_run.clear_export(export)
    store = load_app_or_tables(app_path).store
    lines = differences.csv_lines(store, run_id, kind, state=state, search=search)
    if export:
        reconcile_run.write_export(export, lines)
    summary = differences.summary(store, run_id)
    assert summary is not None
    found = differences.page(store, run_id, kind, limit=limit, state=state, search=search)
    if as_json:
        output.out(found.model_dump_json(indent=2, ensure_ascii=True))
    else:
        for line in reconcile_run.report(summary, found.items, found.next_after is not None):
            output.print(plain(line))
    raise typer.Exit(1 if summary.open else 0)


@commands.command("explain")
def explain_command(
    run_id: RunId,
    key: Annotated[list[str], typer.Argument(help="The value of each column of the key.")],
    note: Annotated[str | None, _option("Why the sides differ here.")] = None,
    reopen: Annotated[bool, _option("Take the explanation back.", "--reopen")] = False,
    app_path: AppOption = None,
) -> None:
    """Mark a difference as explained. It stays so in later runs, until its values change."""
    from fanfold.cli import reconcile_run
    from fanfold.reconcile import differences

    if reopen == (note is not None):
        raise UsageError("Give either --note, to say why the sides differ, or --reopen.")
    store = load_app_or_tables(app_path).store
    number = differences.number_of(store, run_id, key)
    if note is None:
        marked = differences.reopen(store, run_id, number)
    else:
        marked = differences.explain(store, run_id, number, note)
    output.print(plain(reconcile_run.line_of(marked).strip()))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _pairs(given: Pairs) -> dict[str, str]:
    pairs = [each.partition("=") for each in given or ()]
    for name, _, value in pairs:
        if not (name and value):
            raise UsageError(f"Expected COLUMN=VALUE, not {name or value!r}.")
    return {name.strip(): value.strip() for name, _, value in pairs}
