"""Copies of the sides in Fanfold's database, so that other workers can read them, and resume."""

import secrets
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from pydantic import BaseModel, TypeAdapter
from sqlalchemy import Connection

from fanfold.reconcile.plan import Tally
from fanfold.reconcile.tables import BLOCK_BYTES
from fanfold_shared.store import reconciling
from fanfold_shared.store.core import Store

_PIECES = "pieces"  # the name under which committed batches list what they copied


class Piece(BaseModel):
    """What one batch read of one side: a table's rows as CSV, or a file's values as Parquet."""

    side: int
    name: str
    blocks: int = 0
    is_parquet: bool = False
    tally: Tally | None = None  # where only the rows that may differ are copied
    footers: list[str] = []


_LIST = TypeAdapter(list[Piece])


class Copier:
    """Writes a piece. It counts only once `commit` has listed it."""

    def __init__(self, store: Store, run_id: int, side: int) -> None:
        self._store, self._run_id = store, run_id
        self.piece = Piece(side=side, name=secrets.token_hex(16))
        self._held = bytearray()

    def write(self, blocks: Iterable[bytes]) -> None:
        for block in blocks:
            self._held += block
            while len(self._held) >= BLOCK_BYTES:
                self.flush()

    def flush(self) -> None:
        if block := self._held[:BLOCK_BYTES]:
            piece = self.piece
            packed = zlib.compress(block, 0 if piece.is_parquet else 1)
            with self._store.change() as change:
                reconciling.add_to_copy(
                    change.connection, self._run_id, piece.name, piece.blocks, packed
                )
            piece.blocks += 1
            del self._held[:BLOCK_BYTES]


def blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as content:
        yield from iter(partial(content.read, BLOCK_BYTES), b"")


def commit(connection: Connection, run_id: int, part: int, pieces: list[Piece]) -> None:
    """List the pieces, in the transaction that marks their parts as done."""
    reconciling.add_to_copy(connection, run_id, _PIECES, part, _LIST.dump_json(pieces))


def committed(store: Store, run_id: int) -> list[Piece]:
    lists = reconciling.read_copy(store, run_id, _PIECES)
    return [piece for content in lists for piece in _LIST.validate_json(content)]


def read(store: Store, run_id: int, piece: Piece) -> Iterator[bytes]:
    for number in range(piece.blocks):
        [packed] = reconciling.read_copy(store, run_id, piece.name, number)
        yield zlib.decompress(packed)
