"""Range, Broadcast and Items, whose keys are consecutive integers."""

import json
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from fanfold_shared.model import codec
from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.contract import BatchTransaction
from fanfold_shared.sources.positions import Frame, Key, shown
from fanfold_shared.sources.protocol import Level, Reach, Site, Slice, Source, Survey
from fanfold_shared.sources.sql.tables import Tables, scope_of

MAX_ITEMS = 1_000_000
MAX_ITEM_BYTES = 64 * 1024
CHUNK_ITEMS = 1000
CHUNK_BYTES = 256 * 1024

# The items from one integer up to another. Each call makes new ones, as a handler may change them.
Values = Callable[[int, int], list[Any]]


class Range(Source):
    """The integers from `start` up to `stop`, which is left out."""

    def __init__(self, start: int, stop: int) -> None:
        try:
            self.start, self.stop = operator.index(start), operator.index(stop)
        except TypeError:
            raise UsageError(f"Range takes two integers, not {start!r} and {stop!r}.") from None

    def identity(self, db: str | None) -> str:
        return "Range"

    def open(self, site: Site, frame: Frame | None) -> Level:
        return IntegerLevel(frame or Frame("Range", ("n",), [self.start, self.stop]), _integers)


class Broadcast(Source):
    """One `(index, total)` for each worker that is alive when the run starts."""

    is_per_worker = stores_values = True

    def identity(self, db: str | None) -> str:
        return "Broadcast"

    def open(self, site: Site, frame: Frame | None) -> Level:
        if frame is None:
            # With no worker alive yet, the first to come does it all, rather than nobody.
            workers = site.tables.surroundings.worker_count
            stored = site.tables.stored_head("broadcast", lambda: [str(max(1, workers()))])
            frame = Frame("Broadcast", ("index",), [0, int(stored)])
        total = frame.end[1]
        return IntegerLevel(frame, lambda start, stop: [(n, total) for n in range(start, stop)])

    def survey(self, site: Site) -> Survey:
        return Survey(site.tables.surroundings.worker_count(), ("index",))


class Items(Source):
    """Values that are stored once per run, so that every worker sees the same ones."""

    stores_values = True

    def __init__(self, iterable: Iterable[Any]) -> None:
        if isinstance(iterable, str | bytes) or not isinstance(iterable, Iterable):
            raise UsageError(
                f"Items takes a list or another iterable of values, not a "
                f"{type(iterable).__name__}. For a single value, write Items([value])."
            )
        if isinstance(iterable, Iterator):  # or the second run would find it empty
            iterable = list(islice(iterable, MAX_ITEMS + 1))
        if isinstance(iterable, Sized):
            _check_item_count(len(iterable))
        self.values = iterable

    def identity(self, db: str | None) -> str:
        return "Items"

    def open(self, site: Site, frame: Frame | None) -> Level:
        scope = scope_of("\n".join(site.lineage()))
        starts = json.loads(site.tables.stored_head(scope, lambda: _item_chunks(self.values)))
        values = _stored_values(site.tables, scope, starts)
        return IntegerLevel(Frame("Items", ("item",), [0, starts[-1]]), values)

    def check(self, site: Site) -> None:
        _item_chunks(self.values)

    def survey(self, site: Site) -> Survey:
        return Survey(json.loads(_item_chunks(self.values)[0])[-1], ("item",))


class IntegerLevel(Level):
    def __init__(self, frame: Frame, values: Values) -> None:
        self.frame, self.values = frame, values

    def _bounds(self, after: Key, upto: Key) -> tuple[int, int]:
        start, stop = self.frame.end
        start = after[0] + 1 if after else start
        return start, max(start, upto[0] + 1 if upto else stop)

    def fetch(
        self, after: Key, upto: Key, size: int, txn: BatchTransaction | None
    ) -> "IntegerSlice":
        return self._slice(after, upto, size, self.values)

    def fetch_one(self, key: Key) -> "IntegerSlice":
        return self.fetch((key[0] - 1,), key, 1, None)

    def keys(self, after: Key, upto: Key, size: int) -> "IntegerSlice":
        return self._slice(after, upto, size, _integers)

    def _slice(self, after: Key, upto: Key, size: int, values: Values) -> "IntegerSlice":
        start, stop = self._bounds(after, upto)
        items = values(start, min(stop, start + size))
        return IntegerSlice(self, start, items, ended=start + size >= stop)

    def seek(self, after: Key, upto: Key, rows: int) -> Reach:
        start, stop = self._bounds(after, upto)
        return (
            Reach((start + rows - 1,), rows) if start + rows <= stop else Reach(None, stop - start)
        )


class IntegerSlice(Slice):
    def __init__(self, level: IntegerLevel, start: int, items: list[Any], ended: bool) -> None:
        super().__init__(level.frame, items, ended)
        self._level, self._start = level, start

    def key(self, index: int) -> Key:
        return (self._start + index,)

    def _original(self, index: int) -> Any:
        return self._level.values(self._start + index, self._start + index + 1)[0]

    def identity(self, index: int) -> str:
        return codec.dumps(self._original(index))

    def label(self, index: int) -> str:
        return shown(self._original(index))


def _integers(start: int, stop: int) -> list[Any]:
    return list(range(start, stop))


def _stored_values(tables: Tables, scope: str, starts: list[int]) -> Values:
    """Reads stored items, and keeps the chunks of the last read."""
    loaded: dict[int, list[str]] = {}

    def values(start: int, stop: int) -> list[Any]:
        nonlocal loaded
        if start >= stop:
            return []
        numbers = range(bisect_right(starts, start), bisect_right(starts, stop - 1) + 1)
        chunks = loaded
        if not all(number in chunks for number in numbers):
            chunks = loaded = {
                number: chunks.get(number) or tables.stored_chunk(scope, number).split("\n")
                for number in numbers
            }
        lines: list[str] = []
        for number in numbers:
            first = starts[number - 1]
            lines += chunks[number][max(0, start - first) : stop - first]
        items: list[Any] = codec.loads(f"[{','.join(lines)}]")
        return items

    return values


def _check_item_count(count: int) -> None:
    if count > MAX_ITEMS:
        raise UsageError(
            f"Items holds at most {MAX_ITEMS:,} values. "
            "Put them in a table and use Rows, or use Range for integers."
        )


def _item_chunks(values: Iterable[Any]) -> list[str]:
    """A head that lists where each chunk starts, then the chunks, with one item a line."""
    chunks: list[list[str]] = []
    starts, room, count = [], 0, 0
    for count, value in enumerate(values, 1):
        _check_item_count(count)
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
