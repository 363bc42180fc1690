"""The level of `Rows(since=)`: the rows in a range of stamps, less the job's own changes.

A handler that updates a row usually gives it a new stamp. So each batch records a digest of every
row that it leaves beyond its range, and later runs pass over a row that still has that digest.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from fanfold_shared.model import codec
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.contract import DIGEST_BYTES, BatchTransaction
from fanfold_shared.sources.positions import Frame, Key, StampRange
from fanfold_shared.sources.protocol import Site
from fanfold_shared.sources.snapshot import Record
from fanfold_shared.sources.sql import ordering, queries, selects
from fanfold_shared.sources.sql.columns import as_stored, canonical
from fanfold_shared.sources.sql.keyed import keyed
from fanfold_shared.sources.sql.row_slice import RowSlice
from fanfold_shared.sources.sql.rows import Execute, RowsLevel
from fanfold_shared.sources.sql.stamps import Stamp, as_number, is_whole_second

if TYPE_CHECKING:
    from fanfold_shared.sources.sql.source import Rows

_PASSED_AT_ONCE = 2_000  # rows to read after a page that held only the job's own changes


class ChangesLevel(RowsLevel):
    """Until a run has fixed its range of stamps, this has all the rows."""

    def __init__(self, source: "Rows", site: Site, frame: Frame | None) -> None:
        layout = source.layout_in(site)
        if layout.is_grouped or layout.grouped_subquery:
            raise UsageError(
                "since= cannot follow a GROUP BY or DISTINCT, whose totals would hold only the "
                "changed rows. Walk the changed rows, and total their groups in the handler."
            )
        self.stamp = Stamp(layout.key(layout.name_of(source.since)))
        self._stamps = frame.stamps if frame else None
        if self._stamps:
            source, within = copy(source), self.stamp.within(self._stamps)
            source.where = within if source.where is None else source.where & within
        super().__init__(source, site, frame)

    def frame_for(self, stamps: StampRange) -> Frame:
        """Changes are walked along their index, so that they cost the same in any table."""
        frame = self.frame._replace(stamps=stamps)
        if stamps.is_first or not self._stamp_index():
            return frame
        return frame._replace(columns=ordering.with_unique_key(self.layout, [self.stamp.key.name]))

    def _stamp_index(self) -> Any:
        pinned = self.layout.pinned(self.filter)
        return ordering.serving_index(self.layout, [self.stamp.key.name], pinned)

    def indexing(self) -> tuple[str | None, str | None]:
        if index := self._stamp_index():
            return index.name, None
        columns = ordering.with_unique_key(self.layout, [self.stamp.key.name])
        return None, ordering.create_index(self.layout, columns, frozenset())

    def fetch(self, after: Key, upto: Key, size: int, txn: BatchTransaction | None) -> RowSlice:
        found, stamps = super().fetch(after, upto, size, txn), self._stamps
        if not stamps:
            return found
        # Asked after the read, since a change is recorded before it commits.
        if found.items and not stamps.is_first and self._tables.own_changes.any_in(*span(stamps)):
            while found.items:
                after = found.key(len(found.items) - 1)
                self._drop_own_changes(found, stamps, txn)
                if found.items or found.ended:
                    break
                found = super().fetch(after, upto, max(size, _PASSED_AT_ONCE), txn)
            found.ended = found.ended and len(found.items) <= size
            found.shorten(size)
        found.note_own_changes = partial(self._note_own_changes, stamps)
        return found

    def _drop_own_changes(
        self, found: RowSlice, stamps: StampRange, txn: BatchTransaction | None
    ) -> None:
        """A row that has just left the range goes too: it is the next run's."""
        keys = found.unique_keys()
        with self._executor(txn) as execute:
            versions = list(self._versions(execute, keys, self.stamp.within(stamps)))
        numbers = [number for _, number, _ in versions] or [0]
        own = self._tables.own_changes.digests(min(numbers), max(numbers))
        wanted = {key for key, _, digest in versions if digest not in own}
        found.keep([key in wanted for key in keys])

    def _note_own_changes(
        self, stamps: StampRange, keys: Sequence[Key], connection: sa.Connection
    ) -> Record:
        versions = list(self._versions(connection.execute, keys, self.stamp.beyond(stamps)))

        def record(db: str | None) -> None:
            if versions:
                _, numbers, digests = zip(*versions, strict=True)
                self._tables.own_changes.add(connection, db, min(numbers), max(numbers), digests)

        return record

    def _versions(
        self, execute: Execute, keys: Sequence[Key], which: sa.ColumnElement[bool]
    ) -> Iterator[tuple[Key, float, bytes]]:
        """Each of these rows' key, its stamp as a number, and its digest."""
        stamp, unique = self.stamp.key, list(map(self.layout.key, self.layout.unique))
        columns = [as_stored(key.column) for key in unique]
        select = selects.without_columns(self.layout.unfiltered)
        select = select.add_columns(*queries.readers([stamp, *unique]))
        select = select.where(keyed(unique, columns, list(zip(*keys, strict=True))), which)
        rows: Sequence[Any] = execute(select, {}).all()
        if any(is_whole_second(row[1]) for row in rows):  # only the values tell its changes apart
            values = (as_stored(each).label(None) for each in stamp.table.c)
            rows = execute(select.add_columns(*values), {}).all()
        for _, *row in rows:
            moment, *key = head = list(map(canonical, row[: 1 + len(unique)]))
            rest = list(map(canonical, row[len(head) :])) if is_whole_second(moment) else []
            text = f"{codec.dumps(head)}{rest!r}".encode()
            yield tuple(key), as_number(moment), blake2b(text, digest_size=DIGEST_BYTES).digest()


def span(stamps: StampRange) -> tuple[float, float]:
    """As numbers, with both ends included."""
    low, high = (-1e300 if each is None else as_number(each) for each in stamps[1:3])
    return low, high
