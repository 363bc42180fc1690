"""What a dry run found."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from fanfold.status.logs import LogLine
from fanfold.status.models import format_duration

WARNING = (
    "Calls outside the database are real: a dry run sends the same requests, messages and files "
    "as a run. What it writes to the database is rolled back."
)
Verb = Literal["inserted", "updated", "deleted", "upserted"]
Values = dict[str, str | None]


class Example(BaseModel):
    """One row, just before and after a statement. An update gives only the columns that differ."""

    verb: Verb
    key: Values
    before: Values | None
    after: Values | None

    def columns(self) -> list[str]:
        """Such as "cents: 100 -> 101"."""
        sides = [side for side in (self.before, self.after) if side is not None]
        names = sides[-1] if sides else ()
        shown = {name: [_shown(side.get(name)) for side in sides] for name in names}
        return [f"{name}: {' -> '.join(values)}" for name, values in shown.items()] or ["no change"]

    def heading(self) -> str:
        return ", ".join([self.verb, *(f"{name}={_shown(key)}" for name, key in self.key.items())])


def _shown(value: str | None) -> str:
    return "NULL" if value is None else value or '""'


class TableChanges(BaseModel):
    """The counts add up its statements, so a row that two of them change counts twice."""

    table: str
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    upserted: int = 0
    examples: list[Example] = []

    def in_words(self) -> str:
        counts = self.model_dump(exclude={"table", "examples"}, exclude_defaults=True)
        return ", ".join(f"{count:,} {verb}" for verb, count in counts.items())


class SeenStatement(BaseModel):
    sql: str
    calls: int = 0
    seconds: float = 0


class RowError(BaseModel):
    key: str | None
    error: str = Field(description="Its summary, a blank line, and its traceback.")


class Estimate(BaseModel):
    seconds: float
    basis: str = Field(description="What it assumes, in words.")


class Rehearsal(BaseModel):
    """All counts are the sample's, except `items_total`."""

    warning: str = WARNING
    job: str
    items_total: int = Field(default=0, description="In the source. An estimate under `.then`.")
    items_done: int = 0
    items_failed: int = 0
    seconds: float = 0
    estimate: Estimate | None = Field(default=None, description="For the whole run.")
    counters: dict[str, int | Decimal] = {}
    tables: list[TableChanges] = []
    statements: list[SeenStatement] = []
    errors: list[RowError] = []
    error: str | None = Field(default=None, description="Why a run as a whole would fail.")
    logs: list[LogLine] = []
    notes: list[str] = []

    @property
    def has_failed(self) -> bool:
        return bool(self.error or self.items_failed)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def summary(self) -> str:
        failed = f", {self.items_failed:,} failed" if self.items_failed else ""
        return (
            f"Dry run of {self.job}: {self.items_done:,} of {self.items_total:,} done{failed} in "
            f"{format_duration(self.seconds)}, and rolled back."
        )

    def forecast(self) -> str | None:
        if not (found := self.estimate):
            return None
        return f"The whole run should take about {format_duration(found.seconds)}, {found.basis}."
