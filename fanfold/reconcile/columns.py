"""One side's columns under the reconciliation's names, and amounts that are worked out."""

import re
from typing import Literal

from fanfold.files.guessing import folded
from fanfold.reconcile.files import FileReader
from fanfold.reconcile.plan import Column, Field
from fanfold.reconcile.tables import TableReader
from fanfold_shared.model.errors import UsageError, unknown

Reader = TableReader | FileReader

_FORMULA = re.compile(
    r"(?P<minus>-\s*)?(?P<terms>.+?)(\s+\*\s+(?P<sign>.+?))?(\s*(?P<by>[/*])\s*1(?P<zeros>0+))?"
)


class Columns:
    def __init__(self, reader: Reader) -> None:
        self.reader, self._all = reader, reader.describe()
        self._label = reader.label
        self._renamed = reader.side.columns
        self._ours = {self.find(name).name: name for name in self._renamed}

    def our(self, column: Column) -> str:
        return self._ours.get(column.name, column.name)

    def names(self) -> list[str]:
        taken = set(map(folded, self._renamed))  # a column of such a name is not compared
        used = {each.name for name in self._renamed for each in self.find(name).sources}
        own = [
            self.our(column)
            for column in self._all
            if column.name in self._ours
            or not (folded(column.name) in taken or column.name in used)
        ]
        return list(dict.fromkeys([*own, *self._renamed]))

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.names())

    def unused(self, fields: list[Field], place: int) -> list[Column]:
        compared = (field.column(place) for field in fields if not field.is_context)
        used = {each.name for column in compared for each in column.sources}
        return [column for column in self._all if column.name not in used]

    def find(self, name: str) -> Column:
        renamed = {folded(ours): theirs for ours, theirs in self._renamed.items()}
        own = renamed.get(folded(name))
        return self._named(name) if own is None else self._named_or_worked_out(own)

    def _named(self, name: str) -> Column:
        found = [column for column in self._all if column.name == name]
        found = found or [column for column in self._all if folded(column.name) == folded(name)]
        if not found:
            raise unknown(f"column of {self._label}:", name, [each.name for each in self._all])
        if len(found) > 1:
            raise UsageError(f"{self._label} has two columns named {name!r}. Rename one.")
        return found[0]

    def _named_or_worked_out(self, text: str) -> Column:
        """A column, or a formula such as `Credit - Debit`, `-Amount` or `cents / 100`."""
        names = {folded(column.name) for column in self._all}
        formula = _FORMULA.fullmatch(text.strip())
        if folded(text) in names or not formula:
            return self._named(text)
        parts, tight = (re.split(it, formula["terms"]) for it in (r"\s+([-+])\s+", "([-+])"))
        if folded(formula["terms"]) in names:
            parts = [formula["terms"]]
        elif {*map(folded, tight[::2])} <= names:
            parts = tight
        signs: list[Literal["+", "-"]] = ["-" if formula["minus"] else "+"]
        signs += ["-" if sign == "-" else "+" for sign in parts[1::2]]
        terms = list(zip(signs, map(self._named, parts[::2]), strict=True))
        return Column(
            name=text,
            holds="untyped",
            terms=terms,
            shift=len(formula["zeros"] or "") * (-1 if formula["by"] == "/" else 1),
            signed_by=self._named(formula["sign"]) if formula["sign"] else None,
        )
