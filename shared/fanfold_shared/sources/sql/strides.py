"""Keeps a filter that few rows pass from running into the database's statement timeout.

A query for 100 rows scans until it has found them, which can take the whole table. Once that has
timed out, the range is searched in strides of so many unfiltered rows. Until then it is not, since
a filter that an index serves is quickest in one query.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import sqlalchemy as sa

from fanfold_shared.sources.positions import Key

T = TypeVar("T")

_FIRST_STRIDE = 65_536
_SHORTEST_STRIDE = 256  # if so few rows time out, the length of the scan is not to blame
_POSTGRES_CANCELLED = "57014"
_MYSQL_TIMEOUTS = (1969, 3024)  # MariaDB's max_statement_time, MySQL's max_execution_time


class Stride:
    """How many rows one query may scan. The walks of a run share it."""

    def __init__(self) -> None:
        self.rows: int | None = None

    def retrying(self, search: Callable[[], T]) -> T:
        """Search again in shorter strides after each timeout."""
        while True:
            tried = self.rows
            try:
                return search()
            except sa.exc.DBAPIError as error:
                if not _is_timeout(error.orig) or (tried and tried <= _SHORTEST_STRIDE):
                    raise
                self.rows = tried // 4 if tried else _FIRST_STRIDE

    def ranges(
        self, after: Key, upto: Key, key_ahead: Callable[[Key, Key, int], Key | None]
    ) -> Iterator[tuple[Key, Key]]:
        """The range in parts. `key_ahead` goes so many rows ahead, whatever the filters say."""
        while self.rows and (end := key_ahead(after, upto, self.rows)) and end != upto:
            yield after, end
            after = end
        yield after, upto


def _is_timeout(cause: BaseException | None) -> bool:
    code = getattr(cause, "sqlstate", None)
    return code == _POSTGRES_CANCELLED or bool(
        cause and cause.args and cause.args[0] in _MYSQL_TIMEOUTS
    )
