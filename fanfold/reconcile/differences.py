"""Reads what a reconciliation found: a summary, a page at a time, or all of it as CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from itertools import chain, islice, zip_longest
from typing import Any, Literal, get_args

from pydantic import BaseModel

from fanfold.files.guessing import folded
from fanfold.reconcile.plan import SIDES, Plan
from fanfold.reconcile.results import KINDS as KINDS
from fanfold.reconcile.results import Kind as Kind
from fanfold.reconcile.results import Result
from fanfold.reconcile.results import Total as Total
from fanfold_shared.model import actors
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.store import reconciling
from fanfold_shared.store.core import Record, Store
from fanfold_shared.store.reconciling import Verdict
from fanfold_shared.store.work import control

State = Literal["open", "explained", "carried"]
STATES: tuple[State, ...] = get_args(State)
PAGE_LIMIT = 1000
NOTE_CHARACTERS = 1000
ENCODING = "utf-8-sig"  # of an export. Without the byte order mark, Excel garbles accents.
Values = dict[str, str | None]  # by column, as text; None is NULL

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


class Explanation(BaseModel):
    note: str
    by: str | None
    at: datetime


class Difference(BaseModel):
    number: int  # its place in the run's order, for `after=`
    kind: Kind
    state: State
    key: Values
    left: list[Values]  # no row or one, and of several the first few
    right: list[Values]
    left_rows: int
    right_rows: int
    left_sum: Values | None  # what several rows of a grouped side add up to
    right_sum: Values | None
    columns: list[str]  # those that differ, when the kind is `different`
    first_seen: datetime  # the slot of the first run in a row that had it
    age_days: int  # at this run's slot
    explanation: Explanation | None


class Page(BaseModel):
    key: list[str]
    compared: list[str]
    context: list[str] = []
    items: list[Difference]
    next_after: int | None  # None on the last page
    previous_before: int | None = None  # None on the first page


class Summary(Result):
    """`verdict` is "unknown", and the figures are 0, until all rows have been compared."""

    verdict: Verdict
    left: str
    right: str
    key: list[str]
    compared: list[str]
    context: list[str]
    left_out: list[str]  # the columns that are not compared
    tolerances: dict[str, Decimal]  # in seconds for dates and times
    remarks: list[str]  # the filters, formulas, grouping and carrying that were applied
    differences: int  # the explained ones too
    open: int
    explained: int

    @property
    def tolerance_in_words(self) -> str:
        return ", ".join(f"{name} {gap:f}" for name, gap in self.tolerances.items()) or "none"

    def lines(self) -> Iterator[str]:
        """What was compared, and the totals, for people."""
        yield f"Left:  {self.left}, {self.left_rows:,} rows"
        yield f"Right: {self.right}, {self.right_rows:,} rows"
        yield f"Compared by {', '.join(self.key)}: {', '.join(self.compared) or 'only the key'}"
        yield f"Not compared: {', '.join(self.left_out) or 'nothing'}"
        yield f"Tolerance: {self.tolerance_in_words}"
        yield from self.remarks
        yield from (f"Footer left out of {line}" for line in self.footers)
        for total in self.totals:
            yield (
                f"Total {total.column}{f' in {total.currency}' if total.currency else ''}: "
                f"{total.left:,f} left, {total.right:,f} right, {total.difference:,f} apart"
            )

    def conclusion(self) -> str:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self.counts.items() if count)
        parts = [f"Differences: {counts}"] if counts else []
        parts += [f"{self.explained:,} explained"] if self.explained else []
        parts += [f"{self.carried:,} carried forward"] if self.carried else []
        return "; ".join(parts) or ("Equal" if self.verdict == "equal" else "Nothing was compared")


def summary(store: Store, run_id: int) -> Summary | None:
    """None for a run of another kind of job, and for one that has not inspected its sides yet."""
    if (stored := reconciling.read(store, run_id)) is None:
        return None
    plan = Plan.model_validate_json(stored.plan)
    result = Result.model_validate_json(stored.result or "{}")
    explained = stored.explained or 0
    # A row that is explained while it is carried becomes an explained difference.
    result.carried = stored.carried or 0
    return Summary(
        **dict(result),
        verdict=reconciling.verdict_of(stored),
        left=plan.labels[0],
        right=plan.labels[1],
        key=[field.name for field in plan.key],
        compared=[field.name for field in plan.compared],
        context=[field.name for field in plan.context],
        left_out=plan.left_out,
        tolerances={field.name: field.tolerance for field in plan.compared if field.tolerance},
        remarks=list(_remarks(plan)),
        differences=(stored.open or 0) + explained,
        open=stored.open or 0,
        explained=explained,
    )


def _remarks(plan: Plan) -> Iterator[str]:
    for place, side in enumerate(SIDES):
        if where := plan.filters[place]:
            yield f"Only {side} rows where {where:.500}"
        for field in plan.compared:
            if folded(field.column(place).name) != folded(field.name):
                yield f"On the {side}, {field.name} is {field.column(place).name}"
        if plan.grouped[place]:
            summed = ", ".join(field.name for field in plan.amounts)
            yield f"On the {side}, the rows of one key are added up in {summed}"
    for field in plan.compared:
        holds = [field.column(place).holds for place in (0, 1)]
        if field.type == "date" and ("timestamp" in holds or sum(field.has_only_days) == 1):
            yield f"{field.name} is compared by day"
        if field.precision is not None:
            yield f"{field.name} is compared to {field.precision} decimals of a second"
    if plan.carry_seconds:
        yield f"Rows with no partner are carried forward for {plan.carry_seconds / 86_400:.3g} d"


def page(
    store: Store,
    run_id: int,
    kind: str | None = None,
    after: int | None = None,
    limit: int = 100,
    *,
    state: str | None = None,
    search: str | None = None,
    before: int | None = None,
) -> Page:
    """The differences past the one numbered `after`, or up to `before`, in the order of their keys.

    `search` looks in keys and values. Rows that are carried forward are listed only if `state` asks
    for them. The page is empty for a run that has not compared all its rows.
    """
    if not 1 <= limit <= PAGE_LIMIT:
        raise UsageError(f"A page holds 1 to {PAGE_LIMIT:,} differences, not {limit}.")
    for number in (after, before):
        if number is not None and not 0 <= number < 2**63:
            raise UsageError(f"after and before take the number of a difference, not {number}.")
    filters = _filters(kind, state, search)
    if (stored := reconciling.read(store, run_id)) is None:
        return Page(key=[], compared=[], items=[], next_after=None)
    plan, is_backward = Plan.model_validate_json(stored.plan), before is not None
    start = before if is_backward else after
    found = (
        _matching(store, run_id, filters, start, is_backward, limit + 1) if stored.result else ()
    )
    rows = list(islice(found, limit + 1))
    has_more, rows = len(rows) > limit, sorted(rows[:limit], key=lambda row: row.number)
    has_next, has_previous = (True, has_more) if is_backward else (has_more, after is not None)
    return Page(
        key=[field.name for field in plan.key],
        compared=[field.name for field in plan.compared],
        context=[field.name for field in plan.context],
        items=_differences(store, run_id, plan, rows),
        next_after=rows[-1].number if rows and has_next else None,
        previous_before=rows[0].number if rows and has_previous else None,
    )


def _filters(kind: str | None, state: str | None, search: str | None) -> reconciling.Filters:
    if kind is not None and kind not in KINDS:
        raise unknown("kind of difference", kind, KINDS)
    if state is not None and state not in STATES:
        raise unknown("state of a difference", state, STATES)
    return reconciling.Filters(kind, [state] if state else STATES[:2], (search or "").strip())


def _matching(
    store: Store,
    run_id: int,
    filters: reconciling.Filters,
    start: int | None = None,
    is_backward: bool = False,
    size: int = PAGE_LIMIT,
) -> Iterator[Record]:
    sought, size = filters.search.casefold(), PAGE_LIMIT if filters.search else size

    def has_it(row: Record) -> bool:
        key, left, right, *_ = json.loads(row.content)
        return any(sought in (value or "").casefold() for value in chain(key, *left, *right))

    while rows := reconciling.read_differences(store, run_id, filters, start, is_backward, size):
        yield from filter(has_it, rows) if sought else rows
        start = rows[-1].number


def _differences(store: Store, run_id: int, plan: Plan, rows: list[Record]) -> list[Difference]:
    key, slot = [field.name for field in plan.key], control.find(store, run_id).scheduled_for
    notes = reconciling.explanations_of(store, run_id, rows)

    def values(row: list[str | None], side: int) -> Values:
        named = zip(plan.fields[len(key) :], row, strict=False)
        return {field.name: value for field, value in named if field.columns[side]}

    def summed(row: list[str | None] | None, side: int) -> Values | None:
        return values(row[: len(plan.compared)], side) if row else None  # context has no sum

    def difference(row: Record) -> Difference:
        key_values, left, right, left_rows, right_rows, columns, *sums = json.loads(row.content)
        left_sum, right_sum = sums or (None, None)
        first_seen, note = _first_seen(row.since, slot), notes.get(row.identity)
        return Difference(
            number=row.number,
            kind=row.kind,
            state=row.state,
            key=dict(zip(key, key_values, strict=True)),
            left=[values(each, 0) for each in left],
            right=[values(each, 1) for each in right],
            left_rows=left_rows,
            right_rows=right_rows,
            left_sum=summed(left_sum, 0),
            right_sum=summed(right_sum, 1),
            columns=columns,
            first_seen=first_seen,
            age_days=_age_days(first_seen, slot),
            explanation=_explanation(note) if note else None,
        )

    return list(map(difference, rows))


def _explanation(row: Record) -> Explanation:
    at = datetime.fromtimestamp(row.created_at, UTC)
    return Explanation(note=row.note, by=row.explained_by, at=at)


def _first_seen(since: float | None, slot: datetime) -> datetime:
    return datetime.fromtimestamp(since, UTC) if since else slot


def _age_days(first_seen: datetime, slot: datetime) -> int:
    return int((slot - first_seen).total_seconds() + 3600) // 86_400  # a day can have 23 hours


def explain(store: Store, run_id: int, number: int, note: str) -> Difference:
    """Mark a difference as explained, here and in later runs, for as long as its values stay."""
    if not 0 < len(note := note.strip()) <= NOTE_CHARACTERS:
        raise UsageError(f"Say why in a note of 1 to {NOTE_CHARACTERS:,} characters.")
    return _mark(store, run_id, number, note)


def reopen(store: Store, run_id: int, number: int) -> Difference:
    """Take back an explanation."""
    return _mark(store, run_id, number, None)


def _mark(store: Store, run_id: int, number: int, note: str | None) -> Difference:
    plan, by = _finished_plan(store, run_id), actors.current().name
    row = reconciling.mark(store, run_id, number, note, by) if 0 <= number < 2**63 else None
    if row is None:
        raise UsageError(f"Run {run_id} has no difference numbered {number}.")
    return _differences(store, run_id, plan, [row])[0]


def number_of(store: Store, run_id: int, key: list[str]) -> int:
    """The number of the difference that has these values in its key. NULL is given as ""."""
    _finished_plan(store, run_id)
    for row in _matching(store, run_id, reconciling.Filters(None, STATES, max(key, key=len))):
        if [value or "" for value in json.loads(row.content)[0]] == key:
            return int(row.number)
    raise UsageError(f"Run {run_id} has no difference with the key {', '.join(key)!r}.")


def _finished_plan(store: Store, run_id: int) -> Plan:
    if (stored := reconciling.read(store, run_id)) is None:
        raise UsageError(f"Run {run_id} has not compared anything.")
    if stored.result is None:
        raise UsageError(f"Run {run_id} has not compared all its rows. Let it finish, or retry it.")
    if control.find(store, run_id).pruned_at:
        raise UsageError(f"Run {run_id} is too old, and its differences have been deleted.")
    return Plan.model_validate_json(stored.plan)


def csv_lines(
    store: Store,
    run_id: int,
    kind: str | None = None,
    *,
    state: str | None = None,
    search: str | None = None,
) -> Iterator[str]:
    """A header, then a line for each difference, or for each kept row of a key that has several."""
    plan, filters = _finished_plan(store, run_id), _filters(kind, state, search)
    return _as_csv(_export(store, run_id, plan, _matching(store, run_id, filters)))


def _export(
    store: Store, run_id: int, plan: Plan, found: Iterator[Record]
) -> Iterator[list[str | None]]:
    rest, slot = plan.fields[len(plan.key) :], control.find(store, run_id).scheduled_for
    places = [(side, n) for n, field in enumerate(rest) for side in (0, 1) if field.columns[side]]
    yield [
        "kind",
        *(field.name for field in plan.key),
        *(f"{SIDES[side]}_{rest[n].name}" for side, n in places),
        *("left_rows", "right_rows", "differ", "state", "age_days", "note"),
    ]
    no_row, age_of = [None] * len(rest), cache(lambda it: _age_days(_first_seen(it, slot), slot))
    while rows := list(islice(found, PAGE_LIMIT)):
        notes: Mapping[str, Any] = reconciling.explanations_of(store, run_id, rows)
        for row in rows:
            _, kind, content, state, identity, since = row
            key, left, right, left_rows, right_rows, columns, *_ = json.loads(content)
            age = age_of(since)
            note = notes[identity].note if identity in notes else None
            tail = [str(left_rows), str(right_rows), ", ".join(columns), state, str(age), note]
            for sides in zip_longest(left, right, fillvalue=no_row):
                yield [kind, *key, *[sides[side][n] for side, n in places], *tail]


def _as_csv(rows: Iterable[list[str | None]]) -> Iterator[str]:
    line = io.StringIO()
    writer = csv.writer(line)
    for row in rows:
        writer.writerow([_defused(it) if it and not it[0].isalnum() else it for it in row])
        yield line.getvalue()
        line.seek(0)
        line.truncate()


def _defused(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell
