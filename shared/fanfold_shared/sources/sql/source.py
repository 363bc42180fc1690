"""`Rows`, as users write it. Making one opens no connection and costs next to nothing."""

from collections.abc import Sequence
from functools import cached_property, wraps
from itertools import takewhile
from typing import Any, cast

import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.positions import Frame
from fanfold_shared.sources.protocol import Site, Slice, Source, Survey
from fanfold_shared.sources.sql import selects, siblings
from fanfold_shared.sources.sql.changes import ChangesLevel
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.rows import RowsLevel

_SINCE_ON_ONE_LEVEL = (
    "since= is for a source with one level. Join the tables in one select, in place of .then()."
)


class Rows(Source):
    """The rows of a table, a table's name, an ORM model or a select, walked by key.

    `by` lists the columns that shape the shards, coarse to fine. `keep_together` puts all rows
    of one value in one batch. `lock` reads FOR UPDATE in the batch's transaction. `visible_only`
    accepts that row-level security hides some rows. `since` names a time or a rising number, and
    leaves out the rows that earlier runs of the job have done.
    """

    @staticmethod
    def takes(source: Any) -> bool:
        """A subclass says here which sources are its own, as that for Django's querysets does."""
        return False

    def __init__(
        self,
        source: Any,
        by: Any = None,
        where: Any = None,
        db: str | None = None,
        keep_together: Any = None,
        lock: bool = False,
        visible_only: bool = False,
        since: Any = None,
    ) -> None:
        if db is not None and not isinstance(db, str):
            raise UsageError(
                f"db= takes a name from App(databases=...), not a {type(db).__name__}."
            )
        if not self.takes(source):
            selects.check_source(source)
        self.source = source
        self.by = _columns("by", by)
        self.where = selects.condition(where)
        self.db = db
        self.keep_together = _columns("keep_together", keep_together)
        self.lock = lock
        self.visible_only = visible_only
        [self.since, *others] = _columns("since", since) or [None]
        if others or (self.since is not None and self.keep_together):
            raise UsageError(
                "since= takes one column, and no keep_together=: only some rows of a group change."
            )

    @wraps(__init__, assigned=())  # type: ignore[misc]  # so that help() shows the arguments
    def __new__(cls, source: Any = None, *arguments: Any, **options: Any) -> "Rows":
        kinds = (kind for kind in cls.__subclasses__() if kind.takes(source))
        return super().__new__(next(kinds, cls))

    @cached_property
    def table_names(self) -> str:
        return selects.table_names(self.source)

    def layout_in(self, site: Site) -> Layout:
        return site.tables.layout(site.db, self.source)

    def identity(self, db: str | None) -> str:
        parts = [self.table_names]
        if db is not None:
            parts.append(f"db={db}")
        if self.keep_together:
            names = (each if isinstance(each, str) else each.name for each in self.keep_together)
            parts.append(f"keep_together={'+'.join(names)}")
        if self.since is not None:
            parts.append(f"since={getattr(self.since, 'name', self.since)}")
        return f"Rows({', '.join(parts)})"

    def open(self, site: Site, frame: Frame | None) -> RowsLevel:
        if self.since is not None and site.is_inner:
            raise UsageError(_SINCE_ON_ONE_LEVEL)
        return self.level_class(self, site, frame)

    @property
    def level_class(self) -> type[RowsLevel]:
        return RowsLevel if self.since is None else ChangesLevel

    def fetch_with(self, others: Sequence[Source], site: Site, size: int) -> list[Slice | None]:
        alike = list(takewhile(lambda it: type(it) is Rows and it.since is None, [self, *others]))
        return siblings.fetch(cast(list[Rows], alike), site, size) if alike else []

    def check(self, site: Site) -> None:
        self.open(site, None).check()

    def indexing(self, site: Site) -> tuple[str | None, str | None]:
        return self.open(site, None).indexing()

    def survey(self, site: Site) -> Survey:
        level = self.open(site, None)
        level.check()
        return level.survey()

    def check_as_parent(self) -> None:
        if self.since is not None:
            raise UsageError(_SINCE_ON_ONE_LEVEL)
        if self.keep_together or self.lock:
            option = "lock" if self.lock else "keep_together"
            raise UsageError(
                f"{option}= applies to the rows that reach the handler, and those of "
                f"{self.table_names} are parents. Move it to the innermost Rows."
            )


def _columns(option: str, given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    columns = []
    for each in given if isinstance(given, list | tuple) else [given]:
        column = selects.plain(each)
        if not isinstance(column, str | sa.ColumnClause):
            raise UsageError(
                f"{option}= takes a column, its name, or a list of them, "
                f"not a {type(each).__name__}."
            )
        columns.append(column)
    return tuple(columns)
