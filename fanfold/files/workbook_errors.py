"""Finds the cells of an .xlsx sheet that have no value to read, which calamine gives as empty."""

import posixpath
import re
import zipfile
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import zip_longest
from pathlib import Path
from xml.etree import ElementTree

Errors = dict[int, dict[int, str]]  # by row and column, which count from 0

_FORMULA = rb"<f\b[^>]*(?:/>|>[^<]*</f>)"
_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?:'
    rb'[^>]* t="e"[^>]*>(?:%s)?<v>([^<]+)|'
    # A formula for text may rightly give nothing.
    rb'(?![^>]* t="str")[^>]*>%s(?:<v ?/>|<v></v>)?</c>)' % (_FORMULA, _FORMULA)
)


def errors_in(path: Path, sheet: str) -> Errors:
    """Errors such as #N/A, and formulas that were saved without their result."""
    errors: Errors = {}
    xml = _xml_of(path, sheet)
    for letters, row, error in _CELL.findall(xml) if b't="e"' in xml or b"<f" in xml else ():
        column = reduce(lambda total, letter: total * 26 + letter - ord("@"), letters, 0)
        errors.setdefault(int(row) - 1, {})[column - 1] = error.decode() or "#UNCALCULATED"
    return errors


def with_errors(
    rows: Iterable[Iterable[object]], first_column: int, errors: Errors
) -> Iterator[list[object]]:
    """`rows` start at the sheet's first row, and at its first column that has a value."""
    start = min([first_column, *(min(own) for own in errors.values())])
    for number, row in zip_longest(range(max(errors) + 1), rows):
        cells = [*[""] * (first_column - start), *(row or ())]
        for column, error in errors.get(number, {}).items():
            cells += [""] * (column - start + 1 - len(cells))
            cells[column - start] = error
        yield cells


def _xml_of(path: Path, sheet: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        book, links = (
            ElementTree.fromstring(archive.read(name))
            for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
        )
        entry = next(it for it in book.iterfind(".//{*}sheet") if it.get("name") == sheet)
        link = next(value for name, value in entry.items() if name.endswith("}id"))
        target = next(it.attrib["Target"] for it in links if it.get("Id") == link)
        name = posixpath.normpath(posixpath.join("/xl", target)).lstrip("/").lower()
        return b"".join(archive.read(it) for it in archive.namelist() if it.lower() == name)
