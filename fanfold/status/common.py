"""Paging, times, and the reuse of answers that were costly to get."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar, overload

from fanfold.status.models import Page
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.rows import RunRow

PAGE = 50
LARGEST_PAGE = 500
_SHARDS_PER_SECOND = 10_000  # an answer that read this many shards is cached for a second
_FEW_SHARDS = 2_000
_MOST_KEPT = 256

Answer = TypeVar("Answer")
_kept: dict[Hashable, tuple[float, Any]] = {}
_keeping = threading.Lock()


@overload
def moment(seconds: float) -> datetime: ...
@overload
def moment(seconds: None) -> None: ...
def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def briefly(seconds: float) -> str:
    """Such as "0.4 s", "3 min 20 s" or "2 d 4 h"."""
    for size, unit, small, small_unit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "min"),
        (60, "min", 1, "s"),
    ):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} {seconds % size // small:.0f} {small_unit}"
    return f"{max(seconds, 0):.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def one_more_than(limit: int) -> int:
    """How many rows to read, so as to know whether another page follows."""
    if not 1 <= limit <= LARGEST_PAGE:
        raise UsageError(f"A page holds 1 to {LARGEST_PAGE} items, not {limit}.")
    return limit + 1


def check_id(value: int | None) -> None:
    if value is not None and not 0 <= value < 2**63:
        raise UsageError(f"{value} is not an id. Pass one from an earlier answer.")


def paged(rows: Sequence[object], limit: int, items: list[Answer], key: str = "id") -> Page[Answer]:
    """A page of `items`. `rows` has one row more than `limit` if another page follows."""
    return Page(items=items, next=getattr(rows[limit - 1], key) if len(rows) > limit else None)


def reused(run: RunRow, aspect: str, read: Callable[[], tuple[Answer, int]]) -> Answer:
    """Call `read`, or return its cached answer for this `aspect` of the run.

    `read` returns the answer and the number of shards that it read. The more shards, the longer the
    answer is cached (5 s for 50,000), so that watching a huge run does not load the database. A
    pause, a retry or the run's end changes the cache key, and so shows at once.
    """
    key = (aspect, run.token, run.state, run.revision, run.pruned_at)
    expires, answer = _kept.get(key, (0.0, None))
    if time.monotonic() >= expires:
        answer, shards = read()
        if shards > _FEW_SHARDS:
            with _keeping:
                _kept.pop(key, None)
                _kept[key] = (time.monotonic() + shards / _SHARDS_PER_SECOND, answer)
                if len(_kept) > _MOST_KEPT:
                    del _kept[next(iter(_kept))]
    return answer  # type: ignore[no-any-return]


def forget_answers() -> None:
    with _keeping:
        _kept.clear()
