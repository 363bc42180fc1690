"""A file as a job's source. Its items are its rows, as dicts, and their keys count from 1.

Each process reads the file once into a table of its own, from which any range of rows is quick to
get. The run's frame has the file's SHA-256, so that all workers are sure to have the same rows.
"""

import hashlib
import os
import threading
import weakref
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, cast, get_args
from uuid import UUID

import duckdb

from fanfold.files import cells, opening
from fanfold.files.engine import Engine
from fanfold.files.kinds import File
from fanfold.files.reading import as_text, open_sheet, reading
from fanfold.files.sheet import ParquetSheet
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.sources.integers import IntegerLevel, IntegerSlice
from fanfold_shared.sources.positions import Frame, Key
from fanfold_shared.sources.protocol import Level

_READERS: dict[str, Callable[[str], Any]] = {
    "number": lambda text: Decimal(text.partition(" ")[0]),
    "boolean": lambda text: bool(Decimal(text)),
    "date": date.fromisoformat,
    "timestamp": lambda text: datetime.fromisoformat(text).replace(tzinfo=UTC),
    "time": time.fromisoformat,
    "uuid": UUID,
}
_ZONED = "TIMESTAMP WITH TIME ZONE"

# A file stays loaded for as long as some run's level uses it.
_loaded: "weakref.WeakValueDictionary[str, _Rows]" = weakref.WeakValueDictionary()
_loading = threading.Lock()


def open_level(file: File, frame: Frame | None) -> Level:
    if not isinstance(file.path, str | os.PathLike) or callable(file.where):
        raise UsageError(
            "As a source, a file takes one path, and no function. Write over=lambda ctx: "
            "CsvFile(...), or for several files Items(paths).then(CsvFile)."
        )
    path = os.fspath(file.path)
    with _loading:
        name = repr((vars(file) | {"where": as_text(file.where)}, opening.version_of(path)))
        rows = _loaded[name] = _loaded.get(name) or _Rows(file, path)
    own = Frame("File", ("row",), [1, rows.count + 1, rows.digest])
    if frame is not None and list(frame.end) != own.end:
        raise _changed(path)
    return _FileLevel(own, rows)


def _changed(path: str) -> UsageError:
    return UsageError(
        f"{path} is not the file that this run began with, or is read with other options. Put "
        "that file back and retry the run, which then does only the rows that are left."
    )


def _digest(path: str) -> str:
    with open(path, "rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


class _Rows:
    def __init__(self, file: File, path: str) -> None:
        self._engine = engine = Engine()
        weakref.finalize(self, engine.close)
        self._using, self._path = threading.Lock(), path
        self._sheet = sheet = open_sheet(path, file, list(file.columns.values()), engine)
        self._version = sheet.version
        ours = {sheet.place_of(theirs): name for name, theirs in file.columns.items()}
        places = [n for n, name in enumerate(sheet.names) if name and sheet.place_of(name) == n]
        self._names = [ours.get(place, sheet.names[place]) for place in places]
        if len({*self._names}) < len(self._names):
            raise UsageError(f"columns= gives two columns of {path} the same name.")
        for name, type_ in file.types.items():
            if name not in self._names:
                raise unknown(f"column of {path}:", name, self._names)
            if type_ not in get_args(cells.Type):
                raise unknown("type", type_, get_args(cells.Type))
        self._readers: dict[str, Callable[[str], Any]] = {}
        self._values = ", ".join(
            self._value(place, name, file) for place, name in zip(places, self._names, strict=True)
        )

        def load() -> None:
            self._content = _digest(path)
            engine.run(f"CREATE OR REPLACE TABLE file AS FROM {sheet.rows(as_text(file.where))}")

        reading([sheet], load)
        [(self.count,)] = engine.run("SELECT count(*) FROM file")
        # These options choose the rows, so under others a row's number would mean another row.
        chosen = (self._content, as_text(file.where), file.sheet, file.member)
        self.digest = hashlib.sha256(repr(chosen).encode()).hexdigest()[:32]

    def _value(self, place: int, name: str, file: File) -> str:
        """The SQL for a column. It is converted when it is fetched, so a bad cell costs one row."""
        sheet, cell, declared = self._sheet, f"c{place}", self._sheet.types[place]
        type_ = file.types.get(name, "timestamp" if declared == _ZONED else None)
        if type_ is None and isinstance(sheet, ParquetSheet):
            return f"unhex({cell})" if declared == "BLOB" else f"{cell}::{declared}"
        if type_ in _READERS:
            self._readers[name] = _READERS[type_]
        blame = sheet.blame(sheet.names[place])
        return cells.value(cell, cast(cells.Type, type_ or "text"), sheet.spelling(place), blame)

    def between(self, start: int, stop: int) -> list[Any]:
        self._check_unchanged()
        query = f"SELECT {self._values} FROM file WHERE rowid >= {start - 1} AND rowid < {stop - 1}"
        try:
            with self._using:
                found = self._engine.run(query)
        except duckdb.Error as error:
            if fault := cells.fault_in(str(error)):
                raise ValueError(fault.message(self._path)) from None
            raise
        rows = [dict(zip(self._names, row, strict=True)) for row in found]
        for name, read in self._readers.items():
            for row in rows:
                row[name] = row[name] and read(row[name])
        return rows

    def _check_unchanged(self) -> None:
        if (version := opening.version_of(self._path)) != self._version:
            if _digest(self._path) != self._content:
                raise _changed(self._path)
            self._version = version


class _FileLevel(IntegerLevel):
    def __init__(self, frame: Frame, rows: _Rows) -> None:
        super().__init__(frame, rows.between)

    def _bounds(self, after: Key, upto: Key) -> tuple[int, int]:
        start = after[0] + 1 if after else 1
        return start, max(start, upto[0] + 1 if upto else self.frame.end[1])

    def _slice(self, after: Key, upto: Key, size: int, values: Any) -> IntegerSlice:
        found = super()._slice(after, upto, size, values)
        return _FileSlice(self, self._bounds(after, upto)[0], found.items, found.ended)


class _FileSlice(IntegerSlice):
    def identity(self, index: int) -> str:
        return f"{self.frame.end[2]}:{self.key(index)[0]}"

    def label(self, index: int) -> str:
        return f"row={self.key(index)[0]}"
