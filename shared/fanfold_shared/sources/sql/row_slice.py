"""The rows of one read, with their keys."""

from collections.abc import Sequence
from copy import copy
from itertools import compress
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from fanfold_shared.model import codec
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.contract import KeysOnly
from fanfold_shared.sources.positions import Frame, Key
from fanfold_shared.sources.protocol import Slice
from fanfold_shared.sources.sql.columns import canonical
from fanfold_shared.sources.sql.layout import Layout
from fanfold_shared.sources.sql.matching import matching
from fanfold_shared.sources.sql.selects import Column
from fanfold_shared.sources.sql.snapshot import RowsSnapshot
from fanfold_shared.sources.sql.unchanged import Horizon, Horizons

if TYPE_CHECKING:
    from fanfold_shared.sources.sql.rows import RowsLevel


class RowSlice(Slice):
    """Keys come from the rows as they were read, whatever the handler does to its objects."""

    def __init__(self, level: "RowsLevel", places: dict[str, int], grouped: bool) -> None:
        super().__init__(level.frame, [], ended=False)
        self._layout: Layout = level.layout
        self._db, self._filter = level.db, level.filter
        self._places = places
        self._unit_places = [places[name] for name in level.frame.columns[: level.unit_length]]
        self._rows: list[Any] = []
        self.group_ends = [] if grouped else None
        self.is_locked = self.is_screened = False
        self.note_own_changes: Any = None  # under since=
        self.horizons: Horizons | None = None
        self.horizon: Horizon | None = None

    def extend(self, items: Sequence[Any], rows: Sequence[Any]) -> None:
        """Add a segment. No group spans two."""
        if self.group_ends is not None:
            counts = range(len(self._rows) + 1, len(self._rows) + len(rows) + 1)
            end_by_rank = dict(zip(map(itemgetter(-1), rows), counts, strict=True))
            self.group_ends = [*self.group_ends, *end_by_rank.values()]
        self.items += items
        self._rows += rows

    def shorten(self, size: int) -> None:
        if self.group_ends and len(self.items) > size:
            self.group_ends = [*(end for end in self.group_ends if end < size), size]
        del self.items[size:], self._rows[size:]

    def part(self, which: slice, frame: Frame, where: Column | None) -> "RowSlice":
        """Some of its rows, which are all that a level with that frame and filter has."""
        part = copy(self)
        part.frame, part._filter, part.ended = frame, where, True
        part.items, part._rows = self.items[which], self._rows[which]
        part._unit_places = [self._places[name] for name in frame.columns]
        return part

    def stored_values(self, name: str) -> list[Any]:
        return list(map(itemgetter(self._places[name]), self._rows))

    def keep(self, wanted: Sequence[bool]) -> None:
        self.items, self._rows = (list(compress(each, wanted)) for each in (self.items, self._rows))

    def unique_keys(self) -> list[Key]:
        places = [self._places[name] for name in self._layout.unique]
        return [tuple(canonical(row[place]) for place in places) for row in self._rows]

    def key(self, index: int) -> Key:
        row = self._rows[index]
        return tuple(canonical(row[place]) for place in self._unit_places)

    def identity(self, index: int) -> str:
        row = self._rows[index]
        key = [canonical(row[self._places[name]]) for name in self._layout.unique]
        if stamps := self.frame.stamps:  # each change of a row is in another range
            key.append(stamps.upto)
        return f"{self.frame.source}{codec.dumps(key)}"

    def snapshot(self, part: slice) -> RowsSnapshot:
        source = self._db, self._layout, self.frame, self._filter
        read = self.items[part], self._rows[part], self._places
        return RowsSnapshot(
            *source,
            *read,
            self.is_locked,
            unit_length=len(self._unit_places),
            note_own_changes=self.note_own_changes,
            horizons=self.horizons,
            horizon=self.horizon,
            has_keys_only=isinstance(self.items, KeysOnly),
            is_screened=self.is_screened,
        )

    def where(self, count: int) -> sa.ColumnElement[bool]:
        if self.is_screened and (self._layout.is_grouped or self._layout.grouped_subquery):
            raise UsageError(
                "batch.where would also match the rows that your session's listeners have kept out "
                "of these groups. Select the columns of Model.__table__, and write the filter out."
            )
        rows, names = self._rows[:count], self._layout.matched
        values = {name: list(map(itemgetter(self._places[name]), rows)) for name in names}
        return matching(self._layout, self._filter, values)
