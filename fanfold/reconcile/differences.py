"""Reads what a reconciliation found: a summary, a page at a time, or all of it as CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain, zip_longest
from typing import Any, Literal, Protocol, get_args

from pydantic import BaseModel

from fanfold.reconcile import plan as plans
from fanfold.reconcile.plan import Plan
from fanfold_shared.model.counters import EXACT, Zeroed
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.store import reconciling
from fanfold_shared.store.core import Store
from fanfold_shared.store.work import control

Kind = Literal["only_left", "only_right", "different", "duplicate"]
KINDS: tuple[Kind, ...] = get_args(Kind)
PAGE_LIMIT = 1000
Values = dict[str, str | None]  # by column, as text; None is NULL

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


class _StoredDifference(Protocol):
    number: int
    kind: Any
    content: str


class Difference(BaseModel):
    number: int  # its place in the run's order, for `after=`
    kind: Kind
    key: Values
    left: list[Values]  # no row or one, and of a duplicate the first few
    right: list[Values]
    left_rows: int
    right_rows: int
    columns: list[str]  # those that differ, when the kind is `different`


class Page(BaseModel):
    key: list[str]
    compared: list[str]
    items: list[Difference]
    next_after: int | None  # None on the last page


class Total(BaseModel):
    column: str
    left: Decimal
    right: Decimal
    difference: Decimal  # left less right
    by_kind: dict[Kind, Decimal]  # how much of it each kind of difference accounts for


class Summary(BaseModel):
    """The figures so far. `verdict` is "unknown" unless the run succeeded over some rows."""

    verdict: Literal["equal", "different", "unknown"]
    left: str
    right: str
    key: list[str]
    compared: list[str]
    left_out: list[str]  # the columns that are not compared
    left_rows: int
    right_rows: int
    counts: dict[Kind, int]
    differences: int
    totals: list[Total]


def summary(store: Store, run_id: int) -> Summary | None:
    """None for a run of another kind of job, and for one that has not read its sides yet."""
    if (plan := plans.load(store, run_id)) is None:
        return None
    # The state is read first, so that a final state comes with final counters.
    has_succeeded = control.find(store, run_id).state == "succeeded"
    counters = Zeroed(control.totals_of(store, run_id).counters)
    counts = {kind: int(counters[kind]) for kind in KINDS}
    found = sum(counts.values())
    is_known = has_succeeded and (found or (counters["left_rows"] and counters["right_rows"]))
    return Summary(
        verdict=("different" if found else "equal") if is_known else "unknown",
        left=plan.labels[0],
        right=plan.labels[1],
        key=[field.name for field in plan.key],
        compared=[field.name for field in plan.compared],
        left_out=plan.left_out,
        left_rows=int(counters["left_rows"]),
        right_rows=int(counters["right_rows"]),
        counts=counts,
        differences=found,
        totals=[_total(field.name, counters) for field in plan.amounts.values()],
    )


def page(
    store: Store, run_id: int, kind: str | None = None, after: int | None = None, limit: int = 100
) -> Page:
    """The differences past the one numbered `after`. It is empty for other jobs' runs."""
    if kind is not None and kind not in KINDS:
        raise unknown("kind of difference", kind, KINDS)
    if not 1 <= limit <= PAGE_LIMIT:
        raise UsageError(f"A page holds 1 to {PAGE_LIMIT:,} differences, not {limit}.")
    if after is not None and not 0 <= after < 2**63:
        raise UsageError(f"after takes the number of a difference, not {after}.")
    if (plan := plans.load(store, run_id)) is None:
        return Page(key=[], compared=[], items=[], next_after=None)
    key, compared = [each.name for each in plan.key], [each.name for each in plan.compared]

    def difference(row: _StoredDifference) -> Difference:
        key_values, left, right, left_rows, right_rows, columns = json.loads(row.content)
        return Difference(
            number=row.number,
            kind=row.kind,
            key=dict(zip(key, key_values, strict=True)),
            left=[dict(zip(compared, values, strict=True)) for values in left],
            right=[dict(zip(compared, values, strict=True)) for values in right],
            left_rows=left_rows,
            right_rows=right_rows,
            columns=columns,
        )

    rows = reconciling.read_differences(store, run_id, kind, after, limit + 1)
    items = [difference(row) for row in rows[:limit]]
    next_after = items[-1].number if len(rows) > limit else None
    return Page(key=key, compared=compared, items=items, next_after=next_after)


def csv_lines(store: Store, run_id: int) -> Iterator[str]:
    """A header, then a line for each difference, or for each kept row of a duplicate."""
    if (plan := plans.load(store, run_id)) is None:
        raise UsageError(f"Run {run_id} has not compared anything.")
    return _as_csv(_export(store, run_id, plan))


def _total(name: str, counters: Zeroed) -> Total:
    left, right = Decimal(counters[f"left.{name}"]), Decimal(counters[f"right.{name}"])
    by_kind = {kind: Decimal(counters[f"{kind}.{name}"]) for kind in KINDS}
    difference = EXACT.subtract(left, right)
    return Total(column=name, left=left, right=right, difference=difference, by_kind=by_kind)


def _export(store: Store, run_id: int, plan: Plan) -> Iterator[list[str | None]]:
    compared = [field.name for field in plan.compared]
    paired = [f"{side}_{name}" for name in compared for side in ("left", "right")]
    yield [
        "kind",
        *(field.name for field in plan.key),
        *paired,
        "left_rows",
        "right_rows",
        "differ",
    ]
    no_row, after = [None] * len(compared), None
    while rows := reconciling.read_differences(store, run_id, None, after, PAGE_LIMIT):
        for _, number, kind, content in rows:
            key, left, right, left_rows, right_rows, columns = json.loads(content)
            notes = [str(left_rows), str(right_rows), ", ".join(columns)]
            for sides in zip_longest(left, right, fillvalue=no_row):
                yield [kind, *key, *chain.from_iterable(zip(*sides, strict=True)), *notes]
            after = number


def _as_csv(rows: Iterable[list[str | None]]) -> Iterator[str]:
    line = io.StringIO()
    writer = csv.writer(line)
    for row in rows:
        writer.writerow(map(_defused, row))
        yield line.getvalue()
        line.seek(0)
        line.truncate()


def _defused(cell: str | None) -> str | None:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_formula = cell and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
