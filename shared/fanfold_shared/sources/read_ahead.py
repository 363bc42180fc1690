"""Reads the children of the next few parents together, for batches that share a transaction."""

from fanfold_shared.sources.contract import BatchTransaction
from fanfold_shared.sources.protocol import Slice
from fanfold_shared.sources.tree import TreeNode

_FIRST_PARENTS = 16  # and then twice as many each time, since the commit drops what is left over
_MOST_ROWS = 2_000  # beside so many, a query for each parent costs little


class ReadAhead:
    """For one transaction."""

    def __init__(self) -> None:
        self._slices: dict[TreeNode, Slice | None] = {}
        self._parents = _FIRST_PARENTS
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
            later = node.children_after(child.above[-1].step.key, self._parents)
            sources = [each.source for each in later]
            found = child.source.fetch_with(sources, child.site, min(size, _MOST_ROWS))
            self._slices = dict.fromkeys([child, *later])
            self._slices.update(zip([child, *later], found, strict=False))
            self._parents, self._was_open = 2 * self._parents, is_open
        whole = self._slices[child]
        return whole if whole and len(whole.items) <= size else None
