"""The results of `.map` that wait for their batch. They share a table with the values of Items."""

import secrets
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, delete, insert, select

from fanfold_shared.sources.contract import Position
from fanfold_shared.store.core import Store
from fanfold_shared.store.schema import chunks
from fanfold_shared.store.work.chunks import digest


def _of(run_id: int, upto: Position) -> dict[str, Any]:
    return {"run_id": run_id, "scope": digest(f"results up to {upto}")}


def read(store: Store, run_id: int, upto: Position) -> list[tuple[int, str]]:
    query = select(chunks.c.number, chunks.c.content).filter_by(**_of(run_id, upto))
    with store.reading() as connection:
        return [(number, content) for number, content in connection.execute(query)]


def add(connection: Connection, run_id: int, upto: Position, content: str) -> int:
    number = secrets.randbits(31)  # an owner that was taken for dead may be adding some too
    connection.execute(insert(chunks), _of(run_id, upto) | {"number": number, "content": content})
    return number


def drop(
    connection: Connection, run_id: int, upto: Position, numbers: Collection[int] | None = None
) -> None:
    every = delete(chunks).filter_by(**_of(run_id, upto))
    connection.execute(every if numbers is None else every.where(chunks.c.number.in_(numbers)))
