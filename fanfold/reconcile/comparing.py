"""Finds the differences between two sides' lines.

A line that is identical on both sides (a twin) is dropped first, so few lines are parsed.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import filterfalse
from typing import NamedTuple

from fanfold.reconcile import lines
from fanfold.reconcile.differences import Kind
from fanfold.reconcile.plan import Field, Plan
from fanfold_shared.model.counters import EXACT

ROWS_KEPT = 10  # how many rows of a duplicated key are stored, for each side


class Found(NamedTuple):
    kind: Kind
    key: str
    left: list[str]
    right: list[str]
    columns: list[str]

    def as_stored(self) -> str:
        key = lines.values_of(self.key)
        left = [lines.values_of(line)[len(key) :] for line in self.left[:ROWS_KEPT]]
        right = [lines.values_of(line)[len(key) :] for line in self.right[:ROWS_KEPT]]
        return json.dumps([key, left, right, len(self.left), len(self.right), self.columns])


def compare(plan: Plan, left: list[str], right: list[str]) -> Iterator[Found]:
    repeated: set[str] = set()
    for side, is_unique in zip((left, right), plan.is_unique, strict=True):
        if not is_unique and len(counts := Counter(lines.keys_of(side, plan))) < len(side):
            repeated.update(key for key, count in counts.items() if count > 1)
    if repeated:  # a duplicate's rows count even if they have twins
        lefts, rights = _by_key(left, plan), _by_key(right, plan)
    elif left == right:
        return
    else:
        lefts, rights = (_by_key(side, plan) for side in _without_twins(left, right))
    for key in sorted(lefts.keys() | rights.keys(), key=lambda key: (len(key), key)):
        ours, theirs = lefts.get(key, []), rights.get(key, [])
        if key in repeated:
            yield Found("duplicate", key, sorted(ours), sorted(theirs), [])
        elif not (ours and theirs):
            yield Found("only_left" if ours else "only_right", key, ours, theirs, [])
        elif ours != theirs and (columns := _differing(plan, ours[0], theirs[0])):
            yield Found("different", key, ours, theirs, columns)


def _without_twins(left: list[str], right: list[str]) -> tuple[set[str], list[str]]:
    lefts = set(left)
    rights = list(filterfalse(lefts.__contains__, right))
    lefts.difference_update(right)
    return lefts, rights


def _by_key(side: Collection[str], plan: Plan) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for key, line in zip(lines.keys_of(side, plan), side, strict=True):
        grouped[key].append(line)
    return grouped


def _differing(plan: Plan, left: str, right: str) -> list[str]:
    cells = zip(plan.fields, left.split(lines.BETWEEN), right.split(lines.BETWEEN), strict=True)
    return [field.name for field, a, b in cells if a != b and not _is_near(field, a, b)]


def _is_near(field: Field, left: str, right: str) -> bool:
    try:
        if field.type == "number":
            return EXACT.subtract(Decimal(left), Decimal(right)).copy_abs() <= field.tolerance
        if field.type in ("date", "timestamp"):
            gap = abs(datetime.fromisoformat(left) - datetime.fromisoformat(right))
            return gap // timedelta(microseconds=1) <= field.tolerance.scaleb(6)
    except (ValueError, ArithmeticError):
        pass  # NULL, NaN, infinity and the zero date equal only themselves
    return False
