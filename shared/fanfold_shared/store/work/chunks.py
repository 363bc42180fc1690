"""Values that are stored once for a run, such as those of `Items`."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import Connection, exc, insert, select

from fanfold_shared.store.core import Store
from fanfold_shared.store.schema import chunks


def digest(scope: str) -> str:
    return hashlib.sha256(scope.encode(errors="surrogatepass")).hexdigest()


def read(store: Store, run_id: int, scope: str, number: int) -> str | None:
    query = select(chunks.c.content).filter_by(run_id=run_id, scope=digest(scope), number=number)
    with store.reading() as connection:
        content: str | None = connection.scalar(query)
        return content


def add(connection: Connection, run_id: int, scope: str, content: str) -> None:
    """One value, in the transaction that makes the run."""
    row = {"run_id": run_id, "scope": digest(scope), "number": 0, "content": content}
    connection.execute(insert(chunks), row)


def write(store: Store, run_id: int, scope: str, contents: Iterable[str]) -> None:
    this = {"run_id": run_id, "scope": digest(scope)}
    # Whoever stores the first chunk stores them all.
    with suppress(exc.IntegrityError), store.change() as change:
        for number, content in enumerate(contents):
            change.execute(insert(chunks), this | {"number": number, "content": content})
