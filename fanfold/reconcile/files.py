"""Reads a side that is a CSV file, which may have titles above its header and a footer."""

import csv
import os
import re
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from fanfold.reconcile import lines, spelling
from fanfold.reconcile.plan import Column, Field, Plan
from fanfold.reconcile.sides import CsvFile, NotReady
from fanfold.reconcile.spelling import Unreadable
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.schedules.zones import find_zone

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 100
LINE_CHARACTERS = 2**20
_SAMPLE_ROWS = 1000
_SETTLING_SECONDS = 2.0
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|closing balance|合计|总计):?", re.IGNORECASE)
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")
_FOOTER_CURE = (
    "If the file ends in a footer, leave it out with --skip-footer (skip_footer=), or for one of "
    "two files with --left-skip-footer or --right-skip-footer."
)

Row = tuple[int, list[str]]  # with the number of its last line
Reading = tuple[str, int, list[str]]  # a delimiter, a line's number, and its cells


def folded(name: str) -> str:
    """Names match whatever their case, and with spaces for underscores."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


class FileReader:
    def __init__(self, side: CsvFile, place: int, key: list[str], ctx: Any) -> None:
        self.side, self.place = side, place
        self.label = os.fspath(side.path(ctx) if callable(side.path) else side.path)
        self._version = self._stat()
        renamed = {folded(ours): theirs for ours, theirs in side.columns.items()}
        self._delimiter, self._header_line, self._header = self._find_header(
            [renamed.get(folded(name), name) for name in key]
        )

    def describe(self) -> list[Column]:
        return [Column(name=name, holds="untyped") for name in self._header if name]

    def is_empty(self) -> bool:
        with closing(self._rows()) as rows:
            return next(rows, None) is None

    def is_settling(self) -> bool:
        """Whether the file changed in the last two seconds, and so may still be being written."""
        return abs(time.time() - self._version[0]) < _SETTLING_SECONDS

    def holds_amounts(self, column: Column) -> bool:
        place = self._header.index(column.name)
        with closing(self._rows()) as rows:
            cells = [row[place] for _, row in islice(rows, _SAMPLE_ROWS) if place < len(row)]
        return spelling.looks_like_amounts(cells)

    def chunks(self, plan: Plan) -> Iterator[list[str]]:
        places = [self._header.index(field.columns[self.place].name) for field in plan.fields]
        writers = [self._writer(field) for field in plan.fields]
        width = max(places) + 1

        def line_of(number: int, row: list[str]) -> str:
            if len(row) < width or any(row[len(self._header) :]):
                cure = _FOOTER_CURE if len(row) < width else "Quote cells that hold the delimiter."
                raise UsageError(
                    f"Line {number} of {self.label} has {len(row)} cells, and the header has "
                    f"{len(self._header)}. {cure}"
                )
            cells = []
            for place, write in zip(places, writers, strict=True):
                try:
                    cells.append(write(row[place]) if row[place] else lines.NULL)
                except (ValueError, OverflowError) as error:
                    fault = error if isinstance(error, Unreadable) else "does not fit its column"
                    raise UsageError(
                        f"Line {number} of {self.label}: {row[place]!r:.80} in "
                        f"{self._header[place]!r} {fault}."
                    ) from None
            return lines.BETWEEN.join(cells)

        with closing(self._rows()) as rows:
            while chunk := [line_of(*row) for row in islice(rows, lines.CHUNK_ROWS)]:
                yield chunk
        self.check_unchanged()

    def check_unchanged(self) -> None:
        if self._stat() != self._version:
            raise NotReady(f"{self.label} changed while it was read. Run again when it is whole.")

    def _stat(self) -> tuple[float, ...]:
        try:
            status = os.stat(self.label)
        except FileNotFoundError:
            raise NotReady(f"There is no file {self.label}.") from None
        if not os.path.isfile(self.label):
            raise UsageError(f"{self.label} is not a regular file.")
        return status.st_mtime, status.st_ctime, status.st_size, status.st_ino

    def _writer(self, field: Field) -> Callable[[str], str]:
        write = lines.writer(field.type, find_zone(self.side.tz), trims=True)
        read: Callable[[str], str] = str
        if field.type == "number":
            read = spelling.number_reader(self.side.decimal, self._delimiter)
        elif field.type in ("date", "timestamp"):
            read = spelling.moment_reader(self.side.date_format)

        def cell(text: str) -> str:
            if text.startswith('="') and text.endswith('"'):  # how exports keep leading zeros
                text = text[2:-1]
            if field.is_key and _ROUNDED.fullmatch(text):
                raise Unreadable("was rounded by a spreadsheet. Export the file again")
            return write(read(text))

        return cell

    def _lines(self) -> Generator[str, None, None]:
        try:
            with open(self.label, encoding=self.side.encoding, newline="") as file:
                line = file.readline(LINE_CHARACTERS).removeprefix("\ufeff")
                while line:
                    if "\0" in line:
                        raise UsageError(
                            f"{self.label} holds a NUL character, so it is damaged, not CSV, or "
                            "in UTF-16. For the last, set --encoding (encoding=) to utf-16-le."
                        )
                    if len(line) >= LINE_CHARACTERS:
                        raise UsageError(f"{self.label} has a line of over a million characters.")
                    yield line
                    line = file.readline(LINE_CHARACTERS)
        except UnicodeError:
            raise UsageError(
                f"{self.label} is not {self.side.encoding} text. Save it as CSV in UTF-8, or set "
                "--encoding (encoding=), such as cp1252, utf-16 or gb18030."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot read {self.label}: {error.strerror}.") from None

    def _find_header(self, key: list[str]) -> Reading:
        """The widest line that names the key's columns. Titles may come before it."""
        with closing(self._lines()) as text:
            top = list(islice(text, HEADER_WITHIN_LINES))
        if not any(line.strip() for line in top):
            raise NotReady(f"{self.label} is empty.")
        readings = [
            (delimiter, number, _names(line, delimiter))
            for number, line in enumerate(top, 1)
            for delimiter in DELIMITERS
        ]
        wanted = set(map(folded, key))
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
        missing = next(name for name in key if folded(name) not in map(folded, names))
        raise unknown(f"column in the header of {self.label}:", missing, filter(None, names))

    def _rows(self) -> Generator[Row, None, None]:
        waiting: deque[Row] = deque()
        with closing(self._lines()) as text:
            body = islice(text, self._header_line, None)
            # Strict, or a quote that is never closed would swallow the rows after it.
            reader = csv.reader(body, delimiter=self._delimiter, skipinitialspace=True, strict=True)
            try:
                for cells in reader:
                    row = [cell.strip() for cell in cells]
                    if any(row) and row[: len(self._header)] != self._header:
                        waiting.append((self._header_line + reader.line_num, row))
                    if len(waiting) > self.side.skip_footer + 1:
                        yield waiting.popleft()
            except csv.Error as error:
                number = self._header_line + reader.line_num
                raise UsageError(
                    f"Line {number} of {self.label} is not valid CSV ({error}). Check its quotes."
                ) from None
        if len(waiting) > self.side.skip_footer:
            number, last = waiting[0]
            if not all(last) and _TOTAL.fullmatch(next(filter(None, last))):
                raise UsageError(f"Line {number} of {self.label} holds totals. {_FOOTER_CURE}")
            yield number, last


def _heads_rows(earlier: Reading, header: Reading, top: list[str]) -> bool:
    """Whether a line above the header is a header too, with rows of its own."""
    delimiter, number, names = earlier
    if any(re.fullmatch(r"[\d\W]+", name) for name in {*names} - {*header[2]}):
        return False  # it holds a value, as in "Account,1234"
    below = top[number : header[1] - 1]
    return any(_names(line, delimiter) and (delimiter in line or len(names) == 1) for line in below)


def _names(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
