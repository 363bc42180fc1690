"""Groups rows by the hash of their key, for sides that cannot be read in the same order.

A bucket that is too big for memory is split again, through temporary files.
"""

import secrets
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from decimal import Decimal
from itertools import chain
from typing import NamedTuple

from fanfold.reconcile import lines
from fanfold.reconcile.lines import Chunks
from fanfold.reconcile.plan import Copy, Plan
from fanfold_shared.model.counters import EXACT
from fanfold_shared.model.errors import UsageError
from fanfold_shared.store import reconciling
from fanfold_shared.store.core import Store

BUCKETS = 1000
PORTION_BYTES = 6 * 2**20  # the most of one side that is compared in memory at a time
_COPY_BUFFER_BYTES = 32 * 2**20
_BYTES_A_LINE = 100  # the memory that a line takes besides its text
_FILE_BUCKETS = 64
_DEEPEST = 4


class Piece(NamedTuple):
    """The rows of one range or bucket, with an entry for each side in each list.

    `rows` and `totals` are complete only once `chunks` has been read to its end.
    """

    rows: list[int]
    totals: list[list[Decimal]]
    chunks: list[Chunks]


def counted(plan: Plan, sides: list[Chunks]) -> Piece:
    """A piece that counts the rows and adds up the amounts while its chunks are read."""
    piece = Piece([0] * len(sides), [lines.totals_of([], plan) for _ in sides], [])

    def counting(side: int) -> Chunks:
        for chunk in sides[side]:
            piece.rows[side] += len(chunk)
            totals = lines.totals_of(chunk, plan)
            piece.totals[side] = list(map(EXACT.add, piece.totals[side], totals))
            yield chunk

    piece.chunks.extend(map(counting, range(len(sides))))
    return piece


def copy(store: Store, run_id: int, plan: Plan, chunks: Chunks) -> Copy:
    """Read a side into Fanfold's database, where every worker finds the same rows."""

    def bucket_of(key: str) -> int:
        return zlib.crc32(key.encode(errors="surrogatepass")) % BUCKETS

    made = Copy(name=secrets.token_hex(16), buckets=set())
    for number, packed in enumerate(_scatter(chunks, plan, bucket_of, _COPY_BUFFER_BYTES)):
        reconciling.add_to_copy(store, run_id, made.name, number, packed)
        made.buckets.update(packed)
    return made


class Buckets:
    count = BUCKETS

    def __init__(self, store: Store, run_id: int, plan: Plan) -> None:
        self._store, self._run_id, self._plan = store, run_id, plan

    def read(self, number: int) -> Piece:
        return counted(self._plan, [self._chunks(each, number) for each in self._plan.copies])

    def _chunks(self, side: Copy, number: int) -> Chunks:
        if number not in side.buckets:
            return []
        if not (packed := reconciling.read_copy(self._store, self._run_id, side.name, number)):
            raise UsageError("This run's copy of its sides has been deleted. Start a new run.")
        return map(_unpacked, packed)


def portions(plan: Plan, sides: list[Chunks], depth: int = 0) -> Iterator[list[list[str]]]:
    """Both sides' lines, in portions that fit in memory. A key is in only one portion."""
    with ExitStack() as files:
        held = [_hold(chunks, plan, depth, files) for chunks in sides]
        if len(small := [each for each in held if isinstance(each, list)]) == len(held):
            yield small
            return
        spills = [
            _Spill([each], plan, depth, files) if isinstance(each, list) else each for each in held
        ]
        del held, small
        for bucket in range(_FILE_BUCKETS):
            yield from portions(plan, [spill.chunks(bucket) for spill in spills], depth + 1)


class _Spill:
    """Lines by bucket, in a temporary file."""

    def __init__(self, chunks: Chunks, plan: Plan, depth: int, files: ExitStack) -> None:
        stride: int = _FILE_BUCKETS**depth

        def bucket_of(key: str) -> int:
            return hash(key) // stride % _FILE_BUCKETS

        self._file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._places: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for packed in _scatter(chunks, plan, bucket_of, PORTION_BYTES):
            for bucket, content in packed.items():
                self._places[bucket].append((self._file.tell(), self._file.write(content)))

    def chunks(self, bucket: int) -> Chunks:
        for start, length in self._places[bucket]:
            self._file.seek(start)
            yield _unpacked(self._file.read(length))


def _hold(chunks: Chunks, plan: Plan, depth: int, files: ExitStack) -> list[str] | _Spill:
    """One side's lines: in a list if they fit in a portion, or else spilled to a file."""
    held: list[str] = []
    size, rest = 0, iter(chunks)
    for chunk in rest:
        held += chunk
        size += _size(chunk)
        if size <= PORTION_BYTES or len(held) == 1:
            continue
        if depth < _DEEPEST:
            return _Spill(chain([held], rest), plan, depth, files)
        [(key, count)] = Counter(lines.keys_of(held, plan)).most_common(1)
        raise UsageError(
            f"The key {lines.values_of(key)!r:.200} is on at least {count:,} rows of one side, "
            "which is too many to compare. Add the columns that tell them apart to the key."
        )
    return held


def _scatter(
    chunks: Chunks, plan: Plan, bucket_of: Callable[[str], int], buffer_bytes: int
) -> Iterator[dict[int, bytes]]:
    """Sort lines into buckets, and yield the buckets compressed whenever the buffer is full."""
    buffer: defaultdict[int, list[str]] = defaultdict(list)
    size = 0
    for chunk in chunks:
        for key, line in zip(lines.keys_of(chunk, plan), chunk, strict=True):
            buffer[bucket_of(key)].append(line)
        size += _size(chunk)
        if size > buffer_bytes:
            yield {bucket: _packed(buffer.pop(bucket)) for bucket in list(buffer)}
            size = 0
    if buffer:
        yield {bucket: _packed(held) for bucket, held in buffer.items()}


def _size(chunk: list[str]) -> int:
    return sum(map(len, chunk)) + len(chunk) * _BYTES_A_LINE


def _packed(chunk: Iterable[str]) -> bytes:
    return zlib.compress(lines.END.join(chunk).encode(errors="surrogatepass"), 1)


def _unpacked(content: bytes) -> list[str]:
    return zlib.decompress(content).decode(errors="surrogatepass").split(lines.END)
