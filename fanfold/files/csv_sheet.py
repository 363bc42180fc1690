"""A CSV file as a sheet. DuckDB reads its rows, once Python has found where they start and end."""

import csv
import re
import shutil
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice, tee
from pathlib import Path

from fanfold.files import headers, opening
from fanfold.files.cells import literal
from fanfold.files.engine import read_csv
from fanfold.files.footers import Footers
from fanfold.files.kinds import NotReady
from fanfold.files.sheet import SAMPLE_ROWS, Sheet
from fanfold_shared.model.errors import UsageError

_LINE_CHARACTERS = 2**20
_SAMPLE_CHARACTERS = 2**22
_TAIL_BYTES = 2**16
_FOOTER_CURE = (
    "If the file ends in a footer, leave it out with --skip-footer 1 (skip_footer=1), or as many "
    "lines as it has. For one of two files, use --left-skip-footer or --right-skip-footer. If the "
    "line is a row, give 0."
)


class CsvSheet(Sheet):
    def _read_header(self) -> None:
        top, size = [], 0
        for line in islice(self._lines(self._path), headers.WITHIN_LINES + SAMPLE_ROWS):
            top.append(line)
            if (size := size + len(line)) > _SAMPLE_CHARACTERS:
                break
        if not any(line.strip() for line in top):
            raise NotReady(f"{self.label} is empty.")
        self._header = header = headers.find(top, self.label, self.file, self._key)
        self.delimiter, self.names, body = header.delimiter, header.names, top[header.end :]
        self._key_place = self.place_of(self._key[0]) if self._key else 0
        self.sample = [row for _, row in self._parsed(body, strict=False)][:SAMPLE_ROWS]
        self.names = self._with_unnamed()
        self.types = ["VARCHAR"] * len(self.names)
        rows = self.sample[: -(self.file.skip_footer or 0) - 1] or self.sample[:-1][:1]
        self._footers = Footers(
            self.names, self._key_place, list(map(self._filled, rows)), self.file.decimal or "."
        )
        while self.sample and self._is_footer(self.sample[-1]):
            self.sample.pop()
        self._is_tidy = False
        # DuckDB would keep the quotes of a cell that has spaces before it.
        self._is_padded = any(re.search(r'(^|[,;|\t]) {2,}"', line) for line in body)

    def _with_unnamed(self) -> list[str]:
        """The header, with a name for each column that has only values."""
        names = list(self._header.cells)
        rows = self.sample[: -(self.file.skip_footer or 0) or None]
        # One cell more on every row is a column, unless it is the rest of an unquoted 1,250.50.
        extra = [row[-1] for row in rows if len(row) == len(names) + 1]
        if len(extra) == len(rows) and not all(re.fullmatch(r"[\d.]*", each) for each in extra):
            names.append("")
        return [
            name or (f"column {place + 1}" if self.cells_of(place) else "")
            for place, name in enumerate(names)
        ]

    def _filled(self, row: list[str]) -> list[str]:
        return row + [""] * (len(self.names) - len(row))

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
        """The rows in lines below the header, each with the number of its last line."""
        gap, names = " " if self.delimiter == "\t" else " \t", self._header.names
        padded = re.compile(rf'("[^"]*")(?:[{gap}]+(?={re.escape(self.delimiter)}|\r?$))?')
        reader = csv.reader(
            (padded.sub(r"\1", it) if '" ' in it or '"\t' in it else it for it in lines),
            delimiter=self.delimiter,
            skipinitialspace=True,
            strict=strict,  # or a quote that is never closed would swallow the rows after it
        )
        try:
            for found in reader:
                row = [cell.strip() for cell in found]
                if any(row) and row[: len(names)] != names:
                    yield self._header.end + reader.line_num, row
        except csv.Error as error:
            raise UsageError(
                f"Line {self._header.end + reader.line_num} of {self.label} is not valid CSV "
                f"({error}). Check its quotes."
            ) from None

    def _all_rows(self) -> Iterator[tuple[int, list[str]]]:
        return self._parsed(islice(self._lines(self._path), self._header.end, None), strict=False)

    def _is_footer(self, row: list[str], above: Iterable[list[str]] = ()) -> bool:
        return self.file.skip_footer != 0 and self._footers.is_one(self._filled(row), above)

    @cached_property
    def _body(self) -> Path:
        """A file of the rows alone, or the file itself if it has no titles and no footer."""
        end = self._end_of_rows()
        if self._header.number <= 1 and end == self._path.stat().st_size:
            return self._path
        with self._path.open("rb") as whole, (body := self._engine.new_path()).open("wb") as rows:
            above = "".join(islice(self._lines(self._path), self._header.end)).encode()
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
        tail = tail[self._header.end if end <= _TAIL_BYTES else 1 :]
        self.footer, after = [], 0
        while tail and not (line := tail.pop()).count(b'"') % 2:  # or it ends a longer row
            text = line.decode(errors="replace")
            for _, row in self._parsed([text], strict=False):
                if not self._is_footer(row, self._rows_but_last(len(self.footer) + 1)):
                    return end
                if len(self.footer) == (self.file.skip_footer or 0):
                    number = sum(1 for _ in self._lines(self._path)) - after
                    raise UsageError(
                        f"Line {number} of {self.label} holds totals or a note: "
                        f"{text.strip()!r:.80}. {_FOOTER_CURE}"
                    )
                self.footer.insert(0, text.strip())
            end, after = end - len(line), after + 1
        return end

    def _rows_but_last(self, count: int) -> Iterator[list[str]]:
        rows, ahead = tee(self._all_rows())
        for _, (_, row) in zip(islice(ahead, count, None), rows, strict=False):
            yield self._filled(row)

    def _table(self) -> str:
        if self._is_padded:
            self.tidy()
        width, names = len(self.names), self._header.names
        has_header = self._body == self._path and self._header.number == 1
        table = read_csv(self._body, width, self.delimiter, has_header)
        trimmed = [f"coalesce(trim(c{n}, ' \t\u00a0\ufeff'), '')" for n in range(width)]
        is_header = " AND ".join(
            f"{cell} = {literal(name)}" for cell, name in zip(trimmed, names, strict=False)
        )
        key, name = f"c{self._key_place}", literal(self._header.cells[self._key_place])
        # Empty rows and repeated headers go. The first test spares most rows the second.
        return (
            f"(FROM {table} WHERE CASE WHEN {key} BETWEEN '!' AND '~' AND NOT prefix({key}, {name})"
            f" THEN true ELSE concat({', '.join(trimmed)}) <> '' AND NOT ({is_header}) END)"
        )

    def tidy(self) -> bool:
        if self._is_tidy:
            return False
        self._is_tidy, width = True, len(self.names)
        lines = islice(self._lines(self._body), self._header.end * (self._body == self._path), None)
        with (tidied := self._engine.new_path()).open("w", encoding="utf-8", newline="") as text:
            writer = csv.writer(text, delimiter=self.delimiter, quoting=csv.QUOTE_ALL)
            for number, row in self._parsed(lines, strict=True):
                if any(row[width:]):
                    raise UsageError(
                        f"Line {number} of {self.label} has {len(row)} cells, and the header has "
                        f"{width}. Quote cells that hold the delimiter."
                    )
                writer.writerow(self._filled(row)[:width])
        self._body = tidied
        return True

    def is_named_in(self, message: str) -> bool:
        return f"{self._body.absolute()}\n" in message

    def line_of(self, name: str, value: str) -> int | None:
        place = self.place_of(name)
        return next((n for n, row in self._all_rows() if row[place : place + 1] == [value]), None)
