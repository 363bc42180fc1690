"""Reads the children of the next few parents together, for batches that share a transaction."""

from fanfold_shared.sources.contract import BatchTransaction
from fanfold_shared.sources.protocol import Slice
from fanfold_shared.sources.tree import TreeNode

_FEWEST_PARENTS = 8
_MOST_ROWS = 2_000  # beside so many, a query for each parent costs little


class ReadAhead:
    """For one transaction. The commit drops what is left, so it goes by what the last one took."""

    def __init__(self, earlier: "ReadAhead | None" = None) -> None:
        self._slices: dict[TreeNode, Slice | None] = {}
        self._expected: int = earlier._taken if earlier else 0
        self._taken: int = 0
        self._was_open = False

    def has(self, child: TreeNode) -> bool:
        return self._slices.get(child) is not None

    def take(
        self, node: TreeNode, child: TreeNode, size: int, txn: BatchTransaction
    ) -> Slice | None:
        """All the child's items, or None if it must be read by itself."""
        if txn.locks_rows:
            return None
        # On SQLite, rows that were read in the transaction are trusted, and others are compared.
        is_open = txn.open_on(child.db) is not None
        if child not in self._slices or is_open != self._was_open:
            count = max(self._expected - self._taken, self._taken // 2) + _FEWEST_PARENTS
            later = node.children_after(child.above[-1].step.key, count)
            sources = [each.source for each in later]
            found = child.source.fetch_with(sources, child.site, min(size, _MOST_ROWS))
            self._slices = dict.fromkeys([child, *later])
            self._slices.update(zip([child, *later], found, strict=False))
            self._was_open = is_open
        self._taken += 1
        whole = self._slices[child]
        return whole if whole and len(whole.items) <= size else None
