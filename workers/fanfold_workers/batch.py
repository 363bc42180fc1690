"""The batch: a sequence that another thread can cut short while the handler reads it."""

import threading
import time
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from operator import length_hint
from typing import Any, overload

from sqlalchemy import ColumnElement
from typing_extensions import TypeVar

from fanfold_shared.model.errors import ClaimLost, Postponed, UsageError
from fanfold_shared.sources import Page
from fanfold_shared.sources.contract import KeysOnly

Item = TypeVar("Item", default=Any, covariant=True)


class Batch(Sequence[Item]):
    """Yields at least one row. The first full pass seals it at the rows that it yielded.

    Before that, `len()`, indexing or `where` seals it at all that was offered.
    """

    def __init__(self, page: Page) -> None:
        self._page = page
        self._ends = page.group_ends
        # What is cut whole: rows, or the groups of `keep_together`.
        self._units: list[Any] = page.items
        if self._ends is not None:
            self._units = [page.items[start:end] for start, end in pairwise([0, *self._ends])]
        self._limit = len(self._units)
        self._unread = iter(self._units)
        self._gate: list[Iterator[Any]] = []
        self._lock = threading.Lock()
        self._sealed_at: float | None = None
        self._is_cut = False
        self._is_left_open = False
        self._pass_began: float | None = None
        self._was_read = False
        self._latest_pass: list[Any] = []  # of those after the first
        self._is_abandoned = False

    def __iter__(self) -> Iterator[Item]:
        units = self._pass()
        return units if self._ends is None else chain.from_iterable(units)

    def groups(self) -> Iterator[list[Item]]:
        """Yield a list of all the rows of each `keep_together` value."""
        if self._ends is None:
            raise UsageError('batch.groups() needs Rows(..., keep_together="column").')
        return self._pass()

    def __len__(self) -> int:
        self._require_rows()  # asked before the commit too, in case the handler swallowed that
        return self._rows_in(self._seal())

    def __bool__(self) -> bool:
        return True

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Any:
        self._look()
        places, items = range(len(self))[index], self._page.items
        return items[places] if isinstance(places, int) else [items[place] for place in places]

    def __contains__(self, item: object) -> bool:
        return item in self[:]

    def __repr__(self) -> str:
        return f"<Batch of {'' if self._sealed_at else 'up to '}{self._rows_in(self._limit)} rows>"

    @property
    def where(self) -> ColumnElement[bool]:
        """The SQL condition that matches exactly this batch's rows."""
        return self._page.where(len(self))

    @property
    def queryset(self) -> Any:
        """Under Django, the queryset of exactly this batch's rows."""
        return self._page.queryset(len(self))

    def _look(self) -> None:
        self._was_read = True
        self._require_rows()

    def _require_rows(self) -> None:
        if self._was_read and isinstance(self._page.items, KeysOnly):
            raise Postponed(0, "Its handler has begun to look at rows, which were not read.")

    def _pass(self) -> Iterator[Any]:
        self._look()
        with self._lock:
            if not self._sealed_at and self._pass_began is None:
                # The gate is a list with one entry for each unit, and the pass takes a unit for
                # each entry. So another thread ends the pass by emptying the list. All of this
                # runs in C under the GIL, so no thread can come between an entry and its unit.
                self._gate = [self._unread] * self._limit
                self._pass_began = time.monotonic()
                self._is_left_open = True
                return chain(map(next, self._gate), self._end_pass())
        self._latest_pass = [] if self._is_abandoned else self._units[: self._seal()]
        return chain(self._latest_pass, self._end_pass())

    def _end_pass(self) -> Iterator[Any]:
        if self._is_abandoned:
            raise ClaimLost("this batch was rolled back")
        self._seal()
        self._is_left_open = False
        yield from ()

    def _seal(self) -> int:
        with self._lock:
            self._sealed_at = self._sealed_at or time.monotonic()
            return self._limit

    def _rows_in(self, units: int) -> int:
        return self._ends[units - 1] if self._ends and units else units

    def _units_read(self) -> int:
        return len(self._units) - length_hint(self._unread)


class BatchControl:
    """The worker's side of a batch. Handlers get only `for_handler`."""

    def __init__(self, page: Page, rows_before: int = 0) -> None:
        self.page = page
        self.rows_before = rows_before  # of earlier parents' batches, which commit with it
        self.for_handler: Batch = Batch(page)
        self.were_parents_read = False

    @property
    def was_read(self) -> bool:
        """Whether the handler has looked at any row, and not only at `where` or the length."""
        return self.for_handler._was_read

    def require_rows(self) -> None:
        """Raise if the handler has looked at rows of which only the keys were read."""
        self.for_handler._require_rows()

    @property
    def cuttable_since(self) -> float | None:
        """When the pass began, for as long as the batch can still be cut short."""
        batch = self.for_handler
        return None if batch._sealed_at or batch._is_cut else batch._pass_began

    @property
    def sealed_at(self) -> float | None:
        """When the handler ended its first pass, or asked for the whole batch."""
        return self.for_handler._sealed_at

    @property
    def units(self) -> int:
        return self.for_handler._limit

    @property
    def rows(self) -> int:
        """The most rows that the handler can still get, and at its end the rows that it got."""
        return self.for_handler._rows_in(self.for_handler._limit)

    @property
    def is_left_open(self) -> bool:
        return self.for_handler._is_left_open

    def rows_before_current(self) -> int | None:
        """How many rows come before the unit in hand, if a first pass is under way."""
        batch = self.for_handler
        return batch._rows_in(max(batch._units_read() - 1, 0)) if batch._is_left_open else None

    def rows_taken(self) -> int:
        """The rows that the handler gets even if the batch is cut short now."""
        batch = self.for_handler
        return batch._rows_in(max(batch._units_read(), 1)) if self.cuttable_since else self.rows

    def cut_short(self) -> None:
        """End the pass under way, if there is one, with the unit in hand."""
        batch = self.for_handler
        with batch._lock:
            if self.cuttable_since:
                del batch._gate[1:]  # the first entry stays, so that every batch yields a row
                batch._limit = max(batch._units_read(), 1)
                batch._is_cut = True

    def abandon(self) -> None:
        """Have the pass raise at its next row, so that no more side effects are wasted."""
        self.for_handler._is_abandoned = True
        self.cut_short()
        self.for_handler._latest_pass.clear()
