"""The sources that users write. Making one opens no connection and costs next to nothing."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Any, Self

import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.sql import selects

MAX_LEVELS = 8
MAX_ITEMS = 1_000_000


class Source:
    """What a job runs over."""

    db: str | None = None
    below: tuple[Callable[[Any], "Source"], ...] = ()

    def then(self, source_under: Callable[[Any], "Source"]) -> Self:
        """Add a level: each item becomes a parent, and `source_under(parent)` its source."""
        if not callable(source_under):
            raise UsageError(
                "then() takes a function from a parent to its source, such as "
                f"lambda user: Rows(orders, where=...), not a {type(source_under).__name__}."
            )
        self.check_as_parent()
        check_depth(len(self.below) + 2)
        deeper = copy(self)
        deeper.below = (*self.below, source_under)
        return deeper

    @property
    def shape(self) -> str:
        """What must stay the same in the code for as long as a run lasts."""
        return self.identity(self.db) + ".then()" * len(self.below)

    def identity(self, db: str | None) -> str:
        """Names this level alone, as it is read from that database."""
        raise NotImplementedError

    def check_as_parent(self) -> None:
        """Refuse options that have a meaning only on the innermost level."""

    def __repr__(self) -> str:
        return self.shape


def check_depth(levels: int) -> None:
    if levels > MAX_LEVELS:
        raise UsageError(f"A source has at most {MAX_LEVELS} levels. Join some in one select.")


class Rows(Source):
    """The rows of a table, a table's name, an ORM model or a select, walked by key.

    `by` lists the columns that shape the shards, coarse to fine. `keep_together` puts all rows
    of one value in one batch. `lock` reads FOR UPDATE in the batch's transaction. `visible_only`
    accepts that row-level security hides some rows.
    """

    def __init__(
        self,
        source: Any,
        by: Any = None,
        where: Any = None,
        db: str | None = None,
        keep_together: Any = None,
        lock: bool = False,
        visible_only: bool = False,
    ) -> None:
        if db is not None and not isinstance(db, str):
            raise UsageError(
                f"db= takes a name from App(databases=...), not a {type(db).__name__}."
            )
        selects.check_source(source)
        self.source = source
        self.by = _columns("by", by)
        self.where = selects.condition(where)
        self.db = db
        self.keep_together = _columns("keep_together", keep_together)
        self.lock = lock
        self.visible_only = visible_only

    @cached_property
    def table_names(self) -> str:
        return selects.table_names(self.source)

    def identity(self, db: str | None) -> str:
        parts = [self.table_names]
        if db is not None:
            parts.append(f"db={db}")
        if self.keep_together:
            names = (each if isinstance(each, str) else each.name for each in self.keep_together)
            parts.append(f"keep_together={'+'.join(names)}")
        return f"Rows({', '.join(parts)})"

    def check_as_parent(self) -> None:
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


class Items(Source):
    """Values that are stored once per run, so that every worker sees the same ones."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        if isinstance(iterable, str | bytes) or not isinstance(iterable, Iterable):
            raise UsageError(
                f"Items takes a list or another iterable of values, not a "
                f"{type(iterable).__name__}. For a single value, write Items([value])."
            )
        if isinstance(iterable, Iterator):  # or the second run would find it empty
            iterable = list(islice(iterable, MAX_ITEMS + 1))
        if isinstance(iterable, Sized):
            check_item_count(len(iterable))
        self.values = iterable

    def identity(self, db: str | None) -> str:
        return "Items"


def check_item_count(count: int) -> None:
    if count > MAX_ITEMS:
        raise UsageError(
            f"Items holds at most {MAX_ITEMS:,} values. "
            "Put them in a table and use Rows, or use Range for integers."
        )


class Range(Source):
    """The integers from `start` up to `stop`, which is left out."""

    def __init__(self, start: int, stop: int) -> None:
        try:
            self.start, self.stop = operator.index(start), operator.index(stop)
        except TypeError:
            raise UsageError(f"Range takes two integers, not {start!r} and {stop!r}.") from None

    def identity(self, db: str | None) -> str:
        return "Range"


class Broadcast(Source):
    """One `(index, total)` for each worker that is alive when the run starts."""

    def identity(self, db: str | None) -> str:
        return "Broadcast"
