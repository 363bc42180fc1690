"""Notes a handler's statements, and the rows that they change."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sqlalchemy import event
from sqlalchemy.engine.interfaces import ExecuteStyle

from fanfold.rehearsal import examples
from fanfold.rehearsal.examples import Target
from fanfold.rehearsal.report import Example, Rehearsal, SeenStatement, TableChanges
from fanfold_shared.db import indirection
from fanfold_shared.model import limits
from fanfold_shared.model.errors import UsageError
from fanfold_workers.sql import statements
from fanfold_workers.sql.bulk.writer import _SEND
from fanfold_workers.sql.connection import BatchConnection
from fanfold_workers.sql.effects import ANY_TABLE, Effects
from fanfold_workers.sql.statements import Statement
from fanfold_workers.unit_of_work import Write

_MOST_STATEMENTS, _STATEMENT_CHARACTERS = 50, 1_000
_MOST_TRIALS = 20  # for one table's examples, where its statements change no row
_PLACEHOLDER = re.compile(r"%\(\w+\)s|%s|\(?__\[POSTCOMPILE_\w+\]\)?")
_REPEATED = re.compile(r"(\([^()]*\)|WHEN \([^()]*\) THEN \?)(?:,? ?\1)+")
_LIST = re.compile(r" IN \(\?(?:, ?\?)*\)")
_LITERAL = re.compile(r"'[^']*'|\d+")
_UNSEEN = (
    "The job runs a procedure, or SQL on the driver's own connection. That was rolled back too, "
    "but the rows that it changed are not counted."
)


class Findings:
    """Of all the batches so far. Those that failed add only their statements."""

    def __init__(self, report: Rehearsal, effects: Effects, hide: Callable[[str], str]) -> None:
        self.report, self.effects, self.hide = report, effects, hide
        self.trials: Counter[Target] = Counter()
        self.examples: Counter[Target] = Counter()
        self._statements: dict[str, SeenStatement] = {}
        self._tables: dict[str, TableChanges] = {}

    def add_statement(self, sql: str, seconds: float) -> None:
        sql = " ".join(_PLACEHOLDER.sub("?", sql).split())
        sql = _REPEATED.sub(r"\1, ...", _LIST.sub(" IN (...)", sql))
        shape = _LITERAL.sub("", sql.replace(", ...", ""))
        if shape not in self._statements:
            if len(self._statements) == _MOST_STATEMENTS:
                return self.report.note(f"Only the first {_MOST_STATEMENTS} statements are shown.")
            shown = limits.storable(self.hide(sql), _STATEMENT_CHARACTERS)
            self._statements[shape] = SeenStatement(sql=shown)
            self.report.statements.append(self._statements[shape])
        self._statements[shape].calls += 1
        self._statements[shape].seconds += seconds

    def add_change(self, target: Target, rows: int, found: list[Example]) -> None:
        if not rows:
            return
        if target.name not in self._tables:
            self._tables[target.name] = TableChanges(table=target.name)
            self.report.tables.append(self._tables[target.name])
        table = self._tables[target.name]
        setattr(table, target.verb, getattr(table, target.verb) + rows)
        table.examples += (kept := found[: examples.MOST - self.examples[target]])
        self.examples[target] += len(kept)


class Observer:
    """Of one transaction. Its changes go back with a savepoint, as the rows do."""

    def __init__(self, findings: Findings) -> None:
        self.changes: list[tuple[Target, int, list[Example]]] = []
        self.seconds = self.cpu_seconds = 0.0  # of its own work, which a run would not do
        self.repeats = 0  # of statements that the driver sends once for each row
        self._findings = findings
        self._saved: dict[str, int] = {}
        self._pending: tuple[Target | None, list[Example], float] = None, [], 0.0
        self._counting: Any = None  # a cursor of SQLite, which counts rows as they are fetched

    @contextmanager
    def aside(self) -> Iterator[None]:
        began, cpu = time.monotonic(), time.thread_time()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - began
            self.cpu_seconds += time.thread_time() - cpu

    def watch(self, connection: BatchConnection) -> None:
        event.listen(connection, "before_cursor_execute", self._before)
        event.listen(connection, "after_cursor_execute", self._after)

    def _before(
        self, connection: BatchConnection, _: Any, sql: str, given: Any, context: Any, many: bool
    ) -> None:
        if not connection.guard:
            return
        with self.aside(), connection.own_statements():
            self.finish_count()
            statement, target, found = _parse(connection, sql, context), None, []
            self._check(connection, statement)
            if statement.changes or statement.inserts:
                target = self._target(connection, statement, sql, context)
            if target and self._wants_examples(target):
                is_many = context.execute_style is ExecuteStyle.EXECUTEMANY
                write = Write(sql, given if is_many else [given])
                found = examples.find(connection, target, write, self._findings.hide)
                self._findings.trials[target] += 1
            self._pending = target, found, time.monotonic()

    def _target(
        self, connection: BatchConnection, statement: Statement, sql: str, context: Any
    ) -> Target | None:
        dialect, text = connection.dialect.name, _template(sql, context)
        text = sql if "__[SCHEMA_" in text else text
        is_one = len([each for each in statements.each_of(text, dialect) if each.strip()]) == 1
        target = examples.target_of(text, dialect) if is_one else None
        written = statement.changes | statement.inserts
        if others := written - {target.table.lower() if target else None}:
            names = ", ".join(sorted(others))
            self._findings.report.note(f"A statement may also change rows of {names}, uncounted.")
        return target

    def _wants_examples(self, target: Target) -> bool:
        findings = self._findings
        if findings.examples[target] >= examples.MOST or findings.trials[target] >= _MOST_TRIALS:
            return False
        own = sum(len(found) for each, _, found in self.changes if each == target)
        return findings.examples[target] + own < examples.MOST

    def _after(
        self,
        connection: BatchConnection,
        cursor: Any,
        sql: str,
        given: Any,
        context: Any,
        many: bool,
    ) -> None:
        if not connection.guard:
            return
        target, found, began = self._pending
        seconds = time.monotonic() - began
        with self.aside():
            statement = _parse(connection, sql, context)
            if statement.savepoint:
                self._saved[statement.savepoint] = len(self.changes)
            elif statement.rolls_back_to:
                del self.changes[self._saved.get(statement.rolls_back_to, 0) :]
            elif not statement.releases:
                self._findings.add_statement(_template(sql, context), seconds)
            if target and _goes_row_by_row(connection, target, context):
                self.repeats += len(given) - 1
            if target:
                self.changes.append((target, cursor.rowcount, found))
                self._counting = cursor if connection.dialect.name == "sqlite" else None

    def finish_count(self) -> None:
        if cursor := self._counting:
            target, _, found = self.changes[-1]
            rows = cursor.rowcount
            if rows < 0:  # the driver counts nothing for a statement that begins with WITH
                [rows] = cursor.connection.execute("SELECT changes()").fetchone()
            self.changes[-1], self._counting = (target, rows, found), None

    # What a rollback would not undo, and what the counts leave out.

    def _check(self, connection: BatchConnection, statement: Statement) -> None:
        if "setval" in statement.functions:
            raise _lasts("setval() moves a sequence for good")
        written, effects = statement.changes | statement.inserts, self._findings.effects
        if not (written or statement.is_call or statement.functions):
            return
        changes = effects.of(statement, connection).changes
        if ANY_TABLE in changes:
            self.note_unseen_sql(connection)
        if written and (lasting := (written | changes) & self._lasting_tables(connection)):
            raise _lasts(f"The table {min(lasting)} has an engine with no transactions")
        ask = partial(indirection.look_up, connection, written)
        question = "behind", connection.engine, written
        for each in effects.answers.once(question, ask) if written else ():
            if each.kind == "trigger" or (each.kind == "cascade" and statement.deletes):
                news = f"Rows that a {each.kind} of {each.name} changes are not counted."
                self._findings.report.note(news)

    def note_unseen_sql(self, connection: BatchConnection) -> None:
        self._findings.report.note(_UNSEEN)
        if lasting := self._lasting_tables(connection):
            raise _lasts(
                "The job runs SQL that Fanfold cannot see, and the table "
                f"{min(lasting)} has an engine with no transactions"
            )

    def _lasting_tables(self, connection: BatchConnection) -> frozenset[str]:
        question = "lasting", connection.engine
        once = self._findings.effects.answers.once
        return once(question, lambda: indirection.tables_without_rollback(connection))


def _goes_row_by_row(connection: BatchConnection, target: Target, context: Any) -> bool:
    if context.execute_style is not ExecuteStyle.EXECUTEMANY or _SEND in context.execution_options:
        return False
    dialect = connection.dialect.name  # MySQL's drivers join the rows of an INSERT
    return dialect == "postgresql" or (dialect != "sqlite" and target.verb != "inserted")


def _lasts(what: str) -> UsageError:
    return UsageError(
        f"{what}, so a dry run could not undo it. Put that step under `if not ctx.dry_run`."
    )


def _template(sql: str, context: Any) -> str:
    """Before its IN lists are filled in, a statement's text is short and the same each time."""
    return str(context.compiled.string) if context and context.compiled else sql


def _parse(connection: BatchConnection, sql: str, context: Any) -> Statement:
    return statements.parse(_template(sql, context), connection.dialect.name)
