"""Turns a range of keys into segments that are each one plain index range.

The obvious `(a, b) > (1, 7) AND (a, b) <= (5, 3)` scans to the end of a's value even under a
LIMIT, and knows nothing of NULL. So it becomes `a = 1 AND b > 7`, `a > 1 AND a < 5` and
`a = 5 AND b <= 3`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fanfold_shared.sources.positions import Key
from fanfold_shared.sources.sql.columns import KeyColumn

_OPEN = object()  # no bound, where None is the value NULL


class Test(NamedTuple):
    place: int  # of the column in the key
    operator: str  # =, >, <, <=, null or not null
    value: Any = None


Segment = list[Test]

# Whether the database takes the last value of a prefix and another text as equal, as a
# case-blind collation may. None if no row holds that prefix, so that it cannot be asked.
SameText = Callable[[Key, str], bool | None]


def segments(
    columns: Sequence[KeyColumn], after: Key, upto: Key, same_text: SameText
) -> Iterator[Segment]:
    """The segments in key order. An empty key leaves its side open."""
    shared, surely_apart = _shared_length(after, upto, same_text)
    if after and shared == len(after):
        return
    low = after[shared] if after else _OPEN
    high = upto[shared] if shared < len(upto) else _OPEN
    below_high = [] if surely_apart else [Test(shared, "<", high)]
    above_low = [] if surely_apart else [Test(shared, ">", low)]

    for place in range(len(after) - 1, shared, -1):
        for tests in _between(columns[place], place, after[place], _OPEN, False):
            yield equal_to(after[:place]) + below_high + tests
    for tests in _between(columns[shared], shared, low, high, shared == len(upto) - 1):
        yield equal_to(after[:shared]) + tests
    for place in range(shared + 1, len(upto)):
        for tests in _between(columns[place], place, _OPEN, upto[place], place == len(upto) - 1):
            yield equal_to(upto[:place]) + above_low + tests


def equal_to(prefix: Key) -> Segment:
    return [
        Test(place, "null" if value is None else "=", value) for place, value in enumerate(prefix)
    ]


def _shared_length(after: Key, upto: Key, same_text: SameText) -> tuple[int, bool]:
    """How many leading values are equal, and whether the next two are known to differ."""
    for place, (low, high) in enumerate(zip(after, upto, strict=False)):
        if low == high:
            continue
        ends_both = len(after) == len(upto) == place + 1
        if ends_both or not (isinstance(low, str) and isinstance(high, str)):
            return place, True
        same = same_text(after[: place + 1], high)
        if not same:
            return place, same is not None
    return min(len(after), len(upto)), True


def _between(column: KeyColumn, place: int, low: Any, high: Any, with_high: bool) -> list[Segment]:
    if low is _OPEN and high is _OPEN:
        return [[]]
    values = []
    if low is not _OPEN and low is not None:
        values.append(Test(place, ">", low))
    if high is not _OPEN and high is not None:
        values.append(Test(place, "<=" if with_high else "<", high))
    not_nulls, nulls = [values or [Test(place, "not null")]], [[Test(place, "null")]]

    if column.nulls_first:
        has_nulls = column.nullable and low is _OPEN and (high is not None or with_high)
        return (nulls if has_nulls else []) + (not_nulls if high is not None else [])
    if low is None:
        return []
    has_nulls = column.nullable and (high is _OPEN or (high is None and with_high))
    return not_nulls + (nulls if has_nulls else [])
