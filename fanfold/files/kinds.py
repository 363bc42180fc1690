"""The files that users name. Making one opens nothing."""

import codecs
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules.zones import find_zone
from fanfold_shared.sources.positions import Frame
from fanfold_shared.sources.protocol import Level, Site, Source

Path = str | os.PathLike[str]


class NotReady(UsageError):
    """A file or table is missing, empty or still being written, which waiting may cure."""


@dataclass(eq=False)
class File(Source):
    """A side of a reconciliation, or a job's source. Its content decides how it is read.

    As a side, `path` may be a list of files, or a function of `ctx` that returns either.
    """

    path: Path | Sequence[Path] | Callable[[Any], Path | Sequence[Path]]
    _: KW_ONLY
    columns: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    where: Any = None
    grouped: bool = False
    tz: str | None = None
    header: Sequence[str] | None = None
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    skip_footer: int | None = None
    sheet: str | None = None
    member: str | None = None

    def __post_init__(self) -> None:
        find_zone(self.tz)
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(
                f"Unknown encoding {self.encoding!r}. Try utf-8, utf-16, cp1252 or gb18030."
            ) from None
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"The decimal mark is '.' or ',', not {self.decimal!r}.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"A delimiter is one character, such as ';', not {self.delimiter!r}.")
        if not isinstance(self.skip_footer or 0, int) or (self.skip_footer or 0) < 0:
            raise UsageError(f"skip_footer takes a number of rows, not {self.skip_footer!r}.")
        if self.header is not None and (isinstance(self.header, str) or not self.header):
            raise UsageError("header= takes a list of names, for a file that has no header.")

    def identity(self, db: str | None) -> str:
        return "File"

    def open(self, site: Site, frame: Frame | None) -> Level:
        from fanfold.files import source

        return source.open_level(self, frame)


class CsvFile(File):
    """A text file with delimited cells, which may be inside gzip or zip."""


class ExcelFile(File):
    """One sheet of an .xlsx workbook."""


class ParquetFile(File):
    """A Parquet file."""
