"""Refuses a handler whose writes to its own source would make the run do a row twice or never."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any
from uuid import UUID

from sqlalchemy import Connection

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources.snapshot import FILTERED, HoldOutside, Snapshot
from fanfold_workers.batch import BatchControl
from fanfold_workers.sql import statements
from fanfold_workers.sql.statements import Statement
from fanfold_workers.sql.writes import Writes, rows_of
from fanfold_workers.unit_of_work import Write


class OwnSource:
    def __init__(
        self,
        batch: BatchControl,
        items: Snapshot | None,
        here: Sequence[Snapshot],
        writes: Writes,
        outside: HoldOutside,
    ) -> None:
        """`here` has the snapshots, of items or parents, from the database that is written to."""
        self._batch, self._items, self._here = batch, items, here
        self._writes, self._outside = writes, outside

    def before(self, connection: Connection, statement: Statement, write: Write) -> None:
        items, writes = self._items, self._writes
        if items and writes.assigned and FILTERED in write.sql and items.tables & writes.changed:
            items.check_filter(self._batch.rows, connection, writes.assigned, self._outside)
        for snapshot in self._here:
            if snapshot.tables & statement.inserts:
                snapshot.check_insert(
                    self._batch.rows_taken(),
                    connection,
                    statement.inserts,
                    statement.insert_columns,
                    partial(_try_insert, connection, write),
                )
            if snapshot.tables & statement.changes:
                keys_of_rows = partial(_keys_to_change, connection, write)
                snapshot.check_update(statement.changes, statement.assigns, keys_of_rows)

    def after_handler(self, connection: Connection) -> None:
        writes = self._writes
        for snapshot in self._here:
            if snapshot.tables & writes.changed:
                count = self._batch.rows if snapshot is self._items else 1
                snapshot.check_keys(count, connection, writes.assigned, writes.has_deleted)


def _quoted(connection: Connection, names: Sequence[str]) -> str:
    return ", ".join(map(connection.dialect.identifier_preparer.quote, names))


def _try_insert(connection: Connection, write: Write, key: Sequence[str]) -> list[Any]:
    insert = statements.without_returning(write.sql, connection.dialect.name)
    sql = f"{insert}\nRETURNING {_quoted(connection, key)}"
    return [row for each in write.parameter_sets for row in connection.exec_driver_sql(sql, each)]


def _keys_to_change(connection: Connection, write: Write, key: Sequence[str]) -> list[Any]:
    """The statement of `ctx.update` ends with each row's key, which saves a query for each."""
    tests = (
        rf"\S+\.{re.escape(_quoted(connection, [name]))} = (?:%s|\?)(?:::\w+)?" for name in key
    )
    if re.search(rf" WHERE {' AND '.join(tests)}\Z", write.sql):
        keys = [each[-len(key) :] for each in write.parameter_sets]
        if set(map(type, chain.from_iterable(keys))) <= {int, UUID}:  # which have one spelling
            return keys
    return rows_of(connection, write, _quoted(connection, key)) or []


def refuse_unsaved(items: Snapshot | None, parents: Sequence[Snapshot], writes: Writes) -> None:
    """Refuse changes to ORM objects that are in no session."""
    if items and (model := items.unsaved(writes.changed | writes.inserted)):
        raise UsageError(
            f"The handler changed an object of {model} that was read from another database than "
            "the job writes to, so the change would not be saved. Read from the database in "
            "writes_to=, or write with an UPDATE through ctx.db."
        )
    for parent in parents:
        if model := parent.unsaved(set()):
            raise UsageError(
                f"The handler changed a {model} of ctx.parents. Many batches share it, and none "
                "saves it. Write to its row with an UPDATE through ctx.db."
            )
