"""What a source offers so that a batch overwrites nobody, and meets no row twice."""

from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from typing import Any, Protocol

from pydantic_core import to_json
from sqlalchemy import Connection

# Given the names of key columns, returns the keys of the rows that a statement would write.
KeysOf = Callable[[Sequence[str]], list[Any]]
Comparison = Callable[[Connection], bool]
# Whether all are true on another connection, which sees nothing of the batch's writes.
HoldOutside = Callable[[Sequence[Comparison]], bool]
# Stores what a batch, which writes to this database, has made of its rows.
Record = Callable[[str | None], None]

FILTERED = "/* batch.where, filtered */"  # marks SQL that finds the batch's rows by their filter


class Snapshot(Protocol):
    """Items as they were read. `count` is how many of the first ones the handler got.

    Names of tables and columns are in lower case, and without their schema.
    """

    @property
    def db(self) -> str | None: ...

    @property
    def tables(self) -> Set[str]:
        """Those that the items were read from, with those of related ORM objects."""

    @property
    def follows_stamps(self) -> bool:
        """Whether its source has `since=`."""

    def set_parents(self, parents: Sequence["Snapshot"]) -> None:
        """A row that is given to another parent would be met again under that one."""

    def keep(self) -> None:
        """Called before the batch's first write to one of `tables`."""

    def comparisons(
        self, count: int, changed: Set[str], *, was_read: bool, is_parent: bool
    ) -> list[Comparison]:
        """Queries that each say whether the rows of the `changed` tables are still as read."""

    def locks(self, count: int, changing: Set[str], is_parent: bool) -> list[Comparison]:
        """Queries that each lock rows before they are changed, and say if they are as read.

        `comparisons` then leaves those rows out.
        """

    def check_filter(
        self, count: int, connection: Connection, assigned: Set[str], outside: HoldOutside
    ) -> None:
        """Refuse a `FILTERED` statement if the batch has taken rows out of the source's filter."""

    def own_changes(self, count: int, connection: Connection) -> Record | None:
        """Under `since=`, look at the rows as the batch leaves them, before they are compared."""

    def unsaved(self, written: Set[str]) -> str | None:
        """The class of an ORM object that the handler changed, and that nothing will save."""

    def check_keys(
        self, count: int, connection: Connection, assigned: Set[str], has_deleted: bool
    ) -> None:
        """Refuse a batch that has given its rows other keys."""

    def check_update(self, tables: Set[str], assigned: Set[str], keys_of_rows: KeysOf) -> None:
        """Refuse an UPDATE that would move other rows than these along the walk."""

    def check_insert(
        self,
        count: int,
        connection: Connection,
        tables: Set[str],
        columns: Set[str] | None,
        keys_of_rows: KeysOf,
    ) -> None:
        """Refuse an INSERT, which gives these columns, whose rows the run would meet."""


def _contents(value: object) -> object:
    return getattr(value, "__dict__", None) or repr(value)


_as_json = partial(to_json, bytes_mode="hex", inf_nan_mode="strings", fallback=_contents)


def fingerprints(rows: Iterable[Any]) -> list[int]:
    """They stand for rows whose values the handler may change in place, or that are many.

    Python's own hash would not do: it takes no dict, and is the same for -1 and -2.
    """
    return list(map(hash, map(_as_json, rows)))
