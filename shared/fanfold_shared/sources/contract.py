"""What planners and workers need from a walk over a source, and what it needs from them.

A range is half-open: it holds what lies past `after`, up to and including `upto`.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sqlalchemy import ColumnElement, Connection

from fanfold_shared.sources.calls import CallOptions
from fanfold_shared.sources.snapshot import Snapshot

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

# Text that only a walk can read. None is the source's start as `after`, and its end as `upto`.
Position = str | None


class Piece(NamedTuple):
    """A part of a range. It starts where the piece before it ends."""

    upto: Position
    rows: int  # an estimate where the source has several levels
    needs_planning: bool = False


class KeysOnly(list[Any]):
    """Stands for a page's items, while the handler has used nothing but `batch.where`."""


class Page(Protocol):
    """Consecutive rows of one parent. A unit is a row, or a `keep_together` group."""

    @property
    def items(self) -> list[Any]:
        """Empty when the read only passed childless parents or found the range's end."""

    @property
    def parents(self) -> tuple[Any, ...]: ...

    @property
    def db(self) -> str | None:
        """The innermost source's database. None is Fanfold's own."""

    @property
    def group_ends(self) -> Sequence[int] | None:
        """With `keep_together`, the count of items up to the end of each group."""

    @property
    def is_last(self) -> bool:
        """Whether the range is known to hold nothing past this page."""

    @property
    def ends_parent(self) -> bool:
        """Whether it has a parent, and holds that parent's last rows."""

    @property
    def call(self) -> CallOptions | None:
        """What `.map` calls for each item."""

    @property
    def can_change(self) -> bool:
        """Whether its items are rows that others may write."""

    def places(self) -> list[str]:
        """For each item, text that no other in the run has, even if the two are equal."""

    def position(self, count: int) -> Position:
        """The position just past the first `count` items, which end on a whole unit."""

    def where(self, count: int) -> ColumnElement[bool]:
        """The condition that matches exactly the first `count` items."""

    def queryset(self, count: int) -> Any:
        """The same as a Django queryset."""

    def snapshot(self) -> Snapshot | None:
        """Of the items, if they are rows of a database. Take it before a handler sees them."""

    def parent_snapshots(self) -> list[Snapshot]:
        """The same for each parent that is a row."""

    def identity(self, item: Any) -> str:
        """Text that names an item and its parents, whatever the run, shard or `by`."""

    def label(self, index: int) -> str:
        """The key of the unit that holds this item, with its parents' keys, for people."""


class BatchTransaction(Protocol):
    """Where a walk reads rows that must be locked, or that the handler may change as objects."""

    @property
    def locks_rows(self) -> bool:
        """Whether to read as under `lock=True` where that is possible, after a conflict."""

    @property
    def has_changed_parents(self) -> bool:
        """Whether one of its batches has written to a table of parents, which a walk caches."""

    def writes_to(self, db: str | None) -> bool:
        """Whether a batch read from this database is also committed there."""

    def connection_on(self, db: str | None) -> Connection: ...

    def open_on(self, db: str | None) -> Connection | None:
        """Its connection, if it has begun, and in this database."""

    def session_on(self, db: str | None) -> "Session": ...


class Surroundings(Protocol):
    """The databases, and the values stored for one run. Safe to call from any thread."""

    def reading(self, db: str | None) -> AbstractContextManager[Connection]:
        """A connection for plain reads, to be given back at once."""

    def stored_chunk(self, scope: str, number: int) -> str | None: ...

    def store_chunks(self, scope: str, chunks: Iterable[str], /) -> None:
        """Store all the chunks, numbered from 0, or none if this scope is already stored."""

    def worker_count(self) -> int:
        """How many workers a `Broadcast` goes to."""


DIGEST_BYTES = 12


class OwnChanges(Protocol):
    """Digests of the rows that a job with `since=` has itself stamped, by stamp as a number."""

    def any_in(self, low: float, high: float) -> bool: ...

    def digests(self, low: float, high: float) -> set[bytes]:
        """At least those of this span."""

    def add(
        self, batch: Connection, db: str | None, low: float, high: float, digests: Sequence[bytes]
    ) -> None:
        """Store them no later than the batch, which writes to `db`, commits."""


class BadParent(Exception):
    """One parent could not be read, or the source under it made. `__cause__` says why."""

    def __init__(self, position: Position, label: str) -> None:
        super().__init__(label)
        self.position = position  # just past that parent
        self.label = label
