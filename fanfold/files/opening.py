"""Takes a file out of gzip, zip or a workbook, and decodes it. What is left is Parquet or UTF-8."""

import csv
import gzip
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import IO

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from fanfold.files.engine import Engine
from fanfold.files.kinds import File, NotReady
from fanfold.files.workbook_errors import errors_in, with_errors
from fanfold_shared.model.errors import UsageError, unknown

Version = tuple[float, ...]

_DEEPEST = 3  # as for a workbook in a zip file in gzip
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


def version_of(path: str) -> Version:
    """What changes when the file does. Its time of change comes first."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise NotReady(f"There is no file {path}.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if not os.path.isfile(path):
        raise UsageError(f"{path} is not a regular file.")
    return status.st_mtime, status.st_ctime, status.st_size, status.st_ino


def is_parquet(path: Path) -> bool:
    return _start(path) == b"PAR1"


def unpacked(label: str, file: File, engine: Engine) -> Path:
    """The file itself if it needs no unpacking, and otherwise a temporary one."""
    path = Path(label)
    try:
        for _ in range(_DEEPEST):
            start = _start(path)
            if start.startswith(b"\x1f\x8b"):
                with gzip.open(path) as content:
                    path = _saved(content, engine)
            elif start == b"PK\x03\x04":
                with zipfile.ZipFile(path) as archive:
                    if "xl/workbook.xml" in archive.namelist():
                        return _sheet_as_csv(path, label, file, engine)
                    with archive.open(_member(archive, label, file)) as member:
                        path = _saved(member, engine)
            elif start == _OLD_EXCEL:
                return _sheet_as_csv(path, label, file, engine)
            else:
                return path if is_parquet(path) else _as_utf8(path, label, file, engine)
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, CalamineError) as error:
        raise NotReady(f"{label} is damaged or not complete: {error}.") from None
    except RuntimeError as error:  # zipfile's, for a password or an unknown method
        raise UsageError(f"Cannot unpack {label}: {error}. Unpack it first.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {label}: {error.strerror}.") from None
    raise UsageError(f"{label} is packed too many times over. Unpack it first.")


def not_text(label: str, file: File) -> UsageError:
    return UsageError(
        f"{label} is not {file.encoding or 'utf-8'} text. Save it as CSV in UTF-8, or set "
        "--encoding (encoding=), such as cp1252 or gb18030."
    )


def _start(path: Path) -> bytes:
    with path.open("rb") as content:
        return content.read(4)


def _saved(content: IO[bytes] | gzip.GzipFile, engine: Engine) -> Path:
    with (path := engine.new_path()).open("wb") as saved:
        shutil.copyfileobj(content, saved)
    return path


def _as_utf8(path: Path, label: str, file: File, engine: Engine) -> Path:
    encoding = file.encoding or json.detect_encoding(_start(path))  # it reads a byte order mark
    if encoding in ("utf-8", "utf-8-sig"):
        return path
    try:
        with (
            path.open(encoding=encoding, newline="") as text,
            (saved := engine.new_path()).open("w", encoding="utf-8", newline="") as copy,
        ):
            shutil.copyfileobj(text, copy)
    except UnicodeError:
        raise not_text(label, file) from None
    return saved


def _member(archive: zipfile.ZipFile, label: str, file: File) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    return _the_one(names, file.member, "file", "member", label)


def _the_one(names: list[str], chosen: str | None, noun: str, option: str, label: str) -> str:
    if chosen is not None and chosen not in names:
        raise unknown(f"{noun} in {label}:", chosen, names)
    if not names:
        raise NotReady(f"{label} is empty.")
    if chosen is None and len(names) > 1:
        raise UsageError(
            f"{label} holds {len(names)} {noun}s: {', '.join(names):.300}. "
            f"Choose one with --{option} ({option}=)."
        )
    return chosen or names[0]


def _sheet_as_csv(path: Path, label: str, file: File, engine: Engine) -> Path:
    with (
        path.open("rb") as content,
        CalamineWorkbook.from_filelike(content) as book,
    ):
        names = book.sheet_names
        if file.sheet is None and len(names) > 1:
            names = [name for name in names if _sheet(book, name).height]
        sheet = _sheet(book, _the_one(names, file.sheet, "sheet", "sheet", label))
        rows: Iterable[Iterable[object]] = sheet.iter_rows() if sheet.height else ()
        if _start(path) != _OLD_EXCEL and (errors := errors_in(path, sheet.name)):
            rows = with_errors(rows, sheet.start[1] if sheet.start else 0, errors)
        with (saved := engine.new_path()).open("w", encoding="utf-8", newline="") as copy:
            writer = csv.writer(copy, delimiter=file.delimiter or ",")
            writer.writerows([_cell_as_text(cell, file) for cell in row] for row in rows)
    return saved


def _sheet(book: CalamineWorkbook, name: str) -> CalamineSheet:
    return book.get_sheet_by_name(name, load_merged_cells=False)


def _cell_as_text(cell: object, file: File) -> object:
    if isinstance(cell, float):  # a workbook shows 15 digits, and the rest is noise
        return f"{cell:.15G}".replace(".", file.decimal or ".")
    return str(cell) if isinstance(cell, timedelta) else cell
