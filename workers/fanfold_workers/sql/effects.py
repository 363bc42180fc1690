"""Which tables a statement really reaches, through views, triggers, cascades and functions."""

import re
from collections.abc import Iterable, Set
from typing import NamedTuple

from sqlalchemy import Connection, Engine

from fanfold_shared.db import indirection
from fanfold_shared.db.answers import Answers
from fanfold_shared.db.indirection import Indirection
from fanfold_shared.model.errors import UsageError
from fanfold_workers.sql import statements
from fanfold_workers.sql.statements import Statement

ANY_TABLE = "*"  # among the changed tables, after SQL whose effect cannot be read
_MOST_RECENT = 256  # statements, which can differ in each call if they hold their values
_NO_NAME = re.compile(r"[\d\W]+|%\(.*\)s")


class Effect(NamedTuple):
    changes: frozenset[str]  # the tables whose rows it may update or delete
    assigns: frozenset[str]  # the columns that it may set
    is_repeatable: bool  # it calls no function that may write, wait or take a lock


class Effects:
    """Asks the database each question once. A run has one, so a new run sees a new trigger."""

    def __init__(self, earlier: "Effects | None" = None) -> None:
        self.answers = Answers()
        self._recent: dict[tuple[Engine, Statement], Effect] = {}
        # The tables of each statement whose answer cannot be compared, if a batch then changed one.
        self.rewritten: set[frozenset[str]] = earlier.rewritten if earlier else set()
        self.slowest_seconds = 0.0  # of any statement: how long one that is repeated may need

    def of(self, statement: Statement, connection: Connection) -> Effect:
        question = connection.engine, statement
        if (effect := self._recent.get(question)) is None:
            if len(self._recent) >= _MOST_RECENT:
                self._recent.clear()
            effect = self._recent[question] = self._work_out(statement, connection)
        return effect

    def _work_out(self, statement: Statement, connection: Connection) -> Effect:
        changes: set[str] = set()
        assigns, is_repeatable = set(statement.assigns), True
        followed: set[Indirection] = set()
        waiting = [statement]
        while waiting:
            each = waiting.pop()
            changes |= each.changes | ({ANY_TABLE} if each.is_call else set())
            written = each.changes | each.inserts
            for behind in self._look_up(written | each.functions, each, connection) - followed:
                inner = statements.parse(behind.sql or "CALL", connection.dialect.name)
                if behind.kind == "no_rollback" and behind.name in written:
                    raise _cannot_roll_back(behind)
                if behind.kind == "view" and behind.name in each.changes:
                    waiting.append(each._replace(changes=inner.sources or inner.names))
                elif _is_run_by(each, behind):
                    waiting.append(inner._replace(is_call=bool({"execute", "call"} & inner.names)))
                    assigns |= inner.names
                    is_repeatable &= behind.kind != "function" or _only_reads(inner)
                else:
                    continue
                followed.add(behind)
        return Effect(frozenset(changes), frozenset(assigns), is_repeatable)

    def tables_behind(self, read: Statement, connection: Connection | None) -> frozenset[str]:
        """The names in a statement, with those in the views and functions that it reads."""
        if connection is None:
            return read.names
        names = set(new := read.names)
        while views := [each for each in self._look_up(new, read, connection) if _has_query(each)]:
            inner = [statements.parse(each.sql or "", connection.dialect.name) for each in views]
            read = read._replace(spellings=frozenset().union(*(each.spellings for each in inner)))
            new = frozenset().union(*(each.names or {ANY_TABLE} for each in inner)) - names
            names |= new
        return frozenset(names)

    def _look_up(
        self, names: Set[str], statement: Statement, connection: Connection
    ) -> set[Indirection]:
        # Without numbers and placeholders, which can differ in each of a handler's statements.
        words = frozenset(name for name in names if not _NO_NAME.fullmatch(name))

        def ask() -> set[Indirection]:
            return set(indirection.look_up(connection, _as_spelt(words, statement.spellings)))

        return self.answers.once((connection.engine, words), ask) if words else set()


def _as_spelt(names: Set[str], spellings: Iterable[str]) -> set[str]:
    return {*names, *(each for each in spellings if each.lower() in names)}


def _has_query(behind: Indirection) -> bool:
    return behind.kind == "view" or (behind.kind == "function" and bool(behind.sql))


def _only_reads(body: Statement) -> bool:
    acts = {"insert", "update", "delete", "merge", "execute", "call", "lock", "share", "notify"}
    return bool(body.sources) and not (acts & body.names or body.changes)


def _is_run_by(statement: Statement, behind: Indirection) -> bool:
    if behind.kind == "function":
        return behind.name in statement.functions
    if behind.kind == "cascade":
        return statement.deletes and behind.name in statement.changes
    return behind.kind == "trigger" and behind.name in statement.changes | statement.inserts


def _cannot_roll_back(table: Indirection) -> UsageError:
    return UsageError(
        f"The table {table.name} is stored by {table.sql}, which cannot roll back, so a batch that "
        f"is done again would write twice. Run: ALTER TABLE {table.name} ENGINE=InnoDB"
    )
