"""The plan of a reconciliation: which columns are compared, and how the sides are divided.

It is stored once for each run, and all workers follow it.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import BaseModel

from fanfold.files.cells import Type
from fanfold_shared.model.counters import EXACT
from fanfold_shared.store import reconciling
from fanfold_shared.store.core import Store

VERSION = 1  # of how the sides are copied. A run cannot go on under another.
SIDES = ("left", "right")

# What one side holds. A CSV file's cells, like a SQLite column with no type, are "untyped".
Held = Literal[
    "integer", "decimal", "float", "boolean", "date", "timestamp", "time", "uuid", "binary",
    "json", "text", "untyped",
]  # fmt: skip


class Column(BaseModel):
    """A column as one side declares it, or an amount that is worked out from its columns."""

    name: str
    holds: Held
    digits: int | None = None  # after the point, of a decimal or of a timestamp's seconds
    is_zoned: bool = False
    is_nullable: bool = True
    is_single: bool = False  # a float of single precision
    is_checked: bool = False  # whether a server holds its values to its type, as SQLite does not

    terms: list[tuple[Literal["+", "-"], "Column"]] = []
    shift: int = 0  # the sum of the terms is multiplied by ten to this power
    signed_by: "Column | None" = None  # holds D or C, for debit or credit

    @property
    def sources(self) -> list["Column"]:
        terms = [column for _, column in self.terms] or [self]
        return [*terms, self.signed_by] if self.signed_by else terms


class Field(BaseModel):
    """A column of each side, and how the two are compared."""

    name: str
    type: Type
    columns: tuple[Column | None, Column | None]  # only context may lack one
    is_key: bool
    is_context: bool = False  # shown with a difference, and not compared
    is_amount: bool = False
    is_currency: bool = False
    tolerance: Decimal = Decimal(0)  # seconds, for dates and times
    precision: int | None = None  # the fewer digits of a second, where the sides' differ
    has_only_days: tuple[bool, bool] = (False, False)  # by its first rows, which made it a date

    def column(self, side: int) -> Column:
        column = self.columns[side]
        assert column is not None
        return column


class Tally(BaseModel):
    """How many rows, and the total of each amount in each currency. "" is no currency."""

    rows: int = 0
    totals: dict[str, dict[str, Decimal]] = {}

    @classmethod
    def of(cls, plan: "Plan", groups: Iterable[Sequence[Any]]) -> Self:
        """From a server's rows of a currency, a count and each amount's sum."""
        tally = cls()
        for currency, rows, *sums in groups:
            tally.rows += rows
            for field, total in zip(plan.amounts, sums if rows else (), strict=False):
                tally.add(field.name, currency or "", Decimal(total or 0))
        return tally

    def add(self, name: str, currency: str, amount: Decimal) -> None:
        totals, currency = self.totals.setdefault(name, {}), currency.strip().upper()
        totals[currency] = EXACT.add(totals.get(currency, 0), amount)

    def take(self, other: "Tally") -> None:
        self.rows += other.rows
        for name, totals in other.totals.items():
            for currency, amount in totals.items():
                self.add(name, currency, amount)


class Plan(BaseModel):
    version: int = 0
    labels: tuple[str, str]
    filters: tuple[str | None, str | None] = (None, None)
    grouped: tuple[bool, bool] = (False, False)
    fields: list[Field]  # the key's, then those compared, then context
    left_out: list[str]  # the columns that are not compared
    trims_text: bool  # a CSV file cannot tell NULL from '', and people pad its cells
    carry_seconds: float = 0

    # Two tables may be narrowed down in place: by ranges of one field, or by buckets of the key.
    is_unique: tuple[bool, bool] = (False, False)  # whether an index rules out duplicates
    cut_by: int | None = None
    cuts: list[int | str] = []
    unequal_buckets: str | None = None  # a bit for each bucket, in hexadecimal
    tallies: list[Tally] = []  # of each side, from those buckets

    @cached_property
    def key(self) -> list[Field]:
        return [field for field in self.fields if field.is_key]

    @cached_property
    def compared(self) -> list[Field]:
        return [field for field in self.fields if not (field.is_key or field.is_context)]

    @cached_property
    def context(self) -> list[Field]:
        return [field for field in self.fields if field.is_context]

    @cached_property
    def amounts(self) -> list[Field]:
        return [field for field in self.fields if field.is_amount]

    @cached_property
    def currency(self) -> Field | None:
        return next((field for field in self.fields if field.is_currency), None)

    def sources(self, side: int) -> list[Column]:
        """The side's own columns that are read, each once."""
        columns = (column for field in self.fields if (column := field.columns[side]))
        return list({each.name: each for column in columns for each in column.sources}.values())


def load(store: Store, run_id: int) -> Plan | None:
    stored = reconciling.read(store, run_id)
    return Plan.model_validate_json(stored.plan) if stored else None
