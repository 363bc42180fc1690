"""What a kind of source must provide. A new kind needs one file, and an export.

A `Source` is what the user writes. It opens into a `Level`: its items under one parent, in the
order of their keys. A level is read in `Slice`s. Everything else, from shards and live splits to
`.then`, is built on these three.

A key is a tuple of values that `model.codec` can store. A range holds what lies past `after`, up
to and including `upto`. A bound is a key or a prefix of one, and an empty one leaves its side open.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from sqlalchemy import ColumnElement

from fanfold_shared.model import codec
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.calls import CallOptions
from fanfold_shared.sources.contract import BatchTransaction
from fanfold_shared.sources.positions import Frame, Key, describe_key
from fanfold_shared.sources.snapshot import Snapshot
from fanfold_shared.sources.sql.tables import Tables

MAX_LEVELS = 8


class Site(NamedTuple):
    """Where in a run a source is opened."""

    tables: Tables  # the run's databases and stored values, and what is known about them
    db: str | None  # the source's own, or else its parent's
    is_inner: bool = False  # whether it has a parent
    lineage: Callable[[], list[str]] = list  # gives the identities of its parents


@dataclass(frozen=True)
class Survey:
    """How the outermost level of a source would be walked."""

    rows: int
    key_columns: tuple[str, ...]
    index: str | None = None
    heaviest: tuple[tuple[str, int], ...] = ()  # values of the first column, with their rows
    advice: str | None = None  # the CREATE INDEX that would serve `by`, or the key


class Reach(NamedTuple):
    key: Key | None  # of the unit that holds the row sought, or None if the range ended first
    rows: int  # how many were passed


class Slice(ABC):
    """Consecutive items of a level. A unit is one item, or one `keep_together` group."""

    group_ends: Sequence[int] | None = None  # the count of items up to the end of each group
    has_wrong_totals = False  # a GROUP BY that was read without its filters

    def __init__(self, frame: Frame, items: list[Any], ended: bool) -> None:
        """`ended` says that the range is known to hold nothing more. An empty slice has ended."""
        self.frame, self.items, self.ended = frame, items, ended

    @abstractmethod
    def key(self, index: int) -> Key:
        """The key of the unit that holds this item, whatever the handler does to the item."""

    def identity(self, index: int) -> str:
        """Text that names the item in any run, for idempotency keys.

        Items that differ in it must be different objects, which equal short strings are not.
        """
        return f"{self.frame.source}{codec.dumps(list(self.key(index)))}"

    def label(self, index: int) -> str:
        """The unit's key, for people."""
        return describe_key(self.frame.columns, self.key(index))

    def where(self, count: int) -> ColumnElement[bool]:
        """The condition that matches exactly the first `count` items."""
        raise UsageError(
            f"batch.where needs Rows, and this batch is from {self.frame.source}. "
            "Write column.in_(list(batch)) instead."
        )

    def queryset(self, count: int) -> Any:
        """The same as a Django queryset."""
        raise UsageError(
            f"batch.queryset needs Rows of a Django queryset, and this batch is from "
            f"{self.frame.source}. Filter a queryset by the batch's items instead."
        )

    def snapshot(self, part: slice) -> Snapshot | None:
        """Of these items, or None if no other writer can change them."""
        return None


class Level(ABC):
    """A source's items under one parent."""

    frame: Frame
    unit_length = 1  # how many values the key of a unit has

    @abstractmethod
    def fetch(self, after: Key, upto: Key, size: int, txn: BatchTransaction | None) -> Slice:
        """Up to `size` items, or more to complete a group. Parents are read with no transaction."""

    @abstractmethod
    def fetch_one(self, key: Key) -> Slice:
        """The item with this key, if it is still there, even if it has left the filters."""

    def keys(self, after: Key, upto: Key, size: int) -> Slice:
        """Up to `size` rows, good only for their keys. The last group may be incomplete.

        If `fetch` can fail on one item, override this so that it cannot. Planning uses it, and so
        does setting that item aside.
        """
        return self.fetch(after, upto, size, None)

    def seek(self, after: Key, upto: Key, rows: int) -> Reach:
        """Go this many rows ahead. Override it if that can be done without reading them."""
        passed = 0
        while listed := (found := self.keys(after, upto, rows - passed)).items:
            passed, after = passed + len(listed), found.key(len(listed) - 1)
            if passed >= rows:
                return Reach(after, rows)
            if found.ended:
                break
        return Reach(None, passed)

    def reads_in(self, txn: BatchTransaction) -> bool:
        """Whether `fetch` begins this transaction."""
        return False


class Source(ABC):
    """What a job runs over."""

    db: str | None = None
    below: tuple[Callable[[Any], "Source"], ...] = ()
    since: Any = None  # the column whose stamps show what has changed since the job's last run
    call: CallOptions | None = None  # from `.map`. It applies to the innermost level's items.
    is_per_worker = False  # whether each live worker gets one item, as with Broadcast
    stores_values = False  # whether opening it writes to Fanfold's own database

    @abstractmethod
    def identity(self, db: str | None) -> str:
        """Names this level alone, as it is read from that database. It is `Frame.source`.

        It must be the same on every worker and in a retry, and goes into idempotency keys. So
        include a table's name, but not a path that differs between machines.
        """

    @abstractmethod
    def open(self, site: Site, frame: Frame | None) -> Level:
        """`frame` is the one that the run began with, which the level must keep, or None."""

    def fetch_with(self, others: Sequence["Source"], site: Site, size: int) -> list[Slice | None]:
        """All the items of this source and of the first few others, if one read can get them.

        They are under the following parents. None stands for one that `size` items do not reach.
        """
        return []

    # Looking without a run, for `plan` and `doctor`. None of these stores anything.

    def check(self, site: Site) -> None:  # noqa: B027 - most sources have nothing to check
        """Raise UsageError if it cannot be walked."""

    def indexing(self, site: Site) -> tuple[str | None, str | None]:
        """The index that it is walked by, and the CREATE INDEX that it lacks."""
        return None, None

    def survey(self, site: Site) -> Survey:
        """Count it, which may read it all."""
        level = self.open(site, None)
        return Survey(level.seek((), (), sys.maxsize).rows, level.frame.columns)

    # Levels.

    def check_as_parent(self) -> None:  # noqa: B027
        """Refuse options that have a meaning only on the innermost level."""

    def then(self, source_under: Callable[[Any], "Source"]) -> Self:
        """Add a level: each item becomes a parent, and `source_under(parent)` its source."""
        if not callable(source_under):
            raise UsageError(
                "then() takes a function from a parent to its source, such as "
                f"lambda user: Rows(orders, where=...), not a {type(source_under).__name__}."
            )
        if self.call:
            raise UsageError(
                "map() is for the items that reach the handler, so put it after then()."
            )
        self.check_as_parent()
        check_depth(len(self.below) + 2)
        deeper = copy(self)
        deeper.below = (*self.below, source_under)
        return deeper

    def map(self, function: Callable[[Any, Any], Any], concurrency: int | None = None) -> Self:
        """Call `function(item, ctx)` for each item, many at once and outside any transaction.

        The batch then yields `(item, result)`. `concurrency` is a ceiling for the whole fleet.
        """
        return self.calling(CallOptions.of(function, concurrency))

    def calling(self, call: CallOptions) -> Self:
        if self.call:
            raise UsageError("A source takes one map(). Make both calls in one function.")
        mapped = copy(self)
        mapped.call = call
        return mapped

    @property
    def shape(self) -> str:
        """What must stay the same in the code for as long as a run lasts."""
        return self.identity(self.db) + ".then()" * len(self.below)

    def __repr__(self) -> str:
        return self.shape


def check_depth(levels: int) -> None:
    if levels > MAX_LEVELS:
        raise UsageError(f"A source has at most {MAX_LEVELS} levels. Join some in one select.")
