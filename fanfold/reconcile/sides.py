"""A side that is a table. Making one opens nothing."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules.zones import find_zone


@dataclass(frozen=True)
class Side:
    """A table or view, as a name, a `Table` or an ORM model, in the database named `db`.

    `where` is a condition, SQL text, or a function of `ctx` that returns one. `columns` maps the
    reconciliation's names to this side's. With `grouped`, the rows of one key are added up. `tz` is
    the zone of timestamps that carry none, which is UTC by default. `visible_only` accepts that
    row-level security hides some rows.
    """

    table: Any
    _: KW_ONLY
    db: str | None = None
    where: Any = None
    columns: Mapping[str, str] = field(default_factory=dict)
    grouped: bool = False
    tz: str | None = None
    visible_only: bool = False

    def __post_init__(self) -> None:
        find_zone(self.tz)
        if not isinstance(getattr(self.table, "__table__", self.table), str | sa.TableClause):
            raise UsageError(
                "Side takes a table, its name or an ORM model, not a "
                f"{type(self.table).__name__}. Make a view of a select, and use CsvFile for a file."
            )
