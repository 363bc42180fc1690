"""The one walk over consecutive integers that serves Range, Items and Broadcast."""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sqlalchemy import ColumnElement

from fanfold_shared.model import codec
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.contract import BatchTransaction, Surroundings
from fanfold_shared.sources.definitions import Items, Range, Source, check_item_count
from fanfold_shared.sources.level import Reach, Survey
from fanfold_shared.sources.positions import Frame, Key, shown

MAX_ITEM_BYTES = 64 * 1024
CHUNK_ITEMS = 1000
CHUNK_BYTES = 256 * 1024

# The items from one integer up to another. Each call makes new ones, as a handler may change them.
Values = Callable[[int, int], list[Any]]


class IntegerLevel:
    unit_length = 1

    def __init__(self, frame: Frame, values: Values) -> None:
        self.frame, self.values = frame, values

    def _bounds(self, after: Key, upto: Key) -> tuple[int, int]:
        start, stop = self.frame.end
        start = after[0] + 1 if after else start
        return start, max(start, upto[0] + 1 if upto else stop)

    def fetch(
        self, after: Key, upto: Key, size: int, txn: BatchTransaction | None
    ) -> "IntegerStretch":
        return self._stretch(after, upto, size, self.values)

    def fetch_one(self, key: Key) -> "IntegerStretch":
        return self.fetch((key[0] - 1,), key, 1, None)

    def keys(self, after: Key, upto: Key, size: int) -> "IntegerStretch":
        return self._stretch(after, upto, size, _integers)

    def _stretch(self, after: Key, upto: Key, size: int, values: Values) -> "IntegerStretch":
        start, stop = self._bounds(after, upto)
        items = values(start, min(stop, start + size))
        return IntegerStretch(self, start, items, ended=start + size >= stop)

    def seek(self, after: Key, upto: Key, rows: int) -> Reach:
        start, stop = self._bounds(after, upto)
        return (
            Reach((start + rows - 1,), rows) if start + rows <= stop else Reach(None, stop - start)
        )

    def reads_in(self, txn: BatchTransaction) -> bool:
        return False


class IntegerStretch:
    group_ends: Sequence[int] | None = None
    has_wrong_totals = False

    def __init__(self, level: IntegerLevel, start: int, items: list[Any], ended: bool) -> None:
        self._level, self._start, self.items, self.ended = level, start, items, ended

    def key(self, index: int) -> Key:
        return (self._start + index,)

    def _original(self, index: int) -> Any:
        return self._level.values(self._start + index, self._start + index + 1)[0]

    def identity(self, index: int) -> str:
        return codec.dumps(self._original(index))

    def label(self, index: int) -> str:
        return shown(self._original(index))

    def snapshot(self, part: slice) -> None:
        return None

    def where(self, count: int) -> ColumnElement[bool]:
        raise UsageError(
            f"batch.where needs Rows, and this batch is from {self._level.frame.source}. "
            "Write column.in_(list(batch)) instead."
        )


def _integers(start: int, stop: int) -> list[Any]:
    return list(range(start, stop))


def range_level(source: Range, frame: Frame | None) -> IntegerLevel:
    return IntegerLevel(frame or Frame("Range", ("n",), [source.start, source.stop]), _integers)


def broadcast_level(surroundings: Surroundings, frame: Frame | None) -> IntegerLevel:
    if frame is None:
        # With no worker alive yet, the first to come does it all, rather than nobody.
        total = _stored_head(
            surroundings, "broadcast", lambda: [str(max(1, surroundings.worker_count()))]
        )
        frame = Frame("Broadcast", ("index",), [0, int(total)])
    workers = frame.end[1]
    return IntegerLevel(frame, lambda start, stop: [(each, workers) for each in range(start, stop)])


def items_level(source: Items, surroundings: Surroundings, scope: str) -> IntegerLevel:
    starts = json.loads(_stored_head(surroundings, scope, lambda: item_chunks(source.values)))
    loaded: dict[int, list[str]] = {}

    def values(start: int, stop: int) -> list[Any]:
        nonlocal loaded
        if start >= stop:
            return []
        numbers = range(bisect_right(starts, start), bisect_right(starts, stop - 1) + 1)
        chunks = loaded
        if not all(number in chunks for number in numbers):
            chunks = loaded = {
                number: chunks.get(number) or _chunk(surroundings, scope, number).split("\n")
                for number in numbers
            }
        lines: list[str] = []
        for number in numbers:
            first = starts[number - 1]
            lines += chunks[number][max(0, start - first) : stop - first]
        items: list[Any] = codec.loads(f"[{','.join(lines)}]")
        return items

    return IntegerLevel(Frame("Items", ("item",), [0, starts[-1]]), values)


def survey(source: Source, surroundings: Surroundings) -> Survey:
    if isinstance(source, Range):
        return Survey(max(0, source.stop - source.start), ("n",))
    if isinstance(source, Items):
        return Survey(json.loads(item_chunks(source.values)[0])[-1], ("item",))
    return Survey(surroundings.worker_count(), ("index",))


def item_chunks(values: Iterable[Any]) -> list[str]:
    """A head that lists where each chunk starts, then the chunks, with one item a line."""
    chunks: list[list[str]] = []
    starts, room, count = [], 0, 0
    for count, value in enumerate(values, 1):
        check_item_count(count)
        line = codec.dumps(value)
        if len(line) > MAX_ITEM_BYTES:
            raise UsageError(
                f"Item {count - 1} takes {len(line):,} bytes as JSON, and the limit is "
                f"{MAX_ITEM_BYTES:,}. Pass an id or a path, and load the rest in the handler."
            )
        if len(line) > room or len(chunks[-1]) == CHUNK_ITEMS:
            chunks.append([])
            starts.append(count - 1)
            room = CHUNK_BYTES
        chunks[-1].append(line)
        room -= len(line)
    return [json.dumps([*starts, count]), *map("\n".join, chunks)]


def _stored_head(surroundings: Surroundings, scope: str, chunks: Callable[[], list[str]]) -> str:
    if (head := surroundings.stored_chunk(scope, 0)) is not None:
        return head
    surroundings.store_chunks(scope, chunks())
    return _chunk(surroundings, scope, 0)  # another process may have stored its own first


def _chunk(surroundings: Surroundings, scope: str, number: int) -> str:
    chunk = surroundings.stored_chunk(scope, number)
    if chunk is None:
        raise UsageError("The values stored for this run have been deleted. Start a new run.")
    return chunk
