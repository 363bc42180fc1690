"""One level of a source, under one parent: a flat sequence in key order.

Bounds are keys or their prefixes. An empty one leaves its side open.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from sqlalchemy import ColumnElement

from fanfold_shared.sources.contract import BatchTransaction
from fanfold_shared.sources.positions import Frame, Key
from fanfold_shared.sources.snapshot import Snapshot


@dataclass(frozen=True)
class Survey:
    """How the outermost level of a source would be walked."""

    rows: int
    key_columns: tuple[str, ...]
    index: str | None = None
    heaviest: tuple[tuple[str, int], ...] = ()  # values of the first column, with their rows
    advice: str | None = None  # the CREATE INDEX that would serve `by`, or the key


class Stretch(Protocol):
    """Consecutive items of a level."""

    items: list[Any]
    group_ends: Sequence[int] | None
    ended: bool  # known to reach the end of the range
    has_wrong_totals: bool  # a GROUP BY that was read without its filters

    def key(self, index: int) -> Key:
        """The key of the unit that holds this item."""

    def identity(self, index: int) -> str: ...

    def label(self, index: int) -> str: ...

    def where(self, count: int) -> ColumnElement[bool]: ...

    def snapshot(self, part: slice) -> Snapshot | None:
        """Of these items, or None if no other writer can change them."""


class Reach(NamedTuple):
    key: Key | None  # of the unit that holds the row sought, or None if the range ended first
    rows: int


class Level(Protocol):
    frame: Frame

    @property
    def unit_length(self) -> int:
        """How many values the key of a unit has."""

    def fetch(self, after: Key, upto: Key, size: int, txn: BatchTransaction | None) -> Stretch:
        """About `size` items in whole units. Parents are read with no transaction."""

    def fetch_one(self, key: Key) -> Stretch:
        """The item with this key, if it is still there, even if it has left the filters."""

    def keys(self, after: Key, upto: Key, size: int) -> Stretch:
        """Up to `size` rows, good only for their keys. The last group may be incomplete."""

    def seek(self, after: Key, upto: Key, rows: int) -> Reach:
        """Go this many rows ahead without reading them."""

    def reads_in(self, txn: BatchTransaction) -> bool:
        """Whether `fetch` begins this transaction."""
