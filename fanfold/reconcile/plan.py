"""The plan of a reconciliation: which columns are compared, and how the sides are divided.

It is stored once for each run, and all workers follow it.
"""

from decimal import Decimal
from functools import cached_property
from typing import Literal

from pydantic import BaseModel

from fanfold_shared.store import reconciling
from fanfold_shared.store.core import Store

# How the two sides' values are compared.
Type = Literal["number", "date", "timestamp", "uuid", "text"]
# What one side holds. A CSV file's cells, like a SQLite column with no type, are "untyped".
Held = Literal[
    "integer", "decimal", "float", "boolean", "date", "timestamp", "time", "uuid", "binary",
    "text", "untyped",
]  # fmt: skip


class Column(BaseModel):
    """A column as one side declares it."""

    name: str
    holds: Held
    digits: int | None = None  # after the point, of a decimal or of a timestamp's seconds
    is_zoned: bool = False
    is_nullable: bool = True


class Field(BaseModel):
    """A column of each side, and how the two are compared."""

    name: str
    type: Type
    columns: tuple[Column, Column]
    is_key: bool
    is_amount: bool = False
    tolerance: Decimal = Decimal(0)  # seconds, for dates and timestamps


class Copy(BaseModel):
    """One side as it was read into Fanfold's database."""

    name: str
    buckets: set[int]


class Plan(BaseModel):
    labels: tuple[str, str]
    fields: list[Field]  # the key's come first
    left_out: list[str]  # the columns that are not compared
    trims_text: bool  # a CSV file cannot tell NULL from '', and people pad its cells

    # The sides are either read in place, in ranges of one field, or copied into buckets.
    cut_by: int | None = None
    cuts: list[int | str] = []
    is_unique: tuple[bool, bool] = (False, False)  # whether an index rules out duplicates
    copies: list[Copy] = []

    @cached_property
    def key(self) -> list[Field]:
        return [field for field in self.fields if field.is_key]

    @cached_property
    def compared(self) -> list[Field]:
        return [field for field in self.fields if not field.is_key]

    @cached_property
    def amounts(self) -> dict[int, Field]:
        """The fields that are totalled, by their position in a line."""
        return {place: field for place, field in enumerate(self.fields) if field.is_amount}


def load(store: Store, run_id: int) -> Plan | None:
    stored = reconciling.read_plan(store, run_id) if 0 < run_id < 2**63 else None
    return Plan.model_validate_json(stored) if stored else None
