"""Opens a file as the right kind of sheet, and gives errors in reading it a place and a cure."""

from collections.abc import Callable, Sequence
from typing import Any

import duckdb
import sqlalchemy as sa

from fanfold.files import cells, opening
from fanfold.files.csv_sheet import CsvSheet
from fanfold.files.engine import Engine, first_line
from fanfold.files.kinds import File
from fanfold.files.sheet import ParquetSheet, Sheet
from fanfold_shared.model.errors import UsageError


def open_sheet(label: str, file: File, key: Sequence[str], engine: Engine) -> Sheet:
    """`key` names columns that the header must have. They tell it from a title."""
    version = opening.version_of(label)
    path = opening.unpacked(label, file, engine)
    kind = ParquetSheet if opening.is_parquet(path) else CsvSheet
    return kind(label, file, key, engine, path, version)


def as_text(where: Any) -> str | None:
    """A filter as SQL."""
    if isinstance(where, sa.ClauseElement):
        return str(where.compile(compile_kwargs={"literal_binds": True}))
    if where is None or isinstance(where, str):
        return where
    raise UsageError(f"where= takes SQL text or a SQLAlchemy condition, not {where!r:.60}.")


def reading(sheets: Sequence[Sheet], read: Callable[[], None]) -> None:
    """Call `read`, which queries the sheets, and turn DuckDB's errors into ones with a cure."""
    while True:
        try:
            read()
            break
        except duckdb.InterruptException:
            raise
        except duckdb.Error as error:
            for sheet in sheets:
                sheet.check_unchanged()
            if fault := cells.fault_in(str(error)):
                raise UsageError(_located(fault, sheets)) from None
            # A ragged file takes the slow way, through Python's more patient parser.
            suspects = [each for each in sheets if each.is_named_in(str(error))] or sheets
            if "CSV" not in str(error) or not any(each.tidy() for each in suspects):
                raise UsageError(f"Cannot read the rows: {first_line(error)}") from None
    for sheet in sheets:
        sheet.check_unchanged()


def _located(fault: cells.Fault, sheets: Sequence[Sheet]) -> str:
    own = (each for each in sheets if each.label == fault.label)
    line = next((each.line_of(fault.column, fault.value) for each in own), None)
    return fault.message(f"Line {line} of {fault.label}" if line else fault.label)
