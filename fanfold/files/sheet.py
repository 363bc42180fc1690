"""One file as a table of text, whatever its format. Parquet needs little more than this."""

from collections.abc import Sequence
from pathlib import Path

import duckdb

from fanfold.files import cells, guessing, opening
from fanfold.files.engine import Engine, first_line, quoted, read_parquet
from fanfold.files.guessing import folded
from fanfold.files.kinds import File, NotReady
from fanfold_shared.model.errors import UsageError, unknown

SAMPLE_ROWS = 1000


class Sheet:
    names: list[str]  # by place; a column that has no name and no values is ""
    sample: list[list[str]]  # the first rows
    types: list[str]  # DuckDB's type of each column, where the file declares one
    delimiter = ","

    def __init__(
        self,
        label: str,
        file: File,
        key: Sequence[str],
        engine: Engine,
        path: Path,
        version: opening.Version,
    ) -> None:
        self.label, self.file, self.version = label, file, version
        self.footer: list[str] = []  # the lines that were left out
        self._engine, self._path, self._key = engine, path, key
        self._read_header()

    def _read_header(self) -> None:
        raise NotImplementedError

    def _table(self) -> str:
        raise NotImplementedError

    def place_of(self, name: str) -> int:
        places = [place for place, each in enumerate(self.names) if each == name]
        places = places or [n for n, each in enumerate(self.names) if folded(each) == folded(name)]
        if not places:
            raise unknown(f"column of {self.label}:", name, filter(None, self.names))
        if len(places) > 1:
            raise UsageError(f"{self.label} has two columns named {name!r}. Rename one.")
        return places[0]

    def cells_of(self, place: int) -> list[str]:
        return [row[place] for row in self.sample if place < len(row) and row[place]]

    def spelling(self, place: int) -> cells.Spelling:
        if self.types[place] != "VARCHAR":
            return cells.Spelling(tz=self.file.tz)
        has_point = self.delimiter == "," or guessing.shows_point(self.cells_of(place))
        doubtful = "" if self.file.decimal else "," if has_point else ",."
        return cells.Spelling(
            self.file.decimal or ".", doubtful, self.file.date_format, self.file.tz
        )

    def rows(self, where: str | None) -> str:
        """SQL for the rows that pass the filter, with columns c0, c1 and so on."""
        if where is None:
            return self._table()
        named = {folded(name): n for n, name in enumerate(self.names) if name}
        spelt = {name: n for n, name in enumerate(self.names) if name} | named
        spelt |= {ours: named[it] for ours, theirs in self.file.columns.items()
                  if (it := folded(theirs)) in named}  # fmt: skip
        used = {name.lower(): n for name, n in spelt.items() if name.lower() in where.lower()}
        raw = ", ".join(f"c{n} AS fanfold_{n}" for n in range(len(self.names)))
        typed = "".join(f", {self._typed(n)} AS {quoted(name)}" for name, n in used.items())
        back = ", ".join(f"fanfold_{n} AS c{n}" for n in range(len(self.names)))
        sql = f"(SELECT {back} FROM (SELECT {raw}{typed} FROM {self._table()}) WHERE ({where}\n))"
        try:
            self._engine.run(f"DESCRIBE FROM {sql}")
        except duckdb.Error as error:
            raise UsageError(
                f"The filter of {self.label} is wrong: {first_line(error)}. Its columns are "
                f"{', '.join(filter(None, named)):.300}."
            ) from None
        return sql

    def _typed(self, place: int) -> str:
        """The column as a filter sees it, so that `amount > 5` does not compare text."""
        if self.types[place] != "VARCHAR":
            return f"c{place}::{self.types[place]}"
        name = self.names[place]
        type_ = guessing.type_of(name, [(self.cells_of(place), self.file.date_format)])
        value = cells.value(f"c{place}", type_, self.spelling(place), self.blame(name))
        if type_ == "number":
            return f"split_part({value}, ' ', 1)::DECIMAL(38, 12)"
        return f"({value})::{type_}" if type_ in ("date", "timestamp", "time") else value

    def blame(self, name: str) -> cells.Blame:
        return cells.Blame(self.label, name)

    def line_of(self, name: str, value: str) -> int | None:
        return None

    def tidy(self) -> bool:
        """Rewrite the file as regular CSV, after DuckDB refused it. False if that cannot help."""
        return False

    def is_named_in(self, message: str) -> bool:
        return False

    def check_unchanged(self) -> None:
        if opening.version_of(self.label) != self.version:
            raise NotReady(f"{self.label} changed while it was read. Run again when it is whole.")


class ParquetSheet(Sheet):
    def _read_header(self) -> None:
        try:
            described = self._engine.run(f"DESCRIBE FROM {read_parquet(self._path)}")
            self.names, self.types = ([each[n] for each in described] for n in (0, 1))
            found = self._engine.run(f"FROM {self._table()} LIMIT {SAMPLE_ROWS}")
        except duckdb.Error as error:
            raise NotReady(
                f"{self.label} is damaged or not complete: {first_line(error)}"
            ) from None
        self.sample = [[cell or "" for cell in row] for row in found]

    def _table(self) -> str:
        places = ", ".join(f"c{place}" for place in range(len(self.names)))
        texts = (
            f"{'lower(hex' if type_ == 'BLOB' else '('}(c{n}))::VARCHAR AS c{n}"
            for n, type_ in enumerate(self.types)
        )
        return f"(SELECT {', '.join(texts)} FROM {read_parquet(self._path)} AS file({places}))"
