"""Finds a CSV file's delimiter and header. Titles may come before the header, but rows may not."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from fanfold.files.guessing import folded
from fanfold.files.kinds import File
from fanfold_shared.model.errors import UsageError, unknown

DELIMITERS = ",;\t|"
WITHIN_LINES = 100


class Line(NamedTuple):
    """One way to read a line. A header that the file lacks has the number 0."""

    delimiter: str
    number: int
    end: int  # a later line than `number` if a cell holds a line break
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return self.cells[: max((n for n, it in enumerate(self.cells, 1) if it), default=0)]

    @property
    def width(self) -> int:
        return len(self.names)


def find(top: list[str], label: str, file: File, key: Sequence[str]) -> Line:
    """`key` names columns that the header must have. They tell it from a title."""
    lines = [
        _read(top, number, delimiter)
        for number in range(1, min(len(top), WITHIN_LINES) + 1)
        for delimiter in file.delimiter or DELIMITERS
    ]
    if names := list(file.header or ()):
        full = [each.delimiter for each in lines if each.width >= len(names)]
        return Line(max(full or [lines[0].delimiter], key=full.count), 0, 0, names)
    header = _widest_with(key, lines, label) if key else _first_full(lines)
    own = [each for each in lines if each.delimiter == header.delimiter and each.names]
    shapes = {_shape(each) for each in own if each.number > header.end}
    for title in own:
        if title.number < header.number and sum(shape := _shape(title)) > 1 and shape in shapes:
            raise UsageError(
                f"Line {title.number} of {label} looks like a row, but the header is below it, on "
                f"line {header.number}. Move the header up, or delete the line if it is a title."
            )
    return header


def _read(top: list[str], number: int, delimiter: str) -> Line:
    # A quote that a title leaves open must not swallow the lines after it.
    for lines, strict in ((top[number - 1 :], True), (top[number - 1 : number], False)):
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:
            continue
        return Line(delimiter, number, number + reader.line_num - 1, cells)
    return Line(delimiter, number, number, [])


def _shape(line: Line) -> tuple[bool, ...]:
    return tuple(bool(re.search(r"\d", cell)) for cell in line.names)


def _holds_value(cells: Sequence[str]) -> bool:
    return any(re.fullmatch(r"[\d\W]+", cell) for cell in cells)


def _widest_with(key: Sequence[str], lines: list[Line], label: str) -> Line:
    wanted = set(map(folded, key))
    fitting = [each for each in lines if wanted <= set(map(folded, each.names))]
    # A title can name the key too, as in "Account,1234", but the header names more.
    header = max(fitting or lines, key=lambda each: each.width)
    for missing in (name for name in key if folded(name) not in map(folded, header.names)):
        error = unknown(f"column in the header of {label}:", missing, filter(None, header.names))
        raise UsageError(f"{error} If it has no header, name its columns with --header (header=).")
    for earlier in fitting:
        has_rows = any(
            each.names and (len(each.cells) > 1 or earlier.width == 1)
            for each in lines
            if each.delimiter == earlier.delimiter and earlier.end < each.number < header.number
        )
        if has_rows and not _holds_value([it for it in earlier.names if it not in header.names]):
            raise UsageError(
                f"Lines {earlier.number} and {header.number} of {label} both look like its header, "
                "and there are rows between them. Give the file one header, or delete line "
                f"{earlier.number} if it is a title."
            )
    return header


def _first_full(lines: list[Line]) -> Line:
    """With no key to look for: the first line that is as wide as most lines are, or wider."""
    filled = [each for each in lines if each.names] or lines
    split = [each.delimiter for each in filled if len(each.cells) > 1]
    delimiter = max(split or [lines[0].delimiter], key=split.count)
    own = [each for each in filled if each.delimiter == delimiter]
    if 2 * split.count(delimiter) < len(own):  # one column, some of whose values hold a delimiter
        first = (each for each in filled if each.number == own[0].number)
        return min(first, key=lambda each: (-each.width, split.count(each.delimiter)))
    widths = [len(each.cells) for each in own]
    usual = max(widths, key=lambda width: (widths.count(width), width))
    filled_in = [each.width for each in own if len(each.cells) >= usual]
    # Titles may be padded with empty cells, and rows may end in some.
    least = sorted(filled_in)[len(filled_in) // 2]
    place = next(n for n, it in enumerate(own) if len(it.cells) >= usual and it.width >= least)
    # The rows are wider than a header that leaves its last column unnamed.
    is_row = place and _holds_value(own[place].names) and own[place - 1].width > 1
    return own[place - 1] if is_row and not _holds_value(own[place - 1].names) else own[place]
