"""Turns what a handler gives `ctx.insert` or `ctx.update` into columns.

Whole columns can be checked and converted in C, with no Python for each row.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice
from operator import itemgetter, methodcaller
from typing import Any

from fanfold_shared.model.errors import UsageError

Columns = dict[str, list[Any]]  # lists of one length

_ROWS_AT_ONCE = 10_000


def length_of(columns: Columns) -> int:
    """A row that gives no column comes alone."""
    return len(next(iter(columns.values()), [None]))


def dicts_of(columns: Columns) -> list[dict[str, Any]]:
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows] or [{}]


def runs_of(rows: Any) -> Iterator[Columns]:
    """Neighbouring rows that have the same keys, in their order and a bounded number at a time."""
    if hasattr(rows, "iloc") or hasattr(rows, "to_pydict") or hasattr(rows, "iter_slices"):
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield _of_frame(rows[start : start + _ROWS_AT_ONCE])
        return
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise _not_rows(rows)
    rows = [rows] if isinstance(rows, Mapping) else rows
    # A generator may fill one dict anew for each row, so each is copied as it comes.
    unread = iter(rows) if isinstance(rows, list) else map(_as_dict, rows)
    while some := list(islice(unread, _ROWS_AT_ONCE)):
        yield from _of_dicts(some if set(map(type, some)) == {dict} else list(map(_as_dict, some)))


def _of_dicts(rows: list[dict[str, Any]]) -> Iterator[Columns]:
    def columns_of(alike: list[dict[str, Any]]) -> Columns:
        return {name: list(map(itemgetter(name), alike)) for name in alike[0]}

    try:
        whole = columns_of(rows) if len(set(map(len, rows))) == 1 else None
    except KeyError:
        whole = None
    if whole:
        yield whole
        return
    for names, run in groupby(rows, methodcaller("keys")):
        alike = list(run)
        yield from [columns_of(alike)] if names else alike


def _as_dict(row: Any) -> dict[str, Any]:
    if type(row) is dict:
        return row.copy()
    if not (isinstance(row, Mapping) or hasattr(row, "_asdict")):
        raise _not_rows(row)
    return dict(row if isinstance(row, Mapping) else row._asdict())


def _of_frame(frame: Any) -> Columns:
    if hasattr(frame, "to_pydict"):  # Arrow
        _check_names(frame.schema.names)
        return dict(frame.to_pydict())
    if not hasattr(frame, "columns"):
        raise _not_rows(frame)
    if not hasattr(frame, "iloc"):  # Polars
        return dict(frame.to_dict(as_series=False))
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    _check_names(list(frame.columns))
    # pandas writes a missing value as NaN, NaT or NA.
    return dict(frame.astype(object).where(frame.notna(), None).to_dict("list"))


def _check_names(names: list[Any]) -> None:
    if len(set(names)) < len(names):
        raise UsageError("The data frame has two columns of one name. Drop or rename one.")
    if not names:
        raise UsageError("The data frame has rows, but no columns.")


def _not_rows(given: object) -> UsageError:
    return UsageError(
        "ctx.insert and ctx.update take dicts of column names and values, or a data frame, and "
        f"were given a {type(given).__name__}."
    )
