"""Reads and cuts ranges of a source."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from threading import Lock
from typing import Any

import sqlalchemy as sa

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import cutting
from fanfold_shared.sources.calls import CallOptions, NeedsCalls
from fanfold_shared.sources.contract import (
    BadParent,
    BatchTransaction,
    Page,
    Piece,
    Position,
    Surroundings,
)
from fanfold_shared.sources.positions import Path, Step, decode, encode, first_key
from fanfold_shared.sources.protocol import Site, Slice, Source, Survey
from fanfold_shared.sources.read_ahead import ReadAhead
from fanfold_shared.sources.snapshot import Snapshot
from fanfold_shared.sources.sql.tables import Tables, joining
from fanfold_shared.sources.tree import Branch, TreeNode, Unreadable, labels

PARENTS_PER_PAGE = 256
CHILDLESS_PER_READ = 200  # then the cursor moves, so that the shard can be stopped or split
_CHILDLESS_AFTER_A_BATCH = 32  # fewer, while its locks are held


class Walk:
    """One for each claimed shard. `read` and `cut` may run at once, on two threads."""

    def __init__(self, source: Source, surroundings: Surroundings | Tables) -> None:
        """The walks of one run can share their `Tables`."""
        self.is_for_calls = False  # or else a page that has a `.map` is refused
        self._source = source
        self._tables = surroundings if isinstance(surroundings, Tables) else Tables(surroundings)
        self._root = TreeNode(source, self._tables, PARENTS_PER_PAGE)
        self._site = Site(self._tables, source.db)
        self._reading = Lock()
        self._decoded = lru_cache(1)(decode)
        self._ahead = ReadAhead()

    def read(
        self, after: Position, upto: Position, size: int, txn: BatchTransaction | None
    ) -> Page:
        """Up to `size` rows of one parent, or about as many in whole groups."""
        search = _Search(after, max(1, size), txn, self._source.db)
        self._ahead = ReadAhead(self._ahead)
        return self._found_by(search, decode(after), upto)

    def read_on(self, page: Page, upto: Position, size: int, txn: BatchTransaction) -> Page:
        """The page after one that ended its parent, for the same transaction.

        It is empty if the next rows are from another table or database.
        """
        assert isinstance(page, _Page)
        search = _Search(None, size, txn, page.db)
        search.follow(page.node, self._ahead)
        with joining(txn):
            return self._found_by(search, page.node.path, upto)

    def _found_by(self, search: "_Search", after: Path, upto: Position) -> Page:
        with self._reading:
            page = search.under(self._root, after, self._decoded(upto), True)
        if page and page.call and not self.is_for_calls:
            raise NeedsCalls
        return page or search.empty_page(is_last=True)

    def forget_parents(self) -> None:
        """After a batch that failed, whose handler may have changed them."""
        self._root.forget()

    def cut(
        self, after: Position, upto: Position, rows: int, count: int, delegate: bool = False
    ) -> list[Piece]:
        """Up to `count` consecutive pieces of about `rows` rows.

        If the range runs out, the last piece ends at `upto`. With `delegate`, a big part may
        come back unscanned, for another planner to cut.
        """
        root = TreeNode(self._source, self._tables, cutting.FEW_PARENTS + 1)
        cuts = cutting.cut(root, decode(after), decode(upto), max(1, rows), max(1, count), delegate)
        return [
            Piece(encode(each.path) if each.path else upto, each.rows, each.needs_planning)
            for each in cuts
        ]

    def check(self) -> None:
        """Raise UsageError if the outermost level cannot be walked. Stores nothing."""
        self._source.check(self._site)

    def indexing(self) -> tuple[str | None, str | None]:
        """The outermost level's index, and the CREATE INDEX that it lacks. Reads no rows."""
        return self._source.indexing(self._site)

    def survey(self) -> Survey:
        """Count the outermost level, which may scan it. Stores nothing."""
        return self._source.survey(self._site)


class _Search:
    """One read's way past childless parents to the next rows."""

    def __init__(
        self, after: Position, size: int, txn: BatchTransaction | None, db: str | None
    ) -> None:
        self._after, self._size, self._txn, self._db = after, size, txn, db
        self._passed: Path = ()
        self._childless_left = CHILDLESS_PER_READ
        self._began_in: TreeNode | None = None  # the innermost level that began the transaction
        self._outer_levels: Collection[str] = ()  # the identities of those that may be read in it
        self._ahead: ReadAhead | None = None

    def follow(self, node: TreeNode, ahead: ReadAhead) -> None:
        """Start just past this node, whose rows the transaction has handled."""
        self._passed, self._began_in, self._ahead = node.path, node, ahead
        self._childless_left = _CHILDLESS_AFTER_A_BATCH
        self._outer_levels = [step.frame.source for step in self._passed]

    def under(self, node: TreeNode, after: Path, upto: Path, is_last: bool) -> Page | None:
        """None if the range holds nothing under this node."""
        if not node.below:
            level = node.level(after, upto)
            found = level.fetch(first_key(after), first_key(upto), self._size, self._txn)
            if found.items:
                return self._page_of(node, found, upto, is_last)
            self._db = node.db
            if self._txn and level.reads_in(self._txn):
                self._began_in = node
            return None

        for branch in node.branches(after, upto):
            if self._childless_left <= 0 or self._is_out_of_date(node, branch):
                return self.empty_page(is_last=False)
            try:
                child = node.child(branch)
            except BadParent:
                if self._passed:
                    return self.empty_page(is_last=False)
                raise
            if not (branch.after or self._may_share_transaction(child)):
                return self.empty_page(is_last=False)
            is_whole, ends = (
                not (child.below or branch.after or branch.upto),
                is_last and branch.is_last,
            )
            if (
                self._ahead
                and self._txn
                and is_whole
                and (whole := self._ahead.take(node, child, self._size, self._txn))
            ):
                if whole.items:
                    return self._page_of(child, whole, (), ends)
            elif page := self.under(child, branch.after, branch.upto, ends):
                return page
            self._childless_left -= 1
            self._passed = child.path + branch.upto
        return None

    def _is_out_of_date(self, node: TreeNode, branch: Branch) -> bool:
        """Whether an earlier batch of the transaction may have changed a parent not yet begun.

        Its values say which children it has, and it may have left its filter.
        """
        txn, parent = self._txn, branch.parent
        if not (txn and self._ahead and txn.has_changed_parents) or branch.after:
            return False
        if isinstance(parent, Unreadable) or not (connection := txn.open_on(node.db)):
            return False
        if not (snapshot := parent.slice.snapshot(slice(parent.place, parent.place + 1))):
            return False
        comparisons = snapshot.comparisons(1, snapshot.tables, was_read=True, is_parent=False)
        return not all(is_same(connection) for is_same in comparisons)

    def _page_of(self, node: TreeNode, found: Slice, upto: Path, is_last: bool) -> Page:
        node.check_totals(upto)
        ends_parent = found.ended and bool(node.above) and not upto
        return _Page(self._after, node, found, ends_parent, is_last and found.ended)

    def _may_share_transaction(self, node: TreeNode) -> bool:
        """It is on one database, and storing values or a new ceiling could wait for its lock."""
        if not (first := self._began_in) or (self._ahead and self._ahead.has(node)):
            return True
        if node.source.stores_values:
            return False
        identity = node.source.identity(node.db)
        if node.below:
            return identity in self._outer_levels
        return (identity, node.db) == (first.source.identity(first.db), first.db)

    def empty_page(self, is_last: bool) -> Page:
        return _EmptyPage(encode(self._passed) if self._passed else self._after, self._db, is_last)


def _stranger() -> UsageError:
    return UsageError("That is not an item of this batch. Pass the very object that it yielded.")


@dataclass
class _Page:
    _after: Position
    node: TreeNode
    _slice: Slice
    ends_parent: bool
    is_last: bool

    @property
    def items(self) -> list[Any]:
        return self._slice.items

    @property
    def parents(self) -> tuple[Any, ...]:
        return tuple(parent.item for parent in self.node.above)

    @property
    def db(self) -> str | None:
        return self.node.db

    @property
    def group_ends(self) -> Sequence[int] | None:
        return self._slice.group_ends

    @property
    def call(self) -> CallOptions | None:
        return self.node.source.call

    @property
    def can_change(self) -> bool:
        return type(self._slice).snapshot is not Slice.snapshot

    def places(self) -> list[str]:
        found, above = self._slice, [step.key for step in self.node.path] or ""
        # The rows of a group have one key.
        name = found.key if found.group_ends is None else found.identity
        return [f"{above}{name(index)}" for index in range(len(found.items))]

    def position(self, count: int) -> Position:
        if count == 0:
            return self._after
        if self.ends_parent and count == len(self.items):
            return encode(self.node.path)
        return encode((*self.node.path, Step(self._slice.frame, self._slice.key(count - 1))))

    def where(self, count: int) -> sa.ColumnElement[bool]:
        return self._slice.where(count)

    def queryset(self, count: int) -> Any:
        return self._slice.queryset(count)

    def snapshot(self) -> Snapshot | None:
        return self._slice.snapshot(slice(None))

    def parent_snapshots(self) -> list[Snapshot]:
        above = self.node.above
        snapshots = (each.slice.snapshot(slice(each.place, each.place + 1)) for each in above)
        return [snapshot for snapshot in snapshots if snapshot]

    @cached_property
    def _places(self) -> dict[int, int]:
        """By object, since two rows may be equal."""
        places = {id(item): place for place, item in enumerate(self.items)}
        if len(places) < len(self.items):
            identity = self._slice.identity
            if any(identity(n) != identity(places[id(item)]) for n, item in enumerate(self.items)):
                raise UsageError(
                    f"{self._slice.frame.source} gives the very same object for different items, "
                    "so they cannot get keys of their own. Put each item's key in the item."
                )
        return places

    @cached_property
    def _lineage(self) -> list[str]:
        return self.node.lineage()

    def identity(self, item: Any) -> str:
        place = self._places.get(id(item))
        if place is None:
            if item not in self.items:
                raise _stranger()
            place = self.items.index(item)
        return "\n".join([*self._lineage, self._slice.identity(place)])

    def label(self, index: int) -> str:
        return " / ".join([*labels(self.node.above), self._slice.label(index)])


@dataclass
class _EmptyPage:
    _position: Position
    db: str | None
    is_last: bool
    parents: tuple[Any, ...] = ()
    group_ends: Sequence[int] | None = None
    ends_parent: bool = False
    call: CallOptions | None = None
    can_change: bool = False

    def places(self) -> list[str]:
        return []

    @property
    def items(self) -> list[Any]:
        return []

    def position(self, count: int) -> Position:
        return self._position

    def where(self, count: int) -> sa.ColumnElement[bool]:
        return sa.false()

    def queryset(self, count: int) -> Any:
        raise _stranger()

    def snapshot(self) -> None:
        return None

    def parent_snapshots(self) -> list[Snapshot]:
        return []

    def identity(self, item: Any) -> str:
        raise _stranger()

    def label(self, index: int) -> str:
        raise IndexError(index)
