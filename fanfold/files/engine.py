"""A private DuckDB database, with a temporary folder for whatever does not fit in its memory."""

import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import duckdb

from fanfold.files.cells import literal

MEMORY_MB = 320
_MOST_THREADS = 4  # each needs buffers of its own, which must fit in that memory
_POLL_SECONDS = 0.2


class Engine:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="fanfold-")
        self._numbers = count()
        self._connection = duckdb.connect(
            config={
                "memory_limit": f"{MEMORY_MB}MB",
                "temp_directory": str(self.new_path()),
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
            }
        )
        [(threads,)] = self.run("SELECT current_setting('threads')")
        self.run(f"SET threads = {min(threads, _MOST_THREADS)}")
        self.run("SET TimeZone = 'UTC'; SET enable_progress_bar = false")

    def run(self, sql: str) -> list[tuple[Any, ...]]:
        return self._connection.execute(sql).fetchall()

    def stream(self, sql: str, rows: int) -> Iterator[list[tuple[Any, ...]]]:
        """The result, so many rows at a time. Run nothing else until it has been read."""
        result = self._connection.execute(sql)
        while chunk := result.fetchmany(rows):
            yield chunk

    def new_path(self) -> Path:
        return Path(self._folder.name, str(next(self._numbers)))

    @contextmanager
    def interrupted_if(self, should_stop: Callable[[], bool]) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                if should_stop():
                    self._connection.interrupt()

        watcher = threading.Thread(target=watch, name="fanfold-interrupter", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def close(self) -> None:
        self._connection.close()
        self._folder.cleanup()


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def read_csv(path: Path, width: int, delimiter: str = ",", has_header: bool = False) -> str:
    """A strict reading of the file as text columns c0, c1 and so on. `""` is not NULL."""
    columns = ", ".join(f"c{place}: 'VARCHAR'" for place in range(width))
    return (
        f"read_csv({exactly(path)}, columns = {{{columns}}}, delim = {literal(delimiter)}, "
        f"header = {has_header}, auto_detect = false, quote = '\"', escape = '\"', "
        "allow_quoted_nulls = false, compression = 'none', hive_partitioning = false, "
        "max_line_size = 8000000, buffer_size = 8000000)"
    )


def read_parquet(path: Path) -> str:
    return f"read_parquet({exactly(path)}, hive_partitioning = false)"


def exactly(path: Path) -> str:
    """DuckDB takes a path for a pattern, so that `day[1].csv` would read `day1.csv`."""
    return literal(re.sub(r"[*?\[]", r"[\g<0>]", str(path.absolute())))


def first_line(error: duckdb.Error) -> str:
    return str(error).partition("\n")[0].partition("Error: ")[2] or str(error)
