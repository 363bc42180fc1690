"""Reads a side that is a file, or several files with the same columns."""

import os
import re
import time
from typing import Any

from fanfold.files.engine import Engine
from fanfold.files.guessing import folded
from fanfold.files.kinds import File, NotReady
from fanfold.files.opening import version_of
from fanfold.files.reading import as_text, open_sheet
from fanfold.reconcile import values
from fanfold.reconcile.plan import Column, Held, Plan
from fanfold.reconcile.values import Relation
from fanfold_shared.model.errors import UsageError

_SETTLING_SECONDS = 2.0
_HOLDINGS: dict[str, Held] = {
    r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?": "integer",
    r"DECIMAL\(\d+,\d+\)": "decimal",
    "FLOAT|DOUBLE": "float",
    "BOOLEAN": "boolean",
    "DATE": "date",
    r"TIMESTAMP[\w ]*": "timestamp",
    "TIME": "time",
    "UUID": "uuid",
    "JSON": "json",
}


class FileReader:
    def __init__(
        self, side: File, place: int, key: list[str], ctx: Any, engine: Engine, waits: bool = False
    ) -> None:
        """With `waits`, a file must have stood still for two seconds, or it may be half written."""
        self.side, self.place, self.date_format = side, place, side.date_format
        given = side.path(ctx) if callable(side.path) else side.path
        paths = [
            os.fspath(it) for it in ([given] if isinstance(given, str | os.PathLike) else given)
        ]
        if not paths:
            raise NotReady("The list of files to compare is empty.")
        self.label = ", ".join(paths)
        self.filter = as_text(side.where(ctx) if callable(side.where) else side.where)
        for path in paths if waits else ():
            version = version_of(path)
            if 0 <= (age := time.time() - version[0]) < _SETTLING_SECONDS:
                time.sleep(_SETTLING_SECONDS - age)
                if version_of(path) != version:
                    raise NotReady(f"{path} is still being written.")
        renamed = {folded(ours): theirs for ours, theirs in side.columns.items()}
        own_key = [renamed.get(folded(name), name) for name in key]
        self.sheets = [open_sheet(path, side, own_key, engine) for path in paths]
        for sheet in self.sheets[1:]:
            if odd := {*map(folded, sheet.names)} - {*map(folded, self.sheets[0].names), ""}:
                raise UsageError(
                    f"{sheet.label} has a column {odd.pop()!r}, which {paths[0]} lacks. "
                    "The files of one side must have the same columns."
                )

    def describe(self) -> list[Column]:
        first = self.sheets[0]
        return [
            Column(name=name, holds=_held(type_))
            for name, type_ in zip(first.names, first.types, strict=True)
            if name
        ]

    def sample(self, column: Column) -> list[str]:
        return [
            cell
            for sheet in self.sheets
            if column.name in sheet.names
            for cell in sheet.cells_of(sheet.names.index(column.name))
        ]

    def is_empty(self) -> bool:
        return not any(sheet.sample for sheet in self.sheets)

    def footers(self) -> list[str]:
        return [f"{sheet.label}: {line:.200}" for sheet in self.sheets for line in sheet.footer]

    def relations(self, plan: Plan) -> list[Relation]:
        relations = []
        for sheet in self.sheets:
            places = {each.name: sheet.place_of(each.name) for each in plan.sources(self.place)}
            cells = {name: (f"c{at}", sheet.spelling(at)) for name, at in places.items()}
            read = values.of_side(plan, self.place, sheet.label, cells, is_file=True)
            relations.append(Relation(self.place, sheet.rows(self.filter), read))
        return relations


def _held(type_: str) -> Held:
    return next((held for form, held in _HOLDINGS.items() if re.fullmatch(form, type_)), "untyped")
