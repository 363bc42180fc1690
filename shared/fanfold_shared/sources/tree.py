"""A source with `.then` is a tree. A node is one level under one parent."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fanfold_shared.db.faults import is_transient
from fanfold_shared.model.errors import OtherShape, UsageError
from fanfold_shared.sources.contract import BadParent
from fanfold_shared.sources.positions import Key, Path, Step, describe_key, encode, first_key
from fanfold_shared.sources.protocol import Level, Site, Slice, Source, check_depth
from fanfold_shared.sources.sql.tables import Tables


class Parent(NamedTuple):
    step: Step
    slice: Slice
    place: int

    @property
    def item(self) -> Any:
        return self.slice.items[self.place]


class Unreadable(NamedTuple):
    """A parent of which only the key could be read."""

    step: Step
    error: Exception


class Branch(NamedTuple):
    """The part of a range that lies under one parent."""

    parent: Parent | Unreadable
    after: Path
    upto: Path
    is_last: bool


class _ParentsPage(NamedTuple):
    end: tuple[Key, bool]  # the range's last parent, and whether it ends among its children
    parents: list[Parent | Unreadable]
    next_place: dict[Key, int]  # of the parent that follows each key
    ended: bool


class TreeNode:
    """Keeps its last page of parents and its last child, so one thread uses it at a time."""

    def __init__(
        self,
        source: Source,
        tables: Tables,
        page_size: int,
        above: tuple[Parent, ...] = (),
        inherited_db: str | None = None,
        inherited_below: tuple[Callable[[Any], Source], ...] = (),
    ) -> None:
        self.source, self.above = source, above
        self.db = inherited_db if source.db is None else source.db
        self.below = source.below + inherited_below
        self._tables, self._page_size = tables, page_size
        self._level: Level | None = None
        self._page: _ParentsPage | None = None
        self._child: TreeNode | None = None
        self._later: dict[Key, TreeNode] = {}  # children that were made ahead of their turn

    @property
    def path(self) -> Path:
        """The position just past this node."""
        return tuple(parent.step for parent in self.above)

    @property
    def site(self) -> Site:
        return Site(self._tables, self.db, bool(self.above), self.lineage)

    def lineage(self) -> list[str]:
        return [parent.slice.identity(parent.place) for parent in self.above]

    def level(self, after: Path, upto: Path) -> Level:
        """This level, walked the way that the bounds were."""
        frames = [bound[0].frame for bound in (after, upto) if bound]
        if not self.below and max(len(after), len(upto)) > 1:
            raise OtherShape(f"the run has a level under {self.source.identity(self.db)}")
        if any(
            (frame.source, frame.columns) != (self.source.identity(self.db), frames[0].columns)
            for frame in frames
        ):
            raise OtherShape(
                f"the run is over {frames[0].source}, not {self.source.identity(self.db)}"
            )
        if self._level is None or (frames and frames[0] != self._level.frame):
            self._level = self.source.open(self.site, frames[0] if frames else None)
            self.forget()
        return self._level

    def forget(self) -> None:
        self._page = self._child = None
        self._later = {}

    def branches(self, after: Path, upto: Path) -> Iterator[Branch]:
        level, key, end = self.level(after, upto), first_key(after), first_key(upto)

        def branch(parent: Parent | Unreadable, inner_after: Path, is_last: bool) -> Branch:
            return Branch(parent, inner_after, upto[1:] if parent.step.key == end else (), is_last)

        def parents_after(last: Key) -> tuple[list[Parent | Unreadable], bool]:
            return self._parents_after(level, last, end, ends_inside=len(upto) > 1)

        # The parents that the bounds lie inside are shared with other batches, whose handlers
        # may have taken them out of `where`. So they are fetched by key.
        begun = self._parent(level, key) if len(after) > 1 else None
        parents, ended = parents_after(key)
        if begun:
            yield branch(begun, after[1:], not parents)
        while parents:
            for parent in parents:
                yield branch(parent, (), ended and parent is parents[-1])
            if ended:
                return
            parents, ended = parents_after(parents[-1].step.key)

    def _parent(self, level: Level, key: Key) -> Parent | Unreadable | None:
        if self._child and self._child.above[-1].step.key == key:
            return self._child.above[-1]
        try:
            found = level.fetch_one(key)
        except Exception as error:
            if not _may_be_a_rows_fault(error):
                raise
            return Unreadable(Step(level.frame, key), error)
        return Parent(Step(level.frame, key), found, 0) if found.items else None

    def _parents_after(
        self, level: Level, after: Key, upto: Key, ends_inside: bool
    ) -> tuple[list[Parent | Unreadable], bool]:
        page, end = self._page, (upto, ends_inside)
        if page and page.end == end and after in page.next_place:
            rest = page.parents[page.next_place[after] :]
            if rest or page.ended:
                return rest, page.ended
        parents, ended = self._fetch_parents(level, after, upto)
        lacks_last = ends_inside and ended and upto != (parents[-1].step.key if parents else after)
        if lacks_last and (last := self._parent(level, upto)):
            parents.append(last)
        next_place = {after: 0} | {each.step.key: place for place, each in enumerate(parents, 1)}
        self._page = _ParentsPage(end, parents, next_place, ended)
        return parents, ended

    def _fetch_parents(
        self, level: Level, after: Key, upto: Key
    ) -> tuple[list[Parent | Unreadable], bool]:
        try:
            found = level.fetch(after, upto, self._page_size, None)
        except Exception as error:
            if not _may_be_a_rows_fault(error):
                raise
        else:
            steps = (Step(level.frame, key) for key in _keys_in(found))
            return [Parent(step, found, place) for place, step in enumerate(steps)], found.ended

        listed = level.keys(after, upto, self._page_size)
        keys = _keys_in(listed)
        parents = [parent for key in keys if (parent := self._parent(level, key))]
        if not parents and not listed.ended:  # deleted since they were listed
            return self._fetch_parents(level, keys[-1], upto)
        return parents, listed.ended

    def check_totals(self, upto: Path) -> None:
        """Before rows of this node are handed out with their parents."""
        if any(parent.slice.has_wrong_totals for parent in self.above):
            cause = UsageError(
                "This parent has children left, but no rows pass its filters any more, so its "
                "totals cannot be read. Filter the GROUP BY on something that stays the same "
                "during the run, or select its key alone."
            )
            raise BadParent(encode((*self.path, *upto)), " / ".join(labels(self.above))) from cause

    def child(self, branch: Branch) -> "TreeNode":
        parent = branch.parent
        if self._child and self._child.above[-1].step.key == parent.step.key:
            return self._child
        if isinstance(parent, Unreadable):
            label = describe_key(parent.step.frame.columns, parent.step.key)
            raise self._bad_parent(branch, label) from parent.error
        try:
            self._child = self._later.pop(parent.step.key, None) or self._node_under(parent)
        except Exception as error:
            raise self._bad_parent(branch, parent.slice.label(parent.place)) from error
        return self._child

    def children_after(self, key: Key, count: int) -> list["TreeNode"]:
        """The innermost levels under the next parents in hand, up to any that is not in order."""
        page, children = self._page, []
        for parent in page.parents[page.next_place[key] :][:count] if page else ():
            if isinstance(parent, Unreadable):
                break
            try:
                child = self._later.get(parent.step.key) or self._node_under(parent)
            except Exception:  # it is raised again in that parent's turn
                break
            self._later[parent.step.key] = child
            if child.below:
                break
            children.append(child)
        return children

    def _node_under(self, parent: Parent) -> "TreeNode":
        source, above = self._source_under(parent), (*self.above, parent)
        return TreeNode(source, self._tables, self._page_size, above, self.db, self.below[1:])

    def _bad_parent(self, branch: Branch, label: str) -> BadParent:
        # The rest of this parent may belong to another shard.
        position = encode((*self.path, branch.parent.step, *branch.upto))
        return BadParent(position, " / ".join([*labels(self.above), label]))

    def _source_under(self, parent: Parent) -> Source:
        source: object = self.below[0](parent.item)
        if not isinstance(source, Source):
            raise UsageError(
                "The function given to then() must return a source, such as Rows, "
                f"not {type(source).__name__}."
            )
        if source.is_per_worker:
            raise UsageError("Broadcast() can only be the outermost level of a source.")
        check_depth(len(self.above) + 1 + len(self.below) + len(source.below))
        if len(self.below) > 1:
            source.check_as_parent()
            if source.call:
                raise UsageError("map() is for the innermost source, and this one gives parents.")
        return source.calling(self.source.call) if self.source.call else source


def _keys_in(found: Slice) -> list[Key]:
    return [found.key(place) for place in range(len(found.items))]


def _may_be_a_rows_fault(error: Exception) -> bool:
    return not (isinstance(error, UsageError) or is_transient(error))


def labels(parents: tuple[Parent, ...]) -> list[str]:
    return [parent.slice.label(parent.place) for parent in parents]
