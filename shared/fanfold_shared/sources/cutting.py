"""Cuts a range into pieces by row count, for planning and for live splits alike.

`cut` gives up to `count` pieces of about `rows` rows. One level is cut by seeking along its key.
With `.then`, a few parents are each counted, and many are estimated from a sample. With `delegate`,
a big part, such as one huge account, comes back unscanned for another planner to cut.
"""

from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from itertools import islice
from math import ceil
from typing import NamedTuple

from fanfold_shared.sources.contract import BadParent
from fanfold_shared.sources.positions import Key, Path, Step, first_key
from fanfold_shared.sources.protocol import Level
from fanfold_shared.sources.tree import Branch, TreeNode

KEYS_AT_ONCE = 32_768  # up to here, one query for all the keys beats one seek for each piece
WORTH_DELEGATING = 2000  # rows to a piece, below which another planner costs more than it saves
FEW_PARENTS = 32  # up to here, each parent's rows are counted
SAMPLE = 8  # parents whose rows are counted to stand for the rest
INNER_SAMPLE = 2  # the same on deeper levels, where the samples multiply


class Cut(NamedTuple):
    path: Path  # from the node that was cut. Empty for the end of the range.
    rows: int
    needs_planning: bool = False


def cut(
    node: TreeNode, after: Path, upto: Path, rows: int, count: int, delegate: bool
) -> list[Cut]:
    level, start, end = node.level(after, upto), first_key(after), first_key(upto)
    one_for_each_worker = node.source.is_per_worker and rows == 1 and len(after) < 2
    if not node.below or one_for_each_worker:
        return _cut_level(level, start, end, rows, count, delegate)

    branches = list(islice(node.branches(after, upto), FEW_PARENTS + 1))
    if len(branches) <= 1:
        return [each for one in branches for each in _cut_under(node, one, rows, count, delegate)]
    if len(branches) <= FEW_PARENTS:
        if delegate:
            return [Cut(_past(branch), rows, True) for branch in branches[:count]]
        return _cut_by_measure(node, branches, rows, count)

    whole = [branch for branch in branches if not branch.after]
    sample = whole[:: len(whole) // SAMPLE][:SAMPLE]
    # A childless parent still costs its reader a query, so it counts as a row.
    fan_out = sum(max(1, _size(node, each, 2 * rows * SAMPLE)) for each in sample) / SAMPLE
    if fan_out > rows:
        return _cut_by_measure(node, branches, rows, count)

    cuts = []
    begun = _size(node, branches[0], rows) if branches[0].after else 0
    if begun >= rows:
        cuts, begun = _cut_by_measure(node, branches[:1], rows, count), 0
    if not cuts or (len(cuts) < count and len(cuts[-1].path) == 1):
        parents = _cut_level(level, start, end, ceil(rows / fan_out), count - len(cuts), delegate)
        # A half-done first parent needs a piece, even if the later ones have just been deleted.
        cuts += [each._replace(rows=round(each.rows * fan_out)) for each in parents] or [Cut((), 1)]
        cuts[0] = cuts[0]._replace(rows=cuts[0].rows + begun)
    return cuts


def _past(branch: Branch) -> Path:
    return () if branch.is_last else (branch.parent.step,)


def _cut_under(node: TreeNode, branch: Branch, rows: int, count: int, delegate: bool) -> list[Cut]:
    try:
        child = node.child(branch)
    except BadParent:  # a worker must meet it, to set it aside
        return [Cut(_past(branch), 1)]
    return [
        each._replace(path=(branch.parent.step, *each.path) if each.path else _past(branch))
        for each in cut(child, branch.after, branch.upto, rows, count, delegate)
    ]


def _size(node: TreeNode, branch: Branch, enough: int) -> int:
    """About how many rows lie in the branch, counting no further than needed. 0 is exact."""
    try:
        child = node.child(branch)
    except BadParent:
        return 1
    level = child.level(branch.after, branch.upto)
    items = level.seek(first_key(branch.after), first_key(branch.upto), enough).rows
    if not child.below:
        return items
    items += len(branch.after) > 1
    sample = list(islice(child.branches(branch.after, branch.upto), INNER_SAMPLE))
    sampled = sum(_size(child, each, enough) for each in sample)
    if not sample or sample[-1].is_last:
        return sampled
    return max(1, items, sampled * items // len(sample))


def _cut_by_measure(node: TreeNode, branches: list[Branch], rows: int, count: int) -> list[Cut]:
    """Count under each of a few parents: small ones share a piece, and big ones are cut."""
    sizes: list[int] = []
    for branch in branches:
        if sum(sizes) > rows * count:
            break
        sizes.append(_size(node, branch, rows * count + 1))
    total = sum(sizes)
    ends = branches[len(sizes) - 1].is_last and total <= rows * count
    is_short = ends and rows * count <= KEYS_AT_ONCE
    target = Fraction(max(total, count), count) if is_short else Fraction(rows)

    cuts: list[Cut] = []
    passed = carried = 0
    for branch, size in zip(branches, sizes, strict=False):
        passed += size
        # Measured from the start of the range, so that rounding does not add up.
        due = min(count, passed // target) - len(cuts)
        inner = []
        if passed > rows * count and size > rows:
            inner = _cut_under(node, branch, rows, count - len(cuts), False)
        elif due > 1 and size > 1:
            inner = _cut_under(node, branch, ceil(size / due), due, False)
        if inner:
            cuts += [inner[0]._replace(rows=inner[0].rows + carried), *inner[1:]]
            carried = 0
            if len(cuts[-1].path) > 1:  # it stopped inside this parent
                return _closed(cuts, count) if ends else cuts
        else:
            carried += size
            if due > 0 and carried:
                cuts.append(Cut(_past(branch), carried))
                carried = 0
        if len(cuts) == count and not ends:
            return cuts

    last = _past(branches[len(sizes) - 1])
    if cuts and (len(cuts) == count or not carried):
        cuts[-1] = Cut(last, cuts[-1].rows + carried)
    elif carried or last:
        cuts.append(Cut(last, carried))
    return cuts


def _closed(cuts: list[Cut], count: int) -> list[Cut]:
    """Extend the pieces to the end of the range, when an estimate fell short of it."""
    last = Cut((), cuts[-1].rows)
    return [*cuts, last] if len(cuts) < count else [*cuts[:-1], last]


def _cut_level(
    level: Level, after: Key, upto: Key, rows: int, count: int, delegate: bool
) -> list[Cut]:
    delegate = delegate and rows >= WORTH_DELEGATING and level.unit_length > 1
    if rows * count <= KEYS_AT_ONCE and not delegate:
        return _cut_keys(level, after, upto, rows, count)

    cuts: list[Cut] = []
    fixed = 0  # leading columns that have one value in all the rest of the range
    while len(cuts) < count:
        key, passed = level.seek(after, upto, rows)
        if key is None:
            if passed:
                return [*cuts, Cut((), passed)]
            return [*cuts[:-1], cuts[-1]._replace(path=())] if cuts else []
        while delegate and fixed + 1 < min(len(key), len(after)):
            value = key[: fixed + 1]
            if value != after[: fixed + 1]:
                break
            if _has_rows(level, value, upto):  # else a planner would delegate its own range
                key = value
                break
            fixed += 1
        cuts.append(Cut((Step(level.frame, key),), rows, len(key) < level.unit_length))
        after = key
    if not _has_rows(level, after, upto):
        cuts[-1] = cuts[-1]._replace(path=())
    return cuts


def _has_rows(level: Level, after: Key, upto: Key) -> bool:
    return level.seek(after, upto, 1).key is not None


def _cut_keys(level: Level, after: Key, upto: Key, rows: int, count: int) -> list[Cut]:
    found = level.keys(after, upto, rows * count)
    total = len(found.items)
    ends = _even_ends(found.group_ends or range(1, total + 1), count)
    cuts = [
        Cut((Step(level.frame, found.key(end - 1)),), end - start)
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    is_grouped = found.group_ends is not None
    if cuts and (found.ended or (is_grouped and not _has_rows(level, found.key(total - 1), upto))):
        cuts[-1] = cuts[-1]._replace(path=())
    return cuts


def _even_ends(unit_ends: Sequence[int], count: int) -> list[int]:
    """Share the units among as many pieces as they allow, by their rows."""
    ends: list[int] = []
    unit, done = -1, 0
    for left in range(min(count, len(unit_ends)), 0, -1):
        fair = bisect_left(unit_ends, done + ceil((unit_ends[-1] - done) / left))
        unit = min(max(fair, unit + 1), len(unit_ends) - left)
        done = unit_ends[unit]
        ends.append(done)
    return ends
