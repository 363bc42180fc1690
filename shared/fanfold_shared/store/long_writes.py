"""Speaks through files beside a SQLite database, while a handler holds its one write lock.

No lease can be renewed then, and no cancel stored. So the worker says in a file what it is doing,
and whoever cancels its run asks for that in another.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fanfold_shared.model.actors import Actor
from fanfold_shared.store.core import Store

_FRESH_SECONDS = 3.0  # a report that is older was left by a process that died or froze


class LongWrite(NamedTuple):
    since: float
    reported_at: float
    node: str
    run_id: int
    activity: dict[str, Any]  # as its lease would have reported it


def report(store: Store, write: LongWrite) -> None:
    _write(_path(store, "writer"), write)


def withdraw(store: Store) -> None:
    with suppress(OSError):
        _path(store, "writer").unlink()


def current(store: Store) -> LongWrite | None:
    found = _read(store, "writer")
    write = LongWrite(*found) if found else None
    return write if write and time.time() - write.reported_at < _FRESH_SECONDS else None


@contextmanager
def asking_to_cancel(store: Store, run_token: str, by: Actor) -> Iterator[None]:
    """While the caller waits for the lock."""
    if not store.database.is_sqlite:
        yield
        return
    _write(path := _path(store, f"cancel-{run_token}"), by)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def who_asks_to_cancel(store: Store, run_token: str) -> Actor | None:
    found = _read(store, f"cancel-{run_token}")
    return Actor(*found) if found else None


def _path(store: Store, name: str) -> Path:
    return Path(f"{store.database.url.database}-{name}")


def _write(path: Path, content: object) -> None:
    """Whole or not at all. If it cannot be written, everyone waits for the lock as usual."""
    draft = Path(f"{path}.{os.getpid()}.{threading.get_ident()}")
    with suppress(OSError):
        draft.write_text(json.dumps(content))
        draft.replace(path)


def _read(store: Store, name: str) -> Any:
    if not store.database.is_sqlite:
        return None
    with suppress(OSError, ValueError):
        return json.loads(_path(store, name).read_text())
    return None
