"""The sides that users write. Making one opens nothing."""

import codecs
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules.zones import find_zone

Path = str | os.PathLike[str]


class NotReady(UsageError):
    """A side is missing, empty or still being written, which waiting may cure."""


@dataclass(frozen=True)
class Side:
    """A table or view, as a name, a `Table` or an ORM model, in the database named `db`.

    `where` is a condition, SQL text, or a function of `ctx` that returns one. `columns` maps the
    reconciliation's names to this side's. `tz` is the zone of timestamps that carry none.
    """

    table: Any
    _: KW_ONLY
    db: str | None = None
    where: Any = None
    columns: Mapping[str, str] = field(default_factory=dict)
    tz: str = "UTC"

    def __post_init__(self) -> None:
        find_zone(self.tz)
        if not isinstance(getattr(self.table, "__table__", self.table), str | sa.TableClause):
            raise UsageError(
                "Side takes a table, its name or an ORM model, not a "
                f"{type(self.table).__name__}. Make a view of a select, and use CsvFile for a file."
            )


@dataclass(frozen=True)
class CsvFile:
    """A CSV file with a header. `path` may be a function of `ctx`.

    `decimal` is "." or ",", and `date_format` is as for `strptime`. Without them, values that
    could be read in two ways are refused. `skip_footer` leaves out that many last rows.
    """

    path: Path | Callable[[Any], Path]
    _: KW_ONLY
    columns: Mapping[str, str] = field(default_factory=dict)
    tz: str = "UTC"
    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    skip_footer: int = 0

    def __post_init__(self) -> None:
        find_zone(self.tz)
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UsageError(
                f"Unknown encoding {self.encoding!r}. Try utf-8, utf-16, cp1252 or gb18030."
            ) from None
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"The decimal mark is '.' or ',', not {self.decimal!r}.")
        if not isinstance(self.skip_footer, int) or self.skip_footer < 0:
            raise UsageError(f"skip_footer takes a number of rows, not {self.skip_footer!r}.")
