"""A batch's unit of work under Django: SQLAlchemy's, with its connection lent to Django's ORM."""

import logging
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db import DEFAULT_DB_ALIAS, close_old_connections, connections, router
from django.db.backends.signals import connection_created
from django.db.models.base import Model, ModelBase
from sqlalchemy import Connection

from fanfold.django import bulk, lending
from fanfold.django.cursor import original, raising_djangos
from fanfold.django.databases import DjangoDatabases
from fanfold.django.source import table_of
from fanfold_shared.db.faults import Fault
from fanfold_shared.model.errors import UsageError
from fanfold_workers.batch import BatchControl
from fanfold_workers.sql import statements
from fanfold_workers.sql.bulk.writer import Writer
from fanfold_workers.sql.transaction import SqlAlchemyTransaction

log = logging.getLogger("fanfold")
_in_hand: set[BatchControl] = set()  # the batches that handlers have, in this process
_handling: ContextVar[BatchControl | None] = ContextVar("fanfold_batch", default=None)


class DjangoTransaction(SqlAlchemyTransaction):
    _databases: DjangoDatabases

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lending = ExitStack()
        self._wrappers: list[Any] = []
        self._on_commit: list[Callable[[], object]] = []
        self._is_committed = False

    def begin_handling(self, batch: BatchControl, db: str | None, read_seconds: float) -> None:
        super().begin_handling(batch, db, read_seconds)
        _in_hand.add(batch)
        _handling.set(batch)
        self._lending.callback(_in_hand.discard, batch)
        self._wrappers = [
            self._lending.enter_context(
                lending.lend(alias, partial(self._connect, alias, db), self._check(alias, db))
            )
            for alias in self._databases.usable()
        ]

    def _is_batchs(self, alias: str, db: str | None) -> bool:
        """A replica counts, or the handler could write back what is out of date there."""
        return self._databases[alias].is_copy_of(self._databases[db])

    def _connect(self, alias: str, db: str | None) -> AbstractContextManager[Connection]:
        if self._is_batchs(alias, db):
            return nullcontext(self.connection_on(db))
        return self._databases[alias].reading()

    def _check(self, alias: str, db: str | None) -> Callable[[str], bool]:
        def is_needed(sql: str) -> bool:
            if self._is_batchs(alias, db):
                return True
            statement = statements.parse(sql, connections[alias].vendor)
            if statement.savepoint or statement.releases or statement.rolls_back_to:
                return False  # there is nothing to undo
            if not statement.is_read:
                raise _writes_elsewhere(alias)
            return True

        return is_needed

    def write_rows(self, db: str | None, table: Any, rows: Any, is_update: bool) -> int:
        if not isinstance(table, ModelBase):
            return super().write_rows(db, table, rows, is_update)
        alias = router.db_for_write(table)
        if alias != DEFAULT_DB_ALIAS and not self._is_batchs(alias, db):
            raise _writes_elsewhere(alias)
        wrapper = connections[self._databases[db].alias]
        runs = bulk.stored_runs(table, rows, is_update, wrapper)
        writer = Writer(self.connection_on(db), self._effects.answers, is_update)
        with raising_djangos():
            return sum(writer._write_run(table_of(table), run) for run in runs)

    def finish_handling(self) -> None:
        if broken := next((each for each in self._wrappers if each.needs_rollback), None):
            raise broken.rollback_exc or RuntimeError(
                "The handler marked the batch's transaction for rollback, and went on. To undo "
                "only a part, put it in `with transaction.atomic():`."
            )
        super().finish_handling()
        self._on_commit += [hook for each in self._wrappers for _, hook, _ in each.run_on_commit]
        self._lending.close()

    def classify(self, error: BaseException) -> Fault:
        return super().classify(original(error))

    def commit(self) -> None:
        super().commit()
        self._is_committed = True

    def close(self) -> None:
        self._lending.close()
        super().close()
        hooks, self._on_commit = self._on_commit if self._is_committed else [], []
        if hooks:
            close_old_connections()
        for hook in hooks:
            try:
                hook()
            except Exception:
                log.exception("An on_commit function failed. Its batch stays committed")
        close_old_connections()


def _writes_elsewhere(alias: str) -> UsageError:
    return UsageError(
        f"The handler writes to the database {alias!r}, and its batch commits in another, so a "
        f"batch that is done again would write twice. Give the job writes_to={alias!r}, or make "
        "that write in transaction.on_commit()."
    )


def refuse_writes_on_other_threads() -> None:
    """Django gives each thread a connection of its own, which commits at once."""
    connection_created.connect(_watch)


def _watch(connection: Any, **_: Any) -> None:
    if not (isinstance(connection, lending.Lent) or _check_thread in connection.execute_wrappers):
        connection.execute_wrappers.insert(0, _check_thread)  # Django pops others off the end


def _check_thread(execute: Any, sql: Any, parameters: Any, many: bool, context: Any) -> Any:
    if _in_hand:
        statement = statements.parse(str(sql), context["connection"].vendor)
        if (statement.changes or statement.inserts) and _works_for_a_handler():
            raise UsageError(
                "A write was made on another thread than the handler's, and so outside the "
                "batch's transaction. Return results from the threads, and save in the handler. "
                "Run async code that uses the ORM with async_to_sync."
            )
    return execute(sql, parameters, many, context)


def _works_for_a_handler() -> bool:
    """The threads of `acreate`, `sync_to_async` and `to_thread` inherit the handler's context.

    Those of a pool do not, and are known by having been given one of the batch's rows.
    """
    if _handling.get() in _in_hand:
        return True
    frames = (frame for frame, _ in traceback.walk_stack(None))
    values = (value for frame in frames for value in frame.f_locals.values())
    rows = {id(value) for value in values if issubclass(type(value), Model | dict | tuple)}
    return any(id(item) in rows for batch in _in_hand.copy() for item in batch.page.items)
