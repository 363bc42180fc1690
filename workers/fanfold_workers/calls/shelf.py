"""Saves the results that cannot commit yet, so that whoever does their rows next can use them.

They are filed in the tables under the end of their shard, which the rest of a shard inherits. A
result that JSON cannot hold stays in this process, and so must its shard.
"""

import json
from collections.abc import Iterable, Iterator, Mapping

from fanfold_shared.sources import Position
from fanfold_shared.store.core import Change, Store
from fanfold_shared.store.work import saved_results
from fanfold_workers.calls.results import Result

_CHUNK_BYTES = 1024 * 1024
_Chunks = dict[int, list[str]]  # the places in each, by its number


class Shelf:
    def __init__(self, store: Store, run_id: int, upto: Position, kept: dict[str, Result]) -> None:
        # Both by place, and not met yet.
        self.unclaimed: dict[str, Result] = {}  # from an earlier owner
        self.kept = kept  # from any of the run's shards in this process
        self._store = store
        self._run_id = run_id
        self._ends = [upto]  # two while it is unknown whether it was divided
        self._chunks: _Chunks = {}
        self._saved: dict[str, Result] = {}
        self._serial = 0  # of the newest chunk

    def load(self) -> None:
        """Oldest first, since a row that has changed has a result in more than one chunk."""
        stored = saved_results.read(self._store, self._run_id, self._ends[0])
        for (serial, lines), number in sorted((json.loads(text), n) for n, text in stored):
            chunk = {
                place: Result(fingerprint, len(value), value) for place, fingerprint, value in lines
            }
            self._chunks[number] = list(chunk)
            self.unclaimed |= chunk
            self._serial = serial
        self._saved = dict(self.unclaimed)

    def take(self, place: str, fingerprint: str) -> Result | None:
        found = self.unclaimed.pop(place, None), self.kept.pop(place, None)
        return next((each for each in found if each and each.fingerprint == fingerprint), None)

    def keep(self, results: Mapping[str, Result]) -> bool:
        """Hold on to those that cannot be saved, and say whether there are any."""
        kept = {place: result for place, result in results.items() if not result.is_storable}
        self.kept |= kept
        return bool(kept)

    def save(self, results: Mapping[str, Result]) -> None:
        """Add those that are not saved yet."""
        saved = self._saved
        new = {
            place: result
            for place, result in results.items()
            if saved.get(place) is not result and result.is_storable
        }
        if not new:
            return
        spent = [n for n, chunk in self._chunks.items() if saved.keys().isdisjoint(chunk)]
        with self._store.change() as change:
            for upto in self._ends:
                written = self.file(change, upto, new)
            if spent:
                saved_results.drop(change.connection, self._run_id, self._ends[-1], spent)
        self._chunks = {n: each for n, each in self._chunks.items() if n not in spent} | written
        saved |= new

    def file(self, change: Change, upto: Position, results: Mapping[str, Result]) -> _Chunks:
        """Write them for the shard that ends there."""
        written: _Chunks = {}
        for chunk in _in_chunks(results):
            lines = [[place, each.fingerprint, each.text] for place, each in chunk.items()]
            self._serial += 1
            text = json.dumps([self._serial, lines])
            number = saved_results.add(change.connection, self._run_id, upto, text)
            written[number] = list(chunk)
        return written

    def forget(self, places: Iterable[str]) -> None:
        """Their rows have left the shard."""
        if self._saved:
            for place in places:
                self._saved.pop(place, None)

    def may_end_at(self, upto: Position) -> None:
        """Before a transaction that divides the shard, since its reply may be lost."""
        self._ends.append(upto)

    def move(self, change: Change, upto: Position, others: Iterable[Position]) -> _Chunks:
        """In a live split. Any of its pieces may hold the rows of the unclaimed results."""
        if self._chunks:
            saved_results.drop(change.connection, self._run_id, self._ends[0])
        for other in others:
            self.file(change, other, self.unclaimed)
        return self.file(change, upto, self._saved)

    def ends_at(self, upto: Position, moved: _Chunks | None = None) -> None:
        self._ends, self._chunks = [upto], self._chunks if moved is None else moved

    def clear(self) -> None:
        """The shard is done."""
        if self._chunks:
            with self._store.statement() as connection:
                saved_results.drop(connection, self._run_id, self._ends[0])


def _in_chunks(results: Mapping[str, Result]) -> Iterator[dict[str, Result]]:
    chunk: dict[str, Result] = {}
    size = 0
    for place, result in results.items():
        if result.is_storable:
            chunk[place] = result
            size += len(place) + len(result.fingerprint) + result.size
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = {}, 0
    if chunk:
        yield chunk
