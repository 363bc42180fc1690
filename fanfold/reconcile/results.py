"""The figures of a finished comparison, which are stored once its differences are."""

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Literal, get_args

from pydantic import BaseModel

from fanfold.files.currencies import CURRENCIES
from fanfold.reconcile.plan import SIDES, Plan, Tally
from fanfold_shared.model.counters import EXACT, Counters
from fanfold_shared.store import alerts, reconciling
from fanfold_shared.store.core import Store

if TYPE_CHECKING:
    from fanfold.reconcile.comparing import Comparison

Kind = Literal["only_left", "only_right", "different", "duplicate"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_MOST_TOTALS = 15  # in a run's counters, where each takes six. The summary has them all.


class Total(BaseModel):
    column: str
    currency: str | None = None
    left: Decimal = Decimal(0)
    right: Decimal = Decimal(0)
    difference: Decimal = Decimal(0)  # left less right
    by_kind: dict[Kind, Decimal] = dict.fromkeys(KINDS, Decimal(0))  # left less right, in each
    carried: Decimal = Decimal(0)  # left less right, in the rows that are carried forward


class Result(BaseModel):
    left_rows: int = 0
    right_rows: int = 0
    counts: dict[Kind, int] = dict.fromkeys(KINDS, 0)
    carried: int = 0  # rows that may still get a partner, which are not differences yet
    totals: list[Total] = []
    footers: list[str] = []  # the lines of files that were left out

    def counters(self) -> Counters:
        counters: Counters = {"left_rows": self.left_rows, "right_rows": self.right_rows}
        counters |= {"carried": self.carried, **{str(kind): n for kind, n in self.counts.items()}}
        columns = [total.column for total in self.totals]
        for total in self.totals[:_MOST_TOTALS]:
            is_alone = columns.count(total.column) == 1
            name = total.column if is_alone else f"{total.column}.{total.currency or 'none'}"
            parts = [("left", total.left), ("right", total.right), *total.by_kind.items()]
            counters |= {f"{part}.{name:.180}": amount for part, amount in parts}
        return {name: amount for name, amount in counters.items() if amount or name == "left_rows"}


def load(store: Store, run_id: int) -> Result | None:
    stored = reconciling.read(store, run_id)
    return Result.model_validate_json(stored.result) if stored and stored.result else None


def save(
    store: Store,
    run_id: int,
    job: str,
    plan: Plan,
    comparison: "Comparison",
    tallies: Sequence[Tally],
    footers: list[str],
) -> Result:
    result = Result(left_rows=tallies[0].rows, right_rows=tallies[1].rows, footers=footers)
    result.totals = _totals(plan, comparison, tallies)
    unexplained = 0
    for kind, state, count in comparison.counts():
        unexplained += count if state == "open" else 0
        if state == "carried":
            result.carried += count
        else:
            result.counts[kind] += count
    writer = reconciling.ResultWriter(store, run_id)
    for found in comparison.in_key_order():
        writer.add_differences(found)
    for lines in comparison.unmatched() if plan.carry_seconds else ():
        writer.add_carried("\n".join(line for (line,) in lines))
    with store.change() as change:
        writer.finish(change, result.model_dump_json(), result.left_rows, result.right_rows)
        if unexplained and not reconciling.is_one_off(job):
            message = (
                f"Run {run_id} found {unexplained:,} open difference{'s' * (unexplained > 1)} "
                f"between {plan.labels[0]:.200} and {plan.labels[1]:.200}. "
                f"List them with `fanfold differences {run_id}`."
            )
            alerts.record(change, "differences", job, run_id, message)
    return result


def _totals(plan: Plan, comparison: "Comparison", tallies: Sequence[Tally]) -> list[Total]:
    by_kind = list(comparison.totals_by_kind())
    totals: dict[tuple[str, str], Total] = {}
    for field in plan.amounts:
        named = {each for tally in tallies for each in tally.totals.get(field.name, ())}
        named |= {currency for _, name, currency, _ in by_kind if name == field.name}
        for currency in sorted(named or {""}):
            code = _code_of(currency, named)
            shared = Total(column=field.name, currency=code or None)
            totals[field.name, currency] = totals.setdefault((field.name, code), shared)
    for side, tally in zip(SIDES, tallies, strict=True):
        for name, amounts in tally.totals.items():
            for currency, amount in amounts.items():
                total = totals[name, currency]
                setattr(total, side, EXACT.add(getattr(total, side), amount))
    for (place, kind), name, currency, amount in by_kind:
        total, signed = totals[name, currency], EXACT.minus(amount) if place else amount
        if kind == "carried":
            total.carried = EXACT.add(total.carried, signed)
        else:
            total.by_kind[kind] = EXACT.add(total.by_kind[kind], signed)
    distinct = [total for (_, code), total in totals.items() if code == (total.currency or "")]
    for total in distinct:
        # Both get the decimals of either, and 75.9 is written as 75.90.
        exponent = min(int(each.as_tuple().exponent) for each in (total.left, total.right))
        zero = Decimal(0).scaleb(-2 if exponent == -1 else exponent)
        total.left, total.right = EXACT.add(total.left, zero), EXACT.add(total.right, zero)
        total.difference = EXACT.subtract(total.left, total.right)
    return distinct


def _code_of(currency: str, named: set[str]) -> str:
    """A sign, or no currency at all, is totalled with the one currency that it can be."""
    if currency:
        fitting = named.intersection(CURRENCIES.get(currency, ()))
    else:
        fitting = {_code_of(each, named) for each in named if each}
    return fitting.pop() if len(fitting) == 1 else currency
