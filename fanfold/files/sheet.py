"""One file as a table of text. A CSV file may have titles above its header, and a footer."""

import csv
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, tee
from pathlib import Path
from typing import Any

import duckdb
import sqlalchemy as sa

from fanfold.files import cells, guessing, opening
from fanfold.files.cells import literal
from fanfold.files.engine import Engine, first_line, quoted, read_csv, read_parquet
from fanfold.files.guessing import folded
from fanfold.files.kinds import File, NotReady
from fanfold_shared.model.errors import UsageError, unknown

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 100
SAMPLE_ROWS = 1000
_LINE_CHARACTERS = 2**20
_SAMPLE_CHARACTERS = 2**22
_TAIL_BYTES = 2**16
_FOOTER_CURE = (
    "If the file ends in a footer, leave it out with --skip-footer (skip_footer=), or for one of "
    "two files with --left-skip-footer or --right-skip-footer."
)

Reading = tuple[str, int, list[str]]  # a delimiter, a line's number, and its cells


def open_sheet(label: str, file: File, key: Sequence[str], engine: Engine) -> "Sheet":
    """`key` names columns that the header must have. They tell it from a title."""
    version = opening.version_of(label)
    path = opening.unpacked(label, file, engine)
    kind = ParquetSheet if opening.is_parquet(path) else CsvSheet
    return kind(label, file, key, engine, path, version)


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
        return _column(self.sample, place)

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


class CsvSheet(Sheet):
    def _read_header(self) -> None:
        top, size = [], 0
        for line in islice(self._lines(self._path), HEADER_WITHIN_LINES + SAMPLE_ROWS):
            top.append(line)
            if (size := size + len(line)) > _SAMPLE_CHARACTERS:
                break
        if not any(line.strip() for line in top):
            raise NotReady(f"{self.label} is empty.")
        self.delimiter, self._header_line, self._header = self._find_header(
            top[:HEADER_WITHIN_LINES]
        )
        body = top[self._header_line :]
        self.sample = [row for _, row in self._parsed(body, strict=False)][:SAMPLE_ROWS]
        self._key_place = self._place_in_header(self._key[0]) if self._key else 0
        self._above = self.sample[: -self.file.skip_footer - 1] or self.sample[:-1][:1]
        self.names = self._with_unnamed(top)
        self.types = ["VARCHAR"] * len(self.names)
        while self.sample and self._is_footer(self.sample[-1], lambda *_: False):
            self.sample.pop()
        self._is_tidy = False
        # DuckDB would keep the quotes of a cell that has spaces before it.
        self._is_padded = any(re.search(r'(^|[,;|\t]) {2,}"', line) for line in body)

    def _place_in_header(self, name: str) -> int:
        self.names = self._header
        return self.place_of(name)

    def _with_unnamed(self, top: list[str]) -> list[str]:
        """The header, with a name for each column that has only values."""
        written = _cells(top[self._header_line - 1], self.delimiter) if self._header_line else []
        width = max(len(written), len(self._header))
        rows = self.sample[: -self.file.skip_footer or None]
        # One cell more on every row is a column, unless it is the rest of an unquoted 1,250.50.
        extra = [row[width] for row in rows if len(row) == width + 1]
        if len(extra) == len(rows) and not all(re.fullmatch(r"[\d.]*", each) for each in extra):
            width += 1
        names = [*self._header, *[""] * (width - len(self._header))]
        return [
            name or (f"column {place + 1}" if self.cells_of(place) else "")
            for place, name in enumerate(names)
        ]

    def _lines(self, path: Path) -> Iterator[str]:
        try:
            with path.open(encoding="utf-8-sig", newline="") as text:
                while line := text.readline(_LINE_CHARACTERS):
                    if "\0" in line:
                        raise UsageError(
                            f"{self.label} holds a NUL character, so it is damaged, not CSV, or "
                            "in UTF-16. For the last, set --encoding (encoding=) to utf-16-le."
                        )
                    if len(line) >= _LINE_CHARACTERS:
                        raise UsageError(f"{self.label} has a line of over a million characters.")
                    yield line
        except UnicodeError:
            raise opening.not_text(self.label, self.file) from None

    def _parsed(self, lines: Iterable[str], strict: bool) -> Iterator[tuple[int, list[str]]]:
        """The rows below the header, each with the number of its last line."""
        gap = " " if self.delimiter == "\t" else " \t"
        after_quote = re.compile(rf'"[{gap}]+(?={re.escape(self.delimiter)}|\r?$)')
        reader = csv.reader(
            (after_quote.sub('"', line) if '"' in line else line for line in lines),
            delimiter=self.delimiter,
            skipinitialspace=True,
            strict=strict,  # or a quote that is never closed would swallow the rows after it
        )
        try:
            for found in reader:
                row = [cell.strip() for cell in found]
                if any(row) and row[: len(self._header)] != self._header:
                    yield self._header_line + reader.line_num, row
        except csv.Error as error:
            raise UsageError(
                f"Line {self._header_line + reader.line_num} of {self.label} is not valid CSV "
                f"({error}). Check its quotes."
            ) from None

    def _find_header(self, top: list[str]) -> Reading:
        """The widest line that names the key's columns. Titles may come before it."""
        readings = [
            (delimiter, number, _names(line, delimiter))
            for number, line in enumerate(top, 1)
            for delimiter in self.file.delimiter or DELIMITERS
        ]
        if names := list(self.file.header or ()):
            full = [each[0] for each in readings if len(each[2]) >= len(names)]
            return max(full or [readings[0][0]], key=full.count), 0, names
        if not self._key:
            return _first_full_line(readings)
        wanted = set(map(folded, self._key))
        if fitting := [each for each in readings if wanted <= set(map(folded, each[2]))]:
            # A title can name the key too, as in "Account,1234", but the header names more.
            header = max(fitting, key=lambda each: len(each[2]))
            for earlier in fitting:
                if _heads_rows(earlier, header, top):
                    raise UsageError(
                        f"Lines {earlier[1]} and {header[1]} of {self.label} both look like its "
                        "header, and there are rows between them. Give the file one header, or "
                        f"delete line {earlier[1]} if it is a title."
                    )
            return header
        names = max(readings, key=lambda each: len(each[2]))[2]
        missing = next(name for name in self._key if folded(name) not in map(folded, names))
        error = unknown(f"column in the header of {self.label}:", missing, filter(None, names))
        raise UsageError(f"{error} If it has no header, name its columns with --header (header=).")

    def _is_footer(self, row: list[str], is_sum: Callable[[int, str], bool]) -> bool:
        """Whether the row is a total or a note. One that could be a payment is neither."""
        row = [*row, *[""] * (len(self.names) - len(row))]
        key = row[self._key_place]
        if guessing.is_total(key) or (not key and guessing.is_total(next(filter(None, row)))):
            return True
        if not guessing.is_unlike(key, _column(self._above, self._key_place)):
            return False
        amounts = [
            place
            for place, name in enumerate(self.names)
            if place != self._key_place
            and (
                guessing.names_money(name)
                or guessing.could_be_money(name, _column(self._above, place))
            )
        ]
        if filled := [place for place in amounts if re.search(r"\d", row[place])]:
            return len(self.sample) > 1 and any(is_sum(place, row[place]) for place in filled)
        return len(self._header) > 1 and (bool(amounts and self._above) or sum(map(bool, row)) == 1)

    @cached_property
    def _body(self) -> Path:
        """A file of the rows alone, or the file itself if its first line is the header."""
        end = self._end_of_rows()
        if self._header_line <= 1 and end == self._path.stat().st_size:
            return self._path
        with self._path.open("rb") as whole, (body := self._engine.new_path()).open("wb") as rows:
            above = "".join(islice(self._lines(self._path), self._header_line)).encode()
            start = len(above) + (3 if whole.read(3) == "\ufeff".encode() else 0)
            whole.seek(start)
            shutil.copyfileobj(whole, rows)
            rows.truncate(max(end - start, 0))
        return body

    def _end_of_rows(self) -> int:
        """Where the footer starts. Lines are left out only if they are asked to be, and are one."""
        end = self._path.stat().st_size
        with self._path.open("rb") as whole:
            whole.seek(max(end - _TAIL_BYTES, 0))
            tail = whole.read().splitlines(keepends=True)
        tail = tail[self._header_line if end <= _TAIL_BYTES else 1 :]
        self.footer = []
        while tail and not (line := tail.pop()).count(b'"') % 2:  # or it ends a longer row
            text = line.decode(errors="replace")
            for _, row in self._parsed([text], strict=False):
                if not self._is_footer(row, self._is_sum_above):
                    return end
                if len(self.footer) == self.file.skip_footer:
                    number = sum(1 for _ in self._lines(self._path)) - len(self.footer)
                    raise UsageError(
                        f"Line {number} of {self.label} holds totals or a note: "
                        f"{text.strip()!r:.80}. {_FOOTER_CURE}"
                    )
                self.footer.insert(0, text.strip())
            end -= len(line)
        return end

    def _is_sum_above(self, place: int, cell: str) -> bool:
        """Whether the cell is the sum of the rows above it, which shows a total in any language."""
        rows = self._parsed(islice(self._lines(self._path), self._header_line, None), strict=False)
        column, ahead = tee(row[place] if place < len(row) else "" for _, row in rows)
        above = (
            cell for _, cell in zip(islice(ahead, len(self.footer) + 1, None), column, strict=False)
        )
        return guessing.is_sum(cell, above, self.file.decimal or ".")

    def _table(self) -> str:
        if self._is_padded:
            self.tidy()
        width = len(self.names)
        has_header = self._body == self._path and self._header_line == 1
        table = read_csv(self._body, width, self.delimiter, has_header)
        trimmed = [f"coalesce(trim(c{n}, ' \t\u00a0\ufeff'), '')" for n in range(width)]
        is_header = " AND ".join(
            f"{cell} = {literal(name)}" for cell, name in zip(trimmed, self._header, strict=False)
        )
        key, name = f"c{self._key_place}", literal(self._header[self._key_place])
        # Empty rows and repeated headers go. The first test spares most rows the second.
        return (
            f"(FROM {table} WHERE CASE WHEN {key} BETWEEN '!' AND '~' AND NOT prefix({key}, {name})"
            f" THEN true ELSE concat({', '.join(trimmed)}) <> '' AND NOT ({is_header}) END)"
        )

    def tidy(self) -> bool:
        if self._is_tidy:
            return False
        self._is_tidy, width = True, len(self.names)
        lines = islice(
            self._lines(self._body), self._header_line * (self._body == self._path), None
        )
        with (tidied := self._engine.new_path()).open("w", encoding="utf-8", newline="") as text:
            writer = csv.writer(text, delimiter=self.delimiter, quoting=csv.QUOTE_ALL)
            for number, row in self._parsed(lines, strict=True):
                if any(row[width:]):
                    raise UsageError(
                        f"Line {number} of {self.label} has {len(row)} cells, and the header has "
                        f"{width}. Quote cells that hold the delimiter."
                    )
                writer.writerow([*row, *[""] * width][:width])
        self._body = tidied
        return True

    def is_named_in(self, message: str) -> bool:
        return f"{self._body.absolute()}\n" in message

    def line_of(self, name: str, value: str) -> int | None:
        place = self.place_of(name)
        rows = self._parsed(islice(self._lines(self._path), self._header_line, None), strict=False)
        return next((number for number, row in rows if row[place : place + 1] == [value]), None)


def as_text(where: Any) -> str | None:
    """A filter as SQL."""
    if isinstance(where, sa.ClauseElement):
        return str(where.compile(compile_kwargs={"literal_binds": True}))
    if where is None or isinstance(where, str):
        return where
    raise UsageError(f"where= takes SQL text or a SQLAlchemy condition, not {where!r:.60}.")


def reading(sheets: Sequence[Sheet], read: Callable[[], None]) -> None:
    """Call `read`, which queries the sheets, and turn DuckDB's errors into ones with a cure."""
    while True:
        try:
            read()
            break
        except duckdb.InterruptException:
            raise
        except duckdb.Error as error:
            for sheet in sheets:
                sheet.check_unchanged()
            if fault := cells.fault_in(str(error)):
                raise UsageError(_located(fault, sheets)) from None
            # A ragged file takes the slow way, through Python's more patient parser.
            suspects = [each for each in sheets if each.is_named_in(str(error))] or sheets
            if "CSV" not in str(error) or not any(each.tidy() for each in suspects):
                raise UsageError(f"Cannot read the rows: {first_line(error)}") from None
    for sheet in sheets:
        sheet.check_unchanged()


def _located(fault: cells.Fault, sheets: Sequence[Sheet]) -> str:
    own = (each for each in sheets if each.label == fault.label)
    line = next((each.line_of(fault.column, fault.value) for each in own), None)
    return fault.message(f"Line {line} of {fault.label}" if line else fault.label)


def _first_full_line(readings: list[Reading]) -> Reading:
    """With no key to look for: the first line that is as wide as most lines are, or wider."""
    widths = [(delimiter, len(names)) for delimiter, _, names in readings if len(names) > 1]
    delimiter, width = max(
        widths or [(readings[0][0], 1)], key=lambda it: (widths.count(it), it[1])
    )
    return next(each for each in readings if each[0] == delimiter and len(each[2]) >= width)


def _heads_rows(earlier: Reading, header: Reading, top: list[str]) -> bool:
    """Whether a line above the header is a header too, with rows of its own."""
    delimiter, number, names = earlier
    if any(re.fullmatch(r"[\d\W]+", name) for name in {*names} - {*header[2]}):
        return False  # it holds a value, as in "Account,1234"
    below = top[number : header[1] - 1]
    return any(_names(line, delimiter) and (delimiter in line or len(names) == 1) for line in below)


def _column(rows: list[list[str]], place: int) -> list[str]:
    return [row[place] for row in rows if place < len(row) and row[place]]


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        found = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in found]


def _names(line: str, delimiter: str) -> list[str]:
    names = _cells(line, delimiter)
    while names and not names[-1]:
        names.pop()
    return names
