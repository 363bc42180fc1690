"""What an attempt reads: the rows as they are now, each with its result, as far as those go."""

from collections.abc import Sequence
from typing import Any, cast

from fanfold_shared.sources import BatchTransaction, Page, Position, Walk
from fanfold_workers.calls.call import Call
from fanfold_workers.calls.fingerprints import fingerprints
from fanfold_workers.calls.window import Window


class Unanswered(Exception):
    """The row just past the cursor is new, or has changed since it was read for its call."""

    def __init__(self, page: Page) -> None:
        self.page = page


class RowKeepsChanging(Exception):
    def __init__(self) -> None:
        super().__init__(
            "The row changed during each of its calls. Select only the columns that the call and "
            "the handler need, and leave out any that the call itself changes."
        )


class AnsweredWalk:
    """A walk for batches. It only reads the window, whose shard thread waits meanwhile."""

    def __init__(self, walk: Walk, window: Window) -> None:
        self.handed_out: list[Call] = []  # in this attempt
        self._walk, walk.is_for_calls = walk, True
        self._window = window

    def __getattr__(self, name: str) -> Any:
        return getattr(self._walk, name)

    def read(self, after: Position, upto: Position, size: int, txn: BatchTransaction) -> Page:
        self.handed_out = []
        page = self._walk.read(after, upto, size, txn)
        if not (answered := self._answered_part(page)):
            raise Unanswered(page)
        return answered

    def read_on(self, page: Page, upto: Position, size: int, txn: BatchTransaction) -> Page:
        last = cast(_AnsweredPage, page)
        following = self._walk.read_on(last.whole, upto, size, txn)
        return self._answered_part(following) or _AnsweredPage.ending_with(last)

    def _answered_part(self, page: Page) -> Page | None:
        if not page.items:
            return page
        calls: list[Call] = []
        for place, (fingerprint, _) in zip(page.places(), fingerprints(page), strict=True):
            call = self._window.calls.get(place)
            if not (call and call.result and call.result.fingerprint == fingerprint):
                break
            calls.append(call)
        if page.group_ends is not None:
            del calls[max((end for end in page.group_ends if end <= len(calls)), default=0) :]
        self.handed_out += calls
        return cast(Page, _AnsweredPage(page, calls)) if calls else None


class _AnsweredPage:
    """The first rows of a page, as `(item, result)`."""

    def __init__(self, whole: Page, calls: Sequence[Call]) -> None:
        count = len(calls)
        self.whole = whole
        self.items = whole.items[:count]
        if whole.call:
            results = (call.result.for_handler() for call in calls if call.result)
            self.items = list(zip(self.items, results, strict=True))
        self.group_ends = whole.group_ends and [end for end in whole.group_ends if end <= count]
        self.is_last = whole.is_last and count == len(whole.items)
        self.ends_parent = whole.ends_parent and count == len(whole.items)
        self._pairs: set[int] = set()

    @classmethod
    def ending_with(cls, last: "_AnsweredPage") -> Page:
        """An empty page, which ends a transaction that several parents share."""
        empty = cls(last.whole, [])
        vars(empty)["position"] = lambda count: last.position(len(last.items))
        return cast(Page, empty)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def identity(self, item: Any) -> str:
        """Of an item, or of its pair."""
        self._pairs = self._pairs or set(map(id, self.items))
        is_pair = self.whole.call and id(item) in self._pairs
        return self.whole.identity(item[0] if is_pair else item)
